"""Indices out of range. JAX clamps them, which would quietly change the model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from gibbs_jax.analysis.operations import moved, steering
from gibbs_jax.analysis.reach import are_affected
from gibbs_jax.engine import graph
from gibbs_jax.engine.folding import fold
from gibbs_jax.engine.graph import Node
from gibbs_jax.problem.model import Site
from gibbs_jax.problem.place import Place, first_element
from gibbs_jax.reading.validation import INDEX_REMEDY, Pending


def check_indices(
    roots: Sequence[tuple[Place, Any]],
    sites: Sequence[Site],
    outputs: Sequence[Node],
    later: Pending,
) -> None:
    """Check the indices under each root, with latent labels at their least and greatest."""
    extremes = [_labels_at(side, sites) for side in ("low", "high")]
    seen: set[Node] = set()
    for place, nodes in roots:
        new = [node for node in graph.ancestors(nodes, stop=seen) if node not in seen]
        seen.update(new)
        for node, index, length, last in ((x, *found) for x in new for found in _indices(x)):
            if graph.is_concrete(index):
                for env in extremes if index.variables else [{}]:
                    values = fold(index, env) if index.variables <= env.keys() else np.zeros(0)
                    bad = (values < 0) | (values > last)
                    if bad.any() and not _is_masked(node, bad, outputs):
                        raise place.error(
                            _cause(values, bad, length), INDEX_REMEDY, first_element(bad)[0]
                        )
            elif not index.variables:
                valid = graph.call(_all_within, index, last)
                later.append((valid, f"{place}: an index is out of range. {INDEX_REMEDY}"))


def _labels_at(side: str, sites: Sequence[Site]) -> dict[Node, np.ndarray]:
    return {
        site.variable: np.broadcast_to(fold(bound), site.shape).astype(site.variable.dtype)
        for site in sites
        if site.kind == "integer" and (bound := getattr(site, side)) and bound.known
    }


def _all_within(index: Array, last: int) -> Array:
    return jnp.all((index >= 0) & (index <= last))


def _is_masked(node: Node, bad: np.ndarray, outputs: Sequence[Node]) -> bool:
    """Whether the outputs use a lookup, but none of its bad elements. They are then padding."""
    if (
        node.op != "gather"
        or not node.inputs[1].known
        or node.params["mode"].name == "FILL_OR_DROP"
    ):
        return False
    index = graph.variable(node.inputs[1])
    marked = graph.replace(list(outputs), {node.inputs[1]: index})
    users = [output for output in marked if index in output.variables]
    verdicts = are_affected(users, {index: np.broadcast_to(bad[..., None], index.shape)})
    return set(verdicts) == {False}


def _cause(index: np.ndarray, bad: np.ndarray, length: int) -> str:
    at, element = first_element(bad)
    value = index[at] - length if index[at] < 0 else index[at]  # JAX has wrapped it once.
    where = f" ({element} of the indices)" if at else ""
    return f"index {value}{where} is out of range for an array of length {length}."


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
