"""The proof that some sites are a normal linear model's coefficients, with independent priors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import jax
import jax.numpy as jnp
from jax import Array

from gibbs_jax.analysis.algebra import split_scalar
from gibbs_jax.analysis.degree import Degree, degrees
from gibbs_jax.analysis.operations import broadcast, moved, reshape, unbroadcast
from gibbs_jax.analysis.reach import is_elementwise, reaches
from gibbs_jax.analysis.signs import number
from gibbs_jax.engine import graph
from gibbs_jax.engine.folding import fold
from gibbs_jax.engine.graph import Node, evaluate
from gibbs_jax.problem.model import Env, Role, Site, Term, touching
from gibbs_jax.rules import costs, sufficient


@dataclass(frozen=True, eq=False)
class Coefficients:
    """A site `loc + sd * z`, whose effects `mean + scale * shape * z` multiply fixed columns.

    Under the prior z is standard normal. The effects are the site itself, or something like
    `indicator * site`, and the variable `effect` stands for them. `scale` is a scalar, and the
    other nodes are flat.
    """

    site: Site
    effect: Node
    loc: Node
    sd: Node
    mean: Node
    scale: Node
    shape: Node

    @classmethod
    def of(cls, site: Site, effects: Node) -> Coefficients:
        x = site.variable
        loc, sd = (broadcast(site.parameters[name], site.shape) for name in ("loc", "scale"))
        spread = _flat(sd) if effects is x else _flat(sd) * _flat(_slope(effects, x))
        scale, shape = split_scalar(spread)
        if number(site.parameters["loc"]) == 0 and _vanishes_with(effects, x):
            mean = graph.trace(lambda: jnp.zeros(site.size))
        else:
            mean = _flat(graph.replace(effects, {x: loc}))
        effect = graph.variable(effects, site.name)
        return cls(site, effect, _flat(loc), _flat(sd), mean, scale or _one(), shape)

    @property
    def nodes(self) -> list[Node]:
        return [self.loc, self.sd, self.mean, self.scale, self.shape]

    @property
    def variables(self) -> frozenset[Node]:
        return frozenset().union(*(node.variables for node in self.nodes))

    def spread(self, env: Env) -> Array:
        return evaluate(self.scale, env) * evaluate(self.shape, env)

    def standardised(self, env: Env) -> Array:
        loc, sd = evaluate((self.loc, self.sd), env)
        return jnp.where(sd == 0, 0, (env[self.site.variable].ravel() - loc) / sd)  # By underflow.

    def effects(self, env: Env) -> Array:
        return evaluate(self.mean, env) + self.spread(env) * self.standardised(env)

    def entries(self, z: Array, env: Env) -> Env:
        loc, sd = evaluate((self.loc, self.sd), env)
        return self.site.entries((loc + sd * z).reshape(self.site.shape))


class Regression:
    """`target - sum of effects @ columns` is normal noise of one `precision`.

    The coefficients appear in nothing but that and their own priors. `others` are all other terms.
    """

    @classmethod
    def find(
        cls,
        likelihood: Term,
        sites: Sequence[Site],
        terms: Sequence[Term],
        among: Sequence[Site] | None = None,
    ) -> Regression | None:
        """The coefficients are sought `among` some of the sites, or else all."""
        if likelihood.residual is None or likelihood.precision is None:
            return None
        residual = graph.replace(likelihood.residual, {}, _with_plain_design)
        groups: list[Coefficients] = []
        others = [term for term in terms if term is not likelihood]
        for site in sorted(among or sites, key=lambda site: -site.size):
            x = site.variable
            if not _has_normal_prior(site) or site.place == likelihood.place:
                continue
            rest = [t for t in others if t.place != site.place or t.role != Role.DENSITY]
            used = [likelihood.precision, *(node for group in groups for node in group.nodes)]
            if touching(rest, site) or any(x in node.variables for node in used):
                continue
            if (effects := _effects_in(residual, site)) is None:
                continue
            if any(group.effect in effects.variables for group in groups):
                continue
            groups.append(Coefficients.of(site, effects))
            residual, others = graph.replace(residual, {effects: groups[-1].effect}), rest
        if not groups or likelihood.log.size * sum(g.site.size for g in groups) > costs.DESIGN:
            return None
        return cls(
            groups, Term.square(residual, likelihood.precision, likelihood.place), others, sites
        )

    def __init__(
        self,
        groups: Sequence[Coefficients],
        likelihood: Term,
        others: Sequence[Term],
        sites: Sequence[Site],
    ) -> None:
        self.groups, self.place, self.name = groups, likelihood.place, likelihood.place.name
        self.size = sum(group.site.size for group in groups)
        self._likelihood, self._others, self._sites = likelihood, others, sites

    @cached_property
    def _compressed(self) -> list[Term]:
        """The likelihood in as few rows as possible, then what that leaves over."""
        effects = [replace(group.site, variable=group.effect) for group in self.groups]
        terms, _ = sufficient.compress([*effects, *self._sites], [self._likelihood])
        return terms if terms[0].residual is not None else [self._likelihood]

    @property
    def others(self) -> list[Term]:
        return [*self._others, *self._compressed[1:]]

    @property
    def rows(self) -> int:
        return self._compressed[0].log.size

    @property
    def precision(self) -> Node:
        return self._whitened[0]

    @cached_property
    def target(self) -> Node:
        zeros = {g.effect: graph.trace(jnp.zeros_like, g.effect) for g in self.groups}
        return -graph.replace(self._whitened[1], zeros)

    @cached_property
    def columns(self) -> list[Node]:
        """For each group, a matrix with a row for each predictor."""
        found = [_columns(self._whitened[1], group.effect) for group in self.groups]
        fold([node for node in found if node.known])  # Once, for all the programs of a plan.
        return found

    @cached_property
    def _whitened(self) -> tuple[Node, Node]:
        term = self._compressed[0]
        assert term.residual is not None and term.precision is not None
        scalar, weight = split_scalar(term.precision)
        residual = graph.trace(lambda r, w: jnp.ravel(r * jnp.sqrt(w)), term.residual, weight)
        return scalar or _one(), residual

    @property
    def data_variables(self) -> frozenset[Node]:
        """The sites on which the target or the columns depend."""
        return self._whitened[1].variables - {group.effect for group in self.groups}

    def governed_by(self, site: Site) -> Coefficients | None:
        """The group in which each element of a site bears on its own coefficient's prior alone."""
        x = site.variable
        found = [group for group in self.groups if x in group.variables]
        if len(found) != 1 or site.size < 2 or not is_elementwise(found[0].nodes, x):
            return None
        return None if x in self.data_variables | self.precision.variables else found[0]

    def pairing(self, site: Site) -> str:
        """The reason that a plan gives for moving such a site with its group."""
        return (
            f"each element of {site.name} governs one coefficient of {self.name}, "
            "which is integrated out and then redrawn"
        )


