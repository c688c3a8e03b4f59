"""Mixtures of many components, of which few are occupied, such as a Dirichlet process.

A sweep has many cheap rounds of weights, components and labels. Between them the weights are
integrated out, while their concentration moves, labels are swapped, and clusters split and merge.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro import sample

from gibbs_jax import random
from gibbs_jax.analysis.vectorising import grouped
from gibbs_jax.engine import graph
from gibbs_jax.engine.graph import evaluate
from gibbs_jax.problem.labelling import Labelled, labelled
from gibbs_jax.problem.mixture import Mixture
from gibbs_jax.problem.model import Env, Role, Site, conditioned, log_density, touching
from gibbs_jax.problem.plan import Block
from gibbs_jax.problem.problem import Problem, connected, names
from gibbs_jax.problem.quadratic import Quadratic
from gibbs_jax.rules import costs, slices
from gibbs_jax.rules.enumeration import value_range
from gibbs_jax.rules.examples import normal, zeros
from gibbs_jax.rules.gaussian import jointly_normal
from gibbs_jax.rules.integration import integrated
from gibbs_jax.rules.planner import Planner
from gibbs_jax.rules.precisions import Structured
from gibbs_jax.rules.rounds import nodes_of, plain_updates, repeat
from gibbs_jax.rules.rule import Declined, Example, Offer, Offers, Rule
from gibbs_jax.rules.split_merge import SplitMerge
from gibbs_jax.rules.update import Conditional, Flag, Memory, Series
from gibbs_jax.steps import labels
from gibbs_jax.steps.gaussian import Dense

ROUNDS, SWAPS = 4, 6  # In each stage of a sweep.
# The stages of a sweep. Fewer rows than `ROWS` need fewer, and more numbers in the rows than `WORK`
# get fewer, each by the root of the ratio.
STAGES, ROWS, WORK = 18, 500, 1000


def _offers(problem: Problem, planner: Planner) -> Offers:
    for site in problem.open:
        count = len(value_range(site) or ())
        if count <= costs.FEW_VALUES and not planner.forces(RULE, site):
            yield Declined([site], "it is no label of many values")
        elif site.size < 2:
            yield Declined([site], "it labels one row")
        elif isinstance(mixture := Mixture.find(site, count, problem), str):
            yield Declined([site], mixture)
        else:
            yield _offer(mixture, problem, planner)
    is_forced, generic = (
        planner.forces(RULE, *problem.open),
        [t for t in problem.terms if t.role == Role.GENERIC],
    )
    for terms in grouped(generic, lambda term: term.place):
        if found := labelled(problem, terms, 2 if is_forced else costs.FEW_VALUES + 1):
            mixture = Mixture.find(found.labels, found.table.shape[1], found.problem)
            if not isinstance(mixture, str):
                inner = _offer(mixture, found.problem, planner)
                if sites := [site for site in inner.sites if site is not found.labels]:
                    yield Offer(sites, partial(Relabelled, found, inner.build))


def _offer(mixture: Mixture, problem: Problem, planner: Planner) -> Offer:
    others = [site for site in problem.sites if site is not mixture.labels]
    given = problem.rewritten(others, mixture.terms)
    weighing = [s for s in given.open if s.variable in mixture.log_weights.variables]
    groups = connected(given.open, given.terms)
    weighing = [site for group in groups if {*group} & {*weighing} for site in group]
    if touching(mixture.rows, *weighing):
        weighing = []
    exact = [
        u for u in planner.conditionals(given.opened(weighing))[0] if isinstance(u, Conditional)
    ]
    # Only what is cheap to move has a place in the rounds. Other rules serve the rest.
    near = [s for s in given.open if s not in weighing and (s in mixture.axes or s.size == 1)]
    normals = _normal_components(mixture, given, [s for s in near if s in mixture.axes])
    rest = given.opened(s for s in near if not any(s in each.sites for each in normals))
    hard = planner.conditionals(rest)[1]
    sliced = [s for s in hard if slices.is_separable(given, s)]
    sliced = [s for s in sliced if s in mixture.axes or slices.is_cheap(given, s)]
    components = [site for site in near if site not in hard or site in sliced]
    weights = [
        update
        for update in exact
        if update.integrable and {*update.sites} <= {*weighing}
        if any(mixture.counts in term.log.variables for term in update.terms)
        if not problem.is_bounded_by(*update.sites)
    ][:1]
    planner = planner.preferring(slices.RULE, sliced)
    build = partial(Rounds, mixture, given, weights, weighing, normals, components, planner)
    return Offer([mixture.labels, *weighing, *components], build)


def _normal_components(
    mixture: Mixture, given: Problem, sites: Sequence[Site]
) -> list[Conditional]:
    normal = [site for site in sites if not site.bounds and given.quadratic(site)]
    forms = (given.quadratic(*group) for group in jointly_normal(given, normal))
    vectors = (form for form in forms if form and form.size > mixture.count)
    return [ByComponent(form, mixture) for form in vectors if mixture.are_separate(form.sites)]


class ByComponent(Structured):
    """Normal vectors, such as means or coefficients, that no term joins across components."""

    def __init__(self, form: Quadratic, mixture: Mixture) -> None:
        numbers = np.concatenate([mixture.numbers(site).ravel() for site in form.sites])
        order, self.width = np.argsort(numbers, kind="stable"), form.size // mixture.count
        self.directions = np.argsort(order) % self.width == np.arange(self.width)[:, None]
        super().__init__(form, order, "Gaussian block", f"{self.width} elements for each component")

    def factorised(self, env: Env, ridge: float = 0) -> Dense:
        rows = self.form.precision_times(env, self.directions.astype(float))[:, self.order]
        blocks = rows.reshape(self.width, -1, self.width).swapaxes(0, 1)
        return Dense.of(blocks * (1 + ridge * np.eye(self.width)))


class Rounds(Series):
    """The series holds the updates of the weights' parents, and then those of the components."""

    def __init__(
        self,
        mixture: Mixture,
        given: Problem,
        weights: Sequence[Conditional],
        weighing: Sequence[Site],
        normals: Sequence[Conditional],
        components: Sequence[Site],
        planner: Planner,
    ) -> None:
        self.mixture, self.weights, site = mixture, weights, mixture.labels
        easier = integrated(given, weights)
        parents = [s for s in easier.open if s.name in names(weighing)]
        self.parents = Series(plain_updates(easier.opened(parents), planner))
        rest = [s for s in components if not any(s in each.sites for each in normals)]
        # A shared site stays out of the components' blocks, which a split must draw by themselves.
        parts = [s for s in rest if s in mixture.axes], [s for s in rest if s not in mixture.axes]
        plans = (plain_updates(given.opened(part), planner) for part in parts)
        self.components = Series(itertools.chain(normals, *plans))
        super().__init__([self.parents, self.components])
        self.reads_density = True
        gone = [own for each in weights for own in each.sites]
        self.reordered = [own for own in mixture.axes if own not in gone]
        moved = {mixture.counts, site.variable, *(own.variable for own in self.reordered)}
        terms = [term for term in easier.terms if moved & term.log.variables]
        self.priors = [t for t in terms if mixture.counts in t.log.variables or t.touches(*parents)]
        self.rest = [term for term in terms if term not in self.priors]
        updates = self.components.updates
        self.jumps = SplitMerge.of(mixture, updates, self.reordered, terms, self.priors)
        self.moving = [site.variable, mixture.counts, *nodes_of([*gone, *components])]
        self.all_moving = [*dict.fromkeys([*self.moving, *nodes_of([*parents, *self.reordered])])]
        work = graph.ancestors([t.log for t in mixture.rows], is_leaf=lambda x: not x.variables)
        size = max(node.size for node in work if not isinstance(node.aval, tuple))
        self.stages = max(1, round(STAGES * min(1, site.size / ROWS, WORK / size) ** 0.5))
        self.blocks += [block for each in weights for block in each.blocks]
        moves = "swaps, splits and merges" if self.jumps else "swaps"
        reason = f"{mixture.count} components; {self.stages * ROUNDS} rounds a sweep, and {moves}"
        reason += f" with {', '.join(names(gone))} integrated out" * bool(gone)
        self.blocks += [Block((site.name,), "mixture labels", reason)]

    def start(self, key: Array, env: Env, starts: Env) -> Memory:
        env.update(self.mixture.counted(env[self.mixture.labels.variable]))
        own = super().start(key, env, starts)
        return own, self.jumps.start(key, env, starts) if self.jumps else ()

    def refresh(self, env: Env, memory: Memory) -> Memory:
        return memory

    def report(self, memory: Memory) -> dict[str, Any]:
        return super().report(memory[0]) | (self.jumps.report(memory[1]) if self.jumps else {})

    def __call__(self, key: Array, env: Env, memory: Memory, tune: Flag) -> Memory:
        mixture, x = self.mixture, self.mixture.labels.variable

        def one_round(key: Array, _: Array, env: Env, memory: Memory) -> Memory:
            for_weights, for_components, for_labels = random.split(key, 3)
            for each in self.weights:
                env.update(each.draw(for_weights, env))
            memory = self.components(for_components, env, memory, tune)
            fixed = conditioned(mixture.rows, [mixture.labels], env)
            under = partial(mixture.likelihoods_under, env=fixed)
            log_weights, own = evaluate(mixture.log_weights, env), mixture.likelihoods(fixed)
            new = labels.redraw(for_labels, env[x], jnp.asarray(log_weights), own, under)
            env.update(mixture.counted(new))
            return memory

        def stage(key: Array, _: Array, env: Env, memory: Memory) -> Memory:
            for_swaps, for_parents, for_rounds = random.split(key, 3)
            self._swap(for_swaps, env)
            parents = self.parents(for_parents, env, memory[0], tune)
            return [parents, repeat(for_rounds, ROUNDS, one_round, self.moving, env, memory[1])]

        (own, jumps), (first, second) = memory, random.split(key)
        env.update(mixture.counted(env[x]))
        if self.jumps:
            jumps = self.jumps(first, env, jumps, tune)
        return repeat(second, self.stages, stage, self.all_moving, env, own), jumps

    def _swap(self, key: Array, env: Env) -> None:
        """The swaps see only the weights' law. The rest of the density then accepts them all."""
        first, second = random.split(key)

        def log_prior(order: Array) -> Array:
            return log_density(self.priors, self.mixture.reordered(env, order, self.reordered))

        order = labels.shuffle(first, env[self.mixture.counts], log_prior, SWAPS)
        new = self.mixture.reordered(env, order, self.reordered)
        gain = log_density(self.rest, new) - log_density(self.rest, env)
        accepted = -random.exponential(second) < gain
        env.update({n: jnp.where(accepted, x, env[n]) for n, x in new.items() if x is not env[n]})


