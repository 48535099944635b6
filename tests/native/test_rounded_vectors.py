"""Where `precision` allows it, the CPU's integer methods keep 16 bits of x, and only there."""

import dataclasses

import backends
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view
from oracle import f32, normal, wide
from test_integer_method import FORMATS_BY_ARITHMETIC, one_row_for_each_code

import jax_gemv
from jax_gemv import accelerate, explain, matvec
from jax_gemv._api.explain import decisions
from jax_gemv._planning.heuristic import candidates
from jax_gemv._planning.tuning import pinned
from jax_gemv._weights.formats import FORMATS, QUANTIZED

ISAS = [isa for isa in backends.ISAS if isa.isa != "portable"]
each_isa = pytest.mark.parametrize("isa", ISAS, ids=lambda isa: isa.name)
INTEGER_FORMATS = [name for name in QUANTIZED if name not in ("float8_e4m3fn", "nf4", "bnb_fp4")]


def rough(a, x, **options):
    return matvec(a, x, precision="default", **options)


def assert_rounded(got, matrix, x):
    """The bound by groups, and 1/64000 of the largest element within 256 of each."""
    sizes = np.abs(np.nan_to_num(wide(x), posinf=0, neginf=0))
    padded = np.pad(sizes, [(0, 0)] * (x.ndim - 1) + [(255, 255)])
    rounding = oracle.matvec(np.abs(matrix.weights), sliding_window_view(padded, 511, -1).max(-1))
    magnitude = oracle.matvec(matrix.sizes, matrix.largest(sizes))
    magnitude += rounding / 64000 / (oracle.ERROR_FACTOR * np.finfo(f32).eps)
    oracle.assert_within_bound(got, oracle.matvec(matrix.weights, x), magnitude)


@each_isa
@pytest.mark.parametrize("vectors", [1, 7])
@pytest.mark.parametrize("format", INTEGER_FORMATS)
def test_every_format_rounds_x_and_keeps_the_bound(isa, rng, format, vectors):
    matrix, x = oracle.Quantized(rng, (37, 768), format, 32), normal(rng, (vectors, 768))
    exact = oracle.matvec(matrix.weights, x)
    with isa.active():
        fine = np.abs(matvec(matrix.q, x, kernel="cpu_dot") - exact).mean()
        for kernel in ["cpu_dot", "cpu_panel"][:vectors]:
            with isa.runs(kernel):
                assert_rounded(got := np.asarray(rough(matrix.q, x, kernel=kernel)), matrix, x)
            assert np.abs(got - exact).mean() > 10 * fine, "the 16-bit method didn't run"


@each_isa
@pytest.mark.parametrize("format", ["int4", "int8", "q4_k", "q6_k"])
def test_a_row_of_more_blocks_than_the_workspace_has_scales_for(isa, rng, format):
    matrix, x = oracle.Quantized(rng, (5, 60 * 1024), format, 32), normal(rng, 60 * 1024)
    with isa.active():
        (found,) = decisions(rough, matrix.q, x)
        launch = found.candidate.launch
        whole_rows = dataclasses.replace(launch, params=launch.params | {"depth": len(x)})
        choice = dataclasses.replace(found.candidate, launch=whole_rows)
        with pinned(found.device, {found.problem: choice}), isa.runs("cpu_dot"):
            got = np.asarray(rough(matrix.q, x))
    assert_rounded(got, matrix, x)


@each_isa
@given(
    format=st.sampled_from(["int8", "uint8", "int4", "uint3", "uint6", "nvfp4", "iq4_nl"]),
    shape=st.tuples(st.integers(1, 70), st.integers(1, 40)),
    group=st.sampled_from([None, 32]),
    vectors=st.integers(1, 30),
    dtype=st.sampled_from(["float32", "bfloat16", "float16"]),
    odd=st.sampled_from([1.0, 3e3, np.inf, np.nan]),
)
def test_any_shape_on_any_launch(isa, format, shape, group, vectors, dtype, odd):
    rng, depth = np.random.default_rng(shape), 32 * shape[1]
    matrix = oracle.Quantized(rng, (shape[0], depth), format, group)
    x = normal(rng, (vectors, depth), dtype)
    x[0, rng.integers(depth)] = odd
    with isa.active():
        for got in isa.every_plan(
            lambda a, x: rough(a, x, preferred_element_type=f32), matrix.q, x
        ):
            assert_rounded(got, matrix, x)


