"""The columns of a data file, whatever its format."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gibbs_jax.cli.columns import Role, find_columns
from gibbs_jax.cli.documents import Document
from gibbs_jax.cli.tables import Table

NOT_TEXT = (".xlsx", ".xls", ".ods", ".parquet", ".rds", ".rdata", ".gz", ".zip")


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
            source = Document(file, decimal) if is_json else Table(file, names, decimal)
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
