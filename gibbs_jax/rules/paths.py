"""Rewriting a path that is built from its shocks, by `scan` or `cumsum`, with the path as the site.

In the shocks, each observation depends on all that came before. In the path, the precision is
sparse. The change is triangular, so its Jacobian is the product of the shocks' coefficients.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, lax
from numpyro import sample

from gibbs_jax.analysis import algebra
from gibbs_jax.analysis.degree import degrees
from gibbs_jax.analysis.operations import moved, steering
from gibbs_jax.analysis.reach import are_affected, is_known, is_single, reaches
from gibbs_jax.analysis.signs import number, positive
from gibbs_jax.engine import graph
from gibbs_jax.engine.folding import fold
from gibbs_jax.engine.graph import Node
from gibbs_jax.problem.effects import may_vanish
from gibbs_jax.problem.model import Site, Term, substituted, touching, traced
from gibbs_jax.problem.problem import Problem, names
from gibbs_jax.reading.scans import unroll_scans
from gibbs_jax.rules import costs, whitening
from gibbs_jax.rules.centring import Centred, Change
from gibbs_jax.rules.examples import normal, sd, zeros
from gibbs_jax.rules.planner import Planner
from gibbs_jax.rules.rule import POOR, Declined, Example, Kind, Offer, Offers, Rule

_ANALYTIC = frozenset(
    {"add", "add_any", "sub", "neg", "mul", "div", "exp", "log", "logistic", "tanh", "variable"}
    | {"pow", "integer_pow", "square", "sqrt", "rsqrt", "convert_element_type"}
)


class Step(NamedTuple):
    """A recursion with its state after each shock taken for given, as the variable `states`."""

    ids: np.ndarray  # The element of the shocks that enters each element of the states.
    states: Node
    results: dict[Node, Node]  # What takes the place of the loop's results.
    after: Node  # Each state from the earlier ones and its shock.
    computed: Node  # The states as the model computes them.


def _offers(problem: Problem, planner: Planner) -> Offers:
    yield Declined(problem.open, "it holds no normal shocks that a recursion adds up")
    work = graph.ancestors([term.log for term in problem.terms])
    summed = frozenset().union(*(x.variables for x in work if x.op in ("scan", "cumsum")))
    easier, changes = problem, list[Change]()
    for site in (site for site in problem.open if site.variable in summed):
        is_long = site.size > costs.FITTED_DIMENSIONS or planner.forces(RULE, site)
        if is_long and _is_shock(site) and not problem.is_bounded_by(site):
            while found := _centred(easier, easier.sites[problem.sites.index(site)]):
                easier = found[0]
                changes.append(found[1])
    if changes:
        changed = {change.old.params["name"] for change in changes}
        sites = [site for site in easier.open if site.name in changed]
        cost = 0 if _is_served(easier, sites, planner) else POOR
        own = [site for site in problem.open if site.name in changed]
        reason = "the path would be neither drawn exactly nor whitened"
        yield Offer(own, partial(Centred, changes), cost, reason, easier)


def _is_shock(site: Site) -> bool:
    return site.family == "Normal" and not (site.weighted or site.bounds)


def _is_served(easier: Problem, sites: list[Site], planner: Planner) -> bool:
    """A Hamiltonian step on a centred path would be slower than one on its shocks."""
    if form := easier.quadratic(*sites):
        return form.coupling(sites) is not None
    offers = whitening.RULE.offers(easier, planner) if whitening.RULE in planner.rules else ()
    served = {
        name for x in offers if isinstance(x, Offer) and x.cost <= 1 for name in names(x.sites)
    }
    return served.issuperset(names(sites))


def _centred(problem: Problem, site: Site) -> tuple[Problem, Change] | None:
    logs = [term.log for term in touching(problem.terms, site)]
    for node in graph.ancestors(logs, is_leaf=lambda x: site.variable not in x.variables):
        if site.variable in node.variables and node.op in ("scan", "cumsum"):
            for step in (_steps_of_scan if node.op == "scan" else _steps_of_sum)(node, site):
                if found := _restated(problem, site, step):
                    return found
    return None


def _ids(node: Node, site: Site) -> np.ndarray | None:
    """The one element of the site that each of the node's is affine in, or -1."""
    (reach,) = reaches([node], [site.variable])
    if not (reach and is_single(reach) and is_known(reach)):
        return None
    ids = fold(reach[0])
    is_distinct = len(np.unique(ids[ids >= 0])) == np.sum(ids >= 0)
    return ids if is_distinct and degrees([node], [site.variable])[0].order == 1 else None


