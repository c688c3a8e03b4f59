"""Unbounded counts that are seen only through binomial trials, as in N-mixture models."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro import sample

from gibbs_jax.analysis.algebra import log, log1m, softplus
from gibbs_jax.analysis.operations import broadcast, moved, steering
from gibbs_jax.analysis.picking import Picker
from gibbs_jax.analysis.reach import is_known, is_single, reaches
from gibbs_jax.analysis.signs import number
from gibbs_jax.engine import graph
from gibbs_jax.engine.folding import fold
from gibbs_jax.engine.graph import Node, call, evaluate
from gibbs_jax.problem.model import (
    Env,
    Factor,
    Role,
    Site,
    Term,
    bearing_on,
    log_density,
    with_safe_logs,
)
from gibbs_jax.problem.plan import Block
from gibbs_jax.problem.problem import Problem
from gibbs_jax.problem.weights import Owners, Weight, by_owner, padded, unowned
from gibbs_jax.rules import costs
from gibbs_jax.rules.enumeration import Discrete
from gibbs_jax.rules.examples import normal
from gibbs_jax.rules.planner import Planner
from gibbs_jax.rules.rule import Declined, Example, Kind, Offer, Offers, Rule
from gibbs_jax.steps import counts
from gibbs_jax.steps.count_integrals import Series

# For each prior, the log of its Poisson mean or negative binomial odds, and its concentration.
_PRIORS: dict[str, Callable[..., tuple[Node, Node | float | None]]] = {
    "Poisson": lambda rate: (log(rate), None),
    "GeometricProbs": lambda probs: (log1m(probs) - log(probs), 1.0),
    "GeometricLogits": lambda logits: (-logits, 1.0),
    "NegativeBinomialProbs": lambda total_count, probs: (log(probs) - log1m(probs), total_count),
    "NegativeBinomialLogits": lambda total_count, logits: (logits, total_count),
    "GammaPoisson": lambda concentration, rate: (-log(rate), concentration),
    "NegativeBinomial2": lambda concentration, rate: (-log(rate), concentration),
}


def _offers(problem: Problem, planner: Planner) -> Offers:
    for site in problem.open:
        if isinstance(trials := _trials(site, problem), str):
            yield Declined([site], trials)
            continue
        found, log_missed = trials
        largest = max((fold(y).max() for y in found if y.known), default=0)
        room = counts.most_seen(jnp.result_type(float))
        cost = max(largest / room, len(found) / costs.THINNINGS)
        reason = f"{len(found)} counts of up to {largest:.0f} are seen of each element"
        yield Offer([site], partial(Counts, site, problem.terms, found, log_missed), cost, reason)


def _trials(site: Site, problem: Problem) -> tuple[list[Node], Node] | str:
    """Each element's successes, padded with zeros, and the log chance that a unit fails in all."""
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
    picker, seen, log_missed = Picker(), [], call(jnp.zeros, ())
    for child in children:
        (reach,) = reaches([broadcast(child.parameters["total_count"], child.shape)], [x])
        if not reach or not is_known(reach):
            return "it is not known which element each count is of"
        read = frozenset().union(*(t.log.variables for t in terms if t.place == child.place))
        (chance,) = (node for name, node in child.parameters.items() if name != "total_count")
        if not chance.variables <= read:
            return "the chance of a success has been restated"
        mask = True if child.mask is None else child.mask
        y = graph.trace(lambda y, mask: jnp.where(mask, y, 0).astype(float), child.value, mask)
        missed = log1m(chance) if child.family == "BinomialProbs" else -softplus(chance)
        missed = broadcast(graph.trace(jnp.where, mask, missed, 0.0), child.shape)
        owners = Owners(fold(reach[0]), site.shape or (1,))
        seen += [padded(picker, broadcast(y, child.shape), slot) for slot in owners.slots()]
        log_missed = sum(owners.totals(picker, missed), log_missed)
    return seen, log_missed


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
    """The children's terms give the weight of the least count, and the families all the rest."""

    integrable = True

    def __init__(
        self, site: Site, terms: Sequence[Term], seen: Sequence[Node], log_missed: Node
    ) -> None:
        self.sites, self.terms = [site], with_safe_logs(bearing_on(terms, site))
        x, shape, picker = site.variable, site.shape or (1,), Picker()
        log_rate, a = _PRIORS[site.family](**site.parameters)
        safe = with_safe_logs([Term(node, site.place) for node in (log_rate, log_missed)])

        def tilted(log_rate: Array, log_missed: Array, a: Array | None, seen: list[Array]) -> Any:
            prior = jax.tree.map(partial(jnp.full, shape, dtype=float), Series(log_rate, a, seen))
            return counts.thinned(prior, log_missed)

        constant, self.series = graph.trace(tilted, *(term.log for term in safe), a, seen)
        least = graph.trace(lambda law: law.least.astype(x.dtype).reshape(x.shape), self.series)
        logs = [term.log for term in self.terms if term.place != site.place]
        found, table = reaches(logs, [x]), graph.replace(logs, {x: least})
        owners = [Owners.of(*pair, shape) for pair in zip(logs, found, strict=True)]
        self.first = Weight.of([constant, *by_owner(picker, owners, table)]).log
        self.rest, self.most = unowned(picker, table, found), 2 ** (8 * x.dtype.itemsize - 2)
        reason = "summed from the largest count that was seen, until the tail is rounding error"
        self.blocks = [Block((site.name,), "series over counts", reason, True)]

    def draw(self, key: Array, env: Env) -> Env:
        x, count = self.sites[0].variable, counts.draw(key, evaluate(self.series, env))
        return {x: jnp.minimum(count, float(self.most)).astype(x.dtype).reshape(x.shape)}

    def log_density(self, env: Env) -> Array:
        return log_density(self.terms, env)

    def absorbed(self, terms: Sequence[Term]) -> list[Term]:
        """The prior's normaliser too, which would cancel against most of a large count's sum."""
        site, roles = self.sites[0], (Role.DENSITY, Role.GENERIC)
        return [t for t in terms if t.touches(site) or (t.place == site.place and t.role in roles)]

    def sums(self) -> list[Node]:
        log_rate, a, seen = self.series
        op, function = (
            ("count_series", _log_total) if a is None else ("rising_series", _with_rising)
        )
        inputs: list[Any] = [log_rate, *([] if a is None else [a]), *seen]
        total = graph.with_inputs(graph.atom(op, function, inputs[0]), inputs)
        return [self.first + total, *self.rest]

    @property
    def limit(self) -> str:
        return f"it may exceed {self.most:,}, where its draws stop"

    def is_strained(self, env: Env) -> Array:
        return jnp.any(evaluate(self.series, env).mean > self.most / 16)


def _log_total(log_rate: Array, *seen: Array) -> Array:
    return counts.log_total(Series(log_rate, None, seen))


def _with_rising(log_rate: Array, concentration: Array, *seen: Array) -> Array:
    return counts.log_total(Series(log_rate, concentration, seen))


def _repeated_counts(y: Any) -> None:
    mean = jnp.exp(normal("log_mean", loc=1.5, scale=0.5))
    count = sample("count", dist.NegativeBinomial2(mean, 0.7).expand([3]))
    sample("y", dist.Binomial(count, sample("p", dist.Beta(3, 3))).expand([2, 3]), obs=y)


EXAMPLES = [Example(_repeated_counts, {"y": np.zeros((2, 3), int)}, "count")]
RULE = Rule("count-series", _offers, EXAMPLES, Kind.CONDITIONAL)
