"""Whether ranks are uniform, by simultaneous bands on their empirical distribution function.

The bands are those of Säilynoja, Bürkner and Vehtari (2022): binomial intervals at each point,
all at one level, which is chosen so that the whole curve stays inside with the wanted chance.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

MAX_POINTS = 100
BISECTIONS = 16


class Band(NamedTuple):
    """Limits on how many of `size` ranks are below each of `cuts`.

    Attributes:
        shares: The chance that a uniform rank is below each cut.
        limit: A count is outside the band if its `z_scores` is further than this from zero.
    """

    size: int
    cuts: np.ndarray
    shares: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    limit: float

    def counts(self, ranks: np.ndarray) -> np.ndarray:
        """For ranks shaped (replicate, quantity), the counts shaped (quantity, cut)."""
        return np.array([np.searchsorted(np.sort(column), self.cuts) for column in ranks.T])

    def z_scores(self, counts: np.ndarray) -> np.ndarray:
        """The normal deviates whose tails are the binomial tails of the counts."""
        below = special.bdtr(counts, self.size, self.shares)
        above = special.bdtr(self.size - counts, self.size, 1 - self.shares)
        distance = -special.ndtri(np.clip(np.minimum(below, above), 1e-300, 0.5))
        return np.where(below < above, -distance, distance)


def simultaneous_band(size: int, levels: int, false_alarm_rate: float) -> Band:
    """The narrowest band that `size` uniform ranks in `range(levels)` leave at most that often."""
    from scipy.stats import binom

    cuts = np.unique(np.linspace(1, levels - 1, MAX_POINTS).round().astype(int))
    shares = cuts / levels

    def band(limit: float) -> Band:
        lower, fewest_above = binom.ppf(special.ndtr(-limit), size, [shares, 1 - shares])
        return Band(size, cuts, shares, lower.astype(int), size - fewest_above.astype(int), limit)

    # Bonferroni's limit is wide enough.
    narrow, wide = 0.0, -special.ndtri(false_alarm_rate / (2 * len(cuts)))
    for _ in range(BISECTIONS):
        middle = (narrow + wide) / 2
        if 1 - coverage(band(middle)) <= false_alarm_rate:
            wide = middle
        else:
            narrow = middle
    return band(float(wide))


def coverage(band: Band) -> float:
    """The exact chance that uniform ranks stay inside the band at every cut.

    Multinomial counts are independent Poisson counts given their total, so the chances of the
    counts that have stayed inside pass from one cut to the next by a convolution.
    """

    def poisson(counts: np.ndarray | int, rate: float) -> np.ndarray:
        return np.exp(special.xlogy(counts, rate) - rate - special.gammaln(counts + 1))

    rates = band.size * np.diff(band.shares, prepend=0, append=1)
    chances, first = np.ones(1), 0
    limits = zip([*band.lower, band.size], [*band.upper, band.size], strict=True)
    for rate, (lower, upper) in zip(rates, limits, strict=True):
        steps = poisson(np.arange(upper - first + 1), rate)
        chances, first = np.convolve(chances, steps)[lower - first : upper - first + 1], lower
    return float(chances[0] / poisson(band.size, band.size))
