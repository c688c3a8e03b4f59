"""The hard constraints in a log density, and how far a point is from meeting them.

A distance is zero where its constraint is met, and at least 1 elsewhere: 1 plus the gap for a
comparison, the sum for `and`, and the least for `or`. So a search can descend it where the density
itself is minus infinity all round. Constraints inside operations without a rule are not found.
"""

from __future__ import annotations

import enum
import math
import operator
from collections.abc import Generator, Sequence
from functools import reduce
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from gibbs_jax.analysis.operations import (
    RESHAPES,
    broadcast,
    moved,
    rearranged,
    recurse,
    steering,
    unbroadcast,
)
from gibbs_jax.analysis.signs import nonnegative, number, positive
from gibbs_jax.engine.folding import fold
from gibbs_jax.engine.graph import Node, call, trace


class Goal(enum.Enum):
    FINITE = enum.auto()
    POSITIVE = enum.auto()  # Of a condition: true.
    ZERO = enum.auto()  # Of a condition: false.


class Comparison(NamedTuple):
    """Two sides that the model compares outright in order to rule points out."""

    sides: Sequence[Node]
    relation: str  # "equal", "unequal", or "ordered" with the first side the greater


Distance = Node | None  # None where the goal is always met.
_Walk = Generator[list[tuple[Node, Goal]], list[Distance], Distance]
_MET = {
    Goal.FINITE: lambda x: abs(x) < math.inf,
    Goal.POSITIVE: lambda x: x > 0,
    Goal.ZERO: lambda x: x == 0,
}
_CARRY_INFINITY = frozenset({"add", "add_any", "integer_pow", "mul", "neg", "square", "sub"})
_COMPARISONS = frozenset({"eq", "ge", "gt", "le", "lt", "ne"})


class Constraints:
    """What makes one term finite.

    Attributes:
        distances: Arrays, each element of which is the distance of one constraint.
        comparisons: Those among the constraints that are written as such.
        intricate: Whether its conditions are more than comparisons that must all hold.
    """

    def __init__(self, log: Node) -> None:
        self.comparisons: list[Comparison] = []
        self.intricate = False
        whole = recurse(self._distance, (log, Goal.FINITE))
        self.distances = [x for x in _summands(whole) if x.variables]

    def _distance(self, asked: tuple[Node, Goal]) -> _Walk:
        node, goal = asked
        if node.known:
            return None if _MET[goal](fold(unbroadcast(node))).all() else _unmet(node, goal)
        if goal is Goal.FINITE and (node.dtype.kind != "f" or node.op == "variable"):
            return None
        if goal is Goal.POSITIVE and positive(node):
            return None
        if node.op == "select_n" and node.inputs[0].dtype == bool:
            condition, *branches = node.inputs
            for k, wanted in enumerate((Goal.POSITIVE, Goal.ZERO)):
                if (x := number(branches[k])) is not None and not _MET[goal](x):
                    return _all(node, (yield [(condition, wanted), (branches[1 - k], goal)]))
        if sources := moved(node):
            self.intricate |= node.dtype == bool and any(x.variables for x in steering(node))
            found = dict(zip(sources, (yield [(x, goal) for x in sources]), strict=True))
            if not any(found.values()):
                return None
            return rearranged(node, lambda x: found[x] or trace(lambda: jnp.zeros(x.shape)))
        if node.op == "convert_element_type" and node.dtype != bool:
            return (yield [(node.inputs[0], goal)])[0]
        if goal is Goal.FINITE:
            return (yield from self._to_finite(node))
        if node.dtype == bool:
            return (yield from self._to_truth(node, goal))
        if goal is Goal.POSITIVE and node.op == "mul" and all(map(nonnegative, node.inputs)):
            return _all(node, (yield [(x, goal) for x in node.inputs]))
        return call(_gap, _unmet(node, goal), node, 0)

    def _to_finite(self, node: Node) -> _Walk:
        if node.op in _CARRY_INFINITY or node.op == "div":
            sources = node.inputs[:1] if node.op == "div" else node.inputs
            return _all(node, (yield [(x, Goal.FINITE) for x in sources]))
        if node.op == "reduce_sum":
            (inner,) = yield [(node.inputs[0], Goal.FINITE)]
            return inner and call(jnp.sum, inner, tuple(node.params["axes"]))
        if node.op == "log" or (node.op == "sqrt" and not nonnegative(node.inputs[0])):
            return (yield [(node.inputs[0], Goal.POSITIVE)])[0]
        if node.op == "log1p" and not nonnegative(x := node.inputs[0]):
            of_site = x.op == "neg" and x.inputs[0].op == "variable" and positive(x.inputs[0])
            return None if of_site else (yield [(x + 1, Goal.POSITIVE)])[0]
        return None

    def _to_truth(self, node: Node, goal: Goal) -> _Walk:
        true = goal is Goal.POSITIVE
        if node.op == "not":
            return (yield [(node.inputs[0], Goal.ZERO if true else Goal.POSITIVE)])[0]
        if node.op in ("and", "or", "reduce_and", "reduce_or"):
            found = yield [(x, goal) for x in node.inputs]
            every, axes = node.op.endswith("and") == true, node.params.get("axes")
            if every:
                return (
                    found[0] and call(jnp.sum, found[0], tuple(axes)) if axes else _all(node, found)
                )
            if not all(found):
                return None
            self.intricate |= all(x.variables for x in node.inputs)
            return call(jnp.min, found[0], tuple(axes)) if axes else trace(jnp.minimum, *found)
        if node.op not in _COMPARISONS:
            self.intricate |= bool(node.variables)
            return _unmet(node, goal)
        equal = (node.op == "eq") == true
        relation = "ordered" if node.op not in ("eq", "ne") else "equal" if equal else "unequal"
        rising = (node.op in ("le", "lt")) == true
        self.comparisons.append(Comparison(node.inputs[:: -1 if rising else 1], relation))
        return call(_gap, _unmet(node, goal), *node.inputs)


def _unmet(node: Node, goal: Goal) -> Node:
    return trace(lambda x: (~_MET[goal](x)).astype(float), node)


def _gap(unmet: Array, left: Array, right: Array) -> Array:
    gap = jnp.abs(jnp.asarray(left, float) - jnp.asarray(right, float))
    return unmet * (1 + jnp.where(jnp.isfinite(gap), gap, 0))


def _all(node: Node, distances: Sequence[Distance]) -> Distance:
    found = [broadcast(x, node.shape) for x in distances if x is not None]
    return reduce(operator.add, found) if found else None


def _summands(distance: Distance) -> list[Node]:
    """The constraints one by one, so that each can be laid on the elements that break it."""
    found: dict[Node, None] = {}
    todo = [] if distance is None else [distance]
    while todo:
        node = todo.pop()
        if node.op in RESHAPES | {"add", "reduce_sum"}:
            todo += node.inputs
        else:
            found[node] = None
    return list(found)
