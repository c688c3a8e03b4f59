"""Cholesky factors of sparse precisions, computed a level of independent elements at a time.

The order is found once, in NumPy. Each level then takes a few gathers and sums over arrays, so a
tree of groups needs as many steps as it is deep. What is too entangled is left to a dense core.
"""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.ops import segment_sum

from gibbs_jax.steps.gaussian import Dense

MAX_LEVELS = 24  # Each adds to the time to compile.
SMALL_CORE = 4  # Up to here a dense factor costs less than another level.
DENSE_SPEEDUP = 100  # Multiplications in LAPACK, for one that is gathered and scattered.


class Ordering:
    """An elimination order for the graph with edges `first[k] < second[k]`, and the fill it makes.

    Below, elements are numbered by their place in `order`. Level l holds those from `starts[l]` to
    `starts[l + 1]`, and the core the rest. The entries of the factor below the diagonal, outside
    the core, are `rows` and `columns`, sorted by column.
    """

    @classmethod
    def of(cls, size: int, first: np.ndarray, second: np.ndarray, most: int) -> Ordering | None:
        """None if the core would have over `most` elements."""
        from scipy.sparse import csr_matrix

        graph = csr_matrix((np.ones(len(first)), (first, second)), shape=(size, size))
        graph, left, entries = graph + graph.T, np.arange(size), []
        levels: list[np.ndarray] = []
        while len(left) > SMALL_CORE and len(levels) < MAX_LEVELS:
            chosen = _independent(graph)
            edges = graph[chosen][:, ~chosen]
            products = np.sum(np.diff(edges.indptr) ** 2.0) / 2
            saved = (len(left) ** 3 - edges.shape[1] ** 3) / 6 + len(left) * chosen.sum() * 10
            if DENSE_SPEEDUP * products > saved and len(left) > 16 * SMALL_CORE:
                break
            pivots, left = left[chosen], left[~chosen]
            levels.append(pivots)
            entries.append(np.stack([left[edges.tocoo().col], pivots[edges.tocoo().row]]))
            graph = (graph[~chosen][:, ~chosen] + edges.T @ edges).sign().tocsr()
            graph.setdiag(0)
            graph.eliminate_zeros()
        if not levels or len(left) > most:
            return None
        return cls(levels, left, np.concatenate(entries, axis=1), first, second)

    def __init__(
        self, levels: list, core: np.ndarray, entries: np.ndarray, *edges: np.ndarray
    ) -> None:
        self.order = np.concatenate([*levels, core])
        self.starts = [0, *itertools.accumulate(map(len, levels))]
        self.size, self.core, place = len(self.order), len(core), np.argsort(self.order)
        rows, columns = place[entries]
        codes = np.sort(columns * self.size + rows)
        self.columns, self.rows = np.divmod(codes, self.size)
        self.ends = np.searchsorted(self.columns, self.starts)
        # The precision's own edges, each from the element that is eliminated first.
        self.early, self.late = np.sort(place[np.stack(edges)], axis=0)
        # The product of every two entries of a column is taken from the one joining their rows.
        after = np.searchsorted(self.columns, self.columns, "right") - np.arange(len(codes)) - 1
        a = np.repeat(np.arange(len(codes)), after)
        b = a + 1 + np.arange(len(a)) - np.repeat(np.cumsum(after) - after, after)
        targets = self._cell(codes, self.rows[a], self.rows[b])
        by_target = np.argsort(targets, kind="stable")
        self.products = a[by_target], b[by_target], targets[by_target]
        self.sources = np.full(len(codes) + self.core**2, len(self.early))
        self.sources[self._cell(codes, self.early, self.late)] = np.arange(len(self.early))

    def _cell(self, codes: np.ndarray, column: np.ndarray, row: np.ndarray) -> np.ndarray:
        """The place of an entry among all: the sparse ones, and then the core's by rows."""
        first = self.starts[-1]
        in_core = len(codes) + (row - first) * self.core + column - first
        return np.where(column < first, np.searchsorted(codes, column * self.size + row), in_core)

    def spans(self) -> list[tuple[slice, slice]]:
        """The elements of each level, and their columns' entries."""
        pairs = zip(itertools.pairwise(self.starts), itertools.pairwise(self.ends), strict=True)
        return [(slice(*elements), slice(*entries)) for elements, entries in pairs]

    def into(self, elements: slice) -> tuple[np.ndarray, np.ndarray]:
        """The entries in some elements' rows, by row, and those rows counted from the first."""
        found = np.flatnonzero((self.rows >= elements.start) & (self.rows < elements.stop))
        found = found[np.argsort(self.rows[found], kind="stable")]
        return found, self.rows[found] - elements.start


