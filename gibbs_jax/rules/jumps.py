"""Starts in the modes that hold the mass, and jumps between them, for plans of any other updates.

The modes are those of a few continuous sites. Labels, Gaussian blocks and conjugate sites are
integrated out, and drawn again after a jump. Group effects that cannot be are carried along: each
keeps its place in the Laplace approximation to its conditional. The jump accepts on the true
density with that map's Jacobian, so a poor approximation costs only acceptance.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, lax
from numpyro import sample

from gibbs_jax import random
from gibbs_jax.analysis.concavity import are_concave
from gibbs_jax.analysis.degree import degrees
from gibbs_jax.analysis.operations import moved
from gibbs_jax.analysis.reach import is_elementwise
from gibbs_jax.engine import graph
from gibbs_jax.engine.folding import fold
from gibbs_jax.engine.graph import Node
from gibbs_jax.problem.coordinates import Coordinates
from gibbs_jax.problem.effects import is_scaled, multiplies
from gibbs_jax.problem.frames import has_frame
from gibbs_jax.problem.model import Env, Site, log_density, touching
from gibbs_jax.problem.plan import Block
from gibbs_jax.problem.problem import Problem, dimension, names
from gibbs_jax.rules import costs, mixture, tempering
from gibbs_jax.rules import fitted as fitted_rule
from gibbs_jax.rules.examples import groups, normal, sd, zeros
from gibbs_jax.rules.hamiltonian import obstacle
from gibbs_jax.rules.integration import Integrated, integrated
from gibbs_jax.rules.planner import Planner
from gibbs_jax.rules.rule import Declined, Example, Kind, Offer, Offers, Rule
from gibbs_jax.rules.search import doubts, find_modes, has_one_mode, is_known
from gibbs_jax.rules.slices import is_separable
from gibbs_jax.rules.update import Conditional, Flag, Memory, Update
from gibbs_jax.steps import fitted
from gibbs_jax.steps.climbing import LogDensity, push
from gibbs_jax.steps.modes import TOLERATED_SHARE, Search
from gibbs_jax.steps.proposal import components

NEWTON_STEPS = 5
_FACTORS = frozenset(
    ["variable", "convert_element_type", "div", "exp", "integer_pow", "mul", "pow", "rsqrt", "sqrt"]
)


def _offers(problem: Problem, planner: Planner) -> Offers:
    found = _needless(problem) or _reduced(problem, planner)
    if isinstance(found, str):
        yield Declined(problem.open, found)
        return
    jumps = Jumps(*found, planner.forces(RULE, *problem.open))
    jumps.warns = all(block.rule != tempering.RULE.id for block in problem.blocks)
    if jumps.is_strained():
        yield Declined(problem.open, "what it integrates out is too nearly singular")
        return
    if not jumps.blocks:
        why = "the search found one mode that holds mass" if jumps.known else "the data are traced"
        yield Declined(problem.open, why)
    yield Offer(problem.open, lambda: jumps)


def _with_bent_likelihood(
    problem: Problem, planner: Planner, effects: Sequence[Site]
) -> list[Site]:
    """The sites that have no closed form, and children that may not be log-concave in them."""
    hard = set(fitted_rule.without_closed_form(problem, planner)).difference(effects)

    def children(site: Site) -> list[Node]:
        """Effects that it only scales are left out: their centred density says little."""
        own = {site.place, *(x.place for x in effects if _spreads(site, x.parameters))}
        return [term.log for term in touching(problem.terms, site) if term.place not in own]

    return [site for site in hard if not _are_concave_on_some_scale(children(site), site)]


def _spreads(site: Site, law: Mapping[str, Node]) -> bool:
    """Whether a site is a factor of a law's scale or concentration, and not of its location."""
    reading = {name: node for name, node in law.items() if site.variable in node.variables}
    spreads = [reading[name] for name in ("concentration", "scale") if name in reading]
    steps = graph.ancestors(spreads, is_leaf=lambda node: site.variable not in node.variables)
    is_plain = all(x.op in _FACTORS or moved(x) for x in steps if site.variable in x.variables)
    return bool(spreads) and is_plain and "loc" not in reading


