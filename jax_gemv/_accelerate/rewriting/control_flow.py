"""Takes views into the bodies of calls, loops, branches and solvers, and out of them.

A body gets the leaves of the views that it reads as extra operands, and loses the real arrays that
it no longer needs.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var, primitives

from jax_gemv._accelerate.rewriting import scanned_caches, when_to_defer
from jax_gemv._accelerate.rewriting.body import Body, Stage
from jax_gemv._accelerate.rewriting.scope import Scope
from jax_gemv._accelerate.views.view import View, Views
from jax_gemv._util import jax_internals
from jax_gemv._util.jax_internals import Region, opened


class _Entered(NamedTuple):
    bodies: list[Body]
    extras: list[Any]
    kept: list[int]
    """Which of the extras and the operands, counted in that order, are still to be passed."""

    @property
    def changed(self) -> bool:
        return any(body.changed for body in self.bodies)


def _enter(
    scope: Scope, originals: Sequence[Any], operands: Sequence[Any], views: list[View | None]
) -> _Entered:
    """Rewrites bodies whose first inputs have these views. The first of those are `operands`."""
    detached, extras = Views.detach(views, operands)
    avals = [extra.aval for extra in extras]
    bodies = [scope.rewriter.body(jaxpr, detached, avals) for jaxpr in originals]
    used = [any(flags) for flags in zip(*(body.used for body in bodies), strict=True)]
    read = {id(extra) for extra, is_used in zip(extras, used, strict=False) if is_used}

    # To pass both a temporary and a copy of it would keep two arrays where the program has one.
    twice = [
        i
        for i, view in enumerate(views[: len(operands)])
        if view and not view.is_argument and id(view.source) in read and used[len(extras) + i]
    ]
    if twice:
        views = [None if i in twice else view for i, view in enumerate(views)]
        return _enter(scope, originals, operands, views)
    is_spare = [True] * len(extras) + [view is not None for view in views]
    is_spare += [False] * (len(used) - len(is_spare))
    return _Entered(bodies, extras, [i for i in range(len(used)) if used[i] or not is_spare[i]])


def cross(eqn: JaxprEqn, scope: Scope) -> None:
    """Adds `eqn` to `scope`, with any jaxprs that it holds rewritten."""
    if eqn.primitive is lax.scan_p:
        # A derivative would keep each step's carry, so a cache is carried only once none can come.
        stage, caches = scope.rewriter.stage, scanned_caches.find(eqn)
        if caches and stage is Stage.FINAL:
            _scan(scanned_caches.carried(eqn, caches, scope), scope)
        elif not (caches and stage is Stage.TRACED and when_to_defer.defer(eqn, scope)):
            _scan(eqn, scope)
    elif (regions := jax_internals.regions(eqn)) is not None:
        _regions(eqn, regions, scope)
    else:
        with_views = {name: _closed_off(param, eqn, scope) for name, param in eqn.params.items()}
        is_same = all(with_views[name] is param for name, param in eqn.params.items())
        scope.eqns.append(eqn if is_same else eqn.replace(params=with_views))


def _regions(eqn: JaxprEqn, regions: list[Region], scope: Scope) -> None:
    views = {id(atom): scope.view_of(atom) for atom in eqn.invars}
    if eqn.primitive is lax.cond_p and scope.rewriter.stage is not Stage.FINAL:
        picks = [key for key, view in views.items() if view and view.picks]
        may_wait = scope.rewriter.stage is Stage.TRACED and not eqn.effects
        if picks and may_wait and when_to_defer.defer(eqn, scope):
            return
        views |= dict.fromkeys(picks)

    changed, rewritten = False, []
    for region in regions:
        operands = region.operands
        entered = _enter(scope, region.bodies, operands, [views[id(atom)] for atom in operands])
        everything = [*entered.extras, *operands]
        if entered.changed:
            changed = True
            passed = [everything[i] for i in entered.kept if i < len(everything)]
            region = Region(passed, [body.taking(entered.kept) for body in entered.bodies])
        rewritten.append(region)
        if eqn.primitive in (primitives.jit_p, primitives.remat_p):
            _add_views(
                scope, eqn.outvars, entered.bodies[0].views_outside(dict(enumerate(everything)))
            )
    scope.eqns.append(jax_internals.with_regions(eqn, rewritten) if changed else eqn)


def _add_views(scope: Scope, outvars: Sequence[Var], views: Sequence[View | None]) -> None:
    scope.views |= {var: view for var, view in zip(outvars, views, strict=True) if view}


def _scan(eqn: JaxprEqn, scope: Scope) -> None:
    """Each slice of a stack is a pick, by the step's number: the scan would copy it out."""
    consts, carries, stacks = jax_internals.scan_operands(eqn)
    step = Var(jax.core.ShapedArray((), np.dtype(np.int32)))

    def piece(stack: Any) -> View | None:
        view = scope.view_of(stack)
        return view and (view.picked(0, step) or View.of(stack, stack.aval).picked(0, step))

    views = [*map(scope.view_of, consts), *[None] * len(carries), *map(piece, stacks)]
    entered = _enter(scope, [eqn.params["jaxpr"]], consts, views)
    (body,) = entered.bodies
    invariant = dict(enumerate([*entered.extras, *consts]))

    # A slice that is stacked again, as a derivative's residuals are, is a view of its stack.
    outputs = body.views_outside(invariant)[len(carries) :]
    slices = [v if v and v.has_whole_matrices and v.picks else None for v in outputs]
    restacked = [v.stacked() if v and v.picks[-1] is step else None for v in slices]
    _add_views(scope, eqn.outvars[len(carries) :], restacked)
    if not body.changed:
        scope.eqns.append(eqn)
        return

    everything = [*entered.extras, *eqn.invars]
    inputs = [i for i in entered.kept if everything[i] is not step]
    counted = [i for i in entered.kept if everything[i] is step]
    operands: list[Any] = [everything[i] for i in inputs]
    if counted:
        operands.append(scanned_caches.numbers(eqn, scope))
    first = sum(i in invariant for i in inputs)
    groups = operands[:first], carries, operands[first + len(carries) :]
    scope.eqns.append(jax_internals.with_scan_operands(eqn, body.taking(inputs + counted), *groups))


def _closed_off(param: Any, eqn: JaxprEqn, scope: Scope) -> Any:
    """The jaxprs in a parameter of any other equation, rewritten with no views of their inputs."""
    if isinstance(param, tuple):
        items = [_closed_off(item, eqn, scope) for item in param]
        is_same = all(new is old for new, old in zip(items, param, strict=True))
        return param if is_same else getattr(type(param), "_make", tuple)(items)
    if not isinstance(param, Jaxpr | ClosedJaxpr):
        return param
    inputs = [var.aval for var in opened(param).invars]
    if inputs and not any(isinstance(aval, jax.core.ShapedArray) for aval in inputs):
        return param  # A function of references alone is a Pallas kernel, which can't call ours.
    no_views = Views.detach([], [])[0]
    body = jax_internals.inside(eqn, lambda: scope.rewriter.body(param, no_views, []))
    return body.jaxpr if body.changed else param
