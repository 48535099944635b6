"""bitsandbytes' NF4 and FP4: a whole matrix as one run of codes, with a scale for each block.

A block may span rows, and a byte has the earlier code in its high nibble. With double quantization
the scales are bytes too, which pick from a table and have scales of their own.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jax_gemv._weights.checkpoints import assembly
from jax_gemv._weights.checkpoints.assembly import Piece
from jax_gemv._weights.checkpoints.bits import in_order
from jax_gemv._weights.checkpoints.errors import field, json_object, sizes, within
from jax_gemv._weights.checkpoints.methods.layer import FLOATS, Layer, before, count
from jax_gemv._weights.formats import BLOCK, FORMATS, Format

_FORMATS = {"nf4": FORMATS["nf4"], "fp4": FORMATS["bnb_fp4"]}
_STATES = tuple(f".weight.quant_state.bitsandbytes__{kind}" for kind in _FORMATS)
_NESTED = (".weight.nested_absmax", ".weight.nested_quant_map")
PARTS = (".weight", ".weight.absmax", ".weight.quant_map", *_NESTED, *_STATES)


def layer_of(name: str, tensor: np.ndarray) -> str | None:
    return before(name, *PARTS[1:])


def reader(settings: dict[str, Any]) -> Callable[[Layer], Any]:
    if settings.get("load_in_8bit"):
        raise ValueError("bitsandbytes' 8-bit weights aren't supported, only NF4 and FP4.")
    return _read


def _read(layer: Layer) -> Any:
    ending = layer.which(*_STATES)
    text = layer.take(ending, ("uint8",), None).tobytes()
    with within(f"its part {layer.name + ending!r}"):
        state = json_object(text)
        shape, block = sizes(state, "shape"), _block_size(state, "blocksize")
        if (format := _FORMATS.get(kind := field(state, "quant_type", str))) is None:
            raise ValueError(f"'quant_type' is {kind!r}, but must be 'nf4' or 'fp4'.")
    assembly.check_shape(shape)
    _check_table(layer, format)
    total, length = math.prod(shape), shape[-1]
    # For sharded training, the bytes may be stored as floats.
    packed = layer.take(".weight", ("uint8", "int8", *FLOATS), ...).reshape(-1).view(np.uint8)
    if len(packed) != count(total, 2):
        raise ValueError(f"its {len(packed)} bytes don't hold a matrix of {list(shape)}.")
    scales = _scales(layer, state, count(total, block))

    def codes(rows: slice) -> np.ndarray:
        first, end = rows.start * length, rows.stop * length  # A piece has an even first row.
        pairs = packed[None, first // 2 : count(end, 2)]
        return in_order(pairs << 4 | pairs >> 4, 4)[0, : end - first].reshape(-1, length)

    def every(step: int, rows: slice) -> np.ndarray:
        """The scale of each run of so many weights."""
        firsts = np.arange(rows.start * length, rows.stop * length, step)
        return scales[firsts // block].reshape(-1, length // step)

    if (size := math.gcd(length, block)) % BLOCK:
        values = np.array(format.table, np.float32)
        reason = f"blocks of {block} on rows of {length}"
        return assembly.dense(lambda rows: values[codes(rows)] * every(1, rows), shape, reason)
    return assembly.matrix(lambda rows: Piece(codes(rows), every(size, rows)), shape, format, size)


def _block_size(state: dict[str, Any], key: str) -> int:
    if not 0 < (size := field(state, key, int)) < 2**31:
        raise ValueError(f"{key!r} is {size}, but must be from 1 to 2**31.")
    return size


def _check_table(layer: Layer, format: Format) -> None:
    """Some of the library's kernels read the file's table, and the others have their own."""
    table = layer.take(".weight.quant_map", FLOATS, 16)
    if not np.array_equal(table, np.array(format.table, table.dtype)):
        raise ValueError(f"its part '{layer.name}.weight.quant_map' isn't {format.name}'s table.")


def _scales(layer: Layer, state: dict[str, Any], blocks: int) -> np.ndarray:
    if "nested_blocksize" not in state:
        layer.refuse(*_NESTED)
        return layer.take(".weight.absmax", FLOATS, blocks)
    block, offset = _block_size(state, "nested_blocksize"), field(state, "nested_offset", float)
    picks = layer.take(".weight.absmax", ("uint8",), blocks)
    outer = layer.take(_NESTED[0], FLOATS, count(blocks, block)).astype(np.float32)
    table = layer.take(_NESTED[1], FLOATS, 256).astype(np.float32)
    with np.errstate(all="ignore"):  # Scales that aren't finite are named later.
        return table[picks] * outer[np.arange(blocks) // block] + np.float32(offset)
