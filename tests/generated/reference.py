"""Exact posteriors in NumPy and SciPy.

A case has a few `unknowns`, and sums or integrates the rest in closed form. The unknowns are
integrated by a Sobol rule whose points follow a mixture fitted to all the modes. The result is
weighted draws, of which any statistic has a known error.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special, stats

EFFECTIVE_POINTS = 8000
_MOST_POINTS, _PART = 2**18, 2**12
_MOST_COMPONENTS = 16


class Unsettled(Exception):
    """The reference did not converge, so it can judge nothing."""


@dataclass
class Unknown:
    """A site with independent elements of one SciPy `law`, and the values behind the data."""

    name: str
    law: Any
    truth: np.ndarray

    def __post_init__(self):
        self.truth = np.atleast_1d(self.truth).astype(float)
        self.low, self.high = self.law.support()

    def free(self, value):
        if np.isfinite(self.high):
            return special.logit((value - self.low) / (self.high - self.low))
        return np.log(value - self.low) if np.isfinite(self.low) else value

    def bound(self, free):
        """The values, and their log prior density on the free scale."""
        value, slope = free, 0.0
        if np.isfinite(self.high):
            value = self.low + (self.high - self.low) * special.expit(free)
            slope = special.log_expit(free) + special.log_expit(-free)
        elif np.isfinite(self.low):
            value, slope = self.low + np.exp(free), free
        return value, (self.law.logpdf(value) + slope).sum(1)


def weighted_draws(case, seed=0, effective=EFFECTIVE_POINTS):
    """Draws by site, each shaped (point, element), and weights that add up to 1."""
    rng, target = np.random.default_rng(seed), _Target(case)
    with np.errstate(all="ignore"):
        if case.unknowns:
            points, log_weights = _integrate(target, rng, effective)
        else:
            points, log_weights = np.empty((effective, 0)), np.zeros(effective)
        matters = log_weights > log_weights.max() - 20
        values, _ = target.bound(points[matters])
        draws = values | case.rest(values, matters.sum(), rng)
    return draws, special.softmax(log_weights[matters])


class _Target:
    def __init__(self, case):
        self.case = case
        self.ends = np.cumsum([unknown.truth.size for unknown in case.unknowns], dtype=int)

    def split(self, points):
        return zip(self.case.unknowns, np.split(points, self.ends, 1), strict=False)

    def bound(self, points):
        pairs = {unknown.name: unknown.bound(part) for unknown, part in self.split(points)}
        return {n: pair[0] for n, pair in pairs.items()}, sum(pair[1] for pair in pairs.values())

    def __call__(self, points):
        values, log_prior = self.bound(points)
        log_density = log_prior + self.case.log_likelihood(values)
        return np.where(np.isfinite(log_density), log_density, -np.inf)


def _integrate(target, rng, effective):
    mixture = _Mixture(*_modes(target, rng))
    for turn in range(24):
        points = mixture.points(_PART // 2, rng)
        if mixture.refit(points, target(points), prune=turn > 2) > 0.4 and turn > 3:
            break
    points, log_weights = np.empty((0, points.shape[1])), np.empty(0)
    while len(points) < _MOST_POINTS:
        more = mixture.points(_PART, rng)
        log_proposal = special.logsumexp(mixture.log_parts(more), 0)
        points, log_weights = np.r_[points, more], np.r_[log_weights, target(more) - log_proposal]
        if 1 / np.sum(special.softmax(log_weights) ** 2) >= effective:
            return points, log_weights
    raise Unsettled(f"{1 / np.sum(special.softmax(log_weights) ** 2):.0f} effective points")


def _modes(target, rng):
    """Centres and widths that cover the mass, by walks from the prior and from the known modes."""
    unknowns, size = target.case.unknowns, target.ends[-1]
    quantiles = stats.qmc.Sobol(size, seed=rng).random(_PART // 2)
    scan = np.hstack([u.free(u.law.ppf(part)) for u, part in target.split(quantiles)])
    known = np.array(
        [
            np.hstack([u.free(u.truth * 0 + start.get(u.name, u.truth)) for u in unknowns])
            for start in [{}, *target.case.other_modes]
        ]
    )
    known = np.where(np.isfinite(known), known, 0)  # The truth may lie outside the prior.
    mixed = np.where(rng.random((256, size)) < 0.5, known[0], scan[:256])
    best = [part[np.argsort(-target(part))[:count]] for part, count in ((scan, 24), (mixed, 12))]
    points = np.vstack([known, known, *best, scan[:24]])
    heights = target(points)
    points, heights = points[np.isfinite(heights)], heights[np.isfinite(heights)]
    widths = np.full(points.shape, 0.05) * np.minimum(np.abs(points) + 1e-3 * np.abs(known[0]), 1e9)
    widths = np.where(widths > 0, widths, 1e-3)
    for growth in [2.0] * 30 + [1.3] * 12:
        for axis in range(size):
            moved = points.copy()
            moved[:, axis] += 2 * widths[:, axis] * rng.normal(size=len(points))
            new = target(moved)
            taken = new - heights > -rng.exponential(size=len(points))
            points[taken], heights[taken] = moved[taken], new[taken]
            widths[:, axis] *= np.where(taken, growth, 1 / growth)
    masses = heights + np.log(widths).sum(1)
    chosen = [masses.argmax()]
    others = np.flatnonzero(masses > masses.max() - 30)
    while len(chosen) < min(_MOST_COMPONENTS, len(others)):  # Each is the farthest from the rest.
        narrower = np.minimum(widths[others, None], widths[chosen])
        gaps = np.abs((points[others, None] - points[chosen]) / narrower).max(2).min(1)
        if gaps.max() < 8 and len(chosen) > 2:
            break
        chosen.append(others[gaps.argmax()])
    return points[chosen], widths[chosen]


class _Mixture:
    """Student-t components with four degrees of freedom, fitted by weighted EM."""

    def __init__(self, centres, widths):
        self.centres, self.roots = centres, 1.5 * widths[:, None] * np.eye(centres.shape[1])
        self.shares = np.full(len(centres), 1 / len(centres))

    def points(self, count, rng):
        cube = stats.qmc.Sobol(self.centres.shape[1] + 3, seed=rng).random(count) + 2.0**-32
        which = np.searchsorted(np.cumsum(self.shares)[:-1], cube[:, 0])
        noise = special.ndtri(cube[:, 3:]) / np.sqrt(-np.log(cube[:, 1:2] * cube[:, 2:3]) / 2)
        return self.centres[which] + np.einsum("nij,nj->ni", self.roots[which], noise)

    def log_parts(self, points):
        white = np.linalg.inv(self.roots) @ (points.T - self.centres[..., None])
        constants = np.log(self.shares) - np.log(np.einsum("kii->ki", self.roots)).sum(1)
        return constants[:, None] - (2 + points.shape[1] / 2) * np.log1p((white**2).sum(1) / 4)

    def refit(self, points, log_target, prune):
        """Returns the share of the points that were effective."""
        parts = self.log_parts(points)
        log_proposal = special.logsumexp(parts, 0)
        owned = log_target + parts - 2 * log_proposal
        masses = special.softmax(special.logsumexp(owned, 1))
        for k, weights in enumerate(special.softmax(owned, 1)):
            trust = 1 / (1 + (points.shape[1] + 2) * np.sum(weights**2))
            mean = weights @ points
            offsets = points - mean
            old = self.roots[k] @ self.roots[k].T
            new = 0.8 * (weights * offsets.T) @ offsets
            self.roots[k] = np.linalg.cholesky(trust * new + (1 - trust) * old)
            self.centres[k] += trust * (mean - self.centres[k])
        kept = masses > (1e-8 if prune else -1)
        self.centres, self.roots = self.centres[kept], self.roots[kept]
        self.shares = 0.75 * masses[kept] / masses[kept].sum() + 0.25 / kept.sum()
        return 1 / np.sum(special.softmax(log_target - log_proposal) ** 2) / len(points)


class Gaussian:
    """y ~ N(X b, noise^2) and root b ~ N(0, I), for each point. QR keeps collinear designs exact.

    `rows` is [X y], or any matrix with its cross product, of `count` rows. `root` is triangular.
    """

    def __init__(self, rows, count, noise, root):
        rows = rows / np.reshape(noise, (-1, 1, 1))
        prior = np.concatenate([root, 0 * root[..., :1]], -1)
        (points,) = np.broadcast_shapes(rows.shape[:-2], prior.shape[:-2])
        stack = [np.broadcast_to(part, (points, *part.shape[-2:])) for part in (rows, prior)]
        self.factor = np.linalg.qr(np.concatenate(stack, 1), "r")
        diagonal = np.abs(np.einsum("nii->ni", self.factor))
        self.log_evidence = (
            np.log(np.einsum("...ii->...i", root) / diagonal[:, :-1]).sum(1)
            - count * np.log(np.ravel(noise))
            - diagonal[:, -1] ** 2 / 2
        )

    def draw(self, count, rng):
        shift = self.factor[:, :-1, -1] + rng.normal(size=(count, self.factor.shape[1] - 1))
        return np.linalg.solve(self.factor[:, :-1, :-1], shift[..., None])[..., 0]


def choose(log_weights, rng):
    """An index into the last axis, with chances in proportion to the weights."""
    return np.argmax(log_weights + rng.gumbel(size=np.shape(log_weights)), -1)


def log_rising(base, counts):
    """log(base (base + 1) ... (base + count - 1)) as a sum, which is exact for a huge base."""
    sums = np.cumsum(np.log(base + np.arange(max(counts.max(), 1))), 1)
    return np.where(counts > 0, sums[:, counts - 1], 0)
