"""The CUDA kernels: one module each, with its launch shapes, over one cost model."""

from ..._device import Gpu
from ..base import Kernel
from . import column, mma, tiled_tf32, vectorized, warp, xla

KERNELS: tuple[Kernel[Gpu], ...] = tuple(
    module.KERNEL for module in (vectorized, column, mma, tiled_tf32, warp, xla)
)
