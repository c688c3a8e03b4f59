"""A sampler that was derived once, for data that are not known yet, as programs for a runner.

Each chain of each member is one chain of the runner. What it needs of its member's data travels
in its state, in entries that no sweep changes, so the runner's staging treats them as data.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gibbs_jax.derive.programs import as_threefry
from gibbs_jax.derive.sampler import DerivedSampler
from gibbs_jax.derive.starts import NO_FAILURE
from gibbs_jax.driver.compiler import Pool
from gibbs_jax.engine import graph
from gibbs_jax.engine.compiling import Recent, compiled, settings
from gibbs_jax.engine.devices import default_platform
from gibbs_jax.engine.folding import in_numpy, is_expansion
from gibbs_jax.engine.graph import Node
from gibbs_jax.engine.program import Program
from gibbs_jax.engine.staging import power_of_two, working_bytes
from gibbs_jax.engine.state import is_float, is_key
from gibbs_jax.engine.step import State, without_bookkeeping
from gibbs_jax.engine.tracing import Chain, Phase, chain_keys, typed_key
from gibbs_jax.random import fold_in

Arrays = Mapping[str, np.ndarray]

_LOOPS = frozenset({"while", "scan", "cond"})
_BYTES = {"cpu": 2**24}  # for the members that are worked on together
_ACCELERATOR_BYTES = 2**28
_MEMBERS_A_CALL = 16
_recent = Recent(16)


class _Graph(NamedTuple):
    inputs: tuple
    outputs: Any
    effects: list[Node]


class Template:
    """The graphs of a member's sampler, in terms of the variables `member`.

    Attributes:
        fixed: The work on a member's data alone, such as sufficient statistics or a fitted
            proposal. It is done once for all of that member's chains.
        valid: Whether a member's data meet the model's conditions.
        state: The variables of a chain's state. Nothing in it is a site to the runner, so a NaN
            sets `_broken` and does not end the other members' runs.
    """

    def __init__(
        self,
        derive: Callable[[dict[str, Any]], DerivedSampler],
        example: Mapping[str, np.ndarray],
        names: tuple[str, ...] | None,
        is_long: bool,
    ) -> None:
        """A long warm-up repays being compiled apart from sampling."""
        self.member = jax.tree.map(graph.variable, dict(example))
        programs: list[Any] = []

        def traced_data(member: dict[str, Any]) -> list[jax.Array]:
            sampler = self.sampler = derive(member)
            warmup, sweep = (
                map(sampler.specialised, (True, False))
                if is_long
                else (sampler.warmup, sampler.sweep)
            )
            programs.extend([sampler.init, sweep.prepare, warmup.looped, sweep.looped])
            programs.extend([sampler.select(names), sampler.accepts_data])
            return [x for x in jax.tree.leaves(programs) if isinstance(x, jax.core.Tracer)]

        traced = iter(graph.trace(traced_data, self.member))
        self._init, *others, accepts = (_inlined(program, traced) for program in programs)
        self.valid: Node = accepts.outputs
        self._held = self._frontier([each[1:] for each in others])
        self.fixed = list(dict.fromkeys(self._held + self._frontier(self._init[1:])))

        prepare, warmup, sweep, values = others
        self.state = {
            "_chain": jax.tree.map(graph.variable, self._init.outputs),
            "_member": [graph.variable(node) for node in self._held],
            "_broken": graph.variable(jax.ShapeDtypeStruct((), bool)),
        }
        entered = self._on_state(prepare, lambda new: self.state | {"_chain": new})
        self._phases = [Phase(entered, self._on_state(x, self._watched)) for x in (warmup, sweep)]
        self.keep = self._on_state(values, lambda kept: kept)

    def chain(
        self, key: Any, first: int, fixed: Sequence[np.ndarray], num_chains: int, warms_up: bool
    ) -> Chain:
        """The programs for the members from `first` on, given their values of `self.fixed`."""

        def own(number: jax.Array, key: Any, first: jax.Array, *tables: jax.Array) -> Any:
            member, chain = jnp.divmod(number, np.int32(num_chains))
            keys = chain_keys(fold_in(as_threefry(typed_key(key)), first + member), chain)
            return keys, [table.at[member].get(mode="promise_in_bounds") for table in tables]

        number = graph.variable(jax.ShapeDtypeStruct((), np.int32))
        data = map(graph.constant, (key, np.asarray(first, np.int32), *fixed))
        (start_key, chain_key), rows = graph.trace(own, number, *data)
        given = dict(zip(self.fixed, rows, strict=True)) | {self._init.inputs[0]: start_key}
        start, effects, held = graph.replace((*self._init[1:], self._held), given)
        broken = graph.trace(lambda failure: failure != NO_FAILURE, start["_failure"])
        state = {"_chain": start, "_member": held, "_broken": broken}
        return Chain(
            Program.from_graph((graph.variable(key), number), (chain_key, number)),
            Program.from_graph((number,), state, effects),
            self._phases[0] if warms_up else None,
            self._phases[1],
            self.keep,
        )

    def _frontier(self, outputs: Any) -> list[Node]:
        """The last nodes that depend on a member's data and on nothing else."""
        own = frozenset(self.member.values())

        def is_fixed(node: Node) -> bool:
            is_array = not (isinstance(node.aval, tuple) or is_key(node) or is_expansion(node))
            return is_array and bool(node.variables) and node.variables <= own

        return graph.frontier(outputs, is_fixed)

    def _on_state(self, part: _Graph, wrap: Callable[[Any], Any]) -> Program:
        """A graph whose last input is a member's state, as a program on a runner's state."""
        *key, inner = part.inputs
        moved = graph.paired((self._held, inner), (self.state["_member"], self.state["_chain"]))
        outputs, effects = graph.replace(part[1:], moved)
        return Program.from_graph((*key, self.state), wrap(outputs), effects)

    def _watched(self, new: State) -> State:
        def with_nan(broken: jax.Array, sites: list[jax.Array]) -> jax.Array:
            for site in sites:
                broken |= jnp.isnan(site).any()
            return broken

        sites = list(filter(is_float, without_bookkeeping(new).values()))
        broken = graph.trace(with_nan, self.state["_broken"], sites)
        return self.state | {"_chain": new, "_broken": broken}


