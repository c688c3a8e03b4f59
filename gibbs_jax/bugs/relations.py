"""From placed relations to pieces, with the fixed parameters and the data checked."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from gibbs_jax.bugs.arrays import NodeArray, Rows
from gibbs_jax.bugs.functions import Misuse, ranked
from gibbs_jax.bugs.laws import Law
from gibbs_jax.bugs.lowering import Scope, by_length
from gibbs_jax.bugs.pieces import Kind, Piece
from gibbs_jax.bugs.placing import Placed, law_of, targets
from gibbs_jax.bugs.syntax import Call, text
from gibbs_jax.bugs.terms import Fixed, Read, Shape, Term, fixed, without_ones

_REMEDY = "Correct the value, or the data that it is made from."


def pieces_of(arrays: Mapping[str, NodeArray], placed: Placed) -> Iterator[Piece]:
    """An observed `dinterval`, `dsum` or `dround` comes as an observed piece without a law."""
    relation = placed.relation
    array = arrays[relation.target.name]

    def lowered(rows: Rows) -> list[Piece]:
        scope = Scope(arrays, relation, rows, is_final=True)
        flat = np.ravel_multi_index((*targets(scope, placed.shape),), array.shape)
        ids = np.broadcast_to(array.first + flat, rows.grid + placed.shape)
        piece = Piece(Kind.LOGICAL, relation, array, ids, placed.shape)
        try:
            return [*(_stochastic if relation.is_stochastic else _logical)(scope, piece)]
        except Misuse as misuse:
            assert isinstance(relation.right, Call)
            cause = f"{relation.right.name} {misuse}."
            raise scope.error(cause, "Check its parameters and their subscripts.") from None

    if relation.is_stochastic or len(placed.open):
        for pieces in by_length(placed.rows, lowered):
            yield from pieces


def _logical(scope: Scope, piece: Piece) -> Iterator[Piece]:
    value = scope.term(piece.relation.right)
    _check_shape(scope, piece, value.shape)
    if isinstance(value, Fixed) and np.isnan(value.values).any():
        cause = f"{text(piece.relation.right)} has no value: an argument is invalid."
        raise scope.error(cause, _REMEDY, np.isnan(value.values))
    yield replace(piece, value=value)


def _check_shape(scope: Scope, piece: Piece, shape: Shape) -> None:
    if without_ones(shape) != piece.shape:
        left, right = (f"has shape {list(x)}" if x else "is a scalar" for x in (piece.shape, shape))
        raise scope.error(f"it {left}, but its right side {right}.", "Check subscripts and loops.")


def _stochastic(scope: Scope, piece: Piece) -> Iterator[Piece]:
    relation, array, law = piece.relation, piece.array, law_of(piece.relation)
    assert isinstance(relation.right, Call)
    if relation.bounding and (law is None or law.tails is None) and any(relation.bounds):
        raise Misuse("cannot be given bounds")
    if law is None:
        (piece,) = _logical(scope, piece)
        piece = replace(piece, parameters=tuple(map(scope.term, relation.right.arguments)))
    else:
        piece = _with_law(scope, piece, law)
    given = array.given.reshape(-1)[piece.ids - array.first].reshape(*piece.grid, -1)
    if (partly := given.any(-1) & ~given.all(-1)).any():
        remedy = "Give all its elements or none, or write it as a chain of scalar nodes."
        raise piece.error("it is partly observed, as JAGS does not allow.", remedy, partly)
    for is_given, part in piece.split(given.all(-1)):
        if is_given:
            values = array.values.reshape(-1)[part.ids - array.first]
            value = Read(part.shape, part.ids) if array.traced else fixed(values, part.shape)
            part = replace(part, kind=Kind.OBSERVED, value=value)
            _check_support(part)
        yield part if is_given or law else replace(part, parameters=())


def _with_law(scope: Scope, piece: Piece, law: Law) -> Piece:
    relation = piece.relation
    assert isinstance(relation.right, Call)
    if law.name == "dcat" and len(relation.right.arguments) == 1:
        terms = scope.padded(relation.right.arguments, 0.0)[0]
    else:
        terms = [scope.term(x) for x in relation.right.arguments]
    law, terms, shape = law.fitted(terms)
    _check_shape(scope, piece, shape)
    low, high = (x and ranked(scope.term(x), 0) for x in relation.bounds)
    ids = piece.ids.reshape(piece.grid + shape)
    piece = Piece(
        Kind.LATENT, relation, piece.array, ids, shape, None, law, tuple(terms), low, high
    )
    _check_parameters(piece, law)
    return piece


def _check_parameters(piece: Piece, law: Law) -> None:
    def check(is_bad: np.ndarray, cause: str) -> None:
        if is_bad.any():
            raise piece.error(cause, _REMEDY, is_bad)

    for term, own in zip(piece.parameters, law.parameters, strict=True):
        if not isinstance(term, Fixed):
            continue
        x, start = term.values, f"the {own.name} of {law.name}"
        with np.errstate(invalid="ignore"):
            if (bad := ~own.test(x)).any():
                check(bad, f"{start} must be {own.words}, but is {x[bad][0]:.15g}.")
        if own.name == "weight":
            check(x.sum(-1) == 0, f"all weights of {law.name} are 0.")
        if own.rank == 2:
            is_skew = np.abs(x - x.mT).max((-1, -2)) > 1e-7 * np.abs(x).max((-1, -2))
            is_flat = np.linalg.eigvalsh(x)[..., 0] <= 0
            check(is_skew | is_flat, f"{start} is not symmetric and positive definite.")
    for low, high in (law.widest_ends(piece.parameters, _span), _bounds(piece)):
        is_empty = np.greater(low, high) if law.is_discrete else np.greater_equal(low, high)
        check(np.asarray(is_empty), "its lower bound is not below its upper.")


def _span(term: Term | None) -> tuple[np.ndarray | float, np.ndarray | float]:
    return (term.values, term.values) if isinstance(term, Fixed) else (-np.inf, np.inf)


def _bounds(piece: Piece) -> tuple[np.ndarray | float, np.ndarray | float]:
    return _span(piece.low)[0], _span(piece.high)[1]


def _check_support(piece: Piece) -> None:
    if piece.law is None or not isinstance(piece.value, Fixed):
        return
    law, x = piece.law, piece.value.values
    (least, most), bounds = law.widest_ends(piece.parameters, _span), _bounds(piece)
    low, high = np.maximum(least, bounds[0]), np.minimum(most, bounds[1])
    bad = (x < low) | (x > high) | np.isinf(x) | (law.is_discrete & (x != np.round(x)))
    if bad.any():
        value, *ends = (np.broadcast_to(each, bad.shape)[bad][0] for each in (x, low, high))
        limits = [
            f"at {k} {y:g}"
            for k, y in zip(("least", "most"), ends, strict=True)
            if math.isfinite(y)
        ]
        words = " and ".join(["whole"] * law.is_discrete + limits) or "finite"
        cause = f"it is {value:.15g} in the data, but under {law.name} it must be {words}."
        raise piece.error(cause, "Correct the value, or write NA if it is missing.", bad)
    total = piece.parameters[-1] if law.name == "dmulti" else None
    if isinstance(total, Fixed) and (bad := x.sum(-1) != total.values).any():
        raise piece.error("its counts do not add up to its number of trials.", _REMEDY, bad)
