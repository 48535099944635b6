"""`matvec` and `vecmat` have the shapes, types and errors of their namesakes in `jnp`."""

import concurrent.futures
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from jax import lax
from oracle import bf16, f16, f32, normal

import jax_gemv
from jax_gemv import matvec, vecmat
from jax_gemv._api.explain import decisions
from jax_gemv._planning.heuristic import Candidate
from jax_gemv._planning.kernels.base import XLA_DOT, Launch
from jax_gemv._planning.tuning import pinned
from jax_gemv._util import jax_internals

BATCHES = [((), (4,)), ((4,), ()), ((4,), (4,)), ((2, 1), (3,)), ((1,), (2, 3)), ((2, 3), (2, 1))]
BATCHES += [((3,), (2, 1)), ((1, 1), (1,)), ((2, 1, 3), (1, 4, 3))]


@pytest.mark.parametrize(("a_batch", "x_batch"), BATCHES, ids=str)
def test_batch_dimensions_broadcast_in_one_call(platform, rng, a_batch, x_batch):
    a, x = normal(rng, (*a_batch, 5, 12)), normal(rng, (*x_batch, 12))
    assert len(jax_gemv.explain(matvec, a, x)) == 1
    oracle.assert_matvec(platform.on_kernels(matvec, a, x), a, x)
    oracle.assert_matvec(platform.on_kernels(vecmat, x, a.mT.copy()), a, x)


@pytest.mark.parametrize("multiply_sum", [False, True])
def test_each_form_of_the_xla_kernel_is_right(cpu, rng, multiply_sum):
    a, x = normal(rng, (2, 1, 6, 40), bf16), normal(rng, (3, 40))
    fn, args = (matvec, (a, x)) if multiply_sum else (vecmat, (x, a.mT.copy()))
    for got in cpu.every_plan(fn, *args, xla=True):
        oracle.assert_matvec(got, a, x)


@pytest.mark.parametrize("vectors", [(), (1,), (100,)])
def test_the_xla_kernel_sums_bfloat16_in_float32(cpu, rng, vectors):
    a, x = (rng.random(shape).astype(bf16) for shape in [(24, 3000), (*vectors, 3000)])
    for fn, args in [(matvec, (a, x)), (vecmat, (x, a.T.copy()))]:
        for got in cpu.every_plan(fn, *args, xla=True):
            oracle.assert_matvec(got, a, x)


@pytest.mark.parametrize("dtype", [bf16, f32])
@pytest.mark.parametrize(
    ("name", "shapes"), [("matvec", [(5, 7), (3, 7)]), ("vecmat", [(3, 5), (5, 7)])]
)
def test_the_xla_kernel_is_the_dot_that_jnp_makes(cpu, dtype, name, shapes):
    """Where XLA might sum in bf16, it is the one for the widened operands."""
    wide = dtype if jax_internals.MULTIPLIES_BF16_IN_PLACE else f32

    def dot(fn, dtype=dtype):
        text = jax.jit(fn).lower(*(np.ones(shape, dtype) for shape in shapes)).as_text()
        (line,) = (line for line in text.splitlines() if "stablehlo.dot_general" in line)
        return line.partition("contracting_dims")[2]

    ours = getattr(jax_gemv, name)
    with jax.default_matmul_precision("highest"):
        (found,) = decisions(ours, *(np.ones(shape, dtype) for shape in shapes))
        with pinned(found.device, {found.problem: Candidate("xla", Launch(XLA_DOT, ""))}):
            assert dot(ours) == dot(getattr(jnp, name), wide)


DTYPES = [np.bool_, np.int8, np.uint8, np.int32, bf16, f16, f32, np.complex64]


@pytest.mark.parametrize("a_dtype", DTYPES, ids=lambda dtype: np.dtype(dtype).name)
def test_promotion_and_conjugation_follow_jnp(rng, a_dtype):
    def values(shape, dtype):
        real = rng.integers(0, 4, shape)
        return (real + 1j * real[::-1] if dtype == np.complex64 else real).astype(dtype)

    for x_dtype in DTYPES:
        a, x = values((4, 4), a_dtype), values(4, x_dtype)
        for got, expected in [(matvec(a, x), jnp.matvec(a, x)), (vecmat(x, a), jnp.vecmat(x, a))]:
            assert got.dtype == expected.dtype
            np.testing.assert_array_equal(got, expected)


