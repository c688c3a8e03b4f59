"""Restating centred effects as `loc + scale * standard`, where their scale may underflow.

Under a prior such as Gamma(0.001, 0.001) the scale spends much of its time below the smallest
float. The effects then round to their mean, and no longer say where they lie within their prior.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro import sample

from gibbs_jax.analysis import algebra
from gibbs_jax.engine import graph
from gibbs_jax.engine.folding import fold
from gibbs_jax.engine.graph import Node, evaluate
from gibbs_jax.problem.coordinates import Coordinates
from gibbs_jax.problem.effects import carriers, is_scaled, may_vanish
from gibbs_jax.problem.model import Env, Role, Site, Term, log_density, substituted, touching
from gibbs_jax.problem.plan import Block
from gibbs_jax.problem.problem import Problem, dimension, names
from gibbs_jax.rules.examples import groups, normal, zeros
from gibbs_jax.rules.planner import Planner
from gibbs_jax.rules.rule import Declined, Example, Kind, Offer, Offers, Rule
from gibbs_jax.rules.slices import Sliced, one_by_one
from gibbs_jax.rules.update import Flag, Memory, Rewrite, Series, Update, side_by_side


class Standard(NamedTuple):
    """`effect` is `loc + stretch * (variable - origin)`, and `prior` is the variable's density."""

    effect: Site
    variable: Node
    loc: Node
    origin: Node
    log_stretch: Node
    prior: Sequence[Term]
    ones: dict[Node, Node]

    @property
    def value(self) -> Node:
        stretch = graph.call(jnp.exp, self.log_stretch)
        return self.loc + (stretch * self.variable - stretch * self.origin)


def _offers(problem: Problem, planner: Planner) -> Offers:
    effects = [site for site in problem.open if is_scaled(site)]
    reason = "it is no vector of effects with a latent scale"
    yield Declined([site for site in problem.open if site not in effects], reason)
    easier, standards, moves = problem, [], []
    for site in effects:
        vanishes = any(may_vanish(site.parameters["scale"], parent) for parent in problem.sites)
        if not (vanishes or planner.forces(RULE, site)):
            yield Declined([site], "its scale does not underflow")
        elif standard := _standard(easier.sites[problem.sites.index(site)], easier):
            moves += _stretches(standard, easier)
            easier = _restated(easier, standard)
            standards.append(standard)
        else:
            yield Declined([site], "it bounds another site, or its scale has no usual value")
    if standards:
        sites = [site for site in problem.open if site.name in names(s.effect for s in standards)]
        yield Offer(sites, partial(Standardised, standards, moves), easier=easier)


def _standard(effect: Site, problem: Problem) -> Standard | None:
    """The standard effects have the prior that the effects have where their parents are 1."""
    if problem.is_bounded_by(effect):
        return None
    ones = {x: graph.trace(partial(jnp.ones, x.shape, x.dtype)) for x in carriers(effect)}
    loc, scale = (
        effect.parameters.get("loc") or graph.call(jnp.zeros, ()),
        effect.parameters["scale"],
    )
    origin, usual = graph.replace((loc, scale), ones)
    if origin.variables or usual.variables:
        return None
    if usual.known and not np.all((fold(usual) > 0) & np.isfinite(fold(usual))):
        return None
    variable = graph.variable(effect.variable, effect.name)
    prior = substituted(_prior(effect, problem.terms), ones | {effect.variable: variable})
    prior = [term for term in prior if term.log.variables]
    return Standard(
        effect, variable, loc, origin, algebra.log(scale) - algebra.log(usual), prior, ones
    )


def _prior(effect: Site, terms: Sequence[Term]) -> list[Term]:
    return [term for term in terms if term.place == effect.place and term.role == Role.DENSITY]


def _restated(problem: Problem, standard: Standard) -> Problem:
    effect, prior = standard.effect, _prior(standard.effect, problem.terms)
    swap = {effect.variable: standard.value}
    usual = graph.replace(dict(effect.parameters), standard.ones)
    new = replace(effect, variable=standard.variable, parameters=usual)
    rest = substituted([term for term in problem.terms if term not in prior], swap)
    return problem.restated(effect, new, swap, [*rest, *standard.prior])


