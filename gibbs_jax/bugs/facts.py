"""What is sure of a term before any value is drawn."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from gibbs_jax.bugs.evaluation import Evaluator
from gibbs_jax.bugs.functions import TESTS
from gibbs_jax.bugs.pieces import NO_PIECE, Graph, Kind, Piece
from gibbs_jax.bugs.terms import Apply, Fixed, Lookup, Read, Term

INF = math.inf
_FLAGS = {*TESTS, "equals", "step"}
_COUNTS = {*_FLAGS, "dinterval", "order", "rank", "round", "trunc"}
_MOVES = {"c", "choose", "rep", "reshape", "sort", "t"}
_KEEPS_WHOLE = {*_MOVES, "*", "+", "-", "abs", "inprod", "max", "min", "prod", "sum"}
_LOGS = {"cloglog", "log", "logdensity.", "logit", "probit"}
_UNIT = {*_FLAGS, "icloglog", "ilogit", "p", "phi"}
_NONNEGATIVE = {"abs", "cosh", "d", "exp", "sd", "sqrt"}
_RATIONAL = {*_MOVES, "*", "+", "-", "/", "inprod", "mean", "prod", "sum"} - {"sort"}


class Facts(NamedTuple):
    """Bounds on all elements, and whether they are whole. The rest say what may be so.

    Attributes:
        jumps: It may be exactly zero with a probability above zero.
        overflows: It may be the log of zero, or made from one.
        is_spoilt: It is made from fixed values that are not finite.
        is_random: It depends on a latent node.
    """

    low: float = -INF
    high: float = INF
    is_whole: bool = False
    jumps: bool = False
    overflows: bool = False
    is_spoilt: bool = False
    is_random: bool = False


def _of_values(values: np.ndarray) -> Facts:
    is_spoilt = not np.isfinite(values).all()
    low, high = (-INF, INF) if is_spoilt else (float(values.min()), float(values.max()))
    is_whole = bool(np.all(values == np.round(values)))
    return Facts(low, high, is_whole, not values.all(), is_spoilt, is_spoilt)


def _either(alternatives: Iterable[Facts]) -> Facts:
    lows, highs, whole, *flags = zip(*alternatives, strict=True)
    return Facts(min(lows), max(highs), all(whole), *map(any, flags))


def _product(a: Facts, b: Facts) -> tuple[float, float]:
    corners = [x * y if x and y else 0.0 for x in a[:2] for y in b[:2]]
    return min(corners), max(corners)


class Knowledge:
    """Learns about pieces in the order in which they are worked out."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._pieces: dict[int, Facts] = {}
        self._terms: dict[Term, Facts] = {}

    def learn(self, number: int, piece: Piece) -> None:
        if piece.kind == Kind.LOGICAL and piece.value is not None:
            self._pieces[number] = self.of(piece.value)
        elif piece.kind == Kind.TRACED:
            self._pieces[number] = Facts(jumps=True)
        elif piece.kind == Kind.LATENT and (law := piece.law) is not None:
            low, high = law.widest_ends(piece.parameters, lambda x: self.of(x)[:2])
            low = max(low, self.of(piece.low).low) if piece.low else low
            high = min(high, self.of(piece.high).high) if piece.high else high
            self._pieces[number] = Facts(
                low, high, law.is_discrete, law.is_discrete, is_random=True
            )

    def forget_terms(self) -> None:
        self._terms.clear()

    def of(self, term: Term) -> Facts:
        if term not in self._terms:
            self._terms[term] = self._found(term)
        return self._terms[term]

    def _found(self, term: Term) -> Facts:
        if isinstance(term, Fixed):
            return _of_values(term.values)
        if isinstance(term, Read):
            return _either(self._of_owner(k, term.ids) for k in self.graph.owners_of(term.ids))
        parts = [self.of(x) for x in term.arguments]
        all_of = _either(parts)
        if isinstance(term, Lookup):
            return parts[0]._replace(is_random=all_of.is_random)
        name = term.function.name
        low, high = _bounds(term, parts)
        is_whole = name in _COUNTS or (all_of.is_whole and name in _KEEPS_WHOLE)
        is_whole = _either(parts[1:]).is_whole if name == "ifelse" else is_whole
        jumps = name in (*_COUNTS, "max", "min", "ifelse") or all_of.jumps
        jumps = all(x.jumps or x.low == x.high for x in parts) if name == "+" else jumps
        jumps = jumps and (name in _COUNTS or name not in _UNIT) and name != "exp"
        overflows = name in _LOGS or (all_of.overflows and name not in (*_UNIT, "exp"))
        return Facts(low, high, is_whole, jumps, overflows, all_of.is_spoilt, all_of.is_random)

    def _of_owner(self, number: int, ids: np.ndarray) -> Facts:
        if number != NO_PIECE:
            return self._pieces.get(number, Facts(is_random=True))
        is_data = self.graph.owners[ids] == NO_PIECE
        values = self.graph.values[ids][is_data]
        return _of_values(np.where(np.isnan(values), 1, values))


