"""How chains are laid out: one at a time or vectorised in groups that fit a device's memory."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from gibbs_jax.engine import graph
from gibbs_jax.engine.accelerator import on_platform
from gibbs_jax.engine.devices import mesh_of, spec
from gibbs_jax.engine.graph import CALLBACKS
from gibbs_jax.engine.program import Code, Program
from gibbs_jax.engine.staging import MAX_BLOCK, MIN_BLOCK, Stages, power_of_two, working_bytes
from gibbs_jax.engine.state import nbytes
from gibbs_jax.engine.tracing import Chain

# Bytes for a block of noise (on a CPU, within the L2 cache), and for the buffers of draws.
_CPU_BYTES = 2**19, 2**22
_ACCELERATOR_BYTES = 2**26, 2**28

_MANY_CHAINS, _MAX_GROUP = 64, 64
_SMALL_BYTES, _LARGE_BYTES = 2**11, 2**21
LAPACK = frozenset({"cholesky", "triangular_solve", "lu", "eigh", "qr", "geqrf", "svd"})
# Under vmap, every chain pays for each branch and waits for the slowest loop. A large group repays
# the wait in a slice or rejection loop, but not in loops within loops.
_BAD_IN_GROUPS = LAPACK | CALLBACKS | {"cond"}
_LOOPS_FROM = 32  # chains in a group
_USABLE = 0.7  # The rest is for fragments, for the compiler's trials and for the user's arrays.


class Layout(NamedTuple):
    """Chains run in groups, which have `per_device` chains on each device of `mesh`.

    Without a mesh, groups go to the CPU's threads, and a group of one has no chain axis.
    """

    platform: str
    per_device: int
    one_thread: bool
    has_few_chains: bool = False  # What each does only once may then be left uncompiled.
    mesh: Mesh | None = None

    @property
    def group(self) -> int:
        return self.per_device * (self.mesh.size if self.mesh else 1)

    @property
    def block_bytes(self) -> int:
        """The memory for one chain's block of noise."""
        return self._bytes[0] // self.per_device

    @property
    def max_block(self) -> int:
        """A CPU gains nothing from wider noise, and a rejection loop waits for its slowest draw."""
        return max(MIN_BLOCK, MAX_BLOCK // self.per_device) if self.platform == "cpu" else MAX_BLOCK

    @property
    def buffer_bytes(self) -> int:
        """The memory for one chain's buffers of draws."""
        return self._bytes[1] // self.per_device

    @property
    def axes(self) -> tuple[int, ...]:
        return (self.group,) if self.mesh or self.per_device > 1 else ()

    @property
    def _bytes(self) -> tuple[int, int]:
        return _CPU_BYTES if self.platform == "cpu" else _ACCELERATOR_BYTES

    def each(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function` applied to each chain that one device has of a group."""
        function = on_platform(self.platform, function)
        if self.per_device > 1:
            return jax.vmap(function)

        def only_chain(*arguments: Any) -> Any:  # Without vmap, a branch not taken costs nothing.
            results = function(*jax.tree.map(lambda leaf: leaf[0], arguments))
            return jax.tree.map(lambda leaf: jnp.expand_dims(leaf, 0), results)

        return only_chain if self.mesh else function

    def sharding(self, axis: int | None) -> NamedSharding | None:
        """Where an array goes that has a group's chains along `axis`, or is shared by them."""
        return NamedSharding(self.mesh, spec(axis)) if self.mesh else None

    def put(self, arrays: Any, axis: int | None = None) -> Any:
        return jax.device_put(arrays, self.sharding(axis))

    def integers(self, *numbers: int) -> list[Any]:
        scalars = [*map(np.int32, numbers)]
        return self.put(scalars) if self.mesh else scalars

    def chain_numbers(self, first: int, num_chains: int) -> np.ndarray:
        """The numbers of a group's chains. The last group is filled up with repeats."""
        numbers = np.minimum(np.arange(first, first + self.group, dtype=np.int32), num_chains - 1)
        return numbers.reshape(self.axes)


def group_size(platform: str, num_chains: int) -> int:
    """The chains in a group, if the sweep suits vmap. It ignores the cores, so draws do too."""
    if platform != "cpu":
        return num_chains
    return 1 if num_chains < _MANY_CHAINS else power_of_two(num_chains // 8, 1, _MAX_GROUP)


def choose_layout(
    chain: Chain, platform: str, devices: Sequence[jax.Device], group: int, has_spare_cores: bool
) -> Layout:
    """On a CPU, small simple sweeps gain from groups, and large ones from XLA's threads."""
    mesh = mesh_of(devices) if platform != "cpu" or len(devices) > 1 else None
    if platform != "cpu":
        return Layout(platform, group, one_thread=False, mesh=mesh)
    steps = [phase.step.code for phase in (chain.warmup, chain.sampling) if phase]
    is_few = group == 1
    if not is_few:
        others = _work(graph.ancestors([chain.init.code.outputs, chain.keep.code.outputs]))
        suits = all(_suits_groups(step, group) for step in steps)
        if working_bytes(others) > _LARGE_BYTES or not suits:
            group = 1
    is_large = working_bytes(graph.ancestors(steps[-1].outputs)) > _LARGE_BYTES
    return Layout(platform, group, not (has_spare_cores and is_large), is_few and not mesh, mesh)


def _suits_groups(step: Code, per_device: int) -> bool:
    work = _work(Stages(step, _CPU_BYTES[0] // _MAX_GROUP).loop)
    is_small = working_bytes(work) <= _SMALL_BYTES
    is_simple = max(map(graph.while_depth, work), default=0) <= (per_device >= _LOOPS_FROM)
    return is_small and is_simple and not any(graph.contains(node, _BAD_IN_GROUPS) for node in work)


def _work(nodes: list[graph.Node]) -> list[graph.Node]:
    return [node for node in nodes if node.inputs]


def memory_limit(devices: Sequence[jax.Device]) -> int | None:
    """The bytes that JAX may use on the smallest of some devices, if they say."""
    limits = [(device.memory_stats() or {}).get("bytes_limit", 0) for device in devices]
    return min(limits) or None


class Capacity:
    """The memory of one device that holds `chains` chains, and advances some of them at a time."""

    def __init__(self, chain: Chain, chains: int, limit: int) -> None:
        self._chain, self._chains, self._limit = chain, chains, limit
        # Every chain has a state from before the round, one from after it, and its invariants.
        self._held = 3 * chains * nbytes(chain.sampling.step.code.inputs)
        self._room = int(_USABLE * limit) - self._held
        if self._room <= 0:
            raise self._error(self._held)

    def guess(self) -> int:
        """The chains in a group, judged by the largest array that each would have for itself."""
        largest = max(working_bytes(_own_nodes(program)) for program in self._chain.programs)
        return self._even(self._room // max(largest, 1))

    def corrected(self, per_device: int, compiled: Iterable[Any]) -> int:
        """`per_device` if the programs for so many chains fit, or else a smaller number."""
        needed = max(map(_bytes_needed, compiled))
        if needed <= self._room:
            return per_device
        if per_device == 1:
            raise self._error(self._held + needed)
        return self._even(min(per_device // 2, int(0.9 * per_device * self._room / needed)))

    def _even(self, most: int) -> int:
        groups = -(-self._chains // max(most, 1))
        return -(-self._chains // groups)

    def _error(self, needed: int) -> MemoryError:
        return MemoryError(
            f"{self._chains:,} chains need {needed / 1e9:,.2f} GB on each device, which has "
            f"{_USABLE * self._limit / 1e9:,.2f} GB to spare. Run fewer chains, use more devices, "
            "or pass devices=jax.devices('cpu')."
        )


def _own_nodes(program: Program) -> list[graph.Node]:
    inputs = set(jax.tree.leaves(program.code.inputs))
    return [n for n in graph.ancestors(program.code.outputs) if not inputs.isdisjoint(n.variables)]


def _bytes_needed(compiled: Any) -> int:
    if (use := compiled.memory_analysis()) is None:
        return 0
    inputs = use.argument_size_in_bytes - use.alias_size_in_bytes
    return inputs + use.output_size_in_bytes + use.temp_size_in_bytes
