"""Predictions from a fit, for its own data or for other arguments of its model."""

from __future__ import annotations

import warnings
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import numpy as np

from gibbs_jax.diagnostics.elements import Sites, site_names
from gibbs_jax.engine import graph
from gibbs_jax.engine.graph import Node
from gibbs_jax.errors import Message
from gibbs_jax.labels import listed
from gibbs_jax.predictive.dependence import MANY, Dependence
from gibbs_jax.predictive.new_rows import check_valid, on_new_data, validity
from gibbs_jax.predictive.replay import Replay, replay_of, spaced
from gibbs_jax.predictive.simulation import expectations, redrawn, simulated
from gibbs_jax.predictive.units import units_of
from gibbs_jax.storage.record import Record

PURPOSE = "predictions"


@runtime_checkable
class Encoding(Protocol):
    """A model that turns new rows into its arguments, as a ready model does."""

    def new_data(self, data: Any, *, new_levels: bool, groups: bool) -> dict[str, Any]: ...

    def unseen(self, data: Any) -> dict[str, set[tuple[str, ...]]]: ...


class Options(NamedTuple):
    """As in `Fit.predict`."""

    sites: Sites = None
    expected: bool = False
    groups: bool = True
    new_levels: bool = False
    redraw: Sites = None
    draws: int | None = None


def predict(fit: Record, key: Any, data: Any, options: Options) -> dict[str, np.ndarray]:
    """See `Fit.predict`."""
    with replay_of(fit, PURPOSE) as fitted:
        replay = _reading(fit, fitted, data, options)
        return _predicted(fit, fitted, replay, key, data is not None, options)


def contrast(
    fit: Record, key: Any, first: Any, second: Any, options: Options
) -> dict[str, np.ndarray]:
    """See `Fit.contrast`."""
    with replay_of(fit, PURPOSE) as fitted:
        replays = [_reading(fit, fitted, data, options) for data in (first, second)]
        if isinstance(fit.model, Encoding) and options.new_levels and options.groups:
            left, right = map(fit.model.unseen, (first, second))
            for name in (x for x in left if left[x] and right.get(x) and left[x] != right[x]):
                raise ValueError(
                    f"The two sides have different new levels of {name!r}, which would share "
                    "their effects. Predict all the rows in one call, and subtract."
                )
        one = _predicted(fit, fitted, replays[0], key, first is not None, options)
        other = _predicted(fit, fitted, replays[1], key, second is not None, options)
    for name, values in one.items():
        if values.shape != other[name].shape:
            raise ValueError(
                f"Site {name!r} has shape {values.shape[2:]} for the first data and "
                f"{other[name].shape[2:]} for the second. Give both the same number of rows."
            )
        values -= other[name]
    return one


def _predicted(
    fit: Record, fitted: Replay, replay: Replay, key: Any, has_data: bool, options: Options
) -> dict[str, np.ndarray]:
    outputs = _outputs(fitted, replay, options.sites)
    responses = _responses(fitted) | _responses(replay)
    observed = [x for name in outputs if name in responses for x in outputs[name]]
    fresh = _fresh(fit, fitted, replay, options.redraw if has_data else options.redraw or ())
    others = [*outputs.keys() - responses]
    nodes = _values(replay, observed, fresh, options.expected, others, replay is not fitted)
    if replay is not fitted:  # A deterministic site that was stored belongs to the fitted data.
        replay.draws = {name: x for name, x in fitted.draws.items() if name in replay.variables}
    rows, narrow = spaced(fit.draws, options.draws), fit.dtype.itemsize == 4
    found = replay.evaluate(nodes, rows, key, narrow)
    check_valid(replay, found)
    found |= replay.joined({name: found.pop(name) for name in observed}, leading=2)
    return {name: found[name] for name in outputs}


def _values(
    replay: Replay,
    observed: list[str],
    fresh: set[str],
    expected: bool,
    others: list[str],
    is_new: bool,
) -> dict[str, Node]:
    """New values or means of the `observed` statements, and the values of `others`."""
    reader = replay.reader
    nodes = {name: reader.deterministic.get(name) or replay.variables[name] for name in others}
    drawn = fresh if expected else {*fresh, *observed}
    draws = simulated(replay, [name for name in reader.statements if name in drawn])
    nodes |= expectations(replay, observed) if expected else {x: draws[x] for x in observed}
    nodes |= validity(replay, {name: nodes[name] for name in observed}) if is_new else {}
    for name in () if expected else fresh.intersection(observed):
        nodes[name] = reader.values[name]  # A site that others read must be the same for them.
        if name in reader.gaps:
            nodes[name] = graph.trace(_at_gaps, reader.gaps[name].where, nodes[name], draws[name])
    return graph.replace(nodes, redrawn(replay, fresh, draws))


def _responses(replay: Replay) -> set[str]:
    """The observed sites, or nodes, that hold data."""
    found = {replay.node_of(name) for name, x in replay.observed.items() if x.values is not None}
    latent = {*map(replay.node_of, replay.reader.variables)}  # A node may be censored throughout.
    return found | (latent & {replay.parts[x].node for x in replay.observed if x in replay.parts})


def _at_gaps(gaps: np.ndarray, completed: jax.Array, draw: jax.Array) -> jax.Array:
    return jax.numpy.where(gaps, completed.astype(draw.dtype), draw)


