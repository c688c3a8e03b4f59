"""States: pytrees of arrays whose names, shapes and dtypes stay fixed along a chain."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gibbs_jax.engine.graph import Node
from gibbs_jax.engine.step import State, is_bookkeeping

_TYPED = (np.ndarray, np.generic, Node, jax.core.ShapedArray, jax.ShapeDtypeStruct, jax.Array)


def named_leaves(tree: Any) -> dict[str, Any]:
    """The leaves of `tree` by name: `mu` for a dict entry, `theta.0` for a nested one."""
    named = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        name = jax.tree_util.keystr(path, simple=True, separator=".") or "state"
        if name in named:
            raise ValueError(f"Two entries of the state are both called {name!r}. Rename one.")
        named[name] = leaf
    return named


def same_structure(first: Any, second: Any) -> bool:
    structure: Any = jax.tree.structure(first)
    return structure == jax.tree.structure(second)


def is_float(leaf: Any) -> bool:
    return isinstance(leaf, _TYPED) and jnp.issubdtype(leaf.dtype, jnp.floating)


def fixed_key(number: int) -> jax.Array:
    """A key that counts as data, so that a program does the work on it once, as it is traced."""
    words: Any = np.array([0, number], np.uint32)
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def is_key(leaf: Any) -> bool:
    return isinstance(leaf, _TYPED) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def strongly_typed(state: State) -> State:
    """Arrays for numbers, typed so that a float32 constant cannot demote them. Call in a trace."""

    def strong(leaf: Any) -> jax.Array:
        if is_key(leaf):
            return leaf
        leaf = jnp.asarray(leaf)
        return lax.convert_element_type(leaf, leaf.dtype) if leaf.weak_type else leaf

    return jax.tree.map(strong, state)


def without_keys(tree: Any) -> Any:
    """`tree` with its random keys as integers, which NumPy can hold."""
    return jax.tree.map(lambda leaf: jax.random.key_data(leaf) if is_key(leaf) else leaf, tree)


def with_keys(raw: Any, like: Any) -> Any:
    """Undo `without_keys`, given a pytree of things with the original dtypes."""

    def wrapped(leaf: Any, original: Any) -> Any:
        if not is_key(original):
            return leaf
        found: list[Any] = []  # Only a key, and not its dtype, will tell its generator.
        example = jax.ShapeDtypeStruct((), original.dtype)
        jax.eval_shape(lambda key: found.append(jax.random.key_impl(key)), example)
        return jax.random.wrap_key_data(leaf, impl=found[0])

    return jax.tree.map(wrapped, raw, like)


def nbytes(arrays: Any) -> int:
    """The total size of a pytree of arrays, or of things with their shapes and dtypes."""
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(arrays))


def in_default_float(tree: Any) -> Any:
    """`tree` with its floats in JAX's current width. Concrete arrays are converted on the host."""
    real = jnp.result_type(float)

    def cast(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray | np.integer) and leaf.dtype.kind in "iu":
            held = leaf.astype(jax.dtypes.canonicalize_dtype(leaf.dtype), copy=False)
            if held.dtype != leaf.dtype and (wrapped := held != leaf).any():
                raise ValueError(
                    f"The integer {np.asarray(leaf)[wrapped][0]:,} does not fit in the 32 bits "
                    "that go with float32. Leave `dtype` at float64."
                )
        if not is_float(leaf) or leaf.dtype == real:
            return leaf
        return leaf.astype(real) if isinstance(leaf, jax.core.Tracer) else np.asarray(leaf, real)

    return jax.tree.map(cast, tree)


def checked_update(who: str, before: State, after: State, *, whole: bool = True) -> State:
    """`after`, unless the update changed the form of the state.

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
    if whole and (added := [name for name in new if name not in old]):
        raise ValueError(
            f"{who} added {added[0]!r} to the state. Give it a starting value in `init`."
        )
    tree: Any = jax.tree.structure(after)
    if whole and not same_structure(before, after):
        raise TypeError(
            f"{who} changed the structure of the state from {jax.tree.structure(before)} "
            f"to {tree}. Return the same containers that it is given."
        )
    return tree.unflatten(
        _checked_entry(who, name, old[name], value) if name in old else value
        for name, value in new.items()
    )


def _checked_entry(who: str, name: str, before: Any, after: Any) -> Any:
    if after is before:
        return after
    old, new = jax.typeof(before), jax.typeof(after)
    if old.shape != new.shape:
        raise ValueError(
            f"{who} changed the shape of {name!r} from {old.shape} to {new.shape}. "
            "Start it with the shape that the step returns, or correct the step."
        )
    if old.dtype == new.dtype:
        return after
    # These two differences come from the x64 flag, not from the step, and the cast loses nothing.
    is_python_number = new.weak_type and not is_key(old) and new.dtype.kind == old.dtype.kind
    if is_python_number or (new.dtype, old.dtype) == (np.int32, np.int64):
        return lax.convert_element_type(after, old.dtype)
    raise TypeError(
        f"{who} changed the dtype of {name!r} from {old.dtype} to {new.dtype}. Start it with "
        "the dtype that the step returns (0.0, not 0, for a real), or cast the step's result."
    )


def _kind(state: State) -> str:
    return "None" if state is None else "a dict" if isinstance(state, Mapping) else "no dict"
