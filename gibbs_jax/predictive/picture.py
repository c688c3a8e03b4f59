"""The predictive plot of a fit."""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax.numpy as jnp
import numpy as np

from gibbs_jax.diagnostics.elements import Sites
from gibbs_jax.diagnostics.replicates import MAX_SITES, Replicated, is_binary, plot_replicates
from gibbs_jax.engine import graph
from gibbs_jax.predictive.likelihood import densities
from gibbs_jax.predictive.replay import Observed, Replay, replay_of, spaced
from gibbs_jax.predictive.simulation import simulated
from gibbs_jax.storage.record import Record

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_OBSERVATIONS = 20_000  # of one site in a picture
MIN_REPLICATES, MAX_REPLICATES = 80, 400
_SIMULATED_VALUES = 20_000_000


def plot_predictive(fit: Record, sites: Sites = None) -> Figure:
    """Each observed site against data sets simulated from the posterior. Repeats exactly."""
    with replay_of(fit, "predictive draws") as replay:
        wanted = replay.named(sites, replay.purpose, as_data=True)
        shown = {name: replay.observed[name] for name in wanted[:MAX_SITES]}
        copies = {name: _copies(site) for name, site in shown.items()}
        places = {name: _sample_of(x) for name, x in copies.items()}
        affordable = _SIMULATED_VALUES // sum(site.counted.size for site in shown.values())
        count = int(np.clip(affordable, MIN_REPLICATES, MAX_REPLICATES))
        rows = np.random.default_rng(0).permutation(spaced(replay.draws).size)[:count]
        replicates = replay.evaluate(simulated(replay, [*shown], places), rows)
        panels = {}
        for name, site in shown.items():
            panel = Replicated(
                np.ravel(site.values)[places[name]].astype(float),  # type: ignore[arg-type]
                replicates[name].astype(float),
                is_discrete=site.statement.kind == "integer" or replicates[name].dtype.kind != "f",
                total=int(copies[name].sum()),
                ignores_censoring=site.statement.family.endswith("CensoredDistribution"),
            )
            if is_binary(panel) and not site.statement.event_dim:
                panel = panel._replace(chances=_log_chances(replay, name, places[name], rows))
            panels[name] = panel
    return plot_replicates(panels, len(wanted))


def _log_chances(replay: Replay, name: str, places: np.ndarray, rows: np.ndarray) -> np.ndarray:
    ones = graph.trace(lambda: jnp.ones(replay.observed[name].counted.shape))
    log = densities(replay, [name], values={name: ones})[name]
    scale = replay.observed[name].statement.scale or 1.0
    node = graph.trace(lambda log, scale: (log / scale).ravel()[places], log, scale)
    return replay.evaluate({name: node}, rows)[name]


def _copies(site: Observed) -> np.ndarray:
    """The observations that each element stands for: its weight, if weights are counts by row."""
    weights = site.weights
    are_counts = not site.statement.event_dim and np.ptp(weights) and not np.any(weights % 1)
    return site.counted * weights.astype(int) if are_counts else site.counted


def _sample_of(copies: np.ndarray) -> np.ndarray:
    ends = np.cumsum(copies)
    count = min(ends[-1], MAX_OBSERVATIONS)
    chosen = np.sort(np.random.default_rng(0).choice(ends[-1], count, replace=False))
    return np.searchsorted(ends, chosen, side="right")
