"""Gibbs sampling in whitened space, for Gaussian latents x under any likelihood of predictors.

Warm-up stands a Gaussian in for each row's likelihood. With the prior that gives x a mean m and a
precision LL' for any hyperparameters, and z = L'(x - m) is then nearly standard normal and nearly
independent of them. So they move with z held, and z moves by Hamiltonian steps that are exact for
a standard normal. Both accept on the true density: a poor stand-in costs only speed.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, lax
from numpyro import sample

from gibbs_jax import random
from gibbs_jax.analysis.degree import affine_inputs, degrees
from gibbs_jax.analysis.reach import is_single, reaches
from gibbs_jax.engine import graph
from gibbs_jax.engine.graph import Node, evaluate
from gibbs_jax.engine.step import Doubt
from gibbs_jax.problem import blocks
from gibbs_jax.problem.model import (
    Env,
    Role,
    Site,
    Term,
    conditioned,
    log_density,
    touching,
    traced,
    with_safe_logs,
)
from gibbs_jax.problem.plan import Block
from gibbs_jax.problem.problem import Problem, connected, dimension, names, sources
from gibbs_jax.problem.quadratic import Quadratic
from gibbs_jax.rules import costs, gaussian, hamiltonian
from gibbs_jax.rules.examples import normal, sd, zeros
from gibbs_jax.rules.parents import InTurn, parents_of
from gibbs_jax.rules.planner import Planner
from gibbs_jax.rules.precisions import Gaussian, Structured
from gibbs_jax.rules.rule import POOR, Declined, Example, Offer, Offers, Rule
from gibbs_jax.rules.slices import is_separable
from gibbs_jax.rules.update import Flag, Memory, Update, keys_for
from gibbs_jax.steps.gaussian import Factorisation, LowRank

CLIMBS = 20  # The first sweeps of warm-up, which are Newton steps with noise.
MAX_STEPS = 64
TARGET_ACCEPTANCE = 0.8
MAX_ROUNDING = 0.1  # In standard deviations.

Point = tuple[Array, Array, Array]  # x, z and the log density.
T = TypeVar("T")


def _offers(problem: Problem, planner: Planner) -> Offers:
    free = [site for site in problem.open if _has_gaussian_prior(site, problem.terms)]
    yield Declined([s for s in problem.open if s not in free], "its prior is not Gaussian")
    large = [site for site in free if site.size > costs.FITTED_DIMENSIONS]
    hard = planner.conditionals(problem)[1] if large else ()
    seeds = [site for site in free if planner.forces(RULE, site)]
    seeds = seeds or [site for site in large if site in hard and not is_separable(problem, site)]
    reason = "it is small, or has independent elements or an exact draw"
    yield Declined([site for site in free if site not in seeds], reason)
    for group in connected(seeds, problem.terms):
        found = _grown(group, [site for site in free if site not in seeds], problem)
        if isinstance(found, str):
            yield Declined(group, found)
        else:
            own = with_safe_logs(touching(problem.terms, *found.sites))
            moves = parents_of(found.form, found.order, own, problem.open, problem.terms)
            parents = [site for move in moves for site in move.sites]
            build = partial(Whitened, found, own, moves)
            yield Offer([*found.sites, *parents], build, *_cost(found, group, parents, problem))


def _cost(
    stand_in: StandIn, seeds: Sequence[Site], parents: Sequence[Site], problem: Problem
) -> tuple[float, str]:
    """Beside one Hamiltonian step on all sites, whose frames whiten effects in small sets."""

    def is_coupled(form: Quadratic | None) -> bool:
        if form is None:
            return False
        coupling = form.coupling(seeds)
        return coupling is None or coupling.largest > blocks.MAX_WIDTH

    if not is_coupled(stand_in.form):
        return POOR, "its elements are joined only in small sets"
    others = [
        s for s in problem.open if s not in (*stand_in.sites, *parents) and s.kind != "integer"
    ]
    shared = [*stand_in.form.terms, *stand_in.rows.terms]
    near = [site.name for site in others if touching(shared, site)]
    if near and not is_coupled(Quadratic.find(seeds, _split(seeds, problem.terms)[0])):
        return POOR, f"its prior is independent, and {near[0]} would have to move apart from it"
    return 0, ""


def _has_gaussian_prior(site: Site, terms: Sequence[Term]) -> bool:
    own = [term.log for term in terms if term.place == site.place]
    orders = [degree.order for degree in degrees(own, [site.variable])]
    is_flat = 2 not in orders  # A large site's prior is then in some factor.
    if site.kind != "real" or site.bounds or (is_flat and site.size <= costs.SMALL_SITE):
        return False
    return max(orders, default=0) <= 2


class Rows(NamedTuple):
    """Terms that depend on the latents only through the `predictors`, element by element."""

    terms: list[Term]
    predictors: list[Node]

    @classmethod
    def of(cls, terms: Sequence[Term], sites: Sequence[Site]) -> Rows | None:
        logs = [term.log for term in terms]
        predictors = affine_inputs(logs, [site.variable for site in sites])
        if any(isinstance(x.aval, tuple) for x in predictors):
            return None
        alone = {x: graph.variable(x) for x in predictors}
        logs = graph.replace(logs, alone)
        single = all(is_single(reach) for x in alone.values() for reach in reaches(logs, [x]))
        return cls(list(terms), predictors) if single else None

    @property
    def counts(self) -> tuple[int, int]:
        return len(self.terms), len(self.predictors)

    def expansion(self, env: Env) -> list[tuple[Array, Array, Array]]:
        """Each predictor, and the slope and curvature of the terms along its elements."""
        # One predictor may be computed from another, so each moves with the others held.
        found, held = [], dict(zip(self.predictors, evaluate(self.predictors, env), strict=True))
        env = env | held
        for node, value in held.items():
            gradient = jax.grad(lambda x, node=node: log_density(self.terms, env | {node: x}))
            slope, bend = jax.jvp(gradient, (value,), (jnp.ones_like(value),))
            found.append((value, slope, -bend))
        return found


class StandIn(NamedTuple):
    """A Gaussian near the conditional of `sites`.

    Its density is `form`. In that, `rows` are replaced by quadratics about a point, for which there
    are three `variables` each. All but the `dense` terms have the precision of `layout`.
    """

    sites: Sequence[Site]
    rows: Rows
    variables: list[tuple[Node, ...]]
    form: Quadratic
    layout: Gaussian
    dense: Rows

    @property
    def order(self) -> np.ndarray | None:
        """The element to which each pivot of the factor belongs, if it belongs to one."""
        layout = self.layout
        return layout.order if isinstance(layout, Structured) and not self.dense.terms else None


def _split(sites: Sequence[Site], terms: Sequence[Term]) -> tuple[list[Term], Rows | None]:
    """The terms that are at most quadratic in the sites, and the others. Guards are in neither."""
    own = [t for t in touching(terms, *sites) if t.role in (Role.DENSITY, Role.GENERIC)]
    found = degrees([term.log for term in own], [site.variable for site in sites])
    simple = [term for term, degree in zip(own, found, strict=True) if degree.order <= 2]
    return simple, Rows.of(with_safe_logs([term for term in own if term not in simple]), sites)


def _grown(sites: list[Site], others: Sequence[Site], problem: Problem) -> StandIn | str:
    """The stand-in for the sites, and for those others that enter the same predictors."""
    terms, rows = problem.terms, _split(sites, problem.terms)[1]
    if reason := hamiltonian.obstacle(sites, touching(terms, *sites)):
        return reason
    if rows is None:
        return "its likelihood is no function of predictors, row by row"
    if (found := _stand_in(sites, terms)) is None:
        return "its precision has no structure that is cheap to factorise"
    border: list[Site] = []
    for site in sorted(others, key=lambda site: -site.size):
        is_small = site.size <= costs.SMALL_SITE
        if not touching(touching(terms, site), *sites) or dimension(border) > costs.BORDER // 2:
            continue
        more = _split([*sites, *border, site], terms)[1]
        if more is None or more.counts != rows.counts:
            continue
        if is_small:
            border.append(site)
        elif larger := _stand_in([*sites, site], terms):
            sites, found = [*sites, site], larger
    return (_stand_in([*sites, *border], terms) if border else None) or found


def _stand_in(sites: Sequence[Site], terms: Sequence[Term]) -> StandIn | None:
    simple, rows = _split(sites, terms)
    assert rows is not None
    variables = [tuple(graph.variable(x) for _ in range(3)) for x in rows.predictors]
    for x, (point, slope, curvature) in zip(rows.predictors, variables, strict=True):
        place = rows.terms[0].place
        simple += [Term(slope * x, place), Term.square(x - point, curvature, place)]
    # A constraint on a sum joins all the elements, but adds only one dimension to the precision.
    large = [site.variable for site in sites if site.size > costs.SMALL_SITE]
    logs = [term.log for term in simple]
    found = zip(simple, degrees(logs, large), reaches(logs, large), strict=True)
    joining = [term for term, degree, reach in found if degree.order == 2 and reach is None]
    # The curvature along each predictor is all of a term's only if it has no second predictor.
    own = [site.variable for site in sites]
    dense = Rows.of([t for t in joining if len(affine_inputs([t.log], own)) == 1], sites)
    if dense is None or sum(x.size for x in dense.predictors) > min(
        costs.SMALL_SITE, dimension(sites) // 8
    ):
        dense = Rows([], [])
    form = Quadratic.find(sites, [term for term in simple if term not in dense.terms])
    if form is None or (
        form.size > costs.SPARSE_AS_DENSE and not form.coupling([max(sites, key=lambda s: s.size)])
    ):
        return None
    draws = gaussian.draws_for(form) or []
    layout = draws[0] if len(draws) == 1 else None
    if not (isinstance(layout, Gaussian) and layout.blocks[0].exact):
        return None
    if isinstance(layout, Structured) and layout.border > costs.BORDER:
        return None
    whole = Quadratic.find(layout.sites, simple)
    return StandIn(layout.sites, rows, variables, whole, layout, dense) if whole else None


class Whitened(Update):
    """Where nothing else moves the density, its memory keeps the factor and z."""

    reads_density = tunes = True

    def __init__(self, stand_in: StandIn, terms: Sequence[Term], moves: Sequence[InTurn]) -> None:
        self.stand_in, self.form, self.layout = stand_in, stand_in.form, stand_in.layout
        self.terms, self.parents = terms, moves
        parents = [site for move in moves for site in move.sites]
        own = {site.variable for site in (*stand_in.sites, *parents)}
        self.caches = all(term.log.variables <= own for term in self.terms)
        self.factor = traced(self._factorised, [term.log for term in self.form.terms])
        self.linear = self.form.intercepts(self.layout.from_sites)
        reason = f"a Gaussian stands in for {sources(stand_in.rows.terms) or 'nothing'}"
        self.blocks = [Block(names(stand_in.sites), "whitened Hamiltonian", reason)]
        if parents:
            reason = f"with the whitened {', '.join(names(stand_in.sites))} held still"
            self.blocks.append(Block(names(parents), "adaptive Metropolis", reason))

    def start(self, key: Array, env: Env, starts: Env) -> Memory:
        zero = jnp.zeros(())
        unset = [jnp.zeros(node.shape) for node in jax.tree.leaves(self.factor)]
        return {
            "rows": self._expansion(env),
            "whitened": [jnp.zeros(self.form.size), *unset] if self.caches else [],
            "parents": [move.start(env) for move in self.parents],
            "angle": zero + 0.5,
            "tuned": zero,
            "rounding": zero,
            "accepted": jnp.zeros(3),  # The latents, the parents, and the count of sweeps.
        }

    def refresh(self, env: Env, memory: Memory) -> Memory:
        if not self.caches:
            return memory
        return memory | {"whitened": jax.tree.leaves(self._whitened(self._with_rows(env, memory)))}

    def __call__(self, key: Array, env: Env, memory: Memory, tune: Flag) -> Memory:
        first, second, third = random.split(key, 3)
        own, x = self._with_rows(env, memory), self.form.vector(env)
        if self.caches:
            z, factor = jax.tree.unflatten(jax.tree.structure((0, self.factor)), memory["whitened"])
        else:
            z, factor = self._whitened(own)
        noise, uniforms = random.normal(first, z.shape), random.uniform(second, (2,))
        climbing = memory["tuned"] < CLIMBS if tune else False

        angle = memory["angle"] * (0.3 + 0.9 * uniforms[0])
        steps = jnp.where(climbing, 0, jnp.minimum(jnp.ceil(1.3 / angle), MAX_STEPS))
        angle = jnp.minimum(angle, (1.3 + 0.4 * uniforms[0]) / steps)
        before, after, gain = self._trajectory(own, factor, x, z, noise, angle, steps)
        moved = jnp.log(uniforms[1]) < gain
        x, z, height = _either(moved, after, before)
        if tune:
            x = lax.cond(climbing, lambda: self._climbed(own, factor, x, noise - z), lambda: x)
        own |= self.form.entries(x)

        def placing(env: Env) -> tuple[Env, Factorisation]:
            factor = evaluate(self.factor, env)
            return self.form.entries(self._x(env, factor, z)), factor

        # Only the first of the moves reads the height.
        share, learnt, keys = jnp.zeros(()), [], keys_for(third, self.parents)
        for move, its_key, old in zip(self.parents, keys, memory["parents"], strict=True):
            part, (new, its), kept = move.move(its_key, own, factor, height, placing, old, tune)
            accepted = (part > 0) & ~jnp.asarray(climbing)
            own |= {node: jnp.where(accepted, value, own[node]) for node, value in new.items()}
            factor, share = _either(accepted, its, factor), share + part / len(self.parents)
            learnt.append(kept)
        env.update({node: own[node] for node in env})
        if not tune:
            return memory | {
                "whitened": jax.tree.leaves((z, factor)) if self.caches else [],
                "accepted": memory["accepted"] + jnp.array([moved, share, True]),
            }
        count = jnp.maximum(memory["tuned"] - CLIMBS, 0)
        rate, chance = 4 / (count + 4), jnp.exp(jnp.minimum(jnp.nan_to_num(gain, nan=-jnp.inf), 0))
        change = jnp.where(climbing, 0, (chance - TARGET_ACCEPTANCE) / jnp.sqrt(count + 4))
        seen = {"rows": self._expansion(env), "rounding": self._rounding(own, factor, noise)}
        memory = memory | {
            **jax.tree.map(
                lambda new, old: old + rate * (new - old), seen, {k: memory[k] for k in seen}
            ),
            "parents": _either(climbing, memory["parents"], learnt),
            "angle": jnp.clip(memory["angle"] * jnp.exp(change), 1e-6, 5),
            "tuned": memory["tuned"] + 1,
        }
        return self.refresh(env, memory)

    def report(self, memory: Memory) -> dict[str, Any]:
        latents, parents, count = memory["accepted"]
        figures = {"acceptance rate": latents / count}
        if self.parents:
            name = self.form.sites[0].name
            message = (
                f"Site {name!r}: its precision is too nearly singular to whiten it in float32. "
                f"Use float64, or derive(..., forbid={{{name!r}: {RULE.id!r}}})."
            )
            figures["parents' acceptance rate"] = parents / count
            figures["near singular"] = Doubt(memory["rounding"] > MAX_ROUNDING, message)
        return self.labelled(figures)

    def _with_rows(self, env: Env, memory: Memory) -> Env:
        pairs = zip(self.stand_in.variables, memory["rows"], strict=True)
        return env | {node: x for nodes, xs in pairs for node, x in zip(nodes, xs, strict=True)}

    def _whitened(self, env: Env) -> tuple[Array, Factorisation]:
        factor = evaluate(self.factor, env)
        return self._z(env, factor, self.form.vector(env)), factor

    def _z(self, env: Env, factor: Factorisation, x: Array) -> Array:
        return -factor.lower(self.form.linear(env, x, self.layout.from_sites))

    def _x(self, env: Env, factor: Factorisation, z: Array) -> Array:
        return self.layout.to_sites(factor.upper(factor.lower(self.linear(env)) + z))

    def _rounding(self, env: Env, factor: Factorisation, z: Array) -> Array:
        """How far the way to x and back leads from z. The parents' move takes it to be nowhere."""
        if z.dtype == jnp.float64 or not self.parents:
            return jnp.zeros(())
        return jnp.fmin(jnp.linalg.norm(self._z(env, factor, self._x(env, factor, z)) - z), 10)

    def _expansion(self, env: Env) -> list[tuple[Array, Array, Array]]:
        found = jax.tree.map(
            partial(jnp.nan_to_num, posinf=0, neginf=0), self.stand_in.rows.expansion(env)
        )
        return [(point, slope, jnp.maximum(bend, 0)) for point, slope, bend in found]

    def _factorised(self, env: Env) -> Factorisation:
        factor, dense = self.layout.factorised(env), self.stand_in.dense
        if not dense.terms:
            return factor

        def predictors(x: Array) -> Array:
            return jnp.concatenate(
                [*map(jnp.ravel, evaluate(dense.predictors, env | self.form.entries(x)))]
            )

        zero = jnp.zeros(self.form.size)
        bends = [bend.ravel() for *_, bend in dense.expansion(env | self.form.entries(zero))]
        rows = jax.jacrev(predictors)(zero) * jnp.sqrt(jnp.concatenate(bends))[:, None]
        return LowRank.of(factor, self.layout.from_sites(rows))

    def _trajectory(
        self,
        env: Env,
        factor: Factorisation,
        x: Array,
        z: Array,
        momentum: Array,
        angle: Array,
        steps: Array,
    ) -> tuple[Point, Point, Array]:
        """Rotations of z and its momentum, between kicks from what is not standard normal.

        Returns the two ends, and the fall in energy.
        """
        fixed = conditioned(self.terms, self.form.sites, env)
        density = jax.value_and_grad(
            lambda x: log_density(self.terms, fixed | self.form.entries(x))
        )

        def step(carry: tuple) -> tuple:
            taken, point, p, kick, _, _, first = carry
            # A first step of no length finds the gradient, so that is compiled once.
            a = jnp.where(taken == 0, 0, angle)
            p = p + a / 2 * kick
            point, p = jnp.cos(a) * point + jnp.sin(a) * p, jnp.cos(a) * p - jnp.sin(a) * point
            there = x + self.layout.to_sites(factor.upper(point - z))
            height, gradient = density(there)
            kick = factor.lower(self.layout.from_sites(gradient)) + point
            first = jnp.where(taken == 0, height, first)
            return taken + 1, point, p + a / 2 * kick, kick, there, height, first

        zero = jnp.zeros(())
        start = zero, z, momentum, jnp.zeros_like(z), x, zero, zero
        _, point, p, _, there, height, first = lax.while_loop(lambda c: c[0] <= steps, step, start)
        gain = height - first + jnp.sum(momentum**2 - p**2) / 2
        return (x, z, first), (there, point, height), gain

    def _climbed(self, env: Env, factor: Factorisation, x: Array, change: Array) -> Array:
        """As far towards a draw from the stand-in as the density allows, as it may overshoot."""
        step, shares = (
            self.layout.to_sites(factor.upper(change)),
            np.append(0.25 ** np.arange(8), 0),
        )
        heights = lax.map(
            lambda s: log_density(self.terms, env | self.form.entries(x + s * step)), shares
        )
        # A typical draw is lower than the mode by half its size.
        usable = heights > jnp.nanmax(heights) - len(x)
        return jnp.where(usable.any(), x + jnp.asarray(shares)[jnp.argmax(usable)] * step, x)


