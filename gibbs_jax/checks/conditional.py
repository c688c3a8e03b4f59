"""Is a step an exact draw from the full conditional of the sites that it changes?

Two kinds of statistic have mean zero if, and only if, draws follow a density p. Stein's identity,
E[f'(x) + f(x) (log p)'(x)] = 0, is the more powerful, but needs a density without jumps. Detailed
balance needs nothing: a Metropolis move from a draw of p is as likely as its reverse, so the change
that it makes in any function is symmetric about zero.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import numpy as np

from gibbs_jax.checks.density import Coordinates, Data, JointDensity, Model, Values, quick_jit
from gibbs_jax.checks.report import Inconclusive, Report, Scores, quoted, self_normalized, weigh
from gibbs_jax.checks.simulation import new_keys, valid_states
from gibbs_jax.engine.state import checked_update
from gibbs_jax.engine.step import Step, prepare
from gibbs_jax.predictive.variates import generator

TITLE = "Check of a full conditional"
FALSE_ALARM_RATE = 1e-4
SWEEPS_BEFORE_STATES = (0, 0, 1, 3, 10, 30, 30, 30)
MIN_DRAWS, MAX_DRAWS = 8_000, 400_000
# Values of the model, times draws: in one batch, and by default in all.
BATCH_WORK, TOTAL_WORK = 2**21, 2 * 10**8
# positions -> (log densities, gradients), for a batch
Density = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
# (statistic, scope) -> [sum, sum of squares]; the scope is "element", "site", "pair" or "block"
Sums = dict[tuple[str, str], np.ndarray]

ALL_PAIRS_AMONG = 40
LEVELS_TESTED = 8
PROBE_LENGTH = 0.015


@runtime_checkable
class HasDensity(Protocol):
    def log_density(self, state: Values) -> jax.Array: ...


class Failed(Exception):
    """Ends the check at a fault that needs no statistics."""


class Batch(NamedTuple):
    """Draws of the changed sites at one state, with what the joint density says of them."""

    values: np.ndarray
    position: np.ndarray
    log_density: np.ndarray
    gradient: np.ndarray
    log_ratio: np.ndarray


def check_conditional(
    key: jax.Array | int,
    step: Step,
    model: Model,
    data: Data | None = None,
    *,
    num_draws: int | None = None,
    states: Sequence[Mapping[str, Any]] | None = None,
) -> Report:
    """Test that `step` draws from a full conditional of `model(**data)`.

    It finds the sites and elements that the step changes, and tests two kinds of identity in the
    joint density. Stein's, `E[f'(x) + f(x) score(x)] = 0` in unconstrained coordinates, finds
    errors of location, spread, skew and dependence in continuous sites whose density does not jump.
    Detailed balance, that a Metropolis move from a draw is as likely as its reverse, serves all
    sites, and finds wrong probabilities of levels, weights of modes and bounds. At the default size
    a variance that is 3% too large fails, as does a gamma shape that is off by 0.5.

    The missing entries of an observed `y` are the site `y_missing`. `sampler.conditional(site)`
    gives a derived step in the form that is needed here.

    The verdict is inconclusive if the result depends on the values that the step replaces, as for a
    Metropolis step, a slice or a whole sweep; or if its draws underflow at every state.

    Args:
        step: A function `(key, state) -> state` on a dict of site values. If it has a method
            `log_density(state)`, its Metropolis-Hastings ratio is also checked to be 1.
        num_draws: Draws over all states; by default 400,000, or fewer above 500 values.
        states: The states to condition on; by default eight, from dispersed to typical.
    """
    if num_draws is not None and num_draws < 1000:
        raise ValueError(f"num_draws is {num_draws}, but the check needs at least 1,000.")
    if states is not None and (isinstance(states, Mapping) or not len(states)):
        raise ValueError("`states` must be a list of one or more dicts of site values.")
    with jax.enable_x64(True), np.errstate(all="ignore"):
        joint = JointDensity(model, data)
        rng = generator(key)
        if states is None:
            states = valid_states(rng, joint, SWEEPS_BEFORE_STATES)
        draws = num_draws or int(np.clip(TOTAL_WORK // joint.size, MIN_DRAWS, MAX_DRAWS))
        try:
            trial = Trial(rng, step, joint, [joint.pick(state) for state in states], draws)
            return trial.report()
        except Failed as fault:
            return Report(TITLE, "failed", str(fault), tuple(trial.space.names))
        except Inconclusive as doubt:
            return Report(TITLE, "inconclusive", str(doubt))


class Trial:
    """Many runs of one step at each of a few states."""

    def __init__(
        self,
        rng: np.random.Generator,
        step: Step,
        joint: JointDensity,
        states: list[Values],
        draws: int,
    ) -> None:
        self.step, self.joint, self.states = step, joint, states
        self.rng = rng
        self.size = int(
            np.clip(BATCH_WORK // joint.size, 64, min(10_000, max(64, draws // len(states))))
        )
        self.batches = -(-draws // (self.size * len(states)))
        self.draw = quick_jit(self._draw)

        # The same keys are used again, to see whether the result depends on the old values.
        self.keys = [new_keys(self.rng, self.size) for _ in states]
        changed = set()
        for keys, state in zip(self.keys, states, strict=True):
            drawn = self.draw(keys, state)
            changed |= {
                name for name in state if np.any(np.asarray(drawn[name]) != np.asarray(state[name]))
            }
        if not changed:
            raise Inconclusive("The step changed no site at any of the states tried.")
        self.space = Coordinates(joint, changed, states[0])
        self.subject = f"The step for {quoted(self.space.names)}"
        self.locate = quick_jit(jax.vmap(self._locate))
        self.evaluate = quick_jit(jax.vmap(self._evaluate, (0, None)))

    def _draw(self, keys: jax.Array, state: Values) -> Values:
        def once(key: jax.Array) -> Values:
            before = prepare(self.step, self.joint.state(state))
            after = self.step(key, dict(before))
            return self.joint.pick(checked_update("The step", before, after, whole=False))

        return jax.vmap(once)(keys)

    def _flat(self, values: Values) -> jax.Array:
        return jax.numpy.concatenate([values[n].astype(float).ravel() for n in self.space.names])

    def _locate(self, values: Values) -> tuple[jax.Array, jax.Array, jax.Array | float]:
        log_ratio: jax.Array | float = 0.0
        if isinstance(self.step, HasDensity):
            log_ratio = self.joint(values) - self.step.log_density(self.joint.state(values))
        return self._flat(values), self.space.position(values), log_ratio

    def _evaluate(self, position: jax.Array, state: Values) -> tuple[jax.Array, ...]:
        differentiated = jax.value_and_grad(self.space.evaluate, has_aux=True)
        (log_density, values), gradient = differentiated(position, state)
        return log_density, gradient, self._flat(values)

    def batch(self, keys: jax.Array, state: Values) -> Batch | None:
        """None if some draws lie too near the edge of their support for float64 to resolve."""
        values, position, log_ratio = map(np.asarray, self.locate(self.draw(keys, state)))
        log_density, gradient, restored = map(np.asarray, self.evaluate(position, state))
        if not np.isfinite(values).all():
            raise Failed(f"{self.subject} returned values that are not finite.")
        faithful = np.isclose(restored, values, rtol=1e-5, atol=1e-9 * np.abs(values).max())
        valid = np.isfinite(log_density) & np.isfinite(position).all(axis=1) & faithful.all(axis=1)
        real = np.repeat(
            [not self.joint.unknowns[name].discrete for name in self.space.names],
            [state[name].size for name in self.space.names],
        )
        at_edge = real & ((np.abs(values) < 1e-14) | (np.abs(values - 1) < 1e-15))
        if np.any(~valid & ~at_edge.any(axis=1)):
            raise Failed(f"{self.subject} returned values that the model gives no probability.")
        underflown = (values != 0) & (np.abs(values) < 1e-300)
        if not valid.all() or underflown.any():
            return None
        return Batch(values, position, log_density, gradient, log_ratio)

    def report(self) -> Report:
        pilots = [
            (keys, state, pilot)
            for keys, state in zip(self.keys, self.states, strict=True)
            if (pilot := self.batch(keys, state)) is not None
        ]
        owned = np.any([self._owned(*pilot) for pilot in pilots], axis=0)
        worst_ratio = max((self._ratio_error(pilot) for _, _, pilot in pilots), default=0.0)
        tallies = [t for _, state, pilot in pilots if (t := self._tally(state, owned, pilot))]
        if not tallies:
            raise Inconclusive(
                f"{self.subject} gives values on the edge of the support, or too near it for "
                "float64. If the step does not clip them, check it with a less extreme prior."
            )

        evidence = weigh(scores(tallies), FALSE_ALARM_RATE)
        draws = len(tallies) * self.batches * self.size
        places = "one state" if len(tallies) == 1 else f"{len(tallies)} states"
        basis = f"the full conditional in {draws:,} draws at {places}. {evidence}"
        if evidence.rejects:
            reason = f"{self.subject} departs from {basis}"
            return Report(TITLE, "failed", reason, evidence.at_fault, evidence)
        if isinstance(self.step, HasDensity):
            basis += f" Its Metropolis-Hastings ratio is 1 to within {worst_ratio:.0e}."
        return Report(TITLE, "passed", f"{self.subject} matches {basis}", (), evidence)

    def _owned(self, keys: jax.Array, state: Values, pilot: Batch) -> np.ndarray:
        """The coordinates that the step sets. It must set them whatever they were before."""
        drawn = self.draw(keys, state)
        spread = pilot.values.std(axis=0)
        for row in (0, np.abs(pilot.position - pilot.position[0]).sum(axis=1).argmax()):
            moved = {name: np.asarray(values)[row] for name, values in drawn.items()}
            again = np.asarray(self.locate(self.draw(keys, moved))[0])
            differs = np.abs(again - pilot.values) > 1e-5 * spread + 1e-12 * np.abs(pilot.values)
            if differs.any(axis=1).mean() > 0.002:
                raise Inconclusive(
                    f"{self.subject} is no exact draw from one full conditional: its result "
                    "depends on the values that it replaces, as that of a Metropolis step, a "
                    "slice step or a whole sweep does. Check exact steps one at a time, and any "
                    "other update with check_joint."
                )
        repeated = {name: np.broadcast_to(state[name], x.shape) for name, x in drawn.items()}
        start = np.asarray(self.locate(repeated)[1])
        return ~np.isclose(pilot.position, start, rtol=1e-13, atol=1e-13).all(axis=0)

    def _ratio_error(self, batch: Batch) -> float:
        """The joint density over the step's own is the same at every draw, if the step is exact."""
        error = float(np.ptp(batch.log_ratio))
        if not error <= 1e-6 + 1e-11 * np.abs(batch.log_density).max():
            raise Failed(
                f"{self.subject} has a log Metropolis-Hastings ratio of up to {error:.3g} against "
                "the model's joint density. That of the full conditional is 0, so the step's "
                "log_density is of another law."
            )
        return error

    def _tally(self, state: Values, owned: np.ndarray, pilot: Batch) -> Tally | None:
        fixed = owned & ~self.space.discrete & (np.ptp(pilot.position, axis=0) == 0)
        if fixed.any():
            name = self.space.label(int(fixed.argmax()))[1]
            raise Failed(f"{self.subject} gives {name} the same value whatever the key.")

        def density(position: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            log_density, gradient, _ = self.evaluate(position, state)
            return np.asarray(log_density), np.asarray(gradient)

        tally = Tally(self.space, owned, pilot.position)
        for _ in range(self.batches):
            if (batch := self.batch(new_keys(self.rng, self.size), state)) is None:
                return None
            tally.add(self.rng, density, batch.position, (batch.log_density, batch.gradient))
        return tally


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
