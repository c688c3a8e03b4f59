"""The Pólya-Gamma distribution for whole-number shapes, by Devroye's series for its density.

4 PG(1, 2 z) has the density cosh(z) exp(-z**2 x / 2) f(x), where f has two alternating series:

    f(x) = sqrt(2 / (pi x**3)) exp(-1 / (2 x)) S(exp(-4 / x))
         = (pi / 2) exp(-pi**2 x / 8) S(exp(-pi**2 x)),      S(q) = 1 - 3 q + 5 q**3 - 7 q**6 + ...

Either leading factor bounds f. They cross at x = 2 / pi, and the smaller one has q < 0.002, so the
first term of S that is left out is below 1e-26.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from gibbs_jax.internals import pure_jit
from gibbs_jax.random._arguments import Shape, ShapeLike, elementwise
from gibbs_jax.random._elementary import Words, to_uniform, upper_quantile, wald_smaller_root
from gibbs_jax.random._rejection import REJECTED, rejection_sample
from gibbs_jax.random._threefry import Source, source_of

_CROSSING = 2 / math.pi
_LEVY_TAIL = math.erfc(1 / math.sqrt(2 * _CROSSING)) / 2  # A quarter of the mass to its left.
_WALD_FROM = 1.05  # The z at which both proposals are accepted 89% of the time.
_MAX_TERMS = 2**30
_MIN_BATCH = 64


def polya_gamma(
    key: Array, b: ArrayLike, c: ArrayLike, shape: ShapeLike = None, dtype: DTypeLike | None = None
) -> Array:
    """Draw from PG(b, c), as a sum of `b` draws from PG(1, c).

    The result is NaN where `b` is not a whole number of 0 or more, and everywhere if the values of
    `b` add up to more than 2**30. The time taken grows with that sum.
    """
    all_ones = not isinstance(b, jax.core.Tracer) and bool(np.all(np.asarray(b) == 1))
    shape, (b, c) = elementwise("polya_gamma", shape, dtype, b=b, c=c)
    if all_ones or not math.prod(shape):
        return _unit(source_of(key), c, shape)
    return _summed(source_of(key), b, c, shape)


@partial(pure_jit, static_argnames="shape")
def _unit(source: Source, c: Array, shape: Shape) -> Array:
    return rejection_sample(source, _attempt, c, shape)


@partial(pure_jit, static_argnames="shape")
def _summed(source: Source, b: Array, c: Array, shape: Shape) -> Array:
    """Line up the terms of all the sums and draw them in batches, so the cost is the sum of b."""
    b, c = jnp.broadcast_to(b, shape).ravel(), jnp.broadcast_to(c, shape).ravel()
    valid = (b >= 0) & (b == jnp.floor(b)) & jnp.isfinite(b) & jnp.isfinite(c)
    valid &= jnp.where(valid, b, 0).sum() <= _MAX_TERMS
    ends = jnp.cumsum(jnp.where(valid, b, 0).astype(np.int32))
    batch = max(b.size, _MIN_BATCH)

    def add_batch(state: tuple[Array, Source, Array]) -> tuple[Array, Source, Array]:
        done, source, sums = state
        ending = jnp.zeros(batch, np.int32).at[jnp.maximum(ends - done, 0)].add(1, mode="drop")
        owner = jnp.cumsum(ending)
        terms = _unit(source.child(done), c.at[owner].get(mode="clip"), (batch,))
        return done + batch, source, sums + jnp.zeros_like(sums).at[owner].add(terms, mode="drop")

    # Under shard_map, a loop's state must vary with the key and the parameters from the start.
    zeros = jnp.where(valid, (source.key0 & 0).astype(c.dtype), np.nan)
    start = (jnp.zeros((), np.int32), source, zeros)
    return lax.while_loop(lambda state: state[0] < ends[-1], add_batch, start)[2].reshape(shape)


def _attempt(position: Words, test: Words, c: Array) -> Array:
    v, u = to_uniform(position, c.dtype), to_uniform(test, c.dtype)
    z = jnp.abs(c) / 2
    use_wald = z > _WALD_FROM
    normal = upper_quantile(v * jnp.where(use_wald, 0.5, _LEVY_TAIL).astype(c.dtype))

    # For a large z, the first factor with the tilt is an inverse Gaussian. For a small z, use the
    # first factor untilted left of the crossing, and the second with the tilt to the right.
    # Either way a coin picks one of two candidates, and what is left of its uniform is the test.
    smaller, larger_chance = wald_smaller_root(normal, jnp.where(use_wald, z, 0))
    rate = math.pi**2 / 8 + z * z / 2
    right_mass = math.pi / 2 * jnp.exp(-rate * _CROSSING) / rate
    chance = jnp.where(use_wald, larger_chance, right_mass / (right_mass + 4 * _LEVY_TAIL))
    larger = jnp.where(use_wald, 1 / (z * (z * smaller)), _CROSSING - jnp.log(v) / rate)
    is_larger = u < chance
    x = jnp.where(is_larger, larger, smaller)
    u = jnp.where(is_larger, u, u - chance) / jnp.where(is_larger, chance, 1 - chance)

    is_left = x < _CROSSING
    q = jnp.exp(jnp.where(is_left, -4 / x, -(math.pi**2) * x))
    power = (x / _CROSSING) * jnp.sqrt(x / _CROSSING)
    exponent = jnp.where(
        use_wald,
        jnp.where(is_left, 0, 1 / (2 * x) - math.pi**2 / 8 * x),
        jnp.where(is_larger, 0, -z * z * x / 2),
    )
    ratio = jnp.where(use_wald & ~is_left, power, 1) * jnp.exp(exponent)
    accept = u < ratio * (1 - 3 * q + 5 * q**3 - 7 * q**6)
    return jnp.where(jnp.isfinite(c), jnp.where(accept, x / 4, REJECTED), np.nan)
