"""Columns of the user's data, checked, with errors that name the row and the column."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import Any

import numpy as np
import pandas as pd

from gibbs_jax.errors import Message
from gibbs_jax.labels import listed, natural_order
from gibbs_jax.tables.frames import Frame, as_array, header, is_a


def column_names(data: Any) -> list[str]:
    """The column names of a pandas or polars frame, or of a dict of columns."""
    if not isinstance(data, Mapping | Frame):
        raise ValueError(
            "The data must be a pandas or polars frame, or a dict of columns, "
            f"but are a {type(data).__name__}. To read a file, use pandas.read_csv."
        )
    return [str(name) for name in header(data)]


def as_text(value: Any) -> str:
    """A level or a time as people write it: 3, and not 3.0."""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    return str(value).removesuffix(" 00:00:00")


class Table:
    """Some columns of the data, each of numbers, dates or categories. Nothing is copied yet."""

    def __init__(self, data: Any, names: Iterable[str]) -> None:
        available = column_names(data)
        keys: dict[str, list[Any]] = {}
        for key in header(data):
            keys.setdefault(str(key), []).append(key)
        self.columns: dict[str, pd.Series] = {}
        self._declared: set[str] = set()
        for name in names:
            if name not in keys:
                close = get_close_matches(name, available, 1)
                raise ValueError(
                    f"The data have no column {name!r}. "
                    + (f"Did you mean {close[0]!r}? " if close else "")
                    + f"They have: {listed(available)}. In a formula, put a name with spaces or "
                    "signs between backticks."
                )
            if len(keys[name]) > 1:
                raise ValueError(f"The data have two columns called {name!r}. Rename one.")
            values = data[keys[name][0]]
            self.columns[name] = _series(name, values)
            if _is_declared(values):
                self._declared.add(name)
        lengths = {len(column): name for name, column in self.columns.items()}
        if len(lengths) > 1:
            sizes = " and ".join(f"{name!r} has {size:,}" for size, name in lengths.items())
            raise ValueError(f"Columns must be equally long, but {sizes} rows.")
        self._index = data.index if isinstance(data, pd.DataFrame) else None
        size = next(iter(lengths)) if lengths else len(data[next(iter(keys.values()))[0]])
        if not size:
            raise ValueError("The data have no rows.")
        self._rows = np.arange(size)

    def __len__(self) -> int:
        return len(self._rows)

    def row(self, position: int) -> str:
        """How the user would find one of the rows that are left."""
        original = self._rows[position]
        if self._index is not None and self._index.name is not None:
            return f"{self._index.name} {self._index[original]}"
        return f"row {original + 1}"

    def refuse(self, bad: np.ndarray, name: str, values: Any, problem: str) -> None:
        """Raise an error that shows the first of the `bad` rows, if there is one."""
        if bad.any():
            first, others = int(bad.argmax()), int(bad.sum()) - 1
            value = np.asarray(values)[first]
            shown = repr(str(value)) if isinstance(value, str) else as_text(value)
            more = f" (the first of {others + 1:,} such rows)" if others else ""
            found = "is missing" if pd.isna(value) else f"is {shown}"
            fault = f"In {self.row(first)}, {name!r} {found}{more}."
            raise ValueError(Message("{} {}", fault, problem))

    def missing(self, names: Iterable[str]) -> np.ndarray:
        found = np.zeros(len(self), bool)
        for name in names:
            found |= self.columns[name].isna().to_numpy()
        return found

    def require(self, names: Iterable[str], remedy: str) -> None:
        for name in names:
            self.refuse(self.missing([name]), name, self.columns[name], remedy)

    def drop(self, rows: np.ndarray, reason: str) -> list[str]:
        """Leave rows out, and return the line that reports it."""
        if not rows.any():
            return []
        if rows.all():
            raise ValueError(f"No row is left: in every one {reason}.")
        note = (
            f"Left out {rows.sum():,} of {len(self):,} rows, in which {reason}. "
            f"The first is {self.row(int(rows.argmax()))}."
        )
        self._rows = self._rows[~rows]
        self.columns = {k: x[~rows].reset_index(drop=True) for k, x in self.columns.items()}
        return [note]

    def is_text(self, name: str) -> bool:
        return isinstance(self.columns[name].dtype, pd.CategoricalDtype)

    def is_boolean(self, name: str) -> bool:
        return self.columns[name].dtype.kind == "b"

    def numbers(self, name: str, finite: bool = True) -> np.ndarray:
        """A column as floats, with NaN where it is missing."""
        column = self.columns[name]
        if column.dtype.kind in "mM":
            raise ValueError(f"Column {name!r} holds dates or times. Convert them to numbers.")
        if self.is_text(name):
            parsed = pd.to_numeric(column.astype(object), errors="coerce")
            bad = (parsed.isna() & column.notna()).to_numpy()
            self.refuse(bad, name, column, "It must be a number. Correct it, or leave it empty.")
            column = parsed
        values = column.to_numpy(float, na_value=np.nan)
        if finite:
            self.refuse(np.isinf(values), name, values, "It must be finite. Correct the value.")
        return values

    def counts(self, values: np.ndarray, name: str) -> np.ndarray:
        bad = (values < 0) | (values != np.round(values)) | (values > 2**53)
        self.refuse(bad, name, values, "A count must be a whole number, 0 or more.")
        return values.astype(np.int64)

    def categories(self, name: str) -> pd.Series:
        """A column as a categorical, without the levels that no row has."""
        column = self.columns[name]
        if not self.is_text(name):
            return column.astype("category")
        used = np.bincount(column.cat.codes + 1, minlength=len(column.cat.categories) + 1)[1:]
        return column if used.all() else column.cat.remove_unused_categories()

    def check_text(self, name: str) -> None:
        """Refuse numbers that a few stray cells have turned into text."""
        if name in self._declared:
            return
        column = self.categories(name)
        numeric = pd.to_numeric(pd.Series(column.cat.categories, dtype=object), errors="coerce")
        is_number = numeric.notna().to_numpy()
        remedy = f"If it holds categories, write C({name}) in the formula."
        if is_number.all():
            raise ValueError(f"Column {name!r} holds numbers as text. Convert them. {remedy}")
        words = ~is_number[column.cat.codes.to_numpy()]
        if words.mean() < 0.5 or is_number.mean() > 0.75:
            problem = f"The column is mostly numbers, so correct it or leave it empty. {remedy}"
            self.refuse(words, name, column, problem)


def _is_declared(values: Any) -> bool:
    """Whether a column's type says that it holds categories."""
    dtype = getattr(values, "dtype", None)
    in_polars = is_a(dtype, "polars", "Categorical") or is_a(dtype, "polars", "Enum")
    return in_polars or isinstance(dtype, pd.CategoricalDtype)


