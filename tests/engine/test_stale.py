"""An array that JAX has seen in float32 still reaches `sample` in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import gibbs_jax as gj

pytestmark = pytest.mark.x64(False)

QUIET = {"num_warmup": 0, "progress": False}


@pytest.mark.parametrize("holder", ["jit", "derive", "run"])
@pytest.mark.parametrize("by_hand", [False, True])
def test_an_earlier_float32_trace_rounds_no_data(holder, by_hand):
    y = 1e8 + np.array([0.1, 0.5, 0.9, 1.3])  # float32 makes all of these 1e8.

    def model():
        mu = numpyro.sample("mu", dist.Normal(0, 1e4))
        numpyro.sample("y", dist.Normal(1e8 + mu - y, 1), obs=0.0)

    def step(key, state):
        return {"mu": jnp.mean(jnp.subtract(y, 1e8)) + gj.random.normal(key) / 2}

    with jax.enable_x64(False):
        held = {
            "jit": lambda: jax.jit(lambda x: x * y),
            "derive": lambda: gj.derive(model),
            "run": lambda: gj.run(0, step, {"mu": 0.0}, 1),
        }[holder]()
        if holder == "jit":
            held(1.0)
        fit = gj.sample(0, gj.Sampler({"mu": 0.0}, step) if by_hand else model, **QUIET)
    assert abs(fit.draws["mu"].mean() - 0.7) < 4.5 * 0.5 / np.sqrt(4000)


def model_of(values):
    def model():
        mu = numpyro.sample("mu", dist.Normal(0, 1e4))
        numpyro.sample("y", dist.Normal(mu, 1), obs=jnp.subtract(values, 10**8) - 9e8 * 10)

    return model


def test_large_integers_do_not_stay_wrapped():
    y = 10**8 + 9 * 10**9 + np.array([1, 2, 3, 4])
    with jax.enable_x64(False):
        held = jax.jit(lambda x: x * y)
        held(1)
    mu = gj.sample(0, model_of(y), **QUIET).draws["mu"]
    assert abs(mu.mean() - 2.5) < 4.5 * 0.5 / np.sqrt(4000)


def test_a_copy_that_something_still_holds_is_not_used():
    y = 9.1e9 + np.array([0.1, 0.5, 0.9, 1.3])
    with jax.enable_x64(False):
        held = jax.make_jaxpr(lambda x: x * y)(1.0)
    mu = gj.sample(0, model_of(y), **QUIET).draws["mu"]
    assert abs(mu.mean() - 0.7) < 4.5 * 0.5 / np.sqrt(4000)
    assert held.consts[0].dtype == np.float32


def test_a_later_float32_trace_gets_no_wide_copy():
    y = np.array([0.1, 0.5, 0.9, 1.3])

    def model():
        mu = numpyro.sample("mu", dist.Normal())
        mean = jax.lax.fori_loop(0, 2, lambda _, x: x + y, mu * jnp.ones(4))
        numpyro.sample("y", dist.Normal(mean, 1), obs=0.0)

    with jax.enable_x64(True):
        sampler = gj.derive(model)
    with jax.enable_x64(False):
        assert jax.make_jaxpr(lambda x: x * y)(1.0).consts[0].dtype == np.float32
    assert sampler.plan


def test_a_models_own_cast_to_float32_is_no_fault():
    y = np.array([0.1, 0.5, 0.9, 1.3])

    def model():
        mu = numpyro.sample("mu", dist.Normal(0, 1e4))
        numpyro.sample("y", dist.Normal(mu + y, 1), obs=y.astype(np.float32))

    assert gj.derive(model).plan.methods("mu") == ["conjugate normal"]
