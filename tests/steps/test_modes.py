import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from gibbs_jax.steps import modes
from gibbs_jax.steps.links import log_rising


def points(seed, size, reach):
    return np.random.default_rng(seed).uniform(-reach, reach, (modes.POINTS[True], size))


def gaussians(centres, sds, log_masses):
    def log_density(x):
        parts = -jnp.sum((x - centres) ** 2, axis=1) / (2 * sds**2) - len(x) * jnp.log(sds)
        return jax.nn.logsumexp(log_masses + parts)

    return log_density


@pytest.mark.parametrize("seed", range(8))
def test_random_gaussian_modes_are_found_with_their_masses(seed):
    rng = np.random.default_rng(seed)
    size, count = rng.integers(1, 5), rng.integers(2, 5)
    centres = rng.permuted(np.tile(np.linspace(-30, 30, count), (size, 1)), axis=1).T
    sds, log_masses = rng.uniform(0.5, 1.5, count), -np.sort(rng.uniform(0, 5, count))
    found = modes.search(gaussians(centres, sds, log_masses), points(seed, size, 40))
    assert isinstance(found.modes.location, np.ndarray)
    assert (found.modes.num_heavy, found.unconfirmed < modes.TOLERATED_SHARE) == (count, True)
    np.testing.assert_allclose(found.modes.location[:count], centres, atol=0.05)
    np.testing.assert_allclose(found.modes.share[:count], special.softmax(log_masses), rtol=0.02)


def test_a_traced_search_agrees_with_one_in_numpy():
    def search(centres):
        density = gaussians(centres, np.array([0.5, 2.0]), np.array([0.0, -1]))
        return modes.search(density, points(0, 2, 20), smooth=True).modes.rows(slice(2))[:4]

    centres = np.array([[-10.0, 4], [9, 1]])
    for traced, known in zip(jax.jit(search)(centres), search(centres), strict=True):
        np.testing.assert_allclose(np.abs(traced), np.abs(known), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(("tilt", "count"), [(0.0, 1), (1e-4, 2)])
def test_relabellings_are_merged_only_under_an_exact_symmetry(tilt, count):
    density = gaussians(np.array([[-5.0, 5], [5, -5]]), np.ones(2), np.array([0, tilt]))
    swap = modes.Relabellings(np.eye(2)[None, None, ::-1], np.array([-1.0, 0]))
    found = modes.search(density, points(0, 2, 10), swap)
    assert found.modes.num_heavy == count and found.has_rivals
    assert count == 2 or found.modes.location[0, 0] < 0


def test_a_slope_against_a_wall_is_not_taken_for_a_vast_mode():
    def log_density(x):
        return jnp.where(x[0] > -3, -x[0] - (x[1] - x[0]) ** 2 / 2, -jnp.inf)

    for seed in range(4):
        found = modes.search(log_density, points(seed, 2, 2.9)).modes
        assert found.num_heavy == 1
        assert abs(found.log_mass[0] + np.log(2 * np.pi) - (3 + np.log(2 * np.pi) / 2)) < 2.5


def test_log_rising_matches_a_sum_of_logs():
    a, n = np.geomspace(1e-8, 1e100, 200)[:, None], np.arange(40)
    exact = np.cumsum(np.pad(np.log(a + n[:-1]), ((0, 0), (1, 0))), axis=1)
    np.testing.assert_allclose(log_rising(a, n * 1.0), exact, rtol=1e-13, atol=1e-12)
    slope = jax.vmap(jax.grad(log_rising), (0, None))(a[:, 0], 7.0)
    np.testing.assert_allclose(slope, np.sum(1 / (a + n[:7]), axis=1), rtol=1e-9)
