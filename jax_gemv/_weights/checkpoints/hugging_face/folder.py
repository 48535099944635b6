"""Reads a Hugging Face folder: its config, and its one safetensors file or its shards."""

import glob
import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from jax_gemv._weights.checkpoints import methods, safetensors_file, saved
from jax_gemv._weights.checkpoints.contents import Contents, Entry
from jax_gemv._weights.checkpoints.errors import field, json_file, within
from jax_gemv._weights.checkpoints.hugging_face import leftovers, settings
from jax_gemv._weights.checkpoints.safetensors_file import Tensors

INDEX = ".safetensors.index.json"
_WHOLE = "model.safetensors"
_ADAPTER_CONFIG, _ADAPTER = "adapter_config.json", "adapter_model.safetensors"
_SHARD = re.compile(r"-of-(?!0*1\.)\d+\.safetensors$")


def read(folder: Path) -> Contents:
    config = _config(folder)
    file = _weights(folder, field(config, "transformers_weights", str, None))
    if (folder / _ADAPTER_CONFIG).exists() and file.name != _ADAPTER:
        raise ValueError(
            f"{_ADAPTER_CONFIG} says that a PEFT adapter is added to the model's layers. Merge it "
            "with PEFT's merge_and_unload. If it is merged already, or you apply it yourself, move "
            "the adapter's files to a folder of their own."
        )
    if file.name.endswith(INDEX):
        tensors = _shards(file)
    else:
        with within(file.name):
            if _SHARD.search(file.name):
                raise ValueError("it is a shard, but model.safetensors.index.json is missing.")
            tensors, metadata = safetensors_file.read(file)
            if saved.KEY in metadata:
                contents = saved.read(tensors, metadata)
                return Contents(contents.entries, contents.metadata or config)
    return Contents(methods.entries(tensors, settings.find(folder), config), config)


def entries_of_one_file(path: Path, tensors: Tensors) -> dict[str, Entry]:
    """Its tensors as they are, unless some are codes that would pass for weights.

    The config beside the file then says how to read them.
    """
    has_codes = leftovers.raw_codes(tensors) is not None
    suspects = [name for name, tensor in tensors.items() if _may_lack_scales(name, tensor)]
    if has_codes or suspects:
        method = settings.find(path.parent)
        if method or has_codes:
            return methods.entries(tensors, method, _config(path.parent))
        if _SHARD.search(path.name):
            raise ValueError(
                f"tensor {suspects[0]!r} may hold codes whose scales lie in another shard. Pass "
                "the folder, with its config and all its shards."
            )
    return safetensors_file.entries(tensors)


def _may_lack_scales(name: str, tensor: np.ndarray) -> bool:
    """A layer's weight, or a stack of FP8 experts, whose scales may lie in another shard."""
    are_experts = tensor.ndim > 2 and tensor.dtype.name == "float8_e4m3fn" and "scale" not in name
    return are_experts or (name.endswith(".weight") and leftovers.may_be_codes(tensor))


def _config(folder: Path) -> dict[str, Any]:
    return next(filter(None, (json_file(folder / name) for name in settings.CONFIGS)), {})


def _weights(folder: Path, named: str | None) -> Path:
    """The index or the one file that Transformers would read. The config may have `named` it."""
    if named is not None:
        if not _is_beside(named):
            raise ValueError(f"'transformers_weights' is {named!r}, which isn't beside the config.")
        return folder / named
    whole = folder / _WHOLE
    if whole.exists() or whole.is_symlink():
        # An index is left over from an earlier save, unless the file is one of several in it.
        return index_with_shard(whole) or whole
    if file := _find(folder, INDEX) or _find(folder, ".safetensors"):
        return file
    others = sorted(file.name for file in folder.glob("*.gguf"))
    hint = f" Pass a GGUF file itself, such as {others[0]}." if others else ""
    raise ValueError(f"the folder has no .safetensors file.{hint}")


def index_with_shard(file: Path) -> Path | None:
    """The index beside this file that names it as one of several shards."""
    for index in sorted(file.parent.glob(f"[!.]*{INDEX}")):
        places = json_file(index).get("weight_map")
        shards = {Path(str(n)).name for n in places.values()} if isinstance(places, dict) else ()
        if file.name in shards and len(shards) > 1:
            return index
    return None


def _find(folder: Path, ending: str) -> Path | None:
    """The file with the usual name, or else the only one with this ending."""
    found = sorted(path.name for path in folder.glob(f"[!.]*{ending}"))
    if f"model{ending}" in found:
        return folder / f"model{ending}"
    if len(found) > 1:
        raise ValueError(
            f"the folder has {found[0]} and {found[1]}, but no model.safetensors.index.json to say "
            "which files make up the model. Download that too, or pass one file."
        )
    return folder / found[0] if found else None


def _is_beside(name: str) -> bool:
    """Only the name is checked: in the hub's cache, every file is a link out of its folder."""
    return bool(re.fullmatch(r"(\./)?(?!\.\.?$)[^/\\:\0]+", name))


def _only_set_of_shards(index: Path) -> list[str]:
    """Those beside a stale index, as MLX leaves one, if they are all the numbers of one set."""
    stem = index.name.removesuffix(INDEX)
    found = sorted(path.name for path in index.parent.glob(f"{glob.escape(stem)}-*.safetensors"))
    whole = [f"{stem}-{i + 1:05}-of-{len(found):05}.safetensors" for i in range(len(found))]
    return found if found == whole else []


def _shards(index: Path) -> Tensors:
    document = json_file(index)
    with within(index.name):
        places = field(document, "weight_map", dict)
        if not places:
            raise ValueError("its 'weight_map' is empty.")
        for name in places:
            if not _is_beside(field(places, name, str)):
                raise ValueError(
                    f"tensor {name!r} is said to be in {places[name]!r}, which is outside the "
                    "folder. A shard must lie beside its index."
                )
    files = list(dict.fromkeys(places.values()))
    if not any(os.path.lexists(index.parent / file) for file in files) and (
        others := _only_set_of_shards(index)
    ):
        places, files = {}, others
    shards = {}
    for file in files:
        with within(f"shard {file}"):
            shards[file] = safetensors_file.read(index.parent / file)[0]
    for name, file in places.items():
        if name not in shards[file]:
            raise ValueError(f"shard {file} lacks tensor {name!r}, which {index.name} puts there.")
    unlisted = {name: tensor for shard in shards.values() for name, tensor in shard.items()}
    return unlisted | {name: shards[file][name] for name, file in places.items()}
