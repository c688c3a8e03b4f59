"""Self-tuning slice updates, for any site whose elements can be moved one at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax

from gibbs_jax import random
from gibbs_jax.engine.graph import evaluate
from gibbs_jax.problem.coordinates import Coordinates, constrain, unconstrain
from gibbs_jax.problem.model import Env, Site, Term, log_density, touching
from gibbs_jax.problem.plan import Block
from gibbs_jax.rules.conjugate import Messages
from gibbs_jax.rules.schedule import Schedule
from gibbs_jax.rules.update import Flag, Memory, Update, names, sources
from gibbs_jax.steps.elliptical import elliptical_slice_update
from gibbs_jax.steps.gaussian import product
from gibbs_jax.steps.slice import discrete_slice_update, slice_update, tune_width


class Sliced(Update):
    """Keeps a slice width for each element of an array of `shape`."""

    reads_density = True
    shape: tuple[int, ...]

    def start(self, key: Array, env: Env, starts: Env) -> Memory:
        return {"width": jnp.ones(self.shape), "count": jnp.zeros((), jnp.int32)}

    def tuned(self, memory: Memory, old: Array, new: Array, tune: Flag) -> Memory:
        width = tune_width(memory["width"], old, new, memory["count"])
        return {"width": jnp.where(tune, width, memory["width"]), "count": memory["count"] + tune}


def by_colour(
    schedule: Schedule,
    kernel: Callable[..., Array],
    key: Array,
    density: Callable[[Array, Array | int], Array],
    x: Array,
    width: Array,
) -> Array:
    """Apply a slice kernel to each colour in turn, where `density(x, colour)` is by element."""

    def update(key: Array, colour: Array | int, old: Array) -> Array:
        def own(x: Array) -> Array:
            found = density(schedule.choose(colour, x, old), colour)
            return schedule.choose(colour, found, jnp.zeros(()))

        return schedule.choose(colour, kernel(key, own, old, width), old)

    return schedule.run(key, update, x)


class Slice(Sliced):
    """For a site of the kind "real". Terms that are linear in its statistics are added up first."""

    def __init__(self, site: Site, terms: Sequence[Term]) -> None:
        coordinates = Coordinates([site], terms)
        self.site, self.shape = coordinates.sites[0], site.shape
        self.messages = Messages(site, coordinates.terms)
        self.schedule = Schedule(site, self.messages.foreign)
        children = sources(self.messages.foreign, site)
        self.cheap = not any(t.log.size > site.size for t in self.messages.foreign) and not children
        if children:
            reason = f"not conjugate to {children}"
        else:
            summed = sources(self.messages.linear, site)
            reason = "the prior is not conjugate" + f", but {summed} adds up first" * bool(summed)
        self.blocks = [Block((site.name,), "slice", reason + self.schedule.describe())]

    def __call__(self, key: Array, env: Env, memory: Memory, tune: Flag) -> Memory:
        coefficients = self.messages.coefficients(env)

        def density(free: Array, colour: Array | int) -> Array:
            entries, total = constrain(self.site, free, env)
            moved = env | entries
            for statistic, coefficient in coefficients.items():
                total += jnp.where(coefficient == 0, 0, coefficient * evaluate(statistic, moved))
            return total + self.schedule.by_element(moved, colour)

        old = unconstrain(self.site, env)
        new = by_colour(self.schedule, slice_update, key, density, old, memory["width"])
        env.update(constrain(self.site, new, env)[0])
        return self.tuned(memory, old, new, tune)


class DiscreteSlice(Sliced):
    def __init__(self, site: Site, terms: Sequence[Term]) -> None:
        self.site, self.shape = site, site.shape
        self.schedule = Schedule(site, touching(terms, site))
        reason = "too many values to enumerate" + self.schedule.describe()
        self.blocks = [Block((site.name,), "discrete slice", reason)]

    def __call__(self, key: Array, env: Env, memory: Memory, tune: Flag) -> Memory:
        def density(x: Array, colour: Array | int) -> Array:
            return self.schedule.by_element(env | {self.site.variable: x}, colour)

        old = env[self.site.variable]
        new = by_colour(self.schedule, discrete_slice_update, key, density, old, memory["width"])
        env[self.site.variable] = new
        return self.tuned(memory, old, new, tune)


class CoordinateSlice(Sliced):
    """One unconstrained coordinate at a time. It needs no structure and no gradient."""

    def __init__(self, sites: Sequence[Site], terms: Sequence[Term], reason: str) -> None:
        self.coordinates = Coordinates(sites, terms)
        self.shape = (self.coordinates.size,)
        self.blocks = [Block(names(sites), "slice", f"{reason}; one element at a time")]

    def __call__(self, key: Array, env: Env, memory: Memory, tune: Flag) -> Memory:
        def density(vector: Array) -> Array:
            moved, jacobian = self.coordinates.at(vector, env)
            return log_density(self.coordinates.terms, moved) + jacobian

        old = self.coordinates.flatten(env)
        new = one_by_one(key, density, old, memory["width"])
        env.update(self.coordinates.at(new, env)[0])
        return self.tuned(memory, old, new, tune)


def one_by_one(key: Array, density: Callable[[Array], Array], x: Array, width: Array) -> Array:
    """Slice along each axis of a vector with a joint log density."""
    if x.size == 1:
        return slice_update(key, lambda v: density(v[None]), x[0], width[0])[None]

    def one(i: Array, x: Array) -> Array:
        new = slice_update(
            random.fold_in(key, i), lambda v: density(x.at[i].set(v)), x[i], width[i]
        )
        return x.at[i].set(new)

    return lax.fori_loop(0, x.size, one, x)


class Elliptical(Update):
    """Elliptical slice sampling, which follows a Gaussian prior however correlated it is."""

    reads_density = True

    @classmethod
    def find(cls, site: Site, terms: Sequence[Term]) -> Elliptical | None:
        if site.family not in ("Normal", "MultivariateNormal") or site.weighted:
            return None
        if any(site.variable in node.variables for node in site.parameters.values()):
            return None
        return cls(site, [term for term in touching(terms, site) if term.place != site.place])

    def __init__(self, site: Site, likelihood: Sequence[Term]) -> None:
        self.site, self.likelihood = site, likelihood
        reason = f"a Gaussian prior that is not conjugate to {sources(likelihood)}"
        self.blocks = [Block((site.name,), "elliptical slice", reason)]

    def __call__(self, key: Array, env: Env, memory: Memory, tune: Flag) -> Memory:
        site = self.site
        prior = evaluate(dict(site.parameters), env)
        first, second = random.split(key)
        white = random.normal(first, site.shape)
        if "scale" in prior:
            noise = prior["scale"] * white
        else:
            noise = product(prior["scale_tril"], white[..., None])[..., 0]

        def likelihood(x: Array) -> Array:
            return log_density(self.likelihood, env | site.entries(x))

        x = elliptical_slice_update(second, likelihood, env[site.variable], prior["loc"], noise)
        env.update(site.entries(x))
        return memory
