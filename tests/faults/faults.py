"""Small models that are easy to get wrong, each with its right value.

A fault returns `(model, statistic, right, within)`: the mean of `statistic(draws)` over chains and
draws must lie `within` of `right`. Each stands for a whole kind.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import factor, handlers, sample
from numpyro.contrib.control_flow import scan
from scipy import optimize, special, stats

FAULTS = {}


def fault(also=None):
    """`also` names another acceptable outcome than the right value: "warned" or "refused"."""

    def register(build):
        FAULTS[build.__name__] = build, also
        return build

    return register


def average(values, log_weights):
    return np.tensordot(special.softmax(log_weights), values, np.ndim(log_weights))


# Chains may agree with each other in a wrong mode.


@fault()
def prior_far_from_the_data(rng):
    y, mu = 20 + rng.normal(size=50), np.linspace(-10, 30, 4001)

    def model():
        mean, variance = sample("mu", dist.Normal(0, 1)), sample("sig2", dist.InverseGamma(1, 1))
        sample("y", dist.Normal(mean, variance**0.5), obs=y)

    log_p = -(mu**2) / 2 - 26 * np.log1p(((y - mu[:, None]) ** 2).sum(1) / 2)
    return model, lambda d: d["mu"], average(mu, log_p), 0.2


@fault()
def larger_cluster_far_from_zero(rng):
    y, mu = np.r_[rng.normal(size=10), 50 + rng.normal(size=15)], np.linspace(-20, 70, 9001)

    def model():
        sample("y", dist.Cauchy(sample("mu", dist.Normal(0, 100)), 1), obs=y)

    log_p = -(mu**2) / 2e4 - np.log1p((y - mu[:, None]) ** 2).sum(1)
    return model, lambda d: d["mu"], average(mu, log_p), 0.1


@fault(also="warned")
def frequency_of_a_wave(rng):
    frequency, t = rng.uniform(0.5, 9.5), np.sort(rng.uniform(0, 365, 100))
    y = 1.5 * np.sin(frequency * t + 1) + rng.normal(size=100)

    def model():
        w = sample("w", dist.Uniform(0, 10))
        a, b = sample("a", dist.Normal(0, 2)), sample("b", dist.Normal(0, 2))
        sample("y", dist.Normal(a * jnp.sin(w * t) + b * jnp.cos(w * t), 1), obs=y)

    return model, lambda d: d["w"], frequency, 0.01


@fault()
def equal_modes_that_are_no_relabelling(rng):
    y = 4 + rng.normal(size=100)

    def model():
        root, wild = (
            sample("root", dist.Normal(0, 3)),
            sample("z", dist.Bernoulli(0.1).expand([100])),
        )
        sample("y", dist.Normal(root**2, jnp.where(wild, 5.0, 1.0)), obs=y)

    return model, lambda d: d["root"] > 0, 0.5, 0.1


@fault(also="warned")
def sixteen_modes(rng):
    y = 4 + rng.normal(size=(30, 4))

    def model():
        root = sample("root", dist.Normal(0, 3).expand([4]))
        sample("y", dist.Normal(root**2, sample("sd", dist.HalfNormal(2))), obs=y)

    return model, lambda d: np.eye(16)[(d["root"] > 0) @ [1, 2, 4, 8]], 1 / 16, 0.04


@fault()
def predictors_that_matter_only_together(rng):
    X = rng.normal(size=(1000, 4))
    X[:, 1] = X[:, 0] + 0.05 * X[:, 1]
    y = 10 * (X[:, 1] - X[:, 0]) + rng.normal(size=1000)

    def model():
        included = sample("included", dist.Bernoulli(0.2).expand([4]))
        sample(
            "y", dist.Normal(X @ (included * sample("b", dist.Normal(0, 10).expand([4]))), 1), obs=y
        )

    def log_p(included):
        Z = 10 * X * included
        precision, shift = np.eye(4) + Z.T @ Z, Z.T @ y
        fit = shift @ np.linalg.solve(precision, shift) - np.linalg.slogdet(precision)[1]
        return fit / 2 + included.sum() * np.log(0.25)

    subsets = np.array(list(itertools.product([0, 1], repeat=4)))
    return model, lambda d: d["included"], average(subsets, list(map(log_p, subsets))), 0.05


@fault()
def components_that_are_not_exchangeable(rng):
    y = np.r_[3 + rng.normal(size=35), -3 + rng.normal(size=15)]

    def model():
        mu = sample("mu", dist.Normal(0, 10).expand([2]))
        z = sample("z", dist.Categorical(np.array([0.7, 0.3])).expand([50]))
        sample("y", dist.Normal(mu[z], 1), obs=y)

    mu = np.stack(np.meshgrid(*[np.linspace(-5, 5, 201)] * 2, indexing="ij"), -1)
    log_p = np.log(stats.norm.pdf(y[:, None], mu[:, :, None]) @ [0.7, 0.3]).sum(-1)
    return model, lambda d: d["mu"], average(mu, log_p - (mu**2).sum(-1) / 200), 0.1


@fault(also="warned")
def label_of_two_rings(rng):
    def model():
        side, x = sample("side", dist.Bernoulli(0.5)), sample("x", dist.Uniform(-6, 6).expand([2]))
        centre = jnp.array([[-3.5, 0.0], [3.5, 0.0]])[side]
        factor("ring", -0.5 * ((jnp.linalg.norm(x - centre) - 2) / 0.1) ** 2)

    return model, lambda d: d["side"], 0.5, 0.15


# No change of one element at a time is possible.


@fault()
def coins_with_a_known_sum(rng):
    p = np.array([0.1, 0.3, 0.5, 0.7, 0.9, 0.5])

    def model():
        factor("two", jnp.where(sample("x", dist.Bernoulli(p)).sum() == 2, 0.0, -jnp.inf))

    x = np.array([x for x in itertools.product([0, 1], repeat=6) if sum(x) == 2])
    return model, lambda d: d["x"], average(x, x @ special.logit(p)), 0.06


@fault()
def counts_with_a_known_sum(rng):
    def model():
        a, b = sample("a", dist.Poisson(1.0)), sample("b", dist.Poisson(0.5))
        factor("one", jnp.where(a + b == 1, 0.0, -jnp.inf))

    return model, lambda d: d["a"], 2 / 3, 0.06


# Rounding error may pass for density.


@fault()
def beta_binomial_with_a_heavy_tailed_size(rng):
    k = np.array([18, 12, 22, 14, 18, 12, 14, 13, 10, 8, 13, 6, 6, 19, 12, 10, 12, 13])

    def model():
        mean, size = sample("mean", dist.Uniform(0, 1)), sample("size", dist.Pareto(1, 1.5))
        p = sample("p", dist.Beta(mean * size, (1 - mean) * size).expand([18]))
        sample("k", dist.Binomial(45, p), obs=k)

    return model, lambda d: d["mean"], 0.2911, 0.005  # By quadrature.


@fault()
def gamma_poisson_without_overdispersion(rng):
    y = rng.poisson(5, 30)

    def model():
        mu, shape = (
            sample("mu", dist.LogNormal(0, 20)),
            sample("shape", dist.InverseGamma(0.1, 0.1)),
        )
        sample("y", dist.Poisson(sample("rate", dist.Gamma(shape, shape / mu).expand([30]))), obs=y)

    return model, lambda d: d["mu"], y.mean(), 0.08


@fault(also="refused")
def singular_gaussian_block(rng):
    y = 5 + rng.normal(size=20)

    def model():
        flat = dist.ImproperUniform(dist.constraints.real, (), ())
        sample("y", dist.Normal(sample("a", flat) + sample("b", flat), 1), obs=y)

    return model, lambda d: (d["a"] + d["b"] - y.mean()) ** 2, 1 / 20, 0.01


@fault()
def collinear_columns_and_tiny_noise(rng):
    group = np.arange(1000) % 2
    X, y = np.c_[np.ones(1000), group, 1 - group], 1e-4 * (5 + group + rng.normal(size=1000))

    def model():
        b = sample("b", dist.Normal(0, 1000).expand([3]))
        sample("y", dist.Normal(X @ b, sample("sd", dist.HalfNormal(1))), obs=y)

    return model, lambda d: d["b"] @ [0, 1, -1], y[1::2].mean() - y[::2].mean(), 2e-6


# The model may be read as another model than NumPyro's.


@fault()
def float32_data_at_a_limit(rng):
    y = np.maximum(rng.normal(size=200), 0.1).astype(np.float32)

    def model(y):
        law = dist.Normal(sample("mu", dist.Normal(0, 5)), sample("sd", dist.HalfNormal(5)))
        sample("y", dist.LeftCensoredDistribution(law, y <= 0.1), obs=y)

    data = stats.CensoredData.left_censored(y.astype(float), y <= 0.1)
    return (model, {"y": y}), lambda d: d["mu"], stats.norm.fit(data)[0], 0.04


@fault()
def support_inside_a_jitted_helper(rng):
    """JAX caches the helper's trace, with the validation setting of its first call."""
    y = np.array([1.0, 1.5, 3.0])
    helper = jax.jit(lambda shift: dist.Exponential(1.0).log_prob(y - shift).sum())

    def model():
        factor("y", helper(sample("shift", dist.Normal(0, 1))))

    return model, lambda d: d["shift"], stats.truncnorm(-np.inf, -2, loc=3).mean(), 0.05


