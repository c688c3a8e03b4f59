"""Categorical draws from one uniform each."""

import math
from collections.abc import Sequence
from functools import partial, reduce
from itertools import accumulate

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from gibbs_jax.internals import pure_jit
from gibbs_jax.random._arguments import Shape, ShapeLike, result_shape
from gibbs_jax.random._elementary import to_uniform
from gibbs_jax.random._threefry import Source, source_of

# A choice among this many classes is written out term by term, which XLA fuses into one vector
# loop. More classes form a tree of such choices: that is several times faster than `cumsum`.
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
    dtype = np.float32 if logits.dtype == np.float32 else float
    logits = jnp.moveaxis(logits.astype(dtype), axis, -1)
    shape = result_shape("categorical", shape, **{"a batch of logits": logits.shape[:-1]})
    return _categorical(source_of(key), logits, shape)


@partial(pure_jit, static_argnames="shape")
def _categorical(source: Source, logits: Array, shape: Shape) -> Array:
    return _quantile(to_uniform(source.words(0, shape), logits.dtype), logits)


def _quantile(u: Array, logits: Array) -> Array:
    logits = lax.expand_dims(logits, range(u.ndim + 1 - logits.ndim))
    levels: list[Array] = []
    if logits.shape[-1] <= _FEW:
        columns = jnp.unstack(logits, axis=-1)
        top = reduce(jnp.maximum, columns)
        roots = [jnp.exp(column - top) for column in columns]
    else:
        roots, levels = _tree(jnp.exp(logits - logits.max(axis=-1, keepdims=True)))

    total = reduce(jnp.add, roots)
    index, target = _choose(roots, u * total)
    for level in levels:
        children = jnp.take_along_axis(level, index[..., None, None], axis=-2, mode="clip")
        child, target = _choose(jnp.unstack(children[..., 0, :], axis=-1), target)
        index = index * level.shape[-1] + child
    return jnp.where(total > 0, index, -1).astype(int)


def _tree(weights: Array) -> tuple[list[Array], list[Array]]:
    """The weights of the top branches, and each level below them as (..., branch, child)."""
    depth = math.ceil(math.log(weights.shape[-1], _FEW))
    width = min(math.ceil(weights.shape[-1] ** (1 / depth)), _FEW)
    levels: list[Array] = []
    while weights.shape[-1] > _FEW:
        *batch, count = weights.shape
        branches = -(-count // width)
        padded = jnp.pad(weights, [(0, 0)] * len(batch) + [(0, branches * width - count)])
        levels.insert(0, padded.reshape(*batch, branches, width))
        weights = levels[0].sum(axis=-1)
    return list(jnp.unstack(weights, axis=-1)), levels


def _choose(weights: Sequence[Array], target: Array) -> tuple[Array, Array]:
    """The first class at which the running sum reaches `target`, and how far into it that is."""
    *sums, total = accumulate(weights)
    # Rounding must not carry the target into a class of weight zero at either end.
    target = jnp.clip(target, np.finfo(target.dtype).tiny, total)
    index, before = jnp.zeros(target.shape, np.int32), jnp.zeros_like(target)
    for so_far in sums:
        passed = so_far < target
        index, before = index + passed.astype(np.int32), jnp.where(passed, so_far, before)
    return index, target - before
