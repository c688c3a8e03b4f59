"""Steps written by hand, each right and then slightly wrong."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan

from gibbs_jax import derive, random
from gibbs_jax.checks import check_conditional

RNG = np.random.default_rng(0)
Y = RNG.normal(1, 1, 10)
COUNTS = np.array([3, 0, 7])
X = np.c_[np.ones(6), 100 + RNG.normal(size=6)]
PAIRS = RNG.normal(size=(5, 2))


def normal_model():
    mu = numpyro.sample("mu", dist.Normal(0, 1))
    sig2 = numpyro.sample("sig2", dist.InverseGamma(1.0, 1.0))
    numpyro.sample("y", dist.Normal(mu, jnp.sqrt(sig2)), obs=Y)


def update_mu(error):
    def law(state):
        variance = 1 / (len(Y) / state["sig2"] + 1)
        return dist.Normal(variance * Y.sum() / state["sig2"], jnp.sqrt(variance * (1 + error)))

    def step(key, state):
        return {**state, "mu": law(state).loc + law(state).scale * random.normal(key)}

    step.law = law
    return step


def gamma(key, shape):
    """A whole or half shape, as a sum of squares: this compiles far faster than rejection."""
    return jnp.sum(random.normal(key, (round(2 * shape),)) ** 2) / 2


def update_sig2(error):
    def step(key, state):
        rate = 1 + jnp.sum((Y - state["mu"]) ** 2) / 2
        return {**state, "sig2": rate / gamma(key, 6 + error)}

    return step


def regression():
    beta = numpyro.sample("beta", dist.Normal(0, 100).expand([2]))
    numpyro.sample("y", dist.Normal(X @ beta, 1), obs=Y[:6])


def update_beta(error):
    """The error widens only the long axis of a ridge whose correlation is 0.9999."""
    covariance = np.linalg.inv(X.T @ X + np.eye(2) / 1e4)
    variances, axes = np.linalg.eigh(covariance)
    root = axes * np.sqrt(variances * [1, 1 + error])
    mean = covariance @ X.T @ Y[:6]
    return lambda key, state: {"beta": mean + root @ random.normal(key, (2,))}


def shares():
    p = numpyro.sample("p", dist.Dirichlet(np.ones(3)))
    numpyro.sample("counts", dist.Multinomial(10, p), obs=COUNTS)


def update_p(error):
    def step(key, state):
        owner = np.repeat(range(3), (2 * (1 + COUNTS + [0, 0, error])).astype(int))
        parts = jnp.zeros(3).at[owner].add(random.normal(key, owner.shape) ** 2)
        return {"p": parts / parts.sum()}

    return step


def precision_model():
    precision = numpyro.sample("precision", dist.Wishart(3.0, np.eye(2)))
    numpyro.sample("y", dist.MultivariateNormal(0, precision_matrix=precision), obs=PAIRS)


def update_precision(error):
    root = np.linalg.cholesky(np.linalg.inv(np.eye(2) + PAIRS.T @ PAIRS) * (1 + error))

    def step(key, state):
        columns = root @ random.normal(key, (2, 8))
        return {"precision": columns @ columns.T}

    return step


def mixture():
    with numpyro.plate("row", len(Y)):
        z = numpyro.sample("z", dist.Categorical(np.array([0.2, 0.3, 0.5])))
        numpyro.sample("y", dist.Normal(z, 1), obs=Y)


def update_z(error):
    logits = np.log([0.2, 0.3 * (1 + error), 0.5]) - (Y[:, None] - np.arange(3)) ** 2 / 2
    return lambda key, state: {"z": random.categorical(key, logits)}


def bounded():
    """The data cut the support, so the density has a jump and Stein's identity fails."""
    top = numpyro.sample("top", dist.Pareto(0.1, 2.0))
    numpyro.sample("y", dist.Uniform(0, top), obs=np.abs(Y))


def update_top(error):
    return lambda key, state: {"top": np.abs(Y).max() * random.uniform(key) ** (-1 / (12 + error))}


def two_modes():
    numpyro.sample(
        "root",
        dist.MixtureSameFamily(
            dist.Categorical(np.ones(2) / 2), dist.Normal(np.array([-8.0, 8.0]))
        ),
    )


def update_root(error):
    def step(key, state):
        side, noise = random.normal(key, (2,))
        return {"root": 8 * jnp.sign(side + error) + noise}

    return step


