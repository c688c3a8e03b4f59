"""Integrating out Gaussian latents that belong to exchangeable rows, as a factor model's scores do.

Where a row's log density is quadratic in its latents and its data together, so is its integral in
the data. The sum over rows then depends only on their mean and scatter matrix, and a few made-up
rows with the same moments give it exactly. A density costs the same for any number of rows.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, lax
from numpyro import sample

from gibbs_jax import random
from gibbs_jax.analysis.degree import degrees
from gibbs_jax.analysis.exchange import Along, Row, one_row
from gibbs_jax.engine import graph
from gibbs_jax.engine.folding import fold
from gibbs_jax.problem.model import Env, touching
from gibbs_jax.problem.plan import Block
from gibbs_jax.problem.problem import Problem, dimension, names, sources
from gibbs_jax.problem.quadratic import Quadratic
from gibbs_jax.rules import costs
from gibbs_jax.rules.examples import design, normal, sd
from gibbs_jax.rules.gaussian import jointly_normal
from gibbs_jax.rules.hamiltonian import obstacle
from gibbs_jax.rules.integration import Integrated, integrated
from gibbs_jax.rules.planner import Planner
from gibbs_jax.rules.rule import POOR, Declined, Example, Offer, Offers, Rule
from gibbs_jax.rules.update import Conditional
from gibbs_jax.steps.gaussian import Dense, product

FEWEST_ROWS = 64  # With fewer, drawing the latents in every sweep costs next to nothing.
ROWS_A_COLUMN = 3  # of the data, below which the made-up rows are hardly fewer.


def _offers(problem: Problem, planner: Planner) -> Offers:
    free = [s for s in problem.open if s.size > 1 and not (s.bounds or problem.is_bounded_by(s))]
    yield Declined(problem.open, "it is not Gaussian in many rows that differ only by their data")
    for site in sorted(free, key=lambda site: -site.size):
        count = max(site.shape)
        is_wanted = count >= FEWEST_ROWS or planner.forces(RULE, site)
        if not (is_wanted and problem.quadratic(site)):
            continue
        alike = [other for other in free if count in other.shape and problem.quadratic(other)]
        group = next(group for group in jointly_normal(problem, alike) if site in group)
        if rows := _exchangeable(problem.quadratic(*group), count):
            easier = integrated(problem, [rows])
            cost, reason = _cost(problem, easier, rows)
            yield Offer(group, partial(Integrated, [rows]), cost, reason, easier)
            return


def _exchangeable(form: Quadratic | None, count: int) -> Exchangeable | None:
    row = form and one_row([term.log for term in form.terms], form.variables, count)
    if not (form and row) or any(x.dtype.kind != "f" for x in row.inputs.values()):
        return None
    is_quadratic = all(degree.order <= 2 for degree in degrees(row.outputs, row.inputs.values()))
    rows = Exchangeable(form, row, count) if is_quadratic else None
    return rows if rows and 0 < rows.width < count else None


def _cost(problem: Problem, easier: Problem, rows: Exchangeable) -> tuple[float, str]:
    """The sites that the integral reads lose their closed forms."""
    near = [site for site in problem.open if site not in rows.sites and touching(rows.terms, site)]
    if not near or obstacle(near, easier.terms):
        return POOR, "no site would be left for a gradient to move"
    # Sites that multiply each other mix slowly when they are drawn in turn, however many they are.
    multiplied = any(problem.quadratic(s) and not problem.quadratic(s, *rows.sites) for s in near)
    size = dimension(easier.open)
    if size > costs.FITTED_DIMENSIONS and not multiplied:
        return size / costs.FITTED_DIMENSIONS, f"{size} other elements would be left"
    return ROWS_A_COLUMN * rows.width / rows.count, f"{rows.count} rows are few for their width"


class Exchangeable(Conditional):
    """All rows share one small precision, since its entries are coefficients of a quadratic."""

    integrable = True

    def __init__(self, form: Quadratic, row: Row, count: int) -> None:
        self.sites, self.terms, self.row, self.count = form.sites, form.terms, row, count
        self.latents = [along for along in row.inputs if along[0].variables]
        self.data = [along for along in row.inputs if not along[0].variables]
        self.size, self.width = (_width(part) for part in (self.latents, self.data))
        reason = f"{count} rows of {sources(form.terms, *form.sites)} enter by their scatter matrix"
        self.blocks = [Block(names(form.sites), "Gaussian rows", reason, True)]

    def draw(self, key: Array, env: Env) -> Env:
        factor, white = self._whitened(env, self._table(self.data, {}))
        table = jax.vmap(factor.upper, 1, 1)(white + random.normal(key, white.shape))
        found: Env = {}
        for (node, axis), part in zip(self.latents, _split(self.latents, table), strict=True):
            shape = (*node.shape[:axis], *node.shape[axis + 1 :], self.count)
            found[node] = jnp.moveaxis(part.reshape(shape), -1, axis)
        return found

    def log_density(self, env: Env) -> Array:
        factor, white = self._whitened(env, self._table(self.data, {}))
        return -jnp.sum((product(factor.factor.T, self._table(self.latents, env)) - white) ** 2) / 2

    def log_marginal(self, env: Env) -> Array:
        data = jnp.asarray(graph.evaluate(self._few_rows, {}))
        factor, white = self._whitened(env, data)
        # The density is level at the mean, so a gradient need not pass through that.
        mean = lax.stop_gradient(jax.vmap(factor.upper, 1, 1)(white))
        heights = jax.vmap(partial(self._height, env), 1)(mean, data)
        return self.count * (jnp.mean(heights) - factor.half_log_determinant())

    @cached_property
    def _few_rows(self) -> graph.Node:
        node = graph.trace(lambda: _with_same_moments(self._table(self.data, {})))
        fold([node] * node.known)
        return node

    def _table(self, parts: Sequence[Along], env: Env) -> Array:
        """The parts' elements, with a column for each row."""
        arrays = (jnp.moveaxis(graph.evaluate(node, env), axis, -1) for node, axis in parts)
        return jnp.vstack(
            [jnp.zeros((0, self.count)), *(x.reshape(-1, self.count) for x in arrays)]
        )

    def _height(self, env: Env, latents: Array, data: Array) -> Array:
        """The log density of one row."""
        parts = [*_split(self.latents, latents), *_split(self.data, data)]
        inputs = [self.row.inputs[along] for along in (*self.latents, *self.data)]
        own = {
            x: part.reshape(x.shape).astype(x.dtype) for x, part in zip(inputs, parts, strict=True)
        }
        return sum(map(jnp.sum, graph.evaluate(self.row.outputs, env | own)), jnp.zeros(()))

    def _whitened(self, env: Env, data: Array) -> tuple[Dense, Array]:
        """The factor of the precision, and the whitened mean of each column of `data`."""
        gradient, zero = jax.grad(partial(self._height, env)), jnp.zeros(self.size)
        factor = Dense.of(-jax.jacfwd(gradient)(zero, jnp.zeros(self.width)))
        return factor, jax.vmap(lambda row: factor.lower(gradient(zero, row)), 1, 1)(data)


def _width(parts: Sequence[Along]) -> int:
    return sum(node.size // node.shape[axis] for node, axis in parts)


def _split(parts: Sequence[Along], joined: Array) -> list[Array]:
    ends = np.cumsum([0, *(_width([part]) for part in parts)])
    return [joined[start:stop] for start, stop in itertools.pairwise(ends)]


def _with_same_moments(table: Array) -> Array:
    """One column more than the table has rows, with the mean and covariance of its columns."""
    from scipy.linalg import helmert

    (width, count), mean = table.shape, table.mean(axis=1, keepdims=True)
    root = jnp.linalg.qr((table - mean).T)[1].T
    return mean + product(root, helmert(width + 1)) * ((width + 1) / count) ** 0.5


def _factors(y: Any) -> None:
    scores = sample("scores", dist.Normal().expand([12, 3]))
    loadings = sample("loadings", dist.Normal(0, 0.5).expand([3, 9]))
    sample("y", dist.Normal(normal("mu", 9) + scores @ loadings, sd("e")), obs=y)


EXAMPLES = [Example(_factors, {"y": design(12, 9)}, "scores")]
RULE = Rule("scatter-matrix", _offers, EXAMPLES, textbook=False)
