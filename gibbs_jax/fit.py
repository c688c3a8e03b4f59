"""The result of `sample`, and `load`. Neither imports JAX until a model is needed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gibbs_jax.diagnostics import Summary, plot, summarize
from gibbs_jax.diagnostics.elements import site_names
from gibbs_jax.storage.archive import read_fit, warn_about_unsaved, write_fit
from gibbs_jax.storage.atomic import PathLike
from gibbs_jax.storage.record import Record

if TYPE_CHECKING:
    import jax
    from matplotlib.figure import Figure

    from gibbs_jax.engine import Sampler

CHECKPOINT_SECONDS = 30.0


@dataclass(frozen=True, eq=False, repr=False)
class Fit(Record):
    """Draws from the posterior, and where the chains stopped. `Record` lists its attributes."""

    def summary(self, sites: Sequence[str] | str | None = None) -> Summary:
        """Means, standard errors, quantiles, effective sample sizes and R-hat of stored sites."""
        self._check_stored(sites)
        start = self.num_warmup + self.thinning
        return summarize(self.draws, start, self.thinning, sites=sites, labels=self.labels)

    def plot(self, kind: str = "trace", sites: Sequence[str] | None = None) -> "Figure":
        """A matplotlib figure: "predictive", or a kind that `gibbs_jax.diagnostics.plot` lists."""
        self._check_stored(sites)
        if kind == "predictive":
            from gibbs_jax.interop.predictive import plot_predictive

            return plot_predictive(self, sites)
        return plot(self.draws, kind=kind, sites=sites, labels=self.labels)

    def save(self, path: PathLike) -> None:
        """Write one .npz file for `gibbs_jax.load`. A failure leaves `path` as it was.

        Ctrl-C takes effect once the file is complete.
        """
        write_fit(self, path)
        warn_about_unsaved(self, stacklevel=2)

    def extend(
        self,
        num_samples: int,
        *,
        checkpoint: PathLike | None = None,
        checkpoint_seconds: float = CHECKPOINT_SECONDS,
        devices: "Sequence[jax.Device] | None" = None,
        progress: bool = True,
    ) -> "Fit":
        """A new fit with `num_samples` more draws a chain, equal to one longer run.

        Under another plan than the fit was made with, the chains are first tuned again, which
        `retuned` records. This fit stays as it is. The options are those of `sample`.
        """
        from gibbs_jax.driver.advancing import Settings, extend

        settings = Settings(checkpoint, checkpoint_seconds, devices, progress)
        return extend(self, num_samples, settings)

    def to_arviz(self, **options: Any) -> Any:
        """The fit in ArviZ's form; `gibbs_jax.interop.arviz.to_arviz` lists the options."""
        from gibbs_jax.interop.arviz import to_arviz

        self._check_stored(None)
        return to_arviz(self, **options)

    def to_csv(self, path: PathLike, sites: Sequence[str] | None = None) -> None:
        """Write the draws as one CSV table."""
        from gibbs_jax.interop.tables import write_csv

        self._check_stored(sites)
        write_csv(self, path, sites)

    def to_coda(self, stem: PathLike, sites: Sequence[str] | None = None) -> list[Path]:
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
        names = site_names(self.draws, None, self.labels)
        sites = [f"{name}{list(self.draws[name].shape[2:]) or ''}" for name in names]
        if self.running:
            sites.append(f"running summaries of {', '.join(self.running)}")
        return f"Fit({self.num_chains} chains of {self.num_samples} draws: {', '.join(sites)})"


def load(
    path: PathLike,
    model: "Callable[..., Any] | Sampler | None" = None,
    data: Mapping[str, Any] | None = None,
) -> Fit:
    """Read a fit that `Fit.save` or a checkpoint wrote.

    Args:
        path: The file.
        model: The NumPyro model or the `Sampler` that made the fit. Summaries and plots of the
            draws need none; `extend` and predictions do.
        data: Arguments of the model that the file could not hold. It holds the others.

    Raises:
        FileError: The file is damaged, is no fit, or has a newer format.
        MismatchError: The model or data are not those that made the draws.
    """
    if model is None and data is not None:
        raise ValueError("`data` are arguments for a model. Pass `model` too, or leave them out.")
    fit = Fit(**vars(read_fit(path)))
    if model is None:
        return fit
    from gibbs_jax.driver.resuming import with_model

    return with_model(fit, model, data, str(path))
