"""What changes in a function when it runs on an accelerator. Its results do not, beyond rounding.

- Products of float32 arrays keep all their bits. By default a GPU rounds them to TF32, which has
  three decimal digits.
- While loops are those of `stragglers`.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from jax import lax

from gibbs_jax.engine import graph, stragglers
from gibbs_jax.engine.graph import Node
from gibbs_jax.engine.rewriting import can_open, opened, rewritten, while_parts

_PRODUCTS = frozenset({"dot_general", "conv_general_dilated"})
_LOOPS = frozenset({"while", "scan"})
# A longer step is not worth compiling several times over.
_MAX_LIGHT_OPERATIONS = 300
_SEALED_OPERATIONS = 100  # in a hash or a quantile function


def on_platform(platform: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` of pytrees of arrays, in the form for `platform`. Apply `vmap` after this."""
    return function if platform == "cpu" else rewritten(function, partial(_evaluate, True))


def _evaluate(may_shrink: bool, outputs: Any, env: dict[Node, Any]) -> Any:
    return graph.evaluate(outputs, env, partial(_bind, may_shrink))


def _bind(may_shrink: bool, node: Node, arrays: Sequence[Any]) -> Any:
    if node.op in _PRODUCTS and node.dtype == np.float32 and _is_default(node.params["precision"]):
        return graph.bind(node, arrays, precision=(lax.Precision.HIGHEST,) * 2)
    if not (can_open(node) and graph.contains(node, _PRODUCTS | {"while"})):
        return graph.bind(node, arrays)
    # Where `shard_map` checks which values vary by device, a shared counter may not be masked.
    if node.op != "while" or any(aval.manual_axis_type.varying for aval in node.aval):
        return opened(node, arrays, partial(_evaluate, may_shrink))
    test, step, fixed, carry = while_parts(node, arrays, partial(_evaluate, may_shrink))
    last_step = while_parts(node, arrays, partial(_evaluate, False))[1]
    turn = stragglers.Turn(test, step, last_step, _elements(node), may_shrink)
    return stragglers.while_loop(turn, fixed, carry)


def _is_default(precision: Any) -> bool:
    return precision in (None, (lax.Precision.DEFAULT,) * 2)


def _elements(loop: Node) -> float:
    """Roughly the arithmetic in one turn, or infinity if its code is long or holds a loop."""
    work = [node for node in graph.ancestors(graph.bodies(loop)[1][1]) if node.inputs]
    if len(work) > _MAX_LIGHT_OPERATIONS or any(graph.contains(node, _LOOPS) for node in work):
        return math.inf

    def cost(node: Node) -> int:
        sizes = [x.size for x in (node, *node.inputs) if not isinstance(x.aval, tuple)]
        return max(sizes, default=0) * (_SEALED_OPERATIONS if "jaxpr" in node.params else 1)

    return sum(map(cost, work))
