"""JAX's primitives in NumPy. A rule returns `NotImplemented` for a case that it leaves to JAX.

A Threefry key is held as one 64-bit integer, so the rules that only move elements serve keys too.
`primitives.py` lists the parameters that can reach a rule.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax

Rule = Callable[..., Any]


def packed_key(words: Any) -> Any:
    return np.ascontiguousarray(words).view(np.uint64)[..., 0]


def key_words(key: Any) -> Any:
    return np.ascontiguousarray(np.asarray(key)[..., None]).view(np.uint32)


def _broadcast(x: Any, *, shape: Any, broadcast_dimensions: Any, **_: Any) -> Any:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    x = x.reshape([sizes.get(axis, 1) for axis in range(len(shape))])
    return x if x.shape == shape else np.broadcast_to(x, shape)


def _convert(x: Any, *, new_dtype: Any, **_: Any) -> Any:
    if x.dtype.kind == "f" and np.dtype(new_dtype).kind in "iu":  # XLA saturates; NumPy wraps.
        limits = np.iinfo(new_dtype)
        inside = np.where((x > limits.min) & (x < limits.max), x, 0).astype(new_dtype)
        return np.where(x >= limits.max, limits.max, np.where(x <= limits.min, limits.min, inside))
    return x.astype(new_dtype, copy=False)


def _slice(x: Any, *, start_indices: Any, limit_indices: Any, strides: Any, **_: Any) -> Any:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _window(shape: Any, starts: Any, sizes: Any) -> tuple[slice, ...]:
    firsts = [min(max(int(i), 0), n - k) for i, n, k in zip(starts, shape, sizes, strict=True)]
    return tuple(slice(first, first + size) for first, size in zip(firsts, sizes, strict=True))


def _gather(x: Any, at: Any, *, dimension_numbers: Any, slice_sizes: Any, **params: Any) -> Any:
    index, outside = _positions(x.shape, at, dimension_numbers, slice_sizes)
    if not index or not x.size or (outside.any() and params["mode"].name == "FILL_OR_DROP"):
        return NotImplemented
    return x[index]


def _positions(shape: Any, at: Any, dims: Any, slice_sizes: Any) -> tuple[tuple[Any, ...], Any]:
    """A gather as a NumPy index, and which of its windows had to be moved into range."""
    ndim = at.ndim - 1 + len(dims.offset_dims)
    batch_axes = [axis for axis in range(ndim) if axis not in dims.offset_dims]
    offset_axes = iter(dims.offset_dims)
    outside = np.zeros([1] * ndim, bool)

    def along(size: int, axis: int) -> Any:
        return np.arange(size).reshape([size if other == axis else 1 for other in range(ndim)])

    index = []
    for axis, (length, size) in enumerate(zip(shape, slice_sizes, strict=True)):
        position = np.zeros([1] * ndim, int)
        if axis in dims.start_index_map:
            start = np.expand_dims(at[..., dims.start_index_map.index(axis)], [*dims.offset_dims])
            position = start
            if start.size and (start.min() < 0 or start.max() > length - size):
                position = np.clip(start.astype(int), 0, length - size)
                outside = outside | (position != start)
        if axis in dims.operand_batching_dims:
            paired = dims.start_indices_batching_dims[dims.operand_batching_dims.index(axis)]
            position = along(length, batch_axes[paired])
        elif axis not in dims.collapsed_slice_dims:
            position = position + along(size, next(offset_axes))
        index.append(position)
    return tuple(index), outside


def _scattering(write: Callable[[np.ndarray, np.ndarray, np.ndarray], Any]) -> Rule:
    """A scatter writes where the gather with the same dimensions reads."""

    def rule(x: Any, at: Any, updates: Any, *, dimension_numbers: Any, mode: Any, **_: Any) -> Any:
        dims = lax.GatherDimensionNumbers(*dimension_numbers)
        windows = (updates.shape[axis] for axis in dims.offset_dims)
        single = (*dims.collapsed_slice_dims, *dims.operand_batching_dims)
        sizes = [1 if axis in single else next(windows) for axis in range(x.ndim)]
        index, outside = _positions(x.shape, at, dims, sizes)
        if not index or not x.size or (outside.any() and mode.name != "FILL_OR_DROP"):
            return NotImplemented
        flat = np.broadcast_to(np.ravel_multi_index(index, x.shape), updates.shape)
        if outside.any():
            inside = np.broadcast_to(~outside, updates.shape)
            flat, updates = flat[inside], updates[inside]
        result = x.flatten()
        write(result, flat.ravel(), updates.ravel())
        return result.reshape(x.shape)

    return rule


def _update_slice(x: Any, update: Any, *at: Any, **_: Any) -> Any:
    result = np.array(x)
    result[_window(x.shape, at, update.shape)] = update
    return result


def _pad(x: Any, filler: Any, *, padding_config: Any, **_: Any) -> Any:
    shape, inside, kept = [], [], []
    for size, (low, high, between) in zip(x.shape, padding_config, strict=True):
        end = max(low, 0) + size + max(size - 1, 0) * between
        shape.append(end + max(high, 0))
        inside.append(slice(max(low, 0), end, between + 1))
        kept.append(slice(max(-low, 0), shape[-1] + min(high, 0)))
    result = np.full(shape, filler, x.dtype)
    result[tuple(inside)] = x
    return result[tuple(kept)]


def _cumulative(function: np.ufunc) -> Rule:
    def rule(x: Any, *, axis: int, reverse: bool, **_: Any) -> Any:
        if reverse:
            return np.flip(function.accumulate(np.flip(x, axis), axis), axis)
        return function.accumulate(x, axis)

    return rule


def _sort(*arrays: Any, dimension: int, num_keys: int, **_: Any) -> Any:
    order = np.lexsort(arrays[:num_keys][::-1], axis=dimension)
    return [np.take_along_axis(x, order, dimension) for x in arrays]


def _top_k(x: Any, *, k: int, axis: int = -1, **_: Any) -> Any:
    if x.dtype.kind != "f" or np.isnan(x).any():
        return NotImplemented
    order = np.lexsort((np.signbit(x), -x), axis).take(range(k), axis)
    return [np.take_along_axis(x, order, axis), order]


def _shift_right(kind: str) -> Rule:
    """NumPy lets the type say whether the sign is copied. JAX has a primitive for each."""
    return lambda x, by, **_: x.view(f"{kind}{x.itemsize}") >> by.view(f"{kind}{x.itemsize}")


def _bitcast(x: Any, *, new_dtype: Any, **_: Any) -> Any:
    return x.view(new_dtype) if x.itemsize == np.dtype(new_dtype).itemsize else NotImplemented


def _seed(x: Any, **_: Any) -> Any:
    """A Threefry key's words are the high and the low half of its seed."""
    bits = x.view(f"u{x.itemsize}").astype(np.uint64)
    return packed_key(np.stack([bits >> np.uint64(32), bits], axis=-1).astype(np.uint32))