def test_weak_types_follow_jnp():
    weak_a, weak_x = jnp.full((2, 3), 1.1), jnp.full(3, 1.1)
    for a, x in [(weak_a, weak_x), (weak_a, jnp.ones(3, bf16)), (jnp.ones((2, 3), f16), weak_x)]:
        got, expected = matvec(a, x), jnp.matvec(a, x)
        assert jax.typeof(got) == jax.typeof(expected)
        np.testing.assert_allclose(oracle.wide(got), oracle.wide(expected), rtol=2**-22)


def test_integers_are_summed_in_the_preferred_type():
    a, x = np.full((2, 64), 100, np.int8), np.full(64, 100, np.int8)
    assert matvec(a, x, preferred_element_type=np.int32).tolist() == [640000] * 2


def test_a_wider_preferred_type_does_not_widen_the_matrix(platform, rng, x64):
    a, x = normal(rng, (6, 32)), normal(rng, 32)
    got = platform.on_kernels(lambda a, x: matvec(a, x, preferred_element_type=np.float64), a, x)
    assert got.dtype == np.float64
    oracle.assert_matvec(got, a, x, sum_dtype=f32)


def test_float32_weights_with_a_float64_vector_are_summed_in_float64(rng, x64):
    a, x = normal(rng, (6, 32)), normal(rng, 32, np.float64)
    oracle.assert_matvec(matvec(a, x), a, x)


@pytest.mark.parametrize(
    ("a", "x"), [((3, 0), (0,)), ((0, 3), (3,)), ((3, 2), (0, 2)), ((0, 3, 2), (2,))]
)
def test_empty_products_give_zeros(platform, a, x):
    got = matvec(np.ones(a, f32), np.ones(x, f32), kernel=platform.row_kernel)
    np.testing.assert_array_equal(
        got, np.einsum("...mk,...k->...m", np.ones(a), np.ones(x)), strict=False
    )
    assert got.shape == jnp.matvec(np.ones(a), np.ones(x)).shape


def _unaligned(array):
    copy = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def _read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


@pytest.mark.parametrize(
    "store",
    [
        np.asfortranarray,
        lambda v: np.repeat(v, 2, -1)[..., ::2],
        lambda v: v[::-1].copy()[::-1],
        _read_only,
        _unaligned,
    ],
    ids=["fortran", "strided", "reversed", "read-only", "unaligned"],
)
def test_numpy_arrays_in_any_layout(platform, rng, store):
    a, x = normal(rng, (33, 65)), normal(rng, 65)
    with platform.runs(platform.row_kernel):
        got = np.asarray(matvec(store(a), store(x), kernel=platform.row_kernel))
    oracle.assert_matvec(got, a, x)


def test_eager_calls_do_not_recompile(caplog):
    a, x = jnp.ones((5, 9)), jnp.ones(9)
    q = jax_gemv.quantize(a, "int8")
    calls = [
        lambda: matvec(a, x),
        lambda: q @ x,
        lambda: jax_gemv.gemv(np.random.rand(), a, x),
        lambda: jax.vmap(matvec, (None, 0))(a, a),
        lambda: jax_gemv.dot_general(a, x, (([1], [0]), ([], []))),
    ]
    with jax.log_compiles():
        for call in calls:
            call()
        assert "Compiling" in caplog.text
        caplog.clear()
        for call in calls:
            call()
    assert "Compiling" not in caplog.text


def test_sixteen_threads_get_the_bits_of_one(platform, rng):
    shape = (64, 512) if platform.emulated else (1024, 1024)
    a, xs = jnp.asarray(normal(rng, shape, bf16)), normal(rng, (16, shape[1]))
    fn = jax.jit(lambda a, x: matvec(a, x, kernel=platform.row_kernel)).lower(a, xs[0]).compile()
    expected = [np.asarray(fn(a, x)).tobytes() for x in xs]
    with concurrent.futures.ThreadPoolExecutor(16) as pool, platform.runs(platform.row_kernel):
        got = list(pool.map(lambda x: {np.asarray(fn(a, x)).tobytes() for _ in range(10)}, xs))
    assert got == [{bits} for bits in expected]


