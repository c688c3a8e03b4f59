"""Draws of the common laws of data.

NumPyro's are slow to compile, and its Poisson counts are too widely spread at large means.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, lax

from gibbs_jax import random
from gibbs_jax.engine.special import lgamma
from gibbs_jax.engine.state import without_keys
from gibbs_jax.engine.tracing import checked_key

SEARCHED = 40.0  # Up to this mean, a count is found by walking up its distribution function.
MAX_SEARCH = 150  # By then the tail is below rounding.
EXACT = 1e10  # Beyond this variance, rounding spoils the test of acceptance; a normal is as good.


def generator(key: Array | int) -> np.random.Generator:
    """For draws on the host, from a user's key or seed."""
    with jax.enable_x64(True):
        return np.random.default_rng(np.ravel(without_keys(checked_key(key))).astype(np.uint64))


def poisson(key: Array, rate: Array) -> Array:
    def log_mass(k: Array) -> Array:
        return k * jnp.log(rate) - lgamma(k + 1)

    return _count(key, rate, rate, jnp.floor(rate), -rate, lambda k: rate / (k + 1), log_mass)


def binomial(key: Array, total: Array, logits: Array) -> Array:
    """The rarer outcome is counted."""
    total, log_odds = total.astype(float), -jnp.abs(logits)
    odds = jnp.exp(log_odds)
    chance = odds / (1 + odds)

    def log_mass(k: Array) -> Array:
        inside = k * log_odds - lgamma(k + 1) - lgamma(jnp.abs(total - k) + 1)
        return jnp.where(k <= total, inside, -jnp.inf)

    mean, mode, at_zero = total * chance, jnp.floor((total + 1) * chance), -total * jnp.log1p(odds)
    ratio = lambda k: odds * (total - k) / (k + 1)  # noqa: E731
    count = jnp.minimum(
        _count(key, mean, mean * (1 - chance), mode, at_zero, ratio, log_mass), total
    )
    return jnp.where(logits > 0, total - count, count).astype(int)


def _count(
    key: Array,
    mean: Array,
    variance: Array,
    mode: Array,
    log_at_zero: Array,
    ratio: Callable[[Array], Array],
    log_mass: Callable[[Array], Array],
) -> Array:
    """By inversion for small means, and otherwise by Stadlober's ratio of uniforms.

    `ratio(k)` is the mass of k + 1 over that of k, and `log_mass` may lack a constant.
    """
    is_large = mean > SEARCHED

    def walk(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        k, count, mass, left = state
        for _ in range(4):
            mass, count = mass * ratio(k), count + (left > 0)
            k, left = k + 1, left - mass
        return k, count, mass, left

    mass = jnp.exp(log_at_zero)
    left = jnp.where(is_large, 0, random.uniform(key, mean.shape) - mass)
    start = jnp.zeros(()), jnp.zeros(mean.shape), mass, left
    small = lax.while_loop(lambda x: jnp.any(x[3] > 0) & (x[0] < MAX_SEARCH), walk, start)[1]

    def attempt(state: tuple[int, Array]) -> tuple[int, Array]:
        number, count = state
        u, v = random.uniform(random.fold_in(key, number), (2, *mean.shape))
        width = 2 * jnp.sqrt(2 / np.e * (variance + 0.5)) + 3 - 2 * np.sqrt(3 / np.e)
        k = jnp.floor(mean + 0.5 + width * (v - 0.5) / u)
        fall = log_mass(jnp.abs(k)) - log_mass(mode)
        fall = jnp.where(variance < EXACT, fall, -((k - mean) ** 2) / (2 * variance))
        return number + 1, jnp.where((count < 0) & (k >= 0) & (2 * jnp.log(u) <= fall), k, count)

    count = jnp.where(is_large, jnp.where(mean < 2.0**62, -1, 2.0**62), small)
    return lax.while_loop(lambda x: jnp.any(x[1] < 0), attempt, (1, count))[1].astype(int)


def _gamma_poisson(key: Array, concentration: Array, rate: Array) -> Array:
    first, second = random.split(key)
    return poisson(second, random.gamma(first, concentration) / rate)


def _student_t(key: Array, df: Array, loc: Array, scale: Array) -> Array:
    """Bailey's polar form, which needs no rejection."""
    u, v = random.uniform(key, (2, *loc.shape))
    return loc + scale * jnp.sqrt(df * jnp.expm1(-2 / df * jnp.log(u))) * jnp.cos(2 * np.pi * v)


def _bernoulli(key: Array, probs: Array) -> Array:
    return (random.uniform(key, probs.shape) < probs).astype(int)


# For a law, the names of its parameters, and a draw given arrays of them in one shape.
VARIATES: dict[type, tuple[tuple[str, ...], Callable[..., Any]]] = {
    dist.Normal: (("loc", "scale"), lambda key, m, s: m + s * random.normal(key, m.shape)),
    dist.StudentT: (("df", "loc", "scale"), _student_t),
    dist.Poisson: (("rate",), poisson),
    dist.BernoulliProbs: (("probs",), _bernoulli),
    dist.BernoulliLogits: (("logits",), lambda key, x: _bernoulli(key, jax.nn.sigmoid(x))),
    dist.BinomialLogits: (("total_count", "logits"), binomial),
    dist.BinomialProbs: (
        ("total_count", "probs"),
        lambda key, total, p: binomial(key, total, jnp.log(p) - jnp.log1p(-p)),
    ),
    **dict.fromkeys(
        (
            dist.GammaPoisson,
            dist.NegativeBinomial2,
            dist.NegativeBinomialProbs,
            dist.NegativeBinomialLogits,
        ),
        (("concentration", "rate"), _gamma_poisson),
    ),
}
