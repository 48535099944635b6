"""The methods by which the layers of a Hugging Face folder are quantized, one to a module.

Each module has `PARTS`, the endings of the names of a layer's tensors; `layer_of(name, tensor)`,
the layer that a tensor shows to be quantized; and `reader(settings)`, which checks the config and
returns a function from a `Layer` to its matrix. A module may also have `check_others(tensors)`, for
the tensors that belong to no layer.
"""

import functools
from typing import Any

from jax_gemv._weights.checkpoints import safetensors_file
from jax_gemv._weights.checkpoints.contents import Entry
from jax_gemv._weights.checkpoints.errors import field, within
from jax_gemv._weights.checkpoints.hugging_face import leftovers
from jax_gemv._weights.checkpoints.methods import (
    autoround,
    awq,
    bitsandbytes,
    compressed_tensors,
    fp8,
    gptq,
    mlx,
    modelopt,
    mxfp4,
)
from jax_gemv._weights.checkpoints.methods.layer import Layer
from jax_gemv._weights.checkpoints.safetensors_file import Tensors

_METHODS: dict[str, Any] = {
    "gptq": gptq,
    "awq": awq,
    "compressed-tensors": compressed_tensors,
    "fp8": fp8,
    "mxfp4": mxfp4,
    "mlx": mlx,
    "modelopt": modelopt,
    "bitsandbytes": bitsandbytes,
    "auto-round": autoround,
}


def entries(tensors: Tensors, settings: dict[str, Any], config: dict[str, Any]) -> dict[str, Entry]:
    """The parts of each quantized layer become one entry, and other tensors stay as they are."""
    if not settings:
        leftovers.check_no_codes(
            tensors,
            "no config.json beside it says how to read them. Download that too. To get the raw "
            "tensors, use the safetensors package.",
        )
        return safetensors_file.entries(tensors)
    with within("its quantization config"):
        name = field(settings, "quant_method", str)
        if (method := _METHODS.get(name.lower())) is None:
            raise ValueError(f"the method {name!r} is unknown. These are: {', '.join(_METHODS)}.")
        read = method.reader(settings)
    rest, layers = dict(tensors), {}
    for layer in dict.fromkeys(method.layer_of(*item) for item in tensors.items()):
        if layer is not None:
            parts = {end: rest.pop(layer + end) for end in method.PARTS if layer + end in rest}
            layers[layer] = Layer(layer, parts, tensors, config)
    found = {
        f"{layer.name}.weight": Entry(
            functools.partial(read, layer), sum(part.nbytes for part in layer.parts.values())
        )
        for layer in layers.values()
    }
    if twice := found.keys() & rest.keys():
        raise ValueError(f"tensor {min(twice)!r} is there both as an array and packed.")
    if hasattr(method, "check_others"):
        method.check_others(rest)
    _check_neighbours(rest, layers)
    leftovers.check_no_codes(rest, f"the config's method, {name!r}, has no such layers.")
    return dict(sorted((safetensors_file.entries(rest) | found).items()))


def _check_neighbours(rest: Tensors, layers: dict[str, Layer]) -> None:
    """A module's tensors follow its name after a dot, and a bare parameter's after a `_` too."""
    for name in rest:
        for owner in filter(layers.__contains__, leftovers.owners(name, "._")):
            is_module = all(ending.startswith(".") for ending in layers[owner].parts)
            if name[len(owner)] == "." or not is_module:
                leftovers.check(name, f"{owner}.weight")
