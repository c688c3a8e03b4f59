"""Estimates of how well a fit predicts new units: leave-one-out, and WAIC."""

from __future__ import annotations

import hashlib
import warnings
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from gibbs_jax.diagnostics import ess_mean
from gibbs_jax.diagnostics.elements import BLOCK_VALUES, Sites
from gibbs_jax.diagnostics.tables import Parts, Printed
from gibbs_jax.errors import Message
from gibbs_jax.labels import listed
from gibbs_jax.predictive import pareto
from gibbs_jax.predictive.dependence import Dependence
from gibbs_jax.predictive.fields import given_neighbours
from gibbs_jax.predictive.marginal import Marginal, Request
from gibbs_jax.predictive.replay import Replay, replay_of, spaced
from gibbs_jax.predictive.units import Units, copies_in, request_for, units_of
from gibbs_jax.storage.record import Record

Criterion = Literal["loo", "waic"]

WORK = 2**25  # By default draws are thinned until about this many rows are evaluated in all,
LEAST_DRAWS = 320  # but to no fewer than these.
TOLERANCE = 0.002  # Of the quadrature in the whole score, for each root of the number of units.
MAX_WAIC_VARIANCE = 0.4  # Of one unit's log likelihood (Vehtari, Gelman and Gabry).


@dataclass(frozen=True, eq=False, repr=False)
class Score(Printed):
    """The expected log predictive density of a fit, from `Fit.loo` or `Fit.waic`.

    Attributes:
        criterion: "loo" or "waic".
        pointwise: Each unit's part of `elpd`.
        copies: The number of like observations that each unit stands for, by its weight.
        p: The effective number of parameters, without those that were integrated out.
        error: The standard error from using finitely many draws and quadrature nodes.
        pareto_k: For each unit, the shape of the tail of its weights; None for WAIC.
        doubtful: For each unit, whether its value is unreliable.
        units: The units' labels. Single observations of one site have their places in it, once
            flattened, and other units their numbers in the order of the data.
        membership: For each observation, the place of its unit in `units`.
        unit_words: What the units are.
        integrated: The latent sites of which some or all elements were integrated out.
        draws: The number of draws that were used.
        digest: Equal for fits of the same observations.
        notes: What else a reader must know.
    """

    criterion: Criterion
    pointwise: np.ndarray
    copies: np.ndarray
    p: float
    error: float
    pareto_k: np.ndarray | None
    doubtful: np.ndarray
    units: np.ndarray
    membership: np.ndarray
    unit_words: str
    integrated: tuple[str, ...]
    draws: int
    digest: str
    notes: tuple[str, ...]

    @property
    def elpd(self) -> float:
        """The sum over the units. Higher is better; times -2 it is on the scale of a deviance."""
        return float(self.pointwise.sum())

    @property
    def se(self) -> float:
        """The standard error of `elpd` from having seen only these units."""
        return standard_error(self.pointwise, self.copies)

    def _parts(self) -> Parts:
        title = {"loo": "Leave-one-out", "waic": "WAIC"}[self.criterion]
        lines = [
            f"{title} over {len(self.units):,} {self.unit_words}, from {self.draws:,} draws",
            f"elpd = {self.elpd:.2f} (SE {self.se:.2f}; Monte Carlo SE {self.error:.2g})",
            f"Effective parameters = {self.p:.1f}",
        ]
        lines += [f"Integrated out: {', '.join(self.integrated)}"] if self.integrated else []
        return [Message.lines([*lines, *self.notes])]


def standard_error(pointwise: np.ndarray, copies: np.ndarray) -> float:
    count = copies.sum()
    squares = copies @ (pointwise / copies - pointwise.sum() / count) ** 2
    return float(np.sqrt(count * squares / (count - 1)))


def error_of_mean(values: np.ndarray) -> float:
    """The Monte Carlo standard error of the mean of values shaped (chain, draw)."""
    return float(values.std() / np.sqrt(np.fmin(ess_mean(values), values.size)))


