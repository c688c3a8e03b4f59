"""Nested R-hat, for many short chains (Margossian and others, 2024).

The chains of a superchain share their start. What is left of the starts then shows as a difference
between superchains, which is seen however short the chains are.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from gibbs_jax.diagnostics.convergence import MIN_ESS, MIN_RHAT_LIMIT
from gibbs_jax.diagnostics.elements import (
    Draws,
    chosen,
    element_name,
    over_blocks,
    per_element,
    standardized,
)
from gibbs_jax.diagnostics.mixing import normal_scores
from gibbs_jax.labels import Labels

_JUDGED_DRAWS = 1024  # of one element over all chains, as ranking them all would be slow


class Nested(NamedTuple):
    """For each element. `ratio` is the F statistic of the chains' means, grouped by superchain."""

    rhat: np.ndarray
    ratio: np.ndarray
    ess: np.ndarray


def nested_rhat(values: ArrayLike, superchains: int) -> np.ndarray:
    """Nested R-hat of draws shaped (chain, draw, ...), by element. One draw a chain is enough.

    The chains are taken as `superchains` equal runs of neighbours, as `sample` lays them out.
    """
    return per_element(lambda x: _of_series(standardized(x)[0], superchains).rhat, values)


def check_superchains(superchains: int, num_chains: int) -> None:
    if isinstance(superchains, bool) or not isinstance(superchains, int | np.integer):
        raise TypeError(f"superchains must be an integer, not {superchains!r}.")
    if not 2 <= superchains <= num_chains // 2 or num_chains % superchains:
        raise ValueError(
            f"{num_chains} chains cannot form {superchains} superchains. There must be at least 2 "
            "superchains, all with the same number of chains, and at least 2 chains in each."
        )


def from_moments(means: np.ndarray, squares: np.ndarray, draws: int, superchains: int) -> Nested:
    """From each chain's mean and its sum of squares about that mean, shaped (chain, element)."""
    chains = len(means)
    check_superchains(superchains, chains)
    members = chains // superchains
    grouped = means.reshape(superchains, members, -1)
    between = grouped.mean(axis=1).var(axis=0, ddof=1)
    among_members = grouped.var(axis=1, ddof=1).mean(axis=0)
    within = squares.mean(axis=0) / max(draws - 1, 1)
    spread = means.var(axis=0, ddof=1)
    return Nested(
        rhat=np.sqrt(1 + between / (among_members + within)),
        ratio=members * between / among_members,
        ess=chains * (spread + squares.mean(axis=0) / draws) / spread,
    )


def nested_problems(draws: Draws, superchains: int, labels: Labels | None = None) -> list[str]:
    """One line for each site that remembers its starts or has too few draws; empty if none does.

    It judges the ranks of the draws and of their distances from the median, as `rhat` does.
    """
    sites = chosen(draws, None, None)
    tests = 2 * sum(values[0, 0].size for values in sites.values())
    problems = []
    for site, values in sites.items():
        stride = -(-values.shape[1] // max(1, _JUDGED_DRAWS // len(values))) | 1
        figures = over_blocks(lambda block: _of_ranks(block, superchains), values[:, ::stride])
        found = Nested(*figures.swapaxes(0, 1))
        index, fault = verdict(found, len(values), superchains, tests)
        if fault:
            name = element_name(site, values.shape[2:], index, labels) if values.ndim > 2 else "it"
            problems.append(f"Site '{site}': {name} {fault}.")
        elif values.dtype.kind == "f" and np.isnan(found.rhat).all():
            problems.append(
                f"Site '{site}': every draw is the same, so the sampler never moved it."
            )
    return problems


def verdict(found: Nested, chains: int, superchains: int, tests: int) -> tuple[int, str | None]:
    """The worst element, and what is wrong with it. The last axis of `found` is the element.

    Chance alone lifts nested R-hat to about `sqrt(1 + superchains / chains)` for one draw a chain.
    So it counts only where the F test, at 1% over all `tests`, says that chance is not the cause.
    """
    from scipy.special import fdtri

    limit = fdtri(superchains - 1, chains - superchains, 1 - 0.01 / tests)
    is_real = (found.rhat > MIN_RHAT_LIMIT) & (found.ratio > limit)
    rhat = np.atleast_2d(np.where(is_real, found.rhat, 0)).max(axis=0)
    if rhat.any():
        return int(rhat.argmax()), f"still depends on its start (nested R-hat {rhat.max():.3f})"
    ess = np.atleast_2d(np.where(np.isnan(found.ess), np.inf, found.ess)).min(axis=0)
    if ess.min() < MIN_ESS:
        return int(ess.argmin()), f"has too few draws (ESS {ess.min():.0f})"
    return 0, None


def _of_series(series: np.ndarray, superchains: int) -> Nested:
    draws = series.shape[2]
    return from_moments(series.mean(axis=2).T, draws * series.var(axis=2).T, draws, superchains)


def _of_ranks(series: np.ndarray, superchains: int) -> np.ndarray:
    """Shaped (location or spread, statistic, element). NaN for a constant, computed or not."""
    distances = np.abs(series - np.median(series, axis=(1, 2), keepdims=True))
    found = np.array([_of_series(normal_scores(x), superchains) for x in (series, distances)])
    is_level = distances.max(axis=(1, 2)) <= 8 * np.spacing(np.abs(series[:, 0, 0]))
    return np.where(is_level, np.nan, found)
