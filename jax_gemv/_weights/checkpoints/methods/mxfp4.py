"""MXFP4, as gpt-oss has it: blocks of 32 E2M1 codes in 16 bytes, with an exponent for each."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jax_gemv._weights.checkpoints import assembly
from jax_gemv._weights.checkpoints.assembly import Piece
from jax_gemv._weights.checkpoints.bits import in_order
from jax_gemv._weights.checkpoints.methods.layer import Layer, before, rows_of
from jax_gemv._weights.formats import BLOCK, FORMATS
from jax_gemv._weights.quantized_matrix import QuantizedMatrix

PARTS = ("_blocks", "_scales", ".blocks", ".scales")
EXPONENTS = ("uint8", "float8_e8m0fnu")


def layer_of(name: str, tensor: np.ndarray) -> str | None:
    return before(name, *PARTS) if tensor.itemsize == 1 else None


def reader(settings: dict[str, Any]) -> Callable[[Layer], Any]:
    return _read


def _read(layer: Layer) -> QuantizedMatrix:
    blocks, scales = layer.which("_blocks", ".blocks"), layer.which("_scales", ".scales")
    packed = layer.take(blocks, ("uint8",), ..., None, None, BLOCK // 2)
    exponents = layer.take(scales, EXPONENTS, *packed.shape[:-1])
    return matrix(packed.reshape(*packed.shape[:-2], -1), exponents)


def matrix(packed: np.ndarray, exponents: np.ndarray) -> QuantizedMatrix:
    """From `(..., out, in / 2)` bytes, whose low nibbles are the even columns."""

    def piece(rows: slice) -> Piece:
        return Piece(in_order(rows_of(packed)[rows], 4), rows_of(exponents)[rows].view(np.uint8))

    shape = (*packed.shape[:-1], 2 * packed.shape[-1])
    return assembly.matrix(piece, shape, FORMATS["mxfp4"], BLOCK)
