"""A table that ranks fits of the same data by how well they predict it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from gibbs_jax.diagnostics.elements import Sites
from gibbs_jax.diagnostics.tables import Parts, Printed, shortened
from gibbs_jax.errors import Message, MismatchError
from gibbs_jax.predictive.scores import Criterion, Score, score, standard_error
from gibbs_jax.predictive.units import UnknownUnitsError
from gibbs_jax.storage.record import Record

if TYPE_CHECKING:
    import pandas

COLUMNS = {
    "elpd": "elpd",
    "se": "SE",
    "difference": "Difference",
    "difference_se": "Its SE",
    "p": "Parameters",
    "doubtful": "Doubtful units",
}
MAX_LETTERS = 48


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Printed):
    """The result of `compare`. `comparison["name"]["difference"]` is one of its figures.

    Attributes:
        scores: Each fit's `Score` by its name, from the best to the worst.
    """

    scores: dict[str, Score]

    @property
    def best(self) -> str:
        """The name of the fit with the highest score."""
        return next(iter(self.scores))

    def __getitem__(self, name: str) -> dict[str, float]:
        own = self.scores[name]
        change = own.pointwise - self.scores[self.best].pointwise
        spread = standard_error(change, np.minimum(own.copies, self.scores[self.best].copies))
        figures = own.elpd, own.se, change.sum(), spread, own.p, own.doubtful.sum()
        return dict(zip(COLUMNS, map(float, figures), strict=True))

    def to_frame(self) -> pandas.DataFrame:
        """The table as a pandas data frame."""
        import pandas

        return pandas.DataFrame.from_dict({name: self[name] for name in self.scores}, "index")

    def _parts(self) -> Parts:
        first, table = self.scores[self.best], [["", *COLUMNS.values()]]
        for name, head in zip(self.scores, shortened([*self.scores], MAX_LETTERS), strict=True):
            *figures, doubtful = self[name].values()
            table.append([head, *(f"{x:.1f}" for x in figures), f"{doubtful:.0f}"])
        notes = ["Higher is better. A difference under 4, or under twice its SE, decides little."]
        notes += [
            Message("{}: {}", name, note) for name, own in self.scores.items() for note in own.notes
        ]
        title = f"{first.criterion.upper()} over {len(first.units):,} {first.unit_words}"
        return [title, table, Message.lines(notes)]


def compare(
    fits: Mapping[str, Record | Score],
    *,
    criterion: Criterion = "loo",
    by: Any = None,
    sites: Sites = None,
    draws: int | None = None,
) -> Comparison:
    """Rank fits of the same observations by their expected log predictive density.

    Args:
        fits: By name, fits or their results from `Fit.loo` or `Fit.waic`.
        criterion: "loo" or "waic".
        by: The units to leave out, as in `Fit.loo`. A name need be known to only one of the fits.
            By default, all fits get the largest units that any of them would choose.
        sites: The observed sites that count as data, as in `Fit.loo`.
        draws: About how many draws of each fit to use, as in `Fit.loo`.

    Raises:
        MismatchError: The fits are of different data, or the scores of different units or kinds.
    """
    if not isinstance(fits, Mapping) or len(fits) < 2:
        raise ValueError("Give two or more fits by name, as in compare({'a': fit, 'b': other}).")
    if criterion not in ("loo", "waic"):
        raise ValueError(f"criterion is {criterion!r}, but must be 'loo' or 'waic'.")
    if odd := [name for name, x in fits.items() if not isinstance(x, Record | Score)]:
        raise TypeError(f"{odd[0]!r} is neither a fit nor the result of its `loo` or `waic`.")
    named = {str(name): x for name, x in fits.items()}
    scores = {name: x for name, x in named.items() if isinstance(x, Score)}
    records = {name: x for name, x in named.items() if isinstance(x, Record)}
    unknown = []
    for name, fit in records.items():
        try:
            scores[name] = score(fit, criterion, by, sites, True, draws)
        except UnknownUnitsError as error:
            unknown.append(error)
    if not scores:
        raise unknown[0]
    _check_same_data(scores)
    leader, common = min(scores.items(), key=lambda pair: len(pair[1].units))
    for name, fit in records.items():
        if name not in scores or not _same_units(scores[name], common):
            own = score(fit, criterion, common.membership, sites, True, draws)
            scores[name] = replace(own, units=common.units, unit_words=common.unit_words)
    _check_same_data(scores)
    for name, own in scores.items():
        if own.criterion != common.criterion or not _same_units(own, common):
            raise MismatchError(
                Message(
                    "{!r} and {!r} are scores of different units or kinds. Pass the fits "
                    "themselves, or score both alike with the same {`by`}.",
                    *(leader, name),
                )
            )
    return Comparison(dict(sorted(scores.items(), key=lambda pair: -pair[1].elpd)))


def _same_units(one: Score, other: Score) -> bool:
    """An observation of one may be an event that holds several of the other's."""
    short, long = sorted((one.membership, other.membership), key=len)
    return np.array_equal(np.repeat(short, len(long) // len(short)), long)


def _check_same_data(scores: Mapping[str, Score]) -> None:
    (first, one), *others = scores.items()
    for name, other in others:
        if other.digest != one.digest:
            sizes = len(one.membership), len(other.membership)
            cause = "{:,} and {:,} observations".format(*sizes)
            if sizes[0] == sizes[1]:
                cause = "observations of different values, order or weights"
            raise MismatchError(
                f"{first!r} and {name!r} cannot be compared, as they have {cause}. Fit both to the "
                "same rows of the same response, without transforming it for only one of them."
            )
