"""Relations that depend on themselves: cycles among their elements, and the steps of recursions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gibbs_jax.bugs.ordering import longest_paths, ordered_groups, strong_components
from gibbs_jax.bugs.pieces import Graph, Kind, Piece

MAX_UNROLLED = 12  # pieces. A longer recursion through <- is a scan.


class Step(NamedTuple):
    """Pieces to be worked out together. Those of a scan come with each row's step.

    A latent piece that depends on itself comes twice: ahead for its value, and later for its law.
    """

    numbers: list[int]
    times: list[np.ndarray] | None = None
    is_ahead: bool = False


class _Rows:
    """The rows of some pieces as the vertices of a graph."""

    def __init__(self, graph: Graph, numbers: Sequence[int]) -> None:
        self.pieces = [graph.pieces[k] for k in numbers]
        sizes = [math.prod(piece.grid) for piece in self.pieces]
        self.starts = np.cumsum([0, *sizes])
        self.size, self.member = int(self.starts[-1]), np.repeat(np.arange(len(sizes)), sizes)
        first, width = np.full(len(graph.pieces) + 1, -1), np.ones(len(graph.pieces) + 1, int)
        first[numbers], width[numbers] = self.starts[:-1], [math.prod(x.shape) for x in self.pieces]
        children, parents = [], []
        for piece, start, size in zip(self.pieces, self.starts, sizes, strict=False):
            for read in piece.reads():
                if not np.any(first[graph.owners[read.ids]] >= 0):
                    continue
                ids = np.broadcast_to(read.ids, piece.grid + read.shape).reshape(size, -1)
                owners = graph.owners[ids]
                is_inner = first[owners] >= 0
                children.append(start + np.nonzero(is_inner)[0])
                parents.append((first[owners] + graph.places[ids] // width[owners])[is_inner])
        self.children, self.parents = np.concatenate(children), np.concatenate(parents)

    def by_piece(self, values: np.ndarray) -> list[np.ndarray]:
        parts = np.split(values, self.starts[1:-1])
        return [x.reshape(piece.grid) for x, piece in zip(parts, self.pieces, strict=True)]


def _loops(parents: Sequence[set[int]]) -> list[tuple[list[int], bool]]:
    """The groups in order, and whether each depends on itself."""
    return [(x, len(x) > 1 or x[0] in parents[x[0]]) for x in ordered_groups(parents)]


def check_cycles(graph: Graph) -> None:
    for numbers, is_loop in _loops([graph.parents(piece) for piece in graph.pieces]):
        if not is_loop:
            continue
        rows = _Rows(graph, numbers)
        labels = strong_components(rows.size, rows.children, rows.parents)
        is_closed = labels[rows.children] == labels[rows.parents]
        if not is_closed.any():
            continue
        onward = dict(
            zip(rows.children[is_closed].tolist(), rows.parents[is_closed].tolist(), strict=True)
        )
        path: dict[int, int] = {}
        vertex = min(onward)
        while vertex not in path:
            path[vertex] = len(path)
            vertex = onward[vertex]
        cycle = list(path)[path[vertex] :]
        names = []
        for vertex in cycle[:6]:
            piece = rows.pieces[member := rows.member[vertex]]
            flags = rows.by_piece(np.arange(rows.size) == vertex)[member]
            names.append((piece.element(flags), piece.relation))
        others = ", ".join(f"{name} (line {own.line})" for name, own in names[1:])
        through = f", through {others}{' and more' * (len(cycle) > 6)}" if others else ""
        remedy = "Relations are no assignments: give each new value a node of its own."
        raise names[0][1].error(f"it depends on itself in a cycle{through}.", remedy, names[0][0])


def _timed(graph: Graph, numbers: list[int]) -> Step:
    """Pieces in the order of their first rows. A step ends where one needs a later one's row."""
    rows = _Rows(graph, numbers)
    edges = rows.size, rows.children, rows.parents
    depths = longest_paths(*edges, np.ones(len(rows.children), int))
    if len(numbers) == 1:
        return Step(numbers, rows.by_piece(depths))
    order = np.argsort([x.min() for x in rows.by_piece(depths)], kind="stable")
    rank = np.argsort(order)[rows.member]
    times = rows.by_piece(longest_paths(*edges, 1 * (rank[rows.parents] >= rank[rows.children])))
    return Step([numbers[k] for k in order], [times[k] for k in order])


def _among_logical(graph: Graph, numbers: list[int]) -> list[tuple[list[int], bool]]:
    """A loop's logical pieces in order, once its latent ones have values."""
    logical = [k for k in numbers if graph.pieces[k].kind == Kind.LOGICAL]
    local = {number: k for k, number in enumerate(logical)}
    parents = [{local[p] for p in graph.parents(graph.pieces[k]) if p in local} for k in logical]
    return [([logical[k] for k in group], is_loop) for group, is_loop in _loops(parents)]


def with_short_ones_unrolled(graph: Graph) -> Graph:
    parts: dict[Piece, list[Piece]] = {}
    for numbers, is_loop in _among_logical(graph, list(range(len(graph.pieces)))):
        if is_loop:
            numbers, times, _ = _timed(graph, numbers)
            assert times is not None
            if sum(len(np.unique(x)) for x in times) <= max(MAX_UNROLLED, 2 * len(numbers)):
                for piece, own in zip((graph.pieces[k] for k in numbers), times, strict=True):
                    parts[piece] = [part for _, part in piece.split(own)]
    pieces = (part for piece in graph.pieces for part in parts.get(piece, [piece]))
    return Graph(graph.arrays, pieces) if parts else graph


def schedule(graph: Graph) -> list[Step]:
    steps = []
    for numbers, is_loop in _loops([graph.parents(piece) for piece in graph.pieces]):
        if not is_loop:
            steps.append(Step(numbers))
            continue
        latent = [Step([k]) for k in numbers if graph.pieces[k].kind == Kind.LATENT]
        logical = [
            _timed(graph, x) if loops else Step(x) for x, loops in _among_logical(graph, numbers)
        ]
        steps += [*(x._replace(is_ahead=True) for x in latent), *logical, *latent]
    return steps