@each_isa
@pytest.mark.parametrize("size", [1e-36, 1e-28, 1e30])
@pytest.mark.parametrize("kernel", ["cpu_dot", "cpu_panel"])
def test_the_size_of_x_costs_no_bits(isa, rng, kernel, size):
    matrix = oracle.Quantized(rng, (20, 512), "q4_k")
    x = (size * np.sign(normal(rng, (2, 512))) * rng.uniform(1, 9, (2, 512))).astype(f32)
    matrix.q = jax.tree.map(
        lambda leaf: leaf * 2**12 if leaf.dtype.itemsize > 1 else leaf, matrix.q
    )
    matrix.weights, matrix.sizes = matrix.weights * 2**12, matrix.sizes * 2**12
    with isa.active():
        for vectors in (x, x[0])[: 1 + (kernel == "cpu_dot")]:
            assert_rounded(rough(matrix.q, vectors, kernel=kernel), matrix, vectors)


@each_isa
@pytest.mark.parametrize("format", [*FORMATS_BY_ARITHMETIC, "int8", "uint8"])
def test_the_largest_codes_times_the_largest_digits(isa, format):
    a, weights = one_row_for_each_code(FORMATS[format])
    weights = wide(np.arange(256).astype(np.int8)) if format == "int8" else weights
    # The first element of each run sets its unit to 1.
    integers = [top * 256 + low for top in (127, -127) for low in (127, -127)] + [32384, -32384]
    x = np.where(np.arange(256) % 8 == 0, 32639, np.array(integers)[:, None]).astype(f32)
    with isa.active():
        for kernel, count in (("cpu_dot", 1), ("cpu_dot", 6), ("cpu_panel", 6)):
            got = np.concatenate(
                [rough(a, part, kernel=kernel) for part in np.split(x, 6 // count)]
            )
            exact = wide(x).sum(-1, keepdims=True) * weights
            oracle.assert_within_bound(got, exact, 256 * 32639.0 * np.abs(weights) + 0 * exact)


def is_rounded(fn, *args):
    return [found.problem.may_round_x for found in decisions(fn, *args)] == [True]


@pytest.mark.every_case
@pytest.mark.parametrize(
    "product",
    [
        lambda q, x, **k: matvec(q, x, **k),
        lambda q, x, **k: jax_gemv.dot_general(q, x, (((1,), (0,)), ((), ())), **k),
        lambda q, x, **k: accelerate(lambda w, x: jnp.dot(w, x, **k), dequantize=True)(q, x),
    ],
    ids=["matvec", "dot_general", "accelerate"],
)
def test_nobody_gets_16_bits_without_asking(cpu, rng, product):
    args = oracle.Quantized(rng, (64, 512), "int4", 32).q, normal(rng, 512)
    for precision, expected in [(None, 0), ("highest", 0), ("default", 1), ("high", 1)]:
        assert is_rounded(lambda *a, p=precision: product(*a, precision=p), *args) == expected
        with jax.default_matmul_precision(precision):
            assert is_rounded(product, *args) == expected


@each_isa
def test_a_tuning_cannot_choose_16_bits(isa, rng):
    matrix, x = oracle.Quantized(rng, (64, 512), "int4", 32), normal(rng, (8, 512))
    with isa.active():
        (found,) = decisions(rough, matrix.q, x)
        assert "16 bits" in explain(rough, matrix.q, x)[0].reason
        for launch in candidates(found.problem, found.device):
            with pinned(found.device, {found.problem: launch}):
                matrix.assert_matvec(matvec(matrix.q, x), x)
