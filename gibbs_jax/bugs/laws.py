"""The distributions of JAGS, in its parameters, and the functions that are named after them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, lax
from jax.nn import log_sigmoid
from jax.scipy.special import ndtr
from numpyro.distributions import constraints

from gibbs_jax import random
from gibbs_jax.bugs import tails, uncommon
from gibbs_jax.bugs.functions import Misuse, applied, elementwise, ranked
from gibbs_jax.bugs.tails import Pair
from gibbs_jax.bugs.terms import Fixed, Function, Shape, Term
from gibbs_jax.reading.explicit import Explicit, Truncated

INF = math.inf
MAX_TABLE = 100_000  # of the counts that a hypergeometric law adds up


class Parameter(NamedTuple):
    """What JAGS calls it, its number of axes, and what each element must be."""

    name: str
    rank: int = 0
    words: str = "finite"
    test: Callable[[np.ndarray], np.ndarray] = np.isfinite


_positive = partial(Parameter, words="above 0", test=lambda x: (x > 0) & (x < INF))
_nonnegative = partial(Parameter, words="0 or more", test=lambda x: (x >= 0) & (x < INF))
_count = partial(Parameter, words="whole and 0 or more", test=lambda x: (x >= 0) & (x % 1 == 0))
_MEAN, _PRECISION, _DF = Parameter("mean"), _positive("precision"), _positive("df")
_SHAPE, _RATE = _positive("shape"), _positive("rate")
_CHANCE = Parameter("probability", 0, "between 0 and 1", lambda x: (x >= 0) & (x <= 1))
_WEIGHTS, _MEANS, _MATRIX = _nonnegative("weight", 1), Parameter("mean", 1), Parameter("matrix", 2)


@dataclass(frozen=True, eq=False)
class Law:
    """A distribution. Each of its functions takes JAGS's parameters, after any other arguments.

    Attributes:
        ends: The least and greatest value of an element. Both rise with the parameters.
        like: The parameter whose shape a value has, unless values are scalars.
        origin: What NumPyro's values lack of JAGS's.
    """

    name: str
    parameters: tuple[Parameter, ...]
    build: Callable[..., Any] | None
    ends: Callable[..., tuple[Any, Any]] = lambda *_: (-INF, INF)
    tails: Callable[..., Pair] | None = None
    quantile: Callable[..., Array] | None = None
    is_discrete: bool = False
    like: int | None = None
    origin: int = 0
    density: Callable[..., Array] | None = None  # Where NumPyro has nothing to `build`.

    def fitted(self, terms: Sequence[Term]) -> tuple[Law, list[Term], Shape]:
        """The law for these parameters, they with their axes, and the shape of a value."""
        if len(terms) != len(self.parameters):
            names = ", ".join(parameter.name for parameter in self.parameters)
            raise Misuse(f"takes {len(self.parameters)} parameters ({names}), not {len(terms)}")
        terms = [ranked(x, own.rank) for x, own in zip(terms, self.parameters, strict=True)]
        if len({x.shape[0] for x in terms if x.shape}) > 1 and self.name != "car.normal":
            raise Misuse(f"has parameters of shapes {[list(x.shape) for x in terms if x.shape]}")
        law = _with_limit(self, terms) if self.name == "dhyper" else self
        return law, terms, () if self.like is None else terms[self.like].shape

    def distribution(self, parameters: Sequence[Any], low: Any = None, high: Any = None) -> Any:
        """NumPyro's distribution, truncated to the bounds, which it includes."""
        if low is None and high is None:
            if self.build is not None:
                return self.build(*parameters)
            assert self.density is not None
            shape = np.broadcast_shapes(*map(np.shape, parameters))
            density, draw = self.density, partial(self._draw, parameters, None, None)
            support = _support(*self.ends(*parameters), self.is_discrete)
            return Explicit(lambda x: density(x, *parameters), draw, support, shape)
        base = self.distribution(parameters)
        is_half = high is None and _is(low, 0) and _is(parameters[0], 0)
        if is_half and type(base) in _HALVES:
            return _HALVES[type(base)](base.scale)
        if type(base) is dist.Normal:
            return dist.TruncatedNormal(base.loc, base.scale, low=low, high=high)
        least, most = self.ends(*parameters)
        least = least if low is None else low if _is(least, -INF) else jnp.maximum(low, least)
        most = most if high is None else high if _is(most, INF) else jnp.minimum(high, most)
        if type(base) is dist.Uniform:
            return dist.Uniform(least, most)
        if self.is_discrete:
            least, most = jnp.ceil(least), most if _is(most, INF) else jnp.floor(most)
        mass, draw = (
            self.log_mass(parameters, low, high),
            partial(self._draw, parameters, low, high),
        )
        return Truncated(base, mass, draw, _support(least, most, self.is_discrete))

    def widest_ends(
        self, terms: Sequence[Term], span: Callable[[Term], tuple[Any, Any]] = lambda _: (-INF, INF)
    ) -> tuple[Any, Any]:
        """The `ends` for any values of the parameters within the `span` of each."""
        if self.name == "dcat":
            return 1, terms[0].shape[0]
        spans = [span(x) for x in terms]
        return self.ends(*(x[0] for x in spans))[0], self.ends(*(x[1] for x in spans))[1]

    def widest_support(self, terms: Sequence[Term]) -> Any:
        low, high = self.widest_ends(terms)
        each = _support(low - self.origin, high - self.origin, self.is_discrete)
        return _JOINT_SUPPORTS.get(self.name, each)

    def both_tails(self, parameters: Sequence[Any], x: Any) -> Pair:
        """`tails` at any point, in or out of the support."""
        assert self.tails is not None
        low, high = self.ends(*parameters)
        if _is(low, -INF):
            return self.tails(x, *parameters)
        x = jnp.floor(x) if self.is_discrete else x
        is_under, is_over = x < low if self.is_discrete else x <= low, x >= high
        inside = low + (0 if self.is_discrete else jnp.minimum(high - low, 1) / 2)
        lower, upper = self.tails(jnp.where(is_under | is_over, inside, x), *parameters)
        return (
            jnp.where(is_under, -INF, jnp.where(is_over, 0, lower)),
            jnp.where(is_under, 0, jnp.where(is_over, -INF, upper)),
        )

    def log_mass(self, parameters: Sequence[Any], low: Any, high: Any) -> Array:
        return tails.log_mass(partial(self.both_tails, parameters), self._below(low), high)

    def log_density(self, x: Any, *parameters: Any) -> Array:
        fn, x = self.distribution(parameters), jnp.asarray(x) - self.origin
        inside = fn.support(x)
        x = jnp.where(inside.reshape(inside.shape + (1,) * fn.event_dim), x, 1)
        return jnp.where(inside, fn.log_prob(x.astype(int) if self.is_discrete else x), -INF)

    def inverse(self, parameters: Sequence[Any], lower: Array, upper: Array) -> Array:
        """The point whose tails have these logs."""
        if self.quantile is not None:
            return self.quantile(lower, upper, *parameters)
        own = partial(self.both_tails, lax.stop_gradient([jnp.asarray(x) for x in parameters]))
        return tails.searched_quantile(own, *lax.stop_gradient((lower, upper)), self.is_discrete)

    def _below(self, low: Any) -> Any:
        return jnp.ceil(low) - 1 if self.is_discrete and low is not None else low

    def _draw(
        self, parameters: Sequence[Any], low: Any, high: Any, key: Array, shape: Shape
    ) -> Any:
        share = random.uniform(key, shape)
        mass = 0 if low is None and high is None else self.log_mass(parameters, low, high)
        lower, upper = jnp.log(share) + mass, jnp.log1p(-share) + mass
        if low is not None:
            lower = jnp.logaddexp(lower, self.both_tails(parameters, self._below(low))[0])
        if high is not None:
            upper = jnp.logaddexp(upper, self.both_tails(parameters, high)[1])
        return jnp.clip(self.inverse(parameters, lower, upper), low, high)


