"""Moving discrete elements together where a constraint or a sum ties them.

One at a time they may not move at all. Elements that share terms form clusters, which are
independent given the other sites, and so are moved side by side. Small clusters are enumerated.
Large ones get Metropolis moves that keep their sums, and a warning unless those reach every state.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property, partial, reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, lax
from numpyro import sample

from gibbs_jax import random
from gibbs_jax.analysis import lattice
from gibbs_jax.analysis.constraints import Constraints
from gibbs_jax.analysis.coupling import Coupling
from gibbs_jax.analysis.reach import is_single, reaches
from gibbs_jax.engine.folding import fold
from gibbs_jax.engine.graph import Node, ancestors, evaluate, trace
from gibbs_jax.engine.step import Doubt
from gibbs_jax.problem.model import Env, Role, Site, Term, touching
from gibbs_jax.problem.plan import Block
from gibbs_jax.problem.problem import Problem, connected, names
from gibbs_jax.problem.schedule import add_up
from gibbs_jax.rules import costs
from gibbs_jax.rules.enumeration import value_range
from gibbs_jax.rules.examples import zeros
from gibbs_jax.rules.planner import Planner
from gibbs_jax.rules.rule import Declined, Example, Kind, Offer, Offers, Rule
from gibbs_jax.rules.update import Flag, Memory, Update

MOVES_PER_ELEMENT, MAX_MOVES = 64, 2**15
MIN_ROUNDS = 8
MAX_STEP = 1024  # The largest multiple of a move.


def _offers(problem: Problem, planner: Planner) -> Offers:
    for sites in connected([s for s in problem.open if s.kind == "integer"], problem.terms):
        drawn = any(b.exact and set(b.sites) >= set(names(sites)) for b in problem.blocks)
        if drawn or sum(site.size for site in sites) < 2:
            continue
        terms = touching(problem.terms, *sites)
        ties = Ties(sites, terms)
        if not (ties.hard or ties.summed):
            yield Declined(sites, "no constraint or sum ties its elements")
            continue
        clusters = Clusters(sites, terms)
        table = clusters.states * max(term.log.size for term in terms)
        can_exchange = ties.hard or any(own.is_whole for own in ties.kept)
        most = costs.JOINT_STATES if can_exchange else costs.SPARE_STATES
        few = clusters.states <= most and table <= costs.TABLE
        if few or (ties.hard and not ties.joined and table <= costs.JOINT_TABLE):
            yield Offer(sites, partial(JointEnumeration, clusters))
        elif can_exchange:
            yield Offer(sites, partial(Exchanges, clusters, ties))
        else:
            yield Declined(sites, "too many joint values to enumerate, and no sum to keep")


class Ties:
    """How constraints and sums join the elements of some discrete sites.

    Attributes:
        hard: Whether the density may be zero for some joint values of several elements.
        summed: Whether it depends on a weighted sum of several.
        fixed: The sums that are held from both sides.
        joined: Whether moves that keep those are known to reach every possible state.
        doubtful: Whether the model rules states out in any other way than by that or by limits on
            sums. Probabilities of zero are left out of account.
    """

    def __init__(self, sites: Sequence[Site], terms: Sequence[Term]) -> None:
        self._variables = [site.variable for site in sites]
        logs = [term.log for term in terms]
        self._affine = lattice.affine_nodes(logs, self._variables)
        ends = [x for node in ancestors(logs) if node not in self._affine for x in node.inputs]
        self._forms = self._joint([x for x in dict.fromkeys([*logs, *ends]) if x in self._affine])
        self.summed, self.hard, self.doubtful = bool(self._forms), False, False
        steady = {s.name: s for s in sites if all(bound.known for bound in s.bounds)}
        gaps = any(np.any(np.equal(*fold(s.bounds))) for s in steady.values() if value_range(s))
        limited: set[lattice.Sum] = set()
        others = False
        for term in terms:
            if term.role == Role.SUPPORT and term.place.name in steady:
                continue
            found = Constraints(term.log)
            own = [x for x in found.distances if not x.variables.isdisjoint(self._variables)]
            joint = self._joint(own)
            gaps |= len(joint) < len(own)
            if joint:
                sums = self._limited(found, term.role in (Role.DENSITY, Role.GENERIC))
                self.hard, others, limited = True, others or not sums, limited | sums
        self.fixed = sorted(own for own in limited if -own in limited and own >= -own)
        if self.fixed:
            members = [element for own in self.fixed for element in own.elements]
            plain = all({*map(abs, own.weights)} == {1} for own in self.fixed)
            apart = plain and len(set(members)) == len(members)
            alone = not others and len(limited) == 2 * len(self.fixed)
            self.doubtful |= not (alone and (apart or (lattice.is_table(self.fixed) and not gaps)))
        self.joined = bool(self.fixed) and not self.doubtful

    @cached_property
    def kept(self) -> list[lattice.Sum]:
        """The sums that a joint move should leave as they are."""
        size = sum(x.size for x in self._variables)
        forms = [form for form in self._forms if size * form.size <= costs.JOINT_TABLE]
        free = (own for form in forms for own in lattice.sums_in(form, self._variables))
        return self.fixed or sorted({max(own, -own) for own in free})

    def _limited(self, found: Constraints, stated: bool) -> set[lattice.Sum]:
        """The sums with a lower limit. A guard's other tests, such as of wholeness, tie nothing."""
        self.doubtful |= stated and found.intricate
        limited = set()
        for (left, right), relation in found.comparisons:
            varying = [x for x in (left, right) if not x.variables.isdisjoint(self._variables)]
            if not varying or any(x.dtype.kind == "f" for side in varying for x in side.variables):
                continue
            form = left - right if len(varying) == 2 else left if left in varying else -right
            if not self._joint([form]):
                continue
            if self._affine.issuperset(varying) and relation != "unequal":
                sums = lattice.sums_in(form, self._variables)
                limited |= sums | {-own for own in sums if relation == "equal"}
            else:
                self.doubtful |= stated
        return limited

    def _joint(self, nodes: Sequence[Node]) -> list[Node]:
        """Those of which an element may depend on several of the sites' elements."""
        found = reaches(nodes, self._variables)
        return [node for node, reach in zip(nodes, found, strict=True) if not is_single(reach)]


