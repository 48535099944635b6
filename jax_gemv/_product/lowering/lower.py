"""Lowers a product: only now are the device, and the shapes after `vmap` and sharding, known."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jax_gemv._planning.selection import select
from jax_gemv._product.explaining.plan import Decision, Plan, Recorder, record, tagged, with_note
from jax_gemv._product.explaining.source_lines import with_sources
from jax_gemv._product.form import GAINS, WEIGHTS, Form, Operands, with_its_types
from jax_gemv._product.lowering import ffi
from jax_gemv._product.lowering.act_order import in_stored_order
from jax_gemv._product.lowering.bytes import as_codes
from jax_gemv._product.lowering.complex_parts import as_real
from jax_gemv._product.lowering.folding import fold, unreshaped
from jax_gemv._product.lowering.gains import with_gains
from jax_gemv._product.lowering.layout import lay_out
from jax_gemv._product.lowering.symmetry import along_rows
from jax_gemv._product.lowering.target import target_device
from jax_gemv._product.reinterpreted import Reinterpreted
from jax_gemv._product.sharding.automatic import has_partitioner, partitioned
from jax_gemv._product.sharding.explicit import (
    explicit_axes,
    has_readable_shards,
    in_auto_mode,
    per_shard,
    shards,
)
from jax_gemv._product.verifying.proof import passes
from jax_gemv._product.xla.fallback import NoKernel, on_xla, plan_without_kernel, weights_read
from jax_gemv._product.xla.in_pieces import needs_pieces
from jax_gemv._product.xla.safe_dot import shielded
from jax_gemv._runtime import settings
from jax_gemv._runtime.devices import Cpu, Device, Gpu, Other
from jax_gemv._util import jax_internals


def _unfused(arrays: Any) -> Any:
    """Keeps XLA from fusing our call with the steps that make or take these arrays.

    On a GPU, XLA fuses a call with the slices that it reads and the update that it is written by,
    and then drops the copies that keep the result apart from the operands. The matrix needs no
    barrier, so its slices are still read in place: a result that is behind one lands in a buffer of
    its own, or in that of `y`, which XLA then copies if anything else reads it.
    """
    return lax.optimization_barrier(arrays)


def _on_kernels(operands: Operands, form: Form, device: Cpu | Gpu, is_automatic: bool) -> jax.Array:
    if operands.permutation is not None:
        run = functools.partial(_on_kernels, device=device, is_automatic=is_automatic)
        return in_stored_order(run, operands, form)
    real, real_form, join = as_real(operands, along_rows(form, device))
    real, real_form = as_codes(real, real_form)
    layout = lay_out(real, real_form, device)
    problem, leaves = layout.problem, real.group(WEIGHTS)
    candidate, reason = select(problem, device, form.kernel)
    if isinstance(device, Gpu) and candidate.kernel != "xla" and not is_automatic:
        extras = ffi.extras(real, real_form, layout)
        if not passes(problem, extras, candidate, device, forced=form.kernel is not None):
            reason = f"{candidate} failed its check on this GPU"
            candidate, _ = select(problem, device, "xla")
    if form.symmetry and isinstance(device, Gpu):
        reason += "; no GPU kernel uses assume_a, so both triangles are read"
    decision = Decision(problem, device, candidate, is_forced=form.kernel is not None)
    sizes: dict[str, Any] = {
        "_weights": weights_read(operands, form),
        "_leaves": len(operands.group(WEIGHTS)),
    }
    plan = Plan(candidate.kernel, reason, str(problem), decision, **sizes)
    if is_automatic and (form.kernel != "xla" or needs_pieces(operands, form, device)):
        return _per_shard(plan, operands, form, device)
    record(plan)
    with tagged(plan):
        if candidate.kernel == "xla":
            options = {name: bool(value) for name, value in candidate.launch.params.items()}
            return on_xla(operands, form, device, is_split=is_automatic, **options)
        if isinstance(device, Cpu):
            return join(ffi.call(real, real_form, layout, candidate))
        fenced = _unfused(real.without(WEIGHTS))._replace(**leaves)
        return join(_unfused(ffi.call(fenced, real_form, layout, candidate)))


def _per_shard(plan: Plan, operands: Operands, form: Form, device: Device) -> jax.Array:
    if not has_partitioner():
        raise NoKernel("a kernel gets its shard through a hook of Shardy's, which is off or gone")
    recorder = settings.explanation.value
    shard = recorder and Recorder(recorder.gpu)
    note = "that is for the whole product: under automatic sharding, each shard is planned anew"
    record(dataclasses.replace(with_note(note, plan), _decision=None, _shard=shard))
    with tagged(plan):
        return partitioned(_run, operands, form, device, shard)


def _without_kernel(
    operands: Operands, form: Form, device: Device, is_automatic: bool, why: str
) -> jax.Array:
    plan = plan_without_kernel(operands, form, why)
    is_known = not isinstance(device, Other) or device.is_cuda
    can_partition = is_automatic and is_known and operands.permutation is None
    if can_partition and needs_pieces(operands, form, device) and has_partitioner():
        return _per_shard(plan, operands, form, device)
    record(plan)
    with tagged(plan):
        return on_xla(operands, form, device, is_split=is_automatic)


def _run(operands: Operands, form: Form, device: Device, is_automatic: bool = False) -> jax.Array:
    """On one device, or else on the shards that XLA will choose."""
    if 0 in form.sizes(operands).values():
        form, why = form.replace(kernel=None), "the product is empty"
    elif isinstance(device, Other):
        why = device.reason
    else:
        try:
            return _on_kernels(operands, form, device, is_automatic)
        except NoKernel as refusal:
            why = str(refusal)
    return _without_kernel(operands, form, device, is_automatic, why)


def _lower_folded(
    ctx: mlir.LoweringRuleContext, *values: Any, form: Form, out: Any, shape: tuple[int, ...]
) -> Any:
    """`shape` is the matrix's, which on one device may not be that of its array."""
    sharding, form = out.sharding, form.replace(out_sharding=None)
    explicit = explicit_axes(sharding.mesh)
    devices = jax_internals.devices_to_split_over(ctx)
    is_automatic = devices > shards(sharding.mesh, explicit)
    device = target_device(ctx)
    run = functools.partial(_run, device=device)

    def product(*arrays: jax.Array) -> jax.Array:
        operands = form.axes.fill(arrays)
        operands = operands._replace(x=shielded(operands.x, device))
        if (a := operands.a).shape != shape:
            operands = operands._replace(a=Reinterpreted(a, shape, a.dtype))
        if operands.group(GAINS):
            return with_gains(on_devices, operands, form, sharding)
        return on_devices(operands, form)

    def on_devices(operands: Operands, form: Form) -> jax.Array:
        if not is_automatic and not explicit:
            return run(operands, form)
        is_empty = 0 in form.sizes(operands).values()
        if not is_automatic and not is_empty and has_readable_shards(operands, form):
            return per_shard(run, operands, form, sharding)
        whole = functools.partial(run, form=form, is_automatic=devices > 1)
        return in_auto_mode(whole, sharding, operands)

    return mlir.lower_fun(product, multiple_results=False)(ctx, *values)


