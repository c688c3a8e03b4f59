"""What a model says about its sites, for people: names of axes and elements, and its priors."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

NAMES_SHOWN = 12


@dataclass(frozen=True)
class Labels:
    """Text only, so that it can be saved with a fit. It never changes a draw.

    Attributes:
        dims: For a site, a name for each of its axes.
        coords: For an axis, a name for each position along it.
        priors: For a site or element, its prior in words. Summaries print these.
        hidden: Working sites. They are stored, but left out of summaries, plots and checks,
            because other sites report the same thing in a form that chains can be compared on.
        notes: Lines that summaries print, such as how many rows were left out.
        order: The sites that summaries, plots and exports show first, in this order.
    """

    dims: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    coords: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    priors: Mapping[str, str] = field(default_factory=dict)
    hidden: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    order: tuple[str, ...] = ()

    def positions(
        self, site: str, shape: tuple[int, ...], origin: int = 0
    ) -> list[Sequence[object]]:
        """For each axis of a site, the names of its positions, or else their numbers.

        Names that do not fit the site, as after a user has sliced its draws, are never applied.
        """
        numbers = [range(origin, origin + size) for size in shape]
        dims = self.dims.get(site, ())
        named = [self.coords.get(dim, ()) for dim in dims] if len(dims) == len(shape) else numbers
        return [x if len(x) == len(y) else y for x, y in zip(named, numbers, strict=True)]


def natural_order(level: Any) -> tuple[list[str], str]:
    """A sort key that puts g2 before g10, whatever the letter case."""
    parts = re.split(r"(\d+)", str(level).casefold())
    return [part.zfill(30) if part.isdecimal() else part for part in parts], str(level)


def listed(names: Iterable[Any]) -> str:
    names = [repr(name) for name in names]
    more = f" and {len(names) - NAMES_SHOWN:,} more" if len(names) > NAMES_SHOWN else ""
    return ", ".join(names[:NAMES_SHOWN]) + more


@runtime_checkable
class Labelled(Protocol):
    """A model that says what its sites are called."""

    def labels(self, **data: Any) -> Labels: ...


def labels_of(model: Callable[..., Any] | None, data: Mapping[str, Any]) -> Labels:
    """What `model.labels(**data)` returns, if the model has that attribute."""
    describe = getattr(model, "labels", None)
    return describe(**data) if callable(describe) else Labels()
