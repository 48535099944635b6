"""What we assume about the parts of JAX that it doesn't document, but for its partitioner.

tests/util/test_jax_internals.py has a test for each assumption, so a change in JAX fails by name.
"""

import contextlib
import functools
import itertools
import math
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax._src import (
    checkify,  # It has no public way to give a primitive a rule.
    config,  # Only here does a lowering see `compute_on`, and a cache's setting have a context.
    distributed,  # It holds the store that the processes share.
    util,  # It lists the kinds of parameter that JAX's caches don't keep alive.
)
from jax._src.interpreters import ad  # A public transpose rule can't see the running sum.
from jax.extend.core import (
    ClosedJaxpr,
    Jaxpr,
    JaxprEqn,
    Primitive,
    Var,
    jaxpr_as_fun,
    primitives,
    set_current_trace,
)
from jax.interpreters import mlir
from jax.interpreters import partial_eval as pe

T = TypeVar("T")

# Lowering

_TYPES = {"bf16": jnp.bfloat16, "f16": jnp.float16, "f32": jnp.float32, "f64": jnp.float64}
_TYPES |= {"complex<f32>": jnp.complex64, "complex<f64>": jnp.complex128}
_TYPES |= {"i8": jnp.int8, "ui8": jnp.uint8}


@dataclass(frozen=True)
class Transpose:
    operand: Any
    permutation: tuple[int, ...]


@dataclass(frozen=True)
class FloatCast:
    operand: Any
    dtype: np.dtype
    """The operand's."""


@dataclass(frozen=True)
class Conjugate:
    operand: Any


@dataclass(frozen=True)
class Respaced:
    """A step that adds, drops or broadcasts axes."""

    operand: Any
    sources: tuple[int | None, ...]
    """For each axis of the result, the operand's that it runs along. None if it has no length."""


def _operation(value: Any, is_explicit: bool) -> Any:
    if not isinstance(value.owner, mlir.ir.Operation | mlir.ir.OpView):
        return None
    op = value.owner.operation
    is_restated = op.name == "sdy.sharding_constraint" and is_explicit
    return _operation(op.operands[0], False) if is_restated else op


def _operand(value: Any, is_explicit: bool, *names: str) -> Any:
    """What `value` is made from by these steps, the last one first; or None."""
    for name in names:
        if (op := _operation(value, is_explicit)) is None or op.name != f"stablehlo.{name}":
            return None
        value = op.operands[0]
    return value


def producer(value: Any, is_explicit: bool) -> Transpose | FloatCast | Conjugate | Respaced | None:
    """The step that makes a value of a lowering, if it is one of these.

    Only a rule that is registered with `cacheable=False` sees its operands' producers.

    Args:
        is_explicit: Whether the mesh has explicit axes. JAX then restates each result's sharding.
    """
    if (op := _operation(value, is_explicit)) is None:
        return None
    if op.name == "stablehlo.complex":
        real = _operand(op.operands[0], is_explicit, "real")
        imag = _operand(op.operands[1], is_explicit, "negate", "imag")
        return Conjugate(real) if real is not None and imag is not None and real == imag else None
    if op.name == "stablehlo.transpose":
        return Transpose(op.operands[0], tuple(op.attributes["permutation"]))
    if op.name in ("stablehlo.broadcast_in_dim", "stablehlo.reshape"):
        return _respaced(op, value.type.shape)
    if op.name == "stablehlo.convert":
        dtype = _TYPES.get(str(op.operands[0].type.element_type))
        return None if dtype is None else FloatCast(op.operands[0], np.dtype(dtype))
    return None


def _respaced(op: Any, shape: Sequence[int]) -> Respaced | None:
    before = op.operands[0].type.shape
    long = [axis for axis, size in enumerate(before) if size != 1]
    if op.name == "stablehlo.reshape":
        places = [axis for axis, size in enumerate(shape) if size != 1]
        if [shape[axis] for axis in places] != [before[axis] for axis in long]:
            return None
    else:
        places = [list(op.attributes["broadcast_dimensions"])[axis] for axis in long]
    sources = dict(zip(places, long, strict=True))
    return Respaced(op.operands[0], tuple(map(sources.get, range(len(shape)))))


def before_reshapes(value: Any) -> tuple[Any, tuple[int, ...]]:
    """The first value of a lowering that has this one's elements in their order; and its shape."""
    while (op := _operation(value, False)) is not None:
        is_as_large = op.name == "stablehlo.broadcast_in_dim" and (
            math.prod(op.operands[0].type.shape) == math.prod(value.type.shape)
        )
        places = list(op.attributes["broadcast_dimensions"]) if is_as_large else None
        if op.name != "stablehlo.reshape" and (places is None or places != sorted(places)):
            break
        value = op.operands[0]
    return value, shape_of(value)


