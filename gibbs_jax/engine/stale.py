"""Keeping 32-bit copies of a function's NumPy arrays out of a 64-bit trace.

JAX converts an array that a function closes over once, and reuses that copy for as long as any
trace holds it, whatever the width by then. So after a `jit` in float32, a trace in float64 would
silently see rounded data.
"""

import gc
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from gibbs_jax.engine import graph
from gibbs_jax.engine.graph import Node

T = TypeVar("T")

_LARGE_INTEGER = 2**20  # An integer that has wrapped round is almost never smaller.


def traced_afresh(trace: Callable[[], T]) -> T:
    """The pytree of nodes from `trace()`, which is called again once old copies are freed."""
    result = trace()
    if not (jax.config.jax_enable_x64 and (stale := _stale_originals(result))):
        return result
    del result
    gc.collect()
    if any(map(_is_stale, stale)):
        jax.clear_caches()
        gc.collect()
    if held := list(filter(_is_stale, stale)):
        raise ValueError(
            f"The function closes over an array of shape {held[0].shape} that JAX has rounded to "
            "32 bits for an earlier trace, which something still holds. Pass the array as data, "
            "or close over a fresh `.copy()` of it."
        )
    return trace()


def _arrays(result: Any) -> list[Node]:
    nodes = graph.ancestors([leaf for leaf in jax.tree.leaves(result) if isinstance(leaf, Node)])
    arrays = (node for node in nodes if node.op == "constant" and node.known and not node.literal)
    return [node for node in arrays if not isinstance(node.value, jax.Array)]


def _stale_originals(result: Any) -> list[np.ndarray]:
    """The 64-bit arrays of which a trace got old copies. JAX's cache refers weakly to each."""
    copies = [
        np.asarray(node.value)
        for node in _arrays(result)
        if node.dtype == np.float32
        or (node.dtype == np.int32 and np.abs(node.value).max(initial=0) > _LARGE_INTEGER)
    ]

    def was_copied(array: np.ndarray) -> bool:
        alike = (copy for copy in copies if copy.shape == array.shape)
        with np.errstate(all="ignore"):
            return any(np.array_equal(array.astype(x.dtype), x, equal_nan=True) for x in alike)

    referents = [x() for x in gc.get_objects() if type(x) is weakref.ref] if copies else []
    arrays = (x for x in referents if isinstance(x, np.ndarray) and x.dtype in (float, np.int64))
    return [array for array in arrays if was_copied(array) and _is_stale(array)]


def _is_stale(array: np.ndarray) -> bool:
    traced = jax.make_jaxpr(lambda x: jnp.multiply(x, array))(np.True_)
    return any(np.asarray(const).itemsize < array.itemsize for const in traced.consts)
