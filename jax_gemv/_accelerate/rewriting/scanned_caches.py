"""Keeps a cache in place that is a `scan`'s input and its output.

The scan would copy each layer's slice out, update that, and copy it into a new stack. Here the
stack is carried instead, and updated where it lies.
"""

import collections
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jax_gemv._accelerate.rewriting.scope import Scope
from jax_gemv._accelerate.views.steps import can_be_viewed
from jax_gemv._product.sharding.explicit import explicit_axes
from jax_gemv._util import jax_internals
from jax_gemv._util.jax_internals import opened, with_body


class Cache(NamedTuple):
    operand: int
    result: int
    """These count all of the scan's."""
    updates: list[JaxprEqn]
    """Each takes the one before, and nothing else does."""


def _overwrites(eqn: JaxprEqn) -> bool:
    """`.at[i].apply(f)` is a `scatter` too, with `f` as its way to update."""
    if eqn.primitive is lax.scatter_p and (how := eqn.params["update_jaxpr"]) is not None:
        return not how.eqns and how.outvars[0] is how.invars[1]
    return eqn.primitive in (lax.dynamic_update_slice_p, lax.scatter_p)


def _can_be_carried(stack: Any) -> bool:
    aval = stack.aval
    if not can_be_viewed(stack) or aval.ndim < 3 or explicit_axes(aval.sharding.mesh):
        return False
    return aval.dtype != jnp.bfloat16 or jax_internals.UPDATES_16_BITS_IN_PLACE


def find(eqn: JaxprEqn) -> list[Cache]:
    """The stacks whose slices are updated before any other use, and then stacked again."""
    body, (_, carries, stacks) = opened(eqn.params["jaxpr"]), jax_internals.scan_operands(eqn)
    users = collections.defaultdict(list)
    for each in body.eqns:
        for atom in each.invars:
            users[id(atom)].append(each)
    results = [id(atom) for atom in body.outvars]
    found = []
    for operand in range(len(eqn.invars) - len(stacks), len(eqn.invars)):
        var, updates = body.invars[operand], list[JaxprEqn]()
        while id(var) not in results and len(own := users[id(var)]) == 1:
            if not _overwrites(own[0]) or own[0].invars[0] is not var:
                break
            var, updates = own[0].outvars[0], [*updates, own[0]]
        is_restacked = results.count(id(var)) == 1 and results.index(id(var)) >= len(carries)
        if updates and is_restacked and _can_be_carried(eqn.invars[operand]):
            cache = Cache(operand, results.index(id(var)), updates)
            found += [cache] if eqn.outvars[cache.result].aval == eqn.invars[operand].aval else []
    return [] if eqn.effects else found


def _update_slice(_: None, stack: jax.Array, step: jax.Array, *operands: Any) -> jax.Array:
    update, *starts = operands
    starts = [step.astype(starts[0].dtype if starts[0].dtype.itemsize > 3 else np.int32), *starts]
    starts = [start.astype(starts[0].dtype) for start in starts]
    return lax.dynamic_update_slice(stack, update[None], starts, allow_negative_indices=False)


def _scatter(params: Any, stack: jax.Array, step: jax.Array, *operands: Any) -> jax.Array:
    (indices, updates), options = operands, dict(params)
    old = options.pop("dimension_numbers")

    def shifted(axes: Any) -> tuple[int, ...]:
        return tuple(axis + 1 for axis in axes)

    numbers = old._replace(
        inserted_window_dims=(0, *shifted(old.inserted_window_dims)),
        scatter_dims_to_operand_dims=(0, *shifted(old.scatter_dims_to_operand_dims)),
        operand_batching_dims=shifted(old.operand_batching_dims),
    )
    indices = indices.astype(indices.dtype if indices.dtype.itemsize > 3 else np.int32)
    steps = jnp.broadcast_to(step.astype(indices.dtype), (*indices.shape[:-1], 1))
    return lax.scatter(stack, jnp.concatenate([steps, indices], -1), updates, numbers, **options)


def _slice(_: None, stack: jax.Array, step: jax.Array) -> jax.Array:
    return lax.dynamic_index_in_dim(stack, step, keepdims=False, allow_negative_indices=False)


def _numbers(length: int) -> jax.Array:
    return lax.iota(np.int32, length)


def numbers(eqn: JaxprEqn, scope: Scope) -> Var:
    """A stack of the numbers of a scan's steps."""
    var = Var(jax.core.ShapedArray((eqn.params["length"],), np.dtype(np.int32)))
    scope.emit(eqn.replace(outvars=[var]), _numbers, eqn.params["length"])
    return var


def _in_place(update: JaxprEqn, stack: Var, step: Var, scope: Scope) -> list[JaxprEqn]:
    like = update.replace(outvars=[Var(stack.aval)])
    if update.primitive is lax.dynamic_update_slice_p:
        return scope.traced(like, _update_slice, None, stack, step, *update.invars[1:])
    names = "dimension_numbers", "indices_are_sorted", "unique_indices", "mode"
    params = tuple((name, update.params[name]) for name in names)
    return scope.traced(like, _scatter, params, stack, step, *update.invars[1:])


def carried(eqn: JaxprEqn, caches: list[Cache], scope: Scope) -> JaxprEqn:
    """The same scan, with these caches among its carries."""
    body, (consts, carries, _) = opened(eqn.params["jaxpr"]), jax_internals.scan_operands(eqn)
    step = Var(jax.core.ShapedArray((), np.dtype(np.int32)))
    before = [Var(eqn.invars[cache.operand].aval) for cache in caches]
    after, replaced = [], {}
    for cache, stack in zip(caches, before, strict=True):
        for update in cache.updates:
            replaced[id(update)] = steps = _in_place(update, stack, step, scope)
            stack = steps[-1].outvars[0]
        steps += scope.traced(update, _slice, None, stack, step)
        after.append(stack)

    def moved(atoms: Any, first: int, places: list[int], new: list[Any]) -> list[Any]:
        rest = [atom for i, atom in enumerate(atoms) if i >= first and i not in places]
        return [*atoms[:first], *new, *rest]

    operands, results = [c.operand for c in caches], [c.result for c in caches]
    first, count = len(consts) + len(carries), len(carries)
    new_body = with_body(
        eqn.params["jaxpr"],
        invars=[*moved(body.invars, first, operands, before), step],
        outvars=moved(body.outvars, count, results, after),
        eqns=[new for old in body.eqns for new in replaced.get(id(old), [old])],
    )
    outvars = moved(eqn.outvars, count, results, [eqn.outvars[i] for i in results])
    carries += [eqn.invars[i] for i in operands]
    stacks = [*moved(eqn.invars, first, operands, [])[first:], numbers(eqn, scope)]
    return jax_internals.with_scan_operands(
        eqn.replace(outvars=outvars), new_body, consts, carries, stacks
    )
