"""Proofs that a value is concave in a set of variables, so that it has no second mode."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from gibbs_jax.analysis.degree import degrees
from gibbs_jax.analysis.operations import moved, steering
from gibbs_jax.analysis.signs import nonnegative
from gibbs_jax.engine.folding import fold
from gibbs_jax.engine.graph import Node, ancestors

# What each element of a node may do. An affine one does neither, and an unknown one both.
Bends = frozenset[int]
UP, DOWN = frozenset({1}), frozenset({-1})
_OF_AFFINE = {"abs": UP, "exp": UP, "softplus": UP, "square": UP, "log_ndtr": DOWN}


def are_concave(outputs: Sequence[Node], variables: Collection[Node]) -> bool:
    """Whether every element of every output is concave in the variables jointly."""
    order = ancestors(outputs, is_leaf=lambda node: node.variables.isdisjoint(variables))
    bends: dict[Node, Bends] = {}
    for node, degree in zip(order, degrees(order, variables), strict=True):
        bends[node] = frozenset() if degree.order <= 1 else _rule(node, bends, variables)
    return all(bends[node] <= DOWN for node in outputs)


def _rule(node: Node, bends: dict[Node, Bends], variables: Collection[Node]) -> Bends:
    op, inputs = node.op, [bends[source] for source in node.inputs]
    op = "square" if op == "integer_pow" and node.params["y"] == 2 else op
    if op in _OF_AFFINE and not inputs[0]:
        return _OF_AFFINE[op]
    if op in ("add", "add_any", "reduce_sum"):
        return frozenset().union(*inputs)
    if op in ("neg", "sub"):
        return frozenset().union(*inputs[:-1], _flipped(inputs[-1]))
    if op == "mul":
        for own, weight in zip(inputs, node.inputs[::-1], strict=True):
            if weight.variables.isdisjoint(variables) and nonnegative(weight):
                return own
            if weight.known and (fold(weight) <= 0).all():
                return _flipped(own)
    elif moved(node) and not any(source.variables for source in steering(node)):
        return frozenset().union(*(bends[source] for source in moved(node)))
    return UP | DOWN


def _flipped(bends: Bends) -> Bends:
    return frozenset(-bend for bend in bends)
