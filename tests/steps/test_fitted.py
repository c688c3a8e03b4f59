from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import gammaln
from monte_carlo import assert_mean, assert_moments
from steps.fitted_targets import (
    assert_law,
    bimodal,
    branch,
    density,
    dispersed_starts,
    funnel,
    quadrature,
    separated,
    skewed,
    sweeps,
    walled,
)

from gibbs_jax import random
from gibbs_jax.steps import fitted, modes, proposal


@jax.jit
def begin(key, index, starts):
    return fitted.start(key, density(index), modes.search(density(index), starts, None), starts[0])


@jax.jit
def sample(key, index, x, memory):
    log_density, keys = density(index), random.split(key)
    memory = fitted.refresh(log_density, x, memory)
    (x, memory), _ = sweeps(fitted, keys[0], log_density, x, memory, 1000, True)
    (_, memory), draws = sweeps(fitted, keys[1], log_density, x, memory, 25_000, False)
    return draws, fitted.report(memory)


def run(target, fitted_to=None, chains=4):
    results = []
    for chain in range(chains):
        start = begin(jax.random.key(chain), branch(fitted_to or target), dispersed_starts(chain))
        results.append(sample(jax.random.key(100 + chain), branch(target), *start))
    return jax.tree.map(lambda *values: np.stack(values), *results)


@pytest.mark.parametrize("target", [skewed, bimodal, separated, walled, funnel])
def test_draws_match_quadrature_and_the_proposal_does_the_work(target):
    draws, report = run(target)
    assert_law(draws, target)
    assert np.all(report["proposal acceptance rate"] > 0.65)
    assert np.all(report["Hamiltonian share"] < 0.1)


def test_every_chain_gives_each_mode_its_weight():
    draws, _ = run(bimodal)
    for chain in draws:
        assert_mean(chain[None].sum(axis=-1) < -3, 0.15)


def test_a_proposal_that_no_longer_fits_stands_down():
    draws, report = run(separated, fitted_to=skewed)
    assert np.all(report["Hamiltonian share"] > 0.8)
    assert_law(draws, separated)


def test_starting_points_are_overdispersed():
    points, mass = quadrature(skewed)
    mean = np.tensordot(mass, points, 2)
    variance = np.tensordot(mass, (points - mean) ** 2, 2)
    starts = [begin(jax.random.key(k), branch(skewed), dispersed_starts(k))[0] for k in range(60)]
    assert np.all(np.mean((np.stack(starts) - mean) ** 2, axis=0) > 2 * variance)


def bad_memory(period):
    """Off centre, too narrow and wrongly tilted for a standard normal, with one spare component."""
    bad = proposal.assemble(
        share=np.array([0.7, 0, 0.3]),
        location=np.array([[1.0, 0.5], [9, 9], [-1, 0]]),
        scale=np.array([[[0.5, 0], [0.6, -0.4]], np.eye(2), [[1, 0], [-1, 2]]]),
        heavy=np.array(0.3),
        log_mass=np.array(0.0),
    )
    _, memory = begin(jax.random.key(0), branch(skewed), dispersed_starts(0))
    return memory | {"proposal": bad, "period": np.int32(period)}


@jax.jit
def from_exact_starts(memory):
    def chain(key, x):
        def log_density(x):
            return -jnp.sum(x**2) / 2

        fresh = fitted.refresh(log_density, x, memory)
        return sweeps(fitted, key, log_density, x, fresh, 11, False)[0][0]

    starts = np.random.default_rng(0).normal(size=(32_000, 2))
    return starts, jax.vmap(chain)(random.split(jax.random.key(1), len(starts)), starts)


@pytest.mark.parametrize("period", [1, 2, 256])
def test_a_bad_proposal_leaves_the_target_invariant(period):
    starts, ends = map(np.asarray, from_exact_starts(bad_memory(period)))
    assert np.mean(starts != ends) > 0.8
    assert_moments(ends[None], 0, 1)
    assert_mean(ends.prod(axis=1)[None], 0)
    assert_mean(ends[None] < -2, 0.0227501)


