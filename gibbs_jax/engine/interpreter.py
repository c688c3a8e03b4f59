"""Running a graph in NumPy, for work that is done too few times to repay its compilation.

A loop is compiled after all once interpreting it looks dearer, and a primitive without a rule runs
in JAX. Costs are estimates and never timings, so the same inputs always give the same bits.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from gibbs_jax.engine import graph
from gibbs_jax.engine.compiling import Recent, compiled, settings
from gibbs_jax.engine.graph import Node
from gibbs_jax.engine.numpy_rules import RULES, key_words, packed_key
from gibbs_jax.internals import is_threefry

Spent = defaultdict[Node, float]  # The seconds that each loop has been interpreted for.

# Seconds to interpret an operation, an element and a call into JAX, and to compile.
_OPERATION, _ELEMENT, _UNKNOWN = 2e-6, 1e-9, 1e-3
_COMPILE_PROGRAM, _COMPILE_OPERATION = 0.1, 3e-3
_TYPICAL_TURNS = 3  # of a while loop
_THREADED = 2**18  # elements, from which an array is worth sharing among the cores
_VIEWS = frozenset({"broadcast_in_dim", "reshape", "slice", "squeeze", "transpose", "item"})
_STEPS = frozenset(
    ["bitcast_convert_type", "ceil", "eq", "floor", "ge", "gt", "le", "lt", "ne", "round"]
)
_bodies, _executables = Recent(256), Recent(32)


class Routine:
    """The function from the variables `inputs` to the nodes `outputs`, in their declared types.

    `seconds` estimates one call, `own_seconds` the same without its scans, which are compiled
    when that pays, and `compile_seconds` what compiling it would take.
    """

    def __init__(self, inputs: Sequence[Node], outputs: Sequence[Node]) -> None:
        order = [node for node in graph.ancestors(outputs) if node.op != "variable"]
        slots = {node: slot for slot, node in enumerate([*inputs, *order])}
        last_user = {source: node for node in order for source in node.inputs}
        last_user |= dict.fromkeys(outputs)  # type: ignore[arg-type]
        self._outputs = [slots[node] for node in outputs]
        self._constants: list[Any] = [None] * len(order)
        self._steps = []
        costs = np.zeros(3)
        for position, node in enumerate(order):
            if node.op == "constant":
                self._constants[position] = held(node, node.value)
                continue
            sources = [slots[source] for source in node.inputs]
            done = [slots[source] for source in node.inputs if last_user[source] is node]
            self._steps.append((operation(node), sources, slots[node], done))
            costs += _costs(node)
        self.seconds, self.own_seconds, self.compile_seconds = map(float, costs)

    def __call__(self, spent: Spent, *arrays: Any) -> list[Any]:
        values = [*arrays, *self._constants]
        for function, sources, slot, done in self._steps:
            values[slot] = function(spent, *[values[source] for source in sources])
            for source in done:
                values[source] = None
        return [values[slot] for slot in self._outputs]


class Repeated:
    """A routine for many calls, which is compiled once interpreting it has cost as much."""

    def __init__(self, inputs: Sequence[Node], outputs: Sequence[Node]) -> None:
        self._graph, self._routine = (inputs, outputs), Routine(inputs, outputs)
        self._spent: Spent = defaultdict(float)
        self._calls, self.seconds = 0, self._routine.seconds
        self._executable: Callable[..., Any] | None = None

    def __call__(self, *arrays: Any) -> list[Any]:
        (inputs, outputs), routine = self._graph, self._routine
        self._calls += 1
        if 4 * self._calls * routine.own_seconds < _COMPILE_PROGRAM + routine.compile_seconds:
            return routine(self._spent, *arrays)

        def run(arrays: Sequence[Any]) -> list[Any]:
            return graph.evaluate(list(outputs), dict(zip(inputs, arrays, strict=True)))

        with jax.core.eval_context():
            self._executable = self._executable or compiled(run, arrays)
            return [np.asarray(x) for x in self._executable(arrays)]


def held(node: Node, value: Any) -> Any:
    """A node's value as the rules take it."""
    if is_threefry(node.dtype):
        with jax.core.eval_context():
            return packed_key(np.asarray(jax.random.key_data(value)))
    return declared(node, value)


def declared(node: Node, value: Any) -> Any:
    """A value that the rules have made, in its node's own type."""
    if is_threefry(node.dtype):
        with jax.core.eval_context():
            return jax.random.wrap_key_data(key_words(value), impl="threefry2x32")
    return np.asarray(value, node.dtype) if isinstance(node.dtype, np.dtype) else value


def operation(node: Node, widen: bool = False) -> Callable[..., Any]:
    """A node's own operation as a function `(spent, *arrays)`. `widen` computes in float64."""
    if node.op == "item":
        return lambda _, results: results[node.params["index"]]
    avals = node.aval if isinstance(node.aval, tuple) else (node.aval,)
    dtypes = [_held_type(aval) for aval in (*avals, *(source.aval for source in node.inputs))]
    if any(dtype is None for dtype in dtypes):
        return lambda _, *arrays: _in_jax(node, arrays)
    if node.op in _CONTROL:
        control = partial(_CONTROL[node.op], node, _routines(node))
        return (lambda spent, *arrays: control(spent, *_exact(node, arrays))) if widen else control
    rule, params = RULES.get(node.op), node.params
    if widen:
        dtypes = [np.dtype(float) if dtype == np.float32 else dtype for dtype in dtypes]

    def run(_: Spent, *arrays: Any) -> Any:
        if widen:
            arrays = _exact(node, arrays) if _shows_rounding(node) else _wide(arrays)
        result = rule(*arrays, **params) if rule else NotImplemented
        if result is NotImplemented:
            return _in_jax(node, arrays)
        if avals is node.aval:
            return [np.asarray(x, dtype) for x, dtype in zip(result, dtypes, strict=False)]
        return np.asarray(result, dtypes[0])

    return run


