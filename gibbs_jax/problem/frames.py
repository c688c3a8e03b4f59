"""Coordinates in which effects are neither centred nor non-centred, but as their data require.

An effect with prior location `loc` and scale `scale` is written `mean + sd * z`. These are the
moments that it would have given its parents if its children added the stand-in
`linear * x - curvature * x^2 / 2` to the log density. Without data z is the standard effect, and
with many it is the effect itself. Either way it is nearly independent of the parents, so there is
no funnel. The map is exact for any two coefficients, which warm-up learns.

Coefficients that outnumber their rows learn none. Each is pinned only while the others are held, so
a stand-in would centre them all, and hold their scale still.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from gibbs_jax.engine.graph import Node, evaluate
from gibbs_jax.problem.blocks import blocks_among, prior_of
from gibbs_jax.problem.coordinates import Coordinates, constrain, unconstrain
from gibbs_jax.problem.effects import is_wide
from gibbs_jax.problem.model import Env, Site, log_density

StandIns = dict[str, dict[str, Array]]  # By site: two coefficients, the usual `sd**2`, a `unit`.

_FAMILIES = {"Normal": 0, "StudentT": 0, "Laplace": 0, "Logistic": 0, "LogNormal": 1}  # bounds
_FIRST_DRAWS, _EVERY_DRAW = 48, 200


def has_frame(site: Site) -> bool:
    """Whether other sites stretch the prior of a site's unconstrained elements."""
    if _FAMILIES.get(site.family) != len(site.bounds) or site.weighted or site.size < 2:
        return False
    if not {"loc", "scale"} <= site.parameters.keys():
        return False
    loc, scale = site.parameters["loc"], site.parameters["scale"]
    return bool(scale.variables) and site.variable not in loc.variables | scale.variables


