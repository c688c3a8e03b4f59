"""Normal vectors and Wishart matrices."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from gibbs_jax.internals import pure_jit
from gibbs_jax.random._arguments import ShapeLike, float_dtype, result_shape
from gibbs_jax.random._elementary import normal
from gibbs_jax.random._gamma import gamma
from gibbs_jax.random._threefry import split


def multivariate_normal_precision(
    key: Array,
    mean: ArrayLike,
    precision: ArrayLike,
    shape: ShapeLike = None,
    dtype: DTypeLike | None = None,
) -> Array:
    """Draw normal vectors whose covariance is the inverse of `precision`.

    `shape` is the batch shape. A precision that is not positive definite gives NaN.
    """
    name = "multivariate_normal_precision"
    factor = _cholesky(name, "precision", precision, dtype)
    mean, size = jnp.asarray(mean, factor.dtype), factor.shape[-1]
    if mean.shape[-1:] != (size,):
        raise ValueError(
            f"{name}: precision is {size} by {size}, so the last axis of mean must have length "
            f"{size}, but its shape is {mean.shape}."
        )
    batches = {"a batch of means": mean.shape[:-1], "a batch of precisions": factor.shape[:-2]}
    shape = result_shape(name, shape, **batches)
    z = normal(key, (*shape, 1, size), factor.dtype)
    return jnp.broadcast_to(mean, (*shape, size)) + _divide(z, factor)[..., 0, :]


def wishart(
    key: Array,
    df: ArrayLike,
    scale: ArrayLike | None = None,
    shape: ShapeLike = None,
    dtype: DTypeLike | None = None,
    *,
    rate: ArrayLike | None = None,
) -> Array:
    """Draw Wishart matrices of mean `df * scale`, given `scale` or its inverse `rate`.

    `shape` is the batch shape. The result is NaN unless the matrix is positive definite and `df`
    exceeds its size minus 1.
    """
    if scale is not None and rate is None:
        factor = _cholesky("wishart", "scale", scale, dtype)
    elif rate is not None and scale is None:
        factor = _cholesky("wishart", "rate", rate, dtype)
    else:
        raise ValueError("wishart: give either scale or its inverse, rate, and not both.")
    df, size = jnp.asarray(df, factor.dtype), factor.shape[-1]
    shape = result_shape(
        "wishart", shape, df=df.shape, **{"a batch of matrices": factor.shape[:-2]}
    )
    root = _bartlett(key, jnp.broadcast_to(df, shape), size)
    if rate is None:
        root = jnp.einsum("...ik,...jk->...ij", root, factor, precision="highest")
    else:
        root = _divide(root, factor)
    draw = jnp.einsum("...ki,...kj->...ij", root, root, precision="highest")
    return (draw + draw.mT) / 2


def _bartlett(key: Array, df: Array, size: int) -> Array:
    """An upper triangle R such that R'R is Wishart with the identity as its scale."""
    diagonal_key, rest_key = split(key)
    column = lax.broadcasted_iota(df.dtype, (*df.shape, size), df.ndim)
    chi = jnp.sqrt(2 * gamma(diagonal_key, (df[..., None] - column) / 2, dtype=df.dtype))
    rest = jnp.triu(normal(rest_key, (*df.shape, size, size), df.dtype), 1)
    root = jnp.where(np.eye(size, dtype=bool), chi[..., None], rest)
    return jnp.where(df[..., None, None] > size - 1, root, np.nan)


def _cholesky(name: str, label: str, matrix: ArrayLike, dtype: DTypeLike | None) -> Array:
    matrix = jnp.asarray(matrix, float_dtype(dtype))
    if matrix.ndim < 2 or matrix.shape[-1] != matrix.shape[-2]:
        raise ValueError(
            f"{name}: {label} must be a square matrix or a batch of them, "
            f"but its shape is {matrix.shape}."
        )
    return jnp.linalg.cholesky(matrix)


@pure_jit
def _divide(rows: Array, factor: Array) -> Array:
    """rows @ inverse(factor), without copying a factor along the batch axes that share it."""
    batch = rows.shape[:-2]
    factor = lax.expand_dims(factor, range(rows.ndim - factor.ndim))
    own = [axis for axis, length in enumerate(factor.shape[:-2]) if length == batch[axis]]
    front = list(range(len(own)))
    moved = jnp.moveaxis(rows, own, front)
    own_shape, size = moved.shape[: len(own)], rows.shape[-1]
    count = int(np.prod(moved.shape[len(own) : -1]))
    solved = lax.linalg.triangular_solve(
        factor.reshape(*own_shape, size, size), moved.reshape(*own_shape, count, size), lower=True
    )
    return jnp.moveaxis(solved.reshape(moved.shape), front, own)
