"""Running a float32 graph in float64, on the same data and the same random numbers."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gibbs_jax.engine import graph
from gibbs_jax.engine.graph import CALLBACKS, Node
from gibbs_jax.engine.program import Program
from gibbs_jax.engine.rewriting import called, can_open, opened

_TYPE_PARAMETERS = ("dtype", "new_dtype", "preferred_element_type")
_SCATTERS: dict[str, Callable[..., Any]] = {
    "scatter-add": lax.scatter_add,
    "scatter-sub": lax.scatter_sub,
    "scatter-mul": lax.scatter_mul,
    "scatter-min": lax.scatter_min,
    "scatter-max": lax.scatter_max,
}
_SCATTER_OPTIONS = ("indices_are_sorted", "unique_indices", "mode")


def in_float64(program: Program, *arguments: Any) -> Any:
    """`program(*arguments)` without its side effects. JAX's x64 flag must be on."""
    return _evaluate(program.code.outputs, program.env(*arguments))


def with_wide_sites(nodes: Any) -> Any:
    """The nodes in float64 throughout, if a float32 among them depends on a variable."""
    found = [node for node in graph.ancestors(nodes) if not isinstance(node.aval, tuple)]
    if not jax.config.jax_enable_x64 or not any(x.variables and _is_narrow(x.dtype) for x in found):
        return nodes
    inputs = [node for node in found if node.op == "variable"]
    return graph.trace(lambda xs: _evaluate(nodes, dict(zip(inputs, xs, strict=True))), inputs)


def _evaluate(outputs: Any, env: dict[Node, Any]) -> Any:
    return jax.tree.map(_wide, outputs, graph.evaluate(outputs, env, _bind))


def _bind(node: Node, arrays: Sequence[Any]) -> Any:
    if node.op == "item":
        return graph.bind(node, arrays)
    wide = [*map(_wide, node.inputs, arrays)]
    if can_open(node):
        return opened(node, wide, _evaluate)
    if node.op in ("jit", "pjit"):
        return called(graph.bodies(node)[0], _evaluate, *wide)
    if node.op in _SCATTERS:
        options = {name: node.params[name] for name in _SCATTER_OPTIONS}
        return _SCATTERS[node.op](*wide, node.params["dimension_numbers"], **options)
    if not (node.op in CALLBACKS or node.op == "bitcast_convert_type" or graph.has_body(node)):
        narrow = [name for name in _TYPE_PARAMETERS if _is_narrow(node.params.get(name))]
        return graph.bind(node, wide, **dict.fromkeys(narrow, np.dtype(np.float64)))
    # What is tied to its declared types keeps them.
    return graph.bind(node, [*map(_declared, node.inputs, arrays)])


def _is_narrow(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype == np.float32


def _wide(node: Node, array: Any) -> Any:
    array = _declared(node, array) if node.op == "constant" else array
    return jnp.asarray(array, np.float64) if _is_narrow(node.dtype) else array


def _declared(node: Node, array: Any) -> Any:
    return jnp.asarray(array, node.dtype) if isinstance(node.dtype, np.dtype) else array
