"""Climb a log density from many points at once, and measure the curvature at each summit.

The climb is BFGS in a trust region, kept as a square root `scale` of the inverse curvature so
that it stays positive definite. Once a climb stalls, one probe along each column of the scale
feeds the same update. That makes the columns conjugate, so a quadratic's curvature is then exact,
and the gradient is needed in one place only.

A gradient knows nothing of steps in the density, such as a change point makes. Where the heights
around a summit belie its curvature, a compass search goes on along the axes, and measures their
widths. The climb is then repeated with the stepped coordinates held still.

The code serves NumPy arrays, where the data are known and nothing need be traced, and JAX's.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gibbs_jax.steps.rows import Array, Surface, by_row, repeat

LogDensity = Callable[[Array], Array]

PROBE = 0.1  # in standard deviations
CLIFF = 4.0  # Within one of them, a smooth log density seldom falls so far.


class _Climbs(NamedTuple):
    x: Array
    height: Array
    gradient: Array
    scale: Array
    radius: Array
    probe: Array  # the column to probe next, or -1 while climbing
    surprise: Array  # how much this round of probes has changed the scale
    going: Array


def climb(surface: Surface, x: Array, smooth: bool) -> tuple[Array, Array, Array]:
    """From each row a local maximum, its log density, and a triangular root of its covariance."""
    xp, (count, size) = surface.xp, x.shape
    eye, one = np.eye(size, dtype=x.dtype), np.ones(count, x.dtype)

    def one_pass(_: Any, old: tuple[Array, ...]) -> tuple[Array, ...]:
        x, _, _, held, going = old
        x, height, scale = _by_gradient(surface, x, eye * (held == 0)[:, None], going)
        scale = scale + eye * held[:, None]
        x, top, width, stepped = _by_compass(surface, x, height, scale, going)
        rough = (top > height + 0.1) | (stepped & (held == 0)).any(-1)
        held = xp.where(stepped | (held > 0), width, 0)
        scale = scale * xp.where(held > 0, held / _length(scale), 1)[..., None]
        return by_row(going, (x, top, scale, held, rough), old)

    first = x, -np.inf * one, np.tile(eye, (count, 1, 1)), np.zeros(x.shape, x.dtype), one > 0
    if smooth:
        x, height, scale = _by_gradient(surface, x, first[2], one > 0)
    else:
        x, height, scale, _, _ = repeat(xp, one_pass, first, 4, lambda last: last[-1].any())
    scale = by_row(xp.isfinite(scale).all((1, 2)), scale, first[2])
    return x, height, _narrowed(surface, x, height, triangular(scale))


def _narrowed(surface: Surface, x: Array, height: Array, scale: Array) -> Array:
    """The scale with each column shortened until the density at one of its ends is fairly high.

    Along a wall or a ridge there may be no curvature, and the mass would be vastly overrated.
    """
    xp, size = surface.xp, x.shape[1]

    def is_wide(moves: Array, wanted: Array) -> Array:
        ends = surface(xp.stack([x + moves, x - moves]), wanted)[0]
        return wanted & (ends.max(0) < height - CLIFF)

    def turn(number: Any, old: tuple[Array, Array]) -> tuple[Array, Array]:
        share = xp.where(old[1] & (number > 0), old[0] / 3, old[0])
        return share, is_wide(share[..., None] * xp.moveaxis(scale, 2, 0), old[1])

    suspect = is_wide(scale.sum(-1) / size**0.5, height > -np.inf)
    first = np.ones((size, len(x)), x.dtype), xp.tile(suspect, (size, 1))
    share, cornered = repeat(xp, turn, first, 30, lambda last: last[1].any())
    return scale * xp.where(cornered, 1, share).T[:, None]


def triangular(scale: Array) -> Array:
    """The lower triangular root of the same covariance."""
    return scale.__array_namespace__().linalg.qr(scale.mT)[1].mT


def _by_compass(
    surface: Surface, x: Array, height: Array, scale: Array, going: Array
) -> tuple[Array, ...]:
    """Higher points and their heights, each axis's width, and whether a step ends that."""
    xp, (count, size) = surface.xp, x.shape
    sides, eye = np.array([1, -1], x.dtype)[:, None, None], np.eye(size, dtype=x.dtype)
    going = going & (height > -np.inf)
    drop = height - surface(x + sides * scale.sum(-1) / size**0.5, going)[0]

    def turn(_: Any, old: tuple[Array, ...]) -> tuple[Array, ...]:
        x, height, width, stepped, going = old
        moves = sides[..., None] * eye[:, None] * width  # by side, axis, row and coordinate
        heights, gradients = surface(x + moves, going)
        best = xp.argmax(heights.reshape(-1, count), axis=0), np.arange(count)
        top, move = heights.reshape(-1, count)[best], moves.reshape(-1, count, size)[best]
        rises, wide = top > height + 0.1, (heights.max(0) < height - CLIFF).T
        smooth = (abs((moves * gradients).sum(-1)) > (height - heights) / 20).any(0).T
        width = width * by_row(rises, xp.where(move == 0, 1, 2.0), xp.where(wide, 0.5, 1))
        new = *by_row(rises, (x + move, top), (x, height)), width, xp.where(wide, ~smooth, stepped)
        return by_row(going, (*new, rises | wide.any(-1)), old)

    going = going & ((drop.max(0) > CLIFF) | (drop.min(0) < -0.1))
    first = x, height, _length(scale), np.zeros(x.shape, bool), going
    return repeat(xp, turn, first, 60, lambda last: last[-1].any())[:4]


