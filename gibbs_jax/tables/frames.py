"""What counts as a table or a column, and their values as arrays. No table library is imported."""

import sys
from collections.abc import Mapping
from decimal import Decimal
from numbers import Real
from typing import Any, Protocol, runtime_checkable

import numpy as np


@runtime_checkable
class Convertible(Protocol):
    """A column or a table of pandas, polars or a library like them."""

    def to_numpy(self) -> np.ndarray: ...


@runtime_checkable
class Frame(Convertible, Protocol):
    """A table of such a library."""

    columns: Any

    def __getitem__(self, name: Any) -> Any: ...


def is_a(value: Any, module: str, name: str) -> bool:
    """`isinstance` without an import: no instance can exist before its module does."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def header(table: Any) -> list[Any]:
    """The column names of a frame or a dict of columns. Anything else has none."""
    return list(
        table.columns if isinstance(table, Frame) else table if isinstance(table, Mapping) else ()
    )


def as_array(values: Any) -> np.ndarray:
    """A copy. Among numbers, whatever is masked, None or pandas' NA becomes NaN."""
    if isinstance(values, np.ma.MaskedArray):
        return values.astype(float).filled(np.nan) if values.mask.any() else np.array(values)
    array = np.array(values)
    if array.dtype != object:
        return array
    nulls = None, sys.modules["pandas"].NA if "pandas" in sys.modules else None
    items = [np.nan if x is nulls[0] or x is nulls[1] else x for x in array.flat]
    if not all(isinstance(x, Real | np.bool_ | Decimal) for x in items):
        return array
    return np.array([float(x) if isinstance(x, Decimal) else x for x in items]).reshape(array.shape)


def as_matrix(table: Frame) -> np.ndarray | None:
    """The columns side by side, if they all hold numbers."""
    columns = [as_array(table[name]) for name in table.columns]
    is_numeric = columns and all(x.dtype.kind in "biuf" and x.ndim == 1 for x in columns)
    return np.column_stack(columns) if is_numeric else None
