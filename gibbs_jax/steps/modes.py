"""Find the modes of a density and weigh them, by two independent searches.

A round climbs from dispersed points, half of them for each search. The searches are done when
both have reached every mode that holds mass, and often enough. Until then further rounds follow,
whose climbs first try ever more random changes of one coordinate. Those find a narrow peak among
many.

Summits count as one mode if no valley parts them, or if one is the other with its labels renamed.
"""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from gibbs_jax.steps.climbing import LogDensity, climb, push, triangular
from gibbs_jax.steps.rows import Array, Surface, by_row, repeat

CLIMBS = 32  # in a round, and twice as many for a cheap density
MOST_ROUNDS, FEWEST_ROUNDS = 8, 3  # allowed to a cheap density, and to a dear or a traced one
POINTS = {True: 2 * CLIMBS * MOST_ROUNDS, False: CLIMBS * FEWEST_ROUNDS}  # if the data are known
NEGLIGIBLE_LOG_MASS = 12.0
TOLERATED_SHARE = 0.05  # of the mass, in modes that the searches do not agree on
CONFIRMING = 4  # climbs, not all of one search, which must reach a mode
VALLEY = 2.0  # the fall in log density that parts two modes
NEAR = 3.0  # standard deviations, within which a valley is only roughness
_SECONDS, _CALLS_A_ROUND = 20.0, 200
_ON_THE_WAY = np.array([0.19, 0.47, 0.83])  # uneven, so as not to fall on the crests of a wave
_IRRATIONAL = np.sqrt([2, 3, 5]) % 1


class Relabellings(NamedTuple):
    """Candidates for a symmetry of K labels, as linear maps of the coordinates."""

    swaps: np.ndarray  # (candidate, K - 1, size, size): each exchanges two neighbouring labels
    rank: np.ndarray  # `rank @ x` is greatest where the labels are in order


class Modes(NamedTuple):
    """One row a mode, the heaviest first. Spare rows have a `log_mass` of -inf."""

    location: Array
    scale: Array  # lower triangular
    height: Array
    log_mass: Array  # by Laplace's approximation, without its constant
    hits: Array  # how many climbs of each search ended here

    @property
    def share(self) -> Array:
        xp = self.log_mass.__array_namespace__()
        mass = xp.exp(self.log_mass - xp.nan_to_num(self.log_mass[0]))
        return mass / xp.maximum(mass.sum(), 1)

    @property
    def num_heavy(self) -> Array:
        """How many modes hold mass that is not negligible."""
        return (self.log_mass > self.log_mass[0] - NEGLIGIBLE_LOG_MASS).sum()

    def rows(self, index: Any) -> "Modes":
        return Modes._make(x[index] for x in self)


class Search(NamedTuple):
    modes: Modes
    swaps: Array  # the symmetry that held, or else identities
    unconfirmed: Array  # the share of the mass in modes that too few climbs reached
    rugged: Array  # whether most climbs end where no other does, and few rounds have been made

    @property
    def has_rivals(self) -> Array:
        """Whether a chain could be caught in a second mode, even a light or a relabelled one."""
        relabels = (self.swaps != np.eye(self.swaps.shape[1])).any()
        return (self.modes.log_mass[1] > -np.inf) | relabels


