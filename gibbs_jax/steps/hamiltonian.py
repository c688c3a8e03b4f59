"""Hamiltonian Monte Carlo with a dense metric, for blocks of up to about 64 coordinates.

The step size and the trajectory's duration are jittered, so that no period of the dynamics or
narrow region defeats every update. The density may change between updates: nothing is cached.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from gibbs_jax import random
from gibbs_jax.steps import hamiltonian_tuning as tuning
from gibbs_jax.steps.hamiltonian_tuning import LogDensity, Memory, report

__all__ = ["report", "start", "transition", "update"]

MAX_STEPS = 256


class _Point(NamedTuple):
    """A point of a trajectory in whitened coordinates, with the origin at its start."""

    z: Array
    momentum: Array
    gradient: Array
    height: Array

    @property
    def energy(self) -> Array:
        return jnp.sum(self.momentum**2) / 2 - self.height


def start(x: Array, scale: Array | None = None) -> Memory:
    """`scale` is a guess at a square root of the covariance; the default is the identity."""
    scale = jnp.eye(len(x), dtype=x.dtype) if scale is None else scale
    return tuning.start(scale) | {"duration": jnp.asarray(1.5, x.dtype)}


def update(
    key: Array, log_density: LogDensity, x: Array, memory: Memory, tune: bool
) -> tuple[Array, Memory]:
    """One trajectory, accepted or rejected."""
    x, _, memory = transition(key, log_density, x, memory, tune)
    return x, memory


def transition(
    key: Array, log_density: LogDensity, x: Array, memory: Memory, tune: bool
) -> tuple[Array, Array, Memory]:
    """Like `update`, but also return the log density at the new point."""
    size = len(x)
    # One call makes all the noise: half the squared length of a normal pair is exponential.
    noise = random.normal(key, (size + 6,), x.dtype)
    exponential = (noise[size : size + 3] ** 2 + noise[size + 3 :] ** 2) / 2
    uniform = jnp.exp(-exponential)

    duration = memory["duration"] * (0.4 + 1.2 * uniform[0])
    step_size = tuning.jittered_step_size(memory, uniform[1], spread=0.5)
    # Long trajectories are wasted while the metric is still wrong.
    steps = jnp.clip(jnp.ceil(duration / step_size), 1, jnp.minimum(8 + memory["tuned"], MAX_STEPS))
    step_size = jnp.minimum(step_size, duration / steps)

    def whitened(z: Array) -> tuple[Array, Array]:
        height, gradient = jax.value_and_grad(log_density)(x + tuning.push(memory["scale"], z))
        return height.astype(x.dtype), tuning.pull(memory["scale"], gradient)

    first, last = _integrate(whitened, noise[:size], step_size, steps)
    error = last.energy - first.energy
    at_wall = ~jnp.isfinite(error)
    acceptance = jnp.where(at_wall, 0, jnp.exp(-jnp.maximum(error, 0)))
    accepted = ~at_wall & (error < exponential[2])
    x = jnp.where(accepted, x + tuning.push(memory["scale"], last.z), x)
    height = jnp.where(accepted, last.height, first.height)

    if not tune:
        diverged = ~at_wall & (error > tuning.DIVERGENT_ENERGY)
        return x, height, tuning.record(memory, acceptance, diverged)
    return x, height, _tune(memory, first, last, acceptance, at_wall)


def _integrate(
    whitened: Callable[[Array], tuple[Array, Array]],
    momentum: Array,
    step_size: Array,
    steps: Array,
) -> tuple[_Point, _Point]:
    """The two ends of a leapfrog trajectory, which stops early at a wall or on diverging."""

    def unfinished(carry: tuple[Array, _Point, _Point]) -> Array:
        taken, first, last = carry
        return (taken <= steps) & (last.energy - first.energy <= tuning.DIVERGENT_ENERGY)

    def leapfrog(carry: tuple[Array, _Point, _Point]) -> tuple[Array, _Point, _Point]:
        taken, first, last = carry
        # A first step of length zero finds the initial gradient, so it is compiled only once.
        step = jnp.where(taken == 0, 0, step_size)
        momentum = last.momentum + step / 2 * last.gradient
        z = last.z + step * momentum
        height, gradient = whitened(z)
        last = _Point(z, momentum + step / 2 * gradient, gradient, height)
        first = first._replace(
            gradient=jnp.where(taken == 0, gradient, first.gradient),
            height=jnp.where(taken == 0, height, first.height),
        )
        return taken + 1, first, last

    zeros, zero = jnp.zeros_like(momentum), jnp.zeros_like(steps)
    origin = _Point(zeros, momentum, zeros, zero)
    _, first, last = lax.while_loop(unfinished, leapfrog, (zero, origin, origin))
    return first, last


def _tune(memory: Memory, first: _Point, last: _Point, acceptance: Array, at_wall: Array) -> Memory:
    """A wall says that the trajectory was too long, and nothing about the step size."""
    # Under a Gaussian, this share of trajectories of a good duration have turned back.
    target = 0.1 + 0.35 * len(last.z) ** -0.5
    turned = at_wall | (jnp.sum(last.z * last.momentum) < 0)
    weight = jnp.where(at_wall, 1, acceptance) * tuning.gain(memory)
    duration = jnp.clip(memory["duration"] * jnp.exp(weight * (target - turned)), 1e-15, 30)
    return tuning.tune(
        memory,
        jnp.where(at_wall, tuning.TARGET_ACCEPTANCE, acceptance),
        last.z,
        jnp.where(at_wall, jnp.nan, first.gradient - last.gradient),
        # Between walls a flat density would stretch the scale without end.
        may_grow=duration > 0.5,
    ) | {"duration": duration}
