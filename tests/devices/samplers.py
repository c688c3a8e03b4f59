"""Small samplers that the tests of layouts share with their subprocesses."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.tree_util import Partial

import gibbs_jax as gj
from gibbs_jax.steps.slice import slice_update

Y = np.array([1.2, 1.4, -0.5, 0.3, 0.9, 2.3, 1.0, 0.1, 1.3, 1.9])


def _sweep(y, key, state):
    """Noise that can be made ahead, a rejection loop, and a loop that depends on the state."""
    first, second = gj.random.split(key)
    sig2 = gj.steps.normal_variance(first, y, state["mu"], 1.0, 1.0)
    mu = slice_update(second, lambda mu: -jnp.sum((y - mu) ** 2) / (2 * sig2), state["mu"], 5.0)
    return {"mu": mu, "sig2": sig2, "count": state["count"] + 1}


def _start(key):
    return {"mu": gj.random.normal(key), "sig2": 1.0, "count": 0}


def _values(state):
    return {"mu": state["mu"], "sd": jnp.sqrt(state["sig2"]), "count": state["count"]}


def by_hand(y=Y):
    return gj.Sampler(_start, Partial(_sweep, y), values=_values)


def breaking(where, when):
    """Chain `where` of seed 0 turns NaN at iteration `when`. Its start tells it from the others."""
    start = gj.run(0, lambda key, x: x, gj.random.normal, 1, num_chains=where + 1)[1][where]

    def sweep(start, key, state):
        is_due = jnp.isclose(state["start"], start) & (state["count"] == when - 1)
        return {**state, "x": jnp.where(is_due, jnp.nan, 0.0), "count": state["count"] + 1}

    def init(key):
        return {"start": gj.random.normal(key), "x": 0.0, "count": 0}

    return gj.Sampler(init, Partial(sweep, np.asarray(start)))


def model(y):
    mu = numpyro.sample("mu", dist.Normal(0, 1))
    sig2 = numpyro.sample("sig2", dist.InverseGamma(1, 1))
    numpyro.sample("y", dist.Normal(mu, jnp.sqrt(sig2)), obs=y)


def assert_same(first, second):
    """Two dicts of draws differ by no more than rounding, which a wide slice window magnifies."""
    assert first.keys() == second.keys()
    for name in first:
        assert first[name].shape == second[name].shape, name
        np.testing.assert_allclose(first[name], second[name], rtol=0, atol=1e-6, err_msg=name)
