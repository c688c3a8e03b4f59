"""Exact draws where the log density is linear in a site's sufficient statistics.

The gradient with respect to the statistics adds up every term's message, through whatever indexing,
broadcasting and weights lie between. Which statistics occur then names the family.
"""

from __future__ import annotations

from collections.abc import Container, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from gibbs_jax import random
from gibbs_jax.analysis import algebra, matrices
from gibbs_jax.analysis.degree import degrees
from gibbs_jax.analysis.signs import number, positive
from gibbs_jax.engine.graph import Node, ancestors, evaluate
from gibbs_jax.engine.special import lgamma
from gibbs_jax.problem.model import Env, Role, Site, Term, bearing_on, log_density
from gibbs_jax.problem.plan import Block
from gibbs_jax.rules.update import Conditional, Memory, Update, sources


class Messages:
    """A site's terms, split into those that are linear in its statistics and the `foreign` rest."""

    def __init__(self, site: Site, terms: Sequence[Term]) -> None:
        self.site, x = site, site.variable
        logs = [term.log for term in terms]
        candidates = {x, *site.logs}
        candidates.update(node for node in _depending_on(x, logs) if _is_statistic(node, x))
        orders = [degree.order for degree in degrees(logs, candidates)]
        self.linear = [term for term, order in zip(terms, orders, strict=True) if order <= 1]
        self.foreign = [term for term, order in zip(terms, orders, strict=True) if order > 1]
        used = _depending_on(x, [term.log for term in self.linear], stop=candidates)
        self.statistics = [node for node in used if node in candidates]

    @property
    def complete(self) -> bool:
        return all(term.role == Role.IMPLIED for term in self.foreign)

    def coefficients(self, env: Env) -> dict[Node, Array]:
        """Each statistic's coefficient in the log density, by element."""

        def total(statistics: list[Array]) -> Array:
            return log_density(
                self.linear, env | dict(zip(self.statistics, statistics, strict=True))
            )

        found = jax.grad(total)([jnp.zeros(node.shape) for node in self.statistics])
        return dict(zip(self.statistics, found, strict=True))

    def constant(self, env: Env) -> Array:
        """The part of the linear terms that holds no statistic."""
        return log_density(self.linear, env | {x: jnp.zeros(x.shape) for x in self.statistics})


def _depending_on(x: Node, outputs: Sequence[Node], stop: Container[Node] = ()) -> list[Node]:
    return ancestors(outputs, stop, is_leaf=lambda node: x not in node.variables)


def _is_statistic(node: Node, x: Node) -> bool:
    if node.inputs[:1] != (x,) or any(x in other.variables for other in node.inputs[1:]):
        return False
    return node.op in ("inverse", "log_determinant") or algebra.as_power(node) is not None


def find(site: Site, terms: Sequence[Term]) -> Conjugate | None:
    if site.kind == "integer" or any(site.variable in bound.variables for bound in site.bounds):
        return None
    messages = Messages(site, bearing_on(terms, site))
    if not messages.complete:
        return None
    for family in (Beta, Gamma, Dirichlet, Wishart):
        if family.fits(site, messages):
            update = family(messages)
            # On a bounded support an unknown term may have a sign that no gamma or beta law has.
            unknown = any(term.role == Role.GENERIC for term in messages.linear)
            return None if update.truncated and unknown else update
    return None


class Conjugate(Conditional):
    """A family whose statistics are `wanted`, with natural parameters from the messages."""

    truncated = False
    integrable = True
    wanted: Sequence[Node]

    def __init__(self, messages: Messages, family: str, statistics: str) -> None:
        self.messages, self.site = messages, messages.site
        self.sites, self.terms = [self.site], messages.linear + messages.foreign
        others = sources(self.terms, self.site)
        reason = f"its prior and {others} are linear" if others else "its prior is linear"
        method = "conjugate " + "truncated " * self.truncated + family
        self.blocks = [Block((self.site.name,), method, f"{reason} in {statistics}", True)]

    def natural(self, env: Env) -> list[Array]:
        found = self.messages.coefficients(env)
        return [found.get(node, jnp.zeros(node.shape)) for node in self.wanted]

    def log_partition(self, env: Env) -> Array:
        raise NotImplementedError

    def log_marginal(self, env: Env) -> Array:
        return self.messages.constant(env) + jnp.sum(self.log_partition(env))

    def bounds(self, env: Env) -> tuple[Array, Array]:
        low, high = evaluate((self.site.low, self.site.high), env)
        return jnp.asarray(low), jnp.asarray(jnp.inf if high is None else high)


