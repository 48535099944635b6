"""`quantize_model` and `dequantize=` put an unmodified model on quantized weights."""

import pickle
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from libraries import library
from oracle import bf16, f16, f32, normal

import jax_gemv
from jax_gemv import QuantizedMatrix, accelerate, explain, quantize_model

WIDTH, HEADS, HIDDEN, WORDS = 256, 4, 256, 256  # Each further shape is compiled for seconds.
TOKENS = np.array([3, 141], np.int32)


def is_quantized(leaf):
    return hasattr(leaf, "dequantize")


def dense(tree):
    def shown(leaf):
        return leaf.dequantize() if is_quantized(leaf) else leaf

    return jax.tree.map(shown, tree, is_leaf=is_quantized)


def formats(tree):
    def format(leaf):
        return getattr(leaf, "matrix", leaf).format if is_quantized(leaf) else None

    return jax.tree.map(format, tree, is_leaf=is_quantized)


def shapes_of(fn, params, *args, **options):
    """`quantize_model` without the arithmetic."""
    shapes = jax.tree.map(
        lambda shape: jax.ShapeDtypeStruct(shape, f32), params, is_leaf=lambda s: type(s) is tuple
    )
    return jax.eval_shape(lambda params: quantize_model(fn, params, *args, **options), shapes)


def linen_transformer():
    """Its layers are scanned, and its embeddings are tied."""
    nn = library("flax.linen")

    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            x += nn.MultiHeadDotProductAttention(HEADS)(nn.LayerNorm()(x))
            return x + nn.Dense(WIDTH)(nn.gelu(nn.Dense(HIDDEN)(nn.LayerNorm()(x)))), None

    class Transformer(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            embed = nn.Embed(WORDS, WIDTH)
            stacked = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "length": 2}
            return embed.attend(nn.scan(nn.remat(Block), **stacked)()(embed(tokens), None)[0])

    return Transformer().apply, jax.jit(Transformer().init)(jax.random.key(0), TOKENS), 7


def nnx_transformer():
    nnx = library("flax.nnx")

    class Transformer(nnx.Module):
        def __init__(self, rngs):
            options = {"param_dtype": bf16, "rngs": rngs}
            self.embed = nnx.Embed(WORDS, WIDTH, **options)
            self.norm = nnx.RMSNorm(WIDTH, **options)
            self.attention = nnx.MultiHeadAttention(HEADS, WIDTH, decode=False, **options)
            self.up = nnx.Linear(WIDTH, HIDDEN, **options)
            self.down = nnx.Linear(HIDDEN, WIDTH, **options)
            self.head = nnx.Linear(WIDTH, WORDS, **options)

        def __call__(self, tokens):
            x = self.embed(tokens)
            x += self.attention(self.norm(x))
            return self.head(x + self.down(nnx.gelu(self.up(x))))

    return lambda model, tokens: model(tokens), nnx.jit(lambda: Transformer(nnx.Rngs(0)))(), 8


def equinox_transformer():
    eqx = library("equinox")
    keys = jax.random.split(jax.random.key(0), 4)
    layers = (
        eqx.nn.Embedding(WORDS, WIDTH, key=keys[0]),
        eqx.nn.LayerNorm(WIDTH),
        eqx.nn.MultiheadAttention(HEADS, WIDTH, key=keys[1]),
        eqx.nn.MLP(WIDTH, WIDTH, HIDDEN, 1, key=keys[2]),
        eqx.nn.Linear(WIDTH, WORDS, key=keys[3]),
    )

    def apply(layers, tokens):
        embed, norm, attention, mlp, head = layers
        x = jax.vmap(embed)(tokens)
        x += attention(*[jax.vmap(norm)(x)] * 3)
        return jax.vmap(head)(x + jax.vmap(mlp)(x))

    return apply, layers, 8


