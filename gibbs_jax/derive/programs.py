"""A sweep's functions as pytrees with the data as leaves, each traced when it is first needed."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import register_pytree_node_class

from gibbs_jax.derive.sweep import PlannedSweep, State
from gibbs_jax.engine import graph
from gibbs_jax.engine.program import Code, Program
from gibbs_jax.engine.state import is_key
from gibbs_jax.reading.reader import KEY


@register_pytree_node_class
class Keyed(Program):
    """A program whose first argument is a key of any kind."""

    def __call__(self, *args: Any) -> Any:
        key, *rest = args
        return super().__call__(as_threefry(key), *rest)


def as_threefry(key: Array) -> Array:
    """A key of any kind, old or new style, as the kind that derived programs are traced with."""
    if not is_key(key):
        key = jax.random.wrap_key_data(key)
    if key.dtype == KEY.dtype:
        return key
    return jax.random.wrap_key_data(jax.random.bits(key, (2,), jnp.uint32), impl="threefry2x32")


class Reporter:
    """Reads the updates' figures from a state. It takes no part in comparing pytrees."""

    def __init__(self, read: Callable[[Any], dict[str, Array]]) -> None:
        self.read = read

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Reporter)

    def __hash__(self) -> int:
        return 0


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class DerivedStep:
    """`(key, state) -> state`, right for any state. Loops use `prepare` once and then `looped`."""

    prepare: Program
    looped: Program
    reporter: Reporter = field(metadata={"static": True})

    def __call__(self, key: Array, state: State) -> State:
        return self.looped(key, self.prepare(state))

    def report(self, state: State) -> dict[str, Array]:
        return self.reporter.read(state["_tuning"])


class Programs:
    def __init__(self, sweep: PlannedSweep) -> None:
        self.source = sweep
        self._selections: dict[tuple[str, ...], Program] = {}

    @cached_property
    def init(self) -> Program:
        return Keyed.trace(self.source.init, KEY)

    @cached_property
    def sweep(self) -> DerivedStep:
        return self._step(tune=False)

    @cached_property
    def warmup(self) -> DerivedStep:
        return self._step(tune=True)

    def values(self, names: tuple[str, ...]) -> Program:
        if names not in self._selections:
            function = partial(self.source.values, names=names)
            self._selections[names] = Program.trace(function, self._state)
        return self._selections[names]

    @cached_property
    def _state(self) -> State:
        return graph.examples(self.init.code.outputs)

    @cached_property
    def _prepare(self) -> Program:
        return Program.trace(self.source.prepare, self._state)

    @cached_property
    def _flagged(self) -> tuple[Code, list[Any]]:
        """The sweep with the flag that turns tuning on as its last leaf, and its other leaves."""
        program = Program.trace(self.source.step, KEY, self._state, np.False_)
        code, (key, state, flag) = program.code, program.code.inputs
        flagged = Code([*code.parameters, flag], (key, state), code.outputs, code.effects)
        return flagged, program.data

    def specialised(self, tune: bool) -> DerivedStep:
        looped = Keyed.trace(partial(self.source.step, tune=tune), KEY, self._state)
        return DerivedStep(self._prepare, looped, Reporter(self.source.series.report))

    def _step(self, tune: bool) -> DerivedStep:
        if self.source.series.tunes:
            return self.specialised(tune)
        code, data = self._flagged
        looped = Keyed(code, [*data, np.asarray(tune)])
        return DerivedStep(self._prepare, looped, Reporter(self.source.series.report))
