"""What all samplers with a retry loop promise: NaN for bad input, and the same draws anywhere."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from gibbs_jax import random
from gibbs_jax.random._elementary import to_uniform
from gibbs_jax.random._rejection import REJECTED, rejection_sample
from gibbs_jax.random._threefry import source_of
from tests.random.goodness_of_fit import KEY, assert_uniform

INF = np.inf
EXTREMES = [np.nan, -INF, -1e15, -2, -1e-15, 0, 1e-15, 0.25, 1, 3, 1e15, INF]


def finite(*values):
    return np.all(np.isfinite(values), axis=0)


def proper_gamma(a, rate, low, high):
    ends = ((low > 0) | (a > 0)) & ((high < INF) | (rate > 0) | (a < 0))
    return finite(a, rate, low) & (rate >= 0) & (low >= 0) & (low <= high) & (high > 0) & ends


def proper_beta(a, b, low, high):
    ends = ((low > 0) | (a > 0)) & ((high < 1) | (b > 0)) & (low < 1) & (high > 0)
    return finite(a, b) & (a + b >= 0) & (low >= 0) & (low <= high) & (high <= 1) & ends


def proper_inverse_gaussian(p, a, b):
    return finite(p, a, b) & (a >= 0) & (b >= 0) & ((a > 0) | (p < 0)) & ((b > 0) | (p > 0))


@pytest.mark.parametrize(
    ("name", "valid"),
    [
        ("loggamma", lambda a: (a > 0) & (a < INF)),
        ("wald", lambda mean: mean > 0),
        ("truncated_normal", lambda low, high: (low <= high) & (low < INF) & (high > -INF)),
        ("log_truncated_gamma", proper_gamma),
        ("log_truncated_beta", proper_beta),
        ("log_generalized_inverse_gaussian", proper_inverse_gaussian),
    ],
)
def test_draws_are_finite_for_valid_parameters_and_nan_otherwise(dtype, name, valid):
    grid = np.array(list(itertools.product(EXTREMES, repeat=valid.__code__.co_argcount)), dtype)
    x = np.asarray(jax.tree.leaves(getattr(random, name)(KEY, *grid.T))[0])
    with np.errstate(invalid="ignore"):
        right = np.where(valid(*grid.T), np.isfinite(x), np.isnan(x))
    assert right.all(), np.c_[grid, x][~right]


@pytest.mark.x64
def test_polya_gamma_is_nan_for_invalid_parameters():
    b = np.array([2, 1, -1, 1.5, np.nan, INF, 1, 0])
    c = np.array([1, 1e300, 1, 1, 1, 1, np.nan, INF])
    np.testing.assert_array_equal(np.isnan(random.polya_gamma(KEY, b, c)), np.arange(8) >= 2)
    assert np.all(np.isnan(random.polya_gamma(KEY, np.full(8, 1e12), c)))


def below(position, test, limit):
    u = to_uniform(position, limit.dtype)
    return jnp.where(u < limit, u, REJECTED)


@pytest.mark.parametrize("shape", [(), (7,), (3, 67)])
@pytest.mark.x64
def test_retries_are_exact_and_do_not_depend_on_the_batch(shape):
    limit = np.random.default_rng(0).uniform(0.2, 0.8, shape[-1:])
    draw = jax.jit(lambda key: rejection_sample(source_of(key), below, jnp.asarray(limit), shape))
    keys = random.split(KEY, 40_000 // int(np.prod(shape)))
    together = np.asarray(jax.vmap(draw)(keys))
    assert_uniform((together / limit).ravel())
    assert len(np.unique(together)) == together.size
    np.testing.assert_array_equal(together[:20], [draw(key) for key in keys[:20]])


def test_a_sampler_that_never_accepts_ends_in_nan():
    assert np.isnan(rejection_sample(source_of(KEY), below, jnp.zeros(()), ()))


def test_scalar_gammas_from_consecutive_seeds_are_independent():
    keys = jax.vmap(jax.random.key)(np.arange(40_000))
    assert_uniform(stats.gamma.cdf(jax.vmap(lambda key: random.gamma(key, 0.3))(keys), 0.3))


def test_loops_work_under_shard_map():
    def draw(keys):
        return jax.vmap(lambda key: random.polya_gamma(key, 2, random.gamma(key, 1.0)))(keys)

    mesh, spec = jax.sharding.Mesh(jax.devices()[:1], "chain"), jax.P("chain")
    sharded = jax.jit(jax.shard_map(draw, mesh=mesh, in_specs=spec, out_specs=spec))
    assert np.all(np.asarray(sharded(random.split(KEY, 2))) > 0)


def test_empty_shapes():
    assert random.gamma(KEY, np.ones((0, 3))).shape == (0, 3)
    assert random.polya_gamma(KEY, 2, np.ones(0)).shape == (0,)