class Relabelled(Series):
    """Draws labels for a mixture that has none before its rounds, and forgets them afterwards."""

    def __init__(self, found: Labelled, rounds: Callable[[], Any]) -> None:
        super().__init__([rounds()])
        self.labels, self.table = found.labels.variable, found.table

    def start(self, key: Array, env: Env, starts: Env) -> Memory:
        return super().start(self._label(key, env), env, starts)

    def __call__(self, key: Array, env: Env, memory: Memory, tune: Flag) -> Memory:
        return super().__call__(self._label(key, env), env, memory, tune)

    def _label(self, key: Array, env: Env) -> Array:
        first, second = random.split(key)
        chosen = random.categorical(first, evaluate(self.table, env))
        env[self.labels] = jnp.maximum(chosen, 0).astype(self.labels.dtype)
        return second


def _summed_sticks(y: Any) -> None:
    sticks = sample("sticks", dist.Beta(1, 2).expand([2]))
    weights = dist.Categorical(jnp.append(sticks, 1) * jnp.append(1, jnp.cumprod(1 - sticks)))
    components = dist.Normal(normal("mean", 3, 2), sample("precision", dist.Gamma(3, 2)) ** -0.5)
    sample("y", dist.MixtureSameFamily(weights, components).expand([5]), obs=y)


def _sticks(y: Any) -> None:
    sticks = sample("sticks", dist.Beta(1, sample("alpha", dist.Gamma(4, 3))).expand([3]))
    weights = jnp.append(sticks, 1) * jnp.append(1, jnp.cumprod(1 - sticks))
    sd = sample("precision", dist.Gamma(3, 2).expand([4])) ** -0.5
    mean, z = normal("mean", 4, 2 * sd), sample("z", dist.Categorical(weights).expand([6]))
    sample("y", dist.Normal(mean[z], sd[z]), obs=y)


EXAMPLES = [Example(_sticks, zeros(6), "z"), Example(_summed_sticks, zeros(5), "mean")]
RULE = Rule("collapsed-mixture", _offers, EXAMPLES, textbook=False)
