"""Models too large to integrate. Their data come from their priors, so they can be calibrated."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from generated.parts import ERRORS, RESPONSES, Case, positives
from numpyro import sample


def multilevel(d):
    name = d.pick("logit", "probit", "binomial", "poisson", "negative-binomial", "student")
    likelihood, observe = (RESPONSES | ERRORS)[name], d.observe()
    sizes = {"u": d.pick(15, 60)} | ({"w": 12} if d.pick("one-way", "crossed") == "crossed" else {})
    rows, is_centred = sizes["u"] * d.pick(5, 12), d.pick("centred", "non-centred") == "centred"
    levels = {factor: d.form.integers(size, size=rows) for factor, size in sizes.items()}
    prior, law = positives(0.4)[d.pick("half-normal", "exponential", "gamma")]
    X, truth = d.design(rows, 3), {"b": d.rng.normal(0, 0.7, 3)}
    for factor, size in sizes.items():
        truth[f"sd_{factor}"] = law().rvs(random_state=d.rng)
        truth[factor] = d.rng.normal(0, truth[f"sd_{factor}"], size)
    if likelihood.has_extra:
        truth["extra"] = d.rng.gamma(4, 0.5)

    def predictor(v):
        return v["b"] @ X.T + sum(v[factor][..., index] for factor, index in levels.items())

    y = likelihood.draw(d.rng, predictor(truth), truth.get("extra"))

    def model(y):
        v = {"b": sample("b", dist.Normal(0, 0.7).expand([3]))}
        for factor, size in sizes.items():
            sd = sample(f"sd_{factor}", prior())
            with numpyro.plate(f"{factor}_levels", size):
                if is_centred:
                    v[factor] = sample(factor, dist.Normal(0, sd))
                else:
                    raw = sample(f"{factor}_raw", dist.Normal())
                    v[factor] = numpyro.deterministic(factor, sd * raw)
        extra = sample("extra", dist.Gamma(4, 2)) if likelihood.has_extra else None
        observe(likelihood.numpyro(predictor(v), extra), y)

    def log_likelihood(v):
        return likelihood.log_density(y, predictor(v), v.get("extra")).sum(1)

    return Case(model, {"y": y}, log_likelihood, truth=truth)


def shrinkage(d):
    d.twisted("collinear")
    rows, columns, local = d.pick(30, 100), d.pick(20, 50), d.pick("horseshoe", "lasso", "student")
    X, observe = d.design(rows, columns + 1)[:, 1:], d.observe()
    tau, noise = 0.1 * d.rng.lognormal(0, 0.5), d.rng.lognormal(0, 0.5)
    standard = {
        "horseshoe": d.rng.normal(size=columns) * d.rng.standard_cauchy(columns),
        "lasso": d.rng.laplace(size=columns),
        "student": d.rng.standard_t(3, columns),
    }
    truth = {"tau": tau, "noise": noise, "b": tau * standard[local]}
    y = d.rng.normal(X @ truth["b"], noise)

    def model(X, y):
        tau = sample("tau", dist.LogNormal(np.log(0.1), 0.5))
        with numpyro.plate("columns", columns):
            if local == "horseshoe":
                b = sample("b", dist.Normal(0, tau * sample("local", dist.HalfCauchy(1))))
            else:
                b = sample(
                    "b", dist.Laplace(0, tau) if local == "lasso" else dist.StudentT(3, 0, tau)
                )
        observe(dist.Normal(jnp.dot(X, b), sample("noise", dist.LogNormal(0, 0.5))), y)

    def log_likelihood(v):
        return ERRORS["normal"].log_density(y, v["b"] @ X.T, v["noise"]).sum(1)

    return Case(model, {"X": X, "y": y}, log_likelihood, truth=truth, unimodal=False)
