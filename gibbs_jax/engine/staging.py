"""Splitting a sweep by what each of its operations depends on.

Work on the data alone is done once. Work on the key alone, the noise, is vectorised over a block of
sweeps. Only what depends on the state stays in the loop. The draws are the same, up to rounding.
"""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import jax

from gibbs_jax.engine import graph
from gibbs_jax.engine.folding import fold
from gibbs_jax.engine.graph import CALLBACKS, Node
from gibbs_jax.engine.program import Code
from gibbs_jax.engine.state import is_key, nbytes
from gibbs_jax.engine.step import Key, State
from gibbs_jax.internals import is_threefry

MAX_BLOCK = 256
# Noise is made ahead only in arrays of which this many fit in the budget.
_WORTHWHILE_BLOCK = 16
# Matrix products and scans gain from a block of this size even when it overflows the cache.
MIN_BLOCK, _MAX_OVERFLOW = 8, 64

_VIEWS = frozenset({"broadcast_in_dim", "iota", "reshape", "squeeze"})
_CHEAP = _VIEWS | {
    *("add", "sub", "mul", "neg", "max", "min", "convert_element_type", "select_n", "slice"),
    *("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "not", "concatenate", "pad"),
}


class Level(IntEnum):
    DATA = 0
    NOISE = 1
    STATE = 2


class Stages:
    """The three stages of the code of a step `(key, state) -> state`.

    State entries that the step returns unchanged, such as frozen tuning, count as data.
    `budget` is the number of bytes that a block of noise may fill; with 0, noise stays in the loop.
    The least block may overflow it, up to `room` bytes if that is more than usual.
    """

    def __init__(
        self, code: Code, budget: int = 0, max_block: int = MAX_BLOCK, room: int = 0
    ) -> None:
        self.code, self._room = code, max(room, budget * _MAX_OVERFLOW)
        self._key, self._state = code.inputs[0], jax.tree.leaves(code.inputs[1])
        updated = jax.tree.leaves(code.outputs)
        self.moves = [new is not old for old, new in zip(self._state, updated, strict=True)]
        self._roots = (code.effects, code.outputs)
        self._order = graph.ancestors(self._roots)

        moving = {node for node, moves in zip(self._state, self.moves, strict=True) if moves}
        pinned = {*moving, *code.effects, *(n for n in self._order if graph.contains(n, CALLBACKS))}
        self._noise, block = self._cut_noise(pinned, budget) if budget else ([], 1)
        self.block = min(block, max_block)
        self.block_bytes = self.block * working_bytes(self._ahead(self._noise))
        if not self._noise:
            self._assign_levels(pinned | {self._key})
        fixed = graph.frontier(self._roots, self._is_invariant)
        # Small results of the code's own numbers go back into the code, where XLA can use them.
        numbers = [node for node in fixed if _is_small_number(node)]
        self._numbers = dict(zip(numbers, fold(numbers), strict=True))
        self.invariant_nodes = [node for node in fixed if node not in self._numbers]
        stored = {*self._noise, *fixed}
        self.loop = [n for n in graph.ancestors(self._roots, stop=stored) if n not in stored]

    @property
    def has_noise(self) -> bool:
        return bool(self._noise)

    def invariants(self, data: Sequence[Any], state: State) -> list[jax.Array]:
        """The work that is the same in every sweep."""
        return graph.evaluate(self.invariant_nodes, self._env(data, state))

    def noise(
        self, data: Sequence[Any], invariants: Sequence[Any], key: Key, state: State
    ) -> list[jax.Array]:
        """The work on one sweep's key. It reads only the entries of `state` that never change."""
        env = self._env(data, state) | dict(zip(self.invariant_nodes, invariants, strict=True))
        return graph.evaluate(self._noise, env | {self._key: key})

    def update(
        self, data: Sequence[Any], invariants: Sequence[Any], noise: Any, state: State
    ) -> State:
        """The rest of the sweep. Where no noise is made ahead, `noise` is the sweep's key."""
        env = self._env(data, state) | dict(zip(self.invariant_nodes, invariants, strict=True))
        env |= dict(zip(self._noise, noise, strict=True)) if self._noise else {self._key: noise}
        return graph.evaluate(self._roots, env)[1]

    def _env(self, data: Sequence[Any], state: State) -> dict[Node, Any]:
        return self._numbers | graph.paired((self.code.parameters, self._state), (data, state))

    def _assign_levels(self, pinned: set[Node]) -> None:
        self._level: dict[Node, Level] = {}
        for node in self._order:
            own = Level.STATE if node in pinned else Level(node is self._key)
            self._level[node] = max([own, *(self._level[source] for source in node.inputs)])

    def _cut_noise(self, pinned: set[Node], budget: int) -> tuple[list[Node], int]:
        """The key-only arrays to store, and the number of sweeps to make them for at a time."""
        # Under vmap, the other generators give other bits.
        if any(is_key(node.aval) and not is_threefry(node.dtype) for node in self._order):
            return [], 1

        def is_stored(node: Node) -> bool:
            if self._level[node] != Level.NOISE or isinstance(node.aval, tuple):
                return False
            whole = node.inputs[0] if node.op == "item" else node
            parts = [source for source in node.inputs if self._level[source] == Level.NOISE]
            grows = node.op in _CHEAP and node.size > sum(part.size for part in parts)
            return not grows and _bytes(whole) * _WORTHWHILE_BLOCK <= budget

        self._assign_levels(pinned)
        noisy = (node for node in self._order if self._level[node] == Level.NOISE)
        pinned = {*pinned, *filter(_may_straggle, noisy)}
        while True:
            self._assign_levels(pinned)
            noise = graph.frontier(self._roots, is_stored)
            ahead = self._ahead(noise)
            in_loop = set(graph.ancestors(self._roots, stop=set(noise))) - set(noise)
            # What the loop must compute anyway is not computed ahead as well.
            twice = {n for n in ahead if n in in_loop and n.op not in _CHEAP}
            huge = {n for n in ahead if working_bytes([n]) * MIN_BLOCK > self._room}
            if not twice | huge:
                break
            pinned |= twice | huge
        if noise in ([], [self._key]):
            return [], 1
        per_sweep = nbytes(noise) + working_bytes(ahead)
        return noise, power_of_two(budget // max(per_sweep, 1), MIN_BLOCK, MAX_BLOCK)

    def _ahead(self, noise: list[Node]) -> list[Node]:
        return [node for node in graph.ancestors(noise) if self._level[node] == Level.NOISE]

    def _is_invariant(self, node: Node) -> bool:
        """Whether a node is data-only work that is cheaper to store than to redo."""
        if self._level[node] != Level.DATA or isinstance(node.aval, tuple) or not node.inputs:
            return False
        if node.literal:  # XLA folds scalars itself, and fuses index arithmetic for nothing.
            scalar = not any(_bytes(n) > 16 for n in (node, *node.inputs))
            return not (scalar or node.op in _CHEAP)
        return node.op not in _VIEWS


def working_bytes(nodes: Sequence[Node]) -> int:
    """Roughly the memory that computing `nodes` needs at once: two of its largest arrays."""
    sizes = (max(_bytes(node), 8 * graph.largest_inner_size(node)) for node in nodes)
    return 2 * max(sizes, default=0)


def power_of_two(number: int, low: int, high: int) -> int:
    """The largest power of two that is no more than `number`, held between `low` and `high`."""
    return min(max(1 << max(number.bit_length() - 1, 0), low), high)


def _bytes(node: Node) -> int:
    return nbytes(node.aval)


def _is_small_number(node: Node) -> bool:
    return node.literal and node.known and node.size <= 1024 and not is_key(node)


def _may_straggle(node: Node) -> bool:
    """A block would wait for its longest loop. Those that draw bits are short retries."""
    dtypes = (x.dtype for x in node.inputs if not isinstance(x.aval, tuple))
    draws = any(x == "uint32" or jax.dtypes.issubdtype(x, jax.dtypes.prng_key) for x in dtypes)
    return not draws and graph.contains(node, frozenset({"while"}))
