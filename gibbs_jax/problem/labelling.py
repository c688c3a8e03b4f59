"""Giving labels back to a mixture that a model has summed over, as `MixtureSameFamily` does.

Equal operations on equal inputs are one node. So a node is proved to be some function of another
by tracing that function, and finding the same node again.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from gibbs_jax.analysis import algebra, odds
from gibbs_jax.analysis.operations import (
    ELEMENTWISE,
    Recursion,
    broadcast,
    recurse,
    reshape,
    unbroadcast,
)
from gibbs_jax.analysis.signs import number
from gibbs_jax.engine import graph
from gibbs_jax.engine.graph import Node
from gibbs_jax.problem.model import Role, Site, Term
from gibbs_jax.problem.problem import Problem


def _finite(x: Array) -> Array:
    return jnp.where(jnp.isneginf(x), -jnp.inf, x)


# As written by hand, and by the versions of NumPyro.
_SUMS: list[Callable[[Array], Array]] = [
    partial(jax.nn.logsumexp, axis=-1),
    lambda x: jax.nn.logsumexp(_finite(x), axis=-1),
    lambda x: jax.nn.logsumexp(_finite(x), where=~jnp.isneginf(x), axis=-1),
]


class Labelled(NamedTuple):
    """A problem with one more site, whose conditional log weights are the rows of `table`."""

    problem: Problem
    labels: Site
    table: Node


def labelled(problem: Problem, terms: Sequence[Term], fewest: int) -> Labelled | None:
    """For some terms that are a log sum, row by row, of shared weights times likelihoods."""
    nodes = graph.ancestors([term.log for term in terms], is_leaf=lambda x: not x.variables)
    if not any(node.op == "reduce_max" for node in nodes):
        return None
    for table in (x for x in nodes if x.op == "add" and x.ndim == 2 and x.shape[1] >= fewest):
        sums = (algebra.summands(algebra.tidy(graph.trace(own, table))) for own in _SUMS)
        logs = [term.log for term in terms]
        if pieces := next((own for own in sums if all(logs.count(x) == 1 for x in own)), None):
            return _with_labels(problem, [term for term in terms if term.log in pieces], table)
    return None


def _with_labels(problem: Problem, summed: Sequence[Term], table: Node) -> Labelled | None:
    (rows, count), place = table.shape, summed[0].place
    z = graph.variable(np.zeros(rows, jnp.result_type(int)), f"labels of {place.name}")
    for weights, likelihood in (table.inputs, table.inputs[::-1]):
        weights = unbroadcast(weights)
        if weights.shape != (count,) or not (logits := _logits(weights)):
            continue
        if rows < 2 or not (own := recurse(partial(_under, z), likelihood)):
            return None
        low, high = (graph.call(jnp.full, (), float(end)) for end in (0, count - 1))
        site = Site(place._replace(name=z.params["name"]), z, "integer", low, high)
        site = replace(site, family="CategoricalLogits", parameters={"logits": logits})
        pieces = algebra.summands(algebra.tidy(broadcast(own, z.shape)))
        terms = [term for term in problem.terms if term not in summed]
        terms += [Term(piece, place, Role.GENERIC) for piece in pieces]
        terms.append(Term(graph.trace(_looked_up, weights, z), site.place))
        return Labelled(problem.rewritten([*problem.sites, site], terms), site, table)
    return None


def _logits(weights: Node) -> Node | None:
    """The plainest logits whose normalised form the log weights are."""

    def argument(function: Callable[[Array], Array], node: Node) -> Node | None:
        before = graph.ancestors(node, is_leaf=lambda x: not x.variables)[-2::-1][:40]
        alike = (x for x in before if x.aval == node.aval.update(weak_type=False))
        return next((x for x in alike if algebra.tidy(graph.trace(function, x)) is node), None)

    if (logits := argument(jax.nn.log_softmax, weights)) is None:
        return weights if odds.normalised_logs(weights) else None
    probs = argument(lambda p: dist.CategoricalProbs(p, validate_args=False).logits, logits)
    if logits.op == "max" and number(logits.inputs[0]) == jnp.finfo(logits.dtype).min:
        return logits.inputs[1]  # Older versions of NumPyro clip the log of zero.
    return logits if probs is None else algebra.log(probs)


def _under(z: Node, node: Node) -> Recursion[Node | None]:
    """Each row's element in the column of its label, with the lookups made first."""
    node = unbroadcast(node)
    if node.shape[-1:] in ((), (1,)):
        return reshape(node, node.shape[:-1] * (node.size > 1))
    if node.size == node.shape[-1]:
        return graph.trace(_looked_up, reshape(node, (node.size,)), z)
    inputs = (yield node.inputs) if node.op in ELEMENTWISE else [None]
    if None in inputs:
        return None
    rows = [broadcast(x, z.shape) for x in inputs if x]
    return graph.with_inputs(node, rows, node.aval.update(shape=z.shape))


def _looked_up(table: Array, z: Array) -> Array:
    return table.at[z].get(mode="clip")
