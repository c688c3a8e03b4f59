"""The fallback for continuous sites: one Hamiltonian step on all that have no better update.

Blocks that are updated in turn mix no faster than the correlation between them allows. So where the
step has many elements to move, it also moves their neighbours, which keep their own updates.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, lax
from numpyro import sample

from gibbs_jax import random
from gibbs_jax.analysis.gradients import is_differentiable
from gibbs_jax.engine import graph
from gibbs_jax.problem.coordinates import Coordinates
from gibbs_jax.problem.effects import is_scaled, multiplies
from gibbs_jax.problem.frames import Frames, has_frame
from gibbs_jax.problem.model import Env, Role, Site, Term, touching
from gibbs_jax.problem.plan import Block
from gibbs_jax.problem.problem import Problem, connected, dimension, names, sources
from gibbs_jax.rules import costs
from gibbs_jax.rules.examples import design, groups, normal, sd, zeros
from gibbs_jax.rules.planner import Planner
from gibbs_jax.rules.rule import Declined, Example, Offer, Offers, Rule
from gibbs_jax.rules.update import Flag, Memory, Update
from gibbs_jax.steps import hamiltonian, nuts
from gibbs_jax.steps import hamiltonian_tuning as tuning
from gibbs_jax.steps.hamiltonian import Known

_STEPS = frozenset({"lt", "le", "gt", "ge", "floor", "ceil", "round", "sign", "argmax", "argmin"})


def obstacle(sites: Sequence[Site], terms: Sequence[Term]) -> str | None:
    """What keeps some sites from a kernel that needs their gradient, if anything does."""
    if discrete := [site for site in sites if site.kind == "integer"]:
        return f"{discrete[0].name} is discrete"
    smooth = is_differentiable([term.log for term in terms], {site.variable for site in sites})
    return None if smooth else "the density has no gradient"


def rough_sites(problem: Problem) -> set[str]:
    """The sites that a guard holds, that a statement's parameters compare or round, or that make
    a funnel which no frame undoes."""
    nodes = graph.ancestors([dict(factor.parameters) for factor in problem.factors])
    guards = [t.log for t in (*problem.terms, *problem.merged) if t.role == Role.GUARD]
    funnels = [s.parameters["scale"] for s in problem.open if is_scaled(s) and not has_frame(s)]
    found = [*guards, *funnels, *(node for node in nodes if node.op in _STEPS)]
    return {x.params["name"] for node in found for x in node.variables}


def is_large(sites: Sequence[Site]) -> bool:
    """Whether some sites are too many, or too closely tied to their parents, to move apart."""
    return dimension(sites) > costs.SLICED_ELEMENTS or any(map(is_scaled, sites))


def _offers(kernel: type[Hamiltonian], problem: Problem, planner: Planner) -> Offers:
    yield Declined([site for site in problem.open if site.kind == "integer"], "it is discrete")
    own = [site for site in problem.open if site.kind != "integer"]
    large = [
        site
        for group in connected(own, problem.terms)
        if is_large(group) and not obstacle(group, touching(problem.terms, *group))
        for site in group
    ]
    joined = _neighbours(large, problem, planner) if kernel is Hamiltonian else []
    for group in connected([s for s in problem.sites if s in own or s in joined], problem.terms):
        terms = touching(problem.terms, *group)
        reason, logs = obstacle(group, terms), [term.log for term in terms]
        few = dimension(group) <= costs.DIFFERENCED
        served = [site for site in group if site in own]
        if reason and not (few and is_differentiable(logs, {s.variable for s in group}, True)):
            yield Declined(served, reason)
        else:
            given = any(site.name in problem.given for site in group)
            yield Offer(served, partial(kernel, group, terms, bool(reason), given))


def _neighbours(sites: Sequence[Site], problem: Problem, planner: Planner) -> list[Site]:
    """The sites that have their updates but should also move with these, and theirs in turn.

    Left out are those that would only shorten the step: a far larger block of coupled elements, a
    site whose log has no usual scale, and one that meets walls, steps or discrete sites.
    """
    if not sites:
        return []
    # Effects whose scale may vanish are restated, and their data keep a scale from infinity.
    scales = {x for site in filter(has_frame, sites) for x in site.parameters["scale"].variables}
    most, rough = max(costs.NEIGHBOUR, 2 * dimension(sites)), rough_sites(problem)

    def suits(site: Site) -> bool:
        terms = touching(problem.terms, site)
        parents = frozenset().union(*(term.log.variables for term in terms))
        is_apt = dimension([site]) <= most or has_frame(site) or _is_transformed(site, sites, terms)
        is_free = site.name not in planner.force and planner.allows(RULE, site.name)
        is_smooth = all(x.dtype.kind == "f" for x in parents) and not obstacle([site], terms)
        is_bounded = not site.may_underflow or site.variable in scales
        return is_apt and is_free and is_smooth and is_bounded and site.name not in rough

    closed = [site for site in problem.sites if site not in problem.open and suits(site)]
    groups = connected([*sites, *closed], problem.terms)
    return [s for group in groups if not {*group}.isdisjoint(sites) for s in group if s in closed]


def _is_transformed(site: Site, by: Sequence[Site], terms: Sequence[Term]) -> bool:
    """Whether a site is standard normals that others multiply, as the root of a covariance does."""
    if site.family != "Normal" or any(x.variables for x in site.parameters.values()):
        return False
    return any(multiplies(node, [site], by) for node in graph.ancestors([t.log for t in terms]))


class Hamiltonian(Update):
    """A trajectory on the block's unconstrained vector, in frames that warm-up learns."""

    reads_density, method = True, "Hamiltonian"

    def __init__(
        self, sites: Sequence[Site], terms: Sequence[Term], loops: bool = False, given: bool = False
    ) -> None:
        self.approaches = is_large(sites) and not (loops or given)
        self.coordinates, self.loops = Coordinates(sites, terms), loops
        self.frames, own = Frames(self.coordinates), {site.variable for site in sites}
        self.caches = all(term.log.variables <= own for term in terms)
        self.repeats = self.caches and is_large(sites)  # Otherwise other sites may set the pace.
        reason = f"not conjugate to {sources(terms, *sites) or 'each other'}"
        reason += f"; {self.coordinates.size} coupled continuous elements"
        self.blocks = [Block(names(sites), self.method, reason)]

    def start(self, key: Array, env: Env, starts: Env) -> Memory:
        if self.approaches:
            own = self.coordinates
            # In a log or a logit, a step of a few units is a long one.
            longest = [np.inf if s.kind == "real" and not s.bounds else 0.5 for s in own.sites]
            old = own.flatten(env)
            new = tuning.approach(own.density(env), old, np.repeat(longest, np.diff(own.ends)))
            moved, stays = own.at(new, env)[0], jnp.all(new == old)
            for node in (node for site in own.sites for node in (site.variable, *site.logs)):
                env[node] = jnp.where(stays, env.get(node, moved[node]), moved[node])
        frames = self.frames.start(env)
        x = self.frames.flatten(env, frames)
        memory = {"kernel": hamiltonian.start(x), "frames": frames, "known": [*Known.only(x)]}
        return memory | ({"pace": tuning.start_pace(x)} if self.repeats else {})

    def refresh(self, env: Env, memory: Memory) -> Memory:
        return memory | {"known": [*Known(*memory["known"])._replace(valid=jnp.array(False))]}

    def __call__(self, key: Array, env: Env, memory: Memory, tune: Flag) -> Memory:
        frames, known = memory["frames"], Known(*memory["known"])
        x, density = self.frames.flatten(env, frames), self.frames.density(env, frames)
        density = partial(_with_differences, density) if self.loops else density
        # The way to the sites and back rounds, and the gradient belongs to the point before that.
        same = jnp.all(jnp.abs(x - known.x) <= 256 * jnp.finfo(x.dtype).eps * (1 + jnp.abs(x)))
        valid = known.valid & same & self.caches
        known = known._replace(x=jnp.where(same, known.x, x), valid=valid)

        def advance(turn: Array | int, carry: tuple[Known, Memory]) -> tuple[Known, Memory]:
            own = random.fold_in(key, turn) if self.repeats else key
            return hamiltonian.advance(own, density, *carry, tune)

        if self.repeats and tune is not True:
            turns = jnp.where(tune, 1, tuning.repeats(memory["pace"], memory["kernel"]))
            known, kernel = lax.fori_loop(0, turns, advance, (known, memory["kernel"]))
        else:
            known, kernel = advance(0, (known, memory["kernel"]))
        if self.repeats and tune is not False:
            pace = tuning.tune_pace(memory["pace"], x, known.x, kernel["tuned"])
            memory = memory | {"pace": jax.tree.map(partial(jnp.where, tune), pace, memory["pace"])}
        env.update(self.frames.at(known.x, env, frames)[0])
        if frames and tune is not False:
            count = kernel["tuned"]
            due, old = self.frames.is_due(count), memory["frames"]
            learnt = partial(self.frames.tuned, env, old, known.x, known.gradient, count)
            frames = tuning.either(tune, lambda: lax.cond(due, learnt, lambda: old), lambda: old)
            known = known._replace(valid=known.valid & ~(due & tune))
        return memory | {"kernel": kernel, "frames": frames, "known": [*known]}

    def report(self, memory: Memory) -> dict[str, Array]:
        return self.labelled(hamiltonian.report(memory["kernel"]))


