"""The two Hamiltonian kernels have one interface and share their tuning, and so their tests."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from monte_carlo import assert_mean, assert_moments
from steps.fitted_targets import assert_law, branch, density, separated, skewed, sweeps, walled

from gibbs_jax import random
from gibbs_jax.diagnostics import ess_bulk
from gibbs_jax.steps import hamiltonian, nuts

both_kernels = pytest.mark.parametrize("kernel", [hamiltonian, nuts], ids=["hmc", "nuts"])


@partial(jax.jit, static_argnums=0)
def warm_up(kernel, key, index):
    x = jnp.array([2.0, -2.0])
    return sweeps(kernel, key, density(index), x, kernel.start(x), 1000, True)[0]


@partial(jax.jit, static_argnums=0)
def sample(kernel, key, index, x, memory):
    (_, memory), draws = sweeps(kernel, key, density(index), x, memory, 20_000, False)
    return draws, kernel.report(memory)


@both_kernels
@pytest.mark.parametrize("target", [skewed, separated, walled])
def test_draws_match_quadrature(kernel, target):
    chains = []
    for chain in range(4):
        start = warm_up(kernel, jax.random.key(chain), branch(target))
        draws, report = sample(kernel, jax.random.key(100 + chain), branch(target), *start)
        chains.append(draws)
        assert report["acceptance rate"] > 0.5
        if target is walled:
            assert report["divergences"] == 0
    assert_law(np.stack(chains), target)


@both_kernels
def test_far_too_long_a_step_is_reported_as_divergence(kernel):
    x = jnp.zeros(2)
    memory = kernel.start(x) | {"scale": 300 * jnp.eye(2), "tuned": jnp.array(1000.0)}
    (_, memory), _ = sweeps(kernel, jax.random.key(0), lambda x: -x @ x / 2, x, memory, 2000, False)
    report = kernel.report(memory)
    assert report["divergences"] > 1000
    assert report["acceptance rate"] < 0.3


def test_retries_keep_a_funnel_and_move_in_its_neck():
    """From exact draws, with a step that is many times too long for the neck."""

    def log_density(x):
        return -((x[0] / 1.5) ** 2 + (x[1] * jnp.exp(-x[0])) ** 2) / 2 - x[0]

    def chain(pair):
        memory = hamiltonian.start(pair[1]) | {"tuned": jnp.array(1000.0)}
        return sweeps(hamiltonian, pair[0], log_density, pair[1], memory, 5, False)[1][-1]

    log_scale, z = np.random.default_rng(0).normal(size=(2, 60_000)) * [[1.5], [1]]
    starts = np.stack([log_scale, z * np.exp(log_scale)], axis=1)
    ends = np.asarray(lax.map(chain, (random.split(jax.random.key(0), len(z)), starts)))
    assert np.mean((ends != starts)[log_scale < -2]) > 0.9
    assert_moments(ends[None, :, 0], 0, 1.5)
    assert_moments((ends[:, 1] / np.exp(ends[:, 0]))[None], 0, 1)
    assert_mean(ends[None, :, 0] < -1.5, 0.158655)


@pytest.mark.parametrize(("size", "ripple"), [(150, 0.0), (6000, 0.15)])
def test_the_metric_of_a_large_block_learns_a_stiff_and_a_slow_direction(size, ripple):
    """The ripple joins all neighbours, which no metric undoes, and makes every secant noisy."""
    axes = np.linalg.qr(np.random.default_rng(0).normal(size=(size, 2)))[0].T

    def whitened(x):
        x = x * np.geomspace(0.1, 10, size)
        x = x + (x @ axes.T * np.array([29, -0.9])) @ axes
        return x + ripple * jnp.roll(x, 1, axis=-1)

    def log_density(x):
        return -jnp.sum(whitened(x) ** 2) / 2

    run = jax.jit(partial(sweeps, hamiltonian, jax.random.key(0), log_density), static_argnums=2)
    x = jnp.ones(size)
    (x, memory), _ = run(x, hamiltonian.start(x), 1000, jnp.array(True))
    z = np.asarray(whitened(run(x, memory, 1000, jnp.array(False))[1]))
    assert memory["duration"] / memory["step_size"] < 15  # A diagonal metric needs over 100 steps.
    assert ess_bulk((z @ axes.T)[None]).min() > 200
    assert_moments((z @ axes.T)[None], 0, 1)
    assert_mean(np.mean(z**2, axis=-1)[None], 1)


def test_hmc_moves_without_any_warmup_on_a_narrow_density():
    def log_density(x):
        return -jnp.sum(x**2) / (2 * 0.01**2)

    def chain(key, x):
        return sweeps(hamiltonian, key, log_density, x, hamiltonian.start(x), 500, False)[1]

    starts = np.random.default_rng(0).normal(0, 0.01, (64, 1))
    draws = np.asarray(jax.jit(jax.vmap(chain))(random.split(jax.random.key(0), 64), starts))
    assert np.mean(draws[:, 1:] != draws[:, :-1]) > 0.3
    assert_moments(draws, 0, 0.01)


@pytest.mark.parametrize(
    ("kernel", "size", "correlation", "dtype"),
    [
        (hamiltonian, 5, 0.99999, np.float32),
        (hamiltonian, 40, 0.99999, np.float64),
        (nuts, 60, 0.0, np.float32),
    ],
    ids=["hmc", "hmc with survey", "diagonal nuts"],
)
def test_the_metric_follows_a_conditional_whose_mean_keeps_moving(kernel, size, correlation, dtype):
    """Scales lie 1e6 apart, the start is far off, and the mean wanders over many spreads."""
    correlations = correlation + (1 - correlation) * np.eye(size)
    factor = np.logspace(-3, 3, size)[:, None] * np.linalg.cholesky(correlations)
    whitener = np.linalg.inv(factor).astype(dtype)
    rng = np.random.default_rng(0)

    @partial(jax.jit, static_argnames="tune")
    def chain(key, x, memory, centres, tune):
        def sweep(carry, inputs):
            def log_density(x):
                return -jnp.sum((jnp.sum(whitener * x, axis=1) - inputs[1]) ** 2) / 2

            carry = kernel.update(inputs[0], log_density, *carry, tune)
            return carry, carry[0]

        return lax.scan(sweep, (x, memory), (random.split(key, len(centres)), centres))

    x = rng.uniform(-2, 2, size).astype(dtype)
    wandering = np.cumsum(rng.normal(size=(1000, size)), axis=0).astype(dtype)
    with jax.enable_x64(dtype == np.float64):
        (x, memory), _ = chain(jax.random.key(0), x, kernel.start(x), wandering, tune=True)
        resting = np.broadcast_to(wandering[-1], (4000, size))
        _, draws = chain(jax.random.key(1), x, memory, resting, tune=False)

    scale = np.asarray(memory["scale"])
    spreads = np.linalg.svd(whitener @ (np.diag(scale) if scale.ndim == 1 else scale))[1]
    assert np.all((spreads > 0.7) & (spreads < 1.4))
    assert draws.dtype == dtype
    z = np.asarray(draws)[None] @ whitener.T - wandering[-1]
    assert_moments(z, 0, 1)
    assert_mean(np.mean(z**2, axis=-1), 1)


@both_kernels
def test_a_traced_flag_tunes_or_freezes(kernel):
    x, scales = jnp.zeros(12), np.geomspace(0.01, 10, 12)

    @jax.jit
    def after(memory, tune):
        def log_density(x):
            return -jnp.sum((x / scales) ** 2) / 2

        return sweeps(kernel, jax.random.key(0), log_density, x, memory, 200, tune)[0][1]

    first = kernel.start(x)
    frozen, tuned = after(first, False), after(first, True)
    assert (frozen["updates"], tuned["updates"]) == (200, 0)
    for name in first.keys() - {"updates", "acceptance", "divergences"}:
        np.testing.assert_array_equal(frozen[name], first[name])
    np.testing.assert_allclose(np.linalg.norm(tuned["scale"], axis=1), scales, rtol=0.2)
