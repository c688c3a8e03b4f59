"""A start and a sweep, bundled for `sample`."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial, register_pytree_node_class

from gibbs_jax.engine.state import in_default_float, is_float, named_leaves, strongly_typed
from gibbs_jax.engine.step import Key, State, Step, as_pytree, tuning, without_bookkeeping
from gibbs_jax.errors import UnknownSiteError

Values = Callable[[State], dict[str, jax.Array]]


@register_pytree_node_class
class Sampler:
    """Everything that `sample` needs to run chains.

    Args:
        init: One state for all chains, or a function `key -> state`.
        sweep: The step `(key, state) -> state` to repeat.
        warmup: The step to repeat while warming up; by default, `sweep` with its tuning on.
        values: A function `state -> {name: array}` of what to store; by default, the entries
            of the state whose names do not start with "_".

    All four are available as callable attributes, so `sampler.init(key)` is always a state.
    """

    default_warmup: int = 1000

    def __init__(
        self,
        init: State | Callable[[Key], State],
        sweep: Step,
        warmup: Step | None = None,
        values: Values | None = None,
    ):
        for name, function in {"sweep": sweep, "warmup": warmup, "values": values}.items():
            if not callable(function) and (function is not None or name == "sweep"):
                raise TypeError(
                    f"Sampler(init, sweep, warmup, values): `{name}` must be a function, "
                    f"not a {type(function).__name__}."
                )
        self._parts = tuple(map(as_pytree, (as_function_of_key(init), sweep, warmup, values)))

    @property
    def init(self) -> Callable[[Key], State]:
        return self._parts[0]

    @property
    def sweep(self) -> Step:
        return self._parts[1]

    @property
    def warmup(self) -> Step:
        return as_pytree(tuning(self.sweep)) if self._parts[2] is None else self._parts[2]

    @property
    def values(self) -> Values:
        return Partial(_sites) if self._parts[3] is None else self._parts[3]

    @property
    def model(self) -> Callable[..., Any] | None:
        """The NumPyro model that the sampler was derived from, if any."""
        return None

    @property
    def data(self) -> dict[str, Any]:
        """That model's keyword arguments."""
        return {}

    def in_working_precision(self) -> "Sampler":
        """This sampler with its data and its start in JAX's current default widths."""
        init, *others = in_default_float(self._parts)
        return self.tree_unflatten(None, (Partial(_start_in_default_widths, init), *others))

    def select(self, names: tuple[str, ...] | None) -> Values:
        """A function from the state to the named values; None means all of them."""
        return self.values if names is None else Partial(_selection(names), self.values)

    def check_start(self, state: State) -> None:
        """Raise if one chain's starting state, given as NumPy arrays, cannot be used."""
        for name, value in named_leaves(without_bookkeeping(state)).items():
            if is_float(value) and not np.isfinite(value).all():
                raise ValueError(
                    f"Site {name!r} starts at {value[~np.isfinite(value)][0]}. "
                    "Give it a finite starting value in `init`."
                )

    def check_draws(self, draws: Mapping[str, Any], last_state: State) -> None:
        """Raise if a finished run shows that it sampled another density than its model's."""

    def tree_flatten(self) -> tuple[tuple[Any, ...], Any]:
        return self._parts, None

    @classmethod
    def tree_unflatten(cls, _: Any, parts: Any) -> "Sampler":
        sampler = object.__new__(cls)
        sampler._parts = tuple(parts)
        return sampler


def as_function_of_key(init: State | Callable[[Key], State]) -> Callable[[Key], State]:
    return init if callable(init) else Partial(_fixed_start, init)


def _fixed_start(state: State, key: Key) -> State:
    return strongly_typed(state)


def _start_in_default_widths(init: Callable[[Key], State], key: Key) -> State:
    # Arrays made before x64 was switched on have 32 bits, but what the steps return will have 64.
    state = in_default_float(strongly_typed(init(key)))
    return jax.tree.map(lambda x: x.astype(int) if x.dtype == np.int32 else x, state)


def _sites(state: State) -> dict[str, jax.Array]:
    return named_leaves(without_bookkeeping(state))


def _selection(names: tuple[str, ...]) -> Callable[[Values, State], dict[str, jax.Array]]:
    def selected(values: Values, state: State) -> dict[str, jax.Array]:
        available = named_leaves(values(state))
        for name in names:
            if name not in available:
                raise UnknownSiteError(name, list(available))
        return {name: available[name] for name in names}

    return selected
