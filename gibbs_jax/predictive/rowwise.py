"""Whether a row's law depends on the other rows, as it does where a model centres its data.

Another row takes the place of the last fitted one, which must leave most others as they were.
"""

from __future__ import annotations

import warnings
from collections.abc import Collection, Mapping
from typing import Any

import jax
import numpy as np

from gibbs_jax.engine import graph
from gibbs_jax.engine.folding import fold
from gibbs_jax.labels import listed
from gibbs_jax.partials import bound_arguments
from gibbs_jax.predictive.replay import Replay
from gibbs_jax.reading.statement import Statement
from gibbs_jax.storage.record import Record
from gibbs_jax.tables.frames import Frame, as_array, header, is_a

Arrays = dict[tuple[str, Any], np.ndarray]  # By argument, and by its column or else None.

_FEWEST_ROWS = 3


def check_rowwise(
    fit: Record, fitted: Replay, new: Mapping[str, Any], rows: Collection[int]
) -> None:
    """Refuse new arguments that the model centres or scales by their own values.

    `rows` holds the lengths that an axis of rows may have.
    """
    before, after = _arrays(bound_arguments(fit.model) | fit.data), _arrays(new)
    # An array's rows lie along its first axis of such a length. It may sum over the later ones.
    lengths = {k: next((n for n in x.shape if n in rows), 0) for k, x in before.items()}
    for length in (n for n in rows if n >= _FEWEST_ROWS):
        keys = (key for key in after if lengths.get(key) == length)
        changed = {key: _variants(before[key], after[key], length) for key in keys}
        for kind in ("new", "low", "high"):
            probe = {key: own[kind] for key, own in changed.items() if kind in own}
            if probe and not _probed(fit, fitted, probe, rows, length) and len(probe) > 1:
                for key, array in probe.items():  # One, as with a new group, may hide the rest.
                    _probed(fit, fitted, {key: array}, rows, length)


def holds(value: Any, kinds: str) -> bool:
    """Whether it is an array of one of these kinds."""
    return isinstance(value, np.ndarray | jax.Array) and value.dtype.kind in kinds


def _arrays(data: Mapping[str, Any]) -> Arrays:
    found: dict[tuple[str, Any], Any] = {(name, None): value for name, value in data.items()}
    for name, table in data.items():
        for column in header(table):
            values = table[column]
            found[name, column] = as_array(values) if isinstance(table, Frame) else values
    return {key: np.asarray(x) for key, x in found.items() if holds(x, "iuf") and x.size}


def _replaced(data: dict[str, Any], arrays: Arrays) -> dict[str, Any]:
    for (name, column), array in arrays.items():
        if column is None:
            data[name] = array
        elif is_a(data[name], "polars", "DataFrame"):
            data[name] = data[name].with_columns(**{column: array})
        else:
            data[name] = data[name].copy()
            data[name][column] = array
    return data


def _variants(old: np.ndarray, new: np.ndarray, length: int) -> dict[str, np.ndarray]:
    """With other last rows: the least like of the new, and one beyond each end that they move."""
    if old.ndim != new.ndim or np.array_equal(old, new, equal_nan=True):
        return {}
    axis = old.shape.index(length)
    old, new = np.moveaxis(old, axis, 0), np.moveaxis(new, axis, 0)
    if old.shape[1:] != new.shape[1:]:
        return {}
    gaps = np.nan_to_num(np.abs(new - 1.0 * old[-1])).reshape(len(new), -1).sum(axis=1)
    lasts = {"new": new[gaps.argmax()]} if gaps.any() else {}
    low, high, is_whole = np.fmin.reduce(old), np.fmax.reduce(old), not np.any(old % 1 > 0)
    step = 1 if is_whole else (high - low) / 4
    if np.any(np.fmin.reduce(new) != low):  # A positive column stays so, as its log may be taken.
        lasts["low"] = low - (step if is_whole else np.where(low > 0, low / 2, step))
    if np.any(np.fmax.reduce(new) != high):
        lasts["high"] = high + step
    joined = {kind: np.concatenate([old[:-1], np.asarray(x)[None]]) for kind, x in lasts.items()}
    return {kind: np.moveaxis(x, 0, axis) for kind, x in joined.items()}


def _probed(fit: Record, fitted: Replay, probe: Arrays, rows: Collection[int], length: int) -> bool:
    """Raise if these arrays change most rows. Returns whether all laws could be compared."""
    assert fit.model is not None
    data = _replaced(bound_arguments(fit.model) | fit.data, probe)
    try:
        with warnings.catch_warnings(action="ignore"):
            probed = Replay(fit.model, data).reader.statements
    except Exception:  # The model need not take a row that was made up.
        return False
    is_compared = True
    for name, own in fitted.reader.statements.items():
        # Along an event, as in a covariance of times, rows are meant to depend on each other.
        if not any(n == length if own.event_dim else n in rows for n in own.shape):
            continue
        differ = _mostly_differ(own, probed[name], length) if name in probed else None
        if differ:
            names = listed(argument if column is None else column for argument, column in probe)
            raise own.place.error(
                f"each row's law depends on the other rows of {names}, as x - mean(x) does, so it "
                "would mean something else for new rows.",
                "Centre and scale by constants, or pass the transformed values as data.",
            )
        is_compared &= differ is not None
    return is_compared


def _mostly_differ(first: Statement, second: Statement, length: int) -> bool | None:
    """Whether most rows of an array that two laws take from data differ, if the laws match."""
    laws = [(law.parameters, law.log_prob) for law in (first, second)]
    one, other = (
        [x for x in graph.ancestors(law, is_leaf=lambda x: x.known) if x.known] for law in laws
    )
    if [x.aval for x in one] != [x.aval for x in other]:
        return None
    for pair in zip(one, other, strict=True):
        if not isinstance(pair[0].aval, tuple) and pair[0].dtype.kind == "f" and pair[0].size:
            a, b = fold(pair)
            moved = ~np.isclose(a, b, 1e-9, 0, equal_nan=True)
            tables = [np.moveaxis(moved, k, 0) for k, n in enumerate(moved.shape) if n == length]
            by_row = [x.reshape(length, -1).any(axis=1) for x in tables] or [moved]
            if all(x.mean() > 0.5 for x in by_row):
                return True
    return False
