"""Moves that carry normal group effects with their parents, or shift them against an intercept.

One site at a time mixes slowly along these directions, however the model is spelled.
"""

from __future__ import annotations

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gibbs_jax.analysis.algebra import split_scalar
from gibbs_jax.analysis.degree import degrees
from gibbs_jax.analysis.reach import is_known, is_single, reaches
from gibbs_jax.engine import graph
from gibbs_jax.engine.folding import fold
from gibbs_jax.engine.graph import Node, evaluate
from gibbs_jax.problem.coordinates import Coordinates
from gibbs_jax.problem.model import Env, Role, Site, Term, log_density, substituted, touching
from gibbs_jax.problem.place import Place
from gibbs_jax.problem.plan import Block
from gibbs_jax.rules import gaussian
from gibbs_jax.rules.quadratic import Quadratic
from gibbs_jax.rules.slices import Sliced, one_by_one
from gibbs_jax.rules.update import Memory, Series, Update, names
from gibbs_jax.steps.gaussian import product

MAX_PARENT = 4
MAX_DESIGN = 20_000_000
MAX_SCALED = 32  # Longer vectors of these families inform their scale well enough by themselves.
_LOCATION_SCALE = {"StudentT", "Cauchy", "Laplace"}
_JOINTLY_SCALED = {"GaussianRandomWalk", "ZeroSumNormal"}


def is_effect(site: Site) -> bool:
    """Whether a site is a vector of normal effects with a latent scale."""
    if site.family != "Normal" or site.weighted or site.size < 2:
        return False
    parents = site.parameters["scale"].variables | site.parameters["loc"].variables
    return bool(site.parameters["scale"].variables) and site.variable not in parents


def is_scaled(site: Site) -> bool:
    """Whether a site is an effect, or a short vector of another family with a latent scale."""
    if site.family not in _LOCATION_SCALE | _JOINTLY_SCALED:
        return is_effect(site)
    scale = site.parameters["scale"]
    if site.weighted or (site.family in _JOINTLY_SCALED and scale.shape):
        return False
    parents = frozenset().union(*(node.variables for node in site.parameters.values()))
    return 2 <= site.size <= MAX_SCALED and bool(scale.variables) and site.variable not in parents


def carriers(effect: Site) -> frozenset[Node]:
    """The variables that enter the effect's prior only by shifting or stretching it."""
    own = {name: node.variables for name, node in effect.parameters.items()}
    return (own.pop("scale") | own.pop("loc", frozenset())).difference(*own.values())


class NonCentred(Sliced):
    """Updates a parent with the standardised effects held still.

    Their prior and the Jacobian of standardising cancel, so only the prior's guards remain.
    """

    def __init__(self, parent: Site, effect: Site, terms: Sequence[Term]) -> None:
        self.effect, self.shape = effect, (parent.size,)
        rest = [term for term in terms if term.place != effect.place or term.role != Role.DENSITY]
        self.coordinates = Coordinates([parent], rest)
        self.children = [t for t in touching(rest, effect) if not t.touches(parent)]
        loc, scale = self.prior = (
            effect.parameters.get("loc") or graph.call(jnp.zeros, ()),
            effect.parameters["scale"],
        )
        # Where the parent only stretches the effects, quadratic children reduce to two numbers.
        self.stretch, shape = split_scalar(scale)
        self.form = None
        if self.stretch is not None and parent.variable not in loc.variables | shape.variables:
            self.form = Quadratic.find([effect], self.children)
        self.reads_density = self.form is None
        reason = f"{parent.name} also moves with the standardised {effect.name} held still"
        self.blocks = [Block((parent.name, effect.name), "interweaving", reason)]

    def __call__(self, key: Array, env: Env, memory: Memory, tune: bool) -> Memory:
        effect, prior = self.effect, self.prior
        loc, scale = evaluate(prior, env)
        deviation = env[effect.variable] - loc

        def moved_to(free: Array) -> tuple[Env, Array]:
            moved, jacobian = self.coordinates.at(free, env)
            new_loc, new_scale = evaluate(prior, moved)
            return moved | effect.entries(new_loc + deviation * (new_scale / scale)), jacobian

        if self.form is not None:
            direction = deviation.ravel()
            slope = jnp.sum(direction * self.form.linear(env, self.form.vector(env)))
            curvature = jnp.sum(direction * self.form.precision_times(env, direction[None]))

        def density(free: Array) -> Array:
            moved, total = moved_to(free)
            total += log_density(self.coordinates.terms, moved)
            if self.form is None:
                return total + log_density(self.children, moved)
            change = evaluate(self.stretch, moved) / evaluate(self.stretch, env) - 1
            return total + change * (slope - curvature * change / 2)

        old = self.coordinates.flatten(env)
        new = one_by_one(key, density, old, memory["width"])
        env.update(moved_to(new)[0])
        return self.tuned(memory, old, new, tune)


