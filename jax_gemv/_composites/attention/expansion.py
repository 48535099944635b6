"""Attention as our two products and a softmax."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_gemv._api import arguments
from jax_gemv._composites.attention.inputs import FAR, Inputs, Window, rank_of
from jax_gemv._product.form import STACK, Form, Operands
from jax_gemv._product.precision import Precision
from jax_gemv._product.xla.reference import clamp_index


def _for_each(fn: Callable[[Inputs], jax.Array], inputs: Inputs) -> jax.Array:
    """`fn`, mapped over the axes that `vmap` has added."""
    if inputs.query.ndim == 4:
        return fn(inputs)
    arrays, axes = inputs.named(), dict.fromkeys(inputs.named(), None)
    for name, array in inputs.named().items():
        if array.ndim - rank_of(name, inputs.index is not None) < inputs.query.ndim - 4:
            continue
        if len(array) == len(inputs.query):
            axes[name] = 0  # type: ignore[assignment]
        else:
            arrays[name] = lax.squeeze(array, [0])
    return jax.vmap(lambda own: _for_each(fn, Inputs(**own)), (axes,))(arrays)


class _Expansion:
    """Its scores lie as `(B, K, G, T, S)`, where `G` heads share each of `K` keys."""

    def __init__(self, inputs: Inputs, window: Window, precision: Precision) -> None:
        self.inputs, self.options = inputs, arguments.Options(precision, None, None, None)
        batch, tokens, heads, _ = inputs.query.shape
        slots, keys, _ = inputs.key.shape[-3:]
        self.shape = batch, keys, heads // keys, tokens, slots
        token, slot = (lax.broadcasted_iota(np.int32, (1, 1, 1, tokens, slots), i) for i in (3, 4))
        tests = [] if inputs.mask is None else [self._grouped(inputs.mask)]
        tests += [token - slot <= window.before] if window.before < FAR else []
        tests += [slot - token <= window.after] if window.after < FAR else []
        for counts, place in (inputs.token_counts, token), (inputs.slot_counts, slot):
            tests += [] if counts is None else [place < counts.reshape(-1, 1, 1, 1, 1)]
        self.visible = functools.reduce(operator.and_, tests, jnp.ones(slot.shape, bool))
        self.rows = inputs.slot_counts
        if not has_no_holes(inputs, window):
            last = jnp.where(self.visible, slot + 1, 0).max((1, 2, 3, 4), initial=0)
            self.rows = jnp.broadcast_to(last, (batch,))

    def _grouped(self, array: jax.Array) -> jax.Array:
        heads = (1, 1) if array.shape[1] == 1 else self.shape[1:3]
        return array.reshape(array.shape[0], *heads, *array.shape[2:])

    def _product(
        self, cache: jax.Array, index: Any, x: jax.Array, axes: str, out_axes: str
    ) -> jax.Array:
        index = index if cache.ndim == 5 else None
        stack = "" if index is None else STACK
        sizes = dict(zip("bkgtsh", (*self.shape, cache.shape[-1]), strict=True))
        form = Form(
            axes=Operands(a=stack + "bskh", x=axes, index="", rows="b"),
            out_axes=out_axes,
            out_shape=tuple(sizes[axis] for axis in out_axes),
            out_dtype=x.dtype,
            cutoff="" if self.rows is None else "s",
        )
        return arguments.run(Operands(cache, x, index=index, rows=self.rows), form, self.options)

    def weights(self, key: jax.Array) -> jax.Array:
        batch, keys, group, tokens, _ = self.shape
        query = self.inputs.query.reshape(batch, tokens, keys, group, key.shape[-1])
        scores = self._product(key, self.inputs.index, query, "btkgh", "bkgts")
        if self.inputs.bias is not None:
            scores += self._grouped(self.inputs.bias)
        scores = jnp.where(self.visible, scores, -np.inf)
        # Neither bound matters to a row that sees anything, whose largest weight is 1.
        least = jnp.finfo(scores.dtype).min
        largest = lax.stop_gradient(scores.max(-1, keepdims=True, initial=least))
        weights = jnp.exp(scores - largest)
        return weights / jnp.maximum(weights.sum(-1, keepdims=True), 0.5)

    def weighted(self, weights: jax.Array, value: jax.Array) -> jax.Array:
        out = self._product(value, self.inputs.index_of_values, weights, "bkgts", "btkgh")
        return out.reshape(self.inputs.query.shape)


def _layer(cache: jax.Array, index: Any) -> jax.Array:
    if index is None:
        return cache
    return lax.dynamic_index_in_dim(cache, clamp_index(index, len(cache)), keepdims=False)


def has_no_holes(inputs: Inputs, window: Window) -> bool:
    """Whether every query of a sequence sees just its first so many slots."""
    return inputs.mask is None and inputs.token_counts is None and window == Window()


def _in_place(inputs: Inputs, **how: Any) -> jax.Array:
    """Right, unless a hidden value before the last visible one isn't finite."""
    expansion = _Expansion(inputs, **how)
    return expansion.weighted(expansion.weights(inputs.key), inputs.value)


def _careful(inputs: Inputs, **how: Any) -> jax.Array:
    """NaN and infinity are taken out of the values, and put into the rows that see them."""
    expansion = _Expansion(inputs, **how)
    weights, value = expansion.weights(inputs.key), _layer(inputs.value, inputs.index_of_values)
    out = expansion.weighted(weights, jnp.where(jnp.isfinite(value), value, 0))
    sees = jnp.broadcast_to(expansion.visible, weights.shape).astype(weights.dtype)
    for infinity in (np.inf, -np.inf):
        is_there = (value == infinity) | jnp.isnan(value)
        out += jnp.where(expansion.weighted(sees, is_there.astype(value.dtype)) > 0, infinity, 0)
    return out


def _differentiable(inputs: Inputs, **how: Any) -> jax.Array:
    """The slots that no query sees are cleared, which keeps their NaN out of every gradient."""
    expansion = _Expansion(inputs, **how)
    is_seen = expansion.visible.any((2, 3)).swapaxes(1, 2)[..., None]
    layers = _layer(inputs.key, inputs.index), _layer(inputs.value, inputs.index_of_values)
    key, value = (jnp.where(is_seen, layer, 0) for layer in layers)
    return expansion.weighted(expansion.weights(key), value)


def expanded(inputs: Inputs, window: Window, precision: Precision) -> jax.Array:
    def run(way: Callable[..., jax.Array]) -> jax.Array:
        return _for_each(functools.partial(way, window=window, precision=precision), inputs)

    out = run(_in_place)
    if has_no_holes(inputs, window):
        return out
    return lax.cond(jnp.isfinite(out).all(), lambda: out, lambda: run(_careful))


def for_derivatives(inputs: Inputs, window: Window, precision: Precision) -> jax.Array:
    way = _in_place if has_no_holes(inputs, window) else _differentiable
    return _for_each(functools.partial(way, window=window, precision=precision), inputs)
