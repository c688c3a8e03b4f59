"""The one column that a mixture or a time series model is fitted to."""

from __future__ import annotations

from typing import Any

import numpy as np

from gibbs_jax.models._coefficients import ROUNDING
from gibbs_jax.models._ready import Names
from gibbs_jax.models._table import Table, as_text

MAX_STORED = 10_000  # Rows up to which a value for each of them is stored with every draw.
UNEVEN = 1.5  # Months differ in length by less than this factor, and a skipped step by more.


class Series:
    """A column or an array of numbers, with its times if it has any.

    Attributes:
        values: The numbers, with NaN where one is missing.
        known: Those that are not missing.
    """

    def __init__(self, y: Any, data: Any, time: Any = None, distinct: int = 3) -> None:
        if isinstance(y, str) != (data is not None):
            raise ValueError("Pass an array as y, or else a column's name as y and the data too.")
        if time is not None and isinstance(time, str) != isinstance(y, str):
            raise ValueError("Pass both y and time as arrays, or both as the names of columns.")
        if not isinstance(y, str):
            data, y, time = {"y": y, "time": time}, "y", None if time is None else "time"
        self.name, self._time = y, time
        self.table = Table(data, [y] if time is None else [y, time])
        self.values = np.array(self.table.numbers(y))
        self.present = ~np.isnan(self.values)
        self.known = self.values[self.present]
        self.distinct = np.unique(self.known)
        if len(self.distinct) < distinct or self.known.std() <= ROUNDING * abs(self.known.mean()):
            raise ValueError(
                f"{y!r} has {len(self.distinct)} different values, and this model needs "
                f"{distinct} or more that differ by more than rounding. Check the column."
            )
        self.centre, self.sd = float(self.known.mean()), float(self.known.std())

    @property
    def least_sd(self) -> float:
        """Half the step to which values are rounded. A narrower normal would fit only the ties."""
        return float(np.diff(self.distinct).min()) / 2

    def arrays(self, names: Names) -> dict[str, np.ndarray]:
        """`y` with its gaps filled by a value that `present` masks."""
        if gaps := len(self.values) - len(self.known):
            names.notes.append(
                f"{self.name} is missing in {gaps:,} of {len(self.values):,} rows, first in "
                f"{self.table.row(int(self.present.argmin()))}. They keep their place in time."
            )
        return {"y": np.where(self.present, self.values, self.known[0]), "present": self.present}

    def numeric_times(self) -> np.ndarray | None:
        if self._time is None or self.table.columns[self._time].dtype.kind not in "iuf":
            return None
        return np.array(self.table.numbers(self._time))

    def times(self, names: Names) -> list[str] | None:
        """The rows' times as text, once they are seen to be in order."""
        if (name := self._time) is None:
            return None
        table = self.table
        table.require([name], "Fill it in.")
        column = table.columns[name]
        if table.is_text(name):
            table.refuse(column.duplicated().to_numpy(), name, column, "An earlier row has it too.")
        else:
            steps = np.diff((column - column[0]).to_numpy()).astype(float)
            problem = "That is no later than the row before. Sort the rows, and give each its time."
            table.refuse(np.r_[False, steps <= 0], name, column, problem)
            if steps.max() > UNEVEN * steps.min():
                names.notes.append(
                    f"{name} is unevenly spaced, but every row counts as one step. "
                    f"For a skipped time, add a row in which {self.name} is missing."
                )
        return [as_text(value) for value in column]


def stored(sites: list[str], by_row: list[str], rows: int, names: Names) -> tuple[str, ...] | None:
    """The sites to store by default: all, unless those with a value for each row are too long."""
    if rows <= MAX_STORED:
        return None
    names.notes.append(
        f"With over {MAX_STORED:,} rows, {by_row[0]} is stored only if keep= names it."
    )
    return tuple(site for site in [*sites, *names.hidden] if site not in by_row)
