"""What a GGUF file says of a layer outside of its weight: factors, and what can't be applied."""

import functools
import math
from pathlib import Path

from jax_gemv._weights.checkpoints.gguf import parts
from jax_gemv._weights.checkpoints.gguf.header import Header
from jax_gemv._weights.checkpoints.hugging_face import leftovers

FLOATS = {"F32": "f4", "F16": "f2", "BF16": "u2", "F64": "f8"}
DENSE = FLOATS | {"I8": "i1", "I16": "i2", "I32": "i4", "I64": "i8"}
"""How NumPy reads the types that aren't quantized. It can swap bf16's bytes only as integers."""


def factors(header: Header) -> dict[str, str]:
    """For each weight that has one, the name of the tensor that llama.cpp multiplies it by.

    That has one number, or one for each expert. Anything else that changes a layer raises.
    """
    if keys := [key for key in header.metadata if key.startswith("prism.hadamard.")]:
        raise leftovers.changes_layers(f"the key {keys[0]!r}", "rotates the inputs of layers")
    found = {}
    for name, tensor in header.tensors.items():
        layer, _, ending = name.rpartition(".")
        weight = header.tensors.get(f"{layer}.weight")
        if weight is None or weight is tensor or len(weight.shape) < 2:
            continue
        is_quantized = weight.kind not in DENSE
        # Outside of llama.cpp's blocks, a "scale" beside plain floats may be any parameter.
        may_have_factor = is_quantized or (weight.kind in FLOATS and layer.startswith("blk."))
        fits = math.prod(tensor.shape) == 1 or tensor.shape == weight.shape[:-2]
        if ending == "scale" and may_have_factor and fits and tensor.kind in FLOATS:
            found[weight.name] = name
        elif is_quantized:
            leftovers.check(name, weight.name)
    return found


def factors_in(path: Path) -> dict[str, str]:
    """Remembered for the last file, since `from_gguf` asks once for each of its tensors."""
    status = path.stat()
    return _factors_in(path, (status.st_ino, status.st_size, status.st_ctime_ns))


@functools.lru_cache(1)
def _factors_in(path: Path, version: tuple[int, ...]) -> dict[str, str]:
    return factors(parts.read(path))
