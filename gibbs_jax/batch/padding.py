"""Refusing a model whose results change when a member's rows are filled up.

A member is read with and without its filling, and both readings are evaluated at the same points.
A latent site may grow with the rows: its extra elements integrate out if nothing real uses them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import jax
import numpy as np

from gibbs_jax.batch.members import Members, read_member
from gibbs_jax.engine.folding import fold
from gibbs_jax.errors import ModelError
from gibbs_jax.problem.density import Density, densities, environment, fixed_bounds, trial_point
from gibbs_jax.problem.model import Site
from gibbs_jax.reading.reader import Reader
from gibbs_jax.reading.recording import Recorder
from gibbs_jax.reading.statement import Statement

_POINTS = 4
Point = dict[str, np.ndarray]


def check_padding(
    model: Callable[..., Any], data: Mapping[str, Any], members: Members, mask: str
) -> None:
    """Refuse what `len(y)`, `y.mean()` or an unused mask would get wrong, by the site's name."""
    if members.lengths is None:
        return
    full = int(members.lengths.max())
    for number in _tried(members.lengths):
        rows = int(members.lengths[number])
        with jax.enable_x64(True):
            read_member(model, data, members, number)
            short, long = _both_readings(model, data, members, number, mask)
            site = _changed_site(short, long)
        if site is not None:
            number = number if rows < full else int(members.lengths.argmin())
            raise ModelError(
                f"Member {number} has {members.lengths[number]:,} rows and was filled up to "
                f"{full:,}, which changes site {site!r}.\nPut every site that has rows under "
                f"`numpyro.handlers.mask(mask={mask})`, and take lengths, means and sums over the "
                "masked rows only."
            )


def check_gaps(
    model: Callable[..., Any], data: Mapping[str, Any], members: Members, mask: str
) -> None:
    """Refuse a model that reads what stands in for a masked NaN, as `jnp.nanmean(y)` would."""
    for name, gaps in members.gaps.items():
        number = int(gaps.reshape(len(gaps), -1).any(axis=1).argmax())
        own, array = {**data, **members.at(number)}, members.arrays[name]
        other = array.max() if own[name][gaps[number]][0] < array.max() else array.min()
        with jax.enable_x64(True):
            read_member(model, data, members, number)
            changed = own | {name: np.where(gaps[number], other, own[name])}
            site = _changed_site(_Reading(model, own), _Reading(model, changed), own[mask])
        if site is not None:
            raise ModelError(
                f"Member {number}: site {site!r} depends on rows of {name!r} that are NaN and "
                f"masked.\nPut every site that has rows under `numpyro.handlers.mask(mask={mask})`"
                ", and take means and sums by the mask: the model sees no NaN."
            )


def _tried(lengths: np.ndarray) -> list[int]:
    """Two members, as one's values may all be equal. A model need not run on under two rows."""
    order = np.argsort(lengths, kind="stable")
    short = order[(lengths[order] > 1) & (lengths[order] < lengths.max())].tolist()
    return [*short[:1], int(lengths.argmax())]


def _both_readings(
    model: Callable[..., Any], data: Mapping[str, Any], members: Members, number: int, mask: str
) -> list[_Reading]:
    """Without filling and with it. A member that has none gets a row of it."""
    assert members.lengths is not None
    own, rows, full = {**data, **members.at(number)}, members.lengths[number], members.lengths.max()
    places = np.arange(max(full, rows + 1))
    # Arguments that have one length for all members may have rows too.
    by_row = [name for name, x in own.items() if getattr(x, "shape", ())[:1] == (full,)]
    for names in ([*members.padded, mask], by_row):
        short = {name: np.asarray(own[name])[:rows] for name in names}
        long = {name: np.asarray(own[name])[places % full] for name in names}
        long[mask] = long[mask] & (places < rows)
        with suppress(ModelError):
            return [_Reading(model, own | x) for x in (short, long)]
    # The model has its length from elsewhere, so all that can differ is what the filling holds.
    kept, longest = min(rows, full - 1), members.at(members.lengths.argmax())
    first = {
        x: np.concatenate([own[x][:kept], own[x][[0] * (full - kept)]]) for x in members.padded
    }
    second = {x: np.concatenate([own[x][:kept], longest[x][kept:]]) for x in members.padded}
    real = {mask: own[mask] & (np.arange(full) < kept)}
    return [_Reading(model, own | x | real) for x in (first, second)]


