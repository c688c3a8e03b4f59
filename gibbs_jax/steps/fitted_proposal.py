"""A heavy-tailed mixture, and how it is fitted to a density by importance sampling.

Each component is a Gaussian core plus a share of a Student t with two degrees of freedom, at the
same location and scale. The cores follow the target's shape, and the t parts keep the importance
weights bounded wherever its tails are lighter than theirs.

The fit starts from one component a mode. Each round draws a batch and takes one EM step, and a
spare component is placed where the weights show that the proposal is thinnest. That is how skew,
plateaus and modes that the search missed get covered.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from gibbs_jax import random
from gibbs_jax.steps.hamiltonian_tuning import LogDensity, Memory
from gibbs_jax.steps.modes import Modes

Proposal = Memory  # "share" (K,), "location" (K, d), "scale" and "whitener" (K, d, d), "heavy" ()

COMPONENTS = 8
BATCH = 256
EVALUATED_AT_ONCE = 8
MAX_ROUNDS = 40
EXPLORING = 0.25  # the share of heavy-tailed draws while fitting
SPARE = 1e-4  # a component with a smaller share may be placed anew


class Fit(NamedTuple):
    proposal: Proposal
    log_mass: Array  # the log of the target's normalising constant
    mean_weight: Array  # E[p / q] under the target p: 1 for a perfect fit
    dispersed: Array  # a point of positive density from about twice the target's spread
    rounds: Array


def draw(key: Array, proposal: Proposal, shape: tuple[int, ...] = ()) -> tuple[Array, Array]:
    """Draws from the proposal, each with an independent standard exponential."""
    components, size = proposal["location"].shape
    # One call makes all the noise: half the squared length of a normal pair is exponential.
    noise = random.normal(key, (*shape, size + 6), proposal["location"].dtype)
    exponential = (noise[..., size : size + 3] ** 2 + noise[..., size + 3 :] ** 2) / 2
    uniform = jnp.exp(-exponential[..., :1])

    # The uniform picks a component, and its place in that component's interval picks the part.
    order = jnp.arange(components)
    below = jnp.sum(proposal["share"] * (order < order[:, None]), axis=1)
    begun = (uniform >= below) & (proposal["share"] > 0)
    chosen = order == jnp.max(jnp.where(begun, order, 0), axis=-1, keepdims=True)
    heavy = uniform < below + proposal["heavy"] * proposal["share"]
    radius = jnp.where(heavy, lax.rsqrt(exponential[..., 1:2]), 1)
    offsets = jnp.einsum("kij,...j->...ki", proposal["scale"], noise[..., :size])
    points = proposal["location"] + radius[..., None] * offsets
    return jnp.sum(jnp.where(chosen[..., None], points, 0), axis=-2), exponential[..., 2]


def log_prob(proposal: Proposal, x: Array) -> Array:
    _, core, tail, log_unit = _parts(proposal, x)
    return log_unit + jnp.log(jnp.sum(core + proposal["heavy"] * (tail - core), axis=-1))


def _parts(proposal: Proposal, x: Array) -> tuple[Array, Array, Array, Array]:
    """By component: x whitened, and the Gaussian's and the t's density in units of exp(last)."""
    size = x.shape[-1]
    z = jnp.einsum("kij,...kj->...ki", proposal["whitener"], x[..., None, :] - proposal["location"])
    half_square = jnp.sum(z**2, axis=-1) / 2
    log_diagonal = jnp.log(jnp.abs(jnp.diagonal(proposal["whitener"], axis1=1, axis2=2)))
    log_peak = jnp.log(proposal["share"]) + jnp.sum(log_diagonal - math.log(2 * math.pi) / 2, 1)
    log_tail = log_peak + math.lgamma(1 + size / 2) - (1 + size / 2) * jnp.log1p(half_square)
    # A t's density is never far below its Gaussian's, so this unit rules out overflow.
    log_unit = jnp.max(log_tail, axis=-1, keepdims=True)
    core, tail = jnp.exp(log_peak - half_square - log_unit), jnp.exp(log_tail - log_unit)
    return z, core, tail, log_unit[..., 0]


def fit(key: Array, log_density: LogDensity, modes: Modes) -> Fit:
    """Improve the Laplace approximation at `modes` until further rounds would gain little."""
    size, dtype = modes.location.shape[1], modes.location.dtype

    def unfinished(fit: Fit) -> Array:
        # The longer the fit has taken, the less is asked of it.
        good = (fit.rounds >= 3) & (fit.mean_weight < 1.04 + 0.005 * fit.rounds)
        return ~good & (fit.rounds < MAX_ROUNDS)

    def improve(fit: Fit) -> Fit:
        exploring = fit.proposal | {"heavy": jnp.asarray(EXPLORING, dtype)}
        x, exponential = draw(random.fold_in(key, fit.rounds), exploring, (BATCH,))
        height = lax.map(log_density, x, batch_size=EVALUATED_AT_ONCE).astype(dtype)
        return _improve(fit, x, height, exponential)

    log_mass, rows = lax.top_k(modes.log_mass, min(COMPONENTS, len(modes.log_mass)))
    spares = (0, COMPONENTS - len(rows))
    # Laplace's masses can be far off, so every mode starts with a share that gets it sampled.
    share = jnp.pad(
        jnp.where(log_mass > -jnp.inf, jnp.exp(log_mass - log_mass[0]) + 0.1, 0), spares
    )
    rows = jnp.pad(rows, spares, mode="edge")
    rows = jnp.where(share > 0, rows, rows[0])
    share = share.at[0].max(1)
    one = jnp.ones((), dtype)
    proposal = _assemble(share, modes.location[rows], modes.scale[rows], 0.05 * one)
    log_mass = log_mass[0] + size / 2 * math.log(2 * math.pi)
    first = Fit(proposal, log_mass, one, modes.location[rows[0]], jnp.zeros((), jnp.int32))
    return lax.while_loop(unfinished, improve, first)


def _assemble(share: Array, location: Array, scale: Array, heavy: Array) -> Proposal:
    eye = jnp.broadcast_to(jnp.eye(scale.shape[-1], dtype=scale.dtype), scale.shape)
    return {
        "share": share / jnp.sum(share),
        "location": location,
        "scale": scale,
        "whitener": lax.linalg.triangular_solve(scale, eye, left_side=True, lower=True),
        "heavy": heavy,
    }


def _improve(fit: Fit, x: Array, height: Array, exponential: Array) -> Fit:
    """One round, from a batch `x` of the exploring proposal with log densities `height`."""
    share, location, scale, heavy = (
        fit.proposal[k] for k in ("share", "location", "scale", "heavy")
    )
    size = x.shape[1]
    z, core, tail, log_unit = _parts(fit.proposal, x)
    density = (1 - heavy) * core + heavy * tail
    current = jnp.sum(density, axis=1)
    drawn = jnp.sum((1 - EXPLORING) * core + EXPLORING * tail, axis=1)
    log_drawn = log_unit + jnp.log(drawn)
    height = jnp.where(jnp.isfinite(height), height, -jnp.inf)
    log_weight = height - log_drawn
    top = jnp.max(log_weight)
    found = top > -jnp.inf
    weight = jnp.where(found, jnp.exp(log_weight - top), 0)
    total = jnp.sum(weight)

    # The batch stands for the target with the weights p, and for the proposal with the weights q.
    # The proposal's own scores average zero, so subtracting them leaves no noise in a perfect fit.
    p, q = weight / total, current / drawn / jnp.sum(current / drawn)
    mean_weight = jnp.where(found, jnp.sum(p**2 / q), BATCH)
    capped = jnp.minimum(weight, total / math.sqrt(BATCH))
    excess = jnp.where(found, capped / jnp.sum(capped) - q, 0) / current
    gained = jnp.sum(excess[:, None] * density, axis=0)
    precision = (1 + size / 2) / (1 + jnp.sum(z**2, axis=-1) / 2)
    pulled = (excess[:, None] * ((1 - heavy) * core + heavy * tail * precision))[..., None] * z
    eye = jnp.eye(size, dtype=x.dtype)

    # Steps shorten as the fit ages, and where a component has few draws for its many entries.
    pace = jnp.minimum(1, 15 / (fit.rounds + 1)).astype(x.dtype)
    mass = share + jnp.maximum(gained, 0)
    shift = pace * jnp.sum(pulled, axis=0) / (mass + size / BATCH)[:, None]
    stretch = jnp.einsum("nki,nkj->kij", pulled, z) - gained[:, None, None] * eye
    stretch = pace * stretch / (mass + size * (size + 1) / 2 / BATCH)[:, None, None]
    stretch = stretch / jnp.maximum(1, jnp.linalg.norm(stretch, axis=(1, 2), keepdims=True))
    location = location + jnp.sum(scale * shift[:, None], axis=-1)
    # To first order this is I + stretch, and it is always positive definite.
    root = eye + stretch / 2
    scale = scale @ lax.linalg.cholesky(root @ root.mT, symmetrize_input=False)
    scale = jnp.where(found, scale, scale / 4)
    share = jnp.maximum(share + pace * gained, share / 4)

    thinnest = jnp.argmax(p**2 / q)
    parent, lightest = jnp.argmax(density[thinnest]), jnp.argmin(share)
    due = (fit.rounds % 2 == 1) & (fit.rounds < MAX_ROUNDS - 12) & (mean_weight > 1.15) & found
    born = due & (share < SPARE) & (jnp.arange(COMPONENTS) == lightest)
    share = jnp.where(born, 0.05, share)
    location = jnp.where(born[:, None], x[thinnest], location)
    scale = jnp.where(born[:, None, None], scale[parent], scale)

    # Gumbel's trick resamples the batch to the fourth root of the target.
    dispersed = x[jnp.argmax(height / 4 - log_drawn - jnp.log(exponential))]
    recent = jnp.maximum(0.3, 1 / (fit.rounds + 1)).astype(x.dtype)
    mean_weight = fit.mean_weight ** (1 - recent) * mean_weight**recent
    log_mass = fit.log_mass + recent * (top + jnp.log(total / BATCH) - fit.log_mass)
    return Fit(
        _assemble(share, location, scale, jnp.clip((mean_weight - 1) / 2, 0.04, EXPLORING)),
        jnp.where(found, log_mass, fit.log_mass),
        mean_weight,
        jnp.where(found, dispersed, fit.dispersed),
        fit.rounds + 1,
    )
