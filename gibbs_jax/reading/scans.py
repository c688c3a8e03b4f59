"""Turning a `scan` into array operations wherever its carry only delays other values.

In a Markov chain written with `scan`, the carry is the previous step's site, so the whole loop is
a shift and a map. After this rewrite no analysis needs to know that there was a loop.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from gibbs_jax.analysis.operations import moved, rearranged, reshape
from gibbs_jax.analysis.reach import is_known, reaches, table
from gibbs_jax.analysis.signs import number
from gibbs_jax.engine import graph
from gibbs_jax.engine.folding import fold
from gibbs_jax.engine.graph import Node

MAX_LAGS = 32


def unroll_scans(nodes: Any, steps: list[Node]) -> Any:
    """Rewrite the scans under `nodes`. Each carry's update, over all steps, is added to `steps`."""
    outputs: dict[Node, list[Node]] = {}

    def rule(node: Node) -> Node:
        loop = node.inputs[0] if node.op == "item" else None
        if loop is None or loop.op != "scan" or not loop.params["length"]:
            return node
        if loop not in outputs:
            scan = _Scan(loop)
            unrolled = scan.outputs(steps)
            outputs[loop] = graph.results(loop) if scan.only_fills_arrays else unrolled
        return outputs[loop][node.params["index"]]

    return graph.replace(nodes, {}, rule)


