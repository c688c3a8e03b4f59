"""Assertions whose tolerances come from the Monte Carlo error of the draws."""

import numpy as np

BATCHES = 64


def mean_and_error(values):
    """The mean of draws shaped (chain, draw, ...) and its standard error by batch means."""
    values = np.asarray(values, float)
    chains, draws, *shape = values.shape
    per_chain = max(1, BATCHES // chains)
    batches = values[:, : draws - draws % per_chain].reshape(chains * per_chain, -1, *shape)
    means = batches.mean(axis=1)
    return means.mean(axis=0), means.std(axis=0, ddof=1) / np.sqrt(len(means))


def assert_mean(values, expected, *, known_to=0.0, max_z=4.5, label=""):
    """`known_to` is the standard error, or the rounding, of `expected` itself."""
    mean, error = mean_and_error(values)
    limit = max_z * np.hypot(error, known_to)
    assert np.all(np.abs(mean - expected) <= limit), (
        f"{label}: got {mean}, expected {expected} within {limit}"
    )


def assert_moments(values, mean, sd, *, known_to=0.0, label=""):
    """Check location and spread, and that the draws are precise enough for that to mean much."""
    mean, sd = np.asarray(mean), np.asarray(sd)
    assert np.all(mean_and_error(values)[1] <= 0.1 * sd), f"{label}: too few effective draws"
    assert_mean(values, mean, known_to=known_to, label=f"mean of {label}")
    squares = (np.asarray(values) - mean) ** 2
    assert_mean(squares, sd**2, known_to=2 * sd * known_to, label=f"variance of {label}")