@pytest.mark.parametrize("make", [linen_transformer, nnx_transformer, equinox_transformer])
@pytest.mark.thorough
def test_an_unmodified_transformer_is_quantized_in_two_lines(cpu, make):
    apply, params, matrices = make()
    small = quantize_model(apply, params, TOKENS, format="q4_k")
    fast = accelerate(apply, dequantize=f32)

    found = jax.tree.leaves(formats(small))
    assert len(found) == matrices and found.count("q4_k") == 6 and {*found} == {"q4_k", "q6_k"}
    for ours, theirs in zip(*map(jax.tree.leaves, (dense(small), params)), strict=True):
        if isinstance(theirs, jax.Array):  # 4 bits over about 4 deviations leave under a tenth.
            assert jnp.linalg.norm(ours - theirs) <= 0.1 * jnp.linalg.norm(theirs.astype(f32))

    with cpu.runs("cpu_dot"):
        got = np.asarray(fast(small, TOKENS))
    expected = apply(dense(small), TOKENS)
    assert jnp.linalg.norm(got - expected) < 1e-5 * jnp.linalg.norm(expected)

    plans = [plan for plan in explain(fast, small, TOKENS[:1]) if "_k[" in plan._product]
    assert len(plans) == 7 and not any(plan.copied_bytes for plan in plans)
    leaves, structure = jax.tree.flatten(small)
    arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)}

    def step(arrays, tokens):
        return fast(structure.unflatten(arrays.get(i, v) for i, v in enumerate(leaves)), tokens)

    memory = jax.jit(step).lower(arrays, TOKENS[:1]).compile().memory_analysis()
    assert memory.temp_size_in_bytes < WIDTH * WIDTH


EINSUMS = {
    "rows": ("mk,k->m", (64, 96), -1),
    "columns": ("km,k->m", (96, 64), -2),
    "experts": ("ekm,ek->em", (3, 96, 64), -2),
    "queries": ("dhk,d->hk", (96, 4, 16), None),
    "outputs": ("hkd,hk->d", (4, 24, 64), None),
    "scattered": ("ehdkm,ehk->emd", (2, 4, 8, 24, 8), None),
}


@pytest.mark.parametrize("name", EINSUMS)
def test_a_leaf_of_any_rank_is_quantized_along_what_is_summed(cpu, rng, tmp_path, name):
    subscripts, shape, axis = EINSUMS[name]
    sizes = dict(zip(subscripts, shape, strict=False))
    x_axes = subscripts.partition(",")[2].partition("-")[0]
    w, x = normal(rng, shape), normal(rng, [sizes[letter] for letter in x_axes])

    def apply(params, x):
        return jnp.einsum(subscripts, params["w"], x)

    small = quantize_model(apply, {"w": w}, x, format="int8", group_size=32)
    leaf = small["w"]
    assert (leaf.shape, leaf.ndim, leaf.dtype) == (shape, len(shape), f32)
    assert leaf.nbytes == w.size * (1 + 2 / 32) and getattr(leaf, "axis", None) == axis
    assert np.abs(leaf.dequantize() - w).max() < np.abs(w).max() / 127

    jax_gemv.save(tmp_path / "model.safetensors", small)
    loaded = jax_gemv.load(tmp_path / "model.safetensors", like={"w": w})
    fast = accelerate(apply, dequantize=True)
    (plan,) = explain(fast, loaded, x)
    assert not plan._decision.problem.transposed
    expected = np.einsum(subscripts, np.asarray(leaf.dequantize(), np.float64), x)
    np.testing.assert_allclose(cpu.on_kernels(fast, loaded, x), expected, atol=1e-4)

    stacked = jax.tree.map(lambda array: jnp.stack([array, array]), small)
    for batched in (jax.vmap(fast, (0, None)), lambda p, x: lax.map(lambda p: fast(p, x), p)):
        np.testing.assert_allclose(batched(stacked, x)[1], expected, atol=1e-4)


def test_only_the_leaves_that_products_and_lookups_alone_use_are_quantized():
    @jax.jit
    def prepared(params):
        return jax.tree.map(lambda leaf: leaf.astype(bf16), params)

    def apply(params, x):
        p = prepared(params)
        x = x @ p["weight"] + p["bias"] + p["table"][x.argmax()] + p["added"].sum(0)
        x = x @ p["down"] @ p["up"] + x @ p["squared"] ** 2 + x @ p["summed"] + p["summed"].sum()
        x = x @ p["fused"][:, :128] + x @ p["fused"][:, 128:]
        return (x[:32] @ p["small"]).sum() + x @ p["last"]

    square = (128, 128)
    params = dict.fromkeys(
        ["weight", "table", "added", "squared", "summed", "last", "unused"], square
    )
    params |= {
        "bias": (128,),
        "down": (128, 8),
        "up": (8, 128),
        "small": (32, 32),
        "fused": (128, 256),
    }
    with pytest.warns(UserWarning, match="leaves these dense"):
        found = formats(shapes_of(apply, params, np.ones(128, bf16), format="int8"))
    assert {name for name, format in found.items() if format} == {"weight", "table", "last"}


