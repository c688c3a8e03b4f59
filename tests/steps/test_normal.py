import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from monte_carlo import assert_mean, assert_moments

import gibbs_jax as gj
from gibbs_jax.steps import normal_mean, normal_variance

KEY = jax.random.key(0)
Y = np.array([1.2, 1.4, -0.5, 0.3, 0.9, 2.3, 1.0, 0.1, 1.3, 1.9])


@pytest.mark.parametrize("offset", [0.0, 1e8])
def test_normal_model_matches_quadrature(offset):
    def update_sig2(key, state):
        return state | {"sig2": normal_variance(key, Y + offset, state["mu"], 1, 1)}

    def update_mu(key, state):
        return state | {"mu": normal_mean(key, Y + offset, state["sig2"], offset, 1)}

    sweep = gj.compose(update_sig2, update_mu)
    draws, _ = gj.run(KEY, sweep, {"mu": offset, "sig2": 1.0}, 100_000, num_chains=1)
    assert_moments(draws["mu"] - offset, 0.90775, 0.29062)
    assert_moments(draws["sig2"], 0.92613, 0.49283)


@settings(max_examples=8)
@given(
    st.sampled_from([0, -1, (0, 2), None]),
    st.sampled_from([(), (4,), (3, 1), (2, 1, 4), (2, 3, 4)]),
)
def test_any_shapes_follow_the_formulas(axis, shape):
    rng = np.random.default_rng(1)
    y, where = rng.normal(size=(2, 3, 4)), rng.random((2, 3, 4)) < 0.7
    other, holes = rng.uniform(0.5, 2, shape), np.where(where, y, np.nan)
    precision = 1 / 3 + (where / other).sum(axis)
    mean = (2 / 3 + (where * y / other).sum(axis)) / precision
    rate = 3 + (where * (y - other) ** 2).sum(axis) / 2

    @jax.jit
    def draws(holes, concentration):
        return (
            normal_mean(KEY, holes, other, 2, 3, axis=axis, where=where),
            normal_variance(KEY, holes, other, 2, 3, axis=axis, where=where),
            gj.random.normal(KEY, mean.shape),
            gj.random.gamma(KEY, concentration),
        )

    mu, variance, normal, gamma = draws(holes, 2 + where.sum(axis) / 2)
    np.testing.assert_allclose(mu, mean + normal / precision**0.5, rtol=1e-10, equal_nan=False)
    np.testing.assert_allclose(variance, rate / gamma, rtol=1e-10, equal_nan=False)


def test_columns_get_independent_float32_draws():
    y = np.tile(Y[:, None], 20_000).astype(np.float32)
    mu = jax.jit(lambda y: normal_mean(KEY, y, 10.0, 0, np.inf))(y)
    assert mu.dtype == np.float32
    assert_moments(mu[None], Y.mean(), 1)
    assert_mean(np.diff(mu)[None] ** 2, 2)


@pytest.mark.parametrize(
    ("update", "arguments", "message"),
    [
        (normal_mean, ([], 1, 0, 1), "y is empty"),
        (normal_mean, ([1, np.nan], 1, 0, 1), r"y\[1\] is nan, but data must be finite"),
        (normal_mean, (Y, 0, 0, 1), "variance is 0, but it must be positive"),
        (normal_mean, (Y, 1, 0, -1), "prior_variance is -1"),
        (normal_mean, (Y, np.ones((10, 1)), 0, 1), "does not broadcast"),
        (normal_mean, (Y, 1, np.zeros(3), 1), "prior_mean has shape"),
        (normal_variance, ([np.inf], 0, 1, 1), r"y\[0\] is inf"),
        (normal_variance, (Y, 0, 1, 0), "prior_rate is 0"),
    ],
)
def test_bad_concrete_input_is_explained_even_under_jit(update, arguments, message):
    with pytest.raises(ValueError, match=message):
        jax.jit(lambda key: update(key, *arguments))(KEY)


def test_a_bad_traced_variance_gives_nan():
    assert np.isnan(jax.jit(normal_mean)(KEY, Y, 1.0, 0.0, -1.0))
