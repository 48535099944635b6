"""`explain`: the plans that lowering a function makes."""

import collections
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jax_gemv._product.explaining.copies import with_copies
from jax_gemv._product.explaining.plan import Plan, Recorder
from jax_gemv._runtime import native, settings
from jax_gemv._runtime.devices import GPUS, Device
from jax_gemv._util import jax_internals
from jax_gemv._util.static import split
from jax_gemv._util.table import Rows, Tabular

_UNITS = (10**9, "GB"), (10**6, "MB"), (10**3, "kB"), (1, "B")


class _Plans(Tabular, tuple[Plan, ...]):
    def _table(self) -> tuple[Sequence[str], Rows]:
        counts = collections.Counter(
            (plan._product, plan.kernel, _copy(plan), os.path.basename(plan.source), plan.reason)
            for plan in self
            if plan._has_matrix
        )
        header = "product", "count", "kernel", "copied", "source", "reason"
        return header, [(row[0], str(count), *row[1:]) for row, count in counts.items()]


def _copy(plan: Plan) -> str:
    if not plan.copied_bytes:
        return "0"
    rounded = float(f"{plan.copied_bytes:.3g}")
    size, unit = next((size, unit) for size, unit in _UNITS if rounded >= size)
    return f"{rounded / size:g} {unit} by {plan._copied_by}"


def explain(fn: Callable[..., Any], *args: Any, device: str | None = None) -> Sequence[Plan]:
    """Lowers `fn(*args)` without running it, and returns each product's plan, in program order.

    The body of a loop, or of an inner `jit`, counts once. The result prints as a table, which
    counts repeated rows, names the step that copies a matrix, and omits products of two vectors.

    Args:
        fn: Any function that `jax.jit` can trace.
        *args: Arrays or `jax.ShapeDtypeStruct`s, in any pytree. Other leaves are static.
        device: None for where the call would run. "h100", "h200", "a100", "l4", "b200", "rtx5090"
            and "cpu" work on a machine without that device.

    Example:
        >>> a = jax.ShapeDtypeStruct((4096, 4096), jnp.bfloat16)
        >>> x = jax.ShapeDtypeStruct((8, 4096), jnp.bfloat16)
        >>> [plan.kernel for plan in jax_gemv.explain(jax_gemv.matvec, a, x, device="h100")]
        ['mma']
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function, not {type(fn).__name__}: explain(fn, *args).")
    devices: dict[str, Device] = {"cpu": native.cpu(), **GPUS}
    if device is not None and (not isinstance(device, str) or device.lower() not in devices):
        raise ValueError(
            f"device {device!r} is unknown. Pass None or one of: {', '.join(devices)}."
        )
    recorder = Recorder(None if device is None else devices[device.lower()])
    platforms = None if device is None else ("cuda" if device.lower() in GPUS else "cpu",)
    lowered = _lower(fn, args, recorder, platforms)
    return _Plans(with_copies(recorder.plans, lowered.compiler_ir()))


def _lower(fn: Callable[..., Any], args: Any, recorder: Recorder, platforms: Any = None) -> Any:
    with settings.explanation(recorder), jax.disable_jit(False):
        call = jax.jit(lambda static, arrays: split(fn(*static.fill(arrays)))[1])
        return call.trace(*split(args)).lower(lowering_platforms=platforms)


def plans_that_run(fn: Callable[..., Any], *args: Any) -> Sequence[Plan]:
    """As `explain`, and also each shard's plan under automatic sharding, which takes compiling."""
    plans = explain(fn, *args)
    if not any(plan._is_per_shard for plan in plans):
        return plans
    recorder = Recorder(None, compiles=True)
    with jax_internals.kept_out_of_the_cache():
        _lower(fn, args, recorder).compile()
    return recorder.plans
