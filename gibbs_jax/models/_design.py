"""The columns that a formula's terms make, for the fitted rows and later for new ones."""

from __future__ import annotations

import math
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence

import formulaic
import numpy as np
import pandas as pd
from formulaic.errors import DataMismatchWarning, FormulaicError
from formulaic.parser.types import Term

from gibbs_jax.errors import Message
from gibbs_jax.labels import listed
from gibbs_jax.models._calls import CONTEXT, FUNCTIONS, LEVEL_NAMES, code
from gibbs_jax.models._formula import Formula, rewritten
from gibbs_jax.models._ready import ROUNDING
from gibbs_jax.tables.table import Table, as_text

MAX_LEVELS = 500
MAX_CELLS = 200_000_000
PROBE_ROWS = 256


class Encoder:
    """Turns terms into columns. It learns levels and transformations from the first table.

    Attributes:
        names: The columns' names. The intercept is not among them.
    """

    def __init__(self, formula: Formula, terms: Sequence[Term], table: Table) -> None:
        self.formula, self.terms = formula, terms
        self.has_intercept = any(term.degree == 0 for term in terms)
        self.levels: dict[str, pd.Index] = {}
        self.names: list[str] = []
        self._declared = formula.declared
        self._spec = None
        self._probe: tuple[pd.DataFrame, np.ndarray] | None = None
        for name in formula.columns(terms):
            if table.is_text(name) and name not in self._declared and not self._compared(name):
                table.check_text(name)
            if table.is_text(name) or name in self._declared:
                self.levels[name] = table.categories(name).cat.categories
        self._check_size(len(table))
        self._truths = {name for name in formula.columns(terms) if table.is_boolean(name)}
        self._calls: dict[str, str] = {}  # As they are evaluated, and as they are written.
        are_predictors = not {formula.response, *formula.trials} & {*terms}
        beside_intercept = {str(term) for term in terms if self.has_intercept}

        def evaluated(call: str) -> str:
            self._calls[source := code(call, are_predictors, call in beside_intercept)] = call
            return source

        self._evaluable = rewritten(terms, evaluated, {*map(formula.alias, self._truths)})

    def __call__(self, table: Table) -> np.ndarray:
        """A new matrix, with each column contiguous."""
        plain = [self.formula.plain(term) for term in self.terms if term.degree]
        has_factors = self.levels or (self._truths and not self.has_intercept)
        if not has_factors and all(plain):  # formulaic would take seconds for thousands of these.
            self.names = [name for name in plain if name]
            made = [table.numbers(name) for name in self.names]
        else:
            made = self._evaluated(table)
        for name, column in zip(self.names, made, strict=True):
            problem = "It must be finite. Correct the data, or change the term."
            table.refuse(~np.isfinite(column), name, column, problem)
        return np.array(made, float).reshape(len(made), len(table)).T

    def _evaluated(self, table: Table) -> list[np.ndarray]:
        used = self.formula.columns(self.terms)
        frame = pd.DataFrame(
            {self.formula.alias(name): self._column(table, name) for name in used},
            index=pd.RangeIndex(len(table)),
            copy=False,
        )
        if self._probe is None:
            made = self._matrix(frame)
            rows = np.linspace(0, len(frame) - 1, min(len(frame), PROBE_ROWS)).astype(int)
            self._probe = frame.iloc[rows], np.array([column[rows] for column in made])
            return made
        # Some fitted rows go along. They come out the same unless a term looks at other rows.
        probe, fitted = self._probe
        made = self._matrix(pd.concat([probe, frame], ignore_index=True))
        for name, column, expected in zip(self.names, made, fitted, strict=True):
            slack = 1e-9 * np.ptp(expected)
            if not np.allclose(column[: len(probe)], expected, ROUNDING, slack):
                raise ValueError(
                    f"The term {name!r} depends on the other rows, so it would mean something else "
                    "for new ones. Use center() or scale(), or make it a column of the data."
                )
        return [column[len(probe) :] for column in made]

    def _matrix(self, frame: pd.DataFrame) -> list[np.ndarray]:
        spec = self._spec or formulaic.ModelSpec(formula=self._evaluable, na_action="ignore")
        try:
            with (
                np.errstate(all="ignore"),
                warnings.catch_warnings(action="error", category=DataMismatchWarning),
            ):
                matrix = spec.get_model_matrix(frame, context=CONTEXT)
        except FormulaicError as error:
            raise ValueError(self._as_written(str(error)) + self._hint(error)) from None
        except DataMismatchWarning:
            raise ValueError(
                "A factor that the formula computes has a value outside its levels. Leave out the "
                "rows that have it, or make the factor a column of the data."
            ) from None
        self._spec = matrix.model_spec
        kept = [name for name in matrix.columns if name != "Intercept"]
        self.names = [self._as_written(name) for name in kept]
        return [matrix[name].to_numpy(float, na_value=np.nan) for name in kept]

    def _as_written(self, text: str) -> str:
        for made, written in (self._calls | LEVEL_NAMES | {"[T.": "["}).items():
            text = text.replace(made, written)
        return self.formula.restored(text)

    def _hint(self, error: FormulaicError) -> str:
        if isinstance(error.__cause__, NameError):
            names = ", ".join(sorted([*FUNCTIONS, "bs", "center", "cr", "exp", "poly", "scale"]))
            return f" The functions include {names}, and NumPy's, such as np.tanh."
        words = (name for name, levels in self.levels.items() if levels.dtype.kind == "O")
        called = (name for name in words if {*self._uses(name)} != {self.formula.alias(name)})
        text = [name for name in called if self._computed_with(name) and not self._compared(name)]
        return f" Column {text[0]!r} holds text, not numbers." if text else ""

    def references(self) -> list[str]:
        """A line that names the level of each factor that has no coefficient."""
        found, names = [], set(self.names)
        for term in self.terms:
            factor, columns = self.formula.restored(term), self.formula.columns([term])
            if term.degree == 1 and len(columns) == 1 and columns[0] in self.levels:
                levels = map(as_text, self.levels[columns[0]])
                absent = [level for level in levels if f"{factor}[{level}]" not in names]
                if len(absent) == 1 and "contr." not in factor:
                    found.append(f"{columns[0]} = {absent[0]!r}")
        return [f"Reference levels: {', '.join(found)}."] if found else []

    def _column(self, table: Table, name: str) -> pd.Series | np.ndarray:
        if name in self._truths:
            values = table.numbers(name)
            table.refuse((values != 0) & (values != 1), name, values, "It must be True or False.")
            return values == 1
        if name not in self.levels:
            return table.numbers(name)
        levels, column = self.levels[name], table.categories(name)
        codes = levels.get_indexer(column.cat.categories)[column.cat.codes]
        table.refuse(codes < 0, name, column, f"The fitted levels are {listed(levels)}.")
        if not table.is_text(name) and self._computed_with(name):
            return table.numbers(name)
        if levels.dtype.kind == "f" and all(level.is_integer() for level in levels):
            levels = levels.astype(int)
        return pd.Series(pd.Categorical.from_codes(codes, levels))

    def _uses(self, name: str) -> list[str]:
        alias = self.formula.alias(name)
        return [str(part) for term in self.terms for part in term.factors if alias in str(part)]

    def _computed_with(self, name: str) -> bool:
        return not all(use.startswith(("C(", "factor(", "relevel(")) for use in self._uses(name))

    def _compared(self, name: str) -> bool:
        return all(re.search("[=!]=| in ", use) for use in self._uses(name))

    def _check_size(self, rows: int) -> None:
        sizes = {name: len(x) for name, x in self.levels.items() if not self._compared(name)}
        for name, size in sizes.items():
            if size > MAX_LEVELS or size == rows > 2:
                raise ValueError(
                    f"Column {name!r} has {size:,} levels in {rows:,} rows, too many for a "
                    f"coefficient each. Leave it out, or use it as a group: (1 | {name})."
                )
            if size < 2:
                raise ValueError(
                    f"Column {name!r} is {listed(self.levels[name])} in every row, so it can "
                    "explain nothing. Leave it out of the formula."
                )
        width = sum(
            math.prod(sizes.get(name, 1) for name in self.formula.columns([term]))
            for term in self.terms
        )
        if rows * width > MAX_CELLS:
            raise ValueError(
                f"The formula makes about {width:,} columns of {rows:,} rows, and the limit is "
                f"{MAX_CELLS:,} cells. Use fewer terms, or write many levels as (1 | group)."
            )


