"""Every weight format, declared once. The kernels' table is generated from this one.

A quantized weight is `unit * scale * subscale * value(code) + offset * suboffset`, where a format
may lack any factor but the scale. docs/stored-formats.md lays out the leaves.
"""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

BLOCK = 32
"""A quantized row is padded to a multiple of this many codes, and so is what one scale covers."""
SCALE_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4, "uint8": 1}
"""The types of scale that kernels read. A uint8 scale is an exponent."""
NAN_EXPONENT = 255
"""The uint8 scale that stands for NaN, as in the OCP's E8M0."""
SUPERBLOCK = 256
"""The weights under one float scale in GGUF's two-level types."""


@dataclass(frozen=True)
class Packing:
    """How weights or codes lie in memory. Kernels are compiled for packings, not for formats."""

    name: str
    low_bits: int
    """The bits of each weight that the main array holds."""
    high_bits: int = 0
    """The remaining bits, which lie in an array of their own."""


PACKINGS = {
    packing.name: packing
    for packing in (
        Packing("float32", 32),
        Packing("float64", 64),
        Packing("bfloat16", 16),
        Packing("float16", 16),
        Packing("int8", 8),
        Packing("uint8", 8),
        Packing("int4", 4),
        Packing("uint4", 4),
        Packing("float8_e4m3fn", 8),
        Packing("uint2", 2),
        Packing("uint3", 2, 1),
        Packing("uint5", 4, 1),
        Packing("uint6", 4, 2),
        Packing("table4", 4),
        Packing("floats4", 4),
        Packing("uint1", 1),
    )
}


@dataclass(frozen=True)
class Format:
    """The traits of a weight format. A float format has only a name and a packing."""

    name: str
    packing: Packing
    code_range: tuple[int, int] | None = None
    """The smallest and the largest code of a quantized format."""
    has_offsets: bool = False
    table: tuple[float, ...] | None = None
    """The value of each of 16 codes: an int8, or in the packing "floats4" an f32. Without a table,
    a code is its own value."""
    unit: float = 1
    """A power of two, which lets the table and the subscales be integers."""
    group_size: int | None = None
    """The weights under the finest scale, where the format's name fixes that."""
    subscales: Literal["int8", "float8_e4m3fn"] | None = None
    """The type of the byte that each group has, under a float scale for several groups."""
    span: int | None = None
    """The weights under one float scale, where the name fixes that too."""
    exponent_scales: bool = False
    """Whether a scale is a byte `e` that stands for `2 ** (e - 127)`, or for NaN."""

    @property
    def quantized(self) -> bool:
        return self.code_range is not None

    @property
    def bits(self) -> int:
        return self.packing.low_bits + self.packing.high_bits

    @property
    def has_integer_values(self) -> bool:
        return self.quantized and self.packing.name not in ("float8_e4m3fn", "floats4")

    @property
    def bias(self) -> int:
        """What is added to a signed code of under 8 bits, so that it is stored unsigned."""
        return -self.code_range[0] if self.code_range and self.bits < 8 else 0

    def weights_in(self, length: int) -> int:
        """How many weights this many elements of the main array hold."""
        return length * 8 // self.packing.low_bits if self.quantized else length


def _affine(bits: int, packing: str) -> Format:
    return Format(f"uint{bits}", PACKINGS[packing], (0, 2**bits - 1), has_offsets=True)


def _blocks(name: str, packing: str, codes: tuple[int, int], size: int = BLOCK) -> Format:
    """One float scale for each group. Unsigned codes come with offsets."""
    return Format(name, PACKINGS[packing], codes, codes[0] == 0, group_size=size, span=size)


def _two_level(name: str, packing: str, codes: tuple[int, int], size: int) -> Format:
    return replace(_blocks(name, packing, codes, size), subscales="int8", span=SUPERBLOCK)


def _table(name: str, values: tuple[int, ...], unit: float = 1, subscaled: int = 0) -> Format:
    """With `subscaled`, that many weights share an int8 subscale. A short table ends in zeros."""
    table = values + (0,) * (16 - len(values))
    format = Format(name, PACKINGS["table4"], (0, 15), table=table, unit=unit)
    if subscaled:
        return replace(format, group_size=subscaled, subscales="int8", span=SUPERBLOCK)
    return replace(format, group_size=BLOCK, span=BLOCK)


