"""Running a batch in parts that fit in memory, and the summaries of each member that result."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from gibbs_jax.batch.members import Members
from gibbs_jax.batch.programs import Template, for_each_member
from gibbs_jax.diagnostics.elements import element_names, over_blocks, standardized
from gibbs_jax.diagnostics.mixing import Mixing, quantile
from gibbs_jax.diagnostics.summary import QUANTILES
from gibbs_jax.driver.compiler import Pool
from gibbs_jax.driver.processes import Team
from gibbs_jax.driver.programs import step_stats
from gibbs_jax.driver.runner import runner_for
from gibbs_jax.driver.verdict import Judge
from gibbs_jax.engine.devices import default_platform
from gibbs_jax.engine.state import is_float, nbytes
from gibbs_jax.engine.step import counts, doubts
from gibbs_jax.engine.tracing import MAX_ITERATIONS
from gibbs_jax.host import available_memory
from gibbs_jax.labels import Labels

if TYPE_CHECKING:
    import pandas

STATISTICS = ("mean", "sd", *QUANTILES, "ess_bulk", "rhat")
Statistics = dict[str, np.ndarray]
# The memory of the members that run together. An accelerator needs many chains to be busy.
_CPU_BYTES, _ACCELERATOR_BYTES = 2**27, 2**32
_CPU_CHAINS = 1024  # Enough to fill its groups, and few enough for Ctrl-C to lose little.


@dataclass(frozen=True, eq=False, repr=False)
class Batch:
    """Every member's posterior. `batch["mu"]["mean"]` is shaped (member, ...).

    Attributes:
        statistics: For each site, its mean, sd, quantiles, bulk ESS and R-hat.
        draws: For each site, an array shaped (member, chain, draw, ...), if they were kept.
        stats: What the steps report, such as acceptance rates, shaped (member, chain).
        converged: Whether `sample` would give no `ConvergenceWarning` for each member's chains.
        failed: Whether a member found no start or turned NaN. Its figures are then NaN.
        interrupted: Whether Ctrl-C left out the later members.
    """

    statistics: dict[str, Statistics]
    draws: dict[str, np.ndarray]
    stats: dict[str, np.ndarray]
    converged: np.ndarray
    failed: np.ndarray
    labels: Labels
    interrupted: bool = False

    def __len__(self) -> int:
        return len(self.converged)

    def __getitem__(self, site: str) -> Statistics:
        if site not in self.statistics:
            raise KeyError(f"No site {site!r} was kept. The sites: {', '.join(self.statistics)}.")
        return self.statistics[site]

    def to_frame(self) -> "pandas.DataFrame":
        """A pandas data frame with a row for each element of each member."""
        import pandas

        sites = {site: x for site, x in self.statistics.items() if site not in self.labels.hidden}
        names = [
            name
            for site, own in sites.items()
            for name in element_names(site, own["mean"].shape[1:], self.labels)
        ]
        columns = {
            name: np.hstack([own[name].reshape(len(self), -1) for own in sites.values()]).ravel()
            for name in STATISTICS
        }
        columns["converged"] = np.repeat(self.converged, len(names))
        index = pandas.MultiIndex.from_product([range(len(self)), names])
        return pandas.DataFrame(columns, index.set_names(["member", "variable"]))

    def __repr__(self) -> str:
        sites = ", ".join(
            f"{site}{list(own['mean'].shape[1:]) or ''}" for site, own in self.statistics.items()
        )
        return f"Batch({len(self):,} members, {self.converged.sum():,} converged: {sites})"


def _summarized(draws: np.ndarray) -> Statistics:
    """The statistics of draws shaped (member, chain, draw, ...), each shaped (member, ...)."""
    table = over_blocks(_of_block, np.moveaxis(draws, 0, 2))
    shape = (len(STATISTICS), len(draws), *draws.shape[3:])
    return dict(zip(STATISTICS, table.reshape(shape), strict=True))


def _of_block(series: np.ndarray) -> np.ndarray:
    mixing, (unit, scale) = Mixing(series), standardized(series)
    quantiles = (quantile(mixing.ordered, p) for p in QUANTILES.values())
    sd = scale * unit.std(axis=(1, 2), ddof=1)
    return np.array([series.mean(axis=(1, 2)), sd, *quantiles, mixing.ess_bulk(), mixing.rhat()])


@dataclass(frozen=True)
class Lengths:
    warmup: int
    samples: int
    chains: int
    thinning: int

    @property
    def sweeps(self) -> int:
        return self.warmup + self.samples * self.thinning


class Job:
    """Runs the members in parts of one size, so that all parts share their compiled programs."""

    def __init__(
        self,
        key: Any,
        template: Template,
        members: Members,
        lengths: Lengths,
        judge: Judge,
        keeps_draws: bool,
        devices: Sequence[jax.Device] | None,
        team: Team,
        pool: Pool,
    ) -> None:
        self._key, self._template, self._members, self._lengths = key, template, members, lengths
        self._keeps_draws, self._devices, self._pool = keeps_draws, devices, pool
        self._judge, self._sites = judge, template.keep.code.outputs
        self._size, self.done = team.decide(self._part_size()), 0

        count = members.size
        shape = (count if keeps_draws else self._size, lengths.chains, lengths.samples)
        self._draws = {k: np.empty((*shape, *x.shape), x.dtype) for k, x in self._sites.items()}
        self._statistics = {
            site: {name: np.empty((count, *node.shape)) for name in STATISTICS}
            for site, node in self._sites.items()
        }
        self._stats: dict[str, np.ndarray] = {}
        self._failed, self._converged = np.zeros((2, count), bool)
        self.doubts: set[str] = set()  # The steps' own messages, about any member.

    def run(self) -> Iterator[int]:
        """Yields the number of members' worth of work that each round has done."""
        shown = 0
        for work in self._rounds():
            yield work - shown
            shown = work

    def _rounds(self) -> Iterator[int]:
        template, lengths, count = self._template, self._lengths, self._members.size
        prepare = for_each_member(template.member, template.fixed, self._pool)
        pace = 1
        while self.done < count:
            first = min(self.done, count - self._size)  # The last part may repeat a few members.
            part = slice(first, first + self._size)
            fixed = prepare(self._members.at(part))
            chain = template.chain(self._key, first, fixed, lengths.chains, lengths.warmup > 0)
            draws = {k: x[part] if self._keeps_draws else x for k, x in self._draws.items()}
            total, new = self._size * lengths.chains, part.stop - self.done
            with runner_for(chain, total, lengths.thinning, self._devices) as runner:
                runner.start(self._key)
                runner.pace = pace
                sinks = {site: x.reshape(total, *x.shape[2:]) for site, x in draws.items()}
                for _ in itertools.chain(
                    runner.warm_up(lengths.warmup),
                    runner.sample(lengths.samples * lengths.thinning, sinks),
                ):
                    yield self.done + new * runner.position.iteration // lengths.sweeps
                last = runner.stacked(lambda group: {**group.state, "_member": []})
                pace = runner.pace
            self._record(part, draws, last)
            self.done = part.stop

    def result(self) -> Batch:
        def complete(tree: Any) -> Any:
            return {
                k: complete(x) if isinstance(x, dict) else x[: self.done] for k, x in tree.items()
            }

        statistics, stats = complete(self._statistics), complete(self._stats)
        draws = complete(self._draws) if self._keeps_draws else {}
        verdicts = self._converged[: self.done], self._failed[: self.done]
        return Batch(
            statistics, draws, stats, *verdicts, self._judge.labels, self.done < self._members.size
        )

    def _record(self, part: slice, draws: dict[str, np.ndarray], last: Any) -> None:
        template, by_member = self._template, (self._size, self._lengths.chains)
        failed = self._failed[part] = last["_broken"].reshape(by_member).any(axis=1)
        inner = template.state["_chain"]
        figures = step_stats(template.sampler.sweep, inner, last["_chain"], len(last["_broken"]))
        self._converged[part] = self._judge.passes(draws, figures) & ~failed
        for doubt in doubts(figures).values():
            self.doubts |= {doubt.message} if doubt.message and doubt.count.any() else set()
        for name, x in counts(figures).items():
            table = np.empty((self._members.size, by_member[1], *x.shape[1:]), x.dtype)
            self._stats.setdefault(name, table)[part] = x.reshape(*by_member, *x.shape[1:])

        for site, values in draws.items():
            if is_float(values):
                values[failed] = np.nan
            for name, x in _summarized(values).items():
                x[failed] = np.nan
                self._statistics[site][name][part] = x

    def _part_size(self) -> int:
        """The members to run together, or an error if the result cannot fit in memory."""
        count, lengths, free = self._members.size, self._lengths, available_memory()
        sites = list(self._sites.values())
        drawn = lengths.chains * lengths.samples * nbytes(sites)
        # A round holds the old states and the new, and the start holds what is fixed twice.
        held = 3 * lengths.chains * nbytes(self._template.state) + 2 * nbytes(self._template.fixed)
        kept = drawn * self._keeps_draws + 8 * len(STATISTICS) * sum(x.size for x in sites)
        if (needed := count * kept + drawn + held) > free:
            raise MemoryError(
                f"{count:,} members need {needed / 1e9:,.1f} GB of memory, but {free / 1e9:,.1f} "
                "GB are free. Name fewer sites in `keep`, lower num_samples and raise `thinning`"
                f"{', or pass draws=False' if self._keeps_draws else ''}."
            )
        on_cpu = default_platform() == "cpu"
        budget = _CPU_BYTES if on_cpu else _ACCELERATOR_BYTES
        most = min(budget, (free - count * kept) // 2) // (drawn + held)
        most = max(1, min(most, (_CPU_CHAINS if on_cpu else MAX_ITERATIONS) // lengths.chains))
        return -(-count // -(-count // most))
