"""What every update offers the sweep."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import jax
from jax import Array

from gibbs_jax import random
from gibbs_jax.problem.model import Env, Site, Term
from gibbs_jax.problem.plan import Block

Memory = Any  # An update's own part of the state: a pytree of tuning and counters.


Flag = Any  # A bool, or a traced one.


class Update:
    """A Markov kernel on some sites. It reads them from an environment and writes them back."""

    blocks: list[Block]
    # Whether warm-up is other code than sampling. If no update says so, one compilation serves
    # both, and `tune` is a traced flag.
    tunes = False
    reads_density = False  # Whether it needs a start of finite density, as no closed form does.
    starts = 0  # How many starting points, the same for all chains, `start` wants to see.

    def start(self, key: Array, env: Env, starts: Env) -> Memory:
        """The first memory. `starts` stacks valid points, and the update may move `env`."""
        return ()

    def refresh(self, env: Env, memory: Memory) -> Memory:
        """Recompute what the memory caches about the current point."""
        return memory

    def __call__(self, key: Array, env: Env, memory: Memory, tune: Flag) -> Memory:
        raise NotImplementedError

    def report(self, memory: Memory) -> dict[str, Array]:
        return {}

    def labelled(self, figures: dict[str, Array]) -> dict[str, Array]:
        return {f"{', '.join(self.blocks[0].sites)}: {k}": value for k, value in figures.items()}


class Conditional(Update):
    """An exact draw from the full conditional of `sites`, which is proportional to `terms`."""

    sites: Sequence[Site]
    terms: Sequence[Term]

    def draw(self, key: Array, env: Env) -> Env:
        raise NotImplementedError

    def log_density(self, env: Env) -> Array:
        """The law that `draw` follows, at the sites' values in `env`, up to a constant."""
        raise NotImplementedError

    def log_marginal(self, env: Env) -> Array:
        """The sum of `terms` with the sites integrated out, up to a constant."""
        raise NotImplementedError

    def __call__(self, key: Array, env: Env, memory: Memory, tune: Flag) -> Memory:
        env.update(self.draw(key, env))
        return memory


class Series(Update):
    """Updates that run one after another."""

    def __init__(self, updates: Iterable[Update]) -> None:
        self.updates = list(updates)
        self.blocks = [block for update in self.updates for block in update.blocks]
        self.tunes = any(update.tunes for update in self.updates)
        self.reads_density = any(update.reads_density for update in self.updates)
        self.starts = max((update.starts for update in self.updates), default=0)

    def start(self, key: Array, env: Env, starts: Env) -> Memory:
        pairs = zip(self.updates, keys_for(key, self.updates), strict=True)
        return [update.start(own, env, starts) for update, own in pairs]

    def refresh(self, env: Env, memory: Memory) -> Memory:
        return [update.refresh(env, own) for update, own in zip(self.updates, memory, strict=True)]

    def __call__(self, key: Array, env: Env, memory: Memory, tune: Flag) -> Memory:
        triples = zip(self.updates, keys_for(key, self.updates), memory, strict=True)
        return [update(own_key, env, own, tune) for update, own_key, own in triples]

    def report(self, memory: Memory) -> dict[str, Array]:
        pairs = zip(self.updates, memory, strict=True)
        return {name: x for update, own in pairs for name, x in update.report(own).items()}


def keys_for(key: Array, users: Sequence[Any]) -> list[jax.Array]:
    return [key] * len(users) if len(users) < 2 else list(random.split(key, len(users)))


def names(sites: Iterable[Site]) -> tuple[str, ...]:
    return tuple(site.name for site in sites)


def sources(terms: Iterable[Term], *own: Site) -> str:
    """Which other statements some terms come from, in words."""
    found = [n for n in dict.fromkeys(t.place.name for t in terms) if n not in names(own)]
    return ", ".join(found[:4]) + (f" and {len(found) - 4} more" if len(found) > 4 else "")
