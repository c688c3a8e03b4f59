"""`sample`: everything in one call."""

import inspect
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from gibbs_jax.diagnostics.mixing import check_superchains
from gibbs_jax.diagnostics.running import Running, Sums
from gibbs_jax.driver.advancing import Settings, advance, warn_about
from gibbs_jax.driver.processes import in_step
from gibbs_jax.driver.programs import as_sampler, check_untraced, names_in, precision, trace_chain
from gibbs_jax.driver.resuming import recipe_for
from gibbs_jax.driver.target import with_target
from gibbs_jax.engine import Sampler
from gibbs_jax.engine.step import Key
from gibbs_jax.engine.tracing import Chain, check_counts, checked_key
from gibbs_jax.errors import UnknownSiteError
from gibbs_jax.fit import CHECKPOINT_SECONDS, Fit
from gibbs_jax.labels import labels_of, usual_sites
from gibbs_jax.partials import by_name
from gibbs_jax.storage.archive import check_notes
from gibbs_jax.storage.atomic import PathLike
from gibbs_jax.storage.record import Seconds
from gibbs_jax.tables.frames import Frame, header

Names = Sequence[str] | str | None

DEFAULT_SAMPLES = 1000


def sample(
    key: Key | int,
    model: Callable[..., Any] | Sampler,
    data: Any = None,
    *more: Any,
    num_samples: int | None = None,
    ess: float | None = None,
    max_sweeps: int | None = None,
    num_warmup: int | None = None,
    num_chains: int = 4,
    thinning: int = 1,
    keep: Names = None,
    running: Names | bool = None,
    superchains: int | None = None,
    init: Any = None,
    dtype: DTypeLike = np.float64,
    devices: Sequence[jax.Device] | None = None,
    checkpoint: PathLike | None = None,
    checkpoint_seconds: float = CHECKPOINT_SECONDS,
    notes: Mapping[str, Any] | None = None,
    progress: bool = True,
    **named: Any,
) -> Fit:
    """Draw from the posterior of a NumPyro model, or run a `Sampler`, in float64 on all cores.

    Ctrl-C returns the draws of the last complete round, with `fit.interrupted` set. A round takes
    about a quarter of a second, or longer with hundreds of chains. Before the first draw, Ctrl-C
    raises as usual. JAX's global x64 flag is left alone.

    On a CPU, chains run one at a time on a thread for each core that the process may use. From 64
    chains, a small sweep without loops or branches is vectorised in groups, and from 256 it may
    hold slice and rejection loops. While chains call LAPACK in parallel, the process's BLAS is held
    to one thread. Sweep `i` of a chain uses the key `fold_in(chain_key, i)`, and a chain's key
    depends only on `key` and the chain's number.

    A second call with the same code and shapes compiles nothing. Another `keep`, or a first call
    with `thinning` or `ess`, compiles the sampling loop again, and a number of chains that alters
    the groups compiles everything. If a model without `init` reads as one of the last four did, in
    its code and every array, their plan is reused too. Models with callbacks or over 32 MB of
    arrays are not remembered: pass the sampler from `derive`.

    Args:
        key: A random key, or an integer seed.
        model: A NumPyro model, or a `Sampler`.
        data: The model's arguments as a dict, a table of columns or a tuple; or else its first.
        *more: Its further arguments by position.
        num_samples: The number of draws to keep from each chain: 1,000, or with `ess` the least.
        ess: Go on until every kept element has this bulk and tail effective sample size, and an
            R-hat of at most 1.01. Constants and hidden sites are passed over, and chains that
            differ only in labels or signs are measured with those undone. A site in `running`
            needs 1.5 times as much by its own estimate. A chain holds at most the largest of
            1,000, `8 * ess / num_chains` and `2 * num_samples` draws, and is then thinned by half.
        max_sweeps: With `ess`, the most sweeps of a chain, warm-up included. By default it is
            warm-up and a million more (1,000 times `ess` if that is larger), and a run that would
            need over ten times that is given up early.
        num_warmup: The number of sweeps that tune and are dropped; `sampler.default_warmup` by
            default, which is 1,000 for a hand-written sampler.
        num_chains: The number of chains.
        thinning: Keep the last of every `thinning` sweeps. The others take no memory.
        keep: The names of the sites to store. By default, those in the model's attribute `keep`,
            or else all that `running` does not cover.
        running: The names of sites to summarise in `fit.running` as they are drawn, or True for
            all that `keep` does not name.
        superchains: Split the chains into this many groups, each of which shares a start, and
            judge convergence by nested R-hat. This suits many short chains, and excludes `ess`.
        init: Starting values for some or all of a model's sites.
        dtype: The width of floats: float64, to which 32-bit starts and data are widened, or
            float32, which is refused where its rounding matters.
        devices: The devices to share the chains among; by default, all local accelerators.
        checkpoint: A file in which to save the run as it goes. The same call resumes from it.
        checkpoint_seconds: The least time between two checkpoints.
        notes: Plain values of your own, to be kept in `fit.notes` and saved with the fit.
        progress: Whether to show a progress bar on standard error.
        **named: The model's arguments by name, where that is not the name of an option.

    Raises:
        FloatingPointError: A site turned NaN, kept or not, even for one sweep. It is a `ValueError`
            too. Its iteration counts from 1 and includes warm-up.
        MemoryError: The draws cannot fit in free memory. Nothing has been compiled.
        TypeError: It was called under `jit` or `vmap`, where `run` serves.
        ValueError: A start is not finite, a hand-written sweep sums over data that are empty or
            not finite, or a chain would make more than 2,146,435,072 sweeps.

    Warns:
        ConvergenceWarning: Sites have not mixed or are not finite, a step has a doubt such as
            divergences, or `ess` was not reached.
    """
    began, notes = time.perf_counter(), dict(notes or {})
    settings = Settings(checkpoint, checkpoint_seconds, devices, progress)
    data = _joined(model, data, more, named)
    check_untraced(key, *(data.values() if isinstance(data, Mapping) else [data]))
    with in_step(devices) as team, precision(dtype):
        if num_samples is None:
            num_samples = DEFAULT_SAMPLES if ess is None else 1
        check_counts(num_samples=num_samples, num_chains=num_chains, thinning=thinning)
        if superchains is not None:
            check_superchains(superchains, num_chains)
        check_notes(notes)
        key = checked_key(key)
        sampler = as_sampler(model, data, init)
        num_warmup = sampler.default_warmup if num_warmup is None else num_warmup
        check_counts(num_warmup=num_warmup)

        chain, stored, summarised = _trace_sites(key, sampler, num_warmup > 0, keep, running)
        nodes, labels = chain.keep.code.outputs, labels_of(sampler.model, sampler.data)
        superchains, recipe = superchains and int(superchains), recipe_for(key, sampler, chain)
        sums = {n: Sums.empty(num_chains, nodes[n].shape, nodes[n].dtype) for n in summarised}
        fit = Fit(
            draws={n: np.empty((num_chains, 0, *nodes[n].shape), nodes[n].dtype) for n in stored},
            stats={},
            sampler=sampler,
            last_state=None,
            chain_keys=np.empty((num_chains, 0), np.uint32),
            iterations=0,
            num_warmup=int(num_warmup),
            thinning=int(thinning),
            seconds=Seconds(0.0, 0.0, 0.0),
            model=sampler.model,
            data=sampler.data,
            labels=labels,
            dtype=np.dtype(dtype),
            running=Running(sums, 0, superchains, labels) if sums else None,
            superchains=superchains,
            num_requested=int(num_samples),
            notes=notes,
            recipe=recipe,
        )
        fit = with_target(fit, ess, max_sweeps)
        fit, problems = advance(fit, chain, recipe.fingerprint, settings, team, began)
    warn_about(fit, problems, stacklevel=2)
    return fit


