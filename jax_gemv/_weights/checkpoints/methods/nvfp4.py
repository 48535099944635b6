"""NVFP4: E2M1 codes, with an E4M3 scale for each 16, and a factor for the whole matrix."""

from typing import Any

import numpy as np

from jax_gemv._weights.checkpoints import assembly
from jax_gemv._weights.checkpoints.assembly import Piece
from jax_gemv._weights.checkpoints.bits import in_order
from jax_gemv._weights.checkpoints.methods.layer import rows_of
from jax_gemv._weights.formats import BLOCK, FORMATS

GROUP = 16


def matrix(packed: np.ndarray, subscales: np.ndarray, factor: Any = 1) -> Any:
    """From `(..., out, in / 2)` bytes, whose low nibbles are the even columns."""
    shape = (*packed.shape[:-1], 2 * packed.shape[-1])
    packed, subscales = rows_of(packed), rows_of(subscales).view(np.uint8)

    def piece(rows: slice) -> Piece:
        scales = np.full(rows.stop - rows.start, factor, np.float32)
        padded = np.pad(subscales[rows], [(0, 0), (0, -shape[-1] % BLOCK // GROUP)])
        return Piece(in_order(packed[rows], 4), scales, subscales=padded)

    return assembly.matrix(piece, shape, FORMATS["nvfp4"], GROUP)