def _stretches(standard: Standard, problem: Problem) -> list[Update]:
    """A scalar that enters nothing but its own prior and the scale also moves as if centred."""
    prior = _prior(standard.effect, problem.terms)
    rest = [term for term in problem.terms if term not in prior]
    own = standard.log_stretch.variables - standard.loc.variables
    return [
        Stretch(site, standard, rest)
        for site in problem.open
        if site.variable in own and site.kind == "real" and site.size == 1
        if all(term.log.variables == {site.variable} for term in touching(rest, site))
    ]


class Stretch(Sliced):
    """Updates a scale with the effects held still, by shrinking the standard ones as it grows."""

    shape = (1,)

    def __init__(self, parent: Site, standard: Standard, terms: Sequence[Term]) -> None:
        self.standard, self.coordinates = standard, Coordinates([parent], terms)
        reason = f"{parent.name} also moves with {standard.effect.name} held still"
        self.blocks = [Block((parent.name, standard.effect.name), "interweaving", reason)]

    def __call__(self, key: Array, env: Env, memory: Memory, tune: Flag) -> Memory:
        own = self.standard
        origin, before = evaluate((own.origin, own.log_stretch), env)

        def moved_to(free: Array) -> tuple[Env, Array]:
            moved, jacobian = self.coordinates.at(free, env)
            change = before - evaluate(own.log_stretch, moved)
            moved[own.variable] = origin + (env[own.variable] - origin) * jnp.exp(change)
            return moved, jacobian + jnp.mean(change) * dimension([own.effect])

        def density(free: Array) -> Array:
            moved, jacobian = moved_to(free)
            return jacobian + log_density([*self.coordinates.terms, *own.prior], moved)

        old = self.coordinates.flatten(env)
        new = one_by_one(key, density, old, memory["width"])
        env.update(moved_to(new)[0])
        return self.tuned(memory, old, new, tune)


class Standardised(Rewrite):
    """Its memory keeps the standard effects, which count wherever they still give the effects."""

    def __init__(
        self, standards: Sequence[Standard], moves: Sequence[Update], updates: Sequence[Update]
    ) -> None:
        super().__init__(side_by_side([*updates, *moves]), needs=Series(updates).hidden)
        self.standards = standards

    def enter(self, env: Env) -> None:
        for own in self.standards:
            effect = env[own.effect.variable]
            loc, origin, log = evaluate((own.loc, own.origin, own.log_stretch), env)
            found = origin + jnp.where(effect == loc, 0, (effect - loc) * jnp.exp(-log))
            if own.variable in env:
                slack = 4 * jnp.finfo(effect.dtype).eps * (jnp.abs(effect) + jnp.abs(loc))
                agrees = jnp.abs(evaluate(own.value, env) - effect) <= slack
                found = jnp.where(agrees, env[own.variable], found)
            env[own.variable] = found

    def leave(self, env: Env) -> None:
        for own in reversed(self.standards):
            env[own.effect.variable] = evaluate(own.value, env)

    def start(self, key: Array, env: Env, starts: Env) -> Memory:
        return super().start(key, env, starts), self._kept(env)

    def refresh(self, env: Env, memory: Memory) -> Memory:
        self._recall(env, memory)
        return super().refresh(env, memory[0]), self._kept(env)

    def __call__(self, key: Array, env: Env, memory: Memory, tune: Flag) -> Memory:
        self._recall(env, memory)
        return super().__call__(key, env, memory[0], tune), self._kept(env)

    def report(self, memory: Memory) -> dict[str, Array]:
        return super().report(memory[0])

    def _kept(self, env: Env) -> list[Array]:
        return [env[own.variable] for own in self.standards]

    def _recall(self, env: Env, memory: Memory) -> None:
        env.update(zip((own.variable for own in self.standards), memory[1], strict=True))


def _heavy_tailed_effects(y: Any) -> None:
    scale = jnp.exp(normal("log_scale", scale=0.5))
    effects = sample("effects", dist.StudentT(5, normal("mu"), scale).expand([4]))
    sample("y", dist.Normal(effects[groups(4, 8)], 1), obs=y)


EXAMPLES = [Example(_heavy_tailed_effects, zeros(8), "effects")]
RULE = Rule("non-centring", _offers, EXAMPLES, Kind.REWRITE)
