"""The compiled programs of a chain, remembered by their structure."""

from collections.abc import Callable, Hashable
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from gibbs_jax.driver.capacity import Capacity, memory_limit
from gibbs_jax.driver.compiler import Compiler
from gibbs_jax.driver.interpreted import interpreted
from gibbs_jax.driver.layout import LAPACK, Layout, choose_layout, group_size
from gibbs_jax.driver.loop import Loop
from gibbs_jax.driver.threads import Pool
from gibbs_jax.engine import graph
from gibbs_jax.engine.compiling import Recent
from gibbs_jax.engine.devices import platform_of
from gibbs_jax.engine.graph import examples
from gibbs_jax.engine.program import Code, Program
from gibbs_jax.engine.state import same_structure
from gibbs_jax.engine.tracing import Chain, Phase

T = TypeVar("T")
Compiled = Future[Callable[..., Any]]
_INTEGER = jax.ShapeDtypeStruct((), np.int32)
_compiled = Recent(128)


class PhaseKernels(NamedTuple):
    """`enter` is None where it would do nothing, and so is `finish`."""

    loop: Loop
    enter: Compiled | None
    advance: Compiled
    finish: Compiled | None


class Kernels(NamedTuple):
    layout: Layout
    start: Compiled
    warmup: PhaseKernels | None
    sampling: PhaseKernels
    uses_lapack: bool

    def wait(self) -> list[Callable[..., Any]]:
        """All the programs, once they are compiled."""
        phases = [phase[1:] for phase in (self.warmup, self.sampling) if phase]
        futures = [self.start, *(future for phase in phases for future in phase if future)]
        for future in futures:
            if (error := future.exception()) is not None:
                _compiled.clear()  # The cause may pass, as a lack of memory does.
                raise error
        return [future.result() for future in futures]


