"""llama.py's model in plain JAX, to compare it with."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from llama import CALL_TOKENS, Llama
from llama_checkpoint import Weights, dense


@dataclass(frozen=True)
class Plain(Llama):
    def product(self, w: Any, x: Array) -> Array:
        return jnp.einsum("mk,...k->...m", dense(w), x, precision="highest")

    def project(self, matrices: Sequence[Any], x: Array) -> Array:
        return jnp.concatenate([self.product(w, x) for w in matrices], axis=-1)

    def attend(self, queries: Array, keys: Array, values: Array, positions: Array) -> Array:
        is_past = jnp.arange(keys.shape[1]) <= positions[:, None, :, None]
        keys, values = keys.astype(queries.dtype), values.astype(queries.dtype)
        with jax.default_matmul_precision("highest"):
            return jax.nn.dot_product_attention(queries, keys, values, mask=is_past)

    def write(  # type: ignore[override]
        self, weights: Weights, cache: Any, token: Array, starts: Array, key: Array
    ) -> Any:
        """A call for each token. Before a loop, XLA would write out all the weights in f32."""
        tokens = []
        for i in range(CALL_TOKENS):
            logits, cache = _logits(self, weights, cache, token[:, None], starts + i)
            tokens.append(token := self.choose(logits, jax.random.fold_in(key, starts[0] + i)))
        return np.stack(tokens, axis=1), cache


_logits = jax.jit(Llama.logits, static_argnums=0, donate_argnums=2)


@dataclass(frozen=True)
class MultiplyAndSum(Plain):
    """Plain JAX's best form on a CPU, since XLA widens the weights as it sums."""

    def product(self, w: Any, x: Array) -> Array:
        if x.size > x.shape[-1]:
            return super().product(w, x)
        return (dense(w).astype(jnp.float32) * x[..., None, :]).sum(-1)


def timed(columns: Iterable[np.ndarray]) -> tuple[list[list[int]], float]:
    """All that `generate` yields, and each sequence's tokens per second after its first token.

    If there is only that one, the rate is that of the prompt's pass.
    """
    times, found = [time.perf_counter()], []
    for tokens in columns:
        times.append(time.perf_counter())
        found.append(tokens)
    texts = np.concatenate(found, axis=1)
    if len(found) == 1:
        return texts.tolist(), 1 / (times[1] - times[0])
    return texts.tolist(), (texts.shape[1] - 1) / (times[-1] - times[1])
