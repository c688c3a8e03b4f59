"""The learnt proposal keeps a skewed and dependent law, and mixes well on it."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from monte_carlo import assert_mean, assert_moments
from scipy.special import digamma, polygamma

from gibbs_jax.diagnostics import ess_bulk
from gibbs_jax.steps import adaptive

pytestmark = [pytest.mark.x64, pytest.mark.slow]


def density(x):
    """The log of an exponential variable, and a normal about half of it."""
    return x[0] - jnp.exp(x[0]) - (x[1] - x[0] / 2) ** 2 / 2, x


def chain(key):
    def sweeps(carry, keys, tune):
        def sweep(carry, key):
            x, memory = carry
            accepted, new, memory = adaptive.update(key, density, x, density(x)[0], memory, tune)
            return (x := jnp.where(accepted, new, x), memory), x

        return jax.lax.scan(sweep, carry, keys)

    keys, x = jax.random.split(key, 5000), jnp.ones(2)
    return sweeps(sweeps((x, adaptive.start(x)), keys[:1000], True)[0], keys[1000:], False)[1]


def test_a_skewed_law_is_kept_and_crossed_quickly():
    x = np.asarray(jax.jit(jax.vmap(chain))(jax.random.split(jax.random.key(0), 8)))
    mean, variance = digamma(1), polygamma(1, 1)
    assert_moments(x, np.array([mean, mean / 2]), np.sqrt([variance, 1 + variance / 4]))
    assert_mean((x[..., 0] - mean) * x[..., 1], variance / 2)
    assert ess_bulk(x).min() > 0.5 * x[..., 0].size


def test_groups_that_overlap_keep_a_joint_law():
    groups, root = np.array([[0, 1], [2, 0]]), np.array([[1, 0, 0], [0.5, 1, 0], [0.6, -0.6, 1]])

    def normal(x):
        return -jnp.sum((np.linalg.inv(root) @ x) ** 2) / 2, x

    def run(key):
        def sweep(carry, key, tune):
            x, memories = carry
            _, x, memories = adaptive.update_in_turn(
                key, normal, x, normal(x)[0], memories, groups, tune
            )
            return (x, memories), x

        keys, x = jax.random.split(key, 4000), jnp.ones(3)
        first = x, jax.vmap(adaptive.start)(x[groups])
        tuned = jax.lax.scan(partial(sweep, tune=True), first, keys[:500])[0]
        return jax.lax.scan(partial(sweep, tune=False), tuned, keys[500:])[1]

    x = np.asarray(jax.jit(jax.vmap(run))(jax.random.split(jax.random.key(0), 8)))
    assert_mean(x, 0)
    assert_mean(x[..., None] * x[..., None, :], root @ root.T)