def search(
    log_density: LogDensity,
    points: Array,
    relabellings: Relabellings | None = None,
    smooth: bool = False,
) -> Search:
    """The modes that climbs reach from `points`, of which each round takes the next few.

    A density that is known to be `smooth` needs no compass search.
    """
    surface = Surface(log_density, points[:CLIMBS])
    xp, size, dtype = surface.xp, points.shape[1], points.dtype
    affordable = _SECONDS / (_CALLS_A_ROUND * surface.seconds)
    count = min(len(points), 2 * CLIMBS if affordable > 2 * MOST_ROUNDS else CLIMBS)
    rounds = int(np.clip(affordable, FEWEST_ROUNDS, MOST_ROUNDS))
    points = xp.asarray(points)

    def one_round(number: Any, so_far: Search) -> Search:
        new = _summits(surface, _scan(surface, points, count, number), smooth)
        swaps = so_far.swaps
        if relabellings is not None:
            new, swaps = _in_order(surface, new, relabellings)
        both = jax.tree.map(lambda *parts: xp.concatenate(parts), so_far.modes, new)
        modes, alone = _merged(surface, both)
        unsure = (modes.hits.min(-1) < 1) | (modes.hits.sum(-1) < CONFIRMING)
        unsure |= np.arange(2 * count) >= count
        rugged = (2 * alone[count:].sum() > count) & (number + 1 < FEWEST_ROUNDS)
        return Search(modes.rows(slice(count)), swaps, (modes.share * unsure).sum(), rugged)

    def going(so_far: Search) -> Array:
        nothing = so_far.modes.log_mass[0] == -np.inf
        return (so_far.unconfirmed > TOLERATED_SHARE / 2) | so_far.rugged | nothing

    eye, none = np.eye(size, dtype=dtype), np.full(count, -np.inf, dtype)
    empty = Modes._make(
        (points[:count], np.tile(eye, (count, 1, 1)), none, none, np.zeros((count, 2), dtype))
    )
    swaps = np.tile(eye, (0 if relabellings is None else relabellings.swaps.shape[1], 1, 1))
    first = Search._make((empty, swaps, np.ones((), dtype), np.False_))
    with np.errstate(all="ignore"):
        return repeat(xp, one_round, first, rounds, going)


def only_mode(log_density: LogDensity, points: Array) -> Search:
    """The best summit from a few `points`, for a density that is proved to have no other."""
    surface = Surface(log_density, points)
    with np.errstate(all="ignore"):
        found = _summits(surface, surface.xp.asarray(points), smooth=True)
    best = found.rows(surface.xp.argsort(-found.height)[:2])
    best = best._replace(log_mass=best.log_mass - np.array([0, np.inf], points.dtype))
    no_swaps = np.zeros((0, *best.scale.shape[1:]), points.dtype)
    return Search._make((best, no_swaps, np.zeros((), points.dtype), np.False_))


