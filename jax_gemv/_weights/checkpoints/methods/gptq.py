"""GPTQ: codes packed along the inputs, and zero points packed along the outputs.

`qweight` is `(in * bits / 32, out)`. `g_idx` gives each input's group, which act-order scatters.
"""

import functools
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from jax_gemv._weights.checkpoints.bits import in_order
from jax_gemv._weights.checkpoints.errors import field
from jax_gemv._weights.checkpoints.methods.grouped import Grouped, checked_groups, columns_in_groups
from jax_gemv._weights.checkpoints.methods.layer import FLOATS, Layer, before, count

PARTS = (".qweight", ".qzeros", ".scales", ".g_idx")
_BITS = range(2, 9)
_PLANAR = (5, 6, 7)


def layer_of(name: str, tensor: np.ndarray) -> str | None:
    return before(name, ".qweight", ".qzeros")


def group_size(settings: dict[str, Any], key: str = "group_size") -> int:
    """-1 stands for whole rows."""
    size = field(settings, key, int)
    if size < 1 and size != -1:
        raise ValueError(f"{key!r} is {size}, but must be positive or -1.")
    return size


def reader(settings: dict[str, Any]) -> Callable[[Layer], Any]:
    layout = field(settings, "checkpoint_format", str, field(settings, "format", str, "gptq"))
    layout = "marlin" if settings.get("is_marlin_format") else layout.lower()
    if layout not in ("gptq", "gptq_v2"):
        raise ValueError(f"GPTQ's layout {layout!r} is unknown. These are: gptq, gptq_v2.")
    if (bits := field(settings, "bits", int)) not in _BITS:
        raise ValueError(f"'bits' is {bits}, but must be from 2 to 8.")
    # "dynamic" changes the settings of the layers that match its patterns. Their shapes tell too.
    widths = [bits, *_BITS] if settings.get("dynamic") else [bits]
    writer = str(settings.get("meta"))
    if "gptqmodel:" in writer:
        if bits in _PLANAR:
            raise ValueError(f"'bits' is {bits}, which GPTQModel packs in an unsupported layout.")
        widths = [width for width in widths if width not in _PLANAR]
    points = _first_version(writer) if layout == "gptq" else in_order
    return functools.partial(read, widths, group_size(settings), points)


def _first_version(writer: str) -> Callable[..., Any]:
    """It stores each zero point less 1, and libraries differ on what all ones then stand for."""
    if "gptqmodel:" in writer:
        return _plus_one_in_words
    if re.search(r"auto_gptq:0\.[0-4]\.", writer):
        return plus_one
    return _plus_one_wrapped if re.search(r"auto_gptq:0\.[7-9]\.", writer) else _plus_one_if_clear


def plus_one(zeros: np.ndarray, bits: int) -> np.ndarray:
    return in_order(zeros, bits) + np.int16(1)


def _plus_one_wrapped(zeros: np.ndarray, bits: int) -> np.ndarray:
    return plus_one(zeros, bits) % 2**bits


def _plus_one_if_clear(zeros: np.ndarray, bits: int) -> np.ndarray:
    points = plus_one(zeros, bits)
    if (points == 2**bits).any():
        raise ValueError(
            f"its qzeros hold {2**bits - 1}, which AutoGPTQ 0.4 reads as a zero point of "
            f"{2**bits}, and 0.7 as one of 0. Name the writer in the quantization config, as in "
            """`"meta": {"quantizer": ["auto_gptq:0.7.1"]}`."""
        )
    return points


def _plus_one_in_words(zeros: np.ndarray, bits: int) -> np.ndarray:
    """GPTQModel subtracts from whole words, so a zero point of 0 borrows from the next one."""
    if 32 % bits:
        return _plus_one_wrapped(zeros, bits)
    ones = np.uint32(sum(1 << start for start in range(0, 32, bits)))
    return in_order(zeros.view(np.uint32) + ones, bits)


def read(widths: list[int], size: int, zero_points: Callable[..., Any], layer: Layer) -> Any:
    scales = layer.take(".scales", FLOATS, None, None)
    groups, outputs = scales.shape
    words = layer.take(".qzeros", ("int32",), groups, None).shape[1]
    bits = next((bits for bits in widths if count(outputs * bits, 32) == words), widths[0])
    zeros = layer.take(".qzeros", ("int32",), groups, count(outputs * bits, 32))
    if ".g_idx" in layer.parts:
        columns = checked_groups(layer.take(".g_idx", ("int32", "int64"), None), groups)
    else:
        length = len(layer.take(".qweight", ("int32",), None, outputs)) * 32 // bits
        columns = columns_in_groups(length, length if size == -1 else size)
        layer.take(".scales", FLOATS, int(columns[-1]) + 1, outputs)
    packed = layer.take(".qweight", ("int32",), count(len(columns) * bits, 32), outputs)

    def codes(rows: slice) -> np.ndarray:
        return in_order(packed[:, rows].T, bits)[:, : len(columns)]

    points = zero_points(zeros, bits)[:, :outputs].T.astype(np.int16)
    return Grouped((outputs, len(columns)), codes, scales.T, columns).with_zeros(bits, points)
