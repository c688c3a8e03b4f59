"""Computing the data-only parts of a graph in NumPy, which needs no compilation.

Floats are carried in float64 between operations whatever their declared type. A primitive without
a rule here runs in JAX.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from gibbs_jax.engine.graph import Node, ancestors, bind, has_value

Rule = Callable[..., Any]


def fold(outputs: Any, env: Mapping[Node, Any] | None = None) -> Any:
    """The NumPy values of a pytree of nodes, given NumPy values for their variables."""
    values = dict(env or {})
    wanted = set(jax.tree.leaves(outputs))
    order = ancestors(outputs, stop=values, is_leaf=has_value)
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
    if x.dtype.kind == "f" and np.dtype(new_dtype).kind in "iu":  # XLA saturates; NumPy wraps.
        limits = np.iinfo(new_dtype)
        if not np.all((x >= limits.min) & (x < limits.max)):
            return NotImplemented
    return x.astype(new_dtype, copy=False)


def _slice(x: Any, *, start_indices: Any, limit_indices: Any, strides: Any, **_: Any) -> Any:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _window(shape: Any, starts: Any, sizes: Any) -> tuple[slice, ...]:
    firsts = [min(max(int(i), 0), n - k) for i, n, k in zip(starts, shape, sizes, strict=True)]
    return tuple(slice(first, first + size) for first, size in zip(firsts, sizes, strict=True))


def _gather(x: Any, at: Any, *, dimension_numbers: Any, slice_sizes: Any, **params: Any) -> Any:
    index, outside = _positions(x.shape, at, dimension_numbers, slice_sizes)
    if not index or not x.size or (outside and params["mode"].name == "FILL_OR_DROP"):
        return NotImplemented
    return x[index]


def _positions(shape: Any, at: Any, dims: Any, slice_sizes: Any) -> tuple[tuple[Any, ...], bool]:
    """A gather as a NumPy index, and whether any of its windows had to be moved into range."""
    ndim = at.ndim - 1 + len(dims.offset_dims)
    batch_axes = [axis for axis in range(ndim) if axis not in dims.offset_dims]
    offset_axes = iter(dims.offset_dims)
    outside = False

    def along(size: int, axis: int) -> Any:
        return np.arange(size).reshape([size if other == axis else 1 for other in range(ndim)])

    index = []
    for axis, (length, size) in enumerate(zip(shape, slice_sizes, strict=True)):
        position = np.zeros([1] * ndim, int)
        if axis in dims.start_index_map:
            start = np.expand_dims(at[..., dims.start_index_map.index(axis)], [*dims.offset_dims])
            position = start
            if start.size and (start.min() < 0 or start.max() > length - size):
                position, outside = np.clip(start.astype(int), 0, length - size), True
        if axis in dims.operand_batching_dims:
            paired = dims.start_indices_batching_dims[dims.operand_batching_dims.index(axis)]
            position = along(length, batch_axes[paired])
        elif axis not in dims.collapsed_slice_dims:
            position = position + along(size, next(offset_axes))
        index.append(position)
    return tuple(index), outside


def _scattering(write: Callable[[np.ndarray, np.ndarray, np.ndarray], Any]) -> Rule:
    """A scatter writes where the gather with the same dimensions reads."""

    def rule(x: Any, at: Any, updates: Any, *, dimension_numbers: Any, **_: Any) -> Any:
        dims = lax.GatherDimensionNumbers(*dimension_numbers)
        windows = (updates.shape[axis] for axis in dims.offset_dims)
        single = (*dims.collapsed_slice_dims, *dims.operand_batching_dims)
        sizes = [1 if axis in single else next(windows) for axis in range(x.ndim)]
        index, outside = _positions(x.shape, at, dims, sizes)
        if outside or not index or not x.size:
            return NotImplemented
        flat = np.broadcast_to(np.ravel_multi_index(index, x.shape), updates.shape)
        result = x.flatten()
        write(result, flat.ravel(), updates.ravel())
        return result.reshape(x.shape)

    return rule


def _update_slice(x: Any, update: Any, *at: Any, **_: Any) -> Any:
    result = np.array(x)
    result[_window(x.shape, at, update.shape)] = update
    return result


def _pad(x: Any, filler: Any, *, padding_config: Any, **_: Any) -> Any:
    if any(low < 0 or high < 0 or between for low, high, between in padding_config) or not x.ndim:
        return NotImplemented
    return np.pad(x, [ends[:2] for ends in padding_config], constant_values=filler)


def _cumsum(x: Any, *, axis: int, reverse: bool, **_: Any) -> Any:
    return np.flip(np.flip(x, axis).cumsum(axis), axis) if reverse else x.cumsum(axis)


def _dot(a: Any, b: Any, *, dimension_numbers: Any, **_: Any) -> Any:
    summed, batch = dimension_numbers
    if a.dtype.kind != "f" or b.dtype.kind != "f":  # The result may be wider than the operands.
        return NotImplemented
    if not batch[0]:
        return np.tensordot(a, b, summed)
    stacks, shape = [], [a.shape[axis] for axis in batch[0]]
    for x, own_batch, own_summed in zip((a, b), batch, summed, strict=True):
        free = [axis for axis in range(x.ndim) if axis not in (*own_batch, *own_summed)]
        sizes = [math.prod(x.shape[k] for k in axes) for axes in (own_batch, free, own_summed)]
        stacks.append(x.transpose([*own_batch, *free, *own_summed]).reshape(sizes))
        shape += [x.shape[axis] for axis in free]
    return (stacks[0] @ stacks[1].mT).reshape(shape)


def _divide(a: Any, b: Any, **_: Any) -> Any:
    if a.dtype.kind == "f":
        return a / b
    return (a - np.fmod(a, b)) // b if np.all(b) else NotImplemented


def _remainder(a: Any, b: Any, **_: Any) -> Any:
    return np.fmod(a, b) if np.all(b) else NotImplemented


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


def _special(name: str) -> Rule:
    def rule(x: Any, **_: Any) -> Any:
        import scipy.special

        return getattr(scipy.special, name)(x)

    return rule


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
    "cumsum": _cumsum,
    "div": _divide,
    "dot_general": _dot,
    "dynamic_slice": lambda x, *at, slice_sizes, **_: x[_window(x.shape, at, slice_sizes)],
    "dynamic_update_slice": _update_slice,
    "eigh": _eigh,
    "erf": _special("erf"),
    "erfc": _special("erfc"),
    "gather": _gather,
    "integer_pow": lambda x, *, y, **_: x**y,
    "iota": lambda *, shape, dimension, dtype, **_: _broadcast(
        np.arange(shape[dimension], dtype=dtype), shape=shape, broadcast_dimensions=[dimension]
    ),
    "lgamma": _special("gammaln"),
    "pad": _pad,
    "qr": _qr,
    "rem": _remainder,
    "reshape": lambda x, *, new_sizes, dimensions, **_: (
        x if dimensions is None else x.transpose(dimensions)
    ).reshape(new_sizes),
    "rev": lambda x, *, dimensions, **_: np.flip(x, tuple(dimensions)),
    "scatter": _scattering(np.put),
    "scatter-add": _scattering(np.add.at),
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
