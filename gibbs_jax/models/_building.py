"""From a formula and a table to the arguments of a regression, for fitted rows and new ones."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np

from gibbs_jax.errors import Message
from gibbs_jax.models._coefficients import Coefficients, Scale, leverage
from gibbs_jax.models._design import Encoder
from gibbs_jax.models._effects import AT_MEANS, Effects, group_effects
from gibbs_jax.models._families import Binomial, Family
from gibbs_jax.models._formula import Formula, parse
from gibbs_jax.models._ready import ROUNDING, Given, Names, Priors, ReadyModel
from gibbs_jax.tables.table import Table, column_names

FIRST = ("intercept", "beta", "cutpoint", "included", "inclusion", "tau", "sigma", "df")


class Regression:
    """The parts of one regression, and all that its terms have learnt from the fitted rows.

    Attributes:
        model: `function` with these parts and the fitted rows' arrays.
    """

    columns: tuple[str, ...]
    levels: tuple[str, ...]

    def __init__(
        self,
        function: Callable[..., None],
        family: Family,
        text: str,
        data: Any,
        weighted_by: str | None,
        given: Given,
        drop_missing: bool,
        shrink: Callable[..., Any] | None = None,
    ) -> None:
        options = function, deepcopy(family), text, data, weighted_by
        self._again = partial(Regression, *options, drop_missing=drop_missing, shrink=shrink)
        if not isinstance(weighted_by, str | None):
            raise ValueError("weights must be the name of a column. Add them to the data.")
        extra = [value for value in family.options.values() if isinstance(value, str)]
        counted = [weighted_by] if weighted_by else []
        formula = parse(text, column_names(data) if isinstance(text, str) else (), extra + counted)
        family.check_formula(formula)
        priors, names = Priors(given), Names()
        extra += formula.columns(formula.trials)
        self.family, self._given, self._grouping = family, dict(given or {}), formula.grouping
        self._ungrouped = [*formula.columns([*formula.fixed, *formula.offsets]), *extra]
        used = [*formula.columns(formula.predictors), *formula.grouping, *extra]
        self.columns = tuple(dict.fromkeys(used))
        table = _complete_rows(data, formula, [*self.columns, *counted], drop_missing, names)
        weights = _weights(table, weighted_by, names) if weighted_by else None

        self._fixed = fixed = Encoder(formula, formula.fixed, table)
        self._offsets, matrix = _offsets(formula, table), fixed(table)
        self.effects = effects = group_effects(formula, table, weights, priors)
        if not (fixed.names or fixed.has_intercept or effects):
            raise ValueError(f"The formula {text!r} has nothing to estimate. Add a term.")
        self._per_row = _per_row(family, formula, table)
        arrays = self._per_row(table) | ({} if weights is None else {"weights": weights})
        y, self.levels = _response(family, formula, table, arrays, names), family.levels
        arrays |= self._offsets(table)
        scale = family.scale(y, arrays.get("offset", 0.0), arrays)
        if not scale.spread:
            raise ValueError(
                "The offset fits the response exactly, so there is nothing to estimate."
            )

        by_group = [f"{kind}_{each.name}" for kind in ("sd", "cor", "effect") for each in effects]
        if scale.shape:
            names.axis("outcome", family.levels[1:], ["intercept", "beta", *by_group])
        shrink = shrink and partial(shrink, len(y) if weights is None else weights.sum())
        wide = _for_coefficients(scale, family, fixed.has_intercept, matrix)
        apart = _shared_with_groups(matrix, fixed.names, effects)
        self.coefficients = coefficients = Coefficients(
            matrix, weights, fixed.names, fixed.has_intercept, wide, apart, shrink, priors, names
        )
        family.choose_priors(scale, priors, names)
        centres = dict(zip(fixed.names, coefficients.centres, strict=True))
        slopes = [x for each in effects for x in each.choose_priors(scale, centres, priors, names)]
        arrays |= _stacked(groups=[each.grouping.codes for each in effects], slopes=slopes)
        X = coefficients.to_working(matrix)
        if family.has_noise:
            _check_noise_is_left(y - arrays.get("offset", 0.0), X, coefficients, effects)

        names.dims["y"] = ("observation",)
        names.notes += fixed.references()
        names.order += [*FIRST, "concentration", *by_group]
        self.model = names.attach(ReadyModel(function, self, X=X, y=y, **arrays), priors.words())
        self.model._rows = self

    def groupings(self) -> dict[str, np.ndarray]:
        return {x.name: np.array(x.grouping.levels)[x.grouping.codes] for x in self.effects}

    def arguments(self, data: Any, new_levels: bool, groups: bool) -> dict[str, Any]:
        """Those that change, for new rows or else for the fitted ones."""
        unused = ["weights", *(() if groups else ("groups", "slopes"))]
        found: dict[str, Any] = {name: None for name in unused if name in self.model.keywords}
        if data is None:
            return found
        if absent := [name for name in self._grouping if groups and name not in column_names(data)]:
            raise ValueError(
                Message(
                    "The new rows lack the group {!r}. To predict for a group that was not fitted, "
                    "give it any new level and pass {new_levels=True}; or pass {groups=False}.",
                    absent[0],
                )
            )
        needed, effects = (self.columns, self.effects) if groups else (self._ungrouped, [])
        rows = Table(data, needed)
        rows.require(needed, "A prediction needs it. Fill it in, or leave the row out.")
        codes = [each.grouping.new_codes(rows, new_levels) for each in effects]
        found["X"] = self.coefficients.to_working(self._fixed(rows))
        found |= self._per_row(rows) | self._offsets(rows)
        found |= _stacked(groups=codes, slopes=[x for e in effects for x in e.new_slopes(rows)])
        unseen = [max(int(x.max()) + 1 - e.levels, 0) for x, e in zip(codes, effects, strict=True)]
        return found | ({"unseen": tuple(unseen)} if any(unseen) else {})

    def unseen(self, data: Any) -> dict[str, set[tuple[str, ...]]]:
        """For each grouping, the levels of new rows that were not fitted."""
        rows = Table(data, self.columns)
        return {each.grouping.name: each.grouping.unseen(rows) for each in self.effects}

    def as_saved(self, priors: Mapping[str, str]) -> ReadyModel | None:
        """Defaults for correlated effects once applied at the means, as one's own priors do."""
        moved = {
            name: words
            for name, words in self.model.labels().priors.items()
            if name.startswith("cor_")
            and words.partition(", at ")[0] + AT_MEANS == priors.get(name) != words
        }
        if not moved:
            return None
        own = {name: words.partition(", at ")[0] for name, words in moved.items()}
        with warnings.catch_warnings(action="ignore"):  # They have been given once.
            return self._again(self._given | own).model


