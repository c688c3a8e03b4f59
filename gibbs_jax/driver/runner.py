"""Driving compiled chains from the host, in rounds that end with every chain at one iteration."""

import itertools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import Any, NamedTuple, NoReturn, TypeVar

import jax
import numpy as np

from gibbs_jax.driver.failure import nan_error
from gibbs_jax.driver.kernels import Kernels, PhaseKernels
from gibbs_jax.engine import graph
from gibbs_jax.engine.state import is_float, is_key, with_keys, without_keys
from gibbs_jax.engine.step import Key, State
from gibbs_jax.engine.tracing import Chain, Phase

T = TypeVar("T")

# A round is long enough to hide its overhead, and short enough for a progress bar and Ctrl-C.
_ROUND_SECONDS, _SECONDS_PER_GROUP = 0.25, 0.002


class Group(NamedTuple):
    """Where the chains numbered from `first` stand."""

    first: int
    key: Key
    state: State
    invariants: Sequence[jax.Array] = ()


class Position(NamedTuple):
    """Replaced as a whole after each round, so that an interruption leaves it consistent."""

    iteration: int
    groups: list[Group]


class Runner:
    """Runs `num_chains` chains on `workers` threads of `pool`. The caller's only waits."""

    def __init__(
        self, chain: Chain, kernels: Kernels, num_chains: int, pool: Executor, workers: int
    ) -> None:
        self._chain, self._kernels, self._layout = chain, kernels, kernels.layout
        self._num_chains, self._pool = num_chains, pool
        self._workers = min(workers, -(-num_chains // self._layout.group))
        self._stopped = False
        self.position = Position(0, [])
        self.not_finite: set[str] = set()

    @property
    def is_parallel(self) -> bool:
        return self._workers > 1

    def start(self, key: Any) -> None:
        start, data = self._kernels.start.result(), jax.device_put(self._chain.start.data)

        def started(first: int) -> Group:
            numbers = self._layout.chain_numbers(first, self._num_chains)
            return Group(first, *start(data, key, numbers))

        firsts = range(0, self._num_chains, self._layout.group)
        self.position = Position(0, [started(first) for first in firsts])

    def rounds(
        self, warming_up: bool, sweeps: int, draws: dict[str, np.ndarray], enter: bool = True
    ) -> Iterator[int]:
        """Make `sweeps` sweeps of one phase, filling `draws`. Yields each round's length."""
        phase = self._chain.warmup if warming_up else self._chain.sampling
        kernels = self._kernels.warmup if warming_up else self._kernels.sampling
        assert phase is not None and kernels is not None
        origin, groups = self.position
        run = _PhaseRun(self, phase, kernels, origin, draws)
        if enter:
            self.position = Position(origin, self._map(run.enter, groups))

        target = _ROUND_SECONDS + _SECONDS_PER_GROUP * len(groups) / self._workers
        length, end, block = 1, origin + sweeps, kernels.loop.stages.block
        while (low := self.position.iteration) < end:
            # A block of noise that is cut by the end of a round must be made twice.
            high = min(low + length - ((low + length) % block if length >= block else 0), end)
            began, advance = time.perf_counter(), partial(run.advance, low, high)
            self.position = Position(high, self._map(advance, self.position.groups))
            length = max(1, int((high - low) * target / (time.perf_counter() - began)))
            yield high - low

    def stacked(self, part: Callable[[Group], Any]) -> Any:
        """A part of every group, as NumPy arrays with one leading axis for the chains."""
        join = np.stack if self._layout.group == 1 else np.concatenate
        parts = [without_keys(part(group)) for group in self.position.groups]
        return jax.tree.map(lambda *leaves: join(leaves)[: self._num_chains], *parts)

    def _map(self, task: Callable[[Group, int], T], groups: list[Group]) -> list[T]:
        """`task(group, worker)` for every group. The first group's error is the one raised."""
        results: list[Any] = [None] * len(groups)
        queue, lock = itertools.count(), threading.Lock()

        def work(worker: int) -> None:
            with jax.enable_x64(True):
                while not self._stopped:
                    with lock:
                        index = next(queue)
                    if index >= len(groups):
                        return
                    try:
                        results[index] = task(groups[index], worker)
                    except Exception as error:
                        results[index] = error
                        return

        try:
            for future in [self._pool.submit(work, worker) for worker in range(self._workers)]:
                future.result()
        except BaseException:
            self._stopped = True
            raise
        for result in results:
            if isinstance(result, Exception):
                raise result
        return results


class _PhaseRun:
    """One phase's data on the device, and each worker's buffers."""

    def __init__(
        self,
        runner: Runner,
        phase: Phase,
        kernels: PhaseKernels,
        origin: int,
        draws: dict[str, np.ndarray],
    ) -> None:
        self._runner, self._kernels, self._loop = runner, kernels, kernels.loop
        self._origin, self._draws = origin, draws
        keep_data = runner._chain.keep.data if self._loop.recording else []
        self._prepare_data = phase.prepare.data
        self._data = jax.device_put((phase.step.data, keep_data))
        self._buffers: dict[tuple[int, bool], list[jax.Array]] = {}

    def enter(self, group: Group, _: int) -> Group:
        if self._kernels.enter is None:
            return group._replace(invariants=[])
        entered = self._kernels.enter.result()(self._prepare_data, self._data[0], group.state)
        return Group(group.first, group.key, *jax.block_until_ready(entered))

    def advance(self, low: int, high: int, group: Group, worker: int) -> Group:
        """Take a group from iteration `low` to `high`, one fill of the buffers at a time."""
        loop = self._loop
        capacity = loop.rows * loop.thinning
        while low < high and not self._runner._stopped:
            top = low - (low - self._origin) % capacity
            end = min(high, top + capacity)
            state, records, broken = self._sweeps(group, worker, low, end, top)
            if broken:
                self._raise_nan(group, worker, low, end, top)
            group = group._replace(state=state)
            rows = (low - top) // loop.thinning, (end - top) // loop.thinning
            if self._draws and rows[0] < rows[1]:
                self._store(group, worker, records, *rows, (top - self._origin) // loop.thinning)
            low = end
        return group

    def _sweeps(
        self, group: Group, worker: int, low: int, end: int, top: int
    ) -> tuple[State, list[jax.Array], bool]:
        loop, span = self._loop, map(np.int32, (low, end, top))
        buffers = self._take_buffers(worker, finished=False)
        state, records, flag = self._kernels.advance.result()(
            self._data, group.invariants, group.key, group.state, buffers, *span
        )
        self._buffers[worker, False] = records
        broken = bool(np.asarray(flag))
        if loop.recording and loop.thinning == 1:
            for index, position in loop.recording.entries.items():
                if position in loop.sites:
                    broken |= np.isnan(np.asarray(records[index])[low - top : end - top]).any()
        return state, records, broken

    def _store(
        self, group: Group, worker: int, records: list[jax.Array], low: int, high: int, offset: int
    ) -> None:
        arrays, recording = records, self._loop.recording
        assert recording is not None
        if self._kernels.finish is not None:
            buffers = self._take_buffers(worker, finished=True)
            finished = self._buffers[worker, True] = self._kernels.finish.result()(
                self._data[1], group.state, records, buffers, np.int32(low), np.int32(high)
            )
            arrays = records + finished
        size = self._loop.layout.group
        for name, index in recording.sites.items():
            rows = np.asarray(arrays[index])[low:high]
            if is_float(rows) and not np.isfinite(rows).all():
                self._runner.not_finite.add(name)
            target = self._draws[name][
                group.first : group.first + size, offset + low : offset + high
            ]
            target[...] = rows if size == 1 else rows.swapaxes(0, 1)[: len(target)]

    def _take_buffers(self, worker: int, finished: bool) -> list[jax.Array]:
        """A worker's buffers. The next call consumes them, and reuses their memory."""
        buffers, recording = self._buffers.pop((worker, finished), None), self._loop.recording
        if buffers is not None or recording is None:
            return buffers or []
        leading = (self._loop.rows, *self._loop.layout.axes)
        nodes = recording.finished if finished else recording.records
        return [_zeros(node, leading) for node in nodes]

    def _raise_nan(self, group: Group, worker: int, low: int, end: int, top: int) -> NoReturn:
        """Replay the sweeps to find the first that made a NaN, which the loop does not note."""
        good, bad = low, end
        while bad - good > 1:
            middle = (good + bad) // 2
            state, _, broken = self._sweeps(group, worker, good, middle, top)
            if broken:
                bad = middle
            else:
                good, group = middle, group._replace(state=state)
        state = self._sweeps(group, worker, good, bad, top)[0]
        raise nan_error(self._loop, group.state, state, group.first, bad, not self._draws)


def _zeros(node: graph.Node, leading: tuple[int, ...]) -> jax.Array:
    if is_key(node):
        raw = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct((), node.dtype))
        bits = jax.device_put(np.zeros((*leading, *node.shape, *raw.shape), raw.dtype))
        return with_keys(bits, node)
    return jax.device_put(np.zeros((*leading, *node.shape), node.dtype), may_alias=False)
