"""The blocks of GGUF's quantized types, but for those with a codebook.

Each function takes a block's fields in the order in which they lie, and returns them as a `Piece`.
"""

from typing import Any

import numpy as np

from jax_gemv._weights.checkpoints.assembly import Piece
from jax_gemv._weights.checkpoints.bits import in_order, in_runs


class Blocks:
    """Reads one field after another, out of many blocks at once."""

    def __init__(self, blocks: np.ndarray, byte_order: Any) -> None:
        self._rest, self._byte_order = blocks, byte_order

    def bytes(self, count: int) -> np.ndarray:
        taken, self._rest = self._rest[:, :count], self._rest[:, count:]
        # As one item per block, the field is copied several times faster.
        return taken.view(f"V{count}").copy().view(np.uint8)

    def numbers(self, dtype: str, count: int = 1) -> np.ndarray:
        stored = np.dtype(dtype).newbyteorder(self._byte_order)
        return self.bytes(count * stored.itemsize).view(stored).astype(dtype, copy=False)

    def half(self) -> np.ndarray:
        return self.numbers("f2")


def _join(low: np.ndarray, high: np.ndarray, low_bits: int) -> np.ndarray:
    return low | (high.view(np.uint32) << low_bits).view(np.uint8)


def _pairs(subscales: np.ndarray, suboffsets: np.ndarray) -> np.ndarray:
    return (subscales | suboffsets.astype("<u2") << 8).view(np.uint8)


def q8_0(blocks: Blocks) -> Piece:
    return Piece(scales=blocks.half(), codes=blocks.bytes(32))


def q4_0(blocks: Blocks) -> Piece:
    return Piece(scales=blocks.half(), codes=in_runs(blocks.bytes(16), 4, 16))


def q4_1(blocks: Blocks) -> Piece:
    scales, offsets = blocks.half(), blocks.half()
    return Piece(in_runs(blocks.bytes(16), 4, 16), scales, offsets)


def _five_bits(blocks: Blocks) -> np.ndarray:
    high = in_order(blocks.numbers("u4"), 1)
    return _join(in_runs(blocks.bytes(16), 4, 16), high, 4)


def q5_0(blocks: Blocks) -> Piece:
    return Piece(scales=blocks.half(), codes=_five_bits(blocks))


def q5_1(blocks: Blocks) -> Piece:
    return Piece(scales=blocks.half(), offsets=blocks.half(), codes=_five_bits(blocks))


def q2_k(blocks: Blocks) -> Piece:
    subscales, codes = in_order(blocks.bytes(16), 4), in_runs(blocks.bytes(64), 2, 32)
    return Piece(codes, blocks.half(), -blocks.half(), subscales)


def q3_k(blocks: Blocks) -> Piece:
    high, low = in_runs(blocks.bytes(32), 1, 32), in_runs(blocks.bytes(64), 2, 32)
    subscales = _join(in_runs(blocks.bytes(8), 4, 8), in_runs(blocks.bytes(4), 2, 4), 4) - 32
    return Piece(_join(low, high, 2), blocks.half(), subscales=subscales)


def _six_bit_pairs(blocks: Blocks) -> np.ndarray:
    """Eight subscales and eight suboffsets, in three words.

    The first four of each are the low 6 bits of a word's bytes. The last four take their low
    nibbles from the third word, and their top two bits from the bytes of the first four.
    """
    scales, offsets, nibbles = (blocks.bytes(4).view(np.uint32) for _ in range(3))

    def eight(own: np.ndarray, low: np.ndarray) -> np.ndarray:
        last = low & 0x0F0F0F0F | own >> 2 & 0x30303030
        return np.hstack([own & 0x3F3F3F3F, last]).view(np.uint8)

    return _pairs(eight(scales, nibbles), eight(offsets, nibbles >> 4))


def q4_k(blocks: Blocks) -> Piece:
    factors = blocks.half(), -blocks.half(), _six_bit_pairs(blocks)
    return Piece(in_runs(blocks.bytes(128), 4, 32), *factors)


def q5_k(blocks: Blocks) -> Piece:
    factors = blocks.half(), -blocks.half(), _six_bit_pairs(blocks)
    high, low = in_runs(blocks.bytes(32), 1, 32), in_runs(blocks.bytes(128), 4, 32)
    return Piece(_join(low, high, 4), *factors)


def q6_k(blocks: Blocks) -> Piece:
    low, high = in_runs(blocks.bytes(128), 4, 64), in_runs(blocks.bytes(64), 2, 32)
    return Piece(_join(low, high, 4), subscales=blocks.bytes(16), scales=blocks.half())


def iq4_xs(blocks: Blocks) -> Piece:
    scales, high, low = blocks.half(), blocks.numbers("u2"), blocks.bytes(4)
    subscales = (in_order(low, 4) | in_order(high, 2) << 4) - 32
    return Piece(in_runs(blocks.bytes(128), 4, 16), scales, subscales=subscales)


def mxfp4(blocks: Blocks) -> Piece:
    return Piece(scales=blocks.bytes(1), codes=in_runs(blocks.bytes(16), 4, 16))


def nvfp4(blocks: Blocks) -> Piece:
    """GGUF's subscales have no sign, and E4M3's NaN stands for 0."""
    stored = blocks.bytes(4)
    subscales = np.where(stored == 0x7F, 0, stored & 0x7F)
    return Piece(in_runs(blocks.bytes(32), 4, 8), None, subscales=subscales)


def q1_0(blocks: Blocks) -> Piece:
    """A bit is the sign of its block's scale."""
    size = blocks.half()
    with np.errstate(over="ignore"):  # A scale that isn't finite is named later.
        return Piece(in_order(blocks.bytes(16), 1), 2 * size, -size)


def q2_0(blocks: Blocks) -> Piece:
    return Piece(scales=blocks.half(), codes=in_order(blocks.bytes(16), 2))


def f8_e4m3(blocks: Blocks) -> Piece:
    return Piece(blocks.bytes(1), None)


def tq1_0(blocks: Blocks) -> Piece:
    """A byte is a fraction of 256, whose digits in base 3 are the codes."""
    codes = []
    for run, digits in (32, 5), (16, 5), (4, 4):
        fraction = blocks.bytes(run).astype(np.uint16)
        for _ in range(digits):
            fraction = (fraction & 255) * 3
            codes.append((fraction >> 8).astype(np.uint8))
    return Piece(np.hstack(codes), blocks.half())


def tq2_0(blocks: Blocks) -> Piece:
    return Piece(in_runs(blocks.bytes(64), 2, 32), blocks.half())
