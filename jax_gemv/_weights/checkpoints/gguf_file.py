"""Reads a GGUF file, or all the parts of a split one."""

import functools
from pathlib import Path

from jax_gemv._weights.checkpoints import gguf_layers, gguf_split, gguf_tensor
from jax_gemv._weights.checkpoints.contents import Contents, Entry
from jax_gemv._weights.checkpoints.errors import within


def read(path: Path) -> Contents:
    header = gguf_split.read(path)
    for name, tensor in header.tensors.items():
        with within(f"tensor {name!r}"):
            gguf_tensor.check_type(tensor.kind)
    tensors = dict(header.tensors)
    # A factor is folded into its weight and loses its name, so that nobody applies it twice.
    factors = {name: tensors.pop(factor) for name, factor in gguf_layers.factors(header).items()}
    entries = {
        name: Entry(
            functools.partial(gguf_tensor.read, tensor, factors.get(name)), tensor.data.nbytes
        )
        for name, tensor in tensors.items()
    }
    return Contents(entries, header.metadata)
