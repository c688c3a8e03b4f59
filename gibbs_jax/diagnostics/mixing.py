"""Rank-normalised split R-hat and effective sample sizes (Vehtari and others, 2021).

The figures equal ArviZ's. They are computed for a block of series at a time, where ArviZ loops
over elements, and series that never move give NaN at any scale.
"""

from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import ArrayLike

from gibbs_jax.diagnostics.elements import per_element, standardized

MIN_DRAWS = 4


def ess_bulk(values: ArrayLike) -> np.ndarray:
    """Effective sample size of the ranks of draws shaped (chain, draw, ...), by element."""
    return per_element(lambda series: Mixing(series).ess_bulk(), values)


def ess_tail(values: ArrayLike) -> np.ndarray:
    """The smaller of the effective sample sizes for the 5% and 95% quantiles, by element."""
    return per_element(lambda series: Mixing(series).ess_tail(), values)


def ess_mean(values: ArrayLike) -> np.ndarray:
    """Effective sample size for the mean, by element."""
    return per_element(lambda series: Mixing(series).ess_mean(), values)


def rhat(values: ArrayLike) -> np.ndarray:
    """The larger of the rank-normalised split R-hats of location and of spread, by element."""
    return per_element(lambda series: Mixing(series).rhat(), values)


class Mixing:
    """The diagnostics of a block of series (element, chain, draw), sharing their ranks."""

    def __init__(self, series: np.ndarray) -> None:
        self.series = series
        self.usable = np.isfinite(series).all(axis=(1, 2))
        if series.shape[2] < MIN_DRAWS:
            self.usable[:] = False
            self.series = np.zeros((*series.shape[:2], MIN_DRAWS))
        self.halves = split(self.series)

    @cached_property
    def scores(self) -> np.ndarray:
        return normal_scores(self.halves)

    @cached_property
    def ordered(self) -> np.ndarray:
        return np.sort(self.series.reshape(len(self.series), -1))

    def ess_bulk(self) -> np.ndarray:
        return np.where(self.usable, effective_size(self.scores), np.nan)

    def ess_mean(self) -> np.ndarray:
        return np.where(self.usable, effective_size(standardized(self.halves)[0]), np.nan)

    def ess_tail(self) -> np.ndarray:
        low, high = (
            effective_size((self.halves <= quantile(self.ordered, p)[:, None, None]).astype(float))
            for p in (0.05, 0.95)
        )
        return np.where(self.usable, np.fmin(low, high), np.nan)

    def rhat(self) -> np.ndarray:
        folded = np.abs(self.halves - np.median(self.halves, axis=(1, 2), keepdims=True))
        worse = np.fmax(scale_reduction(self.scores), scale_reduction(normal_scores(folded)))
        return np.where(self.usable, worse, np.nan)


def quantile(ordered: np.ndarray, probability: float) -> np.ndarray:
    """R's default quantile of rows that are sorted already."""
    position = probability * (ordered.shape[1] - 1)
    low, high = ordered[:, int(position)], ordered[:, int(np.ceil(position))]
    return np.where(low == high, low, low + (position % 1) * (high - low))


def split(series: np.ndarray) -> np.ndarray:
    """Each chain as two chains, less the middle draw of an odd number."""
    half = series.shape[2] // 2
    if series.shape[2] % 2:
        series = np.delete(series, half, axis=2)
    return series.reshape(len(series), -1, half)


def normal_scores(series: np.ndarray) -> np.ndarray:
    """Replace each draw by the normal quantile of its pooled rank; ties share their mean rank."""
    pooled = series.reshape(len(series), -1)
    size = pooled.shape[1]
    order = (np.argsort(pooled) + size * np.arange(len(pooled))[:, None]).ravel()
    ordered = pooled.ravel()[order]
    opens_run = np.concatenate([[True], ordered[1:] != ordered[:-1]])
    opens_run[::size] = True
    first = np.flatnonzero(opens_run)
    length = np.diff(first, append=len(order))
    scores = np.empty(len(order))
    scores[order] = np.repeat(_score_of_twice_rank(size)[2 * (first % size) + length - 1], length)
    return scores.reshape(series.shape)


@lru_cache(maxsize=1)
def _score_of_twice_rank(size: int) -> np.ndarray:
    from scipy.special import ndtri

    return ndtri((np.arange(2, 2 * size + 1) / 2 - 3 / 8) / (size + 1 / 4))


def scale_reduction(series: np.ndarray) -> np.ndarray:
    """Gelman and Rubin's R-hat: NaN for a constant, infinite for chains frozen apart."""
    draws = series.shape[2]
    series = series - series[:, :1, :1]
    within = series.var(axis=2, ddof=1).mean(axis=1)
    between = series.mean(axis=2).var(axis=1, ddof=1)
    return np.sqrt((draws - 1) / draws + between / within)


def autocovariance(series: np.ndarray) -> np.ndarray:
    """At every lag, averaged over chains, each about its own mean."""
    from scipy import fft

    draws = series.shape[2]
    padded = fft.next_fast_len(2 * draws, real=True)
    spectrum = fft.rfft(series - series.mean(axis=2, keepdims=True), padded)
    power = (spectrum.real**2 + spectrum.imag**2).mean(axis=1)
    return fft.irfft(power, padded)[:, :draws] / draws


def effective_size(series: np.ndarray) -> np.ndarray:
    """Draws over the autocorrelation time, by Geyer's initial monotone sequence."""
    count, chains, draws = series.shape
    covariance = autocovariance(series)
    within = covariance[:, :1] * draws / (draws - 1)
    total = covariance[:, :1] + series.mean(axis=2).var(axis=1, ddof=1, keepdims=True)
    correlation = 1 - (within - covariance) / total
    correlation[:, 0] = 1

    last = max(0, (draws - 3) // 2)
    even = correlation[:, : 2 * last + 2 : 2]
    pairs = even + correlation[:, 1 : 2 * last + 2 : 2]
    kept = np.logical_and.accumulate(pairs[:, :-1] > 0, axis=1)
    time = 2 * np.sum(np.minimum.accumulate(pairs[:, :-1], axis=1), axis=1, where=kept) - 1
    # Half of the next pair steadies the estimate for antithetic chains.
    following = np.arange(count), kept.sum(axis=1)
    time += np.where(pairs[following] >= 0, even[following], np.maximum(even[following], 0))

    size = chains * draws / np.maximum(time, 1 / np.log10(chains * draws))
    return np.where(np.ptp(series, axis=(1, 2)) > 0, size, np.nan)
