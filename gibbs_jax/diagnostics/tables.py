"""Rows of text laid out for a terminal or a notebook. The first row and column are headings."""

from collections.abc import Iterable
from html import escape

from gibbs_jax.errors import Message

Table = list[list[str]]
Parts = list[str | Table]


class Printed:
    """A result that shows itself as paragraphs and tables, in a terminal or a notebook."""

    def to_text(self) -> str:
        """The printed form."""
        return as_plain_text(self._parts())

    def __repr__(self) -> str:
        return self.to_text()

    def _repr_html_(self) -> str:
        return as_html(self._parts())

    def _parts(self) -> Parts:
        raise NotImplementedError


def shortened(names: list[str], letters: int) -> list[str]:
    """Names on one line each, with a part of long ones left out, but never made alike by it."""
    plain = ["".join(c if c.isprintable() else repr(c)[1:-1] for c in name) for name in names]
    while True:
        for head in (letters // 2, letters * 3 // 4, letters // 4):
            tail = letters - head - 3
            short = [x if len(x) <= letters else f"{x[:head]}...{x[-tail:]}" for x in plain]
            if len(set(short)) == len(set(plain)):
                return short
        letters += letters // 2


def as_plain_text(parts: Parts) -> str:
    return Message.lines([x if isinstance(x, str) else _text_table(x) for x in parts], "\n\n")


def _text_table(table: Table) -> str:
    first, *others = (max(map(len, column)) for column in zip(*table, strict=True))
    return "\n".join(
        "  ".join([name.ljust(first), *map(str.rjust, cells, others)]) for name, *cells in table
    )


def as_html(parts: Iterable[str | Table]) -> str:
    """Paragraphs and tables. The classes keep a notebook from reading dollar signs as TeX."""
    body = (
        f"<p>{'<br>'.join(map(escape, part.splitlines()))}</p>"
        if isinstance(part, str)
        else _html_table(part)
        for part in parts
    )
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(body)}</div>'


def _html_table(table: Table) -> str:
    def cells(tag: str, texts: list[str]) -> str:
        return "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts)

    body = "".join(f"<tr>{cells('th', row[:1])}{cells('td', row[1:])}</tr>" for row in table[1:])
    return f"<table><thead><tr>{cells('th', table[0])}</tr></thead><tbody>{body}</tbody></table>"