def _floats(name: str, values: tuple[float, ...]) -> Format:
    table = tuple(float(np.float32(value)) for value in values)
    return Format(name, PACKINGS["floats4"], (0, 15), table=table)


def _signed(*magnitudes: Any) -> tuple[Any, ...]:
    """A table whose codes from 8 on are the negatives of the first."""
    padded = magnitudes + (0,) * (8 - len(magnitudes))
    return padded + tuple(-value for value in padded)


_NON_LINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_TWICE_E2M1 = _signed(0, 1, 2, 3, 4, 6, 8, 12)
_IQ1 = (-9, -7, -1, 1, 7, 9)
_IQ2 = _signed(8, 25, 43)
# These two are bitsandbytes' values: quantiles of a normal distribution, and its own FP4.
_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
_BNB_FP4 = _signed(*(value / 12 for value in (0, 1 / 16, 8, 12, 4, 6, 2, 3)))

FORMATS = {
    format.name: format
    for format in (
        *(Format(name, PACKINGS[name]) for name in ("float32", "float64", "bfloat16", "float16")),
        Format("int8", PACKINGS["int8"], (-128, 127)),
        _affine(8, "uint8"),
        Format("int4", PACKINGS["int4"], (-8, 7)),
        _affine(4, "uint4"),
        Format("float8_e4m3fn", PACKINGS["float8_e4m3fn"], (-448, 448)),
        _affine(2, "uint2"),
        _affine(3, "uint3"),
        _affine(5, "uint5"),
        _affine(6, "uint6"),
        _affine(7, "uint8"),
        _blocks("q5_0", "uint5", (-16, 15)),
        _blocks("q5_1", "uint5", (0, 31)),
        _two_level("q2_k", "uint2", (0, 3), 16),
        _two_level("q3_k", "uint3", (-4, 3), 16),
        _two_level("q4_k", "uint4", (0, 15), 32),
        _two_level("q5_k", "uint5", (0, 31), 32),
        _two_level("q6_k", "uint6", (-32, 31), 16),
        _table("iq4_nl", _NON_LINEAR),
        _table("iq4_xs", _NON_LINEAR, subscaled=32),
        replace(_table("mxfp4", _TWICE_E2M1, 1 / 2), exponent_scales=True),
        replace(_table("nvfp4", _TWICE_E2M1, 1 / 2, 16), subscales="float8_e4m3fn", span=None),
        _table("iq1_s", _IQ1, 1 / 8, subscaled=32),
        _table("iq1_m", _IQ1, 1 / 8, subscaled=16),
        _table("iq2_xxs", _IQ2, 1 / 8, subscaled=32),
        _table("iq2_xs", _IQ2, 1 / 8, subscaled=16),
        _table("iq2_s", _IQ2, 1 / 8, subscaled=16),
        _table("iq3_xxs", _signed(4, 12, 20, 28, 36, 44, 52, 62), 1 / 4, subscaled=32),
        _table("iq3_s", _signed(1, 3, 5, 7, 9, 11, 13, 15), subscaled=32),
        _blocks("tq1_0", "uint2", (-1, 2), SUPERBLOCK),
        _blocks("tq2_0", "uint2", (-1, 2), SUPERBLOCK),
        _blocks("q2_0", "uint2", (-1, 2), 64),
        _blocks("q1_0", "uint1", (0, 1), 128),
        _floats("nf4", _NF4),
        _floats("bnb_fp4", _BNB_FP4),
    )
}
WHOLE_CODES = ("int8", "uint8", "int4", "uint4", "float8_e4m3fn")
"""The formats whose codes are one of JAX's types, which `from_codes` and `to_codes` serve."""
FLOATS = tuple(name for name, format in FORMATS.items() if not format.quantized)
QUANTIZED = tuple(name for name, format in FORMATS.items() if format.quantized)
GGUF_NAMES = {"Q8_0": "int8", "Q4_0": "int4", "Q4_1": "uint4", "F8_E4M3": "float8_e4m3fn"}
"""The types that go by another name here. All but the last have groups of `BLOCK`."""
