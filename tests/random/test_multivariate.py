import jax
import numpy as np
import pytest
from monte_carlo import assert_mean, assert_moments
from scipy import stats

from gibbs_jax import random
from tests.random.goodness_of_fit import DRAWS, KEY, assert_uniform

MATRIX = np.array([[2.0, -1.2, 0.3], [-1.2, 1.0, 0.1], [0.3, 0.1, 4.0]])
MATRICES = np.stack([MATRIX, 100 * MATRIX[::-1, ::-1]])


def test_normal_vectors(dtype):
    mean = np.array([1.0, -2.0, 3.0])
    draw = jax.jit(random.multivariate_normal_precision, static_argnums=3)
    x = np.asarray(draw(KEY, mean, MATRICES, (DRAWS, 2)))
    assert x.dtype == dtype
    white = np.einsum("nbi,bij->nbj", x - mean, np.linalg.cholesky(MATRICES)).reshape(DRAWS, 6)
    assert_uniform(stats.norm.cdf(white.ravel()))
    assert_mean((white[:, :, None] * white[:, None])[None], np.eye(6))


@pytest.mark.parametrize("given", ["scale", "rate"])
def test_wishart(dtype, given):
    df, matrices = np.array([2.1, 30]), MATRICES if given == "scale" else np.linalg.inv(MATRICES)
    x = jax.jit(lambda m: random.wishart(KEY, df, shape=(DRAWS, 2), **{given: m}))(matrices)
    assert x.dtype == dtype
    x = np.asarray(x, float)
    np.testing.assert_array_equal(x, x.mT)
    v = np.array([1.0, 2.0, -0.5])
    for draws, n, scale in zip(x.swapaxes(0, 1), df, MATRICES, strict=True):
        assert_moments(draws[None], n * scale, np.sqrt(stats.wishart(n, scale).var()))
        assert_uniform(stats.chi2.cdf(draws @ v @ v / (v @ scale @ v), n))


def test_invalid_parameters_give_nan():
    assert np.all(np.isnan(random.multivariate_normal_precision(KEY, np.zeros(3), -MATRIX)))
    draws = jax.jit(random.wishart)(KEY, np.array([2.0, 5.0]), np.stack([MATRIX, -MATRIX]))
    assert np.all(np.isnan(draws))


def test_bad_shapes_are_named():
    with pytest.raises(ValueError, match="last axis of mean"):
        random.multivariate_normal_precision(KEY, np.zeros(2), MATRIX)
    with pytest.raises(ValueError, match="square"):
        random.wishart(KEY, 5, np.ones(3))
    with pytest.raises(ValueError, match="either scale"):
        random.wishart(KEY, 5, MATRIX, rate=MATRIX)
