"""`rows=` counts the rest of the matrix as 0, whatever it holds."""

import backends
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracle import bf16, c64, f32, normal

import jax_gemv
from jax_gemv import matvec, vecmat

COUNTS = np.array([-3, 0, 1, 33, 70, 2**31 - 1], np.int32)


def filled(array, rows, value, axis=-2):
    """With `value` from each batch's count on."""
    within = np.arange(array.shape[axis]) < np.asarray(rows)[..., None]
    return np.where(within[..., None] if axis == -2 else within, array, value).astype(array.dtype)


def both(a, x, u, rows, index=None):
    return matvec(a, x, rows=rows, index=index), vecmat(u, a, rows=rows, index=index)


def assert_both(got, a, x, u, rows):
    oracle.assert_matvec(got[0], filled(a, rows, 0), x)
    oracle.assert_matvec(got[1], filled(a, rows, 0).mT, filled(u, rows, 0, -1).conj())


@pytest.mark.parametrize("dtype", [f32, bf16, c64], ids=str)
def test_each_batch_has_its_own_count(backend, rng, dtype):
    a, x, u = (normal(rng, shape, dtype) for shape in [(6, 70, 40), (2, 6, 40), (2, 6, 70)])
    poisoned = filled(a, COUNTS, np.nan), x, filled(u, COUNTS, np.nan, -1)
    for got in backend.every_plan(both, *poisoned, COUNTS, xla=True):
        assert_both(got, a, x, u, COUNTS)


@pytest.mark.parametrize("format", ["int8", "uint4", "q4_k", "q6_k"])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_quantized_matrix_either_way_round(cpu, rng, format, transposed):
    matrix = oracle.Quantized(rng, (512, 512), format, 32)
    x, counts = normal(rng, 512), np.array([0, 45, 256, 300, 512], np.int32)
    q, weights, sizes = (m.T if transposed else m for m in (matrix.q, matrix.weights, matrix.sizes))
    weights, sizes, largest = (
        filled(weights, counts, 0),
        filled(sizes, counts, 0),
        matrix.largest(x),
    )
    for right, left in cpu.every_plan(both, q, x, filled(x, counts, np.nan, -1), counts, xla=True):
        oracle.assert_within_bound(right, weights @ x, sizes @ largest)
        oracle.assert_within_bound(left, weights.mT @ x, sizes.mT @ largest)


@given(st.data())
def test_any_count_and_spelling(data):
    rng = np.random.default_rng(data.draw(st.integers(0, 99)))
    height, width = data.draw(st.sampled_from([(3000, 200), (200, 3000), (40, 20000), (777, 777)]))
    dtype, is_stored_transposed = data.draw(st.sampled_from([f32, c64])), data.draw(st.booleans())
    rows = rng.integers(-2, height + 9, data.draw(st.sampled_from([(), (2,), (3, 1)])))
    batch = data.draw(st.sampled_from([(), (2,)]))
    a = normal(rng, (2, height, width), dtype)
    x, u = normal(rng, (*batch, width), dtype), normal(rng, (*batch, height), dtype)
    index = data.draw(st.sampled_from([None, np.int32(1), np.array([1, 0])]))

    def ours(stored, *others):
        return both(stored.mT if is_stored_transposed else stored, *others)

    poisoned = filled(a, rows.max(), np.nan)
    stored = poisoned.mT.copy() if is_stored_transposed else poisoned
    got = backends.CPU.on_kernels(ours, stored, x, u, rows, index)
    assert_both(got, a if index is None else a[index], x, u, rows)


@given(st.tuples(st.sampled_from([None, 0, 1, 2]), *[st.sampled_from([None, 0])] * 2))
def test_vmap_over_any_operands(axes):
    rng, (a_axis, x_axis, cutoff) = np.random.default_rng(0), axes
    a, x, rows = normal(rng, (3, 500, 500)), normal(rng, (3, 500)), np.array([7, 0, 499])
    pairs = list(zip((a, x, rows), axes, strict=True))
    given_a, given_x, given_rows = (
        v[0] if at is None else np.moveaxis(v, 0, at) for v, at in pairs
    )
    mapped = jax.vmap(both, (a_axis, x_axis, x_axis, cutoff), axis_size=3)
    got = mapped(given_a, given_x, given_x, given_rows)
    a, x, rows = (v[[0] * 3] if at is None else v for v, at in pairs)
    assert_both(got, a, x, x, rows)


def test_the_gradient_of_what_is_not_read_is_0(rng):
    a, x, u = normal(rng, (2, 600, 500)), normal(rng, 500), normal(rng, (2, 600))
    rows, cotangents = np.array([5, 300]), (normal(rng, (2, 600)), normal(rng, (2, 500)))

    def plain(a, x, u):
        a = jnp.where(np.arange(600)[:, None] < rows[:, None, None], a, 0)
        return jnp.matvec(a, x), jnp.vecmat(u, a)

    poisoned = filled(a, rows, np.nan), x, filled(u, rows, np.nan, -1)
    _, pull = jax.vjp(lambda *args: both(*args, rows), *poisoned)
    found = pull((filled(cotangents[0], rows, np.nan, -1), cotangents[1]))
    for got, expected in zip(found, jax.vjp(plain, a, x, u)[1](cotangents), strict=True):
        np.testing.assert_array_equal(got == 0, expected == 0)
        np.testing.assert_allclose(got, expected, rtol=0, atol=1e-5 * np.abs(expected).max())


def test_a_tangent_is_limited_too(rng):
    a, x = normal(rng, (9, 4)), normal(rng, 4)
    _, got = jax.jvp(lambda a: matvec(a, x, rows=3), (a,), (filled(a, 3, np.nan),))
    oracle.assert_matvec(got, filled(a, 3, 0), x)


def test_one_compiled_function_serves_a_growing_cache_in_place():
    def attend(keys, values, query, layer, length):
        scores = matvec(keys, query, index=layer, rows=length)
        return vecmat(scores, values, index=layer, rows=length)

    cache = jax.ShapeDtypeStruct((4, 3, 2048, 64), bf16)
    args = cache, cache, jax.ShapeDtypeStruct((2, 3, 64), f32), 0, 0
    scores, sums = (plan.kernel for plan in jax_gemv.explain(attend, *args))
    assert scores in ("cpu_dot", "cpu_panel") and sums in ("cpu_axpy", "cpu_panel")
    assert jax.jit(attend).lower(*args).compile().memory_analysis().temp_size_in_bytes < 2048 * 64


def test_it_exports_as_plain_operations(rng):
    a, x = normal(rng, (9, 9)), normal(rng, 9)
    got = jax.export.export(jax.jit(both))(a, x, x, 0).call(filled(a, 4, np.nan), x, x, 4)
    assert_both(got, a, x, x, 4)


def test_bad_counts_name_the_fix():
    a, x = np.ones((2, 3, 4), f32), np.ones(4, f32)
    np.testing.assert_array_equal(matvec(a, x, rows=2**70), np.full((2, 3), 4))
    with pytest.raises(TypeError, match="rows must hold integers, not float"):
        matvec(a, x, rows=2.0)
    with pytest.raises(ValueError, match=r"that of rows, \(2,\) and \(3,\) don't broadcast"):
        matvec(a, x, rows=np.arange(3))