class Grouping:
    """The combinations of some columns' values that occur, numbered in sorted order."""

    def __init__(self, by: Iterable[str], table: Table) -> None:
        self.by = tuple(by)
        self.name = ":".join(self.by)
        self.codes, self._keys = self._factorised(table)
        self.levels = [":".join(key) for key in self._keys]
        if len(set(self._keys)) < len(self._keys):
            twice = Counter(self.levels).most_common(1)[0][0]
            raise ValueError(
                f"The group {self.name!r} holds {twice!r} as values of two types, such as a number "
                "and text. Give the column one type."
            )
        if len(self.levels) < 2:
            raise ValueError(
                f"The group {self.name!r} has only the level {self.levels[0]!r}, so its effect "
                "cannot be told from the intercept. Leave the term out."
            )

    def new_codes(self, table: Table, new_levels: bool) -> np.ndarray:
        """Codes of other rows. Levels that were not fitted are numbered after those that were."""
        codes, keys = self._factorised(table)
        known = {key: number for number, key in enumerate(self._keys)}
        codes = np.array([known.setdefault(key, len(known)) for key in keys], np.int32)[codes]
        if not new_levels and (unseen := codes >= len(self.levels)).any():
            labels = np.array([":".join(key) for key in known], object)
            problem = Message("That level was not fitted. To draw it, pass {new_levels=True}.")
            table.refuse(unseen, self.name, labels[codes], problem)
        return codes

    def unseen(self, table: Table) -> set[tuple[str, ...]]:
        return {*self._factorised(table)[1]} - {*self._keys}

    def _factorised(self, table: Table) -> tuple[np.ndarray, list[tuple[str, ...]]]:
        columns = [table.categories(name).cat for name in self.by]
        codes = np.zeros(len(table), np.int64)
        for column in columns:
            combined = codes * len(column.categories) + column.codes.to_numpy()
            codes, found = pd.factorize(combined, sort=True)
        example = np.empty(len(found), int)
        example[codes] = np.arange(len(codes))
        values = [column.categories[column.codes.to_numpy()[example]] for column in columns]
        # As text, so that a new row's "308", as the summary names it, is the fitted 308.
        return codes.astype(np.int32), list(zip(*(map(as_text, x) for x in values), strict=True))
