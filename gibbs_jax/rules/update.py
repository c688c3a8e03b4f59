"""The one protocol of everything that moves sites in a derived sweep, and ways to combine it."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import jax
from jax import Array

from gibbs_jax import random
from gibbs_jax.analysis.gradients import NO_GRADIENT, is_differentiable
from gibbs_jax.engine import graph
from gibbs_jax.engine.graph import Node
from gibbs_jax.problem.model import Env, Site, Term, touching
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
    turn = 0  # Among the updates of one problem, those of a lower turn run earlier.
    caches = False  # Whether its memory goes stale when another update moves its sites.
    hidden: tuple[str, ...] = ()  # The sites that it leaves out of date until `restore` is called.

    def start(self, key: Array, env: Env, starts: Env) -> Memory:
        """The first memory. `starts` stacks valid points, and the update may move `env`."""
        return ()

    def refresh(self, env: Env, memory: Memory) -> Memory:
        """Recompute what the memory caches about the current point."""
        return memory

    def __call__(self, key: Array, env: Env, memory: Memory, tune: Flag) -> Memory:
        raise NotImplementedError

    def restore(self, key: Array, env: Env) -> None:
        """Draw the hidden sites given the others."""

    def report(self, memory: Memory) -> dict[str, Any]:
        return {}

    def labelled(self, figures: dict[str, Any]) -> dict[str, Any]:
        return {f"{', '.join(self.blocks[0].sites)}: {k}": value for k, value in figures.items()}


class Conditional(Update):
    """An exact draw from the full conditional of `sites`, which is proportional to `terms`."""

    sites: Sequence[Site]
    terms: Sequence[Term]
    integrable = False  # Whether `log_marginal` is known.
    slows_others = False  # Whether other sites are expected to mix slowly given these.

    def draw(self, key: Array, env: Env) -> Env:
        raise NotImplementedError

    def log_density(self, env: Env) -> Array:
        """The law that `draw` follows, at the sites' values in `env`, up to a constant."""
        raise NotImplementedError

    def absorbed(self, terms: Sequence[Term]) -> list[Term]:
        """Those of a problem's terms whose place `log_marginal` takes."""
        return touching(terms, *self.sites)

    def log_marginal(self, env: Env) -> Array:
        """The sum of the absorbed terms with the sites integrated out, up to a constant."""
        raise NotImplementedError

    def is_strained(self, env: Env) -> Array | bool:
        """Whether `log_marginal` is near where rounding cuts it off."""
        return False

    def integral(self, others: Sequence[Site], terms: Sequence[Term]) -> Node:
        """`log_marginal` as one operation on the other variables, and on those sites' logs."""
        logs = [term.log for term in self.absorbed(terms)]
        own = {site.variable for site in self.sites}
        used = [node for node in graph.ancestors(logs) if node.op == "variable" and node not in own]
        inputs = [*used, *(log for site in others if site.variable in used for log in site.logs)]

        def log_marginal(*values: Array) -> Array:
            return self.log_marginal(dict(zip(inputs, values, strict=True)))

        smooth = is_differentiable(logs, [x for x in used if x.dtype.kind == "f"])
        return graph.opaque("integral" if smooth else NO_GRADIENT, log_marginal, inputs)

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
        self.caches = any(update.caches for update in self.updates)
        self.turn = max((update.turn for update in self.updates), default=0)
        self.hidden = tuple(name for update in self.updates for name in update.hidden)

    def start(self, key: Array, env: Env, starts: Env) -> Memory:
        pairs = zip(self.updates, keys_for(key, self.updates), strict=True)
        return [update.start(own, env, starts) for update, own in pairs]

    def refresh(self, env: Env, memory: Memory) -> Memory:
        return [update.refresh(env, own) for update, own in zip(self.updates, memory, strict=True)]

    def __call__(self, key: Array, env: Env, memory: Memory, tune: Flag) -> Memory:
        moving = [update for update in self.updates if update.blocks]  # Others only set a start.
        keys = dict(zip(moving, keys_for(key, moving), strict=True))
        pairs = zip(self.updates, memory, strict=True)
        return [u(keys[u], env, own, tune) if u.blocks else own for u, own in pairs]

    def restore(self, key: Array, env: Env) -> None:
        hiding = [update for update in self.updates if update.hidden]
        for update, own in zip(hiding, keys_for(key, hiding), strict=True):
            update.restore(own, env)

    def report(self, memory: Memory) -> dict[str, Any]:
        pairs = zip(self.updates, memory, strict=True)
        return {name: x for update, own in pairs for name, x in update.report(own).items()}


class Redrawn(Series):
    """Can run beside other updates: it trusts no cache, and restores what it hides at once."""

    def __init__(self, updates: Iterable[Update]) -> None:
        super().__init__(updates)
        self._stale, self.caches, self.hidden = self.caches, False, ()

    def __call__(self, key: Array, env: Env, memory: Memory, tune: Flag) -> Memory:
        first, second = random.split(key)
        memory = Series.refresh(self, env, memory) if self._stale else memory
        memory = super().__call__(first, env, memory, tune)
        self.restore(second, env)
        return memory


class Rewrite(Series):
    """Runs the updates of an easier problem, and leaves the sites as the model spells them.

    A hidden site is absent from the environment, so `enter` and `leave` must pass it over. The
    sites named in `needs` are never hidden.
    """

    def __init__(self, updates: Iterable[Update], needs: Collection[str] = ()) -> None:
        super().__init__(Redrawn([u]) if set(needs) & set(u.hidden) else u for u in updates)

    def enter(self, env: Env) -> None:
        """Add the easier problem's own variables."""

    def leave(self, env: Env) -> None:
        """Work out the model's sites from them."""

    def start(self, key: Array, env: Env, starts: Env) -> Memory:
        entered: Env = {}

        def enter(*values: Array) -> list[Array]:
            entered.update(zip(starts, values, strict=True))
            self.enter(entered)
            return list(entered.values())

        stacked = jax.vmap(enter)(*starts.values()) if self.starts else []
        self.enter(env)
        before = dict(env)
        memory = super().start(key, env, dict(zip(entered, stacked, strict=True)))
        if any(env[node] is not value for node, value in before.items()):
            self.leave(env)  # Otherwise it would only round the user's starting values.
        return memory

    def refresh(self, env: Env, memory: Memory) -> Memory:
        self.enter(env)
        return super().refresh(env, memory)

    def __call__(self, key: Array, env: Env, memory: Memory, tune: Flag) -> Memory:
        self.enter(env)
        memory = super().__call__(key, env, memory, tune)
        self.leave(env)
        return memory

    def restore(self, key: Array, env: Env) -> None:
        self.enter(env)
        super().restore(key, env)
        self.leave(env)


def side_by_side(updates: Sequence[Update]) -> list[Update]:
    """Updates of one problem, made fit to run in turn."""
    several = sum(bool(update.blocks) for update in updates) > 1
    return [Redrawn([u]) if several and (u.hidden or u.caches) else u for u in updates]


def keys_for(key: Array, users: Sequence[Any]) -> list[jax.Array]:
    return [key] * len(users) if len(users) < 2 else list(random.split(key, len(users)))
