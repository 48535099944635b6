"""`QuantizedMatrix`: its products, its behaviour as an array, and its stored format."""

import pickle
import re

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import oracle
import pytest
from libraries import library
from oracle import FORMATS, Quantized, bf16, f16, f32, normal
from processes import ROOT

import jax_gemv
from jax_gemv import QuantizedMatrix, matvec, quantize, vecmat

every_format = pytest.mark.parametrize("format", FORMATS)


@every_format
@pytest.mark.parametrize(
    ("vectors", "shape", "group_size", "x_dtype", "scale_dtype"),
    [
        (1, (37, 576), 32, f32, bf16),
        (3, (18, 384), 128, bf16, f16),
        (9, (5, 192), 96, f16, f32),
        (2, (21, 77), None, f32, bf16),
    ],
    ids=str,
)
def test_products_match_float64(
    backend, rng, format, vectors, shape, group_size, x_dtype, scale_dtype
):
    matrix = Quantized(rng, shape, format, group_size, scale_dtype)
    x, across = (normal(rng, (vectors, size), x_dtype) for size in shape[::-1])
    for got in backend.every_plan(matvec, matrix.q, x, xla=True):
        assert got.dtype == x_dtype
        matrix.assert_matvec(got, x)
    for got in backend.every_plan(vecmat, across, matrix.q):
        matrix.assert_vecmat(got, across)


@every_format
def test_nan_and_infinity_in_x_reach_exactly_their_outputs(backend, rng, format):
    matrix, x = Quantized(rng, (64, 64), format, 32), normal(rng, (4, 64))
    x[0, 5], x[1, 40], x[2, :2] = np.inf, np.nan, (np.inf, -np.inf)
    for got in backend.every_plan(matvec, matrix.q, x):
        matrix.assert_matvec(got, x)
    for got in backend.every_plan(vecmat, x, matrix.q):
        matrix.assert_vecmat(got, x)


@every_format
def test_x_may_span_float32s_range(backend, rng, format):
    matrix = Quantized(rng, (8, 64), format, 32)
    x = normal(rng, (3, 64)) * np.array([[1e-25], [1], [1e30]], f32)
    for got in backend.every_plan(matvec, matrix.q, x):
        matrix.assert_matvec(got, x)


def test_every_float8_code_is_exact(backend):
    codes = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn)[:, None]
    build = jax.jit(
        lambda codes: QuantizedMatrix.from_codes(codes, np.ones((256, 1), f32), format=codes.dtype)
    )
    for got in backend.every_plan(matvec, build(codes), np.ones(1, f32)):
        np.testing.assert_array_equal(got, oracle.wide(codes[:, 0]))


def test_integer_sums_do_not_saturate(backend):
    q = QuantizedMatrix.from_codes(np.full((1, 64), 127), np.ones((1, 1), f32), format="int8")
    for got in backend.every_plan(matvec, q, np.full(64, 127, f32)):
        assert got.tolist() == [1032256]


def test_a_zero_point_does_not_wrap_in_4_bits(backend):
    codes, offsets = np.tile(np.arange(16), (3, 2)), np.array([[0], [-4], [-7.5]], f32)
    q = QuantizedMatrix.from_codes(codes, np.full((3, 1), 0.5, f32), offsets, format="uint4")
    for got in backend.every_plan(matvec, q, np.ones(32, f32)):
        assert got.tolist() == [120, -8, -120]


def test_a_matrix_quantized_down_its_columns_is_fast_for_vecmat(rng):
    q = quantize(normal(rng, (64, 10)), "int4", group_size=32, axis=0)
    (plan,) = jax_gemv.explain(vecmat, np.ones(64, f32), q)
    assert (q.shape, q.axis, q.T.shape, q.T.axis) == ((64, 10), -2, (10, 64), -1)
    assert not plan._decision.problem.transposed


@pytest.mark.parametrize("stack", [(), (3,)], ids=str)
@pytest.mark.parametrize("other", [(32,), (32, 32), (3, 32, 32), (2, 1, 32, 32)], ids=str)
def test_the_matmul_operator_has_numpys_shapes(rng, stack, other):
    matrix, x = Quantized(rng, (*stack, 32, 32), "int8"), normal(rng, other)
    for got, expected in [
        (matrix.q @ x, matrix.weights @ x),
        (x @ matrix.q, x @ matrix.weights),
        (jnp.asarray(x) @ matrix.q.T, x @ matrix.weights.mT),
    ]:
        assert got.shape == expected.shape
        np.testing.assert_allclose(got, expected, atol=1e-4)