def language_model(params, token):
    return jnp.tanh(params["embed"][token] @ params["up"]) @ params["down"] @ params["head"]


def described(depth, **options):
    params = {"embed": (999, depth), "up": (depth, 256), "down": (256, depth), "head": (depth, 999)}
    small = shapes_of(language_model, params, np.int32(0), **options)
    return {name: is_quantized(q) and (q.format, q.group_size) for name, q in small.items()}


@pytest.mark.filterwarnings("ignore:jax_gemv.quantize_model")
@pytest.mark.parametrize(
    ("format", "group_size", "depth", "inside", "at_the_ends"),
    [
        ("q4_k", None, 512, ("q4_k", 32), ("q6_k", 16)),
        ("Q4_K", None, 576, ("uint4", 32), ("int8", 32)),
        ("q3_k", None, 576, ("iq4_nl", 32), ("int8", 32)),
        ("q5_k", None, 576, ("q5_1", 32), ("int8", 32)),
        ("q4_k", None, 100, ("int8", None), ("int8", None)),
        ("int4", 128, 576, ("int4", 96), ("int8", 32)),
        ("uint6", 64, 512, ("uint6", 64), ("uint6", 64)),
        (jnp.int8, None, 100, ("int8", None), ("int8", None)),
        ("int8", 32, 100, False, False),
    ],
)
def test_each_weight_gets_the_nearest_format_that_is_no_coarser(
    format, group_size, depth, inside, at_the_ends
):
    found = described(depth, format=format, group_size=group_size)
    assert (found["up"], found["embed"], found["head"]) == (inside, at_the_ends, at_the_ends)


def test_a_function_chooses_exactly():
    def format(path, array):
        assert array.ndim == 2
        return {"embed": "int4", "up": "q4_k", "head": "uint2"}.get(path[0].key)

    expected = {"embed": ("int4", 64), "up": ("q4_k", 32), "down": False, "head": ("uint2", 64)}
    assert described(512, format=format, group_size=64) == expected
    with pytest.raises(ValueError, match=r"params\['up'\]: q4_k needs .* multiple of 256, not 576"):
        described(576, format=format)


def test_a_long_prompt_finds_the_same_weights_and_quantized_ones_stay(rng):
    def apply(params, x):
        return x @ params[0] @ params[1]

    q = jax_gemv.quantize(normal(rng, (64, 64)), "int8", axis=0)
    first, second = quantize_model(
        apply, [q, normal(rng, (64, 64))], np.ones((999, 64), f32), format="int8"
    )
    assert first is q and second.axis == -2


def test_a_weight_that_gets_many_vectors_is_quantized_and_read_in_place(cpu):
    """As Whisper's does, which projects all of the encoder's frames at each step."""

    def step(params, x, frames):
        return frames @ params["key"] @ (x @ params["query"]) @ frames @ params["out"]

    params = dict.fromkeys(["key", "query", "out"], (1024, 1024))
    args = np.ones(1024, f32), np.ones((1500, 1024), f32)
    small = shapes_of(step, params, *args, format="int8")
    assert formats(small) == dict.fromkeys(params, "int8")
    key, *_ = jax_gemv.explain(jax_gemv.accelerate(step, dequantize=True), small, *args)
    assert (key.kernel, key.copied_bytes) == ("cpu_panel", 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "int9"}, "int9"),
        ({"format": "iq2_s"}, "read-only"),
        ({"format": "int4", "group_size": 7}, "group_size"),
        ({"format": "q4_k", "group_size": 64}, "group_size is 64"),
    ],
)
def test_a_bad_format_is_refused_before_anything_is_traced(options, message):
    with pytest.raises(ValueError, match=message):
        quantize_model(pytest.fail, {}, **options)


