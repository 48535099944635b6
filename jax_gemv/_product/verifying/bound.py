"""The error bound of docs/numerics.md, on the host."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_gemv._weights.formats import BLOCK, Format

ERROR_FACTOR = 16
"""The `c` of the error bound."""
QUANTIZED_SHARE = 1e-3
"""The share of its exact value by which a quantized product's output may be off instead."""
OFFSET_FACTOR = 3
"""Derived: `|scale * code| + |offset|` is at most this many times its group's largest weight."""
PIECE_WEIGHTS = 1 << 19
"""How many weights are held in float64 at a time."""


def wide(array: Any) -> np.ndarray:
    return np.asarray(array, np.complex128 if jnp.iscomplexobj(array) else np.float64)


def _block_largest(sizes: np.ndarray, axis: int) -> np.ndarray:
    """Each size replaced by the largest of its block, as the bound by groups has it."""
    length = sizes.shape[axis]
    largest = np.maximum.reduceat(sizes, np.arange(0, length, BLOCK), axis)
    return largest.take(np.arange(length) // BLOCK, axis)


def exact_and_bound(
    weights: np.ndarray, x: np.ndarray, sum_dtype: Any, format: Format | None, across: bool
) -> tuple[np.ndarray, np.ndarray]:
    """`x @ weights.T`, and how far off its sums may be.

    Args:
        format: That of quantized weights, or None.
        across: Whether their groups run along the outputs.
    """
    factor = ERROR_FACTOR * float(np.finfo(sum_dtype).eps)
    exact, sizes, x_sizes = x @ weights.T, np.abs(weights), np.abs(x)
    bound = factor * x_sizes @ sizes.T
    if format is None:
        return exact, bound
    sizes = _block_largest(sizes, 0 if across else 1)
    x_sizes = x_sizes if across else _block_largest(x_sizes, -1)
    by_groups = factor * (OFFSET_FACTOR if format.has_offsets else 1) * x_sizes @ sizes.T
    return exact, np.minimum(by_groups, np.maximum(bound, QUANTIZED_SHARE * abs(exact)))


def error_share(found: Any, exact: np.ndarray, bound: np.ndarray) -> float:
    """The largest error as a share of the bound and the result's rounding; NaN if it has one."""
    types = jnp.finfo(found.dtype)
    rounding = float(types.eps) / 2 * np.maximum(np.abs(exact), float(types.tiny))
    bound = np.maximum(bound + rounding, np.finfo(np.float64).tiny)  # An exact 0's underflows.
    error = wide(found) - exact
    return float(np.max(np.maximum(np.abs(error.real), np.abs(error.imag)) / bound))
