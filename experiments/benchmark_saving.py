"""Time saving, loading and running summaries, or measure the memory of a long, wide run.

python experiments/benchmark_saving.py files
python experiments/benchmark_saving.py memory [--running] [--sweeps N]
"""

import argparse
import resource
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import numpyro
import numpyro.distributions as dist

import gibbs_jax as gj

SCALARS = ["mu", "between", "within"]


def model(y):
    mu = numpyro.sample("mu", dist.Normal(0, 10))
    between = numpyro.sample("between", dist.InverseGamma(2, 2))
    within = numpyro.sample("within", dist.InverseGamma(2, 2))
    theta = numpyro.sample("theta", dist.Normal(mu, between**0.5).expand([y.shape[1]]))
    numpyro.sample("y", dist.Normal(theta, within**0.5), obs=y)


def sample(latents, **options):
    rng = np.random.default_rng(0)
    y = rng.normal(1, 2, latents) + rng.normal(size=(2, latents))
    return gj.sample(0, model, {"y": y}, progress=False, **options)


def timed(label, call):
    began = time.perf_counter()
    result = call()
    print(f"{label}: {time.perf_counter() - began:.3f} s", flush=True)
    return result


def files(path):
    small = sample(100, keep=SCALARS)
    wide = np.random.default_rng(0).normal(size=(4, 1000, 10_000))
    for label, fit in {"3 sites": small, "10,000": replace(small, draws={"x": wide})}.items():
        timed(f"save, 4 x 1,000 x {label}", partial(fit.save, path))
        timed(f"load, {path.stat().st_size / 1e6:.2f} MB", partial(gj.load, path))
    timed("numpy.save, with no CRC or flush", partial(np.save, path.with_name("plain"), wide))
    for options in ({"keep": SCALARS}, {"keep": SCALARS, "running": True}, {}):
        fit = sample(10_000, num_warmup=100, **options)
        print(f"sampling 4 x 1,000 x 10,000 with {options}: {fit.seconds.sampling:.2f} s")


def memory(path, running, sweeps):
    options = {"running": True, "checkpoint": path} if running else {}
    fit = sample(100_000, keep=SCALARS, num_samples=sweeps, **options)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # on Linux
    print(f"{fit}: {peak / 1e6:.0f} MB at most")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["files", "memory"])
    parser.add_argument("--running", action="store_true", help="summarise, and write checkpoints")
    parser.add_argument("--sweeps", type=int, default=10_000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.what == "files":
            files(Path(folder) / "fit.npz")
        else:
            memory(Path(folder) / "fit.npz", arguments.running, arguments.sweeps)
