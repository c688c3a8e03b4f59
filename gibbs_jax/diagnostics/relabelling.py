"""Undoing switches of labels and signs, from the draws alone.

One site shows how each draw is arranged: its components are matched with a reference, which is
the mean of the matched draws. Any other site is then rearranged in the way that narrows it most,
or is left as it is. A site that merely has an axis of the same length would be widened.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from gibbs_jax.diagnostics.elements import Draws, checked, unknown_site
from gibbs_jax.diagnostics.mixing import ess_bulk, rhat

MAX_COMPONENTS = 64
MAX_ELEMENTS, MAX_TRIED = 2048, 3  # of the sites that are tried unasked
TRIAL_DRAWS, TRIAL_VALUES, ROUNDS, BLOCK = 1024, 2**19, 4, 2048
LEAST_GAIN = 0.002  # in the log sd of an element
CLEAR = 0.3  # in log density, for each draw

Arrays = Mapping[str, np.ndarray]


class Symmetry(NamedTuple):
    """Along `axis` of a site's draws, or with no axis, of the sign of the whole site."""

    axis: int | None
    permutes: bool
    flips: bool


class Moves(NamedTuple):
    """Shaped (draw, component): where each component comes from, and its sign."""

    order: np.ndarray
    signs: np.ndarray

    def rows(self, rows: slice) -> "Moves":
        return Moves(self.order[rows], self.signs[rows])

    def entropy(self) -> float:
        """About what it takes to say how one draw was moved. Sorting mere noise gains less."""

        def of(codes: np.ndarray) -> float:
            shares = (np.unique(x, return_counts=True)[1] / len(x) for x in codes.T)
            return -sum(float(p @ np.log(p)) for p in shares)

        return of(self.order) * (1 - 1 / self.order.shape[1]) + of(self.signs)


Action = Callable[[np.ndarray, Moves], np.ndarray]


class Reference(NamedTuple):
    """The mean and variance of each component's features."""

    symmetry: Symmetry
    mean: np.ndarray
    variance: np.ndarray

    @classmethod
    def of(
        cls, symmetry: Symmetry, features: np.ndarray, moves: Moves | None = None
    ) -> "Reference":
        """From features shaped (draw, component, feature), numbered as most draws have them."""
        if moves is None:
            steps = np.median(np.diff(features, axis=0) ** 2, axis=0).mean(axis=0)
            variance = np.broadcast_to(steps, features.shape[1:])
            moves = cls(symmetry, features[-1], _floored(variance, features)).match(features)
        for _ in range(ROUNDS):
            matched = _moved((1,), True, features, moves)
            found = cls(symmetry, matched.mean(axis=0), _floored(matched.var(axis=0), features))
            moves = found.match(features)
        kinds, counts = np.unique(np.hstack(moves), axis=0, return_counts=True)
        order, signs = np.split(kinds[counts.argmax()], 2)
        back = order.argsort()
        return cls(symmetry, (signs[:, None] * found.mean)[back], found.variance[back])

    def match(self, features: np.ndarray) -> Moves:
        blocks = (features[low : low + BLOCK] for low in range(0, len(features), BLOCK))
        return Moves(*map(np.concatenate, zip(*map(self._match, blocks), strict=True)))

    def _match(self, features: np.ndarray) -> Moves:
        origin = 0 if self.symmetry.flips else self.mean.mean(axis=0)
        x = (features - origin).mT
        cross = (self.mean - origin) / self.variance @ x  # (draw, place, source)
        order = np.tile(np.arange(len(self.mean)), (len(x), 1))
        if self.symmetry.permutes:
            cost = 1 / self.variance @ x**2 - 2 * (np.abs(cross) if self.symmetry.flips else cross)
            order = assignments(cost)
        is_opposed = np.take_along_axis(cross, order[..., None], 2)[..., 0] < 0
        return Moves(order, np.where(is_opposed & self.symmetry.flips, -1, 1))


class Relabelling(NamedTuple):
    """How to rearrange draws like those that it was found on.

    Attributes:
        by: The site that it started from.
        axes: The sites whose features are matched, each with its axis of components.
        gain: The log density that it adds to a draw, less the entropy of its moves.
    """

    by: str
    reference: Reference
    axes: dict[str, int | None]
    actions: dict[str, Action]
    gain: float

    def __call__(self, draws: Arrays) -> dict[str, np.ndarray]:
        pooled = {site: _pooled(draws[site]) for site in self.actions.keys() & draws.keys()}
        moves = self.reference.match(
            _features({x: _pooled(draws[x]) for x in self.axes}, self.axes)
        )
        return dict(draws) | {
            site: self.actions[site](x, moves).astype(x.dtype).reshape(draws[site].shape)
            for site, x in pooled.items()
        }


