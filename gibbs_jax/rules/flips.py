"""Flipping the indicators of nearly collinear predictors together.

Such predictors may explain nothing one at a time, or stand in for each other. With all the
coefficients integrated out, one Metropolis move can add, drop or swap a whole set of them.
"""

from __future__ import annotations

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from gibbs_jax import random
from gibbs_jax.engine import graph
from gibbs_jax.engine.folding import fold
from gibbs_jax.engine.graph import Node, evaluate
from gibbs_jax.problem.model import Env, Site, Term, conditioned, log_density
from gibbs_jax.problem.plan import Block
from gibbs_jax.rules import costs
from gibbs_jax.rules.regression import Coefficients, Regression
from gibbs_jax.rules.update import Flag, Memory, Update
from gibbs_jax.steps.collapsed import gram

PROPOSALS = 2
COLLINEAR = 0.5  # A squared partial correlation. Below it, each predictor shows its effect alone.


def dependence(regression: Regression, group: Coefficients) -> tuple[Node, Node] | None:
    """Squared partial correlations within a group, and each predictor's largest with any other.

    None where the predictors are too many, or are known not to be collinear.
    """
    if regression.size > costs.FACTORISED or any(x.variables for x in regression.columns):
        return None
    first = sum(g.site.size for g in regression.groups[: regression.groups.index(group)])
    own = slice(first, first + group.site.size)

    def partial(*columns: Array) -> tuple[Array, Array]:
        products, identity = gram(jnp.concatenate(columns).T), jnp.eye(regression.size)
        lengths = jnp.sqrt(jnp.sum(products * identity, axis=0))
        lengths = jnp.where(lengths > 0, lengths, 1)
        # The ridge hides the dependence that a shortage of rows alone brings.
        ridge = max(1e-4, min(0.1, regression.size / regression.rows - 0.5))
        factor = jnp.linalg.cholesky(products / jnp.outer(lengths, lengths) + ridge * identity)
        inverse = cho_solve((factor, True), identity)
        diagonal = jnp.sum(inverse * identity, axis=0)
        squares = inverse**2 / jnp.outer(diagonal, diagonal) * (1 - identity)
        return squares[own, own], squares[own].max(axis=1)

    within, largest = graph.trace(partial, *regression.columns)
    if largest.known and np.max(fold((within, largest))[1]) < COLLINEAR:
        return None
    return within, largest


class Flips(Update):
    """Changes a random predictor's indicator, and each other's with about their dependence."""

    def __init__(
        self, site: Site, values: range, dependence: tuple[Node, Node], terms: Sequence[Term]
    ) -> None:
        self.site, self.values, self.dependence, self.terms = site, values, dependence, terms
        reason = "the indicators of collinear predictors also change together"
        self.blocks = [Block((site.name,), "joint flips", reason)]

    def __call__(self, key: Array, env: Env, memory: Memory, tune: Flag) -> Memory:
        site, values = self.site, self.values
        within, largest = map(jnp.asarray, evaluate(self.dependence, env))
        fixed = conditioned(self.terms, [site], env)

        def propose(carry: tuple[Array, Array], row: tuple[Array, Array]) -> tuple[tuple, None]:
            (old, height), ((for_seed, for_set, for_step, for_test), is_first) = carry, row
            seed = jnp.argmax(2 * jnp.log(largest + 1e-3) - jnp.log(-jnp.log(for_seed)))
            chosen = (jnp.arange(site.size) == seed) | (for_set < 0.9 * within[seed])
            steps = 1 + jnp.floor(for_step * (len(values) - 1)).astype(old.dtype)
            # The first turn stays put, so that the density is compiled once.
            new = old + jnp.where(chosen & ~is_first, steps, 0)
            new = values.start + (new - values.start) % len(values)
            offered = log_density(self.terms, fixed | {site.variable: new.reshape(site.shape)})
            accepted = is_first | (jnp.log(for_test[0]) < offered - height)
            return (jnp.where(accepted, new, old), jnp.where(accepted, offered, height)), None

        rows = random.uniform(key, (PROPOSALS + 1, 4, site.size)), jnp.arange(PROPOSALS + 1) == 0
        (new, _), _ = lax.scan(propose, (env[site.variable].ravel(), jnp.zeros(())), rows)
        env[site.variable] = new.reshape(site.shape)
        return memory
