"""Overrelaxed slice sampling, for a few scalars that many other elements follow.

Given those elements a scalar can move only a little, so a move that overshoots its conditional
mean gains more than an independent draw would.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from numpyro import sample

from gibbs_jax.problem.coordinates import Coordinates
from gibbs_jax.problem.model import Env, Site, Term, conditioned
from gibbs_jax.problem.plan import Block
from gibbs_jax.problem.problem import Problem, names
from gibbs_jax.rules.examples import normal, sd, zeros
from gibbs_jax.rules.planner import Planner
from gibbs_jax.rules.rule import Declined, Example, Offer, Offers, Rule
from gibbs_jax.rules.slices import one_by_one
from gibbs_jax.rules.update import Flag, Memory, Update
from gibbs_jax.steps.slice import overrelaxed_update

WIDTH = 4.0  # How far a scale can move in one update, on the log scale.


def _offers(problem: Problem, planner: Planner) -> Offers:
    scalars = [site for site in problem.open if site.kind == "real" and site.size == 1]
    yield Declined([site for site in problem.open if site not in scalars], "it is no real scalar")
    if wanted := [site for site in scalars if planner.forces(RULE, site)]:
        yield Offer(wanted, partial(Overrelaxed, wanted, problem.terms))
    rest = [site for site in scalars if site not in wanted]
    yield Declined(rest, "it is not the global scale of a collapsed regression's local ones")


class Overrelaxed(Update):
    def __init__(self, sites: Sequence[Site], terms: Sequence[Term]) -> None:
        self.coordinates = Coordinates(sites, terms)
        self.blocks = [Block(names(sites), "overrelaxed slice", "many other elements follow these")]

    def __call__(self, key: Array, env: Env, memory: Memory, tune: Flag) -> Memory:
        own, x = self.coordinates, self.coordinates.flatten(env)
        density = own.density(conditioned(own.terms, own.sites, env))
        x = one_by_one(key, density, x, jnp.full_like(x, WIDTH), overrelaxed_update)
        env.update(own.at(x, env)[0])
        return memory


def _scale(y: Any) -> None:
    sample("y", dist.Logistic(normal("mu"), sd("s")).expand([4]), obs=y)


RULE = Rule("overrelaxed-slice", _offers, [Example(_scale, zeros(4), "s")])
