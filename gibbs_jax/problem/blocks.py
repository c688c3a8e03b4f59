"""Frames for effects that come in small correlated sets, such as a group's intercept and slope.

A set has a Gaussian prior with mean `loc` and covariance LL', and warm-up stands a Gaussian of
curvature C in for its children. With I + L'CL = MM', the set is `loc + L inv(M') (white + z)`,
where `white` gives it its mean. Then z is nearly standard normal whatever the parents are. The map
is exact for any stand-in. Matrices are lists of rows, whose entries are arrays over all the sets.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gibbs_jax.analysis.coupling import Coupling
from gibbs_jax.analysis.operations import unbroadcast
from gibbs_jax.analysis.reach import reaches
from gibbs_jax.engine.graph import Node, evaluate
from gibbs_jax.problem.coordinates import constrain, unconstrain
from gibbs_jax.problem.model import Env, Site, Term, log_density, touching

MAX_WIDTH, MAX_JOINED = 8, 6  # The code grows as the cube of a set's size.
_EVERY_DRAW, _PERIOD = 48, 4
_RIDGE = 1e-3  # A curvature may be singular, and rounding must not leave it negative.

StandIn = dict[str, Array]
Matrix = list[list[Any]]  # Of arrays, with None for a zero.


def prior_of(site: Site) -> tuple[Node, Node] | None:
    """The location and the scale or root, if the site is a table of sets that are normal."""
    is_joint, bounds = site.family == "MultivariateNormal", len(site.bounds)
    if not (is_joint or (site.family, bounds) in (("Normal", 0), ("LogNormal", 1))):
        return None
    loc, scale = (site.parameters.get(x) for x in ("loc", "scale_tril" if is_joint else "scale"))
    if loc is None or scale is None or site.weighted or site.size < 2 or (is_joint and bounds):
        return None
    is_apt = _width(site) <= MAX_WIDTH and site.variable not in loc.variables | scale.variables
    return (loc, unbroadcast(scale) if scale.ndim > 2 else scale) if is_apt else None


def _axis(site: Site) -> int | None:
    """The axis along which a site's elements form sets."""
    if site.family == "MultivariateNormal":
        return -1
    return site.shape.index(min(site.shape)) if len(site.shape) > 1 else None


def _width(site: Site) -> int:
    return 1 if (axis := _axis(site)) is None else site.shape[axis]


def _columns(site: Site, x: Array) -> list[Array]:
    x, axis = jnp.broadcast_to(x, site.shape), _axis(site)
    return [x] if axis is None else [column.ravel() for column in jnp.unstack(x, axis=axis)]


def _table(site: Site, columns: Sequence[Array]) -> Array:
    if (axis := _axis(site)) is None:
        return columns[0]
    shape = [n for k, n in enumerate(site.shape) if k != axis % len(site.shape)]
    return jnp.stack([column.reshape(shape) for column in columns], axis)


def blocks_among(sites: Sequence[Site], terms: Sequence[Term]) -> list[Block]:
    """Of sites that have a `prior_of`: those that a prior or the children join set by set."""
    blocks, left = [], list(sites)
    while left:
        own = [left.pop(0)]
        is_joined = _are_joined(own, terms) or own[0].family == "MultivariateNormal"
        for site in list(left):
            fits = site.size // _width(site) == own[0].size // _width(own[0])
            wider = [*own, site]
            if fits and sum(map(_width, wider)) <= MAX_JOINED and _are_joined(wider, terms):
                own, is_joined = wider, True
                left.remove(site)
        blocks += [Block(own, terms)] * is_joined
    return blocks


def _are_joined(sites: Sequence[Site], terms: Sequence[Term]) -> bool:
    """Whether terms join the last site's elements to others of their own set, and to no more."""
    if sum(map(_width, sites)) < 2:
        return False
    logs = [term.log for term in _children(sites, terms)]
    coupling = Coupling.of(reaches(logs, [s.variable for s in sites]), sum(s.size for s in sites))
    if coupling is None or not (coupling.second >= coupling.size - sites[-1].size).any():
        return False
    sets = np.concatenate([_set_numbers(site) for site in sites])
    return bool(np.all(sets[coupling.first] == sets[coupling.second]))


def _set_numbers(site: Site) -> np.ndarray:
    if (axis := _axis(site)) is None:
        return np.arange(site.size)
    shape = [1 if k == axis % len(site.shape) else n for k, n in enumerate(site.shape)]
    return np.broadcast_to(np.arange(math.prod(shape)).reshape(shape), site.shape).ravel()


def _children(sites: Sequence[Site], terms: Sequence[Term]) -> list[Term]:
    return [t for t in touching(terms, *sites) if all(t.place != site.place for site in sites)]


