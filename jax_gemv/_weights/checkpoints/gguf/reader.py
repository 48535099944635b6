"""Reads a GGUF file, or all the parts of a split one."""

import functools
from pathlib import Path

from jax_gemv._weights.checkpoints.contents import Contents, Entry
from jax_gemv._weights.checkpoints.errors import within
from jax_gemv._weights.checkpoints.gguf import layers, parts
from jax_gemv._weights.checkpoints.gguf.tensor import check_type, read_tensor


def read(path: Path) -> Contents:
    header = parts.read(path)
    for name, tensor in header.tensors.items():
        with within(f"tensor {name!r}"):
            check_type(tensor.kind)
    tensors = dict(header.tensors)
    # A factor is folded into its weight and loses its name, so that nobody applies it twice.
    factors = {name: tensors.pop(factor) for name, factor in layers.factors(header).items()}
    entries = {
        name: Entry(functools.partial(read_tensor, tensor, factors.get(name)), tensor.data.nbytes)
        for name, tensor in tensors.items()
    }
    return Contents(entries, header.metadata)
