"""Distribution tests that need nothing but an unnormalised log density."""

import functools

import jax
import numpy as np
from scipy import stats

KEY = jax.random.key(0)
DRAWS = 40_000
LEVEL = 1e-6
EDGES = np.array([0, 0.0005, 0.005, *np.linspace(0.05, 0.95, 19), 0.995, 0.9995, 1])


def draw_rows(variate, rows, dtype):
    """Draws shaped (row, draw) from one call, and the rows of parameters as it saw them."""
    rows = np.array(rows, dtype).reshape(len(rows), -1)
    draws = variate(KEY, *rows.T[..., None], shape=(len(rows), DRAWS))
    assert all(leaf.dtype == dtype for leaf in jax.tree.leaves(draws))
    return np.asarray(draws, float), rows.astype(np.longdouble)


def assert_counts(counts, probabilities, label=""):
    p_value = stats.chisquare(counts, np.sum(counts) * probabilities).pvalue
    assert p_value > LEVEL, f"{label}: counts {counts} have p = {p_value}"


def assert_uniform(u, label=""):
    """Check the body, both tails, and that neighbours are uncorrelated."""
    assert np.all((u >= 0) & (u <= 1)), label
    assert_counts(np.histogram(u, EDGES)[0], np.diff(EDGES), label)
    assert abs(np.corrcoef(u[1:], u[:-1])[0, 1]) < 5 / np.sqrt(len(u)), label


def assert_density(x, log_density, low=-np.inf, high=np.inf, label=""):
    """Integrate the density between knots that span the draws, and far past them."""
    assert np.all(np.isfinite(x)), label
    body = np.quantile(x, np.linspace(0, 1, 1001))
    steps = np.ptp(x) * np.geomspace(1e-7, 30, 300)
    knots = np.concatenate(
        [body, np.linspace(body[0], body[-1], 1000), body[0] - steps, body[-1] + steps]
    )
    knots = np.unique(np.clip(knots, low, high).astype(float))
    nodes, weights = np.polynomial.legendre.leggauss(4)
    points = knots[:-1, None] + np.diff(knots)[:, None] * (nodes + 1) / 2
    with np.errstate(all="ignore"):
        logs = np.nan_to_num(log_density(points.astype(np.longdouble)), nan=-np.inf)
        masses = np.exp(logs - logs.max()) @ weights * np.diff(knots)
    cumulative = np.concatenate([[0], np.cumsum(masses)]).astype(float)
    assert_uniform(np.interp(x, knots, cumulative / cumulative[-1]), label)


@functools.cache
def lattice_words(count=3_524_578, step=2_178_309):
    """Two sets of random words that cover the unit square evenly, as a Fibonacci lattice.

    Averages over them are far more accurate than Monte Carlo ones, and so expose small biases.
    """
    index = np.arange(count)
    columns = ((values + 0.5) / count * 2**32 for values in (index, index * step % count))
    return [(column.astype(np.uint32), np.zeros(count, np.uint32)) for column in columns]
