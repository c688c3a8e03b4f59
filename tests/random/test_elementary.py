import numpy as np
import pytest
from scipy import special, stats

from gibbs_jax import random
from gibbs_jax.random._elementary import to_normal, to_uniform, upper_quantile
from tests.random.goodness_of_fit import DRAWS, KEY, assert_density, assert_uniform, draw_rows


def test_uniform_exponential_and_normal(dtype):
    assert_uniform((np.asarray(random.uniform(KEY, (DRAWS,), minval=2, maxval=6)) - 2) / 4)
    assert_uniform(stats.expon.cdf(random.exponential(KEY, (DRAWS,))))
    assert_uniform(stats.norm.cdf(random.normal(KEY, (25 * DRAWS,))))


def test_extreme_bits_stay_inside_the_support(dtype):
    high, low = np.array([[0, 0], [2**31, 0], [2**32 - 1, 2**32 - 1]], np.uint32).T
    u, z = np.asarray(to_uniform((high, low), dtype)), to_normal((high, low), dtype)
    assert np.all((u > 0) & (u < 1))
    np.testing.assert_allclose(z[:2], special.ndtri(2.0**-65) * np.array([1, -1]), rtol=1e-6)


def test_quantile_is_right_to_rounding(dtype):
    tails = np.geomspace(np.finfo(dtype).tiny, 0.5, 5000)
    p = np.concatenate([tails, np.linspace(0.001, 0.999, 5000)]).astype(dtype)
    exact = -special.ndtri(p.astype(float))
    np.testing.assert_allclose(upper_quantile(p), exact, rtol=8 * np.finfo(dtype).eps)


def test_wald(dtype):
    means = [1e-6, 0.01, 1, 30, 1e8, 1e30, np.inf]
    for x, (mean,) in zip(*draw_rows(random.wald, means, dtype), strict=True):
        assert_density(
            np.log(x), lambda t, m=mean: -(t + (np.exp(t) / m - 1) ** 2 / np.exp(t)) / 2, label=mean
        )


@pytest.mark.parametrize(
    "wrong",
    [
        lambda z: z * 1.04,
        lambda z: z + 0.05,
        lambda z: z[np.abs(z) < 2.9],
        lambda z: np.sqrt(0.99) * z + 0.1 * np.roll(z, 1),
    ],
    ids=["spread", "location", "tails", "dependence"],
)
def test_the_density_check_rejects_wrong_samplers(wrong):
    z = np.random.default_rng(0).normal(size=DRAWS)
    assert_density(z, lambda x: -x * x / 2)
    with pytest.raises(AssertionError):
        assert_density(wrong(z), lambda x: -x * x / 2)
