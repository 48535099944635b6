"""The device that a lowering plans for."""

from jax.interpreters import mlir

from jax_gemv._runtime import native, settings
from jax_gemv._runtime.devices import Device, Other
from jax_gemv._util import jax_internals


def target_device(ctx: mlir.LoweringRuleContext) -> Device:
    platforms = jax_internals.platforms(ctx)
    if jax_internals.is_for_export(ctx) or len(platforms) > 1:
        why = "an exported function holds only XLA's own operations"
        return Other("any device", why, is_cpu="cpu" in platforms, is_exported=True)
    if jax_internals.is_moved_to_host():
        return Other("the host", "compute_on moves the product off the device", is_cpu=True)
    recorder = settings.explanation.value
    return (recorder and recorder.gpu) or native.device_of(platforms[0])
