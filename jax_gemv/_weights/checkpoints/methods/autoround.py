"""AutoRound's own format: GPTQ's or AWQ's tensors, under another config."""

import functools
from collections.abc import Callable
from typing import Any

from jax_gemv._weights.checkpoints.bits import in_order
from jax_gemv._weights.checkpoints.errors import field
from jax_gemv._weights.checkpoints.methods import awq, gptq
from jax_gemv._weights.checkpoints.methods.layer import FLOATS, Layer, count

PARTS, layer_of, check_others = gptq.PARTS, gptq.layer_of, awq.check_others
_BITS = (2, 3, 4, 8)
_PACKINGS: dict[str, Any] = {
    "auto_round:auto_gptq": gptq.plus_one,
    "auto_round:gptq": gptq.plus_one,
    "auto_round:gptqmodel": in_order,
    "auto_round": in_order,
    "auto_round:auto_awq": None,
    "auto_round:awq": None,
}
"""How each reads GPTQ's zero points, or None for AWQ's layout."""


def reader(settings: dict[str, Any]) -> Callable[[Layer], Any]:
    packing = field(settings, "packing_format", str)
    if packing not in _PACKINGS:
        raise ValueError(
            f"AutoRound's packing {packing!r} isn't supported. These are: {', '.join(_PACKINGS)}."
        )
    # Its keys are names or patterns. No pattern from a file is run, so a layer's shapes pick.
    extra = field(settings, "extra_config", dict, {})
    schemes = {name: settings | field(extra, name, dict) for name in extra}
    return functools.partial(_read, _PACKINGS[packing], settings, schemes)


def _read(zero_points: Any, usual: dict[str, Any], schemes: dict[str, Any], layer: Layer) -> Any:
    groups, outputs = layer.take(".scales", FLOATS, None, None).shape
    words = layer.take(".qzeros", ("int32",), None, None).shape[1]
    height = len(layer.take(".qweight", ("int32",), None, None))
    fitting = set()
    for scheme in [schemes[layer.name]] if layer.name in schemes else [usual, *schemes.values()]:
        bits, is_awq = field(scheme, "bits", int), zero_points is None
        has_integers = "int" in field(scheme, "data_type", str, "int")
        if not has_integers or bits not in ((4,) if is_awq else _BITS):
            continue
        length, size = height if is_awq else height * 32 // bits, gptq.group_size(scheme)
        size = length if size == -1 else min(size, length)
        if (count(outputs * bits, 32), count(length, size)) == (words, groups):
            fitting.add((bits, size))
    if len(fitting) != 1:
        raise ValueError(
            f"its shapes fit {len(fitting)} of the config's schemes for integers of 2, 3, 4 or 8 "
            f"bits. Add {layer.name!r} with its 'bits' and 'group_size' to 'extra_config'."
        )
    ((bits, size),) = fitting
    return gptq.read([bits], size, zero_points, layer) if zero_points else awq.read(size, layer)
