import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import gamma, norm
from jax.tree_util import Partial
from monte_carlo import assert_mean, assert_moments

import gibbs_jax as gj
from gibbs_jax.steps import metropolis_hastings, normal_mean, normal_variance

KEY = jax.random.key(0)
Y = np.array([1.2, 1.4, -0.5, 0.3, 0.9, 2.3, 1.0, 0.1, 1.3, 1.9])


def run(step, init, count=40_000):
    draws, last = gj.run(KEY, step, init, count, num_warmup=100, num_chains=1)
    return draws, step.report(last)


def log_inverse_gamma(x, shape, rate):
    return gamma.logpdf(1 / x, shape, scale=1 / rate) - 2 * jnp.log(x)


def test_the_full_conditional_as_a_proposal_is_always_accepted():
    def log_joint(state):
        mu, sig2 = state["mu"], state["sig2"]
        likelihood = norm.logpdf(Y, mu, sig2**0.5).sum()
        return norm.logpdf(mu) + log_inverse_gamma(sig2, 1, 1) + likelihood

    def log_mu(mu, state):
        variance = 1 / (len(Y) / state["sig2"] + 1)
        return norm.logpdf(mu, variance * Y.sum() / state["sig2"], variance**0.5)

    def log_sig2(sig2, state):
        return log_inverse_gamma(sig2, 1 + len(Y) / 2, 1 + jnp.sum((Y - state["mu"]) ** 2) / 2)

    sweep = gj.compose(
        metropolis_hastings(
            "sig2", log_joint, lambda key, s: normal_variance(key, Y, s["mu"], 1, 1), log_sig2
        ),
        metropolis_hastings(
            "mu", log_joint, lambda key, s: normal_mean(key, Y, s["sig2"], 0, 1), log_mu
        ),
    )
    draws, report = run(sweep, {"mu": 0.0, "sig2": 1.0})
    assert report == {"mu: acceptance rate": 1, "sig2: acceptance rate": 1}
    assert_moments(draws["mu"], 0.90775, 0.29062)


def test_an_asymmetric_proposal_for_two_sites():
    def log_density(state):
        # NaN for negative a. a ~ Gamma(3, 1) and b ~ Normal(a, 1).
        return 2 * jnp.log(state["a"]) - state["a"] - (state["b"] - state["a"]) ** 2 / 2

    def propose(key, state):
        noise = gj.random.normal(key, (2,))
        return {"a": state["a"] / 2 + 2 * noise[0], "b": state["b"] + noise[1]}

    def log_proposal(value, state):
        return norm.logpdf(value["a"], state["a"] / 2, 2)

    step = metropolis_hastings(["a", "b"], log_density, propose, log_proposal)
    draws, report = run(step, {"a": -0.1, "b": 0.0}, 400_000)
    assert_moments(draws["a"], 3, 3**0.5)
    assert_mean((draws["a"] - 3) * (draws["b"] - 3), 3)
    # The rate leaves out warm-up: it is that of the moves in the draws, and of the first draw.
    moves = np.count_nonzero(np.diff(draws["a"]))
    assert round(report["a, b: acceptance rate"].item() * 400_000) - moves in (0, 1)


def test_a_symmetric_proposal_with_data_as_leaves():
    def log_density(centre, state):
        return -((state["x"] - centre) ** 2) / 2

    def propose(key, state):
        return state["x"] + 2 * gj.random.normal(key)

    step = metropolis_hastings("x", Partial(log_density, 5.0), propose)
    assert jax.tree.leaves(step) == [5.0]
    assert set(jax.eval_shape(step, KEY, {"x": 0.0})) == {"x"}
    assert_moments(run(step, {"x": 0.0})[0]["x"], 5, 1)


@pytest.mark.parametrize(
    ("sites", "state", "proposal", "message"),
    [
        ("x", {"x": 0}, 0.5, "0.0, not 0"),
        ("x", {"x": 0.0}, np.zeros(2), "proposal's shape"),
        ("x", {"x": np.zeros(2)}, np.zeros(2), "Sum its terms"),
        ("x", {"x": 0.0}, {"x": 0.5}, "not a dict"),
        (["x"], {"x": 0.0}, 0.5, "dict of exactly these sites"),
        ("x", 0.0, 0.5, "needs a dict"),
    ],
)
def test_bad_input_is_explained(sites, state, proposal, message):
    step = metropolis_hastings(sites, lambda state: state["x"], lambda key, state: proposal)
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(step, KEY, state)
