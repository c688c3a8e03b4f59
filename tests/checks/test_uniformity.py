"""The simultaneous bands and the ranks, with no sampler involved."""

from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import signal, stats

from gibbs_jax.checks.ranks import autocorrelation_time, coverage, simultaneous_band
from gibbs_jax.diagnostics.mixing import pooled_ranks


def outside(band, ranks):
    counts = band.counts(ranks)
    return ((counts < band.lower) | (counts > band.upper)).any(axis=1)


def test_coverage_equals_a_count_of_all_outcomes():
    band = simultaneous_band(6, 4, 0.3)
    outcomes = np.array(list(product(range(4), repeat=6))).T
    assert 0.7 <= coverage(band) < 1
    assert coverage(band) == pytest.approx(1 - outside(band, outcomes).mean(), abs=1e-12)


@pytest.mark.parametrize(("size", "levels", "rate"), [(200, 101, 0.05), (500, 401, 0.01)])
def test_uniform_ranks_leave_the_band_at_the_stated_rate(size, levels, rate):
    band, trials = simultaneous_band(size, levels, rate), 20_000
    share = outside(band, np.random.default_rng(0).integers(levels, size=(trials, size)).T).mean()
    assert abs(share - rate) < 4 * np.sqrt(rate / trials)


@settings(max_examples=15)
@given(st.integers(100, 1500), st.integers(101, 300), st.floats(1e-8, 0.1))
def test_the_band_is_tight_and_agrees_with_the_scores(size, levels, rate):
    band = simultaneous_band(size, levels, rate)
    assert 0.8 * rate < 1 - coverage(band) <= rate
    assert (np.abs(band.z_scores(np.stack([band.lower, band.upper]))) <= band.limit).all()
    assert (band.z_scores(band.lower - 1)[band.lower > 0] < -band.limit).all()
    assert (band.z_scores(band.upper + 1)[band.upper < size] > band.limit).all()


@given(st.lists(st.integers(0, 3), min_size=1, max_size=30))
def test_ranks_put_the_values_in_order(values):
    ranks = pooled_ranks(np.random.default_rng(0), np.array(values))
    assert sorted(ranks) == list(range(len(values)))
    assert [values[i] for i in np.argsort(ranks)] == sorted(values)


@pytest.mark.parametrize("chance", [0, 0.1, 0.5])
def test_ties_are_broken_evenly(chance):
    rng = np.random.default_rng(0)
    ranks = pooled_ranks(rng, rng.random((20_000, 21)) < chance)
    assert stats.chisquare(np.bincount(ranks[:, 0])).pvalue > 1e-4


@pytest.mark.parametrize("correlation", [0, 0.2])
def test_autocorrelation_time_is_that_of_an_autoregression(correlation):
    noise = np.random.default_rng(0).normal(size=(4000, 2, 400))
    times = autocorrelation_time(signal.lfilter([1], [1, -correlation], noise))
    error = times.std() / np.sqrt(len(times))
    assert abs(times.mean() - (1 + correlation) / (1 - correlation)) < 4 * error
