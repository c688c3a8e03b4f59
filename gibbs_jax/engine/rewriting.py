"""Evaluating a graph with another rule for its operations, inside its loops and branches too."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gibbs_jax.engine import graph
from gibbs_jax.engine.graph import CALLBACKS, Node

Body = tuple[list[Node], list[Node]]
Evaluate = Callable[[Any, dict[Node, Any]], Any]


def rewritten(function: Callable[..., Any], evaluate: Evaluate) -> Callable[..., Any]:
    """`function` of pytrees of arrays, traced into a graph and computed by `evaluate`."""

    def run(*arguments: Any) -> Any:
        inputs = jax.tree.map(graph.variable, arguments)
        effects: list[Node] = []
        outputs = graph.trace(function, *inputs, effects=effects)
        return evaluate((effects, outputs), graph.paired(inputs, arguments))[1]

    return run


def can_open(node: Node) -> bool:
    """Whether a node is a loop or branch that its bodies describe in full."""
    if node.op not in ("while", "scan", "cond") or node.params.get("branches_platforms"):
        return False
    return not graph.contains(node, CALLBACKS - {"pure_callback"})


def while_parts(
    node: Node, arrays: Sequence[Any], evaluate: Evaluate, bodies: Sequence[Body] = ()
) -> tuple[Callable[..., Any], Callable[..., Any], list[Any], list[Any]]:
    """A while loop's test and step, as functions of `(fixed, carry)`, and those two lists."""
    test, step = bodies or graph.bodies(node)
    tested = node.params["cond_nconsts"]
    count = tested + node.params["body_nconsts"]
    return (
        lambda fixed, carry: called(test, evaluate, *fixed[:tested], *carry)[0],
        lambda fixed, carry: called(step, evaluate, *fixed[tested:], *carry),
        list(arrays[:count]),
        list(arrays[count:]),
    )


def opened(
    node: Node, arrays: Sequence[Any], evaluate: Evaluate, bodies: Sequence[Body] = ()
) -> list[Any]:
    """Run a loop or a branch, with its own or the given `bodies` computed by `evaluate`."""
    bodies = bodies or graph.bodies(node)
    if node.op == "while":
        test, turn, others, start = while_parts(node, arrays, evaluate, bodies)

        def masked(carry: list[Any]) -> list[Any]:  # Under vmap, the test has leading axes.
            going = test(others, carry)
            moved = turn(others, carry)
            return where(going, moved, carry) if jnp.ndim(going) else moved

        return lax.while_loop(lambda carry: jnp.any(test(others, carry)), masked, start)
    if node.op == "cond":
        branches = [partial(called, body, evaluate) for body in bodies]
        return lax.switch(arrays[0], branches, *arrays[1:])
    fixed, carried = graph.scan_counts(node)

    def step(carry: list[Any], row: list[Any]) -> tuple[list[Any], list[Any]]:
        results = called(bodies[0], evaluate, *arrays[:fixed], *carry, *row)
        return results[:carried], results[carried:]

    options = {name: node.params[name] for name in ("length", "reverse", "unroll")}
    start, rows = list(arrays[fixed : fixed + carried]), list(arrays[fixed + carried :])
    carry, stacks = lax.scan(step, start, rows, **options)
    return [*carry, *stacks]


def where(going: Any, moved: list[Any], carry: list[Any]) -> list[Any]:
    """`moved` where `going`, whose axes lead those of every array, and elsewhere `carry`."""
    masks = (lax.broadcast_in_dim(going, jnp.shape(x), range(jnp.ndim(going))) for x in carry)
    return [*map(lax.select, masks, moved, carry)]


def called(body: Body, evaluate: Evaluate, *arrays: Any) -> list[Any]:
    inputs, outputs = body
    return evaluate(outputs, dict(zip(inputs, arrays, strict=True)))


