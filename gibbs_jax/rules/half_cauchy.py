"""A half-Cauchy sd of normal children, made conjugate by an exponential variable.

With u = x^-2 the prior is u / (u + A^-2), and 1 / (u + A^-2) is the integral over t > 0 of
exp(-t (u + A^-2)). Given t, u is gamma.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from numpyro import sample

from gibbs_jax import random
from gibbs_jax.analysis import algebra
from gibbs_jax.engine.graph import evaluate
from gibbs_jax.problem.messages import Messages
from gibbs_jax.problem.model import Env, bearing_on
from gibbs_jax.problem.plan import Block
from gibbs_jax.problem.problem import Problem, sources
from gibbs_jax.rules.examples import zeros
from gibbs_jax.rules.planner import Planner
from gibbs_jax.rules.rule import Declined, Example, Kind, Offer, Offers, Rule
from gibbs_jax.rules.update import Flag, Memory, Update


def _offers(problem: Problem, planner: Planner) -> Offers:
    for site in problem.open:
        is_plain = site.family == "HalfCauchy" and not site.weighted
        if not is_plain or site.variable in site.parameters["scale"].variables:
            yield Declined([site], "its prior is not half-Cauchy")
            continue
        children = [term for term in bearing_on(problem.terms, site) if term.place != site.place]
        messages = Messages(site, children)
        wanted = {site.logs[0], algebra.power(site.variable, -2)}
        if messages.complete and set(messages.statistics) == wanted:
            yield Offer([site], partial(HalfCauchyScale, messages))
        else:
            yield Declined([site], "its children are not normal with it as their sd")


class HalfCauchyScale(Update):
    def __init__(self, messages: Messages) -> None:
        self.messages, site = messages, messages.site
        reason = (
            f"the prior is a mixture of inverse gammas, conjugate to {sources(messages.linear)}"
        )
        self.blocks = [Block((site.name,), "half-Cauchy scale mixture", reason)]

    def __call__(self, key: Array, env: Env, memory: Memory, tune: Flag) -> Memory:
        site = self.messages.site
        precision = algebra.power(site.variable, -2)
        found = self.messages.coefficients(env)
        u, scale = evaluate((precision, site.parameters["scale"]), env)
        first, second = random.split(key)
        t = random.exponential(first, site.shape) / (u + scale**-2)
        gamma = random.gamma(second, (1 - found[site.logs[0]]) / 2)
        env.update(site.entries(jnp.sqrt((t - found[precision]) * (1 / gamma))))
        return memory


def _noise(y: Any) -> None:
    sample("y", dist.Normal(0, sample("s", dist.HalfCauchy(1))).expand([4]), obs=y)


RULE = Rule("half-cauchy", _offers, [Example(_noise, zeros(4), "s")], Kind.CONDITIONAL)
