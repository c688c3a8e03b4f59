"""The shape, dtype and parameter conventions that all the variates share."""

import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

Shape = tuple[int, ...]
ShapeLike = int | Sequence[int] | None


def float_dtype(dtype: DTypeLike | None) -> np.dtype:
    """The dtype asked for, or JAX's default float."""
    resolved = jax.dtypes.canonicalize_dtype(float if dtype is None else dtype)
    if resolved not in (np.float32, np.float64):
        raise ValueError(f"Variates are float32 or float64, but dtype is {resolved}.")
    return resolved


def result_shape(name: str, shape: ShapeLike, **parameters: Shape) -> Shape:
    """The shape asked for, or else the one that the parameters' shapes broadcast to."""
    wanted = None if shape is None else tuple(map(operator.index, np.atleast_1d(shape)))
    try:
        common = np.broadcast_shapes(wanted or (), *parameters.values())
    except ValueError:
        common = None
    if common is None or wanted not in (None, common):
        given = ", ".join(f"{label} has shape {dims}" for label, dims in parameters.items())
        goal = "to one shape" if wanted is None else f"to shape={wanted}"
        raise ValueError(f"{name}: the parameters must broadcast {goal}, but {given}.")
    return common


def elementwise(
    name: str, shape: ShapeLike, dtype: DTypeLike | None, **parameters: ArrayLike
) -> tuple[Shape, list[Array]]:
    """The result's shape, and the parameters as arrays of the result's dtype."""
    arrays = {label: jnp.asarray(value, float_dtype(dtype)) for label, value in parameters.items()}
    shapes = {label: array.shape for label, array in arrays.items()}
    return result_shape(name, shape, **shapes), list(arrays.values())


def positive(value: Array) -> Array:
    """Whether each element is finite and above zero."""
    return (value > 0) & (value < np.inf)
