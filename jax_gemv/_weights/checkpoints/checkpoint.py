"""`Checkpoint`: the mapping that `load` returns."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from jax_gemv._util.table import Rows, Tabular
from jax_gemv._weights.checkpoints import summary

Metadata = dict[str, Any]


class Checkpoint(Tabular, dict[str, Any]):
    """Arrays and quantized matrices by name, with their file's `metadata`."""

    _is_traced = False
    _is_template = False

    def __init__(self, entries: Any = (), metadata: Metadata | None = None) -> None:
        super().__init__(entries)
        self.metadata = metadata or {}

    def _table(self) -> tuple[Sequence[str], Rows]:
        return summary.HEADER, summary.rows(self)

    @property
    def _footer(self) -> str:
        return summary.total(self)

    # The value lies in `vars(self)` under the property's own name, which is where pickles have it.
    @property
    def metadata(self) -> Metadata:
        # A compiled or exported program would keep a value after the metadata has changed.
        if self._is_traced:
            raise TypeError(
                "A checkpoint's .metadata can't be read inside jit, accelerate or another "
                "transformation. Read it outside, and pass in the values that you need."
            )
        if (metadata := vars(self)["metadata"]) is None:
            raise ValueError(
                "This checkpoint came from a serialized export, which holds no metadata. Set its "
                ".metadata, for example to that of the checkpoint that you passed in."
            )
        return metadata

    @metadata.setter
    def metadata(self, metadata: Metadata | None) -> None:
        vars(self)["metadata"] = metadata


@dataclass(frozen=True, eq=False, repr=False)
class _Structure:
    """`jit` returns the structure that it traced, so the metadata must be part of its key."""

    names: tuple[str, ...]
    metadata: Metadata | None
    """None if it is unknown."""
    is_serialized: bool = False
    """A serialized export holds only the names, and takes a checkpoint with any metadata."""

    def __hash__(self) -> int:
        return hash(self.names)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Structure) or self.names != other.names:
            return False
        # A value that both share, such as a vocabulary, is equal without being looked into.
        return self.is_serialized or other.is_serialized or self.metadata == other.metadata

    def __repr__(self) -> str:
        """JAX shows this when two trees differ."""
        return f"{self.names} with metadata, which must be equal too; dict(checkpoint) drops it"


def _copy(metadata: Metadata | None) -> Metadata | None:
    """So that setting a key changes neither another checkpoint nor a key of `jit`'s cache."""
    return None if metadata is None else dict(metadata)


def _flatten(checkpoint: Checkpoint) -> tuple[list[tuple[Any, Any]], _Structure]:
    names = tuple(sorted(checkpoint))
    children = [(jax.tree_util.DictKey(name), checkpoint[name]) for name in names]
    return children, _Structure(names, _copy(vars(checkpoint)["metadata"]), checkpoint._is_template)


def _unflatten(structure: _Structure, children: Iterable[Any]) -> Checkpoint:
    entries = dict(zip(structure.names, children, strict=True))
    checkpoint = Checkpoint(entries)
    checkpoint.metadata = _copy(structure.metadata)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(entries)):
        checkpoint._is_traced = True
    return checkpoint


def _template(aux_data: list[str], children: Iterable[Any]) -> Checkpoint:
    """JAX builds this when it deserializes an export, only to take its structure."""
    checkpoint = _unflatten(_Structure(tuple(aux_data), None), children)
    checkpoint._is_template = True
    return checkpoint


jax.tree_util.register_pytree_with_keys(Checkpoint, _flatten, _unflatten)
jax.export.register_pytree_node_serialization(
    Checkpoint,
    serialized_name="jax_gemv.Checkpoint",
    serialize_auxdata=lambda structure: json.dumps(structure.names).encode(),
    deserialize_auxdata=json.loads,
    from_children=_template,
)