def _by_gradient(surface: Surface, x: Array, scale: Array, going: Array) -> tuple[Array, ...]:
    """BFGS, which leaves alone a coordinate whose first `scale` is zero."""
    xp, (count, size) = surface.xp, x.shape

    def advance(climbs: _Climbs) -> _Climbs:
        slope = pull(climbs.scale, climbs.gradient)
        uphill = slope * xp.minimum(1, climbs.radius / _length(slope))[:, None]
        along = PROBE * (np.arange(size) == climbs.probe[:, None])
        jump = by_row(climbs.probe >= 0, along, uphill).astype(x.dtype)
        trial = climbs.x + push(climbs.scale, jump)
        moved = _learn(xp, climbs, slope, jump, trial, *surface(trial, climbs.going))
        return by_row(climbs.going, moved, climbs)

    # With no gradient yet, the first step has length zero and only evaluates the start.
    one, climbing = np.ones(count, x.dtype), np.full(count, -1, np.int32)
    first = _Climbs._make((x, -np.inf * one, 0 * scale[:, 0], scale, one, climbing, 0 * one, going))
    last = repeat(xp, lambda _, c: advance(c), first, 200 + 20 * size, lambda c: c.going.any())
    return last.x, last.height, last.scale


def _learn(
    xp: Any, old: _Climbs, slope: Array, jump: Array, trial: Array, height: Array, gradient: Array
) -> _Climbs:
    """The climbs once they have seen the density's `height` and `gradient` at `trial`."""
    size, probing = jump.shape[1], old.probe >= 0
    valid = xp.isfinite(height + gradient.sum(-1))
    # A rise far beyond what the slope foretold may be rounding error at an extreme point.
    rise = height - old.height
    credible = (rise < 3 * (slope * jump).sum(-1) + 1) | (old.height == -np.inf)
    better = valid & ~probing & (rise > 0) & credible

    fall = slope - pull(old.scale, gradient)
    length = _length(jump)
    direction, bend = jump / length[:, None], fall / length[:, None]
    # Against a wall, the slope rather than the curvature sets the spread.
    least = xp.where(probing, xp.clip((slope * direction).sum(-1) ** 2, 1e-4, 1), 0.01)
    scale, curvature = bfgs(old.scale, direction, bend, least)
    learn = xp.where(probing, valid & (fall != 0).any(-1), better) & xp.isfinite(curvature)
    scale, gradient = by_row(learn, scale, old.scale), by_row(better, gradient, old.gradient)
    radius = xp.where(better, xp.maximum(old.radius, 3 * length), length / 4)

    # The rise that the next step promises, against what matters and what rounding hides.
    steepness = _length(pull(scale, gradient))
    height = xp.where(better, height, old.height)
    promise = steepness * xp.minimum(steepness, xp.where(probing, np.inf, radius))
    stalled = ~(promise > 1e-4 + np.finfo(jump.dtype).eps * abs(height))
    surprise = old.surprise + xp.where(learn, abs(xp.log(curvature)), 0)
    probed = old.probe == size - 1
    settled = probed & (surprise < 0.3 * size) & (stalled | (old.radius < 0.01))
    return _Climbs(
        x=by_row(better, trial, old.x),
        height=height,
        gradient=gradient,
        scale=scale,
        radius=xp.where(probed, 1, xp.where(probing, old.radius, radius)),
        probe=xp.where(probed, -1, old.probe + (probing | stalled)),
        surprise=xp.where(probing, surprise, 0),
        going=~settled & (height > -np.inf),
    )


def bfgs(scale: Array, direction: Array, bend: Array, least: Array | float) -> tuple[Array, Array]:
    """The BFGS update in product form, and the curvature that it used.

    `bend` is the fall of the whitened gradient per unit step along the unit vector `direction`.
    Where the density is not concave, the size of the bend stands in for the curvature.
    """
    xp = bend.__array_namespace__()
    along, size = (direction * bend).sum(-1), _length(bend)
    curvature = xp.maximum(xp.where(along > 1e-6 * size, along, size), least)
    across = (bend - along[..., None] * direction) / curvature[..., None]
    row = direction * (1 / xp.sqrt(curvature) - 1)[..., None] - across
    return scale + push(scale, direction)[..., None] * row[..., None, :], curvature


def push(scale: Array, z: Array) -> Array:
    """A displacement in x from one in whitened coordinates. A vector `scale` is a diagonal.

    Sums of products compile several times faster than small matrix products.
    """
    return scale * z if scale.ndim == 1 else (scale * z[..., None, :]).sum(-1)


def pull(scale: Array, gradient: Array) -> Array:
    """A gradient in whitened coordinates from one in x."""
    return scale * gradient if scale.ndim == 1 else (scale * gradient[..., None]).sum(-2)


def _length(x: Array) -> Array:
    return (x * x).sum(-1) ** 0.5