def _round(x: Any, *, rounding_method: Any, **_: Any) -> Any:
    even = np.rint(x)
    if rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN:
        return even
    return np.where(np.abs(x - even) == 0.5, x + np.sign(x) / 2, even)


def _platform_index(*, platforms: Any, **_: Any) -> Any:
    here = jax.default_backend()
    fitting = (k for k, names in enumerate(platforms) if names is None or here in names)
    return next(fitting, NotImplemented) if here == "cpu" else NotImplemented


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


def _eigh(x: Any, *, lower: bool, **_: Any) -> Any:
    if not np.isfinite(x).all():
        return NotImplemented
    values, vectors = np.linalg.eigh(x, "L" if lower else "U")
    return [vectors, values]


def _triangular_solve(a: Any, b: Any, *, left_side: bool, lower: bool, **params: Any) -> Any:
    if params["unit_diagonal"] or b.ndim != a.ndim or not np.all(np.diagonal(a, 0, -2, -1)):
        return NotImplemented
    a, b = np.tril(a) if lower else np.triu(a), b if left_side else b.mT
    if params["transpose_a"] == left_side:
        a, lower = a.mT, not lower
    # An upper triangle needs no pivoting, so the general solver does plain back substitution.
    order = slice(None, None, -1 if lower else 1)
    try:
        x = np.linalg.solve(a[..., order, order], b[..., order, :])[..., order, :]
    except np.linalg.LinAlgError:
        return NotImplemented
    return x if left_side else x.mT


