"""How to number components that the prior treats alike, so that a number means one thing.

In each draw they are sorted by `mean + slope * log(sigma)`. Where the means overlap, a slope of 0
would blend components that differ in spread. A quick fit by EM shows which slope parts them best.
The choice changes only their numbers, and never the posterior.
"""

import numpy as np
from scipy.special import ndtr

MAX_ROWS = 4000  # A longer column is thinned.
STRETCH = 25  # rows of a Markov chain, which EM takes as independent of the other stretches
STARTS, MAX_ROUNDS, TOLERANCE = 8, 100, 1e-2
SLOPES = np.outer(np.outer(10.0 ** np.arange(-3, 2), [1, 2, 5]), [1, -1]).ravel()  # in sds of y
# The means alone are kept, unless a slope leaves at most this share of the swaps, less a trifle.
GAIN, TRIFLE = 0.7, 1e-4


def best_slope(y: np.ndarray, size: int, least_sd: float, is_chain: bool) -> float:
    """The slope under which fewest components swap places. `y` has NaN where it is missing."""
    centre, unit = np.nanmean(y), np.nanstd(y)
    rows = np.pad(y, (0, -len(y) % STRETCH), constant_values=np.nan) if is_chain else np.sort(y)
    rows = rows.reshape(-1, STRETCH if is_chain else 1)
    rows = rows[~np.isnan(rows).all(axis=1)]
    step = -(-rows.size // MAX_ROWS)
    estimate, covariance = _fitted(
        (rows[step // 2 :: step].T - centre) / unit, size, least_sd / unit
    )
    first, second = np.triu_indices(size, 1)
    differences = np.eye(size)[first] - np.eye(size)[second]

    def swaps(slope: float) -> float:
        contrasts = np.hstack([differences, slope * differences])
        errors = np.sqrt(np.sum(contrasts @ covariance * contrasts, axis=1))
        return ndtr(-np.abs(contrasts @ estimate) / errors).sum()

    # Narrow components come first, unless the other way round is clearly better.
    slope = min(SLOPES, key=lambda s: swaps(s) if s > 0 else (swaps(s) + TRIFLE) / GAIN**3)
    return float(f"{slope * unit:.2g}") if swaps(slope) < GAIN * swaps(0) - TRIFLE else 0.0


def _fitted(rows: np.ndarray, size: int, least_sd: float) -> tuple[np.ndarray, np.ndarray]:
    """The means and log sds at the heaviest mode that is found, and their covariance.

    `rows` is shaped (time, stretch), and the work (time, start, component, stretch).
    """
    present, y = ~np.isnan(rows)[:, None, None], np.nan_to_num(rows)[:, None, None]
    rng = np.random.RandomState(0)
    shares = rng.uniform(size=(STARTS, size, 1))
    sd = np.exp(rng.uniform(-2, 0.5, shares.shape))
    shares[0, :, 0], sd[0] = (np.arange(size) + 0.5) / size, 1 / size  # Side by side.
    shares[1], sd[1, :, 0] = 0.5, np.geomspace(0.2, 2, size)  # One within another.
    mean, weight = np.nanquantile(rows, shares[..., 0])[..., None], np.full(sd.shape, 1 / size)
    transition, log = np.full((STARTS, size, size), 1 / size), np.full(STARTS, -np.inf)
    for _ in range(MAX_ROUNDS):
        density = np.exp(present * (-(((y - mean) / sd) ** 2) / 2 - np.log(sd))) + 1e-200
        before, (log, chances, moves) = log, _smoothed(density, weight, transition)
        chances *= present
        # One more row for each component keeps it from vanishing, or from collapsing onto ties.
        count = chances.sum(axis=(0, 3))[..., None] + 1
        mean = (mean + (chances * y).sum(axis=(0, 3))[..., None]) / count
        squares = (chances * (y - mean) ** 2).sum(axis=(0, 3))[..., None]
        sd = np.sqrt((squares + least_sd**2) / count + (sd / count) ** 2).clip(least_sd)
        weight = count / count.sum(axis=1, keepdims=True)
        transition = (moves + 1) / (moves + 1).sum(axis=2, keepdims=True)
        if np.abs(log - before).max() < TOLERANCE:
            break
    z = (y - mean) / sd
    scores = np.concatenate([chances * z / sd, chances * (z**2 - 1), chances - present * weight], 2)
    scores = scores.transpose(1, 2, 0, 3).reshape(STARTS, 3 * size, -1)
    information = scores @ scores.mT + np.eye(3 * size)
    # Laplace's approximation, under priors that are flat in sigma and keep weights from 0.
    mass = log + np.log(sd * weight**2).sum(axis=(1, 2)) - np.linalg.slogdet(information)[1] / 2
    best = mass.argmax()
    covariance = np.linalg.inv(information[best])[: 2 * size, : 2 * size]
    return np.append(mean[best], np.log(sd[best])), covariance


def _smoothed(
    density: np.ndarray, weight: np.ndarray, transition: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The forward-backward algorithm: the log likelihood, each state's chance, and the moves."""
    chances, totals = np.empty_like(density), np.empty_like(density[:, :, :1])
    predicted = [weight]
    for t, own in enumerate(density):
        joint = predicted[t] * own
        totals[t] = joint.sum(axis=1, keepdims=True)
        chances[t] = joint / totals[t]
        predicted.append(transition.mT @ chances[t])
    moves = np.zeros_like(transition)
    for t in range(len(density) - 1, 0, -1):
        ratio = chances[t] / predicted[t]
        moves += transition * (chances[t - 1] @ ratio.mT)
        chances[t - 1] *= transition @ ratio
    return np.log(totals).sum(axis=(0, 2, 3)), chances, moves
