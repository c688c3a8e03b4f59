"""The deviance information criterion, in the two forms that users of JAGS report."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass

import jax
import numpy as np

from gibbs_jax.diagnostics.elements import Sites
from gibbs_jax.diagnostics.tables import Parts, Printed
from gibbs_jax.engine import graph
from gibbs_jax.engine.graph import Node
from gibbs_jax.errors import Message, ModelError
from gibbs_jax.predictive.likelihood import densities
from gibbs_jax.predictive.replay import Evaluator, Replay, replay_of, spaced
from gibbs_jax.predictive.scores import LEAST_DRAWS, WORK, error_of_mean, likelihood_sites
from gibbs_jax.predictive.simulation import simulated
from gibbs_jax.storage.record import Record

SIMULATION_COST = 8  # In evaluations of the density.
RULED_OUT = 700.0  # NumPyro gives an impossible outcome the log of the smallest float, or less.


@dataclass(frozen=True, repr=False)
class DIC(Printed):
    """The deviance is -2 times the log likelihood given all latent sites, as in JAGS.

    Attributes:
        deviance: Its posterior mean.
        penalty: Plummer's pD, as in rjags's `dic.samples`: the mean divergence between the laws
            of the data at two draws. It is NaN where that is infinite or cannot be simulated.
        p_v: Half the variance of the deviance, which R2jags and jagsUI report as pD.
        error: The Monte Carlo standard error of `value`.
        draws: The number of draws that were used.
        notes: What else a reader must know.
    """

    deviance: float
    penalty: float
    p_v: float
    error: float
    draws: int
    notes: tuple[str, ...]

    @property
    def value(self) -> float:
        """The penalised deviance of `dic.samples`. Lower is better."""
        return self.deviance + self.penalty

    @property
    def value_v(self) -> float:
        """The DIC of R2jags and jagsUI."""
        return self.deviance + self.p_v

    def _parts(self) -> Parts:
        lines = [f"Mean deviance = {self.deviance:.2f}, from {self.draws:,} draws"]
        if np.isfinite(self.penalty):
            lines.append(
                f"DIC = {self.value:.2f} with pD = {self.penalty:.2f}, as in rjags "
                f"(Monte Carlo SE {self.error:.2g})"
            )
        lines.append(f"DIC = {self.value_v:.2f} with pV = {self.p_v:.2f}, as in R2jags")
        return [Message.lines([*lines, *self.notes])]


def dic(fit: Record, sites: Sites, draws: int | None) -> DIC:
    """See `Fit.dic`."""
    with replay_of(fit, "DIC") as replay:
        names, notes = likelihood_sites(replay, sites)
        logs = densities(replay, names)
        size = sum(log.size for log in logs.values())
        rows = spaced(replay.draws, max(LEAST_DRAWS, WORK // size) if draws is None else draws)
        total = graph.trace(lambda logs: -2 * sum(x.sum() for x in logs.values()), logs)
        if replay.parts and sites is None:  # JAGS's own has the zeros trick's constant.
            total = replay.reader.deterministic.get("deviance", total)
        deviances = replay.evaluate({"": total}, rows)[""]
        pairs = spaced(replay.draws, min(rows.size, max(WORK // SIMULATION_COST // size, 64)))
        pairs = pairs if draws is None else rows
        divergences = np.full(pairs.shape, np.nan)
        if all(replay.observed[name].values is not None for name in names):
            with suppress(ModelError):
                divergences = _divergences(replay, names, pairs)
    error = np.nan
    if np.isfinite(divergences).all():
        # Each pair's error is shared with two others, through the draws that they have in common.
        error = np.hypot(error_of_mean(deviances), np.sqrt(2) * error_of_mean(divergences))
    else:
        notes.append(
            "There is no pD: the data cannot be simulated, or one draw rules out data that another "
            "allows. Leave-one-out suits such models."
        )
    penalty, p_v = float(divergences.mean()), float(deviances.var(ddof=1) / 2)
    return DIC(float(deviances.mean()), penalty, p_v, float(error), rows.size, tuple(notes))


def _divergences(replay: Replay, names: list[str], rows: np.ndarray) -> np.ndarray:
    """The log ratio of two draws' densities, at data simulated from the first.

    The second is from the next chain, or half of a lone chain away.
    """
    nodes = simulated(replay, names)
    values: dict[str, Node] = jax.tree.map(graph.variable, nodes)
    simulate = Evaluator(replay, nodes, replay.draws, rows.size)
    logs = densities(replay, names, values=values)
    density = Evaluator(replay, logs, replay.draws, simulate.size, each=values)
    first = rows.ravel()
    second = np.roll(first, rows.shape[1] if len(rows) > 1 else rows.size // 2)
    found = np.zeros(rows.size)
    for span in density.spans(rows.size):
        data = simulate(replay.draws, first[span])
        own, other = (density(replay.draws, x[span], each=data) for x in (first, second))
        for name in names:
            ratios = (own[name] - other[name]).reshape(len(own[name]), -1)
            is_ruled_out = (
                replay.observed[name].statement.kind == "integer" and ratios.max() > RULED_OUT
            )
            found[span] += np.nan if is_ruled_out else ratios.sum(axis=1)
    return np.where(np.isfinite(found), found, np.nan).reshape(rows.shape)
