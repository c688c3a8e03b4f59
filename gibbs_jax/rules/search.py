"""The search for a problem's modes: where it begins, which labels may swap, and its doubts."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from gibbs_jax.analysis import algebra
from gibbs_jax.analysis.concavity import are_concave
from gibbs_jax.analysis.operations import moved, steering, unbroadcast
from gibbs_jax.engine import graph
from gibbs_jax.engine.folding import fold
from gibbs_jax.engine.graph import Node, evaluate
from gibbs_jax.engine.step import Doubt
from gibbs_jax.problem.coordinates import Coordinates, constrain, unconstrain
from gibbs_jax.problem.model import Env, Factor, Role, Site, Term, bearing_on
from gibbs_jax.problem.problem import Problem, names
from gibbs_jax.rules.enumeration import value_range
from gibbs_jax.rules.update import Memory
from gibbs_jax.steps import modes
from gibbs_jax.steps.climbing import LogDensity
from gibbs_jax.steps.modes import Relabellings, Search

MAX_CANDIDATES = 32
# Shares of the mass: in parts of the proposal that a chain never met, and in modes that it lacks.
TOLERATED_UNVISITED, TOLERATED_UNSERVED = 0.2, 1e-3
# Where each pair of rows, one for each search, takes its values from. Mixed rows choose by element.
_PLAIN, _PRIOR, _DATA, _FAR, _MIXED = range(5)
_SOURCES = np.array([_PLAIN, _DATA, _PRIOR, _DATA, _MIXED, _FAR, _PRIOR, _MIXED])
_STEPS = frozenset(
    {"lt", "le", "gt", "ge", "floor", "ceil", "round", "sign", "rem", "argmax", "argmin"}
)
_MEETINGS = frozenset({"sub", "lt", "le", "gt", "ge", "max", "min"})


def is_known(problem: Problem) -> bool:
    """Whether no datum is traced, so that a search can run at once, in NumPy."""
    return graph.is_concrete([term.log for term in (*problem.terms, *problem.merged)])


def has_one_mode(sites: Sequence[Site], terms: Sequence[Term]) -> bool:
    """Whether the density is proved log-concave, on a box."""
    variables = [site.variable for site in sites]
    if any(site.kind != "real" or any(b.variables for b in site.bounds) for site in sites):
        return False
    return are_concave([term.log for term in bearing_on(terms, *sites)], variables)


def find_modes(
    problem: Problem, coordinates: Coordinates, density: LogDensity, valid: Array | None = None
) -> Search:
    """The modes of a `density` on some of a problem's sites.

    `valid` points of finite density serve where the dispersed ones may all break a constraint.
    """
    terms = [*problem.terms, *problem.merged]
    if has_one_mode(problem.open, problem.terms):
        return modes.only_mode(density, dispersed(coordinates, terms, [], 2))
    count = modes.POINTS[is_known(problem) and valid is None]
    points = dispersed(coordinates, terms, problem.factors, count)
    labels = [site for site in problem.integrated if site.kind == "integer"]
    symmetry = relabellings(coordinates, labels, terms)
    smooth = not any(map(_may_step, bearing_on(terms, *problem.open, *problem.integrated)))
    if valid is not None:
        points = jnp.where(_sources(count) == _PLAIN, jnp.resize(valid, points.shape), points)
    return modes.search(density, points, symmetry, smooth)


def doubts(sites: Sequence[Site], tally: Memory, unvisited: ArrayLike) -> dict[str, Doubt]:
    """The warnings for a chain's `tally`, and for the share of the mass that it never came near."""
    where = f"{'Sites' if len(sites) > 1 else 'Site'} {', '.join(map(repr, names(sites)))}"
    remedy = f"Narrow the priors, or use derive(..., force={{{sites[0].name!r}: 'tempering'}})."
    return {
        "unfinished searches": Doubt(
            tally["unconfirmed"] > modes.TOLERATED_SHARE,
            f"{where}: the posterior has more modes than two searches could agree on, so the "
            f"draws may miss some. {remedy}",
        ),
        "missed modes": Doubt(
            jnp.greater(unvisited, TOLERATED_UNVISITED),
            f"{where}: the posterior has several modes, and the chains do not move among them all. "
            f"{remedy}",
        ),
        "unserved modes": Doubt(
            tally["unserved"] > TOLERATED_UNSERVED,
            f"{where}: the posterior has more modes than chains jump between where the data are "
            "traced, as in a batch. Give these data to `sample`.",
        ),
    }


