"""From an expression and the rows of its relation to a term, with every subscript checked."""

from __future__ import annotations

import difflib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from gibbs_jax.bugs.arrays import MAX_ELEMENTS, NodeArray, Rows
from gibbs_jax.bugs.functions import ELEMENTWISE, FUNCTIONS, Misuse, call
from gibbs_jax.bugs.laws import LAW_FUNCTIONS
from gibbs_jax.bugs.syntax import Call, Expression, Name, Number, Relation, text
from gibbs_jax.bugs.terms import (
    Fixed,
    Lookup,
    Read,
    Shape,
    Term,
    compact,
    first_index,
    fixed,
    selection,
)
from gibbs_jax.errors import ModelError

T = TypeVar("T")
Lengths = list[np.ndarray]  # Of each slice in an expression that is padded, by row.
_PADDING = {"sum": 0.0, "mean": 0.0, "inprod": 0.0, "prod": 1.0, "max": None, "min": None}


class Unsettled(ModelError):
    """A value or shape is needed that the data do not fix, or not yet."""


class Ragged(Exception):
    """A slice has these lengths, by row, so its rows must be taken in groups."""


class Subscript(NamedTuple):
    """A term that counts from 1, or None for a blank. Padding repeats a slice's last place."""

    term: Term | None
    lengths: np.ndarray | None = None


def by_length(rows: Rows, work: Callable[[Rows], T]) -> Iterator[T]:
    try:
        yield work(rows)
    except Ragged as ragged:
        lengths = np.broadcast_to(ragged.args[0], rows.grid)
        for length in np.unique(lengths):
            yield from by_length(rows.selected(selection(lengths == length)), work)


def nearest(name: str, known: Iterable[str]) -> str:
    by_case = {each.lower(): each for each in known if each != name}
    close = difflib.get_close_matches(name.lower(), by_case, 1, 0.75)
    return f" Perhaps you mean {by_case[close[0]]}." if close else ""