def _weights(table: Table, name: str, names: Names) -> np.ndarray:
    weights = table.numbers(name)
    table.refuse(weights < 0, name, weights, "A weight must be 0 or more.")
    names.notes += table.drop(weights == 0, f"{name} is 0")
    names.notes.append(f"Each row counts as often as {name} says: {weights.sum():,.6g} in all.")
    return weights[weights > 0]


def _complete_rows(
    data: Any, formula: Formula, needed: Sequence[str], drop_missing: bool, names: Names
) -> Table:
    responses = formula.columns([formula.response])
    table = Table(data, dict.fromkeys([*responses, *needed]))
    # Such a row says nothing about the parameters, so imputing it would give the same posterior.
    for note in table.drop(table.missing(responses), f"{' or '.join(responses)} is missing"):
        names.notes.append(note)
        if not drop_missing:
            warnings.warn(note, stacklevel=5)
    if not drop_missing:
        table.require(
            needed, Message("Fill it in, or pass {drop_missing=True} to leave such rows out.")
        )
    gaps = [name for name in needed if table.missing([name]).any()]
    names.notes += table.drop(table.missing(gaps), f"{' or '.join(gaps)} is missing")
    return table


def _response(
    family: Family, formula: Formula, table: Table, arrays: dict[str, np.ndarray], names: Names
) -> np.ndarray:
    name = formula.restored(formula.response)
    if formula.plain(formula.response):
        y = np.array(family.column(table, name, names))
    elif (made := Encoder(formula, [formula.response], table)(table)).shape[1] == 1:
        y = made[:, 0]
    else:
        raise ValueError(f"The response {name!r} makes {made.shape[1]} columns, and must make one.")
    return family.checked(y, name, table, arrays, names)