def _either(chosen: Flag, first: T, second: T) -> T:
    return jax.tree.map(partial(jnp.where, chosen), first, second)


def _volatility(y: Any) -> None:
    path = normal("mu") + sample("path", dist.GaussianRandomWalk(sd("s") / 3, 20))
    sample("y", dist.Normal(0, jnp.exp(path / 2)), obs=y)


def _disease_map(y: Any) -> None:
    area = np.arange(24)
    precision = 1.35 * np.eye(24)
    for offset in (1, 5):
        precision[area, (area + offset) % 24] = precision[(area + offset) % 24, area] = -0.3
    u = sample("u", dist.MultivariateNormal(jnp.zeros(24), precision_matrix=precision))
    sample("y", dist.Poisson(jnp.exp(normal("mu", scale=0.5) + sd("s") / 2 * u)), obs=y)


def _several_series(y: Any) -> None:
    steps = sample("s", dist.HalfNormal(0.4).expand([3])) * sample("t", dist.LogNormal(0, 0.3))
    paths = sample("paths", dist.GaussianRandomWalk(steps, 18))
    sample("y", dist.Bernoulli(logits=paths), obs=y)


EXAMPLES = [
    Example(_volatility, zeros(20), "path"),
    Example(_disease_map, zeros(24, dtype=int), "u"),
    Example(_several_series, zeros(3, 18, dtype=int), "paths"),
]
RULE = Rule("whitening", _offers, EXAMPLES, textbook=False)
