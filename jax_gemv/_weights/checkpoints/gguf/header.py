"""Reads the header of one GGUF file: its keys, and where its tensors lie.

The `gguf` package's reader goes past the end of a file without a word, so that a wrong count keeps
it busy for ever, and it makes several arrays for each token of a vocabulary.
"""

import functools
import math
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jax_gemv._weights.checkpoints.errors import cut_short, field, first_bytes, within

MAGIC = b"GGUF"
# The largest vocabularies, with their merges, scores and types, have about a million values.
LIMITS = {"bytes": 2**28, "keys": 2**16, "tensors": 2**16, "arrays": 2**16, "array values": 2**22}
"""What one header may hold in all, so that a wrong count costs little time and memory."""
_MAX_DIMENSIONS = 8
_VERSIONS = (2, 3)
_ALIGNMENT = 32
_STRING, _ARRAY = 8, 9
_NUMBERS = dict(zip((*range(8), 10, 11, 12), "BbHhIif?Qqd", strict=True))
"""The code in `struct` and NumPy of each of GGUF's other types of value."""


class BlockType(NamedTuple):
    name: str
    weights: int
    size: int


_NEWEST = {
    41: BlockType("Q1_0", 128, 18),
    42: BlockType("Q2_0", 64, 18),
    43: BlockType("F8_E4M3", 1, 1),
}
"""The `gguf` package doesn't know them all, and forks of llama.cpp give these numbers to others."""


@functools.cache
def block_types() -> dict[int, BlockType]:
    import gguf

    known = gguf.GGML_QUANT_SIZES.items()
    return {int(kind): BlockType(kind.name, *sizes) for kind, sizes in known} | _NEWEST


class Tensor(NamedTuple):
    name: str
    kind: str
    """The name of its GGUF type."""
    shape: tuple[int, ...]
    """In NumPy's order, which is the reverse of the file's."""
    data: np.ndarray
    """Its bytes, as a view of the file."""
    byte_order: Any


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, Tensor]


def read_header(path: Path) -> Header:
    start = first_bytes(path)
    data = np.asarray(np.memmap(path, mode="r"))
    # A version is a small number, so its first bytes are 0 only in a big-endian file.
    cursor = _Cursor(data.data, ">" if start[4:6] == b"\0\0" else "<")
    if cursor.take(len(MAGIC)) != MAGIC:
        raise ValueError(f"it is no GGUF file: it starts with {start[:16]!r}.")
    if (version := cursor.number("I")) not in _VERSIONS:
        raise ValueError(f"it has version {version} of GGUF, but only 2 and 3 are supported.")
    tensors, keys = cursor.number("Q"), cursor.number("Q")
    cursor.expect(tensors, "tensors", least_bytes=24)
    cursor.expect(keys, "keys", least_bytes=13)
    metadata: dict[str, Any] = {}
    for _ in range(keys):
        if (key := cursor.string()) in metadata:
            raise ValueError(f"the header has the key {key!r} twice.")
        with within(f"key {key[:200]!r}"):
            metadata[key] = cursor.value(cursor.number("I"))
    records = [cursor.record() for _ in range(tensors)]
    alignment = field(metadata, "general.alignment", int, _ALIGNMENT)
    if alignment < 1 or alignment.bit_count() != 1:
        raise ValueError(f"'general.alignment' is {alignment}, but must be a power of two.")
    first = cursor.offset + -cursor.offset % alignment
    return Header(metadata, _tensors(records, data, first, alignment, cursor.byte_order))


class _Record(NamedTuple):
    name: str
    dimensions: list[int]
    kind: int
    offset: int


