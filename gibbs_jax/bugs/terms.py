"""An expression in all the rows of its relation at once.

The rows form a grid, with an axis for each rectangular loop. An array here has the grid's axes,
at length 1 where it does not vary along them, and then the axes of one row's value.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

Shape = tuple[int, ...]
Selection = tuple[np.ndarray, ...]  # For each axis of a grid, the places along it of some rows.


@dataclass(frozen=True, eq=False)
class Function:
    """`apply(xp, *arrays)`, where `xp` is `jax.numpy` or, if it `takes_numpy`, NumPy."""

    name: str
    apply: Callable[..., Any]
    takes_numpy: bool = True
    signs: tuple[int, ...] = ()  # Of the terms, in a sum.


@dataclass(frozen=True, eq=False)
class Fixed:
    shape: Shape
    values: np.ndarray


@dataclass(frozen=True, eq=False)
class Read:
    """Elements of nodes, by their numbers in the whole model."""

    shape: Shape
    ids: np.ndarray


@dataclass(frozen=True, eq=False)
class Apply:
    shape: Shape
    function: Function
    arguments: tuple[Term, ...]


@dataclass(frozen=True, eq=False)
class Lookup:
    """`table[indices]`, where the indices are not fixed. They count from 1, on its first axes.

    `usable` is 1 for each choice of indices at which the table is defined.
    """

    shape: Shape
    arguments: tuple[Term, ...]  # The table, and then the indices.
    usable: Fixed
    node: str


Term = Fixed | Read | Apply | Lookup


def compact(array: np.ndarray, axes: int | None = None) -> np.ndarray:
    """The array at length 1 along each of its first `axes` along which it does not vary."""
    array = np.asarray(array)
    for axis in range(array.ndim if axes is None else axes):
        if array.shape[axis] > 1:
            first, last = (array[(slice(None),) * axis + (k,)] for k in (slice(1), slice(-1, None)))
            if (first == last).all() and (array == first).all():
                array = first
    return array


def fixed(values: Any, shape: Shape = ()) -> Fixed:
    values = np.asarray(values, float)
    return Fixed(shape, compact(values, values.ndim - len(shape)))


def first_index(flags: np.ndarray) -> Shape:
    return tuple(map(int, np.unravel_index(np.argmax(flags), np.shape(flags))))


def selection(mask: np.ndarray) -> Selection:
    """The rows that a mask marks: as a grid if they form one, and otherwise as a list."""
    axes = range(mask.ndim)
    kept = [np.flatnonzero(mask.any(tuple(k for k in axes if k != axis))) for axis in axes]
    is_grid = np.prod([len(x) for x in kept]) == mask.sum()
    return np.ix_(*kept) if is_grid else np.nonzero(mask)


def picked(array: np.ndarray, rows: Selection, ndim: int | None = None) -> np.ndarray:
    """An array in the selected rows, whose grid has `ndim` axes."""
    ndim = (rows[0].ndim if rows else 0) if ndim is None else ndim
    index = tuple(at if size > 1 else 0 for at, size in zip(rows, array.shape, strict=False))
    found = np.asarray(array[index])
    rest = array.shape[len(rows) :]
    return compact(found.reshape((1,) * (ndim + len(rest) - found.ndim) + found.shape), ndim)


def selected(term: Term, rows: Selection, ndim: int | None = None) -> Term:
    if isinstance(term, Fixed):
        return Fixed(term.shape, picked(term.values, rows, ndim))
    if isinstance(term, Read):
        return Read(term.shape, picked(term.ids, rows, ndim))
    term = replace(term, arguments=tuple(selected(x, rows, ndim) for x in term.arguments))
    if isinstance(term, Lookup):
        return replace(
            term, usable=Fixed(term.usable.shape, picked(term.usable.values, rows, ndim))
        )
    return term


def within(term: Term) -> Iterator[Term]:
    yield term
    for argument in term.arguments if isinstance(term, Apply | Lookup) else ():
        yield from within(argument)


def is_call(term: Term, *names: str) -> bool:
    return isinstance(term, Apply) and term.function.name in names


def reshaped(term: Term, shape: Shape) -> Term:
    """The term with each row's value in another shape."""
    if term.shape == shape:
        return term

    def apply(xp: Any, x: Any) -> Any:
        return x.reshape(x.shape[: x.ndim - len(term.shape)] + shape)

    if isinstance(term, Fixed):
        return Fixed(shape, apply(np, term.values))
    if isinstance(term, Read):
        return Read(shape, apply(np, term.ids))
    return Apply(shape, Function("reshape", apply), (term,))


def without_ones(shape: Shape) -> Shape:
    """JAGS drops every axis of length 1."""
    return tuple(size for size in shape if size != 1)