def gapped():
    numpyro.sample("x", dist.LogNormal(0, 1), obs=np.array([1.0, np.nan]))


def update_x(error):
    def step(key, state):
        return {**state, "x_missing": jnp.exp(error + random.normal(key, (1,)))}

    return step


NORMAL_STATES = [{"mu": 0.0, "sig2": 1.0}, {"mu": 2.0, "sig2": 0.3}]
CASES = {
    "mu": (normal_model, update_mu, 0.03, NORMAL_STATES),
    "sig2": (normal_model, update_sig2, 0.5, NORMAL_STATES),
    "beta": (regression, update_beta, 0.03, [{"beta": np.zeros(2)}]),
    "p": (shares, update_p, 0.5, [{"p": np.ones(3) / 3}]),
    "precision": (precision_model, update_precision, 0.03, [{"precision": np.eye(2)}]),
    "z": (mixture, update_z, 0.1, [{"z": np.zeros(10, int)}]),
    "top": (bounded, update_top, 0.5, [{"top": 9.0}]),
    "root": (two_modes, update_root, 0.05, [{"root": 0.0}]),
    "x_missing": (gapped, update_x, 0.02, [{"x_missing": np.ones(1)}]),
}


@pytest.mark.parametrize("site", CASES)
def test_the_right_step_passes_and_a_slightly_wrong_one_is_named(site):
    model, update, error, states = CASES[site]
    options = {"states": states, "num_draws": 20_000 if site == "precision" else None}
    right = check_conditional(0, update(0), model, **options)
    assert right.passed, right
    wrong = check_conditional(0, update(error), model, **options)
    assert (wrong.verdict, wrong.sites) == ("failed", (site,)), wrong
    assert f"'{site}'" in str(wrong)
    assert not wrong


def quick_check(step):
    return check_conditional(0, step, normal_model, states=NORMAL_STATES, num_draws=2000)


@pytest.mark.parametrize(("error", "verdict"), [(0, "passed"), (1e-5, "failed")])
def test_a_step_with_a_density_has_its_ratio_checked_to_rounding(error, verdict):
    step = update_mu(error)
    step.log_density = lambda state: step.law(state).log_prob(state["mu"])
    report = quick_check(step)
    assert report.verdict == verdict
    assert "Metropolis-Hastings ratio" in report.reason


@pytest.mark.parametrize(
    ("site", "value", "verdict", "reason"),
    [
        ("mu", lambda noise, state: state["mu"] + noise, "inconclusive", "no exact draw"),
        ("mu", lambda noise, state: state["mu"], "inconclusive", "changed no site"),
        ("mu", lambda noise, state: state["sig2"], "failed", "same value whatever the key"),
        ("mu", lambda noise, state: jnp.log(noise), "failed", "not finite"),
        ("sig2", lambda noise, state: noise, "failed", "no probability"),
    ],
)
def test_steps_that_are_no_exact_draw_are_explained(site, value, verdict, reason):
    report = quick_check(lambda key, state: {**state, site: value(random.normal(key), state)})
    assert report.verdict == verdict
    assert reason in report.reason


def test_a_derived_step_passes_at_states_found_for_vague_priors():
    def vague(y):
        mu = numpyro.sample("mu", dist.ImproperUniform(dist.constraints.real, (), ()))
        tau = numpyro.sample("tau", dist.Gamma(0.001, 0.001))
        numpyro.sample("y", dist.Normal(mu, tau**-0.5), obs=y)

    data = {"y": np.append(Y, np.nan)}
    step = derive(vague, data).conditional("tau")
    report = check_conditional(0, step, vague, data, num_draws=40_000)
    assert report.passed, report
    assert "ratio is 1" in report.reason


def test_labels_in_a_scan_keep_to_their_support_and_masked_nan_is_not_missing():
    def chain(y):
        def step(previous, _):
            z = numpyro.sample("z", dist.Categorical(jnp.array([[0.7, 0.3], [0.4, 0.6]])[previous]))
            return z, z

        z = scan(step, 0, None, length=3)[1]
        numpyro.sample("y", dist.Normal(z, 1).mask(~np.isnan(y)), obs=y)

    data = {"y": np.array([0.2, np.nan, 1.0])}
    step = derive(chain, data).conditional("z")
    report = check_conditional(0, step, chain, data, states=[{"z": [0, 0, 0]}], num_draws=10_000)
    assert report.passed, report