@pytest.mark.parametrize("axis", [-1, -2])
@pytest.mark.parametrize("format", ["uint4", "float8_e4m3fn"])
@pytest.mark.thorough
def test_indexing_matches_the_dequantized_array(rng, format, axis):
    stack = quantize(normal(rng, (3, 64, 96)), format, group_size=32, axis=axis)
    q, dense, rows = stack[1], np.asarray(stack.dequantize()), np.array([[5, -1], [40, 2]])
    assert q[...] is q and len(q) == 64 and len(list(stack)) == 3
    for key in [-1, slice(1, 3), np.array([2, 0]), (1, ...)]:
        np.testing.assert_array_equal(stack[key].dequantize(), dense[key])
    for key in [33, -1, slice(3, 40, 5), rows, (7, slice(None))]:
        np.testing.assert_allclose(q[key], dense[1][key], atol=1e-6)
    for key in [(2, 7), (0, rows), (2, slice(4))]:
        np.testing.assert_allclose(stack[key], dense[key], atol=1e-6)
    np.testing.assert_allclose(jax.jit(lambda q, i: q[i])(q, rows), dense[1][rows], atol=1e-6)
    with pytest.raises(TypeError, match="dequantize"):
        q[0, 1]


@pytest.mark.parametrize("axis", [-1, -2])
def test_looking_up_a_row_touches_no_other(axis):
    q = jax.eval_shape(lambda: quantize(jnp.ones((4096, 4096)), "int4", group_size=32, axis=axis))
    compiled = jax.jit(lambda q, i: q[i]).lower(q, 0).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < q.nbytes / 50


def test_it_passes_through_vmap_scan_and_device_put(platform, rng):
    stack, x = Quantized(rng, (3, 7, 45), "int4"), normal(rng, 45)
    q = pickle.loads(pickle.dumps(jax.device_put(stack.q)))
    stack.assert_matvec(platform.on_kernels(jax.vmap(matvec, (0, None)), q, x), x)
    stack.assert_matvec(platform.on_kernels(lambda q, x: jax.lax.map(lambda m: m @ x, q), q, x), x)


def test_it_replaces_an_equinox_layers_weight(rng):
    eqx = library("equinox")
    layer, x = eqx.nn.Linear(64, 8, use_bias=False, key=jax.random.key(0)), normal(rng, 64)
    matrix = Quantized(rng, (8, 64), "int8", 32)
    layer = eqx.tree_at(lambda layer: layer.weight, layer, matrix.q)
    matrix.assert_matvec(eqx.filter_jit(layer)(x), x)


def test_its_attributes():
    q = quantize(np.ones((2, 8, 64), f32), "uint8", group_size=32)
    assert (q.shape, q.ndim, q.dtype, q.format, q.group_size) == ((2, 8, 64), 3, f32, "uint8", 32)
    assert q.nbytes == 2 * 8 * (64 + 2 * 2 * 2)
    assert (
        repr(q)
        == f"QuantizedMatrix(uint8[2,8,64], group_size=32, axis=-1, {q.nbytes / 1e3:.2f} kB)"
    )
    assert "uint8" in repr(jax.tree.map(lambda _: jax.P(), q))
    with pytest.raises(TypeError, match="dequantize"):
        np.asarray(q)


@pytest.mark.parametrize("axis", [-1, -2])
@every_format
def test_to_codes_is_the_inverse_of_from_codes(rng, format, axis):
    q = quantize(normal(rng, (2, 37, 37)), format, axis=axis)
    codes, scales, offsets = q.to_codes()
    assert codes.dtype == format and codes.shape == q.shape and scales.shape[axis] == 1
    again = QuantizedMatrix.from_codes(codes, scales, offsets, format=format, axis=axis)
    assert jax.tree.all(jax.tree.map(np.array_equal, q, again))
    exact = oracle.wide(codes) * oracle.wide(scales) + (
        0 if offsets is None else oracle.wide(offsets)
    )
    np.testing.assert_array_equal(q.dequantize(), exact.astype(f32))


@pytest.mark.parametrize("format", ["int8", "uint4"])
def test_the_gradient_in_x_runs_on_a_kernel(platform, rng, format):
    matrix, x, weights = Quantized(rng, (24, 96), format, 32), normal(rng, 96), normal(rng, 24)
    gradient = jax.grad(lambda x, q: (q @ x) @ weights)
    matrix.assert_vecmat(platform.on_kernels(gradient, x, matrix.q), weights)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.thorough
