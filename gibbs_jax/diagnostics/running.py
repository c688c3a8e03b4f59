"""Means, variances and convergence diagnostics of draws that are not stored."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from html import escape
from typing import TYPE_CHECKING

import numpy as np

from gibbs_jax.diagnostics import nested
from gibbs_jax.diagnostics.convergence import MIN_DRAWS, MIN_ESS, rhat_limit
from gibbs_jax.diagnostics.elements import (
    BLOCK_VALUES,
    element_name,
    element_names,
    site_names,
    unknown_site,
)
from gibbs_jax.diagnostics.summary import MAX_ROWS, as_cells, left_out, shown_elements
from gibbs_jax.diagnostics.sums import ENOUGH_BATCHES, Sums, batch_length, most_batches
from gibbs_jax.diagnostics.tables import Table, html_table, text_table
from gibbs_jax.errors import Message
from gibbs_jax.labels import Labels

if TYPE_CHECKING:
    import pandas

_HEADINGS = {
    "mean": "Mean",
    "sd": "SD",
    "mcse": "MCSE",
    "ess": "ESS",
    "rhat": "R-hat",
    "nested_rhat": "Nested R-hat",
}


@dataclass(frozen=True, eq=False, repr=False)
class Running(Mapping[str, dict[str, np.ndarray]]):
    """Running summaries by site. `running["z"]["mean"]` is a statistic in the shape of its site.

    The statistics are `mean`, `variance`, `sd`, `mcse` and `ess` (both of the mean, by batch
    means), split `rhat`, and with superchains `nested_rhat`.
    """

    sums: dict[str, Sums]
    num_samples: int
    superchains: int | None = None
    labels: Labels = field(default_factory=Labels)
    _found: dict[str, dict[str, np.ndarray]] = field(default_factory=dict, init=False)

    __eq__, __hash__ = object.__eq__, object.__hash__

    @property
    def num_chains(self) -> int:
        return len(next(iter(self.sums.values())).first)

    def __iter__(self) -> Iterator[str]:
        return iter(self.sums)

    def __contains__(self, site: object) -> bool:
        return site in self.sums

    def __len__(self) -> int:
        return len(self.sums)

    def __getitem__(self, site: str) -> dict[str, np.ndarray]:
        if site not in self.sums:
            raise KeyError(str(unknown_site(site, self.sums)))
        shape = self.sums[site].first.shape[1:]
        public = (name for name in self._flat(site) if not name.startswith("_"))
        return {name: self._flat(site)[name].reshape(shape)[()] for name in public}

    def to_frame(self) -> "pandas.DataFrame":
        """Every element as a row of a pandas data frame."""
        import pandas

        def frame(site: str) -> pandas.DataFrame:
            names = element_names(site, self.sums[site].first.shape[1:], self.labels)
            columns = {name: np.ravel(values) for name, values in self[site].items()}
            return pandas.DataFrame(columns, pandas.Index(names, name="variable"))

        return pandas.concat(map(frame, site_names(self.sums, None, self.labels)))

    def to_text(self, max_rows: int | None = MAX_ROWS) -> str:
        """The printed form. Beyond `max_rows`, large sites show their first and worst elements."""
        table, notes = self._table(max_rows)
        return Message.lines([self._title(), text_table(table), *notes], "\n\n")

    def __repr__(self) -> str:
        return self.to_text()

    def _repr_html_(self) -> str:
        table, notes = self._table(MAX_ROWS)
        paragraphs = "".join(f"<p>{escape(note)}</p>" for note in notes)
        return f"<p><b>{self._title()}</b></p>{html_table(table)}{paragraphs}"

    def problems(self, sites: list[str]) -> list[str]:
        """One line for each of these sites that is stuck or has not mixed."""
        sites = [site for site in sites if self.sums[site].first.size]
        elements = sum(self.sums[site].first[0].size for site in sites)
        found = {site: self._problem(site, elements) for site in sites}
        return [f"Site '{site}': {problem}." for site, problem in found.items() if problem]

    def _problem(self, site: str, elements: int) -> str | None:
        first, found = self.sums[site].first, self._flat(site)
        index, fault = 0, None
        moves = found["sd"] > 4 * np.spacing(np.abs(found["mean"]))  # More than by rounding.
        if not (finite := np.isfinite(self.sums[site].squares).all(axis=0)).all():
            index, fault = int(finite.argmin()), "has draws that are not finite, or beyond 1e154"
        elif not self.superchains and self.num_samples < MIN_DRAWS:
            return f"{self.num_samples} draws a chain are too few to judge convergence"
        elif not moves.any() and first.dtype.kind == "f":
            return "every draw is the same, so the sampler never moved it"
        elif self.superchains:
            names = "nested_rhat", "_ratio", "ess"
            figures = nested.Nested(*(np.where(moves, found[name], np.nan) for name in names))
            index, fault = nested.verdict(figures, self.num_chains, self.superchains, elements)
        else:
            limit = rhat_limit(self.num_chains, elements)
            bad = moves & ((found["rhat"] > limit) | (found["ess"] < MIN_ESS))
            index = int(np.where(bad, found["rhat"], -np.inf).argmax())
            figures_text = f"R-hat {found['rhat'][index]:.3f}, ESS {found['ess'][index]:.0f}"
            fault = f"has not mixed ({figures_text})" if bad.any() else None
        name = element_name(site, first.shape[1:], index, self.labels) if first.ndim > 1 else "it"
        return fault and f"{name} {fault}"

    def _flat(self, site: str) -> dict[str, np.ndarray]:
        if site not in self._found:
            sums = self.sums[site]
            size = sums.first[0].size
            first, squares = (x.reshape(len(x), size) for x in (sums.first, sums.squares))
            batches = sums.batches.reshape(*sums.batches.shape[:2], size)
            step = max(1, BLOCK_VALUES // (len(first) * most_batches(len(first))))
            with np.errstate(all="ignore"):
                parts = [
                    self._statistics(
                        Sums(*(x[..., i : i + step] for x in (first, batches, squares)))
                    )
                    for i in range(0, max(size, 1), step)
                ]
            self._found[site] = {k: np.concatenate([part[k] for part in parts]) for k in parts[0]}
        return self._found[site]

    def _statistics(self, sums: Sums) -> dict[str, np.ndarray]:
        """Of sums whose last axis is the element."""
        chains, draws, count = len(sums.first), np.float64(self.num_samples), sums.batches.shape[1]
        length = batch_length(self.num_samples, chains)
        lengths = np.minimum(length, draws - length * np.arange(count))[:, None]
        first = sums.first.astype(float) if count else np.full(sums.first.shape, np.nan)
        totals = sums.batches.sum(axis=1)
        means = first - first[0] + totals / draws
        squares = np.maximum(sums.squares - totals**2 / draws, 0)
        centre = means.mean(axis=0)
        total = (squares + draws * (means - centre) ** 2).sum(axis=0)
        variance = total / (chains * draws - 1)

        # Batches are compared with the mean of all chains, so chains that disagree lower the ESS.
        excess = sums.batches + lengths * (first - first[0] - centre)[:, None]
        starts = np.arange(0, count, max(1, chains * count // ENOUGH_BATCHES))
        joined = np.add.reduceat(excess, starts, axis=1) ** 2 / np.add.reduceat(lengths, starts)
        long_run = joined.sum(axis=(0, 1)) / (chains * len(starts) - 1)

        # Each chain is split at the end of the batch that is nearest its middle.
        cut = round(draws / 2 / length)
        halves = slice(cut), slice(cut, None)
        between = sum(
            (excess[:, h].sum(axis=1) ** 2).sum(axis=0) / lengths[h].sum() for h in halves
        )
        within = np.maximum(total - between, 0) / (chains * (draws - 2))
        rhat = np.sqrt(1 + (between / (2 * chains - 1) / within - 1) / (draws / 2))
        found = {
            "mean": first[0] + centre,
            "variance": variance,
            "sd": np.sqrt(variance),
            "mcse": np.sqrt(long_run / (chains * draws)),
            "ess": chains * draws * variance / long_run,
            "rhat": rhat if draws >= 4 else np.full(len(centre), np.nan),
        }
        if self.superchains:
            figures = nested.from_moments(means, squares, self.num_samples, self.superchains)
            found |= {"nested_rhat": figures.rhat, "_ratio": figures.ratio}
        return found

    def _title(self) -> str:
        return f"Running summaries of {self.num_chains:,} chains of {self.num_samples:,} draws"

    def _table(self, max_rows: int | None) -> tuple[Table, list[str]]:
        sites = {site: self._flat(site) for site in site_names(self.sums, None, self.labels)}
        columns = list(_HEADINGS)[: None if self.superchains else -1]
        rhats = [found[columns[-1]] for found in sites.values()]
        table = [["", *(_HEADINGS[column] for column in columns)]]
        for (site, found), shown in zip(
            sites.items(), shown_elements(rhats, max_rows), strict=True
        ):
            for index in shown:
                name = element_name(site, self.sums[site].first.shape[1:], index, self.labels)
                cells = as_cells({column: float(found[column][index]) for column in columns})
                table.append([name, *cells.values()])
        return table, left_out(len(table) - 1, sum(map(len, rhats)))
