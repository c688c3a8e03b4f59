"""The damped Gaussian draw of float32 keeps the posterior, and survives a singular design."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from monte_carlo import assert_mean, assert_moments
from numpyro import sample
from numpyro.infer.util import log_density

import gibbs_jax as gj
from gibbs_jax.rules import gaussian

pytestmark = pytest.mark.x64

Y = np.random.default_rng(0).normal(size=40)


def grouped(y):
    mu, effect = sample("mu", dist.Normal()), sample("x", dist.Normal().expand([20]))
    sample("y", dist.Normal(mu + effect[np.arange(40) % 20], 1), obs=y)


def walk(y):
    mu, level = sample("mu", dist.Normal()), sample("x", dist.GaussianRandomWalk(1.0, 20))
    sample("y", dist.Normal(0.1 * mu + level[np.arange(40) % 20], 1), obs=y)


@pytest.mark.slow
@pytest.mark.parametrize(("model", "structure"), [(grouped, "sparse"), (walk, "banded")])
def test_heavy_damping_leaves_the_posterior_as_it_is(model, structure, monkeypatch):
    def height(v):
        return log_density(model, (Y,), {}, {"mu": v[0], "x": v[1:]})[0]

    slope, curvature = jax.jit(lambda v: (jax.grad(height)(v), jax.hessian(height)(v)))(
        np.zeros(21)
    )
    covariance = np.linalg.inv(-curvature)
    mean = covariance @ slope

    monkeypatch.setattr(gaussian, "FLOAT32_RIDGE", 0.3)
    with jax.enable_x64(False):
        sampler = gj.derive(model, {"y": Y}, textbook=True)
        assert sampler.plan.methods("x") == [f"Gaussian block, {structure}"]
        draws, _ = gj.run(0, sampler.sweep, sampler.init, 5000, num_warmup=100, keep=sampler.values)
    v = np.concatenate([np.asarray(draws["mu"])[..., None], draws["x"]], axis=-1)
    assert np.corrcoef(v[0, 1:, 1], v[0, :-1, 1])[0, 1] > 0.2
    assert_moments(v, mean, np.sqrt(np.diag(covariance)))
    assert_mean((v - mean)[..., 1:] * (v - mean)[..., :-1], np.diag(covariance, 1))


def test_crossed_effects_with_little_noise_give_no_nan_in_float32():
    i, j = np.arange(30) % 7, np.arange(30) % 3

    def crossed(y, sd):
        a, b = (sample(name, dist.Normal(0, 10).expand([n])) for name, n in [("a", 7), ("b", 3)])
        sample("y", dist.Normal(sample("mu", dist.Normal(0, 10)) + a[i] + b[j], sd), obs=y)

    def fitted(y, sd):
        # With a known sd, the precision would be diagonalised once and need no damping.
        own = gj.derive(crossed, {"y": y, "sd": sd})
        assert own.plan.methods("mu") == ["Gaussian block"]
        draws, _ = gj.run(0, own.sweep, own.init, 20, num_warmup=20, keep=own.values)
        return draws["mu"][..., None] + draws["a"][..., i] + draws["b"][..., j]

    y = Y[i] + Y[10 + j]
    with jax.enable_x64(False):
        assert np.abs(jax.jit(fitted)(jnp.asarray(y), 1e-4) - y).max() < 5e-4