def _joined(model: Any, data: Any, more: tuple[Any, ...], named: dict[str, Any]) -> Any:
    """The data, where they are given as to NumPyro's `MCMC.run`."""
    if not (more or named):
        return data
    # A model that takes any keyword must not swallow a misspelt option.
    known = inspect.signature(model).parameters if callable(model) else {}
    if unknown := [name for name in named if name not in known]:
        raise TypeError(f"{unknown[0]!r} is no option of `sample`, and no argument of the model.")
    if not callable(model):
        return more  # A sampler says what it makes of data.
    # A table is the first argument, unless it has a column of that name.
    columns = header(data) if isinstance(data, Frame) and not more else []
    is_columns = next(iter(known), None) in columns
    if more or not (is_columns or isinstance(data, Mapping | None)):
        data = by_name(model, data if type(data) is tuple and not more else (data, *more))
    if twice := [name for name in named if name in (columns if is_columns else data or ())]:
        raise TypeError(f"The model's argument {twice[0]!r} is given twice.")
    if is_columns:
        from gibbs_jax.reading.arguments import arguments_for

        return arguments_for(model, data, named)
    return {**(data or {}), **named}


def _trace_sites(
    key: Any, sampler: Sampler, warms_up: bool, keep: Names, running: Names | bool
) -> tuple[Chain, list[str], list[str]]:
    """The chain, the sites to store and the sites to summarise."""
    stored = names_in(keep)
    named = () if isinstance(running, bool) else names_in(running, "running") or ()
    usual = None if running is True else usual_sites(sampler.model, sampler.data)
    is_open = running is True or (stored is None and usual is None)
    wanted = {*((usual or ()) if stored is None else stored), *named}
    trace = partial(trace_chain, key, sampler, warms_up)
    try:
        chain = trace(None if is_open else sorted(wanted, key=str))
        if not wanted <= chain.keep.code.outputs.keys():  # Such as an observed site with gaps.
            chain = trace(sorted({*wanted, *chain.keep.code.outputs}, key=str))
    except UnknownSiteError as error:  # A sampler knows only of `keep`.
        if error.site in named:
            raise UnknownSiteError(error.site, error.known, "running") from None
        raise
    sites = list(chain.keep.code.outputs)
    if running is True:
        named = tuple(name for name in sites if name not in (stored or ()))
    if stored is None:
        stored = tuple(name for name in sites if name not in named)
    return chain, [name for name in sites if name in stored], [n for n in sites if n in named]
