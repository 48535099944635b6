"""Holds a result to float64 and the error bound of docs/numerics.md, before anyone believes it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_gemv._weights.formats import BLOCK, FORMATS
from jax_gemv._weights.quantized_matrix import QuantizedMatrix

ERROR_FACTOR = 16
"""The `c` of the error bound."""
QUANTIZED_SHARE = 1e-3
"""The share of its exact value by which a quantized product's output may be off instead."""
PIECE_WEIGHTS = 1 << 21
"""How many weights are held in float64 at a time."""
OFFSET_FACTOR = 3
"""Derived: `|scale * code| + |offset|` is at most this many times its group's largest weight."""
TF32_SLACK = 2**-8
"""Derived: four standard deviations of a sum whose operands were rounded to 11 bits, twice over."""


@jax.jit
def _rows(a: Any, rows: jax.Array) -> jax.Array:
    return a[rows]


@jax.jit
def _columns(a: Any, columns: jax.Array) -> jax.Array:
    return a.T[columns] if isinstance(a, QuantizedMatrix) else a[:, columns].T


def _wide(array: Any) -> np.ndarray:
    return np.asarray(array, np.complex128 if jnp.iscomplexobj(array) else np.float64)


def _block_largest(values: np.ndarray, axis: int) -> np.ndarray:
    """Each size replaced by the largest of its block, as the bound by groups has it."""
    length = values.shape[axis]
    largest = np.maximum.reduceat(np.abs(values), np.arange(0, length, BLOCK), axis)
    return largest.take(np.arange(length) // BLOCK, axis)


class Expected:
    """The exact product of one matrix and its vectors.

    Args:
        transposed: Whether it is `vecmat(x, a)` rather than `matvec(a, x)`.
        sampled: Checks only the first, the middle and the last outputs, for a huge matrix.
    """

    def __init__(self, a: Any, x: Any, transposed: bool, sampled: bool = False) -> None:
        is_wide = any(operand.dtype in (np.float64, np.complex128) for operand in (a, x))
        x = _wide(x).conj() if transposed else _wide(x)
        outputs, depth = a.shape[::-1] if transposed else a.shape
        step = max(1, PIECE_WEIGHTS // depth // BLOCK) * BLOCK
        starts = list(range(0, outputs, step))
        if sampled:
            starts = sorted({starts[0], starts[len(starts) // 2], starts[-1]})
        pieces = [np.arange(start, min(start + step, outputs), dtype=np.int32) for start in starts]

        is_quantized = isinstance(a, QuantizedMatrix)
        across = is_quantized and transposed == (a.axis == -1)
        x_sizes = _block_largest(x, -1) if is_quantized and not across else np.abs(x)
        has_offsets = is_quantized and FORMATS[a.format].has_offsets
        factor = ERROR_FACTOR * float(np.finfo(np.float64 if is_wide else np.float32).eps)
        exact, summing = [], []
        for piece in pieces:
            weights = _wide((_columns if transposed else _rows)(a, piece))
            exact.append(x @ weights.T)
            bound = factor * np.abs(x) @ np.abs(weights).T
            if is_quantized:
                sizes = _block_largest(weights, 0 if across else 1)
                by_groups = factor * (OFFSET_FACTOR if has_offsets else 1) * x_sizes @ sizes.T
                bound = np.minimum(by_groups, np.maximum(bound, QUANTIZED_SHARE * abs(exact[-1])))
            summing.append(bound)

        self._shape, self._outputs = (*x.shape[:-1], outputs), np.concatenate(pieces)
        self._exact = np.concatenate(exact, axis=-1)
        self._summing = np.concatenate(summing, axis=-1)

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
        types = jnp.finfo(result.dtype)
        found = _wide(result).reshape(self._shape)[..., self._outputs]
        rounding = float(types.eps) / 2 * np.maximum(np.abs(self._exact), float(types.tiny))
        bound = self._summing + rounding + slack * np.sqrt(np.mean(np.abs(self._exact) ** 2))
        bound = np.maximum(bound, np.finfo(np.float64).tiny)  # That of an exact 0 underflows.
        error = found - self._exact
        return float(np.max(np.maximum(np.abs(error.real), np.abs(error.imag)) / bound))

    def is_right(self, result: Any, slack: float = 0) -> bool:
        return self.share(result, slack) <= 1
