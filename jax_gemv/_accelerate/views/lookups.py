"""Reads some rows of a view, such as a token's embedding, from its source."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal

from jax_gemv._accelerate.views.view import View, clamped, scaled, size_of, without_gradients


class Lookup(NamedTuple):
    """A slice or a gather that takes whole rows along one axis."""

    axis: int
    start: Any
    """The first row of a slice, or the indices of a gather."""
    length: int
    """How many rows follow each start."""
    fills: bool = False
    """Whether an index that is out of bounds gives a fill value, and isn't clamped."""

    @staticmethod
    def of(eqn: JaxprEqn) -> "Lookup | None":
        operand: Any = eqn.invars[0].aval
        out: Any = eqn.outvars[0].aval
        sizes = eqn.params["slice_sizes"] if eqn.primitive is lax.gather_p else out.shape
        cut = [axis for axis, size in enumerate(sizes) if size != operand.shape[axis]]
        if len(cut) != 1:
            return None
        (axis,) = cut
        if eqn.primitive is lax.dynamic_slice_p:
            return Lookup(axis, eqn.invars[1 + axis], sizes[axis])
        if eqn.primitive is lax.slice_p:
            start = eqn.params["start_indices"][axis]
            if any(stride != 1 for stride in eqn.params["strides"] or ()):
                return None
            literal = Literal(np.int32(start), jax.core.ShapedArray((), np.dtype(np.int32)))
            return Lookup(axis, literal, sizes[axis])
        numbers = eqn.params["dimension_numbers"]
        if sizes[axis] != 1 or axis not in numbers.start_index_map or numbers.operand_batching_dims:
            return None
        fills = eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
        return Lookup(axis, eqn.invars[1], 1, fills)


def can_look_up(view: View, axis: int) -> bool:
    along, count = view.source_axis(axis), len(view.picks)
    if along is None or any(piece.axis < 0 for piece in view.pieces) or not view.has_whole_matrices:
        return False
    if not view.is_quantized:
        return True
    is_matrix = len(view.source_shape) - count == 2
    return (is_matrix or along == count) and jnp.finfo(view.dtype).bits < 64


def _rows(view: View, axis: int, rows: jax.Array) -> jax.Array:
    """`jnp.take` of the view, for a vector of rows that are in bounds."""
    view = without_gradients(view)
    picks = [
        clamped(pick.reshape(()), size - 1)
        for pick, size in zip(view.picks, view.source_shape, strict=False)
    ]
    (looked_up,) = view.axes[axis]
    along = looked_up.axis - len(picks)
    if not view.is_quantized:
        taken = view.source[(*picks, *[slice(None)] * along, rows)]
        taken = jnp.moveaxis(taken, 0, along) if picks else taken
    elif along:
        taken = view.source.T[(*picks, rows)].T
    else:
        taken = view.source[(*picks, rows)]
        taken = taken if isinstance(taken, jax.Array) else taken.dequantize()

    pieces = view.pieces
    taken = taken.reshape([len(rows) if piece == looked_up else piece.size for piece in pieces])
    taken = taken.transpose([pieces.index(piece) for own in view.axes for piece in own])
    shape = [len(rows) if i == axis else size_of(own) for i, own in enumerate(view.axes)]
    taken = taken.conj() if view.conjugated else taken
    return scaled(taken.reshape(shape), view)


def read_slice(static: tuple[int, int], view: View, start: jax.Array) -> jax.Array:
    axis, length = static
    first = clamped(start, view.shape[axis] - length)
    return _rows(view, axis, first + lax.iota(np.int32, length))


def read_gather(static: tuple[int, Any], view: View, indices: jax.Array) -> jax.Array:
    """Takes the rows, and lets the same gather arrange them, and fill in for missing ones."""
    axis, params = static[0], dict(static[1])
    column, last = params["dimension_numbers"].start_index_map.index(axis), view.shape[axis] - 1
    wanted = indices[..., column]
    rows = clamped(wanted, last)
    places = lax.iota(np.int32, rows.size).reshape(rows.shape)
    if params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
        places = jnp.where(rows.astype(wanted.dtype) == wanted, places, -1)
    indices = indices.astype(np.int32).at[..., column].set(places)
    params["indices_are_sorted"] = params["unique_indices"] = False
    return lax.gather(_rows(view, axis, rows.ravel()), indices, **params)
