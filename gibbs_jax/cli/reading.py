"""A data file as arguments for a model."""

import json
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gibbs_jax.cli.numbers import SEPARATOR, Column, as_numbers, decimal_mark, whole_if_possible
from gibbs_jax.cli.tables import find_column, read_table


class Contents(NamedTuple):
    """The wanted columns that a file has, the names of its others, and remarks for the user."""

    values: dict[str, Any]
    unused: list[str]
    notes: list[str]


def read_data(
    path: Path, wanted: Collection[str], encoding: str = "utf-8-sig", decimal: str | None = None
) -> Contents:
    """Read the named columns of a JSON file, or of a table of delimited text."""
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".parquet", ".rds", ".rdata", ".gz"):
        raise ValueError(f"{path}: {path.suffix} files cannot be read. Save the data as CSV.")
    try:
        with path.open(encoding=encoding, newline="") as file:
            if path.suffix.lower() == ".json":
                return _from_json(json.load(file, object_pairs_hook=_unique), wanted, decimal)
            table = read_table(file, wanted)
        # Semicolons come from the places where a point marks thousands.
        semicolons = table.delimiter == ";" and len(table.columns) + len(table.unused) > 1
        mark = decimal or decimal_mark(table.columns.values(), points_may_group=semicolons)
        values = {
            name: whole_if_possible(as_numbers(column, mark, grouping=decimal is not None))
            for name, column in table.columns.items()
        }
        return Contents(values, table.unused, table.notes)
    except UnicodeError as error:
        raise ValueError(
            f"{path} is not {encoding.removesuffix('-sig').upper()} text. Save it as UTF-8, or "
            "name its encoding, as in --encoding utf-16 or --encoding cp1252."
        ) from error
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise ValueError(f"{path}: {place} is not valid JSON: {error.msg}.") from error
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        ((name, _),) = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"the name {name!r} appears twice in one object. Remove one.")
    return members


def _from_json(document: Any, wanted: Collection[str], decimal: str | None) -> Contents:
    if isinstance(document, list) and document and all(isinstance(r, dict) for r in document):
        names = dict.fromkeys(name for record in document for name in record)
        spellings = Counter(name.strip().casefold() for name in names if name not in document[0])
        if clash := [name for name in document[0] if name.strip().casefold() in spellings]:
            raise ValueError(f"the records spell {clash[0]!r} in several ways. Choose one.")
        document = {name: [record.get(name) for record in document] for name in names}
    if not isinstance(document, dict):
        raise ValueError('expected an object such as {"y": [1.2, 1.4]}, or a list of records.')
    header = list(document)
    places = {name: find_column(name, header, wanted) for name in wanted}
    used = {name: header[place] for name, place in places.items() if place is not None}
    values = {name: from_json(key, document[key], decimal) for name, key in used.items()}
    return Contents(values, [key for key in header if key not in used.values()], [])


def from_json(name: str, value: Any, decimal: str | None = None) -> Any:
    """A JSON value as a Python number or an array, with NaN for null."""
    if isinstance(value, int):
        return value
    if isinstance(value, dict):
        raise ValueError(f"{name!r} is an object. Make it a number or a list of numbers.")
    cells = np.array(value, dtype=object)

    def place(index: int) -> str:
        return name + "".join(f"[{i}]" for i in np.unravel_index(index, cells.shape))

    kinds = set(map(type, cells.flat))
    if list in kinds:
        raise ValueError(f"the lists in {name!r} differ in length. Pad the short ones with null.")
    numbers = cells.astype(float) if kinds <= {int, float, bool, type(None)} else None
    if numbers is None or np.isinf(numbers).any():
        texts = (str(cell).replace(SEPARATOR, "?") for cell in cells.flat)
        column = Column(SEPARATOR.join(texts), place)
        mark = decimal or decimal_mark([column], points_may_group=False)
        numbers = as_numbers(column, mark, decimal is not None).reshape(cells.shape)
    numbers = whole_if_possible(numbers)
    return numbers if numbers.ndim else numbers.item()
