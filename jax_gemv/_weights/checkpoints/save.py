"""`save`: a pytree of arrays and quantized matrices, as one safetensors file."""

import os
from pathlib import Path
from typing import Any

from jax_gemv._util import atomic
from jax_gemv._weights.checkpoints import names, safetensors_file, saved
from jax_gemv._weights.checkpoints.checkpoint import Checkpoint
from jax_gemv._weights.checkpoints.errors import within
from jax_gemv._weights.checkpoints.hugging_face import folder


def save(path: str | os.PathLike[str], tree: Any) -> None:
    """Writes a pytree of arrays and `QuantizedMatrix`es to one safetensors file.

    The file describes itself, so `load` needs no template. It appears whole or not at all: if
    writing fails, an earlier file at `path` stays as it was. It replaces only a writable
    safetensors file, and never one that other programs could then no longer use.

    Args:
        path: The file to write. Its folder must exist.
        tree: Each entry is named by its key path, joined by dots, and two names that collide
            raise. If `tree` came from `load`, its `.metadata` is saved too.

    Example:
        >>> q = jax_gemv.quantize(jnp.ones((8, 64)), "int4", group_size=32)
        >>> jax_gemv.save("tiny.safetensors", {"layers": [{"w": q}]})
        >>> jax_gemv.load("tiny.safetensors")
        name        count  shape   format  size
        layers.0.w  1      8 × 64  int4    288 B
        1 entry, 288 B in all.
    """
    import safetensors.numpy

    with within(f"Can't save {os.fspath(path)}"):
        target = atomic.check_writable(path)
        entries = names.flatten(tree)[0]
        tensors, header = saved.describe(
            entries, tree.metadata if isinstance(tree, Checkpoint) else {}
        )
        _check_nothing_is_lost(Path(path), are_plain=tensors.keys() == entries.keys())
        try:
            with atomic.replacing(target) as draft:
                safetensors.numpy.save_file(tensors, draft, header)
        except safetensors.SafetensorError as error:
            raise ValueError(f"{error}.") from None


def _check_nothing_is_lost(path: Path, are_plain: bool) -> None:
    """`are_plain` says whether any reader of safetensors will find the new entries."""
    if path.suffix.lower() == ".gguf":
        raise ValueError("save writes safetensors, not GGUF. End the name in .safetensors.")
    if not path.exists() or path.stat().st_size == 0:
        return
    try:
        is_ours = saved.KEY in safetensors_file.metadata_of(path)
    except ValueError:
        raise _kept("it exists, and is no safetensors file") from None
    if is_ours:
        return
    if index := folder.index_with_shard(path):
        raise _kept(f"it is one of the shards in {index.name}")
    # In the hub's cache, several revisions of a model share the file behind a link.
    if path.is_symlink():
        raise _kept(f"it is a link to {path.resolve()}, which another program wrote")
    if not are_plain:
        raise _kept("another program wrote it, and only jax_gemv could read the new file")


def _kept(reason: str) -> ValueError:
    return ValueError(f"{reason}. Choose another name, or remove it first.")
