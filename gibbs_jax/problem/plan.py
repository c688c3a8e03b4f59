"""The plan of a derived sampler, as plain data that prints as a table."""

from __future__ import annotations

import html
import shutil
import textwrap
from typing import NamedTuple


class Block(NamedTuple):
    """Sites that are updated together. `exact` marks a draw from their conditional distribution."""

    sites: tuple[str, ...]
    method: str
    reason: str
    exact: bool = False


class Plan(tuple[Block, ...]):
    """The blocks of one sweep, in order."""

    def methods(self, site: str) -> list[str]:
        """The methods that update a site."""
        return [block.method for block in self if site in block.sites]

    def __str__(self) -> str:
        rows = [("Sites", "Method", "Reason"), *self._rows()]
        widths = [min(max(len(row[column]) for row in rows), 30) for column in (0, 1)]
        widths.append(
            max(min(shutil.get_terminal_size((100, 0)).columns, 120) - sum(widths) - 4, 30)
        )
        lines = []
        for row in rows:
            cells = [textwrap.wrap(text, width) for text, width in zip(row, widths, strict=True)]
            for k in range(max(map(len, cells))):
                parts = (cell[k] if k < len(cell) else "" for cell in cells)
                lines.append("  ".join(map(str.ljust, parts, widths)).rstrip())
        return "\n".join(lines)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        def row(cells: tuple[str, ...], tag: str) -> str:
            cell = f'<{tag} style="text-align: left">{{}}</{tag}>'
            return f"<tr>{''.join(cell.format(html.escape(text)) for text in cells)}</tr>"

        head = row(("Sites", "Method", "Reason"), "th")
        return f"<table>{head}{''.join(row(cells, 'td') for cells in self._rows())}</table>"

    def _rows(self) -> list[tuple[str, str, str]]:
        return [(", ".join(block.sites), block.method, block.reason) for block in self]