class Gamma(Conjugate):
    """`x**k` is gamma: k is 1 for a rate or precision, -1 for a variance and -2 for an sd."""

    @staticmethod
    def fits(site: Site, messages: Messages) -> bool:
        if site.kind != "real" or not positive(site.variable):
            return False
        others = [node for node in messages.statistics if node is not site.logs[0]]
        return len(others) <= 1 and not set(others) & set(site.logs)

    def __init__(self, messages: Messages) -> None:
        site = messages.site
        power = next((x for x in messages.statistics if x is not site.logs[0]), site.variable)
        self.wanted = [site.logs[0], power]
        self.exponent = (algebra.as_power(power) or (power, algebra.Exponent(1)))[1]
        assert site.low is not None
        self.truncated = site.high is not None or number(site.low) != 0
        self.integrable = not self.truncated
        k = None if self.exponent.factors else self.exponent.number
        family = _GAMMA_FAMILIES.get(k, "generalised gamma")
        written = "a power of x" if k is None else f"x^{k:g}".removesuffix("^1")
        super().__init__(messages, family, f"log x and {written}")

    def parameters(self, env: Env) -> tuple[Array, Array, Array | float]:
        """The shape and rate of `x**k`, and k."""
        of_log, of_power = self.natural(env)
        k = self.exponent.value(env)
        shape, rate = (of_log + 1) / k, -of_power
        if self.site.weighted and not self.truncated:
            padding = (of_log == 0) & (of_power == 0)  # Masked everywhere, so any law will do.
            shape, rate = jnp.where(padding, 1, shape), jnp.where(padding, 1, rate)
        return shape, rate, k

    def draw(self, key: Array, env: Env) -> Env:
        shape, rate, k = self.parameters(env)
        if self.truncated:
            low, high = self.bounds(env)
            ends = jnp.minimum(low**k, high**k), jnp.maximum(low**k, high**k)
            log = random.log_truncated_gamma(key, shape, rate, *ends) / k
            return self.site.entries(jnp.clip(jnp.exp(log), low, high), log)
        if self.site.may_underflow or not isinstance(k, float | int) or k not in _ROOTS:
            log = (random.loggamma(key, shape) - jnp.log(rate)) / k
            return self.site.entries(jnp.exp(log), log)
        return self.site.entries(_ROOTS[k](random.gamma(key, shape), rate))

    def log_density(self, env: Env) -> Array:
        shape, rate, k = self.parameters(env)
        log = evaluate(self.site.logs[0], env)
        return jnp.sum((shape * k - 1) * log - rate * jnp.exp(k * log))

    def log_partition(self, env: Env) -> Array:
        shape, rate, k = self.parameters(env)
        return lgamma(shape) - shape * jnp.log(rate) - jnp.log(jnp.abs(k))


_GAMMA_FAMILIES: dict[float | None, str] = {1.0: "gamma", -1.0: "inverse gamma"}
_ROOTS = {
    1.0: lambda gamma, rate: gamma / rate,
    -1.0: lambda gamma, rate: rate * (1 / gamma),
    -2.0: lambda gamma, rate: jnp.sqrt(rate * (1 / gamma)),
}


class Beta(Conjugate):
    @staticmethod
    def fits(site: Site, messages: Messages) -> bool:
        return len(site.logs) == 2 and set(messages.statistics) <= set(site.logs)

    def __init__(self, messages: Messages) -> None:
        self.wanted = messages.site.logs
        self.truncated = [number(bound) for bound in messages.site.bounds] != [0, 1]
        self.integrable = not self.truncated
        super().__init__(messages, "beta", "log x and log(1 - x)")

    def parameters(self, env: Env) -> list[Array]:
        return [coefficient + 1 for coefficient in self.natural(env)]

    def draw(self, key: Array, env: Env) -> Env:
        a, b = self.parameters(env)
        if not self.truncated:
            logs = random.logbeta(key, a, b)
            return self.site.entries(jnp.exp(logs[0]), *logs)
        low, high = self.bounds(env)
        logs = random.log_truncated_beta(key, a, b, low, high)
        return self.site.entries(jnp.clip(jnp.exp(logs[0]), low, high), *logs)

    def log_density(self, env: Env) -> Array:
        (a, b), (log, log1m) = self.parameters(env), evaluate(self.site.logs, env)
        return jnp.sum((a - 1) * log + (b - 1) * log1m)

    def log_partition(self, env: Env) -> Array:
        a, b = self.parameters(env)
        return lgamma(a) + lgamma(b) - lgamma(a + b)


