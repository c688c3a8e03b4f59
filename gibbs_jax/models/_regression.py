"""Regressions from a formula. They share one NumPyro model, and differ in family and prior."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import numpyro
from jax import Array

from gibbs_jax.errors import Message
from gibbs_jax.models._coefficients import Coefficients, Horseshoe, Scale, SpikeAndSlab, leverage
from gibbs_jax.models._design import Encoder
from gibbs_jax.models._effects import Effects, group_effects
from gibbs_jax.models._families import Binomial, Censored, Family, Poisson, StudentT
from gibbs_jax.models._formula import Formula, parse
from gibbs_jax.models._ready import ROUNDING, Given, Names, Priors, ReadyModel
from gibbs_jax.tables.table import Table, column_names


class Parts(NamedTuple):
    family: Family
    coefficients: Coefficients
    effects: Sequence[Effects]


def regression(
    parts: Parts,
    X: Array,
    y: Array | None = None,
    offset: Array | None = None,
    groups: Any = (),
    slopes: Any = (),
    unseen: Sequence[int] | None = None,
    trials: Array | None = None,
    lower: Array | None = None,
    upper: Array | None = None,
) -> None:
    """`groups` has a row of codes for each grouping, and `slopes` one for each varying slope."""
    sigma = parts.family.noise()
    working = parts.coefficients.sample(X, sigma)
    predictors = iter(slopes)
    for number, effects in enumerate(parts.effects):
        own = [next(predictors) for _ in effects.sloped]
        working += effects.sample(groups[number], own, unseen[number] if unseen else 0)
    centre, unit, _ = parts.coefficients.scale
    mean = unit * working + (centre if offset is None else centre + offset)
    per_row: dict[str, Any] = {"trials": trials, "lower": lower, "upper": upper}
    law = parts.family.law(mean, sigma, {k: x for k, x in per_row.items() if x is not None})
    with numpyro.plate("observation", len(X)):
        numpyro.sample("y", law, obs=y)


def linear(
    formula: str, data: Any, *, priors: Given = None, drop_missing: bool = False
) -> ReadyModel:
    """Linear regression with normal errors. The other regressions take these arguments too.

    Args:
        formula: Such as `y ~ x + offset(z) + (1 | group)`, as in R's lme4.
        data: A pandas or polars frame, or a dict of columns.
        priors: NumPyro distributions, or text such as "Normal(0, 5)", by the name of a site or
            coefficient. They are in the data's units. The defaults scale with the data.
        drop_missing: Whether to leave out rows with a missing predictor or group, and report how
            many. Otherwise they are an error. Rows with no response always are left out, with a
            warning.
    """
    return _build(Family(), formula, data, priors, drop_missing)


def robust(
    formula: str,
    data: Any,
    *,
    df: float | None = 4,
    priors: Given = None,
    drop_missing: bool = False,
) -> ReadyModel:
    """Regression with Student-t errors of `df` degrees of freedom. None estimates them."""
    return _build(StudentT(df), formula, data, priors, drop_missing)


def censored(
    formula: str,
    data: Any,
    *,
    lower: float | str | None = None,
    upper: float | str | None = None,
    priors: Given = None,
    drop_missing: bool = False,
) -> ReadyModel:
    """Linear regression in which a response at its limit, a number or a column, is censored."""
    return _build(Censored(lower, upper), formula, data, priors, drop_missing)


def logistic(
    formula: str,
    data: Any,
    *,
    trials: int | str | None = None,
    success: Any = None,
    priors: Given = None,
    drop_missing: bool = False,
) -> ReadyModel:
    """Logistic regression of two levels, of which `success` is 1, or of counts out of `trials`."""
    return _build(Binomial(False, trials, success), formula, data, priors, drop_missing)


def probit(
    formula: str,
    data: Any,
    *,
    trials: int | str | None = None,
    success: Any = None,
    priors: Given = None,
    drop_missing: bool = False,
) -> ReadyModel:
    """Probit regression of two levels, of which `success` is 1, or of counts out of `trials`."""
    return _build(Binomial(True, trials, success), formula, data, priors, drop_missing)


def poisson(
    formula: str, data: Any, *, priors: Given = None, drop_missing: bool = False
) -> ReadyModel:
    """Poisson regression with a log link. For exposures, add `offset(log(t))` to the formula."""
    return _build(Poisson(), formula, data, priors, drop_missing)


def horseshoe(
    formula: str,
    data: Any,
    *,
    expected: float | None = None,
    priors: Given = None,
    drop_missing: bool = False,
) -> ReadyModel:
    """Linear regression that shrinks all but about `expected` coefficients towards zero."""
    return _build(Family(), formula, data, priors, drop_missing, partial(Horseshoe, expected))


def spike_slab(
    formula: str,
    data: Any,
    *,
    expected: float | None = None,
    priors: Given = None,
    drop_missing: bool = False,
) -> ReadyModel:
    """Linear regression in which all but about `expected` coefficients are exactly zero."""
    return _build(Family(), formula, data, priors, drop_missing, partial(SpikeAndSlab, expected))


def _build(
    family: Family,
    text: str,
    data: Any,
    given: Given,
    drop_missing: bool,
    shrink: Callable[..., Any] | None = None,
) -> ReadyModel:
    extra = [value for value in family.options.values() if isinstance(value, str)]
    formula = parse(text, column_names(data) if isinstance(text, str) else (), extra)
    priors, names = Priors(given), Names()
    extra += formula.columns(formula.trials)
    needed = list(dict.fromkeys([*formula.columns(formula.predictors), *formula.grouping, *extra]))
    table = _complete_rows(data, formula, needed, drop_missing, names)

    fixed, offsets = Encoder(formula, formula.fixed, table), _offsets(formula, table)
    matrix, effects = fixed(table), group_effects(formula, table)
    if not (fixed.names or fixed.has_intercept or effects):
        raise ValueError(f"The formula {text!r} has nothing to estimate. Add a term.")
    per_row = _per_row(family, formula, table)
    arrays = per_row(table)
    y = _response(family, formula, table, arrays, names)
    arrays |= offsets(table)
    scale = family.scale(y, arrays.get("offset", 0.0), arrays)
    if not scale.spread:
        raise ValueError("The offset fits the response exactly, so there is nothing to estimate.")

    shrink = shrink and partial(shrink, len(y))
    wide = _for_coefficients(scale, family, fixed.has_intercept, matrix)
    apart = _shared_with_groups(matrix, fixed.names, effects)
    coefficients = Coefficients(
        matrix, fixed.names, fixed.has_intercept, wide, apart, shrink, priors, names
    )
    family.choose_priors(scale, priors, names)
    centres = dict(zip(fixed.names, coefficients.centres, strict=True))
    slopes = [x for each in effects for x in each.choose_priors(scale, centres, priors, names)]
    arrays |= _stacked(groups=[each.grouping.codes for each in effects], slopes=slopes)
    X = coefficients.to_working(matrix)
    if family.has_noise:
        _check_noise_is_left(y - arrays.get("offset", 0.0), X, coefficients, effects)

    def encode(new: Any, new_levels: bool) -> dict[str, Any]:
        if absent := [name for name in formula.grouping if name not in column_names(new)]:
            raise ValueError(
                f"The new rows lack the group {absent[0]!r}. To predict for a group that was not "
                "fitted, give it any new level and pass new_levels=True."
            )
        rows = Table(new, needed)
        rows.require(needed, "A prediction needs it. Fill it in, or leave the row out.")
        codes = [each.grouping.new_codes(rows, new_levels) for each in effects]
        found = {"X": coefficients.to_working(fixed(rows))} | per_row(rows) | offsets(rows)
        found |= _stacked(groups=codes, slopes=[x for e in effects for x in e.new_slopes(rows)])
        unseen = [max(int(x.max()) + 1 - e.levels, 0) for x, e in zip(codes, effects, strict=True)]
        return found | ({"unseen": tuple(unseen)} if any(unseen) else {})

    names.dims["y"] = ("observation",)
    names.notes += fixed.references()
    names.order += ["intercept", "beta", "included", "inclusion", "tau", "sigma", "df"]
    names.order += [f"{kind}_{each.name}" for kind in ("sd", "cor", "effect") for each in effects]
    model = ReadyModel(regression, Parts(family, coefficients, effects), X=X, y=y, **arrays)
    model._encode = encode
    return names.attach(model, priors.words())


def _complete_rows(
    data: Any, formula: Formula, needed: Sequence[str], drop_missing: bool, names: Names
) -> Table:
    responses = formula.columns([formula.response])
    table = Table(data, dict.fromkeys([*responses, *needed]))
    # Such a row says nothing about the parameters, so imputing it would give the same posterior.
    for note in table.drop(table.missing(responses), f"{' or '.join(responses)} is missing"):
        names.notes.append(note)
        if not drop_missing:
            warnings.warn(note, stacklevel=4)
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
    return Scale(0.0, scale.unit, float(np.hypot(spread, scale.centre)))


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
