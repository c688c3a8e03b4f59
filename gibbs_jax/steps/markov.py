"""Forward filtering and backward sampling for chains of discrete states.

For B chains of length T with K states, a path z has the weight
`exp(sum_t log_unary[b, t, z_t] + sum_t log_pair[b, t, z_t, z_(t+1)])`. `log_unary` has shape
(B, T, K) and `log_pair` (B or 1, T - 1 or 1, K, K). A term that is not finite forbids its paths.

Each state's weight is kept as `mantissa * 2**exponent` with an exponent of its own. That has the
range of logarithms, so a state that is far behind can still win later, at the speed of products.
"""

from functools import reduce
from itertools import accumulate
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gibbs_jax import random

# Up to this many states, sums are written out term by term, which fuses where a reduction does not.
FEW_STATES = 8
LOG_2 = float(np.log(2))


class Weight(NamedTuple):
    """`mantissa * 2**exponent`. The exponent is a whole float, or minus infinity for zero."""

    mantissa: Array
    exponent: Array


def _exp(log_weight: Array) -> Weight:
    bits = log_weight / LOG_2
    possible = jnp.isfinite(bits)
    bits = jnp.where(possible, bits, 0)
    exponent = jnp.floor(bits)
    return Weight(jnp.exp((bits - exponent) * LOG_2), jnp.where(possible, exponent, -jnp.inf))


def _power_of_two(exponent: Array) -> Array:
    """`2**exponent` written straight into a float's bits, and 0 for too low an exponent or NaN."""
    info = jnp.finfo(exponent.dtype)
    bias = info.maxexp - 1
    # Adding 2**nmant moves a whole number into the lowest bits.
    biased = jnp.where(exponent > -bias, exponent, -bias) + (2.0**info.nmant + bias)
    bits = lax.bitcast_convert_type(biased, np.dtype(f"int{info.bits}"))
    return lax.bitcast_convert_type(bits << info.nmant, exponent.dtype)


def _normalized(weight: Weight) -> Weight:
    """The same weight with its mantissa between 1 and 2."""
    info = jnp.finfo(weight.mantissa.dtype)
    bits = lax.bitcast_convert_type(weight.mantissa, np.dtype(f"int{info.bits}"))
    excess = ((bits >> info.nmant) - (info.maxexp - 1)).astype(weight.mantissa.dtype)
    return Weight(weight.mantissa * _power_of_two(-excess), weight.exponent + excess)


def _times(first: Weight, second: Weight) -> Weight:
    return Weight(first.mantissa * second.mantissa, first.exponent + second.exponent)


def _largest(values: Array) -> Array:
    if len(values) > FEW_STATES:
        return values.max(axis=0)
    return reduce(lambda a, b: jnp.where(a > b, a, b), list(values))


def _total(values: Array) -> Array:
    return values.sum(axis=0) if len(values) > FEW_STATES else reduce(jnp.add, list(values))


def _aligned(weight: Weight) -> tuple[Array, Array]:
    """Mantissas for one exponent along the first axis, and that exponent."""
    top = lax.stop_gradient(_largest(weight.exponent))
    return weight.mantissa * _power_of_two(weight.exponent - top), top


def _choose(weights: Array, u: Array) -> Array:
    """Invert the distribution along the first axis at `u` in [0, 1), never at a zero weight."""
    if len(weights) > FEW_STATES:
        # A parallel running sum need not be flat across a zero, hence the second condition.
        running = jnp.cumsum(weights, axis=0)
        reached = (running > u * running[-1]) & (weights > 0)
        return jnp.argmax(jnp.where(reached, jnp.inf, weights), axis=0)
    running = jnp.stack(list(accumulate(weights)))
    return _total(((running <= u * running[-1]) & (running < running[-1])).astype(int))


def _forward(log_unary: Array, log_pair: Array, key: Array | None) -> tuple[Array, Array]:
    """The log normalizers and, given a key, `draws[t, j, b]` of state t given that t + 1 is j."""
    batch, length, states = log_unary.shape
    if log_pair.shape not in {(b, t, states, states) for b in (1, batch) for t in (1, length - 1)}:
        raise ValueError(
            f"log_pair has shape {log_pair.shape}, but log_unary of shape {log_unary.shape} needs "
            f"({batch} or 1, {length - 1} or 1, {states}, {states})."
        )
    dtype = jnp.result_type(log_unary, log_pair, float)
    # The batch goes last, where it is vectorised.
    unary, pair = (jnp.moveaxis(terms.astype(dtype), 0, -1) for terms in (log_unary, log_pair))
    constant = _exp(pair[0]) if len(pair) == 1 else None
    varying = None if constant else jnp.pad(pair, ((0, 1), (0, 0), (0, 0), (0, 0)))
    uniforms = None if key is None else random.uniform(key, (length, batch), dtype)

    def advance(predicted: Weight, terms: tuple) -> tuple[Weight, tuple]:
        is_last, unary, pair, u = terms
        # Taking out a common exponent keeps the others exact however long the chain is.
        common = jnp.maximum(_largest(predicted.exponent), jnp.finfo(dtype).min)
        predicted = _normalized(Weight(predicted.mantissa, predicted.exponent - common))
        filtered = _times(predicted, _exp(unary))
        # The last state moves with weight 1 to each state beyond the end, which so holds the total.
        move = constant or _exp(pair)
        move = Weight(jnp.where(is_last, 1, move.mantissa), jnp.where(is_last, 0, move.exponent))
        joint, exponent = _aligned(_times(jax.tree.map(lambda a: a[:, None], filtered), move))
        return Weight(_total(joint), exponent), (common, None if u is None else _choose(joint, u))

    start = Weight(jnp.ones_like(unary[0]), jnp.zeros_like(unary[0]))
    terms = (jnp.arange(length) == length - 1, unary, varying, uniforms)
    end, (common, draws) = lax.scan(advance, start, terms)
    mantissa = jnp.where(end.mantissa[0] > 0, end.mantissa[0], 1)
    return jnp.log(mantissa) + LOG_2 * (end.exponent[0] + common.sum(axis=0)), draws


def log_normalizer(log_unary: Array, log_pair: Array) -> Array:
    """The log of the summed weight of all paths, with shape (B,). It is differentiable."""
    return _forward(log_unary, log_pair, None)[0]


def sample_path(key: Array, log_unary: Array, log_pair: Array) -> Array:
    """Draw paths of shape (B, T) in proportion to their weights."""
    _, draws = _forward(log_unary, log_pair, key)

    def back(following: Array, draws: Array) -> tuple[Array, Array]:
        state = jnp.take_along_axis(draws, following[None], axis=0, mode="clip")[0]
        return state, state

    return lax.scan(back, jnp.zeros_like(draws[0, 0]), draws, reverse=True)[1].T
