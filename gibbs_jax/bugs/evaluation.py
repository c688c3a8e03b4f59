"""Terms as array operations, spelled as a person would write them, so that the planner sees them.

A value here may lack leading axes of its grid. Regular subscripts become slices and reshapes.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from gibbs_jax.bugs.pieces import NO_PIECE, Graph
from gibbs_jax.bugs.terms import Apply, Fixed, Lookup, Read, Term, compact, is_call

MAX_RUNS = 8  # of elements from one source, that are joined without a gather


def trimmed(shape: Sequence[int], rank: int = 0) -> tuple[int, ...]:
    """Without leading axes of length 1, but with the last `rank` axes."""
    first = next((k for k, size in enumerate(shape) if size != 1), len(shape))
    return tuple(shape[min(first, len(shape) - rank) :])


def take(xp: Any, array: Any, places: np.ndarray) -> Any:
    """Something that broadcasts to `array.ravel()[places]`."""
    places = compact(places)
    shape = trimmed(places.shape)
    if places.size == array.size and np.array_equal(places.ravel(), np.arange(places.size)):
        return array.reshape(shape)
    if isinstance(array, np.ndarray | np.generic):
        return np.reshape(array.reshape(-1)[places], shape)
    array = array.reshape([size for size in array.shape if size > 1])
    index = [compact(k) for k in np.unravel_index(places.reshape(shape), array.shape)]
    along = [[axis for axis, size in enumerate(k.shape) if size > 1] for k in index]
    axes = [axis for own in along for axis in own]
    if len(set(axes)) == len(axes) and all(len(own) < 2 for own in along):
        array = array[tuple(_as_slice(k.ravel()) if k.size > 1 else k.item() for k in index)]
        for axis, k in enumerate(k.ravel() for k in index if k.size > 1):
            array = array if _as_slice(k) != slice(None) else array[(slice(None),) * axis + (k,)]
        return (array if axes == sorted(axes) else array.transpose(np.argsort(axes))).reshape(shape)
    whole = 0  # Last axes that are kept as they are, as those of vectors and matrices.
    while whole < min(len(index), len(shape)) - 1:
        last, k = len(shape) - 1 - whole, index[-1 - whole]
        is_alone = along[-1 - whole] == [last] and axes.count(last) == 1
        if not is_alone or not np.array_equal(k.ravel(), np.arange(array.shape[-1 - whole])):
            break
        whole += 1
    rows = [k.reshape(k.shape[: k.ndim - whole]) for k in index[: len(index) - whole]]
    return array[tuple(rows)].reshape(shape)


def _as_slice(places: np.ndarray) -> slice:
    """The whole axis, unless the places are evenly spaced."""
    step = int(places[1] - places[0])
    is_even = step > 0 and np.all(np.diff(places) == step)
    return slice(int(places[0]), int(places[-1]) + 1, step) if is_even else slice(None)


class Evaluator:
    """Holds the value of each piece so far, by its number. A site's is as NumPyro has it."""

    xp: Any = jnp
    filler = 1.0  # For the elements of a table that nothing defines, which are never used.

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.values: dict[int, Any] = {}
        self.known: dict[Term, Any] = {}

    def term(self, term: Term) -> Any:
        if term not in self.known:
            if isinstance(term, Fixed):
                value = term.values.reshape(trimmed(term.values.shape, len(term.shape)))
            elif isinstance(term, Read):
                value = self.read(term)
            else:
                value = self.apply(term) if isinstance(term, Apply) else self.look_up(term)
            self.known[term] = value
        return self.known[term]

    def apply(self, term: Apply) -> Any:
        return term.function.apply(
            self.xp, *(self.xp.asarray(self.term(x)) for x in term.arguments)
        )

    def read(self, term: Read, raw: bool = False) -> Any:
        """With `raw`, the values of discrete sites stay integers, and count as NumPyro's do."""
        value = self._assembled(term.ids, raw)
        shape = np.broadcast_shapes(np.shape(value), term.shape)
        return value if shape == np.shape(value) else self.xp.broadcast_to(value, shape)

    def origin(self, ids: np.ndarray) -> int | None:
        """What raw values lack, if these elements are all of discrete sites that agree on it."""
        found = {x.origin if x and x.is_discrete else None for x in self.graph.laws_of(ids)}
        return found.pop() if len(found) == 1 else None

    def look_up(self, term: Lookup) -> Any:
        table, *indices = term.arguments
        values, count = jnp.asarray(self.term(table)), len(indices)
        index = [self._index(x) for x in indices]
        if values.ndim == len(table.shape):
            return values[tuple(index)]
        flat = index[0]
        for k, size in zip(index[1:], table.shape[1:count], strict=True):
            flat = flat * size + k
        rank, grid = len(term.shape), values.shape[: values.ndim - len(table.shape)]
        ndim = max(len(grid), flat.ndim)
        values = values.reshape((1,) * (ndim - len(grid)) + grid + (-1, *term.shape))
        flat = flat.reshape((1,) * (ndim - flat.ndim) + flat.shape + (1,) * (1 + rank))
        return jnp.take_along_axis(values, flat, ndim).squeeze(ndim)

    def _index(self, term: Term) -> Any:
        """Integers from 0. A label with 1 added, as BUGS needs it, is used as it was drawn."""
        shift = np.array(-1)
        if isinstance(term, Apply) and is_call(term, "+") and term.function.signs == (1, 1):
            other, constant = sorted(term.arguments, key=lambda x: isinstance(x, Fixed))
            if isinstance(constant, Fixed) and not np.any(constant.values % 1):
                term, shift = other, shift + self.term(constant).astype(int)
        if isinstance(term, Read) and (origin := self.origin(term.ids)) is not None:
            index, shift = jnp.asarray(self.read(term, raw=True)), shift + origin
        else:
            index = jnp.asarray(self.term(term)).astype(int)
        return index + shift if shift.any() else index

    def _source(self, number: int, ids: np.ndarray) -> tuple[Any, np.ndarray]:
        """An array that holds some elements of one owner, and their places in it."""
        if number == NO_PIECE:
            values = self.graph.values[ids]
            values = np.where(np.isnan(values), self.filler, values)
            distinct, places = np.unique(values, return_inverse=True)
            return distinct, places.reshape(ids.shape)
        array, places = self.values[number], self.graph.places[ids]
        full = self.graph.pieces[number].ids.shape
        if array.size < math.prod(full):
            shape = (1,) * (len(full) - array.ndim) + array.shape
            places = np.ravel_multi_index(np.unravel_index(places, full), shape, mode="clip")
        return array, np.asarray(places)

    def _as_in_jags(self, number: int, array: Any, raw: bool) -> Any:
        law = None if number == NO_PIECE else self.graph.pieces[number].law
        if raw or law is None or not law.is_discrete:
            return array
        return array.astype(float) + law.origin if law.origin else array.astype(float)

    def _assembled(self, ids: np.ndarray, raw: bool) -> Any:
        xp, numbers = self.xp, self.graph.owners_of(ids)
        if len(numbers) == 1:
            return self._as_in_jags(numbers[0], take(xp, *self._source(numbers[0], ids)), raw)
        owners = compact(self.graph.owners[ids])
        axis = int(np.argmax(owners.shape))
        ends = [0, *(np.flatnonzero(np.diff(owners.ravel())) + 1), owners.size]
        if owners.size == owners.shape[axis] and len(ends) <= MAX_RUNS + 1:
            runs = [self._assembled(run, raw) for run in np.split(ids, ends[1:-1], axis)]
            shapes = [(1,) * (ids.ndim - np.ndim(x)) + np.shape(x) for x in runs]
            shape = list(np.max(shapes, axis=0))
            parts = []
            for run, (start, stop) in zip(runs, itertools.pairwise(ends), strict=True):
                shape[axis] = stop - start
                parts.append(xp.broadcast_to(run, trimmed(shape, ids.ndim - axis)))
            return xp.concatenate(parts, axis - ids.ndim)
        owners, places, parts = self.graph.owners[ids], np.zeros(ids.shape, int), []
        for number in numbers:
            array, own = self._source(number, ids[owners == number])
            used, own = np.unique(own, return_inverse=True)
            places[owners == number] = own + sum(part.size for part in parts)
            parts.append(self._as_in_jags(number, take(xp, array, used), raw).reshape(-1))
        return take(xp, xp.concatenate(parts), places)
