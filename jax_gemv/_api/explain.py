"""`explain`: the plans that compiling a function makes."""

import collections
import dataclasses
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jax_gemv._product.explaining.copies import Program
from jax_gemv._product.explaining.plan import Decision, Plan, Recorder, with_note
from jax_gemv._runtime import settings
from jax_gemv._runtime.devices import GPUS, Gpu
from jax_gemv._util import jax_internals
from jax_gemv._util.static import split
from jax_gemv._util.table import Rows, Tabular, as_size

NO_PRODUCT = "For plain `@`, pass jax_gemv.accelerate(fn)."
_RECAPTURED = (
    "a loop slices the matrix from a stack, so XLA captures its CUDA graph anew at each step: "
    "pass the stack with index=, or use accelerate"
)


class _Plans(Tabular, tuple[Plan, ...]):
    temporary_bytes: int | None = None

    def _table(self) -> tuple[Sequence[str], Rows]:
        counts = collections.Counter(
            (plan._product, plan.kernel, _copy(plan), _place(plan.source), plan.reason)
            for plan in self
            if plan._weights
        )
        header = "product", "count", "kernel", "copied", "source", "reason"
        return header, [(row[0], str(count), *row[1:]) for row, count in counts.items()]


def _place(source: str) -> str:
    """A notebook's cell is a file whose name is a number."""
    return re.sub(r"^\d+\.py:", "a cell, line ", os.path.basename(source))


def _copy(plan: Plan) -> str:
    if not plan.copied_bytes:
        return "?" if plan.copied_bytes is None else "0"
    return f"{as_size(plan.copied_bytes)} by {plan._copied_by}"


def explain(
    fn: Callable[..., Any], *args: Any, device: str | None = None, **kwargs: Any
) -> Sequence[Plan]:
    """Compiles `fn(*args, **kwargs)` without running it, and returns each product's plan in order.

    The body of a loop, or of an inner `jit`, counts once. The result prints as a table, which
    counts repeated rows, names the step that copies a matrix, and omits products of two vectors.
    Its `temporary_bytes` is the memory that the program needs beside its arguments and results.

    Args:
        fn: Any function that `jax.jit` can trace. If it is jitted, its donation applies.
        *args: Arrays or `jax.ShapeDtypeStruct`s, in any pytree. Other leaves are static.
        device: None for where the call would run. "h100", "h200", "a100", "l4", "b200", "rtx5090"
            and "cpu" work on a machine without that device. A named GPU gives the plans, but the
            copies and temporaries are then those of the program as it is compiled for the CPU.
        **kwargs: More arguments for `fn`.

    Example:
        >>> a = jax.ShapeDtypeStruct((4096, 4096), jnp.bfloat16)
        >>> x = jax.ShapeDtypeStruct((8, 4096), jnp.bfloat16)
        >>> [plan.kernel for plan in jax_gemv.explain(jax_gemv.matvec, a, x, device="h100")]
        ['mma']
    """
    if device is not None and str(device).lower() not in ("cpu", *GPUS):
        raise ValueError(
            f"device {device!r} is unknown. Pass None or one of: cpu, {', '.join(GPUS)}."
        )
    gpu = GPUS.get(str(device).lower())
    recorder = Recorder(gpu)
    lowered = _lower(fn, (args, kwargs), recorder, device and ("cuda" if gpu else "cpu"))
    try:
        if gpu is not None:
            lowered = _lower(fn, (args, kwargs), on_cpu := Recorder(gpu), "cpu")
            if on_cpu.plans != recorder.plans:
                raise ValueError("it has other products on a CPU")
            recorder = on_cpu
        compiled = _compile(lowered)
    except Exception as error:  # The plans hold anyway, as for an abstract mesh or a Pallas kernel.
        plans, cause = _Plans(recorder.plans), str(error).partition("\n")[0]
        plans._footer = f"Copies and temporaries are unknown. It can't be compiled here: {cause}"
        return plans
    total = compiled.memory_analysis().temp_size_in_bytes
    program = Program(compiled.as_text(), total)
    plans = _Plans(_as_compiled(_of_a_shard(plan), program) for plan in recorder.plans)
    plans.temporary_bytes = total
    plans._footer = f"Temporaries: {as_size(total)} in all."
    if gpu is not None:
        plans._footer += f" These and the copies are from the CPU's program, not the {gpu.name}'s."
    if not plans:
        plans._footer += f" No product goes through jax-gemv. {NO_PRODUCT}"
    return plans


def _lower(fn: Callable[..., Any], given: Any, recorder: Recorder, platform: Any = None) -> Any:
    if not callable(fn):
        raise TypeError(f"fn must be a function, not {type(fn).__name__}. Its arguments follow it.")
    static, arrays = split(given)

    def call(*arrays: Any) -> Any:
        args, kwargs = static.fill(list(arrays))
        return split(fn(*args, **kwargs))[1]

    # Only a default device makes JAX compile for another back end than that of its first choice.
    home = jax.local_devices(backend="cpu")[0] if platform == "cpu" else jax.default_device.value
    with settings.explanation(recorder), jax.disable_jit(False), jax.default_device(home):
        traced = jax.jit(call).trace(*arrays)
        if donated := jax_internals.donated_inputs(traced.jaxpr):
            traced = jax.jit(call, donate_argnums=tuple(donated)).trace(*arrays)
        return traced.lower(lowering_platforms=platform and (platform,))


def _compile(lowered: Any) -> Any:
    with jax_internals.kept_out_of_the_cache():
        return lowered.compile()


def _as_compiled(plan: Plan, program: Program) -> Plan:
    is_gpu = plan._decision is not None and isinstance(plan._decision.device, Gpu)
    if is_gpu and program.slices_in_a_loop(plan):
        plan = with_note(_RECAPTURED, plan)
    return program.with_copy(plan)


def _of_a_shard(plan: Plan) -> Plan:
    if plan._shard is None or not plan._shard.plans:
        return plan
    shard = dataclasses.replace(plan._shard.plans[0], source=plan.source, _tag=plan._tag)
    return with_note("on each shard", shard)


def decisions(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> list[Decision]:
    """Of the products that had kernels to choose from. It compiles only to learn of shards."""
    lowered = _lower(fn, (args, kwargs), recorder := Recorder())
    if any(plan._shard for plan in recorder.plans):
        _compile(lowered)
    found = (_of_a_shard(plan)._decision for plan in recorder.plans)
    return [*filter(None, found), *recorder.unfused]