class NoUTurn(Hamiltonian):
    """NumPyro's trees, on the sites as they are."""

    method = "NUTS"

    def start(self, key: Array, env: Env, starts: Env) -> Memory:
        return {"kernel": nuts.start(self.coordinates.flatten(env))}

    def refresh(self, env: Env, memory: Memory) -> Memory:
        return memory

    def __call__(self, key: Array, env: Env, memory: Memory, tune: Flag) -> Memory:
        x, density = self.coordinates.flatten(env), self.coordinates.density(env)
        density = partial(_with_differences, density) if self.loops else density
        x, kernel = nuts.update(key, density, x, memory["kernel"], tune)
        env.update(self.coordinates.at(x, env)[0])
        return {"kernel": kernel}


def _with_differences(density: Callable[[Array], Array], x: Array) -> Array:
    """The density at `x`, with central differences for a gradient. Any leaves the test exact.

    Forward mode would differentiate an adaptive solver's step sizes, which can be rounding noise.
    """
    fixed = lax.stop_gradient(x)
    step = jnp.finfo(x.dtype).eps ** 0.25 * jnp.maximum(abs(fixed), 0.1)
    heights = lax.map(density, fixed + jnp.vstack([0 * step, jnp.diag(step), -jnp.diag(step)]))
    slope = jnp.subtract(*heights[1:].reshape(2, -1)) / (2 * step)
    return heights[0] + jnp.sum(jnp.where(jnp.isfinite(slope), slope, 0) * (x - fixed))


def _logistic(y: Any) -> None:
    beta = sample("beta", dist.Logistic(0, 0.5).expand([3]))
    sample("y", dist.Bernoulli(logits=design(10, 3) @ beta), obs=y)


def _nested_counts(y: Any) -> None:
    parent = normal("parent", 3, sd("t") / 2, normal("mu", scale=0.5))
    rate = sample("rate", dist.LogNormal(parent[groups(3, 6)], sd("s") / 2))
    sample("y", dist.Poisson(rate[groups(6, 12)]), obs=y)


EXAMPLES = [Example(_logistic, zeros(10, dtype=int), "beta")]
_NESTED = Example(_nested_counts, zeros(12, dtype=int), "rate")
RULE = Rule("hamiltonian", partial(_offers, Hamiltonian), [*EXAMPLES, _NESTED])
NUTS = Rule("nuts", partial(_offers, NoUTurn), EXAMPLES)
