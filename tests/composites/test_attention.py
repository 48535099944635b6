"""`dot_product_attention`, against float64 and against JAX's own."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import P, lax
from jax.experimental import checkify
from oracle import bf16, f16, f32, f64, normal, wide

from jax_gemv import accelerate, dot_product_attention, explain
from jax_gemv._runtime import native


def visible(shape, mask=None, is_causal=False, local_window_size=None, **lengths):
    """As `(B, N, T, S)`."""
    t, s = np.indices(shape[2:])
    sees = np.ones(shape, bool) & (True if mask is None else mask) & ((s <= t) | (not is_causal))
    if local_window_size is not None:
        before, after = np.broadcast_to(local_window_size, 2)
        sees &= (s >= t - before) & (s <= t + after)
    for name, place in (("query_seq_lengths", t), ("key_value_seq_lengths", s)):
        if lengths.get(name) is not None:
            sees &= place < lengths[name][:, None, None, None]
    return sees


def exact(q, k, v, bias=None, scale=None, **hiding):
    """The result, and the size by which its error is bounded. A score's error moves its weight."""
    q, (k, v) = wide(q), (np.repeat(wide(each), q.shape[2] // k.shape[2], 2) for each in (k, v))
    sees = visible((len(q), q.shape[2], q.shape[1], k.shape[1]), **hiding)
    q, bias = (
        q * (q.shape[-1] ** -0.5 if scale is None else scale),
        0 if bias is None else wide(bias),
    )
    with np.errstate(invalid="ignore"):
        scores = np.where(sees, np.einsum("btnh,bsnh->bnts", q, k) + bias, -np.inf)
        sizes = np.where(sees, np.einsum("btnh,bsnh->bnts", abs(q), abs(k)) + abs(bias), 0)
        weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-1e300))
        weights /= np.maximum(weights.sum(-1, keepdims=True), 0.5)
        terms = np.where(sees[..., None], weights[..., None] * v.swapaxes(1, 2)[:, :, None], 0)
    size = abs(terms).sum(-2) * (1 + 2 * sizes.max(-1, keepdims=True, initial=0))
    return terms.sum(-2).swapaxes(1, 2), size.swapaxes(1, 2)


def assert_attends(got, *args, **options):
    oracle.assert_within_bound(np.asarray(got), *exact(*args, **options))


def operands(rng, batch=2, tokens=1, slots=150, keys=2, group=3, size=32, cache=bf16, query=f32):
    q = normal(rng, (batch, tokens, keys * group, size), query)
    return q, *(normal(rng, (batch, slots, keys, size), cache) for _ in "kv")


@st.composite
def cases(draw, cache=(f32, bf16, f16)):
    rng = np.random.default_rng(draw(st.integers(0, 999)))
    batch, keys, group = (int(rng.integers(1, most + 1)) for most in (2, 3, 5))
    tokens, slots = int(rng.choice([1, 1, 2, 5, 40])), int(rng.choice([1, 7, 64, 130, 300]))
    dtype, size = rng.choice(cache), int(rng.choice([3, 16, 40, 48, 64]))
    args = operands(rng, batch, tokens, slots, keys, group, size, dtype, rng.choice([f32, dtype]))

    def shape():
        return [size if rng.random() < 0.6 else 1 for size in (batch, keys * group, tokens, slots)]

    options = {
        "bias": normal(rng, shape()),
        "mask": rng.random(shape()) < rng.choice([0.05, 0.6]),
        "scale": 0.3,
        "is_causal": True,
        "query_seq_lengths": rng.integers(0, tokens + 2, batch, np.int32),
        "key_value_seq_lengths": rng.integers(0, slots + 2, batch, np.int32),
        "local_window_size": (int(rng.integers(9)), int(rng.integers(200))),
    }
    return args, {name: value for name, value in options.items() if rng.random() < 0.35}


def hiding(options):
    return {name: value for name, value in options.items() if name not in ("bias", "scale")}


def with_nan_where_hidden(q, k, v, options):
    sees = visible((len(q), q.shape[2], q.shape[1], k.shape[1]), **hiding(options))
    is_seen = sees.reshape(len(q), k.shape[2], -1, k.shape[1]).any(2).swapaxes(1, 2)[..., None]
    return (np.where(is_seen, each, np.array(np.nan, each.dtype)) for each in (k, v))


@given(case=cases())
def test_it_matches_float64_whatever_the_hidden_slots_hold(backend, case):
    (q, k, v), options = case
    before = backend.launches().get("cpu_attention", 0)
    got = dot_product_attention(q, *with_nan_where_hidden(q, k, v, options), **options)
    assert got.dtype == q.dtype
    assert_attends(got, q, k, v, **options)
    assert backend.is_cuda or backend.launches()["cpu_attention"] == before + 1


