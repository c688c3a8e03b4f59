"""Checking, at a few draws of each run, that the density sampled is the one that NumPyro defines.

NumPyro's own `log_prob` calls were traced beside ours, and both are worked out in NumPy, so nothing
is compiled. Ours leaves constants out, so what is compared is how each changes between points.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from gibbs_jax.engine import graph
from gibbs_jax.engine.folding import apply, fold
from gibbs_jax.engine.graph import Node
from gibbs_jax.engine.staging import working_bytes
from gibbs_jax.errors import DensityError
from gibbs_jax.problem.density import trial_point
from gibbs_jax.problem.model import Model, Site, Term

_NEGLIGIBLE = 1e-3  # in a log density, which is a tenth of a percent in a probability
_MANY_ELEMENTS = 100_000  # from which two points must do instead of three
_SPARE_BYTES = 2**28
_TRIALS, _MARGIN = 4, 100  # of rounding made worse on purpose, and over the worst that it did


class _Point(NamedTuple):
    env: dict[Node, np.ndarray]
    drawn: frozenset[Node]  # The sites whose values the run gave, well clear of underflow.


def check_density(
    model: Model,
    summaries: Sequence[tuple[Sequence[Term], Sequence[Term]]],
    draws: Mapping[str, np.ndarray],
    last_state: Mapping[str, Any],
) -> None:
    """Raise a `DensityError` if a statement's terms disagree with NumPyro, or with their summary.

    Sites that are neither in `draws` nor in the chains' `last_state` get made-up values.
    """
    claims: list[tuple[str, Sequence[Term], Sequence[Term]]]
    claims = [("NumPyro's own", model.references, model.terms)]
    claims += [("the one summarised by sufficient statistics", *pair) for pair in summaries]
    variables = {site.variable for site in model.sites}
    pairs = []
    for other, theirs, ours in claims:
        for place in dict.fromkeys(term.place for term in theirs):
            logs = [[t.log for t in terms if t.place == place] for terms in (theirs, ours)]
            used = frozenset().union(*(log.variables for side in logs for log in side))
            if used and used <= variables and graph.is_concrete(logs) and _is_affordable(*logs):
                pairs.append((place, other, used, logs))
    count = 2 if sum(term.log.size for term in model.terms) > _MANY_ELEMENTS else 3
    points = list(_points(model.sites, draws, last_state, count))
    with np.errstate(all="ignore"):
        found = [fold([logs for *_, logs in pairs], x.env, keep_wide=True) for x in points]
        for k, (place, other, used, logs) in enumerate(pairs):
            totals = np.array([_totals(values[k]) for values in found])
            if cause := _disagreement(logs, used, points, totals):
                raise DensityError(
                    f"{place}: the log density that was sampled differs from {other}: {cause}.\n"
                    "The draws cannot be trusted. This is a fault in gibbs_jax: please report it, "
                    "and meanwhile write the site in another way."
                )


def _is_affordable(theirs: Sequence[Node], ours: Sequence[Node]) -> bool:
    """Not where NumPyro's formula would need far more memory than the run did."""
    needed, used = (working_bytes(graph.ancestors(logs)) for logs in (theirs, ours))
    return needed <= max(_SPARE_BYTES, 16 * used)


def _points(
    sites: Sequence[Site], draws: Mapping[str, np.ndarray], state: Mapping[str, Any], count: int
) -> Iterator[_Point]:
    """The last draws of some chains, and first draws if there are too few."""
    known = {x.name: draws[x.name][:, -1] for x in sites if x.name in draws and draws[x.name].size}
    known |= {x.name: np.asarray(state[x.name]) for x in sites if x.name in state}
    rows = [
        {name: x[chain] for name, x in known.items()}
        for chain in range(count)
        if all(chain < len(x) for x in known.values())
    ]
    if len(rows) < 2:
        rows.append({name: x[0, 0] for name, x in draws.items() if x.shape[1] > 1})
    for seed, row in enumerate(rows):
        env = trial_point([site for site in sites if site.name not in row], seed, varied=True)
        given = {x: np.asarray(row[x.name], x.variable.dtype) for x in sites if x.name in row}
        drawn = frozenset(x.variable for x, value in given.items() if _is_clear(x, value))
        yield _Point(env | {x.variable: value for x, value in given.items()}, drawn)


def _is_clear(site: Site, value: np.ndarray) -> bool:
    """Whether rounding cannot have carried a value to the edge of its support."""
    if site.kind != "real":
        return site.kind == "integer"
    info = np.finfo(value.dtype)
    inside = (np.abs(value) > np.sqrt(info.tiny)) & (np.abs(value) < np.sqrt(info.max))
    fixed = [fold(bound) for bound in site.bounds if bound.known]
    return bool(inside.all()) and not any(np.isclose(value, x, atol=0).any() for x in fixed)


def _totals(sides: Sequence[Sequence[np.ndarray]]) -> list[float]:
    return [sum(np.sum(log, dtype=float) for log in logs) for logs in sides]


def _disagreement(
    logs: list[list[Node]], used: frozenset[Node], points: Sequence[_Point], totals: np.ndarray
) -> str | None:
    """`totals` has a row for each point, with their log density and ours."""
    for point, (theirs, ours) in zip(points, totals, strict=True):
        is_ruled_out = theirs == -np.inf and np.isfinite(ours) and used <= point.drawn
        if is_ruled_out and np.all(_rounded_worse(logs, point)[:, 0] == -np.inf):
            return "it is finite at a draw where that is minus infinity"
    first, *others = [k for k, pair in enumerate(totals) if np.isfinite(pair).all()] or [0]
    for k in others:
        theirs, ours = totals[k] - totals[first]
        if abs(ours - theirs) > _NEGLIGIBLE:
            errors = [np.abs(_rounded_worse(logs, points[j]) - totals[j]) for j in (first, k)]
            if abs(ours - theirs) > _MARGIN * np.max(errors):  # Not so if they hold a NaN.
                return f"between two points it changes by {ours:.6g}, and that by {theirs:.6g}"
    return None


def _rounded_worse(logs: list[list[Node]], point: _Point) -> np.ndarray:
    """Totals with the last bits of every float disturbed, which shows how far they can be trusted.

    NumPyro's formulas clamp probabilities and subtract huge numbers where ours need not.
    """
    rng = np.random.default_rng(0)

    def is_real(node: Node) -> bool:
        return isinstance(node.aval, tuple) or jnp.issubdtype(node.dtype, jnp.floating)

    def disturbed(node: Node, value: Any) -> Any:
        if isinstance(node.aval, tuple) or not is_real(node):
            return value
        noise = 4 * float(jnp.finfo(node.dtype).eps) * rng.uniform(-1, 1, np.shape(value))
        return np.asarray(value * (1 + noise))

    def computed(node: Node, arrays: Sequence[Any]) -> Any:
        value = disturbed(node, apply(node, arrays))
        if node.op == "log" and node.variables:  # Of what has underflowed, it could be anything.
            return np.where(arrays[0] < 1000 * np.finfo(node.dtype).tiny, np.nan, value)
        return value

    def is_given(node: Node) -> bool:  # What is discrete, such as a test of a support, stays put.
        return not is_real(node) or not node.inputs or graph.has_value(node)

    given = graph.frontier(logs, is_given)
    exact = dict(zip(given, fold(given, point.env, keep_wide=True), strict=True))

    def trial() -> list[float]:
        env = {node: disturbed(node, value) for node, value in exact.items()}
        return _totals(graph.evaluate(logs, env, computed))

    return np.array([trial() for _ in range(_TRIALS)])
