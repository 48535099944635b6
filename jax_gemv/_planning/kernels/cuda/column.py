"""The launch shapes of `src/cuda/kernels/column.cu`."""

from collections.abc import Iterator, Mapping
from functools import partial

from jax_gemv._planning.kernels.cuda.cost import WARP, Work
from jax_gemv._planning.kernels.cuda.layered import is_layered
from jax_gemv._planning.kernels.cuda.search import (
    Family,
    Shape,
    kernel,
    vector_tiles,
    vectors_per_pass,
)
from jax_gemv._planning.kernels.cuda.tiling import (
    Tiling,
    per_chunk,
    powers_of_two,
    sum_bytes,
)
from jax_gemv._planning.problem import Problem
from jax_gemv._runtime.devices import Gpu
from jax_gemv._util.integers import ceil_div
from jax_gemv._weights.formats import Format

MOST_THREADS = 256
LOADS = 4
# Derived from the machine code: instructions outside the loop; for each sum, in one stage of the
# reduction; for each output that a thread finishes; for each chunk and vector, beside their
# multiplications; and to decode a weight.
FIXED_INSTRUCTIONS = 250
SHUFFLE_INSTRUCTIONS = 2
FINISH_INSTRUCTIONS = 100
CHUNK_INSTRUCTIONS = 12
DECODE_INSTRUCTIONS = {4: 2.5, 8: 3, 16: 1, 32: 0, 64: 0}
LAYERED_DECODE_INSTRUCTIONS = {
    "uint2": 4.1,
    "uint3": 4.2,
    "uint4": 3.5,
    "uint5": 4.3,
    "uint6": 4.5,
    "table4": 5.6,
    "floats4": 13.2,
    "uint1": 3.6,
}
# Derived: a strip narrower than a 128-byte line shares it with another block, and both fetch it.
LANES_PER_LINE = 8


def registers(format: Format, vectors: int, widened: bool) -> int:
    if format.bits == 64 or widened:
        return {1: 80, 2: 128, 4: 128, 8: 168}[vectors]
    return 128 if vectors > 1 or format.quantized else 64


def decode_instructions(format: Format) -> float:
    if is_layered(format):
        return LAYERED_DECODE_INSTRUCTIONS[format.packing.name]
    return DECODE_INSTRUCTIONS[format.bits]


def shape(problem: Problem, vectors: int, lanes: int, ways: int, splits: int) -> Shape:
    count, widened = per_chunk(problem), problem.is_widened
    tiling = Tiling(problem, lanes * count, vectors, splits, step=ways)
    threads = lanes * ways
    sums = vectors * count
    rounds = ceil_div(tiling.share, ways * LOADS)
    per_chunk_instructions = count * (decode_instructions(problem.format) + widened)
    per_chunk_instructions += (1 + vectors) * CHUNK_INSTRUCTIONS + sums
    instructions = FIXED_INSTRUCTIONS + rounds * LOADS * per_chunk_instructions
    instructions += sums * SHUFFLE_INSTRUCTIONS * ceil_div(WARP, lanes).bit_length()
    instructions += ceil_div(sums, ways) * FINISH_INSTRUCTIONS
    waste = max(1, min(LANES_PER_LINE, problem.outputs // count) / lanes)
    work = Work(
        blocks=tiling.tiles,
        threads=threads,
        registers=registers(problem.format, vectors, widened),
        shared_bytes=threads // max(lanes, WARP) * (lanes + 1) * sums * sum_bytes(problem),
        rounds=rounds,
        instructions=instructions,
        block_bytes=tiling.weight_bytes * waste + tiling.x_bytes,
        stalls=2 * (tiling.phases > 1),
    )
    params = {"vectors": vectors, "lanes": lanes, "ways": ways}
    return Shape(params, tiling, work, f"strips of {lanes * count} columns", chains=ways)


def refusal(problem: Problem) -> str | None:
    if problem.transposed:
        return None
    return "contracts down the columns, but this product runs along the rows"


def families(problem: Problem, gpu: Gpu) -> Iterator[Family]:
    for vectors in vector_tiles(problem):
        for lanes in powers_of_two(MOST_THREADS, ceil_div(problem.outputs, per_chunk(problem))):
            # The two deepest blocks, and the one that takes the whole contraction in one round.
            deepest = powers_of_two(MOST_THREADS // lanes, problem.depth)[-1]
            one_round = powers_of_two(deepest, ceil_div(problem.depth, LOADS))[-1]
            depths = (deepest, ceil_div(deepest, 2), one_round)
            for ways in sorted({max(WARP // lanes, each) for each in depths}):
                yield partial(shape, problem, vectors, lanes, ways)


def family_of(problem: Problem, gpu: Gpu, params: Mapping[str, int]) -> Family | None:
    vectors, lanes, ways = (params.get(name, 0) for name in ("vectors", "lanes", "ways"))
    threads = lanes * ways
    fits = vectors in vectors_per_pass(problem) and threads in powers_of_two(MOST_THREADS)
    return partial(shape, problem, vectors, lanes, ways) if fits and threads >= WARP else None


KERNEL = kernel("column", refusal, families, family_of)
