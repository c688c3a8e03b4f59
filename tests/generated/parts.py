"""Priors and likelihoods, each as NumPyro spells it and as SciPy does.

The unknowns reach a reference shaped (point, element), so one formula serves both sides if it takes
its functions from `xp`, which is `numpy` or `jax.numpy`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from generated.reference import Unknown
from scipy import special, stats


@dataclass
class Case:
    """A model, its data and what is known of its posterior.

    `log_likelihood(values)` has the sites that are no `unknowns` summed out, and
    `rest(values, count, rng)` draws them. `view(draws)` gives the quantities to compare. A model
    too large for that has a `truth` instead: the draw from its prior that made the data.
    """

    model: Callable
    data: dict
    log_likelihood: Callable | None = None
    rest: Callable = lambda values, count, rng: {}
    view: Callable = lambda draws: draws
    other_modes: list = field(default_factory=list)
    truth: dict | None = None
    unimodal: bool = True
    unknowns: list = field(default_factory=list)
    description: str = ""


def locations(s):
    return {
        "normal": (lambda: dist.Normal(0, s), lambda: stats.norm(0, s)),
        "student": (lambda: dist.StudentT(3, 0, s), lambda: stats.t(3, 0, s)),
        "cauchy": (lambda: dist.Cauchy(0, s), lambda: stats.cauchy(0, s)),
        "laplace": (lambda: dist.Laplace(0, s), lambda: stats.laplace(0, s)),
        "uniform": (lambda: dist.Uniform(-4 * s, 4 * s), lambda: stats.uniform(-4 * s, 8 * s)),
    }


def positives(s):
    return {
        "half-normal": (lambda: dist.HalfNormal(2 * s), lambda: stats.halfnorm(0, 2 * s)),
        "half-cauchy": (lambda: dist.HalfCauchy(s), lambda: stats.halfcauchy(0, s)),
        "exponential": (lambda: dist.Exponential(1 / s), lambda: stats.expon(0, s)),
        "flat": (lambda: dist.Uniform(0, 100 * s), lambda: stats.uniform(0, 100 * s)),
        "log-normal": (lambda: dist.LogNormal(np.log(s), 1), lambda: stats.lognorm(1, 0, s)),
        "gamma": (lambda: dist.Gamma(2, 1 / s), lambda: stats.gamma(2, 0, s)),
    }


def powers_of_sds(s):
    """Priors, with the power of the site that is the sd."""
    v = s * s
    return {
        "precision": (lambda: dist.Gamma(1, v), lambda: stats.gamma(1, 0, 1 / v), -0.5),
        "bugs": (lambda: dist.Gamma(1e-3, 1e-3 * v), lambda: stats.gamma(1e-3, 0, 1e3 / v), -0.5),
        "variance": (lambda: dist.InverseGamma(1, v), lambda: stats.invgamma(1, 0, v), 0.5),
    }


HEAVY_TAILS = {
    "pareto": (lambda: dist.Pareto(1, 1.5), lambda: stats.pareto(1.5)),
    "inverse-gamma": (lambda: dist.InverseGamma(0.4, 0.3), lambda: stats.invgamma(0.4, 0, 0.3)),
    "wide-log-normal": (lambda: dist.LogNormal(0, 10), lambda: stats.lognorm(10)),
    "half-cauchy": (lambda: dist.HalfCauchy(25), lambda: stats.halfcauchy(0, 25)),
}
CHANCES = {
    "uniform": (lambda: dist.Uniform(0, 1), lambda: stats.uniform()),
    "beta(1,1)": (lambda: dist.Beta(1, 1), lambda: stats.beta(1, 1)),
    "beta(2,2)": (lambda: dist.Beta(2, 2), lambda: stats.beta(2, 2)),
    "jeffreys": (lambda: dist.Beta(0.5, 0.5), lambda: stats.beta(0.5, 0.5)),
}


class Parameter(NamedTuple):
    """Called with nothing it declares its site, and with a reference's values it reads them."""

    name: str
    prior: Callable
    shape: tuple
    power: float

    def __call__(self, values=None):
        if values is not None:
            return values[self.name] ** self.power
        site = numpyro.sample(self.name, self.prior().expand(self.shape))
        return site if self.power == 1 else site**self.power