def likelihood_sites(replay: Replay, sites: Sites) -> tuple[list[str], list[str]]:
    """The sites that count as data, and a note if factors were taken for a part of the prior."""
    names = replay.named(sites, replay.purpose, as_data=False)
    factors = [name for name in names if replay.observed[name].statement.family == "Unit"]
    if sites is not None or replay.parts or len(factors) in (0, len(names)):
        return names, []
    note = Message(
        "The factors {} count as prior. If they hold data, name them in {`sites`} too.",
        listed(factors),
    )
    return [name for name in names if name not in factors], [note]


def score(
    fit: Record, criterion: Criterion, by: Any, sites: Sites, integrate: bool, draws: int | None
) -> Score:
    """See `Fit.loo`."""
    purpose = {"loo": "leave-one-out", "waic": "WAIC"}[criterion]
    with replay_of(fit, purpose) as replay:
        names, notes = likelihood_sites(replay, sites)
        dependence = Dependence(replay)
        units = units_of(fit, dependence, names, by)
        _check_units(dependence, units, purpose)
        request, count = request_for(dependence, units, integrate), len(units.names)
        if integrate and (wider := given_neighbours(dependence, request)):
            added = (0, len(wider.observed) - len(dependence.observed))
            units = units._replace(of_row=np.pad(units.of_row, added, constant_values=-1))
            dependence, request = wider, request_for(wider, units)
        tolerance, rows = TOLERANCE * np.sqrt(count), spaced(replay.draws)
        marginal = Marginal(dependence, request, replay.draws, rows, tolerance)
        total = rows.size
        rows = spaced(
            replay.draws, max(LEAST_DRAWS, WORK // marginal.work) if draws is None else draws
        )
        if rows.size < pareto.MIN_DRAWS:
            raise ValueError(f"{pareto.MIN_DRAWS} draws or more are needed for {purpose}.")
        first, logs = _log_likelihoods(replay, marginal, rows.ravel(), units)
        digest = _digest(replay, names)
        notes += _omissions(dependence, request, count) if integrate else []

    step = max(1, 2 * BLOCK_VALUES // rows.size)
    copies = copies_in(dependence, request)
    spans = (np.s_[k : k + step] for k in range(0, count, step))
    *parts, influence = zip(
        *(_estimates(logs[:, x], copies[x], criterion) for x in spans), strict=True
    )
    fitted, elpd, shapes, doubtful = map(np.concatenate, parts)
    doubts = [_doubt(criterion, units, doubtful, rows.size, total)] if doubtful.any() else []
    if not marginal.error <= 10 * tolerance:
        doubts.append(f"The quadrature did not settle, and may be off by {marginal.error:.2g}.")
    for doubt in doubts:
        warnings.warn(doubt, stacklevel=3)
    error = error_of_mean(np.sum(influence, axis=0, dtype=float).reshape(rows.shape))
    return Score(
        criterion,
        pointwise=first + copies * elpd,
        copies=copies,
        p=float(copies @ (fitted - elpd)),
        error=float(np.hypot(error, marginal.error)),
        pareto_k=shapes if criterion == "loo" else None,
        doubtful=doubtful,
        units=units.names,
        membership=units.of_row[units.order],
        unit_words=units.words,
        integrated=dependence.nodes_of(dependence.sites_with(request.integrated)),
        draws=rows.size,
        digest=digest,
        notes=(*notes, *doubts),
    )


def _check_units(dependence: Dependence, units: Units, purpose: str) -> None:
    if len(units.names) < 2:
        raise ValueError(
            f"The data are one unit, but two or more are needed for {purpose}. Write the "
            "likelihood row by row, and not as one multivariate value or one summed factor."
        )
    for name in dependence.sites_with(units.of_row[dependence.prior] >= 0):
        raise dependence.replay.reader.statements[name].place.error(
            "its values are partly missing, and other sites read the imputed parts.",
            "Leave out those rows, or name only the other observed sites.",
        )


def _log_likelihoods(
    replay: Replay, marginal: Marginal, rows: np.ndarray, units: Units
) -> tuple[np.ndarray, np.ndarray]:
    """The first draw's, and all draws' differences from those, which 32 bits hold well enough."""
    replay.check_room(4 * len(rows) * marginal.size)
    logs, step = np.empty((len(rows), marginal.size), np.float32), marginal.chunk
    for start in range(0, len(rows), step):
        values = marginal(replay.draws, rows[start : start + step])
        if not np.isfinite(values.sum()):
            unit = units.names[np.argmin(np.isfinite(values).all(axis=0))]
            raise ValueError(
                f"The likelihood of unit {unit} is not finite at some draws, so it cannot be used "
                f"for {replay.purpose}. Check that the draws are this model's."
            )
        if not start:
            first = values[0].copy()
        np.subtract(values, first, out=logs[start : start + step], casting="same_kind")
    return first, logs


def _estimates(
    logs: np.ndarray, copies: np.ndarray, criterion: Criterion
) -> tuple[np.ndarray, ...]:
    """For one copy of each unit: the log of its mean likelihood, and then as in `LeftOut`."""
    logs = np.ascontiguousarray(logs.T) / copies[:, None].astype(logs.dtype)
    highest = logs.max(axis=1, keepdims=True)
    likelihoods = np.exp(logs - highest)
    mean = likelihoods.mean(axis=1, dtype=float)
    fitted = highest[:, 0] + np.log(mean)
    if criterion == "loo":
        return fitted, *pareto.left_out(logs, copies)
    squares = np.square(logs - logs.mean(axis=1, keepdims=True))
    variance = squares.sum(axis=1, dtype=float) / (logs.shape[1] - 1)
    influence = (copies / mean) @ likelihoods - copies @ squares
    return fitted, fitted - variance, variance, variance > MAX_WAIC_VARIANCE, influence


def _doubt(criterion: Criterion, units: Units, doubtful: np.ndarray, used: int, total: int) -> str:
    some = (
        f"{doubtful.sum():,} of {len(doubtful):,} units ({listed(units.names[doubtful].tolist())})"
    )
    if criterion == "waic":
        return f"WAIC is unreliable for {some}, whose likelihoods vary widely. Use leave-one-out."
    return Message(
        "Pareto k is above {:.2f} for {}, so their scores may be too high. {}Leave out smaller "
        "units, refit without these, or use a model that they sway less.",
        pareto.threshold(used),
        some,
        Message("Raise {`draws`} to {}. ", total) if used < total else "",
    )


def _omissions(dependence: Dependence, request: Request, units: int) -> list[str]:
    """Given a discrete state for each unit, a score can be far too high with no other sign."""
    is_left = request.rows[dependence.prior] & ~request.integrated
    left = [
        name
        for name in dependence.sites_with(is_left)
        if dependence.kind(name) == "integer" and dependence.variables[name].size >= units
    ]
    if not left:
        return []
    note = (
        f"The score is conditional on {listed(left)}, which could not be summed out. It is too "
        "high if a unit's data can rule out some values of those."
    )
    warnings.warn(note, stacklevel=4)
    return [note]


def _digest(replay: Replay, names: list[str]) -> str:
    """Of the observed values in order, and of their weights, whatever their shapes and names."""
    columns = []
    for name in names:
        site = replay.observed[name]
        event = (..., *[None] * (site.counted.ndim - len(site.statement.shape)))
        values = np.zeros(()) if site.values is None else site.values
        parts = np.asarray(replay.positions(name))[event], site.weights[event], values
        columns.append([np.broadcast_to(x, site.counted.shape)[site.counted] for x in parts])
    positions, *table = map(np.concatenate, zip(*columns, strict=True))
    ordered = np.array(table, float)[:, np.argsort(positions, kind="stable")] + 0.0
    return hashlib.sha256(ordered.tobytes()).hexdigest()
