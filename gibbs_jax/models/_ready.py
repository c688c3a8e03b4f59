"""What a ready model's function returns: a NumPyro model that holds its data."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpyro
from jax.typing import ArrayLike

from gibbs_jax.labels import Labels

NAMES_SHOWN = 12


class ReadyModel(functools.partial):
    """A NumPyro model with its arrays bound as keywords, so that it needs no data.

    Attributes:
        notes: What was done with the data, such as rows left out. Summaries print these.
        keep: The sites that `sample` stores unless told otherwise, or None for all.
    """

    notes: tuple[str, ...] = ()
    keep: tuple[str, ...] | None = None
    _labels = Labels()
    _encode: Callable[[Any, bool], dict[str, Any]] | None = None

    def labels(self, **data: Any) -> Labels:
        return self._labels

    def new_data(self, data: Any = None, *, new_levels: bool = False) -> dict[str, Any]:
        """Keyword arguments with which `Predictive` draws `y`.

        Args:
            data: New rows for a regression, with no need of the response. They get the fitted
                levels, centres and scales. By default the fitted rows are replicated.
            new_levels: Whether a group may have levels that were not fitted. Their effects are
                drawn from the group's distribution.
        """
        if data is None:
            return {"y": None}
        if self._encode is None:
            raise ValueError(
                "Only regressions take new rows. To forecast a series, add missing values to its "
                "end before fitting, and call new_data() with no argument."
            )
        return self._encode(data, new_levels) | {"y": None}

    def __repr__(self) -> str:
        return f"<ready model {self.func.__name__}: {', '.join(self.keywords)}>"


@dataclass
class Names:
    """The labels of a model, gathered while it is built."""

    dims: dict[str, tuple[str, ...]] = field(default_factory=dict)
    coords: dict[str, tuple[str, ...]] = field(default_factory=dict)
    hidden: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    order: list[str] = field(default_factory=list)

    def axis(self, dim: str, positions: Iterable[Any], sites: Sequence[str]) -> None:
        """Give these sites their next axis."""
        self.coords[dim] = tuple(map(str, positions))
        self.dims.update({site: (*self.dims.get(site, ()), dim) for site in sites})

    def working(self, name: str) -> str:
        """The name of a hidden site."""
        self.hidden.append(f"_{name}")
        return self.hidden[-1]

    def attach(self, model: ReadyModel, priors: dict[str, str]) -> ReadyModel:
        model.notes = tuple(self.notes)
        model._labels = Labels(
            self.dims, self.coords, priors, tuple(self.hidden), model.notes, tuple(self.order)
        )
        return model


def report(**sites: ArrayLike) -> None:
    for name, value in sites.items():
        numpyro.deterministic(name, value)


def listed(names: Iterable[Any]) -> str:
    names = [repr(name) for name in names]
    more = f" and {len(names) - NAMES_SHOWN:,} more" if len(names) > NAMES_SHOWN else ""
    return ", ".join(names[:NAMES_SHOWN]) + more


def whole_number(name: str, value: Any, low: int, high: int) -> int:
    if isinstance(value, bool) or value not in range(low, high + 1):
        raise ValueError(f"{name} is {value!r}, but must be a whole number from {low} to {high}.")
    return int(value)
