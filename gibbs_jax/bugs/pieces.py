"""A model as pieces: sets of rows that one array operation or one NumPyro site can serve."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from gibbs_jax.bugs.arrays import NodeArray
from gibbs_jax.bugs.laws import Law
from gibbs_jax.bugs.syntax import Relation
from gibbs_jax.bugs.terms import (
    Fixed,
    Read,
    Selection,
    Shape,
    Term,
    first_index,
    fixed,
    picked,
    selected,
    selection,
    within,
)
from gibbs_jax.errors import ModelError

NO_PIECE = -1


class Kind(enum.Enum):
    TRACED = "data that have no values yet"
    LOGICAL = "a function of other nodes"
    LATENT = "draws from a law"
    OBSERVED = "a law's density at a value"
    CENSORED = "a law's mass between bounds"
    FACTOR = "a log likelihood"
    CONSTRAINT = "a condition that must hold"


@dataclass(frozen=True, eq=False)
class Piece:
    """Some rows of a relation.

    Attributes:
        array: That of the relation's target.
        ids: The numbers of its targets, with the whole grid and then the `shape` of one value.
        value: What is computed, or else what is observed.
        low, high: The bounds of a truncation, which it includes.
        deviance: What a factor has left out of JAGS's deviance, or None if it is no part of that.
    """

    kind: Kind
    relation: Relation
    array: NodeArray
    ids: np.ndarray
    shape: Shape = ()
    value: Term | None = None
    law: Law | None = None
    parameters: tuple[Term, ...] = ()
    low: Term | None = None
    high: Term | None = None
    deviance: float | None = 0.0

    @property
    def grid(self) -> Shape:
        return self.ids.shape[: self.ids.ndim - len(self.shape)]

    @property
    def terms(self) -> list[Term]:
        return [x for x in (self.value, *self.parameters, self.low, self.high) if x is not None]

    @property
    def defines(self) -> bool:
        """Whether it gives its targets their values."""
        return self.kind in (Kind.TRACED, Kind.LOGICAL, Kind.LATENT)

    def reads(self) -> list[Read]:
        return [x for term in self.terms for x in within(term) if isinstance(x, Read)]

    def element(self, flags: np.ndarray | None = None) -> str:
        """The name of its targets, or of those in the first row that is flagged."""
        row = () if flags is None else first_index(flags)[: len(self.grid)]
        return self.array.span(np.asarray(self.ids[row]))

    def error(self, cause: str, remedy: str, flags: np.ndarray | None = None) -> ModelError:
        return self.relation.error(cause, remedy, self.element(flags))

    def restated(
        self, kind: Kind, ids: np.ndarray, value: Term, deviance: float | None = 0.0
    ) -> Piece:
        """Another piece of the same relation, with no law."""
        return Piece(kind, self.relation, self.array, ids, value.shape, value, deviance=deviance)

    def mapped(self, change: Callable[[Term], Term]) -> Piece:
        value, low, high = (x and change(x) for x in (self.value, self.low, self.high))
        parameters = tuple(map(change, self.parameters))
        return replace(self, value=value, parameters=parameters, low=low, high=high)

    def selected(self, rows: Selection, grid: Shape | None = None) -> Piece:
        grid = np.broadcast_shapes(*(at.shape for at in rows)) if grid is None else grid
        ids = np.broadcast_to(picked(self.ids, rows, len(grid)), grid + self.shape)
        return replace(self.mapped(lambda term: selected(term, rows, len(grid))), ids=ids)

    def where(self, mask: np.ndarray) -> Piece:
        return self if np.all(mask) else self.selected(selection(np.broadcast_to(mask, self.grid)))

    def split(self, labels: np.ndarray) -> Iterator[tuple[int, Piece]]:
        """Each label that some row has, and the piece of those rows."""
        for label in np.unique(labels):
            yield label, self.where(labels == label)

    def by_bounds(self, has_low: np.ndarray | bool, has_high: np.ndarray | bool) -> Iterator[Piece]:
        """Its rows in pieces, each with only the bounds that they are said to have."""
        for sides, x in self.split(np.asarray(has_low + 2 * has_high)):
            yield replace(x, low=x.low if sides & 1 else None, high=x.high if sides & 2 else None)


class Graph:
    """The pieces of a model, and for each element its value, or else where that comes from."""

    def __init__(self, arrays: Mapping[str, NodeArray], pieces: Iterable[Piece]) -> None:
        self.arrays, self.pieces = arrays, list(pieces)
        self.values = np.concatenate([np.empty(0), *(x.values.ravel() for x in arrays.values())])
        self.owners = np.full(len(self.values), NO_PIECE, np.int32)
        self.places = np.zeros(len(self.values), np.int32)
        for number, piece in enumerate(self.pieces):
            if piece.defines:
                self.owners[piece.ids] = number
                self.places[piece.ids] = np.arange(piece.ids.size).reshape(piece.ids.shape)

    def owners_of(self, ids: np.ndarray) -> list[int]:
        owners = self.owners[ids]
        return [int(owners.flat[0])] if owners.min() == owners.max() else np.unique(owners).tolist()

    def laws_of(self, ids: np.ndarray) -> list[Law | None]:
        """Of the owners of some elements. Data and logical nodes have None."""
        return [None if k == NO_PIECE else self.pieces[k].law for k in self.owners_of(ids)]

    def parents(self, piece: Piece) -> set[int]:
        return {k for read in piece.reads() for k in self.owners_of(read.ids)} - {NO_PIECE}

    def read(self, ids: np.ndarray, shape: Shape) -> Term:
        is_fixed = np.all(self.owners[ids] == NO_PIECE)
        return fixed(self.values[ids], shape) if is_fixed else Read(shape, ids)

    def resolved(self, term: Term, may_grow: bool = False) -> Term:
        """A term that only names a scalar logical node becomes that node's expression."""
        for _ in range(len(self.pieces)):  # A recursion has no end.
            if not isinstance(term, Read) or term.shape:
                break
            (number, *others) = self.owners_of(term.ids)
            piece = self.pieces[number]
            if others or number == NO_PIECE or piece.kind != Kind.LOGICAL or piece.shape:
                break
            assert piece.value is not None
            if term.ids.size > piece.ids.size and not (may_grow or isinstance(piece.value, Read)):
                break
            if np.array_equal(term.ids, piece.ids):
                term = piece.value
            else:
                rows = np.unravel_index(self.places[term.ids], piece.grid) if piece.grid else ()
                term = selected(piece.value, rows, term.ids.ndim)
        return term


