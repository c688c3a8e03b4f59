"""`sample_batch`: many data sets or prior settings in one call."""

import inspect
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from gibbs_jax.batch.job import Batch, Job, Lengths
from gibbs_jax.batch.members import (
    Members,
    Over,
    check_data_in_float32,
    check_priors_are_own,
    read_member,
    stacked,
)
from gibbs_jax.batch.padding import check_gaps, check_padding
from gibbs_jax.batch.programs import Template, for_each_member
from gibbs_jax.derive.agreement import check_density
from gibbs_jax.derive.sampler import DerivedSampler, derive
from gibbs_jax.driver.compiler import Pool
from gibbs_jax.driver.phase import NaNError
from gibbs_jax.driver.processes import in_step
from gibbs_jax.driver.programs import names_in, precision
from gibbs_jax.driver.progress import progress_bar
from gibbs_jax.driver.verdict import Judge, warn
from gibbs_jax.engine import Sampler
from gibbs_jax.engine.step import Key, Step
from gibbs_jax.engine.tracing import check_counts, check_length, checked_key
from gibbs_jax.errors import InterruptionWarning, ModelError, PrecisionError
from gibbs_jax.host import available_cores
from gibbs_jax.labels import labels_of, usual_sites
from gibbs_jax.partials import bound_arguments, describe
from gibbs_jax.reading.arguments import arguments_for
from gibbs_jax.sampling import sample
from gibbs_jax.tables.frames import header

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
    fixed_priors: bool = False,
    dtype: DTypeLike = np.float64,
    devices: Sequence[jax.Device] | None = None,
    progress: bool = True,
) -> Batch:
    """Sample one NumPyro model for many data sets or prior settings, and summarise each.

    The batch runs in parts that fit in memory. Ctrl-C returns the members that are complete.
    Options that are not listed here are those of `sample` and `derive`.

    `over` may also be a table with a row for each member. A member's draws depend on the rest of
    the batch by rounding at most. Data outside a site's support are an error before anything runs,
    with the member's number. So is NaN in `over`, unless it is masked and unread: only missing
    values in `data` are imputed.

    Shorter arrays are filled up with a real row. Two members are read with and without their
    filling, and a site that differs, as when the model forgets the mask or uses `len(y)` or
    `y.mean()`, is refused. A latent site may have an element for each row; those past a member's
    length mean nothing. For several lengths in one model use `pad`, which is not checked so.

    In float32 the members whose data and posterior lie farthest from zero, for their spread, get
    the trials of `PrecisionError`. `over` is rounded before the model sees it, so a column that
    would move by over 0.1% of its range, such as raw timestamps, is refused.

    Args:
        key: A random key, or an integer seed. Member `m` uses `fold_in(key, m)`.
        model: A NumPyro model. It sees the arguments in `over` as traced arrays.
        data: The keyword arguments that all members share.
        over: The arguments that differ, each with a first axis that counts the members; or a list
            with a dict for each member. Arrays may differ in length.
        mask: The model's argument that is told which rows are real, where lengths differ.
        draws: Whether to return the draws as well as their summaries.
        steps: A function from a member's arguments to its hand-written steps by site.
        fixed_priors: Whether to let `over` replace a ready model's data. All members then share
            the priors and the standardisation that it was built with.
    """
    check_counts(
        num_samples=num_samples, num_warmup=num_warmup, num_chains=num_chains, thinning=thinning
    )
    lengths = Lengths(*map(int, (num_warmup, num_samples, num_chains, thinning)))
    check_length(lengths.sweeps)
    if steps is not None and not callable(steps):
        raise TypeError(
            "Members have their own data, so `steps` must be a function of those, as in "
            "steps=lambda data: {'mu': Partial(update_mu, data['y'])}."
        )
    with in_step(devices) as team, precision(dtype), ExitStack() as stack:
        key, members = checked_key(key), stacked(over, mask)
        data = _shared(model, data, members, mask)
        if not fixed_priors:
            check_priors_are_own(model, members)
        first = read_member(model, data, members, 0)
        check_density(first, [], {}, {})
        check_padding(model, data, members, mask)
        check_gaps(model, data, members, mask)

        def derived(member: dict[str, Any]) -> DerivedSampler:
            own = data | member
            return derive(model, own, steps=steps and steps(own), init=init, textbook=textbook)

        names = names_in(usual_sites(model, data | members.at(0)) if keep is None else keep)
        is_long = members.size * lengths.chains * lengths.warmup >= _LONG_WARMUP
        template = _template(model, derived, members, is_long, names)
        pool = Pool(available_cores())
        stack.callback(pool.shutdown, wait=False, cancel_futures=True)
        (valid,) = for_each_member(template.member, [template.valid], pool)(members.at(slice(None)))
        if not valid.all():
            read_member(model, data, members, int(valid.argmin()))
            raise ModelError(f"Member {valid.argmin()}: its data do not fit the model.")

        def check_precision(number: int) -> None:
            own = {name: x[number, ...] for name, x in members.arrays.items()}
            _check_float32(number, derived(own), lengths.warmup)

        if np.dtype(dtype) == np.float32:
            check_data_in_float32(members)
            check_precision(_farthest((x, None) for x in members.arrays.values()))
        labels = labels_of(model, data | members.at(0))
        # Priors and notes in words would be those of the first member.
        labels = replace(labels, priors=labels.priors if fixed_priors else {}, notes=())
        judge = Judge(template.keep.code.outputs, first, init or {}, labels)
        job = Job(key, template, members, lengths, judge, draws, devices, team, pool)
        try:
            with progress_bar(members.size, progress and team.leads, "members") as show:
                show("Sampling", job.run())
        except KeyboardInterrupt:
            if not job.done:
                raise
        batch = job.result()
        if np.dtype(dtype) == np.float32:
            check_precision(_farthest((x["mean"], x["sd"]) for x in batch.statistics.values()))
    _warn_about(batch, sorted(job.doubts))
    return batch


