"""Moving a start that breaks hard constraints to a point nearby that meets them.

Hidden Markov chains are drawn from their conditional. Then each turn tries new values for some
elements of one site that take part in a broken constraint, and an element keeps its own if its
constraints' distances fall. A constraint weighs more for every turn that it stays broken, so a
fault is passed along a chain of implications until it can be mended.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gibbs_jax import random
from gibbs_jax.analysis.constraints import Constraints
from gibbs_jax.analysis.reach import reaches
from gibbs_jax.engine.graph import Node, evaluate
from gibbs_jax.problem.coordinates import constrain, free_shape, unconstrain
from gibbs_jax.problem.model import Env, Role, Site, Term
from gibbs_jax.problem.problem import Problem
from gibbs_jax.problem.schedule import add_up
from gibbs_jax.rules import markov
from gibbs_jax.rules.planner import Planner

Entries = list[list[Array]]  # For each site, its value and then its logs.

PATIENCE = 400  # Turns without progress, and 10 more for each element that is moved blindly.
MAX_PATIENCE = 20_000
FEW_VALUES = 64  # An element with fewer values jumps among them. Others take steps.


def environment(sites: Sequence[Site], entries: Entries) -> Env:
    pairs = zip(sites, entries, strict=True)
    return {k: v for site, own in pairs for k, v in site.entries(*own).items()}


def without_own_bounds(site: Site) -> Site:
    """Inside a scan a site may bound itself. That is left to its guard."""
    circular = any(site.variable in bound.variables for bound in site.bounds)
    return replace(site, low=None, high=None) if circular else site


class _Search(NamedTuple):
    turn: Array
    entries: Entries
    steps: list[Array]  # For each site, signed and in unconstrained coordinates.
    costs: list[Array]
    weights: list[Array]
    least: Array  # The least total cost so far,
    deadline: Array  # and the turn by which it must fall again.


class Repair:
    def __init__(self, sites: Sequence[Site], terms: Sequence[Term], fixed: Collection[Site]):
        self.sites, self.terms = sites, terms
        # A start lies within bounds that do not move.
        steady = {s.name for s in sites if not any(bound.variables for bound in s.bounds)}
        self.distances = [
            []
            if t.role == Role.SUPPORT and t.place.name in steady
            else Constraints(t.log).distances
            for t in terms
        ]
        hard = [
            t for t, own in zip(terms, self.distances, strict=True) if own or t.role == Role.GENERIC
        ]
        self.movable = [s for s in sites if s not in fixed and any(t.touches(s) for t in hard)]
        # What `_costs` measures, in its order.
        self.parts = [
            x for t, own in zip(terms, self.distances, strict=True) for x in (t.log, *own)
        ]
        self.reaches = {site: self._reaches(site) for site in self.movable}
        discrete = [site for site in self.movable if site.kind == "integer"]
        self.chains, _ = Planner([markov.RULE]).conditionals(Problem(discrete, terms, discrete, []))

    def _reaches(self, site: Site) -> list[list[Node] | None]:
        if site.size > 1 and site.kind in ("integer", "real"):
            return reaches(self.parts, [site.variable])
        return [None if site.variable in part.variables else [] for part in self.parts]

    def __call__(self, key: Array, entries: Entries, wanted: Array) -> Entries:
        """The nearest to valid entries that the search gets. It makes no turn unless `wanted`."""

        def unfinished(search: _Search) -> Array:
            return wanted & (search.least > 0) & (search.turn < search.deadline)

        def turn(search: _Search) -> _Search:
            return self._turn(random.fold_in(key, search.turn), search)

        env = environment(self.sites, entries)
        for number, chains in enumerate(self.chains):
            chains(random.fold_in(key, 2**30 + number), env, (), False)
        entries = [[env[x] for x in (site.variable, *site.logs)] for site in self.sites]
        # With no cost yet nothing moves, so the first turn only measures.
        zeros = [jnp.zeros(part.shape) for part in self.parts]
        steps = [jnp.ones(free_shape(site)) for site in self.movable]
        first = _Search(
            jnp.int32(0), entries, steps, zeros, zeros, jnp.array(jnp.inf), jnp.int32(1)
        )
        return lax.while_loop(unfinished, turn, first).entries

    def _costs(self, env: Env) -> list[Array]:
        """Each term's distances, after a cost of 1 for each fault that those do not explain."""
        found = []
        logs, distances = evaluate(([term.log for term in self.terms], self.distances), env)
        for log, own in zip(logs, distances, strict=True):
            explained = sum(map(jnp.sum, own)) > 0
            found += [jnp.where(jnp.isfinite(log) | explained, 0.0, 1.0), *own]
        return found

    def _by_element(self, site: Site, costs: Sequence[Array], env: Env) -> tuple[Array, Array]:
        """The costs that each element has a part in, and those that cannot be told apart."""
        own = jnp.zeros(site.shape if site.kind in ("integer", "real") else ())
        common = jnp.zeros(())
        for cost, reach in zip(costs, self.reaches[site], strict=True):
            common += jnp.sum(cost) if reach is None else 0
            own += sum(add_up(cost, slot, site.shape, env) for slot in reach or ())
        return own + common, jnp.asarray(common)

    def _turn(self, key: Array, search: _Search) -> _Search:
        env = environment(self.sites, search.entries)
        blame = [self._by_element(site, search.costs, env) for site in self.movable]
        sizes = [step.size for step in search.steps]
        noise = lax.optimization_barrier(random.uniform(key, (2, sum(sizes) + len(sizes) + 1)))
        *uniforms, lots, last = jnp.split(noise, np.cumsum([*sizes, len(sizes)]), axis=1)
        mood, common = last[:, 0]
        # Discrete sites are the likelier cause, and are picked four times as often.
        odds = np.array([4 if site.kind == "integer" else 1 for site in self.movable])
        blamed = jnp.stack([jnp.any(own > 0) for own, _ in blame])
        picked = jnp.argmax(jnp.where(blamed, lots[0] ** (1 / odds), -1))

        trial, movers = dict(env), []
        for k, (site, (own, shared)) in enumerate(zip(self.movable, blame, strict=True)):
            lot, u = uniforms[k].reshape(2, *free_shape(site))
            # Now and then all go the same way, as when every animal is taken to be alive.
            alike = (mood < 0.125) & (site.kind == "integer")
            share = jnp.where(shared > 0, float(site.size) ** -jnp.minimum(1.5 * mood, 1), 0.5)
            chosen = alike | (lot < share) | (lot == lot.min()) if own.shape else True
            movers.append(chosen & (own > 0) & (picked == k))
            new = _tried(site, env, search.steps[k], jnp.where(alike, common, u), alike)
            trial |= {x: jnp.where(movers[k], new[x], env[x]) for x in new}

        triples = zip(self._costs(trial), search.costs, search.weights, strict=True)
        rises = [(1 + weight) * (new - old) for new, old, weight in triples]
        after, steps = dict(env), []
        for site, moved, step in zip(self.movable, movers, search.steps, strict=True):
            rise, _ = self._by_element(site, rises, env)
            # Only a discrete site with few values wanders where nothing changes.
            kept = (rise < 0) | (rise == 0) & _has_few_values(site, env)
            for x in (site.variable, *site.logs):
                after[x] = jnp.where(kept, trial[x], env[x])
            # Hasten downhill, turn back more slowly, and look ever further both ways on the flat.
            factor = jnp.where(rise < 0, 2, jnp.where(rise == 0, -2, -0.5))
            step = jnp.where(moved, step * factor, step)
            least = 1 if site.kind == "integer" else 1e-12
            steps.append(jnp.where((abs(step) < least) | (abs(step) > 1e15), jnp.sign(step), step))

        costs = self._costs(after)
        total = sum(map(jnp.sum, costs))
        blind = sum(
            (shared > 0) * s.size for s, (_, shared) in zip(self.movable, blame, strict=True)
        )
        patience = jnp.minimum(PATIENCE + 10 * (blind + blamed.sum()), MAX_PATIENCE)
        progress = total < search.least * (1 - 1e-3)
        return _Search(
            search.turn + 1,
            [[after[x] for x in (site.variable, *site.logs)] for site in self.sites],
            steps,
            costs,
            [weight + (cost > 0) for weight, cost in zip(search.weights, costs, strict=True)],
            jnp.where(progress, total, search.least),
            jnp.where(progress, search.turn + patience, search.deadline).astype(jnp.int32),
        )


