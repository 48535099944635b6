"""The operations whose result is a view of their operand."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal, Primitive, primitives

from jax_gemv._accelerate.views.lookups import Lookup
from jax_gemv._accelerate.views.view import Scaling, View, whole_axes
from jax_gemv._product.form import BYTES, GAINS, KERNEL_TYPES
from jax_gemv._product.lowering.folding import cast_can_be_skipped
from jax_gemv._product.sharding.explicit import explicit_axes
from jax_gemv._util.jax_internals import aval_of
from jax_gemv._weights.formats import FLOATS

_LONG_VECTOR = 2**16
"""A vector this long may be a matrix that is yet to be reshaped. Shorter ones aren't followed."""

ViewOf = Callable[[Any], View | None]


def _same(view: View, eqn: JaxprEqn) -> View:
    return view


def _transpose(view: View, eqn: JaxprEqn) -> View:
    return view.transposed(eqn.params["permutation"])


def _reshape(view: View, eqn: JaxprEqn) -> View | None:
    before, after = aval_of(eqn.invars[0]), aval_of(eqn.outvars[0])
    if before.size != after.size:
        return None
    if eqn.primitive is lax.reshape_p and eqn.params["dimensions"] is not None:
        view = view.transposed(eqn.params["dimensions"])
    if eqn.primitive is lax.squeeze_p:
        dropped = eqn.params["dimensions"]
        if not any(view.axes[axis] for axis in dropped):
            return view.transposed(i for i in range(before.ndim) if i not in dropped)
    if eqn.primitive is lax.broadcast_in_dim_p:
        view = view.transposed(np.argsort(eqn.params["broadcast_dimensions"]))
    return None if explicit_axes(after.sharding.mesh) else view.reshaped(after.shape)


def _cast(view: View, eqn: JaxprEqn) -> View | None:
    """Dequantized weights may be narrowed too: that rounding is far finer than their own."""
    dtype = aval_of(eqn.outvars[0]).dtype
    if view.dtype.name not in (*BYTES, *KERNEL_TYPES) or dtype.name not in KERNEL_TYPES:
        return None
    is_undone = not view.is_quantized and not view.scalars and dtype == aval_of(view.source).dtype
    is_coarse = (view.is_quantized or view.label is not None) and view.dtype.kind != "c"
    if view.scalars and jnp.finfo(view.dtype).bits == 64:
        is_coarse = False  # The scalars may be beyond the range of the narrower type's sums.
    is_exact = cast_can_be_skipped(view.dtype, dtype, x=dtype)  # `read` widens x if it must.
    return view.replace(dtype=dtype) if is_exact or is_undone or is_coarse else None


def _conjugate(view: View, eqn: JaxprEqn) -> View:
    return view.conjugate().replace(dtype=aval_of(eqn.outvars[0]).dtype)


def _negate(view: View, eqn: JaxprEqn) -> View | None:
    return view.replace(negated=not view.negated) if view.dtype.name in KERNEL_TYPES else None


def _scale(view: View, eqn: JaxprEqn) -> View | None:
    scalar, out = eqn.invars[1 - _operand(eqn)], aval_of(eqn.outvars[0])
    is_scalar = aval_of(scalar).size == 1 and out.shape == view.shape
    if not is_scalar or view.dtype.name not in KERNEL_TYPES or len(view.scalars) == len(GAINS):
        return None
    if out.dtype != view.dtype and jnp.finfo(out.dtype).dtype != view.dtype:
        return None  # Only a complex scalar may change the type.
    scalings = (*view.scalings, Scaling(divides=eqn.primitive is lax.div_p))
    return view.replace(scalars=(*view.scalars, scalar), scalings=scalings, dtype=out.dtype)


def _freeze(view: View, eqn: JaxprEqn) -> View:
    return view.replace(frozen=len(view.scalars))


def _pick(view: View, eqn: JaxprEqn) -> View | None:
    lookup = Lookup.of(eqn)
    if lookup is None or lookup.length != 1:
        return None
    picked = view.picked(lookup.axis, lookup.start)
    if picked is None:
        return None
    return picked.replace(axes=(*picked.axes[: lookup.axis], (), *picked.axes[lookup.axis :]))


_STEPS: dict[Primitive, Callable[[View, JaxprEqn], View | None]] = {
    lax.transpose_p: _transpose,
    lax.reshape_p: _reshape,
    lax.squeeze_p: _reshape,
    lax.broadcast_in_dim_p: _reshape,
    lax.convert_element_type_p: _cast,
    lax.conj_p: _conjugate,
    lax.neg_p: _negate,
    lax.mul_p: _scale,
    lax.div_p: _scale,
    lax.copy_p: _same,
    primitives.name_p: _same,
    primitives.stop_gradient_p: _freeze,
    lax.slice_p: _pick,
    lax.dynamic_slice_p: _pick,
}


def _operand(eqn: JaxprEqn) -> int:
    """Which operand the result may be a view of."""
    return int(eqn.primitive is lax.mul_p and math.prod(aval_of(eqn.invars[0]).shape) == 1)


def follow(eqn: JaxprEqn, view_of: ViewOf) -> View | None:
    """The result of `eqn` as a view, or None."""
    step = _STEPS.get(eqn.primitive)
    if step is None or not can_be_viewed(eqn.outvars[0]) or aval_of(eqn.outvars[0]).weak_type:
        return None
    operand = eqn.invars[_operand(eqn)]
    view = view_of(operand)
    if view is None or (len(view.axes) < 2 and aval_of(operand).size < _LONG_VECTOR):
        return None
    found = step(view, eqn)
    if found is None and view.source is not operand:
        found = step(View.of(operand, operand.aval), eqn)  # The real array is a source too.
    return found


def can_be_viewed(atom: Any) -> bool:
    aval = atom.aval
    if isinstance(atom, Literal) or not isinstance(aval, jax.core.ShapedArray):
        return False
    is_known = all(isinstance(size, int) and size > 0 for size in aval.shape)
    return aval.ndim > 0 and is_known and jnp.issubdtype(aval.dtype, jnp.number)


def picked_together(leaves: list[Any], view_of: ViewOf) -> View | None:
    """If a quantized matrix's leaves are the same pick, a view whose source lists the stacks."""

    def identity(view: View) -> list[Any]:
        return [int(pick.val) if isinstance(pick, Literal) else pick for pick in view.picks]

    views = [view for leaf in leaves if (view := view_of(leaf)) is not None]
    if len(views) < len(leaves) or not all(view.is_bare_pick for view in views):
        return None
    frozen = {view.frozen for view in views if view.dtype.name in FLOATS} or {None}
    if len(frozen) > 1 or any(identity(view) != identity(views[0]) for view in views):
        return None
    return views[0].replace(source=[view.source for view in views], frozen=frozen.pop())


def dequantized(eqn: JaxprEqn, structure: Any, view_of: ViewOf) -> View:
    """The result of a call of `QuantizedMatrix.dequantize`."""
    out = aval_of(eqn.outvars[0])
    view = picked_together(eqn.invars, view_of) or View.of(eqn.invars, out)
    count = len(view.picks)
    return view.replace(
        source=jax.tree.unflatten(structure, view.source),
        source_shape=(*view.source_shape[:count], *out.shape),
        axes=whole_axes(out.shape, first=count),
        dtype=out.dtype,
        is_argument=True,
    )
