"""Renumberings of components and changes of sign that leave a posterior density as it is.

Chains seldom visit all the modes that these make. So draws are folded into one of the equal parts
of space, whose mass is then multiplied. A symmetry is found by comparing densities at a few draws,
and confirmed at many: the sign of a coefficient, say, matters only in the draws that select it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from itertools import combinations, islice
from typing import NamedTuple

import numpy as np

from gibbs_jax.diagnostics.relabelling import assignments, permuted

Points = dict[str, np.ndarray]  # Each site's values, with one axis in front.
Density = Callable[[Points], np.ndarray]

MAX_COMPONENTS = 50
MAX_CANDIDATES = 128  # Of each kind and size.
FREE_SWITCHING = 0.3  # A sign that changes between this share of the draws needs no help.
TRIAL_POINTS, CONFIRMING_POINTS = 4, 400


class Renumbering(NamedTuple):
    """Components that lie along these axes of some sites."""

    axes: Mapping[str, tuple[int, ...]]
    size: int

    @property
    def log_count(self) -> float:
        return math.lgamma(self.size + 1)

    def describe(self) -> str:
        return f"the {self.size}! numberings of the components in {', '.join(self.axes)}"

    def images(self, points: Points) -> list[Points]:
        """Under a swap and a rotation, which together make every order."""
        order, count = np.arange(self.size), len(next(iter(points.values())))
        orders = np.r_[1, 0, order[2:]], np.roll(order, 1)
        return [self._ordered(points, np.tile(x, (count, 1))) for x in orders[: self.size - 1]]

    def folded(self, points: Points, pivot: Points) -> tuple[Points, np.ndarray]:
        """The points numbered as nearly like the `pivot` draws as can be, and which were so."""
        own, usual = self._features(points), self._features(pivot)
        weights = usual.mean(axis=0) / (usual.var(axis=0).mean(axis=0) + 1e-300)
        likeness = np.einsum("kf,njf->nkj", weights - weights.mean(axis=0), np.nan_to_num(own))
        orders = assignments(-likeness)
        return self._ordered(points, orders), np.all(orders == np.arange(self.size), axis=1)

    def _features(self, points: Points) -> np.ndarray:
        """As (point, component, feature). A matrix between components gives its diagonal."""
        found = []
        for name, axes in self.axes.items():
            x = np.moveaxis(points[name], axes, range(1, 1 + len(axes)))
            diagonal: tuple = (slice(None), *[np.arange(self.size)] * len(axes))
            x = x[diagonal]
            found.append(x.reshape(len(x), self.size, -1))
        return np.concatenate(found, axis=-1)

    def _ordered(self, points: Points, orders: np.ndarray) -> Points:
        return points | {x: permuted(points[x], axes, orders) for x, axes in self.axes.items()}


class Reflection(NamedTuple):
    """A change of the sign of some sites' elements together."""

    elements: Mapping[str, np.ndarray]
    log_count: float = math.log(2)

    def describe(self) -> str:
        return f"both signs in {', '.join(self.elements)}"

    def images(self, points: Points) -> list[Points]:
        return [self._signed(points, np.full(len(next(iter(points.values()))), True))]

    def folded(self, points: Points, pivot: Points) -> tuple[Points, np.ndarray]:
        likeness = sum(
            points[name][:, own] @ (usual.mean(axis=0) / (np.mean(usual**2, axis=0) + 1e-300))
            for name, own in self.elements.items()
            for usual in [pivot[name][:, own]]
        )
        is_kept = np.asarray(likeness) >= 0
        return self._signed(points, np.asarray(likeness) < 0), is_kept

    def _signed(self, points: Points, flipped: np.ndarray) -> Points:
        signs = {name: 1 - 2 * np.multiply.outer(flipped, x) for name, x in self.elements.items()}
        return points | {name: points[name] * sign for name, sign in signs.items()}


Symmetry = Renumbering | Reflection


