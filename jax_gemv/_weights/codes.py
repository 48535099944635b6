"""Packing codes into bytes and weights out of them, in plain array code: the stored format.

A stored code is split into planes: its low bits in `codes`, and the rest in `high_bits`. A plane of
4 bits has elements 2j and 2j + 1 in byte j. A narrower one has several octets of elements in each
32-bit word, so that a shift and a mask turn any octet into that 4-bit layout:

    bits of nibble i     3          2          1          0
    a 2-bit plane        element 8 + i         element i
    a 1-bit plane        24 + i     16 + i     8 + i      i
"""

import functools
import math
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_gemv._weights.formats import BLOCK, NAN_EXPONENT, Format

OCTET = 8


class Leaves(NamedTuple):
    """A quantized matrix's arrays, with the groups along the last axis. None if absent."""

    codes: Any
    scales: Any
    offsets: Any = None
    high_bits: Any = None
    subscales: Any = None
    permutation: Any = None
    """`(..., 1, K)`: which of the matrix's columns each stored column is."""


def _pack_plane(units: Any, bits: int) -> Any:
    if bits == 8:
        return units
    *rows, length = units.shape
    octets = 4 // bits
    words = units.reshape(*rows, length // (octets * OCTET), octets, OCTET)
    nibbles = functools.reduce(operator.or_, (words[..., i, :] << bits * i for i in range(octets)))
    return (nibbles[..., 0::2] | nibbles[..., 1::2] << 4).reshape(*rows, length * bits // 8)


def _unpack_plane(plane: jax.Array, bits: int) -> jax.Array:
    if bits == 8:
        return plane
    *rows, length = plane.shape
    xp = plane.__array_namespace__()
    units = xp.stack([plane, plane >> 4], axis=-1)
    if bits < 4:
        nibbles = units.reshape(*rows, length // 4, OCTET)
        units = xp.stack([nibbles >> shift for shift in range(0, 4, bits)], axis=-2)
    return units.reshape(*rows, length * 8 // bits) & (2**bits - 1)


def _pick_from_plane(plane: jax.Array, bits: int, columns: jax.Array) -> jax.Array:
    if bits == 8:
        return plane[..., columns]
    octets = 4 // bits
    byte = columns // (octets * OCTET) * 4 + columns % OCTET // 2
    shift = columns % 2 * 4 + columns // OCTET % octets * bits
    picked = plane[..., byte]
    return picked >> jnp.broadcast_to(shift.astype(np.uint8), picked.shape) & (2**bits - 1)


def pack(codes: Any, format: Format, multiple: int = BLOCK) -> tuple[Any, Any]:
    """The `codes` and `high_bits` leaves, from NumPy's or JAX's codes that are in range.

    Each row is padded with zero bytes to a multiple of that many codes.
    """
    if jnp.issubdtype(codes.dtype, jnp.floating):
        units = codes.view(np.uint8)
    else:
        units = codes.astype(np.uint8) + np.uint8(format.bias)
    if padding := -units.shape[-1] % multiple:
        pad = np.pad if isinstance(units, np.ndarray) else jnp.pad
        units = pad(units, [(0, 0)] * (units.ndim - 1) + [(0, padding)])
    low, high = format.packing.low_bits, format.packing.high_bits
    if not high:
        return _pack_plane(units, low), None
    return _pack_plane(units & (2**low - 1), low), _pack_plane(units >> low, high)


def _codes(leaves: Leaves, format: Format, read_plane: Any, xp: Any = jnp) -> jax.Array:
    low, high = format.packing.low_bits, format.packing.high_bits
    units = read_plane(xp.asarray(leaves.codes), low)
    if high:
        units |= read_plane(xp.asarray(leaves.high_bits), high) << low
    if low == 8:
        return units.view(format.packing.name)
    return units.astype(np.int8) - format.bias


def unpack(leaves: Leaves, format: Format) -> jax.Array:
    """One code per stored element, padding included."""
    return _codes(leaves, format, _unpack_plane)


def _values(codes: jax.Array, format: Format, dtype: Any, xp: Any = jnp) -> jax.Array:
    if format.table is None:
        return codes.astype(dtype)
    # Selects and shifts fuse with their neighbours, as a gather would not.
    if not format.has_integer_values:
        values: list[Any] = list(np.array(format.table, dtype))
        for bit in (1, 2, 4, 8):
            pairs = zip(values[0::2], values[1::2], strict=True)
            values = [xp.where(codes & bit == 0, *pair) for pair in pairs]
        return values[0]
    words, codes = np.array(format.table, np.int8).view("<i4"), codes.astype(np.int32)
    low, high = (xp.where(codes & 4 == 0, pair[0], pair[1]) for pair in words.reshape(2, 2))
    word = xp.where(codes & 8 == 0, low, high)
    return (word << (24 - 8 * (codes & 3)) >> 24).astype(dtype)


def _float_scales(scales: Any, format: Format, dtype: Any, xp: Any = jnp) -> jax.Array:
    """With the format's unit in them."""
    if format.exponent_scales:
        exponents = xp.maximum(scales.astype(np.int32) + int(math.log2(format.unit)), 0)
        nan = np.float32(np.nan).view(np.int32)
        bits = xp.where(scales == NAN_EXPONENT, nan, exponents << 23)
        return bits.view(np.float32).astype(dtype)
    scales = xp.asarray(scales).astype(dtype)
    return scales if format.unit == 1 else scales * format.unit


def nan_where(is_nan: jax.Array, scales: jax.Array) -> jax.Array:
    """The scales, of either kind, with NaN in these places. Every weight under them is then NaN."""
    nan = NAN_EXPONENT if scales.dtype == np.uint8 else np.nan
    return jnp.where(is_nan, np.asarray(nan, scales.dtype), scales)


def _subfactors(leaves: Leaves, format: Format, xp: Any = jnp) -> tuple[Any, Any]:
    """The subscales and the suboffsets."""
    if format.subscales is None:
        return None, None
    both = xp.asarray(leaves.subscales)
    return (both[..., 0::2], both[..., 1::2]) if format.has_offsets else (both, None)


def _times(fine: jax.Array, coarse: jax.Array, operation: Any = operator.mul) -> jax.Array:
    """Combines each of `coarse`'s elements with its run of `fine`'s."""
    runs = fine.reshape(*coarse.shape, fine.shape[-1] // (coarse.shape[-1] or 1))
    return operation(runs, coarse[..., None]).reshape(fine.shape)


def dequantize(leaves: Leaves, format: Format, dtype: Any, xp: Any = jnp) -> jax.Array:
    """The weights, with the groups along the last axis. Padding may follow each row.

    With `xp=np` it runs on the host, and compiles nothing.
    """

    def per_group(factors: jax.Array, subfactors: Any) -> jax.Array:
        if subfactors is None:
            return factors
        return _times(subfactors.view(format.subscales).astype(dtype), factors)

    subscales, suboffsets = _subfactors(leaves, format, xp)
    scales = per_group(_float_scales(leaves.scales, format, dtype, xp), subscales)
    weights = _times(_values(_codes(leaves, format, _unpack_plane, xp), format, dtype, xp), scales)
    if leaves.offsets is not None:
        offsets = per_group(xp.asarray(leaves.offsets).astype(dtype), suboffsets)
        weights = _times(weights, offsets, operator.add)
    if leaves.permutation is None:
        return weights
    return jnp.take_along_axis(weights, stored_columns(leaves.permutation), -1, mode="clip")


def dequantize_columns(leaves: Leaves, format: Format, columns: jax.Array) -> jax.Array:
    """`dequantize(...)[:, columns]` of one matrix in f32, reading no other column."""
    if leaves.permutation is not None:
        columns = stored_columns(leaves.permutation)[0, columns]
    length = format.weights_in(leaves.codes.shape[-1])

    def pick(factors: Any) -> jax.Array:
        return jnp.asarray(factors)[..., columns // (length // factors.shape[-1])]

    def per_column(factors: jax.Array, subfactors: Any) -> jax.Array:
        if subfactors is None:
            return factors
        return factors * pick(subfactors).view(format.subscales).astype(np.float32)

    subscales, suboffsets = _subfactors(leaves, format)
    codes = _codes(leaves, format, functools.partial(_pick_from_plane, columns=columns))
    scales = per_column(_float_scales(pick(leaves.scales), format, np.float32), subscales)
    weights = _values(codes, format, np.float32) * scales
    if leaves.offsets is None:
        return weights
    return weights + per_column(pick(leaves.offsets).astype(np.float32), suboffsets)


def stored_columns(permutation: Any) -> jax.Array:
    """Where each of the matrix's columns is stored: the permutation's inverse."""
    return jnp.argsort(permutation, axis=-1, dtype=np.int32)
