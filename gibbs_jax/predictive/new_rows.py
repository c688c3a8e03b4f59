"""A model on new data, which must mean the same for new rows as it did for the fitted ones."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterator, Mapping
from itertools import product
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gibbs_jax.engine import graph
from gibbs_jax.engine.folding import fold
from gibbs_jax.engine.graph import Node
from gibbs_jax.errors import Message, ModelError
from gibbs_jax.labels import listed
from gibbs_jax.partials import bound_arguments, by_name
from gibbs_jax.predictive.replay import Replay
from gibbs_jax.reading.arguments import arguments_for
from gibbs_jax.reading.statement import Statement, unless_masked
from gibbs_jax.storage.record import Record
from gibbs_jax.tables.frames import Frame, header

_FEWEST_ROWS = 3
_VALID = "_valid {} of {}"


def on_new_data(fit: Record, fitted: Replay, data: Any) -> Replay:
    """The fit's model with the arguments that change. Responses may be left out."""
    assert fit.model is not None
    if not isinstance(data, Mapping | Frame):
        data = by_name(fit.model, data if type(data) is tuple else (data,))
    old = bound_arguments(fit.model) | fit.data
    responses = [name for name, value in old.items() if _is_response(fitted, name, value)]
    new = arguments_for(fit.model, data, fit.data | dict.fromkeys(responses))
    given = header(data)
    absent = {name: old[name] for name in responses if name not in given}
    kept = [name for name in old if name not in given and name not in absent]
    if fitted.parts and not isinstance(data, Frame):  # Such a model takes any name.
        known = {*old, *(part.node for part in fitted.parts.values())}
        if unknown := [name for name in given if name not in known]:
            raise ModelError(f"The fitted data have no {unknown[0]!r}. They hold {listed(old)}.")
    lengths = _new_lengths(old, new)
    shapes = [site.values.shape for site in fitted.observed.values() if site.values is not None]
    rows = {n for shape in [*shapes, *(np.shape(old[name]) for name in responses)] for n in shape}
    resized = rows & lengths.keys()
    arrays = (name for name in kept if isinstance(old[name], np.ndarray | jax.Array))
    if stale := [name for name in arrays if resized & {*old[name].shape}]:
        raise ModelError(
            f"The new data have other rows, but lack {listed(stale)}, which the fitted rows had.\n"
            "Give them too, even if they are unchanged."
        )
    _check_rowwise(fit, fitted, {x: new[x] for x in new if x in given}, rows)
    failures = []
    for blanks in _blanks(fitted, absent, lengths):
        try:
            replay = Replay(fit.model, new | blanks)
            replay.model  # noqa: B018
        except (ModelError, AttributeError) as error:
            failures.append(error)
        else:
            return replay
    hint = f"\nThese arguments kept their fitted values: {listed(kept)}." if kept else ""
    raise ModelError(Message("With the new data: {}{}", failures[-1], hint)) from failures[-1]


def _holds(value: Any, kinds: str) -> bool:
    return isinstance(value, np.ndarray | jax.Array) and value.dtype.kind in kinds


def _is_response(fitted: Replay, name: str, value: Any) -> bool:
    if name in map(fitted.node_of, fitted.observed):
        return True
    if fitted.parts or not _holds(value, "biuf"):
        return False
    values = (site.values for site in fitted.observed.values() if site.values is not None)
    return any(np.array_equal(value, x, equal_nan=True) for x in values)


