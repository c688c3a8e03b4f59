"""Slice sampling of independent elements, by shrinking a randomly placed window."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from gibbs_jax import random

LogDensity = Callable[[Array], Array]

# A move and its reverse reject the same candidates, so any rule for giving up that sees only
# which tries failed keeps detailed balance. This many tries narrow a window by about 1e21.
MAX_TRIES = 100
TRIES_PER_BLOCK = 12
RARE = 1 / 8
STRAGGLERS = 1 / 16
WIDTH_PER_MOVE = 12.0


def shrink(
    key: Array,
    log_density_at: LogDensity,
    window: Array,
    current: Array | None = None,
    stragglers: ArrayLike = 0,
) -> Array:
    """Draw offsets from the slice under `log_density_at(0)`, in windows placed around zero.

    Up to `stragglers` elements may be left at zero so that the others need not wait for them.
    """
    shape, dtype = window.shape, window.dtype
    start_key, tries_key = random.split(key)
    place, height = random.uniform(start_key, (2, *shape), dtype)
    depth = -jnp.log1p(-height)
    zero = jnp.zeros_like(window)

    def finite(value: Array) -> Array:
        return jnp.where(jnp.isfinite(value), value, -jnp.inf).astype(dtype)

    def unfinished(carry: tuple) -> Array:
        tries, pending, *_ = carry
        return (tries < MAX_TRIES) & (jnp.sum(pending) > stragglers)

    def attempt(carry: tuple) -> tuple:
        tries, pending, left, right, offset, current = carry
        value = finite(log_density_at(offset))
        # Try -1 evaluates the current point here, so that the density is compiled once.
        current = jnp.where(tries < 0, value, current)
        pending &= (tries < 0) | ~(current - value <= depth)
        left = jnp.where(offset < 0, offset, left)
        right = jnp.where(offset > 0, offset, right)
        u = random.uniform(random.fold_in(tries_key, tries + 2), shape, dtype)
        offset = jnp.where(pending, left + u * (right - left), offset)
        return tries + 1, pending, left, right, offset, current

    left = -place * window
    if current is None:
        tries, offset, current = -1, zero, zero
    else:
        u = random.uniform(random.fold_in(tries_key, 0), shape, dtype)
        tries, offset, current = 0, left + u * window, finite(current)
    start = (jnp.int32(tries), jnp.ones(shape, bool), left, left + window, offset, current)
    _, pending, _, _, offset, _ = lax.while_loop(unfinished, attempt, start)
    return jnp.where(pending, 0, offset)


def _window(key: Array, width: Array) -> tuple[Array, Array]:
    """Choose this update's windows, and how many elements it need not wait for."""
    u = 1 - random.uniform(key, (), width.dtype)
    # With P(window > w) ~ w^(-1/2), even a Cauchy's tails are left in finite expected time.
    widening = jnp.maximum(1, RARE / u) ** 2
    # Now and then wait for all, or an element whose window is far too wide would never move.
    return width * widening, jnp.where(u > 1 - RARE, 0, int(STRAGGLERS * width.size))


def slice_update(
    key: Array, log_density: LogDensity, x: Array, width: ArrayLike, current: Array | None = None
) -> Array:
    """Update real `x`, where element i of `log_density(x)` depends on `x[i]` alone.

    Any positive `width` is valid, and about ten standard deviations is fastest. Passing
    `current = log_density(x)` saves an evaluation. Non-finite densities count as zero.
    """
    x = jnp.asarray(x)
    window_key, key = random.split(key)
    window, stragglers = _window(window_key, jnp.full(x.shape, width, x.dtype))
    return x + shrink(key, lambda offset: log_density(x + offset), window, current, stragglers)


def discrete_slice_update(key: Array, log_density: LogDensity, x: Array, width: ArrayLike) -> Array:
    """Update integer `x` as `slice_update` does, each integer standing for a unit interval."""
    x = jnp.asarray(x)
    window_key, jitter_key, key = random.split(key, 3)
    window, stragglers = _window(window_key, jnp.maximum(jnp.full(x.shape, width, float), 4))
    window = jnp.minimum(window, jnp.iinfo(x.dtype).max / 2)
    jitter = random.uniform(jitter_key, x.shape, window.dtype)

    def moved(offset: Array) -> Array:
        return x + jnp.floor(jitter + offset).astype(int).astype(x.dtype)

    return moved(shrink(key, lambda offset: log_density(moved(offset)), window, None, stragglers))


def tune_width(width: ArrayLike, old_x: Array, new_x: Array, iteration: ArrayLike) -> Array:
    """Move `width` towards a multiple of the typical move. For warm-up only; count from 0."""
    dtype = jnp.result_type(width, float)
    move = (jnp.maximum(new_x, old_x) - jnp.minimum(new_x, old_x)).astype(dtype)
    if jnp.issubdtype(new_x.dtype, jnp.integer):
        ratio = WIDTH_PER_MOVE * jnp.maximum(move, 0.5) / width
    else:
        # No move means that the window was too wide to finish with, or else lost in rounding.
        unresolved = width < 64 * jnp.finfo(new_x.dtype).eps * jnp.abs(old_x)
        ratio = jnp.where(move > 0, WIDTH_PER_MOVE * move / width, jnp.where(unresolved, 64, 0.2))
    rate = jnp.maximum(0.02, 1 / (1 + 0.125 * iteration))
    limit = jnp.finfo(dtype).max ** 0.5
    return jnp.clip(width * jnp.exp(rate * jnp.log(ratio)), 1 / limit, limit).astype(dtype)