def relabel(draws: Draws, by: str) -> dict[str, np.ndarray]:
    """The draws with the components of a mixture numbered alike in all of them, and signs too.

    Sites with an axis of components are permuted, labels that count from 0 or 1 are renamed, and
    with two components a share p becomes 1 - p and a difference changes its sign. The draws show
    which sites those are: the ones that it makes narrower. Components that overlap in every site
    cannot be told apart, and come out further apart than they are.

    Args:
        draws: Arrays shaped (chain, draw, ...).
        by: A continuous site that tells up to 64 components apart, such as their means.
    """
    arrays = checked(draws)
    return relabelling(arrays, by)(arrays)


def relabelling(draws: Arrays, by: str) -> Relabelling:
    """The rearrangement that best explains the site `by`, and the others with it."""
    if by not in draws:
        raise unknown_site(by, draws)
    if draws[by].dtype.kind != "f" or not draws[by].size or draws[by].shape[1] < 2:
        raise ValueError(
            f"Site '{by}' has no continuous draws to relabel by. Name one such as the means."
        )
    trial = {site: _pooled(x) for site, x in _thinned(draws).items() if x.size}
    with np.errstate(all="ignore"):
        tried = [_tried(trial, by, symmetry) for symmetry in _symmetries(trial[by].shape)]
        # Means of -3 and 3 that have changed places have also changed their signs.
        best = max(tried, key=lambda x: x.gain - CLEAR * x.reference.symmetry.flips)
        symmetry, axes = best.reference.symmetry, dict(best.axes)
        moves = best.reference.match(_features(trial, axes))
        for site, action in best.actions.items():
            is_small = trial[site].dtype.kind == "f" and trial[site][0].size <= MAX_ELEMENTS
            for axis in range(1, trial[site].ndim) if is_small else ():
                if isinstance(action, partial) and action.args == ((axis,), symmetry.flips):
                    axes.setdefault(site, axis)
        return _with_actions(trial, by, axes, Reference.of(symmetry, _features(trial, axes), moves))


def switching(draws: Arrays, suspects: Iterable[str]) -> Relabelling | None:
    """A rearrangement under which chains agree that plainly did not, if one is found."""
    small = {site: x for site in suspects if 0 < (x := draws[site])[0, 0].size <= MAX_ELEMENTS}
    small = {site: x for site, x in small.items() if x.dtype.kind == "f"}
    thinned, found = _thinned(draws), []
    # A scalar comes last: it may only follow the components, as a difference of means does.
    order = sorted(small, key=lambda site: (small[site].ndim == 2, small[site].size))
    apart = (site for site in order if _extreme(np.fmax, rhat(thinned[site])) > 1.03)
    for site in islice(apart, MAX_TRIED):
        own = relabelling(draws, site)
        before, after = thinned[site], own(thinned)[site]
        least = [_extreme(np.fmin, ess_bulk(x)) for x in (before, after)]
        if own.gain > CLEAR and least[1] > 4 * least[0] and _extreme(np.fmax, rhat(after)) < 1.1:
            found.append(own)
    return max(found, key=lambda x: x.gain - CLEAR * x.reference.symmetry.flips, default=None)


def assignments(cost: np.ndarray) -> np.ndarray:
    """From costs shaped (draw, place, source), each place's source in the cheapest matching."""
    from scipy.optimize import linear_sum_assignment

    order = cost.argmin(axis=2)
    for row in np.flatnonzero((np.sort(order) != np.arange(order.shape[1])).any(axis=1)):
        order[row] = linear_sum_assignment(cost[row])[1]
    return order


def permuted(values: np.ndarray, axes: tuple[int, ...], order: np.ndarray) -> np.ndarray:
    """Each draw of a site with its components in that draw's order, along some of its axes."""
    for axis in axes:
        values = np.take_along_axis(values, _along(order, axis, values.ndim), axis)
    return values


def _extreme(function: np.ufunc, values: np.ndarray) -> float:
    return float(function.reduce(values, axis=None))


