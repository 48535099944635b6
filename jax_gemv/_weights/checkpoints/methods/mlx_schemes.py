"""The mode, bits and group size of an MLX layer.

The config has a default, and a map of the layers that differ. Some models leave layers out of that
map. mlx-lm then takes a layer's width from the model's code, and infers the rest. The shapes alone
give only the bits in a group, so 8 bits in groups of 32 look like 4 bits in groups of 64. Here the
width comes from the config and from the layer's neighbours, and its offsets are a second witness.
"""

from typing import Any, NamedTuple

import numpy as np

from jax_gemv._weights.checkpoints.errors import field
from jax_gemv._weights.checkpoints.methods.layer import FLOATS, Layer


class Scheme(NamedTuple):
    mode: str
    bits: int
    size: int


_FIXED = (Scheme("mxfp4", 4, 32), Scheme("nvfp4", 4, 16), Scheme("mxfp8", 8, 32))
_AFFINE = tuple(Scheme("affine", b, size) for b in (2, 3, 4, 5, 6, 8) for size in (32, 64, 128))
_AS_WIDE_AS_THE_MODEL = (
    *("embed_tokens", "lm_head", "q_proj", "k_proj", "v_proj", "qkv_proj"),
    *("gate_proj", "up_proj", "gate_up_proj", "gate", "router", "shared_expert_gate"),
)
_SAMPLE = 4096
"""How many of a layer's groups are looked at."""


def stated(settings: dict[str, Any]) -> Scheme:
    mode = field(settings, "mode", str, "affine")
    scheme = Scheme(mode, field(settings, "bits", int), field(settings, "group_size", int))
    if mode not in (modes := ["affine", *(fixed.mode for fixed in _FIXED)]):
        raise ValueError(f"MLX's mode {mode!r} is unknown. These are: {', '.join(modes)}.")
    if scheme not in _FIXED and not (
        mode == "affine" and 1 <= scheme.bits <= 8 and scheme.size > 0
    ):
        raise ValueError(
            f"MLX's mode {mode!r} has no codes of {scheme.bits} bits in groups of {scheme.size}."
        )
    return scheme


def of(layer: Layer, settings: dict[str, Any]) -> Scheme:
    default = stated(settings)
    words = layer.take(".weight", ("uint32",), ..., None, None).shape[-1]
    scales = layer.take(".scales", (*FLOATS, "uint8"), ..., None, None)
    groups, is_affine = scales.shape[-1], scales.dtype != np.uint8
    if isinstance(own := settings.get(layer.name), dict) and own:
        return stated(_completed(own, 32 * words // groups))
    if own:
        return default
    fitting = [
        scheme
        for scheme in dict.fromkeys((default, *_FIXED, *_AFFINE))
        if (scheme.mode == "affine") == is_affine
        and groups * scheme.size * scheme.bits == 32 * words
    ]
    if len(fitting) < 2:
        return fitting[0] if fitting else default
    by_width = next((s for s in fitting if groups * s.size == _width(layer)), None)
    by_offsets = _by_offsets(layer, fitting)
    if default in (by_width, by_offsets):
        return default
    if by_width is not None and by_offsets in (None, by_width):
        return by_width
    if default in fitting and by_width is None and by_offsets is None:
        return default
    choices = " or ".join(f"{s.bits} bits in groups of {s.size}" for s in fitting)
    raise ValueError(
        f"it doesn't have the config's default of {default.bits} bits in groups of {default.size}, "
        f"and its shapes fit {choices}. Add {layer.name!r} with its 'bits' and 'group_size' to the "
        "config's 'quantization'."
    )


def _completed(own: dict[str, Any], group_bits: int) -> dict[str, Any]:
    """A layer's entry may leave out its bits or its group size, since each gives the other."""
    bits, size = (field(own, key, int, 0) for key in ("bits", "group_size"))
    if not bits and not size:
        bits = 8 if own.get("mode") == "mxfp8" else 4  # MLX's defaults.
    return own | {"bits": bits or group_bits // size, "group_size": size or group_bits // bits}


def _width(layer: Layer) -> int | None:
    """The number of inputs that a layer of this name has in most models."""
    parent, dot, own = layer.name.rpartition(".")
    if own == "down_proj":
        up = layer.tensors.get(f"{parent}{dot}up_proj.weight")
        return up.shape[-2] if up is not None and up.ndim >= 2 else None
    if any(tower in parent for tower in ("vision", "visual", "audio")):
        return None
    if own == "o_proj":
        size = layer.model_size("v_head_dim") or layer.model_size("head_dim")
        heads = layer.model_size("num_attention_heads")
        return heads * size if heads and size else layer.model_size("hidden_size")
    return layer.model_size("hidden_size") if own in _AS_WIDE_AS_THE_MODEL else None


def _by_offsets(layer: Layer, schemes: list[Scheme]) -> Scheme | None:
    """The scheme whose codes are centred where the weights change their sign.

    The code of a weight of 0 is `-bias / scale`. MLX gives code 0 to a group's weight of the
    largest size, so in a group with both signs that code lies in the upper half of the range.
    """
    scales = layer.parts[".scales"]
    biases = layer.take(".biases", FLOATS, *scales.shape)
    step = max(1, scales.size // _SAMPLE)
    scales, biases = (factors.ravel()[::step].astype(float) for factors in (scales, biases))
    is_usable = np.isfinite(scales) & np.isfinite(biases) & (scales != 0)
    zeros = -biases[is_usable] / scales[is_usable]
    for scheme in schemes:
        top = 2**scheme.bits - 1
        if np.count_nonzero((top // 2 <= zeros) & (zeros <= top)) > len(scales) / 2:
            return scheme
    return None
