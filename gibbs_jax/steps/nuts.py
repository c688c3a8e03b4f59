"""NumPyro's No-U-Turn sampler as a block whose conditional may change between updates."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from gibbs_jax import random
from gibbs_jax.steps import hamiltonian_tuning as tuning
from gibbs_jax.steps.hamiltonian_tuning import LogDensity, Memory, report

__all__ = ["report", "start", "update"]

MAX_DENSE_SIZE = 50
MAX_TREE_DEPTH = 10


def start(x: Array) -> Memory:
    """The metric is dense for up to `MAX_DENSE_SIZE` coordinates, and diagonal beyond."""
    dense = len(x) <= MAX_DENSE_SIZE
    return tuning.start(jnp.eye(len(x), dtype=x.dtype) if dense else jnp.ones_like(x))


def update(
    key: Array, log_density: LogDensity, x: Array, memory: Memory, tune: bool
) -> tuple[Array, Memory]:
    """Build one tree, in whitened coordinates with their origin at `x`."""
    from numpyro.infer.hmc_util import build_tree, euclidean_kinetic_energy, velocity_verlet

    # NumPyro's tree keeps its sums in the default float type, whatever the position's.
    wide = jnp.result_type(float)

    def position(z: Array) -> Array:
        return x + tuning.push(memory["scale"], z.astype(x.dtype))

    def potential(z: Array) -> Array:
        return -log_density(position(z)).astype(wide)

    begin, leapfrog = velocity_verlet(potential, euclidean_kinetic_energy)

    def leapfrog_marking_walls(*arguments: Any) -> Any:
        # The tree keeps the gradients at its ends, but not the energies.
        state = leapfrog(*arguments)
        inside = jnp.isfinite(state.potential_energy)
        return state._replace(
            potential_energy=jnp.where(inside, state.potential_energy, jnp.inf),
            z_grad=jnp.where(inside, state.z_grad, jnp.nan),
        )

    noise_key, tree_key = random.split(key)
    noise = random.normal(noise_key, (len(x) + 2,), wide)
    uniform = jnp.exp(-jnp.sum(noise[-2:] ** 2) / 2)
    # Deep trees are wasted while the metric is still wrong.
    depth = jnp.minimum(5 + memory["tuned"] // 20, MAX_TREE_DEPTH) if tune else MAX_TREE_DEPTH
    tree = build_tree(
        leapfrog_marking_walls,
        euclidean_kinetic_energy,
        begin(jnp.zeros(len(x), wide), noise[:-2]),
        jnp.ones(len(x), wide),
        tuning.jittered_step_size(memory, uniform, spread=0.0),
        tree_key,
        max_delta_energy=tuning.DIVERGENT_ENERGY,
        max_tree_depth=(depth, MAX_TREE_DEPTH),
    )
    acceptance = (tree.sum_accept_probs / tree.num_proposals).astype(x.dtype)
    jump = (tree.z_right - tree.z_left).astype(x.dtype)
    fall = (tree.z_right_grad - tree.z_left_grad).astype(x.dtype)
    if tune:
        # Between walls a flat density would stretch the scale without end.
        may_grow = jnp.sum(jump**2) > 0.01
        return position(tree.z_proposal), tuning.tune(memory, acceptance, jump, fall, may_grow)
    diverged = tree.diverging & jnp.all(jnp.isfinite(fall))
    return position(tree.z_proposal), tuning.record(memory, acceptance, diverged)
