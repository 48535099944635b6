"""`gram_matvec` is `aᴴ @ (weights * (a @ x))`, in one pass on the CPU."""

import functools

import backends
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.test_util import check_grads
from oracle import bf16, c64, c128, f16, f32, f64, normal, wide

import jax_gemv
from jax_gemv import gram_matvec

pytestmark = pytest.mark.usefixtures("x64")

TYPES = [(f32, f32), (f64, f64), (bf16, bf16), (f16, f32), (bf16, f64), (f32, f64), (f16, f64)]
TYPES += [(c64, c64), (c128, c128), (f32, c64), (c64, c128)]


def fused(a, x, weights=None):
    return gram_matvec(a, x, weights=weights, kernel="cpu_gram")


def unforced(a, x, weights=None):
    return gram_matvec(a, x, weights=weights)


def assert_gram(got, a, x, weights=None):
    """Each of the two products may use up its own bound."""
    a, x, weights = wide(a), wide(x), 1 if weights is None else wide(weights)
    exact = oracle.matvec(a.mT.conj(), weights * oracle.matvec(a, x))
    sizes = oracle.matvec(np.abs(a.mT), np.abs(weights) * oracle.matvec(np.abs(a), np.abs(x)))
    oracle.assert_within_bound(np.asarray(got), exact, sizes, factor=2 * oracle.ERROR_FACTOR)


def real_weights(rng, shape, x):
    return normal(rng, shape, jnp.finfo(x.dtype).dtype)


@pytest.mark.parametrize("isa", backends.ISAS, ids=lambda isa: isa.name)
@pytest.mark.parametrize("types", TYPES, ids=lambda pair: "-".join(map(str, pair)))
def test_every_type_meets_the_bound(rng, isa, types):
    a, x = normal(rng, (1001, 75), types[0]), normal(rng, (3, 75), types[1])
    weights = real_weights(rng, 1001, x)
    with isa.active(), isa.runs("cpu_gram"):
        got = np.asarray(fused(a, x, weights))
    assert got.dtype == jnp.result_type(*types)
    assert_gram(got, a, x, weights)


@pytest.mark.parametrize("isa", backends.ISAS, ids=lambda isa: isa.name)
@pytest.mark.parametrize("types", [(f32, f32), (bf16, f32), (f16, f64), (c128, c128)], ids=str)
def test_long_rows_which_go_two_at_a_time(rng, isa, types):
    a, x = normal(rng, (131, 33001), types[0]), normal(rng, (3, 33001), types[1])
    weights = real_weights(rng, 131, x)
    with isa.active(), isa.runs("cpu_gram"):
        got = np.asarray(fused(a, x, weights))
    assert_gram(got, a, x, weights)


def test_rows_too_long_for_the_cache_take_two_products():
    a, x = jax.ShapeDtypeStruct((64, 1 << 20), f32), jax.ShapeDtypeStruct((1 << 20,), f32)
    assert [plan.kernel for plan in jax_gemv.explain(unforced, a, x)] == ["cpu_dot", "cpu_axpy"]


@given(st.data())
def test_any_shape_and_batch(data):
    rng = np.random.default_rng(data.draw(st.integers(0, 99)))
    types = data.draw(st.sampled_from(TYPES))
    shape = data.draw(st.permutations([data.draw(st.integers(1, most)) for most in (70, 5000)]))
    batches = st.sampled_from([(), (2,), (1,), (3, 1), (3, 2)])
    a = normal(rng, (*data.draw(batches), *shape), types[0])
    x = normal(rng, (*data.draw(batches), shape[1]), types[1])
    weights = real_weights(rng, (*data.draw(batches), shape[0]), x)
    weights = data.draw(st.sampled_from([None, weights, weights[..., :1]]))
    conjugates = data.draw(st.booleans())
    got = jax.jit(lambda a, *others: fused(a.conj() if conjugates else a, *others))(a, x, weights)
    assert_gram(got, wide(a).conj() if conjugates else a, x, weights)


@given(st.tuples(*[st.sampled_from([None, 0, 1])] * 3).filter(lambda axes: axes != (None,) * 3))
def test_vmap_over_any_operands(axes):
    rng = np.random.default_rng(0)
    full = normal(rng, (3, 20, 9), c64), normal(rng, (3, 2, 9), c64), normal(rng, (3, 20))
    pairs = list(zip(full, axes, strict=True))
    got = jax.vmap(fused, axes)(*(v[0] if at is None else np.moveaxis(v, 0, at) for v, at in pairs))
    for i in range(3):
        assert_gram(got[i], *(v[0 if at is None else i] for v, at in pairs))


@pytest.mark.parametrize("types", [(f64, f64), (c128, c128), (f64, c128)], ids=str)
def test_derivatives_to_second_order(rng, types):
    args = normal(rng, (7, 4), types[0]), normal(rng, (2, 4), types[1]), normal(rng, 7, f64)
    check_grads(jax.jit(fused), args, order=2)


def test_it_transposes_in_x_and_in_the_weights(rng):
    a, x, weights = normal(rng, (7, 4), c128), normal(rng, 4, c128), normal(rng, 7, f64)
    cotangent = normal(rng, 4, c128)
    with backends.CPU.runs("cpu_gram"):
        (got,) = jax.linear_transpose(lambda x: fused(a, x, weights), x)(cotangent)
        assert_gram(got, a.conj(), cotangent, weights)
    (got,) = jax.linear_transpose(lambda weights: fused(a, x, weights), weights)(cotangent)
    np.testing.assert_allclose(got, ((a.conj() @ cotangent) * (a @ x)).real, rtol=1e-12)


