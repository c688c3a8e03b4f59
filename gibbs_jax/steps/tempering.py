"""The exchanges of non-reversible parallel tempering, and the tuning of its ladder of powers.

Even and odd pairs of neighbours take turns, so a replica keeps its direction until an exchange is
rejected. Warm-up moves the rungs until all pairs reject alike (Syed and others).
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from gibbs_jax import random
from gibbs_jax.steps.hamiltonian_tuning import Flag, Memory

LEAST_POWER = 1e-6  # Not zero, so that constraints still hold and a flat prior stays proper.
TUNING_PERIOD = 32  # sweeps


def start(replicas: int) -> Memory:
    """The ladder runs from power 1 down. A `descent` is a replica's way from its end to power 1."""
    none = jnp.zeros((), jnp.int32)
    return {
        "powers": jnp.asarray(np.geomspace(1, LEAST_POWER, replicas), float),
        "rejections": jnp.zeros(replicas - 1),  # recent chances of rejection, by pair
        "descending": jnp.zeros(replicas, bool),
        "descents": none,
        "sweeps": none,
    }


def exchange(
    key: Array, log_likelihoods: Array, ladder: Memory, tune: Flag
) -> tuple[Array, Memory]:
    """For each rung, the rung whose replica it gets."""
    powers, sweeps, rungs = ladder["powers"], ladder["sweeps"] + 1, np.arange(len(log_likelihoods))
    log_ratio = -jnp.diff(powers) * jnp.diff(log_likelihoods)
    chance = jnp.nan_to_num(jnp.exp(jnp.minimum(log_ratio, 0)))
    swaps = (random.uniform(key, chance.shape) < chance) & (rungs[:-1] % 2 == sweeps % 2)
    order = rungs + jnp.pad(swaps, (0, 1)) - jnp.pad(swaps, (1, 0))

    descending = ladder["descending"][order]
    rejections = ladder["rejections"] + (1 - chance - ladder["rejections"]) * 2 / TUNING_PERIOD
    # The rungs move half the way to equal steps of the barrier, which is the sum of the rejections.
    barrier = jnp.cumsum(jnp.pad(rejections + 1e-3, (1, 0)))
    equal = jnp.interp(barrier[-1] * rungs / rungs[-1], barrier, jnp.log(powers))
    tuned = jnp.sqrt(powers * jnp.exp(equal))
    return jnp.asarray(order), {
        "powers": jnp.where(tune & (sweeps % TUNING_PERIOD == 0), tuned, powers),
        "rejections": rejections,
        "descending": (descending & (rungs > 0)) | (rungs == rungs[-1]),
        "descents": ladder["descents"] + (descending[0] & jnp.logical_not(tune)),
        "sweeps": sweeps,
    }
