"""Names for the entries of a pytree, and the way back from names to a tree like a given one."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_gemv._weights.checkpoints.checkpoint import Checkpoint
from jax_gemv._weights.quantized_matrix import QuantizedMatrix
from jax_gemv._weights.reshaped_matrix import ReshapedMatrix

SCALARS = (bool, int, float, complex)
ARRAYS = (jax.Array, np.ndarray, np.generic)
_QUANTIZED = (QuantizedMatrix, ReshapedMatrix)
_KINDS = (jnp.floating, jnp.complexfloating, jnp.integer, jax.dtypes.prng_key)
"""An array may have another width than its place in `like`, but not another kind."""


def flatten(tree: Any) -> tuple[dict[str, Any], Any]:
    """Arrays and quantized matrices, by their key paths joined with dots; and the structure."""
    pairs, structure = jax.tree.flatten_with_path(tree, lambda node: isinstance(node, _QUANTIZED))
    entries: dict[str, Any] = {}
    paths: dict[str, Any] = {}
    for path, entry in pairs:
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        if name in entries:
            first, second = map(jax.tree_util.keystr, (paths[name], path))
            raise ValueError(f"{first} and {second} both get the name {name!r}. Rename one.")
        entries[name], paths[name] = entry, path
    return entries, structure


def ties(entries: dict[str, Any]) -> dict[str, str]:
    """For each quantized matrix that an earlier entry holds too, that entry's name."""
    firsts: dict[Any, str] = {}
    tied = {}
    for name, entry in entries.items():
        if isinstance(entry, _QUANTIZED):
            leaves, structure = jax.tree.flatten(entry)
            if (first := firsts.setdefault((structure, *map(id, leaves)), name)) != name:
                tied[name] = first
    return tied


def check_names(like: Any, found: set[str]) -> None:
    """Before anything is read. A leaf that isn't an array needs no entry."""
    wanted = flatten(like)[0]
    missing = {name for name, leaf in wanted.items() if hasattr(leaf, "shape")} - found
    faults = [
        f"{owner} has {_some(names)}, which {other} lacks."
        for owner, names, other in (
            ("`like`", missing, "the file"),
            ("the file", found - wanted.keys(), "`like`"),
        )
        if names
    ]
    if faults:
        raise ValueError(f"{' And '.join(faults)} Without `like`, load returns the file's names.")


def _some(names: set[str]) -> str:
    return repr(min(names)) + (f" and {len(names) - 1} more" if len(names) > 1 else "")


def restore(like: Any, checkpoint: Checkpoint) -> Any:
    wanted, structure = flatten(like)
    found = {name: checkpoint.get(name) for name in wanted}
    for name in _untied(wanted, found) | _untied(found, wanted):
        if isinstance(wanted[name], _QUANTIZED):
            wanted[name] = jax.ShapeDtypeStruct(wanted[name].shape, wanted[name].dtype)
    entries = [
        _fitted(name, checkpoint[name], leaf) if name in checkpoint else leaf
        for name, leaf in wanted.items()
    ]
    tree = structure.unflatten(entries)
    return Checkpoint(tree, checkpoint.metadata) if isinstance(tree, Checkpoint) else tree


def _untied(one: dict[str, Any], other: dict[str, Any]) -> set[str]:
    """The places that share a matrix in one tree, and differ from each other in the other.

    `quantize_model` gives a tie one format, and the same places without the tie one each. Under
    `jax.eval_shape` it sees no ties. So only the shapes of these places have to fit.
    """
    tied = ties(one)
    firsts = {
        first for name, first in tied.items() if _layout(other[name]) != _layout(other[first])
    }
    return firsts | {name for name, first in tied.items() if first in firsts}


def _fitted(name: str, entry: Any, leaf: Any) -> Any:
    is_number = isinstance(leaf, SCALARS) and not isinstance(leaf, ARRAYS)
    if isinstance(leaf, _QUANTIZED):
        fits = _layout(entry) == _layout(leaf)
    elif is_number:
        fits = entry.shape == () and not jnp.issubdtype(entry.dtype, jax.dtypes.prng_key)
    else:
        fits = entry.shape == getattr(leaf, "shape", None) and all(
            jnp.issubdtype(entry.dtype, kind) == jnp.issubdtype(leaf.dtype, kind) for kind in _KINDS
        )
    if not fits:
        raise ValueError(f"tensor {name!r} is {_summary(entry)}, but `like` has {_summary(leaf)}.")
    return entry.item() if is_number else entry


def _layout(matrix: Any) -> tuple[Any, ...] | None:
    """Of a quantized matrix, all but its `dtype`. That stays the file's, as an array's does."""
    if not isinstance(matrix, _QUANTIZED):
        return None
    return matrix.shape, jax.tree.structure(matrix._standing_for(np.float32))


def _summary(value: Any) -> str:
    if isinstance(value, _QUANTIZED) or not hasattr(value, "dtype"):
        return repr(value)
    return f"{value.dtype}{list(value.shape)}"