@given(case=cases(cache=(f32,)))
def test_results_and_gradients_match_jaxs_own_where_a_query_sees_anything(platform, case):
    (q, k, v), options = case
    sees = visible((len(q), q.shape[2], q.shape[1], k.shape[1]), **hiding(options))
    weights = normal(np.random.default_rng(0), q.shape) * sees.any(-1).swapaxes(1, 2)[..., None]
    bias = options.pop("bias", None)

    def gradients(attention, *args):
        def loss(*args):
            return (attention(*args, **options) * weights).sum()

        return jax.jit(jax.value_and_grad(loss, (0, 1, 2, 3)))(*args, bias)

    got = gradients(dot_product_attention, q, *with_nan_where_hidden(q, k, v, options))
    with jax.default_matmul_precision("highest"):
        expected = gradients(jax.nn.dot_product_attention, q, k, v)
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-6 * q.size**0.5 * (1 + abs(theirs).max()))


def test_gradients_match_float64s_differences(platform, rng, x64):
    q, k, v = operands(rng, tokens=3, slots=9, size=8, cache=f64, query=f64)
    changes = [normal(rng, each.shape, f64) for each in (q, k, v)]
    fn = functools.partial(dot_product_attention, local_window_size=2)
    ends = (
        exact(
            *(a + step * b for a, b in zip((q, k, v), changes, strict=True)), local_window_size=2
        )[0]
        for step in (1e-6, -1e-6)
    )
    np.testing.assert_allclose(
        jax.jvp(fn, [q, k, v], changes)[1], np.subtract(*ends) / 2e-6, atol=1e-7
    )


@pytest.mark.parametrize("tokens", [3, 40])
def test_nan_and_infinity_reach_just_the_queries_that_see_them(backend, rng, tokens):
    q, k, v = operands(rng, tokens=tokens, slots=40)
    v[0, 1, 0, 2], v[0, 2, 0, 3], v[1, 2, 1, 4], k[1, 1, 0, 0] = np.inf, np.nan, -np.inf, np.nan
    got = dot_product_attention(q, k, v, is_causal=True)
    assert np.isfinite(got[:, 0]).all()
    assert_attends(got, q, k, v, is_causal=True)


def test_a_long_cache_and_sharp_scores(backend, rng):
    q, k, v = operands(rng, batch=1, slots=4200, keys=1, group=2, size=16)
    assert_attends(dot_product_attention(q, k, v, scale=5.0), q, k, v, scale=5.0)


@pytest.mark.parametrize("tokens", [1, 50])
def test_the_bits_are_the_same_for_any_number_of_threads(cpu, rng, monkeypatch, tokens):
    args, found, own = operands(rng, tokens=tokens, slots=2000, size=64), set(), native.cpu()
    for threads in (1, 2, 7):
        monkeypatch.setattr(native, "cpu", functools.partial(type(own), own.isa, threads))
        found.add(np.asarray(jax.jit(lambda *a: dot_product_attention(*a))(*args)).tobytes())
    assert len(found) == 1


@pytest.mark.parametrize("index", [1, -1, 9])
@pytest.mark.parametrize("is_batched", [False, True])
def test_index_picks_a_layer(platform, rng, index, is_batched):
    q, k, v = operands(rng, batch=3)
    own = (q[:1], k[:, None], v[:, None]) if is_batched else (q[0], k, v)
    got = jax.jit(dot_product_attention)(*own, index=index).reshape(q[:1].shape)
    assert_attends(got, q[:1], k[None, min(index, 2)], v[None, min(index, 2)])


@pytest.mark.parametrize("mapped", ["q", "kv", "mask", "index", "q kv mask index"])
def test_vmap_over_any_operand(platform, rng, mapped):
    q, k, v = operands(rng, batch=12, slots=20)
    given = {"q": q[:6].reshape(3, 2, *q.shape[1:]), "mask": rng.random((3, 20)) < 0.5}
    given |= {
        "kv": np.stack([k, v], 1).reshape(3, 2, 2, 2, *k.shape[1:]),
        "index": np.arange(3) % 2,
    }

    def fn(own):
        return dot_product_attention(own["q"], *own["kv"], mask=own["mask"], index=own["index"])

    axes = {name: 0 if name in mapped.split() else None for name in given}
    got = jax.vmap(fn, (axes,))({n: a if axes[n] == 0 else a[0] for n, a in given.items()})
    for i in range(3):
        own = {name: array[i if axes[name] == 0 else 0] for name, array in given.items()}
        assert_attends(got[i], own["q"], *own["kv"][:, own["index"]], mask=own["mask"])