@fault()
def bounds_inside_scan(rng):
    low = np.array([-3.0, 0.0, 2.0])

    def step(_, low):
        x = sample("x", dist.TruncatedNormal(jnp.zeros(3), 1.0, low=low))
        sample("y", dist.Normal(x, 1), obs=jnp.zeros(3))
        return None, None

    right = stats.truncnorm(low * 2**0.5, np.inf, scale=0.5**0.5).mean()[:, None]
    return lambda: scan(step, None, low), lambda d: d["x"], right, 0.08


@fault()
def scatter_that_applies_a_function(rng):
    X = rng.uniform(1, 5, (100, 2))
    y = 2 * np.log(X[:, 0]) + X[:, 1] + rng.normal(size=100) / 5

    def model():
        Z = jnp.asarray(X).at[:, 0].apply(jnp.log)
        sample("y", dist.Normal(Z @ sample("b", dist.Normal(0, 10).expand([2])), 0.2), obs=y)

    return model, lambda d: d["b"], np.linalg.lstsq(np.c_[np.log(X[:, 0]), X[:, 1]], y)[0], 0.02


@fault()
def site_named_like_numpyros_own(rng):
    def model():
        sd = sample("sd", dist.LogNormal(0, 0.5))
        unseen = sample("x_unobserved", dist.Normal(2, sd).expand([3]).mask(False))
        sample("x_observed", dist.Normal(2, sd), obs=jnp.append(np.array([1.0, 2, 3]), unseen))

    sd = np.linspace(0.01, 10, 5000)
    log_p = stats.lognorm(0.5).logpdf(sd) - 3 * np.log(sd) - sd**-2
    return model, lambda d: d["sd"], average(sd, log_p), 0.08


