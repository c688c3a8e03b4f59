"""Means, variances and convergence diagnostics of draws that are not stored.

A chain keeps sums of its distances from its own first draw, so that an offset cancels before
anything is squared. It keeps one sum for each of a few batches of draws, and when the batches run
out, neighbours merge. Draws are added one by one in order, so the sums are the same to the last
bit however a run is cut up.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from gibbs_jax.diagnostics.elements import BLOCK_VALUES, site_names, unknown_site
from gibbs_jax.diagnostics.mixing import nested_of_moments
from gibbs_jax.diagnostics.summary import (
    MAX_ROWS,
    Statistics,
    as_frame,
    as_tables,
)
from gibbs_jax.diagnostics.tables import Parts, Printed, as_plain_text
from gibbs_jax.labels import Labels

if TYPE_CHECKING:
    import pandas

# Over all chains. More would make a standard error less noisy, but more biased in a slow chain.
ENOUGH_BATCHES = 32
_WIDE = 32  # values in a row, from which NumPy adds rows quickly
_HEADINGS = {"mean": "Mean", "sd": "SD", "mcse": "MCSE", "ess": "ESS", "rhat": "R-hat"}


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

    def halved(self) -> "Sums":
        """With two draws counted as one, to go on at twice the thinning. No statistic changes."""
        return Sums(self.first, self.batches / 2, self.squares / 2)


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


@dataclass(frozen=True, eq=False, repr=False)
class Running(Mapping[str, dict[str, np.ndarray]], Printed):
    """Running summaries by site. `running["z"]["mean"]` is a statistic in the shape of its site.

    The statistics are `mean`, `variance`, `sd`, `mcse` and `ess` (both of the mean, by batch
    means), split `rhat`, and with superchains `nested_rhat`.

    There are no quantiles. `mcse` and `ess` come from about 32 to 64 batches, or from whole chains
    if there are more. `ess` is good to about 25%, and too high when it is under 100. `rhat` is of
    the values and not of their ranks, with each chain split at the batch's end nearest its middle.

    The sums are in float64, on the host, about each chain's first draw. So an offset of 1e8 costs
    no digits, but a spread must lie between about 1e-150 and 1e150. However long the run, they take
    the memory of 18 draws a chain with 4 chains, 10 with 8 or more, and 66 with one; and twice that
    while a fit or a checkpoint is made.
    """

    sums: dict[str, Sums]
    num_samples: int
    superchains: int | None = None
    labels: Labels = field(default_factory=Labels)
    _found: dict[str, dict[str, np.ndarray]] = field(default_factory=dict, init=False)

    __eq__, __hash__ = object.__eq__, object.__hash__

    @property
    def num_chains(self) -> int:
        return len(next(iter(self.sums.values())).first)

    def __iter__(self) -> Iterator[str]:
        return iter(self.sums)

    def __contains__(self, site: object) -> bool:
        return site in self.sums

    def __len__(self) -> int:
        return len(self.sums)

    def __getitem__(self, site: str) -> dict[str, np.ndarray]:
        if site not in self.sums:
            raise KeyError(str(unknown_site(site, self.sums)))
        shape = self.sums[site].first.shape[1:]
        public = (name for name in self.flat(site) if not name.startswith("_"))
        return {name: self.flat(site)[name].reshape(shape)[()] for name in public}

    def to_frame(self) -> "pandas.DataFrame":
        """Every element as a row of a pandas data frame."""
        return as_frame(self._shown(), self.labels)

    def to_text(self, max_rows: int | None = MAX_ROWS) -> str:
        """The printed form. Beyond `max_rows`, large sites show their first and worst elements."""
        return as_plain_text(self._parts(max_rows))

    def flat(self, site: str) -> dict[str, np.ndarray]:
        """A site's statistics along one axis, with those that only the verdict needs."""
        if site not in self._found:
            sums = self.sums[site]
            size = sums.first[0].size
            first, squares = (x.reshape(len(x), size) for x in (sums.first, sums.squares))
            batches = sums.batches.reshape(*sums.batches.shape[:2], size)
            step = max(1, BLOCK_VALUES // (len(first) * most_batches(len(first))))
            with np.errstate(all="ignore"):
                parts = [
                    self._statistics(
                        Sums(*(x[..., i : i + step] for x in (first, batches, squares)))
                    )
                    for i in range(0, max(size, 1), step)
                ]
            self._found[site] = {k: np.concatenate([part[k] for part in parts]) for k in parts[0]}
        return self._found[site]

    def _statistics(self, sums: Sums) -> dict[str, np.ndarray]:
        """Of sums whose last axis is the element."""
        chains, draws, count = len(sums.first), np.float64(self.num_samples), sums.batches.shape[1]
        length = batch_length(self.num_samples, chains)
        lengths = np.minimum(length, draws - length * np.arange(count))[:, None]
        first = sums.first.astype(float) if count else np.full(sums.first.shape, np.nan)
        totals = sums.batches.sum(axis=1)
        means = first - first[0] + totals / draws
        squares = np.maximum(sums.squares - totals**2 / draws, 0)
        centre = means.mean(axis=0)
        total = (squares + draws * (means - centre) ** 2).sum(axis=0)
        variance = total / (chains * draws - 1)

        # Batches are compared with the mean of all chains, so chains that disagree lower the ESS.
        excess = sums.batches + lengths * (first - first[0] - centre)[:, None]
        starts = np.arange(0, count, max(1, chains * count // ENOUGH_BATCHES))
        joined = np.add.reduceat(excess, starts, axis=1) ** 2 / np.add.reduceat(lengths, starts)
        long_run = joined.sum(axis=(0, 1)) / (chains * len(starts) - 1)

        # Each chain is split at the end of the batch that is nearest its middle.
        cut = round(draws / 2 / length)
        halves = slice(cut), slice(cut, None)
        between = sum(
            (excess[:, h].sum(axis=1) ** 2).sum(axis=0) / lengths[h].sum() for h in halves
        )
        within = np.maximum(total - between, 0) / (chains * (draws - 2))
        rhat = np.sqrt(1 + (between / (2 * chains - 1) / within - 1) / (draws / 2))
        found = {
            "mean": first[0] + centre,
            "variance": variance,
            "sd": np.sqrt(variance),
            "mcse": np.sqrt(long_run / (chains * draws)),
            "ess": chains * draws * variance / long_run,
            "rhat": rhat if draws >= 4 else np.full(len(centre), np.nan),
        }
        if self.superchains:
            figures = nested_of_moments(means, squares, self.num_samples, self.superchains)
            found |= {"nested_rhat": figures.rhat, "_ratio": figures.ratio}
        return found

    def _shown(self) -> Statistics:
        return {site: self[site] for site in site_names(self.sums, None, self.labels)}

    def _parts(self, max_rows: int | None = MAX_ROWS) -> Parts:
        title = f"Running summaries of {self.num_chains:,} chains of {self.num_samples:,} draws"
        headings = _HEADINGS | ({"nested_rhat": "Nested R-hat"} if self.superchains else {})
        tables, note = as_tables(self._shown(), self.labels, max_rows, headings)
        return [title, *tables, *note]
