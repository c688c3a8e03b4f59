"""Orders in which everything comes after its parents."""

from __future__ import annotations

import heapq
from collections.abc import Collection, Sequence
from graphlib import TopologicalSorter

import numpy as np


def strong_components(size: int, children: np.ndarray, parents: np.ndarray) -> np.ndarray:
    """A label for each vertex. Those on one cycle share theirs."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    ends = children.astype(np.int32), parents.astype(np.int32)
    graph = coo_array((np.ones(len(children), np.float32), ends), shape=(size, size))
    return connected_components(graph.tocsr(), connection="strong")[1]


def ordered_groups(parents: Sequence[Collection[int]]) -> list[list[int]]:
    """The vertices in groups that depend on each other, and otherwise in their own order."""
    pairs = np.array([(k, p) for k, own in enumerate(parents) for p in own], int).reshape(-1, 2)
    labels = strong_components(len(parents), *pairs.T).tolist() if parents else []
    groups: dict[int, list[int]] = {}
    for vertex, label in enumerate(labels):
        groups.setdefault(label, []).append(vertex)
    sorter = TopologicalSorter[int]()
    for label, own in groups.items():
        sorter.add(label, *{labels[p] for k in own for p in parents[k]} - {label})
    sorter.prepare()
    ready, order = list[list[int]](), []
    while sorter.is_active():
        for label in sorter.get_ready():
            heapq.heappush(ready, groups[label])
        order.append(heapq.heappop(ready))
        sorter.done(labels[order[-1][0]])
    return order


def longest_paths(
    size: int, children: np.ndarray, parents: np.ndarray, costs: np.ndarray
) -> np.ndarray:
    """For each vertex of a graph without cycles, the greatest cost of a path to it."""
    order = np.argsort(parents, kind="stable")
    ends = np.searchsorted(parents[order], np.arange(size + 1)).tolist()
    users, weights = children[order].tolist(), costs[order].tolist()
    waiting = np.bincount(children, minlength=size).tolist()
    lengths, ready = [0] * size, [k for k in range(size) if not waiting[k]]
    for vertex in ready:
        for edge in range(ends[vertex], ends[vertex + 1]):
            user = users[edge]
            lengths[user] = max(lengths[user], lengths[vertex] + weights[edge])
            waiting[user] -= 1
            if not waiting[user]:
                ready.append(user)
    return np.array(lengths)
