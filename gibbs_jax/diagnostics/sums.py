"""The sums that running summaries are made from.

A chain keeps sums of its distances from its own first draw, so that an offset cancels before
anything is squared. It keeps one sum for each of a few batches of draws, and when the batches run
out, neighbours merge. Draws are added one by one in order, so the sums are the same to the last
bit however a run is cut up.
"""

from typing import NamedTuple

import numpy as np

from gibbs_jax.diagnostics.elements import BLOCK_VALUES

# Over all chains. More would make a standard error less noisy, but more biased in a slow chain.
ENOUGH_BATCHES = 32
_WIDE = 32  # values in a row, from which NumPy adds rows quickly


class Sums(NamedTuple):
    """One site's sums. `first` is in the site's dtype and the others are float64.

    Attributes:
        first: Each chain's first draw, shaped (chain, ...).
        batches: The sum of `draw - first` over each batch, shaped (chain, batch, ...).
        squares: The sum of `(draw - first)**2`, shaped (chain, ...).
    """

    first: np.ndarray
    batches: np.ndarray
    squares: np.ndarray

    @classmethod
    def empty(cls, chains: int, shape: tuple[int, ...], dtype: np.dtype) -> "Sums":
        whole = (chains, *shape)
        return cls(np.zeros(whole, dtype), np.zeros((chains, 0, *shape)), np.zeros(whole))


def most_batches(chains: int) -> int:
    """In a chain. More than half are in use. The rule is part of the file format."""
    return 2 * max(4, -(-ENOUGH_BATCHES // chains))


def batch_length(draws: int, chains: int) -> int:
    """The least power of two with which the batches hold this many draws a chain."""
    return 1 << (max(draws - 1, 0) // most_batches(chains)).bit_length()


class _Part(NamedTuple):
    """The sums of some neighbouring chains after `draws` draws. It is never changed."""

    draws: int
    first: np.ndarray
    batches: tuple[np.ndarray, ...]
    squares: np.ndarray


class Accumulator:
    """Adds up one site's draws, given as `accumulator[chains, draws] = block`.

    It continues `sums`, which cover `draws` draws. Different chains may come from different
    threads, but a chain must always come with the same neighbours.
    """

    def __init__(self, sums: Sums, draws: int) -> None:
        self._origin, self._draws = sums, draws
        self._latest: dict[int, _Part] = {}
        self._marked: dict[int, _Part] = {}

    def __len__(self) -> int:
        return len(self._origin.first)

    def __setitem__(self, place: tuple[slice, slice], block: np.ndarray) -> None:
        start = place[0].start
        part = self._latest.get(start)
        if part is None:
            first, batches, squares = (x[start : start + len(block)] for x in self._origin)
            part = _Part(self._draws, first, tuple(batches.swapaxes(0, 1)), squares)
        if place[1].start != part.draws:
            raise ValueError(f"Draw {part.draws} is due, but the block starts at {place[1].start}.")
        rows = block.swapaxes(0, 1)
        step = max(1, BLOCK_VALUES // max(rows[0].size, 1))
        with np.errstate(all="ignore"):
            for low in range(0, len(rows), step):
                part = _added(part, rows[low : low + step], len(self))
        self._latest[start] = part

    def mark(self) -> None:
        """Note the sums while all chains are level, to go back to if the next round is cut off."""
        self._marked = dict(self._latest)

    def sums(self, draws: int) -> Sums:
        """The sums after `draws` draws a chain: the latest, or else those at the mark."""
        if draws == self._draws:
            return self._origin
        for found in (dict(self._latest), self._marked):
            parts = [found[start] for start in sorted(found) if found[start].draws == draws]
            if sum(len(part.first) for part in parts) == len(self):
                columns = zip(*(part.batches for part in parts), strict=True)
                batches = np.empty((len(self), len(parts[0].batches), *parts[0].first.shape[1:]))
                for number, column in enumerate(columns):
                    np.concatenate(column, out=batches[:, number])
                first = np.concatenate([part.first for part in parts])
                return Sums(first, batches, np.concatenate([part.squares for part in parts]))
        raise ValueError(f"The chains' sums do not stand at {draws} draws.")


def _added(part: _Part, rows: np.ndarray, chains: int) -> _Part:
    draws, first, batches, squares = part
    first = first if draws else np.array(rows[0])
    while len(rows):
        length = batch_length(draws + 1, chains)
        if length > batch_length(draws, chains):
            batches = tuple(map(np.add, batches[::2], batches[1::2]))
        if draws % length == 0:
            batches = (*batches, np.zeros(first.shape))
        taken = min(len(rows), length - draws % length)
        distances = np.subtract(rows[:taken], first, dtype=float, order="C")
        squares = _in_order(squares, np.square(distances))
        batches = (*batches[:-1], _in_order(batches[-1], distances))
        draws, rows = draws + taken, rows[taken:]
    return _Part(draws, first, batches, squares)


def _in_order(total: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """`total + rows[0] + rows[1] + ...`, from the left. It overwrites `rows`."""
    rows[0] += total
    if len(rows) == 1:
        return rows[0]
    # NumPy sums pairwise along the axis that is fastest in memory, but along no other.
    return rows.sum(axis=0) if total.size >= _WIDE else rows.cumsum(axis=0)[-1].copy()
