"""Cells of text as categories. A typo makes no factor, and no two levels merge unseen."""

import re
import shlex
import unicodedata
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from gibbs_jax.cli.columns import MEASURED, Column, Role
from gibbs_jax.cli.numbers import Notation, as_numbers, number
from gibbs_jax.labels import natural_order

# Amounts, shares, dates and times as a spreadsheet shows them. Ranges such as 18-24 are not these.
FORMATTED = re.compile(
    r"[-+(\N{MINUS SIGN}]?[$€£¥]? ?-?\d[\d., '\N{RIGHT SINGLE QUOTATION MARK}]* ?[%$€£¥]?\)?"
    r"|\d{1,4}([-/])\w{1,3}\1\d{1,4}([ T].*)?|\d{4}-[01]\d|\d\d?:\d\d.*"
    r"|(\d\d?\.? [^\W\d]{3,9}\.?|[^\W\d]{3,9}\.? \d\d?,) \d{4}"
)
WITH_UNIT = re.compile(r"[-+]?\d[\d.,]* ?([^\d.,]+)")
ISO_DATE = re.compile(r"\d{4}-\d\d(-\d\d([ T][\d:.]+)?)?")
FORMULA_ERROR = re.compile(r"#[A-Z/0]+[!?]")
ZERO_PADDED = re.compile(r"0\d")


def as_values(column: Column, name: str, role: Role, notation: Notation, notes: list[str]) -> Any:
    """An array of numbers or dates, or a pandas categorical. Remarks are added to `notes`."""
    if role == "number":
        return as_numbers(column, notation)
    as_text = f"--text {shlex.quote(name)}"
    if role == "text":
        levels = {code: cell.strip() for code, cell in enumerate(column.cells) if cell.strip()}
        return _categorical(column, levels)

    advice = f"If these are categories, pass {as_text}."
    if role in MEASURED and any(number(x, notation) is not None for _, x in column.filled()):
        return as_numbers(column, notation, advice)
    levels = {code: unicodedata.normalize("NFC", text) for code, text in column.filled()}
    if role in MEASURED and _are_formatted([*levels.values()]):
        return (
            _dates(column, levels, advice)
            if role == "time"
            else as_numbers(column, notation, advice)
        )

    for code, level in levels.items():
        if FORMULA_ERROR.fullmatch(level):
            raise ValueError(f"{column.quote(code)} is a spreadsheet's error. Correct the cell.")
    _check_distinct(column, levels, lambda code: _likeness(levels[code]), as_text)
    numbers = {code: number(text, notation) for code, text in levels.items()}
    # A long identifier is no number: it would lose its last digits.
    exact = {code: x for code, x in numbers.items() if x is not None and abs(x) < 2**53}
    _check_distinct(column, levels, lambda code: exact.get(code, levels[code]), as_text)
    if words := [c for c, cell in enumerate(column.cells) if c not in levels and cell.strip()]:
        notes.append(
            f"{column.quote(words[0])} is read as missing. If it is a category, pass {as_text}."
        )
    if len(exact) == len(levels) and not any(map(ZERO_PADDED.match, levels.values())):
        return as_numbers(column, notation)
    return _categorical(column, levels)


def _dates(column: Column, levels: dict[int, str], advice: str) -> np.ndarray:
    """As dates, and not as labels, a model can see that they are in order."""
    dates = np.full(len(column.cells), "NaT", "datetime64[us]")
    for code, text in levels.items():
        try:
            dates[code] = text if ISO_DATE.fullmatch(text) else "no date"
        except ValueError:
            raise ValueError(
                f"{column.quote(code)} is neither a number nor a date such as 2024-01-31. {advice}"
            ) from None
    return dates[column.codes]


def _are_formatted(levels: list[str]) -> bool:
    """Whether these look like measurements with a unit or a format, rather than like names."""
    units = {match and match[1] for match in map(WITH_UNIT.fullmatch, levels)}
    have_one_unit = len(units) == 1 and None not in units
    return have_one_unit or 2 * sum(1 for x in levels if FORMATTED.fullmatch(x)) >= len(levels)


def _likeness(level: str) -> str:
    """What is left of a name without its case, final period and characters that do not show."""
    shown = (c for c in unicodedata.normalize("NFKC", level) if unicodedata.category(c) != "Cf")
    return "".join(shown).casefold().rstrip(".")


def _check_distinct(
    column: Column, levels: dict[int, str], meaning: Callable[[int], Hashable], as_text: str
) -> None:
    seen: dict[Hashable, int] = {}
    for code, level in levels.items():
        first = seen.setdefault(meaning(code), code)
        if levels[first] != level:
            raise ValueError(
                f"{column.quote(code)} may be the same category as {column.quote(first)}. "
                f"Spell them alike, or pass {as_text} if they differ."
            )


def _categorical(column: Column, levels: dict[int, str]) -> Any:
    import pandas as pd

    names = sorted(set(levels.values()), key=natural_order)
    position = {name: index for index, name in enumerate(names)}
    codes = np.full(len(column.cells), -1)
    codes[list(levels)] = [position[level] for level in levels.values()]
    return pd.Categorical.from_codes(codes[column.codes], names)
