"""The models are the stated ones in the data's units, whatever scale they work on. No sampling."""

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpyro import handlers
from numpyro.infer import Predictive
from scipy import stats
from scipy.special import expit, ndtr

from gibbs_jax import models
from gibbs_jax.models._ready import Parameter
from gibbs_jax.models._series import Splits

pytestmark = pytest.mark.x64


def at_a_prior_draw(model, **data):
    """The reported values, and the observed statement."""
    sites = handlers.trace(handlers.seed(model, 0)).get_trace(**data)
    return {name: np.asarray(site["value"]) for name, site in sites.items()}, sites["y"]["fn"]


def prior_draws(model, count=20_000):
    return Predictive(model, num_samples=count, parallel=True)(jax.random.key(0), y=None)


def predictor(values, frame):
    columns = np.c_[frame.x, frame.f == "q", frame.f == "r", frame.z]
    own, other = values["effect_a"][frame.a], values["effect_b"][frame.b]
    groups = own[:, 0] + own[:, 1] * frame.x + other[:, 0] + other[:, 1] * frame.z
    return values["intercept"] + columns @ values["beta"] + groups + np.log(frame.t.to_numpy())


def tobit(y, mean, sigma):
    law = stats.norm(mean, sigma)
    return np.select([y == -0.5, y == 2], [law.logcdf(y), law.logsf(y)], law.logpdf(y))


TERMS = " ~ x + f + z + offset(log(t)) + (x | a) + (z || b)"
FAMILIES = [
    ("linear", "y", {}, stats.norm.logpdf),
    ("horseshoe", "y", {}, stats.norm.logpdf),
    ("spike_slab", "y", {}, stats.norm.logpdf),
    ("robust", "y", {"df": 3}, lambda y, mean, sigma: stats.t.logpdf(y, 3, mean, sigma)),
    ("censored", "capped", {"lower": -0.5, "upper": 2}, tobit),
    ("poisson", "count", {}, lambda y, mean, _: stats.poisson.logpmf(y, np.exp(mean))),
    ("logistic", "hits", {"trials": 8}, lambda y, mean, _: stats.binom.logpmf(y, 8, expit(mean))),
    ("probit", "event", {}, lambda y, mean, _: np.log(ndtr((2 * y - 1) * mean))),
]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "response", "options", "log_density"), FAMILIES)
def test_likelihoods_follow_from_the_reported_sites(frame, name, response, options, log_density):
    priors = {"f[q]": "Laplace(0, 1)"}
    model = getattr(models, name)(response + TERMS, frame, priors=priors, **options)
    values, law = at_a_prior_draw(model)
    mean = np.asarray(predictor(values, frame))
    usable = np.abs(mean) < 5 if name in ("probit", "logistic") else slice(None)
    expected = log_density(values["y"], mean, values.get("sigma"))[usable]
    assert len(expected) > 20
    np.testing.assert_allclose(law.log_prob(values["y"])[usable], expected, rtol=1e-6, atol=1e-9)


@pytest.mark.slow
def test_new_rows_get_the_fitted_design(frame):
    model = models.linear("y ~ poly(x, 2) + f + scale(t) + offset(z) + (x | a/part)", frame)
    rows = np.flatnonzero(frame.f == "r")[:5]
    _, fitted = at_a_prior_draw(model)
    _, new = at_a_prior_draw(model, **model.new_data(frame.iloc[rows].drop(columns="y")))
    np.testing.assert_allclose(new.mean, fitted.mean[rows])


