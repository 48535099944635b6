"""Joins the headers of all the parts of a split GGUF file."""

import re
from pathlib import Path
from typing import Any

from jax_gemv._weights.checkpoints.errors import field, within
from jax_gemv._weights.checkpoints.gguf.header import Header, Tensor, read_header


def read(path: Path) -> Header:
    """Any part leads to the others, by its name. The first has the model's metadata."""
    header = read_header(path)
    if (count := field(header.metadata, "split.count", int, 1)) <= 1:
        return header
    ending = f"-of-{count:05}.gguf"
    named = re.fullmatch(rf"(.*)-\d{{5}}{re.escape(ending)}", path.name)
    if not named:
        raise ValueError(
            f"it is one of {count} parts, which are found by their names. They must be like "
            f"model-00001{ending}."
        )
    tensors: dict[str, Tensor] = {}
    metadata: dict[str, Any] = {}
    for number in range(count):
        name = f"{named[1]}-{number + 1:05}{ending}"
        with within(f"part {name}"):
            part = read_header(path.with_name(name))
            claimed = field(part.metadata, "split.no", int) + 1, part.metadata.get("split.count")
            if claimed != (number + 1, count):
                raise ValueError(f"its header says that it is part {claimed[0]} of {claimed[1]}.")
            if twice := tensors.keys() & part.tensors.keys():
                raise ValueError(f"tensor {min(twice)!r} is in an earlier part too.")
        tensors |= part.tensors
        metadata = metadata or part.metadata
    expected = field(metadata, "split.tensors.count", int, len(tensors))
    if len(tensors) != expected:
        raise ValueError(f"its parts have {len(tensors)} tensors, but should have {expected}.")
    return Header(metadata, tensors)
