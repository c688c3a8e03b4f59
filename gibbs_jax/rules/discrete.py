"""Discrete sites with few values: enumeration, and forward filtering for Markov chains."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import cached_property, partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gibbs_jax import random
from gibbs_jax.analysis.coupling import Coupling
from gibbs_jax.analysis.operations import moved, rearranged, steering
from gibbs_jax.analysis.reach import Reach, is_known, reaches, table
from gibbs_jax.engine import graph
from gibbs_jax.engine.folding import fold
from gibbs_jax.engine.graph import Node, evaluate
from gibbs_jax.problem.model import Env, Role, Site, Term, touching, with_safe_logs
from gibbs_jax.problem.plan import Block
from gibbs_jax.rules.schedule import Schedule, add_up
from gibbs_jax.rules.update import Conditional, names
from gibbs_jax.steps import markov

MAX_TABLE = 20_000_000  # Values times rows that one enumeration may evaluate, past a few values.
FEW_VALUES = 8  # Up to here each value gets code of its own, in which indexing becomes a lookup.
MAX_STATES = 64


def value_range(site: Site) -> range | None:
    """Every value that any element can take, if that is known."""
    if site.kind != "integer" or len(site.bounds) < 2 or not all(b.known for b in site.bounds):
        return None
    low, high = fold(site.bounds)
    return range(int(low.min()), int(high.max()) + 1) if np.isfinite(high - low).all() else None


def _terms_for(sites: Sequence[Site], terms: Sequence[Term]) -> list[Term]:
    """Without the guards of sites whose elements all share the enumerated range."""
    uniform = {s.name for s in sites if not any(np.ptp(fold(bound)) for bound in s.bounds)}
    found = with_safe_logs(touching(terms, *sites))
    return [t for t in found if t.role != Role.SUPPORT or t.place.name not in uniform]


def _tabulate(
    logs: list[Node], sites: Sequence[Site], values: range, env: Env, total: Callable[..., Array]
) -> Array:
    """`total(logs, env)` with all the sites' elements at each value in turn, stacked."""
    if len(values) > FEW_VALUES:

        def at(value: Array) -> Array:
            return total(logs, env | {s.variable: jnp.full(s.shape, value) for s in sites})

        rows = max(node.size for node in logs)
        table = lax.map(at, jnp.arange(values.start, values.stop), batch_size=1 + 100_000 // rows)
    else:
        table = jnp.stack([total(_fixed_at(logs, sites, value), env) for value in values])
    return jnp.where(jnp.isnan(table), -jnp.inf, table)


def _fixed_at(logs: list[Node], sites: Sequence[Site], value: int) -> list[Node]:
    full = {s.variable: graph.trace(lambda s=s: jnp.full(s.shape, value, int)) for s in sites}
    return graph.replace(logs, full, _with_one_index)


def _with_one_index(node: Node) -> Node:
    """A gather of the same index throughout is a broadcast."""
    if node.op != "gather" or not node.inputs[1].known or not moved(node):
        return node
    dims, index = node.params["dimension_numbers"], fold(node.inputs[1])
    rows = index.reshape(-1, index.shape[-1])
    if dims.operand_batching_dims or len(rows) < 2 or np.ptp(rows, axis=0).any():
        return node

    def once(x: Array) -> Array:
        at = rows[0].reshape((1,) * (index.ndim - 1) + (-1,))
        taken = lax.gather(x, at, dims, node.params["slice_sizes"], mode="clip")
        return jnp.broadcast_to(taken, node.shape)

    return graph.trace(once, node.inputs[0])


class Enumeration(Conditional):
    """Weighs every value of each element. The draw is exact where they are independent."""

    reads_density = True

    @classmethod
    def find(cls, site: Site, terms: Sequence[Term]) -> Enumeration | None:
        values = value_range(site)
        if values is None:
            return None
        own = _terms_for([site], terms)
        rows = max((term.log.size for term in own), default=site.size)
        cheap = len(values) <= MAX_STATES or len(values) * rows <= MAX_TABLE
        return cls(site, own, values) if cheap else None

    def __init__(self, site: Site, terms: Sequence[Term], values: range) -> None:
        self.sites, self.terms, self.values = [site], terms, values
        self.schedule = Schedule(site, terms)
        reason = f"{len(values)} possible values{self.schedule.describe()}"
        self.blocks = [Block((site.name,), "enumeration", reason, self.schedule.independent)]

    def weights(self, env: Env, colour: Array | int = 0) -> Array:
        """Log weights, with the values along the first axis."""
        schedule, (site,) = self.schedule, self.sites
        if schedule.independent and self.terms:
            logs = [term.log for term in self.terms]
            return _tabulate(
                logs, [site], self.values, env, lambda n, e: schedule.by_element(e, 0, n)
            )

        def at(value: Array) -> Array:
            new = jnp.full(site.shape, value)
            trial = schedule.choose(colour, new, env.get(site.variable, new))
            return schedule.by_element(env | {site.variable: trial}, colour)

        table = lax.map(at, jnp.arange(self.values.start, self.values.stop))
        return jnp.where(jnp.isnan(table), -jnp.inf, table)

    def draw(self, key: Array, env: Env) -> Env:
        x = self.sites[0].variable

        def update(key: Array, colour: Array | int, old: Array) -> Array:
            chosen = random.categorical(key, self.weights(env | {x: old}, colour), axis=0)
            new = jnp.where(chosen < 0, old, chosen.astype(x.dtype) + self.values.start)
            return self.schedule.choose(colour, new, old)

        return {
            x: self.schedule.run(key, update, env.get(x, jnp.full(x.shape, self.values.start, int)))
        }

    def log_density(self, env: Env) -> Array:
        chosen = env[self.sites[0].variable] - self.values.start
        return jnp.take_along_axis(self.weights(env), chosen[None], axis=0).sum()

    def log_marginal(self, env: Env) -> Array:
        weights = self.weights(env)
        top = lax.stop_gradient(weights.max(axis=0))
        total = jnp.sum(top + jnp.log(jnp.exp(weights - top).sum(axis=0)))
        if self.schedule.one_by_one:
            return total
        return total + _unreached(self.terms, self.schedule.reaches, self.sites, self.values, env)


class MarkovChains(Conditional):
    """Elements that are coupled only along paths, whichever sites they belong to."""

    reads_density = True

    @classmethod
    def find(cls, sites: Sequence[Site], terms: Sequence[Term]) -> MarkovChains | None:
        values = value_range(sites[0])
        if (
            values is None
            or len(values) > MAX_STATES
            or any(value_range(s) != values for s in sites)
        ):
            return None
        own, size = _terms_for(sites, terms), sum(site.size for site in sites)
        found = reaches([term.log for term in own], [site.variable for site in sites])
        coupling = Coupling.of(found, size) if all(map(is_known, found)) else None
        paths = None if coupling is None or coupling.independent else coupling.paths()
        if paths is None or paths.size > 4 * size or paths.size * len(values) ** 2 > 10 * MAX_TABLE:
            return None
        return cls(sites, own, found, paths, values)  # type: ignore[arg-type]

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
            rows = lax.optimization_barrier(_tabulate(logs, self.sites, self.values, env, total))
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
        if len(self.pairs) > 1 or not whole or states**3 * log.size > 10 * MAX_TABLE:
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
        return total + _unreached(self.terms, self.reaches, self.sites, self.values, env)


def _unreached(
    terms: Sequence[Term], found: Sequence[Reach], sites: Sequence[Site], values: range, env: Env
) -> Array:
    """The sum of the terms' elements that depend on no label, such as rows whose label is known."""
    total = jnp.zeros(())
    env = env | {site.variable: jnp.full(site.shape, values.start, int) for site in sites}
    for term, reach in zip(terms, found, strict=True):
        if reach is None or any(slot.known and np.all(fold(slot) >= 0) for slot in reach):
            continue
        value, slots = evaluate((term.log, reach), env)
        for slot in slots:
            value = jnp.where(slot < 0, value, 0)
        total += jnp.sum(value)
    return total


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
