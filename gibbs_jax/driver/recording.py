"""What the loop writes down at each draw, and how the kept values follow from it."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gibbs_jax.engine import graph
from gibbs_jax.engine.graph import Node
from gibbs_jax.engine.program import Code, Program
from gibbs_jax.engine.staging import MAX_BLOCK, power_of_two, working_bytes
from gibbs_jax.engine.state import nbytes
from gibbs_jax.engine.step import State

_SMALL_RECORD = 8192  # bytes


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
            return write_rows(buffers, values, number * block)

        return lax.fori_loop(low // block, (high - 1) // block + 1, fill, buffers)

    def _env(self, data: Sequence[Any], state: State) -> dict[Node, Any]:
        return Program(self._code, data).env(state)


def write_rows(buffers: list[jax.Array], rows: list[jax.Array], at: jax.Array) -> list[jax.Array]:
    return [
        lax.dynamic_update_slice_in_dim(buffer, row, at, 0, allow_negative_indices=False)
        for buffer, row in zip(buffers, rows, strict=True)
    ]
