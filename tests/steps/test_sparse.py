"""Sparse and low-rank factors against NumPy's dense algebra, on random patterns."""

import jax
import numpy as np
import pytest

from gibbs_jax.analysis.coupling import Coupling
from gibbs_jax.steps.gaussian import Dense, LowRank
from gibbs_jax.steps.sparse import Ordering, Sparse


def edges_of(kind, rng):
    if kind == "forest":
        child = np.arange(5, 120)
        return 123, np.c_[rng.integers(child), child]  # The last three have no edge.
    if kind == "grid":
        cell = np.arange(144).reshape(12, 12)
        pairs = [np.c_[a[:-1].ravel(), a[1:].ravel()] for a in (cell, cell.T)]
        return 144, np.concatenate(pairs)
    pairs = np.unique(np.sort(rng.integers(60, size=(110, 2))), axis=0)
    return 60, pairs[pairs[:, 0] < pairs[:, 1]]


def assert_factor(factor, matrix, v):
    lower, both, half = factor(v)
    np.testing.assert_allclose(both, np.linalg.solve(matrix, v), atol=1e-10)
    np.testing.assert_allclose(np.sum(lower**2), np.sum(v * both))
    np.testing.assert_allclose(2 * half, np.linalg.slogdet(matrix)[1])


def solved(factor, v):
    return factor.lower(v), factor.upper(factor.lower(v)), factor.half_log_determinant()


@pytest.mark.parametrize(("kind", "columns"), [("forest", ()), ("grid", (2,)), ("random", ())])
def test_a_sparse_factor_read_from_colours_solves_the_system(kind, columns):
    rng = np.random.default_rng(0)
    size, edges = edges_of(kind, rng)
    matrix = np.zeros((size, size))
    matrix[*edges.T] = matrix[*edges.T[::-1]] = rng.normal(size=len(edges))
    matrix += np.diag(np.abs(matrix).sum(axis=0) + 0.1)
    ordering = Ordering.of(size, *edges.T, most=size)
    matrix = matrix[np.ix_(ordering.order, ordering.order)]
    colours = Coupling(size, ordering.early, ordering.late).colours_to_read()
    rows = np.eye(colours.max() + 1)[:, colours] @ matrix
    read = rows[colours, np.arange(size)], rows[colours[ordering.late], ordering.early]
    factor = jax.jit(lambda v: solved(Sparse.of(ordering, *map(jax.numpy.asarray, read)), v))
    assert_factor(factor, matrix, rng.normal(size=(size, *columns)))


def test_an_entangled_graph_is_refused():
    assert Ordering.of(200, *np.triu_indices(200, 1), most=100) is None


@pytest.mark.parametrize("rank", [1, 3])
def test_a_low_rank_update(rank):
    rng = np.random.default_rng(rank)
    root, columns = rng.normal(size=(2, 9, 9))
    matrix, columns = root @ root.T + np.eye(9), 10 * columns[:, :rank]
    factor = jax.jit(lambda v: solved(LowRank.of(Dense.of(matrix), columns), v))
    assert_factor(factor, matrix + columns @ columns.T, rng.normal(size=9))