def _thinned(draws: Arrays) -> dict[str, np.ndarray]:
    return {
        site: x[:, :: -(-x.shape[1] // max(8, TRIAL_DRAWS // len(x)))] for site, x in draws.items()
    }


def _pooled(values: np.ndarray) -> np.ndarray:
    return values.reshape(-1, *values.shape[2:])


def _symmetries(shape: tuple[int, ...]) -> Iterator[Symmetry]:
    yield Symmetry(None, False, True)
    for axis in range(1, len(shape)):
        if 2 <= shape[axis] <= MAX_COMPONENTS:
            yield from (Symmetry(axis, *x) for x in [(True, False), (False, True), (True, True)])


def _features(draws: Arrays, axes: Mapping[str, int | None]) -> np.ndarray:
    parts = (
        draws[k][:, None] if x is None else np.moveaxis(draws[k], x, 1) for k, x in axes.items()
    )
    joined = np.concatenate([x.reshape(*x.shape[:2], -1) for x in parts], axis=2, dtype=float)
    return np.nan_to_num(joined, posinf=0, neginf=0)


def _floored(variance: np.ndarray, features: np.ndarray) -> np.ndarray:
    overall = features.var(axis=(0, 1))
    return np.where(overall > 0, variance + 1e-12 * overall, np.inf)


def _tried(draws: Arrays, by: str, symmetry: Symmetry) -> Relabelling:
    axes = {by: symmetry.axis}
    return _with_actions(draws, by, axes, Reference.of(symmetry, _features(draws, axes)))


def _with_actions(
    draws: Arrays, by: str, axes: dict[str, int | None], reference: Reference
) -> Relabelling:
    moves = reference.match(_features(draws, axes))
    actions, gain = {}, -moves.entropy()
    for site, values in draws.items():
        rows = slice(None, None, min(values.size // TRIAL_VALUES, len(values) // 32) + 1)
        x, options = values[rows], list(_actions(values, reference.symmetry, moves))
        before = np.nan_to_num(x.var(axis=0, dtype=float))
        floor = (1e-9 if x.dtype.kind == "f" else 1e-2) * before.max()
        spreads = (action(x, moves.rows(rows)).var(axis=0, dtype=float) for action in options)
        gains = [np.nansum(np.log((before + floor) / (after + floor))) / 2 for after in spreads]
        if max(gains, default=0) > LEAST_GAIN * before.size:
            actions[site], gain = options[np.argmax(gains)], gain + max(gains)
    return Relabelling(by, reference, axes, actions, gain)


def _actions(values: np.ndarray, symmetry: Symmetry, moves: Moves) -> Iterator[Action]:
    size = moves.order.shape[1]
    if symmetry.axis is None:
        yield _flipped
        return
    axes = tuple(axis for axis in range(1, values.ndim) if values.shape[axis] == size)
    for chosen in dict.fromkeys(filter(None, [*((axis,) for axis in axes), axes])):
        yield from (partial(_moved, chosen, signed) for signed in {False, symmetry.flips})
    if symmetry.permutes:
        first = values[:: len(values) // 32 + 1]
        low, high = values.min(), values.max()
        if np.all(first == np.round(first.astype(float))):
            yield from (partial(_renamed, x) for x in (0, 1) if x <= low and high < x + size)
        elif size == 2 and not axes:
            yield partial(_mirrored, 0)
            yield from [partial(_mirrored, 1)] * bool(low >= 0 and high <= 1)


def _along(table: np.ndarray, axis: int, ndim: int) -> np.ndarray:
    return np.expand_dims(table, tuple(other for other in range(1, ndim) if other != axis))


def _moved(axes: tuple[int, ...], signed: bool, values: np.ndarray, moves: Moves) -> np.ndarray:
    values = permuted(values, axes, moves.order)
    for axis in axes if signed else ():
        values = values * _along(moves.signs, axis, values.ndim)
    return values


def _flipped(values: np.ndarray, moves: Moves) -> np.ndarray:
    return (values.T * moves.signs[:, 0]).T


def _mirrored(total: int, values: np.ndarray, moves: Moves) -> np.ndarray:
    return np.where(moves.order[:, 0] == 0, values.T, total - values.T).T


def _renamed(origin: int, labels: np.ndarray, moves: Moves) -> np.ndarray:
    codes = labels.reshape(len(labels), -1).astype(int) - origin
    places = np.take_along_axis(moves.order.argsort(axis=1), codes, 1)
    return origin + places.reshape(labels.shape)
