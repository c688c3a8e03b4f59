"""Medians and intervals, one row for each element. Each site has its own panel and scale."""

from typing import TYPE_CHECKING

import numpy as np

from gibbs_jax.diagnostics.elements import Draws, Sites, checked, element_name, over_blocks, take
from gibbs_jax.diagnostics.layout import grid_of
from gibbs_jax.diagnostics.mixing import quantile
from gibbs_jax.diagnostics.selection import not_finite, requested
from gibbs_jax.diagnostics.summary import QUANTILES
from gibbs_jax.diagnostics.tables import shortened
from gibbs_jax.labels import Labels

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_SITES, MAX_NAMED_SITES = 12, 40
MAX_ROWS = 40  # of a site, each with its name; a larger site is sorted
SORTED_ROWS, SORTED_NAMES = 150, 9
TIME, TIME_NAMES = "time", 5  # A large site along an axis of this name is drawn as a series.
MAX_LETTERS = 40
ROW_INCHES, AXIS_INCHES = 0.22, 0.35


def plot_forest(draws: Draws, sites: Sites, labels: Labels | None) -> "Figure":
    arrays = checked(draws)
    wanted: dict[str, list[int]] = {}
    for site, indices in requested(arrays, sites, labels):
        wanted.setdefault(site, []).extend(indices)
    shown = list(wanted)[: MAX_SITES if sites is None else MAX_NAMED_SITES]
    rows = [len(wanted[site]) if len(wanted[site]) <= MAX_ROWS else 14 for site in shown]
    height = ROW_INCHES * np.mean(rows) + AXIS_INCHES + 0.2 / len(shown)
    figure, grid = grid_of(len(shown), 1, 8, height, height_ratios=rows)
    for axes, site in zip(grid[:, 0], shown, strict=True):
        _panel(axes, site, arrays[site], np.array(wanted[site]), labels or Labels())
    note = f" ({len(shown)} of {len(wanted):,} sites)" if len(shown) < len(wanted) else ""
    figure.suptitle("Medians with central 50% and 95% intervals" + note, fontsize="medium")
    return figure


def _panel(
    axes: "Axes", site: str, values: np.ndarray, indices: np.ndarray, labels: Labels
) -> None:
    shape, count = values.shape[2:], len(indices)
    is_whole = np.array_equal(indices, np.arange(values[0, 0].size))
    quantiles = over_blocks(_quantiles, values if is_whole else take(values, indices))
    if len(broken := indices[np.isnan(quantiles[0])]):
        raise not_finite(element_name(site, shape, broken[0], labels))
    if is_whole and count > MAX_ROWS and len(shape) == 1 and labels.dims.get(site) == (TIME,):
        return _along_time(axes, site, values, quantiles, labels)
    named = np.arange(count)
    if count > MAX_ROWS:
        order = np.argsort(-quantiles[2], kind="stable")[_evenly(count, SORTED_ROWS)]
        indices, quantiles = indices[order], quantiles[:, order]
        named = _evenly(len(order), SORTED_NAMES)
        part = f"{len(order)} evenly spaced of " if len(order) < count else ""
        axes.set_title(f"{part}{count:,} elements, sorted by median", fontsize="small", loc="left")
    rows, thickness = np.arange(len(indices)), min(1, 32 / len(indices)) if count > MAX_ROWS else 1
    low, lower, median, upper, high = quantiles
    axes.hlines(rows, low, high, color="C0", linewidth=max(0.5, thickness), alpha=0.7)
    axes.hlines(rows, lower, upper, color="C0", linewidth=max(1.3, 3.5 * thickness))
    axes.plot(median, rows, "o", color="0.1", markersize=max(1.5, 4.5 * thickness))
    if low.min() < 0 < high.max():
        axes.axvline(0, color="0.7", linewidth=0.8, zorder=0)
    names = [element_name(site, shape, index, labels) for index in indices[named]]
    axes.set_yticks(named, shortened(names, MAX_LETTERS), parse_math=False)
    margin = max(0.6, len(rows) / 40)
    axes.set_ylim(rows[-1] + margin, -margin)


def _along_time(
    axes: "Axes", site: str, values: np.ndarray, quantiles: np.ndarray, labels: Labels
) -> None:
    """A series keeps its order. The quantiles of a state say little, so its mean is drawn too."""
    low, lower, median, upper, high = quantiles
    times, is_state = np.arange(len(median)), values.dtype.kind != "f"
    axes.fill_between(times, low, high, color="C0", alpha=0.2, linewidth=0)
    axes.fill_between(times, lower, upper, color="C0", alpha=0.5, linewidth=0)
    axes.plot(times, values.mean(axis=(0, 1)) if is_state else median, color="0.1", linewidth=1)
    (names,), named = labels.positions(site, median.shape), _evenly(len(times), TIME_NAMES)
    ticks = shortened([str(names[time]) for time in named], MAX_LETTERS // 2)
    axes.set_xticks(named, ticks, parse_math=False)
    axes.set_xlim(0, len(times) - 1)
    title = f"{site} over time" + ", with its mean as the line" * is_state
    axes.set_title(title, fontsize="small", loc="left", parse_math=False)


def _quantiles(series: np.ndarray) -> np.ndarray:
    ordered = np.sort(series.reshape(len(series), -1))
    finite = np.isfinite(ordered[:, [0, -1]]).all(axis=1)
    return np.where(finite, [quantile(ordered, p) for p in QUANTILES.values()], np.nan)


def _evenly(count: int, most: int) -> np.ndarray:
    """Positions from the first to the last."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)
