"""Observed data against data sets simulated from the posterior."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from gibbs_jax.diagnostics.panels import GRID_POINTS, bulk, smoothed, wrapped
from gibbs_jax.diagnostics.tables import shortened

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_SITES = 9
MAX_CURVES = 40
MIN_BARS, MAX_BARS = 12, 40
MAX_GROUPS, MIN_GROUP = 10, 15
MIN_SMOOTHED = 20  # observations, below which each is shown by itself
POINT_MASS = 0.05  # The share of simulated values that are equal, beyond which none is smoothed.
MAX_LETTERS = 40


class Replicated(NamedTuple):
    observed: np.ndarray  # (observation,)
    simulated: np.ndarray  # (data set, observation)
    is_discrete: bool
    total: int  # The number of observations, of which these may be a sample.
    ignores_censoring: bool = False
    chances: np.ndarray | None = None  # Like `simulated`: what rises with the chance of a 1.


def plot_replicates(sites: Mapping[str, Replicated], total: int) -> "Figure":
    """A panel for each site, out of `total`, in the form that suits its kind of data."""
    figure, grid = wrapped(len(sites), *((6.4, 4) if len(sites) == 1 else (4.6, 3.3)))
    titles = shortened(list(sites), MAX_LETTERS)
    for axes, title, (name, site) in zip(grid, titles, sites.items(), strict=True):
        observed, simulated = site.observed, site.simulated
        if count := np.isnan(simulated).sum():
            raise ValueError(
                f"{count:,} simulated values of {name!r} are NaN. Check the draws of its parents."
            )
        # A heavy tail may overflow. Such values count as far out, which they are.
        simulated = np.clip(simulated, -1e150, 1e150)
        if len(observed) < MIN_SMOOTHED and not is_binary(site):
            _one_by_one(axes, observed, simulated)
        elif is_binary(site):
            _calibration(axes, observed, simulated, site.chances)
        elif site.is_discrete:
            _frequencies(axes, observed, simulated)
        elif _has_point_mass(simulated):
            _distributions(axes, observed, simulated)
        else:
            _densities(axes, observed, simulated)
        if len(observed) < site.total:
            title += f" ({len(observed):,} of {site.total:,})"
        if site.ignores_censoring:
            title += ", simulated without censoring"
        axes.set_title(title, parse_math=False)
        bottom, top = axes.get_ylim()
        axes.set_ylim(bottom, top + 0.12 * (top - bottom))  # Room for the legend.
        axes.legend(fontsize="small", frameon=False, ncols=2, loc="upper center")
    if total > len(sites):
        figure.suptitle(f"Showing {len(sites)} of {total:,} observed sites", fontsize="medium")
    return figure


def is_binary(site: Replicated) -> bool:
    values = (site.observed, site.simulated)
    return site.is_discrete and all(((x == 0) | (x == 1)).all() for x in values)


def _has_point_mass(simulated: np.ndarray) -> bool:
    counts = np.unique(simulated[:MAX_CURVES], return_counts=True)[1]
    return bool(counts.max() > max(1, POINT_MASS * counts.sum()))


def _span(observed: np.ndarray, curves: np.ndarray) -> tuple[float, float]:
    ends = [*bulk(observed), *np.quantile(curves, [0.005, 0.995])]
    return (min(ends), max(ends)) if np.ptp(ends) else (ends[0] - 1, ends[0] + 1)


def _distributions(axes: "Axes", observed: np.ndarray, simulated: np.ndarray) -> None:
    """Values that pile up, as at a limit of censoring, have no density."""
    curves = simulated[:MAX_CURVES]
    low, high = _span(observed, curves)
    grid = np.linspace(low - (high - low) / 50, high + (high - low) / 50, GRID_POINTS)
    ordered = np.sort(np.vstack([observed, curves]))
    seen, *shares = (np.searchsorted(row, grid, side="right") / len(row) for row in ordered)
    _curves(axes, grid, seen, shares)
    axes.set(xlabel="Value", ylabel="Share at or below", ylim=(0, 1))


def _densities(axes: "Axes", observed: np.ndarray, simulated: np.ndarray) -> None:
    curves = simulated[:MAX_CURVES]
    span = _span(observed, curves)
    (grid,), seen = smoothed([observed], [span], GRID_POINTS)
    _curves(axes, grid, seen, [smoothed([values], [span], GRID_POINTS)[1] for values in curves])
    axes.set(xlabel="Value", ylabel="Density", ylim=(0, 1.05 * axes.dataLim.ymax))


def _frequencies(axes: "Axes", observed: np.ndarray, simulated: np.ndarray) -> None:
    """How often each value occurs. The outer bins hold all that lies beyond them."""
    ends = [*bulk(observed), *np.quantile(simulated[:MAX_CURVES], [0.002, 0.998])]
    low, high = np.floor(min(ends)), np.ceil(max(ends))
    width = np.ceil((high - low + 1) / np.clip(len(observed) // 3, MIN_BARS, MAX_BARS))
    bars = int((high - low) // width) + 1
    rows = np.vstack([observed, simulated])
    bins = np.clip((rows - low) // width, 0, bars - 1).astype(int)
    counts = np.array([np.bincount(row, minlength=bars) for row in bins])
    _intervals(axes, low + width * np.arange(bars) + (width - 1) / 2, counts[0], counts[1:])
    axes.set_xlabel("Value" if width == 1 else f"Value, in bins of {width:,.0f}")
    axes.set_ylabel("Observations")
    axes.set_ylim(bottom=-0.03 * axes.dataLim.ymax)
    axes.locator_params(integer=True)


def _calibration(
    axes: "Axes", observed: np.ndarray, simulated: np.ndarray, chances: np.ndarray | None
) -> None:
    """Any model with an intercept gets the share of ones right, so look at it in groups.

    Each draw forms its own groups, in which the data and its simulated data are alike if the model
    is true. Groups by the posterior mean would follow the data, wherever a latent site does.
    """
    chances = np.zeros_like(simulated) if chances is None else chances
    # Ties are broken at random, because data often come sorted by their outcome.
    shuffle = np.random.default_rng(0).permutation(len(observed))
    order = shuffle[np.argsort(chances[:, shuffle], axis=1, kind="stable")]
    groups = np.array_split(order, np.clip(len(observed) // MIN_GROUP, 1, MAX_GROUPS), axis=1)
    seen = np.array([observed[group].mean(axis=1) for group in groups]).T
    shares = np.array([np.take_along_axis(simulated, x, axis=1).mean(axis=1) for x in groups]).T
    usual = seen.mean(axis=0)
    _intervals(axes, 1 + np.arange(len(groups)), usual, np.clip(usual + shares - seen, 0, 1))
    axes.set_xticks(1 + np.arange(len(groups)))
    axes.set(xlabel="Equal groups, by predicted probability", ylabel="Share of ones")


def _one_by_one(axes: "Axes", observed: np.ndarray, simulated: np.ndarray) -> None:
    _intervals(axes, np.arange(len(observed)), observed, simulated)
    axes.set(xlabel="Observation", ylabel="Value", xticks=range(len(observed)))


def _curves(axes: "Axes", x: np.ndarray, observed: np.ndarray, simulated: list[np.ndarray]) -> None:
    lines = axes.plot(x, np.transpose(simulated), color="C0", alpha=0.25, linewidth=0.8)
    lines[0].set_label("simulated data sets")
    axes.plot(x, observed, color="0.1", linewidth=1.8, label="observed")


def _intervals(axes: "Axes", x: np.ndarray, observed: np.ndarray, simulated: np.ndarray) -> None:
    low, median, high = np.quantile(simulated, [0.05, 0.5, 0.95], axis=0)
    size = min(7, 180 / len(x))
    axes.vlines(x, low, high, color="C0", alpha=0.4, linewidth=size, label="simulated, central 90%")
    axes.plot(x, median, "_", color="C0", markersize=size)
    axes.plot(x, observed, "o", color="0.1", markersize=min(size, 5), label="observed")
