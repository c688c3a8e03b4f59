"""Checks of the data against the model. Those on traced data wait until the sampler starts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from gibbs_jax.derive.analysis.operations import moved, steering
from gibbs_jax.derive.errors import Place, first_element
from gibbs_jax.derive.model import Site
from gibbs_jax.derive.reading.missing import Gaps
from gibbs_jax.derive.reading.statement import Statement, unless_masked
from gibbs_jax.engine import graph
from gibbs_jax.engine.folding import fold
from gibbs_jax.engine.graph import Node

Pending = list[tuple[Node, str]]
_INDEX_REMEDY = "Indices count from 0: subtract 1 from indices made in R or JAGS."
_WORDS = {
    "Boolean": "0 or 1",
    "GreaterThanEq": "0 or more",
    "IntegerNonnegative": "whole and 0 or more",
    "IntegerPositive": "whole and 1 or more",
    "Nonnegative": "0 or more",
    "Positive": "above 0",
    "Real": "finite",
    "Simplex": "probabilities that add up to 1",
    "UnitInterval": "between 0 and 1",
}


def check_values(statement: Statement, gaps: Gaps | None, later: Pending) -> None:
    """Observed values lie in the support, and fixed parameters meet their constraints."""
    place, family = statement.place, statement.family.removesuffix("Probs").removesuffix("Logits")
    if statement.observed and statement.inside is not None and family != "Unit":
        _check_support(statement, family, gaps, later)
    for name, constraint, _ in statement.rules:
        bad = _failures(statement.valid[name], statement, {}, later, f"its {name} is invalid")
        if bad.any():
            element = first_element(bad)[1].replace("the value", "it")
            raise place.error(
                f"the {name} of {family} must be {_WORDS.get(constraint, constraint)}, "
                f"but {element} is not.",
                "Correct the prior or the data that it is made from.",
            )
    low, high = statement.low, statement.high
    fixed = low is not None and high is not None and low.known and high.known
    plain = statement.kind == "real" and statement.mask is None
    if fixed and plain and not np.all(fold(low) < fold(high)):
        raise place.error("the lower bound is not below the upper.", "Correct the bounds.")


def _check_support(statement: Statement, family: str, gaps: Gaps | None, later: Pending) -> None:
    env = {gaps.variable: np.ones(gaps.variable.shape, gaps.variable.dtype)} if gaps else {}
    inside, words = statement.inside, None
    if family in ("Beta", "Dirichlet"):  # Their densities are zero or infinite at the edges.
        axes = range(-statement.event_dim, 0)
        within = graph.trace(lambda x: jnp.all((x > 0) & (x < 1), axes), statement.value)
        inside = graph.trace(jnp.logical_and, inside, within)
        words = "strictly between 0 and 1" + " and add up to 1" * statement.event_dim
    bad = _failures(inside, statement, env, later, "a value is outside the support")
    if gaps is not None:
        bad = bad & ~gaps.where.any(axis=tuple(range(-statement.event_dim, 0)))
    if not bad.any() or any(b is not None and b.variables for b in (statement.low, statement.high)):
        return
    index, element = first_element(bad)
    value = _at(fold(statement.value, env), bad, index, statement)
    words = words or _support_words(statement, bad, index)
    remedy = "Correct the value, or set it to NaN to treat it as missing."
    if statement.kind not in ("real", "integer"):
        remedy = "Correct the value."
    elif family in ("Categorical", "OrderedLogistic"):
        remedy = _INDEX_REMEDY
    raise statement.place.error(
        f"{element} is {value}, but {family} values must be {words}.", remedy
    )


def _failures(
    valid: Node, statement: Statement, env: Mapping[Node, Any], later: Pending, cause: str
) -> np.ndarray:
    """Where a test fails, as far as the data alone decide that."""
    if statement.mask is not None:
        valid = graph.trace(unless_masked, valid, statement.mask)
    if valid.variables <= env.keys() and graph.is_concrete(valid):
        return ~fold(valid, env)
    if not valid.variables:
        later.append((graph.trace(jnp.all, valid), f"{statement.place}: {cause}."))
    return np.zeros((), bool)


def _at(array: np.ndarray, bad: np.ndarray, index: tuple[int, ...], statement: Statement) -> Any:
    event = array.shape[array.ndim - statement.event_dim :] if array.ndim > bad.ndim else ()
    return np.broadcast_to(array, bad.shape + event)[index].tolist()


def _support_words(statement: Statement, bad: np.ndarray, index: tuple[int, ...]) -> str:
    bounds = {"at least": statement.low, "at most": statement.high}
    limits = [f"{k} {_at(fold(b), bad, index, statement):g}" for k, b in bounds.items() if b]
    if (statement.support in _WORDS and statement.support != "GreaterThanEq") or not limits:
        return _WORDS.get(statement.support, f"in the support {statement.support}")
    return " and ".join(["whole"] * (statement.kind == "integer") + limits)


def check_indices(
    roots: Sequence[tuple[Place, Any]], sites: Sequence[Site], later: Pending
) -> None:
    """JAX clamps an index that is out of range, which would quietly change the model."""
    extremes = [
        {
            site.variable: np.broadcast_to(fold(bound), site.shape).astype(site.variable.dtype)
            for site in sites
            if site.kind == "integer" and (bound := getattr(site, side)) and bound.known
        }
        for side in ("low", "high")
    ]
    seen: set[Node] = set()
    for place, nodes in roots:
        new = [node for node in graph.ancestors(nodes, stop=seen) if node not in seen]
        seen.update(new)
        for index, length, last in (found for node in new for found in _indices(node)):
            if not graph.is_concrete(index):
                if not index.variables:
                    valid = graph.trace(lambda i, n=last: jnp.all((i >= 0) & (i <= n)), index)
                    later.append((valid, f"{place}: an index is out of range. {_INDEX_REMEDY}"))
                continue
            for env in extremes if index.variables else [{}]:
                if index.variables <= env.keys():
                    _check_range(fold(index, env), length, last, place)


def _check_range(index: np.ndarray, length: int, last: int, place: Place) -> None:
    bad = (index < 0) | (index > last)
    if bad.any():
        at, element = first_element(bad)
        value = index[at] - length if index[at] < 0 else index[at]  # JAX has wrapped it once.
        where = f" ({element} of the indices)" if at else ""
        cause = f"index {value}{where} is out of range for an array of length {length}."
        raise place.error(cause, _INDEX_REMEDY)


def _indices(node: Node) -> list[tuple[Node, int, int]]:
    """Each index of an operation, with the length of its axis and its largest valid value."""
    if node.op in ("dynamic_slice", "dynamic_update_slice"):
        window = node.shape if node.op == "dynamic_slice" else node.inputs[1].shape
        triples = zip(steering(node), node.inputs[0].shape, window, strict=True)
        return [(index, length, length - size) for index, length, size in triples]
    gathers = node.op == "gather" and moved(node) and not _clips_on_purpose(node)
    if not gathers and not node.op.startswith("scatter"):
        return []
    dims, shape = node.params["dimension_numbers"], node.inputs[0].shape
    axes = dims.start_index_map if gathers else dims.scatter_dims_to_operand_dims
    sizes = node.params["slice_sizes"] if gathers else [1] * len(shape)
    columns = [graph.call(_column, node.inputs[1], k) for k in range(len(axes))]
    return [(at, shape[a], shape[a] - sizes[a]) for at, a in zip(columns, axes, strict=True)]


def _clips_on_purpose(gather: Node) -> bool:
    """A mapped `dynamic_slice` clips too, but unlike indexing it drops no axis."""
    drops_axis = bool(gather.params["dimension_numbers"].collapsed_slice_dims)
    return gather.params["mode"].name == "CLIP" and drops_axis


def _column(array: Array, k: int) -> Array:
    return array[..., k]
