"""Tracing the parts of a chain into programs.

They are traced afresh at every call, so a changed global or array is never stale; what is cached
is the compilation of their structure.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from gibbs_jax.engine import graph
from gibbs_jax.engine.graph import Node
from gibbs_jax.engine.program import Program
from gibbs_jax.engine.rewriting import self_contained
from gibbs_jax.engine.state import checked_update, is_key, same_structure, strongly_typed
from gibbs_jax.engine.step import Key, State, Step, looped, preparer
from gibbs_jax.errors import Message
from gibbs_jax.internals import FreshTraces
from gibbs_jax.random import fold_in, split

# Iterations are counted, and folded into keys, as 32-bit integers.
MAX_ITERATIONS = 2**31 - 2**20
_INDEX = jax.ShapeDtypeStruct((), np.int32)


class Phase(NamedTuple):
    """Warm-up or sampling: `prepare(state)` once, then `step(key, state)` over and over."""

    prepare: Program
    step: Program


class Chain(NamedTuple):
    """`seed(key, number) -> (chain_key, seed)`, `init(seed)`, the phases, and `keep(state)`."""

    seed: Program
    init: Program
    warmup: Phase | None
    sampling: Phase
    keep: Program

    @property
    def programs(self) -> list[Program]:
        return jax.tree.leaves(self, lambda part: isinstance(part, Program))


def chain_keys(key: Key | jax.Array, chain: jax.Array) -> tuple[Key, Key]:
    """A chain's keys for its start and for its sweeps, whatever other chains there are."""
    start_key, chain_key = split(fold_in(typed_key(key), chain))
    return start_key, chain_key


def typed_key(key: Key | jax.Array) -> Key:
    """What `checked_key` returns, as a new-style key."""
    if is_key(key):
        return key
    return jax.random.wrap_key_data(key) if key.ndim else jax.random.key(key)


def checked_key(key: Any) -> Any:
    """One random key, old or new style, or a seed as an array."""
    if isinstance(key, int | np.integer) and not isinstance(key, bool):
        dtype = jax.dtypes.canonicalize_dtype(np.int64)
        if not np.iinfo(dtype).min <= key <= np.iinfo(dtype).max:
            raise ValueError(f"The seed {key} does not fit in {dtype}. Use a smaller one.")
        return np.asarray(key, dtype)
    is_array = isinstance(key, jax.Array | np.ndarray)
    is_raw = is_array and key.dtype == np.uint32 and key.ndim == 1
    if not (is_raw or (is_key(key) and key.ndim == 0)):
        what = f"an array of shape {key.shape}" if is_array else type(key).__name__
        raise TypeError(
            f"The first argument must be one random key, such as jax.random.key(0), or an "
            f"integer seed. Got {what}."
        )
    return key


def check_counts(**counts: Any) -> None:
    """Refuse sizes of a run that are no whole numbers, too small or too large."""
    for name, value in counts.items():
        least = 0 if name == "num_warmup" else 1
        if isinstance(value, bool) or not isinstance(value, int | np.integer):
            raise TypeError(f"{name} must be an integer, not {value!r}.")
        if not least <= value <= MAX_ITERATIONS:
            raise ValueError(f"{name} must be between {least} and {MAX_ITERATIONS:,}, not {value}.")


def check_length(sweeps: int) -> None:
    if sweeps > MAX_ITERATIONS:
        raise ValueError(
            Message(
                "A chain can make at most {:,} sweeps, but this one would make {:,}. "
                "Lower {num_samples} or {thinning}, and run more chains.",
                MAX_ITERATIONS,
                sweeps,
            )
        )


