"""Running a batch in parts that fit in memory, and summarising each."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from gibbs_jax.batch.members import Members
from gibbs_jax.batch.preparing import for_each_member
from gibbs_jax.batch.programs import Template
from gibbs_jax.batch.result import STATISTICS, Batch, has_mixed, summarized
from gibbs_jax.diagnostics.convergence import rhat_limit
from gibbs_jax.driver.processes import Team
from gibbs_jax.driver.programs import moving_sites, step_stats
from gibbs_jax.driver.session import runner_for
from gibbs_jax.driver.threads import Pool
from gibbs_jax.engine.compiling import default_platform
from gibbs_jax.engine.state import is_float, nbytes
from gibbs_jax.engine.step import counts, doubts
from gibbs_jax.engine.tracing import MAX_ITERATIONS
from gibbs_jax.host import available_memory
from gibbs_jax.labels import Labels

# The memory of the members that run together. An accelerator needs many chains to be busy.
_CPU_BYTES, _ACCELERATOR_BYTES = 2**27, 2**32
_CPU_CHAINS = 1024  # Enough to fill its groups, and few enough for Ctrl-C to lose little.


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
        keeps_draws: bool,
        devices: Sequence[jax.Device] | None,
        team: Team,
        pool: Pool,
    ) -> None:
        self._key, self._template, self._members, self._lengths = key, template, members, lengths
        self._keeps_draws, self._devices, self._pool = keeps_draws, devices, pool
        self._sites = template.keep.code.outputs
        self._size, self.done = team.decide(self._part_size()), 0

        count = members.size
        shape = (count if keeps_draws else self._size, lengths.chains, lengths.samples)
        self._draws = {k: np.empty((*shape, *x.shape), x.dtype) for k, x in self._sites.items()}
        self._statistics = {
            site: {name: np.empty((count, *node.shape)) for name in STATISTICS}
            for site, node in self._sites.items()
        }
        self._stats: dict[str, np.ndarray] = {}
        self._failed = np.zeros(count, bool)
        self._moving: list[str] = []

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
                self._moving, pace = moving_sites(chain), runner.pace
            self._record(part, draws, last)
            self.done = part.stop

    def result(self, labels: Labels) -> Batch:
        def complete(tree: Any) -> Any:
            return {
                k: complete(x) if isinstance(x, dict) else x[: self.done] for k, x in tree.items()
            }

        statistics, stats = complete(self._statistics), complete(self._stats)
        failed = self._failed[: self.done]
        judged = [site for site in self._moving if site not in labels.hidden]
        elements = self.done * sum(self._sites[site].size for site in judged)
        converged, limit = ~failed, rhat_limit(self._lengths.chains, max(elements, 1))
        for site in judged:
            converged &= has_mixed(statistics[site], self._sites[site].dtype, limit)
        for name in self._doubted:
            converged &= stats[name].reshape(self.done, -1).sum(axis=1) == 0
        draws = complete(self._draws) if self._keeps_draws else {}
        interrupted = self.done < self._members.size
        return Batch(statistics, draws, stats, converged, failed, labels, interrupted)

    def _record(self, part: slice, draws: dict[str, np.ndarray], last: Any) -> None:
        template, by_member = self._template, (self._size, self._lengths.chains)
        failed = self._failed[part] = last["_broken"].reshape(by_member).any(axis=1)
        inner = template.state["_chain"]
        figures = step_stats(template.sampler.sweep, inner, last["_chain"], len(last["_broken"]))
        self._doubted = list(doubts(figures))
        for name, x in counts(figures).items():
            table = np.empty((self._members.size, by_member[1], *x.shape[1:]), x.dtype)
            self._stats.setdefault(name, table)[part] = x.reshape(*by_member, *x.shape[1:])

        for site, values in draws.items():
            if is_float(values):
                values[failed] = np.nan
            for name, x in summarized(values).items():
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
