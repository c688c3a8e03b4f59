"""Computing the data-only parts of a graph in NumPy, which needs no compilation.

Outside loops, floats are carried in float64 between operations whatever their declared type, and
so are the results that are kept for later work on the data.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from gibbs_jax.engine.graph import Node, ancestors, call, has_value, paired, trace, variable
from gibbs_jax.engine.interpreter import declared, held, operation
from gibbs_jax.engine.state import is_key


def fold(outputs: Any, env: Mapping[Node, Any] | None = None, keep_wide: bool = False) -> Any:
    """The NumPy values of a pytree of nodes, given NumPy values for their variables.

    With `keep_wide`, float32 results are returned as they were computed, in float64.
    """
    values = {node: held(node, x) if is_key(x) else x for node, x in (env or {}).items()}
    wanted = set(jax.tree.leaves(outputs))
    order = ancestors(outputs, stop=values, is_leaf=has_value)
    todo = [node for node in order if node not in values]
    uses = Counter(source for node in todo if node.value is None for source in node.inputs)
    with np.errstate(all="ignore"):
        for node in todo:
            if node.value is not None:
                values[node] = held(node, node.value) if node.unrounded is None else node.unrounded
                continue
            if node.op == "variable":
                raise KeyError(f"No value was given for {node}.")
            values[node] = apply(node, [values[source] for source in node.inputs])
            uses.subtract(node.inputs)
            for source in node.inputs:
                if not uses[source] and source not in wanted:
                    values.pop(source, None)
        found = {node: declared(node, values[node]) for node in wanted}
    for node, value in found.items():
        if node.known and not node.literal and node.value is None and not is_expansion(node):
            node.value = value
            node.unrounded = values[node] if node.dtype == np.float32 else None
    return jax.tree.map((values if keep_wide else found).__getitem__, outputs)


def in_numpy(function: Callable[..., Any], *arguments: Any) -> Any:
    """A JAX function of pytrees of NumPy arrays, for work that would not repay its compilation."""
    inputs = jax.tree.map(variable, arguments)
    return fold(trace(function, *inputs), paired(inputs, arguments))


def is_expansion(node: Node) -> bool:
    """Whether a node is cheaper to make where it is used than to store."""
    return node.op == "iota" or (node.op == "broadcast_in_dim" and node.size > node.inputs[0].size)


def apply(node: Node, arrays: Sequence[Any]) -> Any:
    """Run a node's own operation on NumPy arrays."""
    if node.primitive is None and "function" in node.params:
        # An atom has no rule, but its primitives do. JAX would compile each of them.
        env = {variable(source): x for source, x in zip(node.inputs, arrays, strict=True)}
        return fold(call(node.params["function"], *env), env, keep_wide=True)
    return operation(node, widen=True)(defaultdict(float), *arrays)
