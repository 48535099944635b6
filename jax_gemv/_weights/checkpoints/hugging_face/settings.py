"""Finds how the layers of a Hugging Face folder are quantized, and refuses what changes them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jax_gemv._weights.checkpoints.errors import field, json_file, within
from jax_gemv._weights.checkpoints.hugging_face.leftovers import changes_layers

Settings = dict[str, Any]

CONFIGS = ("config.json", "params.json")
"""The second is Mistral's."""
# Before config.json described the quantization, each method had a file of its own.
_OWN_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "quantization_config.json": None,
}
_MODELOPT = "hf_quant_config.json"
_ROTATES = "rotates the inputs of layers"
_REFUSED = {
    "rotation": _ROTATES,
    "rotation_config": _ROTATES,
    "hadamard_config": _ROTATES,
    "spinquant_config": _ROTATES,
    "adapter": "adds a low-rank adapter to layers",
}
"""GPTQModel's and AutoRound's keys."""
_FUSED = ("weight_input", "weight_output")
"""The locations of those of compressed-tensors' transforms that the weights already hold."""


def find(folder: Path) -> Settings:
    """The method's settings, with its name as "quant_method". Empty if there is no method."""
    settings: Settings = {}
    for name in CONFIGS:
        config = {} if settings else json_file(folder / name)
        with within(name):
            _check_modules(config)
            settings = settings or _in_config(config)
    if str(settings.get("quant_method", "modelopt")).startswith("modelopt"):
        own = json_file(folder / _MODELOPT)
        if own or "quant_algo" in settings or "quant_method" in settings:
            with within(_MODELOPT):
                own = field(own, "quantization", dict, {})
            settings = settings | own | {"quant_method": "modelopt"}
    for name, method in _OWN_FILES.items():
        if own := json_file(folder / name):
            own = {"quant_method": method or settings.get("quant_method")} | own
            # The method's own loader reads this file, which may say more than config.json.
            if not settings or own["quant_method"] == settings.get("quant_method"):
                settings = own | {k: v for k, v in settings.items() if v is not None}
    with within("its quantization config"):
        _check_layers_are_plain(settings)
    return settings


def _in_config(config: dict[str, Any]) -> Settings:
    """At its top, or else in the config of a part of the model, such as "text_config"."""
    if settings := _at_top(config):
        return settings
    found = dict(_in_parts(config))
    first, *others = found or [""]
    for other in others:
        if found[other] != found[first]:
            raise ValueError(
                f"{first!r} and {other!r} are quantized in different ways, which isn't supported."
            )
    return found.get(first, {})


def _in_parts(config: dict[str, Any]) -> Iterator[tuple[str, Settings]]:
    for key, part in config.items():
        if isinstance(part, dict) and (settings := _in_config(part)):
            yield key, settings


def _at_top(config: dict[str, Any]) -> Settings:
    short = config.get("quantization")
    short = short if isinstance(short, dict) else {}
    if "bits" in short:
        return {"quant_method": "mlx"} | short  # MLX names no method.
    for key in "quantization_config", "compression_config":
        if settings := field(config, key, dict, None):
            return settings
    if "qformat_weight" in short:
        return _mistral(short)
    return short if "quant_method" in short else {}


def _mistral(settings: Settings) -> Settings:
    if (kind := settings["qformat_weight"]) != "fp8_e4m3":
        raise ValueError(f"'qformat_weight' is {kind!r}, but only 'fp8_e4m3' is supported.")
    block = None
    if settings.get("qscheme_weight") == "BLOCK":
        block = [field(settings, key, int) for key in ("block_size_out", "block_size_in")]
    return {"quant_method": "fp8", "weight_block_size": block}


def _check_modules(config: dict[str, Any]) -> None:
    """Prism's MLX models list each rotated layer with the size of its Hadamard blocks."""
    modules = config.get("modules")
    for module in modules if isinstance(modules, list) else ():
        if isinstance(module, dict) and "path" in module and module.get("block"):
            raise changes_layers(f"'block' of {module['path']!r} in 'modules'", _ROTATES)


def _check_layers_are_plain(settings: Settings) -> None:
    dynamic = settings.get("dynamic")
    overrides = dynamic.values() if isinstance(dynamic, dict) else ()
    for part in settings, *(override for override in overrides if isinstance(override, dict)):
        for key, how in _REFUSED.items():
            if part.get(key):
                raise changes_layers(repr(key), how)
    with within("'transform_config'"):
        groups = field(field(settings, "transform_config", dict, {}), "config_groups", dict, {})
        for name in groups:
            for use in field(field(groups, name, dict), "apply", list, []):
                location = use.get("location") if isinstance(use, dict) else use
                if location not in _FUSED:
                    what = f"the location {location!r} of {name!r}"
                    raise changes_layers(what, "transforms the activations around layers")
