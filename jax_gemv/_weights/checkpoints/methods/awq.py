"""AWQ's GEMM layout: 4-bit codes and zero points, both packed along the outputs."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jax_gemv._weights.checkpoints.bits import in_order
from jax_gemv._weights.checkpoints.errors import field
from jax_gemv._weights.checkpoints.hugging_face.leftovers import changes_layers
from jax_gemv._weights.checkpoints.methods import gptq
from jax_gemv._weights.checkpoints.methods.grouped import Grouped, columns_in_groups
from jax_gemv._weights.checkpoints.methods.layer import FLOATS, Layer, count

PARTS = (".qweight", ".qzeros", ".scales", ".g_idx")
layer_of = gptq.layer_of


def reader(settings: dict[str, Any]) -> Callable[[Layer], Any]:
    layout = field(settings, "version", str, field(settings, "format", str, "gemm")).lower()
    if str(settings.get("backend")).lower() == "llm-awq":
        layout = "llm-awq"
    if layout != "gemm":
        raise ValueError(f"AWQ's layout {layout!r} isn't supported, only 'gemm'.")
    # AutoAWQ's own config file has other names for the settings.
    is_older = "w_bit" in settings
    if (bits := field(settings, "w_bit" if is_older else "bits", int)) != 4:
        raise ValueError(f"'bits' is {bits}, but AWQ has 4.")
    size = gptq.group_size(settings, "q_group_size" if is_older else "group_size")
    return functools.partial(read, size)


def check_others(others: dict[str, np.ndarray]) -> None:
    """Where a layer's input scales can't be fused into the layer before, AutoAWQ stores them."""
    for name, tensor in others.items():
        if name.endswith(".scales") and (tensor != 1).any():
            raise changes_layers(f"tensor {name!r}", "divides the next layer's inputs by it")


def _unpack(words: np.ndarray) -> np.ndarray:
    """`(n, outputs / 8)` to `(outputs, n)`. A word has the even outputs, and then the odd ones."""
    nibbles = in_order(words, 4).reshape(len(words), -1, 2, 4)
    return nibbles.transpose(1, 3, 2, 0).reshape(-1, len(words))


def read(size: int, layer: Layer) -> Any:
    packed = layer.take(".qweight", ("int32",), None, None)
    length, words = packed.shape
    size = length if size == -1 else size
    scales = layer.take(".scales", FLOATS, count(length, size), 8 * words)
    zeros = layer.take(".qzeros", ("int32",), len(scales), words)

    def codes(rows: slice) -> np.ndarray:
        return _unpack(packed[:, rows.start // 8 : rows.stop // 8])

    columns = columns_in_groups(length, size)
    if not np.array_equal(layer.parts.get(".g_idx", columns), columns):
        layer.refuse(".g_idx")
    grouped = Grouped((8 * words, length), codes, scales.T, columns)
    return grouped.with_zeros(4, _unpack(zeros))