def _limits(site: Site, env: Env) -> tuple[Array, Array]:
    low, high = evaluate((site.low, site.high), env)
    largest = jnp.iinfo(site.variable.dtype).max / 4
    return (
        jnp.maximum(-jnp.inf if low is None else low, -largest),
        jnp.minimum(jnp.inf if high is None else high, largest),
    )


def _has_few_values(site: Site, env: Env) -> Array | bool:
    if site.kind != "integer":
        return False
    low, high = _limits(site, env)
    return high - low < FEW_VALUES


def _tried(site: Site, env: Env, step: Array, u: Array, alike: Array) -> Env:
    """New entries for every element of a site, from uniforms `u`."""
    if site.kind != "integer":
        site = without_own_bounds(site)
        jump = step * (0.5 + u if site.kind == "real" else 2 * u - 1)
        return constrain(site, unconstrain(site, env) + jump, env)[0]
    (low, high), old = _limits(site, env), env[site.variable]
    other = low + jnp.floor(u * (high - low))
    anywhere = jnp.where(alike, low + jnp.floor(u * (high - low + 1)), other + (other >= old))
    new = jnp.where(_has_few_values(site, env), anywhere, old + jnp.round(step * (0.5 + u)))
    return site.entries(jnp.clip(new, low, high).astype(old.dtype))