def _may_step(term: Term) -> bool:
    """Whether a term compares or rounds a value that depends on a real site."""
    nodes = graph.ancestors(term.log, is_leaf=lambda x: not x.variables)
    real = (x for x in nodes if any(site.dtype.kind == "f" for site in x.variables))
    return term.role != Role.IMPLIED and any(
        graph.contains(x, _STEPS) or (x.op == "convert_element_type" and x.dtype.kind != "f")
        for x in real
    )


def _sources(count: int) -> np.ndarray:
    return np.resize(np.repeat(_SOURCES, 2), count)[:, None]


def dispersed(
    coordinates: Coordinates, terms: Sequence[Term], factors: Sequence[Factor], count: int
) -> Array:
    """`count` points, in NumPy if the data are known, from the sources that modes tend to have.

    These are the neighbourhood of zero, where plain chains start; the prior's quantiles; and the
    data's own values and scales. `terms` are the model's, with nothing integrated out.
    """
    uniforms = np.random.default_rng(1).uniform(1e-4, 1 - 1e-4, (3, count, coordinates.size))
    sources = _sources(count)
    sources = np.where(sources == _MIXED, (uniforms[2] * _MIXED).astype(int), sources)

    def point(*rows: Array) -> Array:
        hints = [(site.centre, site.spread, site.bounds) for site in coordinates.sites]
        parents = frozenset().union(*(node.variables for node in jax.tree.leaves(hints)))
        env, parts = {x: jnp.ones(x.shape, x.dtype) for x in parents}, []
        spans = itertools.pairwise(coordinates.ends)
        for site, shape, span in zip(coordinates.sites, coordinates.shapes, spans, strict=True):
            source, u, v = (row[slice(*span)].reshape(shape) for row in rows)
            free = jnp.where(source == _PRIOR, jnp.log(u / (1 - u)), 2 * u - 1)
            if site.kind == "real":
                free = _real(site, env, _data_for(site, terms, factors), factors, source, u, v)
            if site.variable in parents:
                env |= constrain(site, free, env)[0]
            parts.append(free.ravel())
        return jnp.concatenate(parts)

    rows = map(graph.constant, (sources, *uniforms[:2].astype(jnp.result_type(float))))
    points = graph.trace(jax.vmap(point), *rows)
    return fold(points) if points.known else evaluate(points, {})


def _real(
    site: Site,
    env: Env,
    data: list[Array],
    factors: Sequence[Factor],
    source: Array,
    u: Array,
    v: Array,
) -> Array:
    """The unconstrained values of a site, from uniforms `u` and `v`."""
    low, high, centre, spread = evaluate((site.low, site.high, site.centre, site.spread), env)

    def free(value: Array, otherwise: Array | float) -> Array:
        inside = (True if low is None else value > low) & (True if high is None else value < high)
        found = unconstrain(site, env | site.entries(jnp.broadcast_to(value, site.shape)))
        return jnp.where(inside & jnp.isfinite(found), found, otherwise)

    plain, prior = 4 * u - 2, jnp.log(u / (1 - u))
    if centre is not None and not site.bounds:
        centre, spread = jnp.nan_to_num(centre, posinf=0), jnp.nan_to_num(spread, nan=1, posinf=1)
        plain = jnp.clip(0, centre - spread, centre + spread) + plain * jnp.minimum(spread, 1)
        prior = centre + spread * prior
    elif len(site.bounds) < 2:
        prior = 1.5 * prior + (0 if centre is None else jnp.clip(free(centre, 0), -20, 20))
    own = prior
    if power := _power_in_a_scale(site, factors) if data else None:
        size = jnp.where(source == _FAR, 10 ** (8 * u - 3), 10 ** (1.3 * u - 1))
        own = free((data[0].std() * size) ** (1 / power), prior)
    elif data:
        values = [_picked(x, u) for x in data]
        own = free(jnp.choose((v * len(data)).astype(int), values, mode="clip"), prior)
    return jnp.where(source == _PLAIN, plain, jnp.where(source == _PRIOR, prior, own))


def _picked(data: Array, u: Array) -> Array:
    """Random elements of the data in the shape of `u`, or whole rows if they have its width."""
    if data.ndim > 1 and u.shape[-1:] == data.shape[-1:]:
        data, u = data.reshape(-1, data.shape[-1]), u[..., 0]
    else:
        data = data.ravel()
    return data.at[(u * len(data)).astype(int)].get(mode="clip")


