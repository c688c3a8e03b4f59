"""What a step is: a pure function `(key, state) -> state`, with four optional attributes.

- `prepare(state)` adds the step's missing bookkeeping entries and refreshes what it caches.
- `warmup` is the same update, but it also tunes.
- `looped` is the same update, for a prepared state that nothing else has touched since.
- `report(state)` gives named figures, such as an acceptance rate. A figure may be a `Doubt`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax

from gibbs_jax.partials import innermost

Key = jax.Array
State = Any
Step = Callable[[Key, State], State]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Doubt:
    """A figure of `report` that puts the draws in doubt wherever `count` is above zero.

    The `ConvergenceWarning` then shows `message`: whole sentences, which name the sites.
    """

    count: Any
    message: str = field(metadata={"static": True})


def prepare(step: Step, state: State) -> State:
    """`state` with the bookkeeping that `step` needs."""
    hook = getattr(step, "prepare", None)
    return state if hook is None else hook(state)


def preparer(warmup: Step, step: Step) -> Step:
    """Who prepares the state for warm-up: a form with no `prepare` shares its step's entries."""
    return warmup if getattr(warmup, "prepare", None) else step


def tuning(step: Step) -> Step:
    """The form of `step` that also tunes, or `step` if it has nothing to tune."""
    form = getattr(step, "warmup", None)
    return step if form is None else form


def looped(step: Step) -> Step:
    """The form of `step` to repeat on a prepared state."""
    form = getattr(step, "looped", None)
    return step if form is None else form


def report(step: Step, state: State) -> dict[str, Any]:
    """The figures that `step` keeps about itself in `state`."""
    hook = getattr(step, "report", None)
    return {} if hook is None else dict(hook(state))


def counts(figures: Mapping[str, Any]) -> dict[str, Any]:
    """The figures of `report` as plain arrays."""
    return {name: x.count if isinstance(x, Doubt) else x for name, x in figures.items()}


def doubts(figures: Mapping[str, Any]) -> dict[str, Doubt]:
    """The doubts among the figures of `report`. Divergences and failures need no message."""
    return {
        name: x if isinstance(x, Doubt) else Doubt(x, "")
        for name, x in figures.items()
        if isinstance(x, Doubt) or name.endswith(("divergences", "failures"))
    }


def is_bookkeeping(name: object) -> bool:
    return isinstance(name, str) and name.startswith("_")


def without_bookkeeping(state: State) -> State:
    """A dict state without its entries that start with "_"; any other state as it is."""
    if not isinstance(state, Mapping):
        return state
    return {name: value for name, value in state.items() if not is_bookkeeping(name)}


def name_of(step: object) -> str:
    """What to call `step` in a message."""
    step = innermost(step)
    return getattr(step, "__name__", type(step).__name__)


@jax.tree_util.register_static
class Static:
    """A plain function as a pytree without leaves. Unlike `Partial`, it keeps its attributes."""

    def __init__(self, func: Callable[..., Any]):
        self.func = func

    def __call__(self, *args: Any) -> Any:
        return self.func(*args)

    def __getattr__(self, name: str) -> Any:
        if name == "func" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.func, name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self.func == other.func

    def __hash__(self) -> int:
        return hash(type(self.func))  # a callable object need not be hashable


def as_pytree(function: Any) -> Any:
    """`function` in a form that can be an argument of `jit` and `vmap`."""
    is_plain = callable(function) and jax.tree_util.all_leaves([function])
    return Static(function) if is_plain else function
