"""The test quantities of a calibration, and where their true values rank among the draws.

The true values and the draws go through the same code, which cannot tell them apart. So if they
are exchangeable, the rank of the truth is uniform for every quantity.

Uniformity is tested by the simultaneous bands of Säilynoja, Bürkner and Vehtari (2022): binomial
intervals on the ranks' distribution function, all at one level, which is chosen so that the whole
curve stays inside with the wanted chance.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from scipy import special

from gibbs_jax.checks.density import JointDensity, Values, quick_jit
from gibbs_jax.checks.report import (
    BLOCK_VALUES,
    LOG_DENSITY,
    LOG_LIKELIHOOD,
    Elements,
    site_at_fault,
)
from gibbs_jax.diagnostics.elements import Sites, site_names, unknown_site
from gibbs_jax.diagnostics.mixing import pooled_ranks
from gibbs_jax.labels import Labels

Extra = Callable[[Values, Values], Mapping[str, Any]]

ROUNDING_ERRORS = 16
MAX_POINTS = 100
BISECTIONS = 16


class Ranks(NamedTuple):
    """What the draws of all replicates say about each quantity.

    Attributes:
        ranks: How many draws are below the true value, shaped (replicate, quantity).
        times: The autocorrelation time of the draws, averaged over the replicates.
        varies: Whether the quantity took more than one value in any replicate.
        impossible: For each site, the replicates with a draw where its log density is not finite.
    """

    ranks: np.ndarray
    times: np.ndarray
    varies: np.ndarray
    impossible: dict[str, np.ndarray]


class Quantities:
    """The elements of the chosen sites, the user's quantities, two log densities, and products."""

    def __init__(
        self,
        joint: JointDensity,
        truth: Values,
        simulated: Values,
        sites: Sites,
        extra: Extra | None,
        labels: Labels,
    ) -> None:
        self.joint, self.truth, self.simulated = joint, truth, simulated
        self._sites, self._extra, self._labels = sites, extra, labels
        self._evaluate = quick_jit(jax.vmap(jax.vmap(self._at, in_axes=(0, None))))

        first = jax.tree.map(lambda x: x[0], (truth, simulated))
        shapes = jax.eval_shape(self._at, *first)[0]
        examples = {name: np.empty((1, 1, *shapes[name].shape), bool) for name in self._order}
        elements = Elements(examples, labels)
        described = [elements.label(index) for index in range(elements.count)]
        pairs = elements.pairs()
        self.pairs = pairs[(pairs < elements.count - 2).all(axis=1)]  # The log densities are last.
        described += [
            (described[i][0], f"{described[i][1]} * {described[j][1]}") for i, j in self.pairs
        ]
        self.sites = [site_at_fault(site) for site, _ in described]
        self.names = [name for _, name in described]

    def _at(self, latent: Values, simulated: Values) -> tuple[Values, Values]:
        """The quantities at one set of latent values, and whether each site's density is finite."""
        data = self.joint.data | simulated
        values, terms = self.joint.state(latent, data), self.joint.terms(latent, data)
        names = site_names(values, self._sites, self._labels)
        if unknown := [name for name in names if name not in values]:
            raise unknown_site(unknown[0], values)
        found = {name: values[name] for name in names}
        extra = self._extra(values, self.joint.bound | data) if self._extra else {}
        if not isinstance(extra, Mapping):
            raise TypeError(
                f"`quantities` must return a dict of arrays by name, not a {type(extra).__name__}."
            )
        if taken := extra.keys() & {*found, LOG_LIKELIHOOD, LOG_DENSITY}:
            raise ValueError(f"There is a quantity {taken.pop()!r} already. Use another name.")
        found |= extra
        found[LOG_LIKELIHOOD] = sum(terms[site] for site in self.joint.observed)
        found[LOG_DENSITY] = sum(terms.values())
        self._order = list(found)  # JAX sorts the dicts that it returns.
        found = {name: jnp.asarray(value, float) for name, value in found.items()}
        return found, jax.tree.map(jnp.isfinite, terms)

    def rank(self, rng: np.random.Generator, draws: Values, dtype: DTypeLike) -> Ranks:
        """Rank the truth among draws shaped (replicate, chain, draw, ...) and made in `dtype`."""
        count, chains, length = next(iter(draws.values())).shape[:3]
        width = (1 + chains * length) * max(self.joint.size, len(self.names))
        blocks = -(-count // max(1, BLOCK_VALUES // width))
        parts = []
        # Blocks of one size compile once.
        for block in np.resize(np.arange(count), (blocks, -(-count // blocks))):
            pooled = {site: _pooled(x[block], draws[site][block]) for site, x in self.truth.items()}
            data = {name: x[block] for name, x in self.simulated.items()}
            found, finite = jax.tree.map(np.asarray, self._evaluate(pooled, data))
            flat = [found[n].reshape(len(block), 1 + chains * length, -1) for n in self._order]
            series = np.concatenate(flat, axis=2).transpose(0, 2, 1)
            ranks, varies = self._with_products(rng, series, dtype)
            times = autocorrelation_time(ranks[..., 1:].reshape(*ranks.shape[:2], chains, length))
            impossible = {site: ~x.all(axis=1) for site, x in finite.items()}
            parts.append(Ranks(ranks[..., 0].copy(), times, varies, impossible))
        joined = jax.tree.map(lambda *x: np.concatenate(x)[:count], *parts)
        return joined._replace(times=joined.times.mean(axis=0), varies=joined.varies.any(axis=0))

    def _with_products(
        self, rng: np.random.Generator, series: np.ndarray, dtype: DTypeLike
    ) -> tuple[np.ndarray, np.ndarray]:
        """The ranks within each series and within their products, and whether they vary."""
        # A sum that is constant by right, as of a simplex, differs only in how it was rounded.
        tolerance = ROUNDING_ERRORS * np.finfo(dtype).eps  # type: ignore[arg-type]
        constant = np.isclose(series, series[..., :1], tolerance, 0, equal_nan=True).all(axis=2)
        ranks = pooled_ranks(rng, np.where(constant[..., None], 0, series))
        # Products of centred ranks show dependence, where raw products mostly show the means.
        centred, (left, right) = 2 * ranks - (series.shape[2] - 1), self.pairs.T
        products = pooled_ranks(rng, centred[:, left] * centred[:, right])
        constant = np.concatenate([constant, constant[:, left] | constant[:, right]], axis=1)
        return np.concatenate([ranks, products], axis=1), ~constant


def _pooled(truth: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """Each replicate's true value, followed by the draws of all its chains."""
    flat = draws.reshape(len(draws), draws.shape[1] * draws.shape[2], *truth.shape[1:])
    return np.concatenate([truth[:, None], flat], axis=1)


def autocorrelation_time(ranks: np.ndarray) -> np.ndarray:
    """Draws per effective draw, from the means of the half chains of (..., chain, draw).

    One replicate's is noisy, but its expectation is exactly 1 if the draws are independent.
    """
    half = ranks.shape[-1] // 2
    halves = ranks[..., : 2 * half].reshape(*ranks.shape[:-2], -1, half)
    return half * halves.mean(axis=-1).var(axis=-1, ddof=1) / halves.var(axis=(-2, -1), ddof=1)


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
