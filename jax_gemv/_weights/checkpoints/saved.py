"""The file that `save` writes, both ways. It is a stored format, laid out in docs/checkpoints.md.

An array that safetensors has a type for is a tensor under its own name. Any other entry has a
description in the metadata, which says how to make it from its tensors.
"""

import functools
import json
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_gemv._weights.checkpoints import host, safetensors_file
from jax_gemv._weights.checkpoints.contents import Contents, Entry
from jax_gemv._weights.checkpoints.errors import field, json_object, sizes, within
from jax_gemv._weights.checkpoints.names import ARRAYS, SCALARS, ties
from jax_gemv._weights.checkpoints.safetensors_file import DTYPES, METADATA, Tensors
from jax_gemv._weights.codes import Leaves
from jax_gemv._weights.formats import BLOCK, FLOATS, FORMATS, QUANTIZED, Format
from jax_gemv._weights.leaf_checks import leaf_that_is_not_finite
from jax_gemv._weights.quantized_matrix import QuantizedMatrix
from jax_gemv._weights.reshaped_matrix import ReshapedMatrix

KEY = "jax_gemv"
VERSION = 2

Description = dict[str, Any]
Parts = dict[str, np.ndarray]


def describe(entries: dict[str, Any], metadata: dict[str, Any]) -> tuple[Tensors, dict[str, str]]:
    """The tensors and the metadata of the safetensors file."""
    tensors: Tensors = {}
    descriptions, owners = {}, {METADATA: "safetensors' own metadata"}
    description: Description
    parts: Parts
    tied = ties(entries)
    for name, entry in entries.items():
        if name in tied:
            description, parts = {"kind": "tied", "to": tied[name]}, {}
        else:
            description, parts = _describe(name, entry)
        for part, array in parts.items():
            key = f"{name}.{part}" if part else name
            if key in owners:
                raise ValueError(f"{name!r} and {owners[key]} both need the name {key!r}.")
            tensors[key], owners[key] = array, repr(name)
        if description:
            descriptions[name] = description | {"parts": list(parts)}
    document = {"version": VERSION, "entries": descriptions, "metadata": metadata}
    return tensors, {KEY: json.dumps(document, separators=(",", ":"))}


def _describe(name: str, entry: Any) -> tuple[Description, Parts]:
    if isinstance(entry, ReshapedMatrix):
        description, leaves = _describe(name, entry.matrix)
        return description | {
            "kind": "reshaped",
            "sizes": entry.sizes,
            "order": entry.order,
        }, leaves
    if isinstance(entry, QuantizedMatrix):
        leaves = {k: _host(name, v) for k, v in entry._leaves()._asdict().items() if v is not None}
        if leaf := leaf_that_is_not_finite(Leaves(**leaves), FORMATS[entry.format]):
            raise ValueError(
                f"the {leaf} of {name!r} hold NaN or infinity. If it was made under jit, make it "
                "outside, where an error names the cause."
            )
        traits = {"format": entry.format, "group_size": entry.group_size, "axis": entry.axis}
        shown = {"shape": entry.shape, "dtype": entry.dtype.name}
        return {"kind": "quantized", **shown, **traits}, leaves
    if isinstance(entry, jax.Array) and jnp.issubdtype(entry.dtype, jax.dtypes.prng_key):
        description = {"kind": "key", "impl": str(jax.random.key_impl(entry))}
        return description, {"data": _host(name, jax.random.key_data(entry))}
    array = _host(name, entry)
    if array.dtype in DTYPES.values():
        return {}, {"": array}
    return {"kind": "raw", "dtype": array.dtype.name}, {"bytes": array[..., None].view(np.uint8)}


def _host(name: str, value: Any) -> np.ndarray:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name!r} is traced. Call save outside of jit and other transformations.")
    array = np.asarray(value, order="C") if isinstance(value, ARRAYS + SCALARS) else None
    if array is None or not (array.dtype == bool or jnp.issubdtype(array.dtype, jnp.number)):
        raise TypeError(
            f"save takes arrays of numbers and quantized matrices, but {name!r} is of type "
            f"{type(value).__name__ if array is None else array.dtype}. Replace it with None."
        )
    return array if array.dtype.isnative else host.copy(array)


