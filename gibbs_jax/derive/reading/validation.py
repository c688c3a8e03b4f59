"""Checks of the data against the model. Those on traced data wait until the sampler starts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gibbs_jax.derive.analysis.operations import moved, steering
from gibbs_jax.derive.errors import ModelError, Place, first_element
from gibbs_jax.derive.model import Site, Term
from gibbs_jax.derive.reading.statement import Statement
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


def check_values(statement: Statement, env: Mapping[Node, Any], gaps: Any, later: Pending) -> None:
    """Observed values lie in the support, and fixed parameters meet their constraints."""
    place, family = statement.place, statement.family.removesuffix("Probs").removesuffix("Logits")
    if statement.observed and statement.inside is not None and family != "Unit":
        bounds = [b for b in (statement.low, statement.high) if b is not None]
        bad = _failures(statement.inside, statement, env, later, "a value is outside the support")
        if bad is not None and not any(b.variables for b in bounds):
            bad = bad if gaps is None or gaps.shape != bad.shape else bad & ~gaps
            if bad.any():
                index, element = first_element(bad)
                raise place.error(
                    f"{element} is {_at(fold(statement.value, env), bad, index, statement)}, but "
                    f"{family} values must be {_support_words(statement, bad, index)}.",
                    _INDEX_REMEDY
                    if family == "Categorical"
                    else "Correct the value, or set it to NaN to treat it as missing.",
                )
    for name, constraint, _ in statement.rules:
        bad = _failures(statement.valid[name], statement, {}, later, f"its {name} is invalid")
        if bad is not None and bad.any():
            element = first_element(bad)[1].replace("the value", "it")
            raise place.error(
                f"the {name} of {family} must be {_WORDS.get(constraint, constraint)}, "
                f"but {element} is not.",
                "Correct the prior or the data that it is made from.",
            )
    low, high = statement.low, statement.high
    if statement.kind == "real" and low and high and low.known and high.known:
        if not np.all(fold(low) < fold(high)) and statement.mask is None:
            raise place.error("the lower bound is not below the upper.", "Correct the bounds.")


def _failures(
    valid: Node, statement: Statement, env: Mapping[Node, Any], later: Pending, cause: str
) -> np.ndarray | None:
    mask = statement.mask
    if mask is not None and valid.ndim <= len(statement.shape):
        valid = graph.trace(lambda valid, mask: valid | ~mask, valid, mask)
    if not valid.variables <= env.keys():
        return None
    if not graph.is_concrete(valid):
        if not valid.variables:
            later.append((graph.trace(jnp.all, valid), f"{statement.place}: {cause}."))
        return None
    return ~fold(valid, env)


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
                if len(index.variables) <= 1 and index.variables <= env.keys():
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
    gathers = node.op == "gather" and moved(node) and node.params["mode"].name != "CLIP"
    if not gathers and not node.op.startswith("scatter"):
        return []
    dims, shape = node.params["dimension_numbers"], node.inputs[0].shape
    axes = dims.start_index_map if gathers else dims.scatter_dims_to_operand_dims
    sizes = node.params["slice_sizes"] if gathers else [1] * len(shape)
    columns = graph.trace(lambda at: [at[..., k] for k in range(len(axes))], node.inputs[1])
    return [(at, shape[a], shape[a] - sizes[a]) for at, a in zip(columns, axes, strict=True)]


def without_unused_nans(terms: Sequence[Term], sites: Sequence[Site]) -> dict[Node, Node]:
    """Stand-ins for data whose NaNs are masked, which would still spoil gradients.

    Raises where a NaN reaches the density.
    """
    nodes = graph.ancestors([term.log for term in terms], stop=_Known())
    data = [n for n in nodes if n.known and not isinstance(n.aval, tuple) and n.dtype.kind == "f"]
    dirty = {n: value for n in data if not n.literal and np.isnan(value := fold(n)).any()}
    if not dirty:
        return {}
    tainted = set(dirty)
    for node in nodes:
        if not node.known and not tainted.isdisjoint(node.inputs):
            tainted.add(node)
    trial = {site.variable: _trial_value(site) for site in sites}
    for term in (term for term in terms if term.log in tainted):
        route = [node for node in graph.ancestors(term.log, stop=_Known()) if node in tainted]
        # Past a choice or comparison that depends on a site, one trial point proves nothing.
        ends = [term.log, *(x for node in route if _hides_nan(node) for x in node.inputs)]
        ends = [node for node in ends if node in tainted and not isinstance(node.aval, tuple)]
        if not graph.is_concrete(term.log) or any(np.isnan(v).any() for v in fold(ends, trial)):
            raise _nan_error(term.place, dirty[next(node for node in route if node in dirty)])
    return {n: graph.constant(np.where(np.isnan(v), v.dtype.type(1), v)) for n, v in dirty.items()}


def _nan_error(place: Place, data: np.ndarray) -> ModelError:
    return place.error(
        f"its distribution depends on data in which {first_element(np.isnan(data))[1]} is NaN.",
        "Only observed values can be missing. Leave the row out, or give the predictor a "
        "distribution with numpyro.sample(..., obs=x) and use the value that this returns.",
    )


class _Known:
    def __contains__(self, node: object) -> bool:
        return isinstance(node, Node) and node.known and not isinstance(node.aval, tuple)


def _hides_nan(node: Node) -> bool:
    if node.known:
        return False
    if moved(node):
        return not all(source.known for source in steering(node))
    return isinstance(node.aval, tuple) or node.dtype.kind != "f"


def _trial_value(site: Site) -> np.ndarray:
    if site.kind == "other":
        with jax.core.eval_context():
            return np.asarray(site.constraint.feasible_like(jnp.zeros(site.shape)))
    return np.full(site.shape, 0.5, site.variable.dtype)
