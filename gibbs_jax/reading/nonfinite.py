"""NaN and infinity among the predictors: an error where they count, and replaced where not."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from gibbs_jax.analysis.reach import are_affected
from gibbs_jax.engine import graph
from gibbs_jax.engine.folding import fold
from gibbs_jax.engine.graph import Node
from gibbs_jax.errors import ModelError
from gibbs_jax.problem.model import Role, Site, Term
from gibbs_jax.problem.place import Place, first_element
from gibbs_jax.reading.validation import trial_point


def stand_ins(
    terms: Sequence[Term], used: Sequence[tuple[Place, Node]], others: Any, sites: Sequence[Site]
) -> dict[Node, Node]:
    """Substitutes that remove masked NaNs from the terms, where they would spoil gradients.

    Raises where one reaches a term or a `used` value. The substitutes also suit the `others`.
    """
    results = [*((term.place, term.log) for term in terms), *used]
    outputs = [node for _, node in results]
    flags = _flags(_data_of(outputs), _multiplied(terms))
    _check_residuals(terms, sites)
    if not flags:
        return {}
    # What was computed from such data, like the mask that `isnan` makes of them, stays as it is.
    kept = {node: node for node in _data_of([outputs, others])}
    variables = {node: graph.variable(node) for node in flags}
    marked = graph.replace(outputs, kept | variables)
    verdicts = are_affected(marked, {variables[node]: flagged for node, flagged in flags.items()})
    needed: set[Node] = set()
    for (place, output), affected in zip(results, verdicts, strict=True):
        own = [node for node in _data_of(output) if node in flags]
        # A loop may look for the NaNs itself, and a formula may make them in a branch not taken.
        if affected is None or (affected and not any(_is_given(x, flags[x]) for x in own)):
            needed.update(own)
            affected = not graph.is_concrete(output) or _is_nan_at_trial(output, sites)
        if affected:
            raise _error(place, fold(own[0]), flags[own[0]])
    clean = {node: np.where(flagged, 1, fold(node)) for node, flagged in flags.items()}
    return kept | {node: graph.constant(x) for node, x in clean.items() if node not in needed}


def _is_given(node: Node, flagged: np.ndarray) -> bool:
    """Whether a value is infinite, or is computed from data that were not finite."""
    data = (x for x in graph.ancestors(node) if x.op == "constant" and _holds_floats(x))
    return not all(np.isfinite(x.value).all() for x in data) or np.isinf(fold(node)[flagged]).any()


def _holds_floats(node: Node) -> bool:
    return not node.literal and jnp.issubdtype(node.dtype, jnp.floating)


def _is_data(node: Node) -> bool:
    return node.known and not isinstance(node.aval, tuple)


def _data_of(outputs: Any) -> list[Node]:
    """The last nodes that depend on data alone."""
    return [node for node in graph.ancestors(outputs, is_leaf=_is_data) if _is_data(node)]


def _multiplied(terms: Sequence[Term]) -> set[Node]:
    """The factors of products, where infinity is as bad as NaN. Elsewhere it may be log 0."""
    logs = [term.log for term in terms if term.role == Role.DENSITY]
    nodes = graph.ancestors(logs, is_leaf=_is_data)
    products = (node for node in nodes if node.op in ("mul", "dot_general") and not node.known)
    return {source for node in products for source in node.inputs}


def _flags(data: Sequence[Node], multiplied: set[Node]) -> Mapping[Node, np.ndarray]:
    flags = {}
    for node in filter(_holds_floats, data):
        value = fold(node)
        flagged = ~np.isfinite(value) if node in multiplied else np.isnan(value)
        if flagged.any():
            flags[node] = flagged
    return flags


def _check_residuals(terms: Sequence[Term], sites: Sequence[Site]) -> None:
    """An infinite offset in a normal mean."""
    residuals = [term.residual for term in terms if term.residual is not None]
    data = filter(_holds_floats, _data_of(residuals))
    infinite = {node for node in data if np.isinf(fold(node)).any()}
    for term in terms if infinite else ():
        own = [node for node in _data_of(term.residual) if node in infinite]
        if (
            own
            and graph.is_concrete(term.log)
            and np.isinf(fold(term.residual, trial_point(sites))).any()
        ):
            raise _error(term.place, fold(own[0]), np.isinf(fold(own[0])))


def _is_nan_at_trial(node: Node, sites: Sequence[Site]) -> bool:
    return bool(np.isnan(fold(node, trial_point(sites))).any())


def _error(place: Place, data: np.ndarray, flagged: np.ndarray) -> ModelError:
    index, element = first_element(flagged)
    cause = f"its distribution depends on data in which {element} is"
    if not np.isnan(data[index]):
        remedy = "Correct the data, or the log of 0 or division by 0 that made the value."
        return place.error(f"{cause} infinite.", remedy, index)
    return place.error(
        f"{cause} NaN.",
        "Only observed values can be missing. Leave the row out, or give the predictor a "
        "distribution with numpyro.sample(..., obs=x) and use the value that this returns.",
        index,
    )
