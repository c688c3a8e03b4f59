"""Holding a model as it was when it was derived, and recognising one that was derived before.

The model is always read afresh. What is compared is the result, graph for graph and array for
array, so a changed global, closure or data set is never mistaken for the old one.
"""

from __future__ import annotations

import dataclasses
import enum
import hashlib
import warnings
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any

import jax
import numpy as np
from numpyro.distributions import constraints

from gibbs_jax.derive.programs import Programs
from gibbs_jax.engine import graph
from gibbs_jax.engine.compiling import Recent, settings
from gibbs_jax.engine.graph import CALLBACKS, Node
from gibbs_jax.engine.program import Code
from gibbs_jax.engine.state import nbytes
from gibbs_jax.errors import ModelError
from gibbs_jax.partials import describe
from gibbs_jax.problem.model import Model, Site
from gibbs_jax.reading.reader import Reader

MAX_BYTES = 2**25  # of one model's data
_recent = Recent(4)


class Readings:
    """A model in each float width, safe from later changes to the globals and arrays it reads.

    With `at_once` it is read in both widths now. Otherwise the other width is read when it is
    needed, and is refused if the model has changed by then.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        data: Mapping[str, Any],
        held: Collection[str],
        at_once: bool,
    ) -> None:
        self._arguments, self._first = (function, data, held), bool(jax.config.jax_enable_x64)
        self._readers: dict[bool, Reader | Exception] = {self._first: Reader.of(*self._arguments)}
        if at_once and graph.is_concrete(self._reader().statements):
            try:
                with jax.enable_x64(not self._first), warnings.catch_warnings(action="ignore"):
                    self._readers[not self._first] = Reader.of(*self._arguments)
            except Exception as error:  # It matters only to those who use that width.
                self._readers[not self._first] = error

    def _reader(self) -> Reader:
        is_wide = bool(jax.config.jax_enable_x64)
        if is_wide not in self._readers:
            self.check_unchanged()
            self._readers[is_wide] = Reader.of(*self._arguments)
        if isinstance(found := self._readers[is_wide], Exception):
            raise found
        return found

    def model(self, held: Collection[str] = ()) -> Model:
        return self._reader().model(held)

    def check_unchanged(self) -> None:
        """Raise unless running the model now would give what it gave at first."""
        with jax.enable_x64(self._first):
            before = _identity(_said(self._reader()))
            if before is None or before == _identity(_said(Reader.of(*self._arguments))):
                return
        raise ModelError(
            f"{describe(self._arguments[0])} has changed since this sampler was derived from it, "
            "and would have to be run again.\nRestore the global or array that it reads, pass "
            "that as data, or derive a new sampler."
        )


def _said(reader: Reader) -> Any:
    statements = reader.recording.statements.values()
    return [
        dataclasses.replace(s, constraint=None) for s in statements
    ], reader.recording.deterministic


class _Incomparable(Exception):
    pass


def reused(model: Model, build: Callable[[], Programs]) -> Programs:
    """`build()`, or what it gave not long ago for an equal model."""
    identity = _identity(model, MAX_BYTES)
    key = graph.Structure((identity, settings()))
    return build() if identity is None else _recent.get(key, build)


def _identity(part: Any, max_bytes: float = np.inf) -> Hashable:
    """Equal for equal graphs on equal data, and None where that cannot be told."""
    roots: list[Node] = []
    try:
        outline = _outline(part, roots)
    except _Incomparable:
        return None
    nodes = graph.ancestors(roots)
    data = [node for node in nodes if node.op == "constant"]
    is_opaque = not all(node.known for node in data)
    if is_opaque or any(graph.contains(node, CALLBACKS) for node in nodes):
        return None
    if nbytes([x for x in nodes if x.value is not None]) > max_bytes:
        return None
    arrays, variables = [x for x in data if not x.literal], [x for x in nodes if x.op == "variable"]
    digests = (hashlib.sha256(np.asarray(x.value, x.dtype).tobytes()).digest() for x in arrays)
    names = (x.params["name"] for x in variables)
    return outline, Code(arrays, variables, roots, ()), *digests, *names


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
