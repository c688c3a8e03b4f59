import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special

from gibbs_jax import random
from gibbs_jax.random._log_concave import _attempt, _Exponential, _side
from tests.random.goodness_of_fit import DRAWS, KEY, assert_density, draw_rows, lattice_words

INF = np.inf


def test_truncated_normal(dtype):
    rows = [(-INF, INF), (0, INF), (-INF, -1), (-2, 0.5), (-9, INF), (1, 1.3), (-0.1, 0.14)]
    rows += [(4.99, INF), (4.9, 5.2), (5.01, INF), (5.5, 1e6), (-INF, -10), (40, INF), (-6.3, -6)]
    rows += [(1e-20, 2e-20), (-1e-30, 1e-30), (3, 3.01), (-1e30, 1e30)]
    rows += [(1e5, INF), (-420, -20), (2, 2 + 1e-10)] if dtype == np.float64 else []
    for x, (low, high) in zip(*draw_rows(random.truncated_normal, rows, dtype), strict=True):
        assert np.all((x > low) & (x < high))
        assert_density(x, lambda x: -x * x / 2, low, high, label=(low, high))


@pytest.mark.parametrize("sign", [1, -1])
def test_a_literal_infinite_bound_gives_the_same_draws(sign):
    finite = np.array([-INF, -3, 0, 0.5, 8, INF, np.nan])
    literal, array = (
        random.truncated_normal(KEY, *[sign * finite, end][::sign])
        for end in (sign * INF, np.array(sign * INF))
    )
    np.testing.assert_allclose(literal, array, rtol=1e-14)


def test_an_interval_of_one_point_gives_that_point(dtype):
    points = np.array([0.0, 0.25, 0.5], dtype)
    np.testing.assert_array_equal(random.truncated_normal(KEY, points, points), points)
    inner = points[1:]
    np.testing.assert_array_equal(random.truncated_gamma(KEY, 2, 1, inner, inner), inner)


def test_truncated_gamma(dtype):
    rows = [(2, 3, 0, INF), (1e-3, 1, 0, INF), (1e-20, 1e-20, 0, 5), (1e5, 1e5, 0, INF)]
    rows += [(3, 1, 200, INF), (300, 1, 0, 1e-3), (5, 1, 4, 6), (5, 1, 5, 9), (2, 1, 1, 1.0001)]
    rows += [(0, 1, 1e-3, INF), (0, 1e-30, 1e-30, INF), (-0.5, 2, 0.1, INF), (-40, 1e-9, 3, 4)]
    rows += [(2, 0, 0, 7), (0, 0, 1e-5, 1e5), (-1.5, 0, 2, INF), (-1e-3, 0, 1, INF)]
    rows += [(0.5, 1e30, 0, 1), (1e-3, 1e-30, 1e-10, INF)]
    rows += [(1e13, 1, 0, INF), (0, 1e-300, 1e-300, INF)] if dtype == np.float64 else []
    draws, rows = draw_rows(random.log_truncated_gamma, rows, dtype)
    for x, (a, rate, low, high) in zip(draws, rows, strict=True):
        assert_density(
            x,
            lambda t, a=a, rate=rate: a * t - (rate * np.exp(t) if rate else 0),
            np.log(low) if low else -INF,
            np.log(high),
            label=(a, rate, low, high),
        )
    x = draw_rows(random.truncated_gamma, rows, dtype)[0]
    assert np.all((x >= rows[:, 2:3]) & (x <= rows[:, 3:]))
    np.testing.assert_allclose(x[4:9], np.exp(draws[4:9]), rtol=1e-6)


MAGNITUDE = st.floats(-4, 4).map(lambda exponent: 10**exponent)


@settings(max_examples=15)
@given(st.sampled_from([1, -1]), MAGNITUDE, MAGNITUDE, MAGNITUDE, MAGNITUDE)
def test_truncated_gamma_at_generated_parameters(sign, size, rate, low, stretch):
    a, high = sign * size, low * (1 + stretch)
    x = np.asarray(random.log_truncated_gamma(KEY, a, rate, low, high, (DRAWS,)))
    assert_density(x, lambda t: a * t - rate * np.exp(t), np.log(low), np.log(high))


def test_truncated_beta(dtype):
    rows = [
        (2, 5, 0, 1),
        (1e-3, 1e-3, 0, 1),
        (1e-3, 8, 0, 0.5),
        (9, 1e-4, 0.1, 1),
        (1, 1, 0.2, 0.7),
    ]
    rows += [(1e5, 2e5, 0, 1), (1e9, 2, 0.5, 1), (3, 400, 0.5, 1), (400, 3, 0, 1e-20)]
    rows += [(7, 2, 0.9, 0.99), (2, 2, 0.3, 0.3005), (0, 0, 0.01, 0.9), (0, 4, 1e-30, 1)]
    rows += [(-2, 3, 0.1, 1), (1, -1, 0, 0.8), (0.3, 1e20, 0, 1)]
    (log_x, log_rest), rows = draw_rows(random.log_truncated_beta, rows, dtype)
    for logit, (a, b, *ends) in zip(log_x - log_rest, rows, strict=True):
        assert_density(
            logit,
            lambda t, a=a, b=b: -a * np.logaddexp(0, -t) - b * np.logaddexp(0, t),
            *special.logit(ends),
            label=(a, b, *ends),
        )
    x = draw_rows(random.truncated_beta, rows, dtype)[0]
    assert np.all((x >= rows[:, 2:3]) & (x <= rows[:, 3:]))
    np.testing.assert_allclose(x, np.exp(log_x), atol=1e-6)


def test_generalized_inverse_gaussian(dtype):
    rows = [(0.5, 1, 1), (-0.5, 4, 0.1), (0, 1, 1), (0, 1e-30, 1e-30), (3, 2, 0), (-1e-3, 0, 2)]
    rows += [(1e-3, 1, 1e-30), (-2000, 1e-3, 5), (2, 1e6, 1e6), (1e4, 1e4, 1e4), (-1, 1e20, 1e-20)]
    draws, rows = draw_rows(random.log_generalized_inverse_gaussian, rows, dtype)
    for x, (p, a, b) in zip(draws, rows, strict=True):

        def log_density(t, p=p, a=a, b=b):
            return p * t - (a * np.exp(t) if a else 0) / 2 - (b * np.exp(-t) if b else 0) / 2

        assert_density(x, log_density, label=(p, a, b))


@pytest.mark.parametrize("touch", [0.3, 3.0])
def test_accepted_proposals_have_the_exact_moments_wherever_the_tangents_touch(touch):
    @jax.jit
    def attempt(position, test, touch):
        curve = _Exponential(jnp.asarray(2.0), jnp.log(2.0))  # log(Gamma(2) / 2)
        sides = (_side(curve, direction, touch, jnp.asarray(INF)) for direction in (-1, 1))
        return _attempt(position, test, (curve, *sides))

    x = np.asarray(attempt(*lattice_words(), touch))
    x = x[x < INF]
    assert abs(x.mean() - special.digamma(2) + np.log(2)) < 1e-4
    assert abs(x.var() / special.polygamma(1, 2) - 1) < 3e-4
