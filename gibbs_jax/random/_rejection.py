"""The retry loop of every rejection sampler here.

A draw's bits are numbered by its round and position alone, so it does not depend on what it is
batched with under `vmap`.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gibbs_jax.random._arguments import Shape
from gibbs_jax.random._elementary import Words
from gibbs_jax.random._threefry import Source
from gibbs_jax.random.vectorising import in_whole_vectors

Parameters = TypeVar("Parameters")
Attempt = Callable[[Words, Words, Parameters], Array]

# An attempt marks a rejection in its value, because each further output would cost a kernel.
REJECTED = np.inf

# Arrays of this size or more retry only one element out of each group per round.
_GROUPED_FROM = 129
_GROUP = 16

# Most proposals are accepted, so no valid draw gets here. One that does is NaN, never biased.
_MAX_ROUNDS = 2000


def rejection_sample(
    source: Source, attempt: Attempt[Parameters], parameters: Parameters, shape: Shape
) -> Array:
    """Repeat `attempt` until no element is `REJECTED`. NaN counts as a result.

    `attempt` works element by element, on two sets of random words and a pytree of parameters.
    The first round is outside the loop, so that its noise can be computed ahead of the parameters.
    """

    def draw(parameters: Parameters, padded: Shape) -> Array:
        first = _attempt_round(source, attempt, 0, parameters, padded)
        if padded != shape:  # Padding must not keep the loop going.
            first = jnp.where(lax.iota(np.int32, padded[0]) < math.prod(shape), first, 0)
        return retry(source, attempt, parameters, first)

    return in_whole_vectors(draw, parameters, shape)


def retry(source: Source, attempt: Attempt[Parameters], parameters: Parameters, x: Array) -> Array:
    """Fill in the `REJECTED` elements of `x`, without using streams 0 and 1 of the source."""
    attempt_round = partial(_attempt_round, source, attempt)
    if x.size >= _GROUPED_FROM:
        return _retry_in_groups(attempt_round, parameters, x)

    def once_more(state: tuple[Array, Array]) -> tuple[Array, Array]:
        number, x = state
        return number + 1, jnp.where(x == REJECTED, attempt_round(number, parameters, x.shape), x)

    return lax.while_loop(lambda state: jnp.any(state[1] == REJECTED), once_more, (_one(), x))[1]


def _retry_in_groups(attempt_round: Callable[..., Array], parameters: object, x: Array) -> Array:
    """Rerunning the whole array for its last few rejects would cost log(size) full rounds."""
    groups = -(-x.size // _GROUP)
    beyond = np.uint32(groups * _GROUP)

    def first_rejected(flat: Array) -> Array:
        position = jnp.where(flat == REJECTED, lax.iota(np.uint32, flat.size), beyond)
        return position.reshape(groups, _GROUP).min(axis=1)

    def at(positions: Array, parameter: Array) -> Array:
        if math.prod(parameter.shape) == 1:
            return parameter.reshape(())
        return jnp.broadcast_to(parameter, x.shape).ravel().at[positions].get(mode="clip")

    def once_more(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        number, positions, flat = state
        chosen = jax.tree.map(partial(at, positions), parameters)
        flat = flat.at[positions].set(attempt_round(number, chosen, (groups,)), mode="drop")
        return number + 1, first_rejected(flat), flat

    flat = jnp.pad(x.ravel(), (0, groups * _GROUP - x.size))
    start = (_one(), first_rejected(flat), flat)
    flat = lax.while_loop(lambda state: jnp.any(state[1] < beyond), once_more, start)[2]
    return flat[: x.size].reshape(x.shape)


def _one() -> Array:
    return jnp.ones((), np.uint32)


def _attempt_round(
    source: Source,
    attempt: Attempt[Parameters],
    number: Array | int,
    parameters: Parameters,
    shape: Shape,
) -> Array:
    if not isinstance(number, int):
        # Tied to the round, or XLA hoists every small invariant into a kernel of its own.
        number, source, parameters = lax.optimization_barrier((number, source, parameters))
    parameters = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, shape), parameters)
    x = attempt(source.words(2 * number, shape), source.words(2 * number + 1, shape), parameters)
    return x if isinstance(number, int) else jnp.where(number < _MAX_ROUNDS, x, np.nan)
