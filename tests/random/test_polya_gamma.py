import jax
import numpy as np
from monte_carlo import assert_moments
from scipy import stats

from gibbs_jax import random
from gibbs_jax.random._polya_gamma import _attempt
from tests.random.goodness_of_fit import DRAWS, KEY, assert_density, draw_rows, lattice_words


def moments(b, c):
    """The mean and sd, from the definition as a weighted sum of gammas."""
    terms = 1_000_000
    weights = 1 / (2 * np.pi**2 * (np.arange(terms) + 0.5) ** 2 + c**2 / 2)
    return b * (weights.sum() + 1 / (2 * np.pi**2 * terms)), np.sqrt(b * np.sum(weights**2))


def test_unit_shape_has_the_right_density(dtype):
    def unit(key, c, shape):
        return random.polya_gamma(key, 1, c, shape)

    tilts = [0, 1e-20, -0.5, 2.09, 2.11, -5, 40, 1e4, 1e6]
    for x, (c,) in zip(*draw_rows(unit, tilts, dtype), strict=True):

        def log_density(t, c=c):
            x, n = np.exp(np.minimum(t, 2)), np.arange(30)[:, None, None]
            series = np.sum((-1) ** n * (2 * n + 1) * np.exp(-n * (n + 1) / (2 * x)), axis=0)
            return np.where(t < 2, np.log(series) - t / 2 - 1 / (8 * x) - c * c * x / 2, -np.inf)

        assert_density(np.log(x), log_density, label=c)


def test_accepted_proposals_have_the_exact_moments():
    for c in (0.0, 2.0, 2.2, 7.0):
        x = np.asarray(jax.jit(_attempt)(*lattice_words(), np.float64(c)))
        x = x[x < np.inf]
        # Leaving out the series, a 0.1% change to the density, must fail this.
        np.testing.assert_allclose(x.mean(), moments(1, c)[0], rtol=5e-5)
        np.testing.assert_allclose(x.std(), moments(1, c)[1], rtol=2e-4)


def test_sums_follow_each_elements_own_parameters(dtype):
    b, c = np.array([0, 1, 2, 0, 7, 20]), np.array([1, 0, -3, 0, 1, 10])
    x = np.asarray(jax.jit(random.polya_gamma, static_argnums=3)(KEY, b, c, (DRAWS, 6)))
    assert x.dtype == dtype
    assert np.all(x[:, b == 0] == 0)
    assert_moments(x[None, :, b > 0], *np.transpose([moments(*row) for row in np.c_[b, c][b > 0]]))
    assert np.abs(np.corrcoef(x[:, b > 0].T) - np.eye(4)).max() < 5 / np.sqrt(DRAWS)


def test_one_sum_may_span_many_batches():
    x = jax.vmap(lambda key: random.polya_gamma(key, 500, 1.0))(random.split(KEY, 1000))
    assert stats.kstest(x, stats.norm(*moments(500, 1.0)).cdf).pvalue > 1e-4
