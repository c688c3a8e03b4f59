"""States: pytrees of arrays whose names, shapes and dtypes stay fixed along a chain."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gibbs_jax.engine.step import State, is_bookkeeping


def named_leaves(tree: Any, root: str = "state") -> dict[str, Any]:
    """The leaves of `tree` by name: `mu` for a dict entry, `theta.0` for a nested one."""
    return {
        jax.tree_util.keystr(path, simple=True, separator=".") or root: leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def is_float(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating)


def is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def strongly_typed(state: State) -> State:
    """Arrays for numbers, typed so that a float32 constant cannot demote them. Call in a trace."""

    def strong(leaf: Any) -> jax.Array:
        if is_key(leaf):
            return leaf
        leaf = jnp.asarray(leaf)
        return lax.convert_element_type(leaf, leaf.dtype) if leaf.weak_type else leaf

    return jax.tree.map(strong, state)


def upcast(tree: Any) -> Any:
    """`tree` with its float arrays in float64. Concrete arrays are converted on the host."""

    def widened(leaf: Any) -> Any:
        if not is_float(leaf) or leaf.dtype == np.float64:
            return leaf
        if isinstance(leaf, jax.core.Tracer):
            return leaf.astype(np.float64)
        return np.asarray(leaf, np.float64)

    return jax.tree.map(widened, tree)


def check_update(who: str, before: State, after: State, *, whole: bool = True) -> None:
    """Refuse an update that changes the form of the state.

    One step of a sweep (`whole=False`) may add entries, and drop bookkeeping, for the next to use.
    """
    if after is None or isinstance(before, Mapping) != isinstance(after, Mapping):
        raise TypeError(
            f"{who} returned {_kind(after)}, but it was given {_kind(before)}. "
            "A step is a function (key, state) -> state: return the whole state."
        )
    old, new = named_leaves(before), named_leaves(after)
    lost = [name for name in old if name not in new and (whole or not is_bookkeeping(name))]
    if lost:
        raise ValueError(
            f"{who} dropped {lost[0]!r} from the state. "
            "Return the whole state, as in {**state, 'name': value}."
        )
    for name, value in new.items():
        if name in old:
            _check_entry(who, name, jax.typeof(old[name]), jax.typeof(value))
        elif whole:
            raise ValueError(
                f"{who} added {name!r} to the state. Give it a starting value in `init`."
            )
    if whole and jax.tree.structure(before) != jax.tree.structure(after):
        raise TypeError(
            f"{who} changed the structure of the state from {jax.tree.structure(before)} "
            f"to {jax.tree.structure(after)}. Return the same containers that it is given."
        )


def _check_entry(who: str, name: str, old: Any, new: Any) -> None:
    if old.shape != new.shape:
        raise ValueError(
            f"{who} changed the shape of {name!r} from {old.shape} to {new.shape}. "
            "Start it with the shape that the step returns, or correct the step."
        )
    if old.dtype != new.dtype:
        raise TypeError(
            f"{who} changed the dtype of {name!r} from {old.dtype} to {new.dtype}. Start it with "
            "the dtype that the step returns (0.0, not 0, for a real), or cast the step's result."
        )


def _kind(state: State) -> str:
    return "None" if state is None else "a dict" if isinstance(state, Mapping) else "no dict"
