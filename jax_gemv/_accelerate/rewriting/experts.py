"""Views of the matrices that a gather or a slice takes from a stack, as of a model's experts.

Unlike those of `views/steps.py`, these need an equation or two of their own, for their indices.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal, Var, primitives

from jax_gemv._accelerate.rewriting.scope import Scope
from jax_gemv._accelerate.views.steps import can_be_viewed
from jax_gemv._accelerate.views.view import Piece, View
from jax_gemv._product.sharding.explicit import explicit_axes
from jax_gemv._util.jax_internals import aval_of, opened, regions

_LEAST_PART = 1 / 4
"""Derived: a product reads all of a matrix for a part of it. XLA merges those for the parts of one
fused weight, and a smaller part is sooner copied."""
_MOST_INLINED = 12


def _literal(value: int) -> Literal:
    return Literal(np.int32(value), jax.core.ShapedArray((), np.dtype(np.int32)))


def _column(column: int, indices: jax.Array) -> jax.Array:
    return lax.index_in_dim(indices, column, -1, keepdims=False)


def _starts(eqn: JaxprEqn, axes: list[int], scope: Scope) -> list[Any] | None:
    """Where `eqn` begins along these axes. A gather's have the shape of its batch."""
    if eqn.primitive is lax.dynamic_slice_p:
        return [eqn.invars[1 + axis] for axis in axes]
    if eqn.primitive is lax.slice_p:
        is_strided = any(stride != 1 for stride in eqn.params["strides"] or ())
        return None if is_strided else [_literal(eqn.params["start_indices"][a]) for a in axes]
    numbers, indices = eqn.params["dimension_numbers"], aval_of(eqn.invars[1])
    is_in_front = all(axis >= indices.ndim - 1 for axis in numbers.offset_dims)
    if not is_in_front or numbers.operand_batching_dims or axes[0] not in numbers.start_index_map:
        return None
    starts: list[Any] = []
    for axis in axes:
        if axis not in numbers.start_index_map:
            starts.append(_literal(0))
            continue
        starts.append(Var(indices.update(shape=indices.shape[:-1], sharding=None)))
        column = numbers.start_index_map.index(axis)
        scope.emit(eqn.replace(outvars=starts[-1:]), _column, column, eqn.invars[1])
    return starts


def _picked(view: View, eqn: JaxprEqn, scope: Scope) -> View | None:
    out, is_gather = aval_of(eqn.outvars[0]), eqn.primitive is lax.gather_p
    sizes = eqn.params["slice_sizes"] if is_gather else out.shape
    cuts = [axis for axis, size in enumerate(sizes) if size != view.shape[axis]]
    picks = [axis for axis in cuts if sizes[axis] == 1 and view.picked(axis, None) is not None]
    parts = [axis for axis in cuts if axis not in picks[:1]]
    if not picks or len(parts) > 1 or any(view.source_axis(axis) is None for axis in parts):
        return None
    if any(sizes[axis] < max(2, _LEAST_PART * view.shape[axis]) for axis in parts):
        return None
    fills = is_gather and eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    if fills:
        value, has_one_column = eqn.params["fill_value"], aval_of(eqn.invars[1]).shape[-1] == 1
        if parts or not has_one_column or not np.isnan(value):
            return None
    if (starts := _starts(eqn, [picks[0], *parts], scope)) is None:
        return None

    found = view.picked(picks[0], starts[0], aval_of(starts[0]).shape)
    assert found is not None
    for axis in parts:
        (whole,) = view.axes[axis]
        part = (Piece(whole.axis, 1, sizes[axis]),)
        axes = tuple(part if own == (whole,) else own for own in found.axes)
        found = found.replace(axes=axes, start=starts[1], cut=whole.axis)
    return found.replace(fills=fills).reshaped(out.shape)


def follow(eqn: JaxprEqn, scope: Scope) -> View | None:
    """The result of a gather or a slice as a view, or None."""
    if eqn.primitive not in (lax.gather_p, lax.dynamic_slice_p, lax.slice_p):
        return None
    operand, out = eqn.invars[0], aval_of(eqn.outvars[0])
    view = scope.view_of(operand)
    if view is None or not can_be_viewed(eqn.outvars[0]) or out.weak_type:
        return None
    if explicit_axes(out.sharding.mesh):
        return None
    found = _picked(view, eqn, scope) or _part(view, eqn, scope)
    if found is None and view.source is not operand:
        found = _picked(View.of(operand, operand.aval), eqn, scope)
    return found


def _part(view: View, eqn: JaxprEqn, scope: Scope) -> View | None:
    """Of matrices that are picked already, as in `w[e][:, :64]`."""
    if eqn.primitive is lax.gather_p or not view.picks or view.cut is not None:
        return None
    shape = aval_of(eqn.outvars[0]).shape
    cuts = [axis for axis, size in enumerate(shape) if size != view.shape[axis]]
    if len(cuts) != 1 or (along := view.source_axis(axis := cuts[0])) is None:
        return None
    is_large = shape[axis] >= max(2, _LEAST_PART * view.shape[axis])
    if not is_large or not view.is_argument or (starts := _starts(eqn, cuts, scope)) is None:
        return None
    axes = (*view.axes[:axis], (Piece(along, 1, shape[axis]),), *view.axes[axis + 1 :])
    return view.replace(axes=axes, start=starts[0], cut=along)


def is_small_gather(eqn: JaxprEqn) -> bool:
    """Whether it is a `jit` like that of `jnp.take`, whose view would need its inner indices."""
    if eqn.primitive is not primitives.jit_p or len(eqn.outvars) != 1 or regions(eqn) is None:
        return False
    body = opened(eqn.params["jaxpr"])
    if body.constvars or not 0 < len(body.eqns) <= _MOST_INLINED:
        return False
    last = body.eqns[-1]
    is_last = last.primitive is lax.gather_p and last.outvars[0] is body.outvars[0]
    return is_last and any(last.invars[0] is var and aval_of(var).ndim > 2 for var in body.invars)


def ragged_axis(eqn: JaxprEqn) -> int | None:
    """The summed axis of the stack, if `eqn` multiplies rows by their groups' matrices."""
    numbers, (lhs, rhs, sizes) = (
        eqn.params["ragged_dot_dimension_numbers"],
        map(aval_of, eqn.invars),
    )
    (left, right), batch = numbers.dot_dimension_numbers
    is_plain = (lhs.ndim, rhs.ndim, sizes.ndim) == (2, 3, 1) and not any(batch)
    is_plain &= tuple(numbers.lhs_ragged_dimensions) == tuple(numbers.rhs_group_dimensions) == (0,)
    is_plain &= tuple(left) == (1,) and eqn.params["group_offset"] is None
    return right[0] if is_plain else None


def ragged_as_picks(
    static: tuple[Any, ...], x: jax.Array, w: jax.Array, sizes: jax.Array
) -> jax.Array:
    """Each row times its group's matrix. Rows after the last group give 0."""
    axis, precision, dtype = static
    ends, rows = jnp.cumsum(sizes, dtype=np.int32), lax.iota(np.int32, len(x))
    groups = (rows[:, None] >= ends[:-1]).sum(-1, dtype=np.int32)
    picked = w.at[groups].get(mode="clip", wrap_negative_indices=False)
    out = lax.dot_general(x, picked, (((1,), (axis,)), ((0,), (0,))), precision, dtype)
    return jnp.where((rows < ends[-1])[:, None], out, 0)
