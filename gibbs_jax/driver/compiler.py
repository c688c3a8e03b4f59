"""Compiling a chain's programs on a pool of threads, once for each structure."""

import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.experimental.compilation_cache import compilation_cache

from gibbs_jax.driver.layout import (
    LAPACK,
    Capacity,
    Layout,
    choose_layout,
    group_size,
    memory_limit,
)
from gibbs_jax.driver.loop import Loop
from gibbs_jax.engine import graph
from gibbs_jax.engine.compiling import Recent, options, settings
from gibbs_jax.engine.devices import platform_of, sharded
from gibbs_jax.engine.graph import CALLBACKS, Node, examples
from gibbs_jax.engine.interpreter import Routine, declared, held
from gibbs_jax.engine.program import Code, Program
from gibbs_jax.engine.state import same_structure
from gibbs_jax.engine.tracing import Chain, Phase
from gibbs_jax.host import private_folder

T = TypeVar("T")
Compiled = Future[Callable[..., Any]]
Axes = tuple[Sequence[int | None], Any]  # Where the chains are in each argument, and in results.
_INTEGER = jax.ShapeDtypeStruct((), np.int32)
_recent = Recent(128)
# The number of runs that interpreting must repay. It is no real count of chains, so that a chain's
# draws are the same to the last bit whichever few chains run beside it.
_RUNS = 16


def use_compilation_cache(path: str | os.PathLike[str] | None = None) -> Path:
    """Keep compiled programs on disk, so that a later process starts sooner. Returns the folder.

    This switches on JAX's persistent cache for the whole process, by default in `gibbs-jax` under
    `~/.cache` or `$XDG_CACHE_HOME`. The folder is never pruned, and is safe to delete.

    Raises:
        PermissionError: Another user could put programs there, which JAX would run: they own or can
            write to the folder, a file in it, or a folder above it that is not sticky.
    """
    if path is None:
        path = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gibbs-jax"
    folder = private_folder(path)
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_persistent_cache_min_entry_size_bytes", -1)
    compilation_cache.reset_cache()  # JAX looks for the folder only at its first compilation.
    return folder


