"""The derived sampler as users hold it: purity, other data, their own steps and starts."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from monte_carlo import assert_mean, assert_moments
from numpyro import sample
from scipy import special, stats

import gibbs_jax as gj
from gibbs_jax.derive import ModelError

Y = np.array([1.2, 1.4, -0.5, 0.3, 0.9, 2.3, 1.0, 0.1, 1.3, 1.9])
KEY = jax.random.key(0)


def normal(y):
    mu = sample("mu", dist.Normal(0, 1))
    sig2 = sample("sig2", dist.InverseGamma(1, 1))
    numpyro.deterministic("sd", jnp.sqrt(sig2))
    sample("y", dist.Normal(mu, jnp.sqrt(sig2)), obs=y)
    sample("next", dist.Normal(mu, jnp.sqrt(sig2)))


def draws_of(model, data=None, **options):
    return gj.sample(0, model, data, num_samples=4000, progress=False, **options).draws


def assert_normal_posterior(draws):
    assert_moments(draws["mu"], 0.90775, 0.29062, known_to=1e-5)
    assert_mean(draws["sig2"], 0.92613)
    assert_mean((draws["next"] - draws["mu"]) ** 2 / draws["sig2"], 1)
    np.testing.assert_allclose(draws["sd"] ** 2, draws["sig2"], rtol=1e-5)


@pytest.mark.parametrize("x64", [True, False])
def test_a_sampler_is_an_argument_of_jit_in_either_width(x64):
    def chains(key, sampler):
        return gj.run(key, sampler.sweep, sampler.init, 4000, num_warmup=20, keep=sampler.values)[0]

    with jax.enable_x64(x64):
        draws = jax.jit(chains)(jax.random.PRNGKey(0), gj.derive(normal, {"y": Y}))
    assert draws["mu"].dtype == (np.float64 if x64 else np.float32)
    assert_normal_posterior(jax.device_get(draws))


def test_a_sampler_derived_in_float32_samples_in_float64():
    def model(y):
        sig2 = sample("sig2", dist.InverseGamma(1, 1))
        sample("y", dist.Normal(sample("mu", dist.Normal(0, 1e12)), jnp.sqrt(sig2)), obs=y)

    with jax.enable_x64(False):
        draws = draws_of(gj.derive(model, {"y": Y + 1e8}))
    assert_mean(1 / draws["sig2"], (1 + 4.5) / (1 + 5 * Y.var()))


@pytest.mark.x64
def test_other_data_give_the_same_code_and_their_own_draws():
    sampler = gj.derive(normal, {"y": Y})
    other = sampler.with_data({"y": Y + 3})
    assert jax.tree.structure(other.sweep) == jax.tree.structure(sampler.sweep)
    state = sampler.init(KEY)
    traced = jax.jit(lambda y: sampler.with_data({"y": y}).sweep(KEY, state))(Y + 3)
    np.testing.assert_allclose(traced["mu"], jax.jit(other.sweep)(KEY, state)["mu"])
    assert abs(traced["mu"] - jax.jit(sampler.sweep)(KEY, state)["mu"]) > 0.1


def test_a_changed_closure_is_never_stale():
    shift = np.zeros(2)

    def model():
        sample("y", dist.Normal(sample("mu", dist.Normal(shift, 1)), 1), obs=np.zeros(2))

    assert_moments(draws_of(model)["mu"], 0, 0.5**0.5)
    shift += 4
    assert_moments(draws_of(model)["mu"], 2, 0.5**0.5)


def test_a_hand_written_step_sees_childless_sites_in_step_with_their_parents():
    def update_mu(key, state):
        y = jnp.append(Y, state["next"])
        return {**state, "mu": gj.steps.normal_mean(key, y, state["sig2"], 0.0, 1.0)}

    sampler = gj.derive(normal, {"y": Y}, steps={"mu": update_mu})
    assert sampler.plan.methods("mu") == ["hand-written"]
    assert_normal_posterior(draws_of(sampler))


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda key, state: {**state, "mu": jnp.zeros(2)}, r"'mu'.*float64\[2\]"),
        (lambda key, state: {**state, "sig2": 2 * state["sig2"]}, "also changes 'sig2'"),
    ],
)
def test_a_step_that_oversteps_is_refused(step, message):
    with pytest.raises(ModelError, match=message):
        draws_of(gj.derive(normal, {"y": Y}, steps={"mu": step}))


def test_given_starts_are_used_and_the_rest_dispersed():
    sampler = gj.derive(normal, {"y": Y}, init={"mu": 7.0})
    starts = jax.jit(jax.vmap(sampler.init))(jax.random.split(KEY, 50))
    assert np.all(starts["mu"] == 7) and np.log(starts["sig2"]).std() > 0.5


@pytest.mark.parametrize(
    ("init", "message"),
    [({"sig2": -1}, "outside the support"), ({"mu": [1, 2]}, "shape"), ({"nu": 1}, "no latent")],
)
def test_bad_starts_are_refused(init, message):
    with pytest.raises(ValueError, match=message):
        gj.derive(normal, {"y": Y}, init=init)


def test_many_latent_counts_each_find_a_valid_start():
    def model(y):
        sample("y", dist.Binomial(sample("n", dist.Poisson(5.0).expand([200])), 0.5), obs=y)

    y = np.arange(200) * 50
    state = jax.jit(gj.derive(model, {"y": y}).init)(KEY)
    assert np.all(state["n"] >= y)


def test_tiny_shapes_lose_nothing_to_underflow():
    def model(y):
        shape = sample("shape", dist.Uniform(0.0005, 0.002))
        sample("y", dist.Poisson(sample("rate", dist.Gamma(shape, 1).expand([3]))), obs=y)

    grid = np.linspace(0.0005, 0.002, 2001)
    weights = special.softmax(-3 * grid * np.log(2))
    mean = weights @ grid
    draws = draws_of(gj.derive(model, {"y": np.zeros(3)}, textbook=True), keep=["shape"])
    assert_moments(draws["shape"], mean, np.sqrt(weights @ (grid - mean) ** 2), known_to=1e-6)


def test_a_predictor_far_from_zero_keeps_its_slope():
    def model(x, y):
        a, b = sample("a", dist.Normal(0, 1e15)), sample("b", dist.Normal(0, 1e15))
        sample("y", dist.Normal(a + b * x, 1), obs=y)

    x = np.arange(10.0)
    draws = draws_of(model, {"x": x + 1e9, "y": Y})
    assert_moments(draws["b"], np.polyfit(x, Y, 1)[0], (10 * x.var()) ** -0.5)


def test_missing_values_that_have_children_are_imputed():
    def model(x, k, y):
        x = sample("x", dist.Normal(0, 1).expand([2]), obs=x)
        k = sample("k", dist.Bernoulli(0.3).expand([2]), obs=k)
        sample("y", dist.Normal(jnp.stack([x, 2.0 * k]), 1), obs=y)

    data = {"x": [0.5, None], "k": [None, 1], "y": [[0.0, 3.0], [1.5, 0.0]]}
    draws = draws_of(model, data, keep=["x", "k_missing"])
    assert np.all(draws["x"][..., 0] == 0.5)
    assert_moments(draws["x"][..., 1], 1.5, 0.5**0.5)
    odds = 0.3 / 0.7 * stats.norm.pdf(-0.5) / stats.norm.pdf(1.5)
    assert_mean(draws["k_missing"], odds / (1 + odds))


def grid_weights(log_density, *axes):
    points = np.meshgrid(*axes, indexing="ij")
    return points, special.softmax(log_density(*points))


@pytest.mark.slow
def test_a_fitted_proposal_keeps_both_modes():
    def model():
        x = sample("x", dist.Normal(0.3, 2))
        sample("y", dist.Normal(x**2, 0.3), obs=4.0)

    (x,), w = grid_weights(
        lambda x: -((x - 0.3) ** 2) / 8 - (x**2 - 4) ** 2 / 0.18, np.linspace(-4, 4, 4000)
    )
    fit = gj.sample(0, model, num_samples=4000, progress=False)
    assert fit.sampler.plan.methods("x") == ["fitted proposal"]
    assert_mean(fit.draws["x"] > 0, w[x > 0].sum())
    assert_moments(fit.draws["x"], w @ x, np.sqrt(w @ x**2 - (w @ x) ** 2))


@pytest.mark.slow
def test_a_fitted_proposal_keeps_the_skewed_tail_of_separated_data():
    x = np.array([-2, -1, -0.5, 0.5, 1, 2])

    def model():
        a, b = sample("a", dist.Normal(0, 10)), sample("b", dist.Normal(0, 10))
        sample("y", dist.Bernoulli(logits=a + b * x), obs=x > 0)

    def log_density(a, b):
        return sum(special.log_expit(np.sign(v) * (a + b * v)) for v in x) - (a**2 + b**2) / 200

    (a, b), w = grid_weights(log_density, np.arange(-40, 40, 0.1), np.arange(-9.95, 60, 0.1))
    fit = gj.sample(0, model, num_samples=10_000, progress=False)
    assert fit.sampler.plan.methods("b") == ["fitted proposal"]
    mean = np.sum(w * b)
    assert_moments(fit.draws["b"], mean, np.sqrt(np.sum(w * (b - mean) ** 2)))
    assert_mean(fit.draws["b"] > 28, w[b > 28].sum())
    assert_mean(np.abs(fit.draws["a"]) * fit.draws["b"], np.sum(w * np.abs(a) * b))


def test_every_chain_starts_with_a_component_in_each_far_cluster():
    def model(y):
        mu = sample("mu", dist.Normal(0, 1000).expand([3, 2]))
        with numpyro.plate("row", len(y)):
            z = sample("z", dist.Categorical(jnp.ones(3) / 3))
            sample("y", dist.Normal(mu[z], 1).to_event(1), obs=y)

    centres = np.array([[100, 100], [110, 120], [120, 90]])
    y = np.tile(centres, (10, 1)) + np.random.default_rng(0).normal(size=(30, 2))
    starts = jax.jit(jax.vmap(gj.derive(model, {"y": y}).init))(jax.random.split(KEY, 20))
    assert np.abs(starts["mu"] - centres).max() < 3
