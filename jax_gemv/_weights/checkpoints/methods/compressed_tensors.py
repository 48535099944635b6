"""compressed-tensors, which llm-compressor writes: integer, FP8 and FP4 weights.

The config says by patterns which layers have which scheme. Here a layer's types and shapes pick
among the schemes, so that no pattern from a file is run, and no model's classes are needed.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from jax_gemv._weights.checkpoints.bits import in_order
from jax_gemv._weights.checkpoints.errors import field
from jax_gemv._weights.checkpoints.methods import fp8, gptq, mxfp4, nvfp4
from jax_gemv._weights.checkpoints.methods.grouped import Grouped, checked_groups
from jax_gemv._weights.checkpoints.methods.layer import Layer, before, count, rows_of

_ENDINGS = ("", "_packed", "_scale", "_shape", "_zero_point", "_g_idx", "_global_scale")
PARTS = (*(f".weight{ending}" for ending in _ENDINGS), ".qscale_weight")
_LAYOUTS = (
    *("dense", "mixed-precision", "naive-quantized", "int-quantized", "float-quantized"),
    *("pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)


@dataclass(frozen=True)
class _Scheme:
    is_float: bool
    bits: int
    is_symmetric: bool
    block: tuple[int, ...] | None
    """What one scale covers, or None for a whole row or matrix."""


def layer_of(name: str, tensor: np.ndarray) -> str | None:
    # A float weight with a scale beside it was calibrated, but not compressed.
    return before(name, ".weight_packed", ".weight_shape") or (
        before(name, ".weight") if tensor.itemsize == 1 else None
    )


def reader(settings: dict[str, Any]) -> Callable[[Layer], Any]:
    sparsity = field(field(settings, "sparsity_config", dict, {}), "format", str, "dense")
    named = field(settings, "config_groups", dict, {})
    groups = [field(named, name, dict) for name in named]
    for layout in sparsity, *(field(part, "format", str, "dense") for part in (settings, *groups)):
        if layout not in _LAYOUTS:
            raise ValueError(f"the format {layout!r} is unknown. These are: {', '.join(_LAYOUTS)}.")
    described = filter(None, (field(group, "weights", dict, None) for group in groups))
    return functools.partial(_read, list(dict.fromkeys(map(_scheme, described))))


def _scheme(weights: dict[str, Any]) -> _Scheme:
    kind, bits = field(weights, "type", str, "int"), field(weights, "num_bits", int, 8)
    if bits not in {"int": range(1, 9), "float": (4, 8)}.get(kind, ()):
        raise ValueError(f"weights of type {kind!r} with {bits} bits aren't supported.")
    block = fp8.block_of(weights, "block_structure")
    if weights.get("group_size") is not None and (size := gptq.group_size(weights)) != -1:
        block = (1, size)
    return _Scheme(kind == "float", bits, field(weights, "symmetric", bool, True), block)


def _read(schemes: list[_Scheme], layer: Layer) -> Any:
    layer.which(".weight", ".weight_packed")
    fitting, faults = {}, ["the config has no scheme for weights."]
    for scheme in schemes:
        try:
            fitting[scheme] = (_floats if scheme.is_float else _integers)(scheme, layer)
        except ValueError as error:
            faults.append(str(error))
    if not fitting:
        raise ValueError(" Or ".join(faults[1:] or faults))
    if len({(scheme.bits, scheme.block) for scheme in fitting}) > 1 and not _agree(fitting, layer):
        raise ValueError("several of the config's schemes fit its shapes, and they differ.")
    return next(iter(fitting.values()))()


def _scale(layer: Layer) -> str:
    """Mistral's own files have another name for it."""
    return layer.which(".weight_scale", ".qscale_weight")


def _agree(schemes: dict[_Scheme, Any], layer: Layer) -> bool:
    """Whether they differ only in blocks that are wider than the layer."""
    scales = layer.parts[_scale(layer)]
    by_row = all((scheme.block or (1,))[0] == 1 for scheme in schemes)
    return len({scheme.bits for scheme in schemes}) == 1 and by_row and scales.shape[-1:] == (1,)