def symmetries(
    density: Density, points: Points, signed: list[str]
) -> tuple[list[Symmetry], list[tuple[Symmetry, Points, np.ndarray]]]:
    """Exact ones, on different elements; and the others' images of some draws, with densities.

    `signed` are the sites that have no bounds.
    """
    points, many = some_of(points, TRIAL_POINTS), some_of(points, CONFIRMING_POINTS)
    usual = cache(lambda: density(many))
    shapes = {name: x.shape[1:] for name, x in points.items()}
    reflections = _reflections({name: shapes[name] for name in signed})
    first = {name: x[:1] for name, x in many.items()}
    stuck = (x for x in reflections if np.diff(x.folded(many, first)[1]).mean() < FREE_SWITCHING)
    candidates: list[Symmetry] = [*_renumberings(shapes), *stuck]
    images = [[points], *(candidate.images(points) for candidate in candidates)]
    flat = [image for own in images for image in own]
    found = density({name: np.concatenate([x[name] for x in flat]) for name in points})
    ends = np.cumsum([len(own) for own in images])[:-1]
    heights, *others = np.split(found.reshape(len(flat), -1), ends)
    exact, inexact = list[Symmetry](), []
    taken = {name: np.zeros(shape, bool) for name, shape in shapes.items()}
    for candidate, own, logs in zip(candidates, images[1:], others, strict=True):
        used = (
            dict.fromkeys(candidate.axes, np.True_)
            if isinstance(candidate, Renumbering)
            else candidate.elements
        )
        is_free = not any(np.any(taken[name] & x) for name, x in used.items())
        is_exact = is_free and _are_equal(logs, heights)
        if is_exact and all(_are_equal(density(x), usual()) for x in candidate.images(many)):
            exact.append(candidate)
            taken |= {name: taken[name] | x for name, x in used.items()}
        else:
            inexact += [(candidate, *pair) for pair in zip(own, logs, strict=True)]
    return exact, inexact


def some_of(points: Points, count: int) -> Points:
    """No more than `count`, evenly spaced."""
    return {name: x[:: max(1, len(x) // count)][:count] for name, x in points.items()}


def _are_equal(logs: np.ndarray, others: np.ndarray) -> bool:
    return np.allclose(logs, others, rtol=1e-9, atol=1e-5)


def _subsets(items: list) -> Iterator[tuple]:
    """The smallest and the largest first, as far as the limit."""
    sizes = sorted(range(1, len(items) + 1), key=lambda k: min(k - 1, len(items) - k))
    found = islice((x for k in sizes for x in combinations(items, k)), MAX_CANDIDATES)
    return iter(sorted(found, key=len))


def _axes_by_length(shapes: Mapping[str, tuple[int, ...]]) -> dict[int, list[tuple[str, int]]]:
    found: dict[int, list[tuple[str, int]]] = {}
    for name, shape in shapes.items():
        for axis, size in enumerate(shape, 1):
            found.setdefault(size, []).append((name, axis))
    return {size: axes for size, axes in found.items() if 2 <= size <= MAX_COMPONENTS}


def _renumberings(shapes: Mapping[str, tuple[int, ...]]) -> Iterator[Renumbering]:
    for size, axes in _axes_by_length(shapes).items():
        for subset in _subsets(axes):
            own = {name: tuple(axis for x, axis in subset if x == name) for name, _ in subset}
            yield Renumbering(own, size)


def _reflections(shapes: Mapping[str, tuple[int, ...]]) -> Iterator[Reflection]:
    """Of one component in a site or in all that have as many, and then of whole sites."""
    for size, axes in _axes_by_length(shapes).items():
        subsets = dict.fromkeys([*((x,) for x in axes), tuple(axes)])
        for subset, k in islice(((x, k) for x in subsets for k in range(size)), MAX_CANDIDATES):
            yield Reflection(
                {name: np.indices(shapes[name])[axis - 1] == k for name, axis in subset}
            )
    for names in _subsets([*shapes]):
        yield Reflection({name: np.ones(shapes[name], bool) for name in names})