def _bounds(term: Apply, parts: list[Facts]) -> tuple[float, float]:
    name, first = term.function.name, parts[0]
    count = math.prod(term.arguments[-1].shape[-1:])
    if name in _UNIT:
        return 0, 1
    if name in (*_MOVES, "mean", "ifelse"):
        return _either(parts[name == "ifelse" :])[:2]
    if name in ("+", "-"):
        signs = term.function.signs or (-1,)
        ends = [
            (x.low, x.high) if k > 0 else (-x.high, -x.low)
            for k, x in zip(signs, parts, strict=True)
        ]
        return sum(low for low, _ in ends), sum(high for _, high in ends)
    if name in ("max", "min"):
        choose = max if name == "max" else min
        return choose(x.low for x in parts), choose(x.high for x in parts)
    if name == "*":
        return _product(*parts)
    if name == "sum":
        return first.low * count, first.high * count
    if name in ("round", "trunc"):
        return float(np.floor(first.low)), float(np.ceil(first.high))
    if name in ("dinterval", "order", "rank"):
        return name != "dinterval", count
    if name == "/" and parts[1].low > 0:
        return _product(first, Facts(1 / parts[1].high, 1 / parts[1].low))
    if name in ("^", "prod") and first.low >= 0:
        return 0, 1 if first.high <= 1 and parts[-1].low >= 0 else INF
    is_nonnegative = name in _NONNEGATIVE or (name in ("/", "inprod") and _either(parts).low >= 0)
    return 0 if is_nonnegative else -INF, INF


class Identities(Evaluator):
    """Tests identities between rational functions, whose other parts count as unknowns.

    Such an identity holds everywhere if it holds at one random point (Schwartz and Zippel). A long
    product is lost in rounding unless its factors are near 1, so use each of `REGIONS`.
    """

    xp = np
    REGIONS = (0.2, 0.8), (0.002, 0.02), (0.98, 0.998)

    def __init__(self, graph: Graph, region: tuple[float, float]) -> None:
        super().__init__(graph)
        self._rng, self._region = np.random.default_rng(0), region

    def learn(self, number: int, piece: Piece, is_opaque: bool) -> None:
        if piece.kind == Kind.LOGICAL and piece.value is not None and not is_opaque:
            with np.errstate(all="ignore"):
                self.values[number] = np.asarray(self.term(piece.value))
        elif piece.defines:
            value = self._unknown(piece.ids.shape)
            is_simplex = piece.law is not None and piece.law.name == "ddirch"
            self.values[number] = value / value.sum(-1, keepdims=True) if is_simplex else value

    def adds_up_to_one(self, term: Term) -> np.ndarray:
        with np.errstate(all="ignore"):
            return np.abs(self.term(term).sum(-1) - 1) < 1e-12

    def apply(self, term: Apply) -> Any:
        is_fixed_choice = term.function.name == "ifelse" and isinstance(term.arguments[0], Fixed)
        if term.function.name in _RATIONAL or is_fixed_choice:
            return np.asarray(super().apply(term))
        return self.look_up(term)

    def look_up(self, term: Lookup | Apply) -> Any:
        shapes = ((np.shape(self.term(x)), len(x.shape)) for x in term.arguments)
        grid = np.broadcast_shapes(*(shape[: len(shape) - rank] for shape, rank in shapes))
        return self._unknown(grid + term.shape)

    def _unknown(self, shape: tuple[int, ...]) -> np.ndarray:
        return np.asarray(self._rng.uniform(*self._region, shape))
