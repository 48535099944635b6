"""The CPU's kernels: what each serves, how to cut a product into blocks, and what that costs."""

from collections.abc import Iterator

from .._device import Cpu
from .._formats import BLOCK
from .._problem import Problem
from .base import XLA_DOT, XLA_MULTIPLY_SUM, Kernel, Launch

# The limits that src/cpu/block.h and product.cc check.
MAX_VECTORS = 16
MAX_SUMS = 32768
MAX_SLICES = 256

BLOCK_SECONDS = 25e-6
"""Measured: a block this long loses about 3% to starting its streams from memory."""
BLOCKS_PER_THREAD = 16
"""Derived: with this many, a thread that falls behind delays the end by a few percent."""
THREAD_SECONDS = 2e-6
"""Measured: the least work that repays handing it to another thread."""
TILE_ROWS = 12
"""Derived: every tile's height divides it."""
SLICE_DEPTH = 16384
"""Measured: the part of a long row whose x stays in the second-level cache."""
FEW_ROWS = 1024
"""Derived: fewer are too few to share among many threads, so long ones are cut too."""
AXPY_SLICES = 16
PARTIAL_SUMS_SHARE = 0.02
"""Derived: the most that slices' partial sums may add to the bytes of the matrix."""


def _ceil_div(n: int, step: int) -> int:
    return -(-n // step)


def _split(size: int, parts: int, multiple: int = 1) -> int:
    """The length of about equal parts."""
    return _ceil_div(_ceil_div(size, parts), multiple) * multiple


def _work_seconds(p: Problem, cpu: Cpu) -> float:
    return max(p.matrix_bytes / 14e9, p.weights * (p.vectors / 30e9 + 1 / 40e9))


def _depth(p: Problem, vectors: int) -> int:
    """A block's depth. It sets the order of the additions, so it must not depend on the device."""
    if not p.transposed:
        is_long = p.batch * p.outputs * _ceil_div(p.vectors, vectors) < FEW_ROWS
        return _split(
            p.depth, min(_ceil_div(p.depth, SLICE_DEPTH), MAX_SLICES) if is_long else 1, BLOCK
        )
    blocks = p.batch * _ceil_div(p.vectors, vectors) * _ceil_div(p.outputs * vectors, MAX_SUMS)
    sums_bytes = p.batch * p.vectors * (p.outputs + 2 * BLOCK) * max(4, p.format.bits // 8)
    slices = min(AXPY_SLICES // blocks, int(PARTIAL_SUMS_SHARE * p.matrix_bytes / sums_bytes))
    return _split(p.depth, 1 << max(slices, 1).bit_length() - 1)


def _launches(p: Problem, cpu: Cpu) -> Iterator[Launch]:
    vectors = _split(p.vectors, _ceil_div(p.vectors, MAX_VECTORS))
    depth = _depth(p, vectors)
    work = _work_seconds(p, cpu)
    threads = max(1, min(cpu.threads, int(work / THREAD_SECONDS)))
    others = p.batch * _ceil_div(p.vectors, vectors) * _ceil_div(p.depth, depth)
    per_thread = max(1, min(BLOCKS_PER_THREAD, int(work / threads / BLOCK_SECONDS)))
    multiple = BLOCK if p.transposed else TILE_ROWS
    wanted = threads * (1 if p.transposed or threads == 1 else per_thread)
    widest = MAX_SUMS // vectors // multiple * multiple
    parts = max(_ceil_div(wanted, others), _ceil_div(p.outputs, widest))
    params = {
        "threads": threads,
        "vectors": vectors,
        "outputs": _split(p.outputs, parts, multiple),
        "depth": depth,
    }
    yield Launch(params, 1e-6 + work / threads, "reads the matrix once")


def _xla_launches(p: Problem, cpu: Cpu) -> Iterator[Launch]:
    yield Launch(XLA_DOT, p.weights * p.vectors * 1e-9, "a dot")
    yield Launch(XLA_MULTIPLY_SUM, p.weights * p.vectors * 1e-9, "a multiply and a sum")


def _dot_refusal(p: Problem, cpu: Cpu) -> str | None:
    if p.transposed:
        return "needs the contraction to run along the rows, but it runs down the columns"
    return None


def _axpy_refusal(p: Problem, cpu: Cpu) -> str | None:
    if not p.transposed:
        return "needs the contraction to run down the columns, but it runs along the rows"
    return None


KERNELS: tuple[Kernel[Cpu], ...] = (
    Kernel("cpu_dot", _dot_refusal, _launches),
    Kernel("cpu_axpy", _axpy_refusal, _launches),
    Kernel("xla", lambda p, cpu: None, _xla_launches),
)
