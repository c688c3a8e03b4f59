"""Replacing many rows of a normal likelihood by their sufficient statistics.

This applies where the mean is affine in the sites with a design of data, and the precision is a
latent scalar times data. A sweep's cost then no longer depends on the number of rows.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.ops import segment_sum
from numpyro import sample

from gibbs_jax.analysis.algebra import split_scalar
from gibbs_jax.analysis.degree import degrees
from gibbs_jax.analysis.reach import is_single, reaches
from gibbs_jax.engine import graph
from gibbs_jax.engine.folding import fold
from gibbs_jax.engine.graph import Node
from gibbs_jax.problem.model import Site, Term
from gibbs_jax.problem.problem import Problem, names, sources
from gibbs_jax.problem.quadratic import Quadratic
from gibbs_jax.rules import costs, examples
from gibbs_jax.rules.planner import Planner
from gibbs_jax.rules.rule import Declined, Example, Kind, Offer, Offers, Rule
from gibbs_jax.rules.update import Update
from gibbs_jax.steps.gaussian import product, times


def _offers(problem: Problem, planner: Planner) -> Offers:
    terms, reduced = compress(problem.open, problem.terms)
    used = {x for term in reduced if term.residual for x in term.residual.variables}
    sites = [site for site in problem.open if site.variable in used]
    reason = "it enters no normal likelihood with a fixed design and rows to spare"
    yield Declined([site for site in problem.open if site not in sites], reason)
    if reduced:
        build = partial(_noted, sources(reduced), names(sites))
        yield Offer(sites, build, easier=problem.rewritten(problem.sites, terms), restates=True)


def _noted(statements: str, users: Sequence[str], updates: Sequence[Update]) -> Sequence[Update]:
    """No site changes, so the updates need only a note in the plan."""
    for update in updates:
        for k, block in enumerate(update.blocks):
            if set(users) & set(block.sites):
                note = f"; {statements} enters by sufficient statistics"
                update.blocks[k] = block._replace(reason=block.reason + note)
                return updates
    return updates


def compress(sites: Sequence[Site], terms: Sequence[Term]) -> tuple[list[Term], list[Term]]:
    """The terms with those compressed that can be, and what those were."""
    by_variable = {site.variable: site for site in sites}
    result, reduced = [], []
    for term in terms:
        summary = _summary(term, by_variable, terms)
        result += [term] if summary is None else [t for t in summary if t.log.variables]
        reduced += [] if summary is None else [term]
    return result, reduced


def _summary(term: Term, sites: dict[Node, Site], terms: Sequence[Term]) -> list[Term] | None:
    if term.residual is None or term.precision is None:
        return None
    scalar, weight = split_scalar(term.precision)
    used = [x for x in sites if x in term.residual.variables]
    size, rows = sum(x.size for x in used), term.log.size
    if (
        weight.variables
        or not used
        or len(used) < len(term.residual.variables)
        or rows < 2 * size + 2
    ):
        return None
    if any(x.dtype.kind != "f" for x in used) or degrees([term.residual], used)[0].order > 1:
        return None
    residual = graph.trace(lambda r, w: jnp.ravel(r * jnp.sqrt(w)), term.residual, weight)
    scalar = scalar or graph.trace(lambda: jnp.ones(()))
    found = {x: reaches([residual], [x])[0] for x in used if x.size > costs.SMALL_SITE}
    groups = {x: reach[0] for x, reach in found.items() if reach and is_single(reach)}
    columns = [x for x in used if x not in groups]
    sparse = [x for x in columns if found.get(x) is not None]
    if sparse or rows * sum(x.size for x in columns) > costs.DESIGN:
        return None
    if not groups:
        triangle, target, rest = _kept(graph.trace(lambda: _by_rotation(residual, columns)))
        short = graph.trace(lambda r, z, *xs: times(r, _joined(xs)) + z, triangle, target, *columns)
        return [Term.square(short, scalar, term.place), Term(scalar * (rest * -0.5), term.place)]
    if rows < 3 * size or not all(Quadratic.find([sites[x]], terms) for x in groups):
        return None
    table = _kept(
        graph.trace(lambda *ids: _cross_table(residual, groups, ids, columns), *groups.values())
    )
    parts = graph.trace(_sum_of_squares, table, list(groups), columns)
    return [Term(scalar * (part * -0.5), term.place) for part in parts]


def _kept(nodes: Sequence | dict) -> Sequence | dict:
    """Compute what is known now, so that every program made from the plan shares the work."""
    fold([node for node in jax.tree.leaves(nodes) if node.known])
    return nodes


def _joined(arrays: Sequence[Array]) -> Array:
    return jnp.concatenate([jnp.zeros(0), *(x.ravel() for x in arrays)])


def _affine(residual: Node, variables: Sequence[Node]) -> Callable[[Array], Array]:
    """The residual as a function of some variables laid end to end, with the others at zero."""
    ends = list(itertools.pairwise([0, *itertools.accumulate(x.size for x in variables)]))

    def at(vector: Array) -> Array:
        env = {x: jnp.zeros(x.shape) for x in residual.variables}
        env |= {x: vector[slice(*e)].reshape(x.shape) for x, e in zip(variables, ends, strict=True)}
        return graph.evaluate(residual, env)

    return at


def _design(residual: Node, columns: Sequence[Node]) -> tuple[Array, Array]:
    at, zero = _affine(residual, columns), jnp.zeros(sum(x.size for x in columns))
    offset = at(zero)
    return jax.jacfwd(at)(zero) if zero.size else jnp.zeros((len(offset), 0)), offset


def _by_rotation(residual: Node, columns: Sequence[Node]) -> tuple[Array, Array, Array]:
    """R, z and s for which |A x + c|^2 = |R x + z|^2 + s. Sums of raw squares would cancel."""
    design, offset = _design(residual, columns)
    q, r = jnp.linalg.qr(design)
    target = times(q.T, offset)
    return r, target, jnp.sum((offset - times(q, target)) ** 2)


def _cross_table(
    residual: Node, groups: dict[Node, Node], ids: Sequence[Array], columns: Sequence[Node]
) -> dict:
    """Sums by group and by pair of groups, taken about a rough fit so that they do not cancel."""
    design, left = _design(residual, columns)
    slopes = [
        jax.jvp(_affine(residual, [x]), (jnp.zeros(x.size),), (jnp.ones(x.size),))[1]
        for x in groups
    ]
    factors = [(jnp.maximum(i, 0), c, x.size) for i, c, x in zip(ids, slopes, groups, strict=True)]
    gram = times(design.T, design)
    fit = jnp.zeros(len(gram))
    if len(gram):
        ridge = 1e3 * jnp.finfo(gram.dtype).eps * jnp.sum(gram * jnp.eye(len(gram)), axis=0)
        factor = jnp.linalg.cholesky(gram + jnp.eye(len(gram)) * jnp.where(ridge > 0, ridge, 1))
        for _ in range(2):
            step = -jax.scipy.linalg.cho_solve((factor, True), times(design.T, left)[:, None])[:, 0]
            fit, left = fit + step, left + times(design, step)
    counts = [segment_sum(c * c, i, size) for i, c, size in factors]
    fits = []
    for (i, c, size), count in zip(factors, counts, strict=True):
        fits.append(-segment_sum(c * left, i, size) / jnp.where(count > 0, count, 1))
        left = left + c * fits[-1][i]
    pairs: list[Array | tuple] = []
    for ((i, c, rows), (j, d, cols)), nodes in zip(
        itertools.combinations(factors, 2), itertools.combinations(groups.values(), 2), strict=True
    ):
        weights = c * d
        if all(node.known for node in nodes):  # Nested factors fill few cells, and that shows.
            first, second = (np.maximum(x, 0).astype(np.int64) for x in fold(nodes))
            cells, inverse = np.unique(first * cols + second, return_inverse=True)
            weights, (i, j) = segment_sum(weights, inverse, len(cells)), np.divmod(cells, cols)
        if rows * cols <= costs.CELLS_PER_ROW * len(weights):
            pairs.append(segment_sum(weights, i * cols + j, rows * cols).reshape(rows, cols))
        else:
            pairs.append((weights, jnp.asarray(i), jnp.asarray(j)))
    return {
        "total": jnp.sum(left**2),
        "columns": (fit, times(design.T, left), gram),
        "groups": [
            (own, segment_sum(c * left, i, size), count, segment_sum(c[:, None] * design, i, size))
            for (i, c, size), own, count in zip(factors, fits, counts, strict=True)
        ],
        "pairs": pairs,
    }


def _sum_of_squares(table: dict, groups: Sequence[Array], columns: Sequence[Array]) -> list[Array]:
    """Arrays that add up to the sum of squares, each showing which elements it couples."""
    fit, slope, gram = table["columns"]
    shared = _joined(columns) - fit
    parts = [table["total"]] + ([shared * (2 * slope + times(gram, shared))] if columns else [])
    gaps = []
    for x, (fit, slope, count, border) in zip(groups, table["groups"], strict=True):
        gaps.append(x.ravel() - fit)
        parts.append(gaps[-1] * (2 * slope + count * gaps[-1]))
        parts += [2 * gaps[-1] * times(border, shared)] if columns else []
    for (a, b), pair in zip(itertools.combinations(gaps, 2), table["pairs"], strict=True):
        if isinstance(pair, tuple):
            weight, i, j = pair
            parts.append(2 * weight * a[i] * b[j])
        else:  # This way round, the product is shared with the later factor's draw.
            parts.append(2 * b * product(a, pair))
    return parts


def _regression(y: Any) -> None:
    mean = examples.normal("alpha") + examples.design(12, 3) @ examples.normal("beta", 3)
    sample("y", dist.Normal(mean, examples.sd("s")), obs=y)


EXAMPLES = [Example(_regression, examples.zeros(12), "beta")]
RULE = Rule("sufficient-statistics", _offers, EXAMPLES, Kind.REWRITE)
