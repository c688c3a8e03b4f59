"""Checks on the arguments of an update, which may be concrete or traced."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


def as_array(value: Any) -> Any:
    """A list or a table as a NumPy array. Numbers stay as they are, and so stay weakly typed."""
    if isinstance(value, Array | int | float):
        return value
    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))
    return jnp.asarray(value) if is_traced else np.asarray(value)


def require(place: str, need: str, holds: Callable[..., Any], value: Any, *others: Any) -> Any:
    """Return `value`, for each element of which `holds(value, *others)` must be true.

    A concrete value that fails is an error. A traced one turns NaN, so that the chain does too.
    """
    arguments = (value, *others)
    if any(isinstance(argument, jax.core.Tracer) for argument in arguments):
        return jnp.where(holds(*arguments), value, jnp.nan)
    valid = np.asarray(holds(*map(np.asarray, arguments)))
    if not valid.all():
        index = np.argwhere(~valid)[0].tolist()
        found = np.broadcast_to(np.asarray(value), valid.shape)[tuple(index)]
        raise ValueError(f"{place}{index or ''} is {found}, but {need}.")
    return value


def is_finite(value: Any) -> Any:
    return abs(value) < np.inf


def is_positive(value: Any) -> Any:
    return (value > 0) & (value < np.inf)


def site_value(step: str, state: Any, site: str) -> Array:
    """The array that `state` holds for `site`."""
    if not isinstance(state, dict):
        raise TypeError(f"{step} needs a dict as its state, as in {{{site!r}: 0.0}}.")
    if site not in state:
        raise ValueError(
            f"{step} updates {site!r}, but the state has only {list(state)}. "
            "Correct the name, or give the site a starting value."
        )
    return jnp.asarray(as_array(state[site]))