def shape_of(value: Any) -> tuple[int, ...]:
    return tuple(value.type.shape)


def devices_to_split_over(ctx: mlir.LoweringRuleContext) -> int:
    """How many devices share this operation, not counting the axes of a `shard_map` around it."""
    context: Any = ctx.module_context.axis_context
    if not isinstance(context, mlir.SPMDAxisContext):
        return context.num_devices
    sizes = [size for name, size in context.mesh.shape.items() if name not in context.manual_axes]
    return int(np.prod(sizes))


def platforms(ctx: mlir.LoweringRuleContext) -> Sequence[str]:
    return ctx.platforms or ctx.module_context.platforms


def gpus_of_the_back_end(ctx: mlir.LoweringRuleContext) -> Sequence[Any]:
    """Real or described. A lowering isn't told which of them it is for, and is cached for all."""
    backend: Any = ctx.module_context.backend
    return backend.devices() if backend is not None and backend.platform in ("gpu", "cuda") else ()


def has_several_devices(ctx: mlir.LoweringRuleContext) -> bool:
    """Of the whole program, so also inside a `shard_map`."""
    context: Any = ctx.module_context.axis_context
    return (
        context.mesh.size if isinstance(context, mlir.SPMDAxisContext) else context.num_devices
    ) > 1


def first_posted(key: str, value: str) -> str:
    """Posts a value for the other processes, unless one has done so. It returns what stands."""
    store: Any = distributed.global_state.client
    try:
        store.key_value_set(key, value)
    except jax.errors.JaxRuntimeError:
        return store.key_value_try_get(key)
    return value


def is_for_export(ctx: mlir.LoweringRuleContext) -> bool:
    return ctx.module_context.lowering_parameters.for_export


def is_moved_to_host() -> bool:
    """Of what is being lowered. `compute_on`'s other targets, such as streams, stay on the GPU."""
    return config.compute_on_context_manager.value == "device_host"


def frames(ctx: mlir.LoweringRuleContext) -> list[tuple[str, int]]:
    """The files and lines of the calls that led to the operation, the innermost first."""
    if ctx.traceback is None:
        return []
    return [(frame.file_name, frame.line_num) for frame in ctx.traceback.frames]


def kept_out_of_the_cache() -> contextlib.AbstractContextManager[Any]:
    """What is compiled meanwhile isn't stored on disk. A hit there would skip the partitioner."""
    return config.persistent_cache_min_compile_time_secs(math.inf)


# What XLA does on a CPU


MULTIPLIES_BF16_IN_PLACE = jax.__version_info__ >= (0, 12)
"""In any dot, with AMX if there is any. Before that, `safe_dot` has to widen the operands."""
SUMS_NESTED_BROADCASTS = jax.__version_info__ >= (0, 11)
"""Before that, a multiply and sum is wrong if it reads a broadcast that was behind a barrier."""


# Other interpreters of jaxprs


UPDATES_16_BITS_IN_PLACE = jax.__version_info__ >= (0, 11)
"""Before that, XLA on a CPU widens a whole bf16 array to update or slice a part of it."""


@dataclass(frozen=True)
class Increment:
    """A cotangent that is zero but for one entry along an axis."""

    value: jax.Array
    index: jax.Array
    axis: int

    def added_to(self, total: jax.Array) -> jax.Array:
        entry = lax.dynamic_index_in_dim(total, self.index, self.axis, keepdims=False)
        return lax.dynamic_update_index_in_dim(total, entry + self.value, self.index, self.axis)


def register_transpose(primitive: Primitive, rule: Callable[..., Sequence[Any]]) -> None:
    """Takes an ordinary transpose rule that may also return an `Increment` for an operand.

    That is added to the operand's running sum in place, which a loop carries from step to step.
    """

    def accumulate(cotangent: Any, *args: Any, **params: Any) -> None:
        primals = [ad.UndefinedPrimal(v.aval) if isinstance(v, ad.GradAccum) else v for v in args]
        for total, found in zip(args, rule(cotangent, *primals, **params), strict=True):
            if not isinstance(total, ad.GradAccum):
                continue
            if not isinstance(found, Increment):
                total.accum(found)
            elif isinstance(total, ad.ValAccum):
                total.val = found.added_to(ad.instantiate_zeros(total.val))
            else:
                total.accum(found.added_to(ad.zeros_like_aval(total.aval)))

    ad.fancy_transposes[primitive] = accumulate


