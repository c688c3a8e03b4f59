"""Rewriting non-centred effects, `scale * eta` or `root @ eta`, as centred ones.

The planner then sees one spelling, in which designs hold only data, and interweaves the other.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.linalg import solve_triangular
from numpyro import sample

from gibbs_jax.analysis import algebra, matrices
from gibbs_jax.analysis.operations import broadcast, moved, rearranged, reshape, steering
from gibbs_jax.analysis.signs import number, positive
from gibbs_jax.engine import graph
from gibbs_jax.engine.graph import Node
from gibbs_jax.problem.blocks import MAX_WIDTH
from gibbs_jax.problem.effects import may_vanish
from gibbs_jax.problem.model import Env, Site, Term, substituted, touching
from gibbs_jax.problem.problem import Problem
from gibbs_jax.rules.examples import design, groups, normal, sd, zeros
from gibbs_jax.rules.planner import Planner
from gibbs_jax.rules.rule import Declined, Example, Kind, Offer, Offers, Rule
from gibbs_jax.rules.update import Rewrite, Series, Update


class Change(NamedTuple):
    """A site's variable before and after, and each in terms of the other."""

    old: Node
    new: Node
    forward: Node
    back: Node


def _offers(problem: Problem, planner: Planner) -> Offers:
    easier, centred = problem, []
    changes: list[Change] = []
    for site in problem.open:
        if not _is_standard(site):
            yield Declined([site], "it is no vector of standard normal effects")
            continue
        before, number = len(changes), problem.sites.index(site)
        # Each turn takes in one factor. One that was left out would scale the effects' data.
        while not isinstance(found := _centred(easier, easier.sites[number]), str):
            easier = found[0]
            changes.append(found[1])
        if len(changes) == before and (joint := _correlated(easier, easier.sites[number])):
            easier = joint[0]
            changes.append(joint[1])
        if len(changes) > before:
            centred.append(site)
        else:
            yield Declined([site], found)
    if centred:
        yield Offer(centred, partial(Centred, changes), easier=easier)


def _is_standard(site: Site) -> bool:
    is_normal = site.family == "Normal" and not site.weighted and site.size > 2
    return (
        is_normal and number(site.parameters["loc"]) == 0 and not site.parameters["scale"].variables
    )


def _centred(problem: Problem, site: Site) -> tuple[Problem, Change] | str:
    """The problem with this effect centred, or why it is not."""
    x, effect = site.variable, graph.variable(site.variable, site.name)
    scale, swaps = _scaled_uses(_uses(problem, site), x, effect)
    if scale is None or not any(other.variable in scale.variables for other in problem.sites):
        return "no latent scale multiplies it"
    spread = algebra.tidy(scale * site.parameters["scale"])
    new = replace(site, variable=effect, parameters={**site.parameters, "scale": spread})
    prior = [
        Term.square(effect, algebra.power(spread, -2), site.place),
        Term(algebra.log(spread) * (-site.size / spread.size), site.place),
    ]
    easier = _restated(problem, site, new, prior, swaps, [scale])
    return (
        easier
        if isinstance(easier, str)
        else (easier, Change(x, effect, x * scale, effect / scale))
    )


def _uses(problem: Problem, site: Site) -> list[Node]:
    return [term.log for term in touching(problem.terms, site) if term.place != site.place]


def _restated(
    problem: Problem,
    site: Site,
    new: Site,
    prior: Sequence[Term],
    swaps: dict[Node, Node],
    scales: Sequence[Node],
) -> Problem | str:
    """The problem in which the effects `new`, which have taken in the `scales`, replace a site."""
    if problem.is_bounded_by(site):
        return "it bounds another site"
    if any(x.dtype.kind != "f" for law in new.parameters.values() for x in law.variables):
        return "centred effects would pin the discrete site that scales them"
    if any(may_vanish(scale, parent) for scale in scales for parent in problem.sites):
        return "its scale may underflow, and the standard effects would then be lost"
    rest = substituted([term for term in problem.terms if term.place != site.place], swaps)
    if touching([*rest, *prior], site):
        return "it is also used without its scale"
    return problem.restated(site, new, swaps, [*rest, *prior])


