"""The rule for normal regressions that are wide, or whose coefficients are shrunk one by one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpyro.distributions as dist
from numpyro import sample

from gibbs_jax.problem.model import Site, Term
from gibbs_jax.problem.problem import Problem
from gibbs_jax.rules import costs
from gibbs_jax.rules.examples import design, normal, sd, zeros
from gibbs_jax.rules.planner import Planner
from gibbs_jax.rules.regression import Regression
from gibbs_jax.rules.rule import POOR, Declined, Example, Offer, Offers, Rule
from gibbs_jax.rules.selection import LocalPriors
from gibbs_jax.rules.update import Update
from gibbs_jax.rules.wide import Collapsed

# Their logs spread about as widely as the rungs of `LocalPriors`, whatever their parameter.
_BROAD = frozenset({"Exponential", "HalfCauchy", "HalfNormal"})


def _offers(problem: Problem, planner: Planner) -> Offers:
    sites, served = problem.open, set[Site]()
    forced = [site for site in sites if RULE.id in planner.force.get(site.name, ())]
    for term in problem.terms:
        is_worth_proving = term.touches(*forced) or _is_promising(term, sites)
        if is_worth_proving and (regression := Regression.find(term, sites, problem.terms)):
            yield (offer := _offer(regression, problem))
            served.update(offer.sites)
    reason = "it belongs to no normal regression that is wide, or is shrunk element by element"
    yield Declined([site for site in sites if site not in served], reason)


def _offer(regression: Regression, problem: Problem) -> Offer | Declined:
    found = (LocalPriors.find(site, regression, problem.given) for site in problem.open)
    pairs = [each for each in found if each]
    updates: list[Update] = [*pairs]
    sites = [site for each in pairs for site in (each.site, each.group.site)]
    leaves = [p.site for p in pairs if p.values is None and p.site.family not in _BROAD]
    coefficients = [group.site for group in regression.groups]
    if min(regression.rows, regression.size) <= costs.FACTORISED:
        updates.append(joint := Collapsed(regression, problem.open, pairs))
        sites += [*coefficients, *joint.scales]
        # An unbounded site has no natural step length, so it gets another update as well.
        leaves += [site for site in joint.scales if site.low is None]
        # So does the noise beside indicators: it must fit the empty model before any enters.
        if any(p.values is not None for p in pairs):
            leaves += [s for s in joint.scales if s.variable in regression.precision.variables]
    if not updates:
        return Declined(coefficients, f"it has over {costs.FACTORISED:,} rows and coefficients")
    is_wide = coefficients[0].size > max(regression.rows, costs.SMALL_SITE)
    reason = "the rows outnumber the coefficients, which have no priors of their own"
    return Offer(sites, updates.copy, 0 if pairs or is_wide else POOR, reason, leaves=leaves)


def _is_promising(term: Term, sites: Sequence[Site]) -> bool:
    """A quick look for many coefficients or paired sites, which spares other models the proof."""
    if term.residual is None:
        return False
    inside = term.residual.variables
    for site in sites:
        if site.family == "Normal" and site.variable in inside and site.place != term.place:
            near = inside | site.parameters["scale"].variables | site.parameters["loc"].variables
            partners = [s for s in sites if s.variable in near and s.bounds and s.size == site.size]
            if site.size > max(term.log.size, costs.SMALL_SITE) or (partners and site.size > 1):
                return True
    return False


def _horseshoe(y: Any) -> None:
    local = sample("local", dist.HalfCauchy(1).expand([4]))
    beta = normal("beta", 4) * local * sample("tau", dist.HalfCauchy(0.5))
    sample("y", dist.Normal(normal("mu") + design(3, 4) @ beta, sd("e")), obs=y)


def _spike_and_slab(y: Any) -> None:
    included = sample("included", dist.Bernoulli(sample("rate", dist.Beta(2, 3))).expand([3]))
    sample("y", dist.Normal(design(10, 3) @ (included * normal("beta", 3, 1.5)), sd("e")), obs=y)


EXAMPLES = [Example(_horseshoe, zeros(3), "beta"), Example(_spike_and_slab, zeros(10), "included")]
RULE = Rule("collapsed-regression", _offers, EXAMPLES, textbook=False)
