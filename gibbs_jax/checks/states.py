"""Valid states for the checks to start from. No verdict rests on how they are distributed."""

from collections.abc import Sequence

import jax
import numpy as np
from jax import lax

from gibbs_jax import random
from gibbs_jax.checks.compiling import quick_jit
from gibbs_jax.checks.density import JointDensity, Values
from gibbs_jax.checks.keys import new_keys
from gibbs_jax.engine.step import Key, State, Step


def valid_states(
    rng: np.random.Generator, joint: JointDensity, sweeps: Sequence[int]
) -> list[Values]:
    """The derived sampler's dispersed starts, each after the given number of sweeps."""
    from gibbs_jax.derive import derive

    sampler = derive(joint.original, joint.data)

    @quick_jit
    def state_after(start_key: Key, sweep_key: Key, count: jax.Array) -> Values:
        state = sampler.init(start_key)
        if any(sweeps):
            state = repeat(sweep_key, sampler.warmup, state, count)
        return joint.pick(sampler.values(state))

    states = [state_after(new_keys(rng), new_keys(rng), count) for count in sweeps]
    return jax.tree.map(np.asarray, states)


def repeat(key: Key, step: Step, state: State, count: jax.Array | int) -> State:
    return lax.fori_loop(0, count, lambda i, now: step(random.fold_in(key, i), now), state)
