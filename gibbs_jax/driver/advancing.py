"""Taking a fit's chains from where they stand to the number of draws that it asks for."""

import math
import numbers
import os
import time
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple

import jax
import numpy as np

from gibbs_jax.diagnostics.causes import Problem
from gibbs_jax.diagnostics.running import Accumulator, Running, most_batches
from gibbs_jax.driver import resuming
from gibbs_jax.driver.checkpoints import Checkpoint
from gibbs_jax.driver.identity import difference, has_same_plan, prober, take_fingerprint
from gibbs_jax.driver.phase import NaNError, Sink, with_cause
from gibbs_jax.driver.processes import Team, in_step
from gibbs_jax.driver.programs import check_untraced, derived, moving_sites, precision, step_stats
from gibbs_jax.driver.progress import progress_bar
from gibbs_jax.driver.rounding import check_rounding
from gibbs_jax.driver.runner import Runner, runner_for
from gibbs_jax.driver.target import Pursuit, with_target
from gibbs_jax.driver.verdict import Judge, in_words, warn
from gibbs_jax.engine import Sampler
from gibbs_jax.engine.state import nbytes
from gibbs_jax.engine.step import counts
from gibbs_jax.engine.tracing import Chain, check_counts, check_length
from gibbs_jax.errors import DensityError, InterruptionWarning, Message, MismatchError
from gibbs_jax.host import available_memory, finishing, held_interrupt
from gibbs_jax.storage.atomic import PathLike
from gibbs_jax.storage.record import AnyRecord, Fingerprint, Record, Retuning, Seconds

_ALWAYS_FITS = 2**26  # bytes


@dataclass(frozen=True)
class Settings:
    """The options of a run that change no draw."""

    checkpoint: PathLike | None
    checkpoint_seconds: float
    devices: Sequence[jax.Device] | None
    progress: bool

    def __post_init__(self) -> None:
        path, seconds = self.checkpoint, self.checkpoint_seconds
        if path is not None and not isinstance(path, str | os.PathLike):
            raise TypeError(f"checkpoint must be the path of a file, not {path!r}.")
        if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real):
            raise TypeError(f"checkpoint_seconds must be a number, not {seconds!r}.")
        if not 0 <= float(seconds) <= math.inf:
            raise ValueError(f"checkpoint_seconds must be 0 or more, not {seconds}.")


def extend(
    fit: AnyRecord,
    num_samples: int | None,
    settings: Settings,
    ess: float | None = None,
    max_sweeps: int | None = None,
) -> AnyRecord:
    """With no length and no target, it finishes what the fit was asked for."""
    check_untraced()
    began, longer = time.perf_counter(), replace(fit, notes=dict(fit.notes))
    if num_samples is not None:
        check_counts(num_samples=num_samples)
    if (num_samples, ess, max_sweeps) != (None, None, None):
        ess = fit.target.ess if fit.target and ess is None and max_sweeps is not None else ess
        longer = replace(longer, num_requested=fit.num_samples + int(num_samples or 0))
        longer = with_target(longer, ess, max_sweeps)
    elif not fit.interrupted:
        raise ValueError(Message("This run is complete. To go on, give {num_samples} or {ess=}."))
    recipe, sampler = resuming.recipe_of(fit), fit.sampler
    if sampler is None:
        raise ValueError(
            "This fit was loaded without its model, which a file does not hold. "
            "Load it with gj.load(path, model=model) to extend it."
        )
    for name, values in fit.draws.items():
        if values.shape[:2] != (fit.num_chains, fit.num_samples):
            raise ValueError(
                f"The draws of site {name!r} have shape {values.shape}, but the run made "
                f"{fit.num_chains} chains of {fit.num_samples}. Extend the fit as it was returned."
            )
    if cause := resuming.missing_code(recipe, sampler):
        raise MismatchError(f"This sampler cannot extend the fit: {cause}.")
    with in_step(settings.devices) as team, precision(fit.dtype):
        chain = resuming.traced(fit, sampler, fit.num_warmup > 0)
        now = take_fingerprint(sampler, chain)
        if cause := difference(fit, sampler, chain, now):
            raise MismatchError(
                f"This sampler cannot extend the fit: {cause}. Restore what has changed since the "
                "fit was made, or sample afresh."
            )
        start = recipe.fingerprint.outlines["start"]  # This sampler's own start plays no part.
        now = replace(now, outlines=now.outlines | {"start": start})
        longer, problems = advance(longer, chain, now, settings, team, began)
    warn_about(longer, problems, stacklevel=3)
    return longer


