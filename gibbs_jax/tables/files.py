"""The columns of a data file, which is JSON or delimited text."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from gibbs_jax.tables import parse_json
from gibbs_jax.tables.cells import (
    MEASURED,
    Column,
    Notation,
    Role,
    as_values,
    decimal_mark,
    find_columns,
    folded,
    whole_if_possible,
)
from gibbs_jax.tables.delimited import Delimited

NOT_TEXT = (".xlsx", ".xls", ".ods", ".parquet", ".rds", ".rdata", ".gz", ".zip")
MAX_ABSENT, ABSENT_PER_VALUE = 1_000_000, 10  # Records may lack values up to either.


class Contents(NamedTuple):
    """The wanted columns that a file has, under the names that they were asked for.

    `missing` are the wanted names that it lacks, `unused` its other columns, and `notes` remarks
    for the user. `rows` has the file's number for each row, unless they simply count from 1.
    """

    values: dict[str, Any]
    missing: list[str]
    unused: list[str]
    notes: list[str]
    rows: np.ndarray | None
    row_word: str


def read_data(
    path: Path,
    wanted: Callable[[list[str]], Mapping[str, Role]],
    encoding: str = "utf-8-sig",
    decimal: str | None = None,
) -> Contents:
    """Read a JSON file or a table. `wanted(header)` names the columns, and says what they hold.

    A table's header is the row with most of the names in `wanted([])`.
    """
    if path.suffix.lower() in NOT_TEXT:
        raise ValueError(f"{path}: {path.suffix} files cannot be read. Save the data as CSV.")
    names = wanted([])
    try:
        with path.open(encoding=encoding) as file:
            is_json = path.suffix.lower() == ".json"
            source = Document(file, decimal) if is_json else Delimited(file, names, decimal)
        # Given the wanted spellings, `y ~ .` cannot take a column Y for a predictor of y.
        spelling = {i: name for name, i in find_columns(names, source.header).items()}
        roles = wanted([spelling.get(i, name) for i, name in enumerate(source.header) if name])
        values = source.read(roles)
    except UnicodeError as error:
        raise ValueError(
            f"{path} is not {encoding.removesuffix('-sig').upper()} text. Save it as UTF-8, or "
            "name its encoding, as in --encoding utf-16 or --encoding cp1252."
        ) from error
    except (ValueError, OverflowError) as error:
        raise ValueError(f"{path}: {error}") from error
    used = set(find_columns(roles, source.header).values())
    unused = [name for i, name in enumerate(source.header) if name and i not in used]
    missing = [name for name in roles if name not in values]
    return Contents(values, missing, unused, source.notes, source.rows, source.row_word)


class Document:
    """An object of numbers and lists, or a list of records."""

    row_word, rows = "item", None

    def __init__(self, file: IO[str], decimal: str | None) -> None:
        try:
            members = parse_json(file.read())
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
    is_truth = role == "either" and bool in kinds
    is_plain = role in MEASURED and kinds <= {int, float, bool, type(None)} and not is_truth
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


def _from_records(records: list[dict[str, Any]]) -> dict[str, list[Any]]:
    names = dict.fromkeys(name for record in records for name in record)
    given = sum(map(len, records))
    if len(records) * len(names) - given > max(MAX_ABSENT, ABSENT_PER_VALUE * given):
        raise ValueError(
            f"the {len(records):,} records have {len(names):,} different names but only {given:,} "
            f"values. They may lack {MAX_ABSENT:,} values, or {ABSENT_PER_VALUE} for each that "
            'they have. Give all records the same names, as in {"id": "a", "y": 1.2}.'
        )
    spellings = {folded(name) for name in names if name not in records[0]}
    if clash := [name for name in records[0] if folded(name) in spellings]:
        raise ValueError(f"the records spell {clash[0]!r} in several ways. Choose one.")
    return {name: [record.get(name) for record in records] for name in names}