def _while(node: Node, bodies: list[Routine], spent: Spent, *arrays: Any) -> list[Any]:
    test, step = bodies
    tested = node.params["cond_nconsts"]
    fixed = tested + node.params["body_nconsts"]
    carry = list(arrays[fixed:])
    while (going := test(spent, *arrays[:tested], *carry)[0]).any():
        spent[node] += test.own_seconds + step.own_seconds
        if spent[node] > _COMPILE_PROGRAM + test.compile_seconds + step.compile_seconds:
            return _compiled(node, [*arrays[:fixed], *carry])
        moved = step(spent, *arrays[tested:fixed], *carry)
        if not going.all():  # Under vmap, the test has the carry's leading axes.
            moved = [np.where(going.T, x.T, old.T).T for x, old in zip(moved, carry, strict=True)]
        carry = moved
    return carry


def _scan(node: Node, bodies: list[Routine], spent: Spent, *arrays: Any) -> list[Any]:
    (step,), length = bodies, node.params["length"]
    # A scan that has run often is likely to run several times as often again.
    if 4 * spent[node] + length * step.seconds > _COMPILE_PROGRAM + step.compile_seconds:
        return _compiled(node, arrays)
    spent[node] += length * step.seconds
    fixed, carried = graph.scan_counts(node)
    carry, sliced = arrays[fixed : fixed + carried], arrays[fixed + carried :]
    stacks = [np.empty(aval.shape, _held_type(aval)) for aval in node.aval[carried:]]
    for row in range(length)[:: -1 if node.params["reverse"] else 1]:
        results = step(spent, *arrays[:fixed], *carry, *(x[row, ...] for x in sliced))
        carry = tuple(results[:carried])
        for stack, result in zip(stacks, results[carried:], strict=True):
            stack[row] = result
    return [*carry, *stacks]


def _cond(node: Node, bodies: list[Routine], spent: Spent, index: Any, *arrays: Any) -> list[Any]:
    return bodies[min(max(int(index), 0), len(bodies) - 1)](spent, *arrays)


def _call(node: Node, bodies: list[Routine], spent: Spent, *arrays: Any) -> list[Any]:
    return bodies[0](spent, *arrays)


_CONTROL: dict[str, Callable[..., list[Any]]] = {
    "while": _while,
    "scan": _scan,
    "cond": _cond,
    "jit": _call,
    "pjit": _call,
    "custom_jvp_call": _call,
}


def _routines(node: Node) -> list[Routine]:
    return _bodies.get(node.signature, lambda: [Routine(*body) for body in graph.bodies(node)])


def _costs(node: Node) -> tuple[float, float, float]:
    """A node's part in a routine's `seconds`, `own_seconds` and `compile_seconds`."""
    if node.op in _CONTROL:
        bodies = _routines(node)
        turns = _TYPICAL_TURNS if node.op == "while" else node.params.get("length", 1)
        return (
            turns * max(body.seconds for body in bodies),
            0 if node.op == "scan" else turns * max(body.own_seconds for body in bodies),
            sum(body.compile_seconds for body in bodies),
        )
    if node.op in _VIEWS:
        return _OPERATION, _OPERATION, 0
    sizes = [x.size for x in (node, *node.inputs) if not isinstance(x.aval, tuple)]
    seconds = (_OPERATION if node.op in RULES else _UNKNOWN) + _ELEMENT * max(sizes, default=0)
    return seconds, seconds, _COMPILE_OPERATION


def _compiled(node: Node, arrays: Sequence[Any]) -> list[Any]:
    inputs = [declared(source, x) for source, x in zip(node.inputs, arrays, strict=True)]

    def build() -> Any:
        is_small = graph.largest_inner_size(node) < _THREADED
        return compiled(partial(graph.bind, node), inputs, one_thread=is_small)

    key = node.signature, tuple((x.shape, x.dtype) for x in node.inputs), settings()
    with jax.core.eval_context():
        return _held_results(node, _executables.get(key, build)(inputs))


def _in_jax(node: Node, arrays: Sequence[Any]) -> Any:
    inputs = [declared(source, x) for source, x in zip(node.inputs, arrays, strict=True)]
    with jax.core.eval_context():
        return _held_results(node, graph.bind(node, inputs))


def _held_results(node: Node, results: Any) -> Any:
    if isinstance(node.aval, tuple):
        return [held(item, x) for item, x in zip(graph.results(node), results, strict=True)]
    return held(node, results)


def _held_type(aval: Any) -> np.dtype | None:
    """None for the types that only JAX can hold, such as other generators' keys."""
    if is_threefry(aval.dtype):
        return np.dtype(np.uint64)
    return aval.dtype if isinstance(aval.dtype, np.dtype) else None


def _shows_rounding(node: Node) -> bool:
    """Whether an operation can tell a float32 from the float64 that it was rounded from."""
    return node.op in _STEPS or (node.op == "convert_element_type" and node.dtype.kind != "f")


def _exact(node: Node, arrays: Sequence[Any]) -> tuple[Any, ...]:
    pairs = zip(node.inputs, arrays, strict=True)
    return tuple(np.asarray(x, _held_type(source.aval)) for source, x in pairs)


def _wide(arrays: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(x.astype(np.float64) if x.dtype == np.float32 else x for x in arrays)