def advance(
    fit: AnyRecord, chain: Chain, now: Fingerprint, settings: Settings, team: Team, began: float
) -> tuple[AnyRecord, list[Problem]]:
    """A new fit with `fit.num_requested` draws a chain or `fit.target`, and its problems.

    `chain` is `fit.sampler` traced, and `now` its fingerprint. A fit of no iterations starts.
    """
    assert fit.sampler is not None
    sampler, checkpoint = fit.sampler, None
    check_length(fit.last_iteration)
    if settings.checkpoint is not None:
        checkpoint = Checkpoint(settings.checkpoint, settings.checkpoint_seconds, team)
        fit = checkpoint.resumed(fit, chain, now)
    is_replanned = not has_same_plan(resuming.recipe_of(fit).fingerprint, now)
    if is_replanned and chain.warmup is None:
        chain = resuming.traced(fit, sampler, warms_up=True)
    if fit.superchains:
        chain = resuming.with_shared_starts(chain, fit.num_chains // fit.superchains)
    own, given = derived(sampler), resuming.recipe_of(fit).init
    judge = Judge(moving_sites(chain), own.reading if own else None, given, fit.labels)
    pursuit = Pursuit(fit.target, judge.judged) if fit.target else None
    run = _Run(fit, sampler, chain, now, checkpoint, pursuit)
    shown = settings.progress and team.leads
    fit = run.origin  # The draws that were read from a checkpoint need not be held twice.
    with runner_for(chain, fit.num_chains, fit.thinning, settings.devices, bool(pursuit)) as runner:
        try:
            if is_replanned:
                run.retune(runner, shown)
            else:
                place = resuming.resume_chains if fit.iterations else resuming.start_chains
                place(runner, sampler, chain, fit)
            run.sweep(runner, began, shown)
        except NaNError as error:
            raise with_cause(error, sampler.sweep, chain.seed.code.outputs[0].aval) from None
        with held_interrupt():  # The draws are made, and Ctrl-C would only lose them.
            fit = run.snapshot(runner)
            check_rounding(sampler, chain, runner)  # A fit that fails must not look finished.
            if checkpoint:
                checkpoint.write(fit)
            try:
                sampler.check_draws(fit.draws, fit.last_state)
            except DensityError as error:
                error.fit = fit
                error.add_note("The run is not lost: it is this error's `fit`.")
                raise
            doubts = [*(line for each in fit.retuned for line in each.doubts), *fit.doubts]
            problems = judge.problems(
                fit.draws, doubts, fit.running, fit.superchains, has_target=bool(pursuit)
            )
            return fit, problems + (pursuit.problems(fit) if pursuit else [])


def warn_about(fit: Record, problems: list[Problem], stacklevel: int) -> None:
    if fit.interrupted:
        message = f"Interrupted: returning the first {fit.num_samples:,} draws of each chain."
        warnings.warn(message, InterruptionWarning, stacklevel + 1)
    warn(problems, stacklevel + 1)


class _Both(NamedTuple):
    """The sink of a site that is both stored and summarised."""

    draws: Any
    sums: Accumulator

    def __len__(self) -> int:
        return len(self.draws)

    def __setitem__(self, place: tuple[slice, slice], block: np.ndarray) -> None:
        self.draws[place] = self.sums[place] = block


class _Run(Generic[AnyRecord]):
    """Holds the draws, old and new, and can make a fit of them between any two rounds."""

    def __init__(
        self,
        fit: AnyRecord,
        sampler: Sampler,
        chain: Chain,
        now: Fingerprint,
        checkpoint: Checkpoint | None,
        pursuit: Pursuit | None,
    ) -> None:
        self._pursuit = pursuit  # Until it has ended.
        self._sampler, self._chain, self._now, self._checkpoint = sampler, chain, now, checkpoint
        self._draws = _allocate_draws(fit, chain)
        for name, earlier in fit.draws.items():
            self._draws[name][:, : fit.num_samples] = earlier
        self.origin = replace(fit, draws=self._first(fit.num_samples))
        sums = fit.running.sums if fit.running else {}
        self._sums = {name: Accumulator(own, fit.num_samples) for name, own in sums.items()}
        self._times: list[float] = []  # When compiling, warm-up and sampling began.

    def retune(self, runner: Runner, shown: bool) -> None:
        """Warm up from the values where another plan left the chains. Those sweeps do not count."""
        fit, sampler = self.origin, derived(self._sampler)
        assert sampler is not None
        resuming.transfer_chains(runner, sampler, self._chain, fit)
        sweeps = max(fit.num_warmup, sampler.default_warmup)
        with progress_bar(sweeps, shown) as show:
            show("Tuning again", runner.warm_up(sweeps))
        runner.resume(fit.chain_keys, runner.stacked(lambda group: group.state), fit.iterations)
        plan, doubts = resuming.recipe_of(fit).fingerprint.plan, fit.doubts or in_words(fit.stats)
        self.origin = replace(fit, retuned=(*fit.retuned, Retuning(fit.iterations, plan, doubts)))

    def sweep(self, runner: Runner, began: float, shown: bool) -> None:
        """Make the remaining sweeps. Ctrl-C is raised only if there is no draw to return."""
        fit, self._times = self.origin, [began, time.perf_counter()]
        try:
            with progress_bar(fit.last_iteration - fit.iterations, shown) as show:
                show("Warming up", self._warm_up(runner))
                show("Sampling", self._sample(runner))
                while self._pursuit and self._next_stage(runner, self._pursuit):
                    expected = max(
                        self._pursuit.needed + fit.num_warmup, self.origin.last_iteration
                    )
                    limit = fit.target.max_sweeps if fit.target else expected
                    show.expect(int(min(expected, limit)) - fit.iterations, self._pursuit.status)
                    show("Sampling", self._sample(runner))
                show.expect(runner.position.iteration - fit.iterations, "")
        except KeyboardInterrupt:
            if runner.position.iteration < fit.num_warmup + fit.thinning:
                if self._checkpoint and runner.position.iteration:
                    self._checkpoint.write(self.snapshot(runner))
                raise

    def snapshot(self, runner: Runner) -> AnyRecord:
        origin, sampler, chain = self.origin, self._sampler, self._chain
        spent = np.diff([*self._times, *[time.perf_counter()] * (4 - len(self._times))])
        fit = replace(
            self._so_far(runner),
            last_state=runner.stacked(lambda group: group.state),
            chain_keys=runner.stacked(lambda group: group.key),
            seconds=Seconds(*(spent + origin.seconds).tolist()),
        )
        state = chain.sampling.step.code.inputs[1]
        figures = step_stats(sampler.sweep, state, fit.last_state, fit.num_chains)
        now = replace(self._now, probes=prober(sampler, chain, fit))
        return replace(
            fit,
            stats=counts(figures),
            doubts=in_words(figures),
            interrupted=fit.num_samples < fit.num_requested or bool(self._pursuit),
            recipe=replace(resuming.recipe_of(fit), fingerprint=now, **resuming.planning(sampler)),
        )

    def _so_far(self, runner: Runner) -> AnyRecord:
        fit = replace(self.origin, iterations=runner.position.iteration)
        sums = {name: own.sums(fit.num_samples) for name, own in self._sums.items()}
        running = Running(sums, fit.num_samples, fit.superchains, fit.labels) if sums else None
        return replace(fit, draws=self._first(fit.num_samples), running=running)

    def _next_stage(self, runner: Runner, pursuit: Pursuit) -> bool:
        """Look at the draws, and say whether to go on. Where they are to be thinned, do that."""
        fit = self._so_far(runner)
        stage = pursuit.next_stage(fit)
        if stage is None:
            self._pursuit = None
            return False
        with finishing():
            if stage.thinning != fit.thinning:
                for chain in (chain for values in self._draws.values() for chain in values):
                    chain[: stage.num_samples] = chain[1 : fit.num_samples : 2]
                sums = fit.running.sums if fit.running else {}
                self._sums = {
                    k: Accumulator(x.halved(), stage.num_samples) for k, x in sums.items()
                }
            self.origin = replace(
                self.origin, thinning=stage.thinning, num_requested=stage.num_requested
            )
            runner.thinning = stage.thinning
        if self._checkpoint:
            self._checkpoint.write_if_due(lambda: self.snapshot(runner))
        return True

    def _first(self, count: int) -> dict[str, np.ndarray]:
        return {name: values[:, :count] for name, values in self._draws.items()}

    def _warm_up(self, runner: Runner) -> Iterator[int]:
        # Chains that stopped at the very end of warm-up are still to be prepared for sampling.
        if (sweeps := self.origin.num_warmup - self.origin.iterations) >= 0:
            yield from self._watched(runner, runner.warm_up(sweeps))
        if sweeps > 0:
            check_rounding(self._sampler, self._chain, runner)
        self._times.append(time.perf_counter())

    def _sample(self, runner: Runner) -> Iterator[int]:
        sinks: dict[str, Sink] = {**self._draws, **self._sums}
        for name in self._draws.keys() & self._sums.keys():
            sinks[name] = _Both(self._draws[name], self._sums[name])
        sweeps = self.origin.last_iteration - runner.position.iteration
        yield from self._watched(runner, runner.sample(sweeps, sinks, self.origin.num_warmup))

    def _watched(self, runner: Runner, rounds: Iterator[int]) -> Iterator[int]:
        for sweeps in rounds:
            for own in self._sums.values():
                own.mark()
            yield sweeps
            if self._checkpoint and runner.position.iteration < self.origin.last_iteration:
                self._checkpoint.write_if_due(lambda: self.snapshot(runner))


def _allocate_draws(fit: Record, chain: Chain) -> dict[str, np.ndarray]:
    """Room for all the draws that a fit asks for, or an error if its run cannot fit in memory."""
    num_chains, outputs = fit.num_chains, chain.keep.code.outputs
    num_samples = fit.target.max_draws if fit.target else fit.num_requested
    sites = {name: outputs[name] for name in fit.draws}
    # A round holds the old states and sums and the new, and the fit holds a copy.
    sums = 8 * (most_batches(num_chains) + 2) * sum(outputs[n].size for n in fit.running or ())
    working = 3 * nbytes(chain.sampling.step.code.inputs[1]) + 2 * sums
    needed = num_chains * (num_samples * nbytes(list(sites.values())) + working)
    if needed > _ALWAYS_FITS and needed > (free := available_memory()):
        largest = sorted(outputs, key=lambda name: -nbytes(outputs[name]))[:3]
        raise MemoryError(
            Message(
                "{:,} chains of {:,} draws need {:,.1f} GB of memory, but {:,.1f} GB are free. "
                "Name fewer sites in {`keep`} (the largest: {}) and summarise the others with "
                "`running`, lower {}, or run fewer chains.",
                *(num_chains, num_samples, needed / 1e9, free / 1e9, ", ".join(largest)),
                Message("{ess}" if fit.target else "{num_samples} and raise {`thinning`}"),
            )
        )
    return {
        name: np.empty((num_chains, num_samples, *node.shape), node.dtype)
        for name, node in sites.items()
    }
