"""`sample_batch`: many data sets or prior settings in one call."""

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from gibbs_jax.batch.guards import check_padding, read_member
from gibbs_jax.batch.members import Members, Over, stacked
from gibbs_jax.batch.preparing import for_each_member
from gibbs_jax.batch.programs import Template
from gibbs_jax.batch.result import STATISTICS, Batch, has_mixed, summarized
from gibbs_jax.derive import DerivedSampler, ModelError, derive
from gibbs_jax.derive.reading.arguments import check_arguments, describe, snapshot
from gibbs_jax.driver.guards import available_memory
from gibbs_jax.driver.layout import available_cores
from gibbs_jax.driver.programs import moving_sites, names_in, step_stats
from gibbs_jax.driver.session import precision, progress_bar, runner_for
from gibbs_jax.engine import Sampler
from gibbs_jax.engine.compiling import default_platform
from gibbs_jax.engine.state import is_float, nbytes
from gibbs_jax.engine.step import Key, Step
from gibbs_jax.engine.tracing import MAX_ITERATIONS, check_counts, check_length, checked_key
from gibbs_jax.fit import ConvergenceWarning
from gibbs_jax.labels import labels_of

# The memory of the members that run together. An accelerator needs many chains to be busy.
_CPU_BYTES, _ACCELERATOR_BYTES = 2**27, 2**32
_CPU_CHAINS = 1024  # Enough to fill its groups, and few enough for Ctrl-C to lose little.
_LONG_WARMUP = 2_000_000  # sweeps over all chains


def sample_batch(
    key: Key | int,
    model: Callable[..., Any],
    data: Mapping[str, Any] | None = None,
    *,
    over: Over,
    mask: str = "mask",
    num_samples: int = 1000,
    num_warmup: int = Sampler.default_warmup,
    num_chains: int = 4,
    thinning: int = 1,
    keep: Sequence[str] | str | None = None,
    draws: bool = False,
    steps: Callable[[dict[str, Any]], Mapping[str, Step]] | None = None,
    init: Mapping[str, Any] | None = None,
    textbook: bool = False,
    dtype: DTypeLike = np.float64,
    devices: Sequence[jax.Device] | None = None,
    progress: bool = True,
) -> Batch:
    """Sample one NumPyro model for many data sets or prior settings, and summarise each.

    The batch runs in parts that fit in memory. Ctrl-C returns the members that are complete.
    Options that are not listed here are those of `sample` and `derive`.

    Args:
        key: A random key, or an integer seed. Member `m` uses `fold_in(key, m)`.
        model: A NumPyro model. It sees the arguments in `over` as traced arrays.
        data: The keyword arguments that all members share.
        over: The arguments that differ, each with a first axis that counts the members; or a list
            with a dict for each member. Arrays may differ in length.
        mask: The model's argument that is told which rows are real, where lengths differ.
        draws: Whether to return the draws as well as their summaries.
        steps: A function from a member's arguments to its hand-written steps by site.
    """
    check_counts(
        num_samples=num_samples, num_warmup=num_warmup, num_chains=num_chains, thinning=thinning
    )
    lengths = _Lengths(*map(int, (num_warmup, num_samples, num_chains, thinning)))
    check_length(lengths.sweeps)
    if steps is not None and not callable(steps):
        raise TypeError(
            "Members have their own data, so `steps` must be a function of those, as in "
            "steps=lambda data: {'mu': Partial(update_mu, data['y'])}."
        )
    with precision(dtype), ExitStack() as stack:
        key, members = checked_key(key), stacked(over, mask)
        data = _shared(model, data, members, mask)
        read_member(model, data, members, 0)
        check_padding(model, data, members, mask)

        def derived(member: dict[str, Any]) -> DerivedSampler:
            own = data | member
            return derive(model, own, steps=steps and steps(own), init=init, textbook=textbook)

        is_long = members.size * lengths.chains * lengths.warmup >= _LONG_WARMUP
        template = _template(model, derived, members, is_long, names_in(keep))
        pool = ThreadPoolExecutor(available_cores(), thread_name_prefix="gibbs-jax")
        stack.callback(pool.shutdown, wait=False, cancel_futures=True)
        (valid,) = for_each_member(template.member, [template.valid], pool)(members.arrays)
        if not valid.all():
            read_member(model, data, members, int(valid.argmin()))
            raise ModelError(f"Member {valid.argmin()}: its data do not fit the model.")

        job = _Job(key, template, members, lengths, draws, devices, pool)
        try:
            with progress_bar(members.size, progress, "members") as show:
                show("Sampling", job.run())
        except KeyboardInterrupt:
            if not job.done:
                raise
        batch = job.result(labels_of(model, data | members.at(0)))
    _warn_about(batch)
    return batch


def _shared(model: Any, data: Any, members: Members, mask: str) -> dict[str, Any]:
    data = {} if data is None else data
    if callable(model) and members.padded and mask not in inspect.signature(model).parameters:
        raise ModelError(
            f"The members' {members.padded[0]!r} differ in length, but {describe(model)} has no "
            f"argument {mask!r}.\nAdd one, and put the observed sites under "
            f"`numpyro.handlers.mask(mask={mask})`."
        )
    check_arguments(model, {**data, **members.arrays} if isinstance(data, Mapping) else data)
    return snapshot({name: x for name, x in data.items() if name not in members.arrays})