class _Cursor:
    """Reads one field after another, within the file and within the limits."""

    def __init__(self, data: memoryview, byte_order: str) -> None:
        self.data, self.byte_order, self.offset = data, byte_order, 0
        self._counts = dict.fromkeys(LIMITS, 0)

    def expect(self, count: int, what: str, least_bytes: int) -> None:
        """Checks a count before anything is read by it."""
        if (end := self.offset + count * least_bytes) > len(self.data):
            raise cut_short("a field of the header", end, len(self.data))
        self._counts[what] += count
        if self._counts[what] > LIMITS[what]:
            raise ValueError(
                f"the header claims at least {self._counts[what]} {what}, but the limit is "
                f"{LIMITS[what]}. It is probably damaged: download it again."
            )

    def take(self, size: int) -> memoryview:
        self.expect(size, "bytes", least_bytes=1)
        self.offset += size
        return self.data[self.offset - size : self.offset]

    def numbers(self, code: str, count: int) -> list[Any]:
        dtype = np.dtype(self.byte_order + code)
        return np.frombuffer(self.take(count * dtype.itemsize), dtype).tolist()

    def number(self, code: str) -> Any:
        layout = self.byte_order + code
        return struct.unpack(layout, self.take(struct.calcsize(layout)))[0]

    def string(self) -> str:
        return _text(self.take(self.number("Q")))

    def value(self, kind: int) -> Any:
        if kind == _STRING:
            return self.string()
        return self._array() if kind == _ARRAY else self.number(_code(kind))

    def _array(self) -> list[Any]:
        kind, count = self.number("I"), self.number("Q")
        self.expect(1, "arrays", least_bytes=0)
        self.expect(count, "array values", least_bytes=1)
        if kind == _STRING:
            return self._strings(count)
        if kind == _ARRAY:
            return [self._array() for _ in range(count)]
        return self.numbers(_code(kind), count)

    def _strings(self, count: int) -> list[str]:
        """As `string` many times, but quicker, for a vocabulary."""
        length, strings = struct.Struct(self.byte_order + "Q").unpack_from, []
        data, end = self.data[: LIMITS["bytes"]], self.offset
        for _ in range(count):
            if (end := end + 8) > len(data):
                break
            start, end = end, end + length(data, end - 8)[0]
            if end > len(data):
                break
            strings.append(_text(data[start:end]))
        self.take(end - self.offset)  # It raises if the loop broke off.
        return strings

    def record(self) -> _Record:
        name, count = self.string(), self.number("I")
        if count > _MAX_DIMENSIONS:
            raise ValueError(
                f"tensor {name[:200]!r} claims {count} dimensions, but the limit is "
                f"{_MAX_DIMENSIONS}."
            )
        return _Record(name, self.numbers("Q", count), self.number("I"), self.number("Q"))


def _text(data: memoryview) -> str:
    # Some vocabularies have tokens that aren't UTF-8. This way they keep their bytes.
    return str(data, "utf-8", "surrogateescape")


def _code(kind: int) -> str:
    if kind not in _NUMBERS:
        raise ValueError(f"its type of value, number {kind}, is unknown.")
    return _NUMBERS[kind]


def _tensors(
    records: list[_Record], data: np.ndarray, first: int, alignment: int, byte_order: str
) -> dict[str, Tensor]:
    """In the header's order. `first` is the byte that offsets count from."""
    tensors, free = {}, 0
    ordered = sorted(records, key=lambda record: record.offset)
    starts = [*(record.offset for record in ordered), len(data) - first]
    for (name, dimensions, number, offset), beyond in zip(ordered, starts[1:], strict=True):
        with within(f"tensor {name!r}"):
            if name in tensors:
                raise ValueError("the header has it twice.")
            kind, size = _kind_and_size(dimensions, number)
            if number in _NEWEST and size and not 0 <= beyond - offset - size < alignment:
                raise ValueError(
                    f"it has {beyond - offset} bytes, but llama.cpp's {kind} takes {size}. The "
                    f"file is cut short, or is from a fork that has another type number {number}."
                )
            if (end := first + offset + size) > len(data):
                raise cut_short("it", end, len(data))
            if offset % alignment or (size and offset < free):
                raise ValueError(f"its offset, {offset}, is unaligned or in another tensor.")
        free = max(free, offset + size)
        shape = tuple(reversed(dimensions))
        tensors[name] = Tensor(name, kind, shape, data[end - size : end], byte_order)
    return {record.name: tensors[record.name] for record in records}


def _kind_and_size(dimensions: list[int], number: int) -> tuple[str, int]:
    """The size is in bytes. The first of GGUF's dimensions is the length of a row."""
    if number not in block_types():
        raise ValueError(f"its GGUF type, number {number}, is unknown.")
    kind, weights, size = block_types()[number]
    if math.prod(filter(None, dimensions)) >= 2**56:
        raise ValueError(f"its shape, {dimensions}, is too large to be right.")
    if (row := dimensions[0] if dimensions else 1) % weights:
        raise ValueError(f"its rows of {row} aren't whole {kind} blocks of {weights}.")
    return kind, math.prod(dimensions) // weights * size
