import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from monte_carlo import assert_mean, assert_moments
from scipy import stats

from gibbs_jax import random
from gibbs_jax.steps import discrete_slice_update, elliptical_slice_update, slice_update, tune_width
from gibbs_jax.steps.slice import overrelaxed_update

KEY = jax.random.key(0)


def chain(update, x, warmup, draws):
    """Draws shaped (1, draw, ...) after tuning from a width of 1, and the tuned width."""

    def advance(carry, i):
        x, width = carry
        new = update(random.fold_in(KEY, i), x, width)
        return (new, jnp.where(i < warmup, tune_width(width, x, new, i), width)), new

    def run():
        return jax.lax.scan(advance, (x, jnp.ones(x.shape)), jnp.arange(warmup + draws))

    (_, width), values = jax.jit(run)()
    return np.asarray(values)[None, warmup:], np.asarray(width)


def log_gumbel(x):
    return -x - jnp.exp(-x)


@jax.jit
def twenty_updates(x, width):
    """Blocks of 20 elements use the generator in the loop, and leave stragglers."""

    def block(key, x):
        def advance(x, key):
            return slice_update(key, log_gumbel, x, width, log_gumbel(x)), None

        return jax.lax.scan(advance, x, random.split(key, 20))[0]

    return jax.vmap(block)(random.split(KEY, len(x)), x)


@settings(max_examples=10)
@given(st.floats(-1, 10))
def test_any_width_leaves_the_target_unchanged(log_width):
    x = np.random.default_rng(0).gumbel(size=(400, 20))
    new = np.asarray(twenty_updates(x, 10**log_width))
    assert np.mean(new != x) > 0.8
    assert stats.kstest(new.ravel(), "gumbel_r").pvalue > 1e-5
    # The elements of a block share their widening, which must not make them dependent.
    assert stats.spearmanr(new[:, ::2].ravel(), new[:, 1::2].ravel()).pvalue > 1e-5


@pytest.mark.parametrize(("dtype", "repeats"), [(np.float64, 1), (np.float32, 10)])
def test_tuning_finds_scales_far_from_one(dtype, repeats):
    scale = np.tile([1e-12, 1e-6, 1.0, 1e6], repeats).astype(dtype)

    def update(key, x, width):
        return slice_update(key, lambda x: log_gumbel(x / scale), x, width)

    with jax.enable_x64(dtype == np.float64):
        draws, width = chain(update, np.zeros_like(scale), 150, 8000)
    assert draws.dtype == dtype
    assert np.all((width > 3 * scale) & (width < 60 * scale))
    assert_moments(draws / scale, np.euler_gamma, np.pi / 6**0.5)


def test_cauchy_tails_are_visited_and_left():
    def update(key, x, width):
        return slice_update(key, lambda x: -jnp.log1p(x**2), x, width)

    draws, _ = chain(update, np.array(1e6), 200, 100_000)
    for cut in (1, 10, 100):
        assert_mean(abs(draws) > cut, 2 * stats.cauchy.sf(cut))


def test_an_invalid_point_ends_the_loop_and_leaves_if_it_can():
    def update(key, x, width):
        return slice_update(key, lambda x: jnp.log(x) - x, x, width)

    draws, _ = chain(update, np.array([-1e4, -1e30, np.nan]), 0, 100)
    assert draws[0, -1, 0] > 0
    np.testing.assert_array_equal(draws[0, -1, 1:], [-1e30, np.nan])


def test_counts_match_their_poisson_distributions():
    rate = np.array([0.2, 3.0, 50.0, 1e4, 1e7])

    def log_density(n):
        return jnp.where(n >= 0, n * np.log(rate) - jax.lax.lgamma(n + 1.0), -jnp.inf)

    def update(key, x, width):
        return discrete_slice_update(key, log_density, x, width)

    draws, _ = chain(update, np.zeros(5, np.int32), 200, 20_000)
    assert draws.dtype == np.int32
    assert_moments(draws, rate, rate**0.5)
    assert_mean(draws[..., :2] == 0, np.exp(-rate[:2]))


def test_elliptical_update_matches_a_gaussian_posterior():
    mean, root = np.array([1.0, -2.0]), np.array([[1.0, 0.0], [0.8, 0.6]])

    def update(key, x, _):
        noise_key, key = random.split(key)
        noise = root @ random.normal(noise_key, (2,))
        return elliptical_slice_update(key, lambda x: -2 * (x[0] - 3) ** 2, x, mean, noise)

    draws, _ = chain(update, mean, 100, 40_000)
    prior_precision = np.linalg.inv(root @ root.T)
    covariance = np.linalg.inv(prior_precision + np.diag([4, 0]))
    centre = covariance @ (prior_precision @ mean + [12, 0])
    assert_moments(draws, centre, np.diag(covariance) ** 0.5)
    assert_mean((draws - centre).prod(-1), covariance[0, 1])


@pytest.mark.parametrize("shape", [0.5, 3000.0])
def test_overrelaxed_slices_keep_a_skewed_law_and_overshoot(shape):
    before = np.log(np.random.default_rng(0).gamma(shape, size=40_000))

    def move(key, x):
        return overrelaxed_update(key, lambda x: shape * x - jnp.exp(x), x, 4.0)

    after = jax.jit(jax.vmap(move))(random.split(KEY, len(before)), before)
    assert_moments(np.exp(after)[None], shape, np.sqrt(shape))
    assert stats.kstest(after, stats.loggamma(shape).cdf).pvalue > 1e-4
    assert np.mean(after != before) > 0.4
    assert shape < 1 or np.corrcoef(before, after)[0, 1] < -0.4
