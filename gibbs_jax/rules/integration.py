"""Integrating sites out: any exact conditional whose normalising constant is known.

The terms that touch the sites give way to one, their integral. What remains is an ordinary problem
for any rule. The sites are drawn again from their conditional before anything else reads them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro import sample

from gibbs_jax.engine.step import Doubt
from gibbs_jax.problem.model import Env, Role, Site, Term, touching
from gibbs_jax.problem.problem import Problem, dimension, names
from gibbs_jax.rules import costs, fitted
from gibbs_jax.rules.counts import Counts
from gibbs_jax.rules.enumeration import Discrete, value_range
from gibbs_jax.rules.examples import normal, sd, zeros
from gibbs_jax.rules.hamiltonian import obstacle
from gibbs_jax.rules.planner import Planner
from gibbs_jax.rules.rule import POOR, Declined, Example, Kind, Offer, Offers, Rule
from gibbs_jax.rules.update import Conditional, Flag, Memory, Rewrite, Update, keys_for
from gibbs_jax.steps.fitted import when

WATCHED = 8  # One sweep in so many looks whether a sum is near its limit.


def _offers(problem: Problem, planner: Planner) -> Offers:
    exact, others = planner.conditionals(problem)
    yield Declined(others, "its conditional has no closed form")
    closed = [rule for rule in planner.rules if rule.kind == Kind.CONDITIONAL]
    usable, pinned = [], [s for s in problem.sites if any(planner.forces(x, s) for x in closed)]
    for update in exact:
        own = [site for site in problem.open if any(site.name in b.sites for b in update.blocks)]
        if not (isinstance(update, Conditional) and update.integrable):
            yield Declined(own, "its conditional's normalising constant is not known")
        elif problem.is_bounded_by(*update.sites):
            yield Declined(own, "it bounds another site")
        elif touching(update.terms, *(s for s in pinned if s not in own)):
            yield Declined(own, "a site beside it would lose the closed form that is forced on it")
        else:
            usable.append(update)

    forced = [update for update in usable if planner.forces(RULE, *update.sites)]
    hard = fitted.without_closed_form(problem, planner)

    def is_a_burden(update: Conditional) -> bool:
        """Many elements make the passes of a site that has no closed form count for little."""
        many = dimension(update.sites) > costs.ADAPTED_DIMENSIONS
        return update.slows_others or (many and bool(touching(update.terms, *hard)))

    wanted = forced or [*filter(is_a_burden, usable)]
    chosen: list[Conditional] = []
    for update in _innermost_first(usable):
        if update not in wanted:
            yield Declined(update.sites, "the other sites are expected to mix well beside it")
        elif any(touching(update.terms, *other.sites) for other in chosen):
            yield Declined(update.sites, "it is coupled to a site that is integrated out instead")
        else:
            chosen.append(update)
    if chosen:
        easier, inner = integrated(problem, chosen), len(chosen)
        while not pinned and (outer := _next_level(easier, planner)):
            easier, chosen = integrated(easier, [outer]), [outer, *chosen]
        near = [site for site in hard if touching(easier.merged, site)]
        cost, reason = _cost(easier, bool(near) or len(chosen) > inner, hard)
        yield Offer(easier.integrated, partial(Integrated, chosen), cost, reason, easier)


def _innermost_first(conditionals: Sequence[Conditional]) -> list[Conditional]:
    """Of nested labels the most numerous go first, or their sum would join them all."""
    discrete = [each for each in conditionals if isinstance(each, Discrete)]
    discrete.sort(key=lambda each: (not isinstance(each, Counts), -dimension(each.sites)))
    return [*discrete, *(each for each in conditionals if each not in discrete)]


def _next_level(easier: Problem, planner: Planner) -> Conditional | None:
    """Labels that can be summed out of a sum, such as a species beside the places that it holds."""
    sums = [term for term in easier.terms if term.place.name in names(easier.integrated)]
    labels = [site for site in easier.open if site.kind == "integer" and touching(sums, site)]
    found = planner.conditionals(easier.opened(labels))[0] if labels else []
    usable = [x for x in found if isinstance(x, Discrete) and x.integrable]
    usable = [x for x in usable if x.sums() and not easier.is_bounded_by(*x.sites)]
    return _innermost_first(usable)[0] if usable and len(easier.open) > 1 else None


def _cost(easier: Problem, is_slow: bool, hard: Sequence[Site]) -> tuple[float, str]:
    """`hard` sites take several passes over their terms as it is.

    Drawing labels `is_slow` if those terms hold them, or if they are tied to other labels.
    """
    if not easier.open:
        return POOR, "no site would be left"
    cost, reason = fitted.cost_of(easier)
    labels = sum(site.size for site in easier.integrated if site.kind == "integer")
    values = max(len(value_range(site) or ()) for site in easier.integrated)
    # A number of trials and their chance of success lie along a ridge.
    totals = (
        f.parameters["total_count"] for f in easier.factors if f.family.startswith("Binomial")
    )
    trials = frozenset().union(*(total.variables for total in totals))
    is_ridge = any(s.variable in trials for s in easier.integrated if s.kind == "integer")
    is_cheap = labels and values <= costs.FEW_VALUES
    if (is_ridge or (is_cheap and is_slow)) and not obstacle(easier.open, easier.terms):
        return 0, ""  # A gradient of the sum costs little more than one given the labels.
    if cost > 1 or hard or not labels:
        return cost, f"what remains would suit no fitted proposal, as {reason}"
    size = dimension(easier.open)
    return costs.LABELS_PER_DIMENSION * size / labels, f"{labels} labels are few for {size} others"


def integrated(problem: Problem, conditionals: Sequence[Conditional]) -> Problem:
    """The problem with the sites of some conditionals, which share no term, integrated out."""
    gone = [site for each in conditionals for site in each.sites]
    own = {term for each in conditionals for term in each.absorbed(problem.terms)}
    merged = [term for term in problem.terms if term in own]
    lost = {term.place.name for term in merged}
    # A site whose prior is now a part of the integral has no family that a rule could rely on.
    sites = [
        replace(site, family="", parameters={}) if site.name in lost else site
        for site in problem.sites
        if site not in gone
    ]
    terms = [term for term in problem.terms if term not in merged]
    for each in conditionals:
        logs = each.sums() if isinstance(each, Discrete) else None
        role = Role.GENERIC if logs is None else Role.DENSITY
        logs = [each.integral(sites, merged)] if logs is None else logs
        terms += [Term(log, each.sites[0].place, role) for log in logs if log.variables]
    gone, merged = [*problem.integrated, *gone], [*problem.merged, *merged]
    return problem.rewritten(sites, terms, integrated=gone, merged=merged)


class Integrated(Rewrite):
    """Moves the remaining sites. The others are hidden until `restore` draws them."""

    def __init__(self, conditionals: Sequence[Conditional], updates: Sequence[Update]) -> None:
        super().__init__(updates)
        self.conditionals = conditionals  # in the order of their draws
        self.watched = [x for x in conditionals if isinstance(x, Discrete) and x.limit]
        self.own = [site for each in conditionals for site in each.sites]
        self.hidden = (*self.hidden, *names(self.own))
        self.blocks += [
            block._replace(reason=f"integrated out, and drawn when needed: {block.reason}")
            for each in conditionals
            for block in each.blocks
        ]

    def start(self, key: Array, env: Env, starts: Env) -> Memory:
        """A fitted proposal starts in the bulk, so this tells whether rounding bounds that."""
        memory = super().start(key, env, starts)
        rounded = [each for each in self.conditionals if each not in self.watched]
        singular = jnp.any(jnp.array([each.is_strained(env) for each in rounded], bool))
        watched = [jnp.zeros((), jnp.int32), jnp.array(False)] if self.watched else []
        return memory, singular, *watched

    def refresh(self, env: Env, memory: Memory) -> Memory:
        return super().refresh(env, memory[0]), *memory[1:]

    def __call__(self, key: Array, env: Env, memory: Memory, tune: Flag) -> Memory:
        moved = super().__call__(key, env, memory[0], tune), memory[1]
        if not self.watched:
            return moved

        def watch(beyond: Array) -> Array:
            # The labels of outer sums take their largest values, as where every place is suitable.
            outer = {s.variable: jnp.full(s.shape, (value_range(s) or [0])[-1]) for s in self.own}
            own = {x: jnp.where(beyond, 0, value) for x, value in env.items()}  # Not to be hoisted.
            return beyond | jnp.any(jnp.array([c.is_strained(outer | own) for c in self.watched]))

        sweeps = memory[2] + jnp.logical_not(tune)
        return *moved, sweeps, when(sweeps % WATCHED == 1, watch, memory[3])

    def report(self, memory: Memory) -> dict[str, Any]:
        def doubt(name: str, flag: Array, cause: str) -> Doubt:
            remedy = (
                f"Narrow the vaguest priors, or use derive(..., forbid={{{name!r}: {RULE.id!r}}})."
            )
            return Doubt(flag, f"Site {name!r}: {cause}. {remedy}")

        name, cause = self.own[0].name, "its precision is too nearly singular to integrate it out"
        found = {f"{name}: near singular": doubt(name, memory[1], cause)}
        if self.watched:
            name, cause = (
                self.watched[0].sites[0].name,
                ", or ".join({x.limit or "" for x in self.watched}),
            )
            found[f"{name}: near the sum's limit"] = doubt(name, memory[3], cause)
        return super().report(memory[0]) | found

    def restore(self, key: Array, env: Env) -> None:
        *keys, last = keys_for(key, [*self.conditionals, self])
        super().restore(last, env)
        for site in self.own:  # Only an element that has no density keeps such a value.
            env.setdefault(site.variable, jnp.ones(site.shape, site.variable.dtype))
        for conditional, own in zip(self.conditionals, keys, strict=True):
            env.update(conditional.draw(own, env))


def _rates(y: Any) -> None:
    rate = sample("rate", dist.Gamma(sample("alpha", dist.Gamma(4, 2)), 1).expand([4]))
    sample("y", dist.Poisson(rate * np.arange(1, 5)), obs=y)


def _labels(y: Any) -> None:
    z = sample("z", dist.Bernoulli(0.4).expand([6]))
    sample("y", dist.Normal(jnp.stack([normal("mu"), 2.0])[z], 1), obs=y)


def _local_level(y: Any) -> None:
    level = sample("level", dist.GaussianRandomWalk(sd("s"), 20))
    sample("y", dist.Normal(normal("mu") + level, sd("e")), obs=y)


EXAMPLES = [
    Example(_rates, zeros(4, dtype=int), "rate"),
    Example(_labels, zeros(6), "z"),
    Example(_local_level, zeros(20), "level"),
]
RULE = Rule("integrate-out", _offers, EXAMPLES, textbook=False)
