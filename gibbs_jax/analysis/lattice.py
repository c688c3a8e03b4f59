"""Sums of whole numbers: which values are such sums, and the short moves that keep them fixed."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gibbs_jax.analysis.coupling import Coupling
from gibbs_jax.analysis.operations import moved, steering
from gibbs_jax.analysis.reach import reaches, table
from gibbs_jax.engine.folding import fold
from gibbs_jax.engine.graph import Node, ancestors

MAX_MOVED = 8  # Elements in one move: as many as the margins of a three-way table need.
MAX_SUMS = 4  # That one element may enter.
MAX_CANDIDATES = 64
_SUMS = frozenset({"add", "add_any", "cumsum", "neg", "reduce_sum", "sub"})


def affine_nodes(outputs: Sequence[Node], variables: Sequence[Node]) -> set[Node]:
    """The nodes behind `outputs` that are affine in the variables, with known coefficients."""
    found = set(variables)
    for node in ancestors(outputs, is_leaf=lambda x: x.known):
        varying = [x for x in node.inputs if not x.known]
        if not varying or not found.issuperset(varying) or isinstance(node.aval, tuple):
            continue
        if node.op == "convert_element_type":
            keeps = node.dtype.kind in ("f", varying[0].dtype.kind)
        elif moved(node):
            keeps = all(x.known for x in steering(node))
        else:
            keeps = node.op in _SUMS or (node.op in ("dot_general", "mul") and len(varying) == 1)
        if keeps:
            found.add(node)
    return found


class Sum(NamedTuple):
    """A weighted sum of elements, which are numbered through all the variables in turn."""

    elements: tuple[int, ...]
    weights: tuple[float, ...]  # Whole numbers with no common factor, if it has such a multiple.

    @property
    def is_whole(self) -> bool:
        return all(isinstance(weight, int) for weight in self.weights)

    def __neg__(self) -> Sum:
        return Sum(self.elements, tuple(-weight for weight in self.weights))


def sums_in(form: Node, variables: Sequence[Node]) -> set[Sum]:
    """The elements of an affine form that join several of the variables', up to their scale."""
    ends = [0, *itertools.accumulate(x.size for x in variables)]
    (reach,) = reaches([form], variables)
    coupling = Coupling.of([reach], ends[-1])
    colours = np.arange(ends[-1]) if coupling is None else coupling.colours()

    def at(flat: np.ndarray) -> np.ndarray:
        parts = zip(variables, np.split(flat, ends[1:-1]), strict=True)
        env = {x: part.reshape(x.shape).astype(x.dtype) for x, part in parts}
        return np.ravel(fold(form, env, keep_wide=True)).astype(float)

    origin = at(np.zeros(ends[-1]))
    rises = np.stack([at(colours == c) - origin for c in range(colours.max() + 1)], axis=1)
    found = set()
    for rise, ids in zip(rises, table(reach) if reach else itertools.repeat(colours), strict=False):
        ids = np.sort(ids[(ids >= 0) & (rise[colours[ids]] != 0)])
        if len(ids) > 1:
            found.add(Sum(tuple(ids.tolist()), _scaled(rise[colours[ids]])))
    return found


def _scaled(weights: np.ndarray) -> tuple[float, ...]:
    for scaled in (weights, weights / np.abs(weights).min()):
        if np.all((np.abs(scaled - scaled.round()) < 1e-9) & (np.abs(np.log2(abs(scaled))) < 20)):
            whole = scaled.round().astype(int)
            return tuple((whole // np.gcd.reduce(whole)).tolist())
    return tuple(scaled.tolist())


def is_table(sums: Sequence[Sum]) -> bool:
    """Whether these are the row and column totals of complete two-way tables."""
    across: dict[int, list[int]] = {}
    for number, (elements, weights) in enumerate(sums):
        if len(set(weights)) != 1:
            return False
        for element in elements:
            across.setdefault(element, []).append(number)
    if any(len(pair) != 2 for pair in across.values()):
        return False
    crossing = [
        frozenset(sum(across[element]) - number for element in own.elements)
        for number, own in enumerate(sums)
    ]
    return all(
        len(others) == len(own.elements) and len({crossing[k] for k in others}) == 1
        for own, others in zip(sums, crossing, strict=True)
    )


def short_moves(
    sums: Sequence[Sum], count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Up to `count` changes that keep all the sums, as rows of elements and of their increments.

    Each begins at one element. While a sum is off, another of its elements makes up for it: the one
    that leaves the fewest sums off. That finds transfers in a sum and 2 by 2 swaps in a table.
    """
    from scipy.sparse import csr_array

    elements, changes = np.zeros((2, count, MAX_MOVED), np.int64)
    sums = [own for own in sums if own.is_whole]
    if not sums:
        return elements[:0], changes[:0]
    members, values = (np.concatenate(part) for part in zip(*sums, strict=True))
    lengths = np.array([len(own.elements) for own in sums])
    firsts = np.cumsum(lengths) - lengths
    columns = csr_array((values, members, [*firsts, len(members)])).tocsc()
    degrees = np.diff(columns.indptr)
    if degrees.max() > MAX_SUMS:
        return elements[:0], changes[:0]
    # For each element, the sums that it enters and its weights in them, padded with -1 and 0.
    enters = np.full((len(degrees), degrees.max()), -1)
    weights, filled = np.zeros_like(enters), np.arange(degrees.max()) < degrees[:, None]
    enters[filled], weights[filled] = columns.indices, columns.data

    def excess(moves: np.ndarray, step: int, rows: np.ndarray) -> np.ndarray:
        total = np.zeros(rows.shape, np.int64)
        for element, change in zip(elements[moves, :step].T, changes[moves, :step].T, strict=True):
            for row, weight in zip(enters[element].T, weights[element].T, strict=True):
                total += ((row == rows.T) * (change * weight)).T
        return total

    elements[:, 0], changes[:, 0] = np.resize(np.flatnonzero(degrees), count), 1
    going = np.arange(count)
    for step in range(1, MAX_MOVED + 1):
        touched = enters[elements[going, :step]].reshape(len(going), -1)
        off = excess(going, step, touched)
        going, touched, off = (x[off.any(axis=1)] for x in (going, touched, off))
        if not len(going) or step == MAX_MOVED:
            break
        each = np.arange(len(going))
        which = np.argmax((off != 0) * (1 + rng.random(off.shape)), axis=1)
        row, amount = touched[each, which][:, None], -off[each, which]
        width = min(2 * int(lengths.max()), MAX_CANDIDATES)
        places = firsts[row] + rng.integers(lengths[row], size=(len(going), width))
        options, scale = members[places], values[places]
        before = excess(going, step, enters[options])
        after = scale[..., None] * before + amount[:, None, None] * weights[options]
        score = np.count_nonzero(after, axis=2) - np.count_nonzero(before, axis=2)
        again = np.any(options[..., None] == elements[going, None, :step], axis=2)
        best = each, np.argmin(score + 2 * MAX_SUMS * again, axis=1)
        changes[going] *= scale[best][:, None]
        elements[going, step], changes[going, step] = options[best], amount
    changes //= np.maximum(np.gcd.reduce(changes, axis=1), 1)[:, None]
    return np.delete(elements, going, axis=0), np.delete(changes, going, axis=0)
