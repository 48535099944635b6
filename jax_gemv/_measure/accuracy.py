"""Holds a result to float64 and the error bound of docs/numerics.md, before anyone believes it."""

from typing import Any

import jax
import numpy as np

from jax_gemv._product.verifying.bound import PIECE_WEIGHTS, error_share, exact_and_bound, wide
from jax_gemv._weights.formats import BLOCK, FORMATS
from jax_gemv._weights.quantized_matrix import QuantizedMatrix

TF32_SLACK = 2**-8
"""Derived: four standard deviations of a sum whose operands were rounded to 11 bits, twice over."""


@jax.jit
def _rows(a: Any, rows: jax.Array) -> jax.Array:
    return a[rows]


@jax.jit
def _columns(a: Any, columns: jax.Array) -> jax.Array:
    return a.T[columns] if isinstance(a, QuantizedMatrix) else a[:, columns].T


class Expected:
    """The exact product of one matrix and its vectors.

    Args:
        transposed: Whether it is `vecmat(x, a)` rather than `matvec(a, x)`.
        sampled: Checks only the first, the middle and the last outputs, for a huge matrix.
    """

    def __init__(self, a: Any, x: Any, transposed: bool, sampled: bool = False) -> None:
        is_wide = any(operand.dtype in (np.float64, np.complex128) for operand in (a, x))
        x = wide(x).conj() if transposed else wide(x)
        outputs, depth = a.shape[::-1] if transposed else a.shape
        step = max(1, PIECE_WEIGHTS // depth // BLOCK) * BLOCK
        starts = list(range(0, outputs, step))
        if sampled:
            starts = sorted({starts[0], starts[len(starts) // 2], starts[-1]})
        pieces = [np.arange(start, min(start + step, outputs), dtype=np.int32) for start in starts]

        is_quantized = isinstance(a, QuantizedMatrix)
        across = is_quantized and transposed == (a.axis == -1)
        how = np.float64 if is_wide else np.float32, FORMATS[a.format] if is_quantized else None
        take = _columns if transposed else _rows
        found = [exact_and_bound(wide(take(a, piece)), x, *how, across) for piece in pieces]
        self._shape, self._outputs = (*x.shape[:-1], outputs), np.concatenate(pieces)
        self._exact, self._summing = (np.concatenate(each, -1) for each in zip(*found, strict=True))

    @classmethod
    def of_gram(cls, a: jax.Array, x: Any) -> "Expected":
        """That of `gram_matvec(a, x)`: the second product carries the first one's error on."""
        first = cls(a, x, transposed=False)
        expected = cls(a, first._exact, transposed=True)
        expected._exact = expected._exact.conj()
        expected._summing = 2 * cls(abs(a), first._summing, transposed=True)._exact
        return expected

    def share(self, result: Any, slack: float = 0) -> float:
        """The largest error as a share of the bound; NaN if the result has one.

        Args:
            slack: Room for rounding the operands, as a share of the typical output.
        """
        found = np.asarray(result).reshape(self._shape)[..., self._outputs]
        typical = np.sqrt(np.mean(np.abs(self._exact) ** 2))
        return error_share(found, self._exact, self._summing + slack * typical)

    def is_right(self, result: Any, slack: float = 0) -> bool:
        return self.share(result, slack) <= 1
