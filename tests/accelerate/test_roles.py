"""`quantize_model` tells weights from other matrices by their uses. No test does arithmetic."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from libraries import library
from oracle import f32

from jax_gemv import accelerate, matvec, quantize, quantize_model

pytestmark = pytest.mark.filterwarnings("ignore:jax_gemv.quantize_model")

D, WORDS, SLOTS, EXPERTS = 256, 512, 128, 64
X, TOKENS, ONE = np.ones((3, D), f32), np.arange(3, dtype=np.int32), np.int32(1)
SHAPES = {
    "w": (D, D),
    "w2": (D, D),
    "up": (D, 1024),
    "down": (1024, D),
    "fused": (3 * D, D),
    "layers": (SLOTS, D, D),
    "embed": (WORDS, D),
    "positions": (SLOTS, D),
    "head": (D, WORDS),
    "experts": (EXPERTS, D, 32),
    "experts_out": (EXPERTS, 32, D),
    "router": (D, EXPERTS),
    "expert_biases": (EXPERTS, D),
    "mask": (SLOTS, D),
    "cos": (SLOTS, D),
    "sin": (SLOTS, D),
    "gains": (SLOTS, D),
    "biases": (SLOTS, D),
    "keys": (4, SLOTS, 64),
    "values": (4, SLOTS, 64),
    "state": (64, D),
    "states": (1024, D),
    "a": (D, 32),
    "a2": (D, 32),
    "b": (32, D),
    "wide_a": (D, 128),
    "wide_b": (128, D),
    "b_up": (32, 1024),
}


def weights_of(fn, *args, params=None):
    """The names of the leaves that a format function is asked about."""
    asked = set()
    params = params or {name: jax.ShapeDtypeStruct(shape, f32) for name, shape in SHAPES.items()}

    def format(path, leaf):
        asked.add(jax.tree_util.keystr(path, simple=True, separator="."))

    jax.eval_shape(lambda params: quantize_model(fn, params, *args, format=format), params)
    return asked


def norm(x):
    x -= x.mean(-1, keepdims=True)
    return x * lax.rsqrt((x * x).mean(-1, keepdims=True))


def rope(p, x, i):
    left, right = jnp.split(x, 2, -1)
    return x * p["cos"][i] + jnp.concatenate([-right, left], -1) * p["sin"][i]


def scanned(p, tokens):
    def layer(x, own):
        w, gain, bias = own
        return x + rope(p, (norm(x) * gain) @ w + bias, tokens), None

    return lax.scan(layer, p["embed"][tokens], (p["layers"], p["gains"], p["biases"]))[0]


def looped(p, tokens):
    def layer(i, x):
        return (norm(x) * p["gains"][i]) @ p["layers"][i] + p["biases"][i]

    return lax.fori_loop(0, SLOTS, layer, p["embed"][tokens])


def unrolled(p, tokens):
    x = p["embed"][tokens]
    for i in range(2):
        x = (norm(x) * p["gains"][i] + p["biases"][i]) @ p["layers"][i]
    return x


@jax.custom_vjp
def with_its_own_gradient(x):
    return x


with_its_own_gradient.defvjp(lambda x: (x, None), lambda _, cotangent: (cotangent,))


def through_calls(p, tokens):
    x = jax.checkpoint(lambda table: checkpoint_name(table[tokens], "rows"))(p["embed"])
    x = lax.cond(tokens[0] > 0, with_its_own_gradient, jax.nn.relu, x)
    return jax.jit(jnp.matmul)(x, p["w"])


TABLES = {
    "through calls": (through_calls, "embed w"),
    "softmax": (lambda p, i: jax.nn.softmax(p["mask"][i]), ""),
    "one-hot mask": (lambda p, i: jax.nn.softmax(jax.nn.one_hot(i, SLOTS) @ p["mask"]), ""),
    "returned rows": (lambda p, i: p["mask"][i], ""),
    "position bias": (
        lambda p, i: jax.nn.softmax((e := p["embed"][i] @ p["w"]) @ e.T + p["mask"][i][:, :3]) @ e,
        "embed w",
    ),
    "logit bias": (lambda p, i: p["embed"][i] @ p["w"] + p["mask"][i], "embed w"),
    "compared": (lambda p, i: jnp.where(p["mask"][i] > 0, p["embed"][i], 0) @ p["w"], "embed w"),
    "rope": (lambda p, i: rope(p, p["embed"][i] @ p["w"], i) @ p["w2"], "embed w w2"),
    "sliced rope": (lambda p, i: rope(p, p["embed"][i], slice(3)) @ p["w"], "embed w"),
    "angles": (lambda p, i: (p["embed"][i] + jnp.cos(p["cos"][i])) @ p["w"], "embed w"),
    "one jitted lookup for two": (
        lambda p, i: (jnp.take(p["positions"], i, 0) @ p["w"]) * jnp.take(p["cos"], i, 0),
        "positions w",
    ),
    "scanned layers": (scanned, "embed layers"),
    "looped layers": (looped, "embed layers"),
    "unrolled layers": (unrolled, "embed layers"),
    "tied": (lambda p, i: norm(p["embed"][i]) @ p["embed"].T, "embed"),
    "scaled": (lambda p, i: norm(p["embed"][i] * D**0.5) @ p["w"], "embed w"),
    "padded": (lambda p, i: (p["embed"][i] * (i > 0)[:, None]) @ p["w"], "embed w"),
    "pooled": (lambda p, i: jax.nn.gelu(p["embed"][i].mean(0)) @ p["w"], "embed w"),
    "one-hot": (lambda p, i: norm(jax.nn.one_hot(i, WORDS) @ p["embed"]) @ p["w"], "embed w"),
    "positions": (
        lambda p, i: norm(p["embed"][i] + p["positions"][i]) @ p["w"],
        "embed positions w",
    ),
    "sliced positions": (
        lambda p, i: norm(p["embed"][i] + p["positions"][:3]) @ p["w"],
        "embed positions w",
    ),
    "positions after a product": (
        lambda p, i: (p["embed"][i] @ p["w"] + p["positions"][:3]) @ p["w2"],
        "embed positions w w2",
    ),
    "fixed tokens": (lambda p, i: norm(p["embed"][TOKENS]) @ p["w"], "embed w"),
    "fused": (lambda p, i: p["embed"][i] @ p["fused"][:D].T @ p["fused"][-D:].T, "embed fused"),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_table_is_a_weight_only_if_its_rows_are_embeddings(name):
    fn, expected = TABLES[name]
    assert weights_of(fn, TOKENS) == set(expected.split())


def test_a_weight_that_is_quantized_already_counts_as_one():
    def fn(p, i):
        return p["embed"][i] @ p["w"], p["states"] @ p["w"]

    params = {name: jax.ShapeDtypeStruct(SHAPES[name], f32) for name in ("embed", "states")}
    params["w"] = jax.eval_shape(lambda: quantize(jnp.ones((D, D)), "int8"))
    assert weights_of(fn, TOKENS, params=params) == {"embed"}


def all_experts(p, x):
    hidden = jax.nn.relu(jnp.einsum("td,edf->tef", x, p["experts"]))
    return jnp.einsum("tef,efd->ted", hidden, p["experts_out"])


def gathered(p, x, scores):
    gates, ids = lax.top_k(jax.nn.softmax(scores), 4)
    hidden = jax.nn.relu(jnp.einsum("td,tkdf->tkf", x, p["experts"][ids]))
    out = jnp.einsum("tkf,tkfd->tkd", hidden, p["experts_out"][ids]) + p["expert_biases"][ids]
    return (gates[..., None] * out).sum(1)


def top_one(p, x, scores):
    best = scores[0].argmax()
    return x[0] + jax.nn.relu(x[0] @ p["experts"][best]) @ p["experts_out"][best]


def dispatched(p, x, scores):
    chosen = jax.nn.one_hot(lax.top_k(jax.nn.sigmoid(scores), 4)[1], EXPERTS).sum(1)
    return jnp.einsum("te,ted->td", chosen, all_experts(p, x))


def one_by_one(p, x, scores):
    best = scores.argsort()[:, -1:]
    for e in range(2):
        x += jnp.where(best == e, jax.nn.relu(x @ p["experts"][e]) @ p["experts_out"][e], 0)
    return x


def weighted(gates_of):
    return lambda p, x, scores: (gates_of(scores)[..., None] * all_experts(p, x)).sum(1)


MIXTURES = {
    "gathered": gathered,
    "top one": top_one,
    "dispatched": dispatched,
    "soft": weighted(jax.nn.softmax),
    "largest": weighted(lambda scores: scores == scores.max(-1, keepdims=True)),
    "kth": weighted(lambda scores: scores >= jnp.sort(scores)[:, -4, None]),
    "picked results": lambda p, x, scores: all_experts(p, x)[0, scores[0].argmax()],
    "one by one": one_by_one,
}


@pytest.mark.parametrize("name", MIXTURES)
def test_a_router_stays_dense_and_its_experts_are_weights(name):
    def fn(p, x):
        x @= p["w"]
        return MIXTURES[name](p, x, norm(x) @ p["router"]) @ p["head"]

    assert weights_of(fn, X) == {"w", "experts", "experts_out", "head"}


@pytest.mark.parametrize(
    "use",
    [
        lambda p, x, best: lax.switch(best, [lambda: x @ p["w"]] * EXPERTS),
        lambda p, x, best: matvec(jnp.ones((EXPERTS, 8, D)), x @ p["w"], index=best),
        lambda p, x, best: lax.ragged_dot(
            (x @ p["w"])[None], jnp.ones((EXPERTS, D, 8)), jnp.bincount(best[None], length=EXPERTS)
        ),
    ],
    ids=["switch", "index", "ragged"],
)
def test_a_router_may_pick_a_branch_an_index_or_groups(use):
    assert weights_of(lambda p, x: use(p, x, (x @ p["router"]).argmax()), X[0]) == {"w"}


def logits_of(p, token):
    return norm(p["embed"][token] @ p["w"]) @ p["head"]


def nucleus(p, token):
    logits = logits_of(p, token)
    kept = jnp.cumsum(jax.nn.softmax(jnp.sort(logits))) > 0.1
    return jax.random.categorical(jax.random.key(0), jnp.where(kept, logits, -jnp.inf))


def generate(p, token):
    def step(carry):
        token, total = carry
        best = logits_of(p, token).argmax()
        return best, jnp.where(best > 0, total @ p["w"], total)

    return lax.while_loop(lambda carry: carry[0] > 0, step, (token, X))


@pytest.mark.parametrize(
    "fn",
    [
        lambda p, token: logits_of(p, token).argmax(),
        lambda p, token: lax.top_k(jax.nn.softmax(logits_of(p, token)), 4),
        lambda p, token: logits_of(p, logits_of(p, token).argmax()),
        accelerate(lambda p, token: jax.nn.log_softmax(logits_of(p, token))),
        nucleus,
        generate,
    ],
    ids=["argmax", "top_k", "twice", "accelerated", "nucleus", "generate"],
)
def test_the_output_matrix_is_no_router(fn):
    assert weights_of(fn, ONE) == {"embed", "w", "head"}


PAIRS = {
    "lora": (lambda p, x: x @ p["w"] + 2 * (x @ p["a"] @ p["b"]), "w"),
    "wide lora": (lambda p, x: x @ p["wide_a"] @ p["wide_b"] + (x @ p["w"] + 1), "w"),
    "merged lora": (lambda p, x: x @ p["w"] @ (p["up"] + p["a"] @ p["b_up"]), "w"),
    "bottleneck": (lambda p, x: (y := x @ p["w"]) + jax.nn.gelu(norm(y) @ p["a"]) @ p["b"], "w"),
    "narrow mlp": (lambda p, x: x + jax.nn.gelu(x @ p["wide_a"]) @ p["wide_b"], "wide_a wide_b"),
    "gated mlp": (lambda p, x: x + (jax.nn.silu(x @ p["a"]) * (x @ p["a2"])) @ p["b"], "a a2 b"),
    "latent": (lambda p, x: norm(x @ p["a"]) @ p["b_up"], "a b_up"),
    "two mlps": (
        lambda p, x: (y := x + jax.nn.relu(x @ p["up"]) @ p["down"]) + y @ p["up"] @ p["down"],
        "up down",
    ),
}


@pytest.mark.parametrize("name", PAIRS)
def test_a_thin_adapter_stays_dense_and_other_narrow_layers_do_not(name):
    fn, expected = PAIRS[name]
    assert weights_of(fn, X) == set(expected.split())


def test_flaxs_lora_stays_dense():
    nnx = library("flax.nnx")
    layer = nnx.eval_shape(lambda: nnx.LoRALinear(D, D, lora_rank=32, rngs=nnx.Rngs(0)))
    assert weights_of(lambda layer, x: layer(x), X, params=layer) == {"kernel.value"}


def attend(p, x):
    scores = jnp.einsum("hd,htd->ht", (x[0] @ p["w"]).reshape(4, 64), p["keys"])
    return jnp.einsum("ht,htd->hd", jax.nn.softmax(scores / 8), p["values"]).ravel() @ p["w2"]


def written_out_attention(p, x):
    scores = ((x @ p["w"])[:, None] * x).sum(-1)
    return (jax.nn.softmax(scores)[..., None] * x).sum(1) @ p["w2"]


STATES = {
    "read-only cache": (attend, "w w2"),
    "no cache": (written_out_attention, "w w2"),
    "recurrent": (lambda p, x: jnp.tanh(p["state"] @ p["w"] + x[0] @ p["w2"]), "w w2"),
    "larger than its weight": (lambda p, x: jnp.tanh(p["states"] @ p["w"] + x[0] @ p["w2"]), "w2"),
}


@pytest.mark.parametrize("name", STATES)
def test_a_state_among_the_parameters_is_no_weight(name):
    fn, expected = STATES[name]
    assert weights_of(fn, X) == set(expected.split())
