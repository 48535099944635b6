"""Loads the extension modules, registers their FFI targets, and describes the CPU."""

import functools
import importlib
import os
from types import ModuleType

import jax

from jax_gemv._runtime import cores
from jax_gemv._runtime.devices import ISAS, Cpu
from jax_gemv._util.jax_internals import MULTIPLIES_BF16_IN_PLACE

_PLATFORMS = {"_cpu": "cpu", "_cuda": "CUDA", "_emulator": "cpu"}
_REMEDIES = {
    "_cpu": "In the checkout, run `pip install .` or `make run`",
    "_cuda": "Reinstall on Linux with JAX_GEMV_CUDA=ON",
    "_emulator": "Reinstall on Linux with JAX_GEMV_EMULATOR=ON",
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
    for kernel, handler in module.handlers().items():
        jax.ffi.register_ffi_target(target(kernel), handler, platform=_PLATFORMS[name])
    return module


_ISAS = tuple(ISAS)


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
    module, allowed = load("_cpu"), cores.allowed()
    threads = min(allowed, cores.quota() or allowed, module.performance_cores() or allowed)
    return Cpu(module.isa(), threads, xla_has_amx(), allowed if threads < allowed else 0)


def start() -> None:
    """Registers the targets before any use, since an executable may be loaded without lowering."""
    use_isa(os.environ.get("JAX_GEMV_CPU_ISA") or None)
    try:
        load("_cuda")
    except ImportError:
        return  # `gpus.py` gives the cause to those who have a GPU.
