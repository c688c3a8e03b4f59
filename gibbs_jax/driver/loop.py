"""What `sample` compiles: sweeps of one chain or group of chains, and what they write down."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gibbs_jax.driver.layout import Layout
from gibbs_jax.engine import graph
from gibbs_jax.engine.chains import repeat
from gibbs_jax.engine.graph import Node
from gibbs_jax.engine.program import Code, Program
from gibbs_jax.engine.staging import MAX_BLOCK, Stages, power_of_two, working_bytes
from gibbs_jax.engine.state import is_float, named_leaves, nbytes
from gibbs_jax.engine.step import Key, State, is_bookkeeping
from gibbs_jax.internals import as_one_kernel
from gibbs_jax.random import fold_in

_SMALL_RECORD = 8192  # bytes
_MAX_ROWS = 2**18
_DESIGNS = 4
_ONE_KERNEL_BYTES = 2**16  # A larger sweep spends its time inside its kernels, not between them.


class Recording:
    """A plan for the code of `keep(state)`, given which entries of the state move.

    Where `keep` computes something from a few small entries, the loop records those, and `finish`
    does the computing for many draws at once. `arrays` are the records, then what `finish` makes.
    """

    def __init__(self, code: Code, moves: Sequence[bool], budget: int) -> None:
        self._code, self._state = code, jax.tree.leaves(code.inputs)
        outputs = list(dict.fromkeys(code.outputs.values()))
        direct = [node for node in outputs if node.op == "variable" and node in self._state]
        computed = [node for node in outputs if node not in direct]
        read = frozenset().union(*(node.variables for node in computed))
        extra = [
            node
            for node, moving in zip(self._state, moves, strict=True)
            if moving and node in read and node not in direct
        ]
        self.deferred = bool(computed) and not code.effects
        self.deferred &= nbytes(extra) <= max(_SMALL_RECORD, nbytes(computed))
        self.records = direct + extra if self.deferred else outputs
        self.finished = computed if self.deferred else []
        self.computes_in_loop = bool(computed or code.effects) and not self.deferred
        self.arrays = self.records + self.finished
        self.sites = {name: self.arrays.index(node) for name, node in code.outputs.items()}
        # For each record that is an entry of the state, that entry's position.
        self.entries = {
            i: self._state.index(n) for i, n in enumerate(self.records) if n in self._state
        }

        work = [
            n for n in graph.ancestors(self.finished) if not n.variables.isdisjoint(self.records)
        ]
        self.block = power_of_two(budget // max(working_bytes(work), 1), 1, MAX_BLOCK)

    def record(self, data: Sequence[Any], state: State) -> list[jax.Array]:
        return graph.evaluate((self._code.effects, self.records), self._env(data, state))[1]

    def finish(
        self,
        each: Callable[..., Callable[..., Any]],
        data: Sequence[Any],
        state: State,
        records: list[jax.Array],
        buffers: list[jax.Array],
        low: jax.Array,
        high: jax.Array,
    ) -> list[jax.Array]:
        """Fill rows `low` to `high` of `buffers`. `each` maps a function over the chains."""
        block = min(self.block, len(buffers[0]))

        def one_draw(state: State, row: list[jax.Array]) -> list[jax.Array]:
            env = self._env(data, state) | dict(zip(self.records, row, strict=True))
            return graph.evaluate(self.finished, env)

        def fill(number: jax.Array, buffers: list[jax.Array]) -> list[jax.Array]:
            # Other rows hold leftovers, on which a rejection loop might never end.
            rows = jnp.clip(number * block + jnp.arange(block, dtype=np.int32), low, high - 1)
            inputs = [record.at[rows].get(mode="promise_in_bounds") for record in records]
            if block == 1:  # Without vmap, a branch that is not taken costs nothing.
                values = [x[None] for x in each(one_draw)(state, [x[0] for x in inputs])]
            else:
                values = jax.vmap(lambda row: each(one_draw)(state, row), axis_size=block)(inputs)
            return _write_rows(buffers, values, number * block)

        return lax.fori_loop(low // block, (high - 1) // block + 1, fill, buffers)

    def _env(self, data: Sequence[Any], state: State) -> dict[Node, Any]:
        return Program(self._code, data).env(state)


def _write_rows(buffers: list[jax.Array], rows: list[jax.Array], at: jax.Array) -> list[jax.Array]:
    return [
        lax.dynamic_update_slice_in_dim(buffer, row, at, 0, allow_negative_indices=False)
        for buffer, row in zip(buffers, rows, strict=True)
    ]


class Loop:
    """The pure functions of one phase. With `keep`, the loop also records draws in buffers.

    Like blocks of noise, their rows are tied to the iteration, and not to where a call begins. A
    loop that `thins` serves any thinning, and another only that of 1.
    """

    def __init__(self, step: Code, keep: Code | None, thins: bool, layout: Layout) -> None:
        self.layout, self._thins = layout, thins
        # A block reads a large design once for all its sweeps, which is worth memory like its own.
        room = _DESIGNS * max(map(nbytes, step.parameters), default=0) // layout.per_device
        self.stages = Stages(step, layout.block_bytes, layout.max_block, room)
        self.recording = Recording(keep, self.stages.moves, layout.block_bytes) if keep else None
        row_bytes = nbytes(self.recording.arrays) if self.recording else 0
        self.rows = power_of_two(layout.buffer_bytes // max(row_bytes, 1), 1, _MAX_ROWS)
        work = layout.per_device * working_bytes([x for x in self.stages.loop if x.inputs])
        is_plain = not (layout.mesh or step.effects or (keep and keep.effects))
        self._is_one_kernel = is_plain and work <= _ONE_KERNEL_BYTES

        entries = named_leaves(step.inputs[1])
        self.sites = {
            position: name
            for position, (name, node) in enumerate(entries.items())
            if is_float(node) and not is_bookkeeping(name) and self.stages.moves[position]
        }
        # A host that shares the loop's memory looks for NaN in what is recorded at every sweep.
        # The loop watches the rest.
        is_seen = not thins and not layout.mesh
        seen = self.recording.entries if self.recording and is_seen else {}
        self.unwatched = [record for record, position in seen.items() if position in self.sites]
        self._watched = [position for position in self.sites if position not in seen.values()]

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
        thinning: jax.Array,
    ) -> tuple[State, list[jax.Array], jax.Array]:
        """Make the sweeps from iteration `first` up to `end`. Row 0 starts at iteration `origin`.

        Returns the state, the buffers, and whether a watched site was ever NaN on each device.
        """
        step_data, keep_data = data
        stages, each = self.stages, self.layout.each

        def keys(iteration: jax.Array) -> Key:
            return each(lambda key: fold_in(key, iteration))(chain_key)

        def sweep(noise: Any, iteration: jax.Array, carry: Any) -> Any:
            state, buffers, broken = carry
            state = each(lambda *args: stages.update(step_data, *args))(invariants, noise, state)
            leaves = jax.tree.leaves(state)
            for position in self._watched:
                broken |= jnp.isnan(leaves[position]).any()
            buffers = self._write(keep_data, state, buffers, iteration - origin, thinning)
            return state, buffers, broken

        def noise_at(iteration: jax.Array) -> list[jax.Array]:
            noise = each(lambda *args: stages.noise(step_data, *args))
            return noise(invariants, keys(iteration), state)

        carry = state, buffers, jnp.zeros((1,) if self.layout.mesh else (), bool)
        noise, block = (noise_at, stages.block) if stages.has_noise else (keys, None)
        body = as_one_kernel(sweep) if self._is_one_kernel else sweep
        return repeat(body, noise, carry, first, end - first, block)

    def _write(
        self,
        data: Sequence[Any],
        state: State,
        buffers: list[jax.Array],
        sweeps: jax.Array,
        thinning: jax.Array,
    ) -> list[jax.Array]:
        """Every sweep of a thinning interval writes to the same row, so the last one stays."""
        recording = self.recording
        if not recording:
            return buffers
        record = partial(self.layout.each(partial(recording.record, data)), state)
        if self._thins and recording.computes_in_loop:
            is_kept = lax.rem(sweeps, thinning) == thinning - 1
            values = lax.cond(is_kept, record, lambda: [jnp.zeros_like(x[0]) for x in buffers])
        else:
            values = record()
        row = lax.div(sweeps, thinning) if self._thins else sweeps
        return _write_rows(buffers, [value[None] for value in values], row)