def _steps_of_sum(node: Node, site: Site) -> Iterator[Step]:
    """The sum may begin with elements that hold no shock, such as a starting value."""
    (source,), axis = node.inputs, node.params["axis"]
    if node.params["reverse"] or (ids := _ids(source, site)) is None:
        return
    lead = int(np.argmax(np.moveaxis(ids >= 0, axis, 0).reshape(ids.shape[axis], -1).all(axis=1)))
    ids = ids.take(range(lead, ids.shape[axis]), axis)
    states = graph.variable(node.aval.update(shape=ids.shape))
    part = partial(lax.slice_in_dim, axis=axis)

    def given(source: Array, states: Array, sums: Array) -> tuple[Array, Array, Array]:
        first = jnp.cumsum(part(source, 0, lead), axis) if lead > 1 else part(source, 0, lead)
        whole = jnp.concatenate([first, states], axis) if lead else states
        before = jnp.concatenate([jnp.zeros_like(part(whole, 0, 1)), part(whole, 0, -1)], axis)
        return whole, part(before + source, lead, None), part(sums, lead, None)

    whole, after, computed = graph.trace(given, source, states, node)
    if ids.min() >= 0 and not _reads(
        [graph.trace(lambda x: part(x, 0, lead), source)] * bool(lead), site, ids
    ):
        yield Step(ids, states, {node: whole}, after, computed)


def _reads(nodes: list[Node], site: Site, ids: np.ndarray) -> bool:
    flags = np.isin(np.arange(site.size), ids).reshape(site.shape)
    return any(x is not False for x in are_affected(nodes, {site.variable: flags}))


def _steps_of_scan(node: Node, site: Site) -> Iterator[Step]:
    (fixed, carry, slices), outputs = graph.scan_body(node)
    inner = [*fixed, *carry, *slices]
    for shock, series in list(zip(inner, node.inputs, strict=True))[len(fixed) + len(carry) :]:
        others = [y for x, y in zip(inner, node.inputs, strict=True) if x is not shock]
        if (ids := _ids(series, site)) is None or ids.min() < 0 or _reads(others, site, ids):
            continue
        state, row = _state_after(shock, outputs), graph.variable(shock)
        freed = graph.replace(outputs, {state: row})
        if state is shock or any(shock in x.variables for x in jax.tree.leaves(freed)):
            continue
        states = graph.variable(series)

        def loop(
            body: list[list[Node]], inputs: list[Array], states: Array | None, row: Node = row
        ) -> Any:
            count, carried = len(fixed), len(fixed) + len(carry)

            def step(now: list[Array], xs: list[Any]) -> Any:
                return tuple(
                    graph.evaluate(
                        body, dict(zip([*inner, row], [*inputs[:count], *now, *xs], strict=True))
                    )
                )

            xs = [*inputs[carried:], states]
            return lax.scan(step, inputs[count:carried], xs, reverse=node.params["reverse"])

        def unrolled(
            body: list[list[Node]], states: Node | None, state: Node = state
        ) -> list[Node]:
            """The loop's results, and then the state after each shock."""
            found = graph.trace(partial(loop, [body[0], [*body[1], state]]), [*node.inputs], states)
            return unroll_scans(jax.tree.leaves(found), [])

        *results, after = unrolled(freed, states)
        swaps = dict(zip(graph.results(node), results, strict=True))
        yield Step(ids, states, swaps, after, unrolled(outputs, None)[-1])


def _state_after(shock: Node, outputs: list[list[Node]]) -> Node:
    """The last of the sums and multiples through which alone a shock enters a loop's step."""
    work, state = graph.ancestors(outputs), shock
    while state not in jax.tree.leaves(outputs):
        users = [x for x in work for source in x.inputs if source is state]
        if len(users) != 1 or users[0].op not in (
            "add",
            "sub",
            "mul",
            "neg",
            "convert_element_type",
        ):
            break
        if (users[0].shape, users[0].dtype) != (shock.shape, shock.dtype):
            break
        state = users[0]
    return state


