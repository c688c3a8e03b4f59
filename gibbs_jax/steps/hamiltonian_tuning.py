"""The step size, the metric and the tallies that the two Hamiltonian kernels share.

The metric is a `scale`, a matrix or a vector of diagonal entries. The kernels move in whitened
coordinates z, where x = x0 + scale @ z, with unit mass. The scale is learned from secants: a jump
u in z and the fall v of the gradient along it, both taken within one update and so from one
conditional. The other sites' movement does not enter, and a Gaussian conditional is whitened
exactly when u = v, wherever the chain is and however badly it mixes.

Gains decay with the count of warm-up updates, so warm-up may stop at any time.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

LogDensity = Callable[[Array], Array]
Memory = dict[str, Any]

TARGET_ACCEPTANCE = 0.8
DIVERGENT_ENERGY = 1000.0
TALLIES = ("updates", "acceptance", "divergences")  # all that changes after warm-up


def start(scale: Array) -> Memory:
    zero = jnp.zeros((), scale.dtype)
    none = jnp.zeros((), jnp.int32)
    return {
        "scale": scale,
        "step_size": zero + 0.7,
        "tuned": zero,
        "updates": none,
        "acceptance": zero,
        "divergences": none,
    }


def push(scale: Array, z: Array) -> Array:
    """A displacement in x from one in whitened coordinates."""
    return scale * z if scale.ndim == 1 else jnp.sum(scale * z, axis=1)


def pull(scale: Array, gradient: Array) -> Array:
    """A gradient in whitened coordinates from one in x."""
    return scale * gradient if scale.ndim == 1 else jnp.sum(scale * gradient[:, None], axis=0)


def jittered_step_size(memory: Memory, uniform: Array, spread: float) -> Array:
    """Log-uniform below the step size, over many orders of magnitude while that is only a guess."""
    return memory["step_size"] * jnp.exp(-uniform * (spread + 8 / (1 + memory["tuned"]) ** 2))


def gain(memory: Memory) -> Array:
    return 1 / (1 + memory["tuned"] / 30)


def tune(memory: Memory, acceptance: Array, jump: Array, fall: Array, may_grow: Array) -> Memory:
    """Learn from one trajectory. Without `may_grow` the scale only shrinks."""
    # Near-certain acceptance says little about how much too small the step is: hurry at first.
    surplus = acceptance - TARGET_ACCEPTANCE + gain(memory) * (acceptance > 0.99)
    step_size = jnp.clip(memory["step_size"] * jnp.exp(gain(memory) * surplus), 1e-15, 1.6)
    rescale = _rescale_diagonal if memory["scale"].ndim == 1 else _rescale_dense
    scale = rescale(memory["scale"], jump, fall, memory["tuned"] + 1, may_grow)
    return memory | {
        "scale": jnp.where(jnp.all(jnp.isfinite(scale)), scale, memory["scale"]),
        "step_size": step_size,
        "tuned": memory["tuned"] + 1,
    }


def _rescale_dense(scale: Array, u: Array, v: Array, count: Array, may_grow: Array) -> Array:
    """Stretch along u and shrink along v. The two cancel on average when E[uu'] = E[vv']."""
    rate = jnp.minimum(1, (3 * len(u) + 10) / count)
    u_norm, v_norm = jnp.linalg.norm(u), jnp.linalg.norm(v)
    # One wild trajectory may do much early on, and little later.
    limit = 10 * 100**rate
    curvature = jnp.clip(v_norm / u_norm, jnp.where(may_grow, 1 / limit, 1), limit)
    u, v = u / u_norm, jnp.where(v_norm > 0, v / v_norm, u / u_norm)
    scale = scale + (jnp.sqrt(1 + rate / curvature) - 1) * jnp.outer(push(scale, u), u)
    return scale + (1 / jnp.sqrt(1 + rate * curvature) - 1) * jnp.outer(push(scale, v), v)


def _rescale_diagonal(scale: Array, u: Array, v: Array, count: Array, may_grow: Array) -> Array:
    """Move each scale towards where its jumps and its gradient's changes are equally large."""
    rate = jnp.minimum(1, 6 / count + 100 / count**1.5)
    balance = jnp.nan_to_num((u**2 - v**2) / (u**2 + v**2))
    return scale * jnp.exp(rate * jnp.minimum(balance, may_grow))


def record(memory: Memory, acceptance: Array, diverged: Array) -> Memory:
    updates = memory["updates"] + 1
    return memory | {
        "updates": updates,
        "acceptance": memory["acceptance"] + (acceptance - memory["acceptance"]) / updates,
        "divergences": memory["divergences"] + diverged,
    }


def report(memory: Memory) -> dict[str, Array]:
    """The mean acceptance probability and the number of divergences since warm-up ended."""
    return {
        "acceptance rate": jnp.where(memory["updates"] > 0, memory["acceptance"], jnp.nan),
        "divergences": memory["divergences"],
    }
