"""Empty figures for the plots to fill."""

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def grid_of(
    rows: int, columns: int, width: float, height: float, **options: object
) -> tuple["Figure", np.ndarray]:
    """A figure and its panels, each of about this size in inches."""
    from gibbs_jax.diagnostics.figure import NotebookFigure

    figure = NotebookFigure((columns * width, rows * height + 0.3), layout="constrained")
    grid = figure.subplots(rows, columns, squeeze=False, gridspec_kw=options)
    for axes in grid.flat:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, grid


def wrapped(count: int, width: float = 3.8, height: float = 2.6) -> tuple["Figure", np.ndarray]:
    """A figure and `count` panels, three to a row."""
    columns = min(count, 3)
    figure, grid = grid_of(-(-count // columns), columns, width, height)
    for axes in grid.flat[count:]:
        axes.remove()
    return figure, grid.flat[:count]
