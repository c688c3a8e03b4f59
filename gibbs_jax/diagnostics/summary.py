"""The table of posterior statistics, for a terminal, a notebook or a data frame."""

import sys
from dataclasses import dataclass, field
from html import escape
from typing import TYPE_CHECKING

import numpy as np

from gibbs_jax.diagnostics.elements import (
    BLOCK_VALUES,
    Draws,
    Sites,
    chosen,
    element_names,
    over_blocks,
    standardized,
)
from gibbs_jax.diagnostics.mixing import Mixing, quantile
from gibbs_jax.diagnostics.spectrum import spectral_se
from gibbs_jax.diagnostics.tables import Table, html_table, shortened, text_table
from gibbs_jax.labels import Labels

if TYPE_CHECKING:
    import pandas

MOMENTS = {"mean": "Mean", "sd": "SD", "naive_se": "Naive SE", "time_series_se": "Time-series SE"}
MIXING = {"ess_bulk": "Bulk ESS", "ess_tail": "Tail ESS", "rhat": "R-hat"}
QUANTILES = {"2.5%": 0.025, "25%": 0.25, "50%": 0.5, "75%": 0.75, "97.5%": 0.975}
COLUMNS = (*MOMENTS, *MIXING, *QUANTILES)

MAX_ROWS = 60
MAX_LETTERS = 48  # of a name, unless every row is asked for


@dataclass(frozen=True, eq=False, repr=False)
class Summary:
    """What coda's `summary` reports, with effective sample sizes and R-hat.

    `summary["mu"]["mean"]` is a statistic in the shape of its site.
    """

    statistics: dict[str, dict[str, np.ndarray]]
    num_chains: int
    num_samples: int
    start: int = 1
    thinning: int = 1
    labels: Labels = field(default_factory=Labels)

    def __getitem__(self, site: str) -> dict[str, np.ndarray]:
        return self.statistics[site]

    def to_frame(self) -> "pandas.DataFrame":
        """Every element as a row of a pandas data frame."""
        import pandas

        names, columns = self._flat()
        return pandas.DataFrame(columns, index=pandas.Index(names, name="variable"))

    def to_text(self, max_rows: int | None = MAX_ROWS) -> str:
        """The printed form. Beyond `max_rows`, large sites show their first and worst elements."""
        tables, note = self._tables(max_rows)
        parts = ["\n".join(self._header())]
        parts += [f"{title}\n\n{text_table(table)}" for title, table in tables.items()]
        if priors := self._priors(max_rows):
            note.append("Priors:\n\n" + "\n".join(priors))
        if self.labels.notes:
            note.append("\n".join(self.labels.notes))
        return "\n\n".join(parts + note)

    def __repr__(self) -> str:
        return self.to_text()

    def _repr_html_(self) -> str:
        tables, note = self._tables(MAX_ROWS)
        parts = [f"<p>{'<br>'.join(self._header())}</p>"]
        parts += [f"<p><b>{title}</b></p>{html_table(table)}" for title, table in tables.items()]
        parts += [f"<p>{escape(line)}</p>" for line in note]
        if priors := self._priors(MAX_ROWS):
            parts.append(f"<p><b>Priors:</b></p><p>{'<br>'.join(map(escape, priors))}</p>")
        return "\n".join(parts + [f"<p>{escape(line)}</p>" for line in self.labels.notes])

    def _priors(self, max_rows: int | None) -> list[str]:
        lines = [f"{name} ~ {prior}" for name, prior in self.labels.priors.items()]
        if max_rows is not None and len(lines) > max_rows:
            lines[max_rows:] = [f"And {len(lines) - max_rows:,} more, in `labels.priors`."]
        return lines

    def _header(self) -> list[str]:
        end = self.start + (self.num_samples - 1) * self.thinning
        return [
            f"Iterations = {self.start}:{end}",
            f"Thinning interval = {self.thinning}",
            f"Number of chains = {self.num_chains}",
            f"Sample size per chain = {self.num_samples}",
        ]

    def _flat(self) -> tuple[list[str], dict[str, np.ndarray]]:
        sites = self.statistics
        shapes = {site: table["mean"].shape for site, table in sites.items()}
        names = [name for site in sites for name in element_names(site, shapes[site], self.labels)]
        return names, {
            column: np.concatenate([np.ravel(site[column]) for site in sites.values()])
            for column in COLUMNS
        }

    def _shown(self, max_rows: int | None) -> list[int]:
        """Rows to print. Small sites stay whole, and large ones share the room that is left."""
        sizes = np.array([site["mean"].size for site in self.statistics.values()])
        room = int(sizes.max())
        if max_rows is not None:
            shares = range(1, max_rows + 1)
            room = max((n for n in shares if np.minimum(sizes, n).sum() <= max_rows), default=1)
        rows: list[int] = []
        for end, size, site in zip(sizes.cumsum(), sizes, self.statistics.values(), strict=True):
            chosen = list(range(min(int(size), room)))
            if size > room:
                worst = int(np.nan_to_num(np.ravel(site["rhat"])).argmax())
                chosen[-1] = max(chosen[-1], worst)
            rows += [int(end - size) + index for index in chosen]
        if max_rows is not None and len(rows) > max_rows:
            rhats = np.concatenate([np.ravel(site["rhat"]) for site in self.statistics.values()])
            rest = rows[max(max_rows, 1) - 1 :]
            rows[-len(rest) :] = [rest[np.nan_to_num(rhats[rest]).argmax()]]
        return rows

    def _tables(self, max_rows: int | None) -> tuple[dict[str, Table], list[str]]:
        names, columns = self._flat()
        rows = self._shown(max_rows)
        first: Table = [["", *MOMENTS.values(), *MIXING.values()]]
        second: Table = [["", *QUANTILES]]
        heads = shortened(
            [names[row] for row in rows], sys.maxsize if max_rows is None else MAX_LETTERS
        )
        for row, head in zip(rows, heads, strict=True):
            cell = {column: float(values[row]) for column, values in columns.items()}
            digits = _digits(cell["mean"], cell["sd"])
            formats = dict.fromkeys(("mean", *QUANTILES), f".{digits}g")
            formats |= {"ess_bulk": ".0f", "ess_tail": ".0f", "rhat": ".3f"}
            text = {
                column: "NA" if np.isnan(value) else format(value, formats.get(column, ".4g"))
                for column, value in cell.items()
            }
            first.append([head, *(text[column] for column in (*MOMENTS, *MIXING))])
            second.append([head, *(text[column] for column in QUANTILES)])
        tables = {"1. Mean, spread, standard error of the mean, and mixing:": first}
        tables["2. Quantiles:"] = second
        if len(rows) == len(names):
            return tables, []
        return tables, [
            f"Showing {len(rows):,} of {len(names):,} elements: the first of each site, and the "
            "one with its largest R-hat."
        ]


