"""Keeping float32 copies of a function's NumPy arrays out of a float64 trace.

JAX converts an array that a function closes over once, and reuses that copy for as long as any
trace holds it, whatever the float width by then. So after a `jit` in float32, a trace in float64
would silently see rounded data.
"""

import gc
import hashlib
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

from gibbs_jax.engine import graph
from gibbs_jax.engine.graph import Node

T = TypeVar("T")

_truly_narrow: set[bytes] = set()


def traced_afresh(trace: Callable[[], T]) -> T:
    """The pytree of nodes from `trace()`, which may be called again once old copies are freed."""
    result = trace()
    if not jax.config.jax_enable_x64:
        for node in _narrow(result):
            node.value = np.array(node.value)  # We are then not among those who hold JAX's copy.
        return result
    for free in (lambda: None, jax.clear_caches):
        if _digests(result) <= _truly_narrow:
            return result
        del result
        free()
        gc.collect()
        result = trace()
    _truly_narrow.update(_digests(result))
    return result


def _narrow(result: Any) -> list[Node]:
    nodes = graph.ancestors([leaf for leaf in jax.tree.leaves(result) if isinstance(leaf, Node)])
    arrays = (node for node in nodes if node.op == "constant" and node.known and not node.literal)
    return [x for x in arrays if x.dtype == np.float32 and not isinstance(x.value, jax.Array)]


def _digests(result: Any) -> set[bytes]:
    return {hashlib.sha1(np.asarray(node.value).tobytes()).digest() for node in _narrow(result)}
