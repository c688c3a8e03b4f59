"""Variates that are a formula in a fixed number of random bits."""

from collections.abc import Sequence
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from gibbs_jax.internals import pure_jit
from gibbs_jax.random._arguments import Shape, ShapeLike, elementwise, float_dtype, result_shape
from gibbs_jax.random._threefry import Source, source_of
from gibbs_jax.random.vectorising import in_whole_vectors, stored

Words = tuple[Array, Array]

# The published coefficients of each range's numerator and denominator, highest power first.
# fmt: off
_CENTRE = (
    (2509.0809287301227, 33430.57558358813, 67265.7709270087, 45921.95393154987,
     13731.69376550946, 1971.5909503065513, 133.14166789178438, 3.3871328727963665),
    (5226.495278852854, 28729.085735721943, 39307.89580009271, 21213.794301586597,
     5394.196021424751, 687.1870074920579, 42.31333070160091, 1.0),
)
_TAIL = (
    (0.0007745450142783414, 0.022723844989269184, 0.2417807251774506, 1.2704582524523684,
     3.6478483247632045, 5.769497221460691, 4.630337846156546, 1.4234371107496835),
    (1.0507500716444169e-09, 0.0005475938084995345, 0.015198666563616457, 0.14810397642748008,
     0.6897673349851, 1.6763848301838038, 2.053191626637759, 1.0),
)
_FAR_TAIL = (
    (2.0103343992922881e-07, 2.7115555687434876e-05, 0.0012426609473880784, 0.026532189526576124,
     0.29656057182850487, 1.7848265399172913, 5.463784911164114, 6.657904643501103),
    (2.0442631033899397e-15, 1.421511758316446e-07, 1.8463183175100548e-05, 0.0007868691311456133,
     0.014875361290850615, 0.1369298809227358, 0.599832206555888, 1.0),
)
# fmt: on


@pure_jit
def upper_quantile(p: Array) -> Array:
    """The z that a standard normal exceeds with probability `p`, for 0 < p < 1.

    Wichura's algorithm AS 241 is exact to rounding. It takes one logarithm and one division, so it
    is cheaper than `erf_inv`, and it reads the tail directly, so it loses nothing near 1.
    """
    offset = 0.5 - p
    depth = stored(jnp.sqrt(-jnp.log(jnp.minimum(p, 1 - p))))
    central, near = jnp.abs(offset) <= 0.425, depth <= 5
    x = jnp.where(central, 0.180625 - offset * offset, jnp.where(near, depth - 1.6, depth - 5))
    numerator, denominator = (
        jnp.where(central, _horner(centre, x), jnp.where(near, _horner(tail, x), _horner(far, x)))
        for centre, tail, far in zip(_CENTRE, _TAIL, _FAR_TAIL, strict=True)
    )
    return stored(jnp.where(central, offset, jnp.sign(offset)) * numerator / denominator)


def _horner(coefficients: tuple[float, ...], x: Array) -> Array:
    total = coefficients[0] * x
    for coefficient in coefficients[1:-1]:
        total = (total + coefficient) * x
    return total + coefficients[-1]


def to_uniform(words: Words, dtype: DTypeLike) -> Array:
    """A uniform strictly inside (0, 1). All 64 bits count near 0, where tails are made."""
    return stored(lax.min(_fraction(*words, dtype), 1 - np.finfo(dtype).epsneg))


def to_tail(words: Words, dtype: DTypeLike) -> tuple[Array, Array]:
    """A uniform in (0, 1/2) and a fair coin, so that both tails get the same fine resolution."""
    high, low = words
    tail = _fraction(high & np.uint32(2**31 - 1), low, dtype)
    signed = stored(jnp.where(high >= np.uint32(2**31), tail, -tail))
    return jnp.abs(signed), signed > 0


def _fraction(high: Array, low: Array, dtype: DTypeLike) -> Array:
    return high.astype(dtype) * 2.0**-32 + (low.astype(dtype) + 0.5) * 2.0**-64


def to_normal(words: Words, dtype: DTypeLike) -> Array:
    tail, upper = to_tail(words, dtype)
    return upper_quantile(tail) * jnp.where(upper, 1, -1).astype(dtype)


def truncated_exponential(u: Array, rate: Array, width: Array) -> Array:
    """The quantile `u` of the density exp(-rate x) on (0, width), where rate may be 0."""
    flat = rate * width < np.finfo(u.dtype).eps
    return jnp.where(flat, u * width, -jnp.log1p(u * jnp.expm1(-rate * width)) / rate)


def uniform(
    key: Array,
    shape: Sequence[int] = (),
    dtype: DTypeLike | None = None,
    minval: ArrayLike = 0.0,
    maxval: ArrayLike = 1.0,
) -> Array:
    """Draw uniforms between `minval` and `maxval`. The default never gives 0 or 1."""
    shape, (low, high) = elementwise("uniform", shape, dtype, minval=minval, maxval=maxval)
    u = _uniform(source_of(key), shape, low.dtype)
    if isinstance(minval, float) and isinstance(maxval, float) and (minval, maxval) == (0, 1):
        return u
    valid = (low <= high) & jnp.isfinite(high - low)
    return jnp.where(valid, jnp.minimum(low + u * (high - low), high), np.nan)


def exponential(key: Array, shape: Sequence[int] = (), dtype: DTypeLike | None = None) -> Array:
    """Draw unit-rate exponentials, which are never 0 or infinite."""
    return -jnp.log(uniform(key, shape, dtype))


def normal(key: Array, shape: Sequence[int] = (), dtype: DTypeLike | None = None) -> Array:
    """Draw standard normals."""
    return _normal(source_of(key), result_shape("normal", shape), float_dtype(dtype))


def wald(
    key: Array, mean: ArrayLike, shape: ShapeLike = None, dtype: DTypeLike | None = None
) -> Array:
    """Draw inverse Gaussians of unit shape parameter. An infinite mean gives the Lévy limit.

    For shape parameter `s`, use `s * wald(key, mean / s)`.
    """
    shape, (mean,) = elementwise("wald", shape, dtype, mean=mean)
    return _wald(source_of(key), mean, shape)


def wald_smaller_root(z: Array, inverse_mean: Array) -> tuple[Array, Array]:
    """The smaller x with (x / mean - 1)**2 / x = z**2, and the probability of the larger one.

    This is Michael, Schucany and Haas's method, in a form that only adds positive terms.
    """
    half = jnp.abs(z) / 2
    smaller = 1 / jnp.square(half + jnp.sqrt(half * half + inverse_mean))
    odds = inverse_mean * smaller
    return smaller, odds / (1 + odds)


@partial(pure_jit, static_argnums=(1, 2))
def _uniform(source: Source, shape: Shape, dtype: np.dtype) -> Array:
    return in_whole_vectors(lambda _, shape: to_uniform(source.words(0, shape), dtype), (), shape)


@partial(pure_jit, static_argnums=(1, 2))
def _normal(source: Source, shape: Shape, dtype: np.dtype) -> Array:
    return in_whole_vectors(lambda _, shape: to_normal(source.words(0, shape), dtype), (), shape)


@partial(pure_jit, static_argnames="shape")
def _wald(source: Source, mean: Array, shape: Shape) -> Array:
    z = to_normal(source.words(0, shape), mean.dtype)
    u = to_uniform(source.words(1, shape), mean.dtype)
    mean = jnp.broadcast_to(jnp.where(mean > 0, mean, np.nan), shape)
    smaller, chance = wald_smaller_root(z, 1 / mean)
    return jnp.where(u < chance, mean * (mean / smaller), smaller)