class Draft:
    """A model in the making. `form` draws all that affects its code, and `rng` its data."""

    def __init__(self, form, rng, twist=None):
        self.form, self.rng, self.wanted = form, rng, twist
        self.unknowns, self.words = [], []
        self.twist, self.unit, self.prior_unit = "plain", 1.0, 1.0

    def pick(self, *options):
        choice = options[self.form.integers(len(options))]
        self.words.append(str(choice))
        return choice

    def twisted(self, *twists):
        """Half of the models are plain. "units" rescales data and priors, and "tiny" the data."""
        self.twist = self.pick(
            *([self.wanted] if self.wanted else twists + ("plain",) * len(twists))
        )
        if self.twist not in (*twists, "plain"):
            raise ValueError(f"This kind has the twists {twists}, and not {self.twist!r}.")
        if self.twist == "units":
            self.unit = self.prior_unit = self.pick(1e-8, 1e-4, 1e4, 1e8)
        elif self.twist == "tiny":
            self.unit = self.pick(1e-2, 1e-4)
        return self.twist

    def unknown(self, name, truth, priors, *names):
        prior, law, *power = priors[self.pick(*(names or priors))]
        power = power[0] if power else 1
        self.unknowns.append(Unknown(name, law(), np.asarray(truth, float) ** (1 / power)))
        return Parameter(name, prior, np.shape(truth), power)

    def location(self, name, truth, scale):
        priors = locations(scale)
        if self.twist == "conflict":  # A bounded prior would only cut the truth off.
            return self.unknown(name, truth, priors, "normal", "normal", "student", "laplace")
        return self.unknown(name, truth, priors, *priors, *["normal"] * 4)

    def positive(self, name, truth, scale=1.0):
        return self.unknown(name, truth, positives(scale))

    def sd(self, name, truth):
        return self.unknown(
            name, truth, positives(self.prior_unit) | powers_of_sds(self.prior_unit)
        )

    def chance(self, name, truth):
        return self.unknown(name, truth, CHANCES)

    def design(self, rows, columns):
        """An intercept and predictors, of which two may be nearly or wholly the same."""
        X = np.c_[np.ones(rows), self.rng.normal(size=(rows, columns - 1))]
        if self.twist == "collinear":
            X[:, -1] = X[:, -2] + self.pick(0.1, 0.01, 0.0) * X[:, -1]
        elif self.twist == "uncentred":
            X[:, 1] = 2000 + 10 * X[:, 1]
        return X

    def observe(self):
        """One of the usual ways to write the likelihood of independent rows."""
        spelling = self.pick("bare", "plate", "plate", "event", "factor")
        if self.twist == "missing":
            spelling = "plate"

        def observe(law, y):
            if spelling == "plate":
                with numpyro.plate("rows", len(y)):
                    numpyro.sample("y", law, obs=y)
            elif spelling == "factor":
                numpyro.factor("y", law.log_prob(y).sum())
            else:
                whole = law.expand(y.shape).to_event(1) if spelling == "event" else law
                numpyro.sample("y", whole, obs=y)

        return observe


class Likelihood(NamedTuple):
    """Functions of a linear predictor and of a positive `extra` parameter, if it `has_extra`."""

    numpyro: Callable
    log_density: Callable
    draw: Callable
    has_extra: bool = False


def _errors(law, log_kernel, noise):
    return Likelihood(
        law,
        lambda y, mean, sd: log_kernel((y - mean) / sd) - np.log(sd),
        lambda rng, mean, sd: mean + sd * noise(rng, np.shape(mean)),
        has_extra=True,
    )


def _trials(law, log_chance, log_miss, trials=1):
    return Likelihood(
        lambda eta, _: law(eta),
        lambda y, eta, _: y * log_chance(eta) + (trials - y) * log_miss(eta),
        lambda rng, eta, _: rng.binomial(trials, np.exp(log_chance(eta))),
    )


def _log_negative_binomial(y, eta, size):
    log_ways = -special.betaln(size, y + 1) - np.log(size + y)
    return log_ways + y * eta - y * np.log(size) - (size + y) * np.log1p(np.exp(eta) / size)


ERRORS = {
    "normal": _errors(dist.Normal, lambda z: -(z**2) / 2, lambda rng, n: rng.normal(size=n)),
    "student": _errors(
        lambda mean, sd: dist.StudentT(4, mean, sd),
        lambda z: -2.5 * np.log1p(z**2 / 4),
        lambda rng, n: rng.standard_t(4, n),
    ),
    "cauchy": _errors(dist.Cauchy, lambda z: -np.log1p(z**2), lambda rng, n: rng.standard_t(1, n)),
    "laplace": _errors(dist.Laplace, lambda z: -np.abs(z), lambda rng, n: rng.laplace(size=n)),
}
_LOGIT = (lambda eta: -np.logaddexp(0, -eta), lambda eta: -np.logaddexp(0, eta))
RESPONSES = {
    "logit": _trials(lambda eta: dist.Bernoulli(logits=eta), *_LOGIT),
    "sigmoid": _trials(lambda eta: dist.Bernoulli(jax.nn.sigmoid(eta)), *_LOGIT),
    "binomial": _trials(lambda eta: dist.Binomial(12, logits=eta), *_LOGIT, trials=12),
    "probit": _trials(
        lambda eta: dist.Bernoulli(jax.scipy.special.ndtr(eta)),
        special.log_ndtr,
        lambda eta: special.log_ndtr(-eta),
    ),
    "cloglog": _trials(
        lambda eta: dist.Bernoulli(-jnp.expm1(-jnp.exp(eta))),
        lambda eta: np.log(-np.expm1(-np.exp(eta))),
        lambda eta: -np.exp(eta),
    ),
    "poisson": Likelihood(
        lambda eta, _: dist.Poisson(jnp.exp(eta)),
        lambda y, eta, _: y * eta - np.exp(eta),
        lambda rng, eta, _: rng.poisson(np.exp(eta)),
    ),
    "exponential": Likelihood(
        lambda eta, _: dist.Exponential(jnp.exp(-eta)),
        lambda y, eta, _: -eta - y * np.exp(-eta),
        lambda rng, eta, _: rng.exponential(np.exp(eta)),
    ),
    "negative-binomial": Likelihood(
        lambda eta, size: dist.NegativeBinomial2(jnp.exp(eta), size),
        _log_negative_binomial,
        lambda rng, eta, size: rng.poisson(rng.gamma(size, np.exp(eta) / size)),
        has_extra=True,
    ),
    "gamma": Likelihood(
        lambda eta, k: dist.Gamma(k, k * jnp.exp(-eta)),
        lambda y, eta, k: k * (np.log(k * y) - eta - y * np.exp(-eta)) - special.gammaln(k),
        lambda rng, eta, k: rng.gamma(k, np.exp(eta) / k),
        has_extra=True,
    ),
    "weibull": Likelihood(
        lambda eta, k: dist.Weibull(jnp.exp(eta), k),
        lambda y, eta, k: np.log(k) + k * (np.log(y) - eta) - (y * np.exp(-eta)) ** k,
        lambda rng, eta, k: np.exp(eta) * rng.weibull(k, np.shape(eta)),
        has_extra=True,
    ),
}
