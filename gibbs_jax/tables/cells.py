"""Cells of text as numbers, truth values, dates or categories.

Whatever could mean two things is an error: a typo makes no factor, and no two levels merge unseen.
"""

import re
import shlex
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from math import isinf
from typing import Any, Literal, NamedTuple

import numpy as np

from gibbs_jax.labels import natural_order

# "either" is numbers, truth values or categories, as the cells show, and a "time" may also be
# dates. "text" is categories exactly as they are written.
Role = Literal["number", "either", "time", "category", "text"]
MEASURED = ("number", "either", "time")

MISSING = frozenset(("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "."))

TRUTH = {"true": 1.0, "false": 0.0}
WORDS = dict.fromkeys(MISSING, np.nan) | TRUTH
NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?")
SIGN = r"[+\-\N{MINUS SIGN}]?"
GAP = re.compile(r"[\s'\N{RIGHT SINGLE QUOTATION MARK}]")
SPACED = re.compile(rf"{SIGN}[1-9]\d{{0,2}}({GAP.pattern}\d{{3}})+([.,]\d+)?")
OTHER = {".": ",", ",": "."}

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


class Column(NamedTuple):
    """The distinct cells in order of appearance, and for each row which of them it holds.

    `place(i)` says where the i-th row's cell is in the file.
    """

    cells: list[str]
    codes: np.ndarray
    place: Callable[[int], str]

    @classmethod
    def of(cls, cells: Sequence[str], place: Callable[[int], str]) -> "Column":
        known: dict[str, int] = {}
        codes = np.array([known.setdefault(cell, len(known)) for cell in cells], np.intp)
        return cls(list(known), codes, place)

    def quote(self, code: int) -> str:
        """A cell and the first place where it appears, for a message."""
        return f"{self.place(int(np.argmax(self.codes == code)))}: {self.cells[code][:60]!r}"

    def filled(self) -> Iterator[tuple[int, str]]:
        """The code and the trimmed text of each cell that is not missing."""
        for code, cell in enumerate(self.cells):
            if (text := " ".join(cell.split())).casefold() not in MISSING:
                yield code, text


def folded(name: str) -> str:
    """A name without its letter case and stray spaces."""
    return " ".join(name.split()).casefold()


def find_columns(wanted: Collection[str], header: Sequence[str]) -> dict[str, int]:
    """For each name, its column, or else the one that differs only in letter case or spaces."""
    exact, alike, places = defaultdict(list), defaultdict(list), {}
    for i, title in enumerate(header):
        exact[title].append(i)
        if title not in wanted:
            alike[folded(title)].append(i)
    for name in wanted:
        found = exact[name] or alike[folded(name)]
        if len(found) > 1:
            raise ValueError(
                f"columns {found[0] + 1} and {found[1] + 1} are both named {name!r}. Rename one."
            )
        if found:
            places[name] = found[0]
    return places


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


def as_values(column: Column, name: str, role: Role, notation: Notation, notes: list[str]) -> Any:
    """A NumPy or pandas array. Remarks are added to `notes`."""
    import pandas as pd

    if role == "number":
        return as_numbers(column, notation)
    as_text = f"--text {shlex.quote(name)}"
    if role == "text":
        levels = {code: cell.strip() for code, cell in enumerate(column.cells) if cell.strip()}
        return _categorical(column, levels)

    if role == "either" and all(text.lower() in TRUTH for _, text in column.filled()):
        return pd.array(as_numbers(column, notation), "boolean")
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