def _has_normal_prior(site: Site) -> bool:
    if site.family != "Normal" or site.kind != "real" or site.weighted or site.bounds:
        return False
    parameters = [site.parameters["loc"], site.parameters["scale"]]
    return not any(site.variable in node.variables for node in parameters)


def _with_plain_design(node: Node) -> Node:
    """`(X * g) @ b`, `(X * g * b).sum(1)` and `scalar * (X @ b)` in the form `X @ effects`."""
    if node.op == "mul":
        for own, other in (node.inputs, node.inputs[::-1]):
            scalar = unbroadcast(other)
            if _is_product(own) and own.shape == node.shape and scalar.size == 1:
                design, vector = own.inputs
                if vector.variables:
                    return graph.with_inputs(own, [design, vector * reshape(scalar, ())])
    is_sum = node.op == "reduce_sum" and node.ndim == 1 and node.params["axes"] == (1,)
    if not (is_sum or _is_product(node)) or node.dtype.kind != "f" or not node.variables:
        return node
    design, *effects = node.inputs
    while parts := _by_column(design):
        design, effects = parts[0], [parts[1], *effects]
    if len(effects) < len(node.inputs):
        return node
    return graph.trace(jnp.matmul, design, reduce(Node.__mul__, effects))


def _is_product(node: Node) -> bool:
    is_dot = node.op == "dot_general" and [x.ndim for x in node.inputs] == [2, 1]
    return is_dot and node.params["dimension_numbers"] == (((1,), (0,)), ((), ()))


def _by_column(matrix: Node) -> tuple[Node, Node] | None:
    """Another matrix and a latent factor for each of its columns, whose product this is."""
    for rest, factor in (matrix.inputs, matrix.inputs[::-1]) if matrix.op == "mul" else ():
        factor = unbroadcast(factor)
        by_column = factor.size == matrix.shape[1] and factor.shape[-1:] == matrix.shape[1:]
        if by_column and factor.variables and rest.shape == matrix.shape:
            return rest, _flat(factor)
    return None


def _effects_in(residual: Node, site: Site) -> Node | None:
    """The site, or an affine function of each element, that meets a design of data alone."""
    x = site.variable
    nodes = [n for n in graph.ancestors(residual) if x in n.variables]
    nodes = [n for n in nodes if not isinstance(n.aval, tuple) and n.size == x.size]
    for node, degree in zip(nodes, degrees(nodes, [x]), strict=True):
        if degree.order != 1 or not is_elementwise([node], x):
            continue
        effect = graph.variable(node)
        swapped = graph.replace(residual, {node: effect})
        if x not in swapped.variables and degrees([swapped], [effect]) == [Degree(1)]:
            dense = site.size <= costs.SPARSE_AS_DENSE or reaches([swapped], [effect])[0] is None
            return node if dense else None
    return None


def _vanishes_with(node: Node, x: Node) -> bool:
    """Whether a node is plainly zero where `x` is."""
    if node is x or x not in node.variables:
        return node is x or number(node) == 0
    if node.op == "mul":
        return any(_vanishes_with(source, x) for source in node.inputs)
    sources = node.inputs[:1] if node.op in ("div", "neg") else moved(node)
    return bool(sources) and all(_vanishes_with(source, x) for source in sources)


def _slope(node: Node, x: Node) -> Node:
    """The derivative of each element of an elementwise affine function of `x`."""
    others = list(node.variables - {x})

    def slope(*values: Array) -> Array:
        env = dict(zip(others, values, strict=True))
        at = (jnp.zeros(x.shape),), (jnp.ones(x.shape),)
        return jax.jvp(lambda value: evaluate(node, env | {x: value}), *at)[1]

    return graph.trace(slope, *others)


def _columns(residual: Node, effect: Node) -> Node:
    others = list(residual.variables - {effect})

    def columns(*values: Array) -> Array:
        env = dict(zip(others, values, strict=True))
        # Either way, the identity that is pushed through is no larger than the design.
        jacobian = jax.jacfwd if effect.size <= residual.size else jax.jacrev
        at = jacobian(lambda v: evaluate(residual, env | {effect: v.reshape(effect.shape)}))
        return at(jnp.zeros(effect.size)).T

    return graph.trace(columns, *others)


def _flat(node: Node) -> Node:
    return reshape(node, (node.size,))


def _one() -> Node:
    return graph.trace(lambda: jnp.ones(()))