def _disperses(site: Site, problem: Problem) -> bool:
    """Whether a scalar is its children's dispersion, which seldom adds a mode."""
    spread = {factor.place for factor in problem.factors if _spreads(site, factor.parameters)}
    children = {term.place for term in touching(problem.terms, site)} - {site.place}
    return site.size == 1 and children <= spread


def _are_concave_on_some_scale(logs: list[Node], site: Site) -> bool:
    """In the site, or in its exponential if they read only that, as of a log-normal site."""
    x = site.variable
    for node in graph.ancestors(logs):
        if node.op == "exp" and node.variables == {x} and is_elementwise([node], x):
            swapped = graph.replace(logs, {node: (own := graph.variable(node))})
            is_all = not any(x in log.variables for log in swapped)
            if is_all and degrees(node.inputs, [x])[0].order == 1 and are_concave(swapped, [own]):
                return True
    return are_concave(logs, [x])


def _needless(problem: Problem) -> str | None:
    first, *rest = problem.blocks
    if not problem.is_whole:
        return "the density changes as other sites move"
    if first.rule == fitted_rule.RULE.id:
        return "its fitted proposal jumps between modes"
    if any(block.rule == mixture.RULE.id for block in problem.blocks):
        return "its mixture's own moves pass between the arrangements of the components"
    if first.exact and not rest:
        return "one exact draw serves all the sites"
    return "the density is log-concave" if has_one_mode(problem.open, problem.terms) else None


def _reduced(
    problem: Problem, planner: Planner
) -> tuple[Problem, list[Conditional], list[Site], bool] | str:
    """The arguments of `Jumps`: what is integrated out and carried, and if modes are likely."""
    exact = [u for u in planner.conditionals(problem)[0] if isinstance(u, Conditional)]
    usable = [u for u in exact if u.integrable and not problem.is_bounded_by(*u.sites)]
    usable.sort(key=lambda u: (u.sites[0].kind != "integer", -sum(s.size for s in u.sites)))

    def apart(conditionals: Sequence[Conditional]) -> list[Conditional]:
        chosen: list[Conditional] = []
        for each in conditionals:
            fits = not any(touching(each.terms, *other.sites) for other in chosen)
            is_last = sum(len(other.sites) for other in (*chosen, each)) == len(problem.open)
            chosen += [each] * (fits and not is_last)
        return chosen

    chosen = apart(usable)
    gone = {site for each in chosen for site in each.sites}
    effects = [site for site in problem.open if is_scaled(site) or _is_many(site)]
    if gone.issuperset(effects):
        effects = []
    else:  # An integral would couple the effects that it touches.
        chosen = apart([each for each in usable if not touching(each.terms, *effects)])
    easier = integrated(problem, chosen)
    sites = [site for site in easier.open if site.name not in names(effects)]
    if reason := obstacle(easier.open, easier.terms):
        return reason
    if not sites or dimension(sites) > costs.FITTED_DIMENSIONS:
        return f"{dimension(sites)} elements are left when others are integrated out"
    for site in effects:
        if site.bounds or "loc" not in site.parameters or not is_separable(problem, site):
            return f"{site.name} can be neither integrated out nor carried along"
    work = graph.ancestors([t.log for t in problem.terms], is_leaf=lambda x: not x.variables)
    if any(multiplies(node, effects, effects) for node in work):
        return "effects multiply each other, so they cannot be carried along"
    bent = _with_bent_likelihood(problem, planner, effects)
    largest = max(node.size for node in work if not isinstance(node.aval, tuple))
    if (
        effects
        and largest * dimension(sites) > costs.CARRIED
        and all(_disperses(site, problem) for site in bent)
    ):
        return f"a search that carries {effects[0].name} along would take as long as the run"
    return easier, chosen, effects, bool(bent)


def _is_many(site: Site) -> bool:
    """Whether a site has a location and scale, and too many elements to be searched over.

    Under a latent scale fewer are too many, as the summits then lie in the neck of a funnel.
    """
    is_free = site.kind == "real" and not site.bounds and {"loc", "scale"} <= {*site.parameters}
    if has_frame(site):
        return site.size > costs.SMALL_SITE
    return is_free and site.size > costs.FITTED_DIMENSIONS


