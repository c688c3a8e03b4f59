"""A proposal for independence Metropolis-Hastings, fitted by adaptive importance sampling.

It is a mixture. Each component is a Gaussian plus a share `heavy` of a wider Student t with two
degrees of freedom. The cores follow the target's shape, and the t parts keep the importance weights
bounded wherever its tails are lighter than theirs.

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
from jax.typing import ArrayLike

from gibbs_jax import random
from gibbs_jax.steps.climbing import LogDensity, push
from gibbs_jax.steps.hamiltonian import Noise, draw_noise
from gibbs_jax.steps.hamiltonian_tuning import Memory
from gibbs_jax.steps.modes import CLIMBS, Modes
from gibbs_jax.steps.rows import map_rows

Proposal = Memory

WIDTH = 2.0  # the t's squared scale, against its core's
ABSURD_LOG_WEIGHT = 9.0
COMPONENTS, MAX_COMPONENTS = 8, 2 * CLIMBS
DRAWS_A_COMPONENT = 32  # in each round
MAX_ROUNDS = 40
LEAST_HEAVY = 0.04
EXPLORING = 0.25  # the share of heavy-tailed draws while fitting
SPARE = 1e-4  # a component with a smaller share may be placed anew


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

    def likeliest(self, log_prob: Array) -> "Parts":
        """Of a table of points, the one in each row that has the greatest `log_prob`."""
        at = np.arange(len(log_prob)), jnp.argmax(log_prob, axis=1)
        return Parts._make(part[at] for part in self)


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
    nor leaves such points, which keeps it reversible, and leaves them to other moves.
    """
    seen = parts(proposal, x) if seen is None else seen
    weight = height.astype(x.dtype) - seen.log_prob(proposal["heavy"])
    absurd = (
        (weight > proposal["log_mass"] + ABSURD_LOG_WEIGHT)
        & (jnp.max(jnp.abs(x), axis=-1) > -0.6 * math.log(jnp.finfo(x.dtype).eps))
        & (jnp.min(seen.half_square, axis=-1) > 10 + x.shape[-1])
    )
    return jnp.where(jnp.isfinite(weight), jnp.where(absurd, jnp.inf, weight), -jnp.inf)


class Fit(NamedTuple):
    proposal: Proposal
    mean_weight: Array  # E[p / q] under the target p, which is 1 for a perfect fit
    points: Array  # a batch of draws
    log_chance: Array  # resampled with these, the points have about twice the target's spread
    rounds: Array


def fit(key: Array, log_density: LogDensity, modes: Modes, wanted: ArrayLike = True) -> Fit:
    """Improve the Laplace approximation at `modes` until further rounds would gain little."""
    size, dtype = modes.location.shape[1], modes.location.dtype
    proposal, one = _laplace(modes), jnp.ones((), dtype)
    batch = DRAWS_A_COMPONENT * len(proposal["share"])

    def unfinished(fit: Fit) -> Array:
        # The longer the fit has taken, the less is asked of it.
        good = fit.mean_weight < 1.02 + 0.004 * size + 0.003 * fit.rounds
        return jnp.asarray(wanted) & ((fit.rounds < 3) | (~good & (fit.rounds < MAX_ROUNDS)))

    def improve(fit: Fit) -> Fit:
        exploring = fit.proposal | {"heavy": EXPLORING}
        round_key = random.fold_in(key, fit.rounds.astype(jnp.uint32))
        noise = draw_noise(round_key, jnp.zeros((batch, size), dtype))
        x = jax.vmap(draw, (None, 0))(exploring, noise)
        height = map_rows(log_density, x).astype(dtype)
        return _improve(fit, x, height)

    points = jnp.broadcast_to(proposal["location"][0], (batch, size))
    first = Fit(proposal, one, points, jnp.zeros(batch, dtype), 0 * one)
    return first if wanted is np.False_ else lax.while_loop(unfinished, improve, first)


def components(modes: Modes) -> int:
    """The usual number, or one for each mode if those are known to be more."""
    return max(COMPONENTS, int(modes.num_heavy) if isinstance(modes.log_mass, np.ndarray) else 0)


def _laplace(modes: Modes) -> Proposal:
    """One component for each of the heaviest modes. Spare ones copy the first, with no share."""
    order = np.arange(components(modes))
    rows = jnp.where(order < modes.num_heavy, order, 0)
    location, scale, _, log_mass, _ = (jnp.asarray(x)[rows] for x in modes)
    # Laplace's masses can be far off, so every mode starts with a share that gets it sampled.
    share = jnp.exp(log_mass - log_mass[0]) + 0.4 / jnp.maximum(modes.num_heavy, 4)
    share = jnp.where(order < modes.num_heavy, share, order == 0).astype(scale.dtype)
    total = jnp.nan_to_num(log_mass[0], neginf=0) + scale.shape[1] / 2 * math.log(2 * math.pi)
    return assemble(share, location, scale, jnp.asarray(LEAST_HEAVY, share.dtype), total)


def _improve(fit: Fit, x: Array, height: Array) -> Fit:
    """One round, from a batch `x` of the exploring proposal with log densities `height`."""
    proposal, (batch, size) = fit.proposal, x.shape
    seen = parts(proposal, x)
    log_ratio = log_weight(proposal, x, height, seen)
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
    mean_weight = jnp.where(found, jnp.sum(p * ratio), batch)

    # The chain suffers most where the ratio is large, so aim there, but let no one draw rule.
    aim = p * jnp.sqrt(jnp.sqrt(ratio))
    aim = jnp.minimum(aim, jnp.sum(aim) / math.sqrt(batch))
    pace = jnp.minimum(1, 20 / (fit.rounds + 1))
    share, location, scale = _em_step(proposal, seen, aim / jnp.sum(aim) - q, pace)
    scale = jnp.where(found, scale, scale / 4)

    thinnest = jnp.argmax(p * ratio)
    due = (fit.rounds % 2 == 1) & (fit.rounds < MAX_ROUNDS - 12)
    wanted = due & found & (mean_weight > 1.05 + 0.01 * size)
    born = wanted & (share < SPARE) & (jnp.arange(len(share)) == jnp.argmin(share))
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
        assemble(share, location, scale, heavy, log_mass),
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
    batch, size = len(excess), scale.shape[-1]
    eye = np.eye(size, dtype=scale.dtype)
    densities = seen.densities(heavy)
    excess = (excess / jnp.sum(densities, axis=1))[:, None]
    gained = jnp.sum(excess * densities, axis=0)
    tail_precision = (1 + size / 2) / (WIDTH + seen.half_square)
    score = (excess * ((1 - heavy) * seen.core + heavy * seen.tail * tail_precision))[..., None]
    score = score * seen.z

    # A component that has few draws for its many entries takes a shorter step.
    mass = share + jnp.maximum(gained, 0)
    shift = pace * jnp.sum(score, axis=0) / (mass + size / batch)[:, None]
    stretch = jnp.einsum("nki,nkj->kij", score, seen.z) - gained[:, None, None] * eye
    stretch = pace * stretch / (mass + size * (size + 1) / 2 / batch)[:, None, None]
    stretch = stretch / jnp.maximum(1, jnp.linalg.norm(stretch, axis=(1, 2), keepdims=True))
    # To first order this is the Cholesky factor of I + stretch. Its diagonal is at least 1/2.
    root = eye + stretch * (np.tri(size, dtype=scale.dtype) - eye / 2)
    return (
        jnp.maximum(share + pace * gained, share / 4),
        proposal["location"] + jnp.sum(scale * shift[:, None], axis=-1),
        jnp.sum(scale[..., None] * root[:, None], axis=2),
    )
