"""Find the modes of a density, with their curvatures, from several starting points.

The search is BFGS in a trust region, kept as a square root `scale` of the inverse curvature so
that it stays positive definite. Once a climb stalls, one probe along each column of the scale
feeds the same update. That makes the columns conjugate, so a quadratic's curvature is then exact,
and the gradient is compiled in one place only.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from gibbs_jax.steps.hamiltonian_tuning import LogDensity, pull, push

PROBE = 0.1  # in standard deviations
NEGLIGIBLE_LOG_MASS = 15.0


class Modes(NamedTuple):
    """One row a start. Rows that repeat another, or have negligible mass, have `log_mass` -inf."""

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
    evaluations: Array


def find(log_density: LogDensity, starts: Array, merge_ties: bool | Array) -> Modes:
    """Climb from each row of `starts`. With `merge_ties`, modes of equal height count as one."""
    location, height, scale = lax.map(lambda x: climb(log_density, x), starts)
    scale = jnp.linalg.qr(scale.mT, mode="r").mT
    log_volume = jnp.sum(jnp.log(jnp.abs(jnp.diagonal(scale, axis1=1, axis2=2))), axis=1)
    log_mass = jnp.where(jnp.isfinite(height + log_volume), height + log_volume, -jnp.inf)

    # Entry (i, j) compares mode j with mode i, on the scale of mode i.
    offset = location[None] - location[:, None]
    whitened = lax.linalg.triangular_solve(scale, offset, lower=True, transpose_a=True)
    near = jnp.sum(whitened**2, axis=-1) < 1
    rounding = 0.01 + 10 * jnp.finfo(starts.dtype).eps * jnp.abs(height)
    tied = jnp.abs(height - height[:, None]) < rounding
    order = jnp.arange(len(starts))
    preferred = (height > height[:, None]) | (height == height[:, None]) & (order < order[:, None])
    same = (near & near.T) | (merge_ties & tied)
    repeated = jnp.any(same & preferred & (log_mass > -jnp.inf), axis=1)
    log_mass = jnp.where(repeated, -jnp.inf, log_mass)
    negligible = log_mass < jnp.max(log_mass) - NEGLIGIBLE_LOG_MASS
    return Modes(location, scale, jnp.where(negligible, -jnp.inf, log_mass))


def climb(log_density: LogDensity, x: Array) -> tuple[Array, Array, Array]:
    """A local maximum, its log density, and a square root of the inverse curvature there."""
    size, limit = len(x), 200 + 20 * len(x)
    columns = jnp.arange(size)

    def advance(search: _Search) -> _Search:
        probing = search.probe >= 0
        slope = pull(search.scale, search.gradient)
        uphill = slope * jnp.minimum(1, search.radius / jnp.linalg.norm(slope))
        jump = jnp.where(probing, PROBE * (columns == search.probe), uphill)
        trial = search.x + push(search.scale, jump)
        height, gradient = jax.value_and_grad(log_density)(trial)
        height = height.astype(x.dtype)
        valid = jnp.isfinite(height + jnp.sum(gradient))
        better = valid & ~probing & (height > search.height)

        fall = slope - pull(search.scale, gradient)
        length = jnp.linalg.norm(jump)
        curvature = jnp.sum(jump * fall) / length**2
        concave = valid & (curvature > 1e-6 * jnp.linalg.norm(fall) / length)
        # Where there is no curvature to learn, a successful step asks for a longer one.
        learn = (length > 0) & jnp.where(probing, concave, better)
        scale = _bfgs(search.scale, jump, jnp.where(concave, fall, jump / 4))
        scale = jnp.where(learn, scale, search.scale)
        gradient = jnp.where(better, gradient, search.gradient)
        radius = jnp.where(better, jnp.maximum(search.radius, 3 * length), length / 4)

        # The rise that the next step promises, against what matters and what rounding hides.
        steepness = jnp.linalg.norm(pull(scale, gradient))
        height = jnp.where(better, height, search.height)
        promise = steepness * jnp.minimum(steepness, jnp.where(probing, jnp.inf, radius))
        stalled = ~(promise > 1e-4 + jnp.finfo(x.dtype).eps * jnp.abs(height))
        surprise = search.surprise + jnp.where(concave, jnp.abs(jnp.log(curvature)), 0)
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
            evaluations=jnp.where(settled, limit, search.evaluations + 1),
        )

    # With no gradient yet, the first step has length zero and only evaluates the start.
    one, none = jnp.ones((), x.dtype), jnp.zeros((), jnp.int32)
    eye = jnp.eye(size, dtype=x.dtype)
    search = _Search(x, -jnp.inf * one, jnp.zeros_like(x), eye, one, none - 1, 0 * one, none)
    search = lax.while_loop(lambda search: search.evaluations < limit, advance, search)
    return search.x, search.height, search.scale


def _bfgs(scale: Array, jump: Array, fall: Array) -> Array:
    """The BFGS update in product form, from a whitened secant of positive curvature."""
    product = jnp.sum(jump * fall)
    row = jump / jnp.sqrt(product * jnp.sum(jump**2)) - fall / product
    return scale + jnp.outer(push(scale, jump), row)