class Clusters:
    """The sites' elements as one vector, in groups that share no element of a term."""

    def __init__(self, sites: Sequence[Site], terms: Sequence[Term]) -> None:
        self.sites, self.terms = sites, terms
        sizes = [site.size for site in sites]
        self.ends = np.cumsum(sizes)
        self.reaches = reaches([term.log for term in terms], [site.variable for site in sites])
        coupling = Coupling.of(self.reaches, sum(sizes))
        self.labels = np.zeros(sum(sizes), int) if coupling is None else coupling.components()
        self.sizes = np.bincount(self.labels)
        self.members = np.argsort(self.labels, kind="stable")
        ranges = [value_range(site) for site in sites]
        self.lowest = np.repeat([values.start if values else 0 for values in ranges], sizes)
        self.counts = np.repeat([len(values) if values else np.inf for values in ranges], sizes)
        self.states = 2 ** min(np.bincount(self.labels, np.log2(self.counts)).max() - 1e-9, 64)

    def flatten(self, env: Env) -> Array:
        return jnp.concatenate([env[site.variable].ravel() for site in self.sites])

    def entries(self, flat: Array) -> Env:
        parts = zip(self.sites, jnp.split(flat, self.ends[:-1]), strict=True)
        return {s.variable: x.reshape(s.shape).astype(s.variable.dtype) for s, x in parts}

    def log_density(self, flat: Array, env: Env) -> Array:
        """For each cluster."""
        env, count = env | self.entries(flat), len(self.sizes)
        total = jnp.zeros(count)
        logs = evaluate([term.log for term in self.terms], env)
        for log, reach in zip(logs, self.reaches, strict=True):
            if count == 1:
                total += jnp.sum(log)
            elif reach:
                owners = trace(self._owners, reach)
                total += add_up(log, owners, (count,), env)
        return jnp.where(jnp.isnan(total), -jnp.inf, total)

    def _owners(self, slots: list[Array]) -> Array:
        element = reduce(jnp.maximum, slots)
        return jnp.where(element < 0, -1, jnp.asarray(self.labels)[element])


class JointEnumeration(Update):
    """Weighs every joint value of each cluster."""

    reads_density = True

    def __init__(self, clusters: Clusters) -> None:
        self.clusters = clusters
        self.strides, self.totals = np.ones_like(clusters.labels), np.ones_like(clusters.sizes)
        for element, label in enumerate(clusters.labels):
            self.strides[element] = self.totals[label]
            self.totals[label] *= int(clusters.counts[element])
        reason = f"tied elements; {self.totals.max()} joint values"
        reason += f" in each of {len(self.totals)} clusters" * (len(self.totals) > 1)
        self.blocks = [Block(names(clusters.sites), "joint enumeration", reason, True)]

    def __call__(self, key: Array, env: Env, memory: Memory, tune: Flag) -> Memory:
        clusters = self.clusters

        def decoded(code: Array) -> Array:
            return clusters.lowest + code // self.strides % clusters.counts.astype(int)

        def weigh(code: Array) -> Array:
            return jnp.where(code < self.totals, clusters.log_density(decoded(code), env), -jnp.inf)

        batch = 1 + 100_000 // max(term.log.size for term in clusters.terms)
        table = lax.map(weigh, jnp.arange(self.totals.max()), batch_size=batch)
        chosen = random.categorical(key, table, axis=0)[clusters.labels]
        env.update(clusters.entries(jnp.where(chosen < 0, clusters.flatten(env), decoded(chosen))))
        return memory


