"""Checks that a quantized matrix's leaves still fit its format, which `jax.tree.map` may undo."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_gemv._weights.codes import Leaves
from jax_gemv._weights.formats import BLOCK, Format
from jax_gemv._weights.padding import Padding
from jax_gemv._weights.pieces import pieces

_FIX = (
    "Leave a QuantizedMatrix's integer leaves as they are in jax.tree.map, and restore leaves only "
    "into a matrix of their own format and group size."
)


def _check_types(leaves: Leaves, format: Format) -> None:
    kinds = {
        "codes": np.uint8,
        "scales": np.uint8 if format.exponent_scales else jnp.floating,
        "offsets": jnp.floating if format.has_offsets else None,
        "high_bits": np.uint8 if format.packing.high_bits else None,
        "subscales": np.uint8 if format.subscales else None,
        "permutation": None if leaves.permutation is None else np.int32,
    }
    for name, leaf in leaves._asdict().items():
        kind: Any = kinds[name]
        if kind is None and leaf is None:
            continue
        if kind is None or not hasattr(leaf, "dtype") or not jnp.issubdtype(leaf.dtype, kind):
            wanted = "None" if kind is None else kind.__name__
            found = getattr(leaf, "dtype", type(leaf).__name__)
            raise TypeError(
                f"The {name} of a {format.name} matrix must be {wanted}, not {found}. {_FIX}"
            )


def _expected_shapes(leaves: Leaves, format: Format, padding: int) -> dict[str, tuple[int, ...]]:
    *rows, packed = leaves.codes.shape
    length = format.weights_in(packed)
    groups = length // format.span if format.span and length else leaves.scales.shape[-1]
    subscales = length // (format.group_size or BLOCK) * (2 if format.has_offsets else 1)
    return {
        "scales": (*rows, groups),
        "offsets": (*rows, groups),
        "high_bits": (*rows, length * format.packing.high_bits // 8),
        "subscales": (*rows, subscales),
        "permutation": (*rows[:-1], 1, length - padding),
    }


def _check_whole_rows(leaves: Leaves, format: Format, padding: int) -> None:
    length = format.weights_in(leaves.codes.shape[-1])
    if isinstance(padding, Padding) and isinstance(length, int) and length != padding.stored:
        why = "end in padding" if leaves.permutation is None else "are scattered by act-order"
        raise ValueError(
            f"The rows of this {format.name} matrix {why}, so they can't be cut or joined, but its "
            f"codes have {length} of their {padding.stored} stored columns. Split it along another "
            "axis, or shard it by jax.device_put and multiply outside of shard_map."
        )


def _check_groups(format: Format, group_size: int | None, length: int, groups: int) -> None:
    if groups == 0 or length % (groups * (format.span or BLOCK)) != 0:
        raise ValueError(
            f"{groups} scales don't split a row of {length} {format.name} codes into multiples "
            f"of {format.span or BLOCK}. Slice and shard a matrix only between its groups."
        )
    if format.group_size is not None:
        return  # Its name fixes the shapes, which are checked.
    if group_size is None:
        fits = groups == 1
    else:  # Any part of one group may keep that group's scale.
        fits = length == groups * group_size or (groups == 1 and length < group_size)
    if not fits:
        raise ValueError(
            f"A row of {length} {format.name} codes has {groups} scales, which contradicts "
            f"group_size={group_size}. Slice and shard the codes and the scales alike, and restore "
            "leaves only into a matrix of their own group size."
        )


def check_leaves(leaves: Leaves, format: Format, group_size: int | None, padding: int) -> None:
    """Only types and shapes are checked, so it works while tracing."""
    _check_types(leaves, format)
    shape, scales = leaves.codes.shape, leaves.scales.shape
    if len(shape) < 2 or len(scales) < 2:
        raise ValueError(
            f"The leaves of a {format.name} matrix need rows and columns, but its codes have shape "
            f"{shape} and its scales {scales}. Map or index only over the axes of a stack."
        )
    _check_whole_rows(leaves, format, padding)
    for name, expected in _expected_shapes(leaves, format, padding).items():
        if (leaf := getattr(leaves, name)) is not None and leaf.shape != expected:
            raise ValueError(
                f"The {name} of a {format.name} matrix have shape {leaf.shape}, but codes of shape "
                f"{shape} need {expected}. {_FIX}"
            )
    if (length := format.weights_in(shape[-1])) != 0:
        _check_groups(format, group_size, length, scales[-1])


def leaf_that_is_not_finite(leaves: Leaves, format: Format) -> str | None:
    """The name of one of these NumPy leaves that holds NaN or infinity, if any does."""
    types = {
        "codes": format.packing.name if format.packing.low_bits == 8 else None,
        "subscales": format.subscales,
        "scales": "float8_e8m0fnu" if format.exponent_scales else leaves.scales.dtype,
        "offsets": leaves.offsets.dtype if format.has_offsets else None,
    }
    for name, kind in types.items():
        if kind is not None and jnp.issubdtype(jnp.dtype(kind), jnp.floating):
            values = getattr(leaves, name).view(kind).reshape(-1)
            if not all(_is_finite(piece) for _, piece in pieces(values, 0)):
                return name
    return None


def _is_finite(values: np.ndarray) -> bool:
    """By the bits, since NumPy is slow on narrow floats."""
    unsigned, info = f"u{values.itemsize}", jnp.finfo(values.dtype)
    magnitudes = values.view(unsigned) & 2 ** (info.nexp + info.nmant) - 1
    return bool(magnitudes.max(initial=0) <= np.asarray(info.max, values.dtype).view(unsigned))
