"""Pictures of draws. Each function returns a matplotlib figure and leaves pyplot alone."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from gibbs_jax.diagnostics import panels
from gibbs_jax.diagnostics.elements import (
    Draws,
    Sites,
    checked,
    element_name,
    element_names,
    site_names,
    take,
    unknown_site,
)
from gibbs_jax.labels import Labels

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Series = dict[str, np.ndarray]

MAX_ELEMENTS = {"trace": 8, "autocorrelation": 12, "rank": 12, "pair": 5}
MAX_NAMED_ELEMENTS = {"trace": 40, "autocorrelation": 60, "rank": 60, "pair": 10}
KINDS = tuple(MAX_ELEMENTS)


def plot(
    draws: Draws, kind: str = "trace", sites: Sites = None, labels: Labels | None = None
) -> "Figure":
    """Draw "trace" (with densities), "autocorrelation", "rank" or "pair" plots.

    `sites` names sites or elements, such as `["sigma", "beta[3]"]`. When there are too many
    elements to read, the first of each site are drawn and the title says so.
    """
    if kind not in KINDS:
        raise ValueError(f"There is no plot of kind {kind!r}. Choose from {', '.join(KINDS)}.")
    named = 0 if sites is None or isinstance(sites, str) else len(sites)
    limit = min(max(MAX_ELEMENTS[kind], named), MAX_NAMED_ELEMENTS[kind])
    series, total = _select(draws, sites, limit, labels)
    layout = {
        "trace": _traces,
        "autocorrelation": _autocorrelations,
        "rank": _ranks,
        "pair": _pairs,
    }
    figure = layout[kind](series)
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
    chosen = [_select(draws, sites, MAX_ELEMENTS["rank"], labels)[0] for draws in runs.values()]
    figure, grid = _wrapped(len(chosen[0]))
    for axes, name in zip(grid, chosen[0], strict=True):
        panels.densities(axes, [series[name].ravel() for series in chosen])
        axes.set_title(name, parse_math=False)
    for text in figure.legend(grid[0].lines, runs, loc="outside upper center", ncols=4).texts:
        text.set_parse_math(False)
    return figure


def plot_path(
    draws: Draws, sites: Sites = None, sweeps: int = 15, labels: Labels | None = None
) -> "Figure":
    """The first chain's first sweeps over the joint density of two elements, an axis at a time.

    Name the two in the order that the sweep updates them, and pass draws that are not thinned.
    """
    series, total = _select(draws, sites, 2, labels)
    if total != 2:
        raise ValueError(
            f"A path needs exactly two elements, not {total}. Name them in the order of their "
            "updates, as in sites=['sig2', 'mu']."
        )
    (x_name, x), (y_name, y) = series.items()
    figure, grid = _grid(1, 1, 6, 5)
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


def _select(draws: Draws, sites: Sites, limit: int, labels: Labels | None) -> tuple[Series, int]:
    """At most `limit` named series, shared evenly among the sites, and how many were asked for."""
    arrays = checked(draws)
    wanted = [_resolve(name, arrays, labels) for name in site_names(arrays, sites, labels)]
    turns = sorted(
        (turn, place)
        for place, (_, indices) in enumerate(wanted)
        for turn in range(len(indices[:limit]))
    )
    series = {}
    for place, turn in sorted((place, turn) for turn, place in turns[:limit]):
        site, indices = wanted[place]
        name = element_name(site, arrays[site].shape[2:], indices[turn], labels)
        series[name] = take(arrays[site], indices[turn]).astype(float)
        if not np.isfinite(series[name]).all():
            raise ValueError(f"{name} has draws that are not finite. Leave it out with `sites=`.")
    if not series:
        raise ValueError("There are no draws to plot. Name at least one site.")
    return series, sum(len(indices) for _, indices in wanted)


def _resolve(name: str, arrays: Series, labels: Labels | None) -> tuple[str, range]:
    """The site and flat indices that a site's or an element's name stands for.

    An element goes by the name that the summary prints, or failing that by its position.
    """
    if name in arrays:
        return name, range(arrays[name][0, 0].size)
    site = max((site for site in arrays if name.startswith(f"{site}[")), key=len, default=None)
    if site is None:
        raise unknown_site(name.partition("[")[0], arrays)
    shape = arrays[site].shape[2:]
    names = element_names(site, shape, labels)
    if name in names:
        return site, range(names.index(name), names.index(name) + 1)
    try:
        index = name.removeprefix(f"{site}[").removesuffix("]")
        flat = int(np.ravel_multi_index(tuple(int(i) for i in index.split(",")), shape))
    except ValueError:
        raise ValueError(
            f"There is no element {name!r}: site '{site}' has shape {shape}, indexed from 0, "
            f"with elements such as {', '.join(names[:3])}."
        ) from None
    return site, range(flat, flat + 1)


def _grid(rows: int, columns: int, width: float, height: float) -> tuple["Figure", np.ndarray]:
    from gibbs_jax.diagnostics.figure import NotebookFigure

    figure = NotebookFigure((columns * width, rows * height + 0.3), layout="constrained")
    grid = figure.subplots(rows, columns, squeeze=False)
    for axes in grid.flat:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, grid


def _wrapped(count: int) -> tuple["Figure", np.ndarray]:
    columns = min(count, 3)
    figure, grid = _grid(-(-count // columns), columns, 3.8, 2.6)
    for axes in grid.flat[count:]:
        axes.remove()
    return figure, grid.flat[:count]


def _traces(series: Series) -> "Figure":
    figure, grid = _grid(len(series), 2, 5, 1.9)
    for (left, right), (name, values) in zip(grid, series.items(), strict=True):
        panels.trace(left, values[: panels.MAX_CHAINS])
        panels.densities(right, list(values[: panels.MAX_CHAINS]))
        left.set_title(f"Trace of {name}", parse_math=False)
        right.set_title(f"Density of {name}", parse_math=False)
    grid[-1, 0].set_xlabel("Draw")
    return figure


def _autocorrelations(series: Series) -> "Figure":
    figure, grid = _wrapped(len(series))
    for axes, (name, values) in zip(grid, series.items(), strict=True):
        panels.autocorrelation(axes, values[: panels.MAX_CHAINS])
        axes.set_title(name, parse_math=False)
    figure.supylabel("Autocorrelation", fontsize="medium")
    return figure


def _ranks(series: Series) -> "Figure":
    figure, grid = _wrapped(len(series))
    for axes, (name, values) in zip(grid, series.items(), strict=True):
        panels.ranks(axes, values[: panels.MAX_CHAINS])
        axes.set_title(name, parse_math=False)
    return figure


def _pairs(series: Series) -> "Figure":
    side = max(2.0, 5 / len(series))
    figure, grid = _grid(len(series), len(series), side, side)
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