def read(tensors: Tensors, metadata: dict[str, str]) -> Contents:
    with within("its description"):
        document = json_object(metadata[KEY])
        version = field(document, "version", int)
        if not 1 <= version <= VERSION:
            raise ValueError(
                f"it has version {version}, and this jax_gemv reads up to {VERSION}. Upgrade it."
            )
        descriptions = field(document, "entries", dict)
    rest, entries, tied = dict(tensors), {}, {}
    for name in descriptions:
        with within(f"tensor {name!r}"):
            description = field(descriptions, name, dict)
            if (kind := field(description, "kind", str)) == "tied":
                tied[name] = field(description, "to", str)
                continue
            if kind not in _READERS:
                raise ValueError(f"its kind, {kind!r}, is unknown. Upgrade jax_gemv.")
            parts = {}
            for part in map(str, field(description, "parts", list)):
                if f"{name}.{part}" not in rest:
                    raise ValueError(f"its part {part!r} is missing.")
                parts[part] = rest.pop(f"{name}.{part}")
        size = sum(part.nbytes for part in parts.values())
        description = description | {"version": version}
        entries[name] = Entry(functools.partial(_read, kind, description, parts), size)
    if missing := {name for name, first in tied.items() if first not in entries}:
        raise ValueError(f"tensor {min(missing)!r} is tied to no matrix of the file.")
    for first in set(tied.values()):
        entries[first] = entries[first]._replace(read=functools.cache(entries[first].read))
    entries |= {name: entries[first]._replace(nbytes=0) for name, first in tied.items()}
    if twice := entries.keys() & rest.keys():
        raise ValueError(f"tensor {min(twice)!r} is both an array and something else.")
    entries |= safetensors_file.entries(rest)
    return Contents(dict(sorted(entries.items())), field(document, "metadata", dict, {}))


def _read(kind: str, description: Description, parts: Parts) -> Any:
    try:
        return _READERS[kind](description, **parts)
    except TypeError as error:
        raise ValueError(f"its parts don't fit its description: {error}") from None


def _quantized(description: Description, **parts: np.ndarray) -> QuantizedMatrix:
    name, shape = field(description, "format", str), sizes(description, "shape")
    axis, group_size = field(description, "axis", int), field(description, "group_size", int, None)
    if name not in QUANTIZED:
        raise ValueError(f"its format, {name!r}, is unknown. Upgrade jax_gemv.")
    leaves, format = Leaves(**parts), FORMATS[name]
    if axis not in (-1, -2) or min(len(shape), leaves.codes.ndim) < 2 or (group_size or 0) < 0:
        raise ValueError(f"no matrix has shape {shape}, axis {axis} and group size {group_size}.")
    if format.group_size not in (None, group_size):
        raise ValueError(f"its group size is {group_size}, but {name} has {format.group_size}.")
    if (dtype := field(description, "dtype", str, "float32")) not in FLOATS:
        raise ValueError(f"its dtype is {dtype!r}, but must be one of: {', '.join(FLOATS)}.")
    unit = max(group_size or BLOCK, format.span or BLOCK)
    if description["version"] == 1:
        group_size = _group_size_of_version_1(leaves, format, group_size)
    owned = jax.tree.map(host.array, leaves)
    matrix = QuantizedMatrix._from_leaves(owned, format, group_size, shape[axis], axis)
    if matrix.shape != shape or not 0 <= matrix._padding < unit:
        raise ValueError(f"codes of shape {leaves.codes.shape} don't make a matrix of {shape}.")
    order = leaves.permutation
    if order is not None and (np.sort(order) != np.arange(shape[axis])).any():
        raise ValueError("its permutation doesn't name each column once.")
    # Version 1 was written unchecked, so there a NaN is what was saved.
    if description["version"] > 1 and (leaf := leaf_that_is_not_finite(leaves, format)):
        raise ValueError(f"its {leaf} hold NaN or infinity. The file may be damaged.")
    return matrix._standing_for(dtype)


def _group_size_of_version_1(leaves: Leaves, format: Format, stated: int | None) -> int | None:
    """There, `group_size` may contradict the scales, which are what the weights went by."""
    length, groups = format.weights_in(leaves.codes.shape[-1]), leaves.scales.shape[-1:]
    if groups > (1,):
        return length // groups[0]
    return stated if (stated or 0) >= length else None


def _reshaped(description: Description, **parts: np.ndarray) -> ReshapedMatrix:
    matrix = _quantized(description, **parts)
    unfolded, order = sizes(description, "sizes"), sizes(description, "order")
    is_order = sorted(order) == list(range(len(unfolded)))
    if not is_order or math.prod(unfolded) != math.prod(matrix.shape[-2:]):
        raise ValueError(f"{matrix} can't be reshaped to {unfolded} and transposed by {order}.")
    return ReshapedMatrix(matrix, unfolded, order)


def _key(description: Description, data: np.ndarray) -> jax.Array:
    return jax.random.wrap_key_data(host.array(data), impl=field(description, "impl", str))


def _raw(description: Description, bytes: np.ndarray) -> Any:
    dtype = np.dtype(field(description, "dtype", str))
    if not jnp.issubdtype(dtype, jnp.number) or bytes.shape[-1:] != (dtype.itemsize,):
        raise ValueError(f"bytes of shape {bytes.shape} don't make an array of {dtype}.")
    return host.array(bytes.view(dtype).squeeze(-1))


_READERS: dict[str, Callable[..., Any]] = {
    "quantized": _quantized,
    "reshaped": _reshaped,
    "key": _key,
    "raw": _raw,
}
