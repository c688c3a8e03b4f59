"""The arrays that a model is handed: copied, in their float width, and with their NaNs marked."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np

from gibbs_jax.engine.state import is_float
from gibbs_jax.tables.frames import Convertible, Frame, as_array


@runtime_checkable
class _ArrayLike(Protocol):
    def __array__(self) -> np.ndarray: ...


def snapshot(data: Mapping[str, Any]) -> dict[str, Any]:
    """The data with lists and table columns as arrays, safe from later changes by the caller."""

    def copied(value: Any) -> Any:
        if isinstance(value, jax.Array | np.generic | Frame):
            return value
        if isinstance(value, list):
            try:
                array = as_array(value)
            except (ValueError, TypeError):  # Ragged or traced: the model takes it apart itself.
                return [copied(item) for item in value]
            return array if array.dtype.kind in "biuf" else [copied(item) for item in value]
        if type(value) is dict:
            return {name: copied(item) for name, item in value.items()}
        if not isinstance(value, _ArrayLike):
            return value
        array = as_array(value)
        return array.view(Column) if isinstance(value, Convertible) else array

    return {name: copied(value) for name, value in data.items()}


def each_array(function: Callable[[Any], Any], value: Any) -> Any:
    """`jax.tree.map` over arrays, but dicts keep their order, on which a model may rely."""
    if type(value) is dict:
        return {name: each_array(function, item) for name, item in value.items()}

    def mapped(leaf: Any) -> Any:
        if type(leaf) is dict:
            return each_array(function, leaf)
        return function(leaf) if isinstance(leaf, np.ndarray | jax.Array) else leaf

    return jax.tree.map(mapped, value, is_leaf=lambda x: type(x) is dict)


class Indexable(np.ndarray):
    """NumPy data that a latent label, or the counter of a scan, may index."""

    def __getitem__(self, index: Any) -> Any:
        parts = index if isinstance(index, tuple) else (index,)
        if any(isinstance(part, jax.core.Tracer) for part in parts):
            return jnp.asarray(np.asarray(self))[index]
        return super().__getitem__(index)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array.view(Indexable) if array.ndim else np.asarray(array)[()]


class Column(Indexable):
    """A table's column as an array, for models that unwrap it themselves."""

    @property
    def values(self) -> np.ndarray:
        return np.asarray(self)

    def to_numpy(self, dtype: Any = None) -> np.ndarray:
        return np.asarray(self, dtype)


def indexable(data: Mapping[str, Any]) -> dict[str, Any]:
    return each_array(lambda x: x.view(Indexable) if type(x) is np.ndarray else x, dict(data))


def in_working_precision(data: Mapping[str, Any]) -> dict[str, Any]:
    """The data with their NaNs marked as raw, and no wider on the device than JAX's floats.

    NumPy data keep their width: the model's own centring then loses nothing, and a comparison such
    as `y <= 0.1` comes out as it does outside.
    """
    real = jnp.result_type(float)

    def cast(value: Any) -> Any:
        if not is_float(value):
            return value
        is_too_wide = isinstance(value, jax.Array) and value.dtype.itemsize > real.itemsize
        if isinstance(value, jax.core.Tracer):
            return value.astype(real) if is_too_wide else value
        has_gaps = np.isnan(np.asarray(value)).any()
        if not (has_gaps or is_too_wide):
            return value
        dtype = min(real, np.promote_types(value.dtype, "f4"), key=lambda x: x.itemsize)
        return _like(value, np.array(value, dtype, subok=True))

    with np.errstate(invalid="ignore"):
        return each_array(cast, dict(data))


def widened(data: Mapping[str, Any]) -> dict[str, Any] | None:
    """The data with narrow floats in JAX's width, or None if there are none.

    Each is read as the decimal that it prints as, and so stays equal to a limit written that way.
    """
    real, changed = jnp.result_type(float), []

    def cast(value: Any) -> Any:
        if not is_float(value) or value.dtype.itemsize >= real.itemsize:
            return value
        changed.append(value)
        if isinstance(value, jax.core.Tracer):
            return value.astype(real)
        return _like(value, np.asanyarray(value).astype("f4").astype("S32").astype(real))

    with np.errstate(invalid="ignore"):
        wide = each_array(cast, dict(data))
    return wide if changed else None


def _like(original: Any, array: np.ndarray) -> Any:
    """A new array with its NaNs marked, where the original was: on the host or on the device."""
    array.view(f"u{array.itemsize}")[np.isnan(array)] = _RAW_NAN[array.itemsize]
    with jax.core.eval_context():
        return jax.device_put(array) if isinstance(original, jax.Array) else array


# Signalling NaNs: copying keeps their bits, and any arithmetic changes them.
_RAW_NAN = {4: 0x7FA0_0001, 8: 0x7FF4_0000_0000_0001}
_WIDENED_RAW_NAN = 0x7FFC_0000_2000_0000


def has_only_raw_nans(array: np.ndarray) -> bool:
    """Whether every NaN came straight from the data, as opposed to NumPy's arithmetic."""
    gaps = array[np.isnan(array)]
    bits = gaps.view(f"u{array.itemsize}").astype("u8")
    return bool(np.all((bits == _RAW_NAN.get(array.itemsize)) | (bits == _WIDENED_RAW_NAN)))
