"""Coordinates in which local scales make way for a global one where data pin their product.

With x a coefficient's prior sd over its standard error, softplus^-1(x) - log(scale) is held. A
small x then grows with the group's scale, as if its local scale were held, and a large x hardly
changes. This is a change of variables whether or not x is just that ratio.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from gibbs_jax.analysis.signs import positive
from gibbs_jax.engine import graph
from gibbs_jax.engine.graph import Node, evaluate
from gibbs_jax.problem.coordinates import constrain, unconstrain
from gibbs_jax.problem.model import Env, Role, Site, Term, bearing_on, traced
from gibbs_jax.problem.problem import Problem
from gibbs_jax.rules.collapsed import Nearby
from gibbs_jax.rules.regression import Coefficients, Regression
from gibbs_jax.rules.update import Rewrite, Update
from gibbs_jax.steps.links import softplus

_LINEAR = -40.0  # Below this, softplus is the exponential function to rounding error.


def can_follow(site: Site, group: Coefficients, moving: Collection[Node]) -> bool:
    if site.kind != "real" or any(bound.variables for bound in site.bounds):
        return False
    if site.variable in group.mean.variables | group.scale.variables:
        return False
    return not group.scale.variables.isdisjoint(moving) and positive(group.scale)


class LocalScales:
    """A group's local scales, as a function of its scale and of three vectors that are held."""

    def __init__(
        self, site: Site, group: Coefficients, regression: Regression, near: Nearby
    ) -> None:
        self.site, self.group, self.regression, self.near = site, group, regression, near
        self.held = [graph.variable(group.shape, name) for name in ("held", "offset", "power")]

    def restated(self, problem: Problem) -> Problem:
        def entries(env: Env) -> Any:
            found, jacobian = self.at(env)
            return list(found.values()), jacobian

        values, jacobian = traced(entries, [*self.held, self.group.scale])
        swaps = dict(zip([self.site.variable, *self.site.logs], values, strict=True))
        own = bearing_on(problem.terms, self.site)
        terms = [term for term in problem.terms if not term.touches(self.site)]
        terms += [Term(graph.replace(term.log, swaps), term.place, Role.GENERIC) for term in own]
        terms.append(Term(jacobian, self.site.place, Role.GENERIC))
        return problem.rewritten(problem.sites, terms)

    def hold(self, env: Env) -> None:
        """The offset and the power are read at the nearby point, which the moves do not change."""
        site, group, near = self.site, self.group, self.near.sites(env)

        def log_shape(free: float) -> Array:
            entries, _ = constrain(site, jnp.full(site.shape, free), near)
            return jnp.log(jnp.abs(evaluate(group.shape, near | entries)))

        columns = self.regression.columns[self.regression.groups.index(group)]
        columns, precision = evaluate((columns, self.regression.precision), near)
        information = jnp.sum(columns**2, axis=1) * precision
        # Taking the shape for a power of the local scale gives log x = offset + power * free.
        offset, power = log_shape(0.0) + jnp.log(information) / 2, log_shape(1.0) - log_shape(0.0)
        usable = jnp.isfinite(offset + power) & (jnp.abs(power) > 0.1)
        offset, power = jnp.where(usable, offset, 0), jnp.where(usable, power, 1)
        log_scale = jnp.log(evaluate(group.scale, env))
        log_x = log_scale + offset + power * unconstrain(site, env).ravel()
        x = jnp.exp(log_x)
        held = jnp.where(log_x < _LINEAR, log_x, x + jnp.log(-jnp.expm1(-x))) - log_scale
        env.update(zip(self.held, (held, offset, power), strict=True))

    def at(self, env: Env) -> tuple[Env, Array]:
        """The local scales, and their log Jacobian."""
        (held, offset, power), scale = evaluate((self.held, self.group.scale), env)
        shifted = held + jnp.log(scale)
        log_x = jnp.where(shifted < _LINEAR, shifted, jnp.log(softplus(shifted)))
        free = (log_x - jnp.log(scale) - offset) / power
        entries, jacobian = constrain(self.site, free.reshape(self.site.shape), env)
        return entries, jacobian.ravel() - softplus(-shifted) - log_x


class PartlyCentred(Rewrite):
    def __init__(self, scales: LocalScales, updates: Sequence[Update]) -> None:
        super().__init__(updates)
        self.scales = scales

    def enter(self, env: Env) -> None:
        self.scales.hold(env)

    def leave(self, env: Env) -> None:
        env.update(self.scales.at(env)[0])
