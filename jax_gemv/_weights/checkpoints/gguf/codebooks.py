"""The blocks of GGUF's IQ1, IQ2 and IQ3 types, widened to one 4-bit code for each weight.

A block holds indices into a codebook, whose entries are 4 or 8 weights. The codebooks are the
`gguf` package's. IQ2's and IQ3's have magnitudes, and a code's top bit is then the weight's sign.
"""

import functools

import numpy as np

from jax_gemv._weights.checkpoints.assembly import Piece
from jax_gemv._weights.checkpoints.bits import in_order
from jax_gemv._weights.checkpoints.gguf.blocks import Blocks


@functools.cache
def _codebook(name: str) -> np.ndarray:
    """One item per entry. Its bytes are the ranks of its weights among the codebook's values."""
    import gguf

    kind = getattr(gguf.quants, name)
    kind.init_grid()
    ranks = np.searchsorted(np.unique(kind.grid), kind.grid).astype(np.uint8)
    return ranks.view(f"u{ranks.shape[-1]}").ravel()


def _look_up(name: str, indices: np.ndarray) -> np.ndarray:
    return _codebook(name).take(indices).view(np.uint8)


def _fields(words: np.ndarray, bits: int, count: int) -> np.ndarray:
    """The lowest `count` fields of each word."""
    fields = [words >> bits * i & 2**bits - 1 for i in range(count)]
    return np.stack(fields, axis=-1).reshape(len(words), -1)


def _indices(low_bytes: np.ndarray, high: np.ndarray) -> np.ndarray:
    return low_bytes | high.astype(np.uint16) << 8


def _with_parity(signs: np.ndarray) -> np.ndarray:
    """Eight signs from seven: an even number of them are negative."""
    signs = signs.astype(np.uint8)
    return signs | np.bitwise_count(signs) << 7


def _piece(codes: np.ndarray, scales: np.ndarray, steps: np.ndarray) -> Piece:
    return Piece(codes, scales, subscales=(2 * steps + 1).astype(np.uint8))


def _signed(name: str, indices: np.ndarray, signs: np.ndarray) -> np.ndarray:
    return _look_up(name, indices) | in_order(signs, 1) * 8


def iq2_xxs(blocks: Blocks) -> Piece:
    scales = blocks.half()
    groups = [(blocks.bytes(4), blocks.numbers("u4")) for _ in range(8)]
    indices, words = map(np.hstack, zip(*groups, strict=True))
    codes = _signed("IQ2_XXS", indices, _with_parity(_fields(words, 7, 4)))
    return _piece(codes, scales, words >> 28)


def iq2_xs(blocks: Blocks) -> Piece:
    scales, words = blocks.half(), blocks.numbers("u2", 32)
    codes = _signed("IQ2_XS", words & 511, _with_parity(words >> 9))
    return _piece(codes, scales, in_order(blocks.bytes(8), 4))


def iq2_s(blocks: Blocks) -> Piece:
    scales, low, signs, high = blocks.half(), blocks.bytes(32), blocks.bytes(32), blocks.bytes(8)
    codes = _signed("IQ2_S", _indices(low, in_order(high, 2)), signs)
    return _piece(codes, scales, in_order(blocks.bytes(8), 4))


def iq3_xxs(blocks: Blocks) -> Piece:
    scales, indices, words = blocks.half(), blocks.bytes(64), blocks.numbers("u4", 8)
    codes = _signed("IQ3_XXS", indices, _with_parity(_fields(words, 7, 4)))
    return _piece(codes, scales, words >> 28)


def iq3_s(blocks: Blocks) -> Piece:
    scales, low, high, signs = blocks.half(), blocks.bytes(64), blocks.bytes(8), blocks.bytes(32)
    codes = _signed("IQ3_S", _indices(low, in_order(high, 1)), signs)
    return _piece(codes, scales, in_order(blocks.bytes(4), 4))


def _shifted(indices: np.ndarray, down: np.ndarray) -> np.ndarray:
    """IQ1's weights are -1, 0 or 1, moved down or up by an eighth: six codes, in rising order."""
    up = np.repeat(1 - down.astype(np.uint8), 256 // down.shape[-1], axis=-1)
    return 2 * _look_up("IQ1_S", indices) + up


def iq1_s(blocks: Blocks) -> Piece:
    scales, low, words = blocks.half(), blocks.bytes(32), blocks.numbers("u2", 8)
    codes = _shifted(_indices(low, _fields(words, 3, 4)), words >> 15)
    return _piece(codes, scales, words >> 12 & 7)


def iq1_m(blocks: Blocks) -> Piece:
    low, nibbles, words = blocks.bytes(32), in_order(blocks.bytes(16), 4), blocks.numbers("u2", 4)
    # The scale is spread over the top nibbles of the four words.
    scales = np.bitwise_or.reduce(words >> 12 << np.arange(0, 16, 4, dtype=np.uint16), axis=-1)
    codes = _shifted(_indices(low, nibbles & 7), nibbles >> 3)
    return _piece(codes, scales.view(np.float16), _fields(words, 3, 4))