def test_a_solver_can_use_it(rng):
    a, b = normal(rng, (900, 300), f64), normal(rng, 300, f64)
    solve = jax.jit(lambda a, b: jax.scipy.sparse.linalg.cg(lambda x: fused(a, x), b, tol=1e-12)[0])
    np.testing.assert_allclose(solve(a, b), np.linalg.solve(a.T @ a, b), rtol=0, atol=1e-12)


@pytest.mark.parametrize("shape", [(4096, 4096), (65536, 256), (256, 65536)], ids=str)
def test_a_large_matrix_takes_one_call_and_no_copy(shape):
    a, x = jax.ShapeDtypeStruct(shape, bf16), jax.ShapeDtypeStruct(shape[1:], f32)
    widened = jax.jit(lambda a, x: gram_matvec(a.astype(f32), x))
    (plan,) = jax_gemv.explain(widened, a, x)
    assert (plan.kernel, plan.copied_bytes) == ("cpu_gram", 0)
    assert widened.lower(a, x).compile().memory_analysis().temp_size_in_bytes < a.size / 8


def test_a_transposed_matrix_takes_two_products_and_no_copy(rng):
    def outer(a, x):
        return gram_matvec(a.T, x)

    a, x = normal(rng, (700, 900)), normal(rng, 700)
    plans = jax_gemv.explain(outer, a, x)
    assert [(p.kernel, p.copied_bytes) for p in plans] == [("cpu_axpy", 0), ("cpu_dot", 0)]
    assert_gram(jax.jit(outer)(a, x), a.T, x)


@pytest.mark.parametrize("dtype", [f32, c64], ids=str)
def test_a_gpu_runs_two_products_and_says_so(rng, dtype):
    a, x, weights = normal(rng, (40, 70), dtype), normal(rng, 70, dtype), normal(rng, 40)
    with backends.EMULATOR.active() as emulator:
        assert_gram(emulator.on_kernels(unforced, a, x, weights), a, x, weights)
    plans = jax_gemv.explain(unforced, a, x, device="h100")
    assert ["two products" in plan.reason for plan in plans] == [True, True]


def test_what_the_kernel_lacks_takes_two_products(rng):
    matrix, x = oracle.Quantized(rng, (9, 64), "int8", 32), normal(rng, 64)
    assert_gram(gram_matvec(matrix.q, x), matrix.weights, x)
    a, x, weights = normal(rng, (5, 4), c64), normal(rng, 4), normal(rng, (2, 5), c64)
    assert_gram(gram_matvec(a, x, weights=weights), a, x, weights)
    a, x = rng.integers(-9, 9, (5, 4)), rng.integers(-9, 9, 4)
    np.testing.assert_array_equal(gram_matvec(a, x, weights=2), 2 * a.T @ a @ x, strict=True)
    np.testing.assert_array_equal(gram_matvec(np.ones((0, 4)), np.ones(4)), np.zeros(4))


@pytest.mark.parametrize("spec", [jax.P("d", None), jax.P(None, "d")], ids=str)
def test_an_explicit_mesh(rng, spec):
    a, x, weights = normal(rng, (16, 8)), normal(rng, 8), normal(rng, 16)
    with jax.set_mesh(jax.make_mesh((4,), ("d",), (jax.sharding.AxisType.Explicit,))):
        sharded = jax.device_put(a, spec)
        assert_gram(gram_matvec(sharded, x, weights=weights, out_sharding=jax.P()), a, x, weights)


def test_it_exports_as_plain_operations(rng):
    a, x = normal(rng, (900, 700)), normal(rng, 700)
    assert_gram(jax.export.export(jax.jit(gram_matvec))(a, x).call(a, x), a, x)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x": np.ones(3)}, r"they have \(3, 4\) and \(3,\)"),
        ({"weights": np.ones(4)}, r"weights has shape \(4,\), but a has 3 rows"),
        ({"x": np.ones((2, 4)), "weights": np.ones((5, 3))}, "don't broadcast"),
        ({"kernel": "cpu_dot"}, "Kernels that fit: cpu_gram, xla"),
        ({"kernel": "cpu_gram", "weights": 1j}, "needs real weights"),
        ({"kernel": "cpu_gram", "x": np.ones((17, 4))}, "at most 16"),
    ],
)
def test_bad_arguments_name_the_fix(options, message):
    with pytest.raises(ValueError, match=message):
        functools.partial(gram_matvec, np.ones((3, 4)), x=np.ones(4))(**options)


def test_integers_are_summed_in_the_preferred_type():
    a, x = np.full((2, 2), 100, np.int8), np.ones(2, np.int8)
    assert gram_matvec(a, x, preferred_element_type=np.int32).tolist() == [40000, 40000]


def test_the_sums_type_meets_no_promotion_rule():
    a, x = jnp.ones((3, 2), jnp.float8_e4m3fn), jnp.ones(2, jnp.float8_e4m3fn)
    assert gram_matvec(a, x, precision="F32_F32_F32").tolist() == [6, 6]
    with jax.numpy_dtype_promotion("strict"):
        assert gram_matvec(a.astype(bf16), x.astype(bf16), precision="F32_F32_F32")[0] == 6
