"""The joint-distribution test (after Geweke), on many short independent chains.

Latent values drawn from the prior are a draw from the posterior given the data that they
generate. Correct sweeps keep that so, however badly they mix. So every function of the latent
values and the data has the same law before and after, and the replicates are independent.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np

from gibbs_jax.checks.density import Data, JointDensity, Model, Values
from gibbs_jax.checks.report import (
    Elements,
    Inconclusive,
    Report,
    Scores,
    quoted,
    self_normalized,
    weigh,
)
from gibbs_jax.checks.simulation import check_size, in_batches, joint_draws, new_keys, repeat
from gibbs_jax.derive.sampler import derive
from gibbs_jax.diagnostics.mixing import normal_scores
from gibbs_jax.engine import Sampler
from gibbs_jax.engine.state import strongly_typed
from gibbs_jax.engine.step import State, prepare
from gibbs_jax.predictive.variates import generator
from gibbs_jax.rules import DEFAULT, Kind, Rule

TITLE = "Joint-distribution test"
FALSE_ALARM_RATE = 1e-4


@runtime_checkable
class TakesData(Protocol):
    def with_data(self, data: Values) -> Sampler: ...


@runtime_checkable
class TakesValues(Protocol):
    def with_values(self, state: State, values: Values) -> State: ...


def check_joint(
    key: jax.Array | int,
    model: Model,
    data: Data | None = None,
    sampler: Any = None,
    *,
    num_replicates: int = 20_000,
    num_sweeps: int = 5,
    num_warmup: int = 25,
) -> Report:
    """Test that a sampler's sweep leaves the posterior of `model` unchanged, on simulated data.

    Each replicate draws latent values and data from the model, missing entries too. It tunes the
    sampler on those data, puts the latent values into its state, and sweeps. Before and after, the
    check compares the means, squares and cross-moments of the latent values' normal scores, their
    products with the data's means, and each site's log density. A few rows of data are enough.
    Replicates times the model's values are limited to 100 million.

    The verdict is inconclusive if a site never moves, or if the model cannot be simulated:

    - A prior is improper, is masked as by `obs_mask`, or overflows in over 0.1% of its draws.
      Narrower priors test the same updates.
    - A prior is computed from the observed data, or those also serve as predictors. Pass them as
      arguments of their own.
    - An observation is no argument, as in `obs=jnp.log(y)`. Transform it before the call.
    - Several sites observe one argument. Give each its own.
    - A mask depends on latent or observed values. Pass it as an argument.
    - There is a factor, a scaled site or a censored distribution. Use `cross_check`.

    Args:
        data: The model's arguments. The observed ones lend only their shapes.
        sampler: Anything with `with_data`, or a function from the model's arguments to a
            `Sampler` whose state is a dict of site values. By default, the derived sampler.
        num_replicates: Simulated data sets. Four times as many find half the error.
        num_sweeps: Sweeps from each joint draw.
        num_warmup: Sweeps that tune the sampler first, from a start of its own.
    """
    if num_replicates < 100 or num_sweeps < 1 or num_warmup < 0:
        raise ValueError(
            "check_joint needs num_replicates of 100 or more, num_sweeps of 1 or more, "
            "and num_warmup of 0 or more."
        )
    with jax.enable_x64(True):
        joint = JointDensity(model, data)
        check_size(num_replicates, joint.size)
        try:
            rng = generator(key)
            before, simulated = joint_draws(rng, joint, num_replicates)
            sweeps = partial(
                _replicate, joint, _sampler_for_data(joint, sampler), num_warmup, num_sweeps
            )
            count = len(jax.tree.leaves(before)[0])
            latent, terms = in_batches(sweeps, joint, new_keys(rng, count, 3), before, simulated)
            averages = {name: x.reshape(count, -1).mean(axis=1) for name, x in simulated.items()}
            return _judge(latent, terms, averages)
        except Inconclusive as doubt:
            return Report(TITLE, "inconclusive", str(doubt))


def check_rule(key: jax.Array | int, rule: Rule, **settings: int) -> Report:
    """Run `check_joint`, with any of its `settings`, on each of a rule's examples.

    The rule is forced on the example's site. The result is the first report that does not pass,
    or else the last.
    """
    if not rule.examples:
        raise ValueError(f"The rule {rule.id!r} has no examples to check it on. Give it one.")
    rules = DEFAULT if rule in DEFAULT else [rule, *(r for r in DEFAULT if r.id != rule.id)]
    rules = [r for r in rules if r is rule or r.kind != Kind.MOVE]  # Others would mask its faults.
    for model, data, site in rule.examples:
        sampler = derive(model, data, rules=rules, force={site: rule.id})
        if not (report := check_joint(key, model, data, sampler, **settings)).passed:
            break
    return report


def _sampler_for_data(joint: JointDensity, sampler: Any) -> Callable[[Values], Sampler]:
    if sampler is None:
        sampler = derive(joint.model, joint.data)
    if isinstance(sampler, TakesData):
        return sampler.with_data
    if not callable(sampler):
        raise TypeError(
            "check_joint runs the sampler on simulated data, so `sampler` must have `with_data`, "
            "or be a function from a dict of the model's arguments to a Sampler."
        )
    return lambda simulated: sampler(joint.data | simulated)


def _replicate(
    joint: JointDensity,
    sampler_for: Callable[[Values], Sampler],
    num_warmup: int,
    num_sweeps: int,
    keys: jax.Array,
    before: Values,
    simulated: Values,
) -> tuple[Values, Values]:
    """The latent values and the sites' log densities, each before and after the sweeps."""
    start_key, warmup_key, sweep_key = keys
    sampler = sampler_for(simulated)

    # The tuning sees the data but not the latent values, so it cannot upset their law.
    state = strongly_typed(prepare(sampler.sweep, sampler.init(start_key)))
    state = repeat(warmup_key, sampler.warmup, state, num_warmup)
    state = repeat(sweep_key, sampler.sweep, _with_values(sampler, state, before), num_sweeps)
    values = sampler.values(state)
    after = {site: values[site] for site in before}

    latent = jax.tree.map(lambda *ends: jnp.stack(ends), before, after)
    return latent, jax.vmap(lambda x: joint.terms(x, joint.data | simulated))(latent)