class Shift(Update):
    """Adds to coefficients what it takes from group effects, so that no linear predictor changes.

    Only priors then depend on the amount, which is drawn exactly.
    """

    @classmethod
    def find(cls, effect: Site, candidates: Sequence[Site], terms: Sequence[Term]) -> Shift | None:
        candidates = [site for site in candidates if site.size < effect.size and not site.bounds]
        # A term without them, such as the prior of a correlated effect, counts as a prior.
        shared = touching(touching(terms, effect), *candidates)
        likelihood = [term for term in shared if term.place != effect.place]
        priors = [term for term in terms if term not in likelihood]
        columns = {}
        for site in candidates:
            if touching(likelihood, site) and Quadratic.find([site, effect], priors):
                found = _group_level_columns(site, effect, touching(likelihood, site, effect))
                if found is not None and len(found[0]):
                    columns[site] = found
        sites = [*columns, effect]
        # Each site's shift was proven harmless alone. Together they must not multiply.
        if not columns or _predictors(touching(likelihood, *sites), sites) is None:
            return None
        amounts = {
            site: Site(Place(site.name, site.place.line), graph.variable(np.zeros(len(at))))
            for site, (at, _) in columns.items()
        }
        shifted = {effect.variable: effect.variable}
        for site, (at, levels) in columns.items():
            amount = amounts[site].variable
            shifted[site.variable] = site.variable + _spread(amount, at, site.shape)
            shifted[effect.variable] -= _combined(levels, amount, effect.shape)
        updates = gaussian.find([*amounts.values()], substituted(touching(priors, *sites), shifted))
        return cls(sites, [*amounts.values()], shifted, updates) if updates else None

    def __init__(
        self,
        sites: list[Site],
        amounts: list[Site],
        shifted: dict[Node, Node],
        updates: list[Update],
    ) -> None:
        self.amounts, self.shifted, self.draws = amounts, shifted, Series(updates)
        reason = f"{', '.join(names(sites[:-1]))} and {sites[-1].name} can trade off exactly"
        self.blocks = [Block(names(sites), "joint shift", reason)]

    def __call__(self, key: Array, env: Env, memory: Memory, tune: bool) -> Memory:
        inner = env | {amount.variable: jnp.zeros(amount.shape) for amount in self.amounts}
        self.draws(key, inner, [()] * len(self.draws.updates), tune)
        env.update(zip(self.shifted, evaluate(list(self.shifted.values()), inner), strict=True))
        return memory


def _spread(amount: Node, at: np.ndarray, shape: tuple[int, ...]) -> Node:
    size = int(np.prod(shape))
    if len(at) == size:
        return graph.trace(lambda x: x.reshape(shape), amount)
    used, place = np.isin(np.arange(size), at), np.searchsorted(at, np.arange(size)) % len(at)
    return graph.trace(lambda x: jnp.where(used, x[place], 0).reshape(shape), amount)


def _combined(levels: np.ndarray, amount: Node, shape: tuple[int, ...]) -> Node:
    if np.all(np.count_nonzero(levels, axis=1) <= 1):
        column, weight = np.abs(levels).argmax(axis=1), levels.sum(axis=1)
        return graph.trace(lambda x: (weight * x[column]).reshape(shape), amount)
    return graph.trace(lambda x: product(levels, x).reshape(shape), amount)


def _predictors(terms: Sequence[Term], sites: Sequence[Site]) -> list[Node] | None:
    """The largest affine expressions, through which alone the terms depend on the sites."""
    logs = [term.log for term in terms]
    nodes = graph.ancestors(logs)
    found = dict(zip(nodes, degrees(nodes, [site.variable for site in sites]), strict=True))
    ends = [*logs, *(x for node in nodes if found[node].order > 1 for x in node.inputs)]

    def unscaled(node: Node) -> Node:
        """What does not change has no multiple that does, so a weight need not be known."""
        while node.op in ("mul", "neg", "select_n"):
            varying = [x for x in node.inputs if found[x].order]
            if len(varying) > 1:
                break
            node = varying[0]
        return node

    affine = list(dict.fromkeys(unscaled(node) for node in ends if found[node].order == 1))
    fixed = not any(found[x].coefficients or isinstance(x.aval, tuple) for x in affine)
    return affine if fixed else None


def _group_level_columns(
    site: Site, effect: Site, terms: Sequence[Term]
) -> tuple[np.ndarray, np.ndarray] | None:
    """The site's elements whose predictor is constant within groups, and its value in each."""
    predictors = _predictors(terms, [site, effect])
    if predictors is None or sum(x.size for x in predictors) * site.size > MAX_DESIGN:
        return None
    found = reaches(predictors, [effect.variable])
    if not all(is_single(reach) and is_known(reach) for reach in found):
        return None
    variables = list(frozenset().union(*(x.variables for x in predictors)) | {site.variable})

    def slopes(*values: Array) -> tuple[Array, Array]:
        env = dict(zip(variables, values, strict=True))

        def flat(own: Array, common: Array) -> Array:
            at = {
                site.variable: own.reshape(site.shape),
                effect.variable: jnp.full(effect.shape, common),
            }
            return jnp.concatenate([jnp.ravel(x) for x in evaluate(predictors, env | at)])

        return jax.jacfwd(flat, (0, 1))(jnp.zeros(site.size), jnp.zeros(()))

    nodes = graph.trace(slopes, *variables)
    if not all(node.known for node in nodes):
        return None
    design, slope = fold(nodes)
    pairs = zip(predictors, found, strict=True)
    group = np.concatenate([fold(r[0]).ravel() if r else np.full(x.size, -1) for x, r in pairs])
    levels = np.zeros((effect.size, site.size), design.dtype)
    rows = np.flatnonzero((group >= 0) & (slope != 0))
    levels[group[rows]] = design[rows] / slope[rows, None]
    rounding = 8 * np.finfo(design.dtype).eps * np.abs(design)
    constant = np.all(np.abs(design - slope[:, None] * levels[group]) <= rounding, axis=0)
    at = np.flatnonzero(constant & design.any(axis=0))
    return at, levels[:, at]
