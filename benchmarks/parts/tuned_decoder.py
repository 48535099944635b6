"""A decoder that spells out by hand all that makes `matvec` and `vecmat` fast, as a baseline.

It stacks its layers for `index=`, carries its cache, reads only the filled slots with `rows=`, and
compiles a softmax for each power of two.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from llama import CALL_TOKENS
from llama_checkpoint import Weights
from llama_config import Config

import jax_gemv

CACHE_DTYPE = jnp.float16
LEAST_PREFIX = 128


class Span(NamedTuple):
    """Where the tokens of one pass lie, which all layers share."""

    positions: Array
    """(batch, tokens)"""
    cos: Array
    sin: Array
    prefix: int
    """A power of two that every position is below."""


def stack(weights: Weights) -> Weights:
    """Its layers must all have one format."""
    return weights | {"layers": jax.tree.map(lambda *w: jnp.stack(w), *weights["layers"])}


def next_power_of_two(n: int) -> int:
    return 2 ** math.ceil(math.log2(n))


def prefix_for(length: int) -> int:
    return next_power_of_two(max(LEAST_PREFIX, length))


@dataclass(frozen=True)
class Tuned:
    """Activations are f32 `(batch, tokens, width)`, whatever the weights' format."""

    config: Config

    def empty_cache(self, batch: int, slots: int) -> Any:
        """Keys and values. The slots are rounded up to a power of two."""
        c = self.config
        shape = (c.layers, 2, batch, c.kv_heads, prefix_for(slots), c.head_size)
        return jnp.zeros(shape, CACHE_DTYPE)

    def normalize(self, x: Array, gain: Array) -> Array:
        return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + self.config.norm_epsilon) * gain

    def span(self, positions: Array, prefix: int) -> Span:
        angles = positions[..., None, None] * np.array(self.config.rope_rates, np.float32)
        return Span(positions, jnp.cos(angles), jnp.sin(angles), prefix)

    def rotate(self, x: Array, span: Span) -> Array:
        first, second = jnp.split(x, 2, axis=-1)
        turned = [first * span.cos - second * span.sin, second * span.cos + first * span.sin]
        return jnp.concatenate(turned, axis=-1)

    def project(self, w: Any, number: Array, x: Array) -> Array:
        return jax_gemv.matvec(w[0], x, index=number, precision="default")

    def remember(self, cache: Any, number: Any, keys_values: Array, span: Span) -> Any:
        """Writes `(2, batch, kv_heads, tokens, head_size)` into the cache, in place."""
        for b, start in enumerate(span.positions[:, 0]):
            update = keys_values[None, :, b : b + 1].astype(cache.dtype)
            cache = lax.dynamic_update_slice(cache, update, (number, 0, b, 0, start, 0))
        return cache

    def recall(
        self, cache: Any, number: Any, queries: Array, weigh: Callable[[Array], Array], span: Span
    ) -> Array:
        """`weigh(queries @ keys.T) @ values`, for `(batch, kv_heads, n, head_size)` queries.

        The cache is seen as a stack of prefixes, and `index=` picks the first of each head, so the
        softmax is as long as the prefix. Within it, `rows=` reads only the slots that are filled.
        """
        prefixes = cache.reshape(-1, span.prefix, self.config.head_size)
        per_head = cache.shape[4] // span.prefix
        firsts = np.arange(0, len(prefixes), per_head, dtype="i4").reshape(*cache.shape[:4], 1)
        keys, values = jnp.asarray(firsts)[number]
        rows = span.positions[:, -1, None, None] + 1
        scores = jax_gemv.matvec(prefixes, queries, index=keys, rows=rows)
        return jax_gemv.vecmat(weigh(scores), prefixes, index=values, rows=rows)

    def attend(self, qkv: Array, cache: Any, number: Any, span: Span) -> tuple[Array, Any]:
        batch, tokens = span.positions.shape
        groups, size = self.config.kv_heads, self.config.head_size
        count = qkv.shape[-1] // size
        heads = qkv.reshape(batch, tokens, count, size)
        queries, keys, values = jnp.split(heads, [count - 2 * groups, count - groups], axis=2)
        keys_values = jnp.stack([self.rotate(keys, span), values]).swapaxes(2, 3)
        cache = self.remember(cache, number, keys_values, span)

        # The heads that share a key are more vectors of one product, which reads it once.
        queries = self.rotate(queries, span) * size**-0.5
        queries = queries.swapaxes(1, 2).reshape(batch, groups, -1, size)

        def weigh(scores: Array) -> Array:
            by_token = scores.reshape(batch, -1, tokens, span.prefix)
            is_past = jnp.arange(span.prefix) <= span.positions[:, None, :, None]
            return jax.nn.softmax(jnp.where(is_past, by_token, -jnp.inf)).reshape(scores.shape)

        attended = self.recall(cache, number, queries, weigh, span).reshape(batch, -1, tokens, size)
        return attended.swapaxes(1, 2).reshape(batch, tokens, -1), cache

    def layer(self, w: Weights, number: Any, x: Array, cache: Any, span: Span) -> tuple[Array, Any]:
        qkv = self.project(w["qkv"], number, self.normalize(x, w["attention_norm"]))
        attended, cache = self.attend(qkv, cache, number, span)
        x += self.project(w["output"], number, attended)
        gate_up = self.project(w["gate_up"], number, self.normalize(x, w["mlp_norm"]))
        gate, up = jnp.split(gate_up, 2, axis=-1)
        return x + self.project(w["down"], number, jax.nn.silu(gate) * up), cache

    def layers(self, stacks: Any, x: Array, cache: Any, span: Span) -> tuple[Array, Any]:
        """The loop carries the cache. As a `scan`'s input and output it would be copied."""

        def body(number: Array, carry: tuple[Array, Any]) -> tuple[Array, Any]:
            w = {name: w[number] if "norm" in name else w for name, w in stacks.items()}
            return self.layer(w, number, *carry, span)

        return lax.fori_loop(0, self.config.layers, body, (x, cache))

    def logits(
        self, weights: Weights, cache: Any, tokens: Array, starts: Array, last: Any, prefix: int
    ) -> tuple[Array, Any]:
        """One pass over `(batch, n)` tokens: the logits after each sequence's `last` of them."""
        span = self.span(starts[:, None] + jnp.arange(tokens.shape[1], dtype="i4"), prefix)
        x = weights["embedding"][tokens].astype(jnp.float32)
        x, cache = self.layers(weights["layers"], x, cache, span)
        x = self.normalize(x[jnp.arange(len(x)), last], weights["norm"])
        return jax_gemv.matvec(weights["embedding"], x, precision="default"), cache

    @functools.partial(jax.jit, static_argnames=("self", "prefix"), donate_argnames="cache")
    def read(
        self, weights: Weights, cache: Any, tokens: Array, starts: Array, last: Any, prefix: int
    ) -> tuple[Array, Any]:
        """The token after each sequence's `last`."""
        logits, cache = self.logits(weights, cache, tokens, starts, last, prefix)
        return logits.argmax(-1).astype(jnp.int32), cache

    @functools.partial(jax.jit, static_argnames=("self", "prefix"), donate_argnames="cache")
    def write(
        self, weights: Weights, cache: Any, token: Array, starts: Array, count: int, prefix: int
    ) -> tuple[Array, Any]:
        """`(batch, CALL_TOKENS)`, of which the first `count` are the tokens after `token`."""

        def body(i: Array, carry: Any) -> Any:
            tokens, token, cache = carry
            token, cache = self.read(weights, cache, token[:, None], starts + i, 0, prefix)
            return tokens.at[:, i].set(token), token, cache

        tokens = jnp.zeros((len(token), CALL_TOKENS), jnp.int32)
        tokens, _, cache = lax.fori_loop(0, count, body, (tokens, token, cache))
        return tokens, cache
