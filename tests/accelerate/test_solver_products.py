"""Under `accelerate`: complex and mixed products, Gram products, and many vectors."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax
from jax.test_util import check_grads
from libraries import library
from oracle import bf16, c64, c128, f32, f64, normal, wide

import jax_gemv
from jax_gemv import accelerate, explain
from jax_gemv._measure.timing import temporaries
from jax_gemv._planning.kernels import cpu_rules

SIZE = 2048
pytestmark = pytest.mark.usefixtures("x64")


def large(*arrays):
    """The same types, with each side of over 8 grown to `SIZE`."""
    return [
        jax.ShapeDtypeStruct([SIZE if n > 8 else n for n in np.shape(v)], np.asarray(v).dtype)
        for v in arrays
    ]


def kernels(fn, *args):
    plans = explain(fn, *args)
    return [plan.kernel for plan in plans if "neither side is a matrix" not in plan.reason]


def assert_in_place(fn, *args):
    a, *others = large(*args)
    assert temporaries(fn, a, *others) < a.size * a.dtype.itemsize / 20
    assert "xla" not in kernels(fn, a, *others)


VIEWS = {
    "adjoint": lambda a, s: a.conj().T,
    "times a real number": lambda a, s: s.real * a / 3,
    "conjugate": lambda a, s: a.conj(),
    "times -1j": lambda a, s: -1j * a,
    "scaled, then conjugated": lambda a, s: (a * s).conj().T,
    "conjugated, then divided": lambda a, s: a.conj() / s,
    "twice conjugated": lambda a, s: (s * a.conj()).conj(),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("dtype", [c64, f32], ids=str)
def test_a_complex_view_is_read_in_place_inside_a_loop(cpu, rng, view, dtype):
    @accelerate
    def fn(a, x, s):
        viewed = VIEWS[view](a, s)
        return lax.map(lambda x: viewed @ x, x)

    a, x, s = normal(rng, (48, 48), dtype), normal(rng, (2, 48), c64), np.complex64(2 - 1j)
    oracle.assert_matvec(cpu.on_kernels(fn, a, x, s), VIEWS[view](wide(a), wide(s)), x)
    assert_in_place(fn, a, x, s)


@pytest.mark.parametrize("types", [(f32, f64), (bf16, f64), (f64, c128), (c64, f32)], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
def test_mixed_types_reach_the_kernels_without_a_wide_copy(platform, rng, types, transposed):
    fn = accelerate(lambda a, x: x @ a if transposed else a @ x)
    a, x = normal(rng, (40, 40), types[0]), normal(rng, 40, types[1])
    oracle.assert_matvec(platform.on_kernels(fn, a, x), a.T if transposed else a, x)
    assert_in_place(fn, a, x)


@pytest.mark.thorough
def test_gradients_through_a_complex_view(cpu, rng):
    fn = accelerate(lambda a, x, s: (s * a).conj().T @ x)
    args = normal(rng, (9, 12), c128), normal(rng, 9, c128), np.complex128(2 - 1j)
    check_grads(fn, args, order=2)


def in_a_loop(a, x, w):
    adjoint = a.conj().T
    return lax.map(lambda v: adjoint @ (a @ v), jnp.stack([x, -x]))


GRAMS = {
    "@": lambda a, x, w: a.conj().T @ (a @ x),
    "weighted": lambda a, x, w: a.conj().T @ (w * (a @ x)),
    "divided": lambda a, x, w: a.conj().T @ ((a @ x) / w) / 3,
    "on the vectors": lambda a, x, w: ((w * (a @ x)).conj() @ a).conj(),
    "jnp.vecmat": lambda a, x, w: jnp.vecmat(jnp.matvec(a, x), a).conj(),
    "our own": lambda a, x, w: jax_gemv.matvec(a.conj().T, -w * jax_gemv.matvec(a, x)),
    "vmap": lambda a, x, w: jax.vmap(lambda v: a.conj().T @ (w * (a @ v)))(jnp.stack([x, -x])),
    "in a loop": in_a_loop,
}
NO_GRAMS = {
    "the middle is needed": lambda a, x, w: (a.conj().T @ (y := a @ x)) + y[0],
    "not linear": lambda a, x, w: a.conj().T @ jnp.abs(a @ x),
    "shifted": lambda a, x, w: a.conj().T @ (a @ x + w),
    "reversed": lambda a, x, w: a.conj().T @ (a @ x)[::-1],
    "the same way twice": lambda a, x, w: a @ (a @ x),
    "the transpose of a complex matrix": lambda a, x, w: a.T @ (a @ x),
    "complex weights": lambda a, x, w: a.conj().T @ ((w + 1j) * (a @ x)),
}


def assert_as_in_plain_jax(fn, a, x, w):
    """The bound is that of two sums in a row, with factors of at most 2 between them."""
    got, exact = np.asarray(accelerate(fn)(a, x, w)), np.asarray(fn(wide(a), wide(x), wide(w)))
    sizes = np.abs(wide(a))
    largest = 4 * max(sizes.sum(0).max(), sizes.sum(1).max()) * (sizes @ np.abs(x) + 1).max()
    oracle.assert_within_bound(got, exact, np.full(exact.shape, largest))


@pytest.mark.parametrize("dtype", [f32, c64], ids=str)
@pytest.mark.parametrize("spelling", GRAMS)
def test_a_gram_product_is_found(cpu, monkeypatch, request, rng, spelling, dtype):
    # With several vectors, the rules would take two products.
    monkeypatch.setattr(cpu_rules, "_why_not_swept", lambda problem: None)
    a, x = normal(rng, (1500, 700), dtype), normal(rng, 700, dtype)
    w = rng.uniform(1, 2, 1500).astype(f32)
    assert_as_in_plain_jax(GRAMS[spelling], a, x, w)
    assert_in_place(accelerate(GRAMS[spelling]), a, x, w)
    if (spelling, dtype) == ("vmap", c64) and jax.__version_info__ >= (0, 12):
        reason = "vmap transposes the real and imaginary parts separately; see docs/solvers.md"
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True))
    with cpu.runs("cpu_gram"):
        accelerate(GRAMS[spelling])(a, x, w).block_until_ready()


@pytest.mark.parametrize("spelling", NO_GRAMS)
def test_what_only_looks_like_one_stays_two_products(cpu, rng, spelling):
    a, x, w = normal(rng, (32, 32), c64), normal(rng, 32, c64), normal(rng, 32)
    assert_as_in_plain_jax(NO_GRAMS[spelling], a, x, w)
    assert len(kernels(accelerate(NO_GRAMS[spelling]), *large(a, x, w))) == 2


STEPS = [
    lambda y, w: y * w,
    lambda y, w: y.conj(),
    lambda y, w: -y,
    lambda y, w: y / w,
    lambda y, w: y * 1j,
    lambda y, w: y[None].T.reshape(-1),
    lambda y, w: y.real,
]


@given(st.lists(st.sampled_from(STEPS), max_size=3), st.tuples(*[st.booleans()] * 3))
def test_any_steps_between_two_products_keep_their_meaning(cpu, steps, flags):
    def fn(a, x, w):
        y = (a.conj() if flags[0] else a) @ x
        for step in steps:
            y = step(y, w)
        return y @ (a.conj() if flags[1] else a)

    rng = np.random.default_rng(0)
    a, x = normal(rng, (40, 24), c64 if flags[2] else f32), normal(rng, 24, c64)
    assert_as_in_plain_jax(fn, a, x, rng.uniform(0.8, 1.25, 40).astype(f32))


def test_gradients_through_a_gram_product(cpu, rng):
    args = normal(rng, (12, 9), c128), normal(rng, 9, c128), normal(rng, 12, f64)
    check_grads(accelerate(GRAMS["weighted"]), args, order=2)


def test_lineax_gets_one_pass_for_the_normal_equations(cpu):
    lx = library("lineax")

    @accelerate
    def solve(a, b):
        solver = lx.Normal(lx.CG(rtol=1e-6, atol=1e-6))
        return lx.linear_solve(lx.MatrixLinearOperator(a), b, solver).value

    assert "cpu_gram" in kernels(solve, *large(np.ones((9, 9), f32), np.ones(9, f32)))


@pytest.mark.parametrize("transposed", [False, True])
def test_many_vectors_read_16_bit_weights_in_place(cpu, rng, transposed):
    fn = accelerate(lambda a, x: x @ (a.astype(f32) if transposed else a.astype(f32).T))
    a, x = normal(rng, (96, 96), bf16), normal(rng, (150, 96))
    oracle.assert_matvec(cpu.on_kernels(fn, a, x), a.T if transposed else a, x)
    a, x = *large(a), jax.ShapeDtypeStruct((1500, SIZE), f32)
    assert kernels(fn, a, x) == ["cpu_panel"] and temporaries(fn, a, x) < a.size / 2
