"""The CPU kernels that use each weight twice: for symmetric matrices, and for Gram products."""

from collections.abc import Iterator, Mapping

from jax_gemv._planning.kernels.base import Kernel, Launch
from jax_gemv._planning.kernels.cpu import MAX_PARAMETER, MAX_SLICES, MAX_VECTORS, threads_for
from jax_gemv._planning.problem import Problem
from jax_gemv._runtime.devices import Cpu
from jax_gemv._util.integers import power_of_two_within
from jax_gemv._weights.formats import FORMATS

USUAL_SLICES = 16
"""Derived: slices for that many threads."""
SLICE_ROWS = 65536
"""Derived: a longer slice would add up enough partial sums to weigh in the error bound."""
GRAM_SLICE_ROWS = 64
"""Measured: setting up a slice takes about as long as a quarter of so many rows."""
SQUARE = 96
"""The side of the squares on the diagonal, as `kSquare` in C++."""
PARTIAL_SUMS_SHARE = 0.1
"""Derived: the most that the slices' sums, which stay in the cache, may add to the matrix."""


def _slice_counts(p: Problem) -> range:
    least = min(max(p.outputs // SLICE_ROWS, 1), MAX_SLICES)
    most = p.outputs // (GRAM_SLICE_ROWS if p.structure == "gram" else 2 * SQUARE)
    return range(least, min(max(most, least), MAX_SLICES) + 1)


def _launches(p: Problem, cpu: Cpu) -> Iterator[Launch]:
    """The slices set the order of the additions, so they must not depend on the device."""
    sums_bytes = p.batch * p.vectors * p.depth * FORMATS[p.sum_dtype].bits // 8
    slices = min(USUAL_SLICES // p.batch, int(PARTIAL_SUMS_SHARE * p.matrix_bytes / sums_bytes))
    counts = _slice_counts(p)
    slices = max(power_of_two_within(min(slices, counts[-1])), counts[0])
    note = (
        "reads the matrix once for both products" if p.structure == "gram" else "reads a triangle"
    )
    yield Launch({"threads": threads_for(p, cpu), "slices": slices}, note)


def _refusal(p: Problem) -> str | None:
    if p.transposed:
        return "needs the matrix as it is stored, but it is transposed"
    if p.vectors > MAX_VECTORS:
        return f"takes at most {MAX_VECTORS} real vectors, but there are {p.vectors}"
    return None


def _symmetric_refusal(p: Problem, cpu: Cpu) -> str | None:
    if p.structure not in ("symmetric", "hermitian"):
        return "needs a dense matrix, with assume_a 'symmetric' or 'hermitian' and without rows"
    return _refusal(p)


def _gram_refusal(p: Problem, cpu: Cpu) -> str | None:
    return _refusal(p) if p.structure == "gram" else "serves only gram_matvec"


def _restore(p: Problem, cpu: Cpu, params: Mapping[str, int]) -> Launch | None:
    if set(params) != {"threads", "slices"} or not 1 <= params["threads"] <= MAX_PARAMETER:
        return None
    return Launch(dict(params), "a tuned launch") if params["slices"] in _slice_counts(p) else None


SYMMETRIC = Kernel("cpu_symmetric", _symmetric_refusal, _launches, _restore)
GRAM = Kernel("cpu_gram", _gram_refusal, _launches, _restore)
_UNFUSED = Launch({}, "each product is planned apart")
TWO_PRODUCTS = Kernel[Cpu](
    "two_products",
    lambda p, cpu: None,
    lambda p, cpu: [_UNFUSED],
    lambda p, cpu, params: None if params else _UNFUSED,
)
"""The rival of `cpu_gram`, in the heuristic and in tunings. Users can't name it."""