def _per_row(
    family: Family, formula: Formula, table: Table
) -> Callable[[Table], dict[str, np.ndarray]]:
    """The family's arrays. With `cbind(successes, failures)`, their sum gives the trials."""
    if not formula.trials:
        return family.per_row
    if not isinstance(family, Binomial) or family.options or family.success is not None:
        raise ValueError(
            Message("cbind() is for logistic and probit, without {trials=} or {success=}.")
        )
    for name in formula.columns(formula.trials):
        table.numbers(name)  # Text would be coded as indicators.
    encoder, label = Encoder(formula, formula.trials, table), "successes + failures"
    family.options["trials"] = label  # The response is then read as counts.
    return lambda rows: {"trials": rows.counts(encoder(rows)[:, 0], label)}


def _offsets(formula: Formula, table: Table) -> Callable[[Table], dict[str, np.ndarray]]:
    if not formula.offsets:
        return lambda rows: {}
    for name in formula.columns(formula.offsets):
        table.numbers(name)  # Text would be coded as indicators.
    encoder = Encoder(formula, formula.offsets, table)
    return lambda rows: {"offset": encoder(rows).sum(axis=1)}


def _stacked(**lists: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
    return {name: np.stack(rows) for name, rows in lists.items() if rows}


def _for_coefficients(scale: Scale, family: Family, centred: bool, matrix: np.ndarray) -> Scale:
    """The scale, wide enough for whatever the coefficients must account for."""
    spread = scale.spread * (1.0 if family.has_noise else leverage(matrix))
    if centred:
        return scale._replace(spread=spread)
    return Scale(0 * abs(scale.centre), scale.unit, float(np.hypot(spread, scale.centre).max()))


def _shared_with_groups(
    matrix: np.ndarray, columns: Sequence[str], effects: Sequence[Effects]
) -> dict[str, bool]:
    """Columns that trade off against group effects, and whether to centre each.

    The planner sees the trade only if they are unmixed, and centred as their slopes are.
    """
    slopes = {name: centred for each in effects for name, centred in each.slopes.items()}
    return {
        name: slopes.get(name, True)
        for name, column in zip(columns, matrix.T, strict=True)
        if name in slopes or any(each.is_constant(column) for each in effects)
    }


def _check_noise_is_left(
    y: np.ndarray, X: np.ndarray, coefficients: Coefficients, effects: Sequence[Effects]
) -> None:
    """Where the response is fitted exactly, the posterior of sigma is improper."""
    for each in effects:
        if each.is_constant(y) and len(each.sloped) < len(each.columns):
            raise ValueError(
                f"The response has one value for each level of {each.name!r}, so the group's "
                "effects cannot be told from the noise. Leave that term out."
            )
    if len(y) <= X.shape[1] + 1:
        return
    residual = y - y.mean() if coefficients.intercept else y
    gram = np.linalg.pinv(X.T @ X, hermitian=True)
    for _ in range(2):  # The second pass removes the first one's rounding error.
        residual = residual - X @ (gram @ (residual @ X))
    if np.abs(residual).max() <= ROUNDING / 30 * np.abs(y).max():
        raise ValueError(
            "The predictors fit the response exactly, so there is no noise to estimate. "
            "Leave out the predictor that the response was computed from."
        )
