"""What the processes of one run tell each other: that their work is the same, and their draws."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from gibbs_jax.driver.phase import Sink
from gibbs_jax.driver.processes import Team
from gibbs_jax.engine.graph import Node
from gibbs_jax.engine.state import nbytes, without_keys
from gibbs_jax.engine.tracing import Chain

_ROUND_BYTES = 2**27  # of draws from all processes
# Other processors may round the work on the data in another way.
_SAME_DATA = 1e-6


def check_same(team: Team, **values: Any) -> None:
    """Refuse to go on unless every process has the same whole numbers or text under each name."""
    notes = [message.note for message in team.exchange("the settings", values)]
    for name in values:
        for rank, note in enumerate(notes):
            if note.get(name) != notes[0].get(name):
                raise ValueError(
                    f"Processes 0 and {rank} differ in {name.replace('_', ' ')}: "
                    f"{notes[0].get(name)} and {note.get(name)}. Make the same call on every one."
                )


def check_same_data(team: Team, chain: Chain) -> None:
    """Chains of different posteriors must not end up in one fit."""
    if team.size == 1:
        return
    arrays = jax.tree.leaves(without_keys(chain.sampling.step.data))
    sums = np.array([_sum_of_squares(np.asarray(array)) for array in arrays])
    first, *others = (message.arrays[0] for message in team.exchange("the data", None, [sums]))
    for rank, other in enumerate(others, 1):
        if other.shape != first.shape or not np.allclose(other, first, _SAME_DATA, _SAME_DATA**2):
            raise ValueError(
                f"Processes 0 and {rank} have different models or data. Give every process all "
                "of the data: they share out the chains, not the rows."
            )


def _sum_of_squares(array: np.ndarray) -> float:
    with np.errstate(over="ignore"):
        return float(np.square(array[np.isfinite(array)], dtype=np.float64).sum())


class Outbox:
    """One site's draws from this process's chains in one round. It is a `Sink` for them."""

    def __init__(self, site: Node, chains: range) -> None:
        self._site, self._chains = site, chains
        self.open(range(0))

    def open(self, rows: range) -> None:
        self._rows = rows
        self.block = np.empty((len(self._chains), len(rows), *self._site.shape), self._site.dtype)

    def __len__(self) -> int:
        return self._chains.stop

    def __setitem__(self, place: tuple[slice, slice], block: np.ndarray, /) -> None:
        chain, row = place[0].start - self._chains.start, place[1].start - self._rows.start
        self.block[chain : chain + len(block), row : row + block.shape[1]] = block


class SharedDraws:
    """Fills every process's `sinks` with the draws of all chains, a round at a time."""

    def __init__(
        self, team: Team, shares: list[range], sites: Mapping[str, Node], sinks: Mapping[str, Sink]
    ) -> None:
        self._team, self._shares, self._sinks, self._rows = team, shares, sinks, range(0)
        self.outboxes = {name: Outbox(site, shares[team.rank]) for name, site in sites.items()}
        self.max_rows = max(1, _ROUND_BYTES // max(shares[-1].stop * nbytes([*sites.values()]), 1))

    def open(self, rows: range) -> None:
        self._rows = rows
        for outbox in self.outboxes.values():
            outbox.open(rows)

    def deliver(self) -> None:
        if not self._rows:
            return
        blocks = [outbox.block for outbox in self.outboxes.values()]
        messages = self._team.exchange("the draws", None, blocks)
        for share, message in zip(self._shares, messages, strict=True):
            place = slice(share.start, share.stop), slice(self._rows.start, self._rows.stop)
            for name, block in zip(self.outboxes, message.arrays, strict=True):
                self._sinks[name][place] = block
