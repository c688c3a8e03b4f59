"""What is left out together, and which latent elements are integrated out when it is."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from gibbs_jax.errors import Message
from gibbs_jax.labels import listed
from gibbs_jax.partials import bound_arguments
from gibbs_jax.predictive.dependence import MANY, NONE, Dependence
from gibbs_jax.predictive.likelihood import event_axes
from gibbs_jax.predictive.marginal import (
    FIRST_LIMIT,
    MAX_DIMENSION,
    Integral,
    Request,
    can_be_integrated,
    pieces,
)
from gibbs_jax.predictive.replay import PLACE_BITS, Replay
from gibbs_jax.predictive.sums import Sums, can_be_summed
from gibbs_jax.storage.record import Record

OBSERVATION, ROW = "observation", "row"
LOCAL = 0.25  # A latent element that more than this share of the observations read is global.


class UnknownUnitsError(ValueError):
    """A model has nothing of the name that was given for the units."""


@runtime_checkable
class Grouped(Protocol):
    """A model that knows each row's level in some groupings."""

    groupings: Mapping[str, np.ndarray]


class Units(NamedTuple):
    """Each row's unit or -1; the rows that have one, in the data's order; the units' names; and
    in words what they are."""

    of_row: np.ndarray
    order: np.ndarray
    names: np.ndarray
    words: str


def units_of(fit: Record, dependence: Dependence, sites: list[str], by: Any) -> Units:
    """The observations of `sites`, in units as `Fit.loo` describes them."""
    size, replay = len(dependence.observed), dependence.replay
    rows = np.concatenate([np.r_[dependence.rows[name]] for name in sites])
    positions = np.concatenate([replay.positions(name).ravel() for name in sites])
    places = np.argsort(positions, kind="stable")
    is_observed = dependence.observed[rows]
    places = places[is_observed[places]]
    order, words = rows[places], f"levels of {by}" if isinstance(by, str) else "groups"
    if by is None:
        codes, words = _default(dependence, sites, order)
        names = _numbers(fit, positions[places], codes)
    elif isinstance(by, str) and by == OBSERVATION and by not in fit.data:
        codes, words = np.arange(len(order)), "observations"
        names = _numbers(fit, positions[places], codes)
    elif not isinstance(by, str | Mapping) and np.shape(by) == order.shape:
        codes, names = _factorised(np.asarray(by))
    else:
        found = _named(fit, dependence, sites, by) if isinstance(by, str) else by
        codes, names = _factorised(
            np.concatenate([_spread(replay, x, found) for x in sites])[places]
        )
    of_row = np.full(size, -1)
    of_row[order] = codes
    return Units(of_row, order, names, words)


