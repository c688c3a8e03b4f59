"""The result of `sample`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gibbs_jax.labels import Labels

if TYPE_CHECKING:
    import jax
    from matplotlib.figure import Figure

    from gibbs_jax.diagnostics import Summary
    from gibbs_jax.diagnostics.running import Running
    from gibbs_jax.engine import Sampler

CHECKPOINT_SECONDS = 30.0


class ConvergenceWarning(UserWarning):
    """The draws may not represent the posterior."""


class Seconds(NamedTuple):
    """Where the wall-clock time of a fit went. `compile` includes tracing."""

    compile: float
    warmup: float
    sampling: float


@dataclass(frozen=True, eq=False)
class Fingerprint:
    """What tells a model and its sampler from any other; see `driver.fingerprint`.

    Most fits are never saved, so `software` and `probes` may be functions that give their values.
    """

    plan: list[str]
    layout: dict[str, str]
    outlines: dict[str, dict[str, Any]]
    software: Any
    probes: Any

    def settled(self) -> "Fingerprint":
        software, probes = (x() if callable(x) else x for x in (self.software, self.probes))
        return replace(self, software=software, probes=probes)


@dataclass(frozen=True, eq=False)
class Recipe:
    """What it takes, with the model, to make the same sampler again and to know it for the same.

    Attributes:
        key: The seed, or the key's data.
        key_impl: The name of a typed key's generator.
        model_name: "module:name" of the model's function. Nothing is ever imported by it.
        overriding: The names in the data that replace keywords of a `functools.partial` model.
        init, textbook: The options of `derive`.
    """

    key: np.ndarray
    key_impl: str | None
    model_name: str | None
    overriding: list[str]
    init: dict[str, np.ndarray]
    textbook: bool
    fingerprint: Fingerprint


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """Draws from the posterior, and where the chains stopped.

    Attributes:
        draws: A NumPy array for each site, shaped (chain, draw, ...).
        stats: What the steps report, such as acceptance rates, with one value a chain.
        sampler: The sampler that made the draws; None for a fit loaded without it.
        last_state: Each chain's state after its last sweep, tuning included, chain axis first.
            In a loaded fit it is one flat dict, with names such as `theta.0` for nested entries.
        chain_keys: Each chain's key, as `jax.random.key_data`.
        iterations: The number of sweeps that each chain has made, warm-up included.
        interrupted: Whether the run stopped before it had `num_requested` draws a chain.
        model: The NumPyro model; None for a hand-written sampler, or a fit loaded without it.
        data: The model's keyword arguments.
        labels: The model's names for axes and elements, and its priors in words.
        running: Summaries of the sites named in `sample(running=...)`, or None.
        superchains: The number of groups of neighbouring chains that shared a start, or None.
        notes: The user's own values, which are saved with the fit.
    """

    draws: dict[str, np.ndarray]
    stats: dict[str, np.ndarray]
    sampler: "Sampler | None"
    last_state: Any
    chain_keys: np.ndarray
    iterations: int
    num_warmup: int
    thinning: int
    seconds: Seconds
    interrupted: bool = False
    model: Callable[..., Any] | None = None
    data: dict[str, Any] = field(default_factory=dict)
    labels: Labels = field(default_factory=Labels)
    dtype: np.dtype = field(default_factory=lambda: np.dtype(np.float64))
    running: "Running | None" = None
    superchains: int | None = None
    num_requested: int = 0
    notes: dict[str, Any] = field(default_factory=dict)
    recipe: Recipe | None = None

    @property
    def num_chains(self) -> int:
        return len(self.chain_keys)

    @property
    def num_samples(self) -> int:
        """The number of draws in each chain."""
        return max(0, (self.iterations - self.num_warmup) // self.thinning)

    @property
    def model_name(self) -> str | None:
        """The model's function as `module:name`, which a fit loaded without it still knows."""
        return self.recipe.model_name if self.recipe else None

    def summary(self, sites: Sequence[str] | str | None = None) -> "Summary":
        """Means, standard errors, quantiles, effective sample sizes and R-hat of stored sites."""
        from gibbs_jax.diagnostics import summarize

        self._check_stored(sites)
        start = self.num_warmup + self.thinning
        return summarize(self.draws, start, self.thinning, sites=sites, labels=self.labels)

    def plot(self, kind: str = "trace", sites: Sequence[str] | None = None) -> "Figure":
        """A matplotlib figure: "predictive", or a kind that `gibbs_jax.diagnostics.plot` lists."""
        self._check_stored(sites)
        if kind == "predictive":
            from gibbs_jax.interop.predictive import plot_predictive

            return plot_predictive(self, sites)
        from gibbs_jax.diagnostics import plot

        return plot(self.draws, kind=kind, sites=sites, labels=self.labels)

    def save(self, path: str | PathLike[str]) -> None:
        """Write one .npz file for `gibbs_jax.load`. A failure leaves `path` as it was."""
        from gibbs_jax.storage.fits import warn_about_unsaved, write_fit

        write_fit(self, path)
        warn_about_unsaved(self, stacklevel=2)

    def extend(
        self,
        num_samples: int,
        *,
        checkpoint: str | PathLike[str] | None = None,
        checkpoint_seconds: float = CHECKPOINT_SECONDS,
        devices: "Sequence[jax.Device] | None" = None,
        progress: bool = True,
    ) -> "Fit":
        """A new fit with `num_samples` more draws a chain, equal to one longer run.

        This fit stays as it is. The options are those of `sample`.
        """
        from gibbs_jax.driver.advancing import Settings
        from gibbs_jax.driver.extending import extend

        settings = Settings(checkpoint, checkpoint_seconds, devices, progress)
        return extend(self, num_samples, settings)

    def to_arviz(self, **options: Any) -> Any:
        """The fit in ArviZ's form; `gibbs_jax.interop.arviz.to_arviz` lists the options."""
        from gibbs_jax.interop.arviz import to_arviz

        self._check_stored(None)
        return to_arviz(self, **options)

    def to_csv(self, path: str | PathLike[str], sites: Sequence[str] | None = None) -> None:
        """Write the draws as one CSV table."""
        from gibbs_jax.interop.tables import write_csv

        self._check_stored(sites)
        write_csv(self, path, sites)

    def to_coda(self, stem: str | PathLike[str], sites: Sequence[str] | None = None) -> list[Path]:
        """Write the index and chain files that R's `coda::read.coda` reads, and list them."""
        from gibbs_jax.interop.tables import write_coda

        self._check_stored(sites)
        return write_coda(self, stem, sites)

    def _check_stored(self, sites: Sequence[str] | str | None) -> None:
        if not self.num_samples:
            raise ValueError(
                f"This fit has no draws yet: it stopped after {self.iterations:,} sweeps, and "
                f"warm-up takes {self.num_warmup:,}. Repeat the call that wrote it, or extend it."
            )
        summarised = [name for name in self.running or () if name not in self.draws]
        named = [sites] if isinstance(sites, str) else sites or ()
        if absent := [name for name in summarised if name in named or not self.draws]:
            raise ValueError(
                f"The draws of site {absent[0]!r} were not stored. `fit.running` has its summary; "
                "to store them, name it in `keep`."
            )

    def __repr__(self) -> str:
        from gibbs_jax.diagnostics.elements import site_names

        names = site_names(self.draws, None, self.labels)
        sites = [f"{name}{list(self.draws[name].shape[2:]) or ''}" for name in names]
        if self.running:
            sites.append(f"running summaries of {', '.join(self.running)}")
        return f"Fit({self.num_chains} chains of {self.num_samples} draws: {', '.join(sites)})"