def _correlated(problem: Problem, site: Site) -> tuple[Problem, Change] | None:
    """The same for a table of effects that is used only in its product with a small root."""
    x = site.variable
    if x.ndim != 2 or number(site.parameters["scale"]) != 1:
        return None
    roots = {s.variable for s in problem.sites if s.family == "LKJCholesky"}
    nodes = graph.ancestors(_uses(problem, site))
    for node in (node for node in nodes if node.op == "dot_general" and node.ndim == 2):
        summed, batch = node.params["dimension_numbers"]
        bases = [own.inputs[0] if own.op == "transpose" else own for own in node.inputs]
        if bases.count(x) != 1 or any(batch):
            continue
        side = bases.index(x)
        own, root = node.inputs[side], node.inputs[1 - side]
        root = root if summed[1 - side] == (1,) else graph.call(jnp.transpose, root)
        if not matrices.is_root(root, roots) or root.shape[0] > MAX_WIDTH:
            continue
        # The effects have a row for each group, and are standard rows times the root's transpose.
        by_rows = (summed[side] == (1,)) == (own is x)
        effect = graph.variable(x if by_rows else graph.call(jnp.transpose, x), site.name)
        swaps = {node: graph.call(jnp.transpose, effect) if side else effect}
        arrays = (n for n in graph.ancestors(root) if not isinstance(n.aval, tuple))
        scales = [n for n in arrays if n.variables and positive(n)]
        law = {"loc": graph.call(jnp.zeros, effect.shape[1:]), "scale_tril": algebra.tidy(root)}
        joint = replace(site, variable=effect, family="MultivariateNormal", parameters=law)
        joint = replace(joint, centre=None, spread=None)
        covariance = matrices.from_factor(law["scale_tril"])
        logs = covariance.mahalanobis(effect), covariance.log_determinant() * effect.shape[0]
        prior = [Term(log * -0.5, site.place) for log in logs]
        if isinstance(easier := _restated(problem, site, joint, prior, swaps, scales), str):
            return None
        forward = graph.trace(lambda x, a, by_rows=by_rows: (x if by_rows else x.T) @ a.T, x, root)
        back = graph.trace(lambda e, a: solve_triangular(a, e.T, lower=True), effect, root)
        back = graph.call(jnp.transpose, back) if by_rows else back
        return easier, Change(x, effect, forward, back)
    return None


def _scaled_uses(logs: list[Node], x: Node, effect: Node) -> tuple[Node | None, dict[Node, Node]]:
    """The positive scale that first multiplies `x`, and each such product in terms of `effect`."""
    copies = {x: effect}  # Rearrangements and multiples of x, and the same of the effect.
    scale, swaps, in_order = None, {}, {x}
    for node in graph.ancestors(logs):
        if node.inputs[:1] == moved(node) != () and node.inputs[0] in copies:
            if not any(x in source.variables for source in steering(node)):
                copies[node] = rearranged(node, copies.__getitem__)
        elif len(linear := algebra.linear_inputs(node)) == 1 and (own := linear[0][0]) in copies:
            copies[node] = graph.with_inputs(node, [copies.get(y, y) for y in node.inputs])
            in_order |= {node} if own in in_order and node.shape == x.shape else set()
        elif node.op == "mul":
            for own, other in (node.inputs, node.inputs[::-1]):
                if own not in copies or x in other.variables or not other.variables:
                    continue
                factor = algebra.unbroadcast(other)
                factor = reshape(factor, ()) if factor.size == 1 else factor
                aligned = not factor.shape or (own in in_order and node.shape == x.shape)
                if aligned and positive(factor) and scale in (None, factor):
                    scale, swaps[node] = factor, broadcast(copies[own], node.shape)
    return scale, swaps


class Centred(Rewrite):
    def __init__(self, changes: Sequence[Change], updates: Sequence[Update]) -> None:
        # A site that stays in the state is changed in every sweep, with all that its change reads.
        hidden = Series(updates).hidden
        stays = any(change.old.params["name"] not in hidden for change in changes)
        read = (x for change in changes for x in change.back.variables - {change.new})
        super().__init__(updates, [x.params["name"] for x in read] * stays)
        self.changes = changes

    def enter(self, env: Env) -> None:
        for old, new, forward, _ in self.changes:
            if old in env:
                env[new] = graph.evaluate(forward, env)

    def leave(self, env: Env) -> None:
        for old, new, _, back in reversed(self.changes):
            if new in env:
                env[old] = graph.evaluate(back, env)


def _varying_slopes(y: Any) -> None:
    group = np.minimum(groups(21, 40), 19)
    a, b = sd("s") * normal("a", 20)[group], (sd("t") * normal("b", 20))[group]
    sample("y", dist.Normal(normal("mu") + a + b * design(40, 1)[:, 0], 1), obs=y)


def _correlated_slopes(y: Any) -> None:
    scales = sample("scales", dist.LogNormal(0, 0.3).expand([2]))
    root = scales[:, None] * sample("root", dist.LKJCholesky(2, 2.0))
    a, b = (root @ sample("z", dist.Normal().expand([2, 5])))[:, groups(5, 15)]
    sample("y", dist.Logistic(a + b * design(15, 1)[:, 0], 1), obs=y)


EXAMPLES = [Example(_varying_slopes, zeros(40), "a"), Example(_correlated_slopes, zeros(15), "z")]
RULE = Rule("centring", _offers, EXAMPLES, Kind.REWRITE, textbook=False)
