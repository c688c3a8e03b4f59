"""Which elements of the latent sites each element of the log density reads.

The elements of all statements' batches are numbered in one sequence, and called rows here. A row
is an observation, or the prior of some latent elements. These are numbered in another sequence.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from copy import copy
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse
from scipy.sparse import csgraph

from gibbs_jax.analysis.reach import is_known, reaches, table
from gibbs_jax.engine import graph
from gibbs_jax.engine.folding import fold
from gibbs_jax.engine.graph import Node
from gibbs_jax.predictive.likelihood import densities, seen
from gibbs_jax.predictive.replay import Replay
from gibbs_jax.problem.model import Env, Site
from gibbs_jax.problem.schedule import add_up

NONE, MANY = -1, -2  # The owner of an element on which no observation depends, or several units do.
MAX_DENSE = 12  # Of a site so small, a row whose reach is unknown is taken to read every element.


class Blocks(NamedTuple):
    """Some elements, in sets that no row joins. Other elements and rows have the block -1."""

    size: int
    of_element: np.ndarray
    of_row: np.ndarray


class Dependence:
    """The observed statements, or else some `latent` sites, and all that they depend on.

    Attributes:
        logs, rows: Each statement's log density by element, and the numbers of those.
        variables, elements: Each latent site by its statement, and the numbers of its elements.
        row, element: The edges, each from a row to an element that it reads.
        prior: For each element, the row of its prior.
        observed: For each row, whether it is an observation.
        proper: For each element, whether its prior integrates to 1.
        opaque: The sites for which the edges are not all known.
    """

    def __init__(self, replay: Replay, latent: Collection[str] | None = None) -> None:
        self.replay, (self.logs, self.variables) = replay, _needed(replay, latent)
        self.rows, self.elements = _spans(self.logs), _spans(self.variables)
        self.observed = np.concatenate([seen(replay, name).ravel() for name in self.logs])
        self.size = sum(x.size for x in self.variables.values())
        self.prior, self.proper = np.zeros(self.size, int), np.zeros(self.size, bool)
        for name, span in self.elements.items():
            own, self.proper[span] = _priors(replay, name)
            self.prior[span] = self.rows[name].start + own
        self.proper &= ~self.observed[self.prior]
        self.active = self.observed.copy()
        self.active[self.prior] = True
        self._connect(set())

    def _connect(self, opaque: set[str]) -> None:
        self.opaque = opaque
        pairs = [(self.prior, np.arange(self.size))]
        pairs += [pair for name in self.variables for pair in self._edges(name)]
        self.row, self.element = map(np.concatenate, zip(*pairs, strict=True))

    def _edges(self, site: str) -> list[tuple[np.ndarray, np.ndarray]]:
        x, found = self.variables[site], []
        names = [name for name, log in self.logs.items() if x in log.variables]
        for name, reach in zip(names, reaches([self.logs[n] for n in names], [x]), strict=True):
            if reach and is_known(reach):
                ids = table(reach)
            elif reach != [] and x.size <= MAX_DENSE:
                ids = np.broadcast_to(np.arange(x.size), (self.logs[name].size, x.size))
            else:
                self.opaque |= set() if reach == [] else {site}
                continue
            is_edge = (ids >= 0) & self.active[self.rows[name], None]
            row = self.rows[name].start + np.nonzero(is_edge)[0]
            found.append((row, self.elements[site].start + ids[is_edge]))
        return found

    def with_normal_priors(
        self,
        priors: Mapping[str, tuple[Node, Node, np.ndarray]],
        data: Collection[str],
        held: Collection[Node],
    ) -> Dependence:
        """Some sites with other priors: means, precisions, and the elements at which they hold.

        The priors read the stored values of the sites and of the `held` variables, which become
        opaque. They have rows at the end, and only they and the `data` read the new variables.
        """
        new, copies = copy(self), {n: self.variables[n] for n in priors}
        copies = {name: graph.variable(x, x.params["name"]) for name, x in copies.items()}
        moved = {self.variables[name]: x for name, x in copies.items()}
        new.variables, new.logs = self.variables | copies, dict(self.logs)
        new.logs |= graph.replace({name: self.logs[name] for name in data}, moved)
        new.prior, new.proper = self.prior.copy(), self.proper.copy()
        new.active, rows = self.active.copy(), len(self.active)
        for name, (mean, precision, holds) in priors.items():
            span, x = self.elements[name], copies[name]
            new.logs[f"{name} | neighbours"] = graph.trace(_log_normal, x, mean, precision)
            new.active[self.prior[span]] = False
            new.prior[span], new.proper[span], rows = rows + np.arange(x.size), holds, rows + x.size
        added = (0, rows - len(self.active))
        new.rows, new.observed = _spans(new.logs), np.pad(self.observed, added)
        new.active = np.pad(new.active, added, constant_values=True)
        new._connect({name for name, x in self.variables.items() if x in held})
        return new

    def site(self, name: str) -> Site:
        site, x = self.replay.sites[name], self.variables[name]
        return site if site.variable is x else replace(site, variable=x)

    def of(self, sites: Collection[str]) -> np.ndarray:
        """For each element, whether it is in one of these sites."""
        found = np.zeros(self.size, bool)
        for name in sites:
            found[self.elements[name]] = True
        return found

    def sites_with(self, elements: np.ndarray) -> list[str]:
        return [name for name, span in self.elements.items() if elements[span].any()]

    def nodes_of(self, sites: Iterable[str]) -> tuple[str, ...]:
        """The names by which users know these sites."""
        names = (self.variables[site].params["name"] for site in sites)
        return tuple(dict.fromkeys(map(self.replay.node_of, names)))

    def kind(self, site: str) -> str:
        return self.replay.reader.statements[site].kind

    def owners(self, units: np.ndarray, barred: np.ndarray) -> np.ndarray:
        """For each element, the one unit that holds all observations which descend from it.

        `units` has a number for each row. An observation without one counts as `MANY`, and so
        does a `barred` element, unless it has the owner `NONE`.
        """
        never = len(units)
        low, high = np.full(self.size, never), np.full(self.size, -1)
        direct, upward = self.observed[self.row], ~self.observed[self.row]
        unit = units[self.row[direct]]
        np.minimum.at(low, self.element[direct], unit)
        np.maximum.at(high, self.element[direct], np.where(unit < 0, never, unit))
        row, parent = self.row[upward], self.element[upward]
        starts = np.r_[np.arange(self.size), self.size + row]
        ancestry = _graph(starts, np.r_[self.size + self.prior, parent], self.size + never)
        while True:
            many = (low < high) | (barred & (low == high)) | self.of(self.opaque)
            if many.any():
                found = csgraph.dijkstra(ancestry, indices=np.flatnonzero(many), min_only=True)
                many = np.isfinite(found[: self.size])
            low[many], high[many] = -1, never
            before = low.copy(), high.copy()
            for values, join, empty in ((low, np.minimum, never), (high, np.maximum, -1)):
                of_row = np.full(never, empty)
                join.at(of_row, self.prior, values)
                join.at(values, parent, of_row[row])
            if np.array_equal(before, (low, high)):
                return np.where(many, MANY, np.where(low == high, low, NONE))

    def blocks(self, chosen: np.ndarray, rows: np.ndarray) -> Blocks:
        """The `chosen` elements, as some of the rows join them."""
        edges, size = chosen[self.element] & rows[self.row], self.size
        joined = _graph(self.element[edges], size + self.row[edges], size + len(rows))
        labels = csgraph.connected_components(joined, directed=False)[1]
        kept = np.unique(labels[:size][chosen])
        numbers = np.full(len(labels), -1)
        numbers[kept] = np.arange(len(kept))
        return Blocks(len(kept), numbers[labels[:size]], numbers[labels[size:]])

    def read_by(self, rows: np.ndarray) -> dict[str, Node]:
        """The log densities that hold any of some rows."""
        return {name: log for name, log in self.logs.items() if rows[self.rows[name]].any()}

    def values(self, env: Env, rows: np.ndarray) -> dict[str, Array]:
        """The values of those log densities. Where one is not a number, it is minus infinity."""
        found = graph.evaluate(self.read_by(rows), env)
        return {name: jnp.where(x < jnp.inf, x, -jnp.inf) for name, x in found.items()}

    def totals(self, values: Mapping[str, Array], targets: np.ndarray, size: int) -> Array:
        """The sum of the rows that have each target. A row with the target -1 is left out."""
        parts = (
            summed(x, targets[self.rows[name]], size)
            for name, x in values.items()
            if np.any(targets[self.rows[name]] >= 0)
        )
        return sum(parts, jnp.zeros(size))


def summed(values: Array, targets: np.ndarray, size: int) -> Array:
    """The sum of the values that have each target, of which -1 is none."""
    targets = targets.reshape(values.shape).astype(np.int32)
    used = targets[targets >= 0]
    if len(used) and np.array_equal(used, np.arange(used[0], used[0] + len(used))):
        own = values.ravel() if len(used) == targets.size else values[targets >= 0]
        return jnp.pad(own, (used[0], size - used[-1] - 1))
    if size == 1:
        return jnp.sum(values, where=targets == 0)[None]
    return add_up(values, graph.constant(targets), (size,), {})


def places(blocks: np.ndarray, rank: np.ndarray | None = None) -> np.ndarray:
    """Each element's place within its block, in order of `rank`; -1 for those without a block."""
    members = np.flatnonzero(blocks >= 0)
    keys = members if rank is None else rank[members], blocks[members]
    members = members[np.lexsort(keys)]
    found, own = np.full(len(blocks), -1), blocks[members]
    firsts = np.searchsorted(own, own)
    found[members] = np.arange(len(members)) - firsts
    return found


