"""Unbounded counts that are seen only through binomial trials, as in N-mixture models."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro import sample

from gibbs_jax import random
from gibbs_jax.analysis.operations import broadcast, moved, reshape, steering
from gibbs_jax.analysis.picking import Picker
from gibbs_jax.analysis.reach import is_known, is_single, reaches
from gibbs_jax.analysis.signs import number
from gibbs_jax.engine import graph
from gibbs_jax.engine.folding import fold
from gibbs_jax.engine.graph import Node, call, evaluate
from gibbs_jax.problem.model import Env, Factor, Site, Term, bearing_on, log_density, with_safe_logs
from gibbs_jax.problem.plan import Block
from gibbs_jax.problem.problem import Problem
from gibbs_jax.problem.weights import Owners, Weight, by_owner, padded, unowned
from gibbs_jax.rules import costs
from gibbs_jax.rules.enumeration import Discrete
from gibbs_jax.rules.examples import normal
from gibbs_jax.rules.planner import Planner
from gibbs_jax.rules.rule import Declined, Example, Kind, Offer, Offers, Rule
from gibbs_jax.steps import counts

# The priors, and which of their parameters is a negative binomial's concentration.
_PRIORS = {
    **dict.fromkeys(["Poisson", "GeometricProbs", "GeometricLogits"]),
    **dict.fromkeys(["NegativeBinomialProbs", "NegativeBinomialLogits"], "total_count"),
    **dict.fromkeys(["GammaPoisson", "NegativeBinomial2"], "concentration"),
}


def _offers(problem: Problem, planner: Planner) -> Offers:
    for site in problem.open:
        found = _seen(site, problem)
        if isinstance(found, str):
            yield Declined([site], found)
            continue
        largest = max((fold(y).max() for y in found if y.known), default=0)
        room = counts.most_unseen(jnp.result_type(float)) / costs.UNSEEN_PER_SEEN
        cost = max(largest / room, len(found) / costs.THINNINGS)
        reason = f"{len(found)} counts of up to {largest:.0f} are seen of each element"
        yield Offer([site], partial(Counts, site, problem.terms, found), cost, reason)


def _seen(site: Site, problem: Problem) -> list[Node] | str:
    """The successes in each element's trials, padded with zeros, which change no ratio."""
    x = site.variable
    is_whole = site.high is None and site.low is not None and number(site.low) == 0
    if site.family not in _PRIORS or site.weighted or not is_whole:
        return "its prior is no Poisson, geometric or negative binomial law"
    children = [f for f in problem.factors if _are_trials(f, x)]
    places, terms = {site.place, *(f.place for f in children)}, bearing_on(problem.terms, site)
    if not children or any(term.place not in places for term in terms):
        return "its children are not all observed binomial counts, of which it is the total"
    found = reaches([term.log for term in terms], [x])
    is_recursive = any(x in node.variables for node in site.parameters.values())
    if is_recursive or not all(is_single(reach) and is_known(reach) for reach in found):
        return "its elements are not known to be independent"
    picker, seen = Picker(), []
    for child in children:
        (reach,) = reaches([broadcast(child.parameters["total_count"], child.shape)], [x])
        if not reach or not is_known(reach):
            return "it is not known which element each count is of"
        mask = True if child.mask is None else child.mask
        y = graph.trace(lambda y, mask: jnp.where(mask, y, 0).astype(float), child.value, mask)
        slots = Owners(fold(reach[0]), site.shape or (1,)).slots()
        seen += [padded(picker, broadcast(y, child.shape), slot) for slot in slots]
    return seen


def _are_trials(factor: Factor, x: Node) -> bool:
    """Whether a statement observes successes among as many trials as some elements of `x` say."""
    if factor.family not in ("BinomialProbs", "BinomialLogits") or factor.scale is not None:
        return False
    others = dict(factor.parameters)
    total = others.pop("total_count")  # A cast to a narrow type would change it.
    while (total.op == "convert_element_type" and total.dtype.itemsize >= 4) or (
        len(moved(total)) == 1 and all(node.known for node in steering(total))
    ):
        total = total.inputs[0]
    is_data = not factor.value.variables and not (factor.mask and factor.mask.variables)
    return total is x and is_data and all(x not in node.variables for node in others.values())


class Counts(Discrete):
    """The families give the form of the weights, and the terms give the first two."""

    integrable = True

    def __init__(self, site: Site, terms: Sequence[Term], seen: Sequence[Node]) -> None:
        self.sites, self.terms = [site], with_safe_logs(bearing_on(terms, site))
        x, shape, picker = site.variable, site.shape or (1,), Picker()
        seen = [broadcast(y, shape) for y in seen]
        logs = [term.log for term in self.terms]
        found = reaches(logs, [x])
        owners = [Owners.of(log, reach, shape) for log, reach in zip(logs, found, strict=True)]
        least = reshape(reduce(partial(call, jnp.maximum), seen), site.shape)
        least = graph.trace(lambda n: n.astype(x.dtype), least)
        tables = [graph.replace(logs, {x: n}) for n in (least, least + 1)]
        self.first, second = (Weight.of(by_owner(picker, owners, table)).log for table in tables)
        self.rest = unowned(picker, tables[0], found)
        name = _PRIORS[site.family]
        concentration = site.parameters[name] if name else call(jnp.ones, ())
        a = None if site.family == "Poisson" else broadcast(concentration + 0.0, shape)
        self.series = counts.Series(broadcast(second - self.first, shape), a, seen)  # type: ignore[arg-type]
        reason = "summed from the largest count that was seen, until the tail is rounding error"
        self.blocks = [Block((site.name,), "series over counts", reason, True)]

    def draw(self, key: Array, env: Env) -> Env:
        x, series = self.sites[0].variable, evaluate(self.series, env)
        count = counts.quantile(series, random.uniform(key, series.log_ratio.shape))
        return {x: count.astype(x.dtype).reshape(x.shape)}

    def log_density(self, env: Env) -> Array:
        return log_density(self.terms, env)

    def sums(self) -> list[Node]:
        ratio, a, seen = self.series
        op, function = (
            ("count_series", _log_total) if a is None else ("rising_series", _with_rising)
        )
        inputs: list[Any] = [ratio, *([] if a is None else [a]), *seen]
        total = graph.with_inputs(graph.atom(op, function, inputs[0]), inputs)
        return [self.first + total, *self.rest]

    @property
    def limit(self) -> str:
        most = counts.most_unseen(self.series.log_ratio.dtype)
        return f"it may lie over {most:,} above the counts seen, where its sum stops"

    def is_strained(self, env: Env) -> Array:
        return counts.is_near_its_limit(evaluate(self.series, env))


def _log_total(log_ratio: Array, *seen: Array) -> Array:
    return counts.log_total(counts.Series(log_ratio, None, seen))


def _with_rising(log_ratio: Array, concentration: Array, *seen: Array) -> Array:
    return counts.log_total(counts.Series(log_ratio, concentration, seen))


def _repeated_counts(y: Any) -> None:
    mean = jnp.exp(normal("log_mean", loc=1.5, scale=0.5))
    count = sample("count", dist.NegativeBinomial2(mean, 0.7).expand([3]))
    sample("y", dist.Binomial(count, sample("p", dist.Beta(3, 3))).expand([2, 3]), obs=y)


EXAMPLES = [Example(_repeated_counts, {"y": np.zeros((2, 3), int)}, "count")]
RULE = Rule("count-series", _offers, EXAMPLES, Kind.CONDITIONAL)
