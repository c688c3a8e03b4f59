"""Independence Metropolis-Hastings from a fitted proposal, for a block whose density is fixed.

A draw costs one evaluation of the density. Alone such a chain sticks wherever the proposal is too
thin, so one sweep in every `period` goes to a Hamiltonian companion instead. Where the importance
weights are poor the proposal stands down: the companion takes all but a few sweeps, which are kept
for jumps between modes.

`start` fits the proposal, from a fixed key so that the engine can do it once for all chains. In
warm-up only the companion moves, which tunes it and puts the fit to an independent test: the period
is set by the weights of the points that it visits. The proposed point and its weight depend on the
key and on the frozen fit alone, so the engine can evaluate many sweeps' proposals at once.
"""

from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
from jax import Array, lax

from gibbs_jax import random
from gibbs_jax.engine.state import fixed_key
from gibbs_jax.steps import fitted_learning, hamiltonian, modes
from gibbs_jax.steps.fitted_proposal import draw, log_weight
from gibbs_jax.steps.hamiltonian_tuning import Flag, Memory
from gibbs_jax.steps.modes import LogDensity

T = TypeVar("T")

# Periods are powers of two, so that chains under vmap run their companions together.
MAX_PERIOD = 256
MAX_WARMUP_PERIOD = 8
STOOD_DOWN_PERIOD = 8  # of the proposal, once it has stood down
MAX_WEIGHT = 100.0
_TUNED = ("companion", "period", "mean_weight")


def start(
    key: Array, log_density: LogDensity, starts: Array, merge_ties: bool | Array = False
) -> tuple[Array, Memory]:
    """Fit the proposal from the rows of `starts`, and draw an overdispersed point from `key`.

    With `merge_ties`, modes of equal height are taken for relabellings, and only one is kept.
    Call `refresh` before the first `update`.
    """
    found = modes.find(log_density, starts, merge_ties)
    fit = fitted_learning.fit(fixed_key(1), log_density, found)
    period = _period(fit.mean_weight)
    size, climbs = len(fit.points), len(found.origin)
    uniform = random.uniform(key, (size + 2 * climbs,), starts.dtype)
    gumbel = -jnp.log(-jnp.log(uniform))
    dispersed = fit.points[jnp.argmax(fit.log_chance + gumbel[:size])]
    # A poor fit may sit in the neck of a funnel, which is no place for the companion to start. It
    # takes the origin of a good climb among a quarter of them, so that chains can still disagree.
    merit = jnp.maximum(found.reached - found.reached.max(), -1e4) + gumbel[size:-climbs]
    origin = found.origin[jnp.argmax(merit - 1e5 * (uniform[-climbs:] > 0.25))]
    x = jnp.where(period == 1, origin, dispersed)
    scale = fit.proposal["scale"][jnp.argmax(fit.proposal["share"])]
    none = jnp.zeros((), jnp.int32)
    return x, {
        "proposal": fit.proposal,
        "log_weight": jnp.full((), jnp.inf, x.dtype),
        "companion": hamiltonian.start(x, scale),
        "period": period,
        "mean_weight": fit.mean_weight,
        "tuned": none,
        "updates": none,
        "accepted": none,
    }


def refresh(log_density: LogDensity, x: Array, memory: Memory) -> Memory:
    """Recompute what is cached about `x`, after it or the density may have changed."""
    return memory | {"log_weight": log_weight(memory["proposal"], x, log_density(x))}


def update(
    key: Array, log_density: LogDensity, x: Array, memory: Memory, tune: Flag
) -> tuple[Array, Memory]:
    """One proposal, or one trajectory of the companion if that is due."""
    proposal, period, weight = memory["proposal"], memory["period"], memory["log_weight"]
    sampling = jnp.logical_not(tune)
    count = memory["updates"] + sampling
    due = (count & (period - 1) == 0) & ((period > 1) | (count & (STOOD_DOWN_PERIOD - 1) != 1))
    due = jnp.where(tune, memory["tuned"] & (period - 1) & (MAX_WARMUP_PERIOD - 1) == 0, due)

    # The schedule ignores the state and the noise, so the two moves can share one draw of it.
    noise = hamiltonian.draw_noise(key, x)
    if tune is not True:
        proposed = draw(proposal, noise)
        offered = log_weight(proposal, proposed, log_density(proposed))
        threshold = jnp.where(offered < jnp.inf, offered + noise.exponential[2], -jnp.inf)
        accepted = sampling & ~due & (threshold > weight)
        x, weight = jnp.where(accepted, proposed, x), jnp.where(accepted, offered, weight)
        memory = memory | {"accepted": memory["accepted"] + accepted}

    def accompany(carry: tuple[Array, Array, Memory]) -> tuple[Array, Array, Memory]:
        x, _, old = carry
        x, height, companion = hamiltonian.transition(noise, log_density, x, old["companion"], tune)
        weight = log_weight(proposal, x, height)
        # The chain would wait at a point for about its weight. Tiny weights are rare under the
        # density that was fitted, so they are a sign that it has changed.
        surplus = weight - proposal["log_mass"]
        wait = jnp.minimum(jnp.exp(jnp.maximum(surplus, -surplus - 3)), MAX_WEIGHT)
        change = 3 * (wait - old["mean_weight"]) / (companion["tuned"] + 100)
        mean_weight = old["mean_weight"] + jnp.where(tune, change, 0)
        period = jnp.where(tune, _period(mean_weight), old["period"])
        return x, weight, {"companion": companion, "period": period, "mean_weight": mean_weight}

    x, weight, tuned = _when(due, accompany, (x, weight, {name: memory[name] for name in _TUNED}))
    counts = {"updates": count, "tuned": memory["tuned"] + tune}
    return x, memory | tuned | counts | {"log_weight": weight}


def report(memory: Memory) -> dict[str, Array]:
    """Figures since warm-up ended. A companion share over 1/2 means the proposal stood down."""
    companion = memory["companion"]
    return {
        "proposal acceptance rate": memory["accepted"] / (memory["updates"] - companion["updates"]),
        "companion share": companion["updates"] / memory["updates"],
        # A companion that seldom runs is barely tuned, and the draws do not rest on it.
        "divergences": companion["divergences"] * (memory["period"] <= 4),
    }


def _when(due: Array, change: Callable[[T], T], value: T) -> T:
    """A loop of one turn or none, because under vmap a branch would run on every sweep."""
    return lax.while_loop(lambda c: c[0], lambda c: (~c[0], change(c[1])), (due, value))[1]


def _period(mean_weight: Array) -> Array:
    """From 256 sweeps for a mean weight near 1, down to every sweep for one above 5."""
    halvings = jnp.where(mean_weight < 6, jnp.clip(3.3 * jnp.log2(mean_weight), 0, 8), 8)
    return MAX_PERIOD >> halvings.astype(jnp.int32)
