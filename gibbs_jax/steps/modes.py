"""Find the modes of a density, with their curvatures, from several starting points.

The search is BFGS in a trust region, kept as a square root `scale` of the inverse curvature so
that it stays positive definite. Once a climb stalls, one probe along each column of the scale
feeds the same update. That makes the columns conjugate, so a quadratic's curvature is then exact,
and the gradient is needed in one place only. All the climbs advance together.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from gibbs_jax.steps.rows import map_rows

LogDensity = Callable[[Array], Array]

PROBE = 0.1  # in standard deviations
NEGLIGIBLE_LOG_MASS = 15.0


class Modes(NamedTuple):
    """One row a climb. Rows that repeat another, or have negligible mass, have `log_mass` -inf."""

    origin: Array  # where the climb began
    reached: Array  # the log mass of its mode, even if that is repeated or negligible
    location: Array
    scale: Array  # lower triangular
    log_mass: Array


class _Search(NamedTuple):
    x: Array
    height: Array
    gradient: Array
    scale: Array
    radius: Array
    probe: Array  # the column to probe next, or -1 while climbing
    surprise: Array  # how much this round of probes has changed the scale
    going: Array


def find(log_density: LogDensity, starts: Array, merge_ties: bool | Array) -> Modes:
    """Climb from `starts` and around. With `merge_ties`, modes of equal height count as one."""
    origin = _widen(starts)
    location, height, scale = _climb(log_density, origin)
    scale = jnp.linalg.qr(scale.mT, mode="r").mT
    log_volume = jnp.sum(jnp.log(jnp.abs(jnp.diagonal(scale, axis1=1, axis2=2))), axis=1)
    reached = jnp.where(jnp.isfinite(height + log_volume), height + log_volume, -jnp.inf)

    # Entry (i, j) compares mode j with mode i, on the scale of mode i.
    offset = location[None] - location[:, None]
    whitened = lax.linalg.triangular_solve(scale, offset, lower=True, transpose_a=True)
    near = jnp.sum(whitened**2, axis=-1) < 1
    rounding = 0.01 + 10 * jnp.finfo(starts.dtype).eps * jnp.abs(height)
    tied = jnp.abs(height - height[:, None]) < rounding
    order = jnp.arange(len(location))
    preferred = (height > height[:, None]) | (height == height[:, None]) & (order < order[:, None])
    same = (near & near.T) | (merge_ties & tied)
    repeated = jnp.any(same & preferred & (reached > -jnp.inf), axis=1)
    log_mass = jnp.where(repeated, -jnp.inf, reached)
    negligible = log_mass < jnp.max(log_mass) - NEGLIGIBLE_LOG_MASS
    return Modes(origin, reached, location, scale, jnp.where(negligible, -jnp.inf, log_mass))


def extreme(dtype: DTypeLike) -> float:
    """The logarithm of a parameter beyond which a density may be mostly rounding error."""
    return -0.6 * math.log(jnp.finfo(dtype).eps)


def _widen(starts: Array) -> Array:
    """The starts, then copies with their coordinates shuffled and moved further out.

    Climbs in few dimensions are short, so there are more of them.
    """
    count, size = starts.shape
    stretch = np.array([-1.5, 2.0, -3.0] if size <= 4 else [-1.5], starts.dtype)[:, None, None]
    waves, rows, columns = np.ogrid[1 : len(stretch) + 1, :count, :size]
    centre = jnp.mean(starts, axis=0)
    further = centre + stretch * (starts[(rows + waves * columns) % count, columns] - centre)
    limit = jnp.max(jnp.abs(starts), axis=0, initial=extreme(starts.dtype))
    return jnp.concatenate([starts, jnp.clip(further, -limit, limit).reshape(-1, size)])


def _climb(log_density: LogDensity, x: Array) -> tuple[Array, Array, Array]:
    """From each row a local maximum, its log density, and a root of the inverse curvature there."""
    count, size = x.shape

    def unfinished(carry: tuple[Array, _Search]) -> Array:
        return (carry[0] < 200 + 20 * size) & carry[1].going.any()

    def advance(carry: tuple[Array, _Search]) -> tuple[Array, _Search]:
        turn, search = carry
        slope, jump, trial = jax.vmap(_aim)(search)
        height, gradient = map_rows(jax.value_and_grad(log_density), trial, search.going)
        moved = jax.vmap(_learn)(search, slope, jump, trial, height.astype(x.dtype), gradient)
        return turn + 1, jax.vmap(_unless_ended)(moved, search)

    # With no gradient yet, the first step has length zero and only evaluates the start.
    one, climbing = np.ones(count, x.dtype), np.full(count, -1, np.int32)
    eye = np.tile(np.eye(size, dtype=x.dtype), (count, 1, 1))
    search = _Search._make(
        (x, -np.inf * one, jnp.zeros_like(x), eye, one, climbing, 0 * one, one > 0)
    )
    _, search = lax.while_loop(unfinished, advance, (jnp.int32(0), search))
    return search.x, search.height, search.scale


def _aim(search: _Search) -> tuple[Array, Array, Array]:
    """The whitened slope, the next whitened jump, and the point that it leads to."""
    slope = pull(search.scale, search.gradient)
    uphill = slope * jnp.minimum(1, search.radius / jnp.linalg.norm(slope))
    jump = jnp.where(search.probe >= 0, PROBE * (np.arange(len(slope)) == search.probe), uphill)
    return slope, jump, search.x + push(search.scale, jump)


def _unless_ended(moved: _Search, search: _Search) -> _Search:
    return jax.tree.map(lambda new, old: lax.select(search.going, new, old), moved, search)


def _learn(
    search: _Search, slope: Array, jump: Array, trial: Array, height: Array, gradient: Array
) -> _Search:
    """The search once it has seen the density's `height` and `gradient` at the `trial` point."""
    size, probing = len(jump), search.probe >= 0
    valid = jnp.isfinite(height + jnp.sum(gradient))
    # A rise far beyond what the slope foretold may be rounding error at an extreme point.
    rise = height - search.height
    credible = (rise < 3 * jnp.sum(slope * jump) + 1) | (search.height == -jnp.inf)
    better = valid & ~probing & (rise > 0) & credible

    fall = slope - pull(search.scale, gradient)
    length = jnp.linalg.norm(jump)
    direction, bend = jump / length, fall / length
    # Against a wall, the slope rather than the curvature sets the spread.
    least = jnp.where(probing, jnp.clip(jnp.sum(slope * direction) ** 2, 1e-4, 1), 0.01)
    scale, curvature = bfgs(search.scale, direction, bend, least)
    learn = jnp.where(probing, valid & jnp.any(fall != 0), better) & jnp.isfinite(curvature)
    scale = jnp.where(learn, scale, search.scale)
    gradient = jnp.where(better, gradient, search.gradient)
    radius = jnp.where(better, jnp.maximum(search.radius, 3 * length), length / 4)

    # The rise that the next step promises, against what matters and what rounding hides.
    steepness = jnp.linalg.norm(pull(scale, gradient))
    height = jnp.where(better, height, search.height)
    promise = steepness * jnp.minimum(steepness, jnp.where(probing, jnp.inf, radius))
    stalled = ~(promise > 1e-4 + jnp.finfo(jump.dtype).eps * jnp.abs(height))
    surprise = search.surprise + jnp.where(learn, jnp.abs(jnp.log(curvature)), 0)
    probed = search.probe == size - 1
    settled = probed & (surprise < 0.3 * size) & (stalled | (search.radius < 0.01))
    return _Search(
        x=jnp.where(better, trial, search.x),
        height=height,
        gradient=gradient,
        scale=scale,
        radius=jnp.where(probed, 1, jnp.where(probing, search.radius, radius)),
        probe=jnp.where(probed, -1, search.probe + (probing | stalled)),
        surprise=jnp.where(probing, surprise, 0),
        going=~settled & (height > -jnp.inf),
    )


def bfgs(scale: Array, direction: Array, bend: Array, least: Array | float) -> tuple[Array, Array]:
    """The BFGS update in product form, and the curvature that it used.

    `bend` is the fall of the whitened gradient per unit step along the unit vector `direction`.
    Where the density is not concave, the size of the bend stands in for the curvature.
    """
    along, size = jnp.sum(direction * bend), jnp.linalg.norm(bend)
    curvature = jnp.maximum(jnp.where(along > 1e-6 * size, along, size), least)
    row = direction * (lax.rsqrt(curvature) - 1) - (bend - along * direction) / curvature
    return scale + jnp.outer(push(scale, direction), row), curvature


def push(scale: Array, z: Array) -> Array:
    """A displacement in x from one in whitened coordinates. A vector `scale` is a diagonal.

    Sums of products compile several times faster than small matrix products.
    """
    return scale * z if scale.ndim == 1 else jnp.sum(scale * z, axis=1)


def pull(scale: Array, gradient: Array) -> Array:
    """A gradient in whitened coordinates from one in x."""
    return scale * gradient if scale.ndim == 1 else jnp.sum(scale * gradient[:, None], axis=0)
