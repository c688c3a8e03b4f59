"""While loops that keep a large batch from waiting on its slowest member.

Under `vmap`, JAX runs every member of a batch until the last has finished, and a GPU reports to the
host after every trip. Here a light loop makes several turns a trip, and a heavy one hands its last
few members to a smaller batch. Each member makes the turns that it would make alone.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from gibbs_jax.engine.rewriting import where

TURNS = 4
# A turn is light if a GPU should need no longer for it than for the report after a trip.
LIGHT_ELEMENTS = 2**26
# A batch shrinks by each of these factors in turn, while at least `MIN_BATCH` members are left.
SHRINKAGES, MIN_BATCH = (4, 8), 16


class Turn(NamedTuple):
    """A loop's test and step, as functions of `(fixed, carry)`, and the work of one step.

    The test may have leading axes, which the carry then shares. `last_step` is the same function
    as `step`, for small batches: loops inside it do not shrink, or the code would multiply.
    """

    test: Callable[..., Array]
    step: Callable[..., list[Any]]
    last_step: Callable[..., list[Any]]
    elements: float
    may_shrink: bool

    def mapped(self, axes: list[int | None], size: int) -> Turn:
        def each(function: Callable[..., Any]) -> Callable[..., Any]:
            return jax.vmap(function, (axes, 0), axis_size=size)

        functions = each(self.test), each(self.step), each(self.last_step)
        return Turn(*functions, self.elements * size, self.may_shrink)

    @property
    def is_light(self) -> bool:
        return self.elements <= LIGHT_ELEMENTS


def while_loop(turn: Turn, fixed: list[Any], carry: list[Any]) -> list[Any]:
    """The carry once the test fails. Everything that varies must be in `fixed` or `carry`."""

    @custom_vmap
    def run(fixed: list[Any], carry: list[Any]) -> list[Any]:
        return repeat(turn, fixed, carry)[1]

    @run.def_vmap
    def batched(size: int, is_batched: Any, fixed: list[Any], carry: list[Any]) -> Any:
        axes = [0 if flag else None for flag in is_batched[0]]
        pairs = zip(carry, is_batched[1], strict=True)
        carry = [x if flag else lax.broadcast(x, (size,)) for x, flag in pairs]
        if _shrinks(turn, axes, size, SHRINKAGES):
            carry = _shrinking(turn, axes, fixed, carry, SHRINKAGES)
        else:  # An outer vmap may yet make the batch large.
            carry = while_loop(turn.mapped(axes, size), fixed, carry)
        return carry, [True] * len(carry)

    return run(fixed, carry)


def repeat(turn: Turn, fixed: list[Any], carry: list[Any], leave: int = 0) -> tuple[Array, Any]:
    """Turn until at most `leave` members are unfinished. Returns which those are, and the carry."""

    def trip(state: tuple[Array, list[Any]]) -> tuple[Array, list[Any]]:
        going, carry = state
        for _ in range(TURNS if turn.is_light else 1):
            carry = where(going, turn.step(fixed, carry), carry)
            going = jnp.asarray(turn.test(fixed, carry))
        return going, carry

    def unfinished(state: tuple[Array, list[Any]]) -> Array:
        return _by_member(state[0]).sum() > leave if leave else state[0].any()

    return lax.while_loop(unfinished, trip, (jnp.asarray(turn.test(fixed, carry)), carry))


def _shrinks(turn: Turn, axes: list[int | None], size: int, factors: tuple[int, ...]) -> bool:
    is_large = bool(factors) and size // factors[0] >= MIN_BATCH
    return is_large and turn.may_shrink and not turn.mapped(axes, size).is_light


def _shrinking(
    turn: Turn, axes: list[int | None], fixed: list[Any], carry: list[Any], factors: tuple[int, ...]
) -> list[Any]:
    size = len(carry[0])
    if not _shrinks(turn, axes, size, factors):
        return repeat(turn.mapped(axes, size), fixed, carry)[1]
    few = size // factors[0]
    going, carry = repeat(turn.mapped(axes, size), fixed, carry, leave=few)
    # Spare places repeat the last member, and their results are dropped.
    (members,) = jnp.nonzero(_by_member(going), size=few, fill_value=size)

    def theirs(x: Array) -> Array:
        return x.at[members].get(mode="clip")

    fixed = [x if axis is None else theirs(x) for x, axis in zip(fixed, axes, strict=True)]
    last = turn._replace(step=turn.last_step)
    ends = _shrinking(last, axes, fixed, [*map(theirs, carry)], factors[1:])
    return [x.at[members].set(end, mode="drop") for x, end in zip(carry, ends, strict=True)]


def _by_member(going: Array) -> Array:
    return going.reshape(len(going), -1).any(axis=1)