def kernels_for(
    chain: Chain,
    num_chains: int,
    thinning: int,
    devices: tuple[jax.Device, ...],
    cores: int,
    pool: Pool,
) -> Kernels:
    """Compile a chain's programs, unless programs of the same structure have been compiled."""
    platform, devices = platform_of(devices), devices[:num_chains]
    per_device, limit = -(-num_chains // len(devices)), memory_limit(devices)
    lanes, spare_cores = group_size(platform, per_device), cores >= 2 * num_chains
    config = jax.config
    flags = config.jax_enable_x64, config.jax_threefry_partitionable
    setting = (platform, devices, config.jax_default_device, flags)

    def once(parts: Any, details: Hashable, build: Callable[[], T]) -> T:
        return _compiled.get((jax.tree.structure(parts), details, setting), build)

    def assemble(lanes: int) -> Kernels:
        layout = choose_layout(chain, platform, devices, lanes, spare_cores)
        compiler = Compiler(layout, pool)

        def phase(phase: Phase, keep: Program | None, thinning: int) -> PhaseKernels:
            build = partial(_compile_phase, phase, keep.code if keep else None, thinning, layout)
            return once((phase, keep), (thinning, layout), partial(build, compiler))

        # Each part is remembered too, so that another `keep` or `thinning` compiles only sampling.
        build = partial(_compile_start, chain.seed.code, chain.init.code, layout, compiler)
        start = once((chain.seed, chain.init), layout, build)
        sampling, warmup = phase(chain.sampling, chain.keep, thinning), None
        if chain.warmup is not None:
            same = same_structure(chain.warmup, chain.sampling)
            warmup = sampling if same else phase(chain.warmup, None, 1)
        kernels = Kernels(layout, start, warmup, sampling, _uses_lapack(chain))
        kernels.wait()
        return kernels

    def assemble_to_fit() -> Kernels:
        if platform == "cpu" or limit is None:
            return assemble(lanes)
        capacity = Capacity(chain, per_device, limit)
        tried = capacity.guess()
        while (fitting := capacity.corrected(tried, (kernels := assemble(tried)).wait())) < tried:
            tried = fitting
        return kernels

    return once(chain, (thinning, lanes, spare_cores, limit), assemble_to_fit)


def _uses_lapack(chain: Chain) -> bool:
    programs = jax.tree.leaves(chain, lambda part: isinstance(part, Program))
    nodes = graph.ancestors([program.code.outputs for program in programs])
    return any(graph.contains(node, LAPACK) for node in nodes)


def _compile_start(seed: Code, init: Code, layout: Layout, compiler: Compiler) -> Compiled:
    if layout.has_few_chains and not init.effects:
        key, start_key = seed.outputs
        state = graph.replace(init.outputs, {init.inputs[0]: start_key})
        if run := interpreted((seed.parameters, init.parameters, seed.inputs), (key, state)):
            return _ready(run)
    return compiler.submit(
        partial(_start, seed, init, layout),
        examples((seed.parameters, init.parameters)),
        examples(seed.inputs[0]),
        examples(seed.inputs[1], layout.axes),
        axes=((None, None, 0), 0),
    )


def _compile_enter(loop: Loop, prepare: Code, compiler: Compiler) -> Compiled:
    step = loop.stages.code
    if loop.layout.has_few_chains and not prepare.effects:
        pairs = zip(jax.tree.leaves(step.inputs[1]), jax.tree.leaves(prepare.outputs), strict=True)
        invariants = graph.replace(loop.stages.invariant_nodes, dict(pairs))
        inputs = prepare.parameters, step.parameters, prepare.inputs
        if run := interpreted(inputs, (prepare.outputs, invariants)):
            return _ready(run)
    return compiler.submit(
        partial(_enter, loop, prepare),
        examples(prepare.parameters),
        examples(step.parameters),
        examples(prepare.inputs[0], loop.layout.axes),
        axes=((None, None, 0), 0),
    )


def _ready(function: Callable[..., Any]) -> Compiled:
    future: Compiled = Future()
    future.set_result(function)
    return future


def _compile_phase(
    phase: Phase, keep: Code | None, thinning: int, layout: Layout, compiler: Compiler
) -> PhaseKernels:
    step, prepare = phase.step.code, phase.prepare.code
    loop = Loop(step, keep, thinning, layout)
    recording, axes = loop.recording, layout.axes
    data, keep_data = examples(step.parameters), examples(keep.parameters) if keep else []
    key, state = examples(step.inputs, axes)
    records = examples(recording.records, (loop.rows, *axes)) if recording else []
    invariants = examples(loop.stages.invariant_nodes, axes)

    span = [_INTEGER] * 3
    advance = compiler.submit(
        loop.advance,
        (data, keep_data),
        invariants,
        key,
        state,
        records,
        *span,
        axes=((None, 0, 0, 0, 1, None, None, None), (0, 1, 0)),
        donate=[4],
        is_hot=bool(keep),
    )
    enter = finish = None
    if invariants or prepare.effects or prepare.outputs != prepare.inputs[0]:
        enter = _compile_enter(loop, prepare, compiler)
    if recording and recording.finished:
        buffers = examples(recording.finished, (loop.rows, *axes))
        finish = compiler.submit(
            partial(recording.finish, layout.each),
            *(keep_data, state, records, buffers, _INTEGER, _INTEGER),
            axes=((None, 0, 1, 1, None, None), 1),
            donate=[3],
        )
    return PhaseKernels(loop, enter, advance, finish)


def _start(seed: Code, init: Code, layout: Layout, data: Any, key: Any, numbers: jax.Array) -> Any:
    def one_chain(number: jax.Array) -> Any:
        chain_key, start_key = Program(seed, data[0])(key, number)
        return chain_key, Program(init, data[1])(start_key)

    return layout.each(one_chain)(numbers)


def _enter(loop: Loop, prepare: Code, prepare_data: Any, data: Any, state: Any) -> Any:
    return loop.enter(Program(prepare, prepare_data), data, state)
