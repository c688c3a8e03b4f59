"""A model's normalised joint density, with as much integrated out as pays."""

from __future__ import annotations

from dataclasses import replace

import jax
import numpy as np

from gibbs_jax.engine import graph
from gibbs_jax.engine.folding import fold
from gibbs_jax.evidence.gaussian import GaussianMarginal, gaussian_block
from gibbs_jax.evidence.symmetry import Points
from gibbs_jax.predictive.dependence import Dependence
from gibbs_jax.predictive.marginal import Integral, Marginal, Request, can_be_integrated
from gibbs_jax.predictive.replay import Replay
from gibbs_jax.predictive.sums import MAX_PATTERNS, can_be_summed
from gibbs_jax.problem.coordinates import Coordinates
from gibbs_jax.problem.problem import dimension

TOLERANCE = 0.001  # Of the quadrature.
LEAST_BLOCKS = 4  # Fewer integrals than these are no easier than the rest of the problem.
CHEAP_DIMENSION = 2  # Of each integral. Larger ones pay only where the rest has many dimensions:
MANY_DIMENSIONS = 128
FEW_DIMENSIONS = 12  # So few are left that a Gaussian integral would not repay its compilation.
MAX_DIMENSIONS = 500  # Of the rest.


class Reduced:
    """The density of `sites`, which are continuous, with the `integrated` ones gone."""

    def __init__(self, replay: Replay) -> None:
        self._dependence = dependence = Dependence(replay)
        for name in dependence.sites_with(
            ~dependence.proper & ~dependence.observed[dependence.prior]
        ):
            raise replay.reader.statements[name].place.error(
                "its prior is improper, masked or scaled, so the evidence has no meaning.",
                "Give it a proper prior, or compare the models by leave-one-out.",
            )
        gone, self._block = _to_integrate(dependence), None
        sizes = {name: x.size for name, x in dependence.variables.items()}
        left = sum(size for name, size in sizes.items() if name not in gone)
        if left > FEW_DIMENSIONS and all(dependence.kind(name) != "integer" for name in gone):
            block = gaussian_block(dependence)
            if block and dependence.size - block[0].size < left:
                self._block = block
                gone = [name for name, x in dependence.variables.items() if x in block[0].variables]
        self.integrated = dependence.nodes_of(gone)
        absent = {dependence.variables[name] for name in gone}
        # Where a bound is not known at a point, the density's own test of the support holds it.
        self.sites = [
            replace(x, low=None, high=None) if any(b.variables & absent for b in x.bounds) else x
            for x in (replay.sites[name] for name in dependence.variables if name not in gone)
        ]
        self._coordinates = Coordinates(self.sites, [])
        if self._coordinates.size > MAX_DIMENSIONS:
            raise max(self.sites, key=lambda site: site.size).place.error(
                f"it cannot be integrated out, which leaves {self._coordinates.size:,} dimensions. "
                f"The limit for the evidence is {MAX_DIMENSIONS}.",
                "Compare the models by leave-one-out.",
            )
        self._request = Request(
            dependence.active, dependence.active - 1, dependence.of(gone), dependence.of(())
        )

    def tune(self, points: Points, count: int) -> Marginal | GaussianMarginal:
        """Compile the density, as finely as `count` draws of the posterior need."""
        draws, rows = {name: x[None] for name, x in points.items()}, np.arange(count)
        self._marginal: Marginal | GaussianMarginal = (
            GaussianMarginal(self._dependence, self._block, self.sites, draws, count)
            if self._block
            else Marginal(self._dependence, self._request, draws, rows, TOLERANCE)
        )
        return self._marginal

    def trial_density(self, points: Points) -> np.ndarray:
        """At points that may lie far out, or outside a support that the densities do not test."""
        count, back = len(points[self.sites[0].name]), self.constrained(self.free(points))[0]
        close = [
            np.isclose(back[name], x).reshape(count, -1).all(axis=1) for name, x in points.items()
        ]
        return np.where(np.all(close, axis=0), self.log_density(points, rough=True), -np.inf)

    def log_density(self, points: Points, rough: bool = False) -> np.ndarray:
        count = len(next(iter(points.values()))) if points else 1
        found = self._marginal(
            {name: x[None] for name, x in points.items()}, np.arange(count), rough
        )
        return np.where(found < np.inf, found, -np.inf)[:, 0]

    def free(self, points: Points) -> np.ndarray:
        """The points as unconstrained vectors."""

        def flatten(point: dict[str, jax.Array]) -> jax.Array:
            return self._coordinates.flatten({x.variable: point[x.name] for x in self.sites})

        return fold(graph.trace(jax.vmap(flatten), jax.tree.map(graph.constant, points)))

    def constrained(self, vectors: np.ndarray) -> tuple[Points, np.ndarray]:
        """The points of unconstrained vectors, and the log Jacobians."""

        def at(vector: jax.Array) -> tuple[dict[str, jax.Array], jax.Array]:
            env, jacobian = self._coordinates.at(vector, {})
            return {x.name: env[x.variable] for x in self.sites}, jacobian

        return fold(graph.trace(jax.vmap(at), graph.constant(vectors)))


def _to_integrate(dependence: Dependence) -> list[str]:
    """All discrete sites, and the largest continuous ones that fall into many small blocks."""
    sites, rows = dependence.replay.sites, dependence.active
    gone = [name for name in dependence.variables if dependence.kind(name) == "integer"]
    unknown = [name for name in gone if not can_be_summed(dependence, name)]
    if unknown or not Integral(dependence, dependence.of(gone), rows).is_feasible:
        raise sites[max(unknown or gone, key=lambda name: sites[name].size)].place.error(
            "the evidence needs a sum over its values, but its elements depend on each other in "
            f"too many ways. The limit is {MAX_PATTERNS:,} joint values, and less with many rows.",
            "Compare the models by leave-one-out.",
        )
    rest = [name for name in dependence.variables if name not in gone]
    for name in sorted(rest, key=lambda name: -sites[name].size):
        wider = [*gone, name]
        real = [x for x in wider if dependence.kind(x) != "integer"]
        if sites[name].size < LEAST_BLOCKS or not all(
            can_be_integrated(dependence, x, wider) for x in real
        ):
            continue
        integral = Integral(dependence, dependence.of(wider), rows)
        is_crowded = dimension(sites[x] for x in rest if x not in gone) > MANY_DIMENSIONS
        pays = integral.dimension <= CHEAP_DIMENSION or is_crowded
        if pays and integral.is_feasible and integral.blocks.size >= LEAST_BLOCKS:
            gone = wider
    return gone
