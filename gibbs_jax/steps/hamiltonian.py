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
from gibbs_jax.steps.climbing import LogDensity, pull, push
from gibbs_jax.steps.hamiltonian_tuning import Flag, Memory, report

__all__ = ["Noise", "draw_noise", "report", "start", "transition", "update"]

MAX_STEPS = 256
MAX_DURATION = 20.0
TARGET_ACCEPTANCE = 0.9


class Noise(NamedTuple):
    normal: Array  # one for each coordinate
    exponential: Array  # three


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
    return tuning.start(scale) | {
        "duration": jnp.asarray(1.5, x.dtype),
        "slowest": jnp.full_like(x, len(x) ** -0.5),
        "offset": jnp.zeros_like(x),  # whitened, from the mean of recent points
        "squares": jnp.ones(2, x.dtype),  # the mean squared offset and jump along "slowest"
    }


def update(
    key: Array, log_density: LogDensity, x: Array, memory: Memory, tune: Flag
) -> tuple[Array, Memory]:
    """One trajectory, accepted or rejected."""
    memory = tuning.survey(log_density, x, memory, tune)
    x, _, memory = transition(draw_noise(key, x), log_density, x, memory, tune)
    return x, memory


def draw_noise(key: Array, like: Array) -> Noise:
    """The noise for points shaped `like`, in one call: every further one slows compilation.

    Half the squared length of a pair of standard normals is a standard exponential.
    """
    *shape, size = like.shape
    # The barrier keeps XLA from compiling a copy of the generator into each use.
    normal = lax.optimization_barrier(random.normal(key, (*shape, size + 6), like.dtype))
    pairs = normal[..., size : size + 3] ** 2 + normal[..., size + 3 :] ** 2
    return Noise(normal[..., :size], pairs / 2)


def transition(
    noise: Noise, log_density: LogDensity, x: Array, memory: Memory, tune: Flag
) -> tuple[Array, Array, Memory]:
    """Like `update`, but from given noise, and also return the log density at the new point."""
    uniform = jnp.exp(-noise.exponential)
    duration = memory["duration"] * (0.3 + 1.4 * uniform[0])
    step_size = tuning.jittered_step_size(memory, uniform[1], spread=0.5)
    # Long trajectories are wasted while the metric is still wrong.
    steps = jnp.clip(jnp.ceil(duration / step_size), 1, jnp.minimum(8 + memory["tuned"], MAX_STEPS))
    step_size = jnp.minimum(step_size, duration / steps)

    def whitened(z: Array) -> tuple[Array, Array]:
        height, gradient = jax.value_and_grad(log_density)(x + push(memory["scale"], z))
        return height.astype(x.dtype), pull(memory["scale"], gradient)

    first, last, taken = _integrate(whitened, noise.normal, step_size, steps)
    error = last.energy - first.energy
    at_wall = ~jnp.isfinite(error)
    acceptance = jnp.where(at_wall, 0, jnp.exp(-jnp.maximum(error, 0)))
    accepted = ~at_wall & (error < noise.exponential[2])
    jump = jnp.where(accepted, last.z, 0)
    x = x + push(memory["scale"], jump)
    height = jnp.where(accepted, last.height, first.height)

    diverged = ~at_wall & (error > tuning.DIVERGENT_ENERGY)

    def tuned() -> Memory:
        # A wall says nothing about the step size, unless the very first step met it.
        surplus = jnp.where(
            at_wall & (taken > 1), 0, acceptance - tuning.target(memory, TARGET_ACCEPTANCE)
        )
        fall = jnp.where(at_wall, jnp.nan, first.gradient - last.gradient)
        return tuning.tune(_tune_duration(memory, jump, at_wall), surplus, diverged, last.z, fall)

    return (
        x,
        height,
        tuning.either(tune, tuned, lambda: tuning.record(memory, acceptance, diverged)),
    )


def _integrate(
    whitened: Callable[[Array], tuple[Array, Array]],
    momentum: Array,
    step_size: Array,
    steps: Array,
) -> tuple[_Point, _Point, Array]:
    """A leapfrog trajectory's two ends and its steps. It stops at a wall or on diverging."""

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
    taken, first, last = lax.while_loop(unfinished, leapfrog, (zero, origin, origin))
    return first, last, taken - 1


def _tune_duration(memory: Memory, jump: Array, at_wall: Array) -> Memory:
    """Give the slowest direction a little over a quarter of its period, 2 pi times its spread.

    That direction is the principal axis of the chain's recent points, found by Oja's rule. Other
    sites may widen the spread along it beyond the conditional's, but they cannot lengthen the
    jumps, so those bound the duration too. Walls shorten it.
    """
    slowest, rate = memory["slowest"], tuning.gain(memory)
    offset = (1 - rate / 2) * (memory["offset"] + jump)
    along = jnp.sum(slowest * jnp.stack([offset, jump]), axis=1)
    squares = memory["squares"] + rate / 3 * (along**2 - memory["squares"])
    squares /= 1 + 2 * rate * at_wall
    slowest += rate * along[0] * offset / (1 + jnp.sum(offset**2))
    duration = jnp.min(jnp.array([1.9, 2.2], jump.dtype) * jnp.sqrt(squares))
    return memory | {
        "duration": jnp.clip(duration, 1, MAX_DURATION),
        "slowest": slowest / jnp.linalg.norm(slowest),
        "offset": offset,
        "squares": squares,
    }
