"""The result of `sample_batch`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from gibbs_jax.diagnostics.convergence import MIN_ESS
from gibbs_jax.diagnostics.elements import element_names, over_blocks, standardized
from gibbs_jax.diagnostics.mixing import Mixing, quantile
from gibbs_jax.diagnostics.summary import QUANTILES
from gibbs_jax.labels import Labels

if TYPE_CHECKING:
    import pandas

STATISTICS = ("mean", "sd", *QUANTILES, "ess_bulk", "rhat")
Statistics = dict[str, np.ndarray]


@dataclass(frozen=True, eq=False, repr=False)
class Batch:
    """Every member's posterior. `batch["mu"]["mean"]` is shaped (member, ...).

    Attributes:
        statistics: For each site, its mean, sd, quantiles, bulk ESS and R-hat.
        draws: For each site, an array shaped (member, chain, draw, ...), if they were kept.
        stats: What the steps report, such as acceptance rates, shaped (member, chain).
        converged: Whether each member has mixed, with no divergence or failure.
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


def summarized(draws: np.ndarray) -> Statistics:
    """The statistics of draws shaped (member, chain, draw, ...), each shaped (member, ...)."""
    table = over_blocks(_of_block, np.moveaxis(draws, 0, 2))
    shape = (len(STATISTICS), len(draws), *draws.shape[3:])
    return dict(zip(STATISTICS, table.reshape(shape), strict=True))


def _of_block(series: np.ndarray) -> np.ndarray:
    mixing, (unit, scale) = Mixing(series), standardized(series)
    quantiles = (quantile(mixing.ordered, p) for p in QUANTILES.values())
    sd = scale * unit.std(axis=(1, 2), ddof=1)
    return np.array([series.mean(axis=(1, 2)), sd, *quantiles, mixing.ess_bulk(), mixing.rhat()])


def has_mixed(site: Statistics, dtype: np.dtype, max_rhat: float) -> np.ndarray:
    """For each member, whether a site passes. Some elements may be constant, but no real site."""
    is_real = dtype.kind == "f"
    rounding = 4 * np.finfo(dtype).eps * np.abs(site["mean"]) if is_real else 0
    mixes = (site["rhat"] <= max_rhat) & (site["ess_bulk"] >= MIN_ESS)
    constant, mixes = (x.reshape(len(x), -1) for x in (site["sd"] <= rounding, mixes))
    is_stuck = constant.all(axis=1) & (is_real and constant.size > 0)
    return (constant | mixes).all(axis=1) & ~is_stuck
