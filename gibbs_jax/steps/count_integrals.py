"""The long series of `counts.py` as integrals, which take the same time however far out they lie.

A smooth step near k = 32 shares each term between a plain sum and a trapezoid rule in log k. Its
nodes lie at most half a standard deviation apart, and spread from the peak until they add nothing.
A node is placed by u = log(k / mean), and its weight is written in the small differences that
remain of Stirling's formula. So a peak may be narrower than the spacing of the floats around it.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import erfc

from gibbs_jax import random
from gibbs_jax.engine.special import digamma, lgamma
from gibbs_jax.steps.links import log_rising

T = TypeVar("T")

_STEP, _HEAD = 32, 144  # The plain sum has half of each term at the first, and none at the second.
_WIDEST = 1 / 8  # The spacing of nodes at which that step is still smooth.
_MOST_STEPS = 6000  # So many of those span the floats.


class Series(NamedTuple):
    """Arrays of one shape, for the law of k and the polynomial R.

    `log_rate` is the log of a Poisson mean, or of a negative binomial's odds. The concentration is
    that of n, to which that of k adds the `least` n.
    """

    log_rate: Array
    concentration: Array | None
    seen: Sequence[Array]

    @property
    def least(self) -> Array:
        return reduce(jnp.maximum, self.seen)

    @property
    def size(self) -> Array | float:
        """The mean of k over its rate."""
        return 1.0 if self.concentration is None else self.concentration + self.least

    @property
    def mean(self) -> Array:
        return self.size * jnp.exp(self.log_rate)

    @property
    def share(self) -> Array | float:
        """The mean of k over its variance."""
        return 1.0 if self.concentration is None else jax.nn.sigmoid(-self.log_rate)

    @property
    def log_ratio(self) -> Array:
        """The law of k has this times k in its log."""
        return self.log_rate if self.concentration is None else jax.nn.log_sigmoid(self.log_rate)

    def log_factorials(self, k: Array | float) -> Array:
        """The log of R(k) / k!."""
        n = self.least + k
        return (len(self.seen) - 1) * lgamma(n + 1) - sum(lgamma(n + 1 - y) for y in self.seen)

    def log_weight(self, k: Array) -> Array:
        """The log of the chance of a small k, times R(k) / R(0)."""
        log = k * jnp.where(k > 0, self.log_ratio, 0) + (
            self.log_factorials(k) - self.log_factorials(0)
        )
        if self.concentration is None:
            return log - self.mean
        size = jnp.asarray(self.size)
        return log + log_rising(size, k) - size * jax.nn.softplus(self.log_rate)

    def log_growth(self, k: Array) -> Array:
        """The log of R(k) / R(k - 1)."""
        return sum(jnp.log1p(y / (self.least - y + k)) for y in self.seen) - jnp.log1p(
            self.least / k
        )


class Moments(NamedTuple):
    """The log total, its first two derivatives by the log rate, and its first by the other."""

    log_total: Array
    slope: Array
    curvature: Array
    by_concentration: Array


def moments(series: Series, wanted: Array) -> Moments:
    def add(sums: list[Array], _: Array, k: Array, gap: Array, term: Array) -> list[Array]:
        # By Stein's identity `gain` has the mean of the score, which would be mostly rounding.
        gain, score = jnp.where(k > 0, -k * jnp.expm1(-series.log_growth(k)), 0), gap * series.share
        parts = gain, score, gain * score, _by_concentration(series, k, gap)
        added = (jnp.where(term > 0, term * x, 0).sum(0) for x in parts)
        return [old + new for old, new in zip(sums, added, strict=True)]

    unit, total, sums = _integrate(series, wanted, 0.5, add, [jnp.zeros_like(series.mean)] * 4)
    gain, score, both, by_concentration = (x / total for x in sums)
    is_resolved = series.mean * series.share < 1 / jnp.finfo(total.dtype).eps
    log = jnp.nan_to_num(unit + jnp.log(total), nan=-jnp.inf, neginf=-jnp.inf)
    return Moments(log, gain, jnp.where(is_resolved, both - gain * score, 0), by_concentration)


def _by_concentration(series: Series, k: Array, gap: Array) -> Array | float:
    """The derivative of the log chance of a k that lies `gap` above the mean."""
    if series.concentration is None:
        return 0.0

    def beyond_log(x: Array) -> Array:
        return jnp.where(x < 100, digamma(x) - jnp.log(x), (-0.5 - 1 / (12 * x)) / x)

    a, usual = jnp.asarray(series.size), series.size + series.mean
    v = jnp.where(gap > -usual / 2, jnp.log1p(gap / usual), jnp.log((a + k) / usual))
    return v + beyond_log(a + k) - beyond_log(a)


def draw(key: Array, series: Series, wanted: Array) -> Array:
    """The rule is exact wherever its nodes start, so a node of a random start has the law of k."""
    for_start, for_terms = random.split(key)

    def add(best: list[Array], number: Array, k: Array, _: Array, term: Array) -> list[Array]:
        bids = term / random.exponential(random.fold_in(for_terms, number), term.shape)
        for own in zip(bids, k, strict=True):
            best = [
                jnp.where(own[0] > best[0], new, old) for new, old in zip(own, best, strict=True)
            ]
        return best

    start = random.uniform(for_start, wanted.shape)
    return jnp.round(_integrate(series, wanted, start, add, [start * 0] * 2)[2][1])


def _integrate(
    series: Series, wanted: Array, start: Array | float, add: Callable[..., T], carry: T
) -> tuple[Array, Array, T]:
    """A log unit, the total in that unit, and what `add` makes of the terms, two at a time."""
    (centre, width), mean = _peak(series), series.mean
    unit, sides = _log_node(series, centre), jnp.array([0, 1]).reshape(2, *[1] * wanted.ndim)

    def beyond(k: Array, sign: int) -> Array:
        return erfc(jnp.log(k / _STEP) * (-4 * sign)) / 2

    def nodes(loop: tuple) -> tuple:
        count, _, _, total, carry = loop
        u = centre + width * (start + jnp.where(sides, -1 - count, count))
        k = mean * jnp.exp(u)
        term = jnp.exp(_log_node(series, u) - unit) * width * beyond(k, 1)
        term = jnp.where(wanted & (k > 4) & (term > 0), term, 0)
        total += term.sum(0)
        going = jnp.any(term > total * jnp.finfo(term.dtype).eps / 8) & (count < _MOST_STEPS)
        carry = add(carry, _HEAD + count, k, mean * jnp.expm1(u), term)
        return count + 1, going, jnp.any(wanted & (k < _HEAD)), total, carry

    def head(count: Array, loop: tuple[Array, T]) -> tuple[Array, T]:
        k = jnp.zeros_like(mean) + (2 * count + sides)
        term = jnp.exp(series.log_weight(k) - unit) * beyond(k, -1)
        return loop[0] + term.sum(0), add(loop[1], count, k, k - mean, term)

    first = 0, jnp.array(True), jnp.array(False), jnp.zeros_like(mean), carry
    _, _, is_near, total, carry = lax.while_loop(lambda loop: loop[1], nodes, first)
    total, carry = lax.fori_loop(0, is_near * (_HEAD // 2), head, (total, carry))
    return unit, total, carry


def _peak(series: Series) -> tuple[Array, Array]:
    """The u of the heaviest node, and the spacing of nodes around it."""
    mean = series.mean
    lowest = -3 - jnp.log1p(mean) / 2  # A smaller u is a small part of a standard deviation.

    def halve(count: Array, log_u: Array) -> Array:
        u = jnp.exp(log_u)
        rises = series.log_growth(mean * jnp.exp(u)) > -_tilts(series, u)[1]
        return log_u + jnp.where(rises, 1, -1) * (4 - lowest) * 0.5 ** (count + 2)

    u = jnp.exp(lax.fori_loop(0, 18, halve, (4 + lowest) / 2))
    u = jnp.maximum(u, jnp.log(_HEAD / mean))
    k = mean * jnp.exp(u)
    n = series.least + k
    curvature = k if series.concentration is None else 1 / (1 / k + 1 / series.size)
    curvature += sum(y * (k / n) * (k / (n - y)) for y in series.seen)
    return u, jnp.minimum(_WIDEST, 0.5 * lax.rsqrt(curvature))


def _tilts(series: Series, u: Array) -> tuple[Array, Array]:
    """v = log((size + k) / (size + mean)), which is 0 for a Poisson law, and v - u."""
    if series.concentration is None:
        return jnp.zeros_like(u), -u

    def tilt(logit: Array, x: Array) -> Array:
        far = jnp.logaddexp(jax.nn.log_sigmoid(-logit), jax.nn.log_sigmoid(logit) + x)
        return jnp.where(jnp.abs(x) < 1, jnp.log1p(jax.nn.sigmoid(logit) * jnp.expm1(x)), far)

    return tilt(series.log_rate, u), tilt(-series.log_rate, -u)


def _log_node(series: Series, u: Array) -> Array:
    """`log_weight` plus log k, for a k of 10 or more."""
    k, (v, w) = series.mean * jnp.exp(u), _tilts(series, u)
    n = series.least + k

    def log_falling(y: Array, rest: Array) -> Array:  # n! / rest!
        log = y * (jnp.log(n) - 1) + (rest + 0.5) * jnp.log1p(y / rest)
        return log + _stirling(n) - _stirling(rest)

    log = sum(log_falling(y, series.least - y + k) for y in series.seen)
    log -= log_falling(series.least, k) + series.log_factorials(0)
    log += jnp.log(k / (2 * math.pi)) / 2 - _stirling(k) - _deviance(k, w)
    if series.concentration is None:
        return log
    a = jnp.asarray(series.size)
    exact = lgamma(a + 1) - (a + 0.5) * jnp.log(a) + a - math.log(2 * math.pi) / 2
    log += _stirling(a + k) - jnp.where(a < 16, exact, _stirling(a))
    return log - _deviance(a, v) - jnp.log1p(k / a) / 2


def _stirling(x: Array) -> Array:
    """What Stirling's formula lacks of log x!."""
    r = 1 / x
    return r * (1 / 12 - r * r * (1 / 360 - r * r * (1 / 1260 - r * r / 1680)))


def _deviance(weight: Array, x: Array) -> Array:
    """weight (exp(x) - 1 - x)."""
    series = jnp.polyval(jnp.array([1 / math.factorial(j) for j in range(9, 1, -1)], x.dtype), x)
    return jnp.where(jnp.abs(x) < 0.1, weight * x * (x * series), weight * (jnp.expm1(x) - x))
