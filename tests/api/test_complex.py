"""Complex numbers, and narrow matrices with f64 vectors, run on the real kernels with no copy."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.test_util import check_grads
from oracle import bf16, c64, c128, f16, f32, f64, normal, wide
from scipy.linalg import blas

import jax_gemv
from jax_gemv import gemv, matvec, vecmat

pytestmark = pytest.mark.usefixtures("x64")

COMPLEX = [(c64, c64), (c128, c128), (f32, c64), (bf16, c64), (f64, c128), (c64, f32), (c64, c128)]
MIXED = [(f32, f64), (bf16, f64), (f16, f64)]
SPELLINGS = {
    "A x": (lambda a, x: matvec(a, x), lambda a: a),
    "Aᵀ x": (lambda a, x: matvec(a.T, x), lambda a: a.T),
    "Aᴴ x": (lambda a, x: matvec(a.conj().T, x), lambda a: a.conj().T),
    "conj(A) x": (lambda a, x: matvec(a.conj(), x), lambda a: a.conj()),
}


def names(pair):
    return "-".join(dtype.name for dtype in pair)


@pytest.mark.parametrize("types", [*COMPLEX[:2], (bf16, c64), (c64, c128), *MIXED], ids=names)
def test_both_layouts_meet_the_bound(backend, rng, types):
    a, x, u = normal(rng, (37, 75), types[0]), *(normal(rng, (3, n), types[1]) for n in (75, 37))
    for right, left in backend.every_plan(lambda a, x, u: (matvec(a, x), vecmat(u, a)), a, x, u):
        assert right.dtype == left.dtype == jnp.result_type(*types)
        oracle.assert_matvec(right, a, x)
        oracle.assert_matvec(left, a.T, u.conj())


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_reads_the_matrix_in_place(platform, rng, spelling):
    ours, applied = SPELLINGS[spelling]
    a = normal(rng, (70, 90), c64)
    x = normal(rng, applied(a).shape[1], c64)
    oracle.assert_matvec(platform.on_kernels(ours, a, x), applied(a), x)
    large = (jax.ShapeDtypeStruct([10 * n for n in v.shape], c64) for v in (a, x))
    assert [plan.copied_bytes for plan in jax_gemv.explain(ours, *large)] == [0]


@pytest.mark.parametrize("types", COMPLEX + MIXED, ids=names)
def test_a_large_matrix_is_never_written_out(types):
    def both(a, x):
        return matvec(a.astype(jnp.result_type(a, x)).conj().T, matvec(a, x))

    a, x = jax.ShapeDtypeStruct((2048, 2048), types[0]), jax.ShapeDtypeStruct((2048,), types[1])
    assert [plan.kernel for plan in jax_gemv.explain(both, a, x)] == ["cpu_dot", "cpu_axpy"]
    assert jax.jit(both).lower(a, x).compile().memory_analysis().temp_size_in_bytes < a.size / 8


@pytest.mark.parametrize("trans", [0, 1, 2])
@pytest.mark.parametrize(("dtype", "theirs"), [(c64, blas.cgemv), (c128, blas.zgemv)])
def test_gemv_matches_blas(platform, rng, dtype, theirs, trans):
    a, x, y = normal(rng, (50, 50), dtype), normal(rng, 50, dtype), normal(rng, 50, dtype)
    m, n = 41, 35
    block, (outputs, depth) = a[:m, :n], (n, m) if trans else (m, n)
    got = platform.on_kernels(
        lambda a, x, y: gemv(2 - 1j, a, x, 0.5j, y, trans=trans, m=m, n=n), a, x, y
    )
    expected = theirs(2 - 1j, block, x[:depth], 0.5j, y[:outputs], trans=trans)
    sizes = np.abs(block.T if trans else block) @ np.abs(x[:depth]) * abs(2 - 1j)
    factor = 2 * oracle.ERROR_FACTOR  # BLAS rounds as we do.
    oracle.assert_within_bound(
        got[:outputs], wide(expected), sizes + np.abs(y[:outputs]), factor=factor
    )
    np.testing.assert_array_equal(got[outputs:], y[outputs:])


def test_a_zero_scalar_hides_nan_in_a_complex_gemv(cpu):
    a, x = np.full((4, 4), np.nan, c64), np.ones(4, c64)
    np.testing.assert_array_equal(cpu.on_kernels(gemv, 0j, a, x, 2j, x), 2j * x)


def test_a_quantized_matrix_takes_complex_vectors(platform, rng):
    matrix, x = oracle.Quantized(rng, (9, 64), "int4", 32), normal(rng, 64, c64)
    got = platform.on_kernels(matvec, matrix.q, x)
    matrix.assert_matvec(got.real, x.real)
    matrix.assert_matvec(got.imag, x.imag)


@given(st.data())
def test_any_axis_may_be_mapped_or_picked(data):
    rng = np.random.default_rng(data.draw(st.integers(0, 99)))
    types = data.draw(st.sampled_from(COMPLEX + MIXED))
    axis, x_axis = data.draw(st.integers(0, 3)), data.draw(st.sampled_from([None, 0, 1]))
    conjugates, is_left = data.draw(st.booleans()), data.draw(st.booleans())
    a, x = normal(rng, (3, 2, 300, 300), types[0]), normal(rng, (3, 300), types[1])

    def one(a, x):
        a = a.conj() if conjugates else a
        return vecmat(x, a, index=1) if is_left else matvec(a, x, index=1)

    vectors = x[0] if x_axis is None else np.moveaxis(x, 0, x_axis)
    got = jax.jit(jax.vmap(one, (axis, x_axis)))(np.moveaxis(a, 0, axis), vectors)
    a, x = wide(a[:, 1]).conj() if conjugates else a[:, 1], x[:1] if x_axis is None else x
    oracle.assert_matvec(got, *((a.mT, x.conj()) if is_left else (a, x)))


@pytest.mark.parametrize("types", [(c128, c128), (f64, c128), (c128, f64)], ids=names)
@pytest.mark.thorough
def test_derivatives_follow_jnp(rng, types):
    def ours(a, x, alpha):
        return gemv(alpha, a, matvec(a, x, kernel="cpu_dot"), trans="C", kernel="cpu_axpy")

    def plain(a, x, alpha):
        return alpha * (a.conj().T @ (a @ x))

    args = normal(rng, (5, 4), types[0]), normal(rng, 4, types[1]), np.complex128(1 - 2j)
    cotangent = normal(rng, 4, c128)
    found, expected = (jax.vjp(jax.jit(f), *args)[1](cotangent) for f in (ours, plain))
    for got, wanted in zip(found, expected, strict=True):
        assert got.dtype == wanted.dtype
        np.testing.assert_allclose(got, wanted, rtol=1e-12)
    check_grads(jax.jit(ours), args, order=2)


def test_the_gradient_of_a_narrow_matrix_keeps_its_type(rng):
    a, x = normal(rng, (5, 4), f32), normal(rng, 4, f64)
    of_a, of_x = jax.grad(lambda a, x: matvec(a, x, kernel="cpu_dot").sum(), (0, 1))(a, x)
    np.testing.assert_array_equal(of_a, np.tile(x.astype(f32), (5, 1)), strict=True)
    oracle.assert_matvec(of_x, a.T, np.ones(5))
