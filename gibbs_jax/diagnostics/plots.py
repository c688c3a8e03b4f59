"""Pictures of draws. Each function returns a matplotlib figure and leaves pyplot alone."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from gibbs_jax.diagnostics.elements import (
    Draws,
    Sites,
    checked,
    element_name,
    element_names,
    over_blocks,
    site_names,
    take,
    undefined,
    unknown_site,
)
from gibbs_jax.diagnostics.panels import (
    MAX_CHAINS,
    autocorrelation,
    densities,
    grid_of,
    joint_density,
    ranks,
    scatter,
    trace,
    wrapped,
)
from gibbs_jax.diagnostics.summary import quantiles_of
from gibbs_jax.diagnostics.tables import shortened
from gibbs_jax.labels import Labels

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_ELEMENTS = {"trace": 8, "autocorrelation": 12, "rank": 12, "pair": 5}
MAX_NAMED_ELEMENTS = {"trace": 40, "autocorrelation": 60, "rank": 60, "pair": 10}
KINDS = (*MAX_ELEMENTS, "forest")
MAX_LETTERS = 32  # of a name over or beside a panel

MAX_SITES, MAX_NAMED_SITES = 12, 40
MAX_ROWS = 40  # of a site, each with its name; a larger site is sorted
SORTED_ROWS, SORTED_NAMES = 150, 9
TIME, TIME_NAMES = "time", 5  # A large site along an axis of this name is drawn as a series.
ROW_LETTERS = 40
ROW_INCHES, AXIS_INCHES = 0.22, 0.35

Series = dict[str, np.ndarray]


def plot(
    draws: Draws, kind: str = "trace", sites: Sites = None, labels: Labels | None = None
) -> "Figure":
    """Draw "trace" (with densities), "autocorrelation", "rank", "pair" or "forest" plots.

    The title says what is left out: elements that are not finite, chains beyond 8, and all but the
    first elements of each site when there are too many to read. Densities and pairs leave out far
    outliers, and traces keep them.

    A forest has medians with central 50% and 95% intervals, each site on its own scale. A site of
    over 40 elements is sorted by median and shows up to 150, or is a band if its axis is `time`.

    Args:
        draws: Arrays shaped (chain, draw, ...).
        kind: A trace shows 8 elements, autocorrelations and ranks 12, pairs 5, and a forest 12
            sites. Named one by one, they show up to 40, 60, 10 and 40.
        sites: Sites or elements, such as `["sigma", "beta[3]"]`, by label before position.
        labels: Names for the elements.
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
    series, total, notes = select(draws, sites, limit, labels)
    if kind == "pair":
        figure = _pairs(_titled(series, 22))
    elif kind == "trace":
        figure = _traces(_titled(series))
    else:
        figure = _by_element(ranks if kind == "rank" else autocorrelation, _titled(series))
    parts = [f"{len(series)} of {total:,} elements"] if total > len(series) else []
    chains = len(next(iter(series.values())))
    if chains > MAX_CHAINS and kind != "pair":
        parts.append(f"{MAX_CHAINS} of {chains:,} chains")
    if lines := ["Showing " + " and ".join(parts)] * bool(parts) + notes:
        figure.suptitle("\n".join(lines), fontsize="medium", parse_math=False)
    return figure


def plot_overlay(
    runs: Mapping[str, Draws], sites: Sites = None, labels: Labels | None = None
) -> "Figure":
    """The marginal densities of several labelled runs, drawn over each other."""
    chosen = [select(draws, sites, MAX_ELEMENTS["rank"], labels)[0] for draws in runs.values()]
    chosen[0] = {name: x for name, x in chosen[0].items() if all(name in run for run in chosen)}
    figure, grid = wrapped(len(chosen[0]))
    for axes, name, title in zip(grid, chosen[0], _titled(chosen[0]), strict=True):
        densities(axes, [series[name].ravel() for series in chosen])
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
    series, total, _ = select(draws, sites, 2, labels)
    if total != 2:
        raise ValueError(
            f"A path needs exactly two elements, not {total}. Name them in the order of their "
            "updates, as in sites=['sig2', 'mu']."
        )
    (x_name, x), (y_name, y) = _titled(series).items()
    figure, grid = grid_of(1, 1, 6, 5)
    axes = grid[0, 0]
    joint_density(axes, x.ravel(), y.ravel())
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
        trace(left, values[:MAX_CHAINS])
        densities(right, list(values[:MAX_CHAINS]))
        left.set_title(f"Trace of {name}", parse_math=False)
        right.set_title(f"Density of {name}", parse_math=False)
    grid[-1, 0].set_xlabel("Draw")
    return figure


