"""Experts in their usual spellings, int8 arrays and scanned caches are all read in place."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax
from oracle import bf16, f16, f32, normal, wide

import jax_gemv
from jax_gemv import accelerate, explain, matvec, quantize_model, vecmat
from jax_gemv._util.jax_internals import UPDATES_16_BITS_IN_PLACE

E, D, H = 8, 256, 512


def ragged(w, x, i):
    order = jnp.argsort(i[:, 0])
    sizes = jnp.bincount(i[:, 0], length=len(w)).astype(np.int32)
    return lax.ragged_dot(x[order], w.astype(x.dtype), sizes)[jnp.argsort(order)]


def gated(gate, up):
    return jax.nn.silu(gate) * up


# Each takes the stack, tokens (T, D) and their two experts (T, 2).
SPELLINGS = {
    "take": lambda w, x, i: jnp.einsum("td,tkdh->tkh", x, jnp.take(w, i, axis=0)),
    "take one": lambda w, x, i: x @ jnp.take(w, i[0, 0], axis=0),
    "vmap": lambda w, x, i: jax.vmap(lambda x, i: x @ w[i])(x, i[:, 0]),
    "two vmaps": lambda w, x, i: jax.vmap(jax.vmap(lambda x, i: x @ w[i], (None, 0)))(x, i),
    "summed": lambda w, x, i: jnp.einsum("tkd,tkdh->th", jnp.stack([x, -2 * x], 1), w[i]),
    "halves": lambda w, x, i: gated(x @ w[i[0, 0], :, : H // 2], x @ w[i[0, 0], :, H // 2 :]),
    "halves of many": lambda w, x, i: gated(
        *(jnp.einsum("td,tkdh->tkh", x, w[i, :, own]) for own in np.s_[: H // 2, H // 2 :])
    ),
    "a part of a pick": lambda w, x, i: x @ w[i[0, 0]][:, H // 4 : H // 2],
    "ragged_dot": ragged,
}


def arguments(rng, tokens, dtype=bf16):
    w = (normal(rng, (E, D, H)) / 16).astype(dtype)
    return jnp.asarray(w), normal(rng, (tokens, D)), rng.integers(0, E, (tokens, 2), np.int32)


def assert_as_plain(got, fn, w, *others):
    with jax.enable_x64():
        expected = fn(jnp.asarray(wide(w)), *(wide(v) if v.dtype == f32 else v for v in others))
    np.testing.assert_allclose(got, expected, atol=2e-5 * np.nanmax(abs(expected)))


@pytest.mark.parametrize("tokens", [1, 24])
@pytest.mark.parametrize("name", SPELLINGS)
def test_experts_are_read_in_place(cpu, rng, name, tokens):
    fn, args = SPELLINGS[name], arguments(rng, tokens)
    plans = explain(accelerate(fn), *args)
    assert plans and all(p.kernel.startswith("cpu_") and p.copied_bytes == 0 for p in plans)
    assert plans.temporary_bytes < D * H + 16 * tokens * H * 4
    assert_as_plain(accelerate(fn)(*args), fn, *args)


@pytest.mark.parametrize("name", SPELLINGS)
def test_experts_are_quantized(platform, rng, name):
    fn, (w, *others) = SPELLINGS[name], arguments(rng, 3)
    q = quantize_model(fn, w, *others, format="int8")
    assert q.format == "int8" and q.axis == -2
    fast = accelerate(fn, dequantize=True)
    assert explain(fast, q, *others, device="cpu").temporary_bytes < D * H
    assert_as_plain(fast(q, *others), fn, q.dequantize(), *others)


@pytest.mark.parametrize("name", SPELLINGS)
def test_the_gradients_of_experts(cpu, rng, name):
    fn, args = SPELLINGS[name], arguments(rng, 5, f32)

    def gradients(fn):
        return jax.jit(jax.grad(lambda *args: jnp.sin(fn(*args)).sum(), (0, 1)))(*args)

    for got, expected in zip(gradients(accelerate(fn)), gradients(fn), strict=True):
        np.testing.assert_allclose(got, expected, atol=2e-5 * abs(expected).max())


@pytest.mark.parametrize("name", [name for name in SPELLINGS if name != "ragged_dot"])
def test_an_index_out_of_bounds_gives_what_it_does_in_jax(cpu, rng, name):
    fn, (w, x, i) = SPELLINGS[name], arguments(rng, 3)
    i[0, 0], i[1, 1], i[2, 0] = E + 3 * (name != "take one"), -2, -E - 1
    np.testing.assert_allclose(accelerate(fn)(w, x, i), jax.jit(fn)(w, x, i), atol=1e-4)


@given(sizes=st.lists(st.integers(0, 4), min_size=E, max_size=E))
def test_any_groups_of_a_ragged_dot(cpu, sizes):
    (w, x, _), sizes = arguments(np.random.default_rng(0), 32, f32), np.array(sizes, np.int32)
    expected, picked = np.zeros((32, H)), wide(w)[np.repeat(np.arange(E), sizes)].mT
    expected[: len(picked)] = oracle.matvec(picked, x[: len(picked)])
    np.testing.assert_allclose(RAGGED(x, w, sizes), expected, atol=2e-5)


RAGGED = accelerate(lax.ragged_dot)


@pytest.mark.parametrize("sizes", [np.int8([10, 10, 5, 5]), np.uint8([64, 64, 64, 64])])
def test_a_ragged_dot_has_more_rows_than_its_sizes_type_can_count(cpu, rng, sizes):
    x, w = normal(rng, (300, 32)), normal(rng, (4, 32, 48))
    groups, expected = np.repeat(np.arange(4), sizes), np.zeros((300, 48))
    expected[: len(groups)] = np.einsum("td,tdh->th", wide(x[: len(groups)]), wide(w[groups]))
    np.testing.assert_allclose(RAGGED(x, w, sizes), expected, atol=1e-4)


@pytest.mark.parametrize("format", ["bfloat16", "int4"])
@pytest.mark.parametrize("product", [matvec, lambda a, x, **k: vecmat(x, a, **k)], ids=["mk", "km"])
def test_a_tokens_bits_do_not_depend_on_who_shares_its_expert(cpu, rng, product, format):
    w, x = normal(rng, (4, 1024, 1024), bf16), normal(rng, (4, 1024))
    w = w if format == "bfloat16" else jax_gemv.quantize(w, format, group_size=32)
    alone, shared = (product(w, x, index=np.array(i)) for i in ([2, 1, 0, 3], [2, 1, 2, 2]))
    np.testing.assert_array_equal(alone[:2], shared[:2])
    np.testing.assert_allclose(shared[3], product(w, x[3], index=2), atol=1e-3)


BYTE_PRODUCTS = {
    "matvec": lambda w, x: matvec(w[0], x),
    "vecmat": lambda w, x: vecmat(x, w[0]),
    "index": lambda w, x: matvec(w, x, index=0),
    "cast": lambda w, x: matvec(w.astype(f32), x, index=0),
    "keras": accelerate(lambda w, x: x @ w[0].astype(f32)),
    "promoted": accelerate(lambda w, x: w[0] @ x),
}


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("name", BYTE_PRODUCTS)
def test_bytes_with_a_float_vector_run_on_the_kernels(platform, rng, name, dtype):
    w, x = rng.integers(0, 256, (2, 352, 352)).astype(dtype), normal(rng, 352)
    fn, own = BYTE_PRODUCTS[name], w[0].T if name in ("vecmat", "keras") else w[0]
    oracle.assert_small_outputs(platform.on_kernels(fn, w, x), own, x)
    if name not in ("matvec", "vecmat"):  # Those slice the stack themselves.
        assert explain(fn, w, x, device="cpu")[0].copied_bytes == 0


@pytest.mark.parametrize("dtype", [bf16, f32, np.complex64, np.int8], ids=str)
def test_bytes_in_odd_rows_and_with_other_vectors_are_as_in_jnp(cpu, rng, dtype):
    for width in (64, 70):
        w, x = rng.integers(-9, 9, (90, width), np.int8), rng.integers(-1, 2, width).astype(dtype)
        got, expected = matvec(w, x), jnp.matvec(w, x)
        assert got.dtype == expected.dtype
        np.testing.assert_array_equal(got, expected)
    gradient = jax.grad(lambda x: matvec(w, x).sum())(np.ones(70, f32))
    np.testing.assert_array_equal(gradient, w.sum(0))


WRITES = {
    "slice": lambda old, new, at: lax.dynamic_update_slice(old, new[None], (at, 0, 0)),
    "set": lambda old, new, at: old.at[at].set(new),
    "twice": lambda old, new, at: old.at[at].set(new).at[at + 1].set(-new),
}
READS = {
    "einsum": lambda q, k: jnp.einsum("ks,skd->kd", jnp.tanh(jnp.einsum("kd,skd->ks", q, k)), k),
    "ours": lambda q, k: jax_gemv.dot_product_attention(q[None], k, k)[0],
    "JAX's": lambda q, k: jax.nn.dot_product_attention(q[None].astype(k.dtype), k, k)[0].astype(
        f32
    ),
}


def decoder(write, read, reverse=False):
    def step(cache, x, at):
        def layer(x, own):
            own = WRITES[write](own, x.astype(own.dtype), at)
            return x + READS[read](x, own) / 64, own

        x, cache = lax.scan(layer, x, cache, reverse=reverse)
        return x, cache

    return step


@pytest.mark.parametrize("dtype", [f32, bf16] if UPDATES_16_BITS_IN_PLACE else [f32], ids=str)
@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("write", WRITES)
def test_a_scanned_cache_stays_in_place(cpu, rng, write, read, dtype):
    step = decoder(write, read, reverse=write == "set")
    cache, x = normal(rng, (4, 1024, 2, 64), dtype), normal(rng, (2, 64)) / 8
    fast = jax.jit(accelerate(step), donate_argnums=0)
    plans = explain(fast, cache, x, 5)
    assert plans.temporary_bytes < cache[0].nbytes / 4
    assert all(plan.kernel.startswith("cpu_") for plan in plans)
    for got, expected in zip(fast(jnp.array(cache), x, 5), jax.jit(step)(cache, x, 5), strict=True):
        np.testing.assert_allclose(wide(got), wide(expected), atol=1e-4 if dtype == f32 else 2e-2)


@pytest.mark.parametrize("read", ["einsum", "ours"])
def test_a_scanned_cache_is_differentiated_and_batched_as_written(cpu, rng, read):
    step, cache, x = decoder("slice", read), normal(rng, (16, 256, 2, 32)), normal(rng, (2, 2, 32))

    def gradient(step):
        def loss(cache, x):
            return sum((each**2).sum() for each in jax.vmap(step, (None, 0, None))(cache, x, 5))

        return jax.jit(jax.grad(loss, (0, 1))).lower(cache, x / 8).compile()

    ours, plain = gradient(accelerate(step)), gradient(step)
    assert (
        ours.memory_analysis().temp_size_in_bytes < 2 * plain.memory_analysis().temp_size_in_bytes
    )
    for got, expected in zip(ours(cache, x / 8), plain(cache, x / 8), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-4 * abs(expected).max())


@pytest.mark.parametrize("dtype", [bf16, f16], ids=str)
def test_both_products_of_jaxs_attention_are_taken(cpu, rng, dtype):
    q, k, v = (normal(rng, (count, 3, 64), dtype) for count in (1, 2048, 2048))
    fast = accelerate(jax.nn.dot_product_attention)
    assert [plan.kernel for plan in explain(fast, q, k, v)] == ["cpu_dot", "cpu_axpy"]
    expected = jax.nn.dot_product_attention(*(each.astype(f32) for each in (q, k, v)))
    np.testing.assert_allclose(wide(fast(q, k, v)), expected, atol=2e-3)


def test_a_function_that_is_applied_to_a_scanned_stack_is_kept(cpu):
    def fn(stack):
        return lax.scan(lambda _, layer: (None, layer.at[1].apply(jnp.sin)), None, stack)[1]

    stack = np.ones((2, 2, 2), np.float32)
    np.testing.assert_allclose(accelerate(fn)(stack), stack * [[1], [np.sin(1)]], rtol=1e-6)
