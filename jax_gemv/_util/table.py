"""Tables for a terminal and for a notebook."""

import html
from collections.abc import Sequence
from typing import Any

Rows = Sequence[Sequence[str]]
_UNITS = (10**9, "GB"), (10**6, "MB"), (10**3, "kB"), (0, "B")


def as_size(nbytes: int) -> str:
    rounded = float(f"{nbytes:.3g}")
    size, unit = next((size, unit) for size, unit in _UNITS if rounded >= size)
    return f"{rounded / max(size, 1):g} {unit}"


def as_text(header: Sequence[str], rows: Rows) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in (header, *rows))
    return "\n".join(lines)


def as_html(header: Sequence[str], rows: Rows) -> str:
    def line(cells: Sequence[str], tag: str) -> str:
        shown = (f'<{tag} style="text-align: left">{html.escape(cell)}</{tag}>' for cell in cells)
        return f"<tr>{''.join(shown)}</tr>"

    return f"<table>{line(header, 'th')}{''.join(line(row, 'td') for row in rows)}</table>"


class Tabular:
    """Prints as the table that `_table` gives."""

    _footer: Any = ""

    def _table(self) -> tuple[Sequence[str], Rows]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"{as_text(*self._table())}\n{self._footer}".rstrip()

    def _repr_html_(self) -> str:
        return as_html(*self._table()) + html.escape(self._footer)
