"""Works through a large concrete array piece by piece, so that temporaries stay small."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

PIECE_ELEMENTS = 1 << 20
"""Measured on `quantize`: larger pieces leave the cache, and smaller ones cost more calls."""


def _is_cut(array: Any) -> bool:
    """A traced array is XLA's to schedule, and a sharded one is in pieces already."""
    if isinstance(array, jax.core.Tracer) or array.size <= PIECE_ELEMENTS:
        return False
    return isinstance(array, np.ndarray) or len(array.sharding.device_set) == 1


def pieces(array: Any, along: int) -> Iterator[tuple[int, Any]]:
    """Slices along one axis, with their starts. All have one shape, so the last two may overlap."""
    if not _is_cut(array):
        yield 0, array
        return
    size = array.shape[along]
    step = max(1, size * PIECE_ELEMENTS // array.size)
    for start in (*range(0, size - step, step), size - step):
        if isinstance(array, np.ndarray):
            yield start, array[(slice(None),) * along + (slice(start, start + step),)]
        else:
            yield start, _take(array, jax.device_put(np.int32(start)), step, along)


_take = jax.jit(lax.dynamic_slice_in_dim, static_argnums=(2, 3))


def _bits(part: jax.Array) -> jax.Array:
    """To update a slice of bf16, XLA's CPU back end would widen the whole array and narrow it."""
    return part.view(np.uint16) if part.dtype == jnp.bfloat16 else part


@functools.partial(jax.jit, static_argnums=(1, 2))
def _room_for(parts: Any, size: int, along: int) -> Any:
    def zeros(part: jax.Array) -> jax.Array:
        return jnp.zeros((*part.shape[:along], size, *part.shape[along + 1 :]), _bits(part).dtype)

    return jax.tree.map(zeros, parts)


@functools.partial(jax.jit, static_argnums=3, donate_argnums=0)
def _put(wholes: Any, parts: Any, start: jax.Array, along: int) -> Any:
    put = functools.partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=along)
    return jax.tree.map(put, wholes, jax.tree.map(_bits, parts))


_as_type = jax.jit(lax.bitcast_convert_type, static_argnums=1, donate_argnums=0)


def map_pieces(fn: Callable[[Any], Any], array: Any, axis: int) -> Any:
    """`fn(array)`, where `fn` turns each line along `axis`, -1 or -2, into a row of each leaf.

    So `fn` returns a pytree of `(..., M, n)` arrays, M being the matrix's other axis. Give it a
    compiled function: it gets pieces of one shape.
    """
    if not _is_cut(array):
        return fn(array)
    others = [i for i in range(array.ndim) if i != array.ndim + axis]
    along = max(others, key=lambda i: array.shape[i])
    wholes = None
    for start, piece in pieces(array, along):
        parts = fn(piece)
        if wholes is None:
            wholes = _room_for(parts, array.shape[along], others.index(along))
        wholes = _put(wholes, parts, jax.device_put(np.int32(start)), others.index(along))
        jax.block_until_ready(wholes)  # Else the pieces would queue up in memory.
    return jax.tree.map(lambda whole, part: _as_type(whole, part.dtype), wholes, parts)
