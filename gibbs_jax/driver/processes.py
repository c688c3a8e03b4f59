"""Keeping the processes of `jax.distributed` in step.

Each process runs its own chains on its own devices, so no compiled loop waits for another process.
They meet only to exchange messages. Every exchange has the same form, so a process that fails can
say so in whichever one the others are waiting at.
"""

from __future__ import annotations

import io
import json
import threading
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, NamedTuple

import jax
import numpy as np

from gibbs_jax.driver.outlines import agree, sketch
from gibbs_jax.driver.phase import Sink
from gibbs_jax.engine.devices import checked_devices
from gibbs_jax.engine.graph import Node
from gibbs_jax.engine.state import nbytes
from gibbs_jax.engine.tracing import Chain
from gibbs_jax.host import held_interrupt

# Messages travel in pieces whose sizes are powers of two, since each size is compiled.
_SMALLEST_PIECE, _LARGEST_PIECE = 2**12, 2**24
_FAILED = "an error"
_current: ContextVar[Team | None] = ContextVar("team", default=None)
_ROUND_BYTES = 2**27  # of draws from all processes
# Other processors may round the work on the data in another way.
_SAME_DATA = 1e-6


class OtherProcessError(RuntimeError):
    """Another process of the same run has failed, or has gone another way."""


class Message(NamedTuple):
    note: Any
    arrays: list[np.ndarray]


class Team:
    """The processes that own some devices. With several, all must make the same exchanges."""

    def __init__(self, devices: Sequence[jax.Device] = ()) -> None:
        owners = Counter(device.process_index for device in devices)
        self._devices = [owners[process] for process in sorted(owners)] or [1]
        self.size = len(self._devices)
        self.rank = jax.process_index() if self.size > 1 else 0
        self.interrupt, self._is_over = threading.Event(), False
        if self.size > 1 and self.size != jax.process_count():
            raise ValueError(
                f"`devices` belong to {self.size} of the {jax.process_count()} processes. "
                "Give devices of every process, as jax.devices() does, or of this one alone."
            )
        if self.size == 1 and owners and jax.process_index() not in owners:
            raise ValueError(
                "All of `devices` belong to another process. Use jax.devices() to share a run "
                "among the processes, or jax.local_devices() to make one here."
            )

    @property
    def leads(self) -> bool:
        """True on exactly one process: the one to write files."""
        return self.rank == 0

    def shares(self, num_chains: int) -> list[range]:
        """Each process's chains, about in proportion to its devices."""
        if num_chains < self.size:
            raise ValueError(
                f"{self.size} processes need at least as many chains, but num_chains is "
                f"{num_chains}. Run more chains, or pass this process's devices alone."
            )
        ends = np.cumsum([0, *self._devices]) * (num_chains - self.size) // sum(self._devices)
        ends += np.arange(self.size + 1)
        return [range(ends[rank], ends[rank + 1]) for rank in range(self.size)]

    def decide(self, value: Any) -> Any:
        """The leading process's `value`, which JSON must be able to hold, on every process."""
        return self.exchange("a decision", value)[0].note

    def exchange(
        self, topic: str, note: Any = None, arrays: Sequence[np.ndarray] = ()
    ) -> list[Message]:
        """Every process's note and arrays, in order. `topic` says what the meeting is about."""
        if self.size == 1:
            return [Message(note, list(arrays))]
        if self._is_over:
            raise OtherProcessError("The processes of this run have already stopped on an error.")
        self._is_over = True  # Until this exchange is known to have ended well everywhere.
        received = [*map(_decoded, _gathered(_encoded(topic, note, arrays)))]
        for rank, (theirs, message) in enumerate(received):
            if theirs == _FAILED:
                raise OtherProcessError(f"Process {rank} failed with {message.note}")
        for rank, (theirs, _) in enumerate(received):
            if theirs != topic:
                raise OtherProcessError(
                    f"Process {self.rank} waits for {topic}, but process {rank} for {theirs}. "
                    "Every process must make the same calls with the same arguments."
                )
        self._is_over = False
        return [message for _, message in received]


@contextmanager
def in_step(devices: Any) -> Iterator[Team]:
    """The team of `devices`. An error inside, on any process, becomes an error on all of them."""
    team = Team(() if devices is None else checked_devices(devices))
    if team.size == 1:
        yield team
        return
    if (outer := _current.get()) is not None:
        yield outer
        return
    token = _current.set(team)
    try:
        with held_interrupt(once=True) as team.interrupt:  # All must stop after the same round.
            yield team
    except BaseException as error:
        with suppress(Exception):  # This process's own error is the one to show here.
            team.exchange(_FAILED, f"{type(error).__name__}: {error}")
        raise
    else:
        team.exchange("the end of the run")
    finally:
        _current.reset(token)


def _encoded(topic: str, note: Any, arrays: Sequence[np.ndarray]) -> bytes:
    stream = io.BytesIO()
    stream.write(json.dumps([topic, note, len(arrays)]).encode() + b"\n")
    for array in arrays:
        np.save(stream, array, allow_pickle=False)
    return stream.getvalue()


def _decoded(data: bytes) -> tuple[str, Message]:
    stream = io.BytesIO(data)
    topic, note, count = json.loads(stream.readline())
    return topic, Message(note, [np.load(stream, allow_pickle=False) for _ in range(count)])


def _gathered(data: bytes) -> list[bytes]:
    """Every process's bytes. The first piece has a fixed size, and begins with their number."""
    from jax.experimental.multihost_utils import process_allgather

    own = np.frombuffer(len(data).to_bytes(8, "little") + data, np.uint8)

    def piece(start: int, size: int) -> np.ndarray:
        part = own[start : start + size]
        return process_allgather(np.pad(part, (0, size - len(part))))

    pieces, done = [piece(0, _SMALLEST_PIECE)], _SMALLEST_PIECE
    ends = [8 + int.from_bytes(row[:8].tobytes(), "little") for row in pieces[0]]
    while (left := max(ends) - done) > 0:
        size = min(max(1 << (left - 1).bit_length(), _SMALLEST_PIECE), _LARGEST_PIECE)
        pieces.append(piece(done, size))
        done += size
    rows = np.concatenate(pieces, axis=1)
    return [row[8:end].tobytes() for row, end in zip(rows, ends, strict=True)]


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
    own = np.array([sketch(x, _SAME_DATA) for x in chain.sampling.step.data]).reshape(-1, 4)
    own[:, 3] += _SAME_DATA**2  # An array may hold nothing but rounding errors.
    first, *others = (message.arrays[0] for message in team.exchange("the data", None, [own]))
    for rank, other in enumerate(others, 1):
        if not agree(first, other):
            raise ValueError(
                f"Processes 0 and {rank} have different models or data. Give every process all "
                "of the data: they share out the chains, not the rows."
            )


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
