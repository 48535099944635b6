"""Lets `explain` list the products that are left to XLA while tracing.

Only while `explain` traces, such a product's result passes through an identity whose lowering
records the plan, and which leaves nothing in the program.
"""

import math
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir

from jax_gemv._product.explaining.plan import Plan, record
from jax_gemv._product.explaining.source_lines import with_sources
from jax_gemv._runtime import settings

untaken_p = Primitive("jax_gemv_untaken")


def untaken_plan(eqn: JaxprEqn, why: str) -> Plan:
    sides: list[Any] = [var.aval for var in eqn.invars[:2]]
    if sparse := eqn.params.get("lhs_spinfo"):
        sides = [jax.core.ShapedArray(sparse.shape, sides[0].dtype), eqn.invars[-1].aval]
    shapes = [[size if isinstance(size, int) else 2 for size in aval.shape] for aval in sides]
    weights = max(map(math.prod, shapes))
    if eqn.primitive is lax.dot_general_p:
        summed, batch = eqn.params["dimension_numbers"]
        if weights == math.prod(shapes[0][axis] for axis in (*summed[0], *batch[0])):
            weights = 0  # Both sides are vectors.
    product = " @ ".join(aval.str_short() for aval in sides)
    return Plan("xla", f"left alone: {why}", product, _weights=weights)


def listed(out: jax.Array, plan: Plan) -> jax.Array:
    """`out`, with the plan recorded where it is lowered."""
    return out if settings.explanation.value is None else untaken_p.bind(out, plan=plan)


def _lower(ctx: mlir.LoweringRuleContext, value: Any, *, plan: Plan) -> list[Any]:
    with with_sources(ctx):
        record(plan)
    return [value]


untaken_p.def_abstract_eval(lambda aval, *, plan: aval)
ad.deflinear2(untaken_p, lambda cotangent, _, *, plan: [untaken_p.bind(cotangent, plan=plan)])
batching.defvectorized(untaken_p)
mlir.register_lowering(untaken_p, _lower, cacheable=False)