@fault(also="refused")
def latent_index_past_the_end(rng):
    def model():
        mu = sample("mu", dist.Normal(0, 1).expand([3]))
        sample(
            "y", dist.Normal(mu[sample("k", dist.Poisson(5.0).expand([6]))], 1), obs=np.full(6, 2.0)
        )

    return model, lambda d: d["mu"][..., 2], 1.70, 0.06  # As with `minimum(k, 2)`.


@fault()
def missing_rows_with_weights(rng):
    y = rng.normal(size=60)
    y[:20] = np.nan

    def model(y):
        sd = sample("sd", dist.HalfNormal(5))
        with handlers.scale(scale=3.0):
            sample("y", dist.Normal(0, sd), obs=y)

    return (model, {"y": y}), lambda d: d["sd"], np.sqrt(np.nanmean(y**2)), 0.03


@fault()
def delta_with_a_density(rng):
    def model():
        mu = sample("mu", dist.Normal(0, 1))
        sample("y", dist.Normal(sample("v", dist.Delta(mu, -4.5 * (mu - 2) ** 2)), 1), obs=0.0)

    return model, lambda d: d["mu"], 18 / 11, 0.04


@fault(also="refused")
def multinomial_with_a_random_total(rng):
    """NumPyro's own `sample` ignores the total here."""

    def model():
        n = sample("n", dist.Poisson(10.0))
        sample("x", dist.Multinomial(n, jnp.array([0.7, 0.3]), total_count_max=100))

    return model, lambda d: d["x"], np.array([7, 3]), 0.3


