"""The table of posterior statistics, for a terminal, a notebook or a data frame."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from gibbs_jax.diagnostics.elements import (
    BLOCK_VALUES,
    Draws,
    Sites,
    checked,
    chosen,
    element_name,
    element_names,
    over_blocks,
    standardized,
    unknown_site,
)
from gibbs_jax.diagnostics.mixing import Mixing, quantile, spectral_se
from gibbs_jax.diagnostics.relabelling import relabelling
from gibbs_jax.diagnostics.tables import (
    Parts,
    Printed,
    Table,
    as_plain_text,
    shortened,
)
from gibbs_jax.errors import Message
from gibbs_jax.labels import Labels, listed

if TYPE_CHECKING:
    import pandas

MOMENTS = {"mean": "Mean", "sd": "SD", "naive_se": "Naive SE", "time_series_se": "Time-series SE"}
MIXING = {"ess_bulk": "Bulk ESS", "ess_tail": "Tail ESS", "rhat": "R-hat"}
QUANTILES = {"2.5%": 0.025, "25%": 0.25, "50%": 0.5, "75%": 0.75, "97.5%": 0.975}
COLUMNS = (*MOMENTS, *MIXING, *QUANTILES)

MAX_ROWS = 60
MAX_FIXED = 8  # constant elements of one node that are printed
SAMPLE_ROWS = 5  # of a site that does not fit
MAX_PLAIN = 1e9  # Below it, a whole number is no longer than one with an exponent.
MAX_LETTERS = 48  # of a name, unless every row is asked for

Statistics = Mapping[str, Mapping[str, np.ndarray]]  # By site and name, in the shape of the site.


@dataclass(frozen=True, eq=False, repr=False)
class Summary(Printed):
    """What coda's `summary` reports, with effective sample sizes and R-hat.

    `summary["mu"]["mean"]` is a statistic in the shape of its site. An element's name, such as
    `"beta[age]"`, gives that element's. The statistics are:

    - `mean`, `sd`, and the quantiles `2.5%`, `25%`, `50%`, `75%` and `97.5%`, interpolated as in R.
    - `naive_se`, the mean's error if the draws were independent, and `time_series_se`, its error
      from the spectral density at zero of an autoregression chosen by AIC.
    - `ess_bulk`, of the ranks, and `ess_tail`, the smaller of those for the 5% and 95% quantiles.
    - `rhat`, the larger of the rank-normalised split R-hats of location and spread. Over 100 it is
      printed as `>100`.

    Unlike coda's and ArviZ's, they do not change with the scale of the draws, however tiny. ESS and
    R-hat are NaN for an element that is constant, is not finite, or has under four draws a chain.
    """

    statistics: dict[str, dict[str, np.ndarray]]
    num_chains: int
    num_samples: int
    start: int = 1
    thinning: int = 1
    labels: Labels = field(default_factory=Labels)

    def __getitem__(self, site: str) -> dict[str, np.ndarray]:
        if site in self.statistics:
            return self.statistics[site]
        names, columns = _flattened(self.statistics, self.labels)
        if site not in names:
            raise KeyError(str(unknown_site(site, self.statistics)))
        return {column: values[names.index(site)] for column, values in columns.items()}

    def to_frame(self) -> "pandas.DataFrame":
        """Every element as a row of a pandas data frame."""
        return as_frame(self.statistics, self.labels)

    def to_text(self, max_rows: int | None = MAX_ROWS) -> str:
        """The printed form. Beyond `max_rows`, large sites show their first and worst elements.

        Long names are then cut in the middle, but never so that two become the same.
        """
        return as_plain_text(self._parts(max_rows))

    def tables(self, max_rows: int | None = MAX_ROWS) -> tuple[list[Table], list[str]]:
        """The cells of the two printed tables, and a line on the rows left out, if any are."""
        headings = MOMENTS | MIXING, {name: name for name in QUANTILES}
        return as_tables(self.statistics, self.labels, max_rows, *headings)

    def _parts(self, max_rows: int | None = MAX_ROWS) -> Parts:
        (first, second), note = self.tables(max_rows)
        header = (
            f"Iterations = {self.start}:{self.start + (self.num_samples - 1) * self.thinning}\n"
            f"Thinning interval = {self.thinning}\n"
            f"Number of chains = {self.num_chains}\n"
            f"Sample size per chain = {self.num_samples}"
        )
        parts: Parts = [header, "1. Mean, spread, standard error of the mean, and mixing:", first]
        parts += ["2. Quantiles:", second, *note]
        if priors := [f"{name} ~ {prior}" for name, prior in self.labels.priors.items()]:
            if max_rows is not None and len(priors) > max_rows:
                priors[max_rows:] = [f"And {len(priors) - max_rows:,} more, in `labels.priors`."]
            parts += ["Priors:", "\n".join(priors)]
        return [*parts, "\n".join(self.labels.notes)] if self.labels.notes else parts


def _flattened(statistics: Statistics, labels: Labels) -> tuple[list[str], dict[str, np.ndarray]]:
    """The names of all elements, and each statistic along them."""
    sites = statistics.items()
    names = [x for site, own in sites for x in element_names(site, own["mean"].shape, labels)]
    columns = next(iter(statistics.values()))
    return names, {x: np.concatenate([np.ravel(own[x]) for _, own in sites]) for x in columns}


def as_frame(statistics: Statistics, labels: Labels) -> "pandas.DataFrame":
    import pandas

    names, columns = _flattened(statistics, labels)
    return pandas.DataFrame(columns, index=pandas.Index(names, name="variable"))


def as_tables(
    statistics: Statistics, labels: Labels, max_rows: int | None, *headings: Mapping[str, str]
) -> tuple[list[Table], list[str]]:
    """A table for each set of headings, and a line on the rows left out, if any are."""
    places, rhats = {}, []
    for site, own in statistics.items():
        is_fixed = np.equal(own["sd"], 0)  # Many such are the observed part of a node.
        is_dull = np.isnan(own["mean"]) | is_fixed & (is_fixed.sum() > MAX_FIXED)
        places[site] = np.flatnonzero(~is_dull | (site not in labels.partial))
        rhats.append(np.ravel(own.get("nested_rhat", own["rhat"]))[places[site]])
    names, rows = [], []
    for (site, own), shown in zip(statistics.items(), _shown(rhats, max_rows), strict=True):
        for place in places[site][shown]:
            names.append(element_name(site, own["mean"].shape, place, labels))
            rows.append(as_cells({column: float(x.flat[place]) for column, x in own.items()}))
    heads = shortened(names, sys.maxsize if max_rows is None else MAX_LETTERS)
    tables = [[["", *columns.values()]] for columns in headings]
    for table, columns in zip(tables, headings, strict=True):
        table += ([head, *(row[x] for x in columns)] for head, row in zip(heads, rows, strict=True))
    total = sum(map(len, rhats))
    template = (
        "Showing {:,} of {:,} elements: of a large site, the first and the one with the largest "
        "R-hat. For all, use {to_text(max_rows=None)}."
    )
    return tables, [Message(template, len(rows), total)] if len(rows) < total else []


def _shown(rhats: Sequence[np.ndarray], max_rows: int | None) -> list[list[int]]:
    """For each site, the elements to print: all if there is room, or else its first and its worst.

    Sites stay whole from the smallest up. Thousands of group effects must not crowd out the
    twentieth coefficient.
    """
    sizes = np.array([len(each) for each in rhats])
    if max_rows is None or sizes.sum() <= max_rows:
        return [list(range(size)) for size in sizes]
    samples = range(1, SAMPLE_ROWS + 1)
    counts = np.minimum(
        sizes, max((n for n in samples if np.minimum(sizes, n).sum() <= max_rows), default=1)
    )
    for site in np.argsort(sizes, kind="stable"):
        if counts.sum() - counts[site] + sizes[site] <= max_rows:
            counts[site] = sizes[site]
    scores = [np.nan_to_num(each) for each in rhats]
    shown = [
        [*range(count - 1), max(count - 1, int(score.argmax()))] if count else []
        for count, score in zip(map(int, counts), scores, strict=True)
    ]
    if len(shown) > max_rows:  # Even one row for each site is too many.
        rest = range(max(max_rows, 1) - 1, len(shown))
        worst = max(rest, key=lambda site: scores[site].max(initial=0))
        shown[rest.start :] = [shown[site] if site == worst else [] for site in rest]
    return shown


def rhat_text(rhat: float) -> str:
    """Beyond 100, chains hardly move, and the digits say only how their spread was rounded."""
    return ">100" if rhat > 100 else f"{rhat:.3f}"


def as_cells(row: Mapping[str, float]) -> dict[str, str]:
    """One element's statistics as text, with enough digits to show a spread far from zero."""
    mean, sd = abs(row["mean"]), row["sd"]
    digits = min(16, 4 + int(np.log10(mean / sd))) if 0 < sd < mean < np.inf else 4

    def cell(column: str, value: float) -> str:
        if np.isnan(value):
            return "NA"
        if column.startswith("ess") or column.endswith("rhat"):
            return f"{value:.0f}" if column.startswith("ess") else rhat_text(value)
        text = format(value, f".{digits if column == 'mean' or column in QUANTILES else 4}g")
        return format(value, ".0f") if "e+" in text and abs(value) < MAX_PLAIN else text

    return {column: cell(column, value) for column, value in row.items()}