def _special(name: str) -> Rule:
    def rule(x: Any, **_: Any) -> Any:
        import scipy.special

        return getattr(scipy.special, name)(x)

    return rule


def _plain(function: Rule) -> Rule:
    return lambda *arrays, **_: function(*arrays)


def _reduction(function: np.ufunc) -> Rule:
    return lambda x, *, axes, **_: function.reduce(x, tuple(axes)) if x.size else NotImplemented


_SAME_NAME = (
    "add abs sign floor ceil exp exp2 log log2 log1p expm1 sqrt square sin cos tan tanh copy"
)
_RENAMED: dict[str, Rule] = {
    **{name: getattr(np, name) for name in _SAME_NAME.split()},
    **{"add_any": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative},
    **{"max": np.maximum, "min": np.minimum, "pow": np.power, "is_finite": np.isfinite},
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal},
    **{"gt": np.greater, "ge": np.greater_equal},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "not": np.invert, "xor": np.bitwise_xor},
    **{"shift_left": np.left_shift, "atan": np.arctan, "random_unwrap": key_words},
    "optimization_barrier": lambda *xs: xs,
    "random_wrap": packed_key,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "stop_gradient": lambda x: x,
}
_REDUCTIONS: dict[str, np.ufunc] = {
    **{"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum},
    **{"and": np.bitwise_and, "or": np.bitwise_or},
}
RULES: dict[str, Rule] = {
    **{name: _plain(function) for name, function in _RENAMED.items()},
    **{f"reduce_{name}": _reduction(function) for name, function in _REDUCTIONS.items()},
    **{f"cum{name}": _cumulative(_REDUCTIONS[name]) for name in ("sum", "prod", "max", "min")},
    "argmax": lambda x, *, axes, **_: np.argmax(x, *axes),
    "argmin": lambda x, *, axes, **_: np.argmin(x, *axes),
    "bitcast_convert_type": _bitcast,
    "broadcast_in_dim": _broadcast,
    "cholesky": _cholesky,
    "concatenate": lambda *xs, dimension, **_: np.concatenate(xs, dimension),
    "convert_element_type": _convert,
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
    "lgamma": lambda x, **_: _special("gammaln")(np.where(x == -np.inf, np.inf, x)),
    "pad": _pad,
    "platform_index": _platform_index,
    "qr": _qr,
    "random_seed": _seed,
    "rem": _remainder,
    "reshape": lambda x, *, new_sizes, dimensions, **_: (
        x if dimensions is None else x.transpose(dimensions)
    ).reshape(new_sizes),
    "rev": lambda x, *, dimensions, **_: np.flip(x, tuple(dimensions)),
    "round": _round,
    "scatter": _scattering(np.put),
    "scatter-add": _scattering(np.add.at),
    "select_n": _select,
    "shift_right_arithmetic": _shift_right("i"),
    "shift_right_logical": _shift_right("u"),
    "slice": _slice,
    "sort": _sort,
    "split": lambda x, *, sizes, axis, **_: np.split(x, np.cumsum(sizes)[:-1], axis),
    "squeeze": lambda x, *, dimensions, **_: x.squeeze(tuple(dimensions)),
    "stack": lambda *xs, axis, **_: np.stack(xs, axis),
    "tile": lambda x, *, reps, **_: np.tile(x, reps),
    "top_k": _top_k,
    "transpose": lambda x, *, permutation, **_: x.transpose(permutation),
    "triangular_solve": _triangular_solve,
    "unstack": lambda x, *, axis, **_: list(np.moveaxis(x, axis, 0)),
}