def _numbers(fit: Record, positions: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Single observations of one site go by their places in it, gaps included, as users count."""
    is_plain = codes.max() + 1 == len(codes) and not np.ptp(positions >> PLACE_BITS)
    return fit.labels.origin + (
        positions % 2**PLACE_BITS if is_plain else np.arange(codes.max() + 1)
    )


def _factorised(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    import pandas as pd

    codes, names = pd.factorize(labels, sort=True)
    if np.any(codes < 0):
        raise ValueError(Message("{`by`} has no label for some observations. Give each one."))
    return codes, np.asarray(names)


def _numbered(labels: np.ndarray) -> np.ndarray:
    """From 0, in the order in which they first occur."""
    _, first, codes = np.unique(labels, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first))[codes]


def _default(dependence: Dependence, sites: list[str], order: np.ndarray) -> tuple[np.ndarray, str]:
    """Observations, or events; but those that share a discrete state of their own go together."""
    labels, counted = np.arange(len(dependence.observed)), np.zeros_like(dependence.observed)
    counted[order] = True
    for name, axes in event_axes(dependence.replay, sites).items():
        own = labels[dependence.rows[name]].reshape(dependence.logs[name].shape)
        if (first := own.min(axes, keepdims=True)).size > 1:
            own[...] = first
    events = _numbered(labels[order])
    if states := _local_discrete(dependence, counted):
        blocks = dependence.blocks(dependence.of(states), dependence.active).of_row[order]
        shared = _numbered(np.where(blocks < 0, labels[order], len(labels) + blocks))
        if shared.max() < events.max() and np.bincount(shared).max() <= LOCAL * len(order):
            nodes = dict.fromkeys(map(dependence.replay.node_of, states))
            return shared, f"sets of observations that share {' and '.join(nodes)}"
    return events, "observations"


def _local_discrete(dependence: Dependence, counted: np.ndarray) -> list[str]:
    """The discrete sites that can be summed, and of which no element bears on much of the data."""
    readers = np.bincount(dependence.element[counted[dependence.row]], minlength=dependence.size)
    most = max(1, LOCAL * counted.sum())
    local = (name for name, span in dependence.elements.items() if readers[span].max() <= most)
    return [name for name in local if can_be_summed(dependence, name)]


def _named(fit: Record, dependence: Dependence, sites: list[str], by: str) -> Any:
    """The labels that a name stands for: a grouping, an argument of the model, or an axis."""
    groupings: Mapping[str, Any] = fit.model.groupings if isinstance(fit.model, Grouped) else {}
    arguments = {} if groupings else bound_arguments(fit.model) | fit.data
    arrays = {name: x for name, x in {**groupings, **arguments}.items() if np.ndim(x)}
    if by in arrays:
        return arrays[by]
    replay, plates, found = dependence.replay, dependence.replay.plates(), {}
    axes = {name: fit.labels.dims.get(name) or plates[name] for name in sites}
    if by == ROW and not any(by in own for own in axes.values()):
        shapes = {
            x: replay.parts[x].shape if replay.parts else dependence.logs[x].shape for x in sites
        }
        return {name: np.arange(shape[0]) if shape else 0 for name, shape in shapes.items()}
    for name in sites:
        shape, own = dependence.logs[name].shape, [*axes[name]]
        if by not in own[: len(shape)]:
            known = dict.fromkeys([OBSERVATION, ROW, *arrays, *filter(None, own)])
            raise UnknownUnitsError(
                Message(
                    "{`by`} is {!r}, which is no group, argument or axis of site {!r}. Choose "
                    "among {}, or give an array of labels.",
                    *(by, name, listed(known)),
                )
            )
        axis = own.index(by)
        labels = np.asarray(fit.labels.coords.get(by) or range(shape[axis]))
        found[name] = labels.reshape([-1 if k == axis else 1 for k in range(len(shape))])
    return found


def _spread(replay: Replay, site: str, by: Any) -> np.ndarray:
    """The label of each element of a site. Labels with fewer axes go along its first ones."""
    node, part = replay.node_of(site), replay.parts.get(site)
    shape = part.shape if part else replay.reader.statements[site].shape
    labels = np.asarray(by.get(node, by.get(site, ())) if isinstance(by, Mapping) else by)
    padded = labels.reshape(labels.shape + (1,) * (len(shape) - labels.ndim))
    if padded.ndim != len(shape) or any(
        m not in (1, n) for m, n in zip(padded.shape, shape, strict=True)
    ):
        raise ValueError(
            Message(
                "{`by`} has labels of shape {} for site {!r}, whose observations have shape {}. "
                "Give a label for each of them, or for each place along their first axes.",
                *(labels.shape, node, shape),
            )
        )
    return np.broadcast_to(padded, shape).ravel()[replay.places(site).ravel()]


def copies_in(dependence: Dependence, request: Request) -> np.ndarray:
    """For each unit, the number of like observations that its weight stands for, or else 1.

    Only one of those is left out, unless they have other rows or latent elements in common.
    """
    weights, targets = np.ones(len(request.rows)), request.targets
    for name in dependence.read_by(targets >= 0):
        site = dependence.replay.observed[name]
        weights[dependence.rows[name]] = np.broadcast_to(site.weights, site.statement.shape).ravel()
    weights[dependence.row[request.integrated[dependence.element]]] = 1
    sizes, totals = (np.bincount(targets + 1, each)[1:] for each in (None, weights))
    return np.where(sizes == 1, np.maximum(totals, 1), 1)


def request_for(dependence: Dependence, units: Units, integrate: bool = True) -> Request:
    """What gives each unit's likelihood with as much integrated out as is feasible.

    An element belongs to a unit if no other observation descends from it. Its prior then
    integrates to 1, so its integral with the unit's rows is their density given all the rest.
    """
    nothing, targets = np.zeros(dependence.size, bool), units.of_row
    owners = dependence.owners(targets, nothing)
    rows = dependence.observed.copy()
    rows[dependence.prior[owners != NONE]] = True
    if not integrate:
        return Request(rows, targets, nothing, nothing)
    discrete = _local_discrete(dependence, targets >= 0)
    candidates = [name for name in dependence.sites_with(owners >= 0) if name not in discrete]
    common = dependence.sites_with(owners == MANY)
    discrete += [x for x in candidates if x not in common and can_be_summed(dependence, x)]
    beside = [*candidates, *discrete]
    own = [*discrete, *(x for x in candidates if can_be_integrated(dependence, x, beside))]
    shared: list[str] = []
    while True:  # Each pass takes some site from `own` or `shared`, until they fit together.
        live = owners != NONE
        is_shared = dependence.of(shared) & live
        is_tied = np.zeros(len(rows), bool)
        is_tied[dependence.row[is_shared[dependence.element] & rows[dependence.row]]] = True
        barred = ~dependence.of(own) | ~dependence.proper
        barred[dependence.element[is_tied[dependence.row]]] = True
        owned = dependence.owners(targets, barred)
        if moved := [x for x in dependence.sites_with(owned == MANY) if x in own and x in discrete]:
            own, shared = [x for x in own if x not in moved], shared + moved
            continue
        if is_shared.any():
            sums = Sums(dependence, is_shared, rows, FIRST_LIMIT)
            if not (sums.is_feasible and np.any(targets[is_tied] >= 0) and pieces(sums, targets)):
                shared.remove(min(shared, key=lambda name: dependence.variables[name].size))
                continue
        integral = Integral(dependence, owned >= 0, rows)
        if integral.is_feasible:
            return Request(rows, targets, owned >= 0, is_shared)
        worst = integral.real
        if integral.dimension <= MAX_DIMENSION:
            worst = [name for name in integral.sites if name not in worst]
        own.remove(min(worst, key=lambda name: dependence.variables[name].size))
