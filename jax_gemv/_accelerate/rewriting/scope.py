"""One jaxpr while it is rewritten: its new equations, and the views of its variables."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from jax_gemv._accelerate.rewriting.rewriter import Rewriter
from jax_gemv._accelerate.views.steps import can_be_viewed
from jax_gemv._accelerate.views.view import View
from jax_gemv._util.jax_internals import trace


def inlined(jaxpr: Jaxpr, operands: Sequence[Any], like: JaxprEqn) -> list[JaxprEqn]:
    """The equations of `jaxpr` on these operands, with the results and the source of `like`."""
    names = dict(zip([*jaxpr.invars, *jaxpr.outvars], [*operands, *like.outvars], strict=True))
    eqns = []
    for eqn in jaxpr.eqns:
        invars = [atom if isinstance(atom, Literal) else names[atom] for atom in eqn.invars]
        outvars = [names.setdefault(var, Var(var.aval)) for var in eqn.outvars]
        eqns.append(eqn.replace(invars=invars, outvars=outvars, source_info=like.source_info))
    return eqns


class Scope:
    def __init__(self, rewriter: Rewriter, views: dict[Var, View]) -> None:
        self.rewriter = rewriter
        self.views = views
        self.eqns: list[JaxprEqn] = []
        self.makers: dict[int, JaxprEqn] = {}
        """By a variable's `id`, the equation that made it, as that was written."""
        self.updated: set[int] = set()
        """The `id`s of the variables that the jaxpr updates in place."""

    def view_of(self, atom: Any) -> View | None:
        if not can_be_viewed(atom):
            return None
        return self.views.get(atom) or View.of(atom, atom.aval)

    def emit(self, like: JaxprEqn, fn: Callable[..., Any], static: Hashable, *args: Any) -> None:
        """Computes the result of `like` by `fn(static, *args)`, with arrays for the variables."""
        self.eqns += self.traced(like, fn, static, *args)

    def traced(
        self, like: JaxprEqn, fn: Callable[..., Any], static: Hashable, *args: Any
    ) -> list[JaxprEqn]:
        """The equations that `emit` adds."""
        atoms, structure = jax.tree.flatten(args)
        avals = tuple(atom.aval for atom in atoms)
        key = fn, static, structure, avals, like.ctx
        if key not in self.rewriter.traces:

            def call(*arrays: jax.Array) -> jax.Array:
                return fn(static, *jax.tree.unflatten(structure, arrays))

            with like.ctx.manager:
                traced = trace(call, *avals)
                # A constant, such as a format's table, needs a closed jaxpr to hold it.
                self.rewriter.traces[key] = (
                    trace(jax.jit(call), *avals) if traced.consts else traced
                )
        return inlined(self.rewriter.traces[key].jaxpr, atoms, like)

    def needed(self, outvars: Iterable[Any]) -> tuple[list[JaxprEqn], set[Var]]:
        """The equations, less those that only make views that nothing needs; and what they use."""
        used = {atom for atom in outvars if isinstance(atom, Var)}
        kept = []
        for eqn in reversed(self.eqns):
            makes_view = any(var in self.views for var in eqn.outvars)
            if eqn.effects or not makes_view or not used.isdisjoint(eqn.outvars):
                kept.append(eqn)
                used.update(atom for atom in eqn.invars if isinstance(atom, Var))
        return kept[::-1], used
