"""Maps the tensors of one safetensors file.

The `safetensors` package checks the file. Its bytes are then mapped here, since the package can't
hand FP8 to NumPy, and copies each tensor whole.
"""

import functools
import math
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_gemv._weights.checkpoints import host
from jax_gemv._weights.checkpoints.contents import Entry
from jax_gemv._weights.checkpoints.errors import (
    cut_short,
    field,
    first_bytes,
    json_object,
    sizes,
    within,
)

Tensors = dict[str, np.ndarray]

METADATA = "__metadata__"
DTYPES = {
    "BOOL": np.dtype(bool),
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BF16": np.dtype(jnp.bfloat16),
    "C64": np.dtype(np.complex64),
    "F8_E4M3": np.dtype(jnp.float8_e4m3fn),
    "F8_E5M2": np.dtype(jnp.float8_e5m2),
    "F8_E8M0": np.dtype(jnp.float8_e8m0fnu),
    "F8_E4M3FNUZ": np.dtype(jnp.float8_e4m3fnuz),
    "F8_E5M2FNUZ": np.dtype(jnp.float8_e5m2fnuz),
}
_MAX_HEADER = 100_000_000  # The format's own limit.


def _header(path: Path) -> tuple[dict[str, Any], np.ndarray, int]:
    """The header, the mapped file, and the byte at which the header ends."""
    start = first_bytes(path)
    if start.startswith((b"PK\3\4", b"\x80\2")) and start[8:9] != b"{":
        raise ValueError("it is a zip or a pickle, which can run code. Get it as safetensors.")
    if start[8:9] not in (b"{", b""):
        raise ValueError(f"it is neither GGUF nor safetensors: it starts with {start[:16]!r}.")
    data = np.asarray(np.memmap(path, mode="r"))
    end = 8 + int.from_bytes(start[:8], "little")
    if end > len(data):
        raise cut_short("the header", end, len(data))
    with within("the header"):
        if end > _MAX_HEADER:
            raise ValueError(f"its {end} bytes are more than safetensors allows.")
        return json_object(data[8:end].tobytes()), data, end


def metadata_of(path: Path) -> dict[str, Any]:
    """From the header alone, so the tensors may be damaged."""
    return field(_header(path)[0], METADATA, dict, {})


def read(path: Path) -> tuple[Tensors, dict[str, str]]:
    """Read-only views of the file, and its metadata."""
    import safetensors

    header, data, end = _header(path)
    tensors = {}
    for name in [name for name in header if name != METADATA]:
        with within(f"tensor {name!r}"):
            tensors[name] = _view(data, end, field(header, name, dict))
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return tensors, file.metadata() or {}
    except safetensors.SafetensorError as error:
        raise ValueError(f"{error}.") from None


def _view(data: np.ndarray, start: int, record: dict[str, Any]) -> np.ndarray:
    kind, shape = field(record, "dtype", str), sizes(record, "shape")
    if kind not in DTYPES:
        raise ValueError(f"its type, {kind}, isn't supported. These are: {', '.join(DTYPES)}.")
    begin, end = (start + offset for offset in sizes(record, "data_offsets", 2))
    if end > len(data):
        raise cut_short("it", end, len(data))
    if end - begin != math.prod(shape) * DTYPES[kind].itemsize:
        raise ValueError(f"{kind} of shape {shape} doesn't take the {end - begin} bytes it has.")
    return data[begin:end].view(DTYPES[kind]).reshape(shape)


def entries(tensors: Tensors) -> dict[str, Entry]:
    """Each tensor as the array that it is."""
    return {
        name: Entry(functools.partial(host.array, tensor), tensor.nbytes)
        for name, tensor in tensors.items()
    }