def aligned(piece: Piece) -> Piece:
    """A piece that covers its array, with its rows laid out as the array is, if they can be."""
    ids = piece.array.ids
    grid = ids.shape[: ids.ndim - len(piece.shape)]
    if piece.ids.size != ids.size or grid + piece.shape != ids.shape:
        return piece
    if np.array_equal(piece.ids, ids):
        return piece
    order = np.argsort(piece.ids.reshape(math.prod(grid), -1)[:, 0]).reshape(grid)
    found = piece.selected(np.unravel_index(order, piece.grid) if piece.grid else (), grid)
    return found if np.array_equal(found.ids, ids) else piece


def merged(pieces: Sequence[Piece]) -> list[Piece]:
    """One site for the elements of an array that have the same law with fixed parameters."""
    groups: dict[object, list[Piece]] = {}
    for piece in pieces:
        is_plain = piece.kind == Kind.LATENT and all(isinstance(x, Fixed) for x in piece.terms)
        shapes = [x and x.shape for x in (*piece.parameters, piece.low, piece.high)]
        key = piece.array, piece.law, *shapes
        groups.setdefault(key if is_plain and not piece.shape else piece, []).append(piece)
    return [group[0] if len(group) == 1 else _joined(group) for group in groups.values()]


def _joined(pieces: Sequence[Piece]) -> Piece:
    ids = np.concatenate([piece.ids.ravel() for piece in pieces])
    order = np.argsort(ids)

    def join(terms: Sequence[Term | None]) -> Term | None:
        rows = [
            np.broadcast_to(x.values, piece.grid + x.shape).reshape(-1, *x.shape)
            for x, piece in zip(terms, pieces, strict=True)
            if isinstance(x, Fixed)
        ]
        return fixed(np.concatenate(rows)[order], rows[0].shape[1:]) if rows else None

    columns = zip(*((piece.low, piece.high, *piece.parameters) for piece in pieces), strict=True)
    low, high, *parameters = map(join, columns)
    return replace(pieces[0], ids=ids[order], parameters=tuple(parameters), low=low, high=high)  # type: ignore[arg-type]
