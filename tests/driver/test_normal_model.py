"""The worked example, by hand, against its posterior by quadrature."""

import jax
import numpy as np
import pytest
from monte_carlo import assert_mean, assert_moments

import gibbs_jax as gj
from experiments.normal_by_hand import Prior, Y, normal_sampler

LEVELS = np.array([0.025, 0.25, 0.5, 0.75, 0.975])
EXACT = {
    "mu": (0.90775, 0.29062, [0.3103, 0.7262, 0.9145, 1.0971, 1.4657]),
    "sig2": (0.92613, 0.49283, [0.3807, 0.6090, 0.8066, 1.0993, 2.1804]),
}


def assert_exact(draws):
    for site, (mean, sd, quantiles) in EXACT.items():
        assert_moments(draws[site], mean, sd, known_to=1e-5, label=site)
        below = np.asarray(draws[site])[..., None] < np.array(quantiles)
        assert_mean(below, LEVELS, known_to=1e-4, label=f"quantiles of {site}")
    # E[(mu - ybar)**2 / sig2] ties the two sites together: given mu, E[1 / sig2] is shape / rate.
    mu, sig2 = draws["mu"], draws["sig2"]
    rate = 1 + (len(Y) * (mu - Y.mean()) ** 2 + np.sum((Y - Y.mean()) ** 2)) / 2
    assert_mean(rate / sig2, 1 + len(Y) / 2, label="dependence")


@pytest.fixture(scope="module")
def fit():
    with jax.enable_x64(False):
        fit = gj.sample(0, normal_sampler(Y, Prior()), num_samples=100_000, progress=False)
        assert not jax.config.jax_enable_x64
    return fit


@pytest.mark.filterwarnings("error")
def test_through_sample(fit):
    assert all(type(x) is np.ndarray and x.dtype == np.float64 for x in fit.draws.values())
    assert_exact(fit.draws)


def test_the_check_fails_for_draws_that_have_lost_their_dependence(fit):
    with pytest.raises(AssertionError, match="dependence"):
        assert_exact({"mu": fit.draws["mu"], "sig2": fit.draws["sig2"][::-1]})


def test_through_run_under_jit():
    def draws(key, sampler):
        return gj.run(key, sampler.sweep, sampler.init, 20_000, num_warmup=100)[0]

    assert_exact(jax.jit(draws)(jax.random.key(0), normal_sampler(Y, Prior())))


def test_data_offset_by_1e8_give_the_same_variance(fit):
    sampler = normal_sampler(Y + 1e8, Prior(mu_0=1e8))
    with jax.enable_x64(False):
        draws = gj.sample(0, sampler, progress=False).draws
    np.testing.assert_allclose(draws["sig2"], fit.draws["sig2"][:, :1000], rtol=1e-6)


def test_summary_and_plot(fit):
    assert fit.summary()["mu"]["mean"] == pytest.approx(fit.draws["mu"].mean())
    assert "1001:101000" in str(fit.summary()).replace(",", "")
    assert len(fit.plot(sites=["mu"]).axes) == 2
    assert repr(fit) == "Fit(4 chains of 100000 draws: mu, sig2)"


@pytest.mark.parametrize(
    ("y", "prior", "message"),
    [
        ([], Prior(), "y is empty"),
        ([1.0, np.nan], Prior(), r"y\[1\] is nan, but data must be finite"),
        ([1.0, np.inf], Prior(), r"y\[1\] is inf, but data must be finite"),
        (Y, Prior(sig2_0=0.0), "prior_variance is 0.0, but it must be positive"),
        (Y, Prior(sig2_0=np.array(-1.0)), "prior_variance is -1.0, but it must be positive"),
    ],
)
def test_bad_data_and_priors_are_named(y, prior, message):
    with pytest.raises(ValueError, match=message):
        gj.sample(0, normal_sampler(np.array(y), prior), progress=False)
