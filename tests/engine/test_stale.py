"""An array that JAX has seen in float32 still reaches `sample` in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import gibbs_jax as gj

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