# What is left after folding depends on types alone, so JAX can lower it once for all like layers.
_folded_p = Primitive("jax_gemv")
_folded_p.def_abstract_eval(lambda *avals, out, **_: out)
mlir.register_lowering(_folded_p, _lower_folded)
_lower_once = mlir.lower_fun(_folded_p.bind, multiple_results=False)


def _has_one_device(ctx: mlir.LoweringRuleContext) -> bool:
    avals: Sequence[Any] = (*ctx.avals_in, *ctx.avals_out)
    if jax_internals.is_for_export(ctx) or any(explicit_axes(v.sharding.mesh) for v in avals):
        return False
    return jax_internals.devices_to_split_over(ctx) == 1


def lower(ctx: mlir.LoweringRuleContext, *values: Any, form: Form) -> Any:
    avals: Sequence[Any] = ctx.avals_in
    if form.kernel is None and form.format is None:
        a, aval, form = fold(values[0], avals[0], form.axes.fill(avals).x.dtype, form)
        values, avals = (a, *values[1:]), (aval, *avals[1:])
    shape = avals[0].shape
    if form.format is None and 0 not in shape and _has_one_device(ctx):
        source, shape, form = unreshaped(values[0], avals[0], form.axes.fill(avals).x.dtype, form)
        values, avals = (source.value, *values[1:]), (source.aval, *avals[1:])
    lowering = _lower_once if settings.explanation.value is None else _lower_folded
    with with_its_types(form, avals), with_sources(ctx):
        params = {"form": form, "out": ctx.avals_out[0], "shape": shape}
        return lowering(ctx.replace(avals_in=avals), *values, **params)
