"""Sums over an unbounded count n that has been thinned binomially to each of some counts `seen`.

Let L be the largest of those. The binomials' powers of 1 - p tilt the law of k = n - L into another
Poisson or negative binomial one, whose constant `thinned` gives in closed form. What remains is the
mean of a polynomial R(k): the product of n! / (n - y)! over `seen`, divided by n! / k!. So nothing
large cancels, however many animals go unseen.

The ratio of successive weights is rational in n, so a term takes no exponential. That ratio never
rises, but for its factor (n + a) / (n + 1), which stays below 1 if it does. So a geometric series
bounds the tail, and each element's sum goes on until that bound is below its rounding error.
A long series is left to `count_integrals.py`.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from gibbs_jax import random
from gibbs_jax.engine.special import lgamma
from gibbs_jax.steps import count_integrals
from gibbs_jax.steps.count_integrals import Moments, Series
from gibbs_jax.steps.links import log_rising

T = TypeVar("T")

_MOST_SUMMED = 2**10  # Where the weights still rise so far above the least n, they are integrated.
_UNROLLED = 4


class _Sums(NamedTuple):
    """Sums over the first `k + 1` terms, in units of the last of them."""

    k: Array
    total: Array
    first: Array  # of k
    second: Array  # of its square
    harmonic: Array  # of `slope`
    slope: Array  # The derivative of the last term's log by the concentration.


def most_seen(dtype: DTypeLike) -> int:
    """The largest count seen for which rounding leaves the logs of factorials accurate."""
    return 10**6 if jnp.finfo(dtype).bits == 64 else 200


def thinned(prior: Series, log_missed: Array) -> tuple[Array, Series]:
    """A log constant, and the tilted law, for a count whose every unit is missed with this chance.

    The sum over n is that constant times `log_total`, in units of the binomials at n = L.
    """
    (log_rate, a, _), least = prior, prior.least
    detected = jnp.exp(log_rate) * -jnp.expm1(log_missed)
    log = least * jnp.where(least == 0, 0, log_rate) - lgamma(least + 1)
    if a is None:
        return log - detected, prior._replace(log_rate=log_rate + log_missed)
    shrink = jnp.log1p(detected)
    log += log_rising(a, least) - (a + least) * shrink
    return log, prior._replace(log_rate=log_rate + log_missed - shrink)


def log_total(series: Series) -> Array:
    """The log of the mean of R(k) / R(0). It is differentiable."""
    return _moments(series).log_total


def draw(key: Array, series: Series) -> Array:
    """The count, as a float."""
    first, second = random.split(key)
    falls, least, long = _falls(series), series.least, _is_long(series)
    sums, u = _sums(series, long), random.uniform(first, least.shape)

    # From the last term back, a term's share of the sum is the one before it times a ratio.
    def step(_: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        k, share, tail = carry
        going = (tail < u) & (k > 0)
        share = jnp.where(going, share * falls(least + k - 1), 0)
        return k - going, share, jnp.where(going, tail + share, jnp.inf)

    start = sums.k, 1 / sums.total, 1 / sums.total
    near = _repeat(step, start, lambda _, carry: jnp.any(carry[2] < u))[0]
    return least + _where(long, partial(count_integrals.draw, second, series), near)


def _falls(series: Series) -> Callable[[Array], Array]:
    """The function w(n) / w(n + 1)."""
    _, a, seen = series
    root = jnp.exp(-series.log_ratio / len(seen))  # Shared among the factors, so none underflows.

    def at(n: Array) -> Array:
        unit = root / (n + 1)
        product = reduce(jnp.multiply, ((n + 1 - y) * unit for y in seen), n + 1)
        return product if a is None else product / (n + a)

    return at


def _is_long(series: Series) -> Array:
    return ~(_falls(series)(series.least + _MOST_SUMMED) > 1 + 4 / _MOST_SUMMED)


def _where(chosen: Array, find: Callable[[Array], T], others: T) -> T:
    """`find(chosen)` for the chosen elements. Unlike a branch, a loop is skipped under `vmap`."""

    def once(loop: tuple[Array, T]) -> tuple[Array, T]:
        found = find(chosen & loop[0])
        return jnp.array(False), jax.tree.map(partial(jnp.where, chosen), found, loop[1])

    return lax.while_loop(lambda loop: loop[0], once, (jnp.any(chosen), others))[1]


def _repeat(step: Callable[[Array, T], T], first: T, going: Callable[[Array, T], Array]) -> T:
    """`step(count, carry)` while any element is `going`. Further steps must change nothing."""

    def steps(loop: tuple[Array, T]) -> tuple[Array, T]:
        count, carry = loop
        for ahead in range(_UNROLLED):
            carry = step(count + ahead, carry)
        return count + _UNROLLED, carry

    start = jnp.zeros((), jax.tree.leaves(first)[0].dtype), first
    return lax.while_loop(lambda loop: going(*loop), steps, start)[1]


def _sums(series: Series, skipped: Array) -> _Sums:
    falls, a, least = _falls(series), series.concentration, series.least

    def step(count: Array, old: _Sums) -> _Sums:
        n, k = least + count, count + 1
        fall = falls(n)
        lowest = fall if a is None else fall * jnp.minimum(1, (n + a) / (n + 1))
        going = (old.k == count) & (old.total * (lowest - 1) < 1 / jnp.finfo(fall.dtype).eps)
        slope = old.slope if a is None else old.slope + 1 / (n + a)
        new = _Sums(
            old.k + 1,
            1 + fall * old.total,
            k + fall * old.first,
            k**2 + fall * old.second,
            slope + fall * old.harmonic,
            slope,
        )
        return jax.tree.map(lambda x, y: jnp.where(going, x, y), new, old)

    zero = jnp.zeros_like(least)
    first = _Sums(zero - skipped, zero + 1, zero, zero, zero, zero)
    return _repeat(step, first, lambda count, sums: jnp.any(sums.k == count))


@jax.custom_jvp
def _moments(series: Series) -> Moments:
    long = _is_long(series)
    sums, mean, share = _sums(series, long), series.mean, series.share
    first, second, harmonic = (x / sums.total for x in (sums.first, sums.second, sums.harmonic))
    slope = share * (first - mean)
    near = Moments(
        series.log_weight(jnp.maximum(sums.k, 0)) + jnp.log(sums.total),
        slope,
        share**2 * (second - first**2) - share * mean - (1 - share) * slope,
        harmonic if series.concentration is None else harmonic - jax.nn.softplus(series.log_rate),
    )
    return _where(long, partial(count_integrals.moments, series), near)


@_moments.defjvp
def _derivatives(primals: tuple[Series], tangents: tuple[Series]) -> tuple[Moments, Moments]:
    """Exact for the log total. Its curvature is right in the rate, and only proposals use that."""
    found, (by_rate, by_a, _) = _moments(*primals), *tangents
    change = found.slope * by_rate + (0 if by_a is None else found.by_concentration * by_a)
    zero = jnp.zeros_like(change)
    return found, Moments(change, found.curvature * by_rate, zero, zero)
