"""Categorical draws from one uniform each."""

from functools import partial, reduce
from itertools import accumulate

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from gibbs_jax.random._arguments import Shape, ShapeLike, result_shape
from gibbs_jax.random._elementary import to_uniform
from gibbs_jax.random._threefry import Source, source_of

# Up to this many classes, the sums are written out and the whole draw is one vector loop.
_FEW = 12


def categorical(key: Array, logits: ArrayLike, axis: int = -1, shape: ShapeLike = None) -> Array:
    """Draw class indices with probabilities proportional to `exp(logits)` along `axis`.

    A class whose logit is -inf is never drawn. An integer cannot be NaN, so the result is -1 where
    the logits hold a NaN or +inf, or are all -inf.
    """
    logits = jnp.asarray(logits)
    if not -logits.ndim <= axis < logits.ndim or not logits.shape[axis]:
        raise ValueError(
            f"categorical: logits of shape {logits.shape} have no classes along axis {axis}."
        )
    logits = jnp.moveaxis(logits.astype(jnp.result_type(logits, np.float32(0))), axis, -1)
    shape = result_shape("categorical", shape, **{"a batch of logits": logits.shape[:-1]})
    return _categorical(source_of(key), logits, shape)


@partial(jax.jit, static_argnames="shape")
def _categorical(source: Source, logits: Array, shape: Shape) -> Array:
    u = to_uniform(source.words(0, shape), logits.dtype)
    logits = lax.expand_dims(logits, range(len(shape) + 1 - logits.ndim))
    index, total = (_among_few if logits.shape[-1] <= _FEW else _among_many)(u, logits)
    return jnp.where(total > 0, index, -1).astype(int)


def _among_few(u: Array, logits: Array) -> tuple[Array, Array]:
    columns = jnp.unstack(logits, axis=-1)
    top = reduce(jnp.maximum, columns)
    *sums, total = accumulate(jnp.exp(column - top) for column in columns)
    passed = ((so_far < u * total).astype(np.int32) for so_far in sums)
    return sum(passed, jnp.zeros(u.shape, np.int32)), total


def _among_many(u: Array, logits: Array) -> tuple[Array, Array]:
    weights = jnp.exp(logits - logits.max(axis=-1, keepdims=True))
    # A cumulative sum is added as a tree, so rounding can make it rise at a weight of zero.
    sums = jnp.where(weights > 0, jnp.cumsum(weights, axis=-1), 0)
    total = jnp.where(jnp.isnan(weights).any(axis=-1), np.nan, sums.max(axis=-1))
    return jnp.argmax(sums >= (u * total)[..., None], axis=-1), total
