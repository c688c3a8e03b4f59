"""Listing the elements that each relation defines, and working out all that the data fix.

Each needs the other, since a loop's bound may be a logical node.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from gibbs_jax.bugs.arrays import NodeArray, Rows
from gibbs_jax.bugs.functions import Misuse
from gibbs_jax.bugs.laws import LAWS, Law
from gibbs_jax.bugs.lowering import Ragged, Scope, Unsettled, by_length, nearest
from gibbs_jax.bugs.ordering import ordered_groups
from gibbs_jax.bugs.syntax import Call, Relation, text
from gibbs_jax.bugs.terms import Fixed, Shape, first_index, without_ones
from gibbs_jax.errors import ModelError

# These are functions unless they are observed.
OBSERVABLE = ("dinterval", "dround", "dsum", "sum")
_FEW = 16  # rows, which a recursion tries at a time


@dataclass(eq=False)
class Placed:
    """Rows of a relation whose targets have one shape. `open` lists those not worked out yet."""

    relation: Relation
    rows: Rows
    shape: Shape
    open: np.ndarray = field(default_factory=lambda: np.empty(0, int))


def law_of(relation: Relation) -> Law | None:
    """None for a relation that is logical, or may be."""
    right = relation.right
    if not relation.is_stochastic or not isinstance(right, Call) or right.name in OBSERVABLE:
        return None
    if right.name not in LAWS:
        remedy = f"Use one of JAGS's bugs module, or car.normal.{nearest(right.name, LAWS)}"
        raise relation.error(f"there is no distribution {right.name}.", remedy)
    return LAWS[right.name]


def place(
    relations: Sequence[Relation], declarations: Sequence[Relation], data: Mapping[str, Any]
) -> tuple[dict[str, NodeArray], list[Placed]]:
    arrays = {name: _from_data(name, values) for name, values in data.items()}
    steps: dict[str, list[Relation]] = {}
    for relation in (*declarations, *relations):
        name = relation.target.name
        steps.setdefault(name, []).append(relation)
        array = arrays.setdefault(name, NodeArray(name))
        array.waiting += 1
        array.is_scalar &= relation.target.subscripts is None
    numbers = {name: k for k, name in enumerate(steps)}
    parents = [
        {numbers[name] for relation in own for name in relation.names() if name in numbers}
        for own in steps.values()
    ]
    lists, placed = list(steps.values()), []
    for group in ordered_groups(parents):
        placed += _settle(arrays, [x for k in group for x in lists[k]], set(declarations))
    first = 0
    for array in arrays.values():
        array.first, first = first, first + array.values.size
    order = {relation: k for k, relation in enumerate(relations)}
    return arrays, sorted(placed, key=lambda each: order[each.relation])


def targets(scope: Scope, shape: Shape | None) -> list[np.ndarray]:
    """For each axis, the target's places from 0. A value's `shape` gives the length of blanks."""
    x = scope.relation.target
    array = scope.array(x)
    written = x.subscripts or (None,) * (len(array.shape) if array.is_rigid else len(shape or (1,)))
    subscripts = scope.subscripts(x._replace(subscripts=written))
    left, terms = list(shape or ()), []
    for axis, (term, lengths) in enumerate(subscripts):
        if lengths is not None:
            raise Ragged(lengths)
        if term is None:
            term = scope.axis(array.shape[axis] if array.is_rigid else left[0] if left else 1)
        elif not isinstance(term, Fixed) or np.isnan(term.values).any():
            term = scope.whole(written[axis], "the subscript")  # type: ignore[arg-type]
        terms.append(term)
        left = left[len(term.shape) :]
    places = scope.places(x, terms, array.shape if array.is_rigid else None)
    extents = [
        max(k.max() + 1, n) for k, n in zip(places, array.shape + (0,) * len(places), strict=False)
    ]
    scope.check_size(math.prod(extents), f"the array {x.name}")
    return [k.astype(int) for k in places]


def _from_data(name: str, values: Any) -> NodeArray:
    array = NodeArray(name, is_rigid=True, is_scalar=not np.ndim(values))
    array.stretch(np.shape(values) or (1,))
    array.traced = isinstance(values, jax.core.Tracer)
    if not array.traced:
        array.values[...] = values
    array.given[...] = array.traced or ~np.isnan(array.values)
    return array


def _settle(
    arrays: dict[str, NodeArray], relations: list[Relation], declarations: set[Relation]
) -> list[Placed]:
    """Place and work out relations that may need each other, for as long as that gets further."""
    placed: list[Placed] = []
    hasty = False
    while True:
        blocked: dict[Relation, Unsettled] = {}
        for relation in relations:
            try:
                if relation in declarations:
                    _declare(Scope(arrays, relation, Rows()))
                elif any(
                    x in declarations and x.target.name == relation.target.name for x in blocked
                ):
                    raise next(iter(blocked.values()))
                else:
                    placed += _place(arrays, relation, hasty)
            except Unsettled as error:
                blocked[relation] = error
                continue
            arrays[relation.target.name].waiting -= 1
        has_moved = _work_out(arrays, placed) or len(blocked) < len(relations)
        if not blocked:
            return placed
        if hasty and not has_moved:
            raise ModelError(*next(iter(blocked.values())).args)
        relations, hasty = list(blocked), not has_moved


def _declare(scope: Scope) -> None:
    x = scope.relation.target
    array, extents = scope.array(x), [scope.whole(k, "the extent") for k in x.subscripts or () if k]
    shape = tuple(max(int(k.values.max()), 0) for k in extents) or (1,)
    scope.check_size(math.prod(shape), f"the array {x.name}")
    if array.is_rigid and without_ones(array.shape) != without_ones(shape):
        cause = f"it is declared with shape {list(shape)}, but the data have {list(array.shape)}."
        raise scope.error(cause, "Make them agree.")
    array.stretch(array.shape if array.is_rigid else shape)
    array.values, array.lines, array.given = (
        each.reshape(shape) for each in (array.values, array.lines, array.given)
    )
    array.is_rigid = True


def _place(arrays: dict[str, NodeArray], relation: Relation, hasty: bool) -> list[Placed]:
    law_of(relation)
    rows = Rows()
    for counter, values in relation.loops:
        rows = Scope(arrays, relation, rows, hasty=hasty).looped(counter, values)
        if not rows.size:
            return []

    def listed(rows: Rows) -> tuple[Scope, list[np.ndarray]]:
        scope = Scope(arrays, relation, rows, hasty=hasty)
        return scope, targets(scope, _value_shape(scope))

    return [_claim(*pair) for pair in list(by_length(rows, listed))]


def _value_shape(scope: Scope) -> Shape | None:
    """The shape of the right side, if the left side needs it."""
    relation, law = scope.relation, law_of(scope.relation)
    if scope.array(relation.target).is_rigid or None not in (relation.target.subscripts or [None]):
        return None
    try:
        if law is None:
            return scope.term(relation.right).shape
        if law.like is None:
            return ()
        assert isinstance(relation.right, Call)
        return without_ones(law.fitted([scope.term(x) for x in relation.right.arguments])[2])
    except Misuse:
        return ()
    except Unsettled:
        if scope.hasty and not relation.target.subscripts:  # What is at fault will show later.
            return ()
        raise


def _claim(scope: Scope, places: list[np.ndarray]) -> Placed:
    relation, grid = scope.relation, scope.rows.grid
    array = scope.array(relation.target)
    array.stretch(tuple(int(k.max()) + 1 for k in places))
    shape = np.broadcast_shapes(*(k.shape for k in places))[len(grid) :]
    scope.check_size(math.prod(grid + shape), text(relation.target))
    flat = np.broadcast_to(np.ravel_multi_index(tuple(places), array.shape), grid + shape).ravel()
    lines = array.lines.reshape(-1)
    before = lines[flat]
    lines[flat] = np.arange(flat.size)
    before[lines[flat] != np.arange(flat.size)] = relation.line
    lines[flat] = relation.line

    def name(flags: np.ndarray) -> str:
        return array.element(np.unravel_index(flat[first_index(flags)], array.shape))

    if before.any():
        line = before[before > 0][0]
        where = "by this line" if line == relation.line else f"here and on line {line}"
        remedy = "Give it a subscript for each loop that it is in. Transform data in a data block."
        raise relation.error(f"it is defined twice, {where}.", remedy, name(before > 0))
    given = array.given.reshape(-1)[flat]
    if not relation.is_stochastic and given.any():
        remedy = "Leave it out of the data, or write NA there."
        raise relation.error("it is defined twice, by <- and by the data.", remedy, name(given))
    is_open = ~given.reshape(scope.rows.size, -1).any(-1) & (law_of(relation) is None)
    return Placed(relation, scope.rows, shape, np.flatnonzero(is_open))


def _work_out(arrays: dict[str, NodeArray], placed: list[Placed]) -> bool:
    """Fill in the logical nodes whose parents are known. Returns whether there were any.

    A recursion gains a few rows a round, so then only the next few are tried.
    """
    has_moved, is_creeping = False, False
    while todo := [each for each in placed if len(each.open)]:
        waiting = sum(len(each.open) for each in todo)
        gained = sum(_try(arrays, each, _FEW if is_creeping else waiting) for each in todo)
        if not gained and not is_creeping:
            break
        has_moved, is_creeping = has_moved or gained > 0, 0 < gained < waiting / 256
    return has_moved


def _try(arrays: dict[str, NodeArray], placed: Placed, count: int) -> int:
    tried, rows = placed.open[:count], placed.rows
    # A counter of our own numbers the rows, through any splitting into groups.
    if len(tried) == rows.size:
        rows = Rows(rows.grid, {**rows.counters, "": np.arange(rows.size).reshape(rows.grid)})
    else:
        rows = rows.selected(np.unravel_index(tried, rows.grid))
        rows = Rows(rows.grid, {**rows.counters, "": np.arange(len(tried))})
    is_done = np.zeros(len(tried), bool)

    def attempt(rows: Rows) -> None:
        scope = Scope(arrays, placed.relation, rows)
        try:
            term = scope.term(placed.relation.right)
        except Unsettled:
            return
        if isinstance(term, Fixed) and term.shape == placed.shape:
            values = np.broadcast_to(term.values, rows.grid + term.shape)
            scope.array(placed.relation.target).values[(*targets(scope, placed.shape),)] = values
            is_done[rows.counters[""]] = ~np.isnan(values).reshape(*rows.grid, -1).any(-1)

    list(by_length(rows, attempt))
    if gained := int(is_done.sum()):
        placed.open[gained : len(tried)] = tried[~is_done]
        placed.open = placed.open[gained:]
    return gained
