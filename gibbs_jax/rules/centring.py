"""Rewriting non-centred effects, `scale * eta`, as centred ones.

The planner then sees one spelling, in which designs hold only data, and interweaves the other.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
from jax import Array

from gibbs_jax.analysis import algebra
from gibbs_jax.analysis.operations import broadcast, moved, rearranged, reshape, steering
from gibbs_jax.analysis.signs import number, positive
from gibbs_jax.engine import graph
from gibbs_jax.engine.folding import fold
from gibbs_jax.engine.graph import Node
from gibbs_jax.problem.model import Env, Site, Term, substituted, touching
from gibbs_jax.rules.update import Memory, Series, Update

MIN_CONCENTRATION = 0.1  # From here up, a gamma variable is below 1e-150 once in 1e15 draws.

Scaling = tuple[Node, Node, Node]  # The variables of the effect before and after, and their ratio.


def centre(
    sites: Sequence[Site], terms: Sequence[Term], held: Collection[Node]
) -> tuple[list[Site], list[Term], list[Scaling]]:
    """The sites and terms with every effect centred that can be. `held` variables do not move."""
    sites, terms, scalings = list(sites), list(terms), []
    for position in range(len(sites)):
        site = sites[position]
        if site.family != "Normal" or site.weighted or site.size < 3:
            continue
        if number(site.parameters["loc"]) != 0 or site.parameters["scale"].variables:
            continue
        if any(site.variable in x.variables for other in sites for x in other.bounds):
            continue
        others = [term for term in terms if term.place != site.place]
        children = [term.log for term in touching(others, site)]
        effect = graph.variable(site.variable, site.name)
        scale, swaps = _scaled_uses(children, site.variable, effect)
        if scale is None or scale.variables <= set(held):
            continue
        if any(x.dtype.kind != "f" for x in scale.variables):
            continue  # Centred effects would pin a label, and no interweaving moves labels.
        if any(_may_vanish(scale, parent) for parent in sites):
            continue  # The centred effects would be zero, and the standard ones lost.
        rest = substituted(others, swaps)
        if touching(rest, site):
            continue
        sites = [replace(s, parameters=graph.replace(dict(s.parameters), swaps)) for s in sites]
        sd = algebra.tidy(scale * site.parameters["scale"])
        prior = {"loc": site.parameters["loc"], "scale": sd}
        sites[position] = replace(site, variable=effect, parameters=prior)
        normalizer = Term(algebra.log(sd) * (-site.size / sd.size), site.place)
        terms = [*rest, Term.square(effect, algebra.power(sd, -2), site.place), normalizer]
        scalings.append((site.variable, effect, scale))
    return sites, terms, scalings


def has_vanishing_scale(sites: Sequence[Site], terms: Sequence[Term]) -> bool:
    """Whether standard effects have a scale whose posterior is a spike at zero and a slab."""
    if not any(site.may_underflow for site in sites):
        return False
    for site in (site for site in sites if site.family == "Normal" and site.size > 1):
        children = [term.log for term in touching(terms, site) if term.place != site.place]
        scale, _ = _scaled_uses(children, site.variable, site.variable)
        if scale is not None and any(_may_vanish(scale, parent) for parent in sites):
            return True
    return False


def _may_vanish(scale: Node, parent: Site) -> bool:
    """Whether the parent's prior has real mass so near zero that the scale's square underflows."""
    if parent.variable not in scale.variables or parent.family == "InverseGamma":
        return False
    shapes = [node for name, node in parent.parameters.items() if "concentration" in name]
    if not any(node.known and np.any(fold(node) < MIN_CONCENTRATION) for node in shapes):
        return False
    values = {x: np.full(x.shape, x is not parent.variable, x.dtype) for x in scale.variables}
    at_zero = graph.trace(lambda: graph.evaluate(scale, values))
    return not at_zero.known or bool(np.any(fold(at_zero) == 0))


def _scaled_uses(logs: list[Node], x: Node, effect: Node) -> tuple[Node | None, dict[Node, Node]]:
    """The positive scale that first multiplies `x`, and each such product in terms of `effect`."""
    copies = {x: effect}  # Rearrangements of x, and the same of the effect.
    scale, swaps = None, {}
    for node in graph.ancestors(logs):
        if node.inputs[:1] == moved(node) != () and node.inputs[0] in copies:
            if not any(x in source.variables for source in steering(node)):
                copies[node] = rearranged(node, copies.__getitem__)
        elif node.op == "mul":
            for own, other in (node.inputs, node.inputs[::-1]):
                if own not in copies or x in other.variables or not other.variables:
                    continue
                factor = algebra.unbroadcast(other)
                factor = reshape(factor, ()) if factor.size == 1 else factor
                aligned = not factor.shape or (own is x and node.shape == x.shape)
                if aligned and positive(factor) and scale in (None, factor):
                    scale, swaps[node] = factor, broadcast(copies[own], node.shape)
    return scale, swaps


class Centred(Series):
    """Runs updates on the centred effects, and leaves the state as the model spells it."""

    def __init__(self, updates: Sequence[Update], scalings: Sequence[Scaling]) -> None:
        super().__init__(updates)
        self.scalings = scalings

    def _enter(self, env: Env) -> None:
        for standard, effect, scale in self.scalings:
            env[effect] = env[standard] * graph.evaluate(scale, env)

    def start(self, key: Array, env: Env, starts: Env) -> Memory:
        self._enter(env)
        return super().start(key, env, starts)

    def __call__(self, key: Array, env: Env, memory: Memory, tune: bool) -> Memory:
        self._enter(env)
        memory = super().__call__(key, env, memory, tune)
        for standard, effect, scale in reversed(self.scalings):
            env[standard] = env[effect] / graph.evaluate(scale, env)
        return memory