TRANSFORMS = {
    "export": lambda fn: lambda *args: jax.export.export(jax.jit(fn))(*args).call(*args),
    "checkpoint": jax.checkpoint,
    "accelerate": accelerate,
    "scan": lambda fn: lambda *args: lax.scan(lambda *_: (0, fn(*args)), 0, length=2)[1][1],
    "checkify": lambda fn: lambda *args: checkify.checkify(fn, checkify.float_checks)(*args)[1],
    "linearize": lambda fn: lambda q, k, v: jax.linearize(lambda v: fn(q, k, v), v)[1](v),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_under_other_transformations(cpu, rng, name):
    args, options = operands(rng, tokens=4, slots=9, cache=f32), {"local_window_size": (1, -1)}
    fn = functools.partial(dot_product_attention, **options)
    assert_attends(TRANSFORMS[name](fn)(*args), *args, **options)


@pytest.mark.parametrize("spec", [P("d"), P(None, None, "d")], ids=["batch", "heads"])
@pytest.mark.parametrize("kind", ["Auto", "Explicit", "Manual"])
def test_heads_or_batches_are_sharded(cpu, rng, kind, spec):
    args, mask = operands(rng, batch=4, tokens=2, keys=4), rng.random(150) < 0.5
    types = (jax.sharding.AxisType.Auto if kind == "Auto" else jax.sharding.AxisType.Explicit,)
    fn = functools.partial(dot_product_attention, mask=mask)
    with jax.set_mesh(jax.make_mesh((4,), ("d",), types, devices=jax.devices("cpu"))):
        placed = jax.device_put(args, spec)
        mapped = jax.shard_map(fn, in_specs=spec, out_specs=spec) if kind == "Manual" else fn
        compiled = jax.jit(mapped).lower(*placed).compile()
        got = compiled(*placed)
        jax.jit(jax.grad(lambda *args: mapped(*args).sum(), (0, 1)))(*placed)
    assert got.sharding.shard_shape(got.shape) == placed[0].sharding.shard_shape(got.shape)
    assert not re.search(r"all-gather|all-to-all", compiled.as_text())
    assert_attends(got, *args, mask=mask)


LAYOUTS = {
    "as it is": ((2048, 3, 64), (7, 0, 0), lambda c: c),
    "heads first": ((3, 2048, 64), (0, 7, 0), lambda c: c.swapaxes(0, 1)),
    "widened": ((2048, 3, 64), (7, 0, 0), lambda c: c.astype(f32)[None]),
    "flat": ((2048, 192), (7, 0), lambda c: c.reshape(2048, 3, 64)),
}


@pytest.mark.parametrize("tokens", [1, 256])
@pytest.mark.parametrize("name", LAYOUTS)
def test_a_cache_that_was_just_updated_is_not_copied_and_no_scores_are_kept(cpu, rng, name, tokens):
    shape, start, view = LAYOUTS[name]

    def step(cache, q):
        cache = lax.dynamic_update_slice(cache, jnp.ones([1] * len(shape), f16), start)
        return dot_product_attention(q, view(cache), view(cache), scale=1.0), cache

    cache, q = normal(rng, shape, f16), normal(rng, (tokens, 3, 64))
    (plan,) = plans = explain(jax.jit(step, donate_argnums=0), cache, q)
    assert (plan.kernel, plan.copied_bytes) == ("cpu_attention", 0)
    assert plans.temporary_bytes <= q.nbytes + 1024
    got, cache = jax.jit(step)(cache, q)
    assert_attends(got[None, :1], q[None, :1], *[view(cache).reshape(1, 2048, 3, 64)] * 2, scale=1)


def test_explain_says_where_it_is_two_products(rng):
    plans = explain(dot_product_attention, *operands(rng, slots=4096, size=128), device="h100")
    assert len(plans) == 2 and all("attention's two products" in plan.reason for plan in plans)


@pytest.mark.parametrize("empty", ["batch", "tokens", "slots"])
def test_empty_sizes(cpu, rng, empty):
    q, k, v = operands(rng, **{empty: 0})
    np.testing.assert_array_equal(dot_product_attention(q, k, v, is_causal=True), 0 * q)


Q, KV = np.ones((2, 3, 4, 8), f32), np.ones((2, 5, 2, 8), f32)


@pytest.mark.every_case
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"value": KV[:, :4]}, "value shape should be"),
        ({"value": KV.astype(f16)}, "value dtype should be float32"),
        ({"query": Q.astype(bf16)}, "query dtype should be float32"),
        ({"query": Q[:1]}, "query shape should be"),
        ({"query": Q[:, :, :3]}, "multiple of key/value heads, but got 3 vs 2"),
        ({"key": KV[None]}, "key ndim should be 4"),
        ({"mask": np.ones(5)}, "mask dtype should be bool"),
        ({"mask": np.ones(4, bool)}, "mask shape should be"),
        ({"bias": np.ones((2, 3, 5))}, "bias shape should be"),
        ({"key_value_seq_lengths": np.ones(3, np.int32)}, "key_value_seq_lengths shape should be"),
        ({"query_seq_lengths": np.ones(2, f32)}, "query_seq_lengths dtype should be int32"),
        ({"index": np.arange(2)}, "query shape|one integer"),
        ({"scale": np.ones(8)}, "scale must be one number"),
    ],
)
def test_what_does_not_fit_raises(changes, message):
    with pytest.raises(ValueError, match=message):
        dot_product_attention(**{"query": Q, "key": KV, "value": KV} | changes)
