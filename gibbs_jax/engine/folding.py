"""Computing the data-only parts of a graph in NumPy, which needs no compilation.

Floats are carried in float64 between operations whatever their declared type. A primitive without
a rule here runs in JAX.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from gibbs_jax.engine.graph import Node, ancestors, bind

Rule = Callable[..., Any]


def fold(outputs: Any, env: Mapping[Node, Any] | None = None) -> Any:
    """The NumPy values of a pytree of nodes, given NumPy values for their variables."""
    values = dict(env or {})
    wanted = set(jax.tree.leaves(outputs))
    order = ancestors(outputs, stop=values, through_values=False)
    todo = [node for node in order if node not in values]
    uses = Counter(source for node in todo if node.value is None for source in node.inputs)
    with np.errstate(all="ignore"):
        for node in todo:
            if node.value is not None:
                values[node] = _declared(node, node.value)
                continue
            values[node] = apply(node, [values[source] for source in node.inputs])
            uses.subtract(node.inputs)
            for source in node.inputs:
                if not uses[source] and source not in wanted:
                    values.pop(source, None)
        found = {node: _declared(node, values[node]) for node in wanted}
    for node, value in found.items():
        if node.known and not node.literal and node.value is None and not is_expansion(node):
            node.value = value
    return jax.tree.map(found.__getitem__, outputs)


def is_expansion(node: Node) -> bool:
    """Whether a node is cheaper to make where it is used than to store."""
    return node.op == "iota" or (node.op == "broadcast_in_dim" and node.size > node.inputs[0].size)


def apply(node: Node, arrays: Sequence[Any]) -> Any:
    """Run a node's own operation on NumPy arrays."""
    if node.op == "item":
        return arrays[0][node.params["index"]]
    if node.op in _RULES:
        result = _RULES[node.op](*map(_widened, arrays), **node.params)
        if result is not NotImplemented:
            exact = not isinstance(node.aval, tuple) and node.dtype.kind != "f"
            return np.asarray(result, node.dtype) if exact else result
    with jax.core.eval_context():
        result = bind(node, [_declared(n, x) for n, x in zip(node.inputs, arrays, strict=True)])
    return jax.tree.map(lambda x: np.asarray(x) if isinstance(x.dtype, np.dtype) else x, result)


def _declared(node: Node, value: Any) -> Any:
    return np.asarray(value, node.dtype) if isinstance(node.dtype, np.dtype) else value


def _widened(array: Any) -> Any:
    return array.astype(np.float64) if array.dtype == np.float32 else array


