"""Cells of text as numbers. Whatever could mean two things is an error."""

import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

# A column is held as one string, which is compact and can be searched in one call.
SEPARATOR = "\0"
MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", ".")
WORDS = dict.fromkeys(MISSING, "nan") | {"true": "1", "false": "0"}
NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


class Column(NamedTuple):
    """Cells joined by SEPARATOR, and a function that says where the i-th is in the file."""

    text: str
    place: Callable[[int], str]

    def cells(self) -> list[str]:
        return self.text.split(SEPARATOR)


def decimal_mark(columns: Iterable[Column], points_may_group: bool) -> str:
    """The file's decimal mark. In 1,234 the comma may be either that or a thousands mark."""
    columns = list(columns)
    doubtful = None
    for mark in ",." if points_may_group or any("," in c.text for c in columns) else "":
        decimal, grouped = re.compile(rf"[^{mark}]*\d?[{mark}]\d[\deE+-]*"), _grouped(mark)
        for column in (column for column in columns if mark in column.text):
            for index, cell in enumerate(map(str.strip, column.cells())):
                if grouped.fullmatch(cell):
                    doubtful = doubtful or f"{column.place(index)}: {cell!r}"
                elif decimal.fullmatch(cell):
                    return mark
    if doubtful:
        raise ValueError(
            f"{doubtful} may have a decimal mark or a thousands mark. "
            "Say which mark is the decimal one, with --decimal . or --decimal ,"
        )
    return "."


def as_numbers(column: Column, mark: str, grouping: bool) -> np.ndarray:
    """A column's values. `grouping` allows thousands marks: the user has named the other one."""
    other = "." if mark == "," else ","
    if other not in column.text and "_" not in column.text:
        try:
            values = np.array(column.text.replace(mark, ".").split(SEPARATOR), float)
            if not np.isinf(values).any():
                return values
        except ValueError:
            pass  # The reading below knows more spellings, and finds the cell at fault.

    grouped = _grouped(other, rf"([{mark}]\d*)?")
    values = np.empty(column.text.count(SEPARATOR) + 1)
    for index, cell in enumerate(column.cells()):
        text = cell.strip().lower().replace("\N{MINUS SIGN}", "-")
        if text in WORDS:
            values[index] = WORDS[text]
            continue
        if grouping and grouped.fullmatch(text):
            text = text.replace(other, "")
        plain = text.replace(mark, ".")
        if other in text and NUMBER.fullmatch(text.replace(mark, "").replace(other, "")):
            advice = (
                "Correct it" if grouping else f"If '{other}' marks thousands, pass --decimal {mark}"
            )
            raise ValueError(
                f"{column.place(index)}: {cell!r} has a '{other}', but the decimal mark "
                f"is '{mark}'. {advice}"
            )
        if not NUMBER.fullmatch(plain) or np.isinf(float(plain)):
            raise ValueError(
                f"{column.place(index)}: {cell!r} is not a finite number. Write a plain number "
                "(codes from 0 for categories), or NA if the value is missing."
            )
        values[index] = plain
    return values


def whole_if_possible(values: np.ndarray) -> np.ndarray:
    """Counts and indices need an integer dtype."""
    is_whole = np.all(np.abs(values) < 2**53) and np.all(values % 1 == 0)
    return values.astype(np.int64) if is_whole else values


def _grouped(mark: str, fraction: str = "") -> re.Pattern[str]:
    return re.compile(rf"[+\-\N{{MINUS SIGN}}]?[1-9]\d{{0,2}}([{mark}]\d{{3}})+{fraction}")