def _register_check(primitive: Primitive, rule: Callable[..., Any]) -> None:
    """Newer versions pass a context before the error. `rule` gets a tuple with it, or without."""

    def with_context(*args: Any, **params: Any) -> Any:
        count = 0 if isinstance(args[0], checkify.Error) else 1
        return rule(args[:count], *args[count:], **params)

    checkify.error_checks[primitive] = with_context


def checkify_as_dot(primitive: Primitive, lookups: Callable[..., object]) -> None:
    """Makes `checkify` report the primitive's NaNs as a dot's, after the errors of `lookups`.

    Args:
        lookups: Takes the primitive's arguments, and does its indexing in plain JAX.
    """

    def rule(
        context: Any, error: Any, enabled: Any, *arrays: Any, **params: Any
    ) -> tuple[Any, Any]:
        indexing = jax.make_jaxpr(lambda *arrays: lookups(*arrays, **params))(*arrays)
        error, _ = checkify.checkify_jaxpr(*context, indexing, enabled, error, *arrays)
        out = primitive.bind(*arrays, **params)
        arguments: Any = lax.dot_general_p, *context, error, enabled, out
        return checkify.check_nans(*arguments), out

    _register_check(primitive, rule)


def checkify_as(primitive: Primitive, expand: Callable[..., Any]) -> None:
    """Makes `checkify` check `expand`, which takes the primitive's arguments, in its place."""

    def rule(
        context: Any, error: Any, enabled: Any, *arrays: Any, **params: Any
    ) -> tuple[Any, Any]:
        expanded = trace(lambda *arrays: expand(*arrays, **params), *map(jax.typeof, arrays))
        error, out = checkify.checkify_jaxpr(*context, expanded, enabled, error, *arrays)
        return error, out if primitive.multiple_results else out[0]

    _register_check(primitive, rule)


def sparsify_as(primitive: Primitive, expand: Callable[..., Any]) -> None:
    """Likewise for `sparsify`, once the program has imported it: that takes long."""
    sparse: Any = sys.modules.get("jax.experimental.sparse.transform")
    if sparse is None or primitive in sparse.sparse_rules_bcoo:
        return

    def rule(environment: Any, *values: Any, **params: Any) -> Any:
        return sparse.sparsify_raw(functools.partial(expand, **params))(environment, *values)[0]

    sparse.sparse_rules_bcoo[primitive] = sparse.sparse_rules_bcsr[primitive] = rule


def cache_weakly(parameter_type: type) -> None:
    """JAX's caches keep every parameter of an equation alive, unless it has such a type."""
    util.weakref_cache_key_types.add(parameter_type)


def partial_eval_as(primitive: Primitive, expand: Callable[..., list[Any] | None]) -> None:
    """Where only some operands are known, lets `expand(known, *operands)` take its place."""

    def rule(trace: Any, *tracers: Any, **params: Any) -> Any:
        known = [tracer.is_known() for tracer in tracers]
        with set_current_trace(trace):
            results = None if all(known) else expand(known, *tracers, **params)
        if results is None:
            return trace.default_process_primitive(primitive, tracers, params)
        return results

    pe.custom_partial_eval_rules[primitive] = rule


# Jaxprs


def aval_of(atom: Any) -> Any:
    """A variable's type, with the attributes that JAX's annotations don't promise."""
    return atom.aval


def opened(jaxpr: Any) -> Jaxpr:
    """Without its constants, whether or not it has any. Newer releases have one class for both."""
    return jaxpr.jaxpr if isinstance(jaxpr, ClosedJaxpr) else jaxpr


def with_body(jaxpr: Any, **changes: Any) -> Any:
    body = opened(jaxpr).replace(**changes)
    return jaxpr.replace(jaxpr=body) if isinstance(jaxpr, ClosedJaxpr) else body


def wide_enough(avals: Iterable[Any]) -> contextlib.AbstractContextManager[Any]:
    """A jaxpr may hold 64-bit arrays from an `enable_x64` that has ended."""
    wide = ("float64", "int64", "uint64", "complex128")
    if jax.enable_x64.value or not any(str(getattr(aval, "dtype", "")) in wide for aval in avals):
        return contextlib.nullcontext()
    return jax.enable_x64(True)


def trace(fn: Callable[..., Any], *avals: Any) -> Any:
    """The closed jaxpr of `fn` for operands of a jaxpr."""
    with wide_enough(avals), jax.disable_jit(False):
        return jax.make_jaxpr(fn)(*avals)


