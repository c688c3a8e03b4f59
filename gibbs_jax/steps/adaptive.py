"""Metropolis-Hastings for a few coordinates, from a proposal that is learnt in warm-up.

It takes one evaluation of the density, which may change between updates. Most proposals are
independent draws from a Student t with the moments seen so far. The others are steps of a random
walk, which find the bulk at first and later keep the chain from sticking in a tail.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from gibbs_jax import random
from gibbs_jax.steps.gaussian import Dense, times

FREEDOM = 6
WALKS = 0.1  # Their share once the moments are known.
LEARNING = 200  # Updates, after which they are taken for known.
WALK_ACCEPTANCE = 0.3


def start(x: Array) -> dict[str, Array]:
    zero = jnp.zeros((), x.dtype)
    covariance = 0.01 * jnp.eye(len(x), dtype=x.dtype)
    return {"mean": x, "covariance": covariance, "log_step": zero, "tuned": zero}


def update(
    key: Array,
    log_density: Callable[[Array], tuple[Array, Any]],
    x: Array,
    height: Array,
    memory: dict[str, Array],
    tune: bool,
) -> tuple[Array, Any, dict[str, Array]]:
    """Whether a proposal is accepted, the by-product of its `log_density`, and the new memory.

    `height` is the log density at `x`.
    """
    mean, covariance, count = memory["mean"], memory["covariance"], memory["tuned"]
    factor, (first, second) = Dense.of(covariance), random.split(key)
    normal, (for_kind, for_test) = (
        random.normal(first, (len(x) + FREEDOM,)),
        random.uniform(second, (2,)),
    )
    step = times(factor.factor, normal[: len(x)])
    walks = for_kind < jnp.where(
        count < LEARNING, 1, jnp.maximum(WALKS, LEARNING / 2 / count) if tune else WALKS
    )
    drawn = mean + step / jnp.sqrt(jnp.mean(normal[len(x) :] ** 2))
    proposed = jnp.where(walks, x + jnp.exp(memory["log_step"]) * step, drawn)

    def log_proposal(point: Array) -> Array:
        return (
            -(FREEDOM + len(x)) / 2 * jnp.log1p(jnp.sum(factor.lower(point - mean) ** 2) / FREEDOM)
        )

    offered, extra = log_density(proposed)
    gain = offered - height + jnp.where(walks, 0, log_proposal(x) - log_proposal(proposed))
    accepted = jnp.isfinite(offered) & (jnp.log(for_test) < gain)
    if tune:
        # These rates weigh a point by the cube of its time, so the way to the bulk is forgotten.
        rate, gap = 4 / (count + 40), jnp.where(accepted, proposed, x) - mean
        change = walks * (accepted - WALK_ACCEPTANCE) * 2 / jnp.sqrt(count + 10)
        memory = {
            "mean": mean + rate * gap,
            "covariance": (1 - rate) * (covariance + rate * jnp.outer(gap, gap)),
            "log_step": memory["log_step"] + change,
            "tuned": count + 1,
        }
    return accepted, extra, memory
