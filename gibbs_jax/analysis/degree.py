"""Proofs that a value is affine or quadratic in a set of nodes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from gibbs_jax.analysis.operations import moved, steering
from gibbs_jax.engine.graph import Node, ancestors, scan_body


class Degree(NamedTuple):
    """An upper bound on the polynomial degree, and the variables in the leading coefficients."""

    order: float
    coefficients: frozenset[Node] = frozenset()


OTHER = Degree(math.inf)
_SUMS = frozenset({"add", "add_any", "cumsum", "neg", "reduce_sum", "sub"})
_PRODUCTS = frozenset({"conv_general_dilated", "dot_general", "mul"})


def degrees(outputs: Sequence[Node], unknowns: Iterable[Node]) -> list[Degree]:
    """The degree of each output in all the `unknowns` jointly, which need not be variables."""
    return _degrees(outputs, dict.fromkeys(unknowns, Degree(1)))


def affine_inputs(outputs: Sequence[Node], variables: Sequence[Node]) -> list[Node]:
    """The largest affine expressions, through which alone the outputs depend on the variables."""
    nodes = ancestors(outputs, is_leaf=lambda node: node.variables.isdisjoint(variables))
    found = dict(zip(nodes, degrees(nodes, variables), strict=True))
    ends = [*outputs, *(x for node in nodes if found[node].order > 1 for x in node.inputs)]
    return [node for node in dict.fromkeys(ends) if found[node].order == 1]


def _degrees(outputs: Sequence[Node], given: Mapping[Node, Degree]) -> list[Degree]:
    found = dict(given)
    variables = frozenset().union(*(node.variables for node in given))

    def is_free(node: Node) -> bool:
        return variables.isdisjoint(node.variables)

    for node in ancestors(outputs, stop=given, is_leaf=is_free):
        if node not in found:
            inputs = [] if is_free(node) else [found[source] for source in node.inputs]
            constant = not any(degree.order for degree in inputs)
            found[node] = Degree(0, node.variables) if constant else _rule(node, inputs, found)
    return [found[node] for node in outputs]


def _rule(node: Node, inputs: list[Degree], found: Mapping[Node, Degree]) -> Degree:
    op = node.op
    if op == "item":
        return inputs[0]
    if op == "scan":
        return _of_scan(node, inputs)
    if op == "custom_linear_solve":
        matrix = sum(node.params["const_lengths"])
        return _linear(inputs[matrix:], inputs[:matrix])
    if isinstance(node.aval, tuple) or node.dtype.kind != "f":
        return OTHER
    if moved(node):
        return _linear([found[x] for x in moved(node)], [found[x] for x in steering(node)])
    if op in _SUMS or op == "convert_element_type":
        return _linear(inputs, [])
    if op in _PRODUCTS:
        a, b = inputs
        return Degree(a.order + b.order, a.coefficients | b.coefficients)
    if op == "div":
        return _linear(inputs[:1], inputs[1:])
    if op == "triangular_solve":
        return _linear(inputs[1:], inputs[:1])
    if op in ("scatter-add", "scatter_add"):
        return _linear(inputs[::2], inputs[1:2])
    if op == "square" or (op == "integer_pow" and node.params["y"] > 0):
        return Degree(inputs[0].order * node.params.get("y", 2), inputs[0].coefficients)
    return OTHER


def _linear(arguments: Sequence[Degree], fixed: Sequence[Degree]) -> Degree:
    """The degree of a linear map of `arguments` that is chosen by `fixed`."""
    if any(degree.order for degree in fixed):
        return OTHER
    order = max(degree.order for degree in arguments)
    leading = [degree for degree in arguments if degree.order == order]
    return Degree(order, frozenset().union(*(d.coefficients for d in [*leading, *fixed])))


def _of_scan(node: Node, inputs: list[Degree]) -> Degree:
    """Affine if the body is affine in its whole carry and in the inputs that vary."""
    (fixed, carry, slices), outputs = scan_body(node)
    pairs = list(zip([*fixed, *carry, *slices], inputs, strict=True))
    varying = [x for x, d in pairs if d.order or (x in carry and x.dtype.kind == "f")]
    body = degrees([*outputs[0], *outputs[1]], varying)
    if any(degree.order > 1 for degree in [*body, *inputs]):
        return OTHER
    return Degree(1, frozenset().union(*(degree.coefficients for degree in inputs)))