def test_dequantize_says_what_the_function_sees():
    q, seen = jax_gemv.quantize(np.ones((8, 32), f32), "int8"), []
    for dequantize in (False, True, bf16):
        accelerate(lambda *, w: seen.append(w), dequantize=dequantize)(w=q)
    assert isinstance(seen[0], QuantizedMatrix) and [w.dtype for w in seen[1:]] == [f32, bf16]
    for bad in (jnp.int8, None, "yes"):
        with pytest.raises(TypeError, match="dequantize must be True, False or a floating-point"):
            accelerate(abs, dequantize=bad)


def test_an_adapter_trains_over_frozen_quantized_layers(cpu, rng):
    def loss(adapter, stack, x):
        def layer(h, w):
            return jnp.tanh(lax.stop_gradient(w) @ h + adapter * h), None

        return lax.scan(layer, x, stack)[0].sum()

    q, x = jax_gemv.quantize(normal(rng, (3, 64, 64)) / 8, "int8"), normal(rng, 64)
    gradient = jax.grad(accelerate(loss, dequantize=True))
    expected = jax.grad(loss)(x, q.dequantize(), x)
    np.testing.assert_allclose(cpu.on_kernels(gradient, x, q, x), expected, atol=1e-4)
    assert [plan._decision.problem.format.name for plan in explain(gradient, x, q, x)] == [
        "int8"
    ] * 2