def _broadcast(x: Any, *, shape: Any, broadcast_dimensions: Any, **_: Any) -> Any:
    if not isinstance(x.dtype, np.dtype):
        return NotImplemented
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    return np.broadcast_to(x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _convert(x: Any, *, new_dtype: Any, **_: Any) -> Any:
    return x.astype(new_dtype, copy=False)


def _slice(x: Any, *, start_indices: Any, limit_indices: Any, strides: Any, **_: Any) -> Any:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _window(shape: Any, starts: Any, sizes: Any) -> tuple[slice, ...]:
    firsts = [min(max(int(i), 0), n - k) for i, n, k in zip(starts, shape, sizes, strict=True)]
    return tuple(slice(first, first + size) for first, size in zip(firsts, sizes, strict=True))


def _gather(x: Any, at: Any, *, dimension_numbers: Any, slice_sizes: Any, **params: Any) -> Any:
    dims = dimension_numbers
    ndim = at.ndim - 1 + len(dims.offset_dims)
    batch_axes = [axis for axis in range(ndim) if axis not in dims.offset_dims]
    offset_axes = iter(dims.offset_dims)
    outside: Any = False

    def along(size: int, axis: int) -> Any:
        return np.arange(size).reshape([size if other == axis else 1 for other in range(ndim)])

    index = []
    for axis, (length, size) in enumerate(zip(x.shape, slice_sizes, strict=True)):
        position = np.zeros([1] * ndim, int)
        if axis in dims.start_index_map:
            start = np.expand_dims(at[..., dims.start_index_map.index(axis)], dims.offset_dims)
            position = np.clip(start.astype(int), 0, length - size)
            outside = outside | (position != start)
        if axis in dims.operand_batching_dims:
            paired = dims.start_indices_batching_dims[dims.operand_batching_dims.index(axis)]
            position = along(length, batch_axes[paired])
        elif axis not in dims.collapsed_slice_dims:
            position = position + along(size, next(offset_axes))
        index.append(position)
    if not index or (params["mode"].name == "FILL_OR_DROP" and np.any(outside)):
        return NotImplemented
    return x[tuple(index)]


def _scatter_add(x: Any, at: Any, updates: Any, *, dimension_numbers: Any, **_: Any) -> Any:
    """Only sums of rows by group, with every index in range."""
    dims = dimension_numbers
    by_row = dims.inserted_window_dims == dims.scatter_dims_to_operand_dims == (0,)
    simple = by_row and at.ndim == 2 and updates.shape == (len(at), *x.shape[1:])
    if not simple or dims.update_window_dims != tuple(range(1, x.ndim)):
        return NotImplemented
    if np.any(at < 0) or np.any(at >= len(x)):
        return NotImplemented
    total = np.array(x)
    np.add.at(total, at[:, 0], updates)
    return total


def _dot(a: Any, b: Any, *, dimension_numbers: Any, **_: Any) -> Any:
    (summed_a, summed_b), (batch_a, _batch_b) = dimension_numbers
    return NotImplemented if batch_a else np.tensordot(a, b, (summed_a, summed_b))


def _divide(a: Any, b: Any, **_: Any) -> Any:
    return a / b if a.dtype.kind == "f" else NotImplemented


def _select(which: Any, *cases: Any, **_: Any) -> Any:
    return np.where(which, cases[1], cases[0]) if len(cases) == 2 else NotImplemented


def _qr(x: Any, *, full_matrices: bool, pivoting: bool, **_: Any) -> Any:
    return NotImplemented if pivoting or full_matrices else list(np.linalg.qr(x))


def _cholesky(x: Any, **_: Any) -> Any:
    try:
        return np.linalg.cholesky(x)
    except np.linalg.LinAlgError:
        return NotImplemented  # JAX answers with NaN.


def _eigh(x: Any, *, lower: bool, subset_by_index: Any, **_: Any) -> Any:
    if subset_by_index is not None or not np.isfinite(x).all():
        return NotImplemented
    values, vectors = np.linalg.eigh(x, "L" if lower else "U")
    return [vectors, values]


def _triangular_solve(a: Any, b: Any, *, left_side: bool, lower: bool, **params: Any) -> Any:
    if params["unit_diagonal"] or b.ndim != a.ndim or not np.all(np.diagonal(a, 0, -2, -1)):
        return NotImplemented
    a = np.tril(a) if lower else np.triu(a)
    a = a.mT if params["transpose_a"] else a
    return np.linalg.solve(a, b) if left_side else np.linalg.solve(a.mT, b.mT).mT


def _lgamma(x: Any, **_: Any) -> Any:
    from scipy.special import gammaln

    return gammaln(x)


def _plain(function: Rule) -> Rule:
    return lambda *arrays, **_: function(*arrays)


def _reduction(function: Rule) -> Rule:
    return lambda x, *, axes, **_: function(x, axis=tuple(axes)) if x.size else NotImplemented


_SAME_NAME = "add abs sign floor ceil exp log log1p expm1 sqrt square sin cos tanh copy"
_RENAMED: dict[str, Rule] = {
    **{name: getattr(np, name) for name in _SAME_NAME.split()},
    **{"add_any": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative},
    **{"max": np.maximum, "min": np.minimum, "pow": np.power, "is_finite": np.isfinite},
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal},
    **{"gt": np.greater, "ge": np.greater_equal},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "not": np.invert, "xor": np.bitwise_xor},
    "rem": np.fmod,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "stop_gradient": lambda x: x,
}
_REDUCTIONS: dict[str, Rule] = {
    **{"sum": np.sum, "prod": np.prod, "max": np.max, "min": np.min},
    **{"and": np.bitwise_and.reduce, "or": np.bitwise_or.reduce},
}
_RULES: dict[str, Rule] = {
    **{name: _plain(function) for name, function in _RENAMED.items()},
    **{f"reduce_{name}": _reduction(function) for name, function in _REDUCTIONS.items()},
    "broadcast_in_dim": _broadcast,
    "cholesky": _cholesky,
    "concatenate": lambda *xs, dimension, **_: np.concatenate(xs, dimension),
    "convert_element_type": _convert,
    "div": _divide,
    "dot_general": _dot,
    "dynamic_slice": lambda x, *at, slice_sizes, **_: x[_window(x.shape, at, slice_sizes)],
    "eigh": _eigh,
    "gather": _gather,
    "integer_pow": lambda x, *, y, **_: x**y,
    "iota": lambda *, shape, dimension, dtype, **_: _broadcast(
        np.arange(shape[dimension], dtype=dtype), shape=shape, broadcast_dimensions=[dimension]
    ),
    "lgamma": _lgamma,
    "qr": _qr,
    "reshape": lambda x, *, new_sizes, dimensions, **_: (
        x if dimensions is None else x.transpose(dimensions)
    ).reshape(new_sizes),
    "rev": lambda x, *, dimensions, **_: np.flip(x, tuple(dimensions)),
    "scatter-add": _scatter_add,
    "select_n": _select,
    "slice": _slice,
    "split": lambda x, *, sizes, axis, **_: np.split(x, np.cumsum(sizes)[:-1], axis),
    "squeeze": lambda x, *, dimensions, **_: x.squeeze(tuple(dimensions)),
    "stack": lambda *xs, axis, **_: np.stack(xs, axis),
    "tile": lambda x, *, reps, **_: np.tile(x, reps),
    "transpose": lambda x, *, permutation, **_: x.transpose(permutation),
    "triangular_solve": _triangular_solve,
    "unstack": lambda x, *, axis, **_: list(np.moveaxis(x, axis, 0)),
}