@pytest.mark.slow
def test_priors_are_in_the_data_s_units(frame):
    priors = {
        "intercept": "Normal(90, 3)",
        "x": "Uniform(1, 2)",
        "sigma": "Weibull(4, 2)",
        "sd_a": "HalfNormal(2)",
        "cor_a": "LKJ(3, 1.5)",
    }
    data = frame[:60].assign(z=frame.z - frame.z[:60].mean(), t=frame.t - frame.t[:60].mean())
    model = models.linear("y ~ x + z + t + (z + t | a)", data, priors=priors)
    draws = prior_draws(model)
    centred = draws["intercept"] + draws["beta"][:, 0] * data.x.mean()
    sd = float(model.labels().priors["beta[t]"].removeprefix("Normal(0, ")[:-1])
    standard = draws["effect_a"][:, 0] / draws["sd_a"]
    laws = [
        (centred, stats.norm(90, 3)),
        (draws["beta"][:, 0], stats.uniform(1, 1)),
        (draws["beta"][:, 2], stats.norm(0, sd)),
        (draws["sigma"], stats.weibull_min(2, scale=4)),
        *((x, stats.halfnorm(0, 2)) for x in draws["sd_a"].T),
        *((x, stats.beta(2, 2, -1, 2)) for x in draws["cor_a"].T),
        *((x, stats.norm()) for x in standard.T),
    ]
    for pair, (j, k) in enumerate([(0, 1), (0, 2), (1, 2)]):
        cor = draws["cor_a"][:, pair]
        laws.append(((standard[:, k] - cor * standard[:, j]) / np.sqrt(1 - cor**2), stats.norm()))
    assert min(stats.kstest(values, law.cdf).pvalue for values, law in laws) > 1e-4


@pytest.mark.slow
def test_an_uncentred_slope_keeps_the_intercept_s_prior_at_the_mean(frame):
    model = models.linear("y ~ x + (x || a)", frame[:40], priors={"intercept": "Normal(1, 2)"})
    draws = prior_draws(model)
    centred = draws["intercept"] + draws["beta"][:, 0] * frame.x[:40].mean()
    assert stats.kstest(centred, stats.norm(1, 2).cdf).pvalue > 1e-4


@pytest.mark.slow
def test_a_new_level_gets_one_effect_from_its_group_s_law(frame):
    model = models.linear("y ~ (1 | a)", frame)
    new = model.new_data({"a": [99, 99, 98, 0]}, new_levels=True)
    fixed = {"_intercept": 0.0, "_sigma": 1e-6, "_sd_a_0": 1.0, "_effect_a_0": np.zeros(20)}
    y = prior_draws(handlers.substitute(lambda y: model(**new), fixed))["y"]
    standard = (y - frame.y.mean()) / frame.y.std(ddof=0)
    expected = [[1, 1, 0, 0], [1, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 0]]
    np.testing.assert_allclose(np.cov(standard.T), expected, atol=4.5 * (2 / len(y)) ** 0.5)


@pytest.mark.parametrize(
    "prior",
    [
        dist.Normal(1.0, 2.0),
        dist.StudentT(3.0, 1.0, 2.0),
        dist.Uniform(0.0, 9.0),
        dist.TruncatedNormal(1.0, 2.0, low=0.5),
        dist.HalfCauchy(2.0),
        dist.Exponential(2.0),
        dist.Gamma(2.0, 3.0),
        dist.InverseGamma(2.0, 3.0),
        dist.LogNormal(1.0, 2.0),
    ],
)
def test_standardising_keeps_the_prior(prior):
    for centre in 0.0, 0.7:
        law = Parameter(prior, centre, 3.0).law
        assert law.log_prob(0.4) == pytest.approx(prior.log_prob(centre + 1.2) + np.log(3))


@settings(max_examples=25)
@given(st.floats(-6, 6), st.floats(-6, 6), st.sampled_from([0, 1e3, 1e9]))
def test_the_working_design_ignores_units_and_origins(frame, first, second, origin):
    moved = frame.assign(x=(frame.x + origin) * 10**first, z=frame.z * 10**second)
    for formula in "y ~ x * z + f", "y ~ x + z + (x | a)":
        plain, other = (models.linear(formula, data).keywords for data in (frame, moved))
        for name, array in plain.items():
            np.testing.assert_allclose(other[name], array, atol=1e-6)


@settings(max_examples=50)
@given(st.lists(st.tuples(st.integers(-9, 9), st.booleans()), min_size=2, max_size=12))
def test_splits_are_the_sums_of_each_side(rows):
    y, present = (np.array(column) for column in zip(*rows, strict=True))
    splits = Splits.of(y + 1e6, present)
    for split in range(len(y) - 1):
        for side, inside in enumerate([np.arange(len(y)) <= split, np.arange(len(y)) > split]):
            own = y[inside & present]
            count, mean, squares = (table[side, split] for table in splits)
            assert count == len(own)
            if count:
                assert (mean - 1e6, squares) == pytest.approx(
                    (own.mean(), own.var() * count), abs=1e-8
                )
