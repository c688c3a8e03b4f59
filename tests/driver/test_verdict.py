"""`sample`, `sample_batch` and `Kernel` pass the same verdict on the same chains."""

import warnings

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import gibbs_jax as gj


def normal(y):
    numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal()), 1), obs=y)


def doubting(y):
    """An exact step for `normal`, which has its doubts where `y` is positive."""

    def step(key, state):
        return state | {"mu": y / 2 + gj.random.normal(key) * 0.5**0.5}

    step.prepare = lambda state: {"_unsure": y > 0} | state
    step.report = lambda state: {"unsure": gj.Doubt(state["_unsure"], "The search was cut short.")}
    return {"mu": step}


def test_a_steps_doubt_reaches_sample():
    def run(y):
        return gj.sample(0, gj.derive(normal, {"y": y}, steps=doubting(y)), progress=False)

    with pytest.warns(gj.ConvergenceWarning, match=r"^The search was cut short\.$"):
        assert run(1.0).stats["unsure"].tolist() == [True] * 4
    with warnings.catch_warnings(action="error"):
        run(-1.0)


def test_a_steps_doubt_reaches_a_batch():
    options = {"steps": lambda data: doubting(data["y"]), "progress": False}
    with pytest.warns(gj.ConvergenceWarning):
        batch = gj.sample_batch(0, normal, over={"y": np.array([-1.0, 1.0])}, **options)
    assert batch.converged.tolist() == [True, False]
