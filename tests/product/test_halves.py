"""Where `precision` allows it, a GPU's dot gets quantized weights and their vectors in 16 bits."""

import re

import backends
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from oracle import bf16, f16, f32, normal, wide

import jax_gemv
from jax_gemv import matvec, vecmat
from jax_gemv._planning.kernels import base
from jax_gemv._planning.kernels.cuda import xla
from jax_gemv._runtime.devices import GPUS

ROUGH = {"precision": "default", "kernel": "xla"}


@pytest.fixture(params=[backends.EMULATOR, *backends.GPU], ids=lambda backend: backend.name)
def cuda(request, monkeypatch):
    monkeypatch.setattr(base, "PIECE_BYTES", 20000)
    monkeypatch.setattr(xla, "_multiply_sum", xla._dot)  # So that the `xla` kernel is the dot.
    with request.param.active() as active:
        yield active


def dot_types(fn, *args):
    text = jax.jit(fn).trace(*args).lower(lowering_platforms=("cuda",)).as_text()
    return set(re.findall(r"dot_general.*: \(tensor<\S*x(\w+)>", text))


def assert_rounded(got, weights, x, bits=11):
    """Each operand is off by half an ulp of `bits` bits."""
    sizes = oracle.matvec(np.abs(weights), np.abs(wide(x)))
    factor = oracle.ERROR_FACTOR + 2.01 * 2.0**-bits / np.finfo(f32).eps
    oracle.assert_within_bound(got, oracle.matvec(weights, x), sizes, factor=factor)


@pytest.mark.parametrize("dtype", [f32, f16, bf16], ids=str)
@pytest.mark.parametrize("format", ["q4_k", "int8", "nvfp4"])
@pytest.mark.parametrize("transposed", [False, True])
def test_the_dots_have_16_bits_and_keep_their_bound(cuda, rng, transposed, format, dtype):
    matrix = oracle.Quantized(rng, (77, 512), format, 32)
    weights = matrix.weights.T if transposed else matrix.weights
    x = normal(rng, (9, weights.shape[1]), dtype)

    def product(a, x):
        return vecmat(x, a, **ROUGH) if transposed else matvec(a, x, **ROUGH)

    assert dot_types(product, matrix.q, x) == {"bf16" if dtype == bf16 else "f16"}
    assert_rounded(jax.jit(product)(matrix.q, x), weights, x, 8 if dtype == bf16 else 11)


def test_no_size_of_a_row_or_a_vector_overflows_or_vanishes(cuda, rng):
    codes, sizes = rng.integers(-127, 128, (77, 512)), 10.0 ** rng.integers(-15, 15, (77, 1))
    q = jax_gemv.QuantizedMatrix.from_codes(codes, sizes.astype(f32), format="int8")
    x = (normal(rng, (9, 512)) * 10.0 ** np.linspace(-18, 18, 9)[:, None]).astype(f32)
    assert_rounded(matvec(q, x, **ROUGH), codes * wide(sizes.astype(f32)), x)


def test_nan_and_infinity_reach_only_their_own_outputs(cuda, rng):
    matrix, x = oracle.Quantized(rng, (77, 512), "int8", 32), 1e9 * normal(rng, (9, 512))
    x[1, 5], x[2, 7] = np.inf, np.nan
    assert_rounded(matvec(matrix.q, x, **ROUGH), matrix.weights, x)


def test_what_lies_beyond_rows_sets_no_scale(cuda, rng):
    matrix, x = oracle.Quantized(rng, (3, 300, 256), "q4_k"), normal(rng, (9, 300))
    x[:, 200:] = 1e30
    got = vecmat(x, matrix.q, index=1, rows=200, **ROUGH)
    assert_rounded(got, matrix.weights[1, :200].T, x[:, :200])


@pytest.mark.parametrize("precision", [None, "highest"])
def test_nothing_is_rounded_unasked(cuda, rng, precision):
    q, x = oracle.Quantized(rng, (77, 512), "q4_k").q, normal(rng, (9, 512))
    assert dot_types(lambda q, x: matvec(q, x, precision=precision, kernel="xla"), q, x) == {"f32"}


@pytest.mark.parametrize("precision", [None, "default"])
@pytest.mark.parametrize("gpu", GPUS)
def test_64_vectors_read_a_layered_matrix_once(gpu, precision):
    for shape in ((1024, 4096), (4096, 14336), (128256, 4096)):
        q = jax.eval_shape(lambda shape=shape: jax_gemv.quantize(jnp.zeros(shape), "q4_k"))
        x = jax.ShapeDtypeStruct((64, shape[1]), f32)
        (plan,) = jax_gemv.explain(matvec, q, x, precision=precision, device=gpu)
        assert plan.reason.startswith("XLA's dot")
