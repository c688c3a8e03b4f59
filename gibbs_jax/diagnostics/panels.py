"""Figures and single panels. What is drawn stays bounded however many draws there are."""

from typing import TYPE_CHECKING, Any

import numpy as np

from gibbs_jax.diagnostics.elements import standardized
from gibbs_jax.diagnostics.mixing import autocovariance, pooled_ranks

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


MAX_CHAINS = 8
MAX_POINTS = 2000
MAX_LEVELS = 60
GRID_POINTS = 256
RANK_BINS = 20


def grid_of(
    rows: int, columns: int, width: float, height: float, **options: Any
) -> tuple["Figure", np.ndarray]:
    """A figure and its panels, each of about this size in inches."""
    from gibbs_jax.diagnostics.figure import NotebookFigure

    figure = NotebookFigure((columns * width, rows * height + 0.3), layout="constrained")
    grid = figure.subplots(rows, columns, squeeze=False, **options)
    for axes in grid.flat:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, grid


def wrapped(
    count: int, width: float = 3.8, height: float = 2.6, **options: Any
) -> tuple["Figure", np.ndarray]:
    """A figure and `count` panels, three to a row."""
    columns = min(count, 3)
    figure, grid = grid_of(-(-count // columns), columns, width, height, **options)
    for axes in grid.flat[count:]:
        axes.remove()
    return figure, grid.flat[:count]


def trace(axes: "Axes", chains: np.ndarray) -> None:
    """A long chain is drawn as the least and greatest of each stretch, so no excursion is lost."""
    draws = chains.shape[1]
    position = np.arange(draws)
    if draws > MAX_POINTS:
        starts = np.linspace(0, draws, MAX_POINTS // 2, endpoint=False).astype(int)
        ends = [extreme.reduceat(chains, starts, axis=1) for extreme in (np.minimum, np.maximum)]
        position, chains = np.repeat(starts, 2), np.stack(ends, axis=2).reshape(len(chains), -1)
    axes.plot(position + 1, chains.T, linewidth=0.5, alpha=0.7)
    axes.margins(x=0)


def densities(axes: "Axes", samples: list[np.ndarray]) -> None:
    """One line a sample: a kernel density, or the probabilities of a few whole numbers."""
    pooled = np.concatenate(samples)
    if np.ptp(pooled) == 0 or (np.ptp(pooled) <= MAX_LEVELS and (pooled % 1 == 0).all()):
        levels = pooled.min() + np.arange(np.ptp(pooled) + 1)
        for sample in samples:
            counts = np.bincount((sample - levels[0]).astype(int), minlength=len(levels))
            axes.plot(levels, counts / len(sample), "o:", markersize=4, linewidth=0.8)
        axes.locator_params(axis="x", integer=True)
    else:
        low, high = bulk(pooled)
        for sample in samples:
            (grid,), density = smoothed([sample], [(low, high)], GRID_POINTS)
            axes.plot(grid, density, linewidth=1.2)
    axes.set_ylim(0, 1.08 * axes.dataLim.ymax)


def joint_density(axes: "Axes", x: np.ndarray, y: np.ndarray) -> None:
    """Shade the regions of highest density that hold 25%, 50%, 75% and 95% of the draws."""
    if np.ptp(x) == 0 or np.ptp(y) == 0:
        return
    grids, density = smoothed([x, y], [bulk(x), bulk(y)], GRID_POINTS // 2)
    ordered = np.sort(density.ravel())
    below = np.searchsorted(ordered.cumsum() / ordered.sum(), [0.05, 0.25, 0.5, 0.75])
    levels = np.unique([*ordered[below], 1.01 * ordered[-1]])
    axes.use_sticky_edges = False
    axes.contourf(*grids, density.T, levels=levels, cmap="Blues", alpha=0.7)


def scatter(axes: "Axes", x: np.ndarray, y: np.ndarray) -> None:
    step = -(-x.size // MAX_POINTS)
    inside = (x.clip(*bulk(x)) == x) & (y.clip(*bulk(y)) == y)
    axes.plot(x[inside][::step], y[inside][::step], ".", markersize=3, alpha=0.3, markeredgewidth=0)


def autocorrelation(axes: "Axes", chains: np.ndarray) -> None:
    """By chain, out to twice the lag where it has died away."""
    covariance = autocovariance(standardized(chains[:, None])[0])
    moved = covariance[:, :1] > 0
    correlation = np.divide(covariance, covariance[:, :1], np.ones_like(covariance), where=moved)
    faded = np.flatnonzero(correlation.mean(axis=0) < 0.05)
    lags = min(chains.shape[1], max(30, 2 * int(faded[0])) if len(faded) else chains.shape[1])
    shown = np.arange(0, lags, -(-lags // MAX_POINTS))
    axes.axhline(0, color="0.6", linewidth=0.8)
    axes.plot(shown, correlation[:, shown].T, linewidth=1)
    axes.set(xlabel="Lag", ylabel="Autocorrelation")


def ranks(axes: "Axes", chains: np.ndarray) -> None:
    """Each chain's histogram of pooled ranks, which is flat if the chains agree."""
    # Ties are broken at random, or the ranks of a discrete site could never be flat.
    bins = pooled_ranks(np.random.default_rng(0), chains.ravel()) * RANK_BINS // chains.size
    counts = np.array([np.bincount(row, minlength=RANK_BINS) for row in bins.reshape(chains.shape)])
    unit = 0.9 / counts.max()
    for chain, heights in enumerate(counts):
        edges = np.linspace(0, 1, RANK_BINS + 1)
        axes.stairs(chain + unit * heights, edges, baseline=chain, fill=True, alpha=0.8)
        axes.hlines(chain + unit * counts.mean(), 0, 1, "0.2", "dashed", linewidth=0.7)
    axes.set(xlabel="Rank among all chains", ylabel="Chain", yticks=range(len(chains)))


def bulk(values: np.ndarray) -> tuple[float, float]:
    """The range of the values, less outliers that would squeeze the rest into a spike."""
    low, high = np.quantile(values, [0.025, 0.975])
    reach = (high - low) or np.ptp(values)
    return max(values.min(), low - reach), min(values.max(), high + reach)


def smoothed(
    samples: list[np.ndarray], ranges: list[tuple[float, float]], points: int
) -> tuple[list[np.ndarray], np.ndarray]:
    """A binned Gaussian kernel density with Silverman's bandwidth, reflected at the ends."""
    from scipy.ndimage import gaussian_filter

    widths = [(high - low) / points for low, high in ranges]
    cells = [(x - low) / width for x, (low, _), width in zip(samples, ranges, widths, strict=True)]
    counts, _ = np.histogramdd(cells, points, [(0, points)] * len(cells))
    spreads = [min(x.std(), np.ptp(np.quantile(x, [0.25, 0.75])) / 1.34) for x in cells]
    bandwidth = np.clip(np.array(spreads) * len(cells[0]) ** (-1 / (4 + len(cells))), 0.5, points)
    density = gaussian_filter(counts, bandwidth) / (len(cells[0]) * np.prod(widths))
    return [np.linspace(*ends, 2 * points + 1)[1::2] for ends in ranges], density
