"""Logs and powers, pushed down to the sites that they act on.

However a model spells a precision, `1 / sqrt(tau)[group]` to the power -2 becomes `tau[group]`,
and its log becomes `log(tau)[group] / 2`. A log density is then visibly linear in statistics such
as `tau` and `log(tau)`, and loses nothing where a site underflows.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
from jax import lax

from gibbs_jax.derive.analysis.operations import (
    RESHAPES,
    broadcast,
    moved,
    rearranged,
    reshape,
    unbroadcast,
)
from gibbs_jax.derive.analysis.signs import nonnegative, number, positive
from gibbs_jax.engine.graph import Node, atom, evaluate, replace, trace
from gibbs_jax.steps import links

_ROOTS = {"sqrt": 0.5, "rsqrt": -0.5, "square": 2.0}
_NUMBER_ROUNDING = 8  # Exponents within this many units in the last place of a half are that half.


@dataclass(frozen=True)
class Exponent:
    """A number times whole powers of scalar nodes, so that `-1 / r` times `-r` is seen to be 1."""

    number: float
    factors: dict[Node, int] = field(default_factory=dict)

    @classmethod
    def of(cls, node: Node) -> Exponent | None:
        """None where the exponent differs between elements."""
        node = unbroadcast(node)
        if (value := number(node)) is not None:
            return cls(value)
        if node.size > 1:
            return None
        if node.op not in RESHAPES | {"div", "integer_pow", "mul", "neg"} or node.dtype.kind != "f":
            return cls(1.0, {node: 1})
        first, *rest = (cls.of(source) for source in node.inputs)
        assert first is not None
        if node.op == "integer_pow":
            return first ** node.params["y"]
        if rest and rest[0] is not None:
            return first * rest[0] ** (1 if node.op == "mul" else -1)
        return first * cls(-1.0 if node.op == "neg" else 1.0)

    def __mul__(self, other: Exponent) -> Exponent:
        factors = Counter(self.factors)
        factors.update(other.factors)
        value = self.number * other.number
        half = round(2 * value) / 2 if math.isfinite(value) else value
        if math.isclose(value, half, rel_tol=_NUMBER_ROUNDING * float(jnp.finfo(_real()).eps)):
            value = half
        return Exponent(value, {node: k for node, k in factors.items() if k})

    def __pow__(self, k: int) -> Exponent:
        return Exponent(self.number**k, {node: j * k for node, j in self.factors.items()})

    @property
    def whole(self) -> bool:
        return not self.factors and float(self.number).is_integer()

    def value(self, env: Mapping[Node, Any]) -> Any:
        factors = (evaluate(x, env).reshape(()).astype(float) ** k for x, k in self.factors.items())
        return math.prod(factors, start=float(self.number))

    def times(self, node: Node) -> Node:
        for factor, k in self.factors.items():
            node = node * trace(lambda x, k=k: x.reshape(()).astype(float) ** k, factor)
        return node if self.number == 1 else node * self.number


def tidy(nodes: Any) -> Any:
    """The same values, with every log and power of a site in its canonical form."""
    return replace(nodes, {}, _tidied)


def as_power(node: Node) -> tuple[Node, Exponent] | None:
    """The base and exponent, if the node is a power with one exponent for all elements."""
    if node.op in _ROOTS:
        return node.inputs[0], Exponent(_ROOTS[node.op])
    if node.op == "integer_pow":
        return node.inputs[0], Exponent(node.params["y"])
    if node.op == "pow" and node.inputs[0].shape == node.shape:
        exponent = Exponent.of(node.inputs[1])
        return None if exponent is None else (node.inputs[0], exponent)
    return None


def power(node: Node, exponent: Exponent | float) -> Node:
    exponent = exponent if isinstance(exponent, Exponent) else Exponent(exponent)
    if exponent == Exponent(1):
        return node
    if not _has_positive_site(node):
        return _raised(node, exponent)

    def rule(x: Node, again: Callable[[Node], Node]) -> Node:
        if not _has_positive_site(x):
            return _raised(x, exponent)
        if moved(x) and (x.op != "select_n" or nonnegative(x)):
            return rearranged(x, again)
        if (inner := as_power(x)) and (nonnegative(inner[0]) or (inner[1].whole and exponent.whole)):
            return power(inner[0], inner[1] * exponent)
        if x.op in ("mul", "div") and (exponent.whole or _splits(x)):
            a, b = map(again, x.inputs)
            return a * b if x.op == "mul" else a / b
        return _raised(x, exponent)

    return _pushed(rule, node)


def log(node: Node) -> Node:
    def rule(x: Node, again: Callable[[Node], Node]) -> Node:
        if not x.variables:
            return trace(jnp.log, x)
        if moved(x):
            return rearranged(x, again)
        if x.op == "exp":
            return x.inputs[0]
        if x.op in _LINKS:
            return _LINKS[x.op](x.inputs[0])
        if (inner := as_power(x)) and nonnegative(inner[0]):
            return inner[1].times(again(inner[0]))
        if x.op in ("mul", "div") and _splits(x):
            a, b = map(again, x.inputs)
            return a + b if x.op == "mul" else a - b
        if x.op == "sub" and number(x.inputs[0]) == 1:
            return broadcast(log1m(x.inputs[1]), x.shape)
        return trace(jnp.log, x)

    return _pushed(rule, node)


def log1m(node: Node) -> Node:
    """log(1 - node)."""

    def rule(x: Node, again: Callable[[Node], Node]) -> Node:
        if x.variables and moved(x):
            return rearranged(x, again)
        if x.op in _LINKS:
            return _LINKS[x.op](-x.inputs[0])
        if x.op == "sub" and number(x.inputs[0]) == 1:
            return broadcast(log(x.inputs[1]), x.shape)
        return trace(lambda p: jnp.log1p(-p), x)

    return _pushed(rule, node)


def softplus(node: Node) -> Node:
    return atom("softplus", links.softplus, node)


def log_ndtr(node: Node) -> Node:
    return atom("log_ndtr", links.log_ndtr, node)


def split_scalar(node: Node, fixed: frozenset[Node] = frozenset()) -> tuple[Node | None, Node]:
    """Write a product as a latent scalar, free of the variables `fixed`, times the rest."""
    if not node.variables or node.dtype.kind != "f":
        return None, node
    if node.size == 1 and not node.variables & fixed:
        return reshape(node, ()), trace(lambda: jnp.ones(node.shape))
    if node.op == "mul" and node.inputs[0] is not node.inputs[1]:
        (s, a), (t, b) = (split_scalar(source, fixed) for source in node.inputs)
        if s is not None or t is not None:
            return (s * t if s and t else s or t), a * b
    elif moved(node) == node.inputs[:1] != ():
        scalar, rest = split_scalar(node.inputs[0], fixed)
        if scalar is not None:
            return scalar, rearranged(node, lambda _: rest)
    return None, node


def summands(node: Node) -> list[Node]:
    """Arrays whose elements add up to the sum of the node's, split as finely as is easy."""
    parts, todo = [], [(node, 1.0)]
    while todo and len(parts) + len(todo) < 4096:  # A shared sum could unfold exponentially.
        x, factor = todo.pop()
        if not x.variables:
            continue
        numbers = [number(source) for source in x.inputs] if x.op in ("mul", "div") else []
        if x.op in RESHAPES | {"add", "neg", "reduce_sum", "sub"}:
            for place, source in enumerate(x.inputs):
                copies = 1 if x.op == "reduce_sum" else x.size / max(source.size, 1)
                flipped = x.op == "neg" or (x.op == "sub" and place == 1)
                todo.append((source, factor * copies * (-1 if flipped else 1)))
        elif numbers and numbers[1] and x.inputs[0].size == x.size:
            todo.append((x.inputs[0], factor * numbers[1] ** (1 if x.op == "mul" else -1)))
        elif x.op == "mul" and numbers[0] and x.inputs[1].size == x.size:
            todo.append((x.inputs[1], factor * numbers[0]))
        else:
            parts.append((x, factor))
    return [node] if todo else [x if factor == 1 else x * factor for x, factor in parts]


