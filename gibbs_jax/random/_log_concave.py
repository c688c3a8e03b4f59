"""Rejection sampling from a log-concave density on an interval.

The envelope is flat around the mode and follows one tangent on each side. It lies above the density
wherever the tangents touch, so the choice of those points affects only the speed.
"""

from functools import partial
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gibbs_jax.random._arguments import Shape
from gibbs_jax.random._elementary import Words, to_uniform, truncated_exponential
from gibbs_jax.random._rejection import REJECTED, rejection_sample
from gibbs_jax.random._threefry import Source


class Curve(Protocol):
    """A pytree of parameters that describes a concave log density by offsets from its mode."""

    def drop(self, offset: Array) -> Array:
        """How far the log density at `offset` is below its peak."""

    def steepness(self, offset: Array) -> Array:
        """The derivative of `drop`."""


class _Side(NamedTuple):
    """The envelope on one side: 1 for a length `flat`, then exp(-rate x) for a length `sloped`."""

    flat: Array
    sloped: Array
    rate: Array
    mass: Array


def offset_from_mode(
    source: Source,
    curve: Curve,
    reach: tuple[Array, Array],
    room: tuple[Array, Array],
    valid: Array,
    shape: Shape,
) -> Array:
    """Draw the offset from the mode, or NaN where not `valid`.

    Both pairs hold distances to the left and to the right: `reach` to where the log density has
    dropped by roughly 1, and `room` to the ends of the interval.
    """
    left, right = (
        _side(curve, direction, jnp.minimum(near, end), jnp.where(valid, end, np.nan))
        for direction, near, end in zip((-1, 1), reach, room, strict=True)
    )
    return rejection_sample(source, _attempt, (curve, left, right), shape)


def _side(curve: Curve, direction: int, touch: Array, room: Array) -> _Side:
    rate = jnp.maximum(direction * curve.steepness(direction * touch), 0)
    flat = jnp.clip(
        jnp.where(rate > 0, touch - curve.drop(direction * touch) / rate, room), 0, room
    )
    sloped = room - flat
    mass = flat + jnp.where(rate * sloped > 0, -jnp.expm1(-rate * sloped) / rate, sloped)
    return _Side(flat, sloped, rate, mass)


def _attempt(position: Words, test: Words, envelope: tuple[Curve, _Side, _Side]) -> Array:
    curve, left, right = envelope
    dtype = left.mass.dtype
    total = left.mass + right.mass
    # One uniform picks a side, then a piece of it. What is left of a uniform after
    # a choice is again uniform, and serves for the test.
    u = to_uniform(test, dtype) * total
    is_left = u < left.mass
    side = jax.tree.map(partial(jnp.where, is_left), left, right)
    u = jnp.where(is_left, u, u - left.mass)
    is_flat = u < side.flat
    u = jnp.where(is_flat, u / side.flat, (u - side.flat) / (side.mass - side.flat))

    v = to_uniform(position, dtype)
    descent = jnp.where(is_flat, 0, truncated_exponential(v, side.rate, side.sloped))
    distance = jnp.where(is_flat, v * side.flat, side.flat + descent)
    offset = jnp.where(is_left, -distance, distance)
    accept = u < jnp.exp(side.rate * descent - curve.drop(offset))
    offset = jnp.where(total == 0, 0, jnp.where(accept, offset, REJECTED))
    return jnp.where(total < np.inf, offset, np.nan)