class Pool(ThreadPoolExecutor):
    """JAX keeps the float width and the default device by thread, so each task is handed them."""

    def __init__(self, threads: int) -> None:
        super().__init__(threads, thread_name_prefix="gibbs-jax")

    def submit(self, task: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        is_wide, device = jax.config.jax_enable_x64, jax.config.jax_default_device

        def run() -> Any:
            with jax.enable_x64(is_wide), jax.default_device(device):
                return task(*args, **kwargs)

        return super().submit(run)


class CompiledPhase(NamedTuple):
    """`enter` is None where it would do nothing, and so is `finish`."""

    loop: Loop
    enter: Compiled | None
    advance: Compiled
    finish: Compiled | None


class CompiledChain(NamedTuple):
    layout: Layout
    start: Compiled
    warmup: CompiledPhase | None
    sampling: CompiledPhase
    uses_lapack: bool

    def wait(self) -> list[Callable[..., Any]]:
        """All the programs, once they are compiled."""
        phases = [phase[1:] for phase in (self.warmup, self.sampling) if phase]
        futures = [self.start, *(future for phase in phases for future in phase if future)]
        for future in futures:
            if (error := future.exception()) is not None:
                _recent.clear()  # The cause may pass, as a lack of memory does.
                raise error
        return [future.result() for future in futures]


class Compiler:
    """Lowers functions on this thread, and compiles them on `pool` meanwhile."""

    def __init__(self, layout: Layout, pool: Pool) -> None:
        self._layout, self._pool = layout, pool

    def start(self, seed: Code, init: Code) -> Compiled:
        """From the two programs' data, the run's key and chains' numbers to keys and states."""
        chain_key, start_key = seed.outputs
        state, effects = graph.replace((init.outputs, init.effects), {init.inputs[0]: start_key})
        inputs = (seed.parameters, init.parameters), *seed.inputs
        return self._run_once(inputs, (chain_key, state), effects)

    def phase(self, phase: Phase, keep: Code | None, thins: bool) -> CompiledPhase:
        step, prepare, layout = phase.step.code, phase.prepare.code, self._layout
        loop = Loop(step, keep, thins, layout)
        recording, invariants, axes = loop.recording, loop.stages.invariant_nodes, layout.axes
        data, keep_data = examples(step.parameters), examples(keep.parameters) if keep else []
        key, state = examples(step.inputs, axes)
        records = examples(recording.records, (loop.rows, *axes)) if recording else []
        advance = self.submit(
            loop.advance,
            *((data, keep_data), examples(invariants, axes), key, state, records, *[_INTEGER] * 4),
            axes=((None, 0, 0, 0, 1, None, None, None, None), (0, 1, 0)),
            donate=[4],
            is_hot=bool(keep),
        )
        enter = finish = None
        if invariants or prepare.effects or prepare.outputs != prepare.inputs[0]:
            invariants = graph.replace(invariants, graph.paired(step.inputs[1], prepare.outputs))
            inputs = prepare.parameters, step.parameters, *prepare.inputs
            enter = self._run_once(inputs, (prepare.outputs, invariants), prepare.effects)
        if recording and recording.finished:
            buffers = examples(recording.finished, (loop.rows, *axes))
            finish = self.submit(
                partial(recording.finish, layout.each),
                *(keep_data, state, records, buffers, _INTEGER, _INTEGER),
                axes=((None, 0, 1, 1, None, None), 1),
                donate=[3],
            )
        return CompiledPhase(loop, enter, advance, finish)

    def submit(
        self,
        function: Callable[..., Any],
        *examples: Any,
        axes: Axes,
        donate: Sequence[int] = (),
        is_hot: bool = False,
    ) -> Compiled:
        chosen = options(self._layout.platform, self._layout.one_thread, is_hot)
        lowered = self.jitted(function, axes, donate).lower(*examples)
        return self._pool.submit(lowered.compile, chosen)

    def jitted(self, function: Callable[..., Any], axes: Axes, donate: Sequence[int] = ()) -> Any:
        layout = self._layout
        if not layout.mesh:
            return jax.jit(function, donate_argnums=tuple(donate))
        return jax.jit(
            sharded(function, layout.mesh, *axes),
            in_shardings=tuple(map(layout.sharding, axes[0])),
            out_shardings=jax.tree.map(layout.sharding, axes[1]),
            donate_argnums=tuple(donate),
        )

    def _run_once(self, inputs: tuple, outputs: Any, effects: Sequence[Node]) -> Compiled:
        """A graph that each chain runs only once. Chains share the first two of three `inputs`."""
        layout = self._layout
        if layout.has_few_chains and not effects and (run := _interpreted(inputs, outputs)):
            ready: Compiled = Future()
            ready.set_result(run)
            return ready

        def once(first: Any, second: Any, own: Any) -> Any:
            def one_chain(own: Any) -> Any:
                env = graph.paired(inputs, (first, second, own))
                return graph.evaluate((effects, outputs), env)[1]

            return layout.each(one_chain)(own)

        like = *examples(inputs[:2]), examples(inputs[2], layout.axes)
        return self.submit(once, *like, axes=((None, None, 0), 0))


def compile_chain(
    chain: Chain,
    num_chains: int,
    thins: bool,
    devices: tuple[jax.Device, ...],
    cores: int,
    pool: Pool,
) -> CompiledChain:
    """Compile a chain's programs, unless programs of the same structure have been compiled."""
    platform, devices = platform_of(devices), devices[:num_chains]
    share, limit = -(-num_chains // len(devices)), memory_limit(devices)
    per_device, spare_cores = group_size(platform, share), cores >= 2 * num_chains

    def once(parts: Any, details: Hashable, build: Callable[[], T]) -> T:
        key = jax.tree.structure(parts), details, platform, devices, settings()
        return _recent.get(key, build)

    def assemble(per_device: int) -> CompiledChain:
        layout = choose_layout(chain, platform, devices, per_device, spare_cores)
        compiler = Compiler(layout, pool)

        def phase(phase: Phase, keep: Program | None, thins: bool) -> CompiledPhase:
            build = partial(compiler.phase, phase, keep.code if keep else None, thins)
            return once((phase, keep), (thins, layout), build)

        # Each part is remembered too, so that another `keep` compiles only sampling.
        build = partial(compiler.start, chain.seed.code, chain.init.code)
        start = once((chain.seed, chain.init), layout, build)
        sampling, warmup = phase(chain.sampling, chain.keep, thins), None
        if chain.warmup is not None:
            same = same_structure(chain.warmup, chain.sampling)
            warmup = sampling if same else phase(chain.warmup, None, False)
        compiled = CompiledChain(layout, start, warmup, sampling, _uses_lapack(chain))
        compiled.wait()
        return compiled

    def assemble_to_fit() -> CompiledChain:
        if platform == "cpu" or limit is None:
            return assemble(per_device)
        capacity = Capacity(chain, share, limit)
        tried = capacity.guess()
        while (fitting := capacity.corrected(tried, (compiled := assemble(tried)).wait())) < tried:
            tried = fitting
        return compiled

    return once(chain, (thins, per_device, spare_cores, limit), assemble_to_fit)


def _uses_lapack(chain: Chain) -> bool:
    nodes = graph.ancestors([program.code.outputs for program in chain.programs])
    return any(graph.contains(node, LAPACK) for node in nodes)


def _interpreted(inputs: tuple, outputs: Any) -> Callable[..., Any] | None:
    """The function from pytrees of variables to a pytree of nodes, unless it is better compiled."""
    variables, (results, tree) = jax.tree.leaves(inputs), jax.tree.flatten(outputs)
    if any(graph.contains(node, CALLBACKS) for node in graph.ancestors(results)):
        return None
    routine = Routine(variables, results)
    if _RUNS * routine.own_seconds > routine.compile_seconds:
        return None

    def run(*arguments: Any) -> Any:
        arrays = map(held, variables, jax.tree.leaves(arguments))
        with np.errstate(all="ignore"):
            values = routine(defaultdict(float), *arrays)
        return jax.tree.unflatten(tree, jax.device_put(list(map(declared, results, values))))

    return run