def evaluate(closed: Any, *args: Any) -> list[Any]:
    with wide_enough(var.aval for var in opened(closed).invars):
        return jaxpr_as_fun(closed)(*args)


def as_jaxpr(eqn: JaxprEqn, unused: Sequence[Any] = ()) -> Any:
    """An equation with no effects as a closed jaxpr of inputs of these types and its operands."""
    invars, outvars = ([Var(atom.aval) for atom in atoms] for atoms in (eqn.invars, eqn.outvars))
    # Literals stay: a rule may need their values, as Equinox's loops do with their residuals.
    pairs = zip(eqn.invars, invars, strict=True)
    operands = [var if isinstance(atom, Var) else atom for atom, var in pairs]
    eqns = [eqn.replace(invars=operands, outvars=outvars)]
    return with_body(_empty(), invars=[*map(Var, unused), *invars], outvars=outvars, eqns=eqns)


@functools.cache
def _empty() -> Any:
    def deferred() -> None:
        pass

    return jax.make_jaxpr(deferred)()


def in_name_scope(eqn: JaxprEqn, name: str) -> JaxprEqn:
    """As if it had been traced under `jax.named_scope(name)`."""
    source = eqn.source_info
    return eqn.replace(source_info=source.replace(name_stack=source.name_stack.extend(name)))


def live_equations(jaxpr: Jaxpr) -> list[JaxprEqn]:
    """What is left when JAX has removed dead code, as it does before it lowers."""
    return pe.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0].eqns


def donated_inputs(closed: Any) -> frozenset[int]:
    """Those that it passes to a `jit` which donates them. JAX ignores that inside another `jit`."""
    jaxpr = opened(closed)
    donated = {
        id(atom)
        for eqn in jaxpr.eqns
        if eqn.primitive is primitives.jit_p
        for atom, is_donated in zip(eqn.invars, eqn.params["donated_invars"], strict=True)
        if is_donated
    }
    return frozenset(i for i, var in enumerate(jaxpr.invars) if id(var) in donated)


# Control flow


class Region(NamedTuple):
    """Bodies, and the operands that are their first inputs each time that they run."""

    operands: list[Any]
    bodies: list[Any]


def _split(values: Sequence[T], counts: Iterable[int]) -> list[list[T]]:
    left = iter(values)
    return [list(itertools.islice(left, count)) for count in counts]


@functools.cache
def _jit_defaults() -> dict[str, Any]:
    """What a `jit` says of an operand or a result for which nothing was asked."""
    (eqn,) = jax.make_jaxpr(jax.jit(lax.neg))(np.float32(0)).eqns
    names = "in_shardings", "in_layouts", "out_shardings", "out_layouts"
    return {name: eqn.params[name][0] for name in names}


def regions(eqn: JaxprEqn) -> list[Region] | None:
    """None unless `eqn` is a plain `jit`, a `checkpoint`, `cond`, `while_loop` or linear solve."""
    primitive, params, operands = eqn.primitive, eqn.params, list(eqn.invars)
    if primitive is primitives.jit_p:
        defaults = _jit_defaults().items()
        if any(value is not default for name, default in defaults for value in params[name]):
            return None
    if primitive in (primitives.jit_p, primitives.remat_p):
        return [Region(operands, [params["jaxpr"]])]
    if primitive is lax.cond_p:
        return [Region(operands[1:], list(params["branches"]))]
    if primitive is lax.while_p:
        counts = params["cond_nconsts"], params["body_nconsts"]
        bodies = params["cond_jaxpr"], params["body_jaxpr"]
    elif primitive is primitives.linear_solve_p:
        counts, bodies = params["const_lengths"], params["jaxprs"]
    else:
        return None
    pairs = zip(_split(operands, counts), bodies, strict=True)
    return [Region(own, [] if body is None else [body]) for own, body in pairs]


def _carried_over(flags: Sequence[bool], eqn: JaxprEqn, operands: list[Any]) -> tuple[bool, ...]:
    """One flag for each of an equation's operands, as one for each of its new ones."""
    old = dict(zip(map(id, eqn.invars), flags, strict=True))
    return tuple(old.get(id(atom), False) for atom in operands)


