"""A model's log density at one point, statement by statement, in NumPy."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gibbs_jax.engine.folding import fold
from gibbs_jax.engine.graph import Node
from gibbs_jax.problem.model import Site, Term


class Density(NamedTuple):
    """A statement's part of the log density, which is known only up to a constant.

    Attributes:
        finite: The sum of its finite elements.
        size: The sum of their absolute values, which scales the rounding error.
        broken: The number of elements that are infinite or NaN.
    """

    finite: float = 0.0
    size: float = 0.0
    broken: int = 0


def environment(sites: Iterable[Site], point: Mapping[str, Any]) -> dict[Node, Any]:
    """The sites' variables, with their values in `point`."""
    return {x.variable: np.asarray(point[x.name], x.variable.dtype).reshape(x.shape) for x in sites}


def densities(terms: Iterable[Term], env: Mapping[Node, Any]) -> dict[str, Density]:
    """By the name of each statement among `terms`. The sums are in float64, whatever the types."""
    terms, found = list(terms), dict[str, Density]()
    logs = fold([term.log for term in terms], env, keep_wide=True)
    for term, log in zip(terms, logs, strict=True):
        finite = np.asarray(log, float)[np.isfinite(log)]
        total, size, broken = found.get(term.place.name, Density())
        found[term.place.name] = Density(
            total + finite.sum(), size + np.abs(finite).sum(), broken + np.size(log) - finite.size
        )
    return found


def fixed_bounds(site: Site) -> tuple[Any, Any]:
    """A site's bounds where the data alone give them, and infinities otherwise."""
    low = fold(site.low) if site.low and site.low.known else -np.inf
    return low, fold(site.high) if site.high and site.high.known else np.inf


def trial_point(
    sites: Sequence[Site], seed: int = 0, varied: bool = False
) -> dict[Node, np.ndarray]:
    """Some value of each site, without symmetries, and within its bounds where those are fixed.

    With `varied`, sites at a bound move inside it, by amounts that differ from seed to seed.
    """
    rng = np.random.default_rng(seed)

    def trial(site: Site) -> np.ndarray:
        x = rng.uniform(0.3, 0.7, site.shape)
        if site.constraint is not None:
            with jax.core.eval_context():
                return site.constraint.feasible_like(jnp.asarray(x))
        if site.kind == "simplex":
            return x / x.sum(axis=-1, keepdims=True)
        low, high = fixed_bounds(site)
        if not varied:
            return np.clip(x, low, high)
        start = np.clip(0, low, np.maximum(high - 1.0, low))
        return start + (np.round(x) if site.kind == "integer" else x) * np.minimum(high - low, 1)

    return {site.variable: np.asarray(trial(site), site.variable.dtype) for site in sites}