def _log_normal(x: Array, mean: Array, precision: Array) -> Array:
    return (jnp.log(precision / (2 * np.pi)) - precision * (x - mean) ** 2) / 2


def _graph(first: np.ndarray, second: np.ndarray, size: int) -> Any:
    return sparse.csr_matrix((np.ones(len(first)), (first, second)), shape=(size, size))


def _spans(nodes: Mapping[str, Node]) -> dict[str, slice]:
    ends = pairwise([0, *accumulate(node.size for node in nodes.values())])
    return {name: slice(*span) for name, span in zip(nodes, ends, strict=True)}


def _needed(
    replay: Replay, latent: Collection[str] | None
) -> tuple[dict[str, Node], dict[str, Node]]:
    """The logs and the variables. Missing values are latent only if something else reads them."""
    reader, found = replay.reader, set[str]()
    names = {x: name for name, x in reader.variables.items()}
    priors = densities(replay, [name for name in names.values() if name not in reader.gaps])
    logs = densities(replay, [*replay.observed]) if latent is None else {}
    while (
        new := {*(latent or ()), *(names[x] for log in logs.values() for x in log.variables)}
        - found
    ):
        found |= new
        if imputed := [name for name in reader.gaps if name in new]:
            priors |= densities(replay, imputed, imputed=True)
        logs |= {name: priors[name] for name in new}
    order = [name for name in reader.statements if name in logs]
    return {n: logs[n] for n in order}, {n: reader.variables[n] for n in order if n in found}


def _priors(replay: Replay, name: str) -> tuple[np.ndarray, np.ndarray]:
    """For each element of a site, its place in the statement's batch, and whether it is proper."""
    statement, gaps = replay.reader.statements[name], replay.reader.gaps.get(name)
    proper = np.full(statement.shape, statement.family != "ImproperUniform")
    for weight in (statement.mask, statement.scale):
        if weight is not None:
            proper &= weight.known and fold(weight) == 1
    size = gaps.where.size if gaps else replay.reader.variables[name].size
    own = (np.flatnonzero(gaps.where) if gaps else np.arange(size)) * proper.size // size
    return own, proper.ravel()[own]
