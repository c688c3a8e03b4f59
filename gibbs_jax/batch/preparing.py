"""The work on each member's data alone, for many members at once."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import lax

from gibbs_jax.driver.threads import Pool
from gibbs_jax.engine import graph
from gibbs_jax.engine.compiling import Recent, default_platform, options
from gibbs_jax.engine.folding import fold
from gibbs_jax.engine.graph import Node
from gibbs_jax.engine.program import Program
from gibbs_jax.engine.staging import power_of_two, working_bytes

Arrays = Mapping[str, np.ndarray]

_LOOPS = frozenset({"while", "scan", "cond"})
_BYTES = {"cpu": 2**24}  # for the members that are worked on together
_ACCELERATOR_BYTES = 2**28
_MEMBERS_A_CALL = 16
_compiled = Recent(16)


def for_each_member(
    member: Mapping[str, Node], outputs: Sequence[Node], pool: Pool
) -> Callable[[Arrays], list[np.ndarray]]:
    """The function from arrays for the variables `member` to `outputs`, all with a member axis."""
    program = Program.from_graph((dict(member),), list(outputs))
    nodes, platform = graph.ancestors(program.code.outputs), default_platform()
    budget = _BYTES.get(platform, _ACCELERATOR_BYTES) // max(working_bytes(nodes), 1)
    if not any(graph.contains(node, _LOOPS) for node in nodes):
        part, size = partial(_in_numpy, program), max(1, budget)
    else:
        size = _MEMBERS_A_CALL if platform == "cpu" else power_of_two(budget, 1, 4096)
        setting = (program.code, size, platform, jax.config.jax_enable_x64)
        compiled = _compiled.get(setting, lambda: _compile(program, size, platform))
        part = partial(_in_jax, compiled, jax.device_put(program), size)

    def work(arrays: Arrays, first: int) -> list[np.ndarray]:
        return part({name: x[first : first + size] for name, x in arrays.items()})

    def run(arrays: Arrays) -> list[np.ndarray]:
        firsts = range(0, _count(arrays), size)
        # Graphs are built under no lock, so only compiled work is shared among threads.
        parts = (map if part.func is _in_numpy else pool.map)(partial(work, arrays), firsts)
        return [np.concatenate(each) for each in zip(*parts, strict=True)]

    return run


def _count(arrays: Arrays) -> int:
    return len(next(iter(arrays.values())))


def _in_numpy(program: Program, arrays: Arrays) -> list[np.ndarray]:
    inputs = jax.tree.map(graph.variable, dict(arrays))
    outputs = graph.trace(jax.vmap(program), inputs)
    return fold(outputs, {inputs[name]: array for name, array in arrays.items()})


def _compile(program: Program, size: int, platform: str) -> Callable[..., Any]:
    def mapped(program: Program, arrays: Arrays) -> list[jax.Array]:
        # On a CPU no member should wait for the slowest one's loop.
        return lax.map(program, arrays) if platform == "cpu" else jax.vmap(program)(arrays)

    lowered = jax.jit(mapped).lower(program, graph.examples(program.code.inputs[0], (size,)))
    return lowered.compile(options(platform, one_thread=True, is_hot=True))


def _in_jax(compiled: Callable[..., Any], program: Program, size: int, arrays: Arrays) -> list[Any]:
    count = _count(arrays)
    rows = np.minimum(np.arange(size), count - 1)
    results = compiled(program, {name: array[rows] for name, array in arrays.items()})
    return [np.asarray(result)[:count] for result in results]
