"""What the readers of tables and of JSON have in common: columns of cells, found by name."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

# "either" is numbers or categories, as the cells show, and a "time" may also be dates.
# "text" is categories exactly as they are written.
Role = Literal["number", "either", "time", "category", "text"]
MEASURED = ("number", "either", "time")

MISSING = frozenset(("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "."))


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
    places = {}
    for name in wanted:
        found = [i for i, title in enumerate(header) if title == name] or [
            i
            for i, title in enumerate(header)
            if folded(title) == folded(name) and title not in wanted
        ]
        if len(found) > 1:
            raise ValueError(
                f"columns {found[0] + 1} and {found[1] + 1} are both named {name!r}. Rename one."
            )
        if found:
            places[name] = found[0]
    return places