_JOINT_SUPPORTS = {"ddirch": constraints.simplex, "dwish": constraints.positive_definite}
_HALVES = {dist.Normal: dist.HalfNormal, dist.Cauchy: dist.HalfCauchy}


def _is(x: Any, number: float) -> bool:
    return isinstance(x, float | int | np.ndarray | np.generic) and bool(np.all(x == number))


def _support(low: Any, high: Any, is_discrete: bool) -> Any:
    if _is(high, INF):
        if is_discrete:
            return constraints.integer_greater_than(low)
        return constraints.real if _is(low, -INF) else constraints.greater_than(low)
    if is_discrete:
        return constraints.integer_interval(low, high)
    return constraints.less_than(high) if _is(low, -INF) else constraints.interval(low, high)


def _with_limit(law: Law, terms: Sequence[Term]) -> Law:
    limit = min((x.values.max() for x in terms[:3:2] if isinstance(x, Fixed)), default=INF)
    if not 0 <= limit <= MAX_TABLE:
        raise Misuse(f"needs its first or third count fixed by the data, up to {MAX_TABLE:,}")
    density = partial(uncommon.hypergeometric_density, limit=int(limit))
    both = partial(uncommon.hypergeometric_tails, limit=int(limit))
    return replace(law, density=density, tails=both)


