import jax
import jax.numpy as jnp
import numpy as np
import pytest
from monte_carlo import assert_mean, assert_moments
from scipy import special, stats

import gibbs_jax as gj
from gibbs_jax.steps import albert_chib, polya_gamma

KEY = jax.random.key(0)
X = np.stack([np.ones(6), [-1, 0, 0.5, 1, 2, 3]], axis=1)
BINARY = np.array([0, 1, 0, 1, 1, 1])


def assert_regression_is_right(augment, log_likelihood):
    """Two coefficients with standard normal priors, against quadrature."""

    def sweep(key, beta):
        augment_key, key = gj.random.split(key)
        weight, target = augment(augment_key, X @ beta)
        covariance = jnp.linalg.inv(jnp.eye(2) + X.T * weight @ X)
        noise = jnp.linalg.cholesky(covariance) @ gj.random.normal(key, (2,))
        return covariance @ X.T @ (weight * target) + noise

    draws, _ = gj.run(KEY, sweep, np.zeros(2), 20_000, num_chains=1)
    grid = np.mgrid[-6:6:0.05, -6:6:0.05].reshape(2, -1).T
    mass = special.softmax(log_likelihood(grid @ X.T).sum(1) - (grid**2).sum(1) / 2)
    mean = mass @ grid
    assert_moments(draws, mean, np.sqrt(mass @ (grid - mean) ** 2))
    assert_mean((draws - mean).prod(-1), mass @ (grid - mean).prod(-1))


def test_probit_regression():
    assert_regression_is_right(
        lambda key, predictor: albert_chib(key, predictor, BINARY),
        lambda predictor: special.log_ndtr((2 * BINARY - 1) * predictor),
    )


@pytest.mark.parametrize(
    ("successes", "trials"), [(BINARY, 1), ([1, 0, 2, 0, 7, 1], [4, 0, 3, 1, 9, 1])]
)
def test_logistic_regression(successes, trials):
    assert_regression_is_right(
        lambda key, predictor: polya_gamma(key, predictor, successes, trials),
        lambda predictor: stats.binom.logpmf(successes, trials, special.expit(predictor)),
    )


def test_a_surprising_outcome_gets_a_target_of_its_own_sign():
    _, target = jax.jit(albert_chib)(KEY, np.full(5000, -40.0), True)
    exact = stats.truncnorm(40, np.inf, loc=-40)
    assert target.min() > 0
    assert_moments(target[None], exact.mean(), exact.std())


@pytest.mark.parametrize(
    ("augment", "data", "message"),
    [
        (albert_chib, ([1, -1],), r"y\[1\] is -1, but it must be 0 or 1"),
        (polya_gamma, ([1, 3], 2), r"successes\[1\] is 3"),
        (polya_gamma, (1, 2.5), "trials is 2.5"),
    ],
)
def test_bad_data_are_explained(augment, data, message):
    with pytest.raises(ValueError, match=message):
        augment(KEY, np.zeros(2), *data)