@dataclass
class Scope:
    """Some rows of a relation.

    Until it `is_final`, not all elements have been listed. A value that is not known is then NaN,
    or else its term is not `Fixed`. A `hasty` scope takes an array's shape to be what it is so far.
    """

    arrays: Mapping[str, NodeArray]
    relation: Relation
    rows: Rows
    is_final: bool = False
    hasty: bool = False

    def error(self, cause: str, remedy: str, where: np.ndarray | None = None) -> ModelError:
        """An error in the first row that `where` marks."""
        counters = None if where is None else self.rows.at(first_index(where))
        return self.relation.error(cause, remedy, text(self.relation.target, counters))

    def term(self, x: Expression, lengths: Lengths | None = None) -> Term:
        """Slices of unequal length are padded if there is a list to note their `lengths` in."""
        if isinstance(x, Number):
            return self.constant(x.value)
        if isinstance(x, Name):
            if x.subscripts is None and x.name in self.rows.counters:
                return Fixed((), self.rows.counters[x.name].astype(float))
            return self._node(x, lengths)
        if x.name == ":":
            values, counts = self._range(x)
            if counts is not None:
                raise Ragged(counts)
            return values
        if x.name in ("length", "dim") and len(x.arguments) == 1:
            return self._extent(x)
        try:
            return self._call(x, lengths)
        except Misuse as misuse:
            cause = f"in {text(x)}, {x.name} {misuse}."
            error = self.error(cause, "Check the arguments and their subscripts.")
            raise error if self.is_final else Unsettled(*error.args) from None

    def constant(self, values: float | Shape | np.ndarray) -> Fixed:
        shape = np.shape(values)
        return Fixed(shape, np.asarray(values, float).reshape((1,) * len(self.rows.grid) + shape))

    def axis(self, size: int) -> Fixed:
        """The subscripts that a blank stands for."""
        return self.constant(np.arange(1, size + 1) if size > 1 else 1)

    def padded(
        self, xs: Iterable[Expression], filler: float | None
    ) -> tuple[list[Term], Term | None]:
        """Vectors with a filler beyond each row's own length, and those lengths if they differ."""
        lengths: Lengths = []
        terms = [self.term(x, lengths) for x in xs]
        if not lengths:
            return terms, None
        if any(np.any(other != lengths[0]) for other in lengths):
            raise Ragged(np.broadcast_arrays(*lengths)[0] * MAX_ELEMENTS + sum(lengths))
        width = int(lengths[0].max())
        is_own = fixed(np.arange(width) < lengths[0][..., None], (width,))
        if filler is not None:
            terms[0] = self._known("ifelse", is_own, terms[0], self.constant(filler))
        return terms, fixed(lengths[0])

    def whole(self, x: Expression, role: str) -> Fixed:
        """Whole numbers that the data fix."""
        term = self.term(x)
        if not isinstance(term, Fixed) or np.isnan(term.values).any():
            remedy = "Give it in the data, without NA. In a batch, all members must share it."
            error = self.error(f"{role} {text(x)} is not fixed by the data.", remedy)
            raise Unsettled(*error.args)
        return self._rounded(term, x, role)

    def looped(self, counter: str, values: Expression) -> Rows:
        if not isinstance(values, Call) or values.name != ":":
            term = self.whole(values, "the loop's range")
            listed = term.values.reshape(*term.values.shape[: len(self.rows.grid)], -1)
            self.check_size(self.rows.size * listed.shape[-1], f"the loop over {text(values)}")
            return self.rows.looped(counter, listed)
        starts, counts = self._counts(values, "the loop's bound")
        total = np.broadcast_to(counts, self.rows.grid).sum()
        self.check_size(total, f"the loop over {text(values)}")
        if compact(counts).size > 1:
            return self.rows.raggedly_looped(counter, starts, counts.astype(int))
        return self.rows.looped(counter, starts[..., None] + np.arange(counts.max()))

    def check_size(self, size: float, what: str) -> None:
        if not size <= MAX_ELEMENTS:
            cause = f"{what} takes {size:,.0f} elements, and the limit is {MAX_ELEMENTS:,}."
            raise self.error(cause, "Check its bounds against the data.")

    def array(self, x: Name) -> NodeArray:
        if x.name not in self.arrays:
            remedy = (
                f"Give it in the data, or define it with ~ or <-.{nearest(x.name, self.arrays)}"
            )
            raise self.error(f"{x.name} is not defined.", remedy)
        return self.arrays[x.name]

    def subscripts(self, x: Name) -> list[Subscript]:
        array = self.array(x)
        written = x.subscripts or (None,) * len(array.shape)
        if array.values.size and len(written) != len(array.shape):
            cause = f"{text(x)} has {len(written)} subscripts, but {x.name} has {len(array.shape)}."
            raise self.error(cause, f"Its shape is {list(array.shape)}.")
        return [self._subscript(each) for each in written]

    def places(self, x: Name, terms: list[Fixed], limits: Shape | None) -> list[np.ndarray]:
        """For each axis of an array, the places from 0 that fixed subscripts pick along it."""
        shape, before = sum((term.shape for term in terms), ()), 0
        places = []
        for term in terms:
            own = (1,) * before + term.shape + (1,) * (len(shape) - before - len(term.shape))
            places.append(term.values.reshape(term.values.shape[: len(self.rows.grid)] + own) - 1)
            before += len(term.shape)
        self.check_size(math.prod(np.broadcast_shapes(*(k.shape for k in places))), text(x))
        for axis, place in enumerate(places):
            if (outside := (place < 0) | (place >= (limits[axis] if limits else np.inf))).any():
                array = self.arrays[x.name]
                extent = f"{x.name} has shape {list(limits)}" if limits else "subscripts start at 1"
                element = array.element(_at(places, outside))
                cause = f"{text(x)} is {element}, which is out of range: {extent}."
                raise self.error(cause, "Check the loop's bounds and the data.", outside)
        return places

    def _rounded(self, term: Fixed, x: Expression, role: str) -> Fixed:
        nearby = np.round(term.values)
        with np.errstate(invalid="ignore"):
            broken = (np.abs(term.values - nearby) > 1e-9) | np.isinf(nearby)
        if broken.any():
            cause = f"{role} {text(x)} is {term.values[broken][0]:.15g}, which is not whole."
            raise self.error(cause, "Correct it, or use round or trunc.", broken)
        return Fixed(term.shape, nearby)

    def _counts(self, x: Call, role: str) -> tuple[np.ndarray, np.ndarray]:
        first, last = (self.whole(end, role) for end in x.arguments)
        if first.shape or last.shape:
            raise self.error(f"an end of {text(x)} is an array.", "Give it a subscript.")
        return first.values, np.maximum(last.values - first.values + 1, 0)

    def _range(self, x: Call) -> tuple[Fixed, np.ndarray | None]:
        starts, counts = self._counts(x, "the bound")
        if not counts.all():
            remedy = "Only a loop's range may be empty. Write that case separately."
            raise self.error(f"the range {text(x)} is empty.", remedy, counts == 0)
        self.check_size(counts.max() * counts.size, f"the range {text(x)}")
        width, counts = int(counts.max()), compact(counts)
        values = starts[..., None] + np.minimum(np.arange(width), counts[..., None] - 1)
        term = Fixed((width,), values) if width > 1 else Fixed((), starts)
        return term, counts if counts.size > 1 else None

    def _subscript(self, x: Expression | None) -> Subscript:
        if x is None:
            return Subscript(None)
        if isinstance(x, Call) and x.name == ":":
            return Subscript(*self._range(x))
        term = self.term(x)
        if len(term.shape) > isinstance(term, Fixed) and (self.is_final or len(term.shape) > 1):
            cause = f"the subscript {text(x)} is neither a scalar nor a vector that the data fix."
            raise self.error(cause, "Loop over its elements.")
        return Subscript(
            self._rounded(term, x, "the subscript") if isinstance(term, Fixed) else term
        )

    def _filled(self, x: Name, lengths: Lengths | None) -> list[Term]:
        """The subscripts, with the whole of an axis for a blank."""
        array, subscripts = self.array(x), self.subscripts(x)
        is_open = array.waiting and not array.is_rigid and not (self.hasty and array.values.size)
        if is_open and (not x.subscripts or None in x.subscripts):
            remedy = f"Write out its subscripts, or declare it, as in var {x.name}[3];"
            raise Unsettled(*self.error(f"the shape of {text(x)} is not known.", remedy).args)
        if not array.values.size and not array.waiting:
            cause = f"{x.name} is not defined: it has no elements."
            raise self.error(cause, "Check the data, and the bounds of the loops that define it.")
        terms = [
            self.axis(array.shape[axis]) if each.term is None else each.term
            for axis, each in enumerate(subscripts)
        ]
        for own in (each.lengths for each in subscripts if each.lengths is not None):
            if lengths is None or sum(len(term.shape) for term in terms) > 1:
                raise Ragged(own)
            lengths.append(own)
        return terms

    def _extent(self, x: Call) -> Term:
        (node,) = x.arguments
        if isinstance(node, Name) and node.name not in self.rows.counters:
            shape = sum((term.shape for term in self._filled(node, None)), ())
            shape = shape if node.subscripts else self.array(node).shape
        else:
            shape = self.term(node).shape
        return self.constant(shape if x.name == "dim" and len(shape) > 1 else math.prod(shape))

    def _node(self, x: Name, lengths: Lengths | None) -> Term:
        array, terms = self.array(x), self._filled(x, lengths)
        known = [term for term in terms if isinstance(term, Fixed)]
        shape = sum((term.shape for term in terms), ())
        if self.is_final:
            return self._read(x, known) if len(known) == len(terms) else self._lookup(x, terms)
        if len(known) < len(terms) or not array.values.size:
            return self._unknown(shape)
        is_whole = array.is_rigid or not array.waiting
        places = self.places(x, known, array.shape if is_whole else None)
        inside = [k < size for k, size in zip(places, array.shape, strict=True)]
        index = tuple(np.where(i, k, 0).astype(int) for i, k in zip(inside, places, strict=True))
        values = np.where(math.prod(inside), array.values[index], np.nan)
        return self._unknown(shape) if np.isnan(values).all() else fixed(values, shape)

    def _unknown(self, shape: Shape) -> Term:
        return Read(shape, np.zeros((1,) * len(self.rows.grid) + shape, int))

    def _elements(self, x: Name, terms: list[Fixed]) -> tuple[Term, np.ndarray, list[np.ndarray]]:
        """Some elements, whether each is defined, and their places."""
        array = self.arrays[x.name]
        places = self.places(x, terms, array.shape)
        flat = np.ravel_multi_index(tuple(k.astype(int) for k in places), array.shape)
        flat = compact(flat, len(self.rows.grid))
        shape, values = flat.shape[len(self.rows.grid) :], array.values.reshape(-1)[flat]
        is_defined = array.given.reshape(-1)[flat] | (array.lines.reshape(-1)[flat] > 0)
        if np.any(np.isnan(values) & is_defined):
            return Read(shape, array.first + flat), is_defined, places
        return fixed(np.where(is_defined, values, 1), shape), is_defined, places

    def _read(self, x: Name, terms: list[Fixed]) -> Term:
        term, is_defined, places = self._elements(x, terms)
        if not is_defined.all():
            array = self.arrays[x.name]
            element = array.element(_at(places, ~is_defined))
            if array.given.any() or not array.lines.any():
                cause = f"it depends on {element}, which is NA in the data and has no distribution."
                remedy = f"Give {element} a value, or a distribution with ~, or leave the row out."
            else:
                cause = f"it depends on {element}, which is not defined."
                remedy = "Check the bounds of the loops that define it, and of this one."
            raise self.error(cause, remedy, ~is_defined)
        return term

    def _lookup(self, x: Name, terms: list[Term]) -> Term:
        array, grid = self.arrays[x.name], len(self.rows.grid)
        loose = [axis for axis, term in enumerate(terms) if not isinstance(term, Fixed)]
        whole = [
            term if isinstance(term, Fixed) else self.constant(np.arange(1, size + 1))
            for term, size in zip(terms, array.shape, strict=True)
        ]
        table, is_defined, _ = self._elements(x, whole)
        axes = [grid + sum(len(term.shape) for term in whole[:axis]) for axis in loose]

        def led(values: np.ndarray) -> np.ndarray:
            return np.moveaxis(values, axes, range(grid, grid + len(axes)))

        shape, is_defined = led(is_defined).shape[grid:], led(is_defined)
        assert isinstance(table, Fixed | Read)
        table = (
            Fixed(shape, led(table.values))
            if isinstance(table, Fixed)
            else Read(shape, led(table.ids))
        )
        usable = is_defined.all(tuple(range(grid + len(axes), is_defined.ndim)))
        if (never := ~usable.any(tuple(range(grid, usable.ndim)))).any():
            cause = f"it depends on {text(x)}, which is NA or undefined at every subscript."
            raise self.error(cause, f"Check the data, and the loops that define {x.name}.", never)
        indices = (terms[axis] for axis in loose)
        return Lookup(
            shape[len(axes) :], (table, *indices), fixed(usable, shape[: len(axes)]), text(x)
        )

    def _call(self, x: Call, lengths: Lengths | None) -> Term:
        if x.name not in FUNCTIONS and x.name not in LAW_FUNCTIONS:
            remedy = "Use a function of JAGS's base and bugs modules."
            cause = f"there is no function {x.name}."
            raise self.error(cause, remedy + nearest(x.name, [*FUNCTIONS, *LAW_FUNCTIONS]))
        if x.name in _PADDING and len(x.arguments) == 1 + (x.name == "inprod"):
            terms, counts = self.padded(x.arguments, _PADDING[x.name])
            if counts is not None and x.name == "mean":
                return call("/", self._known("sum", *terms), counts)
        else:
            terms = [
                self.term(part, lengths if x.name in ELEMENTWISE else None) for part in x.arguments
            ]
        return self._known(x.name, *terms)

    def _known(self, name: str, *terms: Term) -> Term:
        """A function's term, which is NaN in each row where an argument is not known yet."""
        found = call(name, *terms) if name in FUNCTIONS else LAW_FUNCTIONS[name](*terms)
        if self.is_final or not isinstance(found, Fixed):
            return found
        values, grid = found.values, len(self.rows.grid)
        for gaps in (np.isnan(term.values) for term in terms if isinstance(term, Fixed)):
            if gaps.any():
                rows = gaps.reshape(*gaps.shape[:grid], -1).any(-1)
                values = np.where(
                    rows.reshape(rows.shape + (1,) * len(found.shape)), np.nan, values
                )
        return Fixed(found.shape, values)


def _at(places: list[np.ndarray], flags: np.ndarray) -> list[float]:
    """The place on each axis of the first element that is flagged."""
    index = first_index(flags)
    return [k[tuple(map(min, index, (n - 1 for n in k.shape)))] for k in places]
