"""Estimates for XLA's two forms of a product on a GPU."""

from collections.abc import Iterator
from dataclasses import replace

from jax_gemv._planning.kernels.base import (
    PIECE_BYTES,
    XLA_DOT,
    XLA_MULTIPLY_SUM,
    Kernel,
    Launch,
    restore_xla,
)
from jax_gemv._planning.kernels.cuda.cost import (
    LAUNCH_SECONDS,
    MEMORY_SECONDS,
    SCHEDULERS,
    WARP,
    l2_seconds,
    memory_seconds,
    overlap,
    rates,
)
from jax_gemv._planning.problem import Problem
from jax_gemv._runtime.devices import Gpu
from jax_gemv._util.integers import ceil_div
from jax_gemv._weights.formats import FORMATS, Format

# Published: cuBLAS streams 3.2 to 3.9 TB/s at batch 1 where a copy does 4.3. Derived: XLA's kernels
# do as the middle of that range.
STREAM_SHARE = 0.8
# Derived: a general kernel waits for memory this many times, however small its product.
ROUNDS = 5
# Published: a large GEMM reaches 60 to 75% of the datasheet's rate. Ours are skinny.
GEMM_SHARE = 0.6
# Derived: a GEMM computes whole tiles, of at least this many along each dimension.
GEMM_TILE = 16
# Derived: with few vectors its tiles have about this many outputs, and each reads all the vectors.
SKINNY_TILE = 64
# Derived: instructions for each weight and vector in a fused multiply and sum, and in one that also
# dequantizes.
FUSED_INSTRUCTIONS = 3
DEQUANTIZING_INSTRUCTIONS = 10
# Derived from `dequantize`: those that it adds for a second plane, for subscales, and for a table,
# which is 2 tests, 3 selects and a byte's extraction.
PLANE_INSTRUCTIONS = 4
SUBSCALE_INSTRUCTIONS = 3
TABLE_INSTRUCTIONS = 12
# Derived: a product of so few weights is a handful of operations for each result. XLA fuses it into
# its neighbours, and it costs no launch of its own.
FUSED_WEIGHTS = 256
# Derived: a cutoff that grows from none to all leaves half of them on average, and XLA reads them
# all. Our own estimates are for all rows, so XLA's are scaled instead.
CUTOFF_FACTOR = 2


def _stream_seconds(size: float, gpu: Gpu) -> float:
    return memory_seconds(size, gpu) / STREAM_SHARE


def _dot(problem: Problem, gpu: Gpu) -> Launch:
    # A split of the contraction and its reduction; before them, a copy in the product's type.
    dtype = problem.x_dtype
    if problem.format.quantized:
        dtype = "float16" if problem.accuracy == "one_pass" else "float32"
    copied = problem.in_place or problem.cutoff == "depth" or dtype != problem.format.name
    copy_bytes = problem.weights * FORMATS[dtype].bits // 8 if copied else 0
    pieces = ceil_div(copy_bytes, PIECE_BYTES)
    launches = 3 * pieces if copied else 2
    size = problem.matrix_bytes + problem.vector_bytes + 2 * copy_bytes

    per_cycle = 2048 / rates(gpu.capability).tensor_cycles
    if FORMATS[dtype].bits > 16:
        fmas = rates(gpu.capability).fmas
        per_cycle = per_cycle / 2 if problem.accuracy == "one_pass" else fmas
    products = problem.batch
    for length in (problem.outputs, problem.depth, problem.vectors):
        products *= max(length, GEMM_TILE)
    reread = problem.matrix_bytes * min(1, problem.vectors / SKINNY_TILE)
    seconds, bound = overlap(
        {
            "memory": _stream_seconds(size, gpu),
            "L2": l2_seconds(size + reread, gpu),
            "arithmetic": products / (GEMM_SHARE * per_cycle * gpu.sms * gpu.clock),
            "latency": ROUNDS * MEMORY_SECONDS,
        }
    )
    copy = " on a copy of the matrix" if copied else ""
    note = f"XLA's dot{' on the matrix in pieces' if pieces > 1 else copy}, bound by {bound}"
    return Launch(XLA_DOT, note, launches * LAUNCH_SECONDS + seconds)


def _fused_instructions(format: Format) -> int:
    count = DEQUANTIZING_INSTRUCTIONS if format.quantized else FUSED_INSTRUCTIONS
    count += PLANE_INSTRUCTIONS if format.packing.high_bits else 0
    count += SUBSCALE_INSTRUCTIONS if format.subscales else 0
    return count + (TABLE_INSTRUCTIONS if format.table else 0)


def _multiply_sum(problem: Problem, gpu: Gpu) -> Launch:
    each = _fused_instructions(problem.format)
    per_second = WARP * SCHEDULERS * gpu.sms * gpu.clock
    fused = problem.weights <= FUSED_WEIGHTS
    # Each vector reads the matrix again: from L2, if it fits.
    again = l2_seconds if problem.matrix_bytes < gpu.l2_bytes / 2 else _stream_seconds
    seconds, bound = overlap(
        {
            "memory": _stream_seconds(problem.matrix_bytes + problem.vector_bytes, gpu),
            "rereading": 0 if fused else again(problem.vectors * problem.matrix_bytes, gpu),
            "instructions": each * problem.weights * problem.vectors / per_second,
        }
    )
    if fused:
        return Launch(XLA_MULTIPLY_SUM, "so small that XLA fuses it with its neighbours", seconds)
    seconds += LAUNCH_SECONDS + ROUNDS * MEMORY_SECONDS
    return Launch(XLA_MULTIPLY_SUM, f"XLA's multiply and sum, bound by {bound}", seconds)


def launches(problem: Problem, gpu: Gpu) -> Iterator[Launch]:
    factor = CUTOFF_FACTOR if problem.cutoff else 1
    for launch in (_dot(problem, gpu), _multiply_sum(problem, gpu)):
        yield replace(launch, seconds=factor * launch.seconds)


KERNEL = Kernel("xla", lambda problem, gpu: None, launches, restore_xla)
