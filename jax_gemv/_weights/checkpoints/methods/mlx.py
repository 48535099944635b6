"""MLX: `weight` holds each row's codes as one stream of bits, and the config names a mode."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jax_gemv._weights.checkpoints.bits import in_order
from jax_gemv._weights.checkpoints.methods import fp8, mlx_schemes, mxfp4, nvfp4
from jax_gemv._weights.checkpoints.methods.grouped import Grouped, columns_in_groups
from jax_gemv._weights.checkpoints.methods.layer import FLOATS, Layer, before, rows_of

PARTS = (".weight", ".scales", ".biases", ".global_scale")


def layer_of(name: str, tensor: np.ndarray) -> str | None:
    return before(name, ".weight") if tensor.dtype == np.uint32 else before(name, ".biases")


def reader(settings: dict[str, Any]) -> Callable[[Layer], Any]:
    mlx_schemes.stated(settings)
    return functools.partial(_read, settings)


def _read(settings: dict[str, Any], layer: Layer) -> Any:
    mode, bits, size = mlx_schemes.of(layer, settings)
    packed = layer.take(".weight", ("uint32",), ..., None, None).view(np.uint8)
    groups, rest = divmod(8 * packed.shape[-1], bits * size)
    if rest:
        raise ValueError(f"its rows aren't whole groups of {size} codes of {bits} bits.")
    layer.refuse(".global_scale")
    if mode != "affine":
        layer.refuse(".biases")
    shape = (*packed.shape[:-1], groups * size)
    scales = layer.take(".scales", FLOATS if mode == "affine" else ("uint8",), *shape[:-1], groups)
    if mode in ("mxfp4", "nvfp4"):
        return (mxfp4 if mode == "mxfp4" else nvfp4).matrix(packed, scales)

    def codes(rows: slice) -> np.ndarray:
        return in_order(rows_of(packed)[rows], bits)

    columns = columns_in_groups(shape[-1], size)
    grouped = Grouped(shape, codes, fp8.as_floats(rows_of(scales)), columns)
    if mode == "mxfp8":
        return grouped.as_float8()
    return grouped.with_offsets(bits, rows_of(layer.take(".biases", FLOATS, *scales.shape)))