def _reading(fit: Record, fitted: Replay, data: Any, options: Options) -> Replay:
    """The model on the data to predict for, which are checked as they would be for sampling."""
    assert fit.model is not None
    if isinstance(fit.model, Encoding):
        if data is None and options.groups:
            return fitted
        given = fit.model.new_data(data, new_levels=options.new_levels, groups=options.groups)
        return Replay(fit.model, fit.data | given)
    if options.new_levels or not options.groups:
        raise ValueError(
            Message(
                "{`groups`} and {`new_levels`} are for models with a formula. For new groups in a "
                "model of your own, name their effects in {`redraw`}."
            )
        )
    if data is None:
        # A censored value of a BUGS node is latent within its bounds, unlike a new value.
        factors = {
            fitted.node_of(x) for x in fitted.parts if fitted.reader.statements[x].family == "Unit"
        }
        if factors.isdisjoint(map(fitted.node_of, fitted.reader.variables)):
            return fitted
        data = {}
    return on_new_data(fit, fitted, data)


def _outputs(fitted: Replay, replay: Replay, sites: Sites) -> dict[str, list[str]]:
    """The names to give, each with the statements that make it up if it is observed."""
    reader = replay.reader
    laws = [name for name, statement in reader.statements.items() if statement.family != "Unit"]
    known = [*map(replay.node_of, laws), *reader.deterministic, *replay.variables]
    responses = _responses(fitted)
    usual = [name for name in dict.fromkeys(map(replay.node_of, laws)) if name in responses]
    if not (names := usual if sites is None else site_names({}, sites, None)):
        raise ValueError(Message("No observed site can be predicted. Name some in {`sites`}."))
    if unknown := [name for name in names if name not in known]:
        shown = listed(name for name in dict.fromkeys(known) if not name.startswith("_"))
        raise ValueError(f"There is no site {unknown[0]!r} to predict. Choose among: {shown}.")
    return {name: replay.within([name], laws) for name in names}


def _fresh(fit: Record, fitted: Replay, replay: Replay, redraw: Sites) -> set[str]:
    """The statements whose latent values are drawn from their priors, not taken from the fit."""
    old, new = fitted.reader.variables, replay.reader.variables
    fresh = set(replay.within(site_names({}, redraw or (), None), new))
    if unknown := fresh - new.keys():
        template = "{`redraw`} names {!r}, which is no latent site. Choose among: {}."
        known = listed(dict.fromkeys(map(replay.node_of, new)))
        raise ValueError(Message(template, min(unknown), known))
    if replay is fitted:
        fresh |= fitted.childless - fitted.observed.keys() - fitted.draws.keys()
    else:
        # What the data have informed is kept, but for the values of observed sites.
        informed = {fitted.node_of(name) for name in old.keys() - fitted.childless}
        informed -= {
            name for name in _responses(fitted) if not _has_same_gaps(fitted, replay, name)
        }
        fresh |= {name for name in new if replay.node_of(name) not in informed}
        if not isinstance(fit.model, Encoding):
            fresh |= _of_new_rows(fit, fitted, replay, new.keys() - fresh, redraw is None)
    statements = replay.reader.statements
    while True:  # A child of a new value is new too.
        moved = {new[name] for name in fresh}
        nodes = {name: jax.tree.leaves(statements[name]) for name in new.keys() - fresh}
        children = {name for name in nodes if any(x.variables & moved for x in nodes[name])}
        if not children:
            return fresh
        fresh |= children


def _has_same_gaps(fitted: Replay, replay: Replay, name: str) -> bool:
    old, new = fitted.reader.gaps.get(name), replay.reader.gaps.get(name)
    if old is None or new is None:
        return False
    return np.array_equal(old.where, new.where) and np.array_equal(old.data, new.data, True)


def _of_new_rows(
    fit: Record, fitted: Replay, replay: Replay, names: set[str], may_warn: bool
) -> set[str]:
    """The sites with an element for each unit, of which there now are more or fewer."""
    old, new = _shapes(fitted), _shapes(replay)
    nodes = {replay.node_of(name) for name in names}
    resized = {node for node in nodes if old[node] != new[node]}
    is_alike = all(old[node] == new.get(node) for node in _responses(fitted))
    if not resized and not (is_alike and may_warn):
        return set()
    dependence = Dependence(fitted)
    units = units_of(fit, dependence, [*fitted.observed], None)
    owners = dependence.owners(units.of_row, dependence.of(()))
    local, common = (
        {*map(fitted.node_of, dependence.sites_with(x))} for x in (owners >= 0, owners == MANY)
    )
    local -= common
    for node in resized - local:
        raise ValueError(
            Message(
                "Site {!r} has shape {} in the fit, but {} with the new data. Keep its size, or "
                "name it in {`redraw`} to draw all of it from its prior. To forecast a series, add "
                "missing values to its end before fitting.",
                *(node, old[node], new[node]),
            )
        )
    if is_alike and may_warn and (kept := sorted(local & nodes - resized - _responses(fitted))):
        message = Message(
            "The new data have the size of the fitted data, so each row keeps its fitted {}. For "
            "other units, name those in {`redraw`}; for the same units, pass {redraw=[]}.",
            listed(kept),
        )
        warnings.warn(message, stacklevel=6)
    return {name for name in names if replay.node_of(name) in resized}


def _shapes(replay: Replay) -> dict[str, tuple[int, ...]]:
    """Of each site or node."""
    shapes = {name: x.shape for name, x in replay.reader.variables.items()}
    shapes |= {name: site.counted.shape for name, site in replay.observed.items()}
    return shapes | {part.node: part.shape for part in replay.parts.values()}
