"""Time what follows sampling, or one run through NumPyro's MCMC.

python experiments/benchmark_results.py fit 10000
python experiments/benchmark_results.py kernel groups gibbs vectorized
"""

import argparse
import io
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS

import gibbs_jax as gj

ROWS, COEFFICIENTS, GROUPS = 2000, 20, 100


def effects(y):
    with numpyro.plate("row", len(y)):
        numpyro.sample("y", dist.Normal(numpyro.sample("effect", dist.Normal()), 1), obs=y)


def normal(x, group, y):
    mean = numpyro.sample("mean", dist.Normal(0, 5))
    variance = numpyro.sample("variance", dist.InverseGamma(1, 1))
    numpyro.sample("y", dist.Normal(mean, jnp.sqrt(variance)), obs=y)


def logistic(x, group, y):
    beta = numpyro.sample("beta", dist.Normal(0, 3).expand([COEFFICIENTS]))
    numpyro.sample("y", dist.Bernoulli(logits=x @ beta), obs=y)


def groups(x, group, y):
    beta = numpyro.sample("beta", dist.Normal(0, 3).expand([COEFFICIENTS]))
    sigma = numpyro.sample("sigma", dist.HalfNormal(5))
    spread = numpyro.sample("spread", dist.HalfNormal(5))
    mean = numpyro.sample("mean", dist.Normal(0, 5))
    effect = numpyro.sample("effect", dist.Normal(mean, spread).expand([GROUPS]))
    numpyro.sample("y", dist.Normal(x @ beta + effect[group], sigma), obs=y)


def time_fit(options):
    y = np.random.default_rng(0).normal(size=options.parameters)
    fit = gj.sample(0, effects, {"y": y}, num_warmup=0, progress=False)
    with tempfile.TemporaryDirectory() as folder:
        calls = {
            "summary": lambda: str(fit.summary()),
            **{
                f"{kind} plot": lambda kind=kind: fit.plot(kind).savefig(io.BytesIO())
                for kind in ("trace", "forest", "predictive")
            },
            "to_arviz": fit.to_arviz,
            "with the log likelihood": lambda: fit.to_arviz(log_likelihood=True),
            "to_csv": lambda: fit.to_csv(Path(folder, "draws.csv")),
            "to_coda": lambda: fit.to_coda(Path(folder, "CODA")),
        }
        for name, call in calls.items():
            began = time.perf_counter()
            call()
            print(f"{name}: {time.perf_counter() - began:.2f} s")


def time_kernel(options):
    numpyro.enable_x64()
    rng = np.random.default_rng(0)
    x, group = rng.normal(size=(ROWS, COEFFICIENTS)), rng.integers(GROUPS, size=ROWS)
    linear = x @ rng.normal(size=COEFFICIENTS) * 0.3
    model, y = {
        "groups": (groups, linear + rng.normal(size=GROUPS)[group] + rng.normal(size=ROWS)),
        "logistic": (logistic, (rng.random(ROWS) < 1 / (1 + np.exp(-linear))).astype(int)),
        "normal": (normal, linear[:100]),
    }[options.model]
    mcmc = MCMC(
        (gj.Kernel if options.kernel == "gibbs" else NUTS)(model),
        num_warmup=1000,
        num_samples=1000,
        num_chains=4,
        chain_method=options.chain_method,
        progress_bar=options.progress,
    )
    began = time.perf_counter()
    mcmc.run(jax.random.key(0), x, group, y)
    draws = jax.device_get(mcmc.get_samples(group_by_chain=True))
    seconds = time.perf_counter() - began
    least = min(np.min(gj.diagnostics.ess_bulk(values)) for values in draws.values())
    print(f"{seconds:.1f} s, least bulk ESS {least:,.0f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    command = commands.add_parser("fit")
    command.add_argument("parameters", type=int)
    command.set_defaults(run=time_fit)
    command = commands.add_parser("kernel")
    command.add_argument("model", choices=["normal", "logistic", "groups"])
    command.add_argument("kernel", choices=["gibbs", "nuts"])
    command.add_argument("chain_method", choices=["sequential", "vectorized"])
    command.add_argument("--progress", action="store_true")
    command.set_defaults(run=time_kernel)
    arguments = parser.parse_args()
    arguments.run(arguments)