def _new_lengths(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[int, int]:
    """An axis follows any argument that had its length, and now has another."""
    lengths: dict[int, int] = {}
    for name, value in new.items():
        pair: tuple[Any, Any] = old.get(name), value
        if all(isinstance(x, np.ndarray | jax.Array | Real) for x in pair):
            sizes = (np.shape(x) or [float(x)] for x in pair)
            lengths = {
                m: int(n) for m, n in zip(*sizes, strict=False) if m != n and n % 1 == 0 < n
            } | lengths
    return lengths


def _blanks(
    fitted: Replay, absent: Mapping[str, Any], lengths: Mapping[int, int]
) -> Iterator[dict[str, Any]]:
    """Values for responses that were left out: None, or NaN for a model that needs their shape."""
    shapes = {name: tuple(lengths.get(n, n) for n in np.shape(x)) for name, x in absent.items()}
    if fitted.parts and all(shapes[name] == np.shape(x) for name, x in absent.items()):
        # An element of a BUGS node that has no law, as at the start of a series, stays as it is.
        blanks = {name: np.array(x, float) for name, x in absent.items()}
        for part in (part for part in fitted.parts.values() if part.node in blanks):
            blanks[part.node].flat[part.places] = np.nan
        yield blanks
    yield dict.fromkeys(absent)
    if absent:
        yield {name: np.full(shape, np.nan) for name, shape in shapes.items()}


def _check_rowwise(
    fit: Record, fitted: Replay, new: Mapping[str, Any], rows: Collection[int]
) -> None:
    """Refuse arguments that the model centres or scales by their own values.

    Another row takes the place of the last fitted one, which must leave most others as they were.
    `rows` holds the lengths that an axis of rows may have.
    """
    old = bound_arguments(fit.model) | fit.data
    lasts = {name: _other_lasts(old.get(name), value) for name, value in new.items()}
    for length, kind in product((n for n in rows if n >= _FEWEST_ROWS), ("new", "low", "high")):
        probe = {
            name: np.concatenate([old[name][:-1], own[kind][None]])
            for name, own in lasts.items()
            if kind in own and len(old[name]) == length
        }
        if probe and not _probed(fit, fitted, probe, rows) and len(probe) > 1:
            for name, array in probe.items():  # One, such as a new group, may have hidden the rest.
                _probed(fit, fitted, {name: array}, rows)


def _other_lasts(old: Any, new: Any) -> dict[str, np.ndarray]:
    """The new row that is least like the last, and rows beyond any end at which the new differ."""
    if not (_holds(old, "iuf") and _holds(new, "iuf")):
        return {}
    old, new = np.asarray(old), np.asarray(new)
    if not (old.ndim and new.ndim and old.size and new.size) or old.shape[1:] != new.shape[1:]:
        return {}
    gaps = np.nan_to_num(np.abs(new - 1.0 * old[-1])).reshape(len(new), -1).sum(axis=1)
    is_new = gaps.any() and not np.array_equal(old, new, equal_nan=True)
    found = {"new": new[gaps.argmax()]} if is_new else {}
    low, high = np.fmin.reduce(old), np.fmax.reduce(old)
    is_whole = not np.any(old % 1 > 0)
    step = 1 if is_whole else (high - low) / 4
    if np.any(np.fmin.reduce(new) != low):  # A positive column stays so, as its log may be taken.
        found["low"] = low - (step if is_whole else np.where(low > 0, low / 2, step))
    if np.any(np.fmax.reduce(new) != high):
        found["high"] = high + step
    return {kind: np.asarray(row) for kind, row in found.items()}


def _probed(
    fit: Record, fitted: Replay, probe: dict[str, np.ndarray], rows: Collection[int]
) -> bool:
    """Raise if these arguments change most rows. Returns whether all could be compared."""
    assert fit.model is not None
    try:
        with warnings.catch_warnings(action="ignore"):
            probed = Replay(fit.model, fit.data | probe).reader.statements
    except Exception:  # The model need not take a row that was made up.
        return False
    length, is_compared = len(next(iter(probe.values()))), True
    for name, own in fitted.reader.statements.items():
        # Along an event, as in a covariance of times, rows are meant to depend on each other.
        if not any(n == length if own.event_dim else n in rows for n in own.shape):
            continue
        differ = _mostly_differ(own, probed[name], length) if name in probed else None
        if differ:
            raise own.place.error(
                f"each row's law depends on the other rows of {listed(probe)}, as x - mean(x) "
                "does, so it would mean something else for new rows.",
                "Centre and scale by constants, or pass the transformed values as data.",
            )
        is_compared &= differ is not None
    return is_compared


def _mostly_differ(first: Statement, second: Statement, length: int) -> bool | None:
    """Whether most rows of an array that two laws take from data differ, if the laws match."""
    one, other = (
        [x for x in graph.ancestors(own, is_leaf=lambda x: x.known) if x.known]
        for own in ((law.parameters, law.log_prob) for law in (first, second))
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


def validity(replay: Replay, results: Mapping[str, Node]) -> dict[str, Node]:
    """Whether the parameters that some statements' results rest on meet their constraints."""

    def holds(valid: jax.Array, mask: jax.Array | None) -> jax.Array:
        return jnp.all(unless_masked(valid, mask))

    found = {}
    for name, result in results.items():
        statement = replay.reader.statements[name]
        for parameter, _, is_elementwise in statement.rules:
            valid = statement.valid[parameter]
            if is_elementwise and valid.variables and valid.variables <= result.variables:
                found[_VALID.format(parameter, name)] = graph.trace(holds, valid, statement.mask)
    return found


def check_valid(replay: Replay, found: Mapping[str, np.ndarray]) -> None:
    """`found` holds the values of `validity` at some draws."""
    for name, statement in replay.reader.statements.items():
        for parameter, _, _ in statement.rules:
            if not np.all(valid := found.get(_VALID.format(parameter, name), True)):
                raise statement.place.error(
                    f"with the new data, its `{parameter}` is invalid at {1 - np.mean(valid):.2%} "
                    "of the draws.",
                    "Keep new rows nearer to the fitted ones, or use a link that keeps it valid.",
                )
