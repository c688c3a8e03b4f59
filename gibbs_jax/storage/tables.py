"""pandas and polars objects as plain parts, and back. Neither library is imported without need."""

from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

import numpy as np

from gibbs_jax.tables.frames import is_a

# The kinds of polars column that a name describes fully. Those of numbers and times go as arrays.
_POLARS_TYPES = frozenset(
    {"Boolean", "Categorical", "Date", "Enum", "Float32", "Float64", "Null", "String"}
    | {f"{sign}Int{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)}
)


def take_apart(value: Any) -> tuple[str, dict[str, Any]] | None:
    """The name of a builder and its arguments, or None if `value` is no table or part of one."""
    if is_a(value, "pandas", "DataFrame"):
        columns = [value.iloc[:, i].array for i in range(value.shape[1])]
        return "pandas", {"names": value.columns, "index": value.index, "columns": columns}
    if is_a(value, "pandas", "Series"):
        return "series", {"name": value.name, "index": value.index, "values": value.array}
    if is_a(value, "pandas", "RangeIndex"):
        return "range", {"limits": [value.start, value.stop, value.step], "name": value.name}
    if is_a(value, "pandas", "Index"):
        levels = [value.get_level_values(i).array for i in range(value.nlevels)]
        return "index", {"names": list(value.names), "levels": levels}
    if is_a(value, "pandas", "Categorical"):
        names = "codes", "categories", "ordered"
        return "categorical", {name: getattr(value, name) for name in names}
    if is_a(value, "pandas", "Timestamp"):
        return "timestamp", {"text": value.isoformat()}
    if is_a(value, "pandas.api.extensions", "ExtensionArray"):
        if str(value.dtype) == str((plain := np.asarray(value)).dtype):
            return "plain", {"values": plain}
        items = np.array(value.astype(object))
        items[np.asarray(value.isna())] = None
        return "nullable", {"dtype": str(value.dtype), "items": items}
    if is_a(value, "polars", "DataFrame"):
        return "polars", {"columns": value.get_columns()}
    if is_a(value, "polars", "Series"):
        return _polars_parts(value)
    return None


def _polars_parts(column: Any) -> tuple[str, dict[str, Any]] | None:
    kind = column.dtype.base_type().__name__
    is_time = kind in ("Datetime", "Duration") and not getattr(column.dtype, "time_zone", None)
    if kind not in _POLARS_TYPES and not is_time:
        return None
    is_array = is_time or (column.dtype.is_numeric() and not column.null_count())
    return "polars column", {
        "name": column.name,
        "values": column.to_numpy() if is_array else column.to_list(),
        "kind": kind,
        "categories": column.dtype.categories.to_list() if kind == "Enum" else None,
    }


def _pandas() -> Any:
    return import_module("pandas")


def _series(values: Any, index: Any = None, name: Any = None) -> Any:
    return _pandas().Series(values, index, values.dtype, name)


def _frame(names: Any, index: Any, columns: list[Any]) -> Any:
    frame = _pandas().DataFrame(dict(enumerate(map(_series, columns))), index=range(len(index)))
    return frame.set_axis(names, axis="columns").set_axis(index)


def _index(names: list[Any], levels: list[Any]) -> Any:
    if len(levels) > 1:
        return _pandas().MultiIndex.from_arrays(levels, names=names)
    return _pandas().Index(levels[0], dtype=levels[0].dtype, name=names[0])


def _polars_column(name: str, values: Any, kind: str, categories: list[str] | None) -> Any:
    polars = import_module("polars")
    dtype = getattr(polars, kind) if kind in _POLARS_TYPES else None
    return polars.Series(name, values, dtype if categories is None else polars.Enum(categories))


BUILDERS: Mapping[str, Callable[..., Any]] = {
    "pandas": _frame,
    "series": _series,
    "range": lambda limits, name: _pandas().RangeIndex(*limits, name=name),
    "index": _index,
    "categorical": lambda **parts: _pandas().Categorical.from_codes(**parts),
    "timestamp": lambda text: _pandas().Timestamp(text),
    "plain": lambda values: values,
    "nullable": lambda dtype, items: _pandas().array(items, dtype),
    "polars": lambda columns: import_module("polars").DataFrame(columns),
    "polars column": _polars_column,
}
