"""What BUGS says in roundabout ways, said directly: censoring, known sums, and any likelihood."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial, reduce

import numpy as np

from gibbs_jax.bugs.functions import applied, call, element_of, elementwise, ranked
from gibbs_jax.bugs.laws import CHAINED_COUNTS, LAWS
from gibbs_jax.bugs.pieces import NO_PIECE, Graph, Kind, Piece
from gibbs_jax.bugs.syntax import Call
from gibbs_jax.bugs.terms import Apply, Fixed, Function, Read, Term, fixed, is_call, within

_ALL = Function("&&", lambda xp, x: (x != 0).all(-1).astype(float))
_UNLESS = Function("unless", lambda xp, holds: xp.where(holds != 0, 0.0, -xp.inf))
_ABOVE = Function("above", lambda xp, x: xp.floor(x) + 1)


def constraint(piece: Piece, holds: Term) -> Piece:
    ids = piece.ids.reshape(*piece.grid, -1)[..., 0]
    holds = applied(_ALL, (), call("c", holds)) if holds.shape else holds
    return piece.restated(Kind.CONSTRAINT, ids, holds, deviance=None)


def all_of(tests: Sequence[Term]) -> Term:
    return reduce(partial(call, "&&"), tests)


def _constant(like: Piece, value: float) -> Fixed:
    return Fixed((), np.full((1,) * len(like.grid), value, float))


def _name(piece: Piece) -> str:
    """Of the function, if the piece observes one."""
    right = piece.relation.right
    is_bare = piece.kind == Kind.OBSERVED and piece.law is None
    return right.name if is_bare and isinstance(right, Call) else ""


def with_censoring(graph: Graph) -> Graph:
    """A node that is seen only to lie in an interval gives the interval's mass to the likelihood.

    The node itself gets its law truncated to the interval, which matters only if it has children.
    """
    kept: list[Piece] = []
    for piece in graph.pieces:
        kept += _intervals(graph, piece) if _name(piece) in ("dinterval", "dround") else [piece]
    intervals = [piece for piece in kept if _name(piece) in ("dinterval", "dround")]
    others, uses = [x for x in kept if x not in intervals], np.zeros(len(graph.values), int)
    for piece in intervals:
        if isinstance(piece.value, Read):
            np.add.at(uses, np.broadcast_to(piece.value.ids, piece.grid), 1)
    is_free = np.array([_is_open(piece) for piece in graph.pieces] + [False])
    is_taken, made = np.zeros(len(uses), bool), []
    for piece in intervals:
        ids = piece.value.ids if isinstance(piece.value, Read) else None
        owners = np.array(NO_PIECE)
        if ids is not None:
            owners = np.where(is_free[graph.owners[ids]] & (uses[ids] == 1), graph.owners[ids], -2)
            owners = np.where(graph.owners[ids] == NO_PIECE, NO_PIECE, owners)
        for number, part in piece.split(owners):
            if number < 0:
                made += _between(graph, part)
                continue
            assert isinstance(part.value, Read)
            ids, owner = np.broadcast_to(part.value.ids, part.grid), graph.pieces[number]
            rows = np.unravel_index(graph.places[ids], owner.grid) if owner.grid else ()
            low = part.low
            if low is not None and owner.law is not None and owner.law.is_discrete:
                low = elementwise(_ABOVE, low)
            made += _censored(replace(owner.selected(rows, part.grid), low=low, high=part.high))
            is_taken[ids] = True
    rest: list[Piece] = []
    is_for_winbugs = cache(partial(_bound_each_other, graph))
    for piece in others:
        if piece.kind != Kind.LATENT or piece.shape or not is_taken[piece.ids].any():
            rest += _bounded(graph, piece, is_for_winbugs)
        elif not is_taken[piece.ids].all():
            rest.append(piece.where(~is_taken[piece.ids]))
    return Graph(graph.arrays, rest + made)


def _is_open(piece: Piece) -> bool:
    is_known = piece.kind == Kind.LATENT and piece.law is not None and piece.law.tails is not None
    return is_known and piece.low is None and piece.high is None


def _intervals(graph: Graph, piece: Piece) -> Iterator[Piece]:
    """Pieces whose `value` lies above `low`, and at most at `high`."""
    x, other = piece.parameters
    seen, piece = piece.value, replace(piece, parameters=())
    assert seen is not None
    if piece.shape or not isinstance(seen, Fixed):
        yield constraint(piece, call("equals", seen, call(_name(piece), x, other)))
    elif _name(piece) == "dround":
        half = call("/", call("^", _constant(piece, 10), call("-", other)), _constant(piece, 2))
        low, high = call("+", seen, call("-", half)), call("+", seen, half)
        yield replace(piece, value=graph.resolved(x), low=low, high=high)
    else:
        cuts, count = ranked(other, 1), ranked(other, 1).shape[0]
        if (bad := ~np.isin(seen.values, range(count + 1))).any():
            cause = f"it is {seen.values[bad][0]:g}, but must count from 0 to its {count} cuts."
            raise piece.error(cause, "Correct the value.", bad)
        if isinstance(cuts, Fixed) and (bad := np.diff(cuts.values) < 0).any():
            raise piece.error("its cuts are not in order.", "Sort them.", bad)
        low, high = (_cut(cuts, np.clip(seen.values + k, 0, count - 1)) for k in (-1, 0))
        piece = replace(piece, value=graph.resolved(x), low=low, high=high)
        yield from piece.by_bounds(seen.values > 0, seen.values < count)
        if not isinstance(cuts, Fixed) and count > 1:
            rise = Function("&&", lambda xp, x: (xp.diff(x) > 0).all(-1).astype(float))
            yield constraint(piece, applied(rise, (), cuts))


def _cut(cuts: Term, places: np.ndarray) -> Term:
    if isinstance(cuts, Fixed | Read):
        array = cuts.values if isinstance(cuts, Fixed) else cuts.ids
        found = np.take_along_axis(array, places.astype(int)[..., None], -1)[..., 0]
        return fixed(found) if isinstance(cuts, Fixed) else Read((), found)
    return element_of(cuts, Fixed((), places + 1))


def _between(graph: Graph, piece: Piece, lower_test: str = ">") -> list[Piece]:
    value = piece.value
    assert value is not None
    value = graph.read(value.ids, ()) if isinstance(value, Read) else value
    ends = ((lower_test, piece.low), ("<=", piece.high))
    tests = [call(test, value, end) for test, end in ends if end is not None]
    return _unless_sure(piece, all_of(tests))


def _unless_sure(piece: Piece, holds: Term) -> list[Piece]:
    if not isinstance(holds, Fixed):
        return [constraint(piece, holds)]
    if not holds.values.all():
        cause = "its value in the data contradicts those of its parents."
        raise piece.error(cause, "Write NA for a value that is censored.", holds.values == 0)
    return []


def _censored(piece: Piece) -> Iterator[Piece]:
    for part in _finitely_bounded(piece):
        yield part
        if part.low is not None or part.high is not None:
            yield replace(part, kind=Kind.CENSORED, deviance=None)


def _bounded(graph: Graph, piece: Piece, is_for_winbugs: Callable[[], bool]) -> Iterator[Piece]:
    """`T` renormalises. `I` and `C` do not, which differs only where a parameter is unknown."""
    if piece.law is None or (piece.low is None and piece.high is None):
        yield piece
    elif piece.relation.bounding == "T" or all(isinstance(x, Fixed) for x in piece.terms):
        yield from _finitely_bounded(piece)
    elif piece.kind == Kind.LATENT and all(
        isinstance(x, Fixed | None) for x in (piece.low, piece.high)
    ):
        yield from _censored(piece)
    elif all(isinstance(x, Fixed) for x in piece.parameters) and not is_for_winbugs():
        cause = "JAGS reads I(,) with a random bound as T(,), but WinBUGS does not renormalise it."
        raise piece.error(cause, "Write T(,) for the first, or dinterval for the second.")
    else:  # Nodes may bound each other in this way, and that is no cycle.
        yield replace(piece, low=None, high=None)
        yield from _between(graph, replace(piece, value=piece.value or Read((), piece.ids)), ">=")


def _bound_each_other(graph: Graph) -> bool:
    """Whether any two nodes do, which JAGS refuses. The program is then one for WinBUGS."""
    pairs: list[np.ndarray] = [np.zeros((2, 0), np.int64)]
    for piece in (x for x in graph.pieces if x.law is not None and not x.shape):
        terms = (x for bound in (piece.low, piece.high) if bound for x in within(bound))
        reads = (x for x in terms if isinstance(x, Read) and not x.shape)
        pairs += [np.reshape(np.broadcast_arrays(piece.ids, x.ids), (2, -1)) for x in reads]
    (first, second), size = np.concatenate(pairs, axis=1), len(graph.values)
    return bool(np.isin(first * size + second, second * size + first).any())


def _finitely_bounded(piece: Piece) -> Iterator[Piece]:
    """Without the fixed bounds that cut nothing off."""
    assert piece.law is not None
    least, most = piece.law.widest_ends(piece.parameters)
    has_low = piece.low.values > least if isinstance(piece.low, Fixed) else piece.low is not None
    has_high = piece.high.values < most if isinstance(piece.high, Fixed) else piece.high is not None
    return piece.by_bounds(has_low, has_high)


def with_sums_solved(graph: Graph) -> Graph:
    """An observed sum gives one of its terms, whose law is then a likelihood of the others."""
    sums = [piece for piece in graph.pieces if _name(piece) in ("dsum", "sum")]
    if not sums:
        return graph
    uses = np.zeros(len(graph.values), int)
    for piece in sums:
        for read in (x for x in piece.reads() if x is not piece.value):
            np.add.at(uses, np.broadcast_to(read.ids, piece.grid + read.shape), 1)
    is_taken, made = np.zeros(len(uses), bool), []
    for piece in sums:
        assert piece.value is not None
        parts = list(map(graph.resolved, _summands(piece)))
        free = [k for k, x in enumerate(parts) if _can_be_solved_for(graph, piece, x, uses)]
        if not free or not all(_is_node(graph, x) for x in parts):
            if any(_is_continuous(graph, x) for x in parts):
                cause = "a sum of continuous nodes needs a term that is in no other sum."
                raise piece.error(cause, "Define one term with <-, as the total less the rest.")
            made += _unless_sure(piece, call("equals", piece.value, call("+", *parts)))
            continue
        term = parts.pop(free[-1])
        assert isinstance(term, Read)
        value = call("+", piece.value, *(call("-", x) for x in parts))
        made.append(piece.restated(Kind.LOGICAL, term.ids, value))
        is_taken[term.ids] = True
    rest = []
    for piece in (piece for piece in graph.pieces if piece not in sums):
        if piece.kind != Kind.LATENT or piece.shape:
            rest.append(piece)
            continue
        for taken, part in piece.split(is_taken[piece.ids]):
            solved = replace(part, kind=Kind.OBSERVED, value=Read((), part.ids), deviance=None)
            rest.append(solved if taken else part)
    return Graph(graph.arrays, rest + made)


def _summands(piece: Piece) -> Iterator[Term]:
    for term in piece.parameters:
        if _name(piece) == "dsum" or not term.shape:
            yield term
        elif isinstance(term, Read):
            ids = term.ids.reshape(*term.ids.shape[: len(piece.grid)], -1)
            rest = [call("sum", Read((ids.shape[-1] - 1,), ids[..., :-1]))]
            yield from (*rest, Read((), ids[..., -1]))
        else:
            yield call("sum", term)


def _is_node(graph: Graph, term: Term) -> bool:
    """Whether it is made of stochastic nodes and data, so that it cannot hide another term."""
    if isinstance(term, Apply) and is_call(term, "sum"):
        term = term.arguments[0]
    if not isinstance(term, Read):
        return isinstance(term, Fixed)
    return all(
        k == NO_PIECE or graph.pieces[k].kind != Kind.LOGICAL for k in graph.owners_of(term.ids)
    )


def _can_be_solved_for(graph: Graph, piece: Piece, term: Term, uses: np.ndarray) -> bool:
    if (
        not isinstance(term, Read)
        or term.ids.shape != piece.ids.shape
        or (uses[term.ids] != 1).any()
    ):
        return False
    owners = graph.owners_of(term.ids)
    is_latent = all(
        graph.pieces[k].kind == Kind.LATENT and not graph.pieces[k].shape for k in owners
    )
    is_mixed = not _is_continuous(graph, term) and any(
        _is_continuous(graph, x) for x in piece.parameters
    )
    return NO_PIECE not in owners and is_latent and not is_mixed


def _is_continuous(graph: Graph, term: Term) -> bool:
    if not isinstance(term, Read):
        return isinstance(term, Apply) and any(_is_continuous(graph, x) for x in term.arguments)
    return any(law is not None and not law.is_discrete for law in graph.laws_of(term.ids))


def without_trick(graph: Graph, piece: Piece) -> Piece:
    """The zeros or ones trick as a factor, free of the constant that made it a distribution."""
    is_plain = piece.law is not None and piece.low is None and piece.high is None
    if not is_plain or not isinstance(piece.value, Fixed) or piece.value.values.size > 1:
        return piece
    assert piece.law is not None
    if (piece.law.name, piece.value.values.item()) not in (("dpois", 0), ("dbern", 1)):
        return piece
    whole = graph.resolved(piece.parameters[0], may_grow=True)
    if not isinstance(whole, Apply):
        return piece
    if piece.law.name == "dbern":
        top, bottom = whole.arguments[0], whole.arguments[-1]
        if not is_call(whole, "/") or not isinstance(bottom, Fixed) or bottom.values.min() <= 1:
            return piece
        log, holds, constant = call("log", top), call("<=", top, bottom), np.log(bottom.values)
    else:
        pairs = zip(whole.function.signs, whole.arguments, strict=False)
        parts = [x if sign > 0 else call("-", x) for sign, x in pairs]
        constant = sum((x.values for x in parts if isinstance(x, Fixed)), np.zeros(()))
        if constant.min() <= 1:
            return piece
        log = call("-", call("+", *(x for x in parts if not isinstance(x, Fixed))))
        holds = call("<=", log, fixed(constant))
    value = call("+", log, elementwise(_UNLESS, holds))
    deviance = 2 * float(np.broadcast_to(constant, piece.grid).sum())
    return piece.restated(Kind.FACTOR, piece.ids, value, deviance)


def with_counts_chained(graph: Graph) -> Graph:
    """Unknown multinomial counts that data depend on, as binomials and a remainder, to be moved."""
    loose = [
        number
        for number, piece in enumerate(graph.pieces)
        if piece.kind == Kind.LATENT and piece.law is LAWS["dmulti"]
    ]
    if not loose:
        return graph
    needed = [k for k, piece in enumerate(graph.pieces) if not piece.defines]
    for number in needed:
        needed += graph.parents(graph.pieces[number]).difference(needed)
    pieces = list(graph.pieces)
    for number in set(loose).intersection(needed):
        piece = pieces[number]
        (size,), total = piece.shape, piece.parameters[1]
        free = Read((size - 1,), piece.ids[..., :-1])
        rest = call("+", total, call("-", call("sum", free))) if size > 1 else total
        pieces[number] = piece.restated(Kind.LOGICAL, piece.ids[..., -1], rest)
        chain = replace(piece, ids=free.ids, shape=free.shape, law=CHAINED_COUNTS)
        pieces += [replace(chain, parameters=(*piece.parameters, free))] * (size > 1)
    return Graph(graph.arrays, pieces)


def without_empty_shares(piece: Piece) -> Iterator[Piece]:
    """A Dirichlet weight of zero pins its share at zero."""
    weights = piece.parameters[0] if piece.law and piece.law.name == "ddirch" else None
    if not isinstance(weights, Fixed) or weights.values.all():
        yield piece
        return
    is_used = np.broadcast_to(weights.values > 0, piece.ids.shape)
    patterns, labels = np.unique(is_used.reshape(-1, *piece.shape), axis=0, return_inverse=True)
    for label, part in piece.split(labels.reshape(piece.grid)):
        used, count = patterns[label], int(patterns[label].sum())
        if part.kind == Kind.LATENT and not used.all():
            empty = part.ids[..., ~used]
            yield part.restated(Kind.LOGICAL, empty, fixed(np.zeros(empty.shape), empty.shape[-1:]))
        choose = Function("choose", lambda xp, x, used=used: x[..., used])
        part = part.mapped(lambda x, choose=choose, count=count: applied(choose, (count,), x))  # type: ignore[misc]
        yield replace(part, ids=part.ids[..., used], shape=(count,))