def _series(name: str, values: Any) -> pd.Series:
    # Only the start of a list is looked at, as NumPy would convert all of it.
    is_list = isinstance(values, list | tuple)
    shape = (len(values), *np.shape(values[:1])[1:]) if is_list else np.shape(values)
    if len(shape) != 1:
        raise ValueError(
            f"Column {name!r} has shape {shape}, but must have one value for each row."
        )
    is_enum = is_a(values, "polars", "Series") and is_a(values.dtype, "polars", "Enum")
    levels = values.dtype.categories.to_list() if is_enum else None
    if isinstance(values, np.ma.MaskedArray):
        values = values.tolist()
    elif not isinstance(values, pd.Series | pd.Categorical | list | tuple):
        values = np.asarray(values)
    column = pd.Series(values, copy=False).reset_index(drop=True)
    if column.dtype == object:
        column = column.convert_dtypes()
    if column.dtype == object:  # Such as decimals.
        column = pd.Series(as_array(column))
    if column.dtype.kind == "c":
        raise ValueError(f"Column {name!r} holds complex numbers. Take their real part or size.")
    if column.dtype.kind in "biufmM":
        return column
    if is_enum:  # A polars Enum, like a pandas categorical, has its own order.
        column = column.astype(pd.CategoricalDtype(levels))
    if not isinstance(column.dtype, pd.CategoricalDtype):
        column = column.astype("category")
        column = column.cat.reorder_categories(sorted(column.cat.categories, key=natural_order))
    blank = [level for level in column.cat.categories if not str(level).strip()]
    return column.cat.remove_categories(blank) if blank else column