class _Scan:
    def __init__(self, node: Node) -> None:
        (fixed, self.carry, slices), (self.next, self.ys) = graph.scan_body(node)
        given = dict(zip([*fixed, *self.carry, *slices], node.inputs, strict=True))
        self.length, self.reverse = node.params["length"], node.params["reverse"]
        self.first = {x: given[x] for x in self.carry}
        self.fixed = {x: given[x] for x in fixed}
        self.series = {x: given[x] for x in slices}  # Body values over all steps, as far as known.
        self.update = dict(zip(self.carry, self.next, strict=True))

    @property
    def only_fills_arrays(self) -> bool:
        """As a `fori_loop` does. Keeping its carry at every step would take quadratic memory."""
        return not self.ys and sum(x.size for x in self.carry) >= max(self.length, 16)

    def outputs(self, steps: list[Node]) -> list[Node]:
        pending = list(self.carry)
        while pending:
            pending = [x for x in pending if not self._resolved(x, pending)]
            if not pending or any(self._is_delay(x, pending) for x in pending):
                continue
            data_only = [x for x in pending if not self._is_latent(x, pending)]
            self._recur(data_only or pending)
            pending = [x for x in pending if x not in self.series]
        after = self._mapped(self.next)
        steps.extend(after)
        last = graph.trace(lambda xs: [x[0 if self.reverse else -1] for x in xs], after)
        return [*last, *self._mapped(self.ys)]

    def _is_delay(self, x: Node, pending: Sequence[Node]) -> bool:
        return self.update[x].variables.isdisjoint(pending)

    def _resolved(self, x: Node, pending: Sequence[Node]) -> bool:
        """Find a carry's value before each step without a loop, if that is possible."""
        update, first = self.update[x], self.first[x]
        if update is x:
            self.series[x] = graph.trace(lambda a: lax.broadcast(a, [self.length]), first)
        elif update.op == "add" and update.inputs[0] is x and self._is_counter(update):
            order = -1 if self.reverse else 1
            self.series[x] = graph.trace(
                lambda a: a + lax.iota(a.dtype, self.length)[::order], first
            )
        elif self._is_delay(x, pending):
            self.series[x] = graph.trace(self._delayed, first, *self._mapped([update]))
        elif depth := self._memory(x, pending):
            # Each pass makes the elements right that are one step older.
            self.series[x] = graph.trace(lambda a: lax.broadcast(a, [self.length]), first)
            for _ in range(depth):
                self.series[x] = graph.trace(self._delayed, first, *self._mapped([update]))
        return x in self.series

    def _memory(self, x: Node, pending: Sequence[Node]) -> int | None:
        """The steps after which a carry has forgotten its value, as one that holds lags does."""
        update = self.update[x]
        if not 1 < x.size <= MAX_LAGS or update.variables.intersection(pending) != {x}:
            return None
        (reach,) = reaches([update], [x])
        if not reach or not is_known(reach):
            return None
        sources, remembers = table(reach), np.ones(x.size, bool)
        for depth in range(1, x.size + 1):
            remembers = np.any((sources >= 0) & remembers[sources], axis=1)
            if not remembers.any():
                return depth
        return None

    def _is_counter(self, update: Node) -> bool:
        return not update.shape and update.dtype.kind == "i" and number(update.inputs[1]) == 1

    def _delayed(self, first: jax.Array, after: jax.Array) -> jax.Array:
        parts = [after[1:], first[None]] if self.reverse else [first[None], after[:-1]]
        return lax.concatenate(parts, 0)

    def _needs(self, x: Node, pending: Sequence[Node]) -> set[Node]:
        """The body's inputs that a carry depends on, over any number of steps."""
        found, todo = {x}, [x]
        while todo:
            new = self.update[todo.pop()].variables - found
            found |= new
            todo += [y for y in new if y in pending]
        return found

    def _is_latent(self, x: Node, pending: Sequence[Node]) -> bool:
        outer = {**self.first, **self.fixed, **self.series}
        return any(outer[y].variables for y in self._needs(x, pending))

    def _recur(self, carry: Sequence[Node]) -> None:
        """Keep a true recursion as a loop that only yields its carry before each step."""
        updates, largest = [self.update[x] for x in carry], max(x.size for x in carry)

        def is_input(node: Node) -> bool:
            """A value no larger than the carry that needs no loop, such as a row of a site."""
            free = node.variables.isdisjoint(carry) and not node.variables.isdisjoint(self.series)
            return free and not isinstance(node.aval, tuple) and node.size <= largest

        inputs = graph.frontier(updates, is_input)
        slices = [graph.variable(node) for node in inputs]
        self.series.update(zip(slices, self._mapped(inputs), strict=True))
        updates = graph.replace(updates, dict(zip(inputs, slices, strict=True)))
        fixed, series = self._used(updates)

        def loop(first: list, fixed_values: list, series_values: list) -> list:
            def step(now: list, slices: list) -> tuple[list, list]:
                env = graph.paired([*carry, *fixed, *series], (now, fixed_values, slices))
                return graph.evaluate(updates, env), now

            return lax.scan(step, first, series_values, self.length, self.reverse)[1]

        first = [self.first[x] for x in carry]
        before = graph.trace(loop, first, list(fixed.values()), list(series.values()))
        self.series.update(zip(carry, before, strict=True))

    def _used(self, nodes: Sequence[Node]) -> tuple[dict[Node, Node], dict[Node, Node]]:
        used = frozenset().union(*(node.variables for node in nodes))
        fixed, series = (
            {x: v for x, v in d.items() if x in used} for d in (self.fixed, self.series)
        )
        return fixed, series

    def _mapped(self, nodes: Sequence[Node]) -> list[Node]:
        """Body values over all steps."""
        fixed, series = self._used(nodes)

        def body(fixed_values: list, slices: list) -> list:
            env = graph.paired([*fixed, *series], (fixed_values, slices))
            return graph.evaluate(list(nodes), env)

        mapped = jax.vmap(body, in_axes=(None, 0), axis_size=self.length)
        found = graph.trace(mapped, list(fixed.values()), list(series.values()))
        return graph.replace(found, {}, _without_idle_gather)


def _without_idle_gather(node: Node) -> Node:
    """`x[t]` mapped over all `t` is `x`. NumPyro hands each step its value that way."""
    if node.op != "gather" or not node.inputs[1].known or not moved(node):
        return node
    if not 0 < node.size == node.inputs[0].size:
        return node
    source = node.inputs[0]
    ids = np.arange(source.size, dtype=np.int32)
    taken = rearranged(node, lambda _: graph.constant(ids.reshape(source.shape)))
    idle = np.array_equal(fold(taken).ravel(), ids) and fold(node.inputs[1]).max() < source.shape[0]
    return reshape(source, node.shape) if idle else node