def test_scales_and_offsets_are_differentiable(rng, transposed):
    codes, x = rng.integers(0, 16, (64, 64)), normal(rng, 64)
    factors = normal(rng, (64, 2)), normal(rng, (64, 2))

    def ours(scales, offsets):
        q = QuantizedMatrix.from_codes(codes, scales, offsets, format="uint4")
        return (q.T if transposed else q) @ x

    def plain(scales, offsets):
        w = codes * scales.repeat(32, 1) + offsets.repeat(32, 1)
        return jnp.matmul(w.T if transposed else w, x, precision="highest")

    for derivative in (jax.jacrev, jax.jacfwd):
        for which in (0, 1, (0, 1)):
            got, expected = (derivative(fn, which)(*factors) for fn in (ours, plain))
            np.testing.assert_allclose(got, expected, atol=1e-3)


@every_format
def test_a_saved_sample_still_loads(cpu, format):
    """The sample's leaves were written by the first release. It must never be regenerated."""
    template = jax.eval_shape(lambda: quantize(jnp.zeros((2, 40, 3)), format, axis=-2))
    with np.load(ROOT / "tests/data" / "quantized-v1.npz") as saved:

        def restore(path, leaf):
            stored = saved[format + jax.tree_util.keystr(path)]
            assert stored.shape == leaf.shape and stored.itemsize == leaf.dtype.itemsize
            return stored.view(leaf.dtype)

        q, weights = jax.tree.map_with_path(restore, template), saved[f"{format}.weights"]
    np.testing.assert_array_equal(q.dequantize(), weights)
    product = cpu.on_kernels(vecmat, np.eye(40, dtype=f32)[:, None], q)
    np.testing.assert_allclose(product, weights.swapaxes(0, 1), atol=1e-5)


def test_the_leaves_are_stored_as_documented():
    codes = np.array([[-8, 7, 0]])
    q = QuantizedMatrix.from_codes(codes, np.ones((1, 1), f16), format="int4")
    assert q.codes.tolist() == [[0xF0, 0x08] + [0] * 14] and q.scales.dtype == f16
    q = QuantizedMatrix.from_codes(codes + 8, *np.ones((2, 1, 1), f32), format="uint8")
    leaves = [
        (jax.tree_util.keystr(path), leaf.dtype) for path, leaf in jax.tree.leaves_with_path(q)
    ]
    assert leaves == [(".codes", np.uint8), (".scales", f32), (".offsets", f32)]


CODES, SCALES = np.zeros((2, 64), int), np.ones((2, 2), f32)


@pytest.mark.parametrize(
    ("args", "format", "error", "message"),
    [
        ((CODES + 8, SCALES), "int4", ValueError, "codes[0, 0] is 8, but must be from -8 to 7"),
        ((CODES + 2**32, SCALES), "int8", ValueError, "from -128 to 127"),
        ((jnp.asarray(CODES - 1), SCALES, SCALES), "uint8", ValueError, "is -1"),
        ((CODES + 0.5, SCALES), "int8", TypeError, "must be integers, not float64"),
        ((CODES, SCALES), "float8_e4m3fn", TypeError, "must be float8_e4m3fn"),
        ((CODES, SCALES.T[:1]), "int8", ValueError, "scales have shape (1, 2)"),
        ((CODES, SCALES[0]), "int8", ValueError, "need (2, 64 / group_size)"),
        (
            (CODES, np.ones((2, 4), f32)),
            "int8",
            ValueError,
            "group_size 16 must be a multiple of 32",
        ),
        ((CODES, SCALES * np.nan), "int8", ValueError, "scales[0, 0] is nan"),
        ((CODES, SCALES.astype(int)), "int8", TypeError, "scales must be float16"),
        ((CODES, SCALES), "uint4", ValueError, "Pass offsets"),
        ((CODES, SCALES, SCALES), "int4", ValueError, "has no offsets"),
        ((CODES, SCALES, SCALES[:1]), "uint4", ValueError, "offsets have shape (1, 2)"),
        ((CODES, SCALES), "af4", ValueError, "'af4' is unknown. The formats are: int8"),
        ((CODES[0], SCALES[0]), "int8", ValueError, "codes must be a matrix"),
    ],
)
def test_bad_codes_raise(args, format, error, message):
    with pytest.raises(error, match=re.escape(message)):
        QuantizedMatrix.from_codes(*args, format=format)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda q: np.ones(100) @ q, r"not \(100,\) and \(256, 64\)"),
        (lambda q: q @ np.ones((33, 5)), r"not \(256, 64\) and \(33, 5\)"),
        (lambda q: jax_gemv.vecmat(q, np.ones((64, 2))), "Swap the arguments"),
        (lambda q: jax_gemv.quantize(q.dequantize(), "Q4_0"), "'int4' with group_size=32"),
    ],
)
def test_a_likely_slip_is_described_as_it_was_written(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(jax_gemv.quantize(np.ones((256, 64)), "int8"))
