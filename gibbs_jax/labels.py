"""What a model says about its sites, for people: names of axes and elements, and its priors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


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
    """

    dims: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    coords: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    priors: Mapping[str, str] = field(default_factory=dict)
    hidden: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    def positions(self, site: str, shape: tuple[int, ...]) -> list[Sequence[str] | range]:
        """For each axis of a site, the names of its positions, or else their numbers from 0.

        Names that do not fit the site, as after a user has sliced its draws, are never applied.
        """
        dims = self.dims.get(site, ())
        if len(dims) != len(shape):
            return [range(size) for size in shape]
        named = zip((self.coords.get(dim, ()) for dim in dims), shape, strict=True)
        return [names if len(names) == size else range(size) for names, size in named]


def labels_of(model: Callable[..., Any] | None, data: Mapping[str, Any]) -> Labels:
    """What `model.labels(**data)` returns, if the model has that attribute."""
    describe = getattr(model, "labels", None)
    return describe(**data) if callable(describe) else Labels()