class Exchanges(Update):
    """Metropolis moves from a fixed list, each as likely as its reverse."""

    reads_density = True

    def __init__(self, clusters: Clusters, ties: Ties) -> None:
        self.clusters, self.ties = clusters, ties
        rng, size = np.random.default_rng(0), len(clusters.labels)
        count = min(MOVES_PER_ELEMENT * size, max(MAX_MOVES, 4 * size))
        elements, changes = lattice.short_moves(ties.kept, count, rng)
        swaps = np.zeros(len(elements), bool)
        if not ties.joined and (ties.hard or not len(elements)):
            # Any two of a cluster trade their values, move apart, or move alike.
            first, kind = np.arange(count) % size, rng.integers(3, size=count)
            starts, own = np.cumsum(clusters.sizes) - clusters.sizes, clusters.labels[first]
            second = clusters.members[starts[own] + rng.integers(clusters.sizes[own])]
            pairs = np.zeros((2, count, lattice.MAX_MOVED), int)
            pairs[0, :, :2], pairs[1, :, 0] = np.c_[first, second], 1
            pairs[1, :, 1] = np.where(kind == 2, 1, -1)
            elements, changes = np.r_[elements, pairs[0]], np.r_[changes, pairs[1]]
            swaps = np.r_[swaps, kind == 0]
        owners = clusters.labels[elements[:, 0]]
        order, used = np.argsort(owners, kind="stable"), changes.any(axis=0)
        self.moves = elements[order][:, used], changes[order][:, used], swaps[order]
        # Each cluster's share of the list. One with no share proposes no change.
        self.counts = np.bincount(owners, minlength=len(clusters.sizes))
        self.firsts = np.cumsum(self.counts) - self.counts
        rigid = ties.fixed or ties.doubtful
        self.rounds = max(MIN_ROUNDS * bool(ties.kept), int(clusters.sizes.max()) * bool(rigid), 2)
        reason = "tied elements move together" + ", keeping their sums" * bool(ties.kept)
        self.blocks = [Block(names(clusters.sites), "exchanges", reason)]

    def start(self, key: Array, env: Env, starts: Env) -> Memory:
        return {"first": self.clusters.flatten(env), "frozen": jnp.array(self.ties.hard)}

    def __call__(self, key: Array, env: Env, memory: Memory, tune: Flag) -> Memory:
        clusters = self.clusters
        longest = min(clusters.counts.max() - 1, MAX_STEP)

        def exchange(carry: tuple[Array, Array], key: Array) -> tuple[tuple[Array, Array], None]:
            (old, height), u = carry, random.uniform(key, (4, len(self.counts)))
            picked = self.firsts + jnp.minimum(u[0] * self.counts, self.counts - 1).astype(int)
            elements, changes, swap = (jnp.asarray(x)[picked] for x in self.moves)
            length = jnp.floor((longest + 1) ** jnp.clip(1.5 * u[1] - 0.5, 0, 1)).astype(int)
            step = jnp.where(u[2] < 0.5, length, -length)
            step = jnp.where(swap, old[elements[:, 1]] - old[elements[:, 0]], step)
            new = old.at[elements].add((step * (self.counts > 0))[:, None] * changes)
            offered = clusters.log_density(new, env)
            accepted = offered - height > jnp.log(u[3])
            kept = jnp.where(accepted[clusters.labels], new, old)
            return (kept, jnp.where(accepted, offered, height)), None

        flat = clusters.flatten(env).astype(int)
        keys = random.split(key, self.rounds)
        (flat, _), _ = lax.scan(exchange, (flat, clusters.log_density(flat, env)), keys)
        env.update(clusters.entries(flat))
        return memory | {"frozen": memory["frozen"] & jnp.all(flat == memory["first"])}

    def report(self, memory: Memory) -> dict[str, Any]:
        message = (
            f"{', '.join(map(repr, names(self.clusters.sites)))}: a hard constraint ties these "
            "discrete elements, and the moves may not reach every state that it allows. Write the "
            "model in free variables, or give these sites a step of your own."
        )
        return self.labelled({"cut off": Doubt(memory["frozen"] | self.ties.doubtful, message)})


def _coins(y: Any) -> None:
    x = sample("x", dist.Bernoulli(np.linspace(0.2, 0.8, 4)))
    sample("y", dist.Normal(x.sum(), 0.3), obs=y)


def _counts(y: Any) -> None:
    x = sample("x", dist.Poisson(np.array([[1.0, 2.0, 4.0], [3.0, 1.0, 0.5]])))
    sample("y", dist.Normal(x.sum(axis=1), 0.3), obs=y)


RULE = Rule(
    "ties", _offers, [Example(_coins, zeros(), "x"), Example(_counts, zeros(2), "x")], Kind.MOVE
)
