"""Forward filtering and backward sampling, for discrete elements that are coupled along paths."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import cached_property, partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, lax
from numpyro import sample

from gibbs_jax.analysis.coupling import Coupling
from gibbs_jax.analysis.operations import moved, rearranged, steering
from gibbs_jax.analysis.reach import is_known, reaches, table
from gibbs_jax.engine import graph
from gibbs_jax.engine.folding import fold
from gibbs_jax.engine.graph import Node, evaluate
from gibbs_jax.problem.model import Env, Site, Term
from gibbs_jax.problem.plan import Block
from gibbs_jax.problem.problem import Problem, connected, names
from gibbs_jax.problem.schedule import add_up
from gibbs_jax.rules import costs
from gibbs_jax.rules.enumeration import tabulate, terms_for, unreached, value_range
from gibbs_jax.rules.examples import zeros
from gibbs_jax.rules.planner import Planner
from gibbs_jax.rules.rule import Declined, Example, Kind, Offer, Offers, Rule
from gibbs_jax.rules.update import Conditional
from gibbs_jax.steps import markov


def _offers(problem: Problem, planner: Planner) -> Offers:
    yield Declined([site for site in problem.open if site.kind != "integer"], "it is not discrete")
    for group in connected([s for s in problem.open if s.kind == "integer"], problem.terms):
        yield (whole := _offer(group, problem.terms))
        if len(group) > 1 and (isinstance(whole, Declined) or whole.cost > 1):
            yield from (_offer([site], problem.terms) for site in group)


def _offer(sites: Sequence[Site], terms: Sequence[Term]) -> Offer | Declined:
    values = value_range(sites[0])
    if values is None or any(value_range(site) != values for site in sites):
        return Declined(sites, "its elements share no known finite range")
    own, size = terms_for(sites, terms), sum(site.size for site in sites)
    found = reaches([term.log for term in own], [site.variable for site in sites])
    coupling = Coupling.of(found, size) if all(map(is_known, found)) else None
    paths = None if coupling is None or coupling.independent else coupling.paths()
    if paths is None:
        return Declined(sites, "its elements are not coupled along paths")
    tables, padding = paths.size * len(values) ** 2, paths.size / size
    cost = max(len(values) / costs.STATES, tables / (10 * costs.TABLE), padding / 4)
    reason = f"{len(values)} states on {len(paths)} paths of up to {paths.shape[1]} steps"
    build = partial(MarkovChains, sites, own, found, paths, values)  # type: ignore[arg-type]
    return Offer(sites, build, cost, reason)


class MarkovChains(Conditional):
    """Elements that are coupled only along paths, whichever sites they belong to."""

    reads_density = integrable = slows_others = True

    def __init__(
        self,
        sites: Sequence[Site],
        terms: Sequence[Term],
        found: Sequence[list[Node]],
        paths: np.ndarray,
        values: range,
    ) -> None:
        self.sites, self.terms, self.values, self.paths = sites, terms, values, paths
        self.reaches = found
        # Each element's place in the flattened paths.
        self.place = np.argsort(paths.ravel(), kind="stable")[np.sum(paths < 0) :]
        self.singles: list[tuple[Node, np.ndarray]] = []
        self.pairs: list[tuple[Node, np.ndarray]] = []
        length = paths.shape[1]
        for term, reach in zip(terms, found, strict=True):
            if not reach:
                continue
            ids = table(reach)
            last = np.where(ids < 0, -1, self.place[ids]).max(axis=-1)
            first = np.where(ids < 0, paths.size, self.place[ids]).min(axis=-1)
            if np.any(first == last):
                self.singles.append((term.log, np.where(first == last, first, -1)))
            if np.any(first < last):
                self.pairs.append((term.log, np.where(first < last, first - first // length, -1)))
        count = "a Markov chain" if len(paths) == 1 else f"{len(paths)} Markov chains"
        reason = f"{count} of {length} steps and {len(values)} states"
        self.blocks = [Block(names(sites), "forward filtering, backward sampling", reason, True)]

    def _split(self, flat: Array | np.ndarray) -> dict:
        ends = itertools.pairwise([0, *itertools.accumulate(site.size for site in self.sites)])
        pieces = (flat[slice(*span)] for span in ends)
        return {s.variable: x.reshape(s.shape) for s, x in zip(self.sites, pieces, strict=True)}

    def _unary(self, env: Env) -> Array:
        def total(logs: list[Node], env: Env) -> Array:
            return reduce(jnp.add, map(jnp.ravel, evaluate(logs, env)))

        alike: dict[bytes, tuple[np.ndarray, list[Node]]] = {}
        for log, owners in self.singles:
            alike.setdefault(owners.tobytes(), (owners, []))[1].append(log)
        unary = jnp.zeros((len(self.values), *self.paths.shape))
        for owners, logs in alike.values():
            # Fused with the rearrangement that follows, the terms would not be vectorised.
            rows = lax.optimization_barrier(tabulate(logs, self.sites, self.values, env, total))
            unary += jax.vmap(partial(_added, owners=owners, shape=self.paths.shape))(rows)
        return jnp.moveaxis(unary, 0, -1)

    def _pair(self, env: Env) -> Array:
        """Each pair of values occurs on each link if even steps take one and odd steps another."""
        states, (count, length) = len(self.values), self.paths.shape
        if (lookup := self._constant_transition) is not None:
            tables = [jnp.ravel(x) for x in evaluate(lookup[0], env)]
            pair = jnp.concatenate(tables)[lookup[1]][None, None]
        else:
            odd = self.place % length % 2 == 1

            def at(code: Array) -> Array:
                flat = jnp.where(odd, code % states, code // states) + self.values.start
                values = evaluate([log for log, _ in self.pairs], env | self._split(flat))
                parts = zip(values, self.pairs, strict=True)
                added = (_added(x, links, (count, length - 1)) for x, (_, links) in parts)
                return reduce(jnp.add, added)

            grid = lax.map(at, jnp.arange(states**2), batch_size=states)
            pair = jnp.moveaxis(grid, 0, -1).reshape(count, length - 1, states, states)
            pair = jnp.where((np.arange(length - 1) % 2 == 1)[:, None, None], pair.mT, pair)
        return jnp.where(jnp.isnan(pair), -jnp.inf, pair)

    @cached_property
    def _constant_transition(self) -> tuple[list[Node], np.ndarray] | None:
        """Tables, and places in them by pair of states, if every link looks up the same entries."""
        states, (count, length) = len(self.values), self.paths.shape
        log, links = self.pairs[0]
        whole = np.array_equal(np.sort(links[links >= 0]), np.arange(count * (length - 1)))
        if len(self.pairs) > 1 or not whole or states**3 * log.size > 10 * costs.TABLE:
            return None
        own = frozenset(site.variable for site in self.sites)
        tables: list[Node] = []
        if (ids := _positions(log, own, tables)) is None:
            return None
        odd_element, odd_link = self.place % length % 2 == 1, links % (length - 1) % 2 == 1
        places = np.full((states, states), -1)
        for a, b in itertools.product(range(states), repeat=2):
            flat = np.where(odd_element, b, a) + self.values.start
            looked_up = fold(ids, self._split(flat.astype(jnp.result_type(int)))).ravel()
            for cell, rows in (((a, b), ~odd_link), ((b, a), odd_link)):
                seen = {*np.unique(looked_up[rows & (links >= 0)]), places[cell]} - {-1}
                if len(seen) > 1:
                    return None
                places[cell] = max(seen, default=-1)
        return tables, places

    def draw(self, key: Array, env: Env) -> Env:
        path = markov.sample_path(key, self._unary(env), self._pair(env)).ravel()
        in_order = np.array_equal(self.place, np.arange(path.size))
        return self._split((path if in_order else path[self.place]).astype(int) + self.values.start)

    def log_density(self, env: Env) -> Array:
        flat = jnp.concatenate([env[site.variable].ravel() for site in self.sites])
        path, real = flat[self.paths] - self.values.start, self.paths >= 0
        unary = jnp.take_along_axis(self._unary(env), path[..., None], axis=-1)[..., 0]
        pair = jnp.broadcast_to(self._pair(env), (*path[:, 1:].shape, *[len(self.values)] * 2))
        rows, steps = np.indices(path[:, 1:].shape)
        moves = pair[rows, steps, path[:, :-1], path[:, 1:]]
        return jnp.where(real, unary, 0).sum() + jnp.where(real[:, 1:], moves, 0).sum()

    def log_marginal(self, env: Env) -> Array:
        total = markov.log_normalizer(self._unary(env), self._pair(env)).sum()
        return total + unreached(self.terms, self.reaches, self.sites, self.values, env)


def _added(values: Array, owners: np.ndarray, shape: tuple[int, ...]) -> Array:
    size, values = int(np.prod(shape)), jnp.ravel(values)
    rows = np.flatnonzero(owners >= 0)
    start, first = rows[0], owners[rows[0]]
    if np.array_equal(owners[start : start + len(rows)], first + np.arange(len(rows))):
        run = values[start : start + len(rows)]
        return jnp.pad(run, (first, size - first - len(rows))).reshape(shape)
    return add_up(values, graph.constant(owners.astype(np.int32)), shape, {})


def _positions(node: Node, own: frozenset[Node], tables: list[Node]) -> Node | None:
    """Where in `tables`, laid end to end, each element of a pure rearrangement comes from."""
    if own.isdisjoint(node.variables):
        first = sum(table.size for table in tables)
        tables.append(node)
        return graph.constant(first + np.arange(node.size, dtype=np.int32).reshape(node.shape))
    if not moved(node) or not all(_needs_only(x, own) for x in steering(node)):
        return None
    found = {source: _positions(source, own, tables) for source in moved(node)}
    return rearranged(node, found.__getitem__) if all(found.values()) else None  # type: ignore[arg-type]


def _needs_only(node: Node, own: frozenset[Node]) -> bool:
    return node.variables <= own and graph.is_concrete(node)


def _hidden_chain(y: Any) -> None:
    move = sample("move", dist.Dirichlet(np.array([[3.0, 1], [1, 2]])))
    z = [sample("z0", dist.Categorical(np.array([0.3, 0.7])))]
    for t in range(1, 4):
        z.append(sample(f"z{t}", dist.Categorical(move[z[-1]])))
    sample("y", dist.Normal(2.0 * jnp.stack(z), 1), obs=y)


RULE = Rule("markov-chain", _offers, [Example(_hidden_chain, zeros(4), "z1")], Kind.CONDITIONAL)
