"""The CPU's kernels: what each serves, how to cut a product into blocks, and what that costs."""

from collections.abc import Iterator

from .._device import Cpu
from .._formats import BLOCK
from .._problem import Problem
from .base import XLA_DOT, XLA_MULTIPLY_SUM, Kernel, Launch

# The limits that src/cpu/block.h and product.cc check.
MAX_VECTORS = 16
MAX_SUMS = 16384
MAX_SLICES = 256


def _round_up(n: int, step: int) -> int:
    return -(-n // step) * step


def _launches(p: Problem, cpu: Cpu) -> Iterator[Launch]:
    vectors = min(p.vectors, MAX_VECTORS)
    if p.transposed:
        outputs, depth = min(_round_up(p.outputs, BLOCK), 1024), p.depth
    else:
        outputs, depth = 48, _round_up(p.depth, BLOCK)
    threads = cpu.threads if p.matrix_bytes > 1 << 16 else 1
    params = {"threads": threads, "vectors": vectors, "outputs": outputs, "depth": depth}
    yield Launch(params, 1e-6 + p.matrix_bytes / 3e10, "reads the matrix once")


def _xla_launches(p: Problem, cpu: Cpu) -> Iterator[Launch]:
    yield Launch(XLA_DOT, p.weights * 1e-9, "a dot")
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
