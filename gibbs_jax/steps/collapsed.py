"""Regressions with their coefficients integrated out, and exact draws of those coefficients.

Each form describes `target = (spread * z) @ columns + noise / sqrt(precision)`, where z and the
noise are standard normal and `columns` has a row for each predictor. `factorise` returns the log
marginal likelihood without the noise's normalising constant, and a factor that `draw` then uses.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gibbs_jax.steps.gaussian import Dense, times

MAX_TRIES = 30  # These narrow a cell by about 1e6, after which staying put is exact.


def gram(rows: Array) -> Array:
    return times(rows.T, rows)


def _identity_plus(matrix: Array) -> Dense:
    return Dense.of(matrix + jnp.eye(len(matrix), dtype=matrix.dtype))


class ByRows(NamedTuple):
    """For more predictors than rows. `covariance` is `gram(spread[:, None] * columns)`."""

    columns: Array
    target: Array
    spread: Array
    precision: Array
    covariance: Array

    def factorise(self) -> tuple[Array, Dense]:
        factor = _identity_plus(self.precision * self.covariance)
        misfit = self.precision * jnp.sum(factor.lower(self.target) ** 2)
        return -misfit / 2 - factor.half_log_determinant(), factor

    def draw(self, factor: Dense, z: Array, noise: Array) -> Array:
        """Correct a draw from the prior by the gap between its data and the real ones."""
        root = jnp.sqrt(self.precision)
        gap = root * (self.target - times(self.columns.T, self.spread * z)) - noise
        return z + root * self.spread * times(self.columns, factor.upper(factor.lower(gap)))


class ByColumns(NamedTuple):
    """For more rows than predictors. `products` is `gram(columns.T)`."""

    columns: Array
    target: Array
    spread: Array
    precision: Array
    products: Array

    def factorise(self) -> tuple[Array, tuple[Dense, Array]]:
        scaled = self.precision * self.spread
        factor = _identity_plus(scaled[:, None] * self.products * self.spread)
        white = factor.lower(scaled * times(self.columns, self.target))
        # The misfit is summed at the mean, because a difference of two sums of squares would cancel.
        mean = factor.upper(white)
        residual = self.target - times(self.columns.T, self.spread * mean)
        misfit = self.precision * jnp.sum(residual**2) + jnp.sum(mean**2)
        return -misfit / 2 - factor.half_log_determinant(), (factor, white)

    def draw(self, factor: tuple[Dense, Array], z: Array, noise: Array) -> Array:
        return factor[0].upper(factor[1] + z)


class BySpectrum(NamedTuple):
    """Many predictors whose spreads share one unknown `scale`, and then a few `others`.

    The rows are rotated so that the many columns, times their spreads, are `scale * basis * values`
    with an orthonormal `basis`. Integrating them out then only makes each row's noise larger.
    """

    basis: Array
    values: Array
    scale: Array
    others: Array
    target: Array
    spread: Array
    precision: Array

    def _rest(self) -> tuple[Array, ByColumns]:
        weight = lax.rsqrt(1 + self.precision * (self.scale * self.values) ** 2)
        columns = self.others * weight
        return weight, ByColumns(
            columns, self.target * weight, self.spread, self.precision, gram(columns.T)
        )

    def factorise(self) -> tuple[Array, Any]:
        weight, rest = self._rest()
        if not len(self.others):
            return jnp.sum(jnp.log(weight) - self.precision * rest.target**2 / 2), ()
        log_marginal, factor = rest.factorise()
        return log_marginal + jnp.log(weight).sum(), factor

    def draw(self, factor: Any, z: Array, noise: Array) -> Array:
        (weight, rest), root = self._rest(), jnp.sqrt(self.precision)
        many, few = jnp.split(z, [len(self.basis)])
        few = rest.draw(factor, few, noise) if len(few) else few
        gain = root * self.scale * self.values
        gap = root * (self.target - times(self.others.T, self.spread * few))
        gap -= gain * times(self.basis.T, many) + noise
        return jnp.concatenate([many + times(self.basis, gain * weight**2 * gap), few])


def slice_in_cell(
    uniforms: Array,
    density: Callable[[Array], tuple[Array, Any]],
    x: Array,
    low: Array,
    high: Array,
) -> tuple[Array, Array, Any]:
    """Slice along each axis in turn, within a box that was placed at random around `x`.

    `density` returns a log density and a by-product, which come back with the new point. It is
    compiled once. `uniforms` has the shape `(MAX_TRIES + 1, len(x))`.
    """
    axes, depths = np.arange(len(x)), -jnp.log(uniforms[-1])

    def attempt(carry: tuple) -> tuple:
        axis, tries, x, current, low, high, _ = carry
        # Axis -1 evaluates the first point, and the last try goes back to the current one.
        forced = (axis < 0) | (tries == MAX_TRIES)
        candidate = jnp.where((axes == axis) & ~forced, low + uniforms[tries] * (high - low), x)
        value, extra = density(candidate)
        done = forced | (value > current - depths[axis])
        return (
            # A point of zero density is left where it is: no other point could move to it.
            jnp.where(jnp.isfinite(value) | (axis >= 0), axis + done, len(x)),
            jnp.where(done, 0, tries + 1),
            jnp.where(done, candidate, x),
            jnp.where(done, value, current),
            jnp.where(candidate < x, candidate, low),
            jnp.where(candidate > x, candidate, high),
            extra,
        )

    value, extra = jax.tree.map(lambda s: jnp.zeros(s.shape, s.dtype), jax.eval_shape(density, x))
    start = (np.int32(-1), np.int32(0), x, value, low, high, extra)
    *_, x, value, _, _, extra = lax.while_loop(lambda carry: carry[0] < len(x), attempt, start)
    return x, value, extra
