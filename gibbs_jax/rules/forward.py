"""Drawing from its prior a site on which no observation or factor depends.

The reader finds such sites and leaves them out of the problem, wherever this rule is allowed. So
the sites that it is shown are the ones that it cannot serve.
"""

from __future__ import annotations

from typing import Any

import numpyro.distributions as dist
from numpyro import sample

from gibbs_jax.problem.problem import Problem
from gibbs_jax.rules.examples import normal, zeros
from gibbs_jax.rules.planner import Planner
from gibbs_jax.rules.rule import Declined, Example, Kind, Offers, Rule


def _offers(problem: Problem, planner: Planner) -> Offers:
    yield Declined(
        problem.open, "an observation or a factor depends on it, or it has no prior draw"
    )


def _prediction(y: Any) -> None:
    mu = normal("mu")
    sample("y", dist.Normal(mu, 1).expand([2]), obs=y)
    normal("next", loc=mu)


RULE = Rule("forward", _offers, [Example(_prediction, zeros(2), "next")], Kind.FORWARD)
