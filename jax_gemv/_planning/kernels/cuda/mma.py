"""The launch shapes of `src/cuda/kernels/mma.cu`."""

from collections.abc import Iterator, Mapping
from functools import partial

from jax_gemv._planning.kernels.cuda.cost import (
    CHUNK_BYTES,
    RESERVED_SHARED,
    WARP,
    Work,
    resident_threads,
)
from jax_gemv._planning.kernels.cuda.layered import is_layered, stages_sums, value_terms
from jax_gemv._planning.kernels.cuda.search import Family, Shape, kernel, widens_nothing
from jax_gemv._planning.kernels.cuda.tiling import Tiling, per_chunk, powers_of_two
from jax_gemv._planning.problem import Problem
from jax_gemv._runtime.devices import Gpu
from jax_gemv._util.integers import ceil_div
from jax_gemv._weights.formats import BLOCK, Format

MOST_WARPS = 16
MOST_STEPS = 1024
HEADER_BYTES = 128
# Derived: the vectors take at most this share of shared memory, since the same storage is the L1
# that buffers loads in flight.
STAGED_SHARE = 0.6
# Derived: for one vector on float weights, every kernel is near memory's speed, and the estimates
# differ by less than they can be trusted. The kernels without staging and barriers then go first.
ONE_VECTOR_MARGIN = 1.2
# Derived: from so many vectors on, each pass over a layered format is taken to cost what all do,
# which leaves them to XLA's dot. That reads the matrix once, and doesn't count on L2 to keep it.
BATCH_VECTORS = 64
# Derived from the machine code: instructions outside the loops; to finish an output, and for each
# partial sum of it; to stage 8 values of a vector, and for each term of them; to load and decode
# 16 × 32 weights; and to multiply those by the columns of one instruction.
FIXED_INSTRUCTIONS = 400
FINISH_INSTRUCTIONS = 100
PARTIAL_INSTRUCTIONS = 4
STAGE_INSTRUCTIONS = 50
TERM_INSTRUCTIONS = 30
DECODE_INSTRUCTIONS = {
    "bfloat16": 12,
    "float16": 12,
    "int8": 52,
    "uint8": 69,
    "int4": 37,
    "uint4": 47,
    "float8_e4m3fn": 83,
}
LAYERED_DECODE_INSTRUCTIONS = {
    "uint2": 61,
    "uint3": 61,
    "uint4": 54,
    "uint5": 66,
    "uint6": 69,
    "table4": 72,
    "floats4": 100,
    "uint1": 55,
}
SPLIT_INSTRUCTIONS = 64
COLUMN_INSTRUCTIONS = 8


def loads(format: Format) -> int:
    """The chunks that a thread loads at once."""
    return 4 if format.quantized else 8


def widths(format: Format) -> tuple[int, ...]:
    """The columns of vectors that its instances take."""
    return (4, 12) if is_layered(format) else (8, 16, 24)


def registers(format: Format, width: int, transposed: bool) -> int:
    if is_layered(format):
        return 128 if width == 4 and format.has_integer_values else 168
    if (transposed or format.has_offsets) and width == 24:
        return 168
    if format.quantized and width == 8:
        return 96 if format.has_offsets else 80
    return 128


def terms_of(problem: Problem) -> int:
    """How many 16-bit columns hold one vector exactly."""
    if problem.x_dtype == "float32":
        return 3
    return 2 if problem.x_dtype == "float16" and problem.format.quantized else 1


def warp_outputs(problem: Problem) -> int:
    return 64 if problem.transposed else 16


def warp_step(problem: Problem) -> int:
    """The length of contraction that a warp loads at once."""
    if problem.transposed:
        return BLOCK
    return 2 * per_chunk(problem) * loads(problem.format)


def width_for(problem: Problem, vectors: int) -> int:
    return next(each for each in widths(problem.format) if vectors * terms_of(problem) <= each)


