"""Recognising a model and data that were derived a moment ago.

The model is always read afresh. What is compared is the result, graph for graph and array for
array, so a changed global, closure or data set is never mistaken for the old one.
"""

from __future__ import annotations

import dataclasses
import enum
import hashlib
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import numpy as np
from numpyro.distributions import constraints

from gibbs_jax.derive.programs import Programs
from gibbs_jax.engine import graph
from gibbs_jax.engine.compiling import Recent
from gibbs_jax.engine.graph import CALLBACKS, Node
from gibbs_jax.engine.state import nbytes
from gibbs_jax.problem.model import Model, Site

MAX_BYTES = 2**25  # of one model's data
_recent = Recent(4)


class _Incomparable(Exception):
    pass


def reused(model: Model, build: Callable[[], Programs]) -> Programs:
    """`build()`, or what it gave not long ago for an equal model."""
    roots: list[Node] = []
    try:
        outline = _outline(model, roots)
        nodes = graph.ancestors(roots)
        lines = _lines(nodes, roots)
    except _Incomparable:
        return build()

    def build_on_copies() -> Programs:
        # The caller may later write to an array that the model closed over.
        for node in nodes:
            if node.value is not None and not (node.literal or isinstance(node.value, jax.Array)):
                node.value = np.array(node.value, node.dtype)
        return build()

    config = jax.config.jax_enable_x64, jax.config.jax_default_device
    return _recent.get(graph.Structure((outline, lines, config)), build_on_copies)


def _outline(part: Any, roots: list[Node]) -> Hashable:
    """All of `part` but its nodes, which are appended to `roots`."""
    if isinstance(part, Node):
        roots.append(part)
        return Node
    if part is None or isinstance(part, str | int | float | enum.Enum):
        return repr(part)
    if isinstance(part, Site) and part.kind != "other":  # Its bounds say all that is needed.
        part = dataclasses.replace(part, constraint=None)
    if isinstance(part, Mapping):
        items = list(part.items())
    elif isinstance(part, list | tuple):
        items = list(part)
    elif dataclasses.is_dataclass(part):
        items = [getattr(part, field.name) for field in dataclasses.fields(part)]
    elif type(part).__module__ == constraints.__name__:
        items = [vars(part)]
    else:
        raise _Incomparable
    return type(part), *(_outline(item, roots) for item in items)


def _lines(nodes: list[Node], roots: list[Node]) -> Hashable:
    held = [node for node in nodes if node.value is not None]
    is_opaque = any(node.op == "constant" and not node.known for node in held)
    if is_opaque or nbytes(held) > MAX_BYTES or any(graph.contains(n, CALLBACKS) for n in nodes):
        raise _Incomparable
    numbers = {node: number for number, node in enumerate(nodes)}

    def line(node: Node) -> Hashable:
        if node.op == "variable":
            return node.aval, node.params["name"]
        if node.op == "constant" and not node.literal:
            return node.aval, hashlib.sha256(np.asarray(node.value, node.dtype).tobytes()).digest()
        return node.signature, *(numbers[source] for source in node.inputs)

    return tuple(map(line, nodes)), tuple(numbers[root] for root in roots)
