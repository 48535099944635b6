"""JAX's debugging tools and settings, with every public function, beside `jnp`."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from jax.experimental import checkify
from oracle import bf16, f32, f64, normal
from programs import computed_on

import jax_gemv
from jax_gemv import QuantizedMatrix, gemv, matvec, quantize, vecmat

SIZE = 512
ALONG_ROWS = (((1,), (0,)), ((), ()))
PRODUCTS = {
    "matvec": matvec,
    "vecmat": lambda a, x: vecmat(x, a.T),
    "gemv": lambda a, x: gemv(1, a, x),
    "dot_general": lambda a, x: jax_gemv.dot_general(a, x, ALONG_ROWS),
    "accelerate": jax_gemv.accelerate(jnp.matmul),
}
every_product = pytest.mark.parametrize("product", PRODUCTS.values(), ids=list(PRODUCTS))
USES = {
    "eager": lambda fn: fn,
    "jit": jax.jit,
    "jvp": lambda fn: lambda a, x: jax.jvp(functools.partial(fn, a), (x,), (x,)),
}


def ones():
    """A matrix, a vector, and one that makes every output NaN."""
    x = jnp.ones(SIZE)
    return jnp.ones((SIZE, SIZE), bf16), x, x.at[0].set(np.inf).at[1].set(-np.inf)


@pytest.mark.parametrize("use", USES)
@every_product
def test_debug_nans_and_debug_infs_raise_as_for_jnp(cpu, product, use):
    a, x, bad = ones()
    for setting, vector in [(jax.debug_nans, bad), (jax.debug_infs, jnp.abs(bad))]:
        for fn in (jnp.matmul, product):
            with setting(True):
                assert jax.tree.leaves(USES[use](fn)(a, x))[0][0] == SIZE
                with pytest.raises(FloatingPointError, match="invalid value"):
                    USES[use](fn)(a, vector)


def test_debug_nans_on_quantized_weights_and_what_a_zero_hides(cpu):
    a, x, bad = ones()
    with jax.debug_nans(True):
        with pytest.raises(FloatingPointError, match=r"invalid value \(nan\)"):
            quantize(a, "int8", group_size=32) @ bad
        with jax.disable_jit():
            assert gemv(0, a, bad, 2, x)[0] == 2


@pytest.mark.parametrize("around", [lambda fn: fn, jax.jit], ids=["eager", "jit"])
@every_product
def test_checkify_gives_the_error_that_jnp_gives(cpu, product, around):
    a, x, bad = ones()
    ours, plain = (
        checkify.checkify(around(fn), checkify.float_checks) for fn in (product, jnp.matmul)
    )
    with cpu.runs("cpu_dot"):
        error, out = jax.jit(ours)(a, x)
        assert error.get() is None and out[0] == SIZE
    assert ours(a, bad)[0].get() == plain(a, bad)[0].get() is not None


def test_checkify_finds_an_index_out_of_bounds_as_for_jnp():
    a, x = jnp.ones((3, 4, 8)), jnp.ones(8)
    ours, plain = (
        checkify.checkify(fn, checkify.index_checks)
        for fn in (lambda i: matvec(a, x, index=i), lambda i: a[i] @ x)
    )
    for index in map(jnp.int32, (2, -3, 3, -4)):
        assert (
            (ours(index)[0].get() is None) == (plain(index)[0].get() is None) == (-3 <= index < 3)
        )


@pytest.mark.parametrize("product", PRODUCTS)
def test_enable_x64_inside_a_jitted_function(platform, rng, product):
    a, x = normal(rng, (24, 40)), normal(rng, 40)

    def fn(a, x):
        with jax.enable_x64():
            out = PRODUCTS[product](a.astype(f64) / 3, x.astype(f64))
            return out.astype(f32), (out - out.astype(f32)).astype(f32)

    high, low = platform.on_kernels(fn, a, x)
    exact, magnitude = (oracle.matvec(f(oracle.wide(a) / 3), f(x)) for f in (np.array, np.abs))
    # Two f32 terms hold 48 bits of the result.
    assert np.all(np.abs(oracle.wide(high) + low - exact) <= 2.0**-46 * magnitude)


def test_derivatives_after_enable_x64_has_ended(cpu, rng):
    a, x = normal(rng, (8, 8)), normal(rng, 8)

    @jax.jit
    def loss(a, x):
        with jax.enable_x64():
            a, x = a.astype(f64), x.astype(f64)
            return gemv(x[0], a, x, x[1], x).astype(f32)

    expected = jax.jacrev(lambda a, x: x[0] * (a @ x) + x[1] * x, (0, 1))(a, x)
    got = jax.jacrev(loss, (0, 1))(a, x)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), got, expected)


@every_product
def test_the_default_precision_is_that_of_the_call(product):
    def fn(a, x):
        with jax.default_matmul_precision("highest"):
            return jax.vmap(product, (None, 0))(a, x)

    args = jax.ShapeDtypeStruct((4096, 4096), f32), jax.ShapeDtypeStruct((32, 4096), f32)
    assert jax_gemv.explain(fn, *args, device="h100")[0].kernel != "tiled_tf32"


@contextlib.contextmanager
def strict():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


SETTINGS = {
    "debug_nans": lambda: jax.debug_nans(True),
    "disable_jit": jax.disable_jit,
    "enable_x64": jax.enable_x64,
    "enable_checks": lambda: jax.enable_checks(True),
    "transfer_guard": lambda: jax.transfer_guard("disallow"),
    "checking_leaks": jax.checking_leaks,
    "strict promotion": strict,
}
every_setting = pytest.mark.parametrize("setting", SETTINGS.values(), ids=list(SETTINGS))


@every_setting
def test_products_under_a_setting(cpu, rng, setting):
    host = normal(rng, (2, 24, 64)), normal(rng, 64), normal(rng, 24)
    matrix = oracle.Quantized(rng, (24, 64), "uint4", 32)
    (stack, x, y), q, one, index = jax.device_put((host, matrix.q, np.float32(1), np.int32(1)))
    a = stack[1]
    with setting():
        results = [product(a, x) for name, product in PRODUCTS.items() if name != "gemv"]
        results += [gemv(one, a, x), matvec(stack, x, index=index)]
        results += [jax.jit(lambda a, x: gemv(1, a, x, 0, y))(a, x)]
        gradient = jax.jit(jax.grad(lambda x, a, y: matvec(a, x) @ y))(x, a, y)
        quantized = q @ x
        assert len(jax_gemv.explain(matvec, a, x)) == 1
    for got in results:
        oracle.assert_matvec(got, host[0][1], host[1])
    oracle.assert_matvec(gradient, host[0][1].T, host[2])
    matrix.assert_matvec(quantized, host[1])


@every_setting
@pytest.mark.parametrize("format", ["uint4", "float8_e4m3fn"])
def test_quantized_matrices_under_a_setting(rng, setting, format):
    w, row = jnp.asarray(normal(rng, (8, 64))), jnp.arange(2)
    expected = np.asarray(quantize(w, format, group_size=32).dequantize())
    with setting():
        q = quantize(w, format, group_size=32)
        again = QuantizedMatrix.from_codes(*q.to_codes(), format=format)
        found = [again.dequantize(), jax.jit(lambda q, i: (q[i], q.T[i]))(q, row)]
    np.testing.assert_array_equal(found[0], expected)
    np.testing.assert_array_equal(found[1][0], expected[:2])
    np.testing.assert_array_equal(found[1][1], expected.T[:2])


@pytest.mark.thorough
def test_autotune_under_every_setting_at_once(cpu):
    a, x = jnp.ones((16, 32)), jnp.ones(32)
    with contextlib.ExitStack() as stack:
        for setting in SETTINGS.values():
            stack.enter_context(setting())
        with jax_gemv.autotune(matvec, a, x):
            assert jax_gemv.explain(matvec, a, x)[0].reason.startswith("tuned")


@pytest.mark.parametrize(
    ("target", "kernel"), [("gpu_stream:1", "vectorized"), ("device_host", "xla")]
)
def test_only_the_host_takes_a_product_off_the_gpu(target, kernel):
    a, x = jax.ShapeDtypeStruct((4096, 4096), bf16), jax.ShapeDtypeStruct((4096,), bf16)
    assert jax_gemv.explain(computed_on(target)(matvec), a, x, device="h100")[0].kernel == kernel
