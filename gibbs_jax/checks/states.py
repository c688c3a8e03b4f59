"""Valid states for the checks to start from. No verdict rests on how they are distributed."""

from collections.abc import Sequence

import jax
import numpy as np
from jax import lax

from gibbs_jax import random
from gibbs_jax.checks.compiling import quick_jit
from gibbs_jax.checks.density import JointDensity, Values
from gibbs_jax.checks.keys import new_keys
from gibbs_jax.derive.sampler import derive
from gibbs_jax.engine.step import Key, State, Step


def valid_states(
    rng: np.random.Generator, joint: JointDensity, sweeps: Sequence[int]
) -> list[Values]:
    """The derived sampler's dispersed starts, each after the given number of sweeps."""
    sampler = derive(joint.model, joint.data)

    @quick_jit
    def run(start_key: Key, sweep_key: Key, count: jax.Array) -> tuple[State, Values]:
        start = sampler.init(start_key)
        state = repeat(sweep_key, sampler.warmup, start, count) if any(sweeps) else start
        return start, joint.pick(sampler.values(state))

    runs = jax.tree.map(np.asarray, [run(new_keys(rng), new_keys(rng), n) for n in sweeps])
    for start, _ in runs:
        sampler.check_start(start)
    return [values for _, values in runs]


def repeat(key: Key, step: Step, state: State, count: jax.Array | int) -> State:
    return lax.fori_loop(0, count, lambda i, now: step(random.fold_in(key, i), now), state)
