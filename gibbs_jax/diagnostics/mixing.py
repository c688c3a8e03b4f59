"""R-hat, effective sample sizes and standard errors, for a block of series at a time.

Rank-normalised split R-hat and effective sample sizes (Vehtari and others, 2021) equal ArviZ's,
which loops over elements. Series that never move give NaN at any scale.
"""

from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike

from gibbs_jax.diagnostics.elements import per_element, standardized

MIN_DRAWS = 4
# Most sums of autocorrelations end within a few lags, for which a transform would be wasted.
DIRECT_LAGS = (16, 64)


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
            series = np.zeros((*series.shape[:2], MIN_DRAWS))
        self.halves = split(series)

    @cached_property
    def scores(self) -> np.ndarray:
        return _scores(*self._sorting).reshape(self.halves.shape)

    @cached_property
    def ordered(self) -> np.ndarray:
        """Each element's draws, pooled and sorted."""
        if self.halves.size == self.series.size:
            return self._sorting[1]
        return np.sort(self.series.reshape(len(self.series), -1))

    @cached_property
    def _sorting(self) -> tuple[np.ndarray, np.ndarray]:
        return _sorted(self.halves.reshape(len(self.halves), -1))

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
        ordered = self._sorting[1]
        median = ordered[:, ordered.shape[1] // 2 - 1 :][:, :2].mean(axis=1)
        folded = np.abs(self.halves - median[:, None, None])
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
    return _scores(*_sorted(series.reshape(len(series), -1))).reshape(series.shape)


def pooled_ranks(rng: np.random.Generator, series: np.ndarray) -> np.ndarray:
    """Ranks from 0 along the last axis, with ties broken at random."""
    places = np.broadcast_to(np.arange(series.shape[-1]), series.shape)
    shuffle = rng.permuted(places, axis=-1)
    order = np.argsort(np.take_along_axis(series, shuffle, -1), axis=-1)
    ranks = np.empty(series.shape, int)
    np.put_along_axis(ranks, np.take_along_axis(shuffle, order, -1), places, -1)
    return ranks


def _sorted(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The flat indices that sort each row, and the sorted rows.

    NumPy sorts integers three times as fast as it finds an order. The bits of positive floats sort
    as integers, so their last few can carry the index. A row where those mattered is done again.
    """
    count, size = rows.shape
    index_bits = (1 << (size - 1).bit_length()) - 1
    with np.errstate(all="ignore"):
        order = np.subtract(rows, rows.min(axis=1, keepdims=True), dtype=float).view(np.int64)
    order &= ~index_bits
    order |= np.arange(size)
    order.sort()
    order &= index_bits
    offsets = size * np.arange(count)[:, None]
    order += offsets
    ordered = rows.ravel().take(order)
    if len(again := np.flatnonzero(~(ordered[:, 1:] >= ordered[:, :-1]).all(axis=1))):
        order[again] = np.argsort(rows[again]) + offsets[again]
        ordered[again] = rows.ravel().take(order[again])
    return order, ordered


def _scores(order: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    size = order.shape[1]
    table = _score_of_twice_rank(size)
    scores = np.empty(order.size)
    scores[order] = table[::2]
    ties_next = np.zeros(order.size, bool)
    np.equal(ordered[:, 1:], ordered[:, :-1], out=ties_next.reshape(order.shape)[:, :-1])
    ties_previous = np.roll(ties_next, 1)
    first, last = np.flatnonzero(ties_next != ties_previous).reshape(-1, 2).T
    shared = np.repeat(table[first % size + last % size], last - first + 1)
    scores[order.ravel()[ties_next | ties_previous]] = shared
    return scores


@lru_cache(maxsize=1)
def _score_of_twice_rank(size: int) -> np.ndarray:
    from scipy.special import ndtri

    return ndtri((np.arange(2, 2 * size + 1) / 2 - 3 / 8) / (size + 1 / 4))


def scale_reduction(series: np.ndarray) -> np.ndarray:
    """Gelman and Rubin's R-hat: NaN for a constant, infinite for chains frozen apart."""
    draws = series.shape[2]
    series = series - series[:, :1, :1]
    means = series.mean(axis=2)
    series -= means[..., None]
    within = np.vecdot(series, series).mean(axis=1) / (draws - 1)
    between = means.var(axis=1, ddof=1)
    within = np.where(within < 1e-20 * between, 0, within)  # It is then rounding in the means.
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
    means = series.mean(axis=2)
    between = means.var(axis=1, ddof=1, keepdims=True)
    time = np.full(count, np.nan)
    todo = np.flatnonzero((series != series[:, :1, :1]).any(axis=(1, 2)))
    for lags in (*(lags for lags in DIRECT_LAGS if lags < draws // 2), draws):
        if not len(todo):
            break
        rows = slice(None) if len(todo) == count else todo
        if lags == draws:
            covariance = autocovariance(series[rows])[:, : max(2, draws - 1)]
        else:
            covariance = first_autocovariances(series[rows], means[rows], lags)
        time[todo], ended = _autocorrelation_time(covariance, between[rows], draws)
        todo = todo[~ended]
    return chains * draws / np.maximum(time, 1 / np.log10(chains * draws))


def first_autocovariances(series: np.ndarray, means: np.ndarray, lags: int) -> np.ndarray:
    """`autocovariance` below `lags`. With zeros between its chains, a series is one long row."""
    count, chains, draws = series.shape
    padded = np.empty((count, chains, draws + lags))
    np.subtract(series, means[..., None], out=padded[..., :draws])
    padded[..., draws:] = 0
    rows = padded.reshape(count, -1)
    shifted = sliding_window_view(rows, rows.shape[1] - lags + 1, axis=1)
    return np.vecdot(shifted, shifted[:, :1]) / (chains * draws)


def _autocorrelation_time(
    covariance: np.ndarray, between: np.ndarray, draws: int
) -> tuple[np.ndarray, np.ndarray]:
    """The sum over the given lags, and whether it ended before they did."""
    within = covariance[:, :1] * draws / (draws - 1)
    correlation = 1 - (within - covariance) / (covariance[:, :1] + between)
    correlation[:, 0] = 1

    end = covariance.shape[1] // 2 * 2
    even = correlation[:, :end:2]
    pairs = even + correlation[:, 1:end:2]
    kept = np.logical_and.accumulate(pairs[:, :-1] > 0, axis=1)
    time = 2 * np.sum(np.minimum.accumulate(pairs[:, :-1], axis=1), axis=1, where=kept) - 1
    # Half of the next pair steadies the estimate for antithetic chains.
    following = np.arange(len(pairs)), kept.sum(axis=1)
    time += np.where(pairs[following] >= 0, even[following], np.maximum(even[following], 0))
    return time, ~(pairs[following] > 0)


def time_series_se(values: ArrayLike) -> np.ndarray:
    """coda's time-series SE of draws shaped (chain, draw, ...), by element.

    Unlike coda's, it does not fall to zero when the draws are on a tiny scale.
    """
    return per_element(lambda series: spectral_se(*standardized(series)), values)


def spectral_se(unit: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """The same for a `standardized` block of series shaped (element, chain, draw)."""
    count, chains, draws = unit.shape
    if draws < 3:
        return np.full(count, np.nan)
    density = density_at_zero(unit.reshape(-1, draws)).reshape(count, chains)
    return scale * np.sqrt(density.mean(axis=1) / (chains * draws))


def density_at_zero(rows: np.ndarray) -> np.ndarray:
    """From the Yule-Walker autoregression of each row whose order has the least AIC."""
    count, draws = rows.shape
    max_order = min(draws - 1, int(10 * np.log10(draws)))
    lags = range(max_order + 1)
    covariance = (
        draws
        * first_autocovariances(rows[:, None], rows.mean(axis=1, keepdims=True), len(lags)).T.copy()
    )

    # The Levinson-Durbin recursion gives every order's fit from the one before.
    coefficients = np.zeros((max_order, count))
    innovation = np.repeat(covariance[:1] / draws, max_order + 1, axis=0)
    gain = np.ones_like(innovation)
    for k in range(max_order):
        explained = (coefficients[:k] * covariance[k:0:-1]).sum(axis=0)
        partial = (covariance[k + 1] - explained) / (draws * innovation[k])
        coefficients[:k] -= partial * coefficients[:k][::-1]
        coefficients[k] = partial
        innovation[k + 1] = innovation[k] * (1 - partial**2)
        gain[k + 1] = gain[k] * (1 - partial)  # one minus the sum of the coefficients

    order = np.argmin(draws * np.log(innovation) + 2 * np.array(lags)[:, None], axis=0)
    best = order, np.arange(count)
    density = innovation[best] * draws / (draws - order - 1) / gain[best] ** 2
    return np.where(np.ptp(rows, axis=1) == 0, 0.0, density)


class Nested(NamedTuple):
    """For each element. `ratio` is the F statistic of the chains' means, grouped by superchain."""

    rhat: np.ndarray
    ratio: np.ndarray
    ess: np.ndarray


def nested_rhat(values: ArrayLike, superchains: int) -> np.ndarray:
    """Nested R-hat of draws shaped (chain, draw, ...), by element. One draw a chain is enough.

    The chains are taken as `superchains` equal runs of neighbours, as `sample` lays them out. They
    share a start, and what is left of it shows between superchains (Margossian and others, 2024).

    It is `sqrt(1 + B / W)`, as ArviZ's `rhat_nested(method="identity")`. B is the variance of the
    superchains' means. W is that of the chains' means within a superchain, plus that within chains.

    With one draw from each of M chains a superchain, chance alone gives about `sqrt(1 + 1 / M)`. So
    `sample` warns when it exceeds 1.01 and an F test of the chains' means, at 1% over all elements,
    rules chance out; or when there are under 100 effective draws. For stored sites it judges the
    ranks of the draws, and of their distances from the median.
    """
    return per_element(lambda x: _nested(standardized(x)[0], superchains).rhat, values)


def check_superchains(superchains: int, num_chains: int) -> None:
    if isinstance(superchains, bool) or not isinstance(superchains, int | np.integer):
        raise TypeError(f"superchains must be an integer, not {superchains!r}.")
    if not 2 <= superchains <= num_chains // 2 or num_chains % superchains:
        raise ValueError(
            f"{num_chains} chains cannot form {superchains} superchains. There must be at least 2 "
            "superchains, all with the same number of chains, and at least 2 chains in each."
        )


def nested_of_moments(
    means: np.ndarray, squares: np.ndarray, draws: int, superchains: int
) -> Nested:
    """From each chain's mean and its sum of squares about that mean, shaped (chain, element)."""
    chains = len(means)
    check_superchains(superchains, chains)
    members = chains // superchains
    grouped = means.reshape(superchains, members, -1)
    between = grouped.mean(axis=1).var(axis=0, ddof=1)
    among_members = grouped.var(axis=1, ddof=1).mean(axis=0)
    within = squares.mean(axis=0) / max(draws - 1, 1)
    spread = means.var(axis=0, ddof=1)
    return Nested(
        rhat=np.sqrt(1 + between / (among_members + within)),
        ratio=members * between / among_members,
        ess=chains * (spread + squares.mean(axis=0) / draws) / spread,
    )


def _nested(series: np.ndarray, superchains: int) -> Nested:
    draws = series.shape[2]
    return nested_of_moments(
        series.mean(axis=2).T, draws * series.var(axis=2).T, draws, superchains
    )


def nested_of_ranks(series: np.ndarray, superchains: int) -> np.ndarray:
    """Shaped (location or spread, statistic, element). NaN for a constant, computed or not."""
    distances = np.abs(series - np.median(series, axis=(1, 2), keepdims=True))
    found = np.array([_nested(normal_scores(x), superchains) for x in (series, distances)])
    is_level = distances.max(axis=(1, 2)) <= 8 * np.spacing(np.abs(series[:, 0, 0]))
    return np.where(is_level, np.nan, found)
