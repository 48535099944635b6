"""What takes the place of each equation: products and lookups read their matrix's source."""

from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jax_gemv._accelerate.rewriting import (
    control_flow,
    experts,
    gram_pairs,
    sparse_dots,
    when_to_defer,
)
from jax_gemv._accelerate.rewriting.body import Body, Stage
from jax_gemv._accelerate.rewriting.deferred_call import deferred_p
from jax_gemv._accelerate.rewriting.mixed_scaling import Joined
from jax_gemv._accelerate.rewriting.rewriter import OnUse, Rewriter
from jax_gemv._accelerate.rewriting.scope import Scope, inlined
from jax_gemv._accelerate.views import layered, lookups, products, steps
from jax_gemv._accelerate.views.lookups import Lookup
from jax_gemv._accelerate.views.view import View, Views
from jax_gemv._composites.attention.operation import Attention
from jax_gemv._product.composite import composite_p
from jax_gemv._product.dot_equation import MOST_VECTORS, form_of, is_small_side, vectors_dtype
from jax_gemv._product.explaining.untaken import untaken_p, untaken_plan
from jax_gemv._product.form import WEIGHTS, Form, Operands
from jax_gemv._product.primitive import product_p
from jax_gemv._product.sharding.explicit import explicit_axes
from jax_gemv._product.xla.fallback import NoKernel
from jax_gemv._product.xla.safe_dot import needs_care, safe_dot
from jax_gemv._runtime import settings
from jax_gemv._util.jax_internals import aval_of, in_name_scope, opened, with_body
from jax_gemv._weights.dequantization import dequantized_structure

_LOOKUPS = (lax.gather_p, lax.dynamic_slice_p, lax.slice_p)
_UPDATES = (lax.dynamic_update_slice_p, lax.scatter_p, lax.scatter_add_p)


def new_rewriter(stage: Stage = Stage.TRACED, on_use: OnUse | None = None) -> Rewriter:
    return Rewriter(_rewrite, stage, on_use)


def _rewrite(rewriter: Rewriter, original: Any, views: Views, extras: list[Var]) -> Body:
    jaxpr = opened(original)
    inputs = [*extras, *jaxpr.invars]
    known = {var: argument(var) for var in jaxpr.constvars}
    known |= dict(zip(jaxpr.invars, views.attach(inputs), strict=False))
    scope = Scope(rewriter, {var: view for var, view in known.items() if view is not None})
    # XLA would copy a whole stack that is updated in place while a product has yet to read it.
    scope.updated = {id(eqn.invars[0]) for eqn in jaxpr.eqns if eqn.primitive in _UPDATES}
    joined = Joined(jaxpr.eqns, jaxpr.outvars)
    for eqn in joined.eqns:
        _follow(eqn, scope)
    eqns, used = scope.needed(jaxpr.outvars)
    if (fused := gram_pairs.fuse(eqns, jaxpr.outvars, scope)) is not None:
        eqns = scope.eqns = fused
    changed, is_same = scope.eqns != joined.eqns, not extras and eqns == joined.eqns
    eqns = joined.apart(eqns)
    rewritten = original if is_same else with_body(original, eqns=eqns, invars=inputs)
    outputs = [scope.views.get(var) if isinstance(var, Var) else None for var in jaxpr.outvars]
    return Body(rewritten, changed, [var in used for var in inputs], outputs)


def _follow(eqn: JaxprEqn, scope: Scope) -> None:
    """Notes the result of `eqn` as a view, if it is one, and adds `eqn`."""
    if experts.is_small_gather(eqn):
        for step in inlined(opened(eqn.params["jaxpr"]), eqn.invars, eqn):
            _follow(step, scope)
        return
    view = steps.follow(eqn, scope.view_of) or experts.follow(eqn, scope)
    if view is not None and not (view.picks and id(view.source) in scope.updated):
        scope.views[eqn.outvars[0]] = view
    scope.makers |= {id(var): eqn for var in eqn.outvars}
    _add(eqn, scope)


def _add(eqn: JaxprEqn, scope: Scope) -> None:
    """Adds `eqn`, or what takes its place, to `scope`."""
    if eqn.primitive is lax.dot_general_p:
        _dot(eqn, scope)
    elif eqn.primitive is product_p:
        _product(eqn, scope)
    elif eqn.primitive is composite_p:
        (_attention if isinstance(eqn.params["op"], Attention) else _composite)(eqn, scope)
    elif eqn.primitive.name == "ragged_dot_general":
        _ragged_dot(eqn, scope)
    elif eqn.primitive.name in sparse_dots.PRIMITIVES:
        try:
            sparse_dots.take(eqn, scope)
        except NoKernel as why:
            _leave_alone(eqn, scope, str(why))
    elif eqn.primitive is lax.conv_general_dilated_p:
        _leave_alone(eqn, scope, f"no kernel computes a {eqn.primitive.name}")
    elif eqn.primitive is deferred_p:  # From an `accelerate` inside this one.
        _add(eqn.params["call"].equation(eqn), scope)
    elif eqn.primitive in _LOOKUPS:
        _lookup(eqn, scope)
    elif (structure := dequantized_structure(eqn)) is not None:
        if steps.can_be_viewed(eqn.outvars[0]):
            scope.views[eqn.outvars[0]] = steps.dequantized(eqn, structure, scope.view_of)
        scope.eqns.append(eqn)
    elif not when_to_defer.defer_own_rules(eqn, scope):
        control_flow.cross(eqn, scope)