def _independent(graph: Any) -> np.ndarray:
    """Flags for elements of low degree of which no two are joined, chosen lowest first."""
    degree, edges = np.diff(graph.indptr), graph.tocoo()
    rank = degree + np.random.default_rng(0).random(len(degree))
    free, chosen = degree <= max(np.median(degree), 2), np.zeros(len(degree), bool)
    while free.any():
        beaten = free[edges.row] & free[edges.col] & (rank[edges.col] < rank[edges.row])
        chosen |= free & (np.bincount(edges.row[beaten], minlength=len(free)) == 0)
        free &= ~chosen & (graph @ chosen == 0)
    return chosen


class Sparse(NamedTuple):
    """The factor L: the reciprocals of its diagonal, its `entries`, and its dense core."""

    ordering: Ordering
    reciprocals: Array
    entries: Array
    core: Dense
    given: Array  # The precision's diagonal.

    @classmethod
    def of(cls, ordering: Ordering, diagonal: Array, edges: Array) -> Sparse:
        """From the precision's diagonal, and its value on each of the ordering's edges."""
        edges, entries = jnp.append(edges, 0), jnp.zeros(0, diagonal.dtype)
        reciprocals = entries

        def reduced(elements: slice, cells: slice) -> tuple[Array, Array]:
            """These elements' Schur complement, given all earlier levels."""
            found, rows = ordering.into(elements)
            own = _less(diagonal[elements], entries, found, entries, found, rows)
            used = slice(*np.searchsorted(ordering.products[2], [cells.start, cells.stop]))
            a, b, targets = (x[used] for x in ordering.products)
            start = _take(edges, ordering.sources[cells])
            return own, _less(start, entries, a, entries, b, targets - cells.start)

        for elements, cells in ordering.spans():
            own, below = reduced(elements, cells)
            reciprocals = jnp.concatenate([reciprocals, lax.rsqrt(own)])
            entries = jnp.concatenate(
                [entries, below * _take(reciprocals, ordering.columns[cells])]
            )
        size, last = ordering.core, slice(len(entries), len(ordering.sources))
        own, below = reduced(slice(ordering.starts[-1], ordering.size), last)
        core = below.reshape(size, size) + jnp.eye(size, dtype=own.dtype) * own
        return cls(
            ordering, reciprocals, entries, Dense.of(core) if size else Dense(core), diagonal
        )

    def lower(self, v: Array) -> Array:
        ordering, solved = self.ordering, v[:0]

        def reduced(elements: slice) -> Array:
            found, rows = ordering.into(elements)
            return _less(v[elements], self.entries, found, solved, ordering.columns[found], rows)

        for elements, _ in ordering.spans():
            solved = jnp.concatenate([solved, (reduced(elements).T * self.reciprocals[elements]).T])
        if not ordering.core:
            return solved
        return jnp.concatenate([solved, self.core.lower(reduced(slice(len(solved), len(v))))])

    def upper(self, v: Array) -> Array:
        ordering, solved = self.ordering, v[self.ordering.starts[-1] :]
        solved = self.core.upper(solved) if ordering.core else solved
        for elements, cells in reversed(ordering.spans()):
            rows, columns = ordering.rows[cells] - elements.stop, ordering.columns[cells]
            own = _less(v[elements], self.entries, cells, solved, rows, columns - elements.start)
            solved = jnp.concatenate([(own.T * self.reciprocals[elements]).T, solved])
        return solved

    def half_log_determinant(self) -> Array:
        return self.core.half_log_determinant() - jnp.log(self.reciprocals).sum()

    def diagonal(self) -> Array:
        return self.given

    def pivots(self) -> Array:
        return jnp.concatenate([self.reciprocals**-2, self.core.pivots()])


def _take(values: Array, at: np.ndarray | slice) -> Array:
    if isinstance(at, slice):
        return values[at]
    return values.at[at.astype(np.int32)].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _less(start: Array, x: Array, i: Any, y: Array, j: np.ndarray, targets: np.ndarray) -> Array:
    """`start`, with each product `x[i] * y[j]` taken from its sorted target."""
    if not len(targets):
        return start
    products = (_take(y, j).T * _take(x, i)).T
    mode, places = "promise_in_bounds", targets.astype(np.int32)
    return start - segment_sum(products, places, len(start), indices_are_sorted=True, mode=mode)
