"""The CPU's kernels: what each serves, and how to cut a product into boxes."""

from collections.abc import Iterator, Mapping

from jax_gemv._planning.kernels.base import (
    XLA_DOT,
    XLA_MULTIPLY_SUM,
    XLA_SWAPPED_DOT,
    Kernel,
    Launch,
    restore_xla,
)
from jax_gemv._planning.problem import Problem
from jax_gemv._runtime.devices import Cpu
from jax_gemv._util.integers import ceil_div, power_of_two_within, round_up
from jax_gemv._weights.formats import BLOCK, FORMATS

# The limits that src/cpu/box.h and boxes.cc check.
MAX_VECTORS = 16
MAX_SUMS = 32768
MAX_PANEL_VECTORS = 256
MAX_PANEL_SUMS = 163840
MAX_SLICES = 256
MAX_PARAMETER = 2**63 - 1

FLOAT, LATE_SCALE, INTEGER = range(3)
"""The values of `cpu_dot`'s launch parameter `method`, as `DotMethod` in src/cpu/box.h."""
_METHOD_NOTES = {FLOAT: "", LATE_SCALE: ", in sums of codes", INTEGER: ", in integers"}
ROUNDED = ", with x rounded to 16 bits"
METHOD_VECTORS = {LATE_SCALE: 1, INTEGER: 2}
"""Measured: these decode a weight again for each vector, so with more, floats are faster."""
BYTE_DOTS = ("avx_vnni", "avx512", "neon", "neon_i8mm")
"""The instruction sets that multiply 8-bit codes in integers at 24 bits too."""
LATE_SCALE_PACKINGS = ("int8", "int4", "float8_e4m3fn", "floats4")
"""As `kHasLateScaleMethod` in C++."""

BOX_WORK = 600_000
"""Measured: a box with less `work`, some 25 µs, loses over 1% to starting its streams."""
BOXES_PER_THREAD = 16
"""Derived: with this many, a thread that falls behind delays the end by a few percent."""
SMALL_BOXES = 4
"""Derived: among many threads one is likely to be late, so each gets so many boxes, even small."""
THREAD_WORK = 50_000
"""Derived: the least `work` for a thread, some 2 µs, which is over twice the cost of waking it."""
OUTPUTS_MULTIPLE = 12
"""Derived: every tile's height divides it."""
SLICE_DEPTH = 16384
"""Derived: the part of a long row whose x stays in the second-level cache."""
FEW_ROWS = 1024
"""Derived: fewer are too few to share among many threads, so long ones are cut too."""
AXPY_SLICES = 16
"""Derived: boxes for that many threads, each of which reads whole rows."""
PARTIAL_SUMS_SHARE = 0.02
"""Derived: the most that slices' partial sums may add to the bytes of the matrix."""
DECODING_VECTORS = 10
"""Measured: decoding a panel takes about as long as multiplying it by so many vectors."""
COPYING_OUTPUTS = 16
"""Measured: copying a vector takes about as long as multiplying it by so many outputs' weights."""
STRAGGLING = 0.2
"""Derived: the share of a box by which the last thread ends late, if the threads' speeds vary."""


def _split(size: int, parts: int, multiple: int = 1) -> int:
    """The length of about equal parts."""
    return round_up(ceil_div(size, parts), multiple)


