"""What a CPU product costs, as counts of named things. `cpu_costs.json` has the seconds of each.

Nothing here looks at the number of threads: a choice that followed it would change the bits.
"""

from typing import NamedTuple

from jax_gemv._planning.problem import Problem
from jax_gemv._util.integers import ceil_div, round_up
from jax_gemv._weights.formats import BLOCK, FORMATS

FLOAT, LATE_SCALE, INTEGER = range(3)
"""The values of `cpu_dot`'s launch parameter `method`, as `DotMethod` in src/cpu/box.h."""
METHODS = {FLOAT: "floats", LATE_SCALE: "sums of codes", INTEGER: "integers"}

# As the kernels have them.
MAX_VECTORS = 16
TILE_VECTORS = 4
TILE_ROWS = (4, 6)
"""Along the rows, and down the columns."""
SQUARE = 96
PANEL_SIDE = 256
INTEGER_STEP = 256

# Round sizes, between which the fit finds where a cost steps up.
FIRST_LEVEL_BYTES = 32 << 10
CACHED_BYTES = 512 << 10
LARGE_BYTES = 8 << 20

Counts = dict[str, float]


class Terms(NamedTuple):
    alone: Counts
    """What one thread does."""
    work: Counts
    """What threads can share."""
    reading: Counts
    """What they share too, and which overlaps with the work."""
    handoff: str
    """The name of what sharing costs."""


def _layout(p: Problem) -> str:
    return "columns" if p.transposed else "rows"


def _weights(p: Problem) -> str:
    """The name that formats share if they take as long to decode."""
    if p.format.table:
        return "narrow table" if all(-16 <= v < 16 for v in p.format.table) else "wide table"
    return f"{p.format.bits} bits in float64" if p.is_widened else p.format.packing.name


def _ours(p: Problem, name: str, work: Counts, passes: float) -> Terms:
    nbytes = p.matrix_bytes * passes
    work = {f"{name}: {key}": p.batch * count for key, count in work.items()}
    reading = {"byte": nbytes, "byte beyond the cache": max(nbytes - CACHED_BYTES, 0)}
    return Terms({"call": 1}, work, reading, "handoff")


def box_terms(p: Problem, method: int = FLOAT) -> Terms:
    """Of `cpu_dot` or `cpu_axpy`. A tile decodes each weight once for all its vectors."""
    most = 2 if p.is_widened else TILE_VECTORS
    tiles = ceil_div(p.vectors, most if method == FLOAT else 1)
    vectors = tiles * ceil_div(p.vectors, tiles)
    rows, boxes = round_up(p.rows, TILE_ROWS[p.transposed]), ceil_div(p.vectors, MAX_VECTORS)
    columns = round_up(p.columns, INTEGER_STEP if method == INTEGER else BLOCK)
    sums, weights = p.sum_dtype, rows * columns
    work: Counts = {
        "box": boxes,
        "vector": vectors,
        f"decoding {_weights(p)}": weights * tiles,
        f"multiply-add in {sums}": weights * vectors * (method == FLOAT),
        f"multiply-add in {sums}, x beyond the cache": weights
        * vectors
        * (columns * min(vectors, MAX_VECTORS) * FORMATS[sums].bits > 8 * FIRST_LEVEL_BYTES),
        "row of a tile": rows * tiles,
        "row and vector": rows * vectors,
        f"column and vector in {sums}": columns * vectors,
        "scale": rows * columns // (p.group_size or columns) * boxes * p.format.quantized,
        "subscale": weights * boxes * bool(p.format.subscales),
    }
    return _ours(p, f"{_layout(p)} in {METHODS[method]}", work, boxes)


def panel_terms(p: Problem) -> Terms:
    outputs, sums = round_up(p.outputs, BLOCK), p.sum_dtype
    work: Counts = {
        "box": 1,
        "vector": p.vectors,
        f"decoding {_weights(p)}": outputs * round_up(p.depth, BLOCK),
        f"multiply-add in {sums}": outputs * p.depth * p.vectors,
        f"weight of a short tile in {sums}": outputs * p.depth * max(4 - p.vectors, 0),
        "sum of a chunk": outputs * p.vectors * ceil_div(p.depth, PANEL_SIDE),
        "output": outputs * p.vectors,
        "element of x": p.depth * p.vectors,
        "byte beyond the cache": max(p.matrix_bytes / p.batch - CACHED_BYTES, 0),
    }
    return _ours(p, f"panel of {_layout(p)}", work, 1)


def sweep_terms(p: Problem) -> Terms:
    """Of `cpu_gram`, or of `cpu_symmetric`, which reads the squares on the diagonal whole."""
    share = 1 if p.structure == "gram" else min(0.5 + SQUARE / p.rows / 2, 1)
    weights, pairs = p.rows * round_up(p.columns, BLOCK) * share, ceil_div(p.vectors, 2)
    work: Counts = {
        "box": 1,
        f"weight and pair of vectors in {p.sum_dtype}": weights * pairs,
        f"multiply-add in {p.sum_dtype}": weights * p.vectors,
        "row and pair of vectors": p.rows * pairs,
        "column and vector": p.columns * p.vectors,
    }
    return _ours(p, "sweep", work, share)


def xla_terms(p: Problem, swapped: bool) -> Terms:
    """Of a dot, with the copy that XLA first makes of a matrix that it can't read as it lies."""
    name = f"{'one vector' if p.vectors == 1 else 'vectors'} on {_layout(p)} in {p.sum_dtype}"
    if swapped and p.vectors > 1:
        name += ", swapped"
    weights, nbytes = p.weights, p.weights * FORMATS[p.sum_dtype].bits // 8
    dot: Counts = {"weight": weights, "output": p.batch * p.outputs * p.vectors}
    dot["byte beyond the cache"] = max(nbytes - CACHED_BYTES, 0)
    dot["byte of a large matrix"] = max(nbytes - LARGE_BYTES, 0)
    if p.vectors > 1:
        dot["element of x"] = p.batch * p.depth * p.vectors
        for tile in (1, 4, 16, 32):
            dot[f"multiply-add in tiles of {tile}"] = weights * round_up(p.vectors, tile)
    work = {f"{name}: {key}": count for key, count in dot.items()}

    alone: Counts = {f"{name}: call": 1, f"{name}: matrix": p.batch - 1}
    kinds = ["picked"] if p.in_place or p.cutoff else []
    if p.format.quantized:
        kinds.append("from a table" if p.format.table else "dequantized")
    elif p.format.name != p.sum_dtype:
        is_native = p.format.name == p.x_dtype == "bfloat16" and p.vectors > 1
        kinds.append("bfloat16 for bfloat16" if is_native else "widened")
    alone |= {f"copy: weight {kind}": weights for kind in kinds}
    return Terms(alone, work, {}, f"{name}: handoff")