def _changed_site(short: _Reading, long: _Reading, mask: np.ndarray | None = None) -> str | None:
    """With a `mask`, both have the masked rows, so a latent or deterministic site's may differ."""

    def has_rows(shape: tuple[int, ...]) -> bool:
        return mask is not None and shape[: mask.ndim] == mask.shape

    if unpaired := short.reader.statements.keys() ^ long.reader.statements.keys():
        return min(unpaired)
    points = [_paired_points(short.sites, long.sites, seed) for seed in range(_POINTS)]
    for name, statement in short.reader.statements.items():
        other = long.reader.statements[name]
        if statement.observed:
            same = _same_likelihood(short, long, name, points)
        else:
            pairs = ((short.at(statement, x), long.at(other, y)) for x, y in points)
            same = has_rows(statement.shape) or all(_same_prior(*pair) for pair in pairs)
        if not same:
            return name
    for name, node in short.reader.deterministic.items():
        other = long.reader.deterministic[name]
        pairs = ((short.at(node, x), long.at(other, y)) for x, y in points)
        if not (has_rows(node.shape) or all(_begins(*pair) for pair in pairs)):
            return name
    return None


class _Reading:
    """A model in which childless sites have their densities too."""

    def __init__(self, model: Callable[..., Any], data: Mapping[str, Any]) -> None:
        self.reader = Reader(Recorder(model, data))
        self.reader.impute()
        read = self.reader.model()
        self.terms, self.sites = read.terms, {site.name: site for site in read.sites}

    def at(self, nodes: Any, point: Point) -> Any:
        return fold(nodes, environment(self.sites.values(), point))

    def density(self, site: str, point: Point) -> Density:
        terms = (term for term in self.terms if term.place.name == site)
        return densities(terms, environment(self.sites.values(), point)).get(site, Density())


def _paired_points(
    short: Mapping[str, Site], long: Mapping[str, Site], seed: int
) -> tuple[Point, Point]:
    """A value of each site in both readings. The longer begins with the shorter."""
    first, second = dict(_point(short, seed)), dict(_point(long, seed + _POINTS))
    for name in first.keys() & second.keys():
        second[name][_beginning(first[name])] = first[name]
    return first, second


def _point(sites: Mapping[str, Site], seed: int) -> Iterator[tuple[str, np.ndarray]]:
    """Points differ in every site, and the later ones reach where bounded data are possible."""
    rng, plain = np.random.default_rng(seed), trial_point(list(sites.values()), seed)
    reach = 10.0 ** (seed % _POINTS)
    for name, site in sites.items():
        value = plain[site.variable]
        if site.kind in ("real", "integer"):
            low, high = fixed_bounds(site)
            low = np.where(np.isfinite(low), low, np.where(np.isfinite(high), high - reach, 0))
            width = np.where(np.isfinite(high), high - low, reach) + (site.kind == "integer")
            value = low + width * rng.uniform(0.01, 0.99, site.shape)
            value = np.floor(value) if site.kind == "integer" else value
        yield name, np.array(value, site.variable.dtype)


def _same_likelihood(
    short: _Reading, long: _Reading, site: str, points: list[tuple[Point, Point]]
) -> bool:
    """Whether the two log likelihoods differ by a constant."""
    first, second = (
        np.array([reading.density(site, pair[side]) for pair in points])
        for side, reading in enumerate((short, long))
    )
    gaps, sizes = second[:, 0] - first[:, 0], first[:, 1] + second[:, 1]
    is_constant = np.abs(np.diff(gaps)) <= 1e-11 * (1 + sizes[1:] + sizes[:-1])
    return bool(is_constant.all() and np.array_equal(first[:, 2], second[:, 2]))


def _same_prior(short: Statement, long: Statement) -> bool:
    """Whether the elements that both have follow one law. The statements hold arrays."""
    events = {x.value.shape[x.value.ndim - x.event_dim :] for x in (short, long)}
    if len(events) > 1 and short.kind != "real":  # Such as a simplex: its beginning is none.
        return False

    def law(own: Statement) -> list[Any]:
        parts = [own.mask, own.scale, own.log_prob if len(events) == 1 else None]
        if not own.family.startswith("Categorical"):
            return [*parts, own.low, own.high, *own.parameters.values()]
        (weights,) = own.parameters.values()  # Extra categories are harmless if impossible.
        if "logits" in own.parameters:
            weights = np.exp(weights - np.logaddexp.reduce(weights, axis=-1, keepdims=True))
        return [*parts, weights]

    pairs = zip(law(short), law(long), strict=True)
    return all(x is None or y is None or _begins(x, y) for x, y in pairs)


def _begins(short: np.ndarray, long: np.ndarray) -> bool:
    short, long = np.asarray(short, float), np.asarray(long, float)
    if short.ndim != long.ndim or np.any(np.greater(short.shape, long.shape)):
        return False
    size = np.abs(short[np.isfinite(short)]).max(initial=0)
    return np.allclose(long[_beginning(short)], short, 0, 1e-9 * size + 1e-13, equal_nan=True)


def _beginning(array: np.ndarray) -> tuple[slice, ...]:
    return tuple(map(slice, array.shape))
