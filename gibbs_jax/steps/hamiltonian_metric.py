"""A diagonal scale with a correction of low rank, for blocks that are too large for a dense one.

Both are fitted to recent secants: a jump u and the fall v of the gradient along it, which are equal
where the density is whitened. The diagonal makes them equally large. The directions that it leaves
stiff or slow are then the principal axes of u - v. Among those, the covariance is the geometric
mean of the jumps' and of the inverse of the falls', which is exact for a Gaussian.

Among many more coordinates than secants, noise hides those axes. So warm-up also takes a secant
along each axis, whose u - v is a step of power iteration, and does not weaken with the size.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from gibbs_jax.steps.gaussian import product

Correction = dict[str, Any]

RANK, SECANTS, PERIOD = 24, 192, 24
FIRST_FIT = 2 * PERIOD
SECANTS_A_DIRECTION = 4
STORED = 2**21  # The most elements in all the jumps that are kept, if they are enough for a fit.
_NOISE = 0.15  # So much is taken off the size of each log variance.


def start(x: Array) -> Correction:
    """No correction yet. The secants of trajectories come first, and then one along each axis."""
    count = min(max(STORED // len(x), FIRST_FIT), SECANTS)
    rank = min(RANK, count // SECANTS_A_DIRECTION, len(x))
    return {
        "axes": jnp.zeros((rank, len(x)), jnp.float32),
        "stretch": jnp.ones(rank, x.dtype),
        "secants": jnp.zeros((count + rank, 2, len(x)), jnp.float32),
    }


def stretched(correction: Correction, z: Array) -> Array:
    """The correction, which is a symmetric matrix, times a vector.

    It is read in single precision, which is twice as fast. A leapfrog stays reversible and keeps
    volumes as long as this function is odd.
    """
    axes = correction["axes"]
    along = (correction["stretch"] - 1) * product(axes, z.astype(axes.dtype))
    return z + product(along.astype(axes.dtype), axes)


def probe(correction: Correction, count: Array) -> tuple[Array, Array]:
    """The axis to take the `count`-th secant along, and whether the next fit would use it."""
    axes, count = correction["axes"], count.astype(jnp.int32)
    return axes[count % len(axes)], (count > FIRST_FIT) & (_until_fit(count) < len(axes))


def _until_fit(count: Array) -> Array:
    """Later fits change little, and so are rarer."""
    return -count % (PERIOD << jnp.minimum((count - 1) // SECANTS, 2))


def learn(
    correction: Correction, diagonal: Array, new: Array, count: Array, tune: Array | bool
) -> tuple[Correction, Array]:
    """Keep the `count`-th secants, of a trajectory and a probe, and now and then fit all afresh.

    They are not whitened.
    """
    secants, rank, count = correction["secants"], len(correction["axes"]), count.astype(jnp.int32)
    kept, (u, v) = len(secants) - rank, new[1]
    # The curvature varies from point to point, so later probes turn an axis only part of the way.
    along = jnp.sum(u * v) / jnp.sum((u / diagonal) ** 2) * u / diagonal**2
    v = along + (v - along) * jnp.minimum(1, SECANTS / count)
    for row, secant in (count % kept, new[0]), (kept + count % rank, jnp.stack([u, v])):
        secant = secant.astype(secants.dtype)
        secant = jnp.where(tune, jnp.where(jnp.isfinite(secant).all(), secant, 0), secants[row])
        secants = lax.dynamic_update_index_in_dim(secants, secant, row, 0)

    def refit(carry: tuple) -> tuple:
        # The first half of warm-up so far may have been spent far from the bulk.
        rows = jnp.arange(len(secants), dtype=count.dtype)
        recent = (rows < kept) & ((count - rows) % kept < count // 2)
        used = (recent | (rows >= kept)) & carry[0]  # Or XLA would move the work out of the loop.
        u, v = jnp.unstack((secants * used[:, None, None]).astype(diagonal.dtype), axis=1)
        balanced = lax.sqrt(jnp.linalg.norm(u[:kept], axis=0) / jnp.linalg.norm(v[:kept], axis=0))
        # A coordinate in which the density is flat keeps the scale that its walls gave it.
        usable = (balanced > 0) & (balanced < jnp.inf)
        new = jnp.where(usable, jnp.minimum(balanced, 10 * carry[1]), carry[1])
        axes, stretch = _fitted(u / new, v * new, recent.sum(), rank)
        valid, axes = jnp.isfinite(stretch.sum() + axes.sum()), axes.astype(carry[2].dtype)
        return ~carry[0], new, jnp.where(valid, axes, 0), jnp.where(valid, stretch, 1)

    # Under vmap a branch would run on every sweep, and a loop of one turn or none does not.
    due = tune & (_until_fit(count) == 0) & (count >= FIRST_FIT)
    first = due, diagonal, correction["axes"], correction["stretch"]
    _, diagonal, axes, stretch = lax.while_loop(lambda carry: carry[0], refit, first)
    return {"axes": axes, "stretch": stretch, "secants": secants}, diagonal


def _fitted(u: Array, v: Array, count: Array, rank: int) -> tuple[Array, Array]:
    """Orthonormal rows, and the factor by which the scale along each should grow.

    The last `rank` secants are probes, which see the curvature but not the spread.
    """
    eye, eps = jnp.eye(rank, dtype=u.dtype), jnp.finfo(u.dtype).eps
    squares, weights = jnp.linalg.eigh(product(u - v, (u - v).T))
    used = (jnp.arange(rank, 0, -1) * SECANTS_A_DIRECTION <= count) & (
        squares[-rank:] > 100 * eps * squares[-1]
    )
    inverse = jnp.where(used, lax.rsqrt(squares[-rank:]), 0)
    axes = product((weights[:, -rank:] * inverse).T, u - v)

    def scatter(rows: Array) -> Array:
        along = product(rows, axes.T)[:-rank]
        found = product(along.T, along)
        return found + eye * jnp.where(used, 100 * eps * jnp.diag(found), 1)

    root = jnp.linalg.cholesky(scatter(u))
    inner = _function_of(product(product(root.T, scatter(v)), root), lax.rsqrt)
    variances, turn = jnp.linalg.eigh(product(product(root, inner), root.T))
    log = jnp.log(variances)
    return product(turn.T, axes), jnp.exp((log - jnp.clip(log, -_NOISE, _NOISE)) / 2)


def _function_of(symmetric: Array, function: Callable[[Array], Array]) -> Array:
    values, vectors = jnp.linalg.eigh(symmetric)
    return product(vectors * function(values), vectors.T)
