"""Starting values that are dispersed, near the bulk of the prior, and of finite density.

Draws from the prior would not do: vague priors underflow, and flat ones cannot be drawn from.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gibbs_jax import random
from gibbs_jax.analysis.reach import reaches
from gibbs_jax.derive.components import guesses_from_data
from gibbs_jax.engine.folding import fold
from gibbs_jax.engine.graph import evaluate
from gibbs_jax.engine.staging import power_of_two
from gibbs_jax.engine.state import fixed_key
from gibbs_jax.problem.coordinates import constrain, free_shape, unconstrain
from gibbs_jax.problem.model import Env, Model, Site, touching
from gibbs_jax.problem.schedule import add_up

ATTEMPTS = 400
RADIUS = 2.0  # In unconstrained coordinates, unless the prior is narrower.
NO_FAILURE = -1
_BATCH_ELEMENTS = 2**18  # bounds the memory of searches that run side by side


def check_given(model: Model, given: Mapping[str, Any]) -> dict[Site, np.ndarray]:
    """The user's starting values, by site, in the sites' shapes and dtypes."""
    sites = {site.name: site for site in [*model.sites, *(site for site, _ in model.childless)]}
    found = {}
    for name, value in given.items():
        if name not in sites:
            raise ValueError(
                f"init names {name!r}, which is no latent site. Choose among: {', '.join(sites)}."
            )
        site, value = sites[name], np.asarray(value, float)
        if not _fits(value.shape, site.shape):
            cause = f"its start has shape {value.shape}, but the site has {site.shape}."
            raise site.place.error(cause, "Give one value for the site, which all chains use.")
        if not _in_support(site, value):
            raise site.place.error("its start is outside the support.", "Correct or remove it.")
        found[site] = np.broadcast_to(value, site.shape).astype(site.variable.dtype)
    return found


def _fits(shape: tuple[int, ...], whole: tuple[int, ...]) -> bool:
    pairs = zip(reversed(shape), reversed(whole), strict=False)
    return len(shape) <= len(whole) and all(size in (1, full) for size, full in pairs)


def _in_support(site: Site, value: np.ndarray) -> bool:
    value = np.broadcast_to(value, site.shape)
    if not np.isfinite(value).all():
        return False
    if site.kind == "simplex":
        return bool(np.all(value > 0) and np.allclose(value.sum(axis=-1), 1))
    if site.kind == "other":
        return bool(np.all(site.constraint(value)))
    low, high = (fold(b) if b and b.known else np.nan for b in (site.low, site.high))
    if site.kind == "integer":
        return not np.any((value < low) | (value > high) | (value != np.round(value)))
    return not np.any((value <= low) | (value >= high))


class Starts:
    def __init__(self, model: Model, given: Mapping[Site, np.ndarray]) -> None:
        self.model, self.terms, self.given = model, model.terms, given
        self._search = jax.jit(self.search)  # It is then traced once for both its uses.

    def draw(self, key: Array, search: bool) -> tuple[Env, Array]:
        """One chain's start, and the number of a term that was never finite in the `search`."""
        if not self.model.sites:
            return {}, jnp.int32(NO_FAILURE)
        if not search:
            return self.environment(self.candidate(key, RADIUS)), jnp.int32(NO_FAILURE)
        entries, failure = self._search(key)
        return self.environment(entries), failure

    def shared(self, count: int) -> Env:
        """`count` starts, stacked. They depend on the data alone."""
        if not count:
            return {}
        largest = max([1, *(term.log.size for term in self.terms)])
        batch = power_of_two(_BATCH_ELEMENTS // largest, 1, count)
        entries, _ = lax.map(self._search, random.split(fixed_key(0), count), batch_size=batch)
        return self.environment(entries)

    def candidate(
        self, key: Array, radius: Array | float, kept: list | None = None
    ) -> list[list[Array]]:
        """Each site's entries. `kept` pairs earlier entries with which elements to draw again."""
        sites = self.model.sites
        sizes = [int(np.prod(free_shape(site))) for site in sites]
        # Fused with the slices, a long draw can take XLA minutes to compile.
        uniforms = lax.optimization_barrier(random.uniform(key, (sum(sizes),)))
        noises = jnp.split(2 * uniforms - 1, np.cumsum(sizes)[:-1])
        # Inside a scan a prior may depend on a site that has no value yet.
        env: Env = {s.variable: jnp.ones(s.shape, s.variable.dtype) for s in sites}
        guesses = guesses_from_data(self.model)
        found = []
        for position, (site, noise) in enumerate(zip(sites, noises, strict=True)):
            noise = noise.reshape(free_shape(site))
            if site in self.given:
                entries = site.entries(jnp.asarray(self.given[site]))
            elif site.kind == "integer":
                entries = site.entries(_integer(site, env, noise, radius))
            else:
                entries = _continuous(site, env, noise, radius, guesses.get(site.variable))
            if kept is not None:
                old, redo = kept[position]
                entries = {
                    k: jnp.where(redo, x, y) for (k, x), y in zip(entries.items(), old, strict=True)
                }
            env.update(entries)
            found.append(list(entries.values()))
        return found

    def environment(self, entries: list[list[Array]]) -> Env:
        pairs = zip(self.model.sites, entries, strict=True)
        return {k: v for site, own in pairs for k, v in site.entries(*own).items()}

    def search(self, key: Array) -> tuple[list[list[Array]], Array]:
        """Entries of finite density, or else the number of a term that was never finite.

        The first attempt is the centre, and only sets how low a density is still acceptable. Later
        ones draw the offending elements again, in turn from nearer and from further out.
        """

        def attempt(carry: tuple) -> tuple:
            count, entries, redo, floor, _ = carry
            steps = count // 2 % 21
            radius = jnp.where(count == 0, 0, RADIUS * 2.0 ** jnp.where(count % 2, steps, -steps))
            kept = list(zip(entries, redo, strict=True))
            entries = self.candidate(random.fold_in(key, count), radius, kept)
            env = self.environment(entries)
            logs = evaluate([term.log for term in self.terms], env)
            totals = jnp.stack([jnp.zeros(()), *map(jnp.sum, logs)])
            total, bad = totals.sum(), ~jnp.isfinite(totals)
            floor = jnp.where((count == 0) & ~bad.any(), -1e3 - 100 * jnp.abs(total), floor)
            failure = jnp.where(bad.any(), jnp.argmax(bad) - 1, NO_FAILURE).astype(jnp.int32)
            everything = (
                (count == 0) | ((total < floor) & ~bad.any()) | (count % 100 == 99) & bad.any()
            )
            redo = [self._offending(s, logs, env) | everything for s in self.model.sites]
            return count + 1, entries, redo, floor, failure

        def unfinished(carry: tuple) -> Array:
            count, _, redo, _, _ = carry
            return (count < ATTEMPTS) & jnp.any(jnp.stack([x.any() for x in redo]))

        sites = self.model.sites
        entries = [[jnp.zeros(s.shape, s.variable.dtype)] * (1 + len(s.logs)) for s in sites]
        redo = [jnp.ones(site.shape, bool) for site in sites]
        first = (jnp.int32(0), entries, redo, jnp.array(-jnp.inf, float), jnp.int32(NO_FAILURE))
        _, entries, _, _, failure = lax.while_loop(unfinished, attempt, first)
        return entries, failure

    def _offending(self, site: Site, logs: list[Array], env: Env) -> Array:
        found = jnp.zeros(site.shape, bool)
        own = touching(self.terms, site)
        by_element = site.size > 1 and (
            site.kind == "integer" or (site.bounds and site.kind == "real")
        )
        nodes = [term.log for term in own]
        for term, reach in zip(
            own, reaches(nodes, [site.variable]) if by_element else [None] * len(own), strict=True
        ):
            bad = ~jnp.isfinite(logs[self.terms.index(term)])
            if reach is None:
                found |= bad.any()
            for slot in reach or ():
                found |= add_up(bad.astype(float), slot, site.shape, env) > 0
        return found


def _bulk(site: Site, env: Env, guess: Array) -> tuple[Array, Array]:
    """The point nearest `guess` within one sd of the prior's mean, and that sd."""
    if site.centre is None or site.spread is None:
        return guess, jnp.array(jnp.inf)
    centre, spread = evaluate((site.centre, site.spread), env)
    spread = jnp.where(spread > 0, spread, jnp.inf)
    usable = jnp.isfinite(centre)
    return jnp.where(usable, jnp.clip(guess, centre - spread, centre + spread), guess), spread


def _continuous(site: Site, env: Env, noise: Array, radius: Any, guess: Any) -> Env:
    if any(site.variable in bound.variables for bound in site.bounds):
        site = replace(site, low=None, high=None)
    if site.kind != "real":
        return constrain(site, noise * radius / RADIUS, env)[0]
    plain = constrain(site, jnp.zeros(site.shape), env)[0][site.variable]
    anchor, width = (plain, 1.0) if guess is None else guess(noise)
    anchor, spread = _bulk(site, env, anchor)
    low, high = evaluate((site.low, site.high), env)
    inside = (True if low is None else anchor > low) & (True if high is None else anchor < high)
    free = unconstrain(site, env | site.entries(jnp.where(inside, anchor, plain)))
    slope = jnp.exp(constrain(site, free, env)[1])
    return constrain(site, free + noise * radius * jnp.minimum(width, spread / slope), env)[0]


def _integer(site: Site, env: Env, noise: Array, radius: Any) -> Array:
    low, high = evaluate((site.low, site.high), env)
    low, high = -jnp.inf if low is None else low, jnp.inf if high is None else high
    anywhere = jnp.floor(low + (noise + 1) / 2 * (high - low + 1))
    centre, spread = evaluate((site.centre, site.spread), env)
    if centre is None:
        centre = jnp.where(jnp.isfinite(anywhere), anywhere, jnp.clip(0.0, low, high))
        spread = jnp.where(jnp.isfinite(anywhere), 0.0, 1.0)
    else:
        centre, spread = jnp.nan_to_num(centre, posinf=0), jnp.clip(jnp.nan_to_num(spread), 1, 1e6)
    largest = jnp.iinfo(site.variable.dtype).max / 4
    value = jnp.clip(jnp.round(centre + noise * radius * spread / RADIUS), low, high)
    return jnp.clip(value, -largest, largest).astype(site.variable.dtype)