class Frames:
    """`Coordinates` whose effects are in their frames. Each method takes the stand-ins."""

    def __init__(self, coordinates: Coordinates) -> None:
        self.terms, sites = coordinates.terms, coordinates.sites
        self.sites, self.pieces = sites, coordinates.pieces
        # A frame may read only sites that are placed before its own, or that the block leaves.
        readable = {x for term in self.terms for x in term.log.variables}
        self.blocks = blocks_among(_leaves(sites, readable), self.terms)
        in_blocks = {site for block in self.blocks for site in block.sites}  # They are placed last.
        self.parts = _parents_first([site for site in sites if site not in in_blocks])
        readable -= {site.variable for site in sites}
        self.framed = []
        for site in self.parts:
            if has_frame(site):
                parents = site.parameters["loc"].variables | site.parameters["scale"].variables
                self.framed += [site] * (parents <= readable)
            readable.add(site.variable)
        self.wide = {site for site in self.framed if is_wide(site, self.terms)}

    def start(self, env: Env) -> StandIns:
        names = "linear", "curvature", "variance"
        found = {
            site.name: dict.fromkeys(names, jnp.zeros(site.shape)) | {"unit": jnp.ones(site.shape)}
            for site in self.framed
        }
        return found | {block.name: block.start() for block in self.blocks}

    def flatten(self, env: Env, stand_ins: StandIns) -> Array:
        def standard(site: Site) -> Array:
            if site.name not in stand_ins:
                return unconstrain(site, env)
            mean, sd = _frame(site, env, stand_ins[site.name])
            return (unconstrain(site, env) - mean) / sd

        found = {site: standard(site) for site in self.parts}
        for block in self.blocks:
            found.update(zip(block.sites, block.whitened(env, stand_ins[block.name]), strict=True))
        return jnp.concatenate([found[site].ravel() for site in self.sites])

    def at(self, vector: Array, env: Env, stand_ins: StandIns) -> tuple[Env, Array]:
        """`env` with the block at `vector`, and the log Jacobian."""
        env, total = dict(env), jnp.zeros(())
        pieces = self.pieces(vector)
        for site in self.parts:
            free = pieces[site]
            if site.name in stand_ins:
                mean, sd = _frame(site, env, stand_ins[site.name])
                free, total = mean + sd * free, total + jnp.sum(jnp.log(sd))
            entries, jacobian = constrain(site, free, env)
            env.update(entries)
            total += jnp.sum(jacobian)
        for block in self.blocks:
            z = [pieces[site].ravel() for site in block.sites]
            entries, jacobian = block.at(z, env, stand_ins[block.name])
            env.update(entries)
            total += jacobian
        return env, total

    def density(self, env: Env, stand_ins: StandIns) -> Callable[[Array], Array]:
        def at(vector: Array) -> Array:
            moved, jacobian = self.at(vector, env, stand_ins)
            # Or XLA would work an effect out again for each row that reads it.
            moved |= {x.variable: lax.optimization_barrier(moved[x.variable]) for x in self.framed}
            return jacobian + log_density(self.terms, moved)

        return at

    def is_due(self, count: Array) -> Array:
        """Whether to learn from the `count`-th draw. A change of frames costs a gradient."""
        return (count < _EVERY_DRAW) | (count % 2 == 0)

    def tuned(
        self, env: Env, stand_ins: StandIns, vector: Array, gradient: Array, count: Array
    ) -> StandIns:
        """Learn from the `count`-th draw, by the `error` in the slope that the stand-in gives.

        By Stein's identity, its mean product with the gradient is the error in the curvature.
        Neither has any noise where the children say nothing. Noise would centre the effects a
        little at whatever scale the chain had reached, and so drive that scale ever lower.
        """
        rate = 5 / (count + 24)
        found = {b.name: b.tuned(env, stand_ins[b.name], count) for b in self.blocks}
        zs, slopes, plain = self.pieces(vector), self.pieces(gradient), {"unit": jnp.ones(())}
        for site in self.parts:
            if (old := stand_ins.get(site.name)) is None or site in self.wide:
                continue
            z, slope = zs[site] * old["unit"], slopes[site] / old["unit"]
            mean, sd = _frame(site, env, old | plain)
            pull = old["linear"] - old["curvature"] * mean
            children = slope - sd * jax.grad(partial(self._prior, site, env))(mean + sd * z)
            error = children - sd * (pull - old["curvature"] * sd * z)
            # On the way to the bulk that product is always positive, so the gradient bounds it.
            surplus = jnp.clip(error * slope, -4, jnp.minimum(2 * slope**2, 10))
            # What an early draw said of the variance must soon be forgotten, however large it was.
            variance = jnp.clip(old["variance"], (count < 2) * sd**2, (1 + count**2 / 100) * sd**2)
            variance += rate * (sd**2 - variance)
            pull += rate * sd * jnp.clip(error, -4 - abs(z), 4 + abs(z)) / variance
            curvature = old["curvature"] + rate * surplus / variance
            # With a slope and no curvature, the mean would run away as the square of the scale.
            # The children's own slope bounds this floor, which would otherwise feed on itself.
            steepness = jnp.minimum(pull**2, (children / sd) ** 2)
            curvature = jnp.maximum(curvature, jnp.minimum(steepness, 1 / variance) / 4)
            linear = pull + curvature * mean
            new = {"linear": linear, "curvature": curvature, "variance": variance} | plain
            # The metric's slow directions are learnt in z, and a noisy scale would blur them.
            change = jnp.where(count > _FIRST_DRAWS, sd / _frame(site, env, new)[1], 1)
            new["unit"] = old["unit"] * change
            valid = jnp.isfinite(linear + change)
            found[site.name] = jax.tree.map(lambda a, b, v=valid: jnp.where(v, a, b), new, old)
        return stand_ins | found

    def _prior(self, site: Site, env: Env, free: Array) -> Array:
        entries, jacobian = constrain(site, free, env)
        own = [term for term in self.terms if term.place == site.place]
        return jnp.sum(jacobian) + log_density(own, env | entries)


def _parents_first(sites: Sequence[Site]) -> list[Site]:
    """Each site after those that its bounds and frame read, and otherwise in the same order.

    Standard effects may be sampled before their scale, and then precede it once they are centred.
    """
    left, placed = {site.variable: site for site in sites}, []

    def is_ready(site: Site) -> bool:
        nodes = [*site.bounds, *(site.parameters.values() if has_frame(site) else ())]
        return not any(x in left for node in nodes for x in node.variables)

    while left:
        site = next(filter(is_ready, left.values()), next(iter(left.values())))
        placed.append(left.pop(site.variable))
    return placed


def _leaves(sites: Sequence[Site], readable: set[Node]) -> list[Site]:
    """The normal sites that no other's bounds or frame could read."""
    priors = {site: prior for site in sites if (prior := prior_of(site))}
    nodes = [*(x for site in sites for x in site.bounds), *itertools.chain(*priors.values())]
    nodes += [x for site in filter(has_frame, sites) for x in site.parameters.values()]
    read = frozenset().union(*(node.variables for node in nodes))
    apt = (site for site, prior in priors.items() if all(x.variables <= readable for x in prior))
    return [site for site in apt if site.variable not in read]


def _frame(site: Site, env: Env, stand_in: dict[str, Array]) -> tuple[Array, Array]:
    loc, scale = evaluate((site.parameters["loc"], site.parameters["scale"]), env)
    sd = scale * lax.rsqrt(1 + stand_in["curvature"] * scale**2)
    return loc + sd**2 * (stand_in["linear"] - stand_in["curvature"] * loc), sd * stand_in["unit"]
