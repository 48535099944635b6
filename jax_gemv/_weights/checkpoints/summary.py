"""The table that a checkpoint prints as, with like layers counted once."""

import collections
import re
from collections.abc import Mapping, Sequence
from typing import Any

from jax_gemv._util.table import Rows, as_size

HEADER = "name", "count", "shape", "format", "size"
MOST_ROWS = 40
_LONGEST_NAME = 100
_NUMBER = re.compile(r"(?<![^._/])\d+(?![^._/])")


def _shown(name: Any) -> str:
    """A name comes from a file, and may hold a terminal's control codes."""
    text = name if isinstance(name, str) and name.isprintable() else repr(name)
    return text if len(text) <= _LONGEST_NAME else f"{text[:_LONGEST_NAME]}..."


def _nbytes(entry: Any) -> int:
    """`jax.tree.map` can put anything in a checkpoint, and in a matrix's leaves."""
    nbytes = getattr(entry, "nbytes", 0)
    return nbytes if isinstance(nbytes, int) else 0


def _kind(entry: Any) -> tuple[str, str]:
    if not hasattr(entry, "shape"):
        return "", type(entry).__name__
    matrix = getattr(entry, "matrix", entry)
    format = matrix.format if hasattr(matrix, "codes") else getattr(entry, "dtype", "")
    return " × ".join(map(str, entry.shape)), str(format)


def rows(entries: Mapping[str, Any]) -> Rows:
    alike = collections.defaultdict(list)
    for name, entry in entries.items():
        alike[_NUMBER.sub("*", _shown(name)), *_kind(entry)].append(name)

    def row(pattern: str, kind: Sequence[str], names: Sequence[str]) -> list[str]:
        size = as_size(sum(_nbytes(entries[name]) for name in names))
        return [pattern if len(names) > 1 else _shown(names[0]), str(len(names)), *kind, size]

    kinds = sorted(alike)
    found = [row(key[0], key[1:], alike[key]) for key in kinds[:MOST_ROWS]]
    if rest := [name for key in kinds[MOST_ROWS:] for name in alike[key]]:
        found.append(["others", *row("", ("", ""), rest)[1:]])
    return found


def total(entries: Mapping[str, Any]) -> str:
    """A matrix that is in several places counts once."""
    distinct = {id(entry): entry for entry in entries.values()}.values()
    count = f"{len(entries)} {'entry' if len(entries) == 1 else 'entries'}"
    return f"{count}, {as_size(sum(map(_nbytes, distinct)))} in all."
