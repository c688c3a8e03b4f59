"""Which statistics a check takes, how they become one verdict, and what it returns."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import combinations
from statistics import NormalDist
from textwrap import fill
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from gibbs_jax.diagnostics.elements import element_name, take
from gibbs_jax.diagnostics.tables import Parts, Printed, Table
from gibbs_jax.labels import Labels

Verdict = Literal["passed", "failed", "inconclusive"]

ROWS_SHOWN = 6
ALL_PAIRS_AMONG = 24
BLOCK_VALUES = 2**20
LOG_LIKELIHOOD, LOG_DENSITY = "log likelihood", "log density"  # As quantities that are compared.


class Inconclusive(ValueError):
    """Ends a check that cannot be made. Most checks return the message as their report's reason."""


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

    @property
    def at_fault(self) -> tuple[str, ...]:
        """The sites of the discrepancies beyond the limit, worst first."""
        return tuple(
            {row.site: None for row in self.largest if row.site and abs(row.z) > self.limit}
        )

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
class Report(Printed):
    """The outcome of a check. It is true only if the check passed.

    The limit is corrected for the number of statistics. A correct sampler fails about one
    cross-check or calibration in 1,000, and at most one of the other checks in 10,000.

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

    def _parts(self) -> Parts:
        return [f"{self.title}: {self.verdict}\n{fill(self.reason, 96)}", *self._tables()]


def site_at_fault(quantity: str) -> str:
    return "" if quantity in (LOG_LIKELIHOOD, LOG_DENSITY) else quantity


def quoted(sites: Iterable[str]) -> str:
    return ", ".join(f"'{site}'" for site in sites)


class Elements:
    """The scalar elements of arrays shaped (chain, draw, ...), numbered in one sequence."""

    def __init__(self, draws: dict[str, np.ndarray], labels: Labels | None = None) -> None:
        self.labels = labels
        self.shapes = {site: values.shape[2:] for site, values in draws.items()}
        self.sites = list(draws)
        sizes = [values[0, 0].size for values in draws.values()]
        self.count = sum(sizes)
        self.site_of = np.repeat(np.arange(len(sizes)), sizes)
        self.within = np.concatenate([np.arange(size) for size in sizes])
        self.length = int(np.prod(draws[self.sites[0]].shape[:2]))

    def label(self, index: int) -> tuple[str, str]:
        site = self.sites[self.site_of[index]]
        return site, element_name(site, self.shapes[site], self.within[index], self.labels)

    def scores(self, z: np.ndarray, statistic: str, *indices: np.ndarray, tail: str = "") -> Scores:
        """Of some elements or pairs, with labels such as "cross-moment of a and b[2]"."""

        def label(i: int) -> tuple[str, str]:
            sites, names = zip(*(self.label(index[i]) for index in indices), strict=True)
            return site_at_fault(sites[0]), f"{statistic} of {' and '.join(names)}{tail}"

        return Scores(z, label)

    def series(self, draws: dict[str, np.ndarray], indices: ArrayLike) -> np.ndarray:
        """The given elements' draws, shaped (chain, draw, element)."""
        indices = np.atleast_1d(indices)
        series = np.empty((*draws[self.sites[0]].shape[:2], len(indices)))
        for site in np.unique(self.site_of[indices]):
            own = self.site_of[indices] == site
            series[..., own] = take(draws[self.sites[site]], self.within[indices[own]])
        return series

    def spread(self, count: int) -> np.ndarray:
        """At most `count` elements, shared evenly among the sites."""
        return np.sort(np.argsort(self.within, kind="stable")[:count])

    def pairs(self) -> np.ndarray:
        """All pairs among the first few elements of each site, and all neighbours."""
        neighbours = zip(range(self.count - 1), range(1, self.count), strict=True)
        pairs = {*combinations(self.spread(ALL_PAIRS_AMONG).tolist(), 2), *neighbours}
        return np.array(sorted(pairs), int).reshape(-1, 2)

    def blocks(self, indices: np.ndarray) -> list[np.ndarray]:
        """`indices` in pieces whose draws take little memory."""
        step = max(1, BLOCK_VALUES // self.length)
        return [indices[first : first + step] for first in range(0, len(indices), step)]