class Block:
    """Sets made of the same row of some sites. Its z has an array for each site."""

    def __init__(self, sites: Sequence[Site], terms: Sequence[Term]) -> None:
        self.sites, self.name, self.children = sites, sites[0].name, _children(sites, terms)
        self.width, self.count = sum(map(_width, sites)), sites[0].size // _width(sites[0])

    def start(self) -> StandIn:
        vector = jnp.zeros((self.width, self.count))
        matrix = jnp.zeros((self.width, *vector.shape))
        return {"point": vector, "slope": vector, "bend": matrix, "curvature": matrix}

    def whitened(self, env: Env, stand_in: StandIn) -> list[Array]:
        loc, root, factor, white = self._frame(env, stand_in)
        x = self._joined(unconstrain(site, env) for site in self.sites)
        u = _forward(root, [a - b for a, b in zip(x, loc, strict=True)])
        return self._parted([a - b for a, b in zip(_transposed(factor, u), white, strict=True)])

    def at(self, z: Sequence[Array], env: Env, stand_in: StandIn) -> tuple[Env, Array]:
        """The sites' entries, and the log Jacobian."""
        loc, root, factor, white = self._frame(env, stand_in)
        tables = (x.reshape(site.shape) for x, site in zip(z, self.sites, strict=True))
        u = _backward(factor, [a + b for a, b in zip(white, self._joined(tables), strict=True)])
        x = [centre + _dot(row, u) for centre, row in zip(loc, root, strict=True)]
        entries, jacobian = self._entries(x, env)
        logs = (jnp.log(jnp.abs(a[-1] / b[-1])) for a, b in zip(root, factor, strict=True))
        return entries, jacobian + jnp.sum(reduce(jnp.add, logs))

    def tuned(self, env: Env, stand_in: StandIn, count: Array) -> StandIn:
        """Learn from the `count`-th draw if that is due, which costs a few gradients."""
        due = (count < _EVERY_DRAW) | (count % _PERIOD == 0)
        rate = 5 / (jnp.minimum(count, _EVERY_DRAW + (count - _EVERY_DRAW) / _PERIOD) + 4)
        return lax.cond(due, lambda: self._averaged(env, stand_in, rate), lambda: stand_in)

    def _averaged(self, env: Env, stand_in: StandIn, rate: Array) -> StandIn:
        def children(x: Array) -> Array:
            return log_density(self.children, env | self._entries(list(x), env)[0])

        point = jnp.stack(self._joined(unconstrain(site, env) for site in self.sites))
        slope, along = jax.linearize(jax.grad(children), point)
        eye = jnp.eye(self.width)[..., None]
        bend = -lax.map(lambda column: along(jnp.broadcast_to(column, point.shape)), eye)
        valid = jnp.isfinite(slope.sum(0) + bend.sum((0, 1)))
        found = {
            name: stand_in[name] + jnp.where(valid, rate * (x - stand_in[name]), 0)
            for name, x in {"point": point, "slope": slope, "bend": bend}.items()
        }
        # Where the children are not log-concave, only the sizes of the diagonal are kept.
        bend = (found["bend"] + found["bend"].swapaxes(0, 1)) / 2 * (1 + _RIDGE * eye)
        is_positive = _cholesky([[*row[: i + 1]] for i, row in enumerate(bend)])[-1][-1] > 0
        return found | {"curvature": jnp.where(is_positive, bend, jnp.abs(bend) * eye)}

    def _frame(
        self, env: Env, stand_in: StandIn
    ) -> tuple[list[Array], Matrix, Matrix, list[Array]]:
        """`loc`, L, M and `white`."""
        loc: list[Array] = []
        root: Matrix = []
        for site in self.sites:
            centre, scale = evaluate(prior_of(site), env)
            loc, before, width = [*loc, *_columns(site, centre)], len(loc), _width(site)
            if site.family == "MultivariateNormal":
                own: Matrix = [_columns(site, scale[..., i, :])[: i + 1] for i in range(width)]
            else:
                own = [[None] * i + [x] for i, x in enumerate(_columns(site, scale))]
            root += [[None] * before + row for row in own]
        curvature = [list(row) for row in stand_in["curvature"]]
        gaps = [a - b for a, b in zip(stand_in["point"], loc, strict=True)]
        slope = [a + _dot(row, gaps) for a, row in zip(stand_in["slope"], curvature, strict=True)]
        half = [*zip(*(_transposed(root, row) for row in curvature), strict=True)]  # L'C
        rows = (_transposed(root, row)[: i + 1] for i, row in enumerate(half))
        factor = _cholesky([[*row[:-1], 1 + row[-1]] for row in rows])
        return loc, root, factor, _forward(factor, _transposed(root, slope))

    def _entries(self, x: Sequence[Array], env: Env) -> tuple[Env, Array]:
        entries: Env = {}
        total = jnp.zeros(())
        for site, free in zip(self.sites, self._parted(x), strict=True):
            own, jacobian = constrain(site, free, env)
            entries, total = entries | own, total + jnp.sum(jacobian)
        return entries, total

    def _joined(self, tables: Iterable[Array]) -> list[Array]:
        return [c for site, x in zip(self.sites, tables, strict=True) for c in _columns(site, x)]

    def _parted(self, columns: Sequence[Array]) -> list[Array]:
        rest = iter(columns)
        return [_table(site, [*itertools.islice(rest, _width(site))]) for site in self.sites]


def _dot(row: Iterable[Array | None], v: Iterable[Array]) -> Any:
    """Over the shorter of the two. An entry of None is zero."""
    return sum(a * b for a, b in zip(row, v, strict=False) if a is not None)


def _transposed(lower: Matrix, v: Sequence[Array]) -> list[Array]:
    return [_dot((row[j] for row in lower[j:]), v[j:]) for j in range(len(v))]


def _forward(lower: Matrix, v: Sequence[Array]) -> list[Array]:
    solved: list[Array] = []
    for row, x in zip(lower, v, strict=False):
        solved.append((x - _dot(row, solved)) / row[-1])
    return solved


def _backward(lower: Matrix, v: Sequence[Array]) -> list[Array]:
    solved: list[Array] = []
    for j in reversed(range(len(v))):
        solved.insert(0, (v[j] - _dot((row[j] for row in lower[j + 1 :]), solved)) / lower[j][j])
    return solved


def _cholesky(triangle: Matrix) -> Matrix:
    factor: Matrix = []
    for row in triangle:
        own = _forward(factor, row)
        factor.append([*own, jnp.sqrt(row[-1] - _dot(own, own))])
    return factor