# Valid models that are hard to start or to move.


@fault()
def cholesky_of_a_correlation(rng):
    y = rng.normal(size=(200, 8))

    def model():
        sd, root = (
            sample("sd", dist.HalfNormal(5).expand([8])),
            sample("L", dist.LKJCholesky(8, 2.0)),
        )
        sample("y", dist.MultivariateNormal(0, scale_tril=sd[:, None] * root), obs=y)

    return model, lambda d: d["sd"], np.sqrt(np.mean(y**2, 0)), 0.05


@fault()
def start_for_animals_seen_again(rng):
    y = np.cumprod(rng.random((12, 300)) < 0.7, 0) * (rng.random((12, 300)) < 0.5)

    def model():
        survives, seen = sample("survives", dist.Uniform(0, 1)), sample("seen", dist.Uniform(0, 1))

        def step(alive, y):
            alive = sample("alive", dist.Bernoulli(survives * alive))
            sample("y", dist.Bernoulli(seen * alive), obs=y)
            return alive, None

        scan(step, jnp.ones(300, int), y)

    def cost(chances):
        (survives, seen), alive, dead = chances, 1, 0
        for row in y:
            dead = (dead + alive * (1 - survives)) * (1 - row)
            alive = alive * survives * np.where(row, seen, 1 - seen)
        return -np.log(alive + dead).sum()

    right = optimize.minimize(cost, [0.5, 0.5], bounds=[(0.01, 0.99)] * 2).x[0]
    return model, lambda d: d["survives"], right, 0.01


@fault()
def start_under_many_constraints(rng):
    def model():
        w = sample("w", dist.Normal(sample("t", dist.Normal()), 1).expand([40]))
        sample("positive", dist.Bernoulli((w > 0) * 1.0), obs=np.ones(40))

    t = np.linspace(-2, 7, 901)
    return model, lambda d: d["t"], average(t, 40 * stats.norm.logcdf(t) - t**2 / 2), 0.15


@fault()
def int32_carried_through_scan(rng):
    """NumPyro's own hidden Markov and capture-recapture examples start their states so."""

    def model():
        stay = sample("stay", dist.Beta(2, 2))

        def step(previous, y):
            z = sample("z", dist.Bernoulli(jnp.where(previous == 1, stay, 1 - stay)))
            sample("y", dist.Normal(z, 0.05), obs=y)
            return z, None

        scan(step, jnp.zeros((), jnp.int32), np.array([0.0, 0, 1, 1]))

    return model, lambda d: d["stay"], 5 / 8, 0.03


@fault()
def key_from_numpyro(rng):
    def model():
        mu = sample("mu", dist.Normal())
        numpyro.deterministic("noisy", mu + jax.random.normal(numpyro.prng_key()))
        sample("y", dist.Normal(mu, 1), obs=1.0)

    return model, lambda d: d["mu"], 0.5, 0.06


@fault()
def callback_in_float64(rng):
    """The callback runs on another thread, where JAX's x64 flag is off."""

    def model():
        mu = sample("mu", dist.Normal())
        like = jax.ShapeDtypeStruct((), mu.dtype)
        twice = jax.pure_callback(
            lambda x: 2 * np.asarray(x, float), like, mu, vmap_method="sequential"
        )
        sample("y", dist.Normal(twice, 1), obs=5.0)

    return model, lambda d: d["mu"], 2.0, 0.05


@fault()
def interval_with_an_infinite_end(rng):
    y, mu = np.array([[-np.inf, 1], [0.4, np.inf], [0.6, 0.9]]), np.linspace(-4, 5, 901)

    def model(y):
        law = dist.Normal(sample("mu", dist.Normal()), 1)
        sample(
            "y", dist.IntervalCensoredDistribution(law, np.isinf(y[:, 0]), np.isinf(y[:, 1])), obs=y
        )

    mass = np.diff(stats.norm.cdf(y, mu[:, None, None]))
    return (
        (model, {"y": y}),
        lambda d: d["mu"],
        average(mu, np.log(mass).sum((1, 2)) - mu**2 / 2),
        0.06,
    )
