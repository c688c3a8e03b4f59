"""Independence Metropolis-Hastings from a fitted proposal, for a block whose density is fixed.

A `jump` carries a chain between modes, and leaves the rest to other updates. An `update` is a whole
sampler, whose draw costs one evaluation of the density. Alone such a chain sticks wherever the
proposal is too thin, so one sweep in every `period` is a Hamiltonian trajectory instead. Where the
importance weights are poor the proposal stands down: trajectories take all but a few sweeps.

The proposal is fitted from a fixed key, so that the engine can do it once for all chains. In
warm-up only trajectories are made, which tunes them and puts the fit to an independent test: the
period is set by the weights of the points that they visit. The proposed point and its weight depend
on the key and on the frozen fit alone, so the engine can evaluate many sweeps' proposals at once.
"""

from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gibbs_jax import random
from gibbs_jax.engine.state import fixed_key
from gibbs_jax.steps import hamiltonian
from gibbs_jax.steps.climbing import LogDensity, push
from gibbs_jax.steps.hamiltonian_tuning import Flag, Memory
from gibbs_jax.steps.modes import Search
from gibbs_jax.steps.proposal import MAX_COMPONENTS, Parts, components, draw, fit, log_weight, parts

T = TypeVar("T")

# Periods are powers of two, so that chains under vmap make their trajectories together.
MAX_PERIOD = 256
WARMUP_PERIOD, LONG_WARMUP_PERIOD = 8, 32  # At most. The second is for nearly normal posteriors.
STOOD_DOWN_PERIOD = 8  # of the proposal, once it has stood down
MAX_WEIGHT = 100.0
MAX_SUMMED_LABELS = 4  # A jump sums its proposal over all the orders of so many labels.
_TUNED = ("hamiltonian", "period", "mean_weight")


def start(key: Array, log_density: LogDensity, found: Search, x: Array) -> tuple[Array, Memory]:
    """Fit the proposal to the modes, and draw an overdispersed point, unless `x` is a better start.

    Call `refresh` before the first `update`.
    """
    fitted = fit(fixed_key(1), log_density, found.modes)
    period = _period(fitted.mean_weight)
    # A poor fit may sit in the neck of a funnel, and would hide what other starts disagree on.
    dispersed = fitted.points[random.categorical(key, fitted.log_chance)]
    x = jnp.where((found.modes.num_heavy > 0) & ((period > 1) | found.has_rivals), dispersed, x)
    scale = fitted.proposal["scale"][jnp.argmax(fitted.proposal["share"])]
    return x, tally(found, components(found.modes)) | {
        "proposal": fitted.proposal,
        "log_weight": jnp.full((), jnp.inf, x.dtype),
        "hamiltonian": hamiltonian.start(x, scale),
        "period": period,
        "mean_weight": fitted.mean_weight,
        "tuned": jnp.zeros((), jnp.int32),
    }


def fit_jumps(log_density: LogDensity, found: Search) -> Memory:
    """What `jump` needs besides a `tally`. It is fitted only if there are several modes."""
    swaps = found.swaps[: len(found.swaps) * (len(found.swaps) < MAX_SUMMED_LABELS)]
    orders = jnp.eye(swaps.shape[1], dtype=swaps.dtype)[None]
    for last in range(len(swaps)):  # The next label goes to each place among the earlier ones.
        placed = [orders]
        for swap in swaps[last::-1]:
            placed.append(swap @ placed[-1])
        orders = jnp.concatenate(placed)
    fitted = fit(fixed_key(1), log_density, found.modes, found.modes.num_heavy > 1)
    return {"proposal": fitted.proposal, "orders": orders, "inverses": jnp.linalg.inv(orders)}


def tally(found: Search | None, kept: int) -> Memory:
    """What a chain counts, and the share of the mass that is in doubt if `kept` modes are served.

    Its shapes are the same for all data, so that a state can pass from one data set to another.
    """
    none, real = np.zeros((), np.int32), jnp.result_type(float)

    def held(value: Array | np.ndarray, dtype: type | np.dtype) -> Array:
        return jnp.asarray(value[None], dtype)[0]  # JAX would write a scalar into the code.

    return {
        "modes": held(none if found is None else found.modes.num_heavy, np.int32),
        "unconfirmed": held(none if found is None else found.unconfirmed, real),
        "unserved": held(none if found is None else found.modes.share[kept:].sum(), real),
        "visited": np.zeros(MAX_COMPONENTS, bool),
        "updates": none,
        "accepted": none,
    }


def jump(
    key: Array, log_density: LogDensity, x: Array, memory: Memory, tune: Flag
) -> tuple[Array, Memory]:
    """One proposal, from a point that other updates move too.

    The fit holds one order of the labels. An order is drawn by its part in the proposal's density
    at `x`, and the new point is given in that order. So a chain that has swapped two labels jumps
    as readily as before, and no jump swaps labels that the density keeps apart.
    """
    proposal, (first, second) = memory["proposal"], random.split(key)
    noise = hamiltonian.draw_noise(first, x)
    points = jnp.stack([x, draw(proposal, noise)])
    ordered = push(memory["orders"], points[:, None])
    seen = parts(proposal, ordered)
    by_order = seen.log_prob(proposal["heavy"])
    own = log_weight(proposal, points, lax.map(log_density, points), seen.likeliest(by_order))
    old, new = own + by_order.max(axis=1) - jnp.logaddexp.reduce(by_order, axis=1)
    accepted = (new < jnp.inf) & (old > -jnp.inf) & (new + noise.exponential[2] > old)
    order = random.categorical(second, by_order[0])
    sampling = jnp.logical_not(tune)
    memory = _visit(memory, Parts._make(part[0, order] for part in seen), sampling) | {
        "updates": memory["updates"] + sampling,
        "accepted": memory["accepted"] + (accepted & sampling),
    }
    return jnp.where(accepted, push(jnp.asarray(memory["inverses"])[order], points[1]), x), memory