def _report(scope: Scope, view: View | None, eqn: JaxprEqn, operand: int) -> None:
    if scope.rewriter.on_use is not None and view is not None and view.label is not None:
        scope.rewriter.on_use(view, eqn, operand)


def _form_of(scope: Scope, eqn: JaxprEqn, *sides: int | None) -> tuple[int, Form]:
    key = sides, *eqn.params.values(), *map(aval_of, (*eqn.invars, *eqn.outvars))
    if key not in scope.rewriter.forms:
        scope.rewriter.forms[key] = form_of(eqn, *sides)
    return scope.rewriter.forms[key]


def _dot(eqn: JaxprEqn, scope: Scope) -> None:
    views = [scope.view_of(atom) for atom in eqn.invars]
    for side, view in enumerate(views):
        _report(scope, view, eqn, side)
    # A quantized operand is the matrix at any size, since the alternative is to write it out.
    quantized = [side for side, view in enumerate(views) if view and view.is_quantized]
    quantized.sort(key=lambda side: -aval_of(eqn.invars[side]).size)
    narrow = [side for side, view in enumerate(views) if view and _is_narrow_weight(view)]
    narrow.sort(key=lambda side: -aval_of(eqn.invars[side]).size)
    for choice in [*quantized, None]:
        try:
            matrix, form = _form_of(scope, eqn, choice, *narrow[:1])
        except NoKernel as why:
            if choice is None:
                _leave_alone(eqn, scope, str(why))
            continue
        others, view = Operands(a=None, x=eqn.invars[1 - matrix]), views[matrix]
        if view and (dtype := vectors_dtype(eqn, matrix)) != aval_of(others.x).dtype:
            view = view.replace(dtype=dtype)
        if _read(eqn, scope, view, form, others):
            return
        if choice is None:
            _as_written(eqn, scope, form, matrix)


def _product(eqn: JaxprEqn, scope: Scope) -> None:
    """One that was written with this library's own functions."""
    form = eqn.params["form"]
    operands = form.axes.fill(eqn.invars)
    if form.format is None:
        view = scope.view_of(operands.a)
        _report(scope, view, eqn, 0)
        if view is not None and not form.covers(form.axes.fill(map(aval_of, eqn.invars))):
            view = view if products.is_transpose(view) and not view.is_quantized else None
        if view is not None and form.kernel and not view.is_bare_pick:
            view = None  # A forced kernel needs the layout and the type that were written.
        if _read(eqn, scope, view, form, operands._replace(a=None)):
            return
    elif operands.index is None:
        view = steps.picked_together(list(operands.group(WEIGHTS).values()), scope.view_of)
        if view is not None:
            scope.emit(eqn, products.read_leaves, form, view, operands.without(WEIGHTS))
            return
    scope.eqns.append(eqn)


def _composite(eqn: JaxprEqn, scope: Scope) -> None:
    """On a view it is taken apart, and `gram_pairs` joins its products again where it can."""
    op, view = eqn.params["op"], scope.view_of(eqn.invars[0])
    is_left = op.kernel or not op.IS_DENSE
    if view is None or is_left or (view.source is eqn.invars[0] and view.label is None):
        scope.eqns.append(eqn)
        return
    for step in scope.traced(eqn, type(op).expand, op, *eqn.invars):
        _follow(step, scope)


def _attention(eqn: JaxprEqn, scope: Scope) -> None:
    """Keys and values that are one layer of their stacks are read there."""
    op = eqn.params["op"]
    inputs = op.inputs(eqn.invars)
    layers = [scope.view_of(inputs.key), scope.view_of(inputs.value)]
    if inputs.index is None and not _is_sharded(eqn) and all(map(layered.is_layer, layers)):
        if scope.rewriter.stage is Stage.FINAL:
            others = inputs._replace(key=None, value=None)
            scope.emit(eqn, layered.attend_to_layers, op, *layers, others)
            return
        if scope.rewriter.stage is Stage.TRACED and when_to_defer.defer(eqn, scope):
            return
    scope.eqns.append(eqn)


def _ragged_dot(eqn: JaxprEqn, scope: Scope) -> None:
    view, axis = scope.view_of(eqn.invars[1]), experts.ragged_axis(eqn)
    if view is None or axis is None or not steps.can_be_viewed(eqn.invars[0]) or _is_sharded(eqn):
        return _leave_alone(eqn, scope, "only a plain ragged_dot, on one device, is taken")
    if (
        not view.is_quantized
        and jax.default_backend() != "cpu"
        and aval_of(eqn.invars[0]).shape[0] > MOST_VECTORS
    ):
        return _leave_alone(eqn, scope, f"with over {MOST_VECTORS} rows, a GPU's own is faster")
    trial = Scope(scope.rewriter.at(Stage.FINAL), dict(scope.views))
    static = axis, eqn.params["precision"], aval_of(eqn.outvars[0]).dtype
    for step in trial.traced(eqn, experts.ragged_as_picks, static, *eqn.invars):
        _follow(step, trial)
    forms = [step.params["form"] for step in trial.eqns if step.primitive is product_p]
    if id(view.source) in scope.updated or not any(form.axes.index is not None for form in forms):
        return _leave_alone(eqn, scope, "no kernel can read its matrices where they lie")
    # The gradient of the picks would hold a matrix for each row.
    if scope.rewriter.stage is not Stage.FINAL and when_to_defer.defer(eqn, scope, is_opaque=True):
        return None
    scope.eqns, scope.views = scope.eqns + trial.eqns, trial.views
    return None