def test_the_proposal_is_returned_untouched():
    """The engine hoists the proposal out of its loop only if these are the very same arrays."""

    def changed(x, memory, tune):
        _, after = fitted.update(jax.random.key(0), skewed, x, memory, tune)
        assert all(after["proposal"][name] is old for name, old in memory["proposal"].items())

    jax.eval_shape(changed, np.zeros(2), bad_memory(4), np.False_)


def test_a_traced_flag_tunes_or_freezes_as_a_plain_one_does():
    def after(memory, tune):
        return sweeps(fitted, jax.random.key(0), skewed, jnp.zeros(2), memory, 40, tune)[0]

    flagged, memory = jax.jit(after), bad_memory(2) | {"log_weight": np.array(0.0)}
    tuned = jax.jit(after, static_argnums=1)(memory, True)
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-6), flagged(memory, True), tuned)
    _, frozen = flagged(memory, False)
    assert frozen["hamiltonian"]["updates"] == 20
    assert (frozen["period"], frozen["mean_weight"]) == (2, memory["mean_weight"])
    for name in ("scale", "step_size", "duration", "tuned"):
        np.testing.assert_array_equal(frozen["hamiltonian"][name], memory["hamiltonian"][name])


def test_rounding_error_far_in_a_tail_is_not_believed():
    """A negative binomial's log-gammas cancel to noise once its concentration is huge."""
    counts = np.random.default_rng(0).poisson(5, 30)

    def log_density(x):
        a, b = jnp.exp(x[0]), jnp.exp(x[0]) / 5
        terms = a * jnp.log(b) - gammaln(a) + gammaln(a + counts) - (a + counts) * jnp.log(b + 1)
        return jnp.sum(terms) - jnp.abs(x[0])

    @jax.jit
    def weights(points):
        one = np.ones((1, 1))
        mixture = proposal.assemble(one[0], 3 * one, 2 * one[None], 0.1, log_density(one[0]))
        heights = jax.vmap(log_density)(points)
        return heights, proposal.log_weight(mixture, points, heights) - heights[0]

    heights, excess = map(np.asarray, weights(np.linspace(1, 80, 400)[:, None]))
    assert heights.max() > heights[0] + 1000
    assert np.all((excess < 10) | (excess == np.inf))
    assert np.all(np.isfinite(excess[:100]))


def test_random_ill_conditioned_gaussians_in_float32_under_vmap():
    """Scales up to 1e6 apart, with the mean up to 30 standard deviations from the starts."""
    rng, count, size = np.random.default_rng(0), 8, 6
    factors = np.linalg.cholesky(
        np.stack([np.cov(rng.normal(size=(size, 9))) for _ in range(count)])
    )
    factors *= 10 ** rng.uniform(-3, 3, (count, size, 1))
    means = np.einsum("nij,nj->ni", factors, rng.uniform(-30, 30, (count, size)))
    whiteners, starts = np.linalg.inv(factors), rng.uniform(-2, 2, (count, 8, size))

    def chain(key, mean, whitener, starts):
        def log_density(x):
            return -jnp.sum(jnp.sum(whitener * (x - mean), axis=1) ** 2) / 2

        keys = random.split(key)
        x, memory = fitted.start(
            keys[0], log_density, modes.only_mode(log_density, starts), starts[0]
        )
        memory = fitted.refresh(log_density, x, memory)
        (_, memory), draws = sweeps(fitted, keys[1], log_density, x, memory, 4000, False)
        return draws, fitted.report(memory)

    with jax.enable_x64(False):
        keys = random.split(jax.random.key(0), count)
        draws, report = jax.device_get(jax.jit(jax.vmap(chain))(keys, means, whiteners, starts))
    assert draws.dtype == np.float32
    assert np.all(report["proposal acceptance rate"] > 0.9)
    assert_moments(np.einsum("nij,ntj->nti", whiteners, draws - means[:, None]), 0, 1)
