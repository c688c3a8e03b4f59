"""The loop that `sample` compiles: any number of sweeps of one chain, or of one group of chains."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gibbs_jax.driver.layout import Layout
from gibbs_jax.driver.recording import Recording, write_rows
from gibbs_jax.engine.program import Code, Program
from gibbs_jax.engine.staging import Stages, power_of_two
from gibbs_jax.engine.state import is_float, named_leaves, nbytes
from gibbs_jax.engine.step import Key, State, is_bookkeeping
from gibbs_jax.random import fold_in

_MAX_ROWS = 2**18


class Loop:
    """The pure functions of one phase. With `keep`, the loop also records draws in buffers.

    Blocks of noise and rows of the buffers are tied to the iteration, not to where a call begins,
    so the draws are the same to the last bit however a run is cut into calls.
    """

    def __init__(self, step: Code, keep: Code | None, thinning: int, layout: Layout) -> None:
        self.layout, self.thinning = layout, thinning
        self.stages = Stages(step, layout.block_bytes, layout.max_block)
        self.recording = Recording(keep, self.stages.moves, layout.block_bytes) if keep else None
        row_bytes = nbytes(self.recording.arrays) if self.recording else 0
        self.rows = power_of_two(layout.buffer_bytes // max(row_bytes, 1), 1, _MAX_ROWS)

        entries = named_leaves(step.inputs[1])
        self.sites = {
            position: name
            for position, (name, node) in enumerate(entries.items())
            if is_float(node) and not is_bookkeeping(name) and self.stages.moves[position]
        }
        # A host that shares the loop's memory looks for NaN in what is recorded at every sweep.
        # The loop watches the rest.
        is_seen = thinning == 1 and not layout.mesh
        seen = self.recording.entries if self.recording and is_seen else {}
        self.unwatched = [record for record, position in seen.items() if position in self.sites]
        self._watched = [position for position in self.sites if position not in seen.values()]

    def enter(
        self, prepare: Program, data: Sequence[Any], state: State
    ) -> tuple[State, list[jax.Array]]:
        """The prepared state, and the work that is the same in every sweep."""

        def one_chain(state: State) -> tuple[State, list[jax.Array]]:
            state = prepare(state)
            return state, self.stages.invariants(data, state)

        return self.layout.each(one_chain)(state)

    def advance(
        self,
        data: tuple[Sequence[Any], Sequence[Any]],
        invariants: list[jax.Array],
        chain_key: Key,
        state: State,
        buffers: list[jax.Array],
        first: jax.Array,
        end: jax.Array,
        origin: jax.Array,
    ) -> tuple[State, list[jax.Array], jax.Array]:
        """Make the sweeps from iteration `first` up to `end`. Row 0 starts at iteration `origin`.

        Returns the state, the buffers, and whether a watched site was ever NaN on each device.
        """
        step_data, keep_data = data
        stages, each, block = self.stages, self.layout.each, self.stages.block

        def keys(iteration: jax.Array) -> Key:
            return each(lambda key: fold_in(key, iteration))(chain_key)

        def sweep(noise: Any, iteration: jax.Array, carry: Any) -> Any:
            state, buffers, broken = carry
            state = each(lambda *args: stages.update(step_data, *args))(invariants, noise, state)
            leaves = jax.tree.leaves(state)
            for position in self._watched:
                broken |= jnp.isnan(leaves[position]).any()
            return state, self._write(keep_data, state, buffers, iteration - origin), broken

        def noise_at(iteration: jax.Array) -> list[jax.Array]:
            noise = each(lambda *args: stages.noise(step_data, *args))
            return noise(invariants, keys(iteration), state)

        def sweep_block(outer: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
            base, carry = outer
            noise = jax.vmap(noise_at)(base + jnp.arange(block, dtype=np.int32))
            return base + block, lax.fori_loop(
                jnp.maximum(first - base, 0),
                jnp.minimum(end - base, block),
                lambda i, carry: sweep([_row(array, i) for array in noise], base + i, carry),
                carry,
            )

        carry = (state, buffers, jnp.zeros((1,) if self.layout.mesh else (), bool))
        if not stages.has_noise:
            return lax.fori_loop(first, end, lambda i, carry: sweep(keys(i), i, carry), carry)
        base = first & -block  # A block is a power of two.
        return lax.while_loop(lambda outer: outer[0] < end, sweep_block, (base, carry))[1]

    def _write(
        self, data: Sequence[Any], state: State, buffers: list[jax.Array], sweeps: jax.Array
    ) -> list[jax.Array]:
        """Every sweep of a thinning interval writes to the same row, so the last one stays."""
        recording, thinning = self.recording, np.int32(self.thinning)
        if not recording:
            return buffers
        record = partial(self.layout.each(partial(recording.record, data)), state)
        if thinning > 1 and recording.computes_in_loop:
            is_kept = lax.rem(sweeps, thinning) == thinning - 1
            values = lax.cond(is_kept, record, lambda: [jnp.zeros_like(x[0]) for x in buffers])
        else:
            values = record()
        return write_rows(buffers, [value[None] for value in values], lax.div(sweeps, thinning))


def _row(array: jax.Array, index: jax.Array) -> jax.Array:
    return lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)
