"""Taking a fit's chains from where they stand to the number of draws that it asks for."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from gibbs_jax.diagnostics.running import Running
from gibbs_jax.diagnostics.sums import Accumulator
from gibbs_jax.driver.allocation import allocate_draws
from gibbs_jax.driver.checkpoints import Checkpoint, check_checkpoint
from gibbs_jax.driver.failure import NaNError, with_cause
from gibbs_jax.driver.findings import Findings, is_finite
from gibbs_jax.driver.fingerprint import prober
from gibbs_jax.driver.phase import Sink
from gibbs_jax.driver.processes import Team
from gibbs_jax.driver.programs import moving_sites, step_stats
from gibbs_jax.driver.progress import progress_bar
from gibbs_jax.driver.rounding import check_rounding
from gibbs_jax.driver.runner import Runner
from gibbs_jax.driver.session import runner_for
from gibbs_jax.driver.starting import resume_chains, start_chains, with_shared_starts
from gibbs_jax.engine.step import counts, doubts
from gibbs_jax.engine.tracing import Chain, check_length
from gibbs_jax.fit import Fit, Seconds
from gibbs_jax.storage.atomic import PathLike


@dataclass(frozen=True)
class Settings:
    """The options of a run that change no draw."""

    checkpoint: PathLike | None
    checkpoint_seconds: float
    devices: Sequence[jax.Device] | None
    progress: bool

    def __post_init__(self) -> None:
        check_checkpoint(self.checkpoint, self.checkpoint_seconds)


def advance(
    fit: Fit, chain: Chain, settings: Settings, team: Team, began: float
) -> tuple[Fit, Findings]:
    """A new fit with `fit.num_requested` draws a chain, or with fewer after Ctrl-C.

    `chain` is `fit.sampler` traced. A fit of no iterations starts its chains.
    """
    assert fit.sampler is not None
    sweep, checkpoint = fit.sampler.sweep, None
    if settings.checkpoint is not None:
        checkpoint = Checkpoint(settings.checkpoint, settings.checkpoint_seconds, team, chain)
        fit = checkpoint.resumed(fit)
    if fit.superchains:
        chain = with_shared_starts(chain, fit.num_chains // fit.superchains)
    run = _Run(fit, chain, checkpoint)
    end = fit.num_warmup + fit.num_requested * fit.thinning
    check_length(end)
    fit = run.origin  # The draws that were read from a checkpoint need not be held twice.
    with runner_for(chain, fit.num_chains, fit.thinning, settings.devices) as runner:
        (resume_chains if fit.iterations else start_chains)(runner, chain, fit)
        run.begin(began)
        try:
            with progress_bar(end - fit.iterations, settings.progress and team.leads) as show:
                show("Warming up", run.warm_up(runner))
                show("Sampling", run.sample(runner, end))
        except NaNError as error:
            raise with_cause(error, sweep, chain.seed.code.outputs[0].aval) from None
        except KeyboardInterrupt:
            if runner.position.iteration < fit.num_warmup + fit.thinning:
                if checkpoint and runner.position.iteration:
                    checkpoint.write(run.snapshot(runner))
                raise
        fit = run.snapshot(runner)
        check_rounding(fit.sampler, chain, runner)  # A fit that fails must not look finished.
        if checkpoint:
            checkpoint.write(fit)
        not_finite = run.not_finite | runner.not_finite
        return fit, Findings(moving_sites(chain, runner.moves), not_finite, doubts(run.figures))


class _Both(NamedTuple):
    """The sink of a site that is both stored and summarised."""

    draws: Any
    sums: Accumulator

    def __len__(self) -> int:
        return len(self.draws)

    def __setitem__(self, place: tuple[slice, slice], block: np.ndarray) -> None:
        self.draws[place] = self.sums[place] = block


class _Run:
    """Holds the draws, old and new, and can make a fit of them between any two rounds."""

    def __init__(self, fit: Fit, chain: Chain, checkpoint: Checkpoint | None) -> None:
        self.origin, self._chain, self._checkpoint = replace(fit, draws={}), chain, checkpoint
        self._draws = allocate_draws(fit, chain)
        for name, earlier in fit.draws.items():
            self._draws[name][:, : fit.num_samples] = earlier
        self.not_finite = {name for name, earlier in fit.draws.items() if not is_finite(earlier)}
        sums = fit.running.sums if fit.running else {}
        self._sums = {name: Accumulator(own, fit.num_samples) for name, own in sums.items()}
        self._times: list[float] = []  # When compiling, warm-up and sampling began.

    def begin(self, began: float) -> None:
        self._times = [began, time.perf_counter()]

    def warm_up(self, runner: Runner) -> Iterator[int]:
        # Chains that stopped at the very end of warm-up are still to be prepared for sampling.
        if (sweeps := self.origin.num_warmup - self.origin.iterations) >= 0:
            yield from self._watched(runner, runner.warm_up(sweeps))
        if sweeps > 0:
            check_rounding(self.origin.sampler, self._chain, runner)
        self._times.append(time.perf_counter())

    def sample(self, runner: Runner, end: int) -> Iterator[int]:
        sinks: dict[str, Sink] = {**self._draws, **self._sums}
        for name in self._draws.keys() & self._sums.keys():
            sinks[name] = _Both(self._draws[name], self._sums[name])
        sweeps = end - runner.position.iteration
        yield from self._watched(runner, runner.sample(sweeps, sinks, self.origin.num_warmup))

    def snapshot(self, runner: Runner) -> Fit:
        origin, chain = self.origin, self._chain
        assert origin.sampler is not None and origin.recipe is not None
        spent = np.diff([*self._times, *[time.perf_counter()] * (4 - len(self._times))])
        fit = replace(
            origin,
            iterations=runner.position.iteration,
            last_state=runner.stacked(lambda group: group.state),
            chain_keys=runner.stacked(lambda group: group.key),
            seconds=Seconds(*(spent + origin.seconds).tolist()),
        )
        kept, state = fit.num_samples, chain.sampling.step.code.inputs[1]
        sums = {name: own.sums(kept) for name, own in self._sums.items()}
        fingerprint = replace(origin.recipe.fingerprint, probes=prober(origin.sampler, chain, fit))
        self.figures = step_stats(origin.sampler.sweep, state, fit.last_state, fit.num_chains)
        return replace(
            fit,
            draws={name: values[:, :kept] for name, values in self._draws.items()},
            running=Running(sums, kept, fit.superchains, fit.labels) if sums else None,
            stats=counts(self.figures),
            interrupted=kept < fit.num_requested,
            recipe=replace(origin.recipe, fingerprint=fingerprint),
        )

    def _watched(self, runner: Runner, rounds: Iterator[int]) -> Iterator[int]:
        end = self.origin.num_warmup + self.origin.num_requested * self.origin.thinning
        for sweeps in rounds:
            for own in self._sums.values():
                own.mark()
            yield sweeps
            if self._checkpoint and runner.position.iteration < end:
                self._checkpoint.write_if_due(lambda: self.snapshot(runner))
