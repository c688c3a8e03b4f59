"""Columns from delimited text, as spreadsheets and people save it."""

import csv
import re
from array import array
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

from gibbs_jax.cli.numbers import SEPARATOR, Column

DELIMITERS = ",;\t|"
HEADER_WITHIN = 100
ROWS_AT_ONCE = 512
TOTALS = re.compile(r"((grand|sub) ?)?(totals?|sum|mean|average):?", re.IGNORECASE)


class Table(NamedTuple):
    columns: dict[str, Column]
    unused: list[str]
    delimiter: str
    notes: list[str]


def folded(name: str) -> str:
    """A name without its letter case and stray spaces."""
    return " ".join(name.split()).casefold()


def find_column(wanted: str, header: list[str], all_wanted: Collection[str]) -> int | None:
    """The column of this name, or else the one that differs only in letter case or spaces."""
    found = [i for i, name in enumerate(header) if name.strip() == wanted] or [
        i
        for i, name in enumerate(header)
        if folded(name) == folded(wanted) and name.strip() not in all_wanted
    ]
    if len(found) > 1:
        raise ValueError(
            f"columns {found[0] + 1} and {found[1] + 1} are both named {wanted!r}. Rename one."
        )
    return found[0] if found else None


def read_table(lines: Iterable[str], wanted: Collection[str]) -> Table:
    """The wanted columns that the file has. Titles above the header and empty rows are skipped."""
    lines = iter(lines)
    top = list(islice(lines, HEADER_WITHIN))
    if any(SEPARATOR in line for line in top):
        raise ValueError("this is not UTF-8 text. Save it as CSV in UTF-8, or pass --encoding.")
    first, delimiter, header = _find_header(top, wanted)
    places = {name: find_column(name, header, wanted) for name in wanted}
    chunks: dict[int, list[str]] = {place: [] for place in places.values() if place is not None}
    line_numbers, skipped, last = array("q"), array("q"), [""]

    def rows() -> Iterator[list[str]]:
        body = ("\n" if line.isspace() else line for line in chain(top[first:], lines))
        reader = _reader(body, delimiter)
        next(reader)
        line = first + reader.line_num + 1
        try:
            for row in reader:
                text = "".join(row)
                # A lone "" is how a one-column table spells a missing value.
                if not text.strip() and not (row == [""] and len(header) == 1):
                    skipped.append(line)
                else:
                    if len(row) != len(header) or "\n" in text or SEPARATOR in text:
                        _check_row(row, header, line, delimiter)
                    line_numbers.append(line)
                    yield row
                line = first + reader.line_num + 1
        except csv.Error as error:
            raise ValueError(f"row {line}: {error}. Look for an unclosed quote.") from None

    remaining = rows()
    while batch := list(islice(remaining, ROWS_AT_ONCE)):
        for place, parts in chunks.items():
            parts.append(SEPARATOR.join([row[place] for row in batch]))
        last = batch[-1]
    if not line_numbers:
        raise ValueError(f"there are no rows of data under the header in row {first + 1}.")
    if label := next(filter(TOTALS.fullmatch, map(str.strip, last)), None):
        raise ValueError(
            f"row {line_numbers[-1]} is labelled {label!r}, so it is no observation. Delete it."
        )

    def column(place: int) -> Column:
        name = header[place].strip()
        text = SEPARATOR.join(chunks[place])
        return Column(text, lambda i: f"row {line_numbers[i]}, column {name!r}")

    gaps = [line for line in skipped if line_numbers[0] < line < line_numbers[-1]]
    notes = [f"Skipped {len(gaps)} empty rows, the first being row {gaps[0]}."] if gaps else []
    columns = {name: column(place) for name, place in places.items() if place is not None}
    unused = [name.strip() for i, name in enumerate(header) if i not in chunks and name.strip()]
    return Table(columns, unused, delimiter, notes)


def _reader(lines: Iterable[str], delimiter: str) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def _find_header(top: list[str], wanted: Collection[str]) -> tuple[int, str, list[str]]:
    """The line and the delimiter that give the most of the wanted names."""
    names = set(map(folded, wanted))
    best, best_score = None, (0, 0)
    for index, line in enumerate(top):
        # A header of one name says nothing of the delimiter, and commas below it are decimal.
        for delimiter in [mark for mark in DELIMITERS if mark in line] or ";":
            cells = next(_reader([line[: csv.field_size_limit()]], delimiter))
            score = len(names & set(map(folded, cells))), len(cells)
            if score[0] and score > best_score:
                best, best_score = (index, delimiter, cells), score
    if best is None:
        first = next((line.strip() for line in top if line.strip()), None)
        if first is None:
            raise ValueError("the file is empty.")
        raise ValueError(
            f"no row names any of the model's arguments ({', '.join(wanted)}). The file starts "
            f"with {first[:60]!r}. Add a header row, or pass --column ARGUMENT=COLUMN."
        )
    return best


def _check_row(row: list[str], header: list[str], line: int, delimiter: str) -> None:
    if any(SEPARATOR in cell for cell in row):
        raise ValueError(f"row {line} has a NUL character. Save the file again as CSV.")
    later_lines = [part for cell in row for part in cell.split("\n")[1:]]
    if any(part.count(delimiter) == len(header) - 1 for part in later_lines):
        raise ValueError(f"row {line} has a quote that swallows the rows below it. Close it.")
    named = max(i for i, name in enumerate(header) if name.strip()) + 1
    if len(row) < named or "".join(row[len(header) :]).strip():
        raise ValueError(
            f"row {line} has {len(row)} cells, but the header has {len(header)}: "
            f"{delimiter.join(row)[:60]!r}. Correct the row, or delete it if it is no observation."
        )