class Jumps(Update):
    """It only moves the start, unless several modes hold mass.

    For traced data that is not known when the sweep is compiled, and a jump that waits unused would
    slow a conjugate sweep severalfold. So there the chains jump only if several modes are `likely`,
    and otherwise warn of them.
    """

    warns = True  # Not beside tempering, which needs no search and has a warning of its own.

    def __init__(
        self,
        easier: Problem,
        chosen: Sequence[Conditional],
        effects: Sequence[Site],
        likely: bool,
        forced: bool,
    ) -> None:
        self.easier, self.effects, self.integrated = easier, effects, Integrated(chosen, [])
        self.sites = [site for site in easier.open if site.name not in names(effects)]
        self.terms = Coordinates(easier.open, easier.terms).terms
        self.coordinates = Coordinates(self.sites, easier.terms)
        self.centres = [np.zeros(site.shape, site.variable.dtype) for site in effects]
        self.known, self.likely = is_known(easier), likely or forced
        self.found = self._search() if self.known else None
        self.given = not {*easier.given}.isdisjoint(names([*easier.open, *easier.integrated]))
        jumps, reason = likely, "each run searches for them"
        if self.found:
            modes = self.found.modes
            # The user's start is kept, and may lie in a mode that holds nothing.
            jumps = bool(modes.num_heavy > 1 or (self.given and modes.log_mass[1] > -np.inf))
            reason = f"a search found mass in {modes.num_heavy} of them"
        block = Block(names(self.sites), "jumps between modes", reason)
        self.blocks = [block] if jumps or forced else []

    def is_strained(self) -> bool:
        """Whether rounding bounds the best of several modes. They are then its artefacts."""
        if not (self.found and self.found.has_rivals):
            return False

        def strained(vector: Array) -> Array:
            env = self._placed(vector, self.centres)[0]
            return jnp.any(jnp.array([c.is_strained(env) for c in self.integrated.conditionals]))

        return bool(fold(graph.trace(strained, graph.constant(self.found.modes.location[0]))))

    def _search(self) -> Search:
        return find_modes(self.easier, self.coordinates, self.density(self.centres))

    @cached_property
    def _fixed(self) -> Memory:
        """The proposal, where the state does not hold it."""
        if self.likely or not (self.found and self.blocks):
            return {}
        return fold(graph.trace(partial(fitted.fit_jumps, self.density(self.centres), self.found)))

    def density(self, standard: Sequence[Any]) -> LogDensity:
        """The log density of the sites' vector, with the effects at these standardised values."""

        def at(vector: Array) -> Array:
            env, jacobian = self._placed(vector, standard)
            return jacobian + log_density(self.terms, env)

        return at

    def _placed(self, vector: Array, standard: Sequence[Any]) -> tuple[Env, Array]:
        env, jacobian = self.coordinates.at(vector, {})
        for site, z, (mode, spread) in zip(self.effects, standard, self._laplace(env), strict=True):
            env[site.variable] = mode + spread * z
            jacobian += jnp.sum(jnp.log(spread))
        return env, jacobian

    def _laplace(self, env: Env) -> list[tuple[Array, Array]]:
        """Each effect's conditional mode and sd, by damped Newton steps from the prior's centre."""
        if not self.effects:
            return []
        env, variables, first = dict(env), [site.variable for site in self.effects], []
        for site in self.effects:
            loc, scale = graph.evaluate((site.parameters["loc"], site.parameters["scale"]), env)
            first.append((loc + jnp.zeros(site.shape), scale + jnp.zeros(site.shape)))
            env[site.variable] = first[-1][0]

        def step(old: list[tuple[Array, Array]], _: None) -> tuple[list[tuple[Array, Array]], None]:
            at, new = env | {x: pair[0] for x, pair in zip(variables, old, strict=True)}, []
            for site, prior in zip(self.effects, (scale for _, scale in first), strict=True):
                x, own = site.variable, touching(self.terms, site)
                gradient = jax.grad(lambda value, x=x, own=own: log_density(own, at | {x: value}))
                slope, bend = jax.jvp(gradient, (at[x],), (jnp.ones(site.shape),))
                precision = jnp.maximum(-bend, prior**-2 / 2)
                move = slope / precision
                if not self.easier.quadratic(site):  # Under a log link, the log is the right step.
                    move = jnp.where(move > 0, 1, -1) * jnp.log1p(jnp.abs(move))
                at[x] = at[x] + move
                new.append((at[x], lax.rsqrt(precision)))
            return new, None

        return lax.scan(step, first, length=NEWTON_STEPS)[0]

    def start(self, key: Array, env: Env, starts: Env) -> Memory:
        if self.effects and not (self.known or self.likely):
            return fitted.tally(None, 0)  # Such a search would take longer to compile than the run.
        found, density = self.found or self._search(), self.density(self.centres)
        rivals = found.has_rivals
        if not self.given and (rivals if self.known else True):
            choice, spread, redraw = random.split(key, 3)
            mode = jax.tree.map(jnp.asarray, found.modes)
            mode = mode.rows(random.categorical(choice, mode.log_mass))
            noise = random.normal(spread, mode.location.shape)
            x = mode.location + push(mode.scale, noise)
            # Laplace's spread may be far too wide, as at a wall or across steps in the density.
            x = jnp.where(density(x) > mode.height - jnp.sum(noise**2) - 2, x, mode.location)
            placed = env | self._placed(x, self.centres)[0]
            self.integrated.restore(redraw, placed)
            for node, old in env.items():
                env[node] = old if placed[node] is old else jnp.where(rivals, placed[node], old)
        tally = fitted.tally(found, components(found.modes) if self.blocks else 1)
        return tally | (fitted.fit_jumps(density, found) if self.likely else {})

    def __call__(self, key: Array, env: Env, memory: Memory, tune: Flag) -> Memory:
        sites = [*self.easier.open, *self.easier.integrated]
        nodes = [node for site in sites for node in (site.variable, *site.logs) if node in env]

        def jump(carry: tuple[list[Array], Memory]) -> tuple[list[Array], Memory]:
            new, (first, second) = env | dict(zip(nodes, carry[0], strict=True)), random.split(key)
            x = self.coordinates.flatten(new)
            laplace = zip(self.effects, self._laplace(self.coordinates.at(x, {})[0]), strict=True)
            standard = [(new[site.variable] - mode) / spread for site, (mode, spread) in laplace]
            x, tally = fitted.jump(
                first, self.density(standard), x, memory | self._fixed | carry[1], tune
            )
            new |= self._placed(x, standard)[0]
            self.integrated.restore(second, new)
            return [new[node] for node in nodes], {name: tally[name] for name in carry[1]}

        tally = {name: memory[name] for name in ("updates", "accepted", "visited")}
        carry = [env[node] for node in nodes], tally
        values, tally = jump(carry) if self.known else fitted.when(memory["modes"] > 1, jump, carry)
        env.update(zip(nodes, values, strict=True))
        return memory | tally

    def report(self, memory: Memory) -> dict[str, Any]:
        if self.found and not self.blocks and self.found.unconfirmed <= TOLERATED_SHARE:
            return {}
        unvisited = fitted.unvisited(memory | self._fixed) if self.blocks else 0.0
        figures: dict[str, Any] = doubts(self.sites, memory, unvisited) if self.warns else {}
        if self.blocks:
            rate = memory["accepted"] / jnp.maximum(memory["updates"], 1)
            figures |= {"modes": memory["modes"], "jump acceptance rate": rate}
        return {f"{', '.join(names(self.sites))}: {name}": x for name, x in figures.items()}


def _clusters(y: Any) -> None:
    z = sample("z", dist.Categorical(sample("w", dist.Dirichlet(jnp.ones(3)))).expand([6]))
    sample("y", dist.Normal(normal("mu", 3, 2.0)[z], 1), obs=y)


def _root_beside_effects(y: Any) -> None:
    effects = normal("a", 4, sd("t") / 2)[groups(4, 8)]
    sample("y", dist.Bernoulli(logits=normal("root") ** 2 + effects), obs=y)


EXAMPLES = [
    Example(_clusters, zeros(6), "mu"),
    Example(_root_beside_effects, zeros(8, dtype=int), "root"),
]
RULE = Rule("mode-jumps", _offers, EXAMPLES, Kind.MOVE, textbook=False)
