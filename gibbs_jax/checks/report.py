"""What a check returns, and how many test statistics become one verdict."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from html import escape
from statistics import NormalDist
from textwrap import fill
from typing import Literal, NamedTuple

import numpy as np

from gibbs_jax.diagnostics.tables import Table, html_table, text_table

Verdict = Literal["passed", "failed", "inconclusive"]

ROWS_SHOWN = 6


class Inconclusive(Exception):
    """Ends a check that cannot be made; the message becomes the report's reason."""


class Discrepancy(NamedTuple):
    """One statistic's distance from what a correct sampler gives, in Monte Carlo errors."""

    site: str
    statistic: str
    z: float


class Scores(NamedTuple):
    """A family of z-scores. `label(i)` gives the site and statistic of the i-th."""

    z: np.ndarray
    label: Callable[[int], tuple[str, str]]


class Evidence(NamedTuple):
    """The largest of `tested` discrepancies, and the limit that chance explains."""

    largest: tuple[Discrepancy, ...] = ()
    tested: int = 0
    limit: float = float("nan")

    @property
    def max_z(self) -> float:
        return abs(self.largest[0].z) if self.largest else 0.0

    @property
    def rejects(self) -> bool:
        return self.max_z > self.limit

    def __str__(self) -> str:
        worst = self.largest[0]
        return (
            f"The largest of {self.tested:,} discrepancies is {self.max_z:.1f} Monte Carlo errors, "
            f"in the {worst.statistic}; chance explains up to {self.limit:.1f}."
        )


def weigh(families: Iterable[Scores], false_alarm_rate: float) -> Evidence:
    """Bonferroni's correction over all scores. NaN marks a statistic that never varied."""
    found: list[Discrepancy] = []
    count = 0
    for z, label in families:
        tested = np.flatnonzero(~np.isnan(z))
        count += len(tested)
        worst = tested[np.argsort(-np.abs(z[tested]))[:ROWS_SHOWN]]
        found += [Discrepancy(*label(i), float(z[i])) for i in worst]
    if not count:
        raise Inconclusive("Nothing varied, so there was nothing to compare.")
    limit = -NormalDist().inv_cdf(false_alarm_rate / (2 * count))
    largest: dict[str, Discrepancy] = {}
    for row in sorted(found, key=lambda row: -abs(row.z)):
        largest.setdefault(row.statistic, row)
    return Evidence(tuple(largest.values()), count, limit)


def self_normalized(total: np.ndarray, squares: np.ndarray) -> np.ndarray:
    """The z-score of independent terms with mean zero, from their sum and sum of squares.

    Unlike a t statistic, it cannot be large when only a few of the terms are not zero.
    """
    return total / np.sqrt(np.where(squares > 0, squares, np.nan))


@dataclass(frozen=True, eq=False, repr=False)
class Report:
    """The outcome of a check. It is true only if the check passed.

    Attributes:
        verdict: "passed", "failed" or "inconclusive".
        reason: Why, in a sentence or two.
        sites: The sites at fault, if the check failed.
        evidence: The largest discrepancies, their number and their limit.
    """

    title: str
    verdict: Verdict
    reason: str
    sites: tuple[str, ...] = ()
    evidence: Evidence = Evidence()  # noqa: RUF009

    @property
    def passed(self) -> bool:
        return self.verdict == "passed"

    def __bool__(self) -> bool:
        return self.passed

    def _tables(self) -> list[Table]:
        rows = [[row.statistic, f"{row.z:+.1f}"] for row in self.evidence.largest[:ROWS_SHOWN]]
        return [[["Largest discrepancies", "z"], *rows]] if rows else []

    def __repr__(self) -> str:
        head = f"{self.title}: {self.verdict}\n{fill(self.reason, 96)}"
        return "\n\n".join([head, *map(text_table, self._tables())])

    def _repr_html_(self) -> str:
        head = f"<p><b>{self.title}: {self.verdict}</b><br>{escape(self.reason)}</p>"
        return "\n".join([head, *map(html_table, self._tables())])


def sites_at_fault(evidence: Evidence) -> tuple[str, ...]:
    rows = [row for row in evidence.largest if abs(row.z) > evidence.limit]
    return tuple(dict.fromkeys(row.site for row in rows if row.site))


def quoted(sites: Iterable[str]) -> str:
    return ", ".join(f"'{site}'" for site in sites)
