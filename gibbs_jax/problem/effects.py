"""Which sites are group effects: vectors whose prior is shifted and stretched by other sites."""

from __future__ import annotations

from collections.abc import Sequence

from gibbs_jax.engine.graph import Node
from gibbs_jax.problem.model import Site, Term, touching

_LOCATION_SCALE = {"StudentT", "Cauchy", "Laplace"}
_JOINTLY_SCALED = {"GaussianRandomWalk", "ZeroSumNormal"}


def is_effect(site: Site) -> bool:
    """Whether a site is a vector of normal effects with a latent scale."""
    if site.family != "Normal" or site.weighted or site.size < 2:
        return False
    parents = site.parameters["scale"].variables | site.parameters["loc"].variables
    return bool(site.parameters["scale"].variables) and site.variable not in parents


def is_scaled(site: Site) -> bool:
    """Whether a site is an effect, or a vector of another family with a latent scale."""
    if site.family not in _LOCATION_SCALE | _JOINTLY_SCALED:
        return is_effect(site)
    scale = site.parameters["scale"]
    if site.weighted or (site.family in _JOINTLY_SCALED and scale.shape):
        return False
    parents = frozenset().union(*(node.variables for node in site.parameters.values()))
    return site.size > 1 and bool(scale.variables) and site.variable not in parents


def carriers(effect: Site) -> frozenset[Node]:
    """The variables that enter the effect's prior only by shifting or stretching it."""
    own = {name: node.variables for name, node in effect.parameters.items()}
    return (own.pop("scale") | own.pop("loc", frozenset())).difference(*own.values())


def only_scales(site: Site, effects: Sequence[Site], terms: Sequence[Term]) -> bool:
    """Whether a site scales some of these effects and meets nothing else, which makes a funnel."""
    scaled = any(site.variable in effect.parameters["scale"].variables for effect in effects)
    allowed = {site.name, *(effect.name for effect in effects)}
    return scaled and {term.place.name for term in touching(terms, site)} <= allowed
