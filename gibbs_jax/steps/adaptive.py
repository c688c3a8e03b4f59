"""Metropolis-Hastings for a few coordinates, from a proposal that is learnt in warm-up.

It takes one evaluation of the density, which may change between updates. Most proposals keep a
Student t with the moments seen so far, and lean a little to the far side of its mean, which offsets
the correlation that rejections bring. The others are steps of a random walk, which find the bulk at
first: in warm-up, half of them move one coordinate on a random scale, as the moments of a chain on
its way there mislead. A few proposals are much wider, so that a long tail is both learnt and left.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gibbs_jax import random
from gibbs_jax.steps.gaussian import Dense, times

FREEDOM = 8
LEAN = -0.4
MAX_SKEW = 0.8
WALKS = 0.05  # Their share once the moments are known.
WIDE, WIDENING = 0.1, 3.0  # The share of wider proposals, and their scale.
LEARNING = 200  # Updates, after which they are taken for known.
WALK_ACCEPTANCE = 0.3


def start(x: Array) -> dict[str, Array]:
    """The t, with its `mean` and `covariance`, is the law of the coordinates once they are bent."""
    zero, covariance = jnp.zeros((), x.dtype), 0.01 * jnp.eye(len(x), dtype=x.dtype)
    bend = {"centre": x, "width": jnp.full_like(x, 0.1), "skew": jnp.zeros_like(x)}
    return bend | {"mean": x, "covariance": covariance, "log_step": zero, "tuned": zero}


def _bent(memory: dict[str, Array], x: Array) -> tuple[Array, Array]:
    """A map whose slopes are 1 - skew and 1 + skew far below and above, and its log Jacobian.

    The log of a scale that may be near zero has one long tail, which no symmetric law fits.
    """
    gap, width, skew = x - memory["centre"], memory["width"], memory["skew"]
    length = jnp.hypot(gap, width)
    return x + skew * (length - width), jnp.log1p(skew * gap / length).sum()


def _straightened(memory: dict[str, Array], bent: Array) -> Array:
    centre, width, skew = memory["centre"], memory["width"], memory["skew"]
    gap, rest = bent - centre + skew * width, 1 - skew**2
    return centre + (gap - skew * jnp.sqrt(gap**2 + rest * width**2)) / rest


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
    mean, count, size = memory["mean"], memory["tuned"], len(x)
    factor, (first, second) = Dense.of(memory["covariance"]), random.split(key)
    normal = random.normal(first, (2 * size + FREEDOM,))
    for_kind, for_test, for_axis, for_length = random.uniform(second, (4,))
    share = jnp.maximum(WALKS, LEARNING / 2 / count) if tune else WALKS
    walks = (count < LEARNING) | (for_kind < share)
    scale = jnp.where(for_kind > 1 - WIDE, WIDENING, 1)

    def spread(point: Array) -> Array:
        return FREEDOM + jnp.sum(factor.lower(point - mean) ** 2) / scale**2

    (old, jacobian), step = _bent(memory, x), times(factor.factor, normal[:size])
    # A t is a normal with a random variance, which is drawn here given the old point.
    variance = spread(old) / jnp.sum(normal[size:] ** 2)
    drawn = mean + LEAN * (old - mean) + scale * step * jnp.sqrt((1 - LEAN**2) * variance)
    new = jnp.where(walks, old + jnp.exp(memory["log_step"]) * step, drawn)
    is_blind = walks & (for_axis < 0.5) & tune
    axis = jnp.arange(size) == (2 * for_axis * size).astype(int)
    new = jnp.where(is_blind, old + axis * normal[0] * 3 * 0.02**for_length, new)
    proposed = _straightened(memory, new)
    offered, extra = log_density(proposed)
    gain = offered - height + jacobian - _bent(memory, proposed)[1]
    gain += jnp.where(walks, 0, (FREEDOM + size) / 2 * jnp.log(spread(new) / spread(old)))
    accepted = jnp.isfinite(offered) & (jnp.log(for_test) < gain)
    if tune:
        change = (walks & ~is_blind) * (accepted - WALK_ACCEPTANCE) * 2 / jnp.sqrt(count + 10)
        memory = _learnt(memory, jnp.where(accepted, new, old))
        memory |= {"log_step": memory["log_step"] + change, "tuned": count + 1}
    return accepted, extra, memory


def update_in_turn(
    key: Array,
    log_density: Callable[[Array], tuple[Array, Any]],
    x: Array,
    height: Array,
    memories: dict[str, Array],
    groups: np.ndarray,
    tune: bool,
) -> tuple[Array, Any, dict[str, Array]]:
    """An `update` for each row of `groups`, which lists coordinates, with that row of `memories`.

    It returns the share that were accepted, and the by-product at the end if any was.
    """

    def one(carry: tuple[Array, Array], own: tuple) -> tuple[tuple[Array, Array], tuple]:
        (x, height), (key, group, memory) = carry, own

        def density(part: Array) -> tuple[Array, Any]:
            found, extra = log_density(moved := x.at[group].set(part))
            return found, ((moved, found), extra)

        accepted, (new, extra), memory = update(key, density, x[group], height, memory, tune)
        kept = jax.tree.map(lambda a, b: jnp.where(accepted, a, b), new, carry)
        return kept, (accepted, memory, extra if len(groups) == 1 else None)

    if len(groups) == 1:
        first = key, groups[0], jax.tree.map(lambda a: a[0], memories)
        accepted, memory, extra = one((x, height), first)[1]
        return accepted * 1.0, extra, jax.tree.map(lambda a: a[None], memory)
    inputs = random.split(key, len(groups)), groups, memories
    (x, _), (accepted, memories, _) = lax.scan(one, (x, height), inputs)
    return jnp.mean(accepted * 1.0), log_density(x)[1], memories


def update_at_once(
    key: Array,
    log_density: Callable[[Array], tuple[Array, Any]],
    x: Array,
    heights: Array,
    memories: dict[str, Array],
    groups: np.ndarray,
    tune: bool,
) -> tuple[Array, Any, dict[str, Array]]:
    """Like `update_in_turn`, for independent groups. `log_density` gives a height for each."""

    @jax.vmap
    def updates(key: Array, part: Array, height: Array, offered: Array, memory: Any) -> Any:
        return update(key, lambda proposed: (offered, proposed), part, height, memory, tune)

    # A proposal does not depend on the height that it turns out to have.
    known = random.split(key, len(groups)), x[groups], heights
    proposed = updates(*known, heights, memories)[1]
    accepted, _, memories = updates(*known, log_density(x.at[groups].set(proposed))[0], memories)
    x = x.at[groups].set(jnp.where(accepted[:, None], proposed, x[groups]))
    return jnp.mean(accepted * 1.0), log_density(x)[1], memories


def _learnt(memory: dict[str, Array], bent: Array) -> dict[str, Array]:
    """Rates weigh a point by the fifth power of its time, so the way to the bulk is forgotten."""
    rate, gap = 6 / (memory["tuned"] + 60), bent - memory["mean"]
    covariance = (1 - rate) * (memory["covariance"] + rate * jnp.outer(gap, gap))
    mean, width = memory["mean"] + rate * gap, jnp.sqrt(jnp.diagonal(covariance))
    # The mean of this is zero for a symmetric law, and it does not follow a shift of a normal one.
    lopsided = gap / width * (jnp.minimum(jnp.abs(gap) / width, 3) - 1.6)
    skew = memory["skew"] - rate * (memory["tuned"] > LEARNING) * jnp.clip(lopsided, -4, 4)
    bend = {"centre": mean, "width": width, "skew": jnp.clip(skew, -MAX_SKEW, MAX_SKEW)}
    return memory | bend | {"mean": mean, "covariance": covariance}
