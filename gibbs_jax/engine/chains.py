"""`run`: chains of sweeps as one pure function."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.random import fold_in, split

from gibbs_jax.engine.sampler import as_function_of_key
from gibbs_jax.engine.state import check_update, strongly_typed
from gibbs_jax.engine.step import Key, State, Step, looped, prepare, tuning, without_bookkeeping


def run(
    key: Key,
    sweep: Step,
    init: State | Callable[[Key], State],
    num_samples: int = 1000,
    *,
    num_warmup: int = 0,
    num_chains: int = 4,
    thinning: int = 1,
    warmup: Step | None = None,
    keep: Callable[[State], Any] | None = None,
    start: int = 0,
) -> tuple[Any, State]:
    """Run chains, and return their draws, shaped (chain, draw, ...), and their last states."""
    warmup = tuning(sweep) if warmup is None else warmup
    keep = without_bookkeeping if keep is None else keep

    def chain(index: jax.Array) -> tuple[Any, State]:
        init_key, chain_key = split(fold_in(key, index))

        def advance(step: Step, state: State, first: Any, count: int) -> State:
            def body(i: jax.Array, state: State) -> State:
                after = strongly_typed(looped(step)(fold_in(chain_key, first + i), state))
                check_update("The sweep", state, after)
                return after

            return lax.fori_loop(0, count, body, state)

        def draw(state: State, first: jax.Array) -> tuple[State, Any]:
            state = advance(sweep, state, first, thinning)
            return state, keep(state)

        state = strongly_typed(as_function_of_key(init)(init_key))
        if num_warmup:
            state = advance(warmup, strongly_typed(prepare(warmup, state)), start, num_warmup)
        state = strongly_typed(prepare(sweep, state))
        last, draws = lax.scan(draw, state, start + num_warmup + thinning * jnp.arange(num_samples))
        return draws, last

    return jax.jit(jax.vmap(chain))(jnp.arange(num_chains))