def _data_for(site: Site, terms: Sequence[Term], factors: Sequence[Factor]) -> list[Array]:
    """The observations that bear on a site, and arrays that it is set against, such as times."""
    own = [term for term in terms if term.touches(site)]
    observed = [f for f in factors if not f.value.variables and f.value.size]
    nearest = [f for f in observed if f.place in [term.place for term in own]]
    wider = [f for f in observed if f.place in [term.place for term in terms]]
    arrays = [
        algebra.log(f.value) if f.family == "LogNormal" else f.value for f in nearest or wider
    ]
    for node in graph.ancestors([term.log for term in own], is_leaf=lambda x: not x.variables):
        if node.op in _MEETINGS and site.variable in node.variables:
            sides = [unbroadcast(x) for x in node.inputs if not x.variables]
            arrays += [x for x in sides if x.size > 1 and not x.literal]
    return [jnp.asarray(x, float) for x in evaluate(list(dict.fromkeys(arrays))[:4], {})]


def _power_in_a_scale(site: Site, factors: Sequence[Factor]) -> float | None:
    """The power of a positive site that is some law's scale: 1/2 for a variance."""
    for scale in (f.parameters["scale"] for f in factors if "scale" in f.parameters):
        if site.logs and site.variable in scale.variables:
            powers = filter(None, map(algebra.as_power, graph.ancestors(scale)))
            found = (k.number for base, k in powers if base is site.variable and not k.factors)
            return next(found, 1.0)
    return None


def relabellings(
    coordinates: Coordinates, labels: Sequence[Site], terms: Sequence[Term]
) -> Relabellings | None:
    """The ways in which the sites could change places when the `labels` are renamed.

    An axis with an entry for each label may be permuted, and with two labels a probability may
    turn into its complement. A site from which the labels pick must be permuted.
    """
    count = len(value_range(max(labels, key=lambda site: site.size)) or ()) if labels else 0
    variables = {site.variable for site in labels}
    picked: set[Node] = set()
    for node in graph.ancestors([term.log for term in terms]):
        if moved(node) and any(variables & x.variables for x in steering(node)):
            picked.update(*(x.variables for x in moved(node)))
    sites = coordinates.sites
    leaders = [k for k, site in enumerate(sites) if site.variable in picked and count in site.shape]
    if count < 2 or not leaders:
        return None
    options = [list(_swaps(site, count, k in leaders)) for k, site in enumerate(sites)]
    candidates = list(itertools.islice(itertools.product(*options), MAX_CANDIDATES))
    if not candidates:
        return None
    swaps = np.zeros((len(candidates), count - 1, coordinates.size, coordinates.size))
    spans = [slice(*span) for span in itertools.pairwise(coordinates.ends)]
    for candidate, blocks in zip(swaps, candidates, strict=True):
        for span, block in zip(spans, blocks, strict=True):
            candidate[:, span, span] = block
    # The labels are ordered by the first column of a location, or failing that of another site.
    first = min(leaders, key=lambda k: (sites[k].kind != "real", bool(sites[k].bounds)))
    own = np.zeros(coordinates.shapes[first])
    column = np.moveaxis(own, sites[first].shape.index(count), -1)[(0,) * (own.ndim - 1)]
    column[:] = np.arange(len(column)) - (count - 1)
    rank = np.zeros(coordinates.size)
    rank[spans[first]] = own.ravel()
    return Relabellings(swaps, rank)


def _swaps(site: Site, count: int, must_move: bool) -> Iterator[np.ndarray]:
    """For each choice of axes, the matrices that exchange neighbours in the site's coordinates."""
    (shape,) = Coordinates([site], []).shapes
    size = int(np.prod(shape))
    basis = np.eye(size).reshape(size, *shape)
    if site.kind == "simplex":  # Its coordinates are logs, less the last one.
        basis = np.pad(basis, [(0, 0)] * len(shape) + [(0, 1)])
    batch = site.shape[: len(shape) - 1] if site.kind == "other" else site.shape
    axes = [axis for axis, length in enumerate(batch, 1) if length == count]
    signs = (1, -1) if count == 2 and len(site.logs) == 2 else (1,)
    for number, sign in itertools.product(range(len(axes), must_move - 1, -1), signs):
        for chosen in itertools.combinations(axes, number):
            matrices = []
            for k in range(count - 1):
                image = sign * basis
                for axis in chosen:
                    image = image.take(np.r_[:k, k + 1, k, k + 2 : count], axis)
                image = image[..., :-1] - image[..., -1:] if site.kind == "simplex" else image
                matrices.append(image.reshape(size, size).T)
            yield np.stack(matrices)
