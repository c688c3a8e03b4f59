"""Driving compiled chains from the host, in rounds that end with every chain at one iteration."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np

from gibbs_jax.driver.compiler import CompiledChain, Pool, compile_chain
from gibbs_jax.driver.phase import Group, PhaseRun, Sink
from gibbs_jax.driver.processes import SharedDraws, Team, check_same, check_same_data, in_step
from gibbs_jax.engine.devices import checked_devices, default_devices
from gibbs_jax.engine.staging import MIN_BLOCK
from gibbs_jax.engine.state import with_keys, without_keys
from gibbs_jax.engine.tracing import Chain, Phase
from gibbs_jax.host import available_cores

# A round is long enough to hide its overhead, and short enough for a progress bar and Ctrl-C.
_ROUND_SECONDS, _SECONDS_PER_GROUP = 0.25, 0.008
_SECONDS_PER_BYTE = 1e-8  # Each call pages its block's memory in afresh, in a tenth of this.


class Position(NamedTuple):
    """Replaced as a whole after each round, so that an interruption leaves it consistent."""

    iteration: int
    groups: list[Group]


class Runner:
    """Runs this process's share of `num_chains` chains on `workers` threads of `pool`.

    The caller's thread only waits. With several processes, each must call the same methods.
    """

    def __init__(
        self,
        chain: Chain,
        compiled: CompiledChain,
        num_chains: int,
        thinning: int,
        pool: Pool,
        workers: int,
        team: Team,
    ) -> None:
        self._chain, self._compiled, self._layout = chain, compiled, compiled.layout
        self._num_chains, self._pool, self.team = num_chains, pool, team
        self._shares = team.shares(num_chains)
        self._own = self._shares[team.rank]
        self._firsts = list(self._own[:: self._layout.group])
        self._stopped = threading.Event()
        self._entered: Phase | None = None
        self._is_prepared = False
        self.thinning = thinning  # It may change between phases, if the loop was made to thin.
        self.pace = 1  # The sweeps in the next round.
        self.workers = 1 if self._layout.mesh else min(workers, len(self._firsts))
        self.position = Position(0, [])

    def start(self, key: Any) -> None:
        start, layout = self._compiled.start.result(), self._layout
        if self.team.size > 1:
            self._check_same_run(key=np.asarray(without_keys(key)).tolist())
        data = layout.put((self._chain.seed.data, self._chain.init.data))
        key = layout.put(key) if layout.mesh else key

        def started(first: int) -> Group:
            numbers = layout.chain_numbers(first, self._own.stop)
            numbers = layout.put(numbers, 0) if layout.mesh else numbers
            return Group(first, *jax.block_until_ready(start(data, key, numbers)))

        self.position, self._entered = Position(0, self._map(started, self._firsts)), None
        self._is_prepared = False

    def resume(
        self, chain_keys: np.ndarray, state: Any, iteration: int, prepared: bool = False
    ) -> None:
        """Put the chains where they stood after `iteration` sweeps, as `stacked` gave them.

        With `prepared`, they stood within the next phase, which takes their states bit for bit.
        """
        like = self._chain.sampling.step.code.inputs
        if self.team.size > 1:
            self._check_same_run(key=chain_keys[0].tolist(), iteration=int(iteration))

        def resumed(first: int) -> Group:
            numbers = self._layout.chain_numbers(first, self._own.stop)
            own = jax.tree.map(lambda leaf: leaf[numbers], (chain_keys, state))
            return Group(first, *with_keys(self._layout.put(own, 0), like))

        self.position, self._entered = Position(iteration, self._map(resumed, self._firsts)), None
        self._is_prepared = prepared

    def warm_up(self, sweeps: int) -> Iterator[int]:
        """Make `sweeps` sweeps that tune. Yields the length of each round."""
        phase, compiled = self._chain.warmup, self._compiled.warmup
        check_same(self.team, warmup_sweeps=int(sweeps))
        if phase is not None and compiled is not None:
            run = PhaseRun(phase, self._chain.keep, compiled, 0, self.thinning, {}, self._stopped)
            yield from self._rounds(phase, run, sweeps)

    def sample(
        self, sweeps: int, draws: Mapping[str, Sink], origin: int | None = None
    ) -> Iterator[int]:
        """Make `sweeps` sweeps that fill `draws`. Yields the length of each round.

        The sweeps for draw 0 begin at iteration `origin`: by default, where the chains stand.
        """
        chain, compiled, shared = self._chain, self._compiled.sampling, None
        origin = self.position.iteration if origin is None else origin
        check_same(self.team, sampling_sweeps=int(sweeps))
        if self.team.size > 1 and draws:
            shared = SharedDraws(self.team, self._shares, chain.keep.code.outputs, draws)
            draws = shared.outboxes
        run = PhaseRun(
            chain.sampling, chain.keep, compiled, origin, self.thinning, draws, self._stopped
        )
        yield from self._rounds(chain.sampling, run, sweeps, shared)

    def stacked(self, part: Callable[[Group], Any]) -> Any:
        """A part of every group, as NumPy arrays with one leading axis for the chains."""
        join: Any = np.concatenate if self._layout.axes else np.stack
        parts = [without_keys(part(group)) for group in self.position.groups]
        parts = jax.device_get(parts) if self._layout.mesh else parts
        own = jax.tree.map(lambda *leaves: join(leaves)[: len(self._own)], *parts)
        if self.team.size == 1:
            return own
        leaves, tree = jax.tree.flatten(own)
        everyone = (message.arrays for message in self.team.exchange("the states", None, leaves))
        return jax.tree.unflatten(tree, map(np.concatenate, zip(*everyone, strict=True)))

    def _check_same_run(self, **more: Any) -> None:
        kept = {name: str(node.aval) for name, node in self._chain.keep.code.outputs.items()}
        thinning = int(self.thinning)
        check_same(
            self.team, num_chains=int(self._num_chains), thinning=thinning, kept_sites=kept, **more
        )
        check_same_data(self.team, self._chain)

    def _rounds(
        self, phase: Phase, run: PhaseRun, sweeps: int, shared: SharedDraws | None = None
    ) -> Iterator[int]:
        origin, groups = self.position
        if self._entered is not phase:
            entered = self._map(run.enter, groups)
            if self._is_prepared:
                pairs = zip(entered, groups, strict=True)
                entered = [new._replace(state=old.state) for new, old in pairs]
            self.position, self._entered = Position(origin, entered), phase
            self._is_prepared = False
        seconds = _SECONDS_PER_GROUP + _SECONDS_PER_BYTE * run.loop.stages.block_bytes
        target = _ROUND_SECONDS + seconds * len(groups) / self.workers
        end, block = origin + sweeps, run.loop.stages.block
        while (low := self.position.iteration) < end:
            # The least block may be most of the work, which a shorter round would not save.
            length = max(self.pace, block if block == MIN_BLOCK else 1)
            length = min(length, shared.max_rows * run.thinning) if shared else length
            # A block of noise that is cut by the end of a round must be made twice.
            high = min(low + length - ((low + length) % block if length >= block else 0), end)
            high = self._agreed_end(high)
            if shared:
                shared.open(range(run.draws_by(low), run.draws_by(high)))
            began = time.perf_counter()
            groups = self._map(partial(run.advance, low, high), self.position.groups)
            self.pace = max(1, int((high - low) * target / (time.perf_counter() - began)))
            if shared:
                shared.deliver()
            self.position = Position(high, groups)
            yield high - low

    def _agreed_end(self, high: int) -> int:
        """The earliest end that any process's clock proposes for the next round."""
        messages = self.team.exchange("the next round", [int(high), self.team.interrupt.is_set()])
        if any(message.note[1] for message in messages):
            self.team.interrupt.clear()
            raise KeyboardInterrupt
        return min(message.note[0] for message in messages)

    def _map(self, task: Callable[[Any], Group], items: list[Any]) -> list[Group]:
        """`task` on every item, shared among the workers. The first item's error is raised."""
        # A group that is spread over devices occupies them all.
        size = len(items) if self._layout.mesh else -(-len(items) // (32 * self.workers))
        parts = [items[first : first + size] for first in range(0, len(items), size)]
        try:
            done = self._pool.map(lambda part: [*map(task, part)], parts)
            return [group for part in done for group in part]
        except BaseException:
            self._stopped.set()
            raise


@contextmanager
def runner_for(
    chain: Chain,
    num_chains: int,
    thinning: int,
    devices: Sequence[jax.Device] | None = None,
    may_thin: bool = False,
) -> Iterator[Runner]:
    """A runner with its programs compiled. It has no chains until `start` or `resume`."""
    _keep_scratch_memory()
    cores = available_cores()
    with ExitStack() as stack:
        team, local = stack.enter_context(in_step(devices)), default_devices()
        if devices is not None:
            own = tuple(
                d for d in checked_devices(devices) if d.process_index == jax.process_index()
            )
            if own[0] != local[0]:
                stack.enter_context(jax.default_device(own[0]))
            local = own
        share = team.shares(num_chains)[team.rank]
        pool = Pool(cores)
        stack.callback(pool.shutdown, wait=False)  # Ctrl-C does not wait for a slow sweep.
        compiled = compile_chain(chain, len(share), may_thin or thinning > 1, local, cores, pool)
        runner = Runner(chain, compiled, num_chains, thinning, pool, cores, team)
        is_parallel = compiled.layout.platform == "cpu" and max(runner.workers, len(local)) > 1
        if compiled.uses_lapack and is_parallel and (blas := _blas_threads()):
            stack.enter_context(blas.limit(limits=1, user_api="blas"))
        yield runner


def _keep_scratch_memory() -> None:
    """Free one large block, after which glibc keeps freed blocks up to that size for reuse.

    XLA's kernels allocate scratch space at every call. Taking it from the system each time made a
    sweep up to four times as slow. The block is never touched, so it costs no memory.
    """
    np.empty(2**25 - 2**16, np.uint8)


@cache
def _blas_threads() -> Any:
    """BLAS starts threads of its own for each call, which would fight the chains for the cores."""
    try:
        from threadpoolctl import ThreadpoolController
    except ImportError:  # A GPU machine may have only JAX and NumPyro. No draw depends on this.
        return None
    return ThreadpoolController()
