"""Statistics whose mean is zero if, and only if, draws follow a given density p.

Stein's identity, E[f'(x) + f(x) (log p)'(x)] = 0, is the more powerful, but needs a density
without jumps. Detailed balance needs nothing: a Metropolis move from a draw of p is as likely as
its reverse, so the change that it makes in any function is symmetric about zero.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from gibbs_jax.checks.coordinates import Coordinates
from gibbs_jax.checks.report import Scores, self_normalized

# positions -> (log densities, gradients), for a batch
Density = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
# (statistic, scope) -> [sum, sum of squares]; the scope is "element", "site", "pair" or "block"
Sums = dict[tuple[str, str], np.ndarray]

ALL_PAIRS_AMONG = 40
LEVELS_TESTED = 8
PROBE_LENGTH = 0.015


class Tally:
    """Sums of the statistics over batches of draws at one conditioning state.

    `pilot` holds separate draws, which set scales and proposals, so the terms stay independent.
    Only the `owned` coordinates are tested.
    """

    def __init__(self, space: Coordinates, owned: np.ndarray, pilot: np.ndarray) -> None:
        self.space, self.owned, self.pilot = space, owned, pilot
        self.real = np.flatnonzero(owned & ~space.discrete)
        self.centre = pilot.mean(axis=0)
        self.scale = np.where(space.discrete | ~owned, 0.5, 0) + pilot.std(axis=0)
        self.stein: Sums = {}
        self.balance: Sums = {}
        self.smooth = True

        # Without whitening, an error along the long axis of a narrow ridge would go unseen.
        self.root = None
        if 1 < len(self.real) <= len(pilot) // 10:
            unit = ((pilot - self.centre) / self.scale)[:, self.real]
            self.root = np.linalg.cholesky(
                unit.T @ unit / len(unit) + 1e-12 * np.eye(unit.shape[1])
            )

    def add(
        self,
        rng: np.random.Generator,
        density: Density,
        x: np.ndarray,
        at_x: tuple[np.ndarray, np.ndarray],
    ) -> None:
        first, second = rng.integers(len(self.pilot), size=(2, len(x)))
        difference = (self.pilot[first] - self.pilot[second]) * self.owned
        if len(self.real) and self.smooth:
            probe = PROBE_LENGTH * difference * ~self.space.discrete
            self.smooth = _is_continuous(probe, at_x, density(x + probe))
            self._add_stein(x, at_x[1])
        jump = self._jumps(rng, difference)
        change = density(x + jump)[0] - at_x[0]
        accepted = -rng.exponential(size=len(x)) < change
        self._add_balance(x[accepted], jump[accepted], change[accepted])

    def _add_stein(self, x: np.ndarray, gradient: np.ndarray) -> None:
        z = (x[:, self.real] - self.centre[self.real]) / self.scale[self.real]
        score = gradient[:, self.real] * self.scale[self.real]
        if self.root is not None:
            z, score = z @ np.linalg.inv(self.root).T, score @ self.root
        bump = 1 / (1 + z**2)
        statistics = {
            "location": -score,
            "spread": -(z * score + 1),
            "skew": bump * score - 2 * z * bump**2,
        }
        if len(self.real) > 1:
            statistics["dependence on neighbours"] = -np.roll(z, 1, axis=1) * score
            z, score = z[:, :ALL_PAIRS_AMONG], score[:, :ALL_PAIRS_AMONG]
            sums = np.array([-z.T @ score, z.T**2 @ score**2]) * (1 - np.eye(z.shape[1]))
            _accumulate(self.stein, "dependence", "pair", *sums.reshape(2, -1))
        membership = self.space.site_of[self.real, None] == np.arange(len(self.space.names))
        for name, terms in statistics.items():
            sums = np.zeros((2, len(self.owned)))
            sums[:, self.real] = terms.sum(axis=0), np.vecdot(terms.T, terms.T)
            _accumulate(self.stein, name, "element", *sums)
            self._add_by_site(self.stein, name, terms @ membership)

    def _jumps(self, rng: np.random.Generator, difference: np.ndarray) -> np.ndarray:
        """Symmetric proposals: most move one element, and the others the whole block."""
        count, discrete = len(difference), self.space.discrete
        element = rng.choice(np.flatnonzero(self.owned), count)
        # A plain difference of draws crosses between modes; a longer one is better within a mode.
        stretch = rng.choice([1, 1.7], count)
        single = difference[np.arange(count), element] * np.where(discrete[element], 1, stretch)
        # Steps that do not come from the draws reach levels which the draws never visit.
        blind = rng.choice([-1, 1], count) * rng.geometric(0.7, count)
        single = np.where(discrete[element] & (single == 0), blind, single)
        whole = rng.random(count) < (0.25 if self.owned.sum() > 1 else 0)
        jump = difference * np.where(
            discrete, 1, rng.choice([1, 1.7 / np.sqrt(max(1, len(self.real)))], (count, 1))
        )
        jump[~whole] = 0
        jump[~whole, element[~whole]] = single[~whole]
        return jump

    def _add_balance(self, x: np.ndarray, jump: np.ndarray, change: np.ndarray) -> None:
        rows, columns = np.nonzero(jump)
        ends = x[rows, columns] + np.array([[0], [1]]) * jump[rows, columns]
        bounded = np.tanh((ends - self.centre[columns]) / (3 * self.scale[columns]))
        functions = {"location": bounded, "spread": bounded**2}
        if self.space.discrete.any():
            for level in range(LEVELS_TESTED):
                at_level = (ends % LEVELS_TESTED == level) & self.space.discrete[columns]
                functions[f"probability of {level} (mod {LEVELS_TESTED})"] = at_level.astype(float)
        sites = len(self.space.names)
        for name, (before, after) in functions.items():
            terms = before - after
            sums = (np.bincount(columns, t, len(self.owned)) for t in (terms, terms**2))
            _accumulate(self.balance, name, "element", *sums)
            by_site = np.bincount(rows * sites + self.space.site_of[columns], terms, len(x) * sites)
            self._add_by_site(self.balance, name, by_site.reshape(-1, sites))
        terms = -np.tanh(change / 3)[:, None]
        _accumulate(self.balance, "log density", "block", terms.sum(0), (terms**2).sum(0))

    def _add_by_site(self, sums: Sums, name: str, terms: np.ndarray) -> None:
        """An error common to a site's elements shows in their total long before it does in one."""
        terms = terms * (np.bincount(self.space.site_of, self.owned) > 1)
        _accumulate(sums, name, "site", terms.sum(axis=0), (terms**2).sum(axis=0))

    def label(self, statistic: str, scope: str, index: int) -> tuple[str, str]:
        names = self.space.names
        if scope == "element":
            site, subject = self.space.label(index)
        elif scope == "pair":
            pair = self.real[list(divmod(index, min(len(self.real), ALL_PAIRS_AMONG)))]
            (site, one), (_, other) = map(self.space.label, sorted(pair))
            subject = f"{one} and {other}"
        elif scope == "site":
            site = subject = names[index]
        else:
            site, subject = names[0], " and ".join(names)
        return site, f"{statistic} of {subject}"


def scores(tallies: list[Tally]) -> Iterator[Scores]:
    """Each statistic at each state, and over all states together."""
    groups = [[tally.balance for tally in tallies]]
    if all(tally.smooth for tally in tallies):
        groups.append([tally.stein for tally in tallies])
    for group in groups:
        for key in group[0]:
            by_state = [sums[key] for sums in group]
            for total, squares in [*by_state, np.sum(by_state, axis=0)]:
                z = self_normalized(total, squares)
                yield Scores(z, partial(tallies[0].label, *key))


def _accumulate(sums: Sums, name: str, scope: str, *totals: np.ndarray) -> None:
    sums[name, scope] = sums.get((name, scope), 0) + np.array(totals)


def _is_continuous(
    step: np.ndarray, start: tuple[np.ndarray, np.ndarray], end: tuple[np.ndarray, np.ndarray]
) -> bool:
    """Do the slopes at the two ends of each short step account for the change along it?"""
    first, last = np.vecdot(start[1], step), np.vecdot(end[1], step)
    unexplained = np.abs(end[0] - start[0] - (first + last) / 2)
    bend = np.abs((end[1] - start[1]) * step).sum(axis=1) / 2
    return bool(np.all(unexplained <= bend + 0.005))
