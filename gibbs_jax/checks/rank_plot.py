"""The rank plot of a calibration."""

from typing import TYPE_CHECKING

import numpy as np

from gibbs_jax.checks.uniformity import Band
from gibbs_jax.diagnostics.elements import Sites

if TYPE_CHECKING:
    from matplotlib.figure import Figure

COLUMNS = 3
MAX_PANELS = 11
MAX_OVERLAID = 500
MAX_TITLE = 40


def plot_ranks(ranks: dict[str, np.ndarray], band: Band, names: Sites, title: str) -> "Figure":
    """All quantities in one panel, then the least uniform of them in a panel each."""
    from matplotlib.collections import LineCollection

    from gibbs_jax.diagnostics.figure import NotebookFigure

    chosen = _chosen(list(ranks), names)
    counts = band.counts(np.stack([ranks[name] for name in chosen], axis=1))
    distance = np.abs(band.z_scores(counts)).max(axis=1)
    worst = np.argsort(-distance, kind="stable")
    colours = np.where(distance > band.limit, "C3", "C0")
    x = np.r_[0, band.shares, 1]

    def curve(counts: np.ndarray) -> np.ndarray:
        return np.r_[0, counts / band.size - band.shares, 0]

    panels = [(chosen[index], [index]) for index in np.sort(worst[:MAX_PANELS])]
    if len(chosen) > MAX_OVERLAID:
        panels.insert(0, (f"The least uniform {MAX_OVERLAID}", list(worst[:MAX_OVERLAID][::-1])))
    elif len(chosen) > 1:
        panels.insert(0, (f"All {len(chosen)} quantities", list(worst[::-1])))
    if len(chosen) > MAX_PANELS:
        title += f"\nThe {MAX_PANELS} least uniform of {len(chosen):,} quantities have a panel each"

    columns = min(COLUMNS, len(panels))
    rows = -(-len(panels) // columns)
    figure = NotebookFigure((1.6 + 2.8 * columns, 1.3 + 1.8 * rows), layout="constrained")
    first = None
    for place, (name, members) in enumerate(panels, 1):
        axes = figure.add_subplot(rows, columns, place, sharey=first)
        first = first or axes
        axes.fill_between(x, curve(band.lower), curve(band.upper), color="0.88", linewidth=0)
        lines = [np.column_stack([x, curve(counts[index])]) for index in members]
        opacity = np.where(colours[members] == "C3", 1, max(0.15, len(members) ** -0.3))
        axes.add_collection(
            LineCollection(lines, colors=list(colours[members]), alpha=opacity, linewidths=1)
        )
        axes.autoscale_view()
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(labelleft=(place - 1) % columns == 0)
        shown = name if len(name) <= MAX_TITLE else name.replace(" * ", " *\n")
        axes.set_title(shown, fontsize="medium", parse_math=False)
    figure.suptitle(title)
    figure.supxlabel("Share of the draws below the true value", fontsize="medium")
    figure.supylabel("ECDF less uniform", fontsize="medium")
    return figure


def _chosen(known: list[str], names: Sites) -> list[str]:
    """The quantities that are named, or that are elements of a named site."""
    if names is None:
        return known
    chosen = []
    for name in [names] if isinstance(names, str) else names:
        found = [x for x in known if x == name or (x.startswith(f"{name}[") and " * " not in x)]
        if not found:
            raise ValueError(
                f"No site or quantity {name!r} was ranked. The quantities are the keys of "
                f"`ranks`, such as {', '.join(known[:5])}."
            )
        chosen += found
    if not chosen:
        raise ValueError("There are no ranks to plot. Name at least one site.")
    return list(dict.fromkeys(chosen))
