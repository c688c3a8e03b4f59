"""Starting values that are dispersed and of finite density.

Draws from the prior would not do: vague priors underflow, and flat ones cannot be drawn from. A
site starts near zero in unconstrained coordinates, or as near as its prior's bulk allows. A small
site may instead start anywhere in that bulk, or among the data's own values and scales.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gibbs_jax import random
from gibbs_jax.derive.components import Guess, guesses_from_data
from gibbs_jax.derive.repair import Entries, Repair, environment, without_own_bounds
from gibbs_jax.engine.graph import evaluate
from gibbs_jax.engine.staging import power_of_two
from gibbs_jax.engine.state import fixed_key
from gibbs_jax.errors import ModelError, ModelWarning
from gibbs_jax.labels import InParts, as_sites
from gibbs_jax.problem.coordinates import constrain, free_shape, unconstrain
from gibbs_jax.problem.density import fixed_bounds
from gibbs_jax.problem.model import Env, Model, Site

ATTEMPTS = 400
RADIUS = 2.0  # In unconstrained coordinates, unless the prior is narrower.
REPAIRS = 6  # Of the attempts, those that may be repaired.
MAX_ROAMING = 32  # Elements. A larger site holds latents, which follow their parents.
MAX_SPREAD = 100.0  # A prior that is wider says little about where to start.
NO_FAILURE = -1
_BATCH_ELEMENTS = 2**18  # bounds the memory of searches that run side by side


def starts_by_site(model: Any, data: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """A BUGS model's starts are by node, with NaN for no value. A site needs all its elements."""
    if not given or not isinstance(model, InParts):
        return dict(given)
    parts = model.parts(**data)
    shapes = {part.node: part.shape for part in parts.values() if part.is_latent}
    nodes = {name: np.asarray(x, float) for name, x in given.items() if name in shapes}
    for name, x in nodes.items():
        if x.size > 1 and x.squeeze().shape != tuple(n for n in shapes[name] if n > 1):
            raise ModelError(f"The start of {name!r} has shape {x.shape}, not {shapes[name]}.")
        nodes[name] = np.resize(x, shapes[name])
    found = as_sites(model, data, nodes)
    found = {name: x for name, x in found.items() if name in parts and parts[name].is_latent}
    if unused := [name for name, x in found.items() if 0 < np.isnan(x).mean() < 1]:
        message = f"The start of {unused[0]!r} lacks some elements, so all of it is chosen afresh."
        warnings.warn(message, ModelWarning, stacklevel=3)
    whole = {name: x for name, x in found.items() if not np.isnan(x).any()}
    return whole | {name: x for name, x in given.items() if name not in shapes}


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
    low, high = fixed_bounds(site)
    if site.kind == "integer":
        return not np.any((value < low) | (value > high) | (value != np.round(value)))
    return not np.any((value <= low) | (value >= high))


