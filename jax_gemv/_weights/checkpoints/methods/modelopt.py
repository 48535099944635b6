"""NVIDIA's ModelOpt: FP8 and NVFP4, also mixed. A layer's types and shapes tell which it has."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jax_gemv._weights.checkpoints.errors import field
from jax_gemv._weights.checkpoints.methods import fp8, nvfp4
from jax_gemv._weights.checkpoints.methods.layer import FLOATS, Layer, before

PARTS = (".weight", ".weight_scale", ".weight_scale_2")
_ALGORITHMS = (
    *("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO"),
    *("NVFP4", "W4A16_NVFP4", "NVFP4_AWQ", "MIXED_PRECISION"),
)
_FP8_BLOCK = 128


def layer_of(name: str, tensor: np.ndarray) -> str | None:
    return before(name, ".weight") if tensor.itemsize == 1 else before(name, *PARTS[1:])


def reader(settings: dict[str, Any]) -> Callable[[Layer], Any]:
    """With no algorithm, only the cache of keys and values is quantized."""
    _check_algorithm(settings)
    return functools.partial(_read, settings)


def _check_algorithm(settings: dict[str, Any]) -> None:
    if (name := field(settings, "quant_algo", str, "FP8")).upper() not in _ALGORITHMS:
        raise ValueError(
            f"ModelOpt's {name!r} isn't supported. These are: {', '.join(_ALGORITHMS)}."
        )


def _read(settings: dict[str, Any], layer: Layer) -> Any:
    own = field(field(settings, "quantized_layers", dict, {}), layer.name, dict, settings)
    _check_algorithm(own)
    codes = layer.take(".weight", ("float8_e4m3fn", "uint8"), ..., None, None)
    if codes.dtype != np.uint8:
        layer.refuse(".weight_scale_2")
        return _fp8(layer, own)
    groups, rest = divmod(2 * codes.shape[-1], nvfp4.GROUP)
    if rest:
        raise ValueError(f"its FP4 codes aren't in whole groups of {nvfp4.GROUP}.")
    subscales = layer.take(".weight_scale", ("float8_e4m3fn",), *codes.shape[:-1], groups)
    return nvfp4.matrix(codes, subscales, layer.number(".weight_scale_2"))


def _fp8(layer: Layer, settings: dict[str, Any]) -> Any:
    scales = layer.take(".weight_scale", FLOATS, ...)
    if scales.size == 1 or str(settings.get("quant_algo")).upper() != "FP8_PB_WO":
        return fp8.read(None, False, layer)
    if (size := field(settings, "group_size", int, _FP8_BLOCK)) < 1:
        raise ValueError(f"'group_size' is {size}, but must be positive.")
    if scales.ndim == 4 and scales.shape[1::2] == (1, 1):  # They keep the blocks' own axes.
        parts = layer.parts | {".weight_scale": scales[:, 0, :, 0]}
        layer = dataclasses.replace(layer, parts=parts)
    return fp8.read((size, size), False, layer)
