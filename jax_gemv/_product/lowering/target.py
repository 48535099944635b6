"""The device that a lowering plans for."""

import jax
from jax.interpreters import mlir

from jax_gemv._planning.tuning import entries_in_force
from jax_gemv._planning.tuning_entry import key_of
from jax_gemv._runtime import gpus, processes, settings
from jax_gemv._runtime.devices import Cpu, Device, Other
from jax_gemv._util import jax_internals


def target_device(ctx: mlir.LoweringRuleContext) -> Device:
    platforms = jax_internals.platforms(ctx)
    if jax_internals.is_for_export(ctx) or len(platforms) > 1:
        why = "an exported function holds only XLA's own operations"
        return Other("any device", why, is_cpu="cpu" in platforms, is_exported=True)
    if jax_internals.is_moved_to_host():
        return Other("the host", "compute_on moves the product off the device", is_cpu=True)
    recorder = settings.explanation.value
    if recorder and recorder.gpu:
        return recorder.gpu
    device = gpus.device_of(platforms[0], jax_internals.gpus_of_the_back_end(ctx))
    is_shared = jax_internals.has_several_devices(ctx) and jax.distributed.is_initialized()
    if is_shared and not recorder and not isinstance(device, Cpu):
        _agree_with_the_other_processes(device)
    return device


def _agree_with_the_other_processes(device: Device) -> None:
    if isinstance(device, Other):
        return processes.agree(f"XLA on {device.name}", "")
    tunings = (
        f"{key_of('', entry.problem)} {choice.kernel} {sorted(choice.params.items())}"
        for entry in entries_in_force()
        if entry.device == device.name
        for choice in entry.choices
    )
    processes.agree(f"the kernels on {device.name}", "".join(tunings))
