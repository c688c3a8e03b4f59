"""Awkward densities in the plane, with their exact laws by quadrature.

They are branches of one function, so that a kernel is compiled once for all of them.
"""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from monte_carlo import assert_mean, assert_moments

from gibbs_jax import random


def skewed(x):
    """The log of a gamma with a long left tail, and a normal whose mean bends with it."""
    return 1.5 * x[0] - jnp.exp(x[0]) - (x[1] - jnp.exp(x[0] / 2)) ** 2 * 2


def bimodal(x):
    """A narrow mode with 15% of the mass, many of its own widths from a wide one."""
    narrow = np.log(0.15 / 0.2**2).item() - jnp.sum((x + 2.5) ** 2) / (2 * 0.2**2)
    return jnp.logaddexp(narrow, np.log(0.85).item() - jnp.sum((x - 3) ** 2) / 2)


def separated(x):
    """A logistic regression whose predictor splits the outcomes, so the prior alone bounds it."""
    predictor = jnp.array([-2.0, -1.1, -0.3, 0.4, 0.9, 1.7], x.dtype)
    margin = jnp.sign(predictor) * (x[0] + x[1] * predictor)
    return jnp.sum(jax.nn.log_sigmoid(margin)) - jnp.sum(x**2) / 200


def walled(x):
    """Highest at a wall, with no curvature across it, and NaN beyond."""
    return jnp.where(x[0] > -3, -x[0] - (x[1] - x[0]) ** 2 / 2, jnp.nan)


def funnel(x):
    return -(x[0] ** 2) / 4.5 - x[0] / 2 - x[1] ** 2 * jnp.exp(-x[0]) / 2


# Each with the ranges of its two coordinates that hold all but a negligible mass.
TARGETS = {
    skewed: [(-14, 4), (-4, 9)],
    bimodal: [(-5, 10), (-5, 10)],
    separated: [(-35, 35), (-10, 60)],
    walled: [(-3, 15), (-10, 20)],
    funnel: [(-8, 8), (-60, 60)],
}
TAILS = np.array([0.005, 0.05, 0.5, 0.95, 0.995])


def branch(target):
    return list(TARGETS).index(target)


def density(index):
    return lambda x: lax.switch(index, list(TARGETS), x)


def dispersed_starts(seed, dtype=float):
    return np.random.default_rng(seed).uniform(-2.9, 2.9, (32, 2)).astype(dtype)


def sweeps(kernel, key, log_density, x, memory, count, tune):
    """Returns the last point and memory, and every point."""

    def sweep(carry, key):
        carry = kernel.update(key, log_density, *carry, tune)
        return carry, carry[0]

    return lax.scan(sweep, (x, memory), random.split(key, count))


@cache
def quadrature(target, cells=1200):
    """The midpoints of a grid's cells, shaped (cells, cells, 2), and the mass of each."""
    axes = [low + (high - low) * (np.arange(cells) + 0.5) / cells for low, high in TARGETS[target]]
    points = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1)
    with jax.enable_x64(True):
        heights = np.asarray(jax.jit(jax.vmap(jax.vmap(target)))(points))
    mass = np.exp(heights - heights.max())
    return points, mass / mass.sum()


def assert_law(draws, target):
    """Check means, variances, the covariance and tail probabilities of (chain, draw, 2) draws."""
    points, mass = quadrature(target)
    mean = np.tensordot(mass, points, 2)
    sd = np.sqrt(np.tensordot(mass, (points - mean) ** 2, 2))
    assert_moments(draws, mean, sd, label=target.__name__)
    covariance = np.sum(mass * np.prod(points - mean, axis=-1))
    assert_mean(np.prod(draws - mean, axis=-1), covariance, label="covariance")
    for axis, (low, high) in enumerate(TARGETS[target]):
        below = np.cumsum(mass.sum(axis=1 - axis))
        cells = np.searchsorted(below, TAILS)
        edges = low + (high - low) * (cells + 1) / len(below)
        assert_mean(draws[..., axis, None] < edges, below[cells], label=f"tails of axis {axis}")
