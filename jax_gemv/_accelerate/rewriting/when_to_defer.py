"""Decides which equations are rewritten again after each transformation, and wraps them."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, primitives

from jax_gemv._accelerate.rewriting.body import Stage
from jax_gemv._accelerate.rewriting.deferred_call import Deferred, deferred_p
from jax_gemv._accelerate.rewriting.scope import Scope
from jax_gemv._accelerate.views.view import Views
from jax_gemv._util import jax_internals

_CUSTOM_CALLS = (primitives.custom_jvp_call_p, primitives.custom_vjp_call_p)


def defer(eqn: JaxprEqn, scope: Scope, body: Any = None, *, is_opaque: bool = False) -> bool:
    """Adds `eqn` as a deferred call, unless that gains nothing.

    `body` is the jaxpr that computes its results, if that isn't the equation itself. `is_opaque`
    says that only the primitive's own rule can transpose it.
    """
    rewriter, original = scope.rewriter, jax_internals.as_jaxpr(eqn)
    views, extras = Views.detach([scope.view_of(atom) for atom in eqn.invars], eqn.invars)
    operands, avals = [*extras, *eqn.invars], [extra.aval for extra in extras]
    final = rewriter.at(Stage.FINAL).body(body or original, views, avals)
    lowered = final.jaxpr
    if rewriter.stage is Stage.FINAL:
        if not final.changed:
            return False
        kept = [i for i, is_used in enumerate(final.used) if is_used]
        operands, lowered = [operands[i] for i in kept], final.taking(kept)
    elif not final.changed:
        if not (_is_backward(eqn) or (body and _may_multiply(eqn, scope))):
            return False
        lowered = jax_internals.as_jaxpr(eqn, unused=avals)
    body = None if is_opaque else body or original
    call = Deferred(original, body, lowered, views, rewriter.for_deferred_calls())
    scope.eqns.append(eqn.replace(primitive=deferred_p, invars=operands, params={"call": call}))
    return True


def _is_backward(eqn: JaxprEqn) -> bool:
    """Whether it stands for a `custom_vjp`'s backward pass, which appears when it is transposed."""
    return eqn.primitive is primitives.custom_lin_p


def _may_multiply(eqn: JaxprEqn, scope: Scope) -> bool:
    """Whether its rules may hold products though it has none: it gives less than a weight."""
    largest = max((math.prod(_shape(var)) for var in eqn.outvars), default=0)
    return any(
        view.is_argument
        and len(view.axes) > 1
        and jnp.issubdtype(view.dtype, jnp.inexact)
        and math.prod(view.shape) > largest
        for view in map(scope.view_of, eqn.invars)
        if view is not None
    )


def _shape(atom: Any) -> tuple[int, ...]:
    return atom.aval.shape


def defer_own_rules(eqn: JaxprEqn, scope: Scope) -> bool:
    """Defers a custom derivative, or another library's primitive, such as Lineax's solve."""
    is_backward = _is_backward(eqn)
    if not (
        is_backward or eqn.primitive in _CUSTOM_CALLS or jax_internals.is_foreign(eqn.primitive)
    ):
        return False
    avals: list[Any] = [atom.aval for atom in (*eqn.invars, *eqn.outvars)]
    if eqn.effects or not all(isinstance(aval, jax.core.ShapedArray) for aval in avals):
        return False
    if any(jax.export.is_symbolic_dim(size) for aval in avals for size in aval.shape):
        return False
    if eqn.primitive in _CUSTOM_CALLS:
        return defer(eqn, scope, eqn.params["call_jaxpr"])
    if all(aval.ndim < 2 for aval in avals[: len(eqn.invars)]):
        return False
    if is_backward:
        return scope.rewriter.stage is not Stage.FINAL and defer(eqn, scope, is_opaque=True)
    body = jax_internals.implementation(eqn)
    return body is not None and defer(eqn, scope, body, is_opaque=True)
