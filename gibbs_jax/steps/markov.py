"""Forward filtering and backward sampling for chains of discrete states.

For B chains of length T with K states, a path z has the weight
`exp(sum_t log_unary[b, t, z_t] + sum_t log_pair[b, t, z_t, z_(t+1)])`. `log_unary` has shape
(B, T, K) and `log_pair` (B or 1, T - 1 or 1, K, K). A term that is not finite forbids its paths.

Each state's weight is kept as `mantissa * 2**exponent` with an exponent of its own. That has the
range of logarithms, so a state that is far behind can still win later, at the speed of products.
"""

from collections.abc import Callable
from functools import reduce
from itertools import accumulate
from typing import Any, NamedTuple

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


def _scan(
    update: Callable, start: Any, inputs: Any, log_pair: Array, reverse: bool = False
) -> tuple[Any, Any]:
    """Scan `update(carry, input, move)` over the links, where `move` weighs their transitions."""
    constant = _exp(log_pair[0]) if len(log_pair) == 1 else None

    def body(carry: Any, terms: tuple) -> tuple[Any, Any]:
        return update(carry, terms[0], constant or _exp(terms[1]))

    return lax.scan(body, start, (inputs, None if constant else log_pair), reverse=reverse)


def _batch_last(log_unary: Array, log_pair: Array) -> tuple[Array, Array]:
    """The terms in one dtype, with the batch on the axis that is vectorised."""
    batch, length, states = log_unary.shape
    if log_pair.shape not in {(b, t, states, states) for b in (1, batch) for t in (1, length - 1)}:
        raise ValueError(
            f"log_pair has shape {log_pair.shape}, but log_unary of shape {log_unary.shape} needs "
            f"({batch} or 1, {length - 1} or 1, {states}, {states})."
        )
    dtype = jnp.result_type(log_unary, log_pair, float)
    return jnp.moveaxis(log_unary, 0, -1).astype(dtype), jnp.moveaxis(log_pair, 0, -1).astype(dtype)


class _Filtered(NamedTuple):
    log_total: Array
    last: Array  # The chances of the last states.
    weights: Weight  # Of each earlier state, given the terms up to its own time.
    back: Array  # Its chance given the next state too.


def _filter(log_unary: Array, log_pair: Array) -> _Filtered:
    def advance(carry: tuple[Weight, Array], time: Array, move: Weight) -> tuple[tuple, tuple]:
        # Under vmap, a scan over the terms themselves would first transpose them, which is slow.
        (predicted, taken), own = carry, lax.dynamic_index_in_dim(log_unary, time, keepdims=False)
        # Taking out a common exponent keeps the others exact however long the chain is.
        common = jnp.maximum(_largest(predicted.exponent), jnp.finfo(log_unary.dtype).min)
        predicted = _normalized(Weight(predicted.mantissa, predicted.exponent - common))
        filtered = _times(predicted, _exp(own))
        joint, exponent = _aligned(_times(jax.tree.map(lambda a: a[:, None], filtered), move))
        total = _total(joint)
        back = joint / jnp.where(total > 0, total, 1)
        return (Weight(total, exponent), taken + common), (filtered, back)

    zeros = jnp.zeros_like(log_unary[0])
    start = Weight(zeros + 1, zeros), zeros[0]
    times = jnp.arange(len(log_unary) - 1, dtype=jnp.uint32)
    (end, taken), (weights, back) = _scan(advance, start, times, log_pair)
    last, exponent = _aligned(_times(end, _exp(log_unary[-1])))
    total = jnp.where(_total(last) > 0, _total(last), 1)
    return _Filtered(jnp.log(total) + LOG_2 * (exponent + taken), last / total, weights, back)


@jax.custom_jvp
def _log_total(log_unary: Array, log_pair: Array) -> Array:
    return _filter(log_unary, log_pair).log_total


@_log_total.defjvp
def _smoothed(terms: tuple[Array, Array], changes: tuple[Array, Array]) -> tuple[Array, Array]:
    """The derivative by a term is the chance of its state or move. That needs only products."""
    total, last, _, back = _filter(*terms)

    def step(following: Array, back: Array) -> tuple[Array, Array]:
        return _total(jnp.moveaxis(back * following, 1, 0)), following

    first, later = lax.scan(step, last, back, reverse=True)
    chances, moves = jnp.concatenate([first[None], later]), back * later[:, None]
    return total, (chances * changes[0]).sum((0, 1)) + (moves * changes[1]).sum((0, 1, 2))


def log_normalizer(log_unary: Array, log_pair: Array) -> Array:
    """The log of the summed weight of all paths, with shape (B,). It is differentiable."""
    return _log_total(*_batch_last(log_unary, log_pair))


def sample_path(key: Array, log_unary: Array, log_pair: Array) -> Array:
    """Draw paths of shape (B, T) in proportion to their weights.

    For B chains of T steps and K states, `log_unary` is (B, T, K). `log_pair` is (B or 1, T - 1 or
    1, K, K), by previous and then next state. If no path is possible, `log_normalizer` is minus
    infinity and the result means nothing.
    """
    log_unary, log_pair = _batch_last(log_unary, log_pair)
    length, _, batch = log_unary.shape

    def back(following: Array, inputs: tuple[Weight, Array], move: Weight) -> tuple[Array, Array]:
        filtered, u = inputs
        index = following[None, None]
        into = jax.tree.map(lambda a: jnp.take_along_axis(a, index, 1, mode="clip")[:, 0], move)
        state = _choose(_aligned(_times(filtered, into))[0], u)
        return state, following

    u = random.uniform(key, (length, batch), log_unary.dtype)
    _, last, weights, _ = _filter(log_unary, log_pair)
    first, later = _scan(back, _choose(last, u[-1]), (weights, u[:-1]), log_pair, reverse=True)
    return jnp.concatenate([first[None], later]).T
