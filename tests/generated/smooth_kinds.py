"""Models of a few continuous unknowns, perhaps with conjugate children."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from generated.parts import ERRORS, HEAVY_TAILS, RESPONSES, Case, positives
from generated.reference import log_rising
from numpyro import sample
from scipy import special


def _rows(d, likelihood, parameters, mean, extra, y, **more):
    """Independent rows, whose predictor is `mean(xp, *parameters)`."""
    observe = d.observe()

    def model(y):
        eta = mean(jnp, *(parameter() for parameter in parameters))
        observe(likelihood.numpyro(eta, extra() if extra else None), y)

    def log_likelihood(v):
        eta = mean(np, *(parameter(v) for parameter in parameters))
        return likelihood.log_density(y, eta, extra(v) if extra else None).sum(1)

    return Case(model, {"y": y}, log_likelihood, **more)


def one_sample(d):
    twist = d.twisted("conflict", "clusters", "units", "tiny", "far-from-zero")
    names = ("cauchy", "student") if twist == "clusters" else ("normal", "normal", *ERRORS)
    likelihood, rows = ERRORS[d.pick(*names)], d.pick(5, 20, 50, 100)
    mean, width = d.unit * d.rng.normal(), d.prior_unit * d.pick(3, 10, 100)
    if twist == "conflict":
        mean, width = d.rng.uniform(5, 30), 1.0
    elif twist == "far-from-zero":
        mean, width = d.rng.uniform(1e5, 1e6), 1e6
    y = likelihood.draw(d.rng, np.full(rows, mean), d.unit)
    mu = d.location("mu", mean, 100.0 if twist == "clusters" else width)
    scale, others = d.sd("scale", d.unit), []
    if twist == "clusters":
        gap = d.rng.uniform(10, 60)
        y[: round(rows * d.rng.uniform(0.4, 0.7))] += gap
        others = [{"mu": mean + gap}]
        if d.pick("known-scale", "unknown-scale") == "known-scale":
            d.unknowns.pop()
            scale = lambda values=None: 1.0  # noqa: E731
    more = {"other_modes": others, "unimodal": twist not in ("conflict", "clusters")}
    return _rows(d, likelihood, [mu], lambda xp, mu: mu, scale, y, **more)


def generalised_linear(d):
    twist = d.twisted("collinear", "conflict", "uncentred", "rare")
    name = d.pick(*RESPONSES, "logit", "logit", "poisson", "student", "laplace")
    likelihood, rows, columns = (RESPONSES | ERRORS)[name], d.pick(15, 40, 120), d.pick(2, 3, 4)
    X, b = d.design(rows, columns), d.rng.normal(0, 0.5, columns)
    width = d.pick(1.0, 2.5, 10.0)
    if twist == "uncentred":
        b[1] /= 10
        b[0], width = b[0] - 2000 * b[1], 100.0
    elif twist == "conflict":
        b[0], width = b[0] + 3, 0.3
    b[0] -= 3 * (twist == "rare")
    y = likelihood.draw(d.rng, X @ b, 2.0)
    parameters = [d.location("a", b[0], width), d.location("b", b[1:], width)]
    extra = d.positive("extra", 2.0, 2.0) if likelihood.has_extra else None

    def view(draws):
        return draws | {"fitted": draws["a"] + draws["b"] @ X[:1, 1:].T}

    def predictor(xp, a, b):
        return a + (X[:, 1:] @ b if xp is jnp else b @ X[:, 1:].T)

    more = {"view": view, "unimodal": twist != "conflict"}
    return _rows(d, likelihood, parameters, predictor, extra, y, **more)


CURVES = {
    "decay": lambda xp, x, a, b: a * xp.exp(-b * x),
    "saturation": lambda xp, x, a, b: a * x / (b + x),
    "growth": lambda xp, x, a, b: a / (1 + xp.exp(2 - b * x)),
    "power": lambda xp, x, a, b: a * x ** (b / (1 + b)),
    "hinge": lambda xp, x, a, b: a * xp.maximum(x - b, 0),
}
SYMMETRIC = {
    "square": lambda xp, x, a, b: a**2 + b * x,
    "absolute": lambda xp, x, a, b: xp.abs(a) * x + b,
    "both-squared": lambda xp, x, a, b: a**2 + b**2 * x,
    "factor": lambda xp, x, a, b: a * b * x + a**2,
    "uneven": lambda xp, x, a, b: (a - 0.5) ** 2 + b * x,
}


def curve(d):
    twist = d.twisted("sign-symmetric", "sign-symmetric", "units")
    curves = SYMMETRIC if twist == "sign-symmetric" else CURVES
    shape, rows = curves[d.pick(*curves)], d.pick(12, 40, 100)
    likelihood = ERRORS[d.pick("normal", "normal", "student")]
    x, a, b = d.rng.uniform(0.05, 4, rows), d.rng.uniform(2, 4) * d.unit, d.rng.uniform(0.7, 2)
    y = likelihood.draw(d.rng, shape(np, x, a, b), 0.3 * d.unit)
    parameters, others = [d.location("a", a, 3 * d.unit)], []
    if twist == "sign-symmetric":
        parameters.append(d.location("b", b, 3.0))
        others = [{"a": first, "b": second} for first in (a, -a, 1 - a) for second in (b, -b)]
    else:
        parameters.append(d.positive("b", b))
    noise, more = d.sd("noise", 0.3 * d.unit), {"other_modes": others, "unimodal": not others}
    return _rows(d, likelihood, parameters, lambda xp, *p: shape(xp, x, *p), noise, y, **more)


def overdispersed(d):
    twist = d.twisted("heavy-tailed")
    is_binomial = d.pick("beta-binomial", "gamma-poisson") == "beta-binomial"
    groups, is_latent = d.pick(8, 18, 60), d.pick("latent", "latent", "summed") == "latent"
    truth = d.rng.choice([3.0, 20.0, 1e4] if twist == "heavy-tailed" else [1.0, 3.0, 10.0])
    size = d.unknown("size", truth, HEAVY_TAILS if twist == "heavy-tailed" else positives(5.0))
    n, level = d.rng.integers(5, 45, groups), d.rng.uniform(0.1, 0.6)
    if is_binomial:
        mean = d.chance("mean", level)
        y = d.rng.binomial(n, d.rng.beta(level * truth, (1 - level) * truth, groups))
    else:
        mean = d.positive("mean", level)
        y = d.rng.poisson(n * d.rng.gamma(truth, level / truth, groups))

    def model(n, y):
        m, k = mean(), size()
        with numpyro.plate("groups", groups):
            if is_binomial and is_latent:
                law = dist.Binomial(n, sample("rate", dist.Beta(m * k, (1 - m) * k)))
            elif is_binomial:
                law = dist.BetaBinomial(m * k, (1 - m) * k, n)
            elif is_latent:
                law = dist.Poisson(n * sample("rate", dist.Gamma(k, k / m)))
            else:
                law = dist.GammaPoisson(k, k / (m * n))
            sample("y", law, obs=y)

    def log_likelihood(v):
        m, k = mean(v), size(v)
        if is_binomial:
            return (log_rising(m * k, y) + log_rising((1 - m) * k, n - y) - log_rising(k, n)).sum(1)
        return (log_rising(k, y) + y * np.log(m / k) - (k + y) * np.log1p(n * m / k)).sum(1)

    def rest(v, count, rng):
        m, k = mean(v), size(v)
        if not is_latent:
            return {}
        if is_binomial:
            return {"rate": rng.beta(m * k + y, (1 - m) * k + n - y)}
        return {"rate": rng.gamma(k + y) / (k / m + n)}

    return Case(model, {"n": n, "y": y}, log_likelihood, rest)


def bounded(d):
    """Hard constraints: the density is zero on part of the prior's support, or rows are cut off."""
    d.twisted("units")
    way, rows = d.pick("ordered", "endpoint", "threshold", "truncated", "censored"), d.pick(8, 40)
    unit, group = d.unit, np.arange(rows) % 3
    centre, limit = unit * d.rng.uniform(0.5, 2), unit * 0.4
    truth = centre + unit * np.array([0, 0.1, 0.5]) if way == "ordered" else centre
    mu, scale = d.location("mu", truth, 5 * unit), d.sd("scale", unit)
    if way == "ordered":
        y = d.rng.normal(truth[group], unit)
    elif way == "endpoint":
        y = d.rng.uniform(centre - unit, centre + unit, rows)
    elif way == "threshold":
        y = centre + d.rng.exponential(unit, rows)
    else:
        y = d.rng.normal(centre, unit, 20 * rows)
        y = (y[y > limit] if way == "truncated" else np.maximum(y, limit))[:rows]

    def model(y):
        m, s = mu(), scale()
        if way == "ordered":
            numpyro.factor("order", jnp.where(jnp.all(jnp.diff(m) > 0), 0.0, -jnp.inf))
            law = dist.Normal(m[group], s)
        elif way == "endpoint":
            law = dist.Uniform(m - s, m + s)
        elif way == "threshold":
            shift = dist.transforms.AffineTransform(m, s, domain=dist.constraints.positive)
            law = dist.TransformedDistribution(dist.Exponential(1.0), shift)
        elif way == "truncated":
            law = dist.TruncatedNormal(m, s, low=limit)
        else:
            law = dist.LeftCensoredDistribution(dist.Normal(m, s), y <= limit)
        sample("y", law, obs=y)

    def log_likelihood(v):
        m, s = mu(v), scale(v)
        z = (y - (m[:, group] if way == "ordered" else m)) / s
        if way == "ordered":
            terms = np.where(np.all(np.diff(m) > 0, 1, keepdims=True), -(z**2) / 2, -np.inf)
        elif way == "endpoint":
            terms = np.where(np.abs(z) < 1, 0, -np.inf)
        elif way == "threshold":
            terms = np.where(z > 0, -z, -np.inf)
        elif way == "truncated":
            terms = -(z**2) / 2 - special.log_ndtr((m - limit) / s)
        else:
            terms = np.where(y > limit, -(z**2) / 2, special.log_ndtr((limit - m) / s) + np.log(s))
        return (terms - np.log(s)).sum(1)

    return Case(model, {"y": y}, log_likelihood)
