"""What the analyses know about primitives. One that is listed nowhere proves nothing."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from gibbs_jax.engine.graph import Node, trace, with_inputs

_ELEMENTWISE = """
    abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clamp
    convert_element_type cos cosh digamma div eq erf erf_inv erfc exp exp2 expm1 floor ge gt igamma
    igammac integer_pow is_finite le lgamma log log1p logistic lt max min mul ne neg nextafter not
    or polygamma polynomial pow regularized_incomplete_beta rem round rsqrt select_n shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sqrt square stop_gradient sub tan tanh
    xor zeta ndtr log_ndtr softplus
"""
ELEMENTWISE = frozenset(_ELEMENTWISE.split())
RESHAPES = frozenset({"broadcast_in_dim", "copy", "reshape", "squeeze"})

# Operations that only move elements, and which of their inputs hold those. The rest say where to.
_MOVED = {
    **dict.fromkeys(RESHAPES | {"rev", "slice", "tile", "transpose"}, slice(1)),
    **dict.fromkeys(["dynamic_slice", "gather"], slice(1)),
    **dict.fromkeys(["concatenate", "pad", "stack"], slice(None)),
    "dynamic_update_slice": slice(2),
    "scatter": slice(0, 3, 2),
    "select_n": slice(1, None),
}


def moved(node: Node) -> Sequence[Node]:
    """The inputs whose elements a rearrangement moves; none if the node is no rearrangement."""
    if node.op == "gather" and not _fills_with_invalid(node):
        return ()
    return node.inputs[_MOVED[node.op]] if node.op in _MOVED else ()


def steering(node: Node) -> list[Node]:
    """A rearrangement's other inputs: its indices or its condition."""
    places = range(len(node.inputs))
    return [node.inputs[i] for i in places if i not in places[_MOVED[node.op]]]


def rearranged(node: Node, change: Callable[[Node], Node]) -> Node:
    """The same rearrangement of `change(x)` for each moved input `x`, in any dtype."""
    inputs = list(node.inputs)
    inputs[_MOVED[node.op]] = changed = [change(source) for source in moved(node)]
    if node.op == "gather":
        dims, sizes = node.params["dimension_numbers"], node.params["slice_sizes"]
        return trace(lambda x, at: lax.gather(x, at, dims, sizes, mode="clip"), *inputs)
    return with_inputs(node, inputs, node.aval.update(dtype=changed[0].dtype, weak_type=False))


def unbroadcast(node: Node) -> Node:
    """The smallest node that NumPy's broadcasting turns into this one."""
    while node.op == "broadcast_in_dim":
        (source,), kept = node.inputs, node.params["broadcast_dimensions"]
        if tuple(kept) != tuple(range(node.ndim - source.ndim, node.ndim)):
            sizes = dict(zip(kept, source.shape, strict=True))
            return reshape(source, [sizes.get(axis, 1) for axis in range(node.ndim)])
        node = source
    return node


def reshape(node: Node, shape: Sequence[int]) -> Node:
    return node if node.shape == tuple(shape) else trace(lambda x: x.reshape(shape), node)


def broadcast(node: Node, shape: Sequence[int]) -> Node:
    return node if node.shape == tuple(shape) else trace(lambda x: jnp.broadcast_to(x, shape), node)


def _fills_with_invalid(node: Node) -> bool:
    """False for a gather that was asked to put a number of the user's at indices out of range."""
    fill = node.params["fill_value"]
    if fill is None or np.isnan(fill):
        return True
    return node.dtype.kind == "i" and fill == np.iinfo(node.dtype).min
