import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan

import gibbs_jax as gj

DATA = {"y": np.array([0.3, 1.0])}


def model(y):
    a = numpyro.sample("a", dist.Normal(0, 1))
    b = numpyro.sample("b", dist.Normal(a, 1))
    numpyro.sample("y", dist.Normal(b, 1), obs=y)


def two_draws(widen=1.0, stale=False, rows=2):
    """Draw b with a integrated out, then a given b. `stale` does it in the wrong order."""

    def sampler_for(data):
        def sweep(key, state):
            noise = gj.random.normal(key, (2,))
            variance = 1 / (rows + 1 / 2)
            b = variance * data["y"][:rows].sum() + noise[0] * jnp.sqrt(variance * widen)
            return {"a": (state["b"] if stale else b) / 2 + noise[1] * 0.5**0.5, "b": b}

        return gj.Sampler({"a": 0.0, "b": 0.0}, sweep)

    return sampler_for


def test_a_right_sampler_passes():
    report = gj.check_joint(0, model, DATA, two_draws())
    assert report.passed, report


@pytest.mark.parametrize("fault", [{"widen": 1.15}, {"stale": True}, {"rows": 1}, {"rows": 0}])
def test_wrong_spread_wrong_dependence_and_ignored_data_fail(fault):
    """The last three leave every marginal right."""
    report = gj.check_joint(0, model, DATA, two_draws(**fault))
    assert report.verdict == "failed", report


def test_the_tuned_kernel_is_what_is_tested():
    def sampler_for(data):
        def sweep(key, state):
            return {**state, **two_draws(state["_width"])(data).sweep(key, state)}

        start = {"a": 0.0, "b": 0.0, "_width": 1.0}
        return gj.Sampler(start, sweep, lambda key, state: {**state, "_width": jnp.float64(2)})

    assert gj.check_joint(0, model, DATA, sampler_for, num_replicates=2000).verdict == "failed"


def test_a_sampler_that_never_moves_does_not_pass():
    frozen = gj.Sampler({"a": 0.0, "b": 0.0}, lambda key, state: state)
    report = gj.check_joint(0, model, DATA, lambda data: frozen, num_replicates=100)
    assert report.verdict == "inconclusive"


def test_the_derived_sampler_passes_on_a_model_with_scan():
    def switching(y):
        scale = numpyro.sample("scale", dist.LogNormal(0, 0.5))

        def step(previous, observed):
            z = numpyro.sample("z", dist.Bernoulli(jnp.array([0.2, 0.7])[previous]))
            numpyro.sample("y", dist.Normal(2.0 * z, scale), obs=observed)
            return z, None

        scan(step, 0, y)

    report = gj.check_joint(0, switching, {"y": np.arange(4.0)}, num_replicates=4000)
    assert report.passed, report


def flat(y):
    a = numpyro.sample("a", dist.ImproperUniform(dist.constraints.real, (), ()))
    numpyro.sample("y", dist.Normal(a, 1), obs=y)


def tilted(y):
    numpyro.factor("tilt", -jnp.abs(numpyro.sample("a", dist.Normal(0, 1))))


def transformed(y):
    numpyro.sample("y", dist.Normal(numpyro.sample("a", dist.Normal(0, 1)), 1), obs=jnp.log(y))


def empirical(y):
    numpyro.sample("y", dist.Normal(numpyro.sample("a", dist.Normal(y.mean(), 1)), 1), obs=y)


def vague(y):
    numpyro.sample("y", dist.Normal(0, numpyro.sample("a", dist.LogNormal(0, 1000))), obs=y)


@pytest.mark.parametrize(
    ("unfit", "reason"),
    [
        (flat, "'a' has an improper prior"),
        (tilted, "'tilt' is a factor"),
        (transformed, "none of the model's arguments"),
        (empirical, "set a prior"),
        (vague, "narrower priors"),
    ],
)
def test_a_model_that_cannot_be_simulated_is_inconclusive(unfit, reason):
    frozen = gj.Sampler({"a": 1.0}, lambda key, state: state)
    report = gj.check_joint(0, unfit, DATA, lambda data: frozen, num_replicates=100)
    assert report.verdict == "inconclusive"
    assert reason in report.reason
