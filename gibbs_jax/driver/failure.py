"""The error for a chain that turns NaN."""

from contextlib import suppress
from typing import Any

import jax
import numpy as np

from gibbs_jax.driver.loop import Loop
from gibbs_jax.engine import graph
from gibbs_jax.engine.step import State, Step

_USUAL_CAUSES = (
    "Its update was given a value that it cannot use: look for a variance or other scale of zero "
    "or less, for data that are not finite, and for a start outside the support."
)
_NARROW = (
    " This run is in float32, which also fails on nearly collinear predictors and on very small "
    "or large scales: try the default dtype, float64."
)


class NaNError(FloatingPointError, ValueError):
    """A site became NaN. `state` is that chain's state before the sweep that did it."""

    def __init__(self, message: str, state: State = None) -> None:
        super().__init__(message)
        self.state = state


def nan_error(
    loop: Loop, before: State, after: State, first_chain: int, iteration: int, warming_up: bool
) -> NaNError:
    """Say what became NaN in the sweep that took a group of chains from `before` to `after`."""
    # A site that is computed from another has more ancestors, so the cause comes first.
    outputs, leaves = jax.tree.leaves(loop.stages.code.outputs), jax.tree.leaves(after)
    order = sorted(loop.sites, key=lambda position: len(graph.ancestors(outputs[position])))
    masks = {loop.sites[position]: np.isnan(np.asarray(leaves[position])) for position in order}
    site, *others = (name for name, mask in masks.items() if mask.any())
    element, member = np.argwhere(masks[site])[0].tolist(), 0
    if loop.layout.axes:
        member = element.pop(0)
        before = jax.tree.map(lambda leaf: leaf[member], before)
    return NaNError(
        f"Site {site!r}{f' (element {element})' if element else ''} became NaN at iteration "
        f"{iteration} of chain {first_chain + member}{', during warm-up' if warming_up else ''}"
        f"{', and with it ' + ', '.join(map(repr, others)) if others else ''}.",
        before,
    )


def with_cause(error: NaNError, sweep: Step, key: Any) -> NaNError:
    """Add the steps' own complaint: they can check only arguments that are concrete."""
    cause = _USUAL_CAUSES
    with suppress(TypeError):  # A step that cannot take concrete arrays has nothing to add.
        try:
            jax.eval_shape(lambda key: sweep(key, error.state), key)
        except ValueError as complaint:
            cause = str(complaint)
    hint = "" if jax.config.jax_enable_x64 else _NARROW
    return NaNError(f"{error} {cause}{hint}", error.state)
