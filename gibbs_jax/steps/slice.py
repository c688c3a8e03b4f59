"""Slice sampling of independent elements, by shrinking a randomly placed window."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from gibbs_jax import random

LogDensity = Callable[[Array], Array]

# A move and its reverse reject the same candidates, so a rule for staying put that sees only which
# tries failed keeps detailed balance exactly. This many tries narrow a window by about 1e9.
MAX_TRIES = 40
# Up to this many elements, drawing for every try up front beats a generator inside the loop.
FEW_ELEMENTS = 4
# The share of updates that widen their windows, and the share that wait for every element.
RARE = 1 / 8
# The share of elements that the other updates leave where they are rather than wait for.
STRAGGLERS = 0.1
WIDTH_PER_MOVE = 24.0
MIRRORED = 0.85  # The share of an overrelaxed update's moves that are mirrored.
PROBE = 0.125  # How far from the window's middle a parabola is read, as a share of its width.


class Uniforms(NamedTuple):
    """What one update needs of its key: uniforms to start with, and one for each try."""

    start: Array
    at_try: Callable[[Array], Array]


class Shrunk(NamedTuple):
    """The offset that was drawn, or zero if none was, and the window that was left by then."""

    offset: Array
    height: Array
    level: Array  # The slice is where the log density is at least this.
    left: Array
    right: Array


def draw_uniforms(key: Array, count: int, shape: tuple[int, ...], dtype: DTypeLike) -> Uniforms:
    """Uniforms of the given `shape`, `count` of them to start with."""
    if math.prod(shape) <= FEW_ELEMENTS:
        block = random.uniform(key, (MAX_TRIES + 1 + count, *shape), dtype)
        return Uniforms(
            block[-count:], lambda tries: lax.dynamic_index_in_dim(block, tries, 0, False)
        )
    keys = random.split(key, MAX_TRIES + 2)
    start = random.uniform(keys[-1], (count, *shape), dtype)
    return Uniforms(start, lambda tries: random.uniform(keys[tries], shape, dtype))


def shrink(
    uniforms: Uniforms,
    log_density_at: LogDensity,
    window: ArrayLike,
    current: Array | None = None,
    stragglers: ArrayLike = 0,
) -> Shrunk:
    """Draw offsets from the slice under `log_density_at(0)`, in windows placed around zero.

    It uses the first two of `uniforms.start`. Up to `stragglers` elements may be left at zero.
    """
    left, depth = -uniforms.start[0] * window, -jnp.log(uniforms.start[1])

    def finite(value: Array) -> Array:
        return jnp.where(jnp.isfinite(value), value, -jnp.inf).astype(depth.dtype)

    def unfinished(carry: tuple) -> Array:
        tries, pending, *_ = carry
        return (tries <= MAX_TRIES) & (jnp.sum(pending) > stragglers)

    def attempt(carry: tuple) -> tuple:
        tries, pending, left, right, offset, _, current = carry
        value = finite(log_density_at(offset))
        # Try 0 is the current point. Evaluating it here means compiling the density only once.
        current = jnp.where(tries == 0, value, current)
        pending &= (tries == 0) | ~(current - value <= depth)
        left = jnp.where(pending & (offset < 0), offset, left)
        right = jnp.where(pending & (offset > 0), offset, right)
        # A point of zero density has no slice. It looks ever farther for the support instead.
        u, reach = uniforms.at_try(tries), jnp.exp2(tries.astype(depth.dtype) - 8)
        candidate = jnp.where(current > -jnp.inf, left + u * (right - left), (u - 0.5) * reach)
        offset = jnp.where(pending, candidate, offset)
        return tries + 1, pending, left, right, offset, value, current

    tries: Any = np.uint32(0)
    if current is None:
        offset = current = jnp.zeros_like(left)
    else:
        tries, offset, current = (
            np.uint32(1),
            left + uniforms.at_try(tries) * window,
            finite(current),
        )
    start = (tries, jnp.ones_like(left, bool), left, left + window, offset, current, current)
    _, pending, left, right, offset, value, current = lax.while_loop(unfinished, attempt, start)
    return Shrunk(jnp.where(pending, 0, offset), value, current - depth, left, right)


def _window(u: Array, width: ArrayLike) -> tuple[Array, Array]:
    """Choose this update's windows, and how many elements it need not wait for."""
    # One choice serves all the elements, so that most updates have no slow one.
    size, u = u.size, u.ravel()[:1].sum()
    # With P(window > w) ~ w^(-1/2), even a Cauchy's tails are left in finite expected time.
    window = jnp.asarray(width, u.dtype) * jnp.maximum(1, RARE / u) ** 2
    # Now and then wait for all, or an element whose window is far too wide would never move.
    return window, jnp.where(u > 1 - RARE, 0, int(STRAGGLERS * size))


def slice_update(
    key: Array, log_density: LogDensity, x: Array, width: ArrayLike, current: Array | None = None
) -> Array:
    """Update real `x`, where element i of `log_density(x)` depends on `x[i]` alone.

    Any positive `width` is valid, and 10 to 20 standard deviations is fastest. Passing
    `current = log_density(x)` saves an evaluation. Non-finite densities count as zero.
    """
    x = jnp.asarray(x)
    uniforms = draw_uniforms(key, 3, x.shape, x.dtype)
    window, stragglers = _window(uniforms.start[2], width)
    found = shrink(uniforms, lambda offset: log_density(x + offset), window, current, stragglers)
    return x + found.offset


def overrelaxed_update(key: Array, log_density: LogDensity, x: Array, width: ArrayLike) -> Array:
    """Update a real scalar, mostly by mirroring it in its density's peak.

    The window is halved until its middle is in the slice, and the peak is that of a parabola about
    this middle. Every point of the slice in that window would find the same one, so the move is its
    own reverse. The other moves are plain, and change the point's height.
    """
    plain = draw_uniforms(key, 3, (), x.dtype)
    mirrored = plain.start[2] < MIRRORED
    uniforms = Uniforms(plain.start, lambda tries: jnp.where(mirrored, 0.5, plain.at_try(tries)))
    middle, height, level, left, right = shrink(uniforms, lambda u: log_density(x + u), width)
    step = PROBE * (right - left)

    def read(turn: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        _, below, above = carry
        image = 2 * middle + step * (above - below) / (2 * height - below - above)
        image = jnp.where((left < image) & (image < right), image, 0)
        trial = jnp.stack([middle - step, middle + step, image])[turn]
        return trial, above, log_density(x + trial).astype(height.dtype)

    turns = jnp.where(mirrored & (middle != 0), 3, 0)
    trial, _, found = lax.fori_loop(0, turns, read, (middle, height, height))
    return x + jnp.where((found >= level) & (found < jnp.inf), trial, 0)


def discrete_slice_update(key: Array, log_density: LogDensity, x: Array, width: ArrayLike) -> Array:
    """Update integer `x` as `slice_update` does, each integer standing for a unit interval."""
    x = jnp.asarray(x)
    uniforms = draw_uniforms(key, 4, x.shape, jnp.result_type(float))
    window, stragglers = _window(uniforms.start[2], jnp.maximum(width, 4))
    window = jnp.minimum(window, jnp.iinfo(x.dtype).max / 2)

    def moved(offset: Array) -> Array:
        return x + jnp.floor(uniforms.start[3] + offset).astype(int).astype(x.dtype)

    found = shrink(uniforms, lambda offset: log_density(moved(offset)), window, None, stragglers)
    return moved(found.offset)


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
