"""The benchmark's parts for decoders in several styles, for attention, and for experts."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import peers
from cpu_report import PLAIN, Goal, Result, ratio, table, time_of
from jax import Array, lax
from peers import lead_over

import jax_gemv
from jax_gemv._measure.cases import OURS, READ
from jax_gemv._measure.timing import cold_copies, compiled, race
from jax_gemv._product.verifying.random_operands import random_floats
from parts import generation
from parts.generation import SLOTS, TOKENS, Steps, per_token, rate

# isort: split
import llama_checkpoint
import llama_text
from llama import CALL_TOKENS, Llama

from parts import ordinary_decoder
from parts.tuned_decoder import Tuned, prefix_for, stack

STYLES = [f"{format}, {count} tokens" for format in ("bf16", "int8") for count in (16, 512)]
HEADLINE = STYLES[1]
"""Plain JAX runs on this one alone, since it takes seconds for each turn."""
TUNED, SCANNED, CARRIED, FUSED = "tuned by hand", "scanned", "carried", "with our attention"
EXPERTS, WIDTH, HIDDEN, PICKED = 16, 1024, 2048, 2


def _tuned(model: Tuned, weights: Any, prompt: list[int]) -> Steps:
    cache, first, zero = model.empty_cache(1, SLOTS), *np.zeros((2, 1), np.int32)

    def read() -> int:
        nonlocal cache, first
        given = np.array([prompt], np.int32), zero, zero + len(prompt) - 1
        first, cache = model.read(weights, cache, *given, prefix_for(len(prompt)))
        return int(first[0])

    def write() -> list[int]:
        nonlocal cache
        tokens, token = [], np.asarray(first)
        for start in range(len(prompt), len(prompt) + TOKENS, CALL_TOKENS):
            prefix = prefix_for(start + CALL_TOKENS)
            found, cache = model.write(weights, cache, token, zero + start, CALL_TOKENS, prefix)
            token = np.asarray(found)[:, -1]
            tokens += np.asarray(found)[0].tolist()
        return tokens

    return read, write


def _ordinary(weights: Any, prompt: list[int], is_plain: bool = False, **style: Any) -> Steps:
    forward = functools.partial(ordinary_decoder.forward, **style)
    step = jax.jit(
        forward if is_plain else jax_gemv.accelerate(forward, dequantize=True), donate_argnums=1
    )
    # Before JAX 0.11, XLA copies a bf16 array to update it.
    dtype = jnp.bfloat16 if jax.__version_info__ >= (0, 11) else jnp.float16
    cache = ordinary_decoder.empty_cache(SLOTS, dtype)

    def after(tokens: list[int], start: int) -> np.ndarray:
        nonlocal cache
        with jax.default_matmul_precision("default"):
            logits, cache = step(weights, cache, np.array(tokens, np.int32), np.int32(start))
        return np.asarray(logits)

    return generation.one_at_a_time(after, prompt)


def _our_attention(q: Array, k: Array, v: Array, mask: Array) -> Array:
    return jax_gemv.dot_product_attention(q, k, v, mask=mask)


def styles(case: str) -> Result:
    format, count = case.split(", ")[0], int(case.split()[1])
    folder = llama_checkpoint.find(llama_checkpoint.MODEL)
    checkpoint, tokenizer = jax_gemv.load(folder), llama_text.load(folder, {}).tokenizer
    prompt = tokenizer.encode(generation.TEXT * count).ids[:count]
    config, weights = llama_checkpoint.arrange(checkpoint, format)
    usual = jax.tree_util.tree_map_with_path(
        lambda path, w: w if "norm" in str(path) else llama_checkpoint.convert(w, format),
        ordinary_decoder.arrange(checkpoint),
    )
    engines = {
        OURS: generation.in_jax(Llama(config), weights, prompt, SLOTS),
        TUNED: _tuned(Tuned(config), stack(weights), prompt),
        SCANNED: _ordinary(usual, prompt),
        CARRIED: _ordinary(usual, prompt, carry=True),
        FUSED: _ordinary(usual, prompt, attention=_our_attention),
    }
    if case == HEADLINE:
        wide = jax.tree.map(lambda w: w.astype(jnp.float32), usual)
        engines[f"{PLAIN} on bf16"] = _ordinary(usual, prompt, is_plain=True)
        engines[f"{PLAIN} on f32"] = _ordinary(wide, prompt, is_plain=True)
    starts = {name: (read(), write()[0]) for name, (read, write) in engines.items()}
    if len(set(starts.values())) > 1:
        raise ArithmeticError(f"The decoders disagree on the first tokens of {case}: {starts}")
    found = race({name: per_token(write, TOKENS) for name, (_, write) in engines.items()}, 7)
    found |= race({f"prompt, {n}": per_token(engines[n][0], count) for n in (OURS, TUNED)}, 5)
    reading = found[f"prompt, {OURS}"].speedup_over(found[f"prompt, {TUNED}"])
    return Result.of(
        found,
        Goal("scanned against carried", found[SCANNED].speedup_over(found[CARRIED]), 0.9),
        Goal("our attention against tuned", found[FUSED].speedup_over(found[TUNED]), 0.85),
        Goal("the example against tuned", lead_over(found, TUNED), 1),
        Goal("its prompt against tuned", reading, 1.1),
    )


def attention(case: str) -> Result:
    """One query over 8192 bf16 slots of 8 x 128."""
    rng, slots, heads = np.random.default_rng(0), 8192, int(case.split()[0])
    cache = [random_floats(rng, (slots, 8, 128), jnp.bfloat16) for _ in "kv"]
    copies, q = cold_copies(cache), 8 * random_floats(rng, (1, heads, 128), np.float32)

    def ours(kv: Any, q: Array, mask: Array) -> Array:
        return jax_gemv.dot_product_attention(q, kv[0], kv[1], mask=mask)

    def plain(kv: Any, q: Array, mask: Array) -> Array:
        keys, values = (each.astype(q.dtype) for each in kv)
        return jax.nn.dot_product_attention(q, keys, values, mask=mask)

    def summed(kv: Any, q: Array, mask: Array) -> Array:
        keys, values = (each.astype(q.dtype)[:, :, None] for each in kv)
        scores = (q.reshape(8, -1, 128) * keys).sum(-1) / 128**0.5
        shares = jax.nn.softmax(jnp.where(mask[:, None, None], scores, -jnp.inf), axis=0)
        return (shares[..., None] * values).sum(0).reshape(q.shape)

    every, eighth = np.ones(slots, bool), np.arange(slots) < slots // 8
    more = [jax.tree.map(jnp.array, cache) for _ in range(4 * len(copies))]
    forms = {OURS: ours, f"{PLAIN} jax.nn": plain, f"{PLAIN} multiply, sum": summed}
    contenders = {name: compiled(form, copies, q, every) for name, form in forms.items()}
    for each in contenders.values():
        np.testing.assert_allclose(each.result, contenders[f"{PLAIN} jax.nn"].result, atol=1e-6)
    contenders["an eighth"] = compiled(ours, more, q, eighth)
    found = peers.race(contenders, 9, 2 * cache[0].nbytes)
    return Result.of(
        found,
        Goal("share of the streaming read", lead_over(found, READ), 0.85),
        Goal("speed with an eighth visible", 1 / lead_over(found, "an eighth"), 6),
        Goal("speed against plain JAX", lead_over(found, PLAIN), 0),
    )


def _ragged(w: Array, x: Array, picks: Array) -> Array:
    order = jnp.argsort(picks.ravel())
    sizes = jnp.bincount(picks.ravel(), length=len(w)).astype(np.int32)
    out = lax.ragged_dot(x[order // PICKED], w.astype(x.dtype), sizes)
    return out[jnp.argsort(order)].reshape(*picks.shape, -1)


SPELLINGS = {
    "take": lambda w, x, picks: jnp.einsum("td,tkdh->tkh", x, jnp.take(w, picks, axis=0)),
    "vmap": jax.vmap(jax.vmap(lambda w, x, i: x @ w[i], (None, None, 0)), (None, 0, 0)),
    "ragged_dot": _ragged,
}


def experts(case: str) -> Result:
    rng, tokens = np.random.default_rng(0), int(case.split()[0])
    w = random_floats(rng, (EXPERTS, WIDTH, HIDDEN), jnp.bfloat16)
    x = random_floats(rng, (tokens, WIDTH), np.float32)
    picks = np.argsort(rng.random((tokens, EXPERTS)))[:, :PICKED].astype(np.int32)
    copies = [jnp.array(w) for _ in range(16 if tokens == 1 else 2)]
    forms = {name: jax_gemv.accelerate(form) for name, form in SPELLINGS.items()}
    forms[OURS] = lambda w, x, picks: jax_gemv.vecmat(x[:, None], w, index=picks)
    contenders = {name: compiled(form, copies, x, picks) for name, form in forms.items()}
    exact = np.asarray(x[0], float) @ np.asarray(w[picks[0]], float)
    for each in contenders.values():
        np.testing.assert_allclose(each.result[0], exact, atol=1e-5)
    found = race(contenders)
    goals = [
        Goal(f"{n} against index=", found[n].speedup_over(found[OURS]), 0.9) for n in SPELLINGS
    ]
    plans = [plan for n in SPELLINGS for plan in jax_gemv.explain(forms[n], w, x, picks)]
    copied = sum(w.nbytes if plan.copied_bytes is None else plan.copied_bytes for plan in plans)
    return Result.of(found, *goals, Goal("bytes copied", copied, 0, at_most=True))


PARTS: dict[str, Any] = {
    "styles": (styles, STYLES),
    "attention": (attention, ["8 query heads", "32 query heads"]),
    "experts": (experts, ["1 token", "128 tokens"]),
}
_STYLES = {
    "Plain JAX": rate(PLAIN),
    "Ordinary": rate(SCANNED),
    "Its cache carried": rate(CARRIED),
    "With our attention": rate(FUSED),
    "Tuned by hand": rate(TUNED),
    "The example": rate(OURS),
    "Prompt: by hand": rate(f"prompt, {TUNED}"),
    "Prompt: the example": rate(f"prompt, {OURS}"),
}
_ATTENTION = {"Milliseconds": time_of(OURS), "Of a read's speed": ratio("streaming", ".0%")}
_ATTENTION |= {
    "Against plain JAX": ratio("plain", ".1f"),
    "With an eighth visible": ratio("eighth", ".1f"),
}
_EXPERTS = {"`index=`, ms": time_of(OURS)} | {f"`{name}`": ratio(name) for name in SPELLINGS}
TABLES = {
    "styles": table("styles", "Weights and prompt", _STYLES),
    "attention": table("attention", "One query", _ATTENTION),
    "experts": table("experts", "Experts for", _EXPERTS),
}
