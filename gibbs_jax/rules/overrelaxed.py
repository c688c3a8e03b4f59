"""Overrelaxed slice sampling, for a few scalars that many other elements follow.

Given those elements a scalar can move only a little, so a move that overshoots its conditional
mean gains more than an independent draw would.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, lax
from numpyro import sample

from gibbs_jax import random
from gibbs_jax.problem.coordinates import Coordinates
from gibbs_jax.problem.model import Env, Site, Term, conditioned
from gibbs_jax.problem.plan import Block
from gibbs_jax.problem.problem import Problem, names
from gibbs_jax.rules.examples import normal, sd, zeros
from gibbs_jax.rules.planner import Planner
from gibbs_jax.rules.rule import Declined, Example, Offer, Offers, Rule
from gibbs_jax.rules.update import Flag, Memory, Update

MIRRORED = 0.85  # The share of moves that are overrelaxed.
CELL = 4.0  # How far a scale can move in one update, on the log scale.
MAX_TRIES = 30  # These narrow a cell by about 1e6, after which staying put is exact.
UNIFORMS = MAX_TRIES + 2  # For each axis.


# What a trial is. An overrelaxed move goes through all but the first in turn.
_RANDOM, _MIDDLE, _BELOW, _ABOVE, _IMAGE = range(5)
_PROBE = 0.125  # How far from the middle the parabola is read, as a share of the bracket.


def _offers(problem: Problem, planner: Planner) -> Offers:
    scalars = [site for site in problem.open if site.kind == "real" and site.size == 1]
    yield Declined([site for site in problem.open if site not in scalars], "it is no real scalar")
    if wanted := [site for site in scalars if planner.forces(RULE, site)]:
        yield Offer(wanted, partial(Overrelaxed, wanted, problem.terms))
    rest = [site for site in scalars if site not in wanted]
    yield Declined(rest, "it is not the global scale of a collapsed regression's local ones")


class Overrelaxed(Update):
    def __init__(self, sites: Sequence[Site], terms: Sequence[Term]) -> None:
        self.coordinates = Coordinates(sites, terms)
        self.blocks = [Block(names(sites), "overrelaxed slice", "many other elements follow these")]

    def __call__(self, key: Array, env: Env, memory: Memory, tune: Flag) -> Memory:
        own, x = self.coordinates, self.coordinates.flatten(env)
        uniforms = random.uniform(key, (1 + UNIFORMS, len(x)))
        low, density = x - CELL * uniforms[0], own.density(conditioned(own.terms, own.sites, env))
        env.update(own.at(slice_in_cell(uniforms[1:], density, x, low, low + CELL), env)[0])
        return memory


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
    density: Callable[[Array], Array],
    x: Array,
    low: Array,
    high: Array,
) -> Array:
    """Slice along each axis in turn, within a box that was placed at random around `x`.

    `density` is compiled once. `uniforms` has the shape `(UNIFORMS, len(x))`.

    A share of the moves is overrelaxed. The bracket is halved until its middle is in the slice, and
    the point is mirrored in the peak of a parabola about that middle. Every point of the slice in
    that bracket would find the same peak, so the move is its own reverse.
    """
    axes, depths = np.arange(len(x)), -jnp.log(uniforms[-1])

    def opened(axis: Array) -> _Search:
        stage = jnp.int32(uniforms[-2, axis] < MIRRORED)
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
        value = density(point)
        inside = value > current[1] - depths[axis]
        last = search.stage == _IMAGE
        accepted = (axis < 0) | (inside & (last | (search.stage == _RANDOM)))
        done = accepted | last | (search.tries == MAX_TRIES)
        further = continued(axis, search, current[0][axis], value, inside)
        # A point of zero density is left where it is: no other point could move to it.
        axis = jnp.where(jnp.isfinite(value) | (axis >= 0), axis + done, len(x))
        current = _either(accepted, (point, value), current)
        return axis, _either(done, opened(axis), further), current

    start = jnp.int32(-1), opened(jnp.int32(0)), (x, jnp.zeros(()))
    return lax.while_loop(lambda carry: carry[0] < len(x), attempt, start)[2][0]


def _either(condition: Array, this: Any, other: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), this, other)


def _scale(y: Any) -> None:
    sample("y", dist.Logistic(normal("mu"), sd("s")).expand([4]), obs=y)


RULE = Rule("overrelaxed-slice", _offers, [Example(_scale, zeros(4), "s")])
