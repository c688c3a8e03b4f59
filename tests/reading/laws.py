"""Each of NumPyro's distributions, as a function of a real and a positive array, with a value."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints, transforms

EXCUSED = {
    "_MixtureBase": "abstract",
    "Delta": "has no value of its own; see test_meaning.py",
    "Unit": "is what `factor` makes, which the wrapper 'jit' uses",
}
_SCANS = ("scan", "plate in scan")
_BATCHES = ("latent", "batch", "expand", "event", "mask", "scale", "missing", "scan", "jit")
# Where NumPyro's own density fails or mixes up axes. Reading may then fail too, but not mislead.
BEYOND_NUMPYRO = {
    **dict.fromkeys(["GaussianCopulaBeta", "Levy", "MatrixNormal", "SineSkewed"], _SCANS),
    "GaussianStateSpace": ("batch", "expand", "jit"),
    "MultivariateStudentT": ("batch",),
    "ZeroSumNormal": _BATCHES,
    "_HurdleNegativeBinomial2": _SCANS,
}
V = np.array([0.5, -0.4, 0.9])
SIMPLEX, COUNTS = np.array([0.2, 0.5, 0.3]), np.array([1, 0, 3])
MATRIX = np.array([[1.0, 0.3, 0.1], [0.3, 1.0, -0.2], [0.1, -0.2, 1.0]])
ROOT = np.linalg.cholesky(MATRIX)
p, e = jax.nn.sigmoid, jnp.exp


def v(x):
    return jnp.asarray(x)[..., None]


def m(x):
    return v(v(x))


def shares(a, s):
    return jax.nn.softmax(v(a) * V + v(s) * SIMPLEX)


def pair(a, s):
    return dist.Categorical(jax.nn.softmax(v(a * s) * V[:2]))


def each(names, parameters, value):
    """Classes are looked up late, since the oldest NumPyro lacks some."""
    return {
        name: (lambda a, s, name=name: getattr(dist, name)(*parameters(a, s)), value)
        for name in names.split()
    }


LAWS = {
    **each("Cauchy Gumbel Laplace LogNormal Logistic Normal SoftLaplace", lambda a, s: (a, s), 0.7),
    **each("VonMises", lambda a, s: (a, s), 0.7),
    **each("Levy", lambda a, s: (a, s), 3.7),
    **each("Chi2 Exponential HalfCauchy HalfNormal", lambda a, s: (s * e(a),), 0.7),
    **each("Beta Gamma Gompertz InverseGamma Kumaraswamy Weibull", lambda a, s: (e(a), s), 0.7),
    **each("AsymmetricLaplace", lambda a, s: (a, s, e(a)), 0.7),
    **each("AsymmetricLaplaceQuantile", lambda a, s: (a, s, p(a)), 0.7),
    **each("BernoulliLogits GeometricLogits", lambda a, s: (a * s,), 1),
    **each("BernoulliProbs GeometricProbs", lambda a, s: (p(a) * p(s),), 1),
    **each("BetaBinomial BetaNegativeBinomial", lambda a, s: (e(a), s, 5), 2),
    **each("BetaProportion", lambda a, s: (p(a), s), 0.7),
    **each("BinomialLogits", lambda a, s: (a * s, 5), 2),
    **each("BinomialProbs", lambda a, s: (p(a) * p(s), 5), 2),
    **each("CAR", lambda a, s: (v(a) * V, p(a), s, 1 - np.eye(3)), V),
    **each("CategoricalLogits", lambda a, s: (v(a * s) * V,), 2),
    **each("CategoricalProbs", lambda a, s: (shares(a, s),), 2),
    **each("CirculantNormal", lambda a, s: (v(a) * V, v(s) * np.array([1, 0.2, 0.2])), V),
    **each("Dagum", lambda a, s: (e(a), s, 2.0), 0.7),
    **each("Dirichlet", lambda a, s: (v(s) * e(v(a) * V),), SIMPLEX),
    **each("DirichletMultinomial", lambda a, s: (v(s) * e(v(a) * V), 4), COUNTS),
    **each("DiscreteUniform", lambda a, s: (-(a > 0).astype(int), 2 + (s > 1).astype(int)), 1),
    **each("DoublyTruncatedPowerLaw", lambda a, s: (a, s / 10, 3.0), 0.7),
    **each("ExpandedDistribution", lambda a, s: (dist.Normal(a, s), jnp.shape(a * s)), 0.7),
    **each("FoldedDistribution", lambda a, s: (dist.Normal(a, s),), 0.7),
    **each("GammaPoisson NegativeBinomial2", lambda a, s: (e(a), s), 2),
    **each("GaussianCopula", lambda a, s: (dist.Normal(v(a) * V, v(s)), MATRIX), V),
    **each("GaussianCopulaBeta", lambda a, s: (e(v(a) * V), v(s), MATRIX), SIMPLEX),
    **each("GaussianRandomWalk", lambda a, s: (s * e(a), 3), V),
    **each("GaussianStateSpace", lambda a, s: (3, MATRIX / 2, m(s * e(a)) * MATRIX), ROOT),
    **each("HurdleGamma HurdleLogNormal", lambda a, s: (p(a), s, 2.0), 0.7),
    **each("HurdleLogits", lambda a, s: (dist.Poisson(s), a), 0),
    **each("HurdleProbs", lambda a, s: (dist.Poisson(s), p(a)), 2),
    **each("HurdlePoisson ZeroInflatedPoisson", lambda a, s: (p(a), s), 2),
    **each("ImproperUniform", lambda a, s: (constraints.positive, jnp.shape(a * s), ()), 0.7),
    **each("Independent", lambda a, s: (dist.Normal(v(a) * V, v(s)), 1), V),
    **each("IntervalCensoredDistribution", lambda a, s: (dist.Normal(a, s), 0, 0), V[1:]),
    **each("InverseWishart Wishart", lambda a, s: (3 + s, m(e(a)) * MATRIX), MATRIX),
    **each("InverseWishartCholesky WishartCholesky", lambda a, s: (3 + s, m(e(a)) * MATRIX), ROOT),
    **each("LKJ", lambda a, s: (3, s * e(a)), MATRIX),
    **each("LKJCholesky", lambda a, s: (3, s * e(a)), ROOT),
    **each("LeftCensoredDistribution", lambda a, s: (dist.Normal(a, s), True), 0.7),
    **each("RightCensoredDistribution", lambda a, s: (dist.Weibull(e(a), s), True), 0.7),
    **each("LeftTruncatedDistribution", lambda a, s: (dist.Normal(0.2, s), a - 2), 0.7),
    **each("RightTruncatedDistribution", lambda a, s: (dist.Cauchy(0.2, s), a + 3), 0.7),
    **each("TwoSidedTruncatedDistribution", lambda a, s: (dist.Normal(a, s), a - 2, 1 + s), 0.7),
    **each("LeftTruncatedGamma", lambda a, s: (dist.Gamma(2.0, s), p(a) / 2), 0.7),
    **each("RightTruncatedGamma", lambda a, s: (dist.Gamma(e(a), 2.0), 1 + s), 0.7),
    **each("TwoSidedTruncatedGamma", lambda a, s: (dist.Gamma(2.0, s), p(a) / 2, 1 + s), 0.7),
    **each("LogUniform Uniform", lambda a, s: (p(a) / 2, 1 + s), 0.7),
    **each("LowRankMultivariateNormal", lambda a, s: (v(a) * V, ROOT[:, :2], v(s) * SIMPLEX), V),
    **each("LowerTruncatedPowerLaw", lambda a, s: (-1 - s, p(a) / 2), 0.7),
    **each("MaskedDistribution", lambda a, s: (dist.Normal(a, s), a > 0), 0.7),
    **each("MatrixNormal", lambda a, s: (m(a) * MATRIX, m(s) * ROOT, ROOT), ROOT),
    **each("MultinomialLogits", lambda a, s: (v(a * s) * V, 4), COUNTS),
    **each("MultinomialProbs", lambda a, s: (shares(a, s), 4), COUNTS),
    **each("MultivariateNormal", lambda a, s: (v(a) * V, m(s) * MATRIX), V),
    **each("MultivariateStudentT", lambda a, s: (s, v(a) * V, m(s) * ROOT), V),
    **each("NegativeBinomialLogits", lambda a, s: (s, a), 2),
    **each("NegativeBinomialProbs", lambda a, s: (s, p(a)), 2),
    **each("OrderedLogistic", lambda a, s: (a, v(s) * np.arange(3)), 2),
    **each("Pareto", lambda a, s: (p(a) / 2, s), 0.7),
    **each("Poisson", lambda a, s: (s * e(a),), 2),
    **each("ProjectedNormal", lambda a, s: (v(a) * V + v(s),), ROOT[2]),
    **each("RelaxedBernoulliLogits", lambda a, s: (s, a), 0.7),
    **each("SineBivariateVonMises", lambda a, s: (a, 0.1, s, 2.0, 0.3), V[:2]),
    **each("StudentT", lambda a, s: (2 + s, a, s), 0.7),
    **each("TruncatedPolyaGamma", lambda a, s: (jnp.shape(a * s),), 0.7),
    **each("ZeroSumNormal", lambda a, s: (s * e(a), (3,)), V - V.mean()),
    "_HurdleNegativeBinomial2": (lambda a, s: dist.HurdleNegativeBinomial2(p(a), s, 2.0), 2),
    "EulerMaruyama": (
        lambda a, s: dist.EulerMaruyama(np.arange(3.0), lambda x, t: (-x, 1.0), dist.Normal(a, s)),
        V,
    ),
    "MixtureGeneral": (
        lambda a, s: dist.MixtureGeneral(
            pair(a, s), [dist.Normal(a + 0 * s, s), dist.Cauchy(a + 0 * s, s)]
        ),
        0.7,
    ),
    "MixtureSameFamily": (
        lambda a, s: dist.MixtureSameFamily(pair(a, s), dist.Normal(v(a) * V[:2], v(s))),
        0.7,
    ),
    "SineSkewed": (
        lambda a, s: dist.SineSkewed(dist.VonMises(v(a) * V[:2], v(s)).to_event(1), V[:2] / 2),
        V[:2],
    ),
    "TransformedDistribution": (
        lambda a, s: dist.TransformedDistribution(
            dist.Exponential(s + 0 * a), transforms.AffineTransform(a - 2, s)
        ),
        0.7,
    ),
    "ZeroInflatedLogits": (
        lambda a, s: dist.ZeroInflatedDistribution(dist.Poisson(s), gate_logits=a),
        0,
    ),
    "ZeroInflatedProbs": (
        lambda a, s: dist.ZeroInflatedDistribution(dist.Poisson(s), gate=p(a)),
        0,
    ),
}


def numpyros(cls=dist.Distribution):
    """The names of all the distributions that the installed NumPyro defines."""
    found = [x for x in cls.__subclasses__() if x.__module__.startswith("numpyro.distributions")]
    return {name for x in found for name in (x.__name__, *numpyros(x))}
