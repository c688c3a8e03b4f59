"""The header and the rows of observations in delimited text, as spreadsheets and people save it."""

import csv
import io
import re
from array import array
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

from gibbs_jax.cli.columns import folded

DELIMITERS = ",;\t|"
HEADER_WITHIN = 100
TOTALS = re.compile(r"((grand|sub) ?)?(totals?|sum|mean|average):?", re.IGNORECASE)


class Layout(NamedTuple):
    """`body` holds the observations alone, in UTF-8, each with as many cells as `header`.

    `rows` has the line of the file on which each observation starts.
    """

    header: list[str]
    delimiter: str
    body: bytes
    rows: array
    notes: list[str]

    def cells(self) -> Iterator[list[str]]:
        text = io.TextIOWrapper(io.BytesIO(self.body), "utf-8", newline="")
        return _reader(text, self.delimiter)


def read_layout(lines: Iterable[str], names: Collection[str]) -> Layout:
    """The header is the row with most of `names`. Titles above it and empty rows are skipped.

    The lines end in a line feed, as Python gives them for a file with any line ends.
    """
    lines = iter(lines)
    top = list(islice(lines, HEADER_WITHIN))
    if any("\0" in line for line in top):
        raise ValueError("this is not UTF-8 text. Save it as CSV in UTF-8, or pass --encoding.")
    first, delimiter = _find_header(top, names)
    lines = chain(top[first:], lines)
    header, length = _record(lines, delimiter, first + 1)
    header = [" ".join(name.split()) for name in header]

    body, rows, skipped = io.BytesIO(), array("q"), []
    gaps, blank = len(header) - 1, f'{delimiter}" \t\n\N{NO-BREAK SPACE}'
    number, last = first + length, ""
    for line in lines:
        number += 1
        if "\0" in line:  # pandas would end the cell there.
            raise ValueError(f"row {number} has a NUL character. Save the file again as CSV.")
        # Most lines need no parsing: their delimiters are all outside quotes, and can be counted.
        if line.count(delimiter) == gaps and line.strip(blank) and _is_simple(line, delimiter):
            rows.append(number)
            body.write((last := line).encode())
            continue
        row, length = _record(chain([line], lines), delimiter, number)
        # A lone "" is how a one-column table spells a missing value.
        if "".join(row).strip() or (line.strip() == '""' and not gaps):
            if length > 1 or len(row) != len(header):
                _check_row(row, header, number, delimiter)
                line = _line(row, len(header), delimiter)
            rows.append(number)
            body.write((last := line).encode())
        else:
            skipped.append(number)
        number += length - 1

    if not rows:
        raise ValueError(f"there are no rows of data under the header in row {first + 1}.")
    inner = [number for number in skipped if rows[0] < number < rows[-1]]
    advice = "" if gaps else " If a value is missing there, write NA."
    notes = [f"Skipped empty rows: {len(inner)}, from row {inner[0]}.{advice}"] if inner else []
    layout = Layout(header, delimiter, body.getvalue(), rows, notes)
    _check_last_row(layout, next(_reader([last], delimiter)))
    return layout


def _reader(lines: Iterable[str], delimiter: str) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def _record(lines: Iterator[str], delimiter: str, number: int) -> tuple[list[str], int]:
    """The next row, and the number of lines that it takes."""

    def past_the_end() -> str:
        raise csv.Error("the file ends inside this row")

    reader = _reader(chain(lines, iter(past_the_end, None)), delimiter)
    try:
        return next(reader), reader.line_num
    except csv.Error as error:
        raise ValueError(f"row {number}: {error}. Look for an unclosed quote.") from None


def _is_simple(line: str, delimiter: str) -> bool:
    if '"' not in line:
        return True
    parts = line.split('"')
    return len(parts) % 2 == 1 and delimiter not in "".join(parts[1::2])


def _line(row: list[str], width: int, delimiter: str) -> str:
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerow((row + [""] * width)[:width])
    return text.getvalue().replace("\0", "?")  # The later lines of a cell were not searched.


def _find_header(top: list[str], wanted: Collection[str]) -> tuple[int, str]:
    """The line and the delimiter that give the most of the wanted names."""
    names = set(map(folded, wanted))
    best, best_score = None, (0, 0)
    for index, line in enumerate(top):
        # A header of one name says nothing of the delimiter, and commas below it are decimal.
        for delimiter in [mark for mark in DELIMITERS if mark in line] or ";":
            cells = next(_reader([line[: csv.field_size_limit()]], delimiter))
            score = len(names & set(map(folded, cells))), len(cells)
            if score[0] and score > best_score:
                best, best_score = (index, delimiter), score
    if best is None:
        first = next((line.strip() for line in top if line.strip()), None)
        if first is None:
            raise ValueError("the file is empty.")
        raise ValueError(
            f"no row names any column that the model reads ({', '.join(wanted)}). The file starts "
            f"with {first[:60]!r}. If that is the header, name its columns with "
            "--column y=COLUMN or --formula. If not, add a header row."
        )
    return best


def _check_row(row: list[str], header: list[str], number: int, delimiter: str) -> None:
    later_lines = [part for cell in row for part in cell.splitlines()[1:]]
    if any(part.count(delimiter) == len(header) - 1 for part in later_lines):
        raise ValueError(f"row {number} has a quote that swallows the rows below it. Close it.")
    named = max(i for i, name in enumerate(header) if name) + 1
    if len(row) < named or "".join(row[len(header) :]).strip():
        raise ValueError(
            f"row {number} has {len(row)} cells, but the header has {len(header)}: "
            f"{delimiter.join(row)[:60]!r}. Correct the row, or delete it if it is no observation."
        )


def _check_last_row(layout: Layout, last: list[str]) -> None:
    for place, label in enumerate(map(str.strip, last)):
        # Where other rows have it too, a word such as "average" is a category.
        if TOTALS.fullmatch(label) and sum(r[place].strip() == label for r in layout.cells()) == 1:
            raise ValueError(
                f"row {layout.rows[-1]} is labelled {label!r}, so it is no observation. Delete it."
            )
