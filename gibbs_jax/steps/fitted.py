"""Independence Metropolis-Hastings from a fitted proposal, for a block whose density is fixed.

A draw costs one evaluation of the density. Alone such a chain sticks wherever the proposal is too
thin, so a Hamiltonian companion runs every `period` sweeps. Warm-up sets the period from the
acceptance rate and from the importance weights at the points that the chain visits. Where either
is poor the proposal stands down: the companion runs on every sweep, and does the work.

After warm-up the proposed point and its weight depend on the key and on frozen tuning alone, so
the engine can evaluate many sweeps' proposals at once.
"""

import jax.numpy as jnp
from jax import Array, lax

from gibbs_jax import random
from gibbs_jax.steps import fitted_learning, hamiltonian, modes
from gibbs_jax.steps.fitted_proposal import draw, log_weight
from gibbs_jax.steps.hamiltonian_tuning import TALLIES, LogDensity, Memory

MAX_PERIOD = 256
MAX_WARMUP_PERIOD = 16
MAX_WEIGHT = 100.0


def start(
    key: Array, log_density: LogDensity, starts: Array, merge_ties: bool | Array = False
) -> tuple[Array, Memory]:
    """Fit the proposal from the rows of `starts`, and return an overdispersed point.

    With `merge_ties`, modes of equal height are taken for relabellings, and only one is kept.
    Call `refresh` before the first `update`.
    """
    found = modes.find(log_density, starts, merge_ties)
    fit = fitted_learning.fit(key, log_density, found)
    period = _period(fit.mean_weight)
    # A poor fit may sit in the neck of a funnel, which is no place for the companion to start.
    poor = period == 1
    x = jnp.where(poor, found.origin[jnp.argmax(found.log_mass)], fit.dispersed)
    scale = fit.proposal["scale"][jnp.argmax(fit.proposal["share"])]
    zero, none = jnp.zeros((), x.dtype), jnp.zeros((), jnp.int32)
    return x, {
        "proposal": fit.proposal,
        "log_weight": zero + jnp.inf,
        "companion": hamiltonian.start(x, scale),
        "period": period,
        "mean_weight": fit.mean_weight,
        "warmup_acceptance": 1 / fit.mean_weight,
        "tuned": none,
        "updates": none,
        "accepted": none,
    }


def refresh(log_density: LogDensity, x: Array, memory: Memory) -> Memory:
    """Recompute what is cached about `x`, after it or the density may have changed."""
    return memory | {"log_weight": log_weight(memory["proposal"], x, log_density(x))}


def update(
    key: Array, log_density: LogDensity, x: Array, memory: Memory, tune: bool
) -> tuple[Array, Memory]:
    """One proposal, and then the companion if it is due."""
    proposal = memory["proposal"]
    proposal_key, companion_key = random.split(key)
    proposed, exponential = draw(proposal_key, proposal)
    proposed_weight = log_weight(proposal, proposed, log_density(proposed))
    threshold = jnp.where(proposed_weight < jnp.inf, proposed_weight + exponential, -jnp.inf)
    accepted = threshold > memory["log_weight"]
    x = jnp.where(accepted, proposed, x)
    weight = jnp.where(accepted, proposed_weight, memory["log_weight"])

    def accompany(carry: tuple[Array, Array, Array, Memory]) -> tuple[Array, Array, Array, Memory]:
        due, x, _, companion = carry
        # Depending on the loop's own state keeps the noise from being drawn on idle sweeps.
        key = random.fold_in(companion_key, due.astype(jnp.uint32))
        x, height, moved = hamiltonian.transition(key, log_density, x, frozen | companion, tune)
        return ~due, x, log_weight(proposal, x, height), {name: moved[name] for name in companion}

    frozen = memory["companion"]
    live = frozen if tune else {name: frozen[name] for name in TALLIES}
    count = memory["tuned" if tune else "updates"] + 1
    period = jnp.minimum(memory["period"], MAX_WARMUP_PERIOD) if tune else memory["period"]
    # A loop, because under vmap a branch would run on every sweep.
    carry = (count & (period - 1) == 0, x, weight, live)
    _, x, weight, live = lax.while_loop(lambda carry: carry[0], accompany, carry)

    memory = memory | {"log_weight": weight, "companion": frozen | live}
    if tune:
        return x, _tune(memory | {"tuned": count}, accepted)
    return x, memory | {"updates": count, "accepted": memory["accepted"] + accepted}


def report(memory: Memory) -> dict[str, Array]:
    """Figures since warm-up ended. A companion share of 1 says that the proposal stood down."""
    return {
        "proposal acceptance rate": memory["accepted"] / memory["updates"],
        "companion share": 1 / memory["period"],
        # A companion that seldom runs is barely tuned, and the draws do not rest on it.
        "divergences": memory["companion"]["divergences"] * (memory["period"] <= 4),
    }


def _tune(memory: Memory, accepted: Array) -> Memory:
    """Track how long the chain waits at a point, which is about that point's weight."""
    weight = jnp.minimum(jnp.exp(memory["log_weight"] - memory["proposal"]["log_mass"]), MAX_WEIGHT)
    recent = 2 / (memory["tuned"].astype(weight.dtype) + 100)
    mean_weight = memory["mean_weight"] + recent * (weight - memory["mean_weight"])
    acceptance = memory["warmup_acceptance"] + recent * (accepted - memory["warmup_acceptance"])
    return memory | {
        "mean_weight": mean_weight,
        "warmup_acceptance": acceptance,
        "period": _period(jnp.maximum(mean_weight, 1 / acceptance)),
    }


def _period(wait: Array) -> Array:
    """From 256 sweeps for a mean wait near 1, down to every sweep for a wait above 5.

    Periods are powers of two, so that chains under vmap run their companions together.
    """
    halvings = jnp.clip(jnp.nan_to_num(3.3 * jnp.log2(wait), nan=8), 0, 8)
    return MAX_PERIOD >> halvings.astype(jnp.int32)
