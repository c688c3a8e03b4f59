"""Hamiltonian Monte Carlo, with a dense metric or a diagonal one that is corrected in low rank.

The step size and the trajectory's duration are jittered, so that no period of the dynamics or
narrow region defeats every update. The density may change between updates.

A step of size a is a leapfrog with kicks of tan(a / 2) and a drift of sin(a). Under a standard
normal, whatever its mean, that is a rotation by the angle a and keeps the energy exactly. So the
error comes only from what the metric does not whiten, and does not grow with the dimension of the
rest.

A trajectory whose error is large is repeated with shorter steps, so a chain does not stick where
the density is stiff. Its end is accepted only if the way back would be repeated as often.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from gibbs_jax import random
from gibbs_jax.steps import hamiltonian_metric as metric
from gibbs_jax.steps import hamiltonian_tuning as tuning
from gibbs_jax.steps.climbing import LogDensity, pull, push
from gibbs_jax.steps.gaussian import product
from gibbs_jax.steps.hamiltonian_tuning import Flag, Memory, report

__all__ = ["Known", "Noise", "advance", "draw_noise", "report", "start", "transition", "update"]

MAX_STEPS = 1024
MAX_DURATION = 20.0
TARGET_ACCEPTANCE = 0.82
# So large an error is rare at that rate, unless the density is much stiffer in some places.
RETRIED_ENERGY, RETRY_PENALTY = 3.0, 2.0
RETRIES, REFINEMENT = 2, 4
MAX_DENSE_SIZE = 64
_FUSED = 16  # Up to this order, a matrix product is faster as a sum.


class Noise(NamedTuple):
    normal: Array  # one for each coordinate
    exponential: Array  # three


class Known(NamedTuple):
    """A point. If it is `valid`, its log density and gradient need not be computed again."""

    x: Array
    height: Array
    gradient: Array
    valid: Array

    @classmethod
    def only(cls, x: Array) -> "Known":
        return cls(x, jnp.zeros((), x.dtype), jnp.zeros_like(x), jnp.array(False))


class _Point(NamedTuple):
    """A point of a trajectory, and its way from the start: as it is, and whitened."""

    at: Known
    way: Array
    z: Array
    momentum: Array
    force: Array

    @property
    def energy(self) -> Array:
        return jnp.sum(self.momentum**2) / 2 - self.at.height


class _Run(NamedTuple):
    first: _Point
    last: _Point
    taken: Array
    error: Array


def start(x: Array, scale: Array | None = None) -> Memory:
    """`scale` is a guess at a square root of the covariance; the default is the identity."""
    if scale is None:
        scale = jnp.eye(len(x), dtype=x.dtype) if len(x) <= MAX_DENSE_SIZE else jnp.ones_like(x)
    correction = {"correction": metric.start(x)} if scale.ndim == 1 else {}
    return (tuning.start(scale) | correction) | {
        "duration": jnp.asarray(1.5, x.dtype),
        "squares": jnp.ones((2, len(x)), x.dtype),  # each coordinate's mean squared jump and speed
    }


def update(
    key: Array, log_density: LogDensity, x: Array, memory: Memory, tune: Flag
) -> tuple[Array, Memory]:
    """One trajectory, accepted or rejected."""
    end, memory = advance(key, log_density, Known.only(x), memory, tune)
    return end.x, memory


def advance(
    key: Array, log_density: LogDensity, known: Known, memory: Memory, tune: Flag
) -> tuple[Known, Memory]:
    """Like `update`, but it can take up the gradient that the last one left."""
    memory = tuning.survey(log_density, known.x, memory, tune)
    return _transition(draw_noise(key, known.x), log_density, known, memory, tune)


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
    end, memory = _transition(noise, log_density, Known.only(x), memory, tune)
    return end.x, end.height, memory


def _transition(
    noise: Noise, log_density: LogDensity, known: Known, memory: Memory, tune: Flag
) -> tuple[Known, Memory]:
    duration = memory["duration"] * (0.3 + 1.4 * jnp.exp(-noise.exponential[0]))
    step_size = tuning.jittered_step_size(memory, noise.exponential[1], 0.2, tune)
    # Long trajectories are wasted while the metric is still wrong.
    steps = jnp.clip(jnp.ceil(duration / step_size), 1, jnp.minimum(8 + memory["tuned"], MAX_STEPS))
    step_size = jnp.minimum(step_size, duration / steps)

    # From a start far up a slope, the first trajectories would fly as far out on the other side.
    limit = jnp.where(tune, jnp.exp(memory["tuned"] ** 2 / 60), jnp.inf)
    is_settled = jnp.logical_not(tune) | (memory["tuned"] > tuning.SETTLED)
    levels = is_settled * sum(steps * REFINEMENT ** (k + 1) <= MAX_STEPS for k in range(RETRIES))

    def run(known: Known, momentum: Array, level: Array) -> _Run:
        finer = jnp.asarray(REFINEMENT ** jnp.maximum(level, 0), steps.dtype)
        sizes = jnp.stack([jnp.tan(step_size / finer / 2), jnp.sin(step_size / finer)])
        count = steps * finer
        if learns:  # A probe is one drift with no kick.
            sizes = jnp.where(level < 0, jnp.arange(2), sizes)
            count = jnp.where(level < 0, 1, count)
        first, last, taken = _integrate(log_density, memory, known, momentum, sizes, count, limit)
        # So far off, the energy may be mostly rounding error, which no shorter step would mend.
        slack = 16 * jnp.finfo(steps.dtype).eps * jnp.abs(first.at.height)
        slack = jnp.where(tune & (memory["tuned"] < 3 * tuning.SETTLED), slack, 0)
        error = last.energy - first.energy
        return _Run(first, last, taken, error - jnp.clip(error, -slack, slack))

    learns = "correction" in memory and tune is not False
    axis, due = metric.probe(memory["correction"], memory["tuned"] + 1) if learns else (None, False)
    (first, last, taken, error), probed, level, accepted = _retried(
        run, known, noise, levels, axis, due & tune
    )
    at_wall = ~jnp.isfinite(error)
    acceptance = jnp.where(at_wall | (level > 0), 0, jnp.exp(-jnp.maximum(error, 0)))
    diverged = ~at_wall & (error > tuning.DIVERGENT_ENERGY)
    fall = jnp.where(at_wall, jnp.nan, first.force - last.force)
    # The secants are kept out of the branch, which would copy them.
    rest = {name: x for name, x in memory.items() if name != "correction"}

    def tuned() -> Memory:
        # A wall says nothing about the step size, unless the very first step met it.
        surplus = jnp.where(
            at_wall & (taken > 1), 0, acceptance - tuning.target(memory, TARGET_ACCEPTANCE)
        )
        surplus -= RETRY_PENALTY * level
        jump = jnp.where(accepted, last.at.x - first.at.x, 0)
        timed = _tune_duration(rest, jump, _push(memory, noise.normal), at_wall)
        # A jump on the way to the bulk is long whatever the periods are.
        climbs = last.at.height - first.at.height > 10 + 4 * len(jump) ** 0.5
        timed = jax.tree.map(partial(jnp.where, climbs), rest, timed)
        return tuning.tune(timed, surplus, diverged, last.z, fall)

    after = memory | tuning.either(tune, tuned, lambda: tuning.record(rest, acceptance, diverged))
    if learns:
        ends = jax.tree.map(lambda *x: jnp.stack(x), last, probed)
        secants = jnp.stack([ends.at.x - first.at.x, first.at.gradient - ends.at.gradient], axis=1)
        lengths = jnp.linalg.norm(jnp.hstack([ends.z, first.force - ends.force]), axis=1)
        secants /= jnp.where(jnp.stack([diverged | at_wall, ~due]), jnp.inf, lengths)[:, None, None]
        diagonal = jnp.where(memory["tuned"] < metric.FIRST_FIT, after["scale"], memory["scale"])
        after["correction"], after["scale"] = metric.learn(
            memory["correction"], diagonal, secants, after["tuned"], tune
        )
    return jax.tree.map(partial(jnp.where, accepted), last.at, first.at), after


def _retried(
    run: Callable[[Known, Array, Array], _Run],
    known: Known,
    noise: Noise,
    levels: Array,
    axis: Array | None,
    probes: Flag,
) -> tuple[_Run, _Point, Array, Array]:
    """The first run whose error is small, a probe's end, the run's level, and its acceptance.

    One loop makes the probe along `axis`, as level -1, the runs forward and those back, so that the
    gradient is compiled once.
    """

    def attempt(carry: tuple[_Run, _Point, Array, Array, Array, Array]) -> tuple:
        kept, probed, level, back, _, _ = carry  # `back` is the level of the run back, or -1.
        returns = back >= 0
        momentum = noise.normal if axis is None else jnp.where(level < 0, axis, noise.normal)
        ends = (kept.last.at, -kept.last.momentum, back), (kept.first.at, momentum, level)
        new = run(*jax.tree.map(partial(jnp.where, returns), *ends))
        is_finite = jnp.isfinite(new.error)
        fails = is_finite & (jnp.abs(new.error) > RETRIED_ENERGY)
        again = (level < 0) | (~returns & fails & (level < levels))
        accepted = jnp.where(returns, fails, is_finite & (new.error < noise.exponential[2]))
        going = again | (accepted & (back + 1 < level))
        kept = jax.tree.map(partial(jnp.where, returns), kept, new)
        if axis is not None:
            probed = jax.tree.map(partial(jnp.where, level < 0), new.last, probed)
        return kept, probed, level + again, jnp.where(again, back, back + 1), accepted, going

    origin, zero = _Point(known, *[jnp.zeros_like(known.x)] * 4), jnp.zeros_like(known.height)
    level = -jnp.asarray(probes, jnp.int32)
    first: tuple = _Run(origin, origin, zero, zero), origin, level, jnp.int32(-1), False, True
    kept, probed, level, _, accepted, _ = lax.while_loop(lambda carry: carry[-1], attempt, first)
    return kept, probed, level, accepted


def _push(memory: Memory, z: Array) -> Array:
    scale = memory["scale"]
    if scale.ndim == 1:
        return scale * metric.stretched(memory["correction"], z)
    return push(scale, z) if len(z) <= _FUSED else product(scale, z)


def _pull(memory: Memory, gradient: Array) -> Array:
    scale = memory["scale"]
    if scale.ndim == 1:
        return metric.stretched(memory["correction"], scale * gradient)
    return pull(scale, gradient) if len(gradient) <= _FUSED else product(gradient, scale)


def _integrate(
    log_density: LogDensity,
    memory: Memory,
    known: Known,
    momentum: Array,
    sizes: Array,
    steps: Array,
    limit: Array,
) -> tuple[_Point, _Point, Array]:
    """A trajectory's two ends and its steps. It stops at a wall or on diverging.

    `sizes` are the kick and the drift. It is reversible only if there is no `limit` on the speed.
    """
    kinetic = jnp.sum(momentum**2) / 2

    def unfinished(carry: tuple[Array, Known, _Point]) -> Array:
        taken, first, last = carry
        return (taken <= steps) & (last.energy - kinetic + first.height <= tuning.DIVERGENT_ENERGY)

    def leapfrog(carry: tuple[Array, Known, _Point]) -> tuple[Array, Known, _Point]:
        taken, first, last = carry
        # A first step of length zero finds the initial gradient, so it is compiled only once.
        kick, drift = jnp.where(taken == 0, 0, sizes)
        momentum = jnp.clip(last.momentum + kick * last.force, -limit, limit)
        way, z = last.way + drift * _push(memory, momentum), last.z + drift * momentum
        x = lax.optimization_barrier(known.x + way)
        height, gradient = jax.value_and_grad(log_density)(x)
        at, force = Known(x, height.astype(x.dtype), gradient, first.valid), _pull(memory, gradient)
        first = first._replace(
            gradient=jnp.where(taken == 0, gradient, first.gradient),
            height=jnp.where(taken == 0, at.height, first.height),
        )
        return taken + 1, first, _Point(at, way, z, momentum + kick * force, force)

    zeros = jnp.zeros_like(momentum)
    begin = jax.tree.map(partial(jnp.where, known.valid), known, Known.only(known.x))
    begin = begin._replace(valid=jnp.array(True))
    origin = _Point(begin, zeros, zeros, momentum, _pull(memory, begin.gradient))
    carry = known.valid.astype(steps.dtype), begin, origin
    taken, first, last = lax.while_loop(unfinished, leapfrog, carry)
    return _Point(first, zeros, zeros, momentum, _pull(memory, first.gradient)), last, taken - 1


def _tune_duration(memory: Memory, jump: Array, velocity: Array, at_wall: Array) -> Memory:
    """Give the slowest coordinates a little over a quarter of their period.

    A coordinate that moves freely jumps as far as the trajectory is long, and the duration then
    grows. Once it turns back, its jumps are about 1.4 spreads. Walls shorten the duration.
    """
    scale, rate = memory["scale"], 1 / (10 + memory["tuned"] / 10)
    unit = scale**2 if scale.ndim == 1 else jnp.sum(scale**2, axis=1)
    jumps, speeds = memory["squares"]
    speeds += rate * (velocity**2 / unit - speeds)
    jumps += rate * (jump**2 / unit - jumps)
    jumps = jnp.maximum(jumps / (1 + 4 * rate * at_wall), speeds / 10)
    times = jumps / speeds
    weights = (times / times.max()) ** 6  # The largest alone would mostly be noise.
    duration = jnp.clip(1.4 * jnp.sqrt(jnp.sum(weights * times) / weights.sum()), 1, MAX_DURATION)
    return memory | {"duration": duration, "squares": jnp.stack([jumps, speeds])}
