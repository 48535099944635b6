"""Lets `explain` list the products that are left to XLA while tracing.

Only while `explain` traces, such a product's result passes through an identity whose lowering
records the plan. Programs that run never hold it.
"""

from typing import Any

import jax
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir

from jax_gemv._product.explaining.copies import watching
from jax_gemv._product.explaining.plan import Plan, record
from jax_gemv._runtime import settings

left_alone_p = Primitive("jax_gemv_left_alone")


def left_alone_plan(eqn: JaxprEqn, why: str) -> Plan | None:
    """None unless `explain` is listening."""
    if settings.explanation.value is None:
        return None
    sides: list[Any] = [var.aval for var in eqn.invars]
    summed, batch = eqn.params["dimension_numbers"]
    shared = [{*summed[side], *batch[side]} for side in (0, 1)]
    has_matrix = any(
        size != 1
        for aval, axes in zip(sides, shared, strict=True)
        for axis, size in enumerate(aval.shape)
        if axis not in axes
    )
    product = " @ ".join(aval.str_short() for aval in sides)
    return Plan("xla", f"left alone: {why}", product, _has_matrix=has_matrix)


def noted(out: jax.Array, plan: Plan) -> jax.Array:
    """`out`, with the plan recorded where it is lowered."""
    return out if settings.explanation.value is None else left_alone_p.bind(out, plan=plan)


def note_left_alone(out: jax.Array, eqn: JaxprEqn, why: str) -> jax.Array:
    plan = left_alone_plan(eqn, why)
    return out if plan is None else left_alone_p.bind(out, plan=plan)


def _lower(ctx: mlir.LoweringRuleContext, value: Any, *, plan: Plan) -> list[Any]:
    with watching(ctx) as results:
        record(plan)
        results.append(value)
    return [value]


left_alone_p.def_abstract_eval(lambda aval, *, plan: aval)
ad.deflinear2(left_alone_p, lambda cotangent, _, *, plan: [left_alone_p.bind(cotangent, plan=plan)])
batching.defvectorized(left_alone_p)
mlir.register_lowering(left_alone_p, _lower, cacheable=False)