def _shared(model: Any, data: Any, members: Members, mask: str) -> dict[str, Any]:
    if callable(model) and members.padded and mask not in inspect.signature(model).parameters:
        raise ModelError(
            f"The members' {members.padded[0]!r} differ in length, but {describe(model)} has no "
            f"argument {mask!r}.\nAdd one, and put the observed sites under "
            f"`numpyro.handlers.mask(mask={mask})`."
        )
    given = arguments_for(model, data, members.at(0))
    if members.padded and mask in [*header(data), *bound_arguments(model)]:
        raise ModelError(
            f"The members differ in length, so each gets its own {mask!r}, which would replace "
            "the shared one.\nGive it in `over`, with a value for each row of each member."
        )
    return {name: x for name, x in given.items() if name not in members.arrays}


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


def _farthest(arrays: Iterable[tuple[np.ndarray, np.ndarray | None]]) -> int:
    """The member with values farthest from zero, for their spread, where rounding hurts most.

    Each pair holds values and spreads, shaped (member, ...). Data stand for their own spread.
    """
    worst = []
    for values, spread in arrays:
        flat = values.reshape(len(values), -1).astype(float)
        scale = flat.std(axis=1, keepdims=True) if spread is None else spread.reshape(flat.shape)
        with np.errstate(all="ignore"):
            worst.append(np.nanmax(np.where(scale > 0, np.abs(flat) / scale, 0), 1, initial=0))
            if spread is not None:  # A site that never moves may be lost in rounding altogether.
                worst[-1] += np.all(scale == 0, axis=1) * np.abs(flat).max(axis=1, initial=0) * 1e6
    return int(np.nan_to_num(np.max(worst, axis=0)).argmax())


def _check_float32(number: int, sampler: DerivedSampler, num_warmup: int) -> None:
    """Put one member through the trials by which `sample` refuses float32."""
    sizes = {"num_warmup": num_warmup, "num_samples": 1, "num_chains": 1}
    try:
        with warnings.catch_warnings(action="ignore"), suppress(NaNError):
            sample(0, sampler, dtype=np.float32, progress=False, **sizes)  # type: ignore[arg-type]
    except PrecisionError as error:
        raise PrecisionError(f"Member {number}: {error}") from None


def _warn_about(batch: Batch, doubts: list[str]) -> None:
    if batch.interrupted:
        message = f"Interrupted: returning the first {len(batch):,} members."
        warnings.warn(message, InterruptionWarning, stacklevel=3)
    problems = {
        "found no start or turned NaN; run one through gj.sample to see why": batch.failed,
        "have not mixed, or had divergences or other doubts; raise num_warmup and num_samples, "
        "and see batch.converged": ~batch.converged & ~batch.failed,
    }
    lines = [
        f"{which.sum():,} of {len(batch):,} members (the first is {which.argmax()}) {problem}."
        for problem, which in problems.items()
        if which.any()
    ]
    warn(lines + doubts, stacklevel=3)