def _with_values(sampler: Any, state: State, values: Values) -> State:
    if isinstance(sampler, TakesValues):
        return sampler.with_values(state, values)
    if absent := [site for site in values if not isinstance(state, Mapping) or site not in state]:
        raise ValueError(
            f"The sampler's state has no entry for {quoted(absent)}. Use a dict with the model's "
            "site names, or give the sampler a method with_values(state, values)."
        )
    typed = {site: value.astype(state[site].dtype) for site, value in values.items()}
    return prepare(sampler.sweep, {**state, **typed})


def _judge(latent: Values, terms: Values, averages: Values) -> Report:
    finite = np.isfinite(list(terms.values())).all(axis=(0, 2))
    if broken := [site for site, term in terms.items() if not np.isfinite(term).all()]:
        reason = (
            f"In {np.sum(~finite):,} of {len(finite):,} replicates, the sweeps ended where the "
            f"log density of {quoted(broken)} is not finite."
        )
        return Report(TITLE, "failed", reason, tuple(broken))

    evidence = weigh(_changes(latent, terms, averages), FALSE_ALARM_RATE)
    basis = f"the joint distribution over {len(finite):,} simulated data sets. {evidence}"
    if evidence.rejects:
        reason = f"The sweeps changed {basis}"
        return Report(TITLE, "failed", reason, evidence.at_fault, evidence)
    if still := [site for site, x in latent.items() if x.size and (x[:, 0] == x[:, 1]).all()]:
        raise Inconclusive(f"The sweeps never changed {quoted(still)}.")
    return Report(TITLE, "passed", f"The sweeps kept {basis}", (), evidence)


def _changes(latent: Values, terms: Values, averages: Values) -> Iterator[Scores]:
    """Paired z-scores. Normal scores stand in for values, whose prior may have no moments."""

    def scored(ends: np.ndarray) -> np.ndarray:
        return np.moveaxis(normal_scores(np.ascontiguousarray(np.moveaxis(ends, 2, 0))), 0, 2)

    def change(statistic: np.ndarray) -> np.ndarray:
        difference = statistic[:, 1] - statistic[:, 0]
        return self_normalized(difference.sum(axis=0), (difference**2).sum(axis=0))

    elements = Elements(latent)
    data = {name: scored(average[:, None, None]) for name, average in averages.items()}
    for block in elements.blocks(np.arange(elements.count)):
        x = scored(elements.series(latent, block))
        yield elements.scores(change(x), "mean", block)
        yield elements.scores(change(x**2), "mean square", block)
        for name, average in data.items():
            tail = f" and the mean of {name}"
            yield elements.scores(change(x * average), "cross-moment", block, tail=tail)
    for left, right in (block.T for block in elements.blocks(elements.pairs())):
        x, y = (scored(elements.series(latent, side)) for side in (left, right))
        yield elements.scores(change(x * y), "cross-moment", left, right)

    # Raw log densities show small errors best, and their scores errors under heavy tails.
    # Changes by rounding alone are left out: they need not have mean zero.
    densities = np.stack([*terms.values(), sum(terms.values())], axis=2)
    labels = [(s if s in latent else "", f"log density of {s}") for s in terms]
    labels.append(("", "joint log density"))
    moved = ~np.isclose(densities[:, :1], densities[:, 1:], rtol=1e-9, atol=1e-9)
    yield Scores(change(densities * moved), labels.__getitem__)
    yield Scores(change(scored(densities) * moved), labels.__getitem__)
