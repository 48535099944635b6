"""Our quantized matrices as ggml stores them, so that both multiply the very same weights."""

from typing import Any

import gguf
import numpy as np

from jax_gemv import QuantizedMatrix
from jax_gemv._weights.codes import unpack
from jax_gemv._weights.formats import FORMATS

TYPES = {
    name: gguf.GGMLQuantizationType[theirs]
    for name, theirs in (
        {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "int4": "Q4_0", "int8": "Q8_0"}
        | {name: name.upper() for name in ("q4_k", "q5_k", "q6_k", "q5_0")}
        | {name: name.upper() for name in ("iq4_nl", "iq4_xs", "mxfp4")}
    ).items()
}


def _fold(fields: np.ndarray, bits: int, width: int) -> np.ndarray:
    """Packs the fields' lowest bits, so that those `width` apart share a byte, the first lowest."""
    runs = (fields & 2**bits - 1).reshape(len(fields), -1, 8 // bits, width)
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return np.bitwise_or.reduce(runs << shifts, axis=2).reshape(len(fields), -1)


def _halves(scales: np.ndarray) -> np.ndarray:
    return scales.astype(np.float16).view(np.uint8)


def _six_bit_pairs(pairs: np.ndarray) -> np.ndarray:
    """The 12 bytes for 8 subscales and suboffsets. The first four of each hold the others' tops."""
    both = pairs.reshape(-1, 2, 4, 2).transpose(1, 0, 3, 2).reshape(2, -1, 8)
    return np.concatenate([both[0] | both[1] >> 4 << 6, _fold(both[1], 4, 4)], axis=1)


def _fields(a: QuantizedMatrix) -> list[np.ndarray]:
    """Each with a row for every one of ggml's blocks."""
    format, leaves = FORMATS[a.format], a._leaves()
    count = leaves.scales.size
    codes = (np.asarray(unpack(leaves, format)) + format.bias).view(np.uint8).reshape(count, -1)
    scales, offsets, subscales = (
        np.asarray(() if leaf is None else leaf).reshape(count, 0 if leaf is None else -1)
        for leaf in (leaves.scales, leaves.offsets, leaves.subscales)
    )
    match a.format:
        case "int8":
            return [_halves(scales), codes]
        case "int4" | "iq4_nl":
            return [_halves(scales), _fold(codes, 4, 16)]
        case "mxfp4":
            return [scales, _fold(codes, 4, 16)]
        case "q5_0":
            return [_halves(scales), _fold(codes >> 4, 1, 1), _fold(codes, 4, 16)]
        case "q4_k" | "q5_k":
            head = [_halves(scales), _halves(-offsets), _six_bit_pairs(subscales)]
            high = [_fold(codes >> 4, 1, 32)] if a.format == "q5_k" else []
            return [*head, *high, _fold(codes, 4, 32)]
        case "q6_k":
            return [_fold(codes, 4, 64), _fold(codes >> 4, 2, 32), subscales, _halves(scales)]
        case "iq4_xs":
            unsigned = subscales + np.uint8(32)
            planes = [_fold(unsigned >> 4, 2, 1), _fold(unsigned, 4, 1)]
            return [_halves(scales), *planes, _fold(codes, 4, 16)]
    raise ValueError(f"ggml's layout of {a.format} isn't written here.")


def stored(a: Any) -> np.ndarray:
    """A matrix's bytes. `int4` and `int8` must have groups of 32; their scales become f16."""
    if not isinstance(a, QuantizedMatrix):
        return np.asarray(a)
    blocks = np.concatenate(_fields(a), axis=1).reshape(a.shape[0], -1)
    theirs, ours = gguf.dequantize(blocks[:8], TYPES[a.format]), a[:8]
    np.testing.assert_allclose(theirs, ours, rtol=2**-11 if a.format in ("int4", "int8") else 0)
    return blocks