def _read(eqn: JaxprEqn, scope: Scope, view: View | None, form: Form, others: Operands) -> bool:
    """Whether the product now reads a source other than its operand."""
    if view is None or any(view.source is atom for atom in eqn.invars if atom is not others.x):
        return False
    if not products.can_read(view, form, _is_sharded(eqn)):
        return False
    if view.picks and not view.is_quantized and scope.rewriter.stage is Stage.TRACED:
        # The gradient of a pick is as large as the stack, so it has to go by the real array.
        when_to_defer.defer(eqn, scope)
    else:
        scope.emit(eqn, products.read, products.with_kept_promise(form, view), view, others)
    return True


def _lookup(eqn: JaxprEqn, scope: Scope) -> None:
    view = scope.view_of(eqn.invars[0])
    lookup = Lookup.of(eqn) if view and steps.can_be_viewed(eqn.outvars[0]) else None
    if view is None or lookup is None:
        scope.eqns.append(eqn)
        return
    if eqn.outvars[0] not in scope.views:
        _report(scope, view, eqn, 0)
    # XLA fuses a static slice with what makes a dense array, and only weights are worth it.
    is_weight = view.is_argument and view.source is not eqn.invars[0]
    is_dense_table = is_weight and eqn.primitive is not lax.slice_p and len(view.axes) > 1
    is_worth_it = view.is_quantized or (is_dense_table and eqn.outvars[0] not in scope.views)
    is_possible = lookups.can_look_up(view, lookup.axis) and not _is_sharded(eqn)
    if not is_worth_it or not is_possible:
        scope.eqns.append(eqn)
    elif eqn.primitive is lax.gather_p:
        static = lookup.axis, tuple(eqn.params.items())
        scope.emit(eqn, lookups.read_gather, static, view, lookup.start)
    else:
        scope.emit(eqn, lookups.read_slice, (lookup.axis, lookup.length), view, lookup.start)


def argument(value: Any, **fields: Any) -> View | None:
    """The view of one of the program's arguments: a variable, or an array."""
    aval: Any = value.aval if isinstance(value, Var) else jax.typeof(value)
    if not steps.can_be_viewed(Var(aval)):
        return None
    # A model's input must look like the vectors between its layers, or the first is a case apart.
    longest = max(aval.shape)
    is_vectors = is_small_side(aval.size // longest, longest)
    return View.of(value, aval, is_argument=not is_vectors, **fields)


def _is_narrow_weight(view: View) -> bool:
    """Whether XLA on a CPU would write it out in f32 for a product with many vectors."""
    return view.is_argument and not view.is_quantized and aval_of(view.source).dtype.itemsize <= 2


def _is_sharded(eqn: JaxprEqn) -> bool:
    return any(explicit_axes(aval_of(atom).sharding.mesh) for atom in (*eqn.invars, *eqn.outvars))


def _as_written(eqn: JaxprEqn, scope: Scope, form: Form, matrix: int) -> None:
    """Adds the product of a `dot_general`'s own operands."""
    a, x, dtype = eqn.invars[matrix], eqn.invars[1 - matrix], vectors_dtype(eqn, matrix)
    if aval_of(x).dtype != dtype:
        narrow, x = x, Var(aval_of(x).update(dtype=dtype, weak_type=False))
        scope.emit(eqn.replace(outvars=[x]), _widened, dtype, narrow)
    scope.eqns.append(eqn.replace(primitive=product_p, invars=[a, x], params={"form": form}))


def _widened(dtype: Any, x: jax.Array) -> jax.Array:
    return x.astype(dtype)


def _leave_alone(eqn: JaxprEqn, scope: Scope, why: str) -> None:
    notes = []
    if settings.explanation.value is not None:
        plan, out = untaken_plan(eqn, why), Var(eqn.outvars[0].aval)
        notes = [eqn.replace(primitive=untaken_p, invars=[out], params={"plan": plan})]
        eqn = in_name_scope(eqn.replace(outvars=[out]), plan._tag)
    lhs, rhs = map(aval_of, eqn.invars[:2])
    if eqn.primitive is lax.dot_general_p and needs_care(lhs, rhs, eqn.params["precision"]):
        scope.emit(eqn, _safe_dot, tuple(eqn.params.items()), *eqn.invars)
    else:
        scope.eqns.append(eqn)
    scope.eqns += notes


def _safe_dot(params: Any, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    return safe_dot(lhs, rhs, **dict(params))
