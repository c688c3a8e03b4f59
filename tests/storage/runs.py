"""Models, samplers and comparisons for the tests of saving. It is also a script for children."""

import os
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np

import gibbs_jax as gj
from gibbs_jax.storage.record import flat_state

ROWS = np.arange(12)
DATA = {"x": np.cos(ROWS), "y": (ROWS % 3 > 0).astype(float)}
OPTIONS = {"num_warmup": 50, "num_chains": 2, "thinning": 3, "running": "p", "progress": False}


def logit(x, y, scale=2.0):
    """Its plan is a fitted proposal, whose state caches a log density."""
    import numpyro
    import numpyro.distributions as dist

    slope = numpyro.sample("slope", dist.Normal(0, scale))
    spread = numpyro.sample("spread", dist.LogNormal(0, 0.5))
    logits = numpyro.deterministic("p", slope * x + spread)
    numpyro.sample("y", dist.Bernoulli(logits=logits), obs=y)


def walk(key, state):
    x = 0.8 * state["x"] + state["_width"] * gj.random.normal(key, (3,))
    return {**state, "x": x, "n": state["n"] + 1}


def _tune(key, state):
    return {**walk(key, state), "_width": 0.9 * state["_width"] + 0.1 * abs(state["x"][0])}


# It notes when it last ran, so that a call too many or too few shows.
walk.prepare = lambda state: {"_width": 1.0, **state, "_prepared": state["n"]}
walk.warmup = _tune
walk.report = lambda state: {"width": state["_width"]}
WALKER = gj.Sampler(lambda key: {"x": gj.random.normal(key, (3,)), "n": 0}, walk)


def assert_same_run(first, second):
    assert (first.iterations, first.interrupted) == (second.iterations, second.interrupted)
    for part in (
        lambda fit: fit.draws,
        lambda fit: fit.stats,
        lambda fit: flat_state(fit.last_state) | {"keys": fit.chain_keys},
        lambda fit: {
            (site, name): array
            for site, sums in (fit.running.sums.items() if fit.running else ())
            for name, array in sums._asdict().items()
        },
    ):
        assert list(part(first)) == list(part(second))
        for name, array in part(first).items():
            np.testing.assert_array_equal(array, part(second)[name], str(name), strict=True)


def child(*arguments, **options):
    """Starts this file as a script."""
    root = str(Path(__file__).parents[2])
    env = os.environ | {"PYTHONHASHSEED": "random", "PYTHONPATH": root}
    return subprocess.Popen([sys.executable, __file__, *map(str, arguments)], env=env, **options)


def long_run(**options):
    """A few seconds of sweeps, so that there is time to be killed in."""
    sizes = {"num_warmup": 500_000, "num_samples": 1000, "thinning": 1001}
    return gj.sample(5, logit, DATA, **OPTIONS | sizes | options)


if __name__ == "__main__":
    warnings.simplefilter("ignore", gj.ConvergenceWarning)
    task, path = sys.argv[1:3]
    if task == "extend":
        gj.load(path, model=logit).extend(600, progress=False).save(path)
    elif task == "checkpoint":
        long_run(checkpoint=path, checkpoint_seconds=0)