def self_contained(nodes: Any) -> Any:
    """The same values, in operations that have the derivatives that the proofs take them to have,
    and that give the same results on any thread."""
    done: dict[Node, Any] = {}

    def rule(node: Node) -> Node:
        whole = node.inputs[0] if node.op == "item" else node
        if isinstance(node.aval, tuple) or not _needs_care(whole):
            return node
        if whole not in done:
            done[whole] = graph.trace(partial(_with_care, whole), whole.inputs)
        return done[whole] if whole is node else done[whole][node.params["index"]]

    return graph.replace(nodes, {}, rule)


def _needs_care(node: Node) -> bool:
    if node.op == "gather":  # JAX clamps an index out of range, but drops it from the gradient.
        return node.params["mode"].name == "PROMISE_IN_BOUNDS" and bool(node.inputs[1].variables)
    if node.op == "custom_jvp_call":
        return graph.contains(node, CALLBACKS) or not _is_smooth(node)
    inner = ("custom_jvp_call", "custom_vjp_call", "gather", "pure_callback")
    return node.op == "pure_callback" or (can_open(node) and graph.contains(node, inner))


def _with_care(node: Node, arrays: Sequence[Any]) -> Any:
    def evaluate(outputs: Any, env: dict[Node, Any]) -> Any:
        return graph.evaluate(self_contained(outputs), env)

    if node.op == "gather":
        return graph.bind(node, arrays, mode=lax.GatherScatterMode.CLIP)
    if node.op == "pure_callback":
        return _called_back(node, arrays)
    if node.op == "custom_jvp_call":
        return called(graph.bodies(node)[0], evaluate, *arrays)
    return opened(node, arrays, evaluate)


def _is_smooth(node: Node) -> bool:
    """Whether a derivative rule of the user's can be applied twice, outside the trace it is of."""
    floats = [x for x in node.inputs if x.variables and jnp.issubdtype(x.dtype, jnp.floating)]

    def total(step: jax.Array, arrays: list[jax.Array]) -> jax.Array:
        pairs = zip(node.inputs, arrays, strict=True)
        moved = [x + step.astype(x.dtype) if source in floats else x for source, x in pairs]
        return sum((x.astype(float).sum() for x in graph.bind(node, moved)), step)

    try:
        inputs = [*map(graph.variable, node.inputs)]
        slopes = graph.trace(jax.value_and_grad(jax.grad(total)), 0.0, inputs)
    except Exception:  # The rule is the user's code, and the function can do without it.
        return False
    return graph.is_concrete(slopes)


def _called_back(node: Node, arrays: Sequence[Any]) -> list[Any]:
    """A callback runs on a thread where JAX rounds 64-bit arrays, so those pass as 32-bit words."""
    types = tuple(np.dtype(x.dtype) for x in node.inputs)
    pairs = zip(types, arrays, strict=True)
    words = [lax.bitcast_convert_type(x, np.uint32) if _is_long(t) else x for t, x in pairs]
    avals = [
        x.update(shape=(*x.shape, 2), dtype=np.dtype("u4")) if _is_long(x.dtype) else x
        for x in node.aval
    ]
    if not any(_is_long(x.dtype) for x in (*node.inputs, *node.aval)):
        return graph.bind(node, arrays)
    callback = _InWords(node.params["callback"], types, tuple(x.dtype for x in node.aval))
    results = graph.bind(node, words, callback=callback, result_avals=tuple(avals))
    pairs = zip(callback.results, results, strict=True)
    return [lax.bitcast_convert_type(x, t) if _is_long(t) else x for t, x in pairs]


def _is_long(dtype: Any) -> bool:
    return dtype in (np.float64, np.int64, np.uint64)


@dataclass(frozen=True)
class _InWords:
    callback: Callable[..., Any]
    arguments: tuple[np.dtype, ...]
    results: tuple[np.dtype, ...]

    def __call__(self, *words: Any) -> list[Any]:
        pairs = zip(self.arguments, words, strict=True)
        given = [np.array(x, order="C").view(t)[..., 0] if _is_long(t) else x for t, x in pairs]
        with jax.enable_x64(True):
            found = zip(self.results, self.callback(*jax.device_put(given)), strict=True)
            return [np.array(x, t)[..., None].view("u4") if _is_long(t) else x for t, x in found]
