"""A move for a Gaussian block with bounds, which seldom bind if they only state a vague prior.

Without the bounds the block can be integrated out. One step on that relaxed posterior moves the
other sites by a reversible kernel and draws the block exactly, so it is reversible too. Refusing
the steps that leave the bounds then keeps the true posterior, however often they bind.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro import sample

from gibbs_jax.engine import graph
from gibbs_jax.problem.model import Env, Role, Site, substituted
from gibbs_jax.problem.plan import Block
from gibbs_jax.problem.problem import Problem, names
from gibbs_jax.rules import costs, fitted
from gibbs_jax.rules.examples import normal, sd, zeros
from gibbs_jax.rules.integration import Integrated, integrated
from gibbs_jax.rules.planner import Planner
from gibbs_jax.rules.precisions import Gaussian
from gibbs_jax.rules.rule import POOR, Declined, Example, Kind, Offer, Offers, Rule
from gibbs_jax.rules.update import Flag, Memory, Redrawn, Update
from gibbs_jax.steps.fitted import when

PATIENCE = 100  # If warm-up ends with so many refusals in a row, the move is no longer made.


def _offers(problem: Problem, planner: Planner) -> Offers:
    relaxed, freed = problem, {}
    for site in problem.open:
        is_large = site.size > costs.FITTED_DIMENSIONS or planner.forces(RULE, site)
        if not (is_large and site.kind == "real" and site.bounds):
            yield Declined([site], "it is no large block with bounds")
        elif problem.is_bounded_by(site):
            yield Declined([site], "it bounds another site")
        elif found := _freed(relaxed, site.name):
            relaxed, freed[site] = found
        else:
            yield Declined([site], "it would not be Gaussian without its bounds")
    exact = planner.conditionals(relaxed)[0] if freed else []
    own = {*names(freed)}
    block = next((x for x in exact if isinstance(x, Gaussian) and own <= {*names(x.sites)}), None)
    if block is None or not block.integrable:
        yield Declined([*freed], "no one factorisation would serve it")
        return
    easier = integrated(relaxed, [block])
    allowed = [
        fitted.RULE in planner.rules and planner.allows(fitted.RULE, x) for x in names(easier.open)
    ]
    suits = allowed and all(allowed) and fitted.cost_of(easier)[0] <= 1
    inner = [fitted.Fitted(easier, "")] if suits else []
    cost = 0 if block.slows_others else POOR
    build = partial(Relaxed, problem.open, freed, block, inner)
    yield Offer([*freed], build, cost, "its elements mix well one at a time")


def _freed(problem: Problem, name: str) -> tuple[Problem, Site] | None:
    """The problem in which a site has no bounds, and that site, if it is then Gaussian."""
    site = next(site for site in problem.sites if site.name == name)
    variable = graph.variable(site.variable, name)
    new = replace(site, variable=variable, low=None, high=None, family="", parameters={})
    terms = [t for t in problem.terms if t.role != Role.SUPPORT or t.place.name != name]
    swap = {site.variable: variable}
    relaxed = problem.restated(site, new, swap, substituted(terms, swap))
    return (relaxed, new) if relaxed.quadratic(new) else None


class Relaxed(Update):
    """`freed` has each bounded site's unbounded twin. `inner` is one reversible update, or none."""

    def __init__(
        self,
        sites: Sequence[Site],
        freed: Mapping[Site, Site],
        block: Gaussian,
        inner: Sequence[Update],
    ) -> None:
        self.freed, self.block, self.step = freed, block, Redrawn([Integrated([block], inner)])
        moved = {name for each in self.step.blocks for name in each.sites}
        self.sites = [site for site in sites if site.name in moved]
        self.tunes, self.starts = self.step.tunes, self.step.starts
        self.reads_density = self.step.reads_density
        reason = (
            f"a joint step without the bounds of {', '.join(names(freed))}, kept if within them"
        )
        self.blocks = [Block(names(self.sites), "relaxed bounds", reason)]

    def _entered(self, env: Env) -> Env:
        return env | {new.variable: env[site.variable] for site, new in self.freed.items()}

    def _is_proper(self, env: Env) -> Array:
        """Where the unbounded block has no integral, steps could leave but never return."""
        is_positive = jnp.all(self.block.factorised(env).pivots() > 0)
        return is_positive & jnp.logical_not(self.block.is_strained(env))

    def start(self, key: Array, env: Env, starts: Env) -> Memory:
        step = self.step.start(key, self._entered(env), starts)
        return {"step": step, "refusals": jnp.zeros((), jnp.int32)}

    def __call__(self, key: Array, env: Env, memory: Memory, tune: Flag) -> Memory:
        nodes = [x for site in self.sites for x in (site.variable, *site.logs) if x in env]

        def attempt(carry: tuple[list[Array], Memory]) -> tuple[list[Array], Memory]:
            values, memory = carry
            old = self._entered(env | dict(zip(nodes, values, strict=True)))
            new = dict(old)
            step = self.step(key, new, memory["step"], tune)
            kept = self._is_proper(old) & self._is_proper(new)
            for site, twin in self.freed.items():
                x, (low, high) = new[twin.variable], graph.evaluate((site.low, site.high), new)
                kept &= jnp.all(x > (-np.inf if low is None else low))
                kept &= jnp.all(x < (np.inf if high is None else high))
                new |= site.entries(x)
            refusals = memory["refusals"]
            refusals = jnp.where(tune, jnp.where(kept, 0, refusals + 1), refusals)
            values = [jnp.where(kept, new[x], old[x]) for x in nodes]
            return values, {"step": step, "refusals": refusals}

        due = tune | (memory["refusals"] < PATIENCE)
        values, memory = when(due, attempt, ([env[x] for x in nodes], memory))
        env.update(zip(nodes, values, strict=True))
        return memory


def _path_in_a_band(y: Any) -> None:
    level = sample("level", dist.TruncatedNormal(0, 1, low=-2.5, high=2).expand([12]))
    sample("y", dist.Normal(normal("mu") + level[1:] - level[:-1] / 2, sd("e")), obs=y)


EXAMPLES = [Example(_path_in_a_band, zeros(11), "level")]
RULE = Rule("relaxed-bounds", _offers, EXAMPLES, Kind.MOVE, textbook=False)