_LINKS: dict[str, Callable[[Node], Node]] = {"logistic": lambda x: -softplus(-x), "ndtr": log_ndtr}


def _real() -> Any:
    return jnp.result_type(float)


def _splits(product: Node) -> bool:
    """Whether a root or log may be taken of each factor: two negative ones would forbid it."""
    return any(map(positive, product.inputs)) or all(map(nonnegative, product.inputs))


def _has_positive_site(node: Node) -> bool:
    return node.dtype.kind == "f" and any(map(positive, node.variables))


def _pushed(rule: Callable[[Node, Callable[[Node], Node]], Node], node: Node) -> Node:
    done: dict[Node, Node] = {}

    def again(x: Node) -> Node:
        if x not in done:
            done[x] = rule(x, again)
        return done[x]

    return again(node)


def _raised(node: Node, exponent: Exponent) -> Node:
    if exponent.factors:
        return trace(jnp.power, node, exponent.times(trace(lambda: jnp.ones(()))))
    k = exponent.number
    if exponent.whole:
        return trace(lambda x: lax.integer_pow(x, int(k)), node)
    return trace({0.5: lax.sqrt, -0.5: lax.rsqrt}.get(k, lambda x: x**k), node)


def _tidied(node: Node) -> Node:
    if node.op == "item" and node.inputs[0].op in ("split", "unstack"):
        return _as_slice(node.inputs[0], node.params["index"], node.shape)
    if not node.variables or isinstance(node.aval, tuple) or node.dtype != _real():
        return node
    first = node.inputs[0] if node.inputs else node
    if node.op == "convert_element_type" and first.dtype == node.dtype:
        return first
    if node.op == "log":
        return log(first)
    if node.op == "log1p" and first.op == "neg":
        return log1m(first.inputs[0])
    if node.op == "mul" and first is node.inputs[1]:
        return power(first, 2)
    if node.op == "div" and _has_positive_site(node.inputs[1]):
        inverse = power(node.inputs[1], -1)
        return broadcast(inverse, node.shape) if number(first) == 1 else first * inverse
    inner = as_power(node)
    return power(*inner) if inner else node


def _as_slice(node: Node, index: int, shape: tuple[int, ...]) -> Node:
    axis, sizes = node.params["axis"], node.params.get("sizes", [1] * len(node.aval))
    start = int(sum(sizes[:index]))
    stop = start + int(sizes[index])
    return reshape(trace(lambda x: lax.slice_in_dim(x, start, stop, 1, axis), *node.inputs), shape)
