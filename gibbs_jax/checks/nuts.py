"""A reference run of NumPyro's NUTS, which shares no update with the Gibbs sampler."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpyro.infer.hmc import hmc

from gibbs_jax import random
from gibbs_jax.checks.density import Coordinates, Data, JointDensity, Model, Values, quick_jit
from gibbs_jax.checks.report import Inconclusive
from gibbs_jax.checks.simulation import new_keys, valid_states
from gibbs_jax.predictive.variates import generator

# Each discrete element costs one evaluation of the whole density in every iteration.
MAX_DISCRETE_ELEMENTS = 1000
MAX_DENSE_DIMENSION = 50
TARGET_ACCEPTANCE = 0.9


class NutsRun(NamedTuple):
    """Draws shaped (chain, draw, ...), deterministic sites included, and which ones diverged."""

    draws: dict[str, np.ndarray]
    diverged: np.ndarray


def run_nuts(
    key: jax.Array | int,
    model: Model,
    data: Data | None = None,
    *,
    num_samples: int = 2000,
    num_warmup: int = 1000,
    num_chains: int = 4,
) -> NutsRun:
    """Sample `model(**data)` with NUTS in float64, from dispersed starts.

    Discrete sites get a Metropolis move for each element between trajectories.
    """
    if min(num_samples, num_warmup, num_chains) < 1:
        raise ValueError("NUTS needs num_samples, num_warmup and num_chains of 1 or more.")
    with jax.enable_x64(True):
        joint = JointDensity(model, data)
        count = sum(int(np.prod(u.shape)) for u in joint.unknowns.values() if u.discrete)
        if count > MAX_DISCRETE_ELEMENTS:
            raise Inconclusive(
                f"NUTS cannot move discrete sites, and {count:,} discrete elements are more than "
                f"the {MAX_DISCRETE_ELEMENTS:,} that are moved one by one beside it. "
                "Check a subset of the data, or use check_joint."
            )
        rng = generator(key)
        starts = valid_states(rng, joint, [0] * num_chains)
        space = Coordinates(joint, joint.unknowns, starts[0])
        chain = quick_jit(lambda key, start: _chain(key, space, start, num_warmup, num_samples))
        runs = [chain(new_keys(rng), start) for start in starts]
        return NutsRun(*jax.tree.map(lambda *chains: np.stack(chains), *runs))


def _chain(
    key: jax.Array, space: Coordinates, start: Values, num_warmup: int, num_samples: int
) -> tuple[Values, jax.Array]:
    real, whole = np.flatnonzero(~space.discrete), np.flatnonzero(space.discrete)
    levels = np.array([space.joint.unknowns[name].levels or 30 for name in space.names])

    def log_density(position: jax.Array) -> jax.Array:
        return space.evaluate(position, start)[0]

    def potential_given(position: jax.Array) -> Callable[[jax.Array], jax.Array]:
        return lambda z: -log_density(position.at[real].set(z))

    init_kernel, sample_kernel = hmc(potential_fn_gen=potential_given, algo="NUTS")

    def iterate(carry: tuple[jax.Array, Any], key: jax.Array) -> tuple[Any, Any]:
        position, state = carry
        if len(whole):
            reach = np.maximum(levels[space.site_of[whole]] - 1, 1)
            position = _metropolis_sweep(key, log_density, position, whole, reach)
        if not len(real):
            return (position, state), (position, False)
        if len(whole):
            energy, gradient = jax.value_and_grad(potential_given(position))(state.z)
            state = state._replace(potential_energy=energy, z_grad=gradient)
        state = sample_kernel(state, model_args=(position,))
        position = position.at[real].set(state.z)
        return (position, state), (position, state.diverging)

    nuts_key, key = random.split(key)
    position, state = space.position(start), None
    if len(real):
        state = init_kernel(
            position[real],
            num_warmup,
            dense_mass=len(real) <= MAX_DENSE_DIMENSION,
            target_accept_prob=TARGET_ACCEPTANCE,
            trajectory_length=None,
            model_args=(position,),
            rng_key=nuts_key,
        )
    keys = random.split(key, num_warmup + num_samples)
    positions, diverged = lax.scan(iterate, (position, state), keys)[1]
    draws = lax.map(lambda position: space.evaluate(position, start)[1], positions[num_warmup:])
    return draws, diverged[num_warmup:]


def _metropolis_sweep(
    key: jax.Array,
    log_density: Callable[[jax.Array], jax.Array],
    position: jax.Array,
    elements: np.ndarray,
    reach: np.ndarray,
) -> jax.Array:
    """Offer each element a symmetric jump whose length is log-uniform from 1 to its reach."""
    sign, length, threshold = random.uniform(key, (3, len(elements)))
    jumps = jnp.where(sign < 0.5, -1, 1) * jnp.floor((reach + 1.0) ** length)

    def move(carry: tuple[jax.Array, jax.Array], offer: tuple[Any, ...]) -> tuple[Any, None]:
        (position, current), (element, jump, log_threshold) = carry, offer
        proposed = log_density(position.at[element].add(jump))
        accept = log_threshold < proposed - current
        return (position.at[element].add(accept * jump), jnp.where(accept, proposed, current)), None

    offers = elements, jumps, jnp.log(threshold)
    return lax.scan(move, (position, log_density(position)), offers)[0][0]