def _by_element(panel: Callable[["Axes", np.ndarray], None], series: Series) -> "Figure":
    figure, grid = wrapped(len(series))
    for axes, (name, values) in zip(grid, series.items(), strict=True):
        panel(axes, values[:MAX_CHAINS])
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
                densities(axes, [x.ravel()])
                axes.set_yticks([])
            else:
                scatter(axes, x, y)
                axes.sharex(grid[column, column])
            if row == len(series) - 1:
                axes.set_xlabel(x_name, parse_math=False)
            if column == 0:
                axes.set_ylabel(y_name, parse_math=False)
    return figure


def plot_forest(draws: Draws, sites: Sites, labels: Labels | None) -> "Figure":
    arrays = checked(draws)
    wanted: dict[str, list[int]] = {}
    asked, notes = requested(arrays, sites, labels)
    for site, indices in asked:
        wanted.setdefault(site, []).extend(indices)
    shown = list(wanted)[: MAX_SITES if sites is None else MAX_NAMED_SITES]
    rows = [len(wanted[site]) if len(wanted[site]) <= MAX_ROWS else 14 for site in shown]
    height = ROW_INCHES * np.mean(rows) + AXIS_INCHES + 0.2 / len(shown)
    figure, grid = grid_of(len(shown), 1, 8, height, height_ratios=rows)
    for axes, site in zip(grid[:, 0], shown, strict=True):
        _intervals(axes, site, arrays[site], np.array(wanted[site]), labels or Labels())
    note = f" ({len(shown)} of {len(wanted):,} sites)" if len(shown) < len(wanted) else ""
    title = "\n".join(["Medians with central 50% and 95% intervals" + note, *notes])
    figure.suptitle(title, fontsize="medium", parse_math=False)
    return figure


def _intervals(
    axes: "Axes", site: str, values: np.ndarray, indices: np.ndarray, labels: Labels
) -> None:
    shape, count = values.shape[2:], len(indices)
    is_whole = np.array_equal(indices, np.arange(values[0, 0].size))
    quantiles = over_blocks(quantiles_of, values if is_whole else take(values, indices))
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
    axes.set_yticks(named, shortened(names, ROW_LETTERS), parse_math=False)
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
    ticks = shortened([str(names[time]) for time in named], ROW_LETTERS // 2)
    axes.set_xticks(named, ticks, parse_math=False)
    axes.set_xlim(0, len(times) - 1)
    title = f"{site} over time" + ", with its mean as the line" * is_state
    axes.set_title(title, fontsize="small", loc="left", parse_math=False)


def _evenly(count: int, most: int) -> np.ndarray:
    """Positions from the first to the last."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)


def select(
    draws: Draws, sites: Sites, limit: int, labels: Labels | None
) -> tuple[Series, int, list[str]]:
    """At most `limit` named series, shared evenly among the sites; their total; and notes."""
    arrays = checked(draws)
    wanted, notes = requested(arrays, sites, labels)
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
    return series, sum(len(indices) for _, indices in wanted), notes


def requested(
    arrays: Series, sites: Sites, labels: Labels | None
) -> tuple[list[tuple[str, np.ndarray]], list[str]]:
    """A site and its finite elements for each name asked for, and a line on any others."""
    wanted, broken = [], {}
    for name in site_names(arrays, sites, labels):
        site, indices = _resolve(name, arrays, labels)
        values = take(arrays[site], indices) if len(indices) == 1 else arrays[site]
        finite = np.isfinite(values.min(axis=(0, 1))) & np.isfinite(values.max(axis=(0, 1)))
        if (wrong := ~finite & ~undefined(site, values, labels)).any():
            first = indices[wrong.argmax()]
            broken[name] = element_name(site, arrays[site].shape[2:], first, labels)
        if finite.any():
            wanted.append((site, np.array(indices)[finite.ravel()]))
    if not wanted and broken:
        raise ValueError(f"{next(iter(broken.values()))} has draws that are not finite.")
    if not wanted:
        raise ValueError("There are no draws to plot. Name at least one site.")
    names = ", ".join(shortened(list(broken)[:3], MAX_LETTERS)) + " and more" * (len(broken) > 3)
    return wanted, [f"Left out, where not finite: {names}"] * bool(broken)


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
