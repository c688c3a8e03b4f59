"""How chains are laid out: one at a time or vectorised in groups, on threads or devices."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from gibbs_jax.engine import graph
from gibbs_jax.engine.accelerator import on_platform
from gibbs_jax.engine.devices import mesh_of, spec
from gibbs_jax.engine.graph import CALLBACKS
from gibbs_jax.engine.program import Code
from gibbs_jax.engine.staging import (
    MAX_BLOCK,
    MIN_BLOCK,
    Stages,
    power_of_two,
    working_bytes,
)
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
_LOOPS_FROM = 32  # lanes


class Layout(NamedTuple):
    """Chains run in groups, with `lanes` of a group on each device of `mesh`.

    Without a mesh, groups go to the CPU's threads, and a group of one has no chain axis.
    """

    platform: str
    lanes: int
    one_thread: bool
    has_few_chains: bool = False  # What each does only once may then be left uncompiled.
    mesh: Mesh | None = None

    @property
    def group(self) -> int:
        return self.lanes * (self.mesh.size if self.mesh else 1)

    @property
    def block_bytes(self) -> int:
        """The memory for one chain's block of noise."""
        return self._bytes[0] // self.lanes

    @property
    def max_block(self) -> int:
        """A CPU gains nothing from wider noise, and a rejection loop waits for its slowest draw."""
        return max(MIN_BLOCK, MAX_BLOCK // self.lanes) if self.platform == "cpu" else MAX_BLOCK

    @property
    def buffer_bytes(self) -> int:
        """The memory for one chain's buffers of draws."""
        return self._bytes[1] // self.lanes

    @property
    def axes(self) -> tuple[int, ...]:
        return (self.group,) if self.mesh or self.lanes > 1 else ()

    @property
    def _bytes(self) -> tuple[int, int]:
        return _CPU_BYTES if self.platform == "cpu" else _ACCELERATOR_BYTES

    def each(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function` applied to each chain that one device has of a group."""
        function = on_platform(self.platform, function)
        if self.lanes > 1:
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
    """The lanes for a sweep that suits vmap. It ignores the cores, so that draws do too."""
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


def _suits_groups(step: Code, lanes: int) -> bool:
    work = _work(Stages(step, _CPU_BYTES[0] // _MAX_GROUP).loop)
    is_small = working_bytes(work) <= _SMALL_BYTES
    is_simple = max(map(graph.while_depth, work), default=0) <= (lanes >= _LOOPS_FROM)
    return is_small and is_simple and not any(graph.contains(node, _BAD_IN_GROUPS) for node in work)


def _work(nodes: list[graph.Node]) -> list[graph.Node]:
    return [node for node in nodes if node.inputs]