def _visit(memory: Memory, seen: Parts, counts: Array) -> Memory:
    """Mark the components that have a fair part in the proposal's density at the chain's point."""
    densities = seen.densities(memory["proposal"]["heavy"])
    near = jnp.pad(densities > densities.max() / 4, (0, MAX_COMPONENTS - len(densities)))
    return memory | {"visited": memory["visited"] | counts & near}


def unvisited(memory: Memory) -> Array:
    """Where several modes count, the share of the mass that the chain has never been near."""
    share = memory["proposal"]["share"]
    missed = jnp.sum(share * ~memory["visited"][: len(share)])
    return jnp.where((memory["modes"] > 1) & (memory["updates"] > 0), missed, 0)


def refresh(log_density: LogDensity, x: Array, memory: Memory) -> Memory:
    """Recompute what is cached about `x`, after it or the density may have changed."""
    return memory | {"log_weight": log_weight(memory["proposal"], x, log_density(x))}


def update(
    key: Array,
    log_density: LogDensity,
    x: Array,
    memory: Memory,
    tune: Flag,
    single: bool = False,
    warmup_period: int = WARMUP_PERIOD,
) -> tuple[Array, Memory]:
    """One proposal, or a trajectory if that is due. For a `single` mode no visits are marked."""
    proposal, period, weight = memory["proposal"], memory["period"], memory["log_weight"]
    sampling = jnp.logical_not(tune)
    count = memory["updates"] + sampling
    due = (count & (period - 1) == 0) & ((period > 1) | (count & (STOOD_DOWN_PERIOD - 1) != 1))
    due = jnp.where(tune, memory["tuned"] & (period - 1) & (warmup_period - 1) == 0, due)

    # The schedule ignores the state and the noise, so the two moves can share one draw of it.
    noise = hamiltonian.draw_noise(key, x)
    if tune is not True:
        proposed = draw(proposal, noise)
        offered = log_weight(proposal, proposed, log_density(proposed))
        threshold = jnp.where(offered < jnp.inf, offered + noise.exponential[2], -jnp.inf)
        accepted = sampling & ~due & (threshold > weight)
        x, weight = jnp.where(accepted, proposed, x), jnp.where(accepted, offered, weight)
        memory = memory | {"accepted": memory["accepted"] + accepted}
        if not single:
            memory = _visit(memory, parts(proposal, proposed), accepted)

    def trajectory(carry: tuple[Array, Array, Memory]) -> tuple[Array, Array, Memory]:
        x, _, old = carry
        x, height, kernel = hamiltonian.transition(noise, log_density, x, old["hamiltonian"], tune)
        weight = log_weight(proposal, x, height)
        # The chain would wait at a point for about its weight. Tiny weights are rare under the
        # density that was fitted, so they are a sign that it has changed.
        surplus = weight - proposal["log_mass"]
        wait = jnp.minimum(jnp.exp(jnp.maximum(surplus, -surplus - 3)), MAX_WEIGHT)
        change = 3 * (wait - old["mean_weight"]) / (kernel["tuned"] + 100)
        mean_weight = old["mean_weight"] + jnp.where(tune, change, 0)
        period = jnp.where(tune, _period(mean_weight), old["period"])
        return x, weight, {"hamiltonian": kernel, "period": period, "mean_weight": mean_weight}

    x, weight, tuned = when(due, trajectory, (x, weight, {name: memory[name] for name in _TUNED}))
    counts = {"updates": count, "tuned": memory["tuned"] + tune}
    return x, memory | tuned | counts | {"log_weight": weight}


def report(memory: Memory) -> dict[str, Array]:
    """Figures since warm-up ended. A Hamiltonian share over 1/2 means the proposal stood down."""
    kernel = memory["hamiltonian"]
    return {
        "proposal acceptance rate": memory["accepted"] / (memory["updates"] - kernel["updates"]),
        "Hamiltonian share": kernel["updates"] / memory["updates"],
        # A kernel that seldom runs is barely tuned, and the draws do not rest on it.
        "divergences": kernel["divergences"] * (memory["period"] <= 4),
    }


def when(due: Array, change: Callable[[T], T], value: T) -> T:
    """A loop of one turn or none, because under vmap a branch would run on every sweep."""
    return lax.while_loop(lambda c: c[0], lambda c: (~c[0], change(c[1])), (due, value))[1]


def _period(mean_weight: Array) -> Array:
    """From 256 sweeps for a mean weight near 1, down to every sweep for one above 5."""
    halvings = jnp.where(mean_weight < 6, jnp.clip(3.3 * jnp.log2(mean_weight), 0, 8), 8)
    return MAX_PERIOD >> halvings.astype(jnp.int32)