def with_regions(eqn: JaxprEqn, new: Sequence[Region]) -> JaxprEqn:
    primitive, params = eqn.primitive, dict(eqn.params)
    operands = [atom for region in new for atom in region.operands]
    counts = [len(region.operands) for region in new]
    bodies = [region.bodies[0] if region.bodies else None for region in new]
    if primitive is primitives.jit_p:
        params["jaxpr"] = bodies[0]
        for name in ("in_shardings", "in_layouts"):
            params[name] = (_jit_defaults()[name],) * len(operands)
        params["donated_invars"] = _carried_over(params["donated_invars"], eqn, operands)
    elif primitive is primitives.remat_p:
        params["jaxpr"] = bodies[0]
        if isinstance(params["prevent_cse"], tuple):
            params["prevent_cse"] = _carried_over(params["prevent_cse"], eqn, operands)
    elif primitive is lax.cond_p:
        params["branches"] = tuple(new[0].bodies)
        operands.insert(0, eqn.invars[0])
    elif primitive is lax.while_p:
        operands += eqn.invars[params["cond_nconsts"] + params["body_nconsts"] :]
        params["cond_nconsts"], params["body_nconsts"] = counts
        params["cond_jaxpr"], params["body_jaxpr"] = bodies
    else:
        operands += eqn.invars[sum(params["const_lengths"]) :]
        params["const_lengths"] = type(params["const_lengths"])(*counts)
        params["jaxprs"] = type(params["jaxprs"])(*bodies)
    return eqn.replace(invars=operands, params=params)


def scan_operands(eqn: JaxprEqn) -> list[list[Any]]:
    """A scan's constants, carries and stacks."""
    if "num_consts" in eqn.params:
        counts = [eqn.params["num_consts"], eqn.params["num_carry"]]
    else:
        counts = [len(group) for group in eqn.params["ft_in"].unpack()][:2]
    return _split(eqn.invars, [*counts, len(eqn.invars)])


@functools.cache
def _scan_grouping(consts: int, carries: int, stacks: int, results: int) -> dict[str, Any]:
    """The parameters that group a scan's operands, which differ between releases."""

    def scan(fixed: list[Any], init: list[Any], xs: list[Any]) -> Any:
        def step(carry: list[Any], pieces: list[Any]) -> Any:
            total = functools.reduce(lax.add, [np.float32(0), *fixed, *carry, *pieces])
            return [lax.sin(total) for _ in carry], [lax.cos(total) for _ in range(results)]

        return lax.scan(step, init, xs, length=2)

    scalar, vector = (jax.core.ShapedArray(shape, np.dtype(np.float32)) for shape in ((), (2,)))
    with jax.disable_jit(False):
        traced = jax.make_jaxpr(scan)([scalar] * consts, [scalar] * carries, [vector] * stacks)
    params = traced.eqns[-1].params
    return {name: params[name] for name in params.keys() - {"jaxpr", "length", "reverse", "unroll"}}


def with_scan_operands(eqn: JaxprEqn, body: Any, *groups: Sequence[Any]) -> JaxprEqn:
    """The scan with another body, for these constants, carries and stacks."""
    consts, carries, stacks = map(len, groups)
    grouping = _scan_grouping(consts, carries, stacks, len(eqn.outvars) - carries)
    operands = [atom for group in groups for atom in group]
    return eqn.replace(invars=operands, params=eqn.params | grouping | {"jaxpr": body})


def inside(eqn: JaxprEqn, fn: Callable[[], T]) -> T:
    """`fn()`, traced as the body of `eqn` was: that of a `shard_map` needs its axes' names."""
    if eqn.primitive.name != "shard_map":
        return fn()
    results: list[T] = []
    with eqn.ctx.manager:
        mapped = jax.shard_map(
            lambda: results.append(fn()),
            mesh=eqn.params["mesh"],
            in_specs=(),
            out_specs=None,
            axis_names=eqn.params["newly_manual_axes"],
            check_vma=eqn.params["check_vma"],
        )
        jax.make_jaxpr(mapped)()
    return results[0]


# Other libraries' primitives


def is_foreign(primitive: Primitive) -> bool:
    """Whether another library defines it. It then holds no jaxpr until it is lowered."""
    impl = getattr(primitive.impl, "func", primitive.impl)
    package = (getattr(impl, "__module__", None) or "jax").partition(".")[0]
    return package not in ("jax", "jaxlib", "jax_gemv")


def implementation(eqn: JaxprEqn) -> Any:
    """The closed jaxpr of what a foreign primitive does eagerly, or None."""

    def results(*args: Any) -> list[Any]:
        out = eqn.primitive.impl(*args, **eqn.params)
        return list(out) if eqn.primitive.multiple_results else [out]

    try:
        with eqn.ctx.manager:
            traced = trace(results, *(atom.aval for atom in eqn.invars))
    except Exception:
        return None  # It needs concrete arrays, so it isn't written in JAX.
    return None if traced.effects else traced