def _floats(scheme: _Scheme, layer: Layer) -> Callable[[], Any]:
    """Checks that the layer fits the scheme. The result reads it."""
    if ".weight_zero_point" in layer.parts and layer.parts[".weight_zero_point"].any():
        raise ValueError("float codes with zero points aren't supported.")
    if scheme.bits == 8:
        codes = layer.take(".weight", ("float8_e4m3fn",), ..., None, None)
        return _grouped(
            scheme, layer, codes.shape, rows_of(codes).view(np.uint8).__getitem__
        ).as_float8
    packed = layer.take(".weight_packed", ("uint8",), ..., None, None)
    if _has_act_order(layer):
        layer.refuse(".weight_g_idx")
    size = nvfp4.GROUP if ".weight_global_scale" in layer.parts else 32
    if scheme.block != (1, size) or 2 * packed.shape[-1] % size:
        raise ValueError(f"its FP4 codes aren't in whole groups of {size}, as its parts call for.")
    shape = (*packed.shape[:-1], 2 * packed.shape[-1] // size)
    if size != nvfp4.GROUP:
        exponents = layer.take(_scale(layer), mxfp4.EXPONENTS, *shape)
        return functools.partial(mxfp4.matrix, packed, exponents)
    subscales = layer.take(_scale(layer), ("float8_e4m3fn",), *shape)
    return functools.partial(
        nvfp4.matrix, packed, subscales, 1 / layer.number(".weight_global_scale")
    )


def _integers(scheme: _Scheme, layer: Layer) -> Callable[[], Any]:
    """As `_floats`. Packed codes and zero points are unsigned, and others are int8."""
    bits, in_words = scheme.bits, False
    if ".weight" in layer.parts:
        stored = layer.take(".weight", ("int8",), ..., None, None)
        shape, bits = stored.shape, 8
    else:
        stored = layer.take(".weight_packed", ("int32",), ..., None, None)
        shape = tuple(layer.take(".weight_shape", ("int32", "int64"), stored.ndim).tolist())
        in_words = _has_whole_codes(stored, bits, shape[-1])
        layer.take(".weight_packed", ("int32",), *shape[:-1], _words(shape[-1], bits, in_words))
    unpack = _in_words if in_words else in_order

    def codes(rows: slice) -> np.ndarray:
        unpacked = unpack(rows_of(stored)[rows], bits)[:, : shape[-1]]
        return unpacked ^ 0x80 if stored.dtype == np.int8 else unpacked

    grouped, zeros = _grouped(scheme, layer, shape, codes), layer.parts.get(".weight_zero_point")
    if zeros is None and scheme.is_symmetric:
        return functools.partial(grouped.with_zeros, bits, 2 ** (bits - 1))
    if zeros is not None and zeros.dtype == np.int32:
        *stack, height, _ = shape
        sizes = *stack, _words(height, bits, in_words), grouped.scales.shape[-1]
        words = layer.take(".weight_zero_point", ("int32",), *sizes).swapaxes(-1, -2)
        points = unpack(rows_of(words), bits)[:, :height].reshape(*words.shape[:-1], height)
        return functools.partial(grouped.with_zeros, bits, rows_of(points.swapaxes(-1, -2)))
    signed = fp8.row_factors(layer, ".weight_zero_point", ("int8",), shape, scheme.block)[0]
    if not -(2 ** (bits - 1)) <= signed.min() <= signed.max() < 2 ** (bits - 1):
        raise ValueError(f"its zero points don't fit in {bits} bits.")
    return functools.partial(grouped.with_zeros, bits, signed + np.int16(2 ** (bits - 1)))


def _has_whole_codes(words: np.ndarray, bits: int, length: int) -> bool:
    """Older versions never split a code between words, and leave a word's last bits 0."""
    spare = 32 % bits
    fits = spare > 0 and words.shape[-1] == _words(length, bits, in_words=True)
    return fits and int(words.view(np.uint32).max()) >> (32 - spare) == 0


def _words(length: int, bits: int, in_words: bool) -> int:
    return count(length, 32 // bits) if in_words else count(length * bits, 32)


def _in_words(words: np.ndarray, bits: int) -> np.ndarray:
    shifts = np.arange(32 // bits, dtype=np.int32) * bits
    return (words[..., None] >> shifts & 2**bits - 1).astype(np.uint8).reshape(len(words), -1)


def _has_act_order(layer: Layer) -> bool:
    """Without it, older writers fill g_idx with -1."""
    return bool((layer.parts.get(".weight_g_idx", np.array(-1)) != -1).any())


def _grouped(
    scheme: _Scheme, layer: Layer, shape: tuple[int, ...], codes: Callable[[slice], np.ndarray]
) -> Grouped:
    layer.refuse(".weight_global_scale")
    scales, columns = fp8.row_factors(layer, _scale(layer), fp8.SCALES, shape, scheme.block)
    if _has_act_order(layer):
        indices = layer.take(".weight_g_idx", ("int32", "int64"), shape[-1])
        columns = checked_groups(indices, scales.shape[-1])
    return Grouped(shape, codes, fp8.as_floats(scales), columns)