def _scan(surface: Surface, points: Array, count: int, number: Any) -> Array:
    """The starts of round `number`: its own points, after a greedy random search.

    Each turn moves one coordinate towards that of another point, or in a third of the turns only a
    short way. A start of no density is replaced altogether.
    """
    xp, size = surface.xp, points.shape[1]
    rows, phases = np.arange(count), np.random.default_rng(0).random((count, 3))
    turns = xp.where(number == 0, 0, 16 * 2 ** xp.minimum(number, 4))

    def turn(step: Any, best: tuple[Array, Array]) -> tuple[Array, Array]:
        x, height = best
        which, column, reach = ((phases + (step + 300 * number) * _IRRATIONAL) % 1).T
        # Even rows of the points serve one search, and odd rows the other.
        other = points[2 * (which * (len(points) // 2)).astype(np.int32) + rows % 2]
        length = xp.where(reach < 0.7, 0.7 + reach / 2, 10 ** (-0.7 - 2.5 * (7 * reach % 1)))
        move = (np.arange(size) == (column * size).astype(np.int32)[:, None]) * length[:, None]
        lost = height == -np.inf
        trial = by_row(lost & (step > 0), other, x + (step > 0) * move * (other - x))
        new = surface(trial, lost | (step < turns))[0]
        return by_row(new > height, (trial, new), best)

    first = points[(number * count + rows) % len(points)], xp.full(count, -np.inf, points.dtype)
    return repeat(xp, turn, first, turns + 4, lambda best: (turns > 0) | xp.isinf(best[1]).any())[0]


def _summits(surface: Surface, starts: Array, smooth: bool) -> Modes:
    xp, (count, size) = surface.xp, starts.shape
    location, height, scale = climb(surface, starts, smooth)
    eye = np.tile(np.eye(size, dtype=starts.dtype), (count, 1, 1))
    log_mass = height + xp.log(abs(xp.diagonal(scale, 0, 1, 2))).sum(-1)
    # A summit that a few rounding errors throw down is a pole, as where a scale vanishes.
    nudges = 1 + 8 * np.finfo(starts.dtype).eps * np.array([1, -1], starts.dtype)[:, None, None]
    valid = xp.isfinite(log_mass)
    valid &= surface(location * nudges, valid)[0].max(0) > height - VALLEY - 1e-5 * abs(height)
    height, log_mass = (xp.where(valid, x, -np.inf) for x in (height, log_mass))
    hits = xp.asarray(np.arange(count)[:, None] % 2 == np.arange(2), starts.dtype)
    return Modes(location, by_row(valid, scale, eye), height, log_mass, hits)


def _in_order(surface: Surface, found: Modes, candidates: Relabellings) -> tuple[Modes, Array]:
    """The summits with their labels sorted, and the swaps under which the density is symmetric.

    The identity p(swap @ x) = p(x) must hold to rounding error for every swap of a candidate, at
    a point in general position. It must hold again at each summit that is moved.
    """
    xp, (count, size), dtype = surface.xp, found.location.shape, found.location.dtype
    swaps, rank = (x.astype(dtype) for x in candidates)
    eye = np.eye(size, dtype=dtype)

    def ties(a: Array, b: Array) -> Array:
        return abs(a - b) < 1e-6 + 30 * np.finfo(dtype).eps * (10 + abs(b))

    best = found.rows(xp.argmax(found.height))
    point = best.location + push(best.scale, np.sin(np.arange(1, size + 1, dtype=dtype)) / 4)
    maps = np.concatenate([eye[None], swaps.reshape(-1, size, size)])
    heights = surface(push(maps, point), np.True_)[0]
    holds = ties(heights[1:], heights[0]).reshape(swaps.shape[:2]).all(-1)
    swaps = xp.where(holds.any(), xp.asarray(swaps)[xp.argmax(holds)], eye)

    def bubble(turn: Any, order: Array) -> Array:
        swapped = swaps[turn % len(swaps)] @ order
        return by_row(push(swapped - order, found.location) @ rank > 0, swapped, order)

    order = repeat(xp, bubble, np.tile(eye, (count, 1, 1)), len(swaps) ** 2, lambda _: True)
    location, scale = push(order, found.location), triangular(order @ found.scale)
    same = ties(surface(location, found.height > -np.inf)[0], found.height)
    return by_row(same, found._replace(location=location, scale=scale), found), swaps


def _merged(surface: Surface, found: Modes) -> tuple[Modes, Array]:
    """The distinct modes among summits, and which summits have no other at the same place."""
    xp, rows = surface.xp, np.arange(len(found.height))
    x, height, real = found.location, found.height, found.height > -np.inf
    # Entry (i, j) compares summit j with summit i, on the scale of summit i.
    distance = (((x - x[:, None]) @ xp.linalg.inv(found.scale.mT)) ** 2).sum(-1)
    same = (distance < 1) & (distance.T < 1) & (abs(height - height[:, None]) < 0.5)
    higher = (height > height[:, None]) | (height == height[:, None]) & (rows < rows[:, None])
    # A summit that is far broader than a higher one is a mode even without a valley between them.
    above = higher & (found.log_mass > found.log_mass[:, None] - VALLEY)
    repeated, below = (same & above).any(-1), above.any(-1) & real
    nearest = xp.argmin(xp.where(above & (same | ~repeated[:, None]), distance, np.inf), axis=-1)
    near = distance[rows, nearest] < NEAR**2
    between = x + _ON_THE_WAY[:, None, None] * (x[nearest] - x)
    joined = surface(between, below & ~near)[0].min(0) > height - VALLEY
    parent = xp.where(below & (near | joined), nearest, rows)
    for _ in range(math.ceil(math.log2(len(rows)))):
        parent = parent[parent]
    hits = (parent == rows[:, None]).astype(x.dtype) @ found.hits
    height, log_mass = (xp.where(parent == rows, y, -np.inf) for y in (height, found.log_mass))
    modes = Modes(x, found.scale, height, log_mass, hits).rows(xp.argsort(-log_mass))
    return modes, real & (same.sum(-1) < 2)
