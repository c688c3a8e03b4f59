import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gibbs_jax.steps.banded import banded_cholesky, solve_lower, solve_upper


def lower(bands):
    return sum(jnp.diag(band[k:], -k) for k, band in enumerate(bands[: bands.shape[1]]))


def banded_results(bands, rhs):
    factor = banded_cholesky(bands)
    return lower(factor), solve_lower(factor, rhs), solve_upper(factor, rhs)


def dense_results(bands, rhs):
    factor = jnp.linalg.cholesky(lower(bands) + jnp.tril(lower(bands), -1).T)
    return factor, jnp.linalg.solve(factor, rhs), jnp.linalg.solve(factor.T, rhs)


def problem(bandwidth, shape):
    rng = np.random.default_rng(bandwidth)
    bands = rng.uniform(-1, 1, (bandwidth + 1, shape[0]))
    bands[0] += 2 * bandwidth + 1.5
    for k in range(bandwidth + 1):
        bands[k, :k] = np.nan
    return bands, rng.normal(size=shape)


@pytest.mark.parametrize(
    ("bandwidth", "shape"), [(0, (4,)), (1, (9,)), (2, (9, 3)), (5, (9,)), (3, (2, 1)), (1, (1,))]
)
def test_agrees_with_dense_algebra(bandwidth, shape):
    inputs = problem(bandwidth, shape)
    results, expected = jax.jit(banded_results)(*inputs), jax.jit(dense_results)(*inputs)
    for result, exact in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, exact, atol=1e-13)


def test_gradient_agrees_with_dense_algebra():
    def gradient(results):
        def total(*inputs):
            return sum(jnp.sin(result).sum() for result in results(*inputs))

        return jax.jit(jax.grad(total, (0, 1)))(*problem(2, (7,)))

    for result, exact in zip(gradient(banded_results), gradient(dense_results), strict=True):
        np.testing.assert_allclose(result, exact, atol=1e-13, equal_nan=False)


def test_an_indefinite_matrix_gives_nan():
    assert np.isnan(jax.jit(banded_cholesky)(np.array([[1.0, 1.0], [0.0, 2.0]]))).any()
