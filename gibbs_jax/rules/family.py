"""Conjugate families: a draw from natural parameters, which are the coefficients of statistics."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array

from gibbs_jax.analysis import algebra
from gibbs_jax.analysis.reach import is_elementwise
from gibbs_jax.analysis.signs import number
from gibbs_jax.engine import graph
from gibbs_jax.engine.graph import Node, evaluate
from gibbs_jax.problem.messages import Messages
from gibbs_jax.problem.model import Env, Role, Site, Term, bearing_on
from gibbs_jax.problem.plan import Block
from gibbs_jax.problem.problem import Problem, sources
from gibbs_jax.rules.planner import Planner
from gibbs_jax.rules.rule import Declined, Example, Kind, Offer, Offers, Rule
from gibbs_jax.rules.update import Conditional


class ExponentialFamily(Conditional):
    """A law whose statistics are `wanted`, with natural parameters from the messages."""

    truncated = False
    normalised = True  # Whether `log_partition` is known where the law is not truncated.
    wanted: Sequence[Node]
    priors: tuple[str, ...] = ()  # The families for which `log_evidence` is written.

    def __init__(self, messages: Messages, family: str, statistics: str) -> None:
        self.messages, self.site = messages, messages.site
        self.sites, self.terms = [self.site], messages.linear + messages.foreign
        others = sources(self.terms, self.site)
        reason = f"its prior and {others} are linear" if others else "its prior is linear"
        method = "conjugate " + "truncated " * self.truncated + family
        self.blocks = [Block((self.site.name,), method, f"{reason} in {statistics}", True)]
        # The integral leaves the guards out, so no other site may need them.
        guarded = any(guard.log.variables - {self.site.variable} for guard in messages.foreign)
        self.integrable = self.normalised and not self.truncated and not guarded
        shapes = [node for name, node in self.site.parameters.items() if "concentration" in name]
        self.slows_others = any(node.variables for node in shapes)
        # Where a concentration is huge, the prior's normaliser cancels the posterior's, and only
        # rounding error would be left of their difference.
        parents = frozenset().union(*(x.variables for x in self.site.parameters.values()))
        is_plain = not self.site.weighted and self.site.variable not in parents
        self.cancels = self.slows_others and is_plain and self.site.family in self.priors

    def natural(self, env: Env) -> list[Array]:
        found = self.messages.coefficients(env)
        return [found.get(node, jnp.zeros(node.shape)) for node in self.wanted]

    def log_partition(self, env: Env) -> Array:
        raise NotImplementedError

    def log_evidence(self, added: Sequence[Array], **prior: Array) -> Array:
        """The rise in `log_partition` from the prior's, when `added` to its natural parameters."""
        raise NotImplementedError

    def absorbed(self, terms: Sequence[Term]) -> list[Term]:
        prior = [t for t in terms if t.place == self.site.place and t.role == Role.DENSITY]
        return list(dict.fromkeys(super().absorbed(terms) + prior * self.cancels))

    def log_marginal(self, env: Env) -> Array:
        if not self.cancels:
            return self.messages.constant(env) + jnp.sum(self.log_partition(env))
        children = Messages(self.site, [t for t in self.terms if t.place != self.site.place])
        found, prior = children.coefficients(env), evaluate(dict(self.site.parameters), env)
        added = [found.get(node, jnp.zeros(node.shape)) for node in self.wanted]
        return children.constant(env) + jnp.sum(self.log_evidence(added, **prior))

    def bounds(self, env: Env) -> tuple[Array, Array]:
        low, high = evaluate((self.site.low, self.site.high), env)
        return jnp.asarray(low), jnp.asarray(jnp.inf if high is None else high)


def obstacle(messages: Messages) -> str | None:
    """What keeps a site from every conjugate family, if anything does."""
    site = messages.site
    if any(site.variable in bound.variables for bound in site.bounds):
        return "it bounds itself"
    if messages.complete:
        return None
    foreign = [term for term in messages.foreign if term.role != Role.IMPLIED]
    return f"{sources(foreign, site) or 'its prior'} is not log-linear in its statistics"


class Conjugate(Rule):
    """The rule for a family of real scalars, which serves sites of any shape element by element.

    The family's density is proportional to `exp(sum(c * f(x) for c, f in zip(cs, statistics)))`.

    Args:
        id: The rule's stable name.
        support: The family's two ends, which may be infinite. A site's must be the same.
        statistics: Elementwise JAX functions, such as `jnp.log`. All must occur in a conditional.
        draw: `(key, *cs) -> x`, where each coefficient has the site's shape.
        log_partition: `(*cs) -> ` the log of the density's integral. With it, a site can be
            integrated out.
        examples: Models on which `check_rule` tests it.
    """

    def __init__(
        self,
        id: str,
        support: tuple[float, float],
        statistics: Sequence[Callable[[Array], Array]],
        draw: Callable[..., Array],
        log_partition: Callable[..., Array] | None = None,
        examples: Sequence[Example] = (),
    ) -> None:
        def offer(site: Site, problem: Problem) -> Offer | Declined:
            ends = zip((site.low, site.high), (-math.inf, math.inf), strict=True)
            own = tuple(far if end is None else number(end) for end, far in ends)
            is_same = np.array_equal(*np.array([own, support], jnp.result_type(float)))
            if site.kind != "real" or not is_same:
                return Declined([site], f"its support is not the interval {tuple(support)}")
            wanted = [algebra.tidy(graph.trace(f, site.variable)) for f in statistics]
            if any(x.shape != site.shape for x in wanted) or not is_elementwise(
                wanted, site.variable
            ):
                raise ValueError(f"The statistics of rule {id!r} must act element by element.")
            messages = Messages(site, bearing_on(problem.terms, site), wanted)
            if reason := obstacle(messages):
                return Declined([site], reason)
            if set(messages.statistics) != set(wanted):
                return Declined([site], "its conditional has other statistics than this family")
            return Offer([site], partial(_Given, messages, id, wanted, draw, log_partition))

        def offers(problem: Problem, planner: Planner) -> Offers:
            return (offer(site, problem) for site in problem.open)

        super().__init__(id, offers, examples, Kind.CONDITIONAL)


class _Given(ExponentialFamily):
    """The update that `Conjugate` offers."""

    def __init__(
        self,
        messages: Messages,
        name: str,
        wanted: Sequence[Node],
        draw: Callable[..., Array],
        log_partition: Callable[..., Array] | None,
    ) -> None:
        self.wanted, self._draw, self._log_partition = wanted, draw, log_partition
        self.normalised = log_partition is not None
        super().__init__(messages, name, "the family's statistics")

    def draw(self, key: Array, env: Env) -> Env:
        x = jnp.asarray(self._draw(key, *self.natural(env)), self.site.variable.dtype)
        if x.shape != self.site.shape:
            raise self.site.place.error(
                f"its rule drew an array of shape {x.shape}, but the site has {self.site.shape}.",
                "Draw one value for each element of the coefficients.",
            )
        return self.site.entries(x)

    def log_density(self, env: Env) -> Array:
        pairs = zip(self.natural(env), evaluate(list(self.wanted), env), strict=True)
        return sum((jnp.sum(c * statistic) for c, statistic in pairs), jnp.zeros(()))

    def log_partition(self, env: Env) -> Array:
        assert self._log_partition is not None
        return self._log_partition(*self.natural(env))