def _student(mean: Any, precision: Any, df: Any) -> Any:
    scale = precision**-0.5
    return dist.Cauchy(mean, scale) if _is(df, 1) else dist.StudentT(df, mean, scale)


def _binomial(p: Any, n: Any) -> Any:
    return dist.BernoulliProbs(p) if _is(n, 1) else dist.BinomialProbs(p, _counted(n))


def _counted(n: Any) -> Any:
    """NumPyro draws only for integer totals."""
    return n if isinstance(n, Array) else np.asarray(n, int)


def _multivariate_t(mean: Any, precision: Any, df: Any) -> Any:
    factor = dist.MultivariateNormal(mean, precision_matrix=precision).scale_tril
    return dist.MultivariateStudentT(df, mean, factor)


def _from_zero(*_: Any) -> tuple[float, float]:
    return 0.0, INF


def _chained(shares: Any, total: Any, counts: Any) -> Any:
    remaining = jnp.cumsum(shares[..., ::-1], -1)[..., :0:-1]
    chances = shares[..., :-1] / jnp.where(remaining > 0, remaining, 1)
    left = jnp.asarray(total)[..., None] - jnp.cumsum(counts, -1) + counts
    return dist.BinomialProbs(chances, left).to_event(1)


def _unit(*_: Any) -> tuple[float, float]:
    return 0.0, 1.0


