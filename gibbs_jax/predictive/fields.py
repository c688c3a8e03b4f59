"""Latent elements that one unit reads, but that a Gaussian prior ties to their neighbours.

Maps and series have these. Given its neighbours such an element is normal, and it belongs to its
unit under that prior. This is the integrated importance sampling of Li, Qiu, Zhang and Feng.
"""

from __future__ import annotations

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from gibbs_jax.analysis.reach import is_known, reaches, table
from gibbs_jax.engine import graph
from gibbs_jax.engine.graph import Node
from gibbs_jax.predictive.dependence import Dependence
from gibbs_jax.predictive.marginal import Request
from gibbs_jax.predictive.replay import traced_given
from gibbs_jax.problem.model import Env, Site, Term, touching
from gibbs_jax.problem.quadratic import Quadratic

LEAST_SIZE = 4
# The elements of a site with a dense term, if the term's curvature is fixed, and if it is not.
MAX_FIXED, MAX_VARYING = 3000, 100


def given_neighbours(dependence: Dependence, request: Request) -> Dependence | None:
    """The same rows, in which such sites have their priors given the stored neighbours."""
    replay, data = dependence.replay, dependence.read_by(request.targets >= 0)
    moving = dependence.sites_with(request.integrated)
    priors: dict[str, tuple[Node, Node, np.ndarray]] = {}
    held: set[Node] = set()
    for name, x in sorted(dependence.variables.items(), key=lambda pair: -pair[1].size):
        if dependence.kind(name) != "real" or x.size < LEAST_SIZE or x in held or name in data:
            continue
        alone = _read_alone(dependence, request.targets, x)
        if alone.sum() <= max(x.size / 4, 2 * request.owned[dependence.elements[name]].sum()):
            continue
        site, terms = replay.sites[name], replay.model.terms
        terms = [term for term in touching(terms, site) if term.place.name not in data]
        read = frozenset().union(*(term.log.variables for term in terms)) - {x}
        has_child = any(term.place.name in {*moving} - {name} for term in terms)
        if site.bounds or has_child or any(dependence.variables[other] in read for other in priors):
            continue
        if moments := _conditional(site, terms):
            priors[name] = *moments, alone
            held |= read
    return dependence.with_normal_priors(priors, data, held) if priors else None


def _read_alone(dependence: Dependence, targets: np.ndarray, x: Node) -> np.ndarray:
    """The elements that only one unit reads, and beside which it reads no other such element."""
    pairs = [np.zeros(0, int)]
    for name, log in dependence.read_by(targets >= 0).items():
        if not is_known(reach := reaches([log], [x])[0]):
            return np.zeros(x.size, bool)
        if reach:
            ids, units = table(reach), targets[dependence.rows[name], None]
            if np.array_equal(ids[0], ids[-1]) and ids[0].min() >= 0:  # As for coefficients.
                return np.zeros(x.size, bool)
            pairs.append((units * x.size + ids)[(ids >= 0) & (units >= 0)])
    unit, element = np.divmod(np.unique(np.concatenate(pairs)), x.size)
    is_single = np.bincount(element, minlength=x.size)[element] == 1
    unit, element = unit[is_single], element[is_single]
    return np.isin(np.arange(x.size), element[np.bincount(unit)[unit] == 1])


def _conditional(site: Site, terms: Sequence[Term]) -> tuple[Node, Node] | None:
    """Each element's mean and precision given all others, if the terms are provably Gaussian."""
    if (whole := Quadratic.find([site], terms)) is None:
        return None
    parts = []
    for term in whole.curved:
        part = Quadratic([site], [term], [term])
        if coupling := part.coupling([site]):
            parts.append((part, coupling.colours()))
        elif site.size <= (MAX_FIXED if part.has_fixed_curvature() else MAX_VARYING):
            parts.append((part, np.arange(site.size)))
        else:
            return None

    def moments(env: Env, x: Array) -> tuple[Array, Array]:
        precision, places = jnp.zeros(site.size), np.arange(site.size)
        for part, colours in parts:  # No two elements of one colour share an element of the term.
            directions = 1.0 * (colours == np.arange(colours.max() + 1)[:, None])
            for scalar, products in part.curvatures(env, directions).items():
                precision += products[colours, places] * (
                    graph.evaluate(scalar, env) if scalar else 1
                )
        mean = x.ravel() + whole.linear(env, x.ravel()) / precision
        return mean.reshape(site.shape), precision.reshape(site.shape)

    needed = [[*form.groups, *form.groups.values()] for form in (whole, *(x for x, _ in parts))]
    return traced_given(moments, needed, {site.variable}, site.variable)
