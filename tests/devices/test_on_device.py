"""What only a real GPU can show. `experiments/gpu.py` runs these; without a GPU they are skipped.

With GIBBS_JAX_TEST_PLATFORM=cpu, the CPU stands in for it. This file needs no conftest.
"""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from devices.samplers import Y, assert_same, by_hand, model
from jax.tree_util import Partial
from monte_carlo import assert_mean, mean_and_error

import gibbs_jax as gj
from gibbs_jax.driver import compiler, layout

pytestmark = pytest.mark.filterwarnings("ignore::gibbs_jax.ConvergenceWarning")
PLATFORM = os.environ.get("GIBBS_JAX_TEST_PLATFORM", "gpu")
CHAINS = 4096 if PLATFORM == "gpu" else 128


@pytest.fixture
def on_device(monkeypatch):
    """`sample` with its default devices, which must be accelerators."""
    if PLATFORM != "cpu" and jax.default_backend() != PLATFORM:
        pytest.skip("there is no GPU")

    def sample(*arguments, **options):
        with monkeypatch.context() as patch:
            if PLATFORM == "cpu":
                patch.setattr(compiler, "platform_of", lambda _: "gpu")
            return gj.sample(*arguments, progress=False, **options)

    return sample


def on_cpu(*arguments, **options):
    return gj.sample(*arguments, devices=jax.devices("cpu")[0], progress=False, **options)


def test_chains_make_the_draws_that_they_make_on_the_cpu(on_device):
    options = {"num_samples": 50, "num_warmup": 10}
    draws = on_device(0, by_hand(), num_chains=CHAINS, **options).draws
    few = on_cpu(0, by_hand(), num_chains=5, **options).draws
    assert_same({name: values[:5] for name, values in draws.items()}, few)


def test_float32_has_the_posterior_of_float64_on_the_cpu(on_device):
    def moments(fit):
        mu, log_sig2 = fit.draws["mu"], np.log(fit.draws["sig2"])
        return np.stack([mu, log_sig2, mu**2, log_sig2**2, mu * log_sig2], axis=-1)

    narrow = on_device(0, model, {"y": Y}, num_chains=CHAINS, num_samples=200, dtype=np.float32)
    expected, error = mean_and_error(moments(on_cpu(1, model, {"y": Y}, num_samples=100_000)))
    assert_mean(moments(narrow), expected, known_to=error)


def test_float32_products_keep_all_their_bits(on_device):
    """TF32 would round the matrix to the identity."""
    matrix = np.eye(64) * (1 + 2**-13)

    def sweep(matrix, key, state):
        noise = gj.random.normal(key, (64,)) + state["x"] / 2
        return {"x": matrix @ noise, "noise": noise}

    sampler = gj.Sampler({"x": np.zeros(64), "noise": np.zeros(64)}, Partial(sweep, matrix))
    draws = on_device(0, sampler, num_chains=CHAINS, num_samples=2, dtype=np.float32).draws
    np.testing.assert_allclose(draws["x"], draws["noise"] @ matrix, rtol=1e-6)


def test_chains_that_need_more_than_all_the_memory_run_in_groups(on_device, monkeypatch):
    limit = layout.memory_limit(jax.local_devices())
    assert limit or PLATFORM == "cpu"
    # A small share of the memory, so that the benchmark's processes keep theirs.
    monkeypatch.setattr(compiler, "memory_limit", lambda _: 2**26)

    def sweep(key, x):
        return jnp.cumsum(jnp.sin(x * jnp.arange(2**17)))[-7:].mean() + gj.random.normal(key)

    sampler, options = gj.Sampler(gj.random.normal, sweep), {"num_samples": 1, "num_warmup": 0}
    draws = on_device(0, sampler, num_chains=100, **options).draws["state"]
    np.testing.assert_allclose(draws[:4], on_cpu(0, sampler, **options).draws["state"], atol=1e-6)
