"""Blocks of coupled continuous sites, moved together with the help of gradients."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from types import ModuleType
from typing import Any

import numpyro.distributions as dist
from jax import Array
from numpyro import sample

from gibbs_jax.analysis.gradients import is_differentiable
from gibbs_jax.problem.coordinates import Coordinates
from gibbs_jax.problem.model import Env, Site, Term, touching
from gibbs_jax.problem.plan import Block
from gibbs_jax.problem.problem import Problem, connected, dimension, names, sources
from gibbs_jax.rules import costs
from gibbs_jax.rules.examples import design, zeros
from gibbs_jax.rules.planner import Planner
from gibbs_jax.rules.rule import Declined, Example, Offer, Offers, Rule
from gibbs_jax.rules.update import Flag, Memory, Update
from gibbs_jax.steps import hamiltonian, nuts


def obstacle(sites: Sequence[Site], terms: Sequence[Term]) -> str | None:
    """What keeps some sites from a kernel that needs their gradient, if anything does."""
    if discrete := [site for site in sites if site.kind == "integer"]:
        return f"{discrete[0].name} is discrete"
    smooth = is_differentiable([term.log for term in terms], {site.variable for site in sites})
    return None if smooth else "the density has no gradient"


def _offers(method: str, kernel: ModuleType, limit: float, problem: Problem, _: Planner) -> Offers:
    yield Declined([site for site in problem.open if site.kind == "integer"], "it is discrete")
    for group in connected([s for s in problem.open if s.kind != "integer"], problem.terms):
        own, size = touching(problem.terms, *group), dimension(group)
        if reason := obstacle(group, own):
            yield Declined(group, reason)
        else:
            build = partial(Hamiltonian, group, own, method, kernel)
            yield Offer(group, build, size / limit, f"a dense metric on {size} elements")


class Hamiltonian(Update):
    """A `kernel` of `steps` on the block's unconstrained vector, whose density may change."""

    reads_density = True

    def __init__(
        self, sites: Sequence[Site], terms: Sequence[Term], method: str, kernel: ModuleType
    ) -> None:
        self.coordinates, self.kernel = Coordinates(sites, terms), kernel
        reason = f"not conjugate to {sources(terms, *sites) or 'each other'}"
        reason += f"; {self.coordinates.size} coupled continuous elements"
        self.blocks = [Block(names(sites), method, reason)]

    def start(self, key: Array, env: Env, starts: Env) -> Memory:
        return self.kernel.start(self.coordinates.flatten(env))

    def __call__(self, key: Array, env: Env, memory: Memory, tune: Flag) -> Memory:
        x = self.coordinates.flatten(env)
        x, memory = self.kernel.update(key, self.coordinates.density(env), x, memory, tune)
        env.update(self.coordinates.at(x, env)[0])
        return memory

    def report(self, memory: Memory) -> dict[str, Array]:
        return self.labelled(self.kernel.report(memory))


def _logistic(y: Any) -> None:
    beta = sample("beta", dist.Logistic(0, 0.5).expand([3]))
    sample("y", dist.Bernoulli(logits=design(10, 3) @ beta), obs=y)


EXAMPLES = [Example(_logistic, zeros(10, dtype=int), "beta")]
_DENSE = partial(_offers, "Hamiltonian", hamiltonian, costs.HAMILTONIAN_DIMENSIONS)
RULE = Rule("hamiltonian", _DENSE, EXAMPLES)
NUTS = Rule("nuts", partial(_offers, "NUTS", nuts, math.inf), EXAMPLES)
