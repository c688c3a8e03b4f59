"""CPU seconds that `derive` takes as models grow in rows and in sites, and the cost of a sweep.

    python experiments/benchmark_derive.py [--cases FOLDER] [--quick]

Each subfolder of FOLDER holds a `model.py` and a `data.json`.
"""

import argparse
import json
import runpy
import time
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import plate, sample

import gibbs_jax as gj


def regression(rows, rng):
    def model(x, y):
        slopes = sample("slopes", dist.Normal(0, 10).expand([10]))
        sd = sample("sd", dist.HalfCauchy(1))
        sample("y", dist.Normal(sample("intercept", dist.Normal(0, 10)) + x @ slopes, sd), obs=y)

    return model, {"x": rng.normal(size=(rows, 10)), "y": rng.normal(size=rows)}


def grouped(rows, rng):
    def model(group, x, y):
        between, within = (sample(name, dist.Gamma(1, 1)) for name in ("between", "within"))
        mean, slope = (sample(name, dist.Normal(0, 10)) for name in ("mean", "slope"))
        with plate("groups", rows // 20):
            effects = sample("effects", dist.Normal(mean, between**-0.5))
        sample("y", dist.Normal(effects[group] + slope * x, within**-0.5), obs=y)

    x, y = rng.normal(size=(2, rows))
    return model, {"group": rng.integers(rows // 20, size=rows), "x": x, "y": y}


def labels(rows, rng):
    def model(y):
        weights = sample("weights", dist.Dirichlet(jnp.ones(3)))
        means = sample("means", dist.Normal(0, 10).expand([3]))
        precisions = sample("precisions", dist.Gamma(1, 1).expand([3]))
        with plate("rows", rows):
            z = sample("z", dist.Categorical(weights))
            sample("y", dist.Normal(means[z], precisions[z] ** -0.5), obs=y)

    return model, {"y": rng.normal(size=rows)}


def chain(sites, rng):
    def model(y):
        precision, level = sample("precision", dist.Gamma(1, 1)), 0.0
        for t in range(sites):
            level = sample(f"level{t}", dist.Normal(level, precision**-0.5))
            sample(f"y{t}", dist.Normal(level, 1), obs=y[t])

    return model, {"y": rng.normal(size=sites)}


def star(sites, rng):
    def model(y):
        rate = sample("rate", dist.Gamma(1, 1))
        for k in range(sites):
            sample(f"y{k}", dist.Poisson(sample(f"rate{k}", dist.Gamma(2, rate))), obs=y[k])

    return model, {"y": rng.poisson(3, size=(sites, 5))}


def hierarchy(sites, rng):
    def model(y):
        mean, between = sample("mean", dist.Normal(0, 10)), sample("between", dist.HalfNormal(1))
        for k in range(sites // 2):
            effect = sample(f"effect{k}", dist.Normal(mean, between))
            variance = sample(f"variance{k}", dist.InverseGamma(2, 2))
            sample(f"y{k}", dist.Normal(effect, jnp.sqrt(variance)), obs=y[k])

    return model, {"y": rng.normal(size=(sites // 2, 8))}


def one_sum(sites, rng):
    def model(x, y):
        mean = sum(sample(f"slope{k}", dist.Normal()) * x[k] for k in range(sites))
        sample("y", dist.Normal(mean, sample("sd", dist.HalfNormal(1))), obs=y)

    return model, {"x": rng.normal(size=(sites, 500)), "y": rng.normal(size=500)}


def seconds(model, data):
    start = time.process_time()
    gj.derive(model, data)
    return time.process_time() - start


def microseconds_a_sweep(model, data, textbook):
    """From a run of about a quarter of a second, whose length a shorter run sets."""
    sampler = gj.derive(model, data, textbook=textbook)
    keep, sweeps = sampler.latent_sites[:1], 20
    for _ in range(3):
        with warnings.catch_warnings(action="ignore"):
            options = {"num_warmup": 0, "num_chains": 1, "keep": keep, "progress": False}
            each = gj.sample(0, sampler, num_samples=sweeps, **options).seconds.sampling / sweeps
        sweeps = max(20, int(0.25 / each))
    return 1e6 * each


def case(folder):
    def as_array(value):
        if not isinstance(value, list):
            return value
        array = np.array(value)
        return array.astype(float) if array.dtype == object else array

    data = json.loads((folder / "data.json").read_text())
    model = runpy.run_path(str(folder / "model.py"))["model"]
    return model, {name: as_array(value) for name, value in data.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", type=Path, help="a folder of models to time as well")
    parser.add_argument("--quick", action="store_true", help="leave out the largest sizes")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    rng = np.random.default_rng(0)
    seconds(*regression(100, rng))  # Imports are not counted.
    for folder in sorted(options.cases.iterdir()) if options.cases else ():
        print(f"{folder.name:20}{seconds(*case(folder)):6.2f}", flush=True)
    for unit, sizes, makers in (
        ("rows", [10_000, 100_000, 1_000_000], [regression, grouped, labels]),
        ("sites", [50, 100, 200], [chain, star, hierarchy, one_sum]),
    ):
        sizes = sizes[:-1] if options.quick else sizes
        print(f"\n{unit:12}" + "".join(f"{size:>10}" for size in sizes))
        for make in makers:
            times = "".join(f"{seconds(*make(size, rng)):10.2f}" for size in sizes)
            print(f"{make.__name__:12}{times}", flush=True)
    sizes = [1000, 10_000, 100_000] + [1_000_000] * (not options.quick)
    print("\nus a sweep  " + "".join(f"{size:>10}" for size in sizes))
    for make, textbook in ((regression, False), (grouped, False), (labels, True)):
        costs = (microseconds_a_sweep(*make(size, rng), textbook) for size in sizes)
        print(f"{make.__name__:12}" + "".join(f"{cost:10.2f}" for cost in costs), flush=True)


if __name__ == "__main__":
    main()
