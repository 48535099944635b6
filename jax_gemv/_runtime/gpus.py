"""Which GPU a program is compiled for, and whether the kernels can serve it."""

import functools
import warnings
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import jax

from jax_gemv._runtime import native, settings
from jax_gemv._runtime.devices import ANY_GPU, GPUS, Device, Gpu, Other
from jax_gemv._runtime.processes import refuse_if_several


def attached() -> list[jax.Device]:
    """This process's."""
    try:
        return jax.local_devices(backend="cuda")
    except RuntimeError:
        return []


def homes() -> list[jax.Device]:
    """Where a CUDA kernel can be tried: a GPU of each kind, or the CPU that has the emulator."""
    kinds = {device.device_kind: device for device in reversed(attached())}
    return list(kinds.values()) or jax.local_devices(backend="cpu")[:1]


def _capability(device: Any) -> int:
    return int(device.compute_capability.replace(".", ""))


def _described(device: Any) -> Gpu:
    """From what JAX knows of a GPU, which is the same in every process and needs no driver."""
    alike = [gpu for gpu in GPUS.values() if gpu.capability == _capability(device)]
    named = [gpu for gpu in alike if gpu.name in device.device_kind.lower()]
    known = (*named, *alike, ANY_GPU)[0]
    sms = device.core_count or known.sms
    return replace(known, name=device.device_kind, capability=_capability(device), sms=sms)


@functools.cache
def _left_to_xla(name: str, cause: str) -> Other:
    warnings.warn(f"jax_gemv leaves products on {name} to XLA: {cause}", RuntimeWarning, 2)
    return Other(name, cause, is_cuda=True)


@functools.cache
def _among(devices: tuple[Any, ...], local: Any) -> Gpu | Other:
    """For a program on any of these. `local` is one that this process has, or None."""
    oldest, is_mixed = min(devices, key=_capability), len({d.device_kind for d in devices}) > 1
    if (capability := _capability(oldest)) < ANY_GPU.capability:
        cause = f"the kernels need sm_{ANY_GPU.capability}, but it is sm_{capability}."
        hint = " If you don't use that GPU, hide it with CUDA_VISIBLE_DEVICES." if is_mixed else ""
        return _left_to_xla(oldest.device_kind, cause + hint)
    gpu = ANY_GPU if is_mixed else _described(oldest)
    if local is None:
        return gpu
    try:
        measured = Gpu(**native.load("_cuda").device_properties(local.local_hardware_id))
    except (ImportError, RuntimeError) as error:
        if not isinstance(error.__cause__, ModuleNotFoundError):
            refuse_if_several(str(error))
        return _left_to_xla(local.device_kind, str(error))
    return gpu if is_mixed or jax.process_count() > 1 else measured


def _emulated(name: str) -> Gpu:
    if name not in GPUS:
        raise ValueError(f"JAX_GEMV_EMULATE is {name!r}. Use one of: {', '.join(GPUS)}.")
    native.load("_emulator").set_device(asdict(GPUS[name]))
    return GPUS[name]


def device_of(platform: str, devices: Sequence[Any] = ()) -> Device:
    """What a program runs on, that is lowered for one of JAX's platforms.

    Args:
        devices: The GPUs of the back end that compiles it, which may only be descriptions. By
            default those of this process and its peers, or else any that has kernels.
    """
    emulated = settings.emulated.value if platform == "cpu" else None
    if platform == "cpu" and emulated is None:
        return native.cpu()
    if platform not in ("cpu", "cuda"):
        return Other(platform, f"there are no kernels for {platform}")
    if not settings.gpu_kernels.value:
        return Other("the GPU", "JAX_GEMV_GPU_KERNELS is 0", is_cpu=bool(emulated), is_cuda=True)
    local = next(iter(attached()), None)
    if emulated:
        found: Gpu | Other = _emulated(emulated)
    elif local is not None and (not devices or local in devices):
        found = _among(tuple(local.client.devices()), local)
    else:
        return _among(tuple(devices), None) if devices else ANY_GPU
    verifies = settings.verifies.value and settings.explanation.value is None
    return replace(found, verifies=True) if verifies and isinstance(found, Gpu) else found


def default_device() -> Device:
    platform = jax.default_backend()
    return device_of("cuda" if platform == "gpu" and attached() else platform)
