import jax
import numpy as np
import pytest
from scipy import special

from gibbs_jax.engine import graph
from gibbs_jax.engine.special import lgamma

POSITIVE = np.concatenate([np.geomspace(1e-30, 1e30, 601), np.linspace(0.01, 20, 2000)])
POINTS = np.concatenate([POSITIVE, -np.geomspace(1e-9, 0.9, 20), -np.arange(50) - 0.37])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_value_and_slope_match_scipy(dtype):
    x, eps = POINTS.astype(dtype), np.finfo(dtype).eps
    value, slope = jax.jit(jax.vmap(jax.value_and_grad(lgamma)))(x)
    assert value.dtype == slope.dtype == dtype
    # The terms that cancel for small x are near 25, and each is rounded.
    tolerance = {"rtol": 8 * eps, "atol": 50 * eps}
    np.testing.assert_allclose(value, special.gammaln(x.astype(float)), **tolerance)
    np.testing.assert_allclose(slope, special.digamma(x.astype(float)), **tolerance)


def test_curvature_matches_scipy():
    curvature = jax.jit(jax.vmap(jax.hessian(lgamma)))(POSITIVE)
    np.testing.assert_allclose(curvature, special.polygamma(1, POSITIVE), rtol=1e-12)


def test_poles_and_nan():
    x = np.array([0.0, -0.0, -1, -7, np.inf, -np.inf, np.nan])
    np.testing.assert_array_equal(lgamma(x), [*[np.inf] * 6, np.nan])


def test_graphs_evaluate_it_without_a_call_out():
    x = graph.variable(POSITIVE)
    node = graph.trace(jax.lax.lgamma, x)
    slope = jax.jit(jax.grad(lambda value: graph.evaluate(node, {x: value}).sum()))
    assert "custom_call" not in slope.lower(POSITIVE).as_text()
    np.testing.assert_allclose(slope(POSITIVE), special.digamma(POSITIVE), rtol=1e-14, atol=1e-14)
