"""Evaluating a graph with another rule for its operations, inside its loops and branches too."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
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
        env = dict(zip(jax.tree.leaves(inputs), jax.tree.leaves(arguments), strict=True))
        return evaluate((effects, outputs), env)[1]

    return run


def can_open(node: Node) -> bool:
    """Whether a node is a loop or branch that its bodies describe in full."""
    if node.op not in ("while", "scan", "cond") or node.params.get("branches_platforms"):
        return False
    return not graph.contains(node, CALLBACKS)


def while_parts(
    node: Node, arrays: Sequence[Any], evaluate: Evaluate
) -> tuple[Callable[..., Any], Callable[..., Any], list[Any], list[Any]]:
    """A while loop's test and step, as functions of `(fixed, carry)`, and those two lists."""
    test, step = graph.bodies(node)
    tested = node.params["cond_nconsts"]
    count = tested + node.params["body_nconsts"]
    return (
        lambda fixed, carry: called(test, evaluate, *fixed[:tested], *carry)[0],
        lambda fixed, carry: called(step, evaluate, *fixed[tested:], *carry),
        list(arrays[:count]),
        list(arrays[count:]),
    )


def opened(node: Node, arrays: Sequence[Any], evaluate: Evaluate) -> list[Any]:
    """Run a loop or a branch, with its bodies computed by `evaluate`."""
    if node.op == "while":
        test, turn, others, start = while_parts(node, arrays, evaluate)

        def masked(carry: list[Any]) -> list[Any]:  # Under vmap, the test has leading axes.
            going = test(others, carry)
            moved = turn(others, carry)
            return where(going, moved, carry) if jnp.ndim(going) else moved

        return lax.while_loop(lambda carry: jnp.any(test(others, carry)), masked, start)
    bodies = graph.bodies(node)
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
