"""The columns of a CSV or TSV file."""

import io
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import islice
from typing import Any

import numpy as np

from gibbs_jax.cli.categories import as_values
from gibbs_jax.cli.columns import MEASURED, MISSING, Column, Role, find_columns
from gibbs_jax.cli.layout import read_layout
from gibbs_jax.cli.numbers import Notation, decimal_mark, shown_mark, whole_if_possible

# These are searched for a decimal mark. A table with no more is read before pandas could load.
FIRST_ROWS = 1000


class Table:
    row_word = "row"

    def __init__(self, lines: Iterable[str], names: Collection[str], decimal: str | None) -> None:
        self._layout, self._decimal = read_layout(lines, names), decimal
        self.header, self.notes = self._layout.header, self._layout.notes
        self.rows = np.asarray(self._layout.rows)

    def read(self, roles: Mapping[str, Role]) -> dict[str, Any]:
        """Those of the named columns that the table has."""
        places = find_columns(roles, self.header)
        measured = {name: i for name, i in places.items() if roles[name] in MEASURED}
        first = list(islice(self._layout.cells(), FIRST_ROWS))
        mark = self._decimal or shown_mark(row[i] for row in first for i in measured.values())

        if len(first) == len(self.rows):
            values = {}
            texts = {n: Column.of([r[i] for r in first], self._place(i)) for n, i in places.items()}
        else:
            values = self._plain_numbers(measured, mark)
            texts = self._texts({name: i for name, i in places.items() if name not in values})

        # Semicolons come from the places where a point marks thousands.
        semicolons = self._layout.delimiter == ";" and len(self.header) > 1
        mark = mark or decimal_mark([texts[name] for name in measured if name in texts], semicolons)
        notation = Notation(mark, grouping=self._decimal is not None)
        for name, column in texts.items():
            values[name] = as_values(column, name, roles[name], notation, self.notes)
        return {name: values[name] for name in places}

    def _plain_numbers(self, places: dict[str, int], mark: str | None) -> dict[str, np.ndarray]:
        """The columns that pandas can read as numbers. The others need a look at each cell."""
        spellings = {case(word) for word in MISSING for case in (str, str.upper, str.title)}
        frame = self._frame(places, decimal=mark or ".", na_values=[*spellings, "NaN"])
        # Until the mark is known, 1.234 may be a thousand and more.
        kinds = "if" if mark else "i"
        arrays = {
            n: frame[i].to_numpy(float) for n, i in places.items() if frame[i].dtype.kind in kinds
        }
        return {name: whole_if_possible(x) for name, x in arrays.items() if not np.isinf(x).any()}

    def _texts(self, places: dict[str, int]) -> dict[str, Column]:
        frame = self._frame(places, dtype=object, na_filter=False)
        columns = {}
        for name, place in places.items():
            codes, cells = frame.pop(place).factorize()
            columns[name] = Column(list(cells), codes, self._place(place))
        return columns

    def _frame(self, places: dict[str, int], **options: Any) -> Any:
        import pandas as pd

        if not places:
            return pd.DataFrame()
        if tuple(map(int, pd.__version__.split(".")[:2])) < (3, 1):
            options["float_precision"] = "round_trip"  # The default dropped digits.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", pd.errors.DtypeWarning)
            return pd.read_csv(
                io.BytesIO(self._layout.body),
                sep=self._layout.delimiter,
                header=None,
                usecols=list(set(places.values())),
                skipinitialspace=True,
                skip_blank_lines=False,
                keep_default_na=False,
                **options,
            )

    def _place(self, column: int) -> Callable[[int], str]:
        return lambda index: f"row {self.rows[index]}, column {self.header[column]!r}"
