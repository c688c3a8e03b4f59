"""Every conjugate pair of JAGS and NIMBLE is found, and its law is the model's conditional."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from derive.oracle import Oracle, assert_parallel, check
from jax.scipy.special import logit
from numpyro import sample
from numpyro.distributions import constraints

import gibbs_jax as gj
from gibbs_jax.derive import ModelError

pytestmark = pytest.mark.x64

REAL = np.array([0.3, -1.2, 0.8, 2.0])
POSITIVE = np.array([0.6, 1.2, 0.8, 2.0])
COUNTS = np.array([0, 3, 1, 2])
GROUP = np.array([0, 2, 2, 1])
VECTORS = np.column_stack([REAL, POSITIVE])
TALLIES = np.array([[1, 0, 3], [2, 2, 0], [0, 0, 4], [1, 2, 1]])
MATRIX = np.array([[2.0, 0.6], [0.6, 1.0]])
WEIGHTS = np.array([0.5, 1.0, 2.0])
Mvn = dist.MultivariateNormal


def flat(support, shape=()):
    return dist.ImproperUniform(support, (), shape)


def three(prior):
    return prior.expand([3]).to_event(1)


PRIORS = {
    "normal": lambda: dist.Normal(1, 2),
    "flat": lambda: flat(constraints.real),
    "normals": lambda: three(dist.Normal(1, 2)),
    "mvn": lambda: Mvn(np.ones(2), MATRIX),
    "mvn by precision": lambda: Mvn(np.ones(2), precision_matrix=MATRIX),
    "flat vector": lambda: flat(constraints.real_vector, (2,)),
    "truncated normal": lambda: dist.TruncatedNormal(1, 2, low=-1, high=3),
    "half normal": lambda: dist.HalfNormal(2),
    "uniform": lambda: dist.Uniform(0.2, 5),
    "gamma": lambda: dist.Gamma(2, 3),
    "gammas": lambda: three(dist.Gamma(2, 3)),
    "exponential": lambda: dist.Exponential(2),
    "chi-squared": lambda: dist.Chi2(3),
    "flat positive": lambda: flat(constraints.positive),
    "pareto": lambda: dist.Pareto(0.5, 2),
    "inverse gamma": lambda: dist.InverseGamma(2, 3),
    "beta": lambda: dist.Beta(2, 0.5),
    "betas": lambda: three(dist.Beta(2, 0.5)),
    "unit": lambda: dist.Uniform(0, 1),
    "part of unit": lambda: dist.Uniform(0.2, 0.7),
    "dirichlet": lambda: dist.Dirichlet(WEIGHTS),
    "dirichlets": lambda: three(dist.Dirichlet(WEIGHTS)),
    "flat simplex": lambda: flat(constraints.simplex, (3,)),
    "wishart": lambda: dist.Wishart(4.0, MATRIX),
    "wishart by rate": lambda: dist.Wishart(4.0, rate_matrix=MATRIX),
    "wisharts": lambda: three(dist.Wishart(4.0, MATRIX)),
    "inverse wishart": lambda: dist.InverseWishart(4.0, MATRIX),
    "inverse wisharts": lambda: three(dist.InverseWishart(4.0, MATRIX)),
}


def label():
    return sample("z", dist.Categorical(WEIGHTS / WEIGHTS.sum()).expand([4]))


def shape():
    return sample("shape", dist.LogNormal())


def latent_weibull(x):
    k = shape()
    return dist.Weibull(x ** (-1 / k), k)


def latent_negative_binomial(p):
    r = shape()
    return dist.NegativeBinomial2(r * (1 - p) / p, r)


# By method: the prior, the likelihood of the site, and the observed values.
PAIRS = {
    "conjugate normal": [
        ("normal", lambda x: dist.Normal(x, 2), REAL),
        ("flat", lambda x: dist.Normal(3 - POSITIVE * x / 2, POSITIVE), REAL),
        ("normal", lambda x: dist.LogNormal(x, 2), POSITIVE),
        ("normal", lambda x: Mvn(x * jnp.array([1.0, 2]), MATRIX), VECTORS),
        ("normals", lambda x: dist.Normal(x[GROUP], 2).mask(COUNTS > 0), REAL),
        ("normals", lambda x: dist.Normal(x[label()], 2), REAL),
        ("normals", lambda x: dist.Normal(np.eye(3)[GROUP] @ x, 2), REAL),
    ],
    "conjugate truncated normal": [
        ("truncated normal", lambda x: dist.Normal(x, 2), REAL),
        ("half normal", lambda x: dist.Normal(x * REAL, 2), REAL),
        ("uniform", lambda x: dist.Normal(x, 2), REAL),
    ],
    "Gaussian block": [
        ("mvn", lambda x: Mvn(x, MATRIX), VECTORS),
        ("mvn by precision", lambda x: Mvn(MATRIX @ x + 1, precision_matrix=MATRIX), VECTORS),
        ("flat vector", lambda x: Mvn(x[::-1], scale_tril=np.tril(MATRIX)), VECTORS),
        ("mvn", lambda x: dist.Normal(jnp.einsum("ij,j", VECTORS, x), 2), REAL),
        ("mvn", lambda x: dist.Normal(jnp.inner(x, VECTORS), shape()), REAL),
    ],
    "conjugate gamma": [
        ("gamma", lambda x: dist.Normal(1, 1 / jnp.sqrt(x)), REAL),
        ("exponential", lambda x: dist.Normal(1, (x * POSITIVE) ** -0.5), REAL),
        ("chi-squared", lambda x: dist.Normal(1, jnp.exp(-jnp.log(x) / 2)), REAL),
        ("flat positive", lambda x: dist.LogNormal(1, jnp.sqrt(1 / x)), POSITIVE),
        ("gammas", lambda x: dist.Normal(1, jax.lax.rsqrt(x)[label()]), REAL),
        ("gamma", lambda x: dist.Poisson(x * POSITIVE), COUNTS),
        ("gammas", lambda x: dist.Poisson(x[GROUP] * shape()), COUNTS),
        ("gamma", lambda x: dist.Poisson(x * COUNTS), COUNTS),
        ("gamma", dist.Exponential, POSITIVE),
        ("gamma", lambda x: dist.Gamma(shape(), 2 * x), POSITIVE),
        ("gamma", lambda x: dist.InverseGamma(2, x), POSITIVE),
        ("gamma", lambda x: dist.Weibull(x ** (-1 / 1.7), 1.7), POSITIVE),
        ("gamma", lambda x: dist.Weibull(1 / jnp.sqrt(x), 2), POSITIVE),
        ("gamma", latent_weibull, POSITIVE),
        ("gamma", lambda x: dist.Laplace(1, 1 / x), REAL),
        ("gamma", lambda x: dist.Pareto(0.5, x), POSITIVE),
        ("gamma", lambda x: Mvn(0, precision_matrix=x * MATRIX), VECTORS),
        ("gamma", lambda x: Mvn(VECTORS / 2, precision_matrix=MATRIX * x), VECTORS),
        ("gammas", lambda x: Mvn(0, precision_matrix=(x[:, None, None] * MATRIX)[GROUP]), VECTORS),
        ("gammas", lambda x: Mvn(0, MATRIX / x[label(), None, None]), VECTORS),
        ("gamma", lambda x: dist.GaussianRandomWalk(x**-0.5, 4), REAL),
        ("gamma", lambda x: dist.Wishart(3.0, rate_matrix=x * MATRIX), MATRIX),
    ],
    "conjugate inverse gamma": [
        ("inverse gamma", lambda x: dist.Normal(1, jnp.sqrt(x)), REAL),
        ("flat positive", lambda x: dist.Normal(1, (x / POSITIVE) ** 0.5), REAL),
        ("inverse gamma", lambda x: dist.LogNormal(1, jnp.sqrt(x)), POSITIVE),
        ("inverse gamma", lambda x: dist.Exponential(1 / x), POSITIVE),
        ("inverse gamma", lambda x: dist.Gamma(2, 2 / x), POSITIVE),
        ("inverse gamma", lambda x: dist.Laplace(1, x), REAL),
        ("inverse gamma", lambda x: dist.Weibull(x ** (1 / 3), 3), POSITIVE),
        ("inverse gamma", lambda x: Mvn(0, x * MATRIX), VECTORS),
        ("inverse gamma", lambda x: Mvn(0, scale_tril=jnp.sqrt(x) * np.tril(MATRIX)), VECTORS),
    ],
    "conjugate generalised gamma": [("flat positive", lambda x: dist.Normal(1, x), REAL)],
    "conjugate truncated gamma": [
        ("uniform", dist.Poisson, COUNTS),
        ("pareto", lambda x: dist.Normal(1, x**-0.5), REAL),
    ],
    "conjugate truncated generalised gamma": [("uniform", lambda x: dist.Normal(1, x), REAL)],
    "conjugate beta": [
        ("beta", dist.Bernoulli, COUNTS % 2),
        ("unit", lambda p: dist.Bernoulli(1 - p), COUNTS > 1),
        ("betas", lambda p: dist.Bernoulli(logits=logit(p)[GROUP]), COUNTS % 2),
        ("beta", lambda p: dist.Bernoulli(jnp.where(REAL > 0, p, 0.3)), COUNTS % 2),
        ("betas", lambda p: dist.Binomial(COUNTS + GROUP, p[label()]), COUNTS),
        ("beta", lambda p: dist.Binomial(3, logits=jnp.log(p / (1 - p))), COUNTS),
        ("beta", lambda p: dist.Categorical(jnp.stack([1 - p, p])), COUNTS % 2),
        ("beta", dist.Geometric, COUNTS),
        ("beta", lambda p: dist.Geometric(logits=logit(p)), COUNTS),
        ("beta", lambda p: dist.NegativeBinomialProbs(3, p), COUNTS),
        ("beta", lambda p: dist.NegativeBinomialProbs(shape(), 1 - p), COUNTS),
        ("beta", lambda p: dist.NegativeBinomialLogits(3, -logit(p)), COUNTS),
        ("beta", lambda p: dist.GammaPoisson(3, p / (1 - p)), COUNTS),
        ("betas", lambda p: dist.GammaPoisson(POSITIVE, 1 / p[GROUP] - 1), COUNTS),
        ("beta", lambda p: dist.NegativeBinomial2(POSITIVE * (1 - p) / p, POSITIVE), COUNTS),
        ("beta", latent_negative_binomial, COUNTS),
    ],
    "conjugate truncated beta": [("part of unit", lambda p: dist.Binomial(3, p), COUNTS)],
    "conjugate Dirichlet": [
        ("dirichlet", dist.Categorical, GROUP),
        ("flat simplex", lambda p: dist.Categorical(logits=jnp.log(p)), GROUP),
        ("dirichlets", lambda p: dist.Categorical(p[label()]), GROUP),
        ("dirichlet", lambda p: dist.Multinomial(4, p), TALLIES),
        ("dirichlets", lambda p: dist.Multinomial(4, logits=jnp.log(p)[GROUP]), TALLIES),
    ],
    "conjugate Wishart": [
        ("wishart", lambda x: Mvn(1, precision_matrix=x), VECTORS),
        ("wishart by rate", lambda x: Mvn(VECTORS / 2, jnp.linalg.inv(x)), VECTORS),
        ("wishart", lambda x: Mvn(1, precision_matrix=shape() * x), VECTORS),
        ("wishart", lambda x: Mvn(1, precision_matrix=POSITIVE[:, None, None] * x), VECTORS),
        ("wisharts", lambda x: Mvn(1, precision_matrix=x), VECTORS[:3]),
        ("wisharts", lambda x: Mvn(1, precision_matrix=x[GROUP]), VECTORS),
        ("wisharts", lambda x: Mvn(1, precision_matrix=x[label()]), VECTORS),
        ("wishart", lambda x: dist.Wishart(3.0, rate_matrix=x), MATRIX),
        ("wishart", lambda x: dist.InverseWishart(3.0, x), MATRIX),
    ],
    "conjugate inverse Wishart": [
        ("inverse wishart", lambda x: Mvn(1, x), VECTORS),
        ("inverse wishart", lambda x: Mvn(VECTORS / 2, x / 3), VECTORS),
        ("inverse wishart", lambda x: Mvn(1, scale_tril=jnp.linalg.cholesky(x)), VECTORS),
        ("inverse wishart", lambda x: Mvn(1, precision_matrix=jnp.linalg.inv(x)), VECTORS),
        ("inverse wisharts", lambda x: Mvn(1, x[label()]), VECTORS),
        ("inverse wishart", lambda x: dist.Wishart(3.0, x), MATRIX),
    ],
}
NEAR_MISSES = [
    ("normal", lambda x: dist.Normal(jnp.abs(x), 1), REAL),
    ("normal", lambda x: dist.Normal(x, jnp.exp(x)), REAL),
    ("normal", lambda x: dist.TruncatedNormal(x, 1, low=0), POSITIVE),
    ("gamma", lambda x: dist.Normal(1, x), REAL),
    ("gamma", lambda x: dist.Poisson(x + 1), COUNTS),
    ("gamma", lambda x: dist.Gamma(x, 2), POSITIVE),
    ("beta", lambda p: dist.Bernoulli(p / 2), COUNTS % 2),
    ("beta", lambda p: dist.Bernoulli(logits=logit(p) + REAL), COUNTS % 2),
    ("beta", lambda p: dist.Bernoulli(logits=2 * logit(p)), COUNTS % 2),
    ("beta", lambda p: dist.NegativeBinomial2(3 * (1 - p) / p, 2), COUNTS),
    ("dirichlets", lambda p: dist.Categorical(logits=jnp.log(p).T[GROUP]), GROUP),
    ("wishart", lambda x: Mvn(1, x), VECTORS),
    ("wishart", lambda x: Mvn(1, precision_matrix=x + np.eye(2)), VECTORS),
]


def pair(prior, likelihood, y):
    def model():
        sample("y", likelihood(sample("x", PRIORS[prior]())), obs=y)

    return model


@pytest.mark.parametrize(
    ("method", "row"), [(method, k) for method, rows in PAIRS.items() for k in range(len(rows))]
)
def test_pair_is_found_and_its_law_is_right(method, row):
    block = check(pair(*PAIRS[method][row]))["x"]
    assert (block.method.split(",")[0], block.exact) == (method, True)


@pytest.mark.parametrize("row", range(len(NEAR_MISSES)))
def test_near_miss_is_not_called_conjugate(row):
    assert not check(pair(*NEAR_MISSES[row]))["x"].exact


@pytest.mark.parametrize("method", PAIRS)
def test_float32(method):
    with jax.enable_x64(False):
        assert check(pair(*PAIRS[method][0]))["x"].method.startswith(method)


@pytest.mark.skipif(not hasattr(dist, "LeftTruncatedGamma"), reason="Needs NumPyro 0.22")
@pytest.mark.parametrize("bounds", [{"low": 0.5}, {"high": 2.0}, {"low": 0.5, "high": 2.0}])
def test_truncated_gamma_prior(bounds):
    def model():
        rate = sample("x", dist.TruncatedGamma(2.0, 3.0, **bounds))
        sample("y", dist.Poisson(rate), obs=COUNTS)

    assert check(model)["x"].method == "conjugate truncated gamma"


def test_labels_of_a_multivariate_mixture_stay_independent():
    def model(y):
        means = sample("means", dist.Normal(0, 3).expand([3, 2]).to_event(2))
        with numpyro.plate("rows", len(y)):
            z = sample("z", dist.Categorical(np.ones(3) / 3))
            sample("y", Mvn(means[z], MATRIX), obs=y)

    assert check(model, {"y": np.tile(VECTORS, (6, 1))})["z"].exact


def test_conditional_of_a_derived_sampler():
    model = pair("gamma", dist.Poisson, COUNTS)
    sampler = gj.derive(model, textbook=True)
    assert sampler.plan.methods("x") == ["conjugate gamma"]
    step, x = sampler.conditional("x"), np.array([0.5, 1.0, 2.5])
    assert_parallel([step.log_density({"x": at}) for at in x], 7 * np.log(x) - 7 * x, "law")
    with pytest.raises(ModelError, match="no latent site 'y'"):
        sampler.conditional("y")
    with pytest.raises(ModelError, match="no known family"):
        gj.derive(pair("gamma", lambda x: dist.Gamma(x, 2), POSITIVE)).conditional("x")


def test_oracle_notices_a_slightly_different_model():
    other = pair("gamma", lambda x: dist.Poisson(x + 1e-4), COUNTS)
    oracle = Oracle(pair("gamma", dist.Poisson, COUNTS), reference=(other, {}))
    for test in (oracle.check_terms, oracle.check_plan):
        with pytest.raises(AssertionError):
            test()
