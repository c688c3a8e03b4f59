"""Where JAX would compute otherwise than JAGS, terms get what they need, and only there.

Zero times infinity is zero, a random subscript must be in range, and weights need not add up to 1.
Unlike in JAGS, a probability with no known bounds may lie beyond 0 or 1 by a rounding error.
"""

from __future__ import annotations

from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from gibbs_jax.bugs.facts import Identities, Knowledge
from gibbs_jax.bugs.functions import applied, call, elementwise
from gibbs_jax.bugs.idioms import all_of, constraint
from gibbs_jax.bugs.pieces import Graph, Kind, Piece
from gibbs_jax.bugs.recursions import Step
from gibbs_jax.bugs.terms import Apply, Fixed, Function, Lookup, Read, Term, is_call, selected

_MAX_INLINED = 40  # relations deep
_ABSORB = Function("*", lambda xp, a, b: a * xp.where(a == 0, 0, b))
# A negative binomial count of size 0 is 0, as one of probability 1 is.
_ONE_AT_ZERO = Function("one at zero", lambda xp, x, size: xp.where(size == 0, 1.0, x))
_SHARES = Function("shares", lambda xp, x: x / x.sum(-1, keepdims=True))
_KNOWN_SHARES = Function("shares", lambda xp, x: x / xp.maximum(x.sum(-1, keepdims=True), 1e-300))
_IF_VALID = Function(
    "shares", lambda xp, x: x + xp.where((x >= 0).all(-1, keepdims=True), 0, xp.nan)
)


def refine(graph: Graph, steps: list[Step]) -> None:
    """Changes the pieces in place, and adds any constraints to the pieces and the steps."""
    refiner = _Refiner(graph)
    for numbers, times, is_ahead in steps:
        for number in numbers:
            if not is_ahead:
                graph.pieces[number] = refiner.piece(graph.pieces[number])
            refiner.learn(number, times is not None)
            if is_ahead or times is not None:
                refiner.facts.forget_terms()  # They were asked about before their parents.
    for piece in refiner.constraints:
        steps.append(Step([len(graph.pieces)]))
        graph.pieces.append(piece)


def _has_weights(piece: Piece) -> bool:
    return piece.law is not None and piece.law.name in ("dcat", "dmulti")


