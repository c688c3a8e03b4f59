"""Tied discrete sites have their exact law, or come with a warning."""

import itertools
import warnings

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from derive.constrained_models import CONSTRAINED, require
from hypothesis import given, settings
from hypothesis import strategies as st
from monte_carlo import assert_mean, assert_moments
from numpyro import sample
from scipy import special, stats

import gibbs_jax as gj
from gibbs_jax.analysis import lattice
from gibbs_jax.rules.ties import Ties


def draws_of(model, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("error", gj.ConvergenceWarning)
        return gj.sample(0, model, progress=False, **options).draws


def coins(*shape):
    return sample("x", dist.Bernoulli(0.4).expand(shape))


def margins(x):
    require("rows", x.sum(1) == 2)
    require("columns", x.sum(0) == 2)


def three_way(x):
    for axis in range(3):
        require(f"margin {axis}", x.sum(axis) == 1)


HOLES = np.where(np.eye(20), 0, 0.5)
# Each model, and whether a chain may be cut off from some of its states.
VERDICTS = {
    "sum": (lambda: require("c", coins(40).sum() == 9), False),
    "sum of floats": (lambda: require("c", np.full(40, 0.5) @ coins(40) == 4.5), False),
    "two limits": (lambda: require("c", ((s := coins(40).sum()) > 8) & (s < 10)), False),
    "one limit": (lambda: require("c", coins(40).sum() <= 9), False),
    "a budget": (lambda: require("c", np.sqrt(np.arange(40)) @ coins(40) <= 30), False),
    "observed": (lambda: sample("y", dist.Delta(coins(3, 40).sum(1)), obs=np.full(3, 9)), False),
    "margins": (lambda: margins(coins(20, 20)), False),
    "margins with holes": (lambda: margins(sample("x", dist.Bernoulli(HOLES))), True),
    "three-way margins": (lambda: three_way(coins(4, 4, 4)), True),
    "weighted sum": (lambda: require("c", np.arange(3, 43) @ coins(40) == 99), True),
    "either end": (lambda: require("c", ((s := coins(40).sum()) < 5) | (s > 35)), True),
    "far from the middle": (lambda: require("c", jnp.abs(coins(40).sum() - 20) > 15), True),
    "all alike": (lambda: require("c", (x := coins(40))[1:] == x[0]), True),
    "looked up": (lambda: require("c", jnp.eye(2, dtype=bool)[(x := coins(40))[1:], x[0]]), True),
    **{
        name: (CONSTRAINED[name](np.random.default_rng(0)), False)
        for name in ("jolly_seber", "open_population", "multi_state", "margins_of_a_table")
    },
}


@pytest.mark.parametrize("name", VERDICTS)
def test_doubt_falls_on_constraints_that_may_split_the_states(name):
    model, doubtful = VERDICTS[name]
    read = gj.derive(model).reading
    assert Ties([s for s in read.sites if s.kind == "integer"], read.terms).doubtful == doubtful


@settings(max_examples=25)
@given(st.integers(0, 1000))
def test_short_moves_keep_every_sum(seed):
    rng = np.random.default_rng(seed)
    matrix = rng.integers(-3, 4, (3, 12)) * (rng.random((3, 12)) < 0.6)
    rows = [(np.flatnonzero(row), row[row != 0]) for row in matrix if row.any()]
    elements, changes = lattice.short_moves(
        [lattice.Sum(tuple(at), tuple(w.tolist())) for at, w in rows], 50, rng
    )
    assert changes.any() and not np.sum(matrix[:, elements] * changes, axis=2).any()


@pytest.mark.slow
def test_many_coins_with_a_known_sum():
    odds = np.exp(np.linspace(-2, 2, 30))

    def ways(odds, heads):
        return np.poly(-odds)[heads]

    chance = np.array([x * ways(np.delete(odds, i), 7) for i, x in enumerate(odds)]) / ways(odds, 8)
    x = draws_of(lambda: require("c", sample("x", dist.Bernoulli(odds / (1 + odds))).sum() == 8))
    assert_mean(x["x"], chance)
    assert_mean(x["x"][..., -2:].prod(-1), odds[-2:].prod() * ways(odds[:-2], 6) / ways(odds, 8))


@pytest.mark.slow
def test_counts_of_several_sites_with_known_totals():
    totals = np.array([1, 7, 300, 20_000])

    def model():
        a, b = sample("a", dist.Poisson(0.3 * totals)), sample("b", dist.Poisson(0.9 * totals))
        require("c", a + b == totals)

    law = stats.binom(totals, 0.25)
    assert_moments(draws_of(model)["a"], law.mean(), law.std())


@pytest.mark.slow
def test_a_table_with_fixed_margins_is_hypergeometric():
    rows, columns = np.array([10, 25, 5]), np.array([4, 16, 12, 8])

    def model():
        x = sample("x", dist.Poisson(3.0).expand([3, 4]))
        require("c", (x.sum(1) == rows).all() & (x.sum(0) == columns).all())

    law = stats.hypergeom(40, rows[:, None], columns)
    assert_moments(draws_of(model, num_samples=2000)["x"], law.mean(), law.std())


@pytest.mark.slow
def test_small_clusters_are_enumerated_whatever_ties_them():
    logits = np.random.default_rng(0).normal(size=(5, 4, 3))

    def model():
        x = sample("x", dist.Categorical(logits=logits))
        require("c", (x**2).sum(1) == 4)

    states = np.array([x for x in itertools.product(range(3), repeat=4) if np.dot(x, x) == 4])
    weights = special.softmax(logits[:, np.arange(4), states].sum(-1), axis=1)
    mean = weights @ states
    assert_moments(draws_of(model)["x"], mean, np.sqrt(weights @ states**2 - mean**2))


@pytest.mark.slow
def test_a_space_that_may_be_split_is_warned_of():
    with pytest.warns(gj.ConvergenceWarning, match="'x': a hard constraint"):
        gj.sample(0, VERDICTS["either end"][0], num_chains=1, progress=False)


@pytest.mark.slow
def test_sites_that_probabilities_of_zero_freeze_are_warned_of():
    def model():
        copies = sample("copies", dist.Bernoulli(1.0 * coins()).expand([40]))
        sample("y", dist.Normal(copies, 10), obs=np.zeros(40))

    with pytest.warns(gj.ConvergenceWarning, match="'copies': a hard constraint"):
        gj.sample(0, model, num_chains=1, progress=False)