def _depth(p: Problem, vectors: int) -> int:
    """A box's depth. It sets the order of the additions, so it must not depend on the device."""
    if not p.transposed:
        is_long = p.batch * p.outputs * ceil_div(p.vectors, vectors) < FEW_ROWS
        slices = min(ceil_div(p.depth, SLICE_DEPTH), MAX_SLICES) if is_long else 1
        return _split(p.depth, slices, p.format.span or BLOCK)  # Whole superblocks are faster.
    boxes = p.batch * ceil_div(p.vectors, vectors) * ceil_div(p.outputs * vectors, MAX_SUMS)
    sums_bytes = p.batch * p.vectors * (p.outputs + 2 * BLOCK) * FORMATS[p.sum_dtype].bits // 8
    slices = min(AXPY_SLICES // boxes, int(PARTIAL_SUMS_SHARE * p.matrix_bytes / sums_bytes))
    return _split(p.depth, power_of_two_within(slices))


def has_integers(p: Problem, cpu: Cpu) -> bool:
    """As `HasIntegerMethod` in C++."""
    is_faster = p.format.bits < 8 or p.may_round_x or cpu.isa in BYTE_DOTS
    return cpu.isa != "portable" and p.format.has_integer_values and is_faster


def rounds_x(p: Problem, cpu: Cpu) -> bool:
    return p.may_round_x and has_integers(p, cpu)


def methods_of(p: Problem, cpu: Cpu) -> tuple[int, ...]:
    """Those that `cpu_dot` has for this format: the best for one vector first, and floats last."""
    if has_integers(p, cpu):
        return INTEGER, FLOAT
    return (LATE_SCALE, FLOAT) if p.format.packing.name in LATE_SCALE_PACKINGS else (FLOAT,)


def work(p: Problem) -> int:
    """In multiply-adds. Reading and decoding a weight counts as one for each byte, or as two."""
    weights = p.batch * p.rows * round_up(p.columns, BLOCK)
    return weights * (p.vectors * _sum_floats(p) + max(p.format.bits // 8, 2))


def threads_for(p: Problem, cpu: Cpu) -> int:
    return max(1, min(cpu.threads, work(p) // THREAD_WORK))


def _params(p: Problem, threads: int, most_vectors: int, finer: int = 1) -> dict[str, int]:
    vectors = _split(p.vectors, ceil_div(p.vectors, most_vectors))
    depth = _depth(p, vectors)
    others = p.batch * ceil_div(p.vectors, vectors) * ceil_div(p.depth, depth)
    share = work(p) // threads
    least = min(threads // 2, SMALL_BOXES, share // THREAD_WORK)
    per_thread = max(1, least, min(BOXES_PER_THREAD, share // BOX_WORK))
    wanted = threads * (1 if p.transposed or threads == 1 else per_thread)
    multiple = BLOCK if p.transposed else OUTPUTS_MULTIPLE
    widest = MAX_SUMS // vectors // multiple * multiple
    parts = max(ceil_div(wanted, others), ceil_div(p.outputs, widest))
    outputs = _split(p.outputs, parts * finer, multiple)
    return {"threads": threads, "vectors": vectors, "outputs": outputs, "depth": depth}


def _launches(p: Problem, cpu: Cpu) -> Iterator[Launch]:
    """The usual launch of each method, the best first. Then others for `autotune` to try."""
    methods = (FLOAT,) if p.transposed else methods_of(p, cpu)
    if p.vectors > METHOD_VECTORS.get(methods[0], 0) and not rounds_x(p, cpu):
        methods = methods[::-1]

    def launch(params: dict[str, int], method: int, note: str) -> Launch:
        return Launch(params if p.transposed else params | {"method": method}, note)

    threads = threads_for(p, cpu)
    usual = _params(p, threads, MAX_VECTORS)
    passes = ceil_div(p.vectors, MAX_VECTORS)
    note = f"reads the matrix {'once' if passes == 1 else f'{passes} times'}"
    for method in methods:
        is_rounded = method == INTEGER and p.may_round_x
        yield launch(usual, method, note + (ROUNDED if is_rounded else _METHOD_NOTES[method]))
    others = {"one thread": _params(p, 1, MAX_VECTORS)}
    if work(p) > BOX_WORK:
        others = {
            "smaller boxes": _params(p, threads, MAX_VECTORS, finer=4),
            "fewer vectors at a time": _params(p, threads, MAX_VECTORS // 4),
        }
    for note, params in others.items():
        if params != usual:
            yield launch(params, methods[0], note)


def _sum_floats(p: Problem) -> int:
    return FORMATS[p.sum_dtype].bits // 32


def _panel_params(p: Problem, threads: int) -> dict[str, int]:
    """The boxes that end soonest. Large ones decode and copy less, and small ones share better."""
    is_long = p.batch * p.outputs * p.vectors < FEW_ROWS * MAX_VECTORS
    slices = min(ceil_div(p.depth, SLICE_DEPTH), MAX_SLICES) if is_long else 1
    depth = _split(p.depth, slices, p.format.span or BLOCK)

    def boxes() -> Iterator[tuple[int, int]]:
        fewest = ceil_div(p.vectors, MAX_PANEL_VECTORS // _sum_floats(p))
        for doublings in range(threads.bit_length() + 1):
            vectors = _split(p.vectors, fewest << doublings)
            widest = MAX_PANEL_SUMS // _sum_floats(p) // vectors // BLOCK * BLOCK
            least = ceil_div(p.outputs, widest)
            for parts in range(least, least + 4 * threads):
                yield vectors, _split(p.outputs, parts, BLOCK)

    def ending(box: tuple[int, int]) -> float:
        vectors, outputs = box
        count = p.batch * slices * ceil_div(p.vectors, vectors) * ceil_div(p.outputs, outputs)
        turns = ceil_div(count, threads) + STRAGGLING * (threads > 1)
        return turns * (vectors * outputs + DECODING_VECTORS * outputs + COPYING_OUTPUTS * vectors)

    vectors, outputs = min(boxes(), key=ending)
    return {"threads": threads, "vectors": vectors, "outputs": outputs, "depth": depth}


def _panel_launches(p: Problem, cpu: Cpu) -> Iterator[Launch]:
    note = "decodes each panel of the matrix once" + (ROUNDED if rounds_x(p, cpu) else "")
    yield Launch(_panel_params(p, threads_for(p, cpu)), note)


def _is_box(p: Problem, params: Mapping[str, int], most_vectors: int, most_sums: int) -> bool:
    """Whether a kernel takes boxes of this size.

    No size breaks the numerical contract, since the kernels bound their own chains of additions,
    and there are at most `MAX_SLICES` partial sums.
    """
    return (
        set(params) == {"threads", "vectors", "outputs", "depth"}
        and all(type(value) is int and 1 <= value <= MAX_PARAMETER for value in params.values())
        and params["vectors"] <= most_vectors
        and params["vectors"] * params["outputs"] <= most_sums
        and params["depth"] * MAX_SLICES >= p.depth
        and params["outputs" if p.transposed else "depth"] % BLOCK == 0
    )


def launch_from(problem: Problem, cpu: Cpu, params: Mapping[str, int]) -> Launch | None:
    """The launch of `cpu_dot` or `cpu_axpy` with any parameters that fit, or else None."""
    box = dict(params)
    method = FLOAT if problem.transposed else box.pop("method", None)
    is_late = method == LATE_SCALE and problem.format.packing.name in LATE_SCALE_PACKINGS
    if type(method) is not int or not (is_late or method in methods_of(problem, cpu)):
        return None
    if not _is_box(problem, box, MAX_VECTORS, MAX_SUMS):
        return None
    return Launch(dict(params), "a tuned launch")


def _panel_launch_from(problem: Problem, cpu: Cpu, params: Mapping[str, int]) -> Launch | None:
    if not _is_box(problem, params, MAX_PANEL_VECTORS, MAX_PANEL_SUMS):
        return None
    return Launch(dict(params), "a tuned launch")


def _xla_launches(p: Problem, cpu: Cpu) -> Iterator[Launch]:
    yield Launch(XLA_DOT, "a dot")
    if p.vectors > 1:
        yield Launch(XLA_SWAPPED_DOT, "a dot with its operands swapped")
    # Never the first choice: XLA fuses a chain of these, and then computes each link many times.
    if p.vectors <= MAX_VECTORS:
        yield Launch(XLA_MULTIPLY_SUM, "a multiply and a sum")


def _dot_refusal(p: Problem, cpu: Cpu) -> str | None:
    if p.transposed:
        return "needs the contraction to run along the rows, but it runs down the columns"
    return None


def _axpy_refusal(p: Problem, cpu: Cpu) -> str | None:
    if not p.transposed:
        return "needs the contraction to run down the columns, but it runs along the rows"
    return None


def _panel_refusal(p: Problem, cpu: Cpu) -> str | None:
    return "needs several vectors for each matrix, but there is one" if p.vectors == 1 else None


KERNELS: tuple[Kernel[Cpu], ...] = (
    Kernel("cpu_dot", _dot_refusal, _launches, launch_from),
    Kernel("cpu_axpy", _axpy_refusal, _launches, launch_from),
    Kernel("cpu_panel", _panel_refusal, _panel_launches, _panel_launch_from),
    Kernel("xla", lambda p, cpu: None, _xla_launches, restore_xla),
)