ONES = np.ones((2, 3), f32), np.ones(3, f32)


@pytest.mark.parametrize(
    ("args", "options", "error", "message"),
    [
        ((ONES[0], np.ones(1)), {}, ValueError, "(2, 3) and (1,)"),
        ((ONES[1], ONES[1]), {}, ValueError, "(..., M, K)"),
        ((ONES[0], 1.0), {}, ValueError, "(2, 3) and ()"),
        ((np.ones((4, 2, 3)), np.ones((5, 3))), {}, ValueError, "(4,) and (5,) don't broadcast"),
        (([[1.0]], ONES[1]), {}, TypeError, "a must be an array, not list"),
        ((ONES[0], None), {}, TypeError, "x must be an array, not NoneType"),
        ((jnp.ones((2, 3), jnp.int4), ONES[1]), {}, ValueError, "int4"),
        ((jnp.ones((2, 3), jnp.float8_e4m3fn), ONES[1]), {}, ValueError, "float8_e4m3fn"),
        (
            ONES,
            {"kernel": "fast"},
            ValueError,
            "'fast' is unknown. The kernels are: column, cpu_axpy",
        ),
        (ONES, {"kernel": 3}, TypeError, "not 3"),
        (ONES, {"precision": "best"}, ValueError, "precision 'best' is unknown"),
        (ONES, {"precision": ("high",)}, ValueError, "precision ('high',) is unknown"),
        (ONES, {"preferred_element_type": "wide"}, TypeError, "not 'wide'"),
        (ONES, {"preferred_element_type": np.int32}, TypeError, "int32 can't hold a float32"),
        (ONES, {"out_sharding": "rows"}, TypeError, "not 'rows'"),
        (ONES, {"out_sharding": jax.P("rows")}, ValueError, "jax.set_mesh"),
    ],
)
def test_bad_arguments_raise_while_tracing(args, options, error, message):
    with pytest.raises(error, match=re.escape(message)):
        jax.eval_shape(lambda: matvec(*args, **options))


@pytest.mark.parametrize(
    ("precision", "accuracy"),
    [
        (None, "float32"),
        *itertools.product(
            ["default", "bfloat16", "tensorfloat32", lax.Precision.HIGH], ["one_pass"]
        ),
        *itertools.product(["highest", "float32", ("default", "highest")], ["highest"]),
        ([lax.Precision.HIGH, lax.Precision.DEFAULT], "one_pass"),
    ],
)
def test_precision_sets_what_tf32_may_do(precision, accuracy):
    (plan,) = jax_gemv.explain(lambda a, x: matvec(a, x, precision=precision), *ONES)
    assert plan._decision.problem.accuracy == accuracy


def test_the_default_matmul_precision_is_read_while_tracing():
    def fn(a, x):
        with jax.default_matmul_precision("tensorfloat32"):
            return matvec(a, x), matvec(a, x, precision="highest")

    assert [p._decision.problem.accuracy for p in jax_gemv.explain(fn, *ONES)] == [
        "one_pass",
        "highest",
    ]


@pytest.mark.parametrize("precision", ["F32_F32_F32", lax.DotAlgorithmPreset.F32_F32_F32])
def test_a_dot_algorithm_goes_to_xla(precision):
    def fn(a, x):
        return matvec(a, x, precision=precision)

    (plan,) = jax_gemv.explain(fn, *ONES)
    assert plan.kernel == "xla" and "algorithm" in plan.reason
    assert fn(*ONES).tolist() == [3, 3]


def test_the_xla_kernel_asks_for_the_highest_precision():
    a, x = jax.ShapeDtypeStruct((4096, 4096), f32), jax.ShapeDtypeStruct((1024, 4096), f32)
    traced = jax.jit(lambda a, x: matvec(a, x, kernel="xla")).trace(a, x)
    assert "HIGHEST" in traced.lower(lowering_platforms=("cuda",)).as_text()