_LAWS = [
    Law("dbern", (_CHANCE,), dist.BernoulliProbs, _unit, is_discrete=True),
    Law(
        "dbeta",
        (_SHAPE, _SHAPE),
        dist.Beta,
        _unit,
        lambda x, a, b: tails.beta(a, b, x),
    ),
    Law(
        "dbin",
        (_CHANCE, _count("number of trials")),
        _binomial,
        lambda p, n: (0.0, n),
        lambda x, p, n: tails.beta(x + 1, jnp.maximum(n - x, 1), p)[::-1],
        is_discrete=True,
    ),
    Law("dcat", (_WEIGHTS,), dist.CategoricalProbs, is_discrete=True, origin=1),
    Law(
        "dchisqr",
        (_DF,),
        lambda df: dist.Gamma(df / 2, 0.5),
        _from_zero,
        lambda x, df: tails.gamma(df / 2, x / 2),
    ),
    Law(
        "ddexp",
        (_MEAN, _RATE),
        lambda m, rate: dist.Laplace(m, 1 / rate),
        tails=lambda x, m, rate: tails.symmetric(x - m, -rate * jnp.abs(x - m) - math.log(2)),
    ),
    Law("ddirch", (_WEIGHTS,), dist.Dirichlet, _unit, like=0),
    Law(
        "dexp",
        (_RATE,),
        dist.Exponential,
        _from_zero,
        lambda x, rate: tails.hazard(rate * x),
        lambda lower, upper, rate: tails.total_hazard(lower, upper) / rate,
    ),
    Law(
        "df",
        (_DF, _DF),
        None,
        _from_zero,
        lambda x, n, m: tails.beta(n / 2, m / 2, n * x / (n * x + m), m / (n * x + m)),
        density=uncommon.f_density,
    ),
    Law("dflat", (), lambda: dist.ImproperUniform(constraints.real, (), ())),
    Law(
        "dgamma",
        (_SHAPE, _RATE),
        dist.Gamma,
        _from_zero,
        lambda x, shape, rate: tails.gamma(shape, rate * x),
    ),
    Law(
        "dgen.gamma",
        (_SHAPE, _RATE, _positive("power")),
        None,
        _from_zero,
        lambda x, shape, rate, power: tails.gamma(shape, (rate * x) ** power),
        density=uncommon.generalised_gamma_density,
    ),
    Law(
        "dhyper",
        (*map(_count, ("first size", "second size", "number drawn")), _positive("odds ratio")),
        None,
        lambda n1, *_: (0.0, n1),
        uncommon.hypergeometric_tails,
        is_discrete=True,
    ),
    Law(
        "dlnorm",
        (_MEAN, _PRECISION),
        lambda m, tau: dist.LogNormal(m, tau**-0.5),
        _from_zero,
        lambda x, m, tau: tails.normal((jnp.log(x) - m) * tau**0.5),
        lambda lower, upper, m, tau: jnp.exp(m + tails.normal_quantile(lower, upper) * tau**-0.5),
    ),
    Law(
        "dlogis",
        (_MEAN, _RATE),
        lambda m, rate: dist.Logistic(m, 1 / rate),
        tails=lambda x, m, rate: (log_sigmoid((x - m) * rate), log_sigmoid((m - x) * rate)),
        quantile=lambda lower, upper, m, rate: m + (lower - upper) / rate,
    ),
    Law(
        "dmnorm",
        (_MEANS, _MATRIX),
        lambda m, matrix: dist.MultivariateNormal(m, precision_matrix=matrix),
        like=0,
    ),
    Law("dmnorm.vcov", (_MEANS, _MATRIX), dist.MultivariateNormal, like=0),
    Law("dmt", (_MEANS, _MATRIX, _DF), _multivariate_t, like=0),
    Law(
        "dmulti",
        (_WEIGHTS, _count("number of trials")),
        lambda p, n: dist.MultinomialProbs(p, _counted(n)),
        _from_zero,
        is_discrete=True,
        like=0,
    ),
    Law(
        "dnchisqr",
        (_DF, _nonnegative("non-centrality")),
        None,
        _from_zero,
        uncommon.noncentral_chi_tails,
        density=uncommon.noncentral_chi_density,
    ),
    Law(
        "dnegbin",
        (_CHANCE, _positive("size")),
        lambda p, r: dist.NegativeBinomialProbs(r, 1 - p),
        _from_zero,
        lambda x, p, r: tails.beta(r, x + 1, p),
        is_discrete=True,
    ),
    Law(
        "dnorm",
        (_MEAN, _PRECISION),
        lambda m, tau: dist.Normal(m, tau**-0.5),
        tails=lambda x, m, tau: tails.normal((x - m) * tau**0.5),
        quantile=lambda lower, upper, m, tau: m + tails.normal_quantile(lower, upper) * tau**-0.5,
    ),
    Law(
        "dnt",
        (_MEAN, _PRECISION, _DF),
        None,
        tails=uncommon.noncentral_t_tails,
        density=uncommon.noncentral_t_density,
    ),
    Law(
        "dpar",
        (_SHAPE, _positive("lower bound")),
        lambda shape, least: dist.Pareto(least, shape),
        lambda shape, least: (least, INF),
        lambda x, shape, least: tails.hazard(shape * jnp.log(x / least)),
        lambda lower, upper, shape, least: least * jnp.exp(-upper / shape),
    ),
    Law(
        "dpois",
        (_nonnegative("mean"),),
        dist.Poisson,
        _from_zero,
        lambda x, mean: tails.gamma(x + 1, mean)[::-1],
        is_discrete=True,
    ),
    Law("drw1", (_PRECISION, Parameter("time", 1)), uncommon.random_walk, like=1),
    Law(
        "dsample",
        (_positive("weight", 1), _count("number drawn")),
        uncommon.without_replacement,
        _unit,
        is_discrete=True,
        like=0,
    ),
    Law(
        "dt",
        (_MEAN, _PRECISION, _DF),
        _student,
        tails=lambda x, m, tau, df: tails.student((x - m) * tau**0.5, df),
    ),
    Law(
        "dunif",
        (Parameter("lower bound"), Parameter("upper bound")),
        dist.Uniform,
        lambda a, b: (a, b),
        lambda x, a, b: (jnp.log((x - a) / (b - a)), jnp.log((b - x) / (b - a))),
        lambda lower, upper, a, b: a + jnp.exp(lower) * (b - a),
    ),
    Law(
        "dweib",
        (_SHAPE, _RATE),
        lambda shape, rate: dist.Weibull(rate ** (-1 / shape), shape),
        _from_zero,
        lambda x, shape, rate: tails.hazard(rate * x**shape),
        lambda lower, upper, shape, rate: (tails.total_hazard(lower, upper) / rate) ** (1 / shape),
    ),
    Law("dwish", (_MATRIX, _DF), lambda rate, df: dist.Wishart(df, rate_matrix=rate), like=0),
    Law(
        "car.normal",
        (_count("neighbour", 1), _positive("weight", 1), _count("count", 1), _PRECISION),
        uncommon.autoregression,
        like=2,
    ),
]
# All but the last of a multinomial's counts, each given those before it.
CHAINED_COUNTS = Law(
    "dmulti",
    (_WEIGHTS, _count("number of trials"), _count("count", 1)),
    _chained,
    _from_zero,
    is_discrete=True,
    like=2,
)
_ALIASES = {
    "dbinom": "dbin",
    "dchisq": "dchisqr",
    "ddirich": "ddirch",
    "dggamma": "dgen.gamma",
    "dnbinom": "dnegbin",
    "dnchisq": "dnchisqr",
    "dweibull": "dweib",
    "gen.gamma": "dgen.gamma",
}
LAWS = {law.name: law for law in _LAWS}
LAWS |= {alias: LAWS[name] for alias, name in _ALIASES.items()}