def _digits(mean: float, sd: float) -> int:
    """Enough significant digits to show the spread of draws that lie far from zero."""
    if not 0 < sd < abs(mean) < np.inf:
        return 4
    return min(16, 4 + int(np.log10(abs(mean) / sd)))


def summarize(
    draws: Draws,
    start: int = 1,
    thinning: int = 1,
    *,
    sites: Sites = None,
    labels: Labels | None = None,
) -> Summary:
    """Summarise draws shaped (chain, draw, ...). `start` numbers the first stored iteration.

    `sites` names the sites to summarise: by default, all that `labels` does not hide.
    """
    arrays = chosen(draws, sites, labels)
    if not arrays:
        raise ValueError("There are no draws to summarise. Keep at least one site.")
    tables = {site: over_blocks(_statistics, x) for site, x in arrays.items() if x.ndim > 2}
    scalars = [site for site in arrays if site not in tables]
    chains, samples = next(iter(arrays.values())).shape[:2]
    step = max(1, 16 * BLOCK_VALUES // (chains * samples))
    for first in range(0, len(scalars), step):  # One at a time, each would cost a millisecond.
        batch = scalars[first : first + step]
        stacked = np.moveaxis(np.array([arrays[site] for site in batch], float), 0, 2)
        tables.update(zip(batch, over_blocks(_statistics, stacked).T, strict=True))
    statistics = {
        site: dict(zip(COLUMNS, tables[site].reshape(-1, *values.shape[2:]), strict=True))
        for site, values in arrays.items()
    }
    return Summary(statistics, chains, samples, start, thinning, labels or Labels())


def _statistics(series: np.ndarray) -> np.ndarray:
    """One row for each of COLUMNS."""
    size = series[0].size
    unit, scale = standardized(series)
    sd = scale * unit.std(axis=(1, 2)) * np.sqrt(np.divide(size, size - 1))
    mixing = Mixing(series)
    ordered = mixing.ordered
    return np.array(
        [
            *(series.mean(axis=(1, 2)), sd, sd / np.sqrt(size), spectral_se(unit, scale)),
            *(mixing.ess_bulk(), mixing.ess_tail(), mixing.rhat()),
            *(
                np.where(np.isnan(ordered[:, -1]), np.nan, quantile(ordered, p))
                for p in QUANTILES.values()
            ),
        ]
    )
