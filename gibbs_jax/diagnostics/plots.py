"""Pictures of draws. Each function returns a matplotlib figure and leaves pyplot alone."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from gibbs_jax.diagnostics import panels
from gibbs_jax.diagnostics.elements import Draws, Sites
from gibbs_jax.diagnostics.forest import plot_forest
from gibbs_jax.diagnostics.layout import grid_of, wrapped
from gibbs_jax.diagnostics.selection import Series, select
from gibbs_jax.diagnostics.tables import shortened
from gibbs_jax.labels import Labels

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_ELEMENTS = {"trace": 8, "autocorrelation": 12, "rank": 12, "pair": 5}
MAX_NAMED_ELEMENTS = {"trace": 40, "autocorrelation": 60, "rank": 60, "pair": 10}
KINDS = (*MAX_ELEMENTS, "forest")
MAX_LETTERS = 32  # of a name over or beside a panel


def plot(
    draws: Draws, kind: str = "trace", sites: Sites = None, labels: Labels | None = None
) -> "Figure":
    """Draw "trace" (with densities), "autocorrelation", "rank", "pair" or "forest" plots.

    `sites` names sites or elements, such as `["sigma", "beta[3]"]`. When there are too many
    elements to read, the first of each site are drawn and the title says so.
    """
    if kind not in KINDS:
        raise ValueError(
            f"There is no plot of kind {kind!r}. Choose from {', '.join(KINDS)}, "
            "and for a fit, predictive."
        )
    if kind == "forest":
        return plot_forest(draws, sites, labels)
    named = 0 if sites is None or isinstance(sites, str) else len(sites)
    limit = min(max(MAX_ELEMENTS[kind], named), MAX_NAMED_ELEMENTS[kind])
    series, total = select(draws, sites, limit, labels)
    layout = {
        "trace": _traces,
        "autocorrelation": _autocorrelations,
        "rank": _ranks,
        "pair": _pairs,
    }
    figure = layout[kind](_titled(series, 22 if kind == "pair" else MAX_LETTERS))
    notes = [f"{len(series)} of {total:,} elements"] if total > len(series) else []
    chains = len(next(iter(series.values())))
    if chains > panels.MAX_CHAINS and kind != "pair":
        notes.append(f"{panels.MAX_CHAINS} of {chains:,} chains")
    if notes:
        figure.suptitle("Showing " + " and ".join(notes), fontsize="medium")
    return figure


def plot_overlay(
    runs: Mapping[str, Draws], sites: Sites = None, labels: Labels | None = None
) -> "Figure":
    """The marginal densities of several labelled runs, drawn over each other."""
    chosen = [select(draws, sites, MAX_ELEMENTS["rank"], labels)[0] for draws in runs.values()]
    figure, grid = wrapped(len(chosen[0]))
    for axes, name, title in zip(grid, chosen[0], _titled(chosen[0]), strict=True):
        panels.densities(axes, [series[name].ravel() for series in chosen])
        axes.set_title(title, parse_math=False)
    for text in figure.legend(grid[0].lines, runs, loc="outside upper center", ncols=4).texts:
        text.set_parse_math(False)
    return figure


def plot_path(
    draws: Draws, sites: Sites = None, sweeps: int = 15, labels: Labels | None = None
) -> "Figure":
    """The first chain's first sweeps over the joint density of two elements, an axis at a time.

    Name the two in the order that the sweep updates them, and pass draws that are not thinned.
    """
    series, total = select(draws, sites, 2, labels)
    if total != 2:
        raise ValueError(
            f"A path needs exactly two elements, not {total}. Name them in the order of their "
            "updates, as in sites=['sig2', 'mu']."
        )
    (x_name, x), (y_name, y) = _titled(series).items()
    figure, grid = grid_of(1, 1, 6, 5)
    axes = grid[0, 0]
    panels.joint_density(axes, x.ravel(), y.ravel())
    x, y = x[0, : sweeps + 1], y[0, : sweeps + 1]
    axes.plot(np.repeat(x, 2)[1:], np.repeat(y, 2)[:-1], color="C1", linewidth=1)
    axes.plot(x[1:], y[1:], "o", color="C1", markersize=4, label="after each sweep")
    axes.plot(x[0], y[0], "s", color="C3", label="first draw")
    axes.autoscale()
    axes.set_xlabel(x_name, parse_math=False)
    axes.set_ylabel(y_name, parse_math=False)
    axes.set_title(f"{len(x) - 1} sweeps, one axis at a time")
    axes.legend()
    return figure


def _titled(series: Series, letters: int = MAX_LETTERS) -> Series:
    return dict(zip(shortened(list(series), letters), series.values(), strict=True))


def _traces(series: Series) -> "Figure":
    figure, grid = grid_of(len(series), 2, 5, 1.9)
    for (left, right), (name, values) in zip(grid, series.items(), strict=True):
        panels.trace(left, values[: panels.MAX_CHAINS])
        panels.densities(right, list(values[: panels.MAX_CHAINS]))
        left.set_title(f"Trace of {name}", parse_math=False)
        right.set_title(f"Density of {name}", parse_math=False)
    grid[-1, 0].set_xlabel("Draw")
    return figure


def _autocorrelations(series: Series) -> "Figure":
    figure, grid = wrapped(len(series))
    for axes, (name, values) in zip(grid, series.items(), strict=True):
        panels.autocorrelation(axes, values[: panels.MAX_CHAINS])
        axes.set_title(name, parse_math=False)
    figure.supylabel("Autocorrelation", fontsize="medium")
    return figure


def _ranks(series: Series) -> "Figure":
    figure, grid = wrapped(len(series))
    for axes, (name, values) in zip(grid, series.items(), strict=True):
        panels.ranks(axes, values[: panels.MAX_CHAINS])
        axes.set_title(name, parse_math=False)
    return figure


def _pairs(series: Series) -> "Figure":
    side = max(2.0, 5 / len(series))
    figure, grid = grid_of(len(series), len(series), side, side)
    for row, (y_name, y) in enumerate(series.items()):
        for column, (x_name, x) in enumerate(series.items()):
            axes = grid[row, column]
            if column > row:
                axes.remove()
                continue
            if column == row:
                panels.densities(axes, [x.ravel()])
                axes.set_yticks([])
            else:
                panels.scatter(axes, x, y)
                axes.sharex(grid[column, column])
            if row == len(series) - 1:
                axes.set_xlabel(x_name, parse_math=False)
            if column == 0:
                axes.set_ylabel(y_name, parse_math=False)
    return figure
