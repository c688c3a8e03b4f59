"""The result of `sample`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from os import PathLike
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gibbs_jax.labels import Labels

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from gibbs_jax.diagnostics import Summary
    from gibbs_jax.engine import Sampler


class ConvergenceWarning(UserWarning):
    """The draws may not represent the posterior."""


class Seconds(NamedTuple):
    """Where the wall-clock time of a `sample` call went. `compile` includes tracing."""

    compile: float
    warmup: float
    sampling: float


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """Draws from the posterior, and where the chains stopped.

    Attributes:
        draws: A NumPy array for each site, shaped (chain, draw, ...).
        stats: What the steps report, such as acceptance rates, with one value a chain.
        sampler: The float64 sampler that made the draws.
        last_state: Each chain's state after its last sweep, tuning included, chain axis first.
        chain_keys: Each chain's key, as `jax.random.key_data`.
        iterations: The number of sweeps that each chain has made, warm-up included.
        interrupted: Whether Ctrl-C ended the run early.
        model: The NumPyro model; None for a hand-written sampler, or a fit loaded without it.
        data: The model's keyword arguments.
        labels: The model's names for axes and elements, and its priors in words.
    """

    draws: dict[str, np.ndarray]
    stats: dict[str, np.ndarray]
    sampler: "Sampler"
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

    @property
    def num_chains(self) -> int:
        return len(self.chain_keys)

    @property
    def num_samples(self) -> int:
        """The number of draws in each chain."""
        return (self.iterations - self.num_warmup) // self.thinning

    def summary(self) -> "Summary":
        """Means, standard errors, quantiles, effective sample sizes and R-hat of every site."""
        from gibbs_jax.diagnostics import summarize

        return summarize(self.draws, start=self.num_warmup + self.thinning, thinning=self.thinning)

    def plot(self, kind: str = "trace", sites: Sequence[str] | None = None) -> "Figure":
        """A matplotlib figure: "predictive", or a kind that `gibbs_jax.diagnostics.plot` lists."""
        if kind == "predictive":
            from gibbs_jax.interop.predictive import plot_predictive

            return plot_predictive(self, sites)
        from gibbs_jax.diagnostics import plot

        return plot(self.draws, kind=kind, sites=sites)

    def to_arviz(self, **options: Any) -> Any:
        """The fit in ArviZ's form; `gibbs_jax.interop.arviz.to_arviz` lists the options."""
        from gibbs_jax.interop.arviz import to_arviz

        return to_arviz(self, **options)

    def to_csv(self, path: str | PathLike[str], **options: Any) -> Any:
        """Write the draws as one CSV table."""
        from gibbs_jax.interop.tables import write_csv

        return write_csv(self, path, **options)

    def to_coda(self, stem: str | PathLike[str], **options: Any) -> Any:
        """Write the draws as the index and chain files that R's `coda::read.coda` reads."""
        from gibbs_jax.interop.tables import write_coda

        return write_coda(self, stem, **options)

    def __repr__(self) -> str:
        sites = ", ".join(
            f"{name}{list(value.shape[2:]) or ''}" for name, value in self.draws.items()
        )
        return f"Fit({self.num_chains} chains of {self.num_samples} draws: {sites})"
