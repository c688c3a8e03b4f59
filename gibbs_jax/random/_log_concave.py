"""Truncated gammas and betas and the generalised inverse Gaussian, by one rejection sampler.

Each is log-concave as a density of log(x) or logit(x), and is drawn in that coordinate. The
envelope is flat around the mode and follows one tangent on each side. It lies above the density
wherever the tangents touch, so the choice of those points affects only the speed.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from gibbs_jax.internals import pure_jit
from gibbs_jax.random._arguments import Shape, ShapeLike, elementwise
from gibbs_jax.random._elementary import Words, to_uniform, truncated_exponential
from gibbs_jax.random._gamma import log_probabilities
from gibbs_jax.random._rejection import REJECTED, rejection_sample
from gibbs_jax.random._threefry import Source, source_of
from gibbs_jax.random._truncated_normal import keep_inside

# Beyond this, exp(offset) meets its coefficient in logs, since either may be out of range.
_LARGE_OFFSET = 30.0


def log_truncated_gamma(
    key: Array,
    a: ArrayLike,
    rate: ArrayLike,
    low: ArrayLike,
    high: ArrayLike,
    shape: ShapeLike = None,
    dtype: DTypeLike | None = None,
) -> Array:
    """Draw log(x) from the density x**(a - 1) exp(-rate x) on (low, high).

    `a` is any real number, `rate` and `low` may be 0 and `high` infinite. The result is NaN where
    the density has no finite integral.
    """
    shape, values = elementwise("truncated_gamma", shape, dtype, a=a, rate=rate, low=low, high=high)
    return _log_truncated_gamma(source_of(key), *values, shape=shape)


def truncated_gamma(
    key: Array,
    a: ArrayLike,
    rate: ArrayLike,
    low: ArrayLike,
    high: ArrayLike,
    shape: ShapeLike = None,
    dtype: DTypeLike | None = None,
) -> Array:
    """Draw x from the density x**(a - 1) exp(-rate x) on (low, high)."""
    return _exp_within(log_truncated_gamma(key, a, rate, low, high, shape, dtype), low, high)


def log_truncated_beta(
    key: Array,
    a: ArrayLike,
    b: ArrayLike,
    low: ArrayLike,
    high: ArrayLike,
    shape: ShapeLike = None,
    dtype: DTypeLike | None = None,
) -> tuple[Array, Array]:
    """Draw log(x) and log(1 - x) from the density x**(a - 1) (1 - x)**(b - 1) on (low, high).

    The result is NaN unless a + b >= 0 and the density has a finite integral.
    """
    shape, values = elementwise("truncated_beta", shape, dtype, a=a, b=b, low=low, high=high)
    return log_probabilities(_logit_truncated_beta(source_of(key), *values, shape=shape))


def truncated_beta(
    key: Array,
    a: ArrayLike,
    b: ArrayLike,
    low: ArrayLike,
    high: ArrayLike,
    shape: ShapeLike = None,
    dtype: DTypeLike | None = None,
) -> Array:
    """Draw x from the density x**(a - 1) (1 - x)**(b - 1) on (low, high)."""
    return _exp_within(log_truncated_beta(key, a, b, low, high, shape, dtype)[0], low, high)


def log_generalized_inverse_gaussian(
    key: Array,
    p: ArrayLike,
    a: ArrayLike,
    b: ArrayLike,
    shape: ShapeLike = None,
    dtype: DTypeLike | None = None,
) -> Array:
    """Draw log(x) from the density x**(p - 1) exp(-(a x + b / x) / 2).

    `b` may be 0 if p > 0, and `a` may be 0 if p < 0.
    """
    shape, values = elementwise("generalized_inverse_gaussian", shape, dtype, p=p, a=a, b=b)
    return _log_generalized_inverse_gaussian(source_of(key), *values, shape=shape)


@pure_jit
def _exp_within(log_x: Array, low: ArrayLike, high: ArrayLike) -> Array:
    low, high = (
        jnp.broadcast_to(jnp.asarray(end, log_x.dtype), log_x.shape) for end in (low, high)
    )
    x = jnp.exp(log_x)
    # Underflow and overflow stay visible: moving them to the nearest float would hide lost mass.
    return jnp.where((x == 0) | (x == np.inf), jnp.clip(x, low, high), keep_inside(x, low, high))


class _Exponential(NamedTuple):
    """The term c (exp(t) - 1 - t) of a drop. Its log is kept too, as c may underflow."""

    c: Array
    log_c: Array

    def drop(self, t: Array) -> Array:
        return self.steepness(t) - self.c * t

    def steepness(self, t: Array) -> Array:
        return jnp.where(t < _LARGE_OFFSET, self.c * jnp.expm1(t), jnp.exp(self.log_c + t) - self.c)

    def reach(self) -> tuple[Array, Array]:
        """Roughly where the term reaches 1, to the left and to the right."""
        c = jnp.abs(self.c)  # It may be minus zero.
        linear = 1 / c + jnp.sqrt(2 / c)
        return linear, jnp.where(self.log_c < -_LARGE_OFFSET, -self.log_c, jnp.log1p(linear))


class _GammaCurve(NamedTuple):
    slope: Array  # Of the log density at the mode, so 0 unless the mode is on a bound.
    term: _Exponential

    def drop(self, offset: Array) -> Array:
        return self.term.drop(offset) - self.slope * offset

    def steepness(self, offset: Array) -> Array:
        return self.term.steepness(offset) - self.slope


class _InverseGaussianCurve(NamedTuple):
    rising: _Exponential
    falling: _Exponential

    def drop(self, offset: Array) -> Array:
        return self.rising.drop(offset) + self.falling.drop(-offset)

    def steepness(self, offset: Array) -> Array:
        return self.rising.steepness(offset) - self.falling.steepness(-offset)


class _BetaCurve(NamedTuple):
    """The drop n (log(1 - p + p exp(t)) - p t) - slope t, about a mode at x = p <= 1/2."""

    slope: Array
    n: Array
    odds: _Exponential  # Its coefficient is p.

    def drop(self, offset: Array) -> Array:
        growth = self.odds.steepness(offset)
        log_sum = jnp.where(growth < np.inf, jnp.log1p(growth), self.odds.log_c + offset)
        return self.n * (log_sum - self.odds.c * offset) - self.slope * offset

    def steepness(self, offset: Array) -> Array:
        return self.n * (1 - self.odds.c) / (1 + 1 / self.odds.steepness(offset)) - self.slope


def _room(low: Array, mode: Array, high: Array) -> tuple[Array, Array]:
    return mode - low, high - mode


def _limited(reach: tuple[Array, Array], slope: Array) -> tuple[Array, Array]:
    return jnp.minimum(reach[0], 1 / jnp.abs(slope)), jnp.minimum(reach[1], 1 / jnp.abs(slope))


def _clip_mode(free: Array, low: Array, high: Array) -> Array:
    """A free mode of NaN stands for a flat density, for which any point will do."""
    return jnp.where(jnp.isnan(free), low, jnp.clip(free, low, high))


@partial(pure_jit, static_argnames="shape")
def _log_truncated_gamma(
    source: Source, a: Array, rate: Array, low: Array, high: Array, shape: Shape
) -> Array:
    a, rate, low, high = jnp.broadcast_arrays(a, rate, low, high)
    log_rate, log_low, log_high = jnp.log(rate), jnp.log(low), jnp.log(high)
    free = jnp.log(jnp.maximum(a, 0)) - log_rate
    mode = _clip_mode(free, log_low, log_high)
    c = jnp.where(mode == free, a, rate * jnp.where(mode == log_low, low, high))
    curve = _GammaCurve(a - c, _Exponential(c, log_rate + mode))
    valid = jnp.isfinite(a) & jnp.isfinite(mode) & (rate >= 0) & (c < np.inf) & (low <= high)
    reach, room = _limited(curve.term.reach(), curve.slope), _room(log_low, mode, log_high)
    return _shifted(mode, _offset_from_mode(source, curve, reach, room, valid, shape))


@partial(pure_jit, static_argnames="shape")
def _logit_truncated_beta(
    source: Source, a: Array, b: Array, low: Array, high: Array, shape: Shape
) -> Array:
    a, b, low, high = jnp.broadcast_arrays(a, b, low, high)
    start, end = (jnp.log(x) - jnp.log1p(-x) for x in (low, high))
    free = jnp.log(jnp.maximum(a, 0)) - jnp.log(jnp.maximum(b, 0))
    mode = _clip_mode(free, start, end)
    valid = jnp.isfinite(mode) & (a + b >= 0) & (a + b < np.inf) & (low <= high)

    # Mirror a mode above 1/2, so that the small one of p and 1 - p is the one computed.
    mirror = mode > 0
    below, above = _room(start, mode, end)
    room = jnp.where(mirror, above, below), jnp.where(mirror, below, above)
    n, log_p = a + b, log_probabilities(-jnp.abs(mode))[0]
    p = jnp.exp(log_p)
    slope = jnp.where(mode == free, 0, jnp.where(mirror, b, a) - n * p)
    left, right = _Exponential(n * p * (1 - p), jnp.log(n * (1 - p)) + log_p).reach()
    reach = _limited((left, right + 1 / (n * (1 - p))), slope)
    curve = _BetaCurve(slope, n, _Exponential(p, log_p))
    offset = _offset_from_mode(source, curve, reach, room, valid, shape)
    return _shifted(mode, jnp.where(mirror, -offset, offset))


@partial(pure_jit, static_argnames="shape")
def _log_generalized_inverse_gaussian(
    source: Source, p: Array, a: Array, b: Array, shape: Shape
) -> Array:
    # 1 / x has the parameters (-p, b, a), so only p >= 0 is needed.
    p, a, b = jnp.broadcast_arrays(p, a, b)
    log_a, log_b = jnp.log(jnp.where(p < 0, b, a) / 2), jnp.log(jnp.where(p < 0, a, b) / 2)
    # At the mode, the terms a x / 2 and b / (2 x) differ by |p| and multiply to a b / 4.
    rising = jnp.abs(p) / 2 + jnp.hypot(p / 2, jnp.sqrt(a) * jnp.sqrt(b) / 2)
    log_rising = jnp.log(rising)
    mode, log_falling = log_rising - log_a, log_a + log_b - log_rising
    curve = _InverseGaussianCurve(
        _Exponential(rising, log_rising), _Exponential(jnp.exp(log_falling), log_falling)
    )
    (left, right), (other_right, other_left) = curve.rising.reach(), curve.falling.reach()
    reach = jnp.minimum(left, other_left), jnp.minimum(right, other_right)
    endless = jnp.full_like(mode, np.inf)
    offset = _offset_from_mode(source, curve, reach, (endless, endless), jnp.isfinite(mode), shape)
    return jnp.where(p < 0, -1, 1) * _shifted(mode, offset)


def _shifted(mode: Array, offset: Array) -> Array:
    return jnp.broadcast_to(mode, offset.shape) + offset


class _Curve(Protocol):
    """A pytree of parameters that describes a concave log density by offsets from its mode."""

    def drop(self, offset: Array) -> Array:
        """How far the log density at `offset` is below its peak."""

    def steepness(self, offset: Array) -> Array:
        """The derivative of `drop`."""


class _Side(NamedTuple):
    """The envelope on one side: 1 for a length `flat`, then exp(-rate x) for a length `sloped`."""

    flat: Array
    sloped: Array
    rate: Array
    mass: Array


def _offset_from_mode(
    source: Source,
    curve: _Curve,
    reach: tuple[Array, Array],
    room: tuple[Array, Array],
    valid: Array,
    shape: Shape,
) -> Array:
    """Draw the offset from the mode, or NaN where not `valid`.

    Both pairs hold distances to the left and to the right: `reach` to where the log density has
    dropped by roughly 1, and `room` to the ends of the interval.
    """
    left, right = (
        _side(curve, direction, jnp.minimum(near, end), jnp.where(valid, end, np.nan))
        for direction, near, end in zip((-1, 1), reach, room, strict=True)
    )
    return rejection_sample(source, _attempt, (curve, left, right), shape)


def _side(curve: _Curve, direction: int, touch: Array, room: Array) -> _Side:
    rate = jnp.maximum(direction * curve.steepness(direction * touch), 0)
    flat = jnp.clip(
        jnp.where(rate > 0, touch - curve.drop(direction * touch) / rate, room), 0, room
    )
    sloped = room - flat
    mass = flat + jnp.where(rate * sloped > 0, -jnp.expm1(-rate * sloped) / rate, sloped)
    return _Side(flat, sloped, rate, mass)


def _attempt(position: Words, test: Words, envelope: tuple[_Curve, _Side, _Side]) -> Array:
    curve, left, right = envelope
    dtype = left.mass.dtype
    total = left.mass + right.mass
    # One uniform picks a side, then a piece of it. What is left of a uniform after
    # a choice is again uniform, and serves for the test.
    u = to_uniform(test, dtype) * total
    is_left = u < left.mass
    side = jax.tree.map(partial(jnp.where, is_left), left, right)
    u = jnp.where(is_left, u, u - left.mass)
    is_flat = u < side.flat
    u = jnp.where(is_flat, u / side.flat, (u - side.flat) / (side.mass - side.flat))

    v = to_uniform(position, dtype)
    descent = jnp.where(is_flat, 0, truncated_exponential(v, side.rate, side.sloped))
    distance = jnp.where(is_flat, v * side.flat, side.flat + descent)
    offset = jnp.where(is_left, -distance, distance)
    accept = u < jnp.exp(side.rate * descent - curve.drop(offset))
    offset = jnp.where(total == 0, 0, jnp.where(accept, offset, REJECTED))
    return jnp.where(total < np.inf, offset, np.nan)