def _template(model: Any, derived: Any, members: Members, is_long: bool, names: Any) -> Template:
    try:
        template = Template(derived, members.at(0), names, is_long)
    except ModelError as error:
        if not isinstance(error.__cause__, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
            raise
        raise ModelError(
            f"{describe(model)} needs the values in `over` ({', '.join(members.arrays)}) while it "
            "is traced.\nUse jax.numpy on them, with no `if`, `int` or boolean index; or move "
            f"sizes to `data`.\n{str(error).splitlines()[0]}"
        ) from error.__cause__
    if not template.keep.code.outputs:
        raise ValueError("There is nothing to summarise. Name at least one site in `keep`.")
    return template


@dataclass(frozen=True)
class _Lengths:
    warmup: int
    samples: int
    chains: int
    thinning: int

    @property
    def sweeps(self) -> int:
        return self.warmup + self.samples * self.thinning


class _Job:
    """Runs the members in parts of one size, so that all parts share their compiled programs."""

    def __init__(
        self,
        key: Any,
        template: Template,
        members: Members,
        lengths: _Lengths,
        keeps_draws: bool,
        devices: Sequence[jax.Device] | None,
        pool: Executor,
    ) -> None:
        self._key, self._template, self._members, self._lengths = key, template, members, lengths
        self._keeps_draws, self._devices, self._pool = keeps_draws, devices, pool
        self._sites = template.keep.code.outputs
        self._size, self.done = self._part_size(), 0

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

    def run(self) -> Iterator[float]:
        """Yields the number of members' worth of work that each round has done."""
        template, lengths, count = self._template, self._lengths, self._members.size
        prepare = for_each_member(template.member, template.fixed, self._pool)
        while self.done < count:
            first = min(self.done, count - self._size)  # The last part may repeat a few members.
            part = slice(first, first + self._size)
            fixed = prepare(self._members.at(part))
            chain = template.chain(self._key, first, fixed, lengths.chains, lengths.warmup > 0)
            draws = {k: x[part] if self._keeps_draws else x for k, x in self._draws.items()}
            total, share = self._size * lengths.chains, (part.stop - self.done) / lengths.sweeps
            with runner_for(chain, total, lengths.thinning, self._devices) as runner:
                runner.start(self._key)
                yield from (share * sweeps for sweeps in runner.warm_up(lengths.warmup))
                sinks = {site: x.reshape(total, *x.shape[2:]) for site, x in draws.items()}
                rounds = runner.sample(lengths.samples * lengths.thinning, sinks)
                yield from (share * sweeps for sweeps in rounds)
                last = runner.stacked(lambda group: {**group.state, "_member": []})
                self._moving = moving_sites(chain, runner.moves)
            self._record(part, draws, last)
            self.done = part.stop

    def result(self, labels: Any) -> Batch:
        def complete(tree: Any) -> Any:
            return {
                k: complete(x) if isinstance(x, dict) else x[: self.done] for k, x in tree.items()
            }

        statistics, stats = complete(self._statistics), complete(self._stats)
        failed = self._failed[: self.done]
        judged = {site: statistics[site] for site in self._moving if site not in labels.hidden}
        converged = ~failed & has_mixed(judged, self._lengths.chains, self.done)
        for name, counts in stats.items():
            if name.endswith(("divergences", "failures")):
                converged &= counts.reshape(self.done, -1).sum(axis=1) == 0
        draws = complete(self._draws) if self._keeps_draws else {}
        interrupted = self.done < self._members.size
        return Batch(statistics, draws, stats, converged, failed, labels, interrupted)

    def _record(self, part: slice, draws: dict[str, np.ndarray], last: Any) -> None:
        template, by_member = self._template, (self._size, self._lengths.chains)
        failed = self._failed[part] = last["_broken"].reshape(by_member).any(axis=1)
        inner = template.state["_chain"]
        for name, x in step_stats(
            template.sampler.sweep, inner, last["_chain"], len(last["_broken"])
        ).items():
            table = np.empty((self._members.size, by_member[1], *x.shape[1:]), x.dtype)
            self._stats.setdefault(name, table)[part] = x.reshape(*by_member, *x.shape[1:])

        def summarise(task: tuple[str, np.ndarray]) -> None:
            site, rows = task
            for name, x in summarized(draws[site][rows[0] : rows[-1] + 1]).items():
                x[failed[rows]] = np.nan
                self._statistics[site][name][part][rows] = x

        for x in filter(is_float, draws.values()):
            x[failed] = np.nan
        pieces = np.array_split(np.arange(self._size), min(self._size, 4 * available_cores()))
        list(self._pool.map(summarise, [(site, rows) for site in draws for rows in pieces]))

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


def _warn_about(batch: Batch) -> None:
    if batch.interrupted:
        warnings.warn(f"Interrupted: returning the first {len(batch):,} members.", stacklevel=3)
    problems = {
        "found no start or turned NaN; run one through gj.sample to see why": batch.failed,
        "have not mixed, or had divergences; raise num_warmup and num_samples, and see "
        "batch.converged": ~batch.converged & ~batch.failed,
    }
    lines = [
        f"{which.sum():,} of {len(batch):,} members (the first is {which.argmax()}) {problem}."
        for problem, which in problems.items()
        if which.any()
    ]
    if lines:
        warnings.warn("\n".join(lines), ConvergenceWarning, stacklevel=3)
