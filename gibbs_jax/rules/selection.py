"""Drawing each coefficient of a regression together with its own indicator or local scale."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from gibbs_jax import random
from gibbs_jax.analysis.reach import is_elementwise
from gibbs_jax.engine.graph import evaluate
from gibbs_jax.problem.coordinates import constrain, unconstrain
from gibbs_jax.problem.model import Env, Site, Term, bearing_on, touching
from gibbs_jax.problem.plan import Block
from gibbs_jax.problem.schedule import Schedule
from gibbs_jax.rules import costs
from gibbs_jax.rules.enumeration import value_range
from gibbs_jax.rules.regression import Coefficients, Regression
from gibbs_jax.rules.update import Flag, Memory, Update
from gibbs_jax.steps.gaussian import product
from gibbs_jax.steps.selection import choose_priors, pick

RUNGS = 4
SPACING = 1.0, 2.5  # Its least and greatest values.
MIN_PASSES, MAX_PASSES = 3, 16


class LocalPriors(Update):
    """Weighs some values of each element of `site`, with its own coefficient integrated out.

    An indicator's values are all weighed. A scale's are the rungs of a ladder on the log scale.
    The current value is on a random rung, so each rung was as likely to give that ladder.
    """

    @classmethod
    def find(cls, site: Site, regression: Regression, given: Collection[str]) -> LocalPriors | None:
        x = site.variable
        governed = [group for group in regression.groups if x in group.variables]
        if len(governed) != 1 or site.size < 2 or not is_elementwise(governed[0].nodes, x):
            return None
        if x in regression.data_variables | regression.precision.variables:
            return None
        values = value_range(site)
        if values is not None and len(values) <= costs.FEW_VALUES:
            terms = touching(regression.others, site)
        elif site.kind == "real" and site.bounds and not any(x in b.variables for b in site.bounds):
            terms = bearing_on(regression.others, site)
        else:
            return None
        update = cls(site, governed[0], regression, terms, given)
        return update if update.schedule.independent else None

    def __init__(
        self,
        site: Site,
        group: Coefficients,
        regression: Regression,
        terms: Sequence[Term],
        given: Collection[str],
    ) -> None:
        self.chooses_start = site.name not in given and group.site.name not in given
        self.site, self.group, self.regression = site, group, regression
        self.schedule, self.values = Schedule(site, terms), value_range(site)
        self.count = RUNGS if self.values is None else len(self.values)
        # Passes are cheap beside the joint draw of all coefficients, by about this factor.
        order = min(regression.rows, regression.size)
        self.passes = min(max(order // costs.ROWS_PER_PASS, MIN_PASSES), MAX_PASSES)
        kind = "local scales" if self.values is None else "indicators"
        reason = (
            f"each element of {site.name} governs one coefficient of {regression.name}, "
            "which is integrated out and then redrawn"
        )
        self.blocks = [Block((site.name, group.site.name), f"collapsed {kind}", reason)]

    def start(self, key: Array, env: Env, starts: Env) -> Memory:
        """Indicators start at their spikes: a model that fits every row sheds predictors slowly."""
        if self.values is not None and self.chooses_start:
            z = jnp.clip(self.group.standardised(env), -1, 1)
            candidates = self._candidates(env[self.site.variable].ravel(), jnp.zeros(0))
            weights, _, spreads = self._weighed(candidates, env)
            narrowest = jnp.argmin(jnp.where(weights > -jnp.inf, jnp.abs(spreads), jnp.inf), axis=1)
            env.update(self._entries(pick(candidates, narrowest), env)[0])
            env.update(self.group.entries(z, env))
        return ()

    def __call__(self, key: Array, env: Env, memory: Memory, tune: Flag) -> Memory:
        regression, group, site = self.regression, self.group, self.site
        columns = dict(zip(regression.groups, evaluate(regression.columns, env), strict=True))
        fitted = sum(product(own.effects(env), matrix) for own, matrix in columns.items())
        root = jnp.sqrt(evaluate(regression.precision, env))
        lengths = jnp.sqrt(jnp.sum(columns[group] ** 2, axis=1))
        directions = columns[group] / jnp.where(lengths > 0, lengths, 1)[:, None]
        unit = root * lengths

        def one_pass(carry: tuple[Array, ...], noise: tuple[Array, Array]) -> tuple[tuple, None]:
            (current, _, effects, residual), (uniforms, normals) = carry, noise
            candidates = self._candidates(current, uniforms[:, self.count :])
            weights, means, spreads = self._weighed(candidates, env)
            means, spreads = unit[:, None] * means, unit[:, None] * spreads
            weights -= jnp.log(-jnp.log(uniforms[:, : self.count]))
            choices, *rest = choose_priors(
                directions, residual, effects, weights, means, spreads, normals
            )
            return (pick(candidates, choices).astype(current.dtype), *rest), None

        first, second = random.split(key)
        extra = 2 if self.values is None else 0
        uniforms = random.uniform(first, (self.passes, site.size, self.count + extra))
        normals = random.normal(second, (self.passes, site.size))
        current = unconstrain(site, env) if self.values is None else env[site.variable]
        residual = root * (evaluate(regression.target, env) - fitted)
        start = current.ravel(), jnp.zeros(site.size), unit * group.effects(env), residual
        (current, z, _, _), _ = lax.scan(one_pass, start, (uniforms, normals))
        env.update(self._entries(current, env)[0])
        env.update(group.entries(z, env))
        return memory

    def _weighed(self, candidates: Array, env: Env) -> tuple[Array, Array, Array]:
        """Each candidate's log prior, and the prior mean and spread that it gives the effect."""

        def weigh(candidate: Array) -> tuple[Array, Array, Array]:
            entries, jacobian = self._entries(candidate, env)
            moved = env | entries
            weight = jnp.ravel(self.schedule.by_element(moved, 0) + jacobian)
            return weight, evaluate(self.group.mean, moved), self.group.spread(moved)

        return jax.vmap(weigh, 1, 1)(candidates)

    def _candidates(self, current: Array, uniforms: Array) -> Array:
        if self.values is not None:
            values = jnp.arange(self.values.start, self.values.stop, dtype=current.dtype)
            return jnp.broadcast_to(values, (len(current), self.count))
        spacing = SPACING[0] + (SPACING[1] - SPACING[0]) * uniforms[:, :1]
        rungs = jnp.arange(self.count) - jnp.floor(self.count * uniforms[:, 1:])
        return current[:, None] + spacing * rungs

    def _entries(self, flat: Array, env: Env) -> tuple[Env, Array | float]:
        value = flat.reshape(self.site.shape)
        if self.values is None:
            return constrain(self.site, value, env)
        return {self.site.variable: value}, 0.0
