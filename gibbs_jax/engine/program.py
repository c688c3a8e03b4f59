"""A traced function as a callable pytree: its data are the leaves, its code is the structure.

Two programs with the same code and shapes have equal structures, so `jit` compiles one for both,
and a program never goes stale: whatever it read while being traced is in its leaves or structure.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from gibbs_jax.engine import graph
from gibbs_jax.engine.folding import fold, is_expansion
from gibbs_jax.engine.graph import Node
from gibbs_jax.engine.state import is_key


class Code(graph.Structure):
    """A graph whose data are the variables `parameters`. It compares by structure."""

    def __init__(
        self, parameters: list[Node], inputs: Any, outputs: Any, effects: Sequence[Node]
    ) -> None:
        self.parameters, self.inputs = parameters, inputs
        self.outputs, self.effects = outputs, list(effects)
        variables = parameters + jax.tree.leaves(inputs)
        numbers = {node: number for number, node in enumerate(variables)}
        lines = []
        for node in graph.ancestors((self.effects, outputs)):
            if node not in numbers:
                numbers[node] = len(numbers)
                lines.append((node.signature, *(numbers[source] for source in node.inputs)))
        types = tuple(node.aval for node in variables)
        ends = tuple(numbers[node] for node in jax.tree.leaves(outputs))
        super().__init__((types, tuple(lines), ends, jax.tree.structure((inputs, outputs))))


@jax.tree_util.register_pytree_node_class
class Program:
    """Call it with arguments of the shapes and dtypes that it was traced with."""

    def __init__(self, code: Code, data: Sequence[Any]) -> None:
        self.code, self.data = code, list(data)

    @classmethod
    def trace(cls, function: Callable[..., Any], *examples: Any) -> Program:
        """Trace `function` on arguments like `examples`, doing its data-only work now."""
        inputs = jax.tree.map(graph.variable, examples)
        effects: list[Node] = []
        outputs = graph.trace(function, *inputs, effects=effects)
        return cls.from_graph(inputs, outputs, effects)

    @classmethod
    def from_graph(cls, inputs: tuple, outputs: Any, effects: Sequence[Node] = ()) -> Program:
        """The program from a tuple of pytrees of variables to a pytree of nodes."""
        data = graph.frontier((effects, outputs), _is_data)
        known = [node for node in data if node.known]
        values = dict(zip(known, fold(known), strict=True))
        parameters = {node: graph.variable(node) for node in data}
        outputs, effects = graph.replace((outputs, list(effects)), parameters)
        code = Code(list(parameters.values()), inputs, outputs, effects)
        return cls(code, [values.get(node, node.value) for node in data])

    def __call__(self, *args: Any) -> Any:
        code = self.code
        variables = jax.tree.leaves(code.inputs)
        tree: Any = jax.tree.structure(code.inputs)
        arrays = tree.flatten_up_to(args)
        for node, array in zip(variables, arrays, strict=True):
            given = jax.typeof(array)
            if (given.shape, given.dtype) != (node.shape, node.dtype):
                raise TypeError(f"Expected an argument of type {node.aval}, but got {given}.")
        return graph.evaluate((code.effects, code.outputs), self.env(*arrays))[1]

    def in_numpy(self, *args: Any) -> Any:
        """The results of a call, without its side effects and without compiling anything."""
        env = {node: x if is_key(x) else np.asarray(x) for node, x in self.env(*args).items()}
        return fold(self.code.outputs, env)

    def env(self, *args: Any) -> dict[Node, Any]:
        """The value of each of the code's variables in a call with these arguments."""
        return graph.paired((self.code.parameters, self.code.inputs), (self.data, args))

    def tree_flatten(self) -> tuple[list[Any], Code]:
        return self.data, self.code

    @classmethod
    def tree_unflatten(cls, code: Code, data: Sequence[Any]) -> Program:
        return cls(code, data)


def _is_data(node: Node) -> bool:
    """Whether a program holds a node as a leaf."""
    if node.literal or isinstance(node.aval, tuple):
        return False
    return node.op == "constant" or (node.known and not is_expansion(node))
