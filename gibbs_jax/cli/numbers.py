"""Cells of text as numbers. Whatever could mean two things is an error."""

import re
from collections.abc import Iterable
from math import isinf
from typing import NamedTuple

import numpy as np

from gibbs_jax.cli.columns import MISSING, Column

WORDS = dict.fromkeys(MISSING, np.nan) | {"true": 1.0, "false": 0.0}
NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?")
SIGN = r"[+\-\N{MINUS SIGN}]?"
GAP = re.compile(r"[\s'\N{RIGHT SINGLE QUOTATION MARK}]")
SPACED = re.compile(rf"{SIGN}[1-9]\d{{0,2}}({GAP.pattern}\d{{3}})+([.,]\d+)?")
OTHER = {".": ",", ",": "."}


class Notation(NamedTuple):
    """The decimal mark. With `grouping`, the other one is known to mark thousands."""

    mark: str = "."
    grouping: bool = False


def shown_mark(cells: Iterable[str]) -> str | None:
    """The mark of the first number that has one which cannot stand for thousands."""
    decimal = re.compile(rf"{SIGN}(?:\d*|\d[\d.,]*\d)([.,])\d+(?:[eE][+-]?\d+)?")
    for cell in map(_unspaced, cells):
        if (match := decimal.fullmatch(cell)) and not _grouped(match[1]).fullmatch(cell):
            return match[1]
    return None


def decimal_mark(columns: list[Column], points_may_group: bool) -> str:
    """The columns' decimal mark. In 1,234 the comma may be either that or a thousands mark."""
    if mark := shown_mark(cell for column in columns for cell in column.cells):
        return mark
    doubtful = _grouped(",." if points_may_group else ",")
    for column in columns:
        for code, cell in column.filled():
            if doubtful.fullmatch(cell):
                raise ValueError(
                    f"{column.quote(code)} may have a decimal mark or a thousands mark. "
                    "Say which mark is the decimal one, with --decimal . or --decimal ,"
                )
    return "."


def number(cell: str, notation: Notation) -> float | None:
    """The cell's finite value, NaN if it is missing, or None if it is neither."""
    mark, other = notation.mark, OTHER[notation.mark]
    text = _unspaced(cell).lower().replace("\N{MINUS SIGN}", "-")
    if text in WORDS:
        return WORDS[text]
    if other in text:
        if not (notation.grouping and _grouped(other, rf"([{mark}]\d*)?").fullmatch(text)):
            return None
        text = text.replace(other, "")
    text = text.replace(mark, ".")
    return value if NUMBER.fullmatch(text) and not isinf(value := float(text)) else None


def as_numbers(column: Column, notation: Notation, advice: str = "") -> np.ndarray:
    """A column's values. `advice` is added to the message about a cell that is no number."""
    mark, other = notation.mark, OTHER[notation.mark]
    # One cell such as 1,234.5 shows what both marks mean.
    both = _grouped(other, rf"[{mark}]\d+")
    if any(both.fullmatch(cell.strip()) for cell in column.cells if other in cell):
        notation = Notation(mark, grouping=True)
    values = [number(cell, notation) for cell in column.cells]
    if None not in values:
        return whole_if_possible(np.array(values, float))[column.codes]
    code = values.index(None)
    cell = column.cells[code].strip()
    if other in cell and re.fullmatch(rf"{SIGN}[.,]?\d[\d.,]*", cell):
        way_out = f"If '{other}' marks thousands, pass --decimal {mark}"
        raise ValueError(
            f"{column.quote(code)} has a '{other}', but the decimal mark is '{mark}'. "
            + ("Correct it." if notation.grouping else way_out)
        )
    raise ValueError(
        f"{column.quote(code)} is not a finite number. Write a plain number, or NA if the value "
        f"is missing. {advice}".strip()
    )


def whole_if_possible(values: np.ndarray) -> np.ndarray:
    """Counts and indices need an integer dtype."""
    is_whole = np.all(np.abs(values) < 2**53) and np.all(values == np.floor(values))
    return values.astype(np.int64) if is_whole else values


def _unspaced(cell: str) -> str:
    """Spaces and apostrophes between groups of three digits can only mark thousands."""
    cell = cell.strip()
    return GAP.sub("", cell) if SPACED.fullmatch(cell) else cell


def _grouped(marks: str, fraction: str = "") -> re.Pattern[str]:
    return re.compile(rf"{SIGN}[1-9]\d{{0,2}}([{marks}]\d{{3}})+{fraction}")