def summarize(
    draws: Draws,
    start: int = 1,
    thinning: int = 1,
    *,
    sites: Sites = None,
    labels: Labels | None = None,
    relabel: str | None = None,
) -> Summary:
    """Summarise draws shaped (chain, draw, ...). `start` numbers the first stored iteration.

    `sites` names the sites to summarise: by default, all that `labels` does not hide. `relabel`
    names a site by which to undo switches of labels or signs first, as the function `relabel` does.
    """
    labels = labels or Labels()
    if relabel is not None:
        undo = relabelling(draws := checked(draws), relabel)
        changed = [site for site in undo.actions if site not in labels.hidden]
        note = f"Relabelled by {relabel!r}: {listed(changed) or 'no site had switched'}."
        draws, labels = undo(draws), replace(labels, notes=(*labels.notes, note))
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
    return Summary(statistics, chains, samples, start, thinning, labels)


def _statistics(series: np.ndarray) -> np.ndarray:
    """One row for each of COLUMNS."""
    size = series[0].size
    unit, scale = standardized(series)
    sd = scale * unit.std(axis=(1, 2)) * np.sqrt(np.divide(size, size - 1))
    mixing = Mixing(series)
    moments = series.mean(axis=(1, 2)), sd, sd / np.sqrt(size), spectral_se(unit, scale)
    figures = mixing.ess_bulk(), mixing.ess_tail(), mixing.rhat()
    return np.array([*moments, *figures, *quantiles_of(series, mixing.ordered)])


def quantiles_of(series: np.ndarray, ordered: np.ndarray | None = None) -> np.ndarray:
    """A row for each of QUANTILES. `ordered` has each element's draws, if they are sorted."""
    ordered = np.sort(series.reshape(len(series), -1)) if ordered is None else ordered
    found = [quantile(ordered, p) for p in QUANTILES.values()]
    return np.where(np.isnan(ordered[:, -1]), np.nan, found)
