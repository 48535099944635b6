"""Turns one tensor of a GGUF file into an array or a `QuantizedMatrix`."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_gemv._weights.checkpoints import assembly, host
from jax_gemv._weights.checkpoints.assembly import Piece
from jax_gemv._weights.checkpoints.errors import within
from jax_gemv._weights.checkpoints.gguf import blocks, codebooks, layers
from jax_gemv._weights.checkpoints.gguf.header import Tensor, block_types
from jax_gemv._weights.checkpoints.gguf.layers import DENSE
from jax_gemv._weights.formats import BLOCK, FORMATS, GGUF_NAMES
from jax_gemv._weights.quantized_matrix import QuantizedMatrix

_ONE_IN_E4M3 = 0x38
_QUANTIZED: dict[str, Callable[[blocks.Blocks], Piece]] = {
    "Q8_0": blocks.q8_0,
    "Q4_0": blocks.q4_0,
    "Q4_1": blocks.q4_1,
    "Q5_0": blocks.q5_0,
    "Q5_1": blocks.q5_1,
    "Q2_K": blocks.q2_k,
    "Q3_K": blocks.q3_k,
    "Q4_K": blocks.q4_k,
    "Q5_K": blocks.q5_k,
    "Q6_K": blocks.q6_k,
    "IQ4_NL": blocks.q4_0,  # The same blocks, whose codes stand for other values.
    "IQ4_XS": blocks.iq4_xs,
    "MXFP4": blocks.mxfp4,
    "NVFP4": blocks.nvfp4,
    "TQ1_0": blocks.tq1_0,
    "TQ2_0": blocks.tq2_0,
    "Q1_0": blocks.q1_0,
    "Q2_0": blocks.q2_0,
    "F8_E4M3": blocks.f8_e4m3,
    "IQ1_S": codebooks.iq1_s,
    "IQ1_M": codebooks.iq1_m,
    "IQ2_XXS": codebooks.iq2_xxs,
    "IQ2_XS": codebooks.iq2_xs,
    "IQ2_S": codebooks.iq2_s,
    "IQ3_XXS": codebooks.iq3_xxs,
    "IQ3_S": codebooks.iq3_s,
}


def check_type(kind: str) -> None:
    if kind not in DENSE and kind not in _QUANTIZED:
        known = ", ".join([*_QUANTIZED, *DENSE])
        raise ValueError(f"its GGUF type, {kind}, isn't supported. These are: {known}.")


def read_tensor(tensor: Tensor, factor: Tensor | None = None) -> Any:
    """`factor` multiplies the whole tensor, or each matrix of a stack."""
    factors = None if factor is None else _row_factors(factor, tensor.shape)
    if tensor.kind in DENSE:
        if factors is None:
            return host.to_jax(_array(tensor))
        assembly.check_shape(tensor.shape)
        weights = _array(tensor).reshape(-1, tensor.shape[-1])
        reason = "floats times a factor of their own"
        return assembly.dense(lambda rows: weights[rows] * factors[rows], tensor.shape, reason)
    if len(tensor.shape) == 1:
        return _matrix(tensor._replace(shape=(1, *tensor.shape))).dequantize()[0]
    return _matrix(tensor, factors)


def matrix(theirs: Any) -> QuantizedMatrix:
    """`QuantizedMatrix.from_gguf`, from a `gguf.ReaderTensor`."""
    if not hasattr(theirs, "tensor_type"):
        raise TypeError(
            f"from_gguf takes one of gguf.GGUFReader(path).tensors, not {type(theirs).__name__}."
        )
    kind, shape = theirs.tensor_type.name, tuple(int(size) for size in reversed(theirs.shape))
    with within(f"tensor {theirs.name!r}"):
        check_type(kind)
        if kind in DENSE or len(shape) < 2:
            raise ValueError(
                f"it is {kind} of shape {shape}, not a quantized matrix. jax_gemv.load reads it."
            )
        _check_is_whole_layer(theirs.name, kind, getattr(theirs.data, "filename", None))
        # The shape was read from the same file.
        byte_order = np.asarray(theirs.shape).dtype.byteorder
        data = np.frombuffer(theirs.data, np.uint8)
        return _matrix(Tensor(theirs.name, kind, shape, data, byte_order))


def _check_is_whole_layer(name: str, kind: str, mapped_file: str | None) -> None:
    """A factor isn't folded in here, since the caller still sees it, and might apply it again."""
    if mapped_file is None or not Path(mapped_file).exists():
        if kind == "NVFP4":
            raise ValueError(
                "NVFP4 usually has a factor in another tensor, but its file isn't there to tell. "
                "Use jax_gemv.load."
            )
    elif factor := layers.factors_in(Path(mapped_file)).get(name):
        raise ValueError(
            f"its weights must be multiplied by the tensor {factor!r}. Use jax_gemv.load, which "
            "does that."
        )


def _array(tensor: Tensor) -> np.ndarray:
    stored = np.dtype(DENSE[tensor.kind]).newbyteorder(tensor.byte_order)
    array = host.copy(tensor.data.view(stored).reshape(tensor.shape))
    return array.view(jnp.bfloat16) if tensor.kind == "BF16" else array


def _row_factors(factor: Tensor, shape: tuple[int, ...]) -> np.ndarray:
    """`(rows, 1)`, over all the matrices of a stack."""
    values = _array(factor).astype(np.float32).ravel()
    if not np.isfinite(values).all():
        raise ValueError(f"its factor {factor.name!r} holds NaN or infinity.")
    return np.repeat(np.broadcast_to(values, math.prod(shape[:-2])), shape[-2])[:, None]


def _matrix(tensor: Tensor, factors: np.ndarray | None = None) -> QuantizedMatrix:
    kind, shape = tensor.kind, tensor.shape
    format = FORMATS[GGUF_NAMES.get(kind, kind.lower())]
    assembly.check_shape(shape)
    rows_of_bytes = tensor.data.reshape(math.prod(shape[:-1]), -1)
    block = next(each for each in block_types().values() if each.name == kind)

    def piece(rows: slice) -> Piece:
        own = blocks.Blocks(rows_of_bytes[rows].reshape(-1, block.size), tensor.byte_order)
        stored = _QUANTIZED[kind](own)
        return stored if factors is None else _times(stored, factors[rows], kind)

    if kind == "MXFP4" and factors is not None:
        format = FORMATS["nvfp4"]  # It has the same codes, under scales that are floats.
    has_groups = block.weights > 1
    group_size = (format.group_size or BLOCK) if has_groups else None
    return assembly.matrix(piece, shape, format, group_size)


def _times(piece: Piece, factors: np.ndarray, kind: str) -> Piece:
    """The scales and offsets become float32, and take each row's factor."""
    if piece.scales is None:
        return piece._replace(scales=factors)
    scales = piece.scales
    if kind == "MXFP4":
        scales = scales.view(jnp.float8_e8m0fnu)
        piece = piece._replace(subscales=np.full((scales.size, 2), _ONE_IN_E4M3, np.uint8))

    def times(values: np.ndarray) -> np.ndarray:
        return values.astype(np.float32).reshape(len(factors), -1) * factors

    offsets = None if piece.offsets is None else times(piece.offsets)
    return piece._replace(scales=times(scales), offsets=offsets)
