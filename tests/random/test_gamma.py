import jax
import numpy as np
from scipy import special, stats

from gibbs_jax import random
from gibbs_jax.random._gamma import _marsaglia_tsang
from tests.random.goodness_of_fit import (
    DRAWS,
    KEY,
    assert_density,
    assert_uniform,
    draw_rows,
    lattice_words,
)


def test_loggamma(dtype):
    shapes = [1e-30, 1e-6, 1e-3, 0.1, 0.5, 0.999, 1, 1.5, 7, 300, 1e5]
    shapes += [1e9, 1e14] if dtype == np.float64 else []
    for x, (a,) in zip(*draw_rows(random.loggamma, shapes, dtype), strict=True):
        assert_density(x, lambda t, a=a: a * t - np.exp(t), label=a)


def test_gamma_and_its_inverse(dtype):
    shapes = [0.2, 1, 2.5, 50, 1e4, 1e7 if dtype == np.float32 else 1e20]
    draws, rows = draw_rows(random.gamma, shapes, dtype)
    inverses, _ = draw_rows(random.inverse_gamma, shapes, dtype)
    np.testing.assert_allclose(draws * inverses, 1, rtol=2 * np.finfo(dtype).eps)
    for x, (a,) in zip(draws, rows.astype(float), strict=True):
        assert_uniform(stats.gamma.cdf(x, a) if a < 1e15 else stats.norm.cdf(x, a, a**0.5), a)


def test_accepted_proposals_have_the_exact_log_moments():
    attempt = jax.jit(_marsaglia_tsang, static_argnames="log")
    for a in (0.3, 1.0, 8.0):
        x = np.asarray(attempt(*lattice_words(), np.float64(a), log=True))
        x, variance = x[x < np.inf], special.polygamma(1, a)
        # Well below the standard error of as many random draws.
        assert abs(x.mean() - special.digamma(a)) < 1e-4 * variance**0.5
        assert abs(x.var() / variance - 1) < 3e-4


def test_beta(dtype):
    rows = [(1e-4, 1e-3), (1e-3, 5), (0.5, 0.5), (1, 1), (2, 7), (1e4, 1e4), (1e9, 2), (0.3, 1e20)]
    (log_x, log_rest), rows = draw_rows(random.logbeta, rows, dtype)
    np.testing.assert_allclose(np.logaddexp(log_x, log_rest), 0, atol=4 * np.finfo(dtype).eps)
    for logit, (a, b) in zip(log_x - log_rest, rows, strict=True):
        assert_density(
            logit, lambda t, a=a, b=b: -a * np.logaddexp(0, -t) - b * np.logaddexp(0, t), label=a
        )
    np.testing.assert_allclose(draw_rows(random.beta, rows, dtype)[0], np.exp(log_x), atol=1e-6)


def test_dirichlet(dtype):
    alpha = np.array([[0.01, 0.01, 0.01], [0.7, 3, 20]])
    x = np.asarray(random.dirichlet(KEY, alpha, (DRAWS, 2)), float)
    np.testing.assert_allclose(x.sum(axis=-1), 1, atol=4 * np.finfo(dtype).eps)
    assert stats.binomtest(np.sum(x[:, 0].max(axis=-1) > 0.99), DRAWS, 0.9125).pvalue > 1e-5
    # The stick-breaking fractions are independent betas.
    first = stats.beta.cdf(x[:, 1, 0], 0.7, 23)
    second = stats.beta.cdf(x[:, 1, 1] / x[:, 1, 1:].sum(axis=-1), 3, 20)
    assert_uniform(np.stack([first, second], axis=-1).ravel())
    assert np.all(np.isfinite(random.logdirichlet(KEY, alpha * 1e-6, (DRAWS, 2))))
