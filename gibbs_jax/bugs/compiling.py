"""A block of relations and its data, as an ordered list of pieces with the names of their sites."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gibbs_jax.bugs import idioms, recursions
from gibbs_jax.bugs.arrays import NodeArray
from gibbs_jax.bugs.pieces import Graph, Kind, Piece, aligned, merged
from gibbs_jax.bugs.placing import place
from gibbs_jax.bugs.refining import refine
from gibbs_jax.bugs.relations import pieces_of
from gibbs_jax.bugs.syntax import Name, Number, Relation

_ENDINGS = {Kind.OBSERVED: " observed", Kind.CENSORED: " censored", Kind.CONSTRAINT: " constraint"}


@dataclass(frozen=True)
class Compiled:
    """`nodes` are the arrays that have values to report, and `sites` is by number of piece."""

    graph: Graph
    steps: list[recursions.Step]
    sites: dict[int, str]
    nodes: dict[str, NodeArray]
    drawn: dict[str, np.ndarray] = field(default_factory=dict)  # By a data block, once it has run.


def compile_block(
    relations: Sequence[Relation], declarations: Sequence[Relation], data: Mapping[str, Any]
) -> Compiled:
    arrays, placed = place(relations, declarations, data)
    pieces = [
        Piece(Kind.TRACED, Relation("data", 0, Name(name), Number(0)), array, array.ids)
        for name, array in arrays.items()
        if array.traced
    ]
    pieces += [piece for each in placed for piece in pieces_of(arrays, each)]
    graph = idioms.with_censoring(Graph(arrays, pieces))
    recursions.check_cycles(graph)
    graph = idioms.with_counts_chained(idioms.with_sums_solved(graph))
    pieces = [idioms.without_trick(graph, piece) for piece in graph.pieces]
    pieces = merged([part for piece in pieces for part in idioms.without_empty_shares(piece)])
    graph = recursions.with_short_ones_unrolled(Graph(arrays, map(aligned, pieces)))
    steps = recursions.schedule(graph)
    refine(graph, steps)
    names = dict.fromkeys(relation.target.name for relation in relations)
    nodes = {name: x for name in names if np.any(((x := arrays[name]).lines > 0) & ~x.given)}
    return Compiled(graph, steps, _site_names(graph, nodes), nodes)


def _site_names(graph: Graph, nodes: Mapping[str, NodeArray]) -> dict[int, str]:
    """A site has a node's name only if it is that whole node, value for value."""
    names: dict[int, str] = {}
    counts: dict[str, int] = {}
    for number, piece in enumerate(graph.pieces):
        if piece.kind in (Kind.TRACED, Kind.LOGICAL):
            continue
        array, name = piece.array, piece.element()
        if piece.law is not None and piece.law.origin:
            name += f" - {piece.law.origin}"
        is_whole = name == array.name and np.array_equal(piece.ids, array.ids)
        is_only = piece.kind == Kind.LATENT or array.name not in nodes
        if not (is_whole and is_only) or piece.kind == Kind.CONSTRAINT:
            name += _ENDINGS.get(piece.kind, "[]" if name == array.name else "")
        counts[name] = counts.get(name, 0) + 1
        names[number] = name if counts[name] == 1 else f"{name} ({counts[name]})"
    return names
