"""A model on new data, which must mean the same for new rows as it did for the fitted ones."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gibbs_jax.engine import graph
from gibbs_jax.engine.graph import Node
from gibbs_jax.errors import Message, ModelError
from gibbs_jax.labels import listed
from gibbs_jax.partials import bound_arguments, by_name
from gibbs_jax.predictive.replay import Replay
from gibbs_jax.predictive.rowwise import check_rowwise, holds
from gibbs_jax.reading.arguments import arguments_for
from gibbs_jax.reading.statement import unless_masked
from gibbs_jax.storage.record import Record
from gibbs_jax.tables.frames import Frame, header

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
    check_rowwise(fit, fitted, {x: new[x] for x in new if x in given}, rows)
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


def _is_response(fitted: Replay, name: str, value: Any) -> bool:
    if name in map(fitted.node_of, fitted.observed):
        return True
    if fitted.parts or not holds(value, "biuf"):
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


def validity(replay: Replay, results: Mapping[str, Node]) -> dict[str, Node]:
    """Whether the parameters that some statements' results rest on meet their constraints."""

    def is_met(valid: jax.Array, mask: jax.Array | None) -> jax.Array:
        return jnp.all(unless_masked(valid, mask))

    found = {}
    for name, result in results.items():
        statement = replay.reader.statements[name]
        for parameter, _, is_elementwise in statement.rules:
            valid = statement.valid[parameter]
            if is_elementwise and valid.variables and valid.variables <= result.variables:
                found[_VALID.format(parameter, name)] = graph.trace(is_met, valid, statement.mask)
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
