"""Sums of the log density with some latent elements integrated out, and the error of that.

Discrete elements are summed, and continuous ones integrated by quadrature. Both its rule and
the cut of an unbounded count are refined until the result stops changing.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gibbs_jax.engine import graph
from gibbs_jax.engine.graph import Node
from gibbs_jax.predictive.dependence import Dependence, places, summed
from gibbs_jax.predictive.quadrature import Rule, log_integrals, rules
from gibbs_jax.predictive.replay import Evaluator, traced_given
from gibbs_jax.predictive.sums import Sums
from gibbs_jax.problem.coordinates import constrain, unconstrain
from gibbs_jax.problem.model import Env

Draws = Mapping[str, np.ndarray]

MAX_DIMENSION = 16  # Of one integral.
MAX_WORK = 2**22  # Nodes times rows for one draw, beyond which a rule is refined no further.
FIRST_LIMIT = 32  # Values of an unbounded count.
MAX_SHORTFALL = 1e-7  # The share of a sum that may lie in the last eighth of a cut range.
PILOT_DRAWS, WIDE_DRAWS, CHUNK_DRAWS = 16, 4, 256


def can_be_integrated(dependence: Dependence, site: str, beside: Collection[str]) -> bool:
    """Whether quadrature suits a site, when those `beside` it may be integrated out too."""
    if dependence.kind(site) != "real" or site in dependence.opaque:
        return False
    moving = {dependence.variables[name] for name in beside}
    return all(moving.isdisjoint(x.variables) for x in dependence.replay.sites[site].bounds)


class Integral:
    """The integrals over the `chosen` elements of those `rows` that read them, block by block."""

    def __init__(
        self, dependence: Dependence, chosen: np.ndarray, rows: np.ndarray, limit: int = FIRST_LIMIT
    ) -> None:
        self.dependence, self.chosen = dependence, chosen
        self.blocks = dependence.blocks(chosen, rows)
        self.sites = dependence.sites_with(chosen)
        self.real = [name for name in self.sites if dependence.kind(name) == "real"]
        is_real = chosen & dependence.of(self.real)
        self.block = np.where(is_real, self.blocks.of_element, -1)
        self.place = places(self.block)
        self.dimension = int(self.place.max(initial=-1)) + 1
        is_discrete = chosen & ~is_real
        self.sums = Sums(dependence, is_discrete, rows, limit) if is_discrete.any() else None
        self.work = self.sums.work if self.sums else int(np.sum(self.blocks.of_row >= 0))

    @property
    def is_feasible(self) -> bool:
        return self.dimension <= MAX_DIMENSION and (not self.sums or self.sums.is_feasible)

    def __call__(self, env: Env, given: Mapping[str, Array], rule: Rule) -> tuple[Array, Array]:
        """The logs of the integrals, and the sums' shortfall.

        `given` has values of continuous sites, as starts and for the elements not chosen.
        """
        sums, outer = self.sums, self._outer
        if not self.real:
            return self._summed(env, sums)
        if sums and sums.windows == 1 and not sums.is_cut.any() and len({*outer}) == len(outer):
            # This order costs the same, and spares the quadrature a mode for each label.
            found = sums.around(lambda at: self._integrated(at, given, rule, None)[0], env, outer)
            return found, jnp.zeros(())
        return self._integrated(env, given, rule, sums)

    @cached_property
    def _outer(self) -> np.ndarray:
        """The block that holds each block of the sums."""
        if not (sums := self.sums):
            return np.zeros(0, int)
        outer = np.zeros(sums.blocks.size, int)
        outer[sums.blocks.of_element[sums.chosen]] = self.blocks.of_element[sums.chosen]
        return outer

    def _integrated(
        self, env: Env, given: Mapping[str, Array], rule: Rule, sums: Sums | None
    ) -> tuple[Array, Array]:
        dependence, size = self.dependence, self.blocks.size
        is_empty = np.ones((self.dimension, size), bool)
        start, spots = jnp.zeros(is_empty.size), {}
        for name in self.real:
            site, span = dependence.site(name), dependence.elements[name]
            own = self.chosen[span]
            spots[name] = np.where(own, self.place[span] * size + self.block[span], 0)
            is_empty.flat[spots[name][own]] = False
            if name in given:
                free = unconstrain(site, env | {site.variable: given[name]}).ravel()
                start = start.at[spots[name][own]].set(jnp.where(jnp.isfinite(free), free, 0)[own])

        def at(point: Array) -> tuple[Array, Array]:
            moved = dict(env)
            total = jnp.sum(is_empty * (point**2 + np.log(2 * np.pi)), axis=0) / -2
            for name in self.real:
                site, span = dependence.site(name), dependence.elements[name]
                is_plain = np.array_equal(spots[name], np.arange(point.size))
                free = (point if is_plain else point.ravel()[spots[name]]).reshape(site.shape)
                entries, jacobian = constrain(site, free, env)
                if name in given and not (own := self.chosen[span].reshape(site.shape)).all():
                    entries = site.entries(jnp.where(own, entries[site.variable], given[name]))
                moved |= entries
                total += summed(jacobian, self.block[span], size) if site.bounds else 0
            rows, shortfall = self._summed(moved, sums)
            return jnp.where(total + rows < jnp.inf, total + rows, -jnp.inf), shortfall

        start = start.reshape(is_empty.shape)
        found, centre = log_integrals(lambda point: at(point)[0], start, rule)
        return found, at(centre)[1] if sums and sums.is_cut.any() else jnp.zeros(())

    def _summed(self, env: Env, sums: Sums | None) -> tuple[Array, Array]:
        dependence, size, targets = self.dependence, self.blocks.size, self.blocks.of_row
        total, shortfall = jnp.zeros(size), jnp.zeros(())
        if sums:
            inner, shortfall = sums(env)
            total, targets = summed(inner, self._outer, size), np.where(sums.cell < 0, targets, -1)
        values = dependence.values(env, targets >= 0)
        return total + dependence.totals(values, targets, size), shortfall


class Request(NamedTuple):
    """What to add up, and what to integrate out.

    Attributes:
        rows: The rows that count. The others are priors of elements that none of these reads.
        targets: For each row, the sum that it goes to, or -1.
        owned: Elements to integrate out. The rows of each block of them have at most one target.
        shared: Discrete elements to sum out in the density of each target given all other rows.
    """

    rows: np.ndarray
    targets: np.ndarray
    owned: np.ndarray
    shared: np.ndarray

    @property
    def integrated(self) -> np.ndarray:
        return self.owned | self.shared


def pieces(sums: Sums, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    """Each row's piece, and each piece's cell and target; None if a target spans two windows."""
    own, size = (sums.cell >= 0) & (targets >= 0), int(targets.max()) + 1
    codes, numbers = np.unique(sums.cell[own] * size + targets[own], return_inverse=True)
    cells, aims = np.divmod(codes, size)
    if len(np.unique(cells % sums.blocks.size * size + aims)) < len(codes):
        return None
    found = np.full(len(targets), -1)
    found[own] = numbers
    return found, cells, aims


class Marginal:
    """Evaluates a request at draws. It is tuned at `rows` of the pooled `draws`.

    Attributes:
        error: The change that a finer quadrature makes to a draw's sums, added up in size.
        work: Roughly how many rows are evaluated for each draw.
    """

    _rule: Rule
    _other_work: int

    def __init__(
        self,
        dependence: Dependence,
        request: Request,
        draws: Draws,
        rows: np.ndarray,
        tolerance: float,
    ) -> None:
        self._dependence, self._request = dependence, request
        self.size, self.error, self._is_tuned = int(request.targets.max()) + 1, 0.0, False
        self._sites = sites = dependence.sites_with(request.integrated)
        names = [dependence.replay.sites[n].name for n in sites if dependence.kind(n) == "integer"]
        largest = max((int(draws[name][:, -1].max()) for name in names if name in draws), default=0)
        self._compile(draws, max(FIRST_LIMIT, 1 << (2 * largest).bit_length()))
        if self._integral.real:
            pilot = rows.ravel()[:: -(-rows.size // PILOT_DRAWS)]
            self._refine(draws, pilot, tolerance)
        dimension = self._integral.dimension
        passes = int(self._rule.size) + 3 * (dimension + 1) * (dimension + 2) // 2 * (dimension > 0)
        self.work = self._integral.work * passes + self._other_work

    def __call__(self, draws: Draws, rows: np.ndarray, rough: bool = False) -> np.ndarray:
        """The sums, shaped (draw, target). `rough` ones do not raise the cut of a count."""
        found = np.empty((len(rows), self.size))
        for span in self._evaluator.spans(len(rows)):
            sums, shortfall = self._evaluator(draws, rows[span], shared=self._rule)
            if not rough and np.any((shortfall > MAX_SHORTFALL) & self._is_possible(sums)):
                self._compile(draws, 2 * self._limit, self._rule)
                found[span.start :] = self(draws, rows[span.start :])
                break
            found[span] = sums
        self._is_tuned = True
        return found

    def _is_possible(self, sums: np.ndarray) -> np.ndarray:
        """The first draws are the posterior's, so only a cut that is too low gives them no mass."""
        return np.isfinite(sums).all(axis=1) | (not self._is_tuned)

    @property
    def chunk(self) -> int:
        return self._evaluator.size

    def _refine(self, draws: Draws, pilot: np.ndarray, tolerance: float) -> None:
        """Narrow rules would agree about one mode of several, so a wide one has the last word."""
        ladder = [*rules(self._integral.dimension)]
        found = self._climb(ladder, draws, pilot, tolerance)[:WIDE_DRAWS]
        wide, narrow = next((x for x in ladder if x.is_wide), None), self._rule
        if wide and wide.size > narrow.size and wide.size * self._integral.work <= 8 * MAX_WORK:
            self._rule = wide
            if _distance(self(draws, pilot[:WIDE_DRAWS]), found) <= 4 * max(tolerance, self.error):
                self._rule = narrow
            else:
                rest = [x for x in ladder if x.size >= wide.size]
                self._climb(rest if rest[1:] else ladder[-2:], draws, pilot, tolerance)

    def _climb(
        self, ladder: list[Rule], draws: Draws, pilot: np.ndarray, tolerance: float
    ) -> np.ndarray:
        """Take the first rule that the next one confirms, or the last; and give its results."""
        self._rule, self.error = ladder[0], np.inf
        coarse = self(draws, pilot)
        for finer in ladder[1:]:
            before, self._rule = self._rule, finer
            fine = self(draws, pilot)
            self.error = _distance(fine, coarse)
            if self.error <= tolerance:
                self._rule = before
                break
            coarse = fine
            if finer.size > 15 and finer.size * self._integral.work > MAX_WORK:
                break
        return coarse

    def _compile(self, draws: Draws, limit: int, rule: Rule | None = None) -> None:
        dependence, (rows, targets, owned, shared) = self._dependence, self._request
        self._limit, self._integral = limit, (integral := Integral(dependence, owned, rows, limit))
        sums = Sums(dependence, shared, rows, limit) if shared.any() else None
        if not integral.is_feasible or (sums and not sums.is_feasible):
            counts = [n for n in self._sites if n not in integral.real]
            raise ValueError(
                f"The sum over {', '.join(map(repr, counts))} needs {limit:,} or more values, "
                f"which is too many for {dependence.replay.purpose}."
            )
        self._rule = rule or next(rules(max(integral.dimension, 1)))
        is_summed = sums.cell >= 0 if sums else np.zeros(len(rows), bool)
        plain = np.where((integral.blocks.of_row >= 0) | is_summed, -1, targets)
        self._other_work = int(np.sum(plain >= 0)) + (3 * sums.work if sums else 0)
        aims = np.full(integral.blocks.size + 1, -1)
        np.maximum.at(aims, integral.blocks.of_row, targets)

        def totals(env: Env, given: dict[str, Array], rule: Rule) -> tuple[Array, Array]:
            whole = env | {dependence.variables[name]: x for name, x in given.items()}
            total = dependence.totals(dependence.values(whole, plain >= 0), plain, self.size)
            shortfall = jnp.zeros(())
            if integral.sites:
                found, shortfall = integral(whole, given, rule)
                total += summed(found, aims[:-1], self.size)
            if sums:
                of_row, cells, own = pieces(sums, targets)  # type: ignore[misc]
                found, other = sums.left_out(whole, of_row, cells)
                total, shortfall = total + summed(found, own, self.size), jnp.fmax(shortfall, other)
            return total, shortfall

        given, unread = self._given(draws)
        read = dependence.read_by((plain >= 0) | is_summed | (integral.blocks.of_row >= 0))
        bounds = [dependence.replay.sites[name].bounds for name in integral.real]
        free = {dependence.variables[name] for name in self._sites}
        variables = jax.tree.map(graph.variable, self._rule)
        nodes = traced_given(
            lambda env, *rest: totals(env | unread, *rest), (read, bounds), free, given, variables
        )
        most = WIDE_DRAWS if integral.real else CHUNK_DRAWS
        self._evaluator = Evaluator(dependence.replay, nodes, draws, most, shared=variables)

    def _given(self, draws: Draws) -> tuple[dict[str, Node], Env]:
        """The continuous sites whose draws are of use, and any values for the other free sites.

        A statement is evaluated as a whole, also where the rows that read those are not wanted.
        """
        dependence, (rows, _, owned, _) = self._dependence, self._request
        is_read = rows[dependence.prior] & ~owned
        given: dict[str, Node] = {}
        unread: dict = {}
        for name in self._sites:
            x, is_needed = dependence.variables[name], is_read[dependence.elements[name]].any()
            if name in self._integral.real and (is_needed or x.params["name"] in draws):
                given[name] = dependence.replay.reader.variables[name]
            else:
                unread[x] = np.ones(x.shape, x.dtype)
        return given, unread


def _distance(sums: np.ndarray, others: np.ndarray) -> float:
    with np.errstate(invalid="ignore"):
        return float(np.abs(sums - others).sum(axis=1).mean())
