"""Indices out of range. JAX clamps them, which would quietly change the model."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gibbs_jax.analysis.operations import fills_with_invalid
from gibbs_jax.analysis.reach import are_affected
from gibbs_jax.engine import graph
from gibbs_jax.engine.folding import fold
from gibbs_jax.engine.graph import Node
from gibbs_jax.engine.rewriting import Body, opened, while_parts
from gibbs_jax.problem.density import trial_point
from gibbs_jax.problem.model import Site
from gibbs_jax.problem.place import Place, first_element
from gibbs_jax.reading.validation import INDEX_REMEDY, Pending

_MAX_TURNS = 2**22  # of a while loop, which need not end at the point where it is tried
_FAR = 2**30  # stands for the bound of a count that has none


def check_indices(
    roots: Sequence[tuple[Place, Any]],
    sites: Sequence[Site],
    outputs: Sequence[Node],
    later: Pending,
) -> None:
    """Check the indices under each root, with latent labels at their least and greatest."""
    seen: set[Node] = set()
    for place, nodes in roots:
        new = [node for node in graph.ancestors(nodes, stop=seen) if node not in seen]
        seen.update(new)
        for node in new:
            for index, length, last in _indices(node):
                _check_index(place, node, index, length, last, sites, outputs, later)
            if node.op in ("cond", "while") and (stray := _strays([node])):
                _check_inside(place, stray, sites, later)


def _check_index(
    place: Place,
    node: Node,
    index: Node,
    length: int,
    last: int,
    sites: Sequence[Site],
    outputs: Sequence[Node],
    later: Pending,
) -> None:
    if not graph.is_concrete(index):
        if not index.variables:
            valid = graph.trace(lambda x: ~_is_outside(node, x, last).any(), index)
            later.append((valid, f"{place}: an index is out of range. {INDEX_REMEDY}"))
        return
    # A count without a bound is clamped, as in NumPyro, unless the lookup would give NaN.
    fills = node.primitive.name == "gather" and node.params["mode"].name == "FILL_OR_DROP"
    for env in _extremes(sites, _FAR if fills else None) if index.variables else [{}]:
        values = fold(index, env) if index.variables <= env.keys() else np.zeros(0)
        bad = _is_outside(node, values, last)
        if bad.any() and not _is_masked(node, bad, outputs):
            raise place.error(_cause(values, bad, length), INDEX_REMEDY, first_element(bad)[0])


def _check_inside(place: Place, stray: Node, sites: Sequence[Site], later: Pending) -> None:
    cause = "an index inside a loop or a branch is out of range."
    if graph.is_concrete(stray):
        point = trial_point(sites)
        mirrored = point | {s.variable: -point[s.variable] for s in sites if _is_real_line(s)}
        if any(fold(stray, x | env) for x in (point, mirrored) for env in _extremes(sites, None)):
            raise place.error(cause, INDEX_REMEDY)
    elif not stray.variables:
        later.append((graph.call(jnp.logical_not, stray), f"{place}: {cause} {INDEX_REMEDY}"))


def _is_real_line(site: Site) -> bool:
    return site.kind == "real" and not site.bounds


def _extremes(sites: Sequence[Site], far: int | None) -> list[dict[Node, np.ndarray]]:
    """The discrete sites at their least and at their greatest."""
    found: list[dict[Node, np.ndarray]] = [{}, {}]
    for site in (site for site in sites if site.kind == "integer"):
        for env, bound, otherwise in zip(found, (site.low, site.high), (None, far), strict=True):
            value = otherwise if bound is None else fold(bound) if bound.known else None
            if value is not None:
                env[site.variable] = np.broadcast_to(value, site.shape).astype(site.variable.dtype)
    return found


def _is_outside(node: Node, index: Any, last: int) -> Any:
    """A scatter skips a negative index, which is how `segment_sum` is told to leave a row out."""
    return (index > last) | ((index < 0) & (not node.primitive.name.startswith("scatter")))


def _strays(outputs: Sequence[Node]) -> Node | None:
    """Whether an index is out of range where it is used, by these nodes or inside them."""
    flags = []
    for node in outputs:
        for index, _, last in _indices(node):
            flags.append(graph.trace(partial(_is_outside, node, last=last), index))
        if node.op in ("cond", "while", "scan") and not graph.contains(node, graph.CALLBACKS):
            bodies = graph.bodies(node)
            inner = [_strays(graph.ancestors(results)) for _, results in bodies]
            if any(inner):
                never = graph.trace(lambda: jnp.zeros((), bool))
                pairs = zip(bodies, inner, strict=True)
                flagged = [(inputs, [*results, x or never]) for (inputs, results), x in pairs]
                flags.append(graph.trace(partial(_ever, node, flagged), node.inputs))
    return graph.trace(lambda xs: jnp.stack([x.any() for x in xs]).any(), flags) if flags else None


def _ever(node: Node, bodies: Sequence[Body], arrays: Sequence[Array]) -> Any:
    """Run a loop or branch, and say whether the last result of a body was ever true."""
    if node.op != "while":
        return opened(node, arrays, graph.evaluate, bodies)[-1]
    test, step, fixed, first = while_parts(node, arrays, graph.evaluate, bodies)

    def goes_on(state: tuple) -> Array:  # Under vmap, the loop is followed while all go on.
        return test(fixed, state[0]).all() & ~state[1] & (state[2] < _MAX_TURNS)

    def turn(state: tuple) -> tuple:
        *carry, stray = step(fixed, state[0])
        return carry, stray, state[2] + 1

    return lax.while_loop(goes_on, turn, (first, False, 0))[1]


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
    op = node.primitive.name if node.primitive else node.op
    if op in ("dynamic_slice", "dynamic_update_slice"):
        window = node.shape if op == "dynamic_slice" else node.inputs[1].shape
        starts = node.inputs[len(node.inputs) - node.ndim :]
        triples = zip(starts, node.inputs[0].shape, window, strict=True)
        return [(index, length, length - size) for index, length, size in triples]
    gathers = op == "gather" and fills_with_invalid(node) and not _clips_on_purpose(node)
    if not gathers and not op.startswith("scatter"):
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
