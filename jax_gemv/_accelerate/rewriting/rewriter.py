"""`Rewriter`: rewrites each of a program's jaxprs once, however often it is called."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Var

from jax_gemv._accelerate.rewriting.body import Body, Stage
from jax_gemv._accelerate.views.view import View, Views
from jax_gemv._product.form import Form
from jax_gemv._util.jax_internals import evaluate, trace

OnUse = Callable[[View, JaxprEqn, int], None]


@dataclass(eq=False)
class Rewriter:
    """Holds the caches of one program, so that a function called many times stays one function."""

    rewrite: Callable[["Rewriter", Any, Views, list[Var]], Body]
    """Rewrites one jaxpr, and comes back here for those inside it."""
    stage: Stage = Stage.TRACED
    on_use: OnUse | None = None
    """Is told of each product and lookup with a labelled view, and which operand that is."""
    bodies: dict[Hashable, Body] = field(default_factory=dict)
    traces: dict[Hashable, Any] = field(default_factory=dict)
    forms: dict[Hashable, tuple[int, Form]] = field(default_factory=dict)
    _next: list["Rewriter"] = field(default_factory=list)

    def at(self, stage: Stage) -> "Rewriter":
        return replace(self, stage=stage)

    def for_deferred_calls(self) -> "Rewriter":
        """One with other caches, which all the calls that this one defers share.

        These caches hold the jaxprs that hold the calls. JAX keeps what it derives from a jaxpr for
        as long as the jaxpr lives, so a call that held them would keep both alive for good.
        """
        if not self._next:
            self._next.append(Rewriter(self.rewrite, on_use=self.on_use))
        return self._next[0].at(self.stage)

    def body(self, jaxpr: Any, views: Views, extras: Sequence[Any]) -> Body:
        """`jaxpr` rewritten for these views of its first inputs, given the extras' types."""
        key = jaxpr, views, tuple(extras), self.stage
        if key not in self.bodies:
            self.bodies[key] = self.rewrite(self, jaxpr, views, [Var(aval) for aval in extras])
        return self.bodies[key]

    def run(self, closed: Any, arrays: Sequence[Any], views: Sequence[View | None]) -> list[Any]:
        """Evaluates `closed` rewritten, given views of the first arrays whose leaves are arrays."""
        detached, extras = Views.detach(views, arrays)
        body = self.body(closed, detached, [jax.typeof(extra) for extra in extras])
        return evaluate(body.jaxpr, *extras, *arrays)

    def call(self, fn: Callable[..., Any], args: Any, views: Sequence[View | None]) -> Any:
        """`fn(*args)` rewritten, given views of the first leaves of `args`."""
        arrays, structure = jax.tree.flatten(args)
        results = []

        def flat(*arrays: Any) -> list[Any]:
            leaves, result = jax.tree.flatten(fn(*jax.tree.unflatten(structure, arrays)))
            results.append(result)
            return leaves

        closed = trace(flat, *map(jax.typeof, arrays))
        return jax.tree.unflatten(results[0], self.run(closed, arrays, views))
