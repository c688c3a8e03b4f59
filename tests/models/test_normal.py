import jax
import numpy as np
import pytest
from numpyro.infer.util import log_density
from scipy import stats

import gibbs_jax as gj

Y = np.loadtxt(gj.models.example_path("normal"), skiprows=1)
PRIOR = dict(gj.models.READY["normal"].example)


def test_the_density_is_the_stated_one_with_traced_arguments_too():
    data = {"y": Y, "mu_0": 1.0, "sig2_0": 4.0} | gj.models.variance_prior(n_0=6, s2_0=0.5)
    expected = (
        stats.norm.logpdf(0.3, 1, 2)
        + stats.invgamma.logpdf(0.7, 3, scale=1.5)
        + stats.norm.logpdf(Y, 0.3, 0.7**0.5).sum()
    )
    values = {"mu": 0.3, "sig2": 0.7}
    density = jax.jit(lambda data: log_density(gj.models.normal, (), data, values)[0])
    assert density(data) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"y": []}, "y is empty"),
        ({"y": [[1.0]]}, "shape"),
        ({"y": [1, np.inf]}, "Observation 2 of y is inf"),
        ({"y": [np.nan]}, "Observation 1 of y is missing"),
        ({"sig2_0": 0}, "sig2_0 is 0"),
        ({"nu_0": -1}, "nu_0 is -1"),
        ({"beta_0": np.inf}, "beta_0 is inf"),
        ({"mu_0": np.nan}, "mu_0 is nan"),
        ({"mu_0": Y}, "single number"),
        ({"y": [2.0, 2.0]}, "only one value"),
    ],
)
def test_bad_arguments_are_named(data, message):
    with pytest.raises(ValueError, match=message):
        gj.sample(0, gj.models.normal, {"y": Y} | data)


def test_offset_data_give_the_same_variance():
    fit = gj.sample(0, gj.models.normal, PRIOR | {"y": Y + 1e8, "mu_0": 1e8}, progress=False)
    sig2 = fit.summary()["sig2"]
    assert abs(sig2["mean"] - 0.92613) < 4.5 * sig2["time_series_se"] < 0.05


def test_the_default_prior_scales_with_the_data_even_if_traced():
    def density(y, mu, sig2):
        return log_density(gj.models.normal, (y,), {}, {"mu": mu, "sig2": sig2})[0]

    heights = jax.jit(density)(170 + 10 * Y, 170 + 10 * 0.3, 100 * 0.7)
    jacobian = (len(Y) + 3) * np.log(10)
    assert heights + jacobian == pytest.approx(density(Y, 0.3, 0.7))
    assert gj.models.normal.labels(y=170 + 10 * Y).priors["mu"].startswith("Normal(179.9,")
