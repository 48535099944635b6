"""Tables for a terminal and for a notebook."""

import html
from collections.abc import Sequence

Rows = Sequence[Sequence[str]]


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

    _footer = ""

    def _table(self) -> tuple[Sequence[str], Rows]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"{as_text(*self._table())}\n{self._footer}".rstrip()

    def _repr_html_(self) -> str:
        return as_html(*self._table()) + html.escape(self._footer)
