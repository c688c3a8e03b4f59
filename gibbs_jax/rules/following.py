"""Coordinates in which local scales make way for a global one where data pin their product."""

from __future__ import annotations

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from gibbs_jax.analysis.signs import positive
from gibbs_jax.engine.graph import Node, evaluate
from gibbs_jax.problem.coordinates import constrain, unconstrain
from gibbs_jax.problem.model import Env, Site
from gibbs_jax.rules.regression import Coefficients
from gibbs_jax.steps.links import softplus

_LINEAR = -40.0  # Below this, softplus is the exponential function to rounding error.


class PartlyCentred:
    """With x a coefficient's prior sd over its standard error, softplus^-1(x) - log(scale) is held.

    A small x then grows with the group's scale, as if its local scale were held, and a large x
    hardly changes. This is a change of variables whether or not x is just that ratio.
    """

    @classmethod
    def find(cls, site: Site, group: Coefficients, moving: frozenset[Node]) -> PartlyCentred | None:
        if site.kind != "real" or any(bound.variables for bound in site.bounds):
            return None
        if site.variable in group.mean.variables | group.scale.variables:
            return None
        return (
            cls(site, group) if moving & group.scale.variables and positive(group.scale) else None
        )

    def __init__(self, site: Site, group: Coefficients) -> None:
        self.site, self.group = site, group

    def held(self, env: Env, centre: Env, information: Array) -> Callable[[Env], tuple[Env, Array]]:
        """The local scales and their log Jacobian, as a function of where the global ones move to.

        Neither `centre` nor the `information` on each effect may depend on those in `env`.
        """
        site, group = self.site, self.group

        def log_shape(free: float) -> Array:
            entries, _ = constrain(site, jnp.full(site.shape, free), centre)
            return jnp.log(jnp.abs(evaluate(group.shape, centre | entries)))

        def log_scale(env: Env) -> Array:
            return jnp.log(evaluate(group.scale, env))

        # Taking the shape for a power of the local scale gives log x = offset + power * free.
        offset, power = log_shape(0.0) + jnp.log(information) / 2, log_shape(1.0) - log_shape(0.0)
        usable = jnp.isfinite(offset + power) & (jnp.abs(power) > 0.1)
        offset, power = jnp.where(usable, offset, 0), jnp.where(usable, power, 1)
        log_x = log_scale(env) + offset + power * unconstrain(site, env).ravel()
        x = jnp.exp(log_x)
        kept = jnp.where(log_x < _LINEAR, log_x, x + jnp.log(-jnp.expm1(-x))) - log_scale(env)

        def at(moved: Env) -> tuple[Env, Array]:
            shifted = kept + log_scale(moved)
            log_x = jnp.where(shifted < _LINEAR, shifted, jnp.log(softplus(shifted)))
            free = (log_x - log_scale(moved) - offset) / power
            entries, jacobian = constrain(site, free.reshape(site.shape), moved)
            return entries, jnp.sum(jacobian.ravel() - softplus(-shifted) - log_x)

        return at
