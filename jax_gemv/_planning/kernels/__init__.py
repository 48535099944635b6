"""One entry per kernel: what it needs, and its launch shapes."""

from typing import Any

from jax_gemv._planning.kernels import cpu, cpu_sweeps, cuda
from jax_gemv._planning.kernels.base import Kernel
from jax_gemv._runtime.devices import Cpu, Gpu

_ON_CPU = (*cpu.KERNELS, cpu_sweeps.SYMMETRIC, cpu_sweeps.GRAM)
NAMES = sorted({kernel.name for kernel in _ON_CPU} | {kernel.name for kernel in cuda.KERNELS})


def kernels_of(device: Cpu | Gpu, structure: str = "general") -> tuple[Kernel[Any], ...]:
    if structure == "gram":
        return cpu_sweeps.GRAM, cpu_sweeps.TWO_PRODUCTS
    return _ON_CPU if isinstance(device, Cpu) else cuda.KERNELS


def check_name(kernel: str | None) -> None:
    if kernel is not None and not isinstance(kernel, str):
        raise TypeError(f"kernel must be a name or None, not {kernel!r}.")
    if kernel is not None and kernel not in NAMES:
        raise ValueError(f"kernel {kernel!r} is unknown. The kernels are: {', '.join(NAMES)}.")
