"""A call that is rewritten again after each transformation, so that its rules are rewritten too.

It holds one of the program's equations, and views of the operands. JAX differentiates, transposes
or batches the equation itself, by the rules that it has without `accelerate`, and the outcome is
rewritten. Derivatives therefore flow through the real operands, which the lowering ignores.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir

from jax_gemv._accelerate.rewriting import lean_transforms
from jax_gemv._accelerate.rewriting.body import Stage
from jax_gemv._accelerate.rewriting.rewriter import Rewriter
from jax_gemv._accelerate.views.view import View, Views
from jax_gemv._util import jax_internals
from jax_gemv._util.jax_internals import evaluate, opened


@dataclass(frozen=True, eq=False, repr=False)
class Deferred:
    original: Any
    """The equation, as a jaxpr of its own operands."""
    body: Any
    """What may take its place once its rules no longer matter, or None."""
    lowered: Any
    """The rewritten jaxpr, of the views' extra leaves and then the operands."""
    views: Views
    rewriter: Rewriter

    def __repr__(self) -> str:
        return opened(self.original).eqns[0].primitive.name

    def equation(self, call: JaxprEqn) -> JaxprEqn:
        """The equation that `call`, which holds this, stands for."""
        (eqn,) = opened(self.original).eqns
        operands = call.invars[self.views.extras :]
        return call.replace(primitive=eqn.primitive, params=eqn.params, invars=operands)

    def own(self, values: Sequence[Any]) -> list[Any]:
        """Those of the call's operands that are the equation's."""
        return list(values[self.views.extras :])

    def views_of(self, values: Sequence[Any], valid: Sequence[bool]) -> list[View | None]:
        """The views of the operands, but for those that involve one that isn't valid."""
        flags = zip(self.own(valid), self.views.attach(valid), strict=True)
        kept = [is_valid and all(jax.tree.leaves(view)) for is_valid, view in flags]
        return [
            v if keep else None for v, keep in zip(self.views.attach(values), kept, strict=True)
        ]

    def plain(self, *operands: Any) -> list[Any]:
        return evaluate(self.original, *operands)

    def differentiated(self, fn: Callable[..., Any], args: Any, views: list[View | None]) -> Any:
        return self.rewriter.at(Stage.DIFFERENTIATED).call(fn, args, views)


deferred_p = Primitive("jax_gemv_deferred")
deferred_p.multiple_results = True


@deferred_p.def_impl
def run(*values: Any, call: Deferred) -> list[Any]:
    return evaluate(call.lowered, *values)


@deferred_p.def_abstract_eval
def _abstract_eval(*avals: Any, call: Deferred) -> list[Any]:
    return [var.aval for var in opened(call.original).outvars]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, call: Deferred) -> tuple[Any, Any]:
    moving = {
        i: tangent
        for i, tangent in enumerate(call.own(tangents))
        if type(tangent) is not ad.Zero and tangent.dtype != jax.dtypes.float0
    }
    if moving:
        out, found = call.differentiated(
            lambda operands, moving: lean_transforms.jvp(call.plain, operands, moving),
            (call.own(primals), moving),
            call.views.attach(primals),
        )
    else:
        out, found = deferred_p.bind(*primals, call=call), {}
    zeros = [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in out]
    return out, [found.get(i, zero) for i, zero in enumerate(zeros)]


def _transpose(cotangents: Sequence[Any], *values: Any, call: Deferred) -> list[Any]:
    operands = dict(enumerate(call.own(values)))
    linear = {i: value.aval for i, value in operands.items() if ad.is_undefined_primal(value)}
    known = {i: value for i, value in operands.items() if i not in linear}
    given = {i: ct for i, ct in enumerate(cotangents) if type(ct) is not ad.Zero}
    views = call.views_of(values, [not ad.is_undefined_primal(value) for value in values])
    found = call.differentiated(
        lambda known, given: lean_transforms.transpose(call.plain, known, linear, given),
        (known, given),
        [views[i] for i in known],
    )
    return [None] * call.views.extras + [found.get(i) for i in operands]


def _batch(axis: Any, values: Sequence[Any], dims: Sequence[Any], *, call: Deferred) -> Any:
    out_dims: list[int | None] = []

    def batched(*operands: Any) -> list[Any]:
        out, out_dims[:] = lean_transforms.vmap(call.plain, axis, operands, call.own(dims))
        return out

    views = call.views_of(values, [dim is None for dim in dims])
    return call.rewriter.call(batched, call.own(values), views), out_dims


def _partly_known(known: list[bool], *values: Any, call: Deferred) -> list[Any] | None:
    """As JAX does with a custom derivative, which it replaces by its body."""
    if call.body is None:
        return None
    rewriter = call.rewriter.at(Stage.DIFFERENTIATED)
    return rewriter.run(call.body, call.own(values), call.views_of(values, known))


def unwrapped(*values: Any, call: Deferred) -> list[Any]:
    """What the program was, without its rules."""
    return evaluate(call.body or call.original, *call.own(values))


def _checked(*values: Any, call: Deferred) -> list[Any]:
    """`checkify` doesn't look inside another library's primitive, which makes NaNs on purpose."""
    if call.body is None:
        return call.plain(*call.own(values))
    rewriter = call.rewriter.at(Stage.DIFFERENTIATED)
    return rewriter.run(call.body, call.own(values), call.views.attach(values))


jax_internals.cache_weakly(Deferred)  # It holds the user's rules, and all they close over.
ad.primitive_jvps[deferred_p] = _jvp
ad.primitive_transposes[deferred_p] = _transpose
batching.fancy_primitive_batchers[deferred_p] = _batch
jax_internals.partial_eval_as(deferred_p, _partly_known)
jax_internals.checkify_as(deferred_p, _checked)
mlir.register_lowering(deferred_p, mlir.lower_fun(run, multiple_results=True), cacheable=False)
