"""The standard normal on an interval."""

import math
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from gibbs_jax.internals import pure_jit
from gibbs_jax.random._arguments import Shape, ShapeLike, elementwise
from gibbs_jax.random._elementary import (
    Words,
    to_tail,
    to_uniform,
    truncated_exponential,
    upper_quantile,
)
from gibbs_jax.random._rejection import REJECTED, retry
from gibbs_jax.random._threefry import Source, source_of

# Inversion underflows far out and cancels on narrow intervals. There the density is almost
# exponential, and a rejection sampler accepts over 96% of its proposals.
_FAR = 5.0
_NARROW = 0.25


def truncated_normal(
    key: Array,
    lower: ArrayLike,
    upper: ArrayLike,
    shape: ShapeLike = None,
    dtype: DTypeLike | None = None,
) -> Array:
    """Draw standard normals between `lower` and `upper`, either of which may be infinite."""
    one_sided = any(isinstance(end, float) and math.isinf(end) for end in (lower, upper))
    shape, (lower, upper) = elementwise("truncated_normal", shape, dtype, lower=lower, upper=upper)
    return _truncated_normal(source_of(key), lower, upper, shape, one_sided)


@partial(pure_jit, static_argnames=("shape", "one_sided"))
def _truncated_normal(
    source: Source, lower: Array, upper: Array, shape: Shape, one_sided: bool
) -> Array:
    lower, upper = jnp.broadcast_arrays(lower, upper)
    x = _by_inversion(source, lower, upper, shape, one_sided)
    x = retry(source, _by_rejection, (lower, upper), x)
    return keep_inside(x, jnp.broadcast_to(lower, shape), jnp.broadcast_to(upper, shape))


def keep_inside(x: Array, low: Array, high: Array) -> Array:
    """Move a draw that was rounded onto or past a bound to the nearest float inside."""
    tiny = np.finfo(x.dtype).tiny  # The CPU flushes the floats next to 0 to 0.
    least = jnp.maximum(lax.nextafter(low, high), low + tiny)
    most = jnp.minimum(lax.nextafter(high, low), high - tiny)
    return jnp.clip(jnp.clip(x, least, most), low, high)


def _mirrored(lower: Array, upper: Array) -> tuple[Array, Array, Array]:
    """A sign, and the interval after mirroring it by that sign to lie mostly above 0."""
    sign = jnp.where(upper < -lower, -1, 1).astype(lower.dtype)
    return sign, jnp.maximum(lower, -upper), jnp.maximum(upper, -lower)


def _beyond(end: Array) -> Array:
    return lax.erfc(jnp.abs(end) * math.sqrt(0.5)) / 2


def _by_inversion(
    source: Source, lower: Array, upper: Array, shape: Shape, one_sided: bool
) -> Array:
    fraction, from_top = to_tail(source.words(0, shape), lower.dtype)
    sign, near, far = (jnp.broadcast_to(x, shape) for x in _mirrored(lower, upper))
    beyond_near, beyond_far = _beyond(near), 0 if one_sided else _beyond(far)
    step = fraction * (jnp.where(near > 0, beyond_near, 1 - beyond_near) - beyond_far)
    tail = jnp.where(from_top, beyond_far + step, beyond_near + jnp.where(near > 0, -step, step))
    x = upper_quantile(tail) * jnp.where(from_top | (near > 0), sign, -sign)
    x = jnp.where((near > _FAR) | (far - near < _NARROW), REJECTED, x)
    return jnp.where((near <= far) & (near < np.inf), x, np.nan)


def _by_rejection(position: Words, test: Words, bounds: tuple[Array, Array]) -> Array:
    """Propose from the tangent to the log density at its mode."""
    sign, near, far = _mirrored(*bounds)
    mode = jnp.maximum(near, 0)
    x = near + truncated_exponential(to_uniform(position, near.dtype), mode, far - near)
    accept = to_uniform(test, near.dtype) < jnp.exp(-jnp.square(x - mode) / 2)
    return jnp.where(accept, sign * x, REJECTED)
