"""Loads the extension modules, registers their FFI targets, and describes the devices at hand."""

import dataclasses
import functools
import importlib
import os
import warnings
from types import ModuleType

import jax

from jax_gemv._runtime import settings
from jax_gemv._runtime.devices import GPUS, Cpu, Device, Gpu, Other
from jax_gemv._util.jax_internals import MULTIPLIES_BF16_IN_PLACE

OLDEST_CAPABILITY = 80
AHEAD_OF_TIME = GPUS["h100"]
"""What a program lowered for CUDA is planned for, on a machine that has no GPU."""

_PLATFORMS = {"_cpu": "cpu", "_cuda": "CUDA", "_emulator": "cpu"}
_REMEDIES = {
    "_cpu": "In the checkout, run `pip install .` or `make run`",
    "_cuda": "Reinstall on Linux with JAX_GEMV_CUDA=ON",
    "_emulator": "Reinstall with JAX_GEMV_EMULATOR=ON",
}


def target(kernel: str) -> str:
    return f"jax_gemv_{kernel}"


@functools.cache
def load(name: str) -> ModuleType:
    """An extension module, its kernels registered. The ImportError says why not, and the fix."""
    try:
        module = importlib.import_module(f"jax_gemv.{name}")
    except ImportError as error:
        cause = "is not built" if isinstance(error, ModuleNotFoundError) else f"failed ({error})"
        raise ImportError(f"jax_gemv's {name} module {cause}. {_REMEDIES[name]}.") from error
    for kernel in module.kernels():
        jax.ffi.register_ffi_target(target(kernel), module.handler(), platform=_PLATFORMS[name])
    return module


_ISAS = ("portable", "avx2", "avx512")


def use_isa(cap: str | None) -> None:
    """Runs the best instruction set that this processor has, up to `cap` if there is one."""
    module = load("_cpu")
    if cap is not None and cap not in _ISAS:
        raise ValueError(f"JAX_GEMV_CPU_ISA is {cap!r}. Use one of: {', '.join(_ISAS)}.")
    allowed = _ISAS[: _ISAS.index(cap or _ISAS[-1]) + 1]
    usable = [isa for isa in module.isas() if isa in allowed]
    if not usable:
        limit = f"JAX_GEMV_CPU_ISA={cap}" if module.isas() else "this processor"
        raise ImportError(
            f"jax_gemv was built for one instruction set, which {limit} rules out. "
            "Reinstall without JAX_GEMV_HOST_ISA: `pip install .` builds them all."
        )
    module.set_isa(usable[-1])


@functools.cache
def xla_has_amx() -> bool:
    return MULTIPLIES_BF16_IN_PLACE and bool(load("_cpu").has_amx())


def cpu() -> Cpu:
    threads = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return Cpu(load("_cpu").isa(), threads or 1, xla_has_amx())


def attached_gpus() -> list[jax.Device]:
    try:
        return jax.local_devices(backend="cuda")
    except RuntimeError:
        return []


@functools.cache
def gpu() -> Gpu | Other:
    """JAX's first GPU. If the CUDA module can't serve it, this warns, once."""
    devices = attached_gpus()
    if not devices:
        return AHEAD_OF_TIME
    try:
        found = Gpu(**load("_cuda").device_properties(devices[0].local_hardware_id))
        if found.capability >= OLDEST_CAPABILITY:
            return found
        cause = f"the kernels need sm_{OLDEST_CAPABILITY}, but it is sm_{found.capability}."
    except (ImportError, RuntimeError) as error:
        cause = str(error)
    name = devices[0].device_kind
    warnings.warn(f"jax_gemv leaves products on {name} to XLA: {cause}", RuntimeWarning, 2)
    return Other(name, cause, is_cuda=True)


def _emulated_gpu(name: str) -> Gpu:
    if name not in GPUS:
        raise ValueError(f"JAX_GEMV_EMULATE is {name!r}. Use one of: {', '.join(GPUS)}.")
    load("_emulator").set_device(dataclasses.asdict(GPUS[name]))
    return GPUS[name]


def device_of(platform: str) -> Device:
    """What a program lowered for one of JAX's platforms runs on."""
    if platform == "cpu":
        return cpu() if settings.emulated.value is None else _emulated_gpu(settings.emulated.value)
    if platform == "cuda":
        return gpu()
    return Other(platform, f"there are no kernels for {platform}")


def default_device() -> Device:
    platform = jax.default_backend()
    return device_of("cuda" if platform == "gpu" and attached_gpus() else platform)


def start() -> None:
    """Registers the targets before any use, since an executable may be loaded without lowering."""
    use_isa(os.environ.get("JAX_GEMV_CPU_ISA") or None)
    try:
        load("_cuda")
    except ImportError:
        return  # `gpu` gives the cause to those who have a GPU.