class Starts:
    def __init__(self, model: Model, given: Mapping[Site, np.ndarray]) -> None:
        self.model, self.terms, self.given = model, model.terms, given
        self._search = jax.jit(self.search)  # It is then traced once for both its uses.

    def draw(self, key: Array, search: bool) -> tuple[Env, Array]:
        """One chain's start, and the number of a term that was never finite in the `search`."""
        entries, failure = [], jnp.int32(NO_FAILURE)
        if self.model.sites and search:
            entries, failure = self._search(key)
        elif self.model.sites:
            entries = self.candidate(key, RADIUS, roams=True)
        return environment(self.model.sites, entries), failure

    def shared(self, count: int) -> Env:
        """`count` starts, stacked. They depend on the data alone."""
        if not count:
            return {}
        largest = max([1, *(term.log.size for term in self.terms)])
        batch = power_of_two(_BATCH_ELEMENTS // largest, 1, count)
        entries, _ = lax.map(self._search, random.split(fixed_key(0), count), batch_size=batch)
        return environment(self.model.sites, entries)

    def candidate(
        self, key: Array, radius: Array | float, roams: Array | bool, trend: Array | None = None
    ) -> Entries:
        """Each site's entries. If it `roams`, a lot decides where each small site starts.

        A `trend` of 1 or -1 puts the elements of every site in rising or falling order.
        """
        sites = self.model.sites
        sizes = [int(np.prod(free_shape(site))) for site in sites]
        # Fused with the slices, a long draw can take XLA minutes to compile.
        uniforms = lax.optimization_barrier(random.uniform(key, (sum(sizes) + len(sites),)))
        *noises, lots = jnp.split(2 * uniforms - 1, np.cumsum(sizes))
        lots = jnp.where(roams, lots, 0)
        # Inside a scan a prior may depend on a site that has no value yet.
        env: Env = {s.variable: jnp.ones(s.shape, s.variable.dtype) for s in sites}
        guesses = guesses_from_data(self.model)
        found = []
        for position, (site, noise) in enumerate(zip(sites, noises, strict=True)):
            noise = noise.reshape(free_shape(site))
            if trend is not None and noise.ndim:
                ramp = (2 * jnp.arange(noise.shape[-1]) + 1 + noise) / noise.shape[-1] - 1
                noise = jnp.where(trend == 0, noise, trend * ramp)
            if site in self.given:
                entries = site.entries(jnp.asarray(self.given[site]))
            elif site.kind == "integer":
                entries = site.entries(_integer(site, env, noise, radius))
            elif site.kind == "real":
                guess = guesses.get(site.variable)
                entries = _real(site, env, noise, radius, guess, lots[position])
            else:
                entries = constrain(site, noise * radius / RADIUS * _damping(site), env)[0]
            env.update(entries)
            found.append(list(entries.values()))
        return found

    def search(self, key: Array) -> tuple[Entries, Array]:
        """Entries of finite density, or else the number of a term that was never finite.

        The first attempt is the centre, and only sets how low a density is still acceptable. The
        second roams, and must do nearly as well. Later ones lie nearer and further out in turn.
        """
        sites = self.model.sites

        def judged(entries: Entries) -> tuple[Array, Array]:
            """The density's finite part, and the number of a term that has another."""
            logs = evaluate([term.log for term in self.terms], environment(sites, entries))
            totals = jnp.stack([jnp.zeros(()), *map(jnp.sum, logs)])
            finite = jnp.isfinite(totals)
            return jnp.where(finite, totals, 0).sum(), (jnp.argmin(finite) - 1).astype(jnp.int32)

        def attempt(carry: tuple) -> tuple:
            count, _, _, _, centre, repairs = carry
            steps = jnp.maximum(count - 1, 0) // 2 % 21
            radius = jnp.where(count == 0, 0, RADIUS * 2.0 ** jnp.where(count % 2, -steps, steps))
            own = random.fold_in(key, count)
            trend = jnp.array([0, 0, 0, 1, -1])[count % 5] if self._repair.movable else None
            entries = self.candidate(own, radius, count == 1, trend)
            total, failure = judged(entries)
            centre = jnp.where(count == 0, total, centre)
            slack = jnp.where(count == 1, 10, 100) * (10 + jnp.abs(centre))
            fair = (count > 0) & (total >= centre - slack)
            if self._repair.movable:
                wanted = fair & (failure != NO_FAILURE) & (repairs < REPAIRS)
                entries = self._repair(random.fold_in(own, 0), entries, wanted)
                failure, repairs = judged(entries)[1], repairs + wanted
            done = (failure == NO_FAILURE) & (fair | (count > ATTEMPTS // 4))
            return count + 1, done, entries, failure, centre, repairs

        entries = [[jnp.zeros(s.shape, s.variable.dtype)] * (1 + len(s.logs)) for s in sites]
        none = jnp.int32(0)
        first = (none, jnp.array(False), entries, none, jnp.zeros(()), none)
        return lax.while_loop(lambda c: (c[0] < ATTEMPTS) & ~c[1], attempt, first)[2:4]

    @cached_property
    def _repair(self) -> Repair:
        return Repair(self.model.sites, self.terms, self.given)


def _damping(site: Site) -> float:
    """A triangular factor with entries of order 1 is all but singular, unless it is small."""
    is_matrix = site.kind == "other" and site.constraint.event_dim == 2
    return site.shape[-1] ** -0.5 if is_matrix else 1.0


def _real(site: Site, env: Env, noise: Array, radius: Any, guess: Guess | None, lot: Array) -> Env:
    """A `lot` above 1/3 chooses the prior's bulk, and one below -1/3 the data."""
    site = without_own_bounds(site)
    plain = constrain(site, jnp.zeros(site.shape), env)[0][site.variable]
    anchor, width = (plain, 1.0) if guess is None or not guess.binding else guess.draw(noise)
    low, high, centre, spread = evaluate((site.low, site.high, site.centre, site.spread), env)
    roams = site.size <= MAX_ROAMING and not (guess and guess.binding)
    if centre is None or spread is None:
        spread = jnp.inf
    else:
        spread = jnp.where(spread > 0, spread, jnp.inf)
        near = jnp.clip(anchor, centre - spread, centre + spread)
        if roams:
            anywhere = centre + noise * spread
            near = jnp.where((lot > 1 / 3) & (spread <= MAX_SPREAD), anywhere, near)
        anchor = jnp.where(jnp.isfinite(centre), near, anchor)
    if roams and guess:
        value, own = guess.draw(noise)
        anchor, width = jnp.where(lot < -1 / 3, value, anchor), jnp.where(lot < -1 / 3, own, width)
    inside = (anchor > (-jnp.inf if low is None else low)) & (
        anchor < (jnp.inf if high is None else high)
    )
    free = unconstrain(site, env | site.entries(jnp.where(inside, anchor, plain)))
    slope = jnp.exp(constrain(site, free, env)[1])
    width = jnp.minimum(width, spread / slope)
    return constrain(site, free + noise * radius * width, env)[0]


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