def _inlined(program: Program, traced: Any) -> _Graph:
    """A program's graph with nodes for its data. `traced` yields those that were tracers."""
    code = program.code
    data = [
        next(traced) if isinstance(x, jax.core.Tracer) else graph.constant(x) for x in program.data
    ]
    given = dict(zip(code.parameters, data, strict=True))
    return _Graph(code.inputs, *graph.replace((code.outputs, code.effects), given))


def for_each_member(
    member: Mapping[str, Node], outputs: Sequence[Node], pool: Pool
) -> Callable[[Arrays], list[np.ndarray]]:
    """The function from arrays for the variables `member` to `outputs`, all with a member axis."""
    program = Program.from_graph((dict(member),), list(outputs))
    nodes, platform = graph.ancestors(program.code.outputs), default_platform()
    budget = _BYTES.get(platform, _ACCELERATOR_BYTES) // max(working_bytes(nodes), 1)
    share: Callable[..., Iterator[list[np.ndarray]]]
    if any(graph.contains(node, _LOOPS) for node in nodes):
        size = _MEMBERS_A_CALL if platform == "cpu" else power_of_two(budget, 1, 4096)
        work, share = _for_members(program, size), pool.map
    else:  # Graphs are built under no lock, so only compiled work is shared among threads.
        size, work, share = max(1, budget), partial(in_numpy, jax.vmap(program)), map

    def run(arrays: Arrays) -> list[np.ndarray]:
        firsts = range(0, _count(arrays), size)
        parts = ({name: x[first : first + size] for name, x in arrays.items()} for first in firsts)
        return [np.concatenate(each) for each in zip(*share(work, parts), strict=True)]

    return run


def _count(arrays: Arrays) -> int:
    return len(next(iter(arrays.values())))


def _for_members(program: Program, size: int) -> Callable[[Arrays], list[np.ndarray]]:
    """`program`, compiled for up to `size` members at a time."""

    def mapped(program: Program, arrays: Arrays) -> list[jax.Array]:
        # On a CPU no member should wait for the slowest one's loop.
        on_cpu = default_platform() == "cpu"
        return lax.map(program, arrays) if on_cpu else jax.vmap(program)(arrays)

    like, held = graph.examples(program.code.inputs[0], (size,)), jax.device_put(program)
    build = partial(compiled, mapped, program, like, is_hot=True)
    call = _recent.get((program.code, size, settings()), build)

    def run(arrays: Arrays) -> list[np.ndarray]:
        count = _count(arrays)
        rows = np.minimum(np.arange(size), count - 1)
        results = call(held, {name: array[rows] for name, array in arrays.items()})
        return [np.asarray(result)[:count] for result in results]

    return run
