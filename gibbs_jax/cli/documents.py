"""The columns of a JSON file."""

import json
from collections import Counter
from collections.abc import Mapping
from typing import IO, Any

import numpy as np

from gibbs_jax.cli.categories import as_values
from gibbs_jax.cli.columns import MEASURED, Column, Role, find_columns, folded
from gibbs_jax.cli.numbers import Notation, decimal_mark, whole_if_possible


class Document:
    """An object of numbers and lists, or a list of records."""

    row_word, rows = "item", None

    def __init__(self, file: IO[str], decimal: str | None) -> None:
        try:
            members = json.load(file, object_pairs_hook=_unique)
        except json.JSONDecodeError as error:
            place = f"line {error.lineno}, column {error.colno}"
            raise ValueError(f"{place} is not valid JSON: {error.msg}.") from error
        if isinstance(members, list) and members and all(isinstance(r, dict) for r in members):
            members = _from_records(members)
        if not isinstance(members, dict):
            raise ValueError('expected an object such as {"y": [1.2, 1.4]}, or a list of records.')
        self._values, self._decimal = list(members.values()), decimal
        self.header = [" ".join(name.split()) for name in members]
        self.notes: list[str] = []

    def read(self, roles: Mapping[str, Role]) -> dict[str, Any]:
        """Those of the named members that the document has."""
        return {
            name: from_json(self.header[i], self._values[i], roles[name], self._decimal, self.notes)
            for name, i in find_columns(roles, self.header).items()
        }


def from_json(
    name: str,
    value: Any,
    role: Role = "number",
    decimal: str | None = None,
    notes: list[str] | None = None,
) -> Any:
    """A JSON value as a Python number, an array with NaN for null, or categories."""
    if isinstance(value, int):
        return value
    cells = np.array(value, dtype=object)
    kinds = set(map(type, cells.flat))
    if dict in kinds:
        raise ValueError(f"{name!r} holds an object. Make it a number or a list of numbers.")
    if list in kinds:
        raise ValueError(f"the lists in {name!r} differ in length. Pad the short ones with null.")

    def place(index: int) -> str:
        if cells.ndim == 1:
            return f"item {index + 1} of {name!r}"
        return name + "".join(f"[{i}]" for i in np.unravel_index(index, cells.shape))

    role = role if cells.ndim == 1 else "number"
    is_plain = role in MEASURED and kinds <= {int, float, bool, type(None)}
    values = whole_if_possible(cells.astype(float)) if is_plain else None
    if values is None or np.isinf(values).any():
        column = Column.of(list(map(_text, cells.flat)), place)
        measured = [column] if role in MEASURED else []
        notation = Notation(decimal or decimal_mark(measured, False), decimal is not None)
        values = as_values(column, name, role, notation, [] if notes is None else notes)
    if cells.ndim == 1:
        return values
    return values.reshape(cells.shape) if cells.ndim else values.item()


def _text(cell: Any) -> str:
    """In JSON, 1.0 is the same number as 1, and so the same category."""
    is_whole = isinstance(cell, float) and cell.is_integer()
    return "" if cell is None else str(int(cell) if is_whole else cell)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        ((name, _),) = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"the name {name!r} appears twice in one object. Remove one.")
    return members


def _from_records(records: list[dict[str, Any]]) -> dict[str, list[Any]]:
    names = dict.fromkeys(name for record in records for name in record)
    spellings = {folded(name) for name in names if name not in records[0]}
    if clash := [name for name in records[0] if folded(name) in spellings]:
        raise ValueError(f"the records spell {clash[0]!r} in several ways. Choose one.")
    return {name: [record.get(name) for record in records] for name in names}