def _quantile(law: Law, p: Any, *parameters: Any) -> Array:
    x = law.inverse(parameters, jnp.log(p), jnp.log1p(-p))
    if law.quantile is not None or law.is_discrete:
        return x
    # A step of Newton's method changes nothing, but gives the search a derivative.
    excess = jnp.exp(law.both_tails(parameters, x)[0]) - p
    slope = lax.stop_gradient(jnp.exp(law.log_density(x, *parameters)))
    return x - (excess - lax.stop_gradient(excess)) / jnp.where(slope > 0, slope, 1)


def _probability(law: Law, x: Any, *parameters: Any) -> Array:
    if law.name == "dnorm":  # As the link that the planner knows.
        return ndtr((x - parameters[0]) * parameters[1] ** 0.5)
    return jnp.exp(law.both_tails(parameters, x)[0])


def _log_density(law: Law, x: Any, *parameters: Any) -> Array:
    if law.name in ("dcat", "dmulti"):
        parameters = parameters[0] / parameters[0].sum(-1, keepdims=True), *parameters[1:]
    return law.log_density(x, *parameters)


def _named_function(name: str, law: Law, apply: Callable[..., Array], *terms: Term) -> Term:
    is_plain = all(not own.rank for own in law.parameters)
    if is_plain:  # Such a function takes arrays, element by element.
        law = law.fitted([replace(x, shape=()) for x in terms[1:]])[0]
    else:
        law, parameters, shape = law.fitted(terms[1:])
        terms = ranked(terms[0], len(shape)), *parameters
        if terms[0].shape != shape:
            raise Misuse(f"has a value of shape {list(terms[0].shape)}, not {list(shape)}")
    function = Function(name, lambda xp, *arrays: apply(law, *arrays), takes_numpy=False)
    return elementwise(function, *terms) if is_plain else applied(function, (), *terms)


LAW_FUNCTIONS: dict[str, Callable[..., Term]] = {
    start + law.name[1:]: partial(_named_function, start, law, apply)
    for law in _LAWS
    for start, apply in {
        "d": lambda *arguments: jnp.exp(_log_density(*arguments)),
        "p": _probability,
        "q": _quantile,
        "logdensity.": _log_density,
    }.items()
    if law.tails or (start == "logdensity." and law.name not in ("car.normal", "drw1", "dflat"))
}
