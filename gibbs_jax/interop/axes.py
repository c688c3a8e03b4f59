"""Names for the axes of a fit's arrays, chosen so that they can share xarray data sets."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from gibbs_jax.labels import Labels

SAMPLE_DIMS = ("chain", "draw")


class Axes:
    """The user's names come first, then the model's labels, then its plates.

    A name of the user's that does not fit is an error. One of the model's is altered instead.
    """

    def __init__(
        self,
        labels: Labels,
        plates: Mapping[str, Sequence[str | None]],
        dims: Mapping[str, Sequence[str] | str],
        coords: Mapping[str, Any],
        variables: Collection[str],
    ) -> None:
        self._labels, self._plates, self._coords = labels, plates, coords
        self._dims = {name: [x] if isinstance(x, str) else list(x) for name, x in dims.items()}
        self._taken = {*variables, *SAMPLE_DIMS}
        self._stems: set[str] = set()
        self.positions: dict[str, np.ndarray] = {}
        if unknown := [name for name in dims if name not in variables]:
            raise ValueError(
                f"dims names {unknown[0]!r}, which is neither a site nor among the data. "
                f"Choose among: {', '.join(variables)}."
            )

    def of(self, name: str, shape: tuple[int, ...]) -> list[str]:
        """A name for each axis of a variable. `positions` then has its coordinates."""
        if name in self._dims and len(self._dims[name]) != len(shape):
            raise ValueError(
                f"dims gives {name!r} the axes {self._dims[name]}, but it has shape {shape}. "
                "Give one name for each axis, leaving out chain and draw."
            )
        choices = (source.get(name) for source in (self._dims, self._labels.dims, self._plates))
        stems = next((x for x in choices if x and len(x) == len(shape)), [None] * len(shape))
        found: list[str] = []
        for axis, (stem, size) in enumerate(zip(stems, shape, strict=True)):
            stem = stem or f"{name}_dim_{axis}"
            found.append(self.add(stem, self._along(stem, size, name), found))
            if name in self._dims and found[-1] != stem and stem not in stems[:axis]:
                raise ValueError(
                    f"dims calls an axis of {name!r} {stem!r}, but that names a variable or an "
                    f"axis of another length than {size}. Choose another name."
                )
        return found

    def add(self, stem: str, positions: np.ndarray, used: Collection[str] = ()) -> str:
        """`stem`, with a number after it if it is `used` or stands for something else."""
        name, number = stem, 1
        while (
            name in self._taken
            or name in used
            or not np.array_equal(self.positions.setdefault(name, positions), positions)
        ):
            number += 1
            name = f"{stem}_{number}"
        return name

    def check_coords_used(self) -> None:
        if unused := [name for name in self._coords if name not in self._stems]:
            raise ValueError(
                f"coords names {unused[0]!r}, which is no axis. Give a site that axis in `dims`, "
                f"or choose among: {', '.join(sorted(self._stems))}."
            )

    def _along(self, stem: str, size: int, variable: str) -> np.ndarray:
        self._stems.add(stem)
        if stem not in self._coords:
            names = self._labels.coords.get(stem, ())
            return np.asarray(names) if len(names) == size else np.arange(size)
        given = np.asarray(self._coords[stem])
        if given.shape != (size,):
            raise ValueError(
                f"coords gives {given.size} labels for {stem!r}, but {variable!r} has {size} "
                "elements along it. Give one label for each."
            )
        return given
