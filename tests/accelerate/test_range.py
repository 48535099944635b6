"""`accelerate` computes whatever the program as written can, however large or small its values."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from jax.experimental import checkify
from jax.test_util import check_grads
from oracle import bf16, c64, f16, f32, f64, normal, wide

import jax_gemv
from jax_gemv import accelerate, explain
from jax_gemv._measure.timing import temporaries
from jax_gemv._planning.kernels import cpu_rules


def full(value, shape=(256, 256)):
    return np.full(shape, value, f32)


@pytest.mark.parametrize(("weight", "element"), [(1e37, 1), (1e-20, 1e-20), (1e37, 1e-30)])
def test_a_normalized_matrix(platform, weight, element):
    fn, x = accelerate(lambda a, x: (a / abs(a).max()) @ x), full(element, 256)
    oracle.assert_matvec(platform.on_kernels(fn, full(weight), x), full(1), x)


def test_a_hamiltonian_in_si_units(cpu, rng):
    fn = accelerate(lambda h, psi: (-1j * h / 1.054571817e-34) @ psi)
    h, psi = normal(rng, (64, 64)) * f32.type(1e-24), normal(rng, 64, c64) * f32.type(1e-20)
    oracle.assert_matvec(cpu.on_kernels(fn, h, psi), -1j * wide(h) / 1.054571817e-34, psi)
    large = jax.ShapeDtypeStruct((1024, 1024), f32), jax.ShapeDtypeStruct((1024,), c64)
    assert temporaries(fn, *large) < 1024 * 1024 / 5


def scaled_product(a, x, s, t):
    return (s * a / t) @ x


def mapped(fn, in_axes):
    def call(*args):
        pairs = zip(args, in_axes, strict=True)
        stacked = [v if axis is None else jnp.stack([v, v]) for v, axis in pairs]
        return jax.vmap(fn, in_axes)(*stacked)[1]

    return call


def transposed(a, x, s, t):
    return jax.linear_transpose(lambda v: accelerate(scaled_product)(a.T, v, s, t), x)(x)[0]


SPELLINGS = {
    "as it is": accelerate(scaled_product),
    "vmap over vectors": mapped(accelerate(scaled_product), (None, 0, None, None)),
    "vmap over a scalar": mapped(accelerate(scaled_product), (None, None, None, 0)),
    "transposed": transposed,
    "tangent": lambda a, x, s, t: jax.jvp(
        lambda s: accelerate(scaled_product)(a, x, s, t), (s,), (s,)
    )[1],
}
COMPILED = {name: jax.jit(fn) for name, fn in SPELLINGS.items()}
EXPONENTS = st.integers(-115, 115)


@pytest.mark.parametrize("spelling", SPELLINGS)
@settings(max_examples=10 * settings().max_examples)
@given(EXPONENTS, EXPONENTS, EXPONENTS, EXPONENTS)
def test_any_powers_of_two_that_work_as_written(cpu, spelling, of_a, of_sa, of_matrix, of_out):
    of_s, of_t, of_x = of_sa - of_a, of_sa - of_matrix, of_out - of_matrix
    assume(max(map(abs, (of_s, of_t, of_x))) <= 115)
    rng = np.random.default_rng(0)
    shapes = ((32, 32), of_a), (32, of_x), ((), of_s), ((), of_t)
    a, x, s, t = (np.asarray(rng.uniform(1, 2, shape) * 2.0**e, f32) for shape, e in shapes)
    oracle.assert_matvec(COMPILED[spelling](a, x, s, t), wide(s) * wide(a) / wide(t), x)


def test_each_vector_has_a_range_of_its_own(cpu):
    x = np.stack([full(1e-30, 256), full(1e30, 256)])
    got = cpu.on_kernels(accelerate(lambda a, x: x @ (a * 1e-30).T), full(1e30), x)
    oracle.assert_matvec(got, full(1), x)


@pytest.mark.parametrize("dtype", [bf16, f16, f64], ids=str)
def test_a_scaled_matrix_of_any_type(cpu, rng, x64, dtype):
    large = {bf16: 2.0**126, f16: 2.0**14, f64: 2.0**1022}[dtype]
    a, x = (rng.uniform(0.5, 1, (40, 64)) * large).astype(dtype), normal(rng, 64, dtype)
    got = cpu.on_kernels(accelerate(lambda a, x: (a / large) @ x), a, x)
    oracle.assert_matvec(got, wide(a) / large, x)


def test_zero_times_a_huge_matrix_is_zero(cpu):
    fn = accelerate(lambda a, x, s: (s * a) @ x)
    assert not cpu.on_kernels(fn, full(1e38), full(1e30, 256), f32.type(0)).any()


def test_what_lies_beyond_rows_takes_no_part_in_the_range(cpu):
    fn = accelerate(lambda a, x: jax_gemv.vecmat(x, a * 1e30, rows=200))
    x = np.concatenate([full(1e-20, 200), full(3e38, 56)])
    oracle.assert_matvec(cpu.on_kernels(fn, full(1e-30), x), full(1, (256, 200)), x[:200])


def test_a_fifth_scalar_is_applied_too(cpu, rng):
    a, x, s = normal(rng, (8, 64)), normal(rng, 64), f32.type(2)
    fn = accelerate(lambda a, x, s: (a * s * s / s * s * s * s) @ x)
    oracle.assert_matvec(cpu.on_kernels(fn, a, x, s), 16 * a, x)


def test_checkify_sees_a_division_by_zero(cpu):
    for fn in (lambda a, x, s: (a / s) @ x, lambda a, x, s: a.T @ ((a @ x) / s)):
        checked = checkify.checkify(accelerate(fn), checkify.div_checks)
        errors = [checked(full(1), full(1, 256), f32.type(s))[0].get() for s in (1, 0)]
        assert errors[0] is None and "division by zero" in errors[1]


@pytest.mark.parametrize("is_placed", [False, True])
def test_a_scaled_matrix_on_explicit_axes(cpu, is_placed):
    fn = accelerate(lambda a, x: jnp.dot(a * 1e-37, x, out_sharding=jax.P("d")))
    with jax.set_mesh(jax.make_mesh((4,), ("d",), (jax.sharding.AxisType.Explicit,))):
        a = jax.device_put(full(1e37), jax.P(None, "d"))
        x = jax.device_put(full(1, 256), jax.P("d")) if is_placed else full(1, 256)
        oracle.assert_matvec(cpu.on_kernels(fn, a, x), full(1), full(1, 256))


GRAMS = {
    "scalars between": lambda a, x, s, w: a.T @ (s * (s * (a @ x))),
    "weights between": lambda a, x, s, w: a.T @ (w * ((a @ x) * w)),
    "a scalar and weights": lambda a, x, s, w: a.T @ (w * ((a @ x) / s)),
    "scaled matrices": lambda a, x, s, w: (s * a).T @ ((s * a) @ x),
    "one scaled matrix": lambda a, x, s, w: (s * a).T @ (w * (a @ x)),
}


@pytest.fixture
def one_pass(monkeypatch):
    monkeypatch.setattr(cpu_rules, "_why_not_swept", lambda problem: None)


@pytest.mark.parametrize("spelling", GRAMS)
def test_a_gram_product_keeps_the_range_of_its_factors(cpu, rng, one_pass, spelling):
    fn = jax.jit(accelerate(GRAMS[spelling]))
    for weight, element, factor in [(1e-20, 1e-3, 1e20), (1e25, 1e3, 1e-25), (1, 1, 3)]:
        if spelling == "a scalar and weights":
            weight = 1
        sizes = ((256, 256), weight), (256, element), ((), factor), (256, factor)
        args = [np.asarray(rng.uniform(1, 2, shape) * size, f32) for shape, size in sizes]
        exact = GRAMS[spelling](*map(wide, args))
        oracle.assert_within_bound(np.asarray(fn(*args)), exact, 2 * exact)
    assert [plan.kernel for plan in explain(fn, *args)] == ["cpu_gram"]
    with cpu.runs("cpu_gram"):
        fn(*args).block_until_ready()


def test_constant_factors_are_not_multiplied_by_each_other(platform):
    args = full(1e-20), full(1e-3, 256), 1e20, None
    exact = np.full(256, 256 * 256 * 1e-3)
    oracle.assert_within_bound(accelerate(GRAMS["scalars between"])(*args), exact, 2 * exact)


@pytest.mark.thorough
def test_gradients_through_a_gram_products_factors(cpu, rng, x64, one_pass):
    def fn(a, x, s, w):
        return (a / s).conj().T @ (w * ((s * s * a) @ x).conj() / w[::-1] * s).conj()

    a, x, w = normal(rng, (12, 9), oracle.c128), normal(rng, 9, oracle.c128), 1 + rng.random(12)
    args = a, x, np.complex128(2 - 1j), w
    np.testing.assert_allclose(accelerate(fn)(*args), fn(*args), atol=1e-10)
    check_grads(accelerate(fn), args, order=1)


def test_a_lookup_is_scaled_before_it_is_narrowed(cpu, rng):
    q = jax_gemv.quantize(normal(rng, (64, 64)) * 1e-3, "int8")
    fn, ids = accelerate(lambda w, ids: (w * 1e5).astype(f16)[ids], dequantize=True), np.arange(3)
    got, exact = fn(q, ids), wide(q.dequantize())[ids] * 1e5
    assert got.dtype == f16
    oracle.assert_within_bound(np.asarray(got), exact, np.abs(exact))
