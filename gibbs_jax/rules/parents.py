"""Moves of the parents of whitened latents, during which the standardised latents are held.

A proposal takes a factorisation. Parents of independent units, such as separate series, share one
and are accepted unit by unit. Other parents move together if they are few, and otherwise in turn.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gibbs_jax.analysis.coupling import Coupling
from gibbs_jax.analysis.reach import is_known, reaches, table
from gibbs_jax.engine import graph
from gibbs_jax.problem.coordinates import Coordinates, constrain
from gibbs_jax.problem.model import Env, Site, Term, log_density, touching
from gibbs_jax.problem.problem import dimension
from gibbs_jax.problem.quadratic import Quadratic
from gibbs_jax.problem.schedule import add_up
from gibbs_jax.rules import costs
from gibbs_jax.rules.update import Memory
from gibbs_jax.steps import adaptive
from gibbs_jax.steps.gaussian import Factorisation

Placing = Callable[[Env], tuple[Env, Factorisation]]  # The latents' entries, and their factor.
Moved = tuple[Array, tuple[Env, Factorisation], Memory]  # With the share that was accepted.


class InTurn:
    """`own` are the terms of the latents, whose stand-in is `form`."""

    def __init__(
        self, sites: Sequence[Site], form: Quadratic, own: Sequence[Term], terms: Sequence[Term]
    ) -> None:
        self.sites, self.coordinates = sites, Coordinates(sites, terms)
        self.above = [term for term in self.coordinates.terms if not term.touches(*form.sites)]
        self.terms = [*self.above, *own]
        self.groups = _groups([*np.diff(self.coordinates.ends)])

    def start(self, env: Env) -> Memory:
        return jax.vmap(adaptive.start)(self.coordinates.flatten(env)[self.groups])

    def move(
        self,
        key: Array,
        env: Env,
        factor: Factorisation,
        height: Array,
        placing: Placing,
        memory: Memory,
        tune: bool,
    ) -> Moved:
        """`height` is that of the latents' terms."""
        old = self.coordinates.flatten(env)
        height += self.coordinates.at(old, env)[1] + log_density(self.above, env)
        height -= factor.half_log_determinant()
        density = self._density(env, placing)
        return adaptive.update_in_turn(key, density, old, height, memory, self.groups, tune)

    def _height(self, vector: Array, env: Env, factor: Factorisation) -> Array:
        jacobian = self.coordinates.at(vector, env)[1] - factor.half_log_determinant()
        return jacobian + log_density(self.terms, env)

    def _density(self, env: Env, placing: Placing) -> Callable[[Array], tuple[Array, Any]]:
        def density(vector: Array) -> tuple[Array, tuple[Env, Factorisation]]:
            moved = self.coordinates.at(vector, env)[0]
            latents, factor = placing(moved)
            moved |= latents
            changed = {node: value for node, value in moved.items() if value is not env.get(node)}
            return self._height(vector, moved, factor), (changed, factor)

        return density


class ByUnit(InTurn):
    """A unit is a connected part of the latents and these parents, given all other sites."""

    def separate(self, form: Quadratic, order: np.ndarray) -> bool:
        """Find the units, and say if they are alike. `order` is that of the factor's pivots."""
        logs = [term.log for term in (*self.terms, *form.terms)]
        found = reaches(logs, [site.variable for site in (*form.sites, *self.sites)])
        size = form.size + self.coordinates.size
        if not all(map(is_known, found)) or (coupling := Coupling.of(found, size)) is None:
            return False
        parts = coupling.components()
        labels, units, widths = np.unique(
            parts[form.size :], return_inverse=True, return_counts=True
        )
        if len(labels) < 2 or np.ptp(widths) or widths[0] > costs.ADAPTED_DIMENSIONS:
            return False
        self.groups = np.argsort(units, kind="stable").reshape(len(labels), -1)
        unit = np.where(np.isin(parts, labels), np.searchsorted(labels, parts), -1)
        unit = np.append(unit, -1).astype(np.int32)  # The last is for what reaches no element.
        self.owners = [
            (term.log, graph.constant(unit[table(reach).max(axis=-1)].reshape(term.log.shape)))
            for term, reach in zip(self.terms, found, strict=False)
            if reach
        ]
        self.pivots = graph.constant(unit[order])
        return True

    def move(
        self,
        key: Array,
        env: Env,
        factor: Factorisation,
        height: Array,
        placing: Placing,
        memory: Memory,
        tune: bool,
    ) -> Moved:
        old, density = self.coordinates.flatten(env), self._density(env, placing)
        heights = self._height(old, env, factor)
        return adaptive.update_at_once(key, density, old, heights, memory, self.groups, tune)

    def _height(self, vector: Array, env: Env, factor: Factorisation) -> Array:
        pieces, shape = self.coordinates.pieces(vector).items(), (len(self.groups),)
        jacobians = jnp.concatenate([constrain(site, x, env)[1].ravel() for site, x in pieces])
        total = jacobians[self.groups].sum(axis=1)
        total -= add_up(jnp.log(factor.pivots()), self.pivots, shape, {}) / 2
        values = graph.evaluate([log for log, _ in self.owners], env)
        pairs = zip(values, self.owners, strict=True)
        return total + sum(add_up(value, owners, shape, {}) for value, (_, owners) in pairs)


def parents_of(
    form: Quadratic,
    order: np.ndarray | None,
    own: Sequence[Term],
    sites: Sequence[Site],
    terms: Sequence[Term],
) -> list[InTurn]:
    """Moves for those continuous `sites` that a stand-in depends on, as far as they are affordable.

    `order` lists the elements by their pivots, if each has its own.
    """
    parents = [
        site
        for site in sites
        if site.kind != "integer" and not any(bound.variables for bound in site.bounds)
        if site not in form.sites and touching(form.terms, site)
    ]
    most, moves = max((site.size for site in parents), default=0), list[InTurn]()
    largest = [site for site in parents if site.size == most and site.kind == "real"]
    if most > 1 and largest and order is not None:
        by_unit = ByUnit(largest, form, own, terms)
        if by_unit.separate(form, order):
            moves, parents = [by_unit], [site for site in parents if site not in largest]
    rest: list[Site] = []
    for site in parents:
        rest += [site] * (dimension([*rest, site]) <= costs.PARENTS)
    return [InTurn(rest, form, own, terms), *moves] if rest else moves


def _groups(sizes: list[int]) -> np.ndarray:
    """Rows of coordinates that move together. The last row may be filled up from the first.

    Sites of one size mostly describe the same units, so their elements are paired.
    """
    if sum(sizes) <= costs.UNSPLIT_PARENTS:
        return np.arange(sum(sizes))[None]
    order = np.lexsort((np.concatenate([*map(np.arange, sizes)]), -np.repeat(sizes, sizes)))
    paired = sizes.count(max(sizes))
    width = paired if paired <= costs.UNSPLIT_PARENTS else 1
    return np.resize(order, (-(-len(order) // width), width))
