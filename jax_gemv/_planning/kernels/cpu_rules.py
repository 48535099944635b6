"""Chooses among the CPU's kernels and XLA. The first rule that applies wins, and says why.

No rule looks at the number of threads: a choice that followed it would change the bits. The
measured thresholds lie where two contenders are about equally fast, so a near miss costs little.
"""

from collections.abc import Iterator

from jax_gemv._planning.kernels.cpu import MAX_VECTORS, rounds_x
from jax_gemv._planning.kernels.cpu_sweeps import GRAM, SYMMETRIC, TWO_PRODUCTS
from jax_gemv._planning.problem import Problem
from jax_gemv._runtime.devices import Cpu
from jax_gemv._weights.formats import FORMATS

AMX_VECTORS = 12
"""Measured: from so many on, XLA's matrix units are ahead in both layouts."""
TINY_WEIGHTS = 8192
"""Measured: XLA multiplies so many in the time that a call to a kernel takes."""
TINY_COPIED_WEIGHTS = 2048
"""Measured: the same, where XLA first copies the matrix."""
SMALL_WEIGHTS = 1 << 16
"""Measured: below this XLA is as fast as the kernels, with one vector or down the columns."""
CACHED_WEIGHTS = 1 << 18
"""Derived: in f32 these take 1 MB, so that a copy of them is still in the cache when it is read."""
MATRIX_VECTORS = 128
"""Measured: with more, the kernels gain nothing on XLA's product of two matrices."""
PORTABLE_VECTORS = 4
"""Measured on x86: with more, XLA's code for the processor beats our portable code."""
PADDED_ROW = {"float32": 24, "float64": 48}
"""Measured: for one vector along such rows, XLA gains more by not padding them than it loses."""
SHORTEST_ROW = 10
"""Measured: the same for several vectors, in either layout."""
SHORT_ROW = 128
"""Measured: what `cpu_dot` and `cpu_axpy` do once for each row weighs on shorter ones."""
LARGE_BYTES = 2 << 20
"""Derived: a larger matrix doesn't stay in a core's own caches."""
SWEPT_VECTORS, SWEPT_ROW = 2, 256
"""Measured: with more vectors or shorter rows, arithmetic bounds a product, and not memory."""
GRAM_PASS_BYTES = 3 << 19
"""Measured: a pass that touches more leaves the second-level cache, and two products are faster."""
TILE_VECTORS = 4
"""`cpu_dot` and `cpu_axpy` decode a weight once for so many vectors."""
AXPY_VECTORS = 8
"""Measured: with more, a panel pays down the columns of a float matrix."""
DECODED_VECTORS = 10
"""Measured: the same along the rows of a quantized one."""
PANEL_OUTPUTS = 96
"""Measured: fewer rows of floats don't repay a panel's copy of the vectors."""


def _why_xla(p: Problem, cpu: Cpu) -> str | None:
    is_cut_out = p.in_place or bool(p.cutoff)
    is_interleaved = p.batch > 1 and p.matrix_stride < p.rows * p.row_stride
    has_amx = cpu.xla_has_amx and p.format.name == p.x_dtype == "bfloat16"
    if has_amx and p.vectors >= AMX_VECTORS and not is_cut_out and not is_interleaved:
        return f"XLA multiplies {AMX_VECTORS} or more bf16 vectors on this processor's AMX units"
    is_copied, is_cached = is_cut_out or p.format.name != p.sum_dtype, p.weights < CACHED_WEIGHTS
    if p.weights <= (TINY_COPIED_WEIGHTS if is_copied else TINY_WEIGHTS):
        return "the matrix is so small that calling a kernel would take longer"
    short = f"XLA is faster on rows of only {p.columns} weights"
    is_cheap = not is_copied or (is_cached and p.vectors <= MAX_VECTORS)
    if p.vectors > 1 and p.columns <= SHORTEST_ROW and is_cheap:
        return short
    if is_copied:
        return None
    if p.vectors == 1 and not p.transposed and p.columns <= PADDED_ROW[p.sum_dtype]:
        return short
    if p.vectors > (most := PORTABLE_VECTORS if cpu.isa == "portable" else MATRIX_VECTORS):
        return f"with over {most} vectors, XLA's product of two matrices is as fast"
    if p.weights < SMALL_WEIGHTS and (p.vectors == 1 or p.transposed):
        return "XLA is as fast on so small a matrix"
    if p.vectors > 1 and p.transposed and is_cached and p.columns < SHORT_ROW:
        return "XLA is as fast with several vectors down a few columns"
    return None


def _why_not_swept(p: Problem) -> str | None:
    """The kernels that use each weight twice read half the bytes, but do more arithmetic."""
    if p.matrix_bytes < LARGE_BYTES * p.batch:
        return "the matrix stays in the cache anyway"
    if p.vectors > SWEPT_VECTORS or p.columns < SWEPT_ROW:
        return "arithmetic bounds this product, and not memory"
    # Two rows that it multiplies, two that it adds, x and the sums.
    pass_bits = p.depth * (4 * p.format.bits + 2 * p.vectors * FORMATS[p.sum_dtype].bits)
    if p.structure == "gram" and pass_bits > 8 * GRAM_PASS_BYTES:
        return "the rows are too long to stay in the cache between their two uses"
    return None


def _most_vectors_in_registers(p: Problem, cpu: Cpu) -> int:
    if rounds_x(p, cpu):
        return TILE_VECTORS
    if p.transposed:
        return TILE_VECTORS if p.format.quantized else AXPY_VECTORS
    if p.depth < SHORT_ROW:
        return TILE_VECTORS
    return DECODED_VECTORS if p.format.quantized else MAX_VECTORS


def preferences(p: Problem, cpu: Cpu) -> Iterator[tuple[str, str]]:
    """The kernel and the reason of each rule that applies, in order."""
    if p.structure == "gram" and (why := _why_not_swept(p)):
        yield TWO_PRODUCTS.name, why
    if p.structure == "gram":
        yield GRAM.name, "memory bounds this product"
        return
    if why := _why_xla(p, cpu):
        yield "xla", why
    if p.structure != "general" and not _why_not_swept(p):
        yield SYMMETRIC.name, "memory bounds this product"
    most = _most_vectors_in_registers(p, cpu)
    has_few_rows = not (p.transposed or p.format.quantized) and p.outputs < PANEL_OUTPUTS <= p.depth
    if p.vectors > most and has_few_rows:
        yield "cpu_dot", "there are too few rows for a panel"
        return
    if p.vectors > most:
        yield "cpu_panel", f"there are over {most} vectors"
    why = "there is one vector" if p.vectors == 1 else "there are too few vectors for a panel"
    yield "cpu_axpy" if p.transposed else "cpu_dot", why
