"""How many chains an accelerator can advance at once."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax

from gibbs_jax.engine import graph
from gibbs_jax.engine.program import Program
from gibbs_jax.engine.staging import working_bytes
from gibbs_jax.engine.state import nbytes
from gibbs_jax.engine.tracing import Chain

_USABLE = 0.7  # The rest is for fragments, for the compiler's trials and for the user's arrays.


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
        programs = jax.tree.leaves(self._chain, lambda part: isinstance(part, Program))
        largest = max(working_bytes(_own_nodes(program)) for program in programs)
        return self._even(self._room // max(largest, 1))

    def corrected(self, lanes: int, compiled: Iterable[Any]) -> int:
        """`lanes` if the programs compiled for so many chains fit, or else a smaller number."""
        needed = max(map(_bytes_needed, compiled))
        if needed <= self._room:
            return lanes
        if lanes == 1:
            raise self._error(self._held + needed)
        return self._even(min(lanes // 2, int(0.9 * lanes * self._room / needed)))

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
