"""Driving compiled chains from the host, in rounds that end with every chain at one iteration."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

import jax
import numpy as np

from gibbs_jax.driver.kernels import Kernels
from gibbs_jax.driver.phase import Group, PhaseRun, Sink
from gibbs_jax.engine.state import with_keys, without_keys
from gibbs_jax.engine.tracing import Chain, Phase

# A round is long enough to hide its overhead, and short enough for a progress bar and Ctrl-C.
_ROUND_SECONDS, _SECONDS_PER_GROUP = 0.25, 0.002


class Position(NamedTuple):
    """Replaced as a whole after each round, so that an interruption leaves it consistent."""

    iteration: int
    groups: list[Group]


class Runner:
    """Runs `num_chains` chains on `workers` threads of `pool`. The caller's thread only waits."""

    def __init__(
        self, chain: Chain, kernels: Kernels, num_chains: int, pool: Executor, workers: int
    ) -> None:
        self._chain, self._kernels, self._layout = chain, kernels, kernels.layout
        self._num_chains, self._pool = num_chains, pool
        self._stopped, self._is_wide = threading.Event(), jax.config.jax_enable_x64
        self._entered: Phase | None = None
        self.workers = min(workers, -(-num_chains // self._layout.group))
        self.position = Position(0, [])
        self.not_finite: set[str] = set()

    @property
    def moves(self) -> Sequence[bool]:
        """For each entry of the state, whether a sweep can change it."""
        return self._kernels.sampling.loop.stages.moves

    def start(self, key: Any) -> None:
        start = self._kernels.start.result()
        data = jax.device_put((self._chain.seed.data, self._chain.init.data))

        def started(first: int) -> Group:
            numbers = self._layout.chain_numbers(first, self._num_chains)
            return Group(first, *jax.block_until_ready(start(data, key, numbers)))

        firsts = list(range(0, self._num_chains, self._layout.group))
        self.position = Position(0, self._map(started, firsts))
        self._entered = None

    def resume(self, chain_keys: np.ndarray, state: Any, iteration: int) -> None:
        """Put the chains where they stood after `iteration` sweeps, as `stacked` gave them."""
        like = self._chain.sampling.step.code.inputs

        def resumed(first: int) -> Group:
            numbers = self._layout.chain_numbers(first, self._num_chains)
            own = jax.tree.map(lambda leaf: leaf[numbers], (chain_keys, state))
            return Group(first, *with_keys(jax.device_put(own), like))

        firsts = list(range(0, self._num_chains, self._layout.group))
        self.position, self._entered = Position(iteration, self._map(resumed, firsts)), None

    def warm_up(self, sweeps: int) -> Iterator[int]:
        """Make `sweeps` sweeps that tune. Yields the length of each round."""
        phase, kernels = self._chain.warmup, self._kernels.warmup
        if phase is not None and kernels is not None:
            run = PhaseRun(phase, self._chain.keep, kernels, 0, {}, self._stopped)
            yield from self._rounds(phase, run, sweeps)

    def sample(
        self, sweeps: int, draws: Mapping[str, Sink], origin: int | None = None
    ) -> Iterator[int]:
        """Make `sweeps` sweeps that fill `draws`. Yields the length of each round.

        The sweeps for draw 0 begin at iteration `origin`: by default, where the chains stand.
        """
        chain, kernels = self._chain, self._kernels.sampling
        origin = self.position.iteration if origin is None else origin
        run = PhaseRun(chain.sampling, chain.keep, kernels, origin, draws, self._stopped)
        self.not_finite = run.not_finite
        yield from self._rounds(chain.sampling, run, sweeps)

    def stacked(self, part: Callable[[Group], Any]) -> Any:
        """A part of every group, as NumPy arrays with one leading axis for the chains."""
        join: Any = np.stack if self._layout.group == 1 else np.concatenate
        parts = [without_keys(part(group)) for group in self.position.groups]
        return jax.tree.map(lambda *leaves: join(leaves)[: self._num_chains], *parts)

    def _rounds(self, phase: Phase, run: PhaseRun, sweeps: int) -> Iterator[int]:
        origin, groups = self.position
        if self._entered is not phase:
            self.position, self._entered = Position(origin, self._map(run.enter, groups)), phase
        target = _ROUND_SECONDS + _SECONDS_PER_GROUP * len(groups) / self.workers
        length, end, block = 1, origin + sweeps, run.loop.stages.block
        while (low := self.position.iteration) < end:
            # A block of noise that is cut by the end of a round must be made twice.
            high = min(low + length - ((low + length) % block if length >= block else 0), end)
            began, advance = time.perf_counter(), partial(run.advance, low, high)
            self.position = Position(high, self._map(advance, self.position.groups))
            length = max(1, int((high - low) * target / (time.perf_counter() - began)))
            yield high - low

    def _map(self, task: Callable[[Any], Group], items: list[Any]) -> list[Group]:
        """`task` on every item, shared among the workers. The first item's error is raised."""
        results: list[Any] = [None] * len(items)
        waiting: SimpleQueue[int] = SimpleQueue()
        for index in range(len(items)):
            waiting.put(index)

        def work() -> None:
            with jax.enable_x64(self._is_wide):  # The setting belongs to a thread.
                while not self._stopped.is_set():
                    try:
                        index = waiting.get_nowait()
                        results[index] = task(items[index])
                    except Empty:
                        return
                    except Exception as error:
                        results[index] = error
                        return

        try:
            for future in [self._pool.submit(work) for _ in range(self.workers)]:
                future.result()
        except BaseException:
            self._stopped.set()
            raise
        for result in results:
            if isinstance(result, Exception):
                raise result
        return results
