"""Refusing a hand-written sweep whose data are empty or not finite."""

from typing import Any

import jax
import numpy as np

from gibbs_jax.engine import graph
from gibbs_jax.engine.graph import Node
from gibbs_jax.engine.state import is_float

# Operations whose result is not finite wherever an input is not.
_SPREADING = frozenset(
    {"add", "sub", "mul", "neg", "abs", "square", "sqrt", "log", "log1p", "reduce_sum"}
    | {"dot_general", "broadcast_in_dim", "reshape", "squeeze", "transpose"}
)


def check_data(state: Any) -> None:
    """Refuse data that are empty or not finite, if the graph of a sweep sums over all of them.

    An infinite bound, or a NaN that the sweep masks, does not reach a sum in that way.
    """
    origins: dict[Node, Node] = {}
    outputs = set(jax.tree.leaves(state))
    for node in graph.ancestors(state):
        if node.op == "constant" and node.known and node.shape:
            if not node.size or (is_float(node) and not np.isfinite(node.value).all()):
                origins[node] = node
        elif origins and (sources := [n for n in _spreading_inputs(node) if n in origins]):
            origin = origins[node] = origins[sources[0]]
            if not node.shape or (node in outputs and origin.size):
                raise ValueError(_bad_data(np.asarray(origin.value)))


def _spreading_inputs(node: Node) -> tuple[Node, ...]:
    if node.op in _SPREADING or (node.op == "integer_pow" and node.params["y"] > 0):
        return node.inputs
    keeps_first = node.op == "div" or (node.op == "convert_element_type" and is_float(node))
    return node.inputs[:1] if keeps_first else ()


def _bad_data(array: np.ndarray) -> str:
    if not array.size:
        return (
            f"The sweep's data are empty: it sums over an array of shape {array.shape}. "
            "Give it at least one observation."
        )
    where = np.argwhere(~np.isfinite(array))[0]
    return (
        f"The sweep's data are not finite: element {where.tolist()} of an array of shape "
        f"{array.shape} is {array[tuple(where)]}. Correct it, or drop that observation."
    )
