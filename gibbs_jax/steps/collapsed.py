"""Regressions with their coefficients integrated out, and exact draws of those coefficients.

Each form describes `target = (spread * z) @ columns + noise / sqrt(precision)`, where z and the
noise are standard normal and `columns` has a row for each predictor. `factorise` returns the log
marginal likelihood without the noise's normalising constant, and a factor that `draw` then uses.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from gibbs_jax.steps.gaussian import Dense, product


def gram(rows: Array, weights: Array | float = 1.0) -> Array:
    """The weighted sum of each row's outer product with itself."""
    return product(rows.T, rows * jnp.asarray(weights)[..., None])


def _identity_plus(matrix: Array) -> Dense:
    return Dense.of(matrix + jnp.eye(len(matrix), dtype=matrix.dtype))


class ByRows(NamedTuple):
    """For more predictors than rows. `covariance` is `gram(columns, spread**2)`."""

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
        gap = root * (self.target - product(self.spread * z, self.columns)) - noise
        return z + root * self.spread * product(self.columns, factor.upper(factor.lower(gap)))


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
        white = factor.lower(scaled * product(self.columns, self.target))
        # The misfit is summed at the mean, as a difference of two sums of squares would cancel.
        mean = factor.upper(white)
        residual = self.target - product(self.spread * mean, self.columns)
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
        gap = root * (self.target - product(self.spread * few, self.others))
        gap -= gain * product(many, self.basis) + noise
        return jnp.concatenate([many + product(self.basis, gain * weight**2 * gap), few])
