"""Independence Metropolis-Hastings from a fitted proposal, where the density never changes."""

from __future__ import annotations

from functools import cached_property, partial
from typing import Any

import jax
import numpyro.distributions as dist
from jax import Array
from numpyro import sample

from gibbs_jax.problem.coordinates import Coordinates
from gibbs_jax.problem.effects import is_correlated, is_scaled, is_stretched, only_scales
from gibbs_jax.problem.model import Env, Role, Site, touching
from gibbs_jax.problem.plan import Block
from gibbs_jax.problem.problem import Problem, dimension, names, sources
from gibbs_jax.rules import costs
from gibbs_jax.rules.examples import zeros
from gibbs_jax.rules.hamiltonian import obstacle
from gibbs_jax.rules.planner import Planner
from gibbs_jax.rules.rule import POOR, Declined, Example, Offer, Offers, Rule
from gibbs_jax.rules.search import doubts, find_modes, is_known
from gibbs_jax.rules.slices import is_cheap, is_separable
from gibbs_jax.rules.update import Flag, Memory, Update
from gibbs_jax.steps import fitted
from gibbs_jax.steps.modes import Search

VALID_STARTS = 8


def _offers(problem: Problem, planner: Planner) -> Offers:
    if reason := _obstacle(problem):
        yield Declined(problem.open, reason)
        return
    (cost, why), (first, *rest) = cost_of(problem), problem.open
    hard = without_closed_form(problem, planner)
    if not hard:
        cost, why = POOR, "every conditional is cheap to draw from"
    elif not rest and first.size > 1 and is_separable(problem, first):
        cost, why = POOR, "its elements are independent"
    children = sources(touching(problem.terms, *hard), *hard) or "the rest"
    reason = f"{', '.join(names(hard))} not conjugate to {children}" if hard else "forced"
    if problem.integrated:
        reason = f"{', '.join(names(problem.integrated))} integrated out"
    yield Offer(problem.open, partial(Fitted, problem, reason), cost, why)


def _obstacle(problem: Problem) -> str | None:
    if not problem.is_whole:
        return "the density changes as other sites move"
    return obstacle(problem.open, problem.terms)


def cost_of(problem: Problem) -> tuple[float, str]:
    """The cost of one proposal for all the open sites, and what makes it high if it is."""
    if reason := _obstacle(problem):
        return POOR, reason
    size = dimension(problem.open)
    if size > costs.FITTED_DIMENSIONS:
        return size / costs.FITTED_DIMENSIONS, f"a proposal of {size} elements is seldom accepted"
    effects = [site for site in problem.open if is_scaled(site) or is_correlated(site)]
    terms = [*problem.terms, *problem.merged]
    necks = (only_scales(site, effects, problem.terms) for site in problem.open)
    if any(necks) or any(is_stretched(site, terms) for site in problem.open):
        return POOR, "a scale is informed by its effects alone, and no one proposal fits a funnel"
    return 0.0, ""


def without_closed_form(problem: Problem, planner: Planner) -> list[Site]:
    """The open sites whose own updates would pass over their children's terms several times."""
    return [site for site in planner.conditionals(problem)[1] if not is_cheap(problem, site)]


class Fitted(Update):
    reads_density = caches = True

    def __init__(self, problem: Problem, reason: str) -> None:
        sites = problem.open
        self.coordinates = Coordinates(sites, problem.terms)
        self.density = self.coordinates.density
        self.given = any(site.name in problem.given for site in sites)
        sizes = [term.log.size for term in problem.terms] + [s.size for s in problem.integrated]
        self.tunes = max(sizes, default=0) > costs.SHARED_WARMUP
        self.problem = problem
        terms = [*problem.merged, *(term for term in problem.terms if term.log.op != "integral")]
        constrained = any(term.role in (Role.GUARD, Role.GENERIC) for term in terms)
        self.starts = VALID_STARTS if constrained else 0
        reason += f"; the density of these {self.coordinates.size} elements never changes"
        self.blocks = [Block(names(sites), "fitted proposal", reason)]

    @cached_property
    def found(self) -> Search | None:
        """The modes, if the data are known and some dispersed point meets the constraints."""
        if not is_known(self.problem):
            return None
        found = find_modes(self.problem, self.coordinates, self.density({}))
        return found if found.modes.num_heavy or not self.starts else None

    def start(self, key: Array, env: Env, starts: Env) -> Memory:
        def flatten(*values: Array) -> Array:
            return self.coordinates.flatten(dict(zip(starts, values, strict=True)))

        # Nothing of this chain's enters the density, so the fit depends on the data alone.
        found = self.found
        if found is None:
            valid = jax.vmap(flatten)(*starts.values()) if self.starts else None
            found = find_modes(self.problem, self.coordinates, self.density({}), valid)
        x, memory = fitted.start(key, self.density({}), found, self.coordinates.flatten(env))
        if not self.given:
            env.update(self.coordinates.at(x, env)[0])
        return {"kernel": memory, "point": x}

    def refresh(self, env: Env, memory: Memory) -> Memory:
        x = self.coordinates.flatten(env)
        return {"kernel": fitted.refresh(self.density(env), x, memory["kernel"]), "point": x}

    def __call__(self, key: Array, env: Env, memory: Memory, tune: Flag) -> Memory:
        single = self.found is not None and bool(self.found.modes.num_heavy < 2)
        x, kernel = memory["point"], memory["kernel"]
        period = fitted.LONG_WARMUP_PERIOD if self.tunes else fitted.WARMUP_PERIOD  # By the rows.
        x, kernel = fitted.update(key, self.density(env), x, kernel, tune, single, period)
        env.update(self.coordinates.at(x, env)[0])
        return {"kernel": kernel, "point": x}

    def report(self, memory: Memory) -> dict[str, Any]:
        kernel = memory["kernel"]
        unsure = doubts(self.problem.open, kernel, fitted.unvisited(kernel))
        return self.labelled(fitted.report(kernel) | unsure)


def _support_from_a_parent(y: Any) -> None:
    top = sample("top", dist.Gamma(4, 2))
    sample("y", dist.Normal(sample("x", dist.Uniform(0, top)) ** 2, 1).expand([3]), obs=y)


EXAMPLES = [Example(_support_from_a_parent, zeros(3), "top")]
RULE = Rule("fitted-proposal", _offers, EXAMPLES, textbook=False)
