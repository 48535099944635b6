"""`load`: the arrays and quantized matrices of a GGUF file, a safetensors file or a folder."""

import os
import sys
from pathlib import Path
from typing import Any

from jax_gemv._weights.checkpoints import names, safetensors_file, saved
from jax_gemv._weights.checkpoints.checkpoint import Checkpoint
from jax_gemv._weights.checkpoints.contents import Contents
from jax_gemv._weights.checkpoints.errors import first_bytes, within
from jax_gemv._weights.checkpoints.gguf import reader as gguf
from jax_gemv._weights.checkpoints.gguf.header import MAGIC
from jax_gemv._weights.checkpoints.hugging_face import folder

_QUIET_SECONDS = 1


def load(path: str | os.PathLike[str], *, like: Any = None) -> Any:
    """Reads a checkpoint's layers as its writer meant them. docs/checkpoints.md has the kinds.

    Args:
        path: A GGUF file or any part of a split one, a safetensors file, or a Hugging Face folder.
        like: A pytree whose key paths, joined by dots, are the checkpoint's names. Its leaves may
            be `jax.ShapeDtypeStruct`s. A quantized matrix may take the place of an array of its
            shape, and an array keeps the file's precision. Any other difference raises.

    Returns:
        A pytree with the structure of `like`. Without one, a dict from the checkpoint's names to
        arrays and `QuantizedMatrix`es, with the file's metadata or the folder's config as
        `.metadata`. A quantized matrix from another library is `(..., out, in)`, and the parts of
        a packed layer become one entry, `<layer>.weight`.

    Raises:
        ValueError: For a file that is missing, damaged or of an unknown kind, and for a key or a
            tensor that changes a layer in a way that no matrix can hold.

    Example:
        >>> weights = jax_gemv.load("model.gguf")
        >>> weights["w"]
        QuantizedMatrix(int4[8,64], group_size=32, axis=-1, 288 B)
        >>> weights.metadata["general.architecture"]
        'llama'
    """
    with within(f"Can't load {os.fspath(path)}"):
        contents = _open(Path(path))
        if like is None:
            return _read(contents)
        names.check_names(like, set(contents.entries))
        return names.restore(like, _read(contents))


def _open(path: Path) -> Contents:
    """A file is known by its first bytes, since a cache may have renamed it."""
    if path.is_dir():
        return folder.read(path)
    if first_bytes(path).startswith(MAGIC):
        return gguf.read(path)
    tensors, metadata = safetensors_file.read(path)
    if saved.KEY in metadata:
        return saved.read(tensors, metadata)
    return Contents(folder.entries_of_one_file(path, tensors), metadata)


def _shared(value: Any) -> Any:
    """Two loads of a file then share each token, so `jit` compares them by their addresses."""
    if not isinstance(value, list):
        return value
    return [sys.intern(item) if type(item) is str else item for item in value]


def _read(contents: Contents) -> Checkpoint:
    from tqdm import tqdm

    checkpoint = Checkpoint(metadata={k: _shared(v) for k, v in contents.metadata.items()})
    total = sum(entry.nbytes for entry in contents.entries.values())
    # `disable=None` shows the bar only on a terminal.
    with tqdm(
        total=total, unit="B", unit_scale=True, delay=_QUIET_SECONDS, leave=False, disable=None
    ) as bar:
        for name, entry in contents.entries.items():
            with within(f"tensor {name!r}"):
                checkpoint[name] = entry.read()
            bar.update(entry.nbytes)
    return checkpoint
