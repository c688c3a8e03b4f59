"""Interweaving: moving a parent of group effects with the standardised effects held still.

Given the effects themselves it mixes slowly where the data say little about each.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from numpyro import sample

from gibbs_jax.analysis.algebra import split_scalar
from gibbs_jax.engine import graph
from gibbs_jax.engine.graph import evaluate
from gibbs_jax.problem.coordinates import Coordinates
from gibbs_jax.problem.effects import carriers, is_effect, is_scaled
from gibbs_jax.problem.model import Env, Role, Site, Term, log_density, touching
from gibbs_jax.problem.plan import Block
from gibbs_jax.problem.problem import Problem
from gibbs_jax.problem.quadratic import Quadratic
from gibbs_jax.rules import costs
from gibbs_jax.rules.examples import groups, normal, sd, zeros
from gibbs_jax.rules.planner import Planner
from gibbs_jax.rules.rule import Declined, Example, Kind, Offer, Offers, Rule
from gibbs_jax.rules.slices import Sliced, one_by_one
from gibbs_jax.rules.update import Flag, Memory


def _offers(problem: Problem, planner: Planner) -> Offers:
    for effect in filter(is_scaled, problem.open):
        parents = [site for site in problem.apart_from(effect) if site.variable in carriers(effect)]
        if not parents:
            yield Declined([effect], "no site outside its block only shifts or stretches it")
        for parent in parents:
            long = 0 if is_effect(effect) else effect.size / costs.INTERWOVEN_EFFECTS
            cost = max(parent.size / costs.INTERWOVEN_PARENT, long)
            reason = f"{parent.name} has {parent.size} elements and {effect.name} {effect.size}"
            build = partial(NonCentred, parent, effect, problem.terms)
            yield Offer([parent, effect], build, cost, reason, follows=effect)


class NonCentred(Sliced):
    """The effects' prior and the Jacobian of standardising cancel, so only its guards remain."""

    def __init__(self, parent: Site, effect: Site, terms: Sequence[Term]) -> None:
        self.effect, self.shape = effect, (parent.size,)
        rest = [term for term in terms if term.place != effect.place or term.role != Role.DENSITY]
        self.coordinates = Coordinates([parent], rest)
        self.children = [t for t in touching(rest, effect) if not t.touches(parent)]
        loc, scale = self.prior = (
            effect.parameters.get("loc") or graph.call(jnp.zeros, ()),
            effect.parameters["scale"],
        )
        # Where the parent only stretches the effects, quadratic children reduce to two numbers.
        self.stretch, shape = split_scalar(scale)
        self.form = None
        if self.stretch is not None and parent.variable not in loc.variables | shape.variables:
            self.form = Quadratic.find([effect], self.children)
        self.reads_density = self.form is None
        reason = f"{parent.name} also moves with the standardised {effect.name} held still"
        self.blocks = [Block((parent.name, effect.name), "interweaving", reason)]

    def __call__(self, key: Array, env: Env, memory: Memory, tune: Flag) -> Memory:
        effect, prior = self.effect, self.prior
        loc, scale = evaluate(prior, env)
        deviation = env[effect.variable] - loc

        def moved_to(free: Array) -> tuple[Env, Array]:
            moved, jacobian = self.coordinates.at(free, env)
            new_loc, new_scale = evaluate(prior, moved)
            return moved | effect.entries(new_loc + deviation * (new_scale / scale)), jacobian

        if self.form is not None:
            direction = deviation.ravel()
            slope = jnp.sum(direction * self.form.linear(env, self.form.vector(env)))
            curvature = jnp.sum(direction * self.form.precision_times(env, direction[None]))

        def density(free: Array) -> Array:
            moved, total = moved_to(free)
            total += log_density(self.coordinates.terms, moved)
            if self.form is None:
                return total + log_density(self.children, moved)
            change = evaluate(self.stretch, moved) / evaluate(self.stretch, env) - 1
            return total + change * (slope - curvature * change / 2)

        old = self.coordinates.flatten(env)
        new = one_by_one(key, density, old, memory["width"])
        env.update(moved_to(new)[0])
        return self.tuned(memory, old, new, tune)


def _centred_on_its_parent(y: Any) -> None:
    sample("y", dist.Logistic(normal("b", 8, sd("s"), normal("mu")), 1), obs=y)


def _nested(y: Any) -> None:
    child = normal("child", 20, sd("s"), normal("parent", 3, sd("t"))[groups(3, 20)])
    sample("y", dist.Normal(normal("mu") + child[groups(20, 40)], 1), obs=y)


EXAMPLES = [Example(_centred_on_its_parent, zeros(8), "mu"), Example(_nested, zeros(40), "t")]
RULE = Rule("interweaving", _offers, EXAMPLES, Kind.MOVE, textbook=False)
