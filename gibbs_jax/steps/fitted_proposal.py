"""The fitted proposal: a mixture whose components have Gaussian cores and heavy tails.

Each component is a Gaussian plus a share `heavy` of a wider Student t with two degrees of freedom.
The cores follow the target's shape, and the t parts keep the importance weights bounded wherever
its tails are lighter than theirs.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gibbs_jax.steps.hamiltonian import Noise
from gibbs_jax.steps.hamiltonian_tuning import Memory
from gibbs_jax.steps.modes import extreme, push

Proposal = Memory

WIDTH = 2.0  # the t's squared scale, against its core's
ABSURD_LOG_WEIGHT = 9.0


class Parts(NamedTuple):
    """A point as each component sees it. Densities include the share, in units of `log_unit`."""

    z: Array
    half_square: Array
    core: Array
    tail: Array
    log_unit: Array

    def densities(self, heavy: Array | float) -> Array:
        return (1 - heavy) * self.core + heavy * self.tail

    def log_prob(self, heavy: Array | float) -> Array:
        return self.log_unit + jnp.log(jnp.sum(self.densities(heavy), axis=-1))


def assemble(
    share: Array, location: Array, scale: Array, heavy: Array, log_mass: Array
) -> Proposal:
    """Arrays have one row a component. `log_mass` estimates the target's normalising constant."""
    size = location.shape[1]
    share = share / jnp.sum(share)
    eye = np.broadcast_to(np.eye(size, dtype=scale.dtype), scale.shape)
    log_volume = jnp.sum(jnp.log(jnp.abs(jnp.sum(scale * eye, axis=2))), axis=1)
    return {
        "share": share,
        "location": location,
        "scale": scale,
        "whitener": lax.linalg.triangular_solve(scale, eye, left_side=True, lower=True),
        "log_peak": jnp.log(share) - log_volume - size / 2 * math.log(2 * math.pi),
        "heavy": heavy,
        "log_mass": log_mass,
    }


def draw(proposal: Proposal, noise: Noise) -> Array:
    """A draw from the proposal. It leaves the third exponential of the noise unused."""
    share = proposal["share"]
    uniform = jnp.exp(-noise.exponential[0])
    # The uniform picks a component, and its place in that component's interval picks the part.
    order = np.arange(len(share))
    below = jnp.sum(share * (order < order[:, None]), axis=1)
    chosen = jnp.max(jnp.where((uniform >= below) & (share > 0), order, 0))

    def pick(rows: Array) -> Array:
        return lax.dynamic_index_in_dim(rows, chosen, keepdims=False, allow_negative_indices=False)

    heavy = uniform < pick(below + proposal["heavy"] * share)
    radius = jnp.where(heavy, jnp.sqrt(WIDTH / noise.exponential[1]), 1)
    return pick(proposal["location"]) + radius * push(pick(proposal["scale"]), noise.normal)


def parts(proposal: Proposal, x: Array) -> Parts:
    half_size = x.shape[-1] / 2
    z = jnp.sum(proposal["whitener"] * (x[..., None, :] - proposal["location"])[..., None, :], -1)
    half_square = jnp.sum(z**2, axis=-1) / 2
    log_core = proposal["log_peak"] - half_square
    log_tail = (
        proposal["log_peak"]
        + (math.lgamma(1 + half_size) - half_size * math.log(WIDTH))
        - (1 + half_size) * jnp.log1p(half_square / WIDTH)
    )
    log_unit = jnp.max(jnp.maximum(log_core, log_tail), axis=-1, keepdims=True)
    core, tail = jnp.exp(log_core - log_unit), jnp.exp(log_tail - log_unit)
    return Parts(z, half_square, core, tail, log_unit[..., 0])


def log_weight(proposal: Proposal, x: Array, height: Array, seen: Parts | None = None) -> Array:
    """The log importance weight of `x`: -inf outside the support, and +inf where it is absurd.

    Heavy tails reach points such as a concentration of e**60, where a density computed from
    differences of log-gammas is rounding error, and may be enormous. So a huge weight at an
    extreme point far from every component is not believed. The independence move neither enters
    nor leaves such points, which keeps it reversible, and leaves them to its companion.
    """
    seen = parts(proposal, x) if seen is None else seen
    weight = height.astype(x.dtype) - seen.log_prob(proposal["heavy"])
    absurd = (
        (weight > proposal["log_mass"] + ABSURD_LOG_WEIGHT)
        & (jnp.max(jnp.abs(x), axis=-1) > extreme(x.dtype))
        & (jnp.min(seen.half_square, axis=-1) > 10 + x.shape[-1])
    )
    return jnp.where(jnp.isfinite(weight), jnp.where(absurd, jnp.inf, weight), -jnp.inf)
