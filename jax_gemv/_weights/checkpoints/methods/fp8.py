"""Block FP8, as DeepSeek and Qwen have it: E4M3 weights, times one scale for each block."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jax_gemv._weights.checkpoints.errors import field, sizes
from jax_gemv._weights.checkpoints.methods import experts
from jax_gemv._weights.checkpoints.methods.grouped import Grouped, columns_in_groups
from jax_gemv._weights.checkpoints.methods.layer import FLOATS, Layer, before, count, rows_of

_SCALE_ENDINGS = (".weight_scale_inv", ".weight_scale", ".qscale_weight")
"""All are multipliers, unless the config says otherwise. The last is Mistral's."""
# Stacked experts have no ".weight" in their names.
PARTS = (".weight", *_SCALE_ENDINGS, "", "_scale_inv")
SCALES = (*FLOATS, "float8_e8m0fnu", "uint8")


def layer_of(name: str, tensor: np.ndarray) -> str | None:
    if tensor.dtype.name.startswith("float8_e") and tensor.dtype.name != "float8_e8m0fnu":
        return name.removesuffix(".weight")
    return before(name, *_SCALE_ENDINGS)


def reader(settings: dict[str, Any]) -> Callable[[Layer], Any]:
    # GPTQModel's scales are divisors, also where its config doesn't say so.
    is_gptqmodel = "gptqmodel:" in str(settings.get("meta")) or "weight_scale_method" in settings
    semantics = field(settings, "weight_scale_semantics", str, "inverse" if is_gptqmodel else None)
    if semantics not in (None, "inverse"):
        raise ValueError(f"'weight_scale_semantics' is {semantics!r}, but only 'inverse' is known.")
    block = block_of(settings, "weight_block_size")
    for pattern, own in field(settings, "dynamic", dict, {}).items() if is_gptqmodel else ():
        if isinstance(own, dict) and block_of(own, "weight_block_size") not in (None, block):
            raise ValueError(f"'dynamic' gives {pattern!r} a 'weight_block_size' of its own.")
    return functools.partial(read, block, semantics == "inverse")


def check_others(others: dict[str, np.ndarray]) -> None:
    for name, tensor in others.items():
        if name.endswith(".scale") and tensor.dtype.name == "float8_e8m0fnu":
            raise ValueError(
                f"tensor {name!r} shows DeepSeek-V4's own layout of FP8 and FP4, which isn't "
                "supported. Use a GGUF file of the model, or a folder that another tool quantized."
            )


def block_of(settings: dict[str, Any], key: str) -> tuple[int, ...] | None:
    block = None if settings.get(key) is None else sizes(settings, key, 2)
    if block and 0 in block:
        raise ValueError(f"{key!r} is {list(block)}, but a block can't be empty.")
    return block


def read(block: tuple[int, ...] | None, divides: bool, layer: Layer) -> Any:
    weight = layer.which(".weight", "")
    scale = layer.which(*_SCALE_ENDINGS, "_scale_inv") if weight else "_scale_inv"
    layer.refuse(*(ending for ending in _SCALE_ENDINGS if ending != scale))
    layer.take(weight, ("float8_e4m3fn",), ..., None, None)
    if not weight and experts.are_transposed(layer):
        parts = {end: part.mT if part.ndim > 2 else part for end, part in layer.parts.items()}
        layer, block = dataclasses.replace(layer, parts=parts), block and block[::-1]
    stack = layer.parts[weight].view(np.uint8)
    scales, columns = row_factors(layer, scale, SCALES, stack.shape, block)
    scales = as_floats(scales)
    if divides:
        if not np.isfinite(scales).all() or not scales.all():
            raise ValueError(f"its divisors, {layer.name + scale!r}, hold 0, NaN or infinity.")
        scales = 1 / scales.astype(np.float32)

    def codes(rows: slice) -> np.ndarray:
        if stack.flags.c_contiguous:
            return rows_of(stack)[rows]
        return stack[np.unravel_index(np.arange(rows.start, rows.stop), stack.shape[:-1])]

    return Grouped(stack.shape, codes, scales, columns).as_float8()


def row_factors(
    layer: Layer,
    ending: str,
    dtypes: tuple[str, ...],
    shape: tuple[int, ...],
    block: tuple[int, ...] | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's factors and each column's group. With no block, a row or a matrix has one."""
    *stack, height, length = shape
    if block is None:
        factors = layer.take(ending, dtypes, ...)
        if factors.size == np.prod(stack):
            factors = np.broadcast_to(factors.reshape(*stack, 1), (*stack, height))
        elif factors.shape != (*stack, height):
            factors = layer.take(ending, dtypes, *stack, height, 1)
        return factors.reshape(-1, 1), columns_in_groups(length, length)
    factors = layer.take(ending, dtypes, *stack, count(height, block[0]), count(length, block[1]))
    if block[0] > 1:
        factors = factors.take(columns_in_groups(height, block[0]), axis=-2)
    return rows_of(factors), columns_in_groups(length, block[1])


def as_floats(scales: np.ndarray) -> np.ndarray:
    """A byte is an exponent, which bfloat16 holds exactly."""
    return scales.view("float8_e8m0fnu").astype("bfloat16") if scales.itemsize == 1 else scales