class Dirichlet(Conjugate):
    @staticmethod
    def fits(site: Site, messages: Messages) -> bool:
        return site.kind == "simplex" and set(messages.statistics) <= set(site.logs)

    def __init__(self, messages: Messages) -> None:
        self.wanted = messages.site.logs
        super().__init__(messages, "Dirichlet", "log x")

    def concentration(self, env: Env) -> Array:
        return self.natural(env)[0] + 1

    def draw(self, key: Array, env: Env) -> Env:
        log = random.logdirichlet(key, self.concentration(env))
        return self.site.entries(jnp.exp(log), log)

    def log_density(self, env: Env) -> Array:
        return jnp.sum((self.concentration(env) - 1) * evaluate(self.site.logs[0], env))

    def log_partition(self, env: Env) -> Array:
        a = self.concentration(env)
        return lgamma(a).sum(axis=-1) - lgamma(a.sum(axis=-1))


class Wishart(Conjugate):
    """The site, or else its inverse, is Wishart."""

    integrable = False

    @staticmethod
    def fits(site: Site, messages: Messages) -> bool:
        if type(site.constraint).__name__ != "_PositiveDefinite":
            return False
        x = site.variable
        others = set(messages.statistics) - {matrices.log_determinant(x)}
        return others in ({x}, {matrices.inverse(x)})

    def __init__(self, messages: Messages) -> None:
        x = messages.site.variable
        self.inverted = x not in messages.statistics
        self.wanted = [matrices.log_determinant(x), matrices.inverse(x) if self.inverted else x]
        family, written = ("inverse Wishart", "X^-1") if self.inverted else ("Wishart", "X")
        super().__init__(messages, family, f"log det X and {written}")

    def parameters(self, env: Env) -> tuple[Array, Array]:
        """The degrees of freedom and the rate matrix."""
        of_log, of_matrix = self.natural(env)
        df = 2 * of_log + self.site.shape[-1] + 1
        return -df if self.inverted else df, -(of_matrix + of_matrix.mT)

    def draw(self, key: Array, env: Env) -> Env:
        df, rate = self.parameters(env)
        x = random.wishart(key, df, rate=rate)
        x = evaluate(self.wanted[1], {self.site.variable: x})
        return self.site.entries((x + x.mT) / 2)

    def log_density(self, env: Env) -> Array:
        df, rate = self.parameters(env)
        log, matrix = evaluate(list(self.wanted), env)
        power = (-df if self.inverted else df) - self.site.shape[-1] - 1
        return (jnp.sum(power * log) - jnp.sum(rate * matrix)) / 2


class HalfCauchyScale(Update):
    """A half-Cauchy sd of normal children, made conjugate by an exponential variable.

    With u = x^-2 the prior is u / (u + A^-2), and 1 / (u + A^-2) is the integral over t > 0 of
    exp(-t (u + A^-2)). Given t, u is gamma.
    """

    @classmethod
    def find(cls, site: Site, terms: Sequence[Term]) -> HalfCauchyScale | None:
        if site.family != "HalfCauchy" or site.weighted:
            return None
        if site.variable in site.parameters["scale"].variables:
            return None
        messages = Messages(site, [t for t in bearing_on(terms, site) if t.place != site.place])
        wanted = {site.logs[0], algebra.power(site.variable, -2)}
        return cls(messages) if messages.complete and set(messages.statistics) == wanted else None

    def __init__(self, messages: Messages) -> None:
        self.messages, site = messages, messages.site
        reason = (
            f"the prior is a mixture of inverse gammas, conjugate to {sources(messages.linear)}"
        )
        self.blocks = [Block((site.name,), "half-Cauchy scale mixture", reason)]

    def __call__(self, key: Array, env: Env, memory: Memory, tune: bool) -> Memory:
        site = self.messages.site
        precision = algebra.power(site.variable, -2)
        found = self.messages.coefficients(env)
        u, scale = evaluate((precision, site.parameters["scale"]), env)
        first, second = random.split(key)
        t = random.exponential(first, site.shape) / (u + scale**-2)
        gamma = random.gamma(second, (1 - found[site.logs[0]]) / 2)
        env.update(site.entries(_ROOTS[-2.0](gamma, t - found[precision])))
        return memory
