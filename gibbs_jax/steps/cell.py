"""Slice sampling of a few coordinates whose density is dear, with optional overrelaxation."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

MAX_TRIES = 30  # These narrow a cell by about 1e6, after which staying put is exact.
UNIFORMS = MAX_TRIES + 2  # For each axis.


# What a trial is. An overrelaxed move goes through all but the first in turn.
_RANDOM, _MIDDLE, _BELOW, _ABOVE, _IMAGE = range(5)
_PROBE = 0.125  # How far from the middle the parabola is read, as a share of the bracket.


class _Search(NamedTuple):
    """The search for a new value along one axis."""

    tries: Array
    stage: Array
    low: Array
    high: Array
    trial: Array
    earlier: Array  # The log densities of the last two trials.


def slice_in_cell(
    uniforms: Array,
    density: Callable[[Array], tuple[Array, Any]],
    x: Array,
    low: Array,
    high: Array,
    mirror_share: float = 0.0,
) -> tuple[Array, Array, Any]:
    """Slice along each axis in turn, within a box that was placed at random around `x`.

    `density` returns a log density and a by-product, which come back with the new point. It is
    compiled once. `uniforms` has the shape `(UNIFORMS, len(x))`.

    A share of the moves is overrelaxed. The bracket is halved until its middle is in the slice, and
    the point is mirrored in the peak of a parabola about that middle. Every point of the slice in
    that bracket would find the same peak, so the move is its own reverse.
    """
    axes, depths = np.arange(len(x)), -jnp.log(uniforms[-1])

    def opened(axis: Array) -> _Search:
        stage = jnp.int32(uniforms[-2, axis] < mirror_share)
        trial = low[axis] + jnp.where(stage, 0.5, uniforms[0, axis]) * (high - low)[axis]
        return _Search(jnp.int32(1), stage, low[axis], high[axis], trial, jnp.zeros(2, x.dtype))

    def continued(axis: Array, old: _Search, own: Array, value: Array, inside: Array) -> _Search:
        missed = ~inside & (old.stage <= _MIDDLE)
        low = jnp.where(missed & (old.trial < own), old.trial, old.low)
        high = jnp.where(missed & (old.trial > own), old.trial, old.high)
        stage = jnp.where(missed, old.stage, old.stage + 1)
        middle, below = old.earlier
        peak = 0.5 + _PROBE * (value - below) / (4 * middle - 2 * (below + value))
        image = 2 * peak - (own - low) / (high - low)
        fractions: list[Any] = [uniforms[old.tries, axis], 0.5, 0.5 - _PROBE, 0.5 + _PROBE, image]
        trial = low + jnp.select([stage == k for k in range(5)], fractions) * (high - low)
        trial = jnp.where((trial > low) & (trial < high), trial, own)
        return _Search(old.tries + 1, stage, low, high, trial, jnp.stack([below, value]))

    def attempt(carry: tuple) -> tuple:
        axis, search, current = carry
        point = jnp.where(axes == axis, search.trial, current[0])  # Axis -1 is the first point.
        value, extra = density(point)
        inside = value > current[1] - depths[axis]
        last = search.stage == _IMAGE
        accepted = (axis < 0) | (inside & (last | (search.stage == _RANDOM)))
        done = accepted | last | (search.tries == MAX_TRIES)
        further = continued(axis, search, current[0][axis], value, inside)
        # A point of zero density is left where it is: no other point could move to it.
        axis = jnp.where(jnp.isfinite(value) | (axis >= 0), axis + done, len(x))
        current = _either(accepted, (point, value, extra), current)
        return axis, _either(done, opened(axis), further), current

    blank = jax.tree.map(lambda s: jnp.zeros(s.shape, s.dtype), jax.eval_shape(density, x))
    start = jnp.int32(-1), opened(jnp.int32(0)), (x, *blank)
    x, value, extra = lax.while_loop(lambda carry: carry[0] < len(x), attempt, start)[2]
    return x, value, extra


def _either(condition: Array, this: Any, other: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), this, other)
