"""Chosen elements of a value, computed from just the elements that they need.

The choice is pushed down through elementwise operations and known rearrangements. So the work is
laid out as the choice is, however the model spelled it: gathers that undo each other vanish, and
what does not vary along an axis has length 1 there. On the way, whatever the data decide is folded.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gibbs_jax.analysis import algebra
from gibbs_jax.analysis.operations import (
    ELEMENTWISE,
    broadcast,
    moved,
    rearranged,
    recurse,
    steering,
)
from gibbs_jax.analysis.signs import is_sure, number
from gibbs_jax.engine import graph
from gibbs_jax.engine.folding import fold
from gibbs_jax.engine.graph import Node, call

Choice = tuple[Node, Node]  # A value, and the constant that holds flat positions in it.
_REDUCTIONS: dict[str, Callable] = {"reduce_sum": jnp.sum, "reduce_max": jnp.max}
_REPEATED = 1.5  # Up to so many picks for each element, computing some twice beats a gather.


class Picker:
    """Equal choices from one node give one node, so the picks of one picker share their work."""

    def __init__(self) -> None:
        self._constants: dict[tuple, Node] = {}
        self._found: dict[Choice, Node] = {}
        self._sources = cache(_sources)

    def __call__(self, node: Node, positions: np.ndarray) -> Node:
        """`node.ravel()[positions]`, or a node of as many axes that broadcasts to it."""
        return recurse(self._rule, (node, self.constant(positions)))  # type: ignore[arg-type]

    def constant(self, array: np.ndarray) -> Node:
        """The array, with length 1 along each axis on which it only repeats."""
        array = np.asarray(array, jax.dtypes.canonicalize_dtype(array.dtype))
        for axis in range(array.ndim):
            first = array[(slice(None),) * axis + (slice(1),)]
            array = first if np.all(array == first) else array
        key = array.shape, array.dtype, array.tobytes()
        if key not in self._constants:
            self._constants[key] = graph.constant(np.array(array))
        return self._constants[key]

    def _rule(self, choice: Choice) -> Generator[Sequence[Choice], list[Node], Node]:
        if choice not in self._found:
            self._found[choice] = yield from self._picked(choice[0], fold(choice[1]))
        return self._found[choice]

    def _picked(self, node: Node, at: np.ndarray) -> Generator[Sequence[Choice], list[Node], Node]:
        if node.known:
            return self.constant(_at(fold(node), at))
        if moved(node) and all(source.known for source in steering(node)):
            places, first = _at(self._sources(node), at), 0
            for source in dict.fromkeys(moved(node)):
                if first <= places.min() and places.max() < first + source.size:
                    return (yield [(source, self.constant(places - first))])[0]
                first += source.size
        if at.size > _REPEATED * node.size or _is_log_of_site(node):
            return _taken(node, at)
        if node.op in ELEMENTWISE:
            grids = (np.arange(x.size).reshape(x.shape) for x in node.inputs)
            picks = [self.constant(_at(np.broadcast_to(x, node.shape), at)) for x in grids]
            inputs = yield list(zip(node.inputs, picks, strict=True))
            return self._simplified(node, inputs)
        if node.op in _REDUCTIONS and node.dtype.kind == "f" and _is_short(node):
            (source,), axes = node.inputs, node.params["axes"]
            ids = np.moveaxis(np.arange(source.size).reshape(source.shape), axes, range(len(axes)))
            (inner,) = yield [(source, self.constant(ids.reshape(-1, node.size)[:, at]))]
            inner = broadcast(inner, (source.size // node.size, *inner.shape[1:]))
            return call(_REDUCTIONS[node.op], inner, 0)
        if _is_design_times_vector(node):
            rows = graph.constant(fold(node.inputs[0])[at.ravel()])
            product = graph.with_inputs(
                node, [rows, node.inputs[1]], node.aval.update(shape=(at.size,))
            )
            return call(jnp.reshape, product, at.shape)
        return _taken(node, at)

    def _simplified(self, like: Node, inputs: Sequence[Node]) -> Node:
        """The operation of `like` on other inputs. Nothing times an infinity counts as nothing."""
        shape = np.broadcast_shapes(*(x.shape for x in inputs))
        aval = like.aval.update(shape=shape, weak_type=False)
        node = graph.with_inputs(like, [broadcast(x, shape) for x in inputs], aval)
        if node.known:
            return self.constant(fold(node))
        if node.dtype == bool and is_sure(node):
            return self.constant(np.ones([1] * node.ndim, bool))
        op, numbers = like.op, [number(x) for x in inputs]
        if op == "select_n":
            return self._selected(node, *inputs)
        if node.dtype.kind != "f":
            return node
        if op in ("add", "mul"):
            neutral, absorbing = (0, -np.inf) if op == "add" else (1, 0)
            if absorbing in numbers:
                return inputs[numbers.index(absorbing)]
            if neutral in numbers:
                return inputs[1 - numbers.index(neutral)]
        if op == "convert_element_type" and inputs[0].dtype == node.dtype:
            return inputs[0]
        if op == "sub" and 0 in numbers:
            return inputs[0] if numbers[1] == 0 else _negated(inputs[1])
        if op == "neg":
            return _negated(inputs[0])
        if op == "div" and numbers[0] == 1 and (x := _exponent_beside_one(inputs[1])):
            return call(lax.logistic, _negated(x))
        if op == "log" and (x := _exponent_beside_one(inputs[0])):
            return algebra.softplus(x)
        if op == "log1p" and inputs[0].op == "neg" and inputs[0].inputs[0].op == "logistic":
            return -algebra.softplus(inputs[0].inputs[0].inputs[0])
        return node

    def _selected(self, node: Node, which: Node, *cases: Node) -> Node:
        if (chosen := number(which)) is not None or len({*cases}) == 1:
            return cases[int(chosen or 0)]
        is_test = which.op == "eq" and which.inputs[0] is cases[0]  # as in a safe log
        if is_test and number(cases[1]) is not None and number(which.inputs[1]) == number(cases[1]):
            return cases[0]
        # A choice between two links of different arguments needs the link once.
        if len({x.op for x in cases}) == 1 and cases[0].op in ("neg", "softplus"):
            inner = self._simplified(node, [which, *(x.inputs[0] for x in cases)])
            return self._simplified(cases[0], [inner])
        return node


def _at(array: np.ndarray, positions: np.ndarray) -> np.ndarray:
    array = np.atleast_1d(array)
    return array[np.unravel_index(positions, array.shape)]


def _sources(node: Node) -> np.ndarray:
    """Where each element of a rearrangement comes from, among its inputs laid end to end."""
    ids, first = {}, 0
    for source in dict.fromkeys(moved(node)):
        ids[source] = graph.constant(
            first + np.arange(source.size, dtype=np.int32).reshape(source.shape)
        )
        first += source.size
    return fold(rearranged(node, ids.__getitem__))


def _is_log_of_site(node: Node) -> bool:
    """An environment holds these more exactly than they could be computed."""
    if node.op not in ("log", "log1p"):
        return False
    (x,) = node.inputs
    return (x.inputs[0] if x.op == "neg" else x).op == "variable"


def _is_short(reduction: Node) -> bool:
    """Whether its terms can lie along a new first axis, which leaves the long axis last."""
    return 0 < reduction.inputs[0].size <= reduction.size**2


def _is_design_times_vector(node: Node) -> bool:
    if node.op != "dot_general" or [x.ndim for x in node.inputs] != [2, 1]:
        return False
    return node.inputs[0].known and node.params["dimension_numbers"] == (((1,), (0,)), ((), ()))


def _negated(node: Node) -> Node:
    return node.inputs[0] if node.op == "neg" else -node


def _exponent_beside_one(node: Node) -> Node | None:
    """The x for which a node is 1 + exp(x)."""
    for one, other in (node.inputs, node.inputs[::-1]) if node.op == "add" else ():
        if number(one) == 1 and other.op == "exp":
            return other.inputs[0]
    return None


def _taken(node: Node, at: np.ndarray) -> Node:
    """Slices and transposes where they can stand in for a gather, whose gradient is slow."""
    for shape in (node.shape or (1,), (node.size,)):
        for positions in (at, at.ravel()):
            runs = [_run(x) for x in np.unravel_index(positions, shape)]
            if all(runs):
                axes, slices = zip(*runs, strict=True)  # type: ignore[misc]
                lengths = [len(range(x.start, x.stop, x.step)) for x in slices]
                if np.prod(lengths) == at.size:
                    sliced = partial(_sliced, shape, slices, np.argsort(axes), at.shape)
                    return graph.trace(sliced, node)
    index = graph.constant(at.astype(np.int32))
    return graph.trace(lambda x, i: x.ravel().at[i].get(mode="clip"), node, index)


def _run(coordinate: np.ndarray) -> tuple[int, slice] | None:
    """The one axis along which a coordinate rises in equal steps, and those steps."""
    start = int(coordinate.flat[0])
    for axis, length in enumerate(coordinate.shape):
        along = np.moveaxis(coordinate, axis, -1)
        step = max(int(along.flat[min(1, length - 1)]) - start, 0)
        if np.all(along == start + step * np.arange(length)):
            return axis, slice(start, start + step * (length - 1) + 1, step or 1)
    return None


def _sliced(shape: tuple, slices: tuple, order: np.ndarray, result: tuple, x: Array) -> Array:
    starts, stops, steps = zip(*((s.start, s.stop, s.step) for s in slices), strict=True)
    return lax.slice(x.reshape(shape), starts, stops, steps).transpose(order).reshape(result)