@pytest.mark.filterwarnings("error:jax_gemv")
def test_a_bf16_flax_decoder_with_a_cache_runs_under_the_two_lines(cpu):
    nn, types = library("flax.linen"), {"param_dtype": bf16}

    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return x + nn.MultiHeadDotProductAttention(HEADS, decode=True, **types)(x), None

    class Decoder(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            stacked = {"variable_axes": {"params": 0, "cache": 0}, "split_rngs": {"params": True}}
            x = nn.Embed(WORDS, 64, **types)(tokens)
            return nn.Dense(WORDS)(nn.scan(Block, length=2, **stacked)()(x, None)[0])

    def apply(variables, token):
        return Decoder().apply(variables, token, mutable="cache")

    variables = jax.jit(Decoder().init)(jax.random.key(0), np.zeros((1, 64), np.int32))
    small = quantize_model(apply, variables, TOKENS[None, :1], format="int8")
    fast, plain = accelerate(apply, dequantize=True), jax.jit(apply)
    assert len(jax.tree.leaves(formats(small))) == 6

    shown = jax.tree.map(lambda like, w: w.astype(like.dtype), variables, dense(small))
    for token in TOKENS.reshape(2, 1, 1):
        with cpu.runs("cpu_dot", "cpu_axpy"):  # The latter reads the cached values.
            got, cache = jax.block_until_ready(fast(small, token))
        expected, their_cache = plain(shown, token)
        assert jax.tree.map(jax.typeof, (got, cache)) == jax.tree.map(
            jax.typeof, (expected, their_cache)
        )
        # Each side rounds to bf16 about a dozen times, by 2⁻⁹ at most.
        assert jnp.linalg.norm(got - expected) < 24 * 2**-9 * jnp.linalg.norm(expected)
        small, shown = small | cache, shown | their_cache


def mixed_model(params, x):
    hidden = jnp.einsum("d,dhk->hk", x @ params["body"], params["heads"].astype(x.dtype))
    return hidden.ravel() @ params["head"]


def test_each_leaf_is_shown_in_its_own_type_wherever_it_has_been(rng, tmp_path):
    types = {"body": bf16, "heads": f16, "head": f32}
    shapes = {"body": (64, 64), "heads": (64, 2, 32), "head": (64, 64)}
    params = {name: normal(rng, shapes[name], types[name]) for name in types}
    small = quantize_model(mixed_model, params, np.ones(64, bf16), format="uint5")
    assert formats(small) == {"body": "uint5", "heads": "uint5", "head": "int8"}

    jax_gemv.save(path := tmp_path / "model.safetensors", small)
    exported = jax.export.export(jax.jit(lambda tree: tree))(small).serialize()
    for tree in (
        small,
        jax_gemv.load(path),
        jax_gemv.load(path, like=params),
        jax_gemv.load(path, like=small),
        pickle.loads(pickle.dumps(small)),
        jax.export.deserialize(exported).call(small),
    ):
        shown = jax.eval_shape(accelerate(dict, dequantize=True), tree)
        for leaves in tree, shown:
            assert {name: leaf.dtype for name, leaf in leaves.items()} == types
    assert small["body"].T.dtype == bf16 and "dtype=bfloat16" in repr(small["body"])


def test_an_array_in_several_places_becomes_one_matrix_that_suits_them_all(rng):
    def chain(layers, x):
        for w in layers:
            x = jnp.tanh(x @ w)
        return x

    w, x = normal(rng, (64, 64)), np.ones(64, f32)
    first, *others = quantize_model(chain, [w] * 8, x, format="uint5")
    assert first.format == "int8" and all(other is first for other in others)

    def language(p, token):
        return p["embed"][token] @ p["head"].T

    tied, token = {"embed": w, "head": w}, np.int32(0)
    for answers, expected in [(("int4", "int8"), "int8"), (("int8", None), None)]:
        by_name = dict(zip(tied, answers, strict=True))
        small = quantize_model(language, tied, token, format=lambda at, _, f=by_name: f[at[0].key])
        assert small["embed"] is small["head"] and formats(small)["head"] == expected

    with pytest.warns(UserWarning, match=r"params\[0\] \(100.0%\): tanh needs it whole"):
        small = quantize_model(lambda p, x: x @ p[0] + jnp.tanh(p[1]), [w, w], x, format="int8")
    assert small[0] is w and small[1] is w


@pytest.mark.parametrize("hidden", [-1e9, -np.inf])
def test_a_table_of_position_biases_keeps_its_values(hidden):
    distances = np.arange(256)[:, None] - np.arange(256)
    table = np.where(distances >= 0, -0.5 * distances, hidden).astype(f32)

    def attention(table, i):
        return jax.nn.softmax(table[i])

    with pytest.warns(UserWarning, match="its rows don't go on to a weight"):
        small = quantize_model(attention, table, np.int32(200), format="int8")
    got = accelerate(attention, dequantize=True)(small, np.int32(200))
    np.testing.assert_allclose(got[200], 1 - np.exp(-0.5), rtol=1e-6)


@pytest.mark.parametrize("place", [np.asarray, jnp.asarray])
def test_a_leaf_that_is_not_finite_is_no_weight(place):
    w = place(np.triu(np.full((64, 64), -np.inf, f32)))
    with pytest.warns(UserWarning, match="it holds NaN or infinity"):
        assert quantize_model(jnp.matmul, w, np.ones(64, f32), format=pytest.fail) is w


@pytest.mark.parametrize(
    ("use", "why"),
    [
        (lambda w, x: x @ w + jnp.linalg.norm(w), "mul needs it whole"),
        (lambda w, x: x @ jax.jit(jnp.sin)(w.T).T, "sin needs it whole"),
        (lambda w, x: x @ w[:, :160], "slice needs it whole"),
        (lambda w, x: (x @ w, w.T), "fn returns it"),
        (lambda w, x: x, "fn doesn't use it"),
    ],
)
def test_a_warning_names_a_large_leaf_that_is_left_its_share_and_why(use, why):
    def apply(p, x):
        return use(p["big"], x @ p["w"])

    params = {"w": (64, 64), "big": (64, 192)}
    message = re.escape(f"params['big'] (75.0%): {why}.")
    with pytest.warns(UserWarning, match=message) as caught:
        small = shapes_of(apply, params, np.ones(64, f32), format="int8")
    assert formats(small) == {"w": "int8", "big": None}
    assert [warning.filename for warning in caught] == [__file__]


def test_leaves_are_warned_of_only_if_they_are_large_together():
    def apply(p, x):
        return x @ p["w"], [jnp.tanh(w) for w in p["others"]]

    x, params = np.ones(1024, f32), {"w": (1024, 1024)}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        shapes_of(apply, params | {"others": [(64, 64)]}, x, format="int8")
    with pytest.warns(UserWarning, match=r"\[4\] \(0.4%\), 11 more \(4.0%\): tanh needs"):
        shapes_of(apply, params | {"others": [(64, 64)] * 16}, x, format="int8")
