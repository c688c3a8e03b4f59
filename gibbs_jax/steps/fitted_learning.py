"""Fit the proposal to a density by adaptive importance sampling.

The fit starts from one component a mode. Each round draws a batch and takes one EM step, and a
spare component is placed where the weights show that the proposal is thinnest. That is how skew,
plateaus and modes that the search missed get covered. A near-Gaussian target takes three rounds.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gibbs_jax import random
from gibbs_jax.steps import fitted_proposal
from gibbs_jax.steps.fitted_proposal import WIDTH, Parts, Proposal
from gibbs_jax.steps.hamiltonian import draw_noise
from gibbs_jax.steps.modes import LogDensity, Modes
from gibbs_jax.steps.rows import map_rows

COMPONENTS = 8
BATCH = 256
MAX_ROUNDS = 40
LEAST_HEAVY = 0.04
EXPLORING = 0.25  # the share of heavy-tailed draws while fitting
SPARE = 1e-4  # a component with a smaller share may be placed anew


class Fit(NamedTuple):
    proposal: Proposal
    mean_weight: Array  # E[p / q] under the target p, which is 1 for a perfect fit
    points: Array  # a batch of draws
    log_chance: Array  # resampled with these, the points have about twice the target's spread
    rounds: Array


def fit(key: Array, log_density: LogDensity, modes: Modes) -> Fit:
    """Improve the Laplace approximation at `modes` until further rounds would gain little."""
    size, dtype = modes.location.shape[1], modes.location.dtype

    def unfinished(fit: Fit) -> Array:
        # The longer the fit has taken, the less is asked of it.
        good = fit.mean_weight < 1.02 + 0.004 * size + 0.003 * fit.rounds
        return (fit.rounds < 3) | (~good & (fit.rounds < MAX_ROUNDS))

    def improve(fit: Fit) -> Fit:
        exploring = fit.proposal | {"heavy": EXPLORING}
        round_key = random.fold_in(key, fit.rounds.astype(jnp.uint32))
        noise = draw_noise(round_key, jnp.zeros((BATCH, size), dtype))
        x = jax.vmap(fitted_proposal.draw, (None, 0))(exploring, noise)
        height = map_rows(log_density, x).astype(dtype)
        return _improve(fit, x, height)

    proposal, one = _laplace(modes), jnp.ones((), dtype)
    points = jnp.broadcast_to(proposal["location"][0], (BATCH, size))
    first = Fit(proposal, one, points, jnp.zeros(BATCH, dtype), 0 * one)
    return lax.while_loop(unfinished, improve, first)


def _laplace(modes: Modes) -> Proposal:
    """One component for each of the heaviest modes. Spare ones copy the first, with no share."""
    size = modes.location.shape[1]
    spares = max(0, COMPONENTS - len(modes.log_mass))
    log_mass = jnp.pad(modes.log_mass, (0, spares), constant_values=-jnp.inf)
    log_mass, rows = lax.top_k(log_mass, COMPONENTS)
    real = log_mass > -jnp.inf
    rows = jnp.where(real, rows, rows[0])
    # Laplace's masses can be far off, so every mode starts with a share that gets it sampled.
    share = jnp.where(real, jnp.exp(log_mass - log_mass[0]) + 0.1, jnp.arange(COMPONENTS) == 0)
    heavy = jnp.asarray(LEAST_HEAVY, share.dtype)
    total = jnp.where(real[0], log_mass[0], 0) + size / 2 * math.log(2 * math.pi)
    return fitted_proposal.assemble(share, modes.location[rows], modes.scale[rows], heavy, total)


def _improve(fit: Fit, x: Array, height: Array) -> Fit:
    """One round, from a batch `x` of the exploring proposal with log densities `height`."""
    proposal, size = fit.proposal, x.shape[1]
    seen = fitted_proposal.parts(proposal, x)
    log_ratio = fitted_proposal.log_weight(proposal, x, height, seen)
    log_ratio = jnp.where(log_ratio < jnp.inf, log_ratio, -jnp.inf)
    top = jnp.max(log_ratio)
    found = top > -jnp.inf

    # With the weights q the batch stands for the proposal, and with p for the target.
    densities = seen.densities(proposal["heavy"])
    q = jnp.sum(densities, axis=1) / jnp.sum(seen.densities(EXPLORING), axis=1)
    q = q / jnp.sum(q)
    ratio = jnp.where(found, jnp.exp(log_ratio - top), 1)
    mean_ratio = jnp.sum(q * ratio)
    ratio = ratio / mean_ratio
    p = q * ratio
    mean_weight = jnp.where(found, jnp.sum(p * ratio), BATCH)

    # The chain suffers most where the ratio is large, so aim there, but let no one draw rule.
    aim = p * jnp.sqrt(jnp.sqrt(ratio))
    aim = jnp.minimum(aim, jnp.sum(aim) / math.sqrt(BATCH))
    pace = jnp.minimum(1, 20 / (fit.rounds + 1))
    share, location, scale = _em_step(proposal, seen, aim / jnp.sum(aim) - q, pace)
    scale = jnp.where(found, scale, scale / 4)

    thinnest = jnp.argmax(p * ratio)
    due = (fit.rounds % 2 == 1) & (fit.rounds < MAX_ROUNDS - 12)
    wanted = due & found & (mean_weight > 1.05 + 0.01 * size)
    born = wanted & (share < SPARE) & (jnp.arange(COMPONENTS) == jnp.argmin(share))
    share = jnp.where(born, 0.05, share)
    location = jnp.where(born[:, None], x[thinnest], location)
    scale = jnp.where(born[:, None, None], scale[jnp.argmax(densities[thinnest])], scale)

    # These weights take the batch to the fourth root of the target.
    tempered = jnp.where(log_ratio > -jnp.inf, log_ratio - 0.75 * height, -jnp.inf)

    recent = jnp.maximum(0.3, 1 / (fit.rounds + 1))
    mean_weight = fit.mean_weight * (mean_weight / fit.mean_weight) ** recent
    heavy = jnp.clip(0.6 * (mean_weight - 1), LEAST_HEAVY, EXPLORING)
    log_mass = (1 - recent) * proposal["log_mass"] + recent * (top + jnp.log(mean_ratio))
    log_mass = jnp.where(found, log_mass, proposal["log_mass"])
    return Fit(
        fitted_proposal.assemble(share, location, scale, heavy, log_mass),
        mean_weight,
        jnp.where(found, x, fit.points),
        jnp.where(found, tempered + jnp.log(q), fit.log_chance),
        fit.rounds + 1,
    )


def _em_step(proposal: Proposal, seen: Parts, excess: Array, pace: Array) -> tuple[Array, ...]:
    """New shares, locations and scales, from each draw's weight in the target less the proposal.

    The proposal's scores average zero under itself, so using the `excess` changes no expectation,
    and leaves no noise once the fit is perfect.
    """
    share, scale, heavy = proposal["share"], proposal["scale"], proposal["heavy"]
    size = scale.shape[-1]
    eye = np.eye(size, dtype=scale.dtype)
    densities = seen.densities(heavy)
    excess = (excess / jnp.sum(densities, axis=1))[:, None]
    gained = jnp.sum(excess * densities, axis=0)
    tail_precision = (1 + size / 2) / (WIDTH + seen.half_square)
    score = (excess * ((1 - heavy) * seen.core + heavy * seen.tail * tail_precision))[..., None]
    score = score * seen.z

    # A component that has few draws for its many entries takes a shorter step.
    mass = share + jnp.maximum(gained, 0)
    shift = pace * jnp.sum(score, axis=0) / (mass + size / BATCH)[:, None]
    stretch = jnp.einsum("nki,nkj->kij", score, seen.z) - gained[:, None, None] * eye
    stretch = pace * stretch / (mass + size * (size + 1) / 2 / BATCH)[:, None, None]
    stretch = stretch / jnp.maximum(1, jnp.linalg.norm(stretch, axis=(1, 2), keepdims=True))
    # To first order this is the Cholesky factor of I + stretch. Its diagonal is at least 1/2.
    root = eye + stretch * (np.tri(size, dtype=scale.dtype) - eye / 2)
    return (
        jnp.maximum(share + pace * gained, share / 4),
        proposal["location"] + jnp.sum(scale * shift[:, None], axis=-1),
        jnp.sum(scale[..., None] * root[:, None], axis=2),
    )
