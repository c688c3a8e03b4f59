"""The proof that a log density is linear in a site's sufficient statistics.

The gradient with respect to the statistics adds up every term's message, through whatever indexing,
broadcasting and weights lie between.
"""

from __future__ import annotations

from collections.abc import Container, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from gibbs_jax.analysis import algebra
from gibbs_jax.analysis.degree import degrees
from gibbs_jax.engine.graph import Node, ancestors
from gibbs_jax.problem.model import Env, Role, Site, Term, log_density


class Messages:
    """A site's terms, split into those that are linear in its statistics and the `foreign` rest.

    Its statistics are its powers and logs, its inverse and log determinant, and any `more`.
    """

    def __init__(self, site: Site, terms: Sequence[Term], more: Sequence[Node] = ()) -> None:
        self.site, x = site, site.variable
        logs = [term.log for term in terms]
        candidates = {x, *site.logs, *more}
        candidates.update(node for node in _depending_on(x, logs) if _is_statistic(node, x))
        orders = [degree.order for degree in degrees(logs, candidates)]
        self.linear = [term for term, order in zip(terms, orders, strict=True) if order <= 1]
        self.foreign = [term for term, order in zip(terms, orders, strict=True) if order > 1]
        used = _depending_on(x, [term.log for term in self.linear], stop=candidates)
        self.statistics = [node for node in used if node in candidates]

    @property
    def complete(self) -> bool:
        return all(term.role == Role.IMPLIED for term in self.foreign)

    def coefficients(self, env: Env) -> dict[Node, Array]:
        """Each statistic's coefficient in the log density, by element."""

        def total(statistics: list[Array]) -> Array:
            return log_density(
                self.linear, env | dict(zip(self.statistics, statistics, strict=True))
            )

        found = jax.grad(total)([jnp.zeros(node.shape) for node in self.statistics])
        return dict(zip(self.statistics, found, strict=True))

    def constant(self, env: Env) -> Array:
        """The part of the linear terms that holds no statistic."""
        return log_density(self.linear, env | {x: jnp.zeros(x.shape) for x in self.statistics})


def _depending_on(x: Node, outputs: Sequence[Node], stop: Container[Node] = ()) -> list[Node]:
    return ancestors(outputs, stop, is_leaf=lambda node: x not in node.variables)


def _is_statistic(node: Node, x: Node) -> bool:
    if node.inputs[:1] != (x,) or any(x in other.variables for other in node.inputs[1:]):
        return False
    return node.op in ("inverse", "log_determinant") or algebra.as_power(node) is not None
