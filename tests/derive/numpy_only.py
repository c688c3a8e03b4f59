"""Running traced JAX functions in NumPy, so that checking a model compiles next to nothing."""

from unittest import mock

import jax
import numpy as np

from gibbs_jax.engine import folding, graph

_bodies = {}


def as_numpy(function, *examples):
    """`function` on pytrees of arrays like the examples."""
    variables = jax.tree.map(lambda x: graph.variable(np.asarray(x)), examples)
    with mock.patch.object(graph, "lgamma", jax.lax.lgamma):
        outputs = graph.trace(function, *variables)
    run = _program(jax.tree.leaves(variables), outputs)
    return lambda *args: run(map(np.asarray, jax.tree.leaves(args)))


def _program(variables, outputs):
    nodes = graph.ancestors(outputs, is_leaf=graph.has_value)
    fixed = {node: np.asarray(node.value, node.dtype) for node in nodes if graph.has_value(node)}
    steps = [node for node in nodes if node not in fixed and node.op != "variable"]

    def run(arrays):
        values = fixed | dict(zip(variables, arrays, strict=True))
        with np.errstate(all="ignore"):
            for node in steps:
                values[node] = _apply_or_unfold(node, [values[x] for x in node.inputs])
                if not node.variables:
                    fixed[node] = values[node]
        steps[:] = [node for node in steps if node.variables]
        return jax.tree.map(lambda node: np.asarray(values[node], node.dtype), outputs)

    return run


def fold(outputs, env):
    return _program(list(env), outputs)(env.values())


def _apply_or_unfold(node, arrays):
    if node.op == "scan":
        return _scan(node, arrays)
    if node.op == "svd":
        u, s, vt = np.linalg.svd(arrays[0], full_matrices=node.params["full_matrices"])
        return [s, u, vt]
    if node.primitive is None and node.op != "item":
        key = node.op, node.inputs[0].aval
        if key not in _bodies:
            _bodies[key] = as_numpy(node.params["function"], *arrays)
        return _bodies[key](*arrays)
    return folding.apply(node, arrays)


def _scan(node, arrays):
    inputs, outputs = graph.scan_body(node)
    body = _program(jax.tree.leaves(inputs), outputs)
    first, last = len(inputs[0]), len(inputs[0]) + len(inputs[1])
    carry, steps, order = arrays[first:last], [], -1 if node.params["reverse"] else 1
    for step in range(node.params["length"])[::order]:
        carry, ys = body([*arrays[:first], *carry, *(series[step] for series in arrays[last:])])
        steps.append(ys)
    return [*carry, *map(np.stack, zip(*steps[::order], strict=True))]
