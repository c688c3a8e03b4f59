"""Which elements of a site can be updated at the same time, and each one's own log density."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gibbs_jax import random
from gibbs_jax.analysis.coupling import Coupling
from gibbs_jax.analysis.reach import reaches
from gibbs_jax.engine.folding import fold
from gibbs_jax.engine.graph import Node, evaluate
from gibbs_jax.problem.model import Env, Site, Term

Carry = TypeVar("Carry")


class Schedule:
    """Colours for a site's elements, such that no element of a term holds two of one colour.

    Where the terms' reach is not known, every element has a colour of its own.
    """

    def __init__(self, site: Site, terms: Sequence[Term]) -> None:
        self.site, self.terms = site, terms
        logs = [term.log for term in terms]
        self.reaches = reaches(logs, [site.variable]) if site.size > 1 else [None] * len(logs)
        coupling = Coupling.of(self.reaches, site.size)
        self.one_by_one = coupling is None
        colours = np.arange(site.size) if coupling is None else coupling.colours()
        self.colours, self.count = colours.reshape(site.shape), int(colours.max(initial=0)) + 1

    @property
    def independent(self) -> bool:
        return self.count == 1

    def describe(self) -> str:
        if self.independent:
            return "" if self.site.size == 1 else f"; {self.site.size} independent elements at once"
        return "; one element at a time" if self.one_by_one else f"; {self.count} colours in turn"

    def by_element(self, env: Env, colour: Array | int, logs: list[Node] | None = None) -> Array:
        """The log density of each element of a colour. `logs` may stand in for the terms' own."""
        total = jnp.zeros(self.site.shape)
        values = evaluate([term.log for term in self.terms] if logs is None else logs, env)
        for value, reach in zip(values, self.reaches, strict=True):
            if self.one_by_one or reach is None:
                total += jnp.sum(value)
            elif len(reach) == 1:
                total += add_up(value, reach[0], self.site.shape, env)
            elif reach:
                slots = np.stack(fold(reach))
                colours = np.where(slots < 0, -1, self.colours.ravel()[slots])
                owner = jnp.max(jnp.where(colours == colour, slots, -1), axis=0)
                total += _by_owner(value, owner, self.site.size).reshape(self.site.shape)
        return total

    def run(
        self, key: Array, update: Callable[[Array, Array | int, Carry], Carry], carry: Carry
    ) -> Carry:
        """Apply `update(key, colour, carry)` for every colour."""
        if self.independent:
            return update(key, 0, carry)
        return lax.fori_loop(
            0, self.count, lambda c, x: update(random.fold_in(key, c), c, x), carry
        )

    def choose(self, colour: Array | int, new: Array, old: Array) -> Array:
        return new if self.independent else jnp.where(self.colours == colour, new, old)


def add_up(values: Array, slot: Node, shape: tuple[int, ...], env: Env) -> Array:
    """Sum the values that belong to each element of an array of `shape`."""
    size = math.prod(shape)
    if slot.known and (axes := _repeated_axes(fold(slot), size)) is not None:
        return jnp.sum(values, axes).reshape(shape)
    return _by_owner(values, evaluate(slot, env), size).reshape(shape)


def _repeated_axes(owners: np.ndarray, size: int) -> tuple[int, ...] | None:
    """The axes to sum over, if the owners are just all the elements in order, broadcast."""
    axes = tuple(a for a in range(owners.ndim) if not np.diff(owners, axis=a).any())
    first = owners[tuple(0 if a in axes else slice(None) for a in range(owners.ndim))]
    return axes if np.array_equal(np.ravel(first), np.arange(size)) else None


def _by_owner(values: Array, owners: Array, size: int) -> Array:
    owners = jnp.where(owners < 0, size, owners)  # Out of range, and so dropped.
    return jax.ops.segment_sum(jnp.ravel(values), owners.ravel(), size)
