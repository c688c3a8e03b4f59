"""The proof that JAX can differentiate a value."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from gibbs_jax.engine.graph import Node, ancestors, contains

NO_GRADIENT = "without a gradient"  # The name for an opaque operation that has none.
_OPS = frozenset({NO_GRADIENT, "while", "pure_callback", "io_callback", "betainc", "eig", "schur"})


def is_differentiable(
    outputs: Sequence[Node], variables: Collection[Node], loops: bool = False
) -> bool:
    """With `loops`, a while loop such as an ODE solver's is taken to be no obstacle."""
    barred = _OPS - {"while"} if loops else _OPS
    for node in ancestors(outputs, is_leaf=lambda x: x.variables.isdisjoint(variables)):
        if node.variables.isdisjoint(variables):
            continue
        shapes = node.inputs[:2] if node.op == "regularized_incomplete_beta" else ()
        if contains(node, barred) or any(not x.variables.isdisjoint(variables) for x in shapes):
            return False
    return True
