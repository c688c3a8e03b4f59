"""Effective samples per second over a batch of data sets, against NumPyro's NUTS mapped over them.

Run `python experiments/benchmark_batch.py`. Both sides run four chains of 1,000 warm-up and 1,000
kept draws in float64, on one core where the system can pin a process. The rate is the sum over
data sets of the least bulk ESS, for each second of a warm call. Ours includes deriving and the
summaries; NUTS's is its compiled loop alone. Under `vmap` NUTS waits for its longest trajectory,
so it is timed on groups of several sizes, from the first data sets, and the best rate counts.
"""

import os

if hasattr(os, "sched_setaffinity") and __name__ == "__main__":  # XLA counts its cores at import.
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])

import argparse
import time

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import psutil
from numpyro.infer import NUTS
from numpyro.infer.util import constrain_fn
from workloads import WORKLOADS

import gibbs_jax as gj

CHAINS, WARMUP, DRAWS = 4, 1000, 1000


def normal(rng, count):
    model, _, sites = WORKLOADS["normal"](rng)
    return model, {}, {"y": rng.normal(rng.normal(size=(count, 1)), 1, (count, 10))}, sites


def logistic(rng, count):
    model, _, sites = WORKLOADS["logit"](rng)
    X, beta = rng.normal(size=(count, 200, 5)), rng.normal(0, 0.7, (count, 5, 1))
    X[..., 0] = 1
    y = (rng.logistic(size=(count, 200)) < (X @ beta)[..., 0]).astype(int)
    return model, {}, {"X": X, "y": y}, sites


def schools(rng, count):
    def model(sigma, y):
        mu = numpyro.sample("mu", dist.Normal(0, 5))
        tau = numpyro.sample("tau", dist.HalfCauchy(5))
        with numpyro.plate("school", 8):
            theta = numpyro.deterministic("theta", mu + tau * numpyro.sample("z", dist.Normal()))
            numpyro.sample("y", dist.Normal(theta, sigma), obs=y)

    sigma = rng.uniform(9, 18, 8)
    theta = rng.normal(4, rng.uniform(0, 10, (count, 1)), (count, 8))
    return model, {"sigma": sigma}, {"y": rng.normal(theta, sigma)}, ["mu", "tau", "theta"]


PROBLEMS = {"normal": (normal, 10_000), "logistic": (logistic, 1000), "schools": (schools, 1000)}


def least_ess(by_site):
    """The sum over members of the least ESS, from arrays shaped (member, ...)."""
    return np.min([x.reshape(len(x), -1).min(axis=1) for x in by_site], axis=0).sum()


def time_ours(model, data, over, sites):
    seconds = []
    for _ in range(2):
        began = time.perf_counter()
        batch = gj.sample_batch(
            0, model, data, over=over, keep=sites, num_warmup=WARMUP, draws=True, progress=False
        )
        seconds.append(time.perf_counter() - began)
        statistics, converged = batch.statistics, batch.converged.mean()
        del batch
    return statistics, converged, *seconds


def time_nuts(model, data, over, sites, group, members):
    """Draws shaped (chain, draw, member, ...) for the first `members`, and the seconds taken."""

    def one_chain(key, own):
        kernel, arguments = NUTS(model), data | own
        state = kernel.init(key, WARMUP, model_kwargs=arguments)

        def iterate(state, _):
            state = kernel.sample(state, (), arguments)
            values = constrain_fn(model, (), arguments, state.z, return_deterministic=True)
            return state, {site: values[site] for site in sites}

        draws = jax.lax.scan(iterate, state, length=WARMUP + DRAWS)[1]
        return {site: x[WARMUP:] for site, x in draws.items()}

    def mapped(keys, arrays):
        def one_member(pair):
            if group == 1:  # Nothing is vectorised, so nothing waits.
                return jax.lax.map(lambda key: one_chain(key, pair[1]), pair[0])
            return jax.vmap(one_chain, (0, None))(*pair)

        return jax.lax.map(one_member, (keys, arrays), batch_size=group if group > 1 else None)

    with jax.enable_x64(True), numpyro.validation_enabled(False):
        keys = jax.random.split(jax.random.key(0), (members, CHAINS))
        arguments = keys, {name: x[:members] for name, x in over.items()}
        compiled = jax.jit(mapped).lower(*arguments).compile()
        began = time.perf_counter()
        draws = jax.device_get(compiled(*arguments))
        seconds = time.perf_counter() - began
    return {site: np.moveaxis(x, 0, 2) for site, x in draws.items()}, seconds


def compare(name, count, groups):
    """The peak memory is ours alone only for the first problem of a run."""
    model, data, over, sites = PROBLEMS[name][0](np.random.default_rng(0), count)
    ours, converged, cold, warm = time_ours(model, data, over, sites)
    rate = least_ess(x["ess_bulk"] for x in ours.values()) / warm
    resident = psutil.Process().memory_full_info().rss
    print(f"{name}: {count:,} data sets, {converged:.1%} converged")
    print(f"  gibbs_jax {rate:14,.0f} ESS/s in {warm:.1f} s ({cold:.1f} s with compilation)")
    print(f"  peak memory so far {peak_bytes(resident) / 1e9:.2f} GB", flush=True)
    best = 0.0
    for group in groups:
        members = min(count, max(group, 32))
        draws, seconds = time_nuts(model, data, over, sites, min(group, members), members)
        ess = {site: gj.diagnostics.ess_bulk(x) for site, x in draws.items()}
        z = []
        for site, x in draws.items():
            own = {k: v[:members] for k, v in ours[site].items()}
            error = own["sd"] * np.sqrt(1 / own["ess_bulk"] + 1 / ess[site])
            z += [*((own["mean"] - x.mean(axis=(0, 1))) / error).ravel()]
        peer = least_ess(ess.values()) / seconds
        best = max(best, peer)
        print(
            f"  NUTS      {peer:14,.0f} ESS/s in groups of {group:,}; means differ by "
            f"{np.sqrt(np.mean(np.square(z))):.2f} Monte Carlo errors (root mean square)",
            flush=True,
        )
    if best:
        print(f"  ratio to the best: {rate / best:.1f}")


def peak_bytes(resident):
    try:
        import resource
    except ImportError:
        return resident
    return max(
        resident, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if psutil.MACOS else 1024)
    )


def main():
    parser = argparse.ArgumentParser(description="Time batches against mapped NUTS.")
    parser.add_argument("problems", nargs="*", default=[*PROBLEMS], help=", ".join(PROBLEMS))
    parser.add_argument("--scale", type=float, default=1, help="times the number of data sets")
    parser.add_argument("--groups", type=int, nargs="*", default=[1, 32], help="for NUTS")
    options = parser.parse_args()
    print(f"JAX {jax.__version__} on {jax.default_backend()}, NumPyro {numpyro.__version__}")
    for name in options.problems:
        compare(name, max(2, int(PROBLEMS[name][1] * options.scale)), options.groups)


if __name__ == "__main__":
    main()