class Tracer:
    """Traces callable pytrees, with their arrays as data that the resulting programs share.

    Under `shard_map`, `varying` names the mesh axes that keys and states must vary over.
    `inspect` sees the graph of each step, as nodes for its new state, before data are folded.
    """

    def __init__(
        self, varying: frozenset = frozenset(), inspect: Callable[[Any], None] | None = None
    ) -> None:
        self._varying, self._inspect = varying, inspect
        self._constants: dict[int, Node] = {}
        self._fresh = FreshTraces()

    def chain(
        self,
        key: Any,
        init: Callable[[Any], State],
        warmup: Step | None,
        sweep: Step,
        keep: Callable[[State], Any],
        by_number: bool = False,
    ) -> Chain:
        """`init` takes a key or, with `by_number`, the chain's number."""
        seeding = self._program(self._seed, by_number, key, _INDEX)
        chain_key, seed = seeding.code.outputs
        start = self._program(self._apply, init, seed)
        state = start.code.outputs
        if not jax.tree.leaves(state):
            raise ValueError("The state is empty. Give `init` a starting value for each site.")

        tuning = None
        if warmup is not None and not _same(warmup, sweep):
            owner = preparer(warmup, sweep)
            tuning = self._phase("The warm-up step", owner, warmup, chain_key, state)
            state = tuning.prepare.code.outputs
        sampling = self._phase("The sweep", sweep, sweep, chain_key, state)
        if warmup is not None and tuning is None:
            tuning = sampling
        kept = self._program(self._apply, keep, sampling.prepare.code.outputs)
        return Chain(seeding, start, tuning, sampling, kept)

    def _phase(self, who: str, owner: Step, step: Step, key: Node, state: State) -> Phase:
        hook = getattr(owner, "prepare", None)
        if isinstance(hook, Program):
            prepare = self._program(self._apply, hook, state)
        else:  # A bound method is no pytree, so its step goes in whole.
            prepare = self._program(self._prepare, owner, state)
        apply, state = partial(self._step, who), prepare.code.outputs
        return Phase(prepare, self._program(apply, looped(step), key, state, is_step=True))

    def _program(
        self, apply: Callable[..., Any], function: Any, *examples: Any, is_step: bool = False
    ) -> Program:
        """Trace `apply(function, *arguments)` on arguments like `examples`, unless it is traced."""
        if isinstance(function, Program) and not self._varying:
            code = function.code
            is_typed = not any(node.aval.weak_type for node in jax.tree.leaves(code.outputs))
            keeps_form = not is_step or _types(code.outputs) == _types(examples[1])
            if is_typed and keeps_form and _types(code.inputs) == _types(examples):
                return Program(code, function.data)
        inputs = jax.tree.map(graph.variable, examples)
        lifted = jax.tree.map(self._lift, function)
        effects: list[Node] = []
        fresh = None if apply == self._seed else self._fresh
        outputs = graph.trace(apply, lifted, *inputs, effects=effects, fresh=fresh)
        if any(graph.contains(node, ["pure_callback"]) for node in graph.ancestors(outputs)):
            outputs, effects = self_contained((outputs, effects))
        if is_step and self._inspect:
            self._inspect(outputs)
        return Program.from_graph(inputs, outputs, effects)

    def _lift(self, leaf: Any) -> Any:
        if not isinstance(leaf, jax.Array | np.ndarray | np.generic) or not _is_numeric(leaf):
            return leaf
        if id(leaf) not in self._constants:
            self._constants[id(leaf)] = graph.constant(leaf)
        return self._constants[id(leaf)]

    def _seed(self, by_number: bool, key: Any, number: jax.Array) -> tuple[Key, Any]:
        start_key, chain_key = chain_keys(key, number)
        return self._typed((chain_key, number if by_number else start_key))

    def _apply(self, function: Callable[[Any], Any], argument: Any) -> Any:
        return self._typed(function(argument))

    def _prepare(self, step: Step, state: State) -> State:
        hook = getattr(step, "prepare", None)
        return state if hook is None else self._typed(hook(state))

    def _step(self, who: str, step: Step, key: Key, state: State) -> State:
        # A step may assign into the dict that it is given.
        updated = step(key, jax.tree.map(lambda leaf: leaf, state))
        return self._typed(checked_update(who, state, updated))

    def _typed(self, state: State) -> State:
        def vary(leaf: jax.Array) -> jax.Array:
            missing = self._varying - varying_axes(leaf)
            return lax.pcast(leaf, tuple(missing), to="varying") if missing else leaf

        state = strongly_typed(state)
        return jax.tree.map(vary, state) if self._varying else state


def varying_axes(tree: Any) -> frozenset:
    """The axes of an enclosing `shard_map` over which some leaf differs."""
    tracers = (leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.core.Tracer))
    return frozenset().union(*(jax.typeof(leaf).manual_axis_type.varying for leaf in tracers))


def _is_numeric(array: Any) -> bool:
    return is_key(array) or array.dtype.kind not in "OSUMm"


def _same(first: Step, second: Step) -> bool:
    pairs = zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True)
    return same_structure(first, second) and all(a is b for a, b in pairs)


def _types(nodes: Any) -> Any:
    return jax.tree.structure(nodes), [node.aval for node in jax.tree.leaves(nodes)]