def shape(
    problem: Problem, gpu: Gpu, vectors: int, across: int, ways: int, splits: int, steps: int = 0
) -> Shape:
    format, terms = problem.format, terms_of(problem)
    columns, width = vectors * terms, width_for(problem, vectors)
    step = warp_step(problem)
    tiling = Tiling(problem, across * warp_outputs(problem), vectors, splits, step)
    threads = across * ways * WARP
    rounds = ceil_div(tiling.share, ways * step)

    # Unless `steps` says otherwise, as much of the vectors is staged as leaves room for a full SM.
    thread_registers = registers(format, width, problem.transposed)
    resident = max(1, resident_threads(thread_registers, gpu) // threads)
    resident = min(resident, ceil_div(tiling.tiles, gpu.sms))
    room = int(STAGED_SHARE * gpu.shared_per_sm) // resident - RESERVED_SHARED
    block_bytes = columns * (BLOCK // 8) * (CHUNK_BYTES + 4 * stages_sums(format))
    step_blocks = ways * step // BLOCK
    stagings = ceil_div(rounds, steps or max(1, room // (step_blocks * block_bytes)))
    steps = steps or ceil_div(rounds, stagings)
    sums_bytes = 4 * ways * columns * (tiling.outputs + (1 if problem.transposed else 4))

    split = format.name == "float16" and terms > 1
    if is_layered(format):
        products = max(2, ceil_div(columns, 2)) * value_terms(format)
        per_fragment = LAYERED_DECODE_INSTRUCTIONS[format.packing.name]
    else:
        products = width // 8 * (2 if split else 1)
        per_fragment = DECODE_INSTRUCTIONS[format.packing.name] + split * SPLIT_INSTRUCTIONS
    fragments = rounds * (step // BLOCK) * (warp_outputs(problem) // 16)
    octets = stagings * ceil_div(steps * ways * step // 8, threads) * vectors
    instructions = FIXED_INSTRUCTIONS + fragments * (per_fragment + products * COLUMN_INSTRUCTIONS)
    instructions += octets * (STAGE_INSTRUCTIONS + terms * TERM_INSTRUCTIONS)
    finished = ceil_div(vectors * tiling.outputs, threads)
    instructions += finished * (FINISH_INSTRUCTIONS + ways * terms * PARTIAL_INSTRUCTIONS)
    work = Work(
        blocks=tiling.tiles,
        threads=threads,
        registers=thread_registers,
        shared_bytes=HEADER_BYTES + max((steps * step_blocks | 1) * block_bytes, sums_bytes),
        rounds=rounds,
        instructions=instructions,
        block_bytes=tiling.weight_bytes + tiling.x_bytes,
        mmas=2 * fragments * products,
        stalls=stagings + 2 * (tiling.phases > 1),
    )
    params = {"vectors": vectors, "across": across, "ways": ways, "steps": steps}
    note = (
        f"tensor cores on {tiling.outputs} outputs of {vectors} vector{'s' if vectors > 1 else ''}"
    )
    margin = ONE_VECTOR_MARGIN if problem.vectors == 1 and not format.quantized else 1
    if is_layered(format) and problem.vectors >= BATCH_VECTORS:
        margin = ceil_div(problem.vectors, vectors)
    return Shape(params, tiling, work, note, chains=ways, per_addition=BLOCK, margin=margin)


def refusal(problem: Problem) -> str | None:
    if problem.format.bits > 16:
        return f"needs 16-bit or quantized weights, but a is {problem.format.name}"
    if problem.format.quantized and problem.transposed:
        return "contracts along a quantized matrix's groups, but this product runs across them"
    return widens_nothing(problem)


def families(problem: Problem, gpu: Gpu) -> Iterator[Family]:
    # The vectors are spread evenly over as few passes as each width allows.
    most = (width // terms_of(problem) for width in widths(problem.format))
    passes = {ceil_div(problem.vectors, vectors) for vectors in most}
    for vectors in sorted({ceil_div(problem.vectors, count) for count in passes}):
        steps = ceil_div(problem.depth, warp_step(problem))
        for across in powers_of_two(MOST_WARPS, ceil_div(problem.outputs, warp_outputs(problem))):
            for ways in sorted(
                {min(each, steps) for each in powers_of_two(MOST_WARPS // across, steps)}
            ):
                yield partial(shape, problem, gpu, vectors, across, ways)


def family_of(problem: Problem, gpu: Gpu, params: Mapping[str, int]) -> Family | None:
    names = ("vectors", "across", "ways", "steps")
    vectors, across, ways, steps = (params.get(name, 0) for name in names)
    fits = 1 <= vectors * terms_of(problem) <= widths(problem.format)[-1]
    fits &= 1 <= across * ways <= MOST_WARPS and 1 <= steps <= MOST_STEPS
    return partial(shape, problem, gpu, vectors, across, ways, steps=steps) if fits else None


KERNEL = kernel("mma", refusal, families, family_of)
