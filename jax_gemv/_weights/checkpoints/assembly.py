"""Builds a matrix out of a file a few rows at a time, so that temporaries stay in the cache."""

import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_gemv._weights.checkpoints import bits, host
from jax_gemv._weights.codes import Leaves
from jax_gemv._weights.formats import BLOCK, Format
from jax_gemv._weights.leaf_checks import leaf_that_is_not_finite
from jax_gemv._weights.quantized_matrix import QuantizedMatrix

PIECE_WEIGHTS = 1 << 20
"""Measured: smaller pieces spend their time in Python, and larger ones leave the cache."""
_ROW_MULTIPLE = 8
"""AWQ packs this many rows into a word."""


class Piece(NamedTuple):
    """Some rows of a matrix. Each array may have any shape that holds those rows in order."""

    codes: np.ndarray
    """One byte for each weight: the stored code, with the format's bias."""
    scales: np.ndarray | None
    """None for one scale of 1 in each row."""
    offsets: np.ndarray | None = None
    subscales: np.ndarray | None = None


def check_shape(shape: tuple[int, ...]) -> None:
    if len(shape) < 2 or min(shape) < 1:
        raise ValueError(f"its shape is {shape}, but a quantized matrix needs rows and columns.")


def _row_slices(shape: tuple[int, ...]) -> Iterator[slice]:
    """Over the rows of all the matrices of a stack, one matrix after another."""
    rows = math.prod(shape[:-1])
    step = max(1, PIECE_WEIGHTS // shape[-1] // _ROW_MULTIPLE) * _ROW_MULTIPLE
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def matrix(
    piece: Callable[[slice], Piece],
    shape: tuple[int, ...],
    format: Format,
    group_size: int | None,
    permutation: np.ndarray | None = None,
) -> QuantizedMatrix:
    wholes: dict[str, np.ndarray] = {}
    for rows in _row_slices(shape):
        parts = _leaves(piece(rows), rows.stop - rows.start, format, group_size)
        if leaf := leaf_that_is_not_finite(Leaves(**parts), format):
            raise ValueError(f"its {leaf} hold NaN or infinity. The file may be damaged.")
        for name, part in parts.items():
            if name not in wholes:
                wholes[name] = host.empty((*shape[:-1], part.shape[-1]), part.dtype)
            wholes[name].reshape(-1, part.shape[-1])[rows] = part
    if permutation is not None:
        wholes["permutation"] = permutation.astype(np.int32).reshape(*shape[:-2], 1, -1)
    leaves = jax.tree.map(host.to_jax, Leaves(**wholes))
    return QuantizedMatrix._from_leaves(leaves, format, group_size, shape[-1])


def _leaves(piece: Piece, rows: int, format: Format, group_size: int | None) -> dict[str, Any]:
    codes = np.ascontiguousarray(piece.codes).reshape(rows, -1)
    if padding := -codes.shape[-1] % max(group_size or BLOCK, BLOCK):
        codes = np.pad(codes, [(0, 0), (0, padding)])
    low, high = bits.planes(codes, format.packing)
    scales = np.ones(rows, np.float16) if piece.scales is None else piece.scales
    leaves = Leaves(low, scales, piece.offsets, high, piece.subscales)._asdict()
    return {name: leaf.reshape(rows, -1) for name, leaf in leaves.items() if leaf is not None}


def dense(piece: Callable[[slice], np.ndarray], shape: tuple[int, ...], reason: str) -> jax.Array:
    """The weights in f32, for a layer that no format holds exactly."""
    whole = host.empty(shape, np.dtype(np.float32))
    for rows in _row_slices(shape):
        if not np.isfinite(weights := piece(rows)).all():
            raise ValueError("its weights hold NaN or infinity. The file may be damaged.")
        whole.reshape(-1, shape[-1])[rows] = weights
    warnings.warn(
        f"jax_gemv.load returns some layers as float32 arrays, since no quantized format holds "
        f"{reason} exactly. They take more memory and time; jax_gemv.quantize can round them.",
        stacklevel=1,
    )
    return host.to_jax(whole)