def _restated(problem: Problem, site: Site, step: Step) -> tuple[Problem, Change] | None:
    """The new site has the states in the places of their shocks, and keeps any other shocks."""
    old, new, ids = site.variable, graph.variable(site.variable, site.name), step.ids
    states = graph.trace(partial(_picked, ids), new)
    results, after = graph.replace(([*step.results.values()], step.after), {step.states: states})

    def expansion(env: dict[Node, Array]) -> tuple[Array, Array]:
        def at(shocks: Array) -> Array:
            return graph.evaluate(after, env | {old: _placed(ids, shocks, env[new])})

        rest, slope = jax.jvp(at, (jnp.zeros(ids.shape),), (jnp.ones(ids.shape),))
        gap = _placed(ids, _picked(ids, env[new]) - rest, env[new])
        return gap, _placed(ids, slope, jnp.ones(site.shape))

    gap, slope = algebra.tidy(traced(expansion, [graph.replace(after, {old: new}), new]))
    is_affine = degrees([gap], [new])[0].order == 1 and new not in slope.variables
    if not (is_affine and _is_never_zero(slope)) or any(
        may_vanish(slope, x) for x in problem.sites
    ):
        return None
    # What the recursion computes a second time outside its loop is the path, too.
    swaps = dict(zip(step.results, graph.replace(results, {old: new}), strict=True))
    swaps |= {
        step.computed: states,
        old: gap / slope if slope.variables or np.any(fold(slope) != 1) else gap,
    }
    size = slope if positive(slope) else graph.call(jnp.abs, slope)
    terms = [*problem.terms, Term(-algebra.log(size), site.place)]
    if site.parameters and all(old not in x.variables for x in site.parameters.values()):
        # Written so, the prior shows its scales as factors in front of a fixed matrix.
        loc, scale = site.parameters["loc"], site.parameters["scale"]
        residual = gap if number(loc) == 0 else gap - loc * slope
        prior = Term.square(residual, algebra.power(scale * size, -2), site.place)
        squares = [t for t in terms if t.place == site.place and t.residual]  # A loop has several.
        terms = [prior if t in squares else t for t in terms if t not in squares[1:]]
    terms = substituted(terms, swaps)
    path = replace(site, variable=new, family="", parameters={})
    change = Change(old, new, graph.trace(partial(_placed, ids), step.computed, old), swaps[old])
    return problem.restated(site, path, swaps, [t for t in terms if t.log.variables]), change


def _is_never_zero(slope: Node) -> bool:
    """Almost nowhere, that is. An analytic function that is not zero at some point is such."""
    work = graph.ancestors(slope, is_leaf=lambda x: not x.variables)
    analytic = (
        x.op in _ANALYTIC or (moved(x) and not any(y.variables for y in steering(x)))
        for x in work
        if x.variables
    )
    if not (
        all(analytic)
        and graph.is_concrete(slope)
        and all(x.dtype.kind == "f" for x in slope.variables)
    ):
        return False
    return bool(
        np.all(
            np.abs(fold(slope, {x: np.full(x.shape, 0.37, x.dtype) for x in slope.variables})) > 0
        )
    )


def _picked(ids: np.ndarray, x: Array) -> Array:
    first, end = int(ids.min()), int(ids.max()) + 1
    is_run = np.array_equal(ids.ravel(), np.arange(first, end))
    return x.ravel()[first:end].reshape(ids.shape) if is_run else x.ravel()[ids]


def _placed(ids: np.ndarray, values: Array, x: Array) -> Array:
    """`x` with the values at these places."""
    first, end = int(ids.min()), int(ids.max()) + 1
    if not np.array_equal(ids.ravel(), np.arange(first, end)):
        return x.ravel().at[ids].set(values, unique_indices=True).reshape(x.shape)
    parts = x.ravel()[:first], values.ravel(), x.ravel()[end:]
    return jnp.concatenate([part for part in parts if part.size]).reshape(x.shape)


def _autoregression(y: Any) -> None:
    shocks, phi = normal("shocks", 34) * sd("s") / 4, sample("phi", dist.Uniform(0, 0.8))
    path = lax.scan(lambda x, shock: (phi * x + shock,) * 2, 2 * shocks[0], shocks[1:])[1]
    sample("y", dist.Poisson(jnp.exp(path)), obs=y)


EXAMPLES = [Example(_autoregression, zeros(33, dtype=int), "shocks")]
RULE = Rule("path-centring", _offers, EXAMPLES, Kind.REWRITE, textbook=False)
