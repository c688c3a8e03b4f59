"""One function of many points, in the form that suits its size.

A light function is vectorised over all the points, and NumPy can then run it as it stands. A heavy
one becomes a loop, which bounds its memory and is compiled on its own.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from gibbs_jax.engine import graph

_LIGHT_ELEMENTS = 2**21  # in all the operations on all the points
_BATCH = 8


def map_rows(function: Callable[[Array], Any], rows: Array, wanted: Array | None = None) -> Any:
    """`function` of each row. The results for rows that are not `wanted` are arbitrary."""
    point = graph.variable(jax.ShapeDtypeStruct(rows.shape[1:], rows.dtype))
    results = graph.trace(function, point)
    work = [node for node in graph.ancestors(results) if node.variables]
    elements = sum(node.size for node in work if not isinstance(node.aval, tuple))

    def at(row: Array) -> Any:
        return graph.evaluate(results, {point: row})

    def zeros(_: Array) -> Any:
        return jax.tree.map(lambda node: jnp.zeros(node.shape, node.dtype), results)

    loops = any(graph.contains(node, {"scan", "while"}) for node in work)
    if elements * len(rows) <= _LIGHT_ELEMENTS and not loops:
        return jax.vmap(at)(rows)
    if wanted is None:
        return lax.map(at, rows, batch_size=_BATCH)
    return lax.map(lambda pair: lax.cond(pair[0], at, zeros, pair[1]), (wanted, rows))
