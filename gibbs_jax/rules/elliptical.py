"""Elliptical slice sampling, which follows a Gaussian prior however correlated it is."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro import sample

from gibbs_jax import random
from gibbs_jax.engine.graph import evaluate
from gibbs_jax.problem.model import Env, Site, Term, log_density, touching
from gibbs_jax.problem.plan import Block
from gibbs_jax.problem.problem import Problem, sources
from gibbs_jax.rules import costs
from gibbs_jax.rules.examples import zeros
from gibbs_jax.rules.planner import Planner
from gibbs_jax.rules.rule import Declined, Example, Offer, Offers, Rule
from gibbs_jax.rules.update import Flag, Memory, Update
from gibbs_jax.steps.elliptical import elliptical_slice_update
from gibbs_jax.steps.gaussian import product


def _offers(problem: Problem, planner: Planner) -> Offers:
    for site in problem.open:
        is_own_parent = any(site.variable in x.variables for x in site.parameters.values())
        if (
            site.family not in ("Normal", "MultivariateNormal")
            or site.weighted
            or site.bounds
            or is_own_parent
        ):
            yield Declined([site], "its prior is not Gaussian")
            continue
        likelihood = [term for term in touching(problem.terms, site) if term.place != site.place]
        # Where there is a gradient, Hamiltonian steps are faster. Otherwise slices are the rival.
        cost, reason = costs.ELLIPTICAL_DIMENSIONS, "it makes no use of the gradient"
        yield Offer([site], partial(Elliptical, site, likelihood), cost, reason)


class Elliptical(Update):
    reads_density = True

    def __init__(self, site: Site, likelihood: Sequence[Term]) -> None:
        self.site, self.likelihood = site, likelihood
        reason = f"a Gaussian prior that is not conjugate to {sources(likelihood)}"
        self.blocks = [Block((site.name,), "elliptical slice", reason)]

    def __call__(self, key: Array, env: Env, memory: Memory, tune: Flag) -> Memory:
        site = self.site
        prior = evaluate(dict(site.parameters), env)
        first, second = random.split(key)
        white = random.normal(first, site.shape)
        if "scale" in prior:
            noise = prior["scale"] * white
        else:
            noise = product(prior["scale_tril"], white[..., None])[..., 0]

        def likelihood(x: Array) -> Array:
            return log_density(self.likelihood, env | site.entries(x))

        x = elliptical_slice_update(second, likelihood, env[site.variable], prior["loc"], noise)
        env.update(site.entries(x))
        return memory


def _gaussian_process(y: Any) -> None:
    kernel = 0.8 ** np.abs(np.subtract.outer(np.arange(4), np.arange(4)))
    f = sample("f", dist.MultivariateNormal(jnp.full(4, 0.3), kernel))
    sample("y", dist.Poisson(jnp.exp(f[:3])), obs=y)


RULE = Rule("elliptical-slice", _offers, [Example(_gaussian_process, zeros(3, dtype=int), "f")])
