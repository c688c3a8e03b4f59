"""Blocks of coupled continuous sites, moved together with the help of gradients."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import Any

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array, lax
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
        reason, logs = obstacle(group, own), [term.log for term in own]
        few = size <= costs.HAMILTONIAN_DIMENSIONS  # Differences take two passes for each.
        if reason and not (few and is_differentiable(logs, {s.variable for s in group}, True)):
            yield Declined(group, reason)
        else:
            build = partial(Hamiltonian, group, own, method, kernel, loops=bool(reason))
            yield Offer(group, build, size / limit, f"a dense metric on {size} elements")


class Hamiltonian(Update):
    """A `kernel` of `steps` on the block's unconstrained vector, whose density may change."""

    reads_density = True

    def __init__(
        self,
        sites: Sequence[Site],
        terms: Sequence[Term],
        method: str,
        kernel: ModuleType,
        loops: bool = False,
    ) -> None:
        self.coordinates, self.kernel, self.loops = Coordinates(sites, terms), kernel, loops
        reason = f"not conjugate to {sources(terms, *sites) or 'each other'}"
        reason += f"; {self.coordinates.size} coupled continuous elements"
        self.blocks = [Block(names(sites), method, reason)]

    def start(self, key: Array, env: Env, starts: Env) -> Memory:
        return self.kernel.start(self.coordinates.flatten(env))

    def __call__(self, key: Array, env: Env, memory: Memory, tune: Flag) -> Memory:
        x, density = self.coordinates.flatten(env), self.coordinates.density(env)
        density = partial(_with_differences, density) if self.loops else density
        x, memory = self.kernel.update(key, density, x, memory, tune)
        env.update(self.coordinates.at(x, env)[0])
        return memory

    def report(self, memory: Memory) -> dict[str, Array]:
        return self.labelled(self.kernel.report(memory))


def _with_differences(density: Callable[[Array], Array], x: Array) -> Array:
    """The density at `x`, with central differences for a gradient. Any leaves the test exact.

    Forward mode would differentiate an adaptive solver's step sizes, which can be rounding noise.
    """
    fixed = lax.stop_gradient(x)
    step = jnp.finfo(x.dtype).eps ** 0.25 * jnp.maximum(abs(fixed), 0.1)
    heights = lax.map(density, fixed + jnp.vstack([0 * step, jnp.diag(step), -jnp.diag(step)]))
    slope = jnp.subtract(*heights[1:].reshape(2, -1)) / (2 * step)
    return heights[0] + jnp.sum(jnp.where(jnp.isfinite(slope), slope, 0) * (x - fixed))


def _logistic(y: Any) -> None:
    beta = sample("beta", dist.Logistic(0, 0.5).expand([3]))
    sample("y", dist.Bernoulli(logits=design(10, 3) @ beta), obs=y)


EXAMPLES = [Example(_logistic, zeros(10, dtype=int), "beta")]
_DENSE = partial(_offers, "Hamiltonian", hamiltonian, costs.HAMILTONIAN_DIMENSIONS)
RULE = Rule("hamiltonian", _DENSE, EXAMPLES)
NUTS = Rule("nuts", partial(_offers, "NUTS", nuts, math.inf), EXAMPLES)