class _Refiner:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.facts = graph, Knowledge(graph)
        regions = Identities.REGIONS if any(map(_has_weights, graph.pieces)) else ()
        self.identities = [Identities(graph, region) for region in regions]
        self.constraints: list[Piece] = []
        self.plain = copy(graph)  # Its logical pieces are those that are refined, and no scan.
        self.plain.pieces = [replace(x, kind=Kind.TRACED) for x in graph.pieces]

    def learn(self, number: int, is_scanned: bool) -> None:
        piece = self.graph.pieces[number]
        self.facts.learn(number, piece)
        if not is_scanned:
            self.plain.pieces[number] = piece
        for each in (each for each in self.identities if number not in each.values):
            each.learn(number, piece, is_scanned)

    def piece(self, piece: Piece) -> Piece:
        piece = piece.mapped(lambda term: self._term(term, piece))
        if piece.law is None:
            return piece
        parameters = [self.plain.resolved(x) for x in piece.parameters]
        if _has_weights(piece):
            parameters[0] = self._shares(parameters[0])
        elif piece.law.name in ("dbern", "dbin"):
            facts = self.facts.of(parameters[0])
            if facts.is_random and (facts.low, facts.high) == (-np.inf, np.inf):
                parameters[0] = elementwise(Function("rounded", _rounded), parameters[0])
        elif piece.law.name == "dnegbin" and self.facts.of(size := parameters[1]).jumps:
            parameters = [elementwise(_ONE_AT_ZERO, x, size) for x in parameters]
        return replace(piece, parameters=tuple(parameters))

    def _term(self, term: Term, piece: Piece) -> Term:
        if isinstance(term, Fixed | Read):
            return term
        term = replace(term, arguments=tuple(self._term(x, piece) for x in term.arguments))
        if isinstance(term, Lookup):
            return self._in_range(term, piece)
        if is_call(term, "ifelse") and isinstance(test := term.arguments[0], Fixed):
            a = self._only_where(test.values != 0, term.arguments[1], piece)
            b = self._only_where(test.values == 0, term.arguments[2], piece)
            return replace(term, arguments=(test, a, b))
        if is_call(term, "inprod") and not term.shape:
            product = call("*", *term.arguments)
            if (safe := self._absorbing(product, piece)) is not product:
                return applied(Function("sum", lambda xp, x: x.sum(-1)), (), safe)
        return self._absorbing(term, piece) if is_call(term, "*") else term

    def _absorbing(self, term: Term, piece: Piece) -> Term:
        assert isinstance(term, Apply)
        for a, b in (term.arguments, term.arguments[::-1]):
            if self.facts.of(a).jumps and self.facts.of(b).overflows:
                b = self._only_where(a.values != 0, b, piece) if isinstance(a, Fixed) else b
                return Apply(term.shape, _ABSORB, (a, b))
        return term

    def _only_where(self, is_used: np.ndarray, term: Term, piece: Piece) -> Term:
        """A term whose unused rows repeat a used one, as their infinities would spoil gradients."""
        if not self.facts.of(term).is_spoilt or is_used.all() or is_used.ndim > len(piece.grid):
            return term
        if not is_used.any():
            return Fixed(term.shape, np.ones(is_used.shape + term.shape))
        is_used = np.broadcast_to(is_used, piece.grid)
        rows = np.where(is_used, np.arange(is_used.size).reshape(piece.grid), is_used.argmax())
        return self._inlined(selected(term, np.unravel_index(rows, piece.grid)), _MAX_INLINED)

    def _inlined(self, term: Term, depth: int) -> Term:
        if isinstance(term, Fixed) or not depth or not self.facts.of(term).is_spoilt:
            return term
        if isinstance(term, Read):
            found = self.plain.resolved(term, may_grow=True)
            return term if isinstance(found, Read) else self._inlined(found, depth - 1)
        return replace(term, arguments=tuple(self._inlined(x, depth) for x in term.arguments))

    def _in_range(self, term: Lookup, piece: Piece) -> Lookup:
        """A subscript out of range, at which JAGS would stop, has no density."""
        table, *indices = term.arguments
        tests = []
        for axis, (index, size) in enumerate(zip(indices, table.shape, strict=False)):
            indices[axis] = index = self.plain.resolved(index, may_grow=True)
            facts = self.facts.of(index)
            if facts.is_whole and facts.low >= 1 and facts.high <= size:
                if len(indices) == 1 and isinstance(table, Fixed) and self._is_drawn(index):
                    self._check_defined(term, piece, int(facts.low), int(facts.high))
                continue
            if facts.is_whole and facts.high < np.inf and self._is_drawn(index):
                cause = (
                    f"in {term.node}, a subscript takes values from {facts.low:g} to "
                    f"{facts.high:g}, which is out of the range from 1 to {size}."
                )
                raise piece.error(cause, "Subscripts count from 1: add 1 to a dbern.")
            # Traced data are sent beyond the end, where the reader's own check of indices looks.
            clip = partial(_clipped, size=size, stand_in=1 if facts.is_random else size + 1)
            indices[axis] = elementwise(Function("clipped", clip), index)
            tests.append(call("==", indices[axis], index))
        if not term.usable.values.all():
            tests.append(Lookup((), (term.usable, *indices), term.usable, term.node))
        if tests:
            self.constraints.append(constraint(piece, all_of(tests)))
        return replace(term, arguments=(table, *indices))

    def _check_defined(self, term: Lookup, piece: Piece, low: int, high: int) -> None:
        """An entry that only some rows lack is taken for the padding of a ragged table."""
        is_given = term.usable.values.reshape(-1, term.usable.shape[0]).any(axis=0)
        for place in np.flatnonzero(~is_given[low - 1 : high]) + low:
            cause = f"{term.node} is NA where its subscript is {place}."
            raise piece.error(cause, "Fill it in, or give it a distribution.")

    def _is_drawn(self, index: Term) -> bool:
        """Whether it is a label that takes every value that its law lists."""
        laws = self.graph.laws_of(index.ids) if isinstance(index, Read) else [None]
        return all(law is not None and law.name in ("dbern", "dcat") for law in laws)

    def _shares(self, weights: Term, usable: np.ndarray | int = 1) -> Term:
        if isinstance(weights, Lookup):  # The table is the smaller, and is what the planner reads.
            table, *indices = weights.arguments
            return replace(
                weights, arguments=(self._shares(table, weights.usable.values), *indices)
            )
        is_whole = all(np.all(x.adds_up_to_one(weights) | (usable == 0)) for x in self.identities)
        if self.facts.of(weights).low < 0:
            weights = applied(_IF_VALID, weights.shape, weights)
        divide = _KNOWN_SHARES if isinstance(weights, Fixed) else _SHARES
        return weights if is_whole else applied(divide, weights.shape, weights)


def _rounded(xp: Any, chance: Any) -> Any:
    """A last hazard, b[n] / (1 - sum(b[1:(n-1)])), would leave holes all over the density."""
    return xp.where((chance > -1e-15) & (chance < 1 + 1e-10), xp.clip(chance, 0, 1), chance)


def _clipped(xp: Any, index: Any, size: int, stand_in: int) -> Any:
    return xp.where((index >= 1) & (index <= size) & (index == xp.round(index)), index, stand_in)
