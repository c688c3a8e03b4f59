"""Sweeps per second on the normal model: a hand-written sweep through `gj.sample`, against JAGS.

Run `python experiments/benchmark_normal.py`. It needs Linux, to pin itself to one core and then to
two; JAGS is reached through `Rscript` and the `rjags` package. Our time is that of a whole warm
call, with tracing and the convergence check. JAGS's is that of sampling a model already compiled.
Both store every draw, and each figure is the best of several runs.
"""

import argparse
import contextlib
import io
import json
import os
import shutil
import subprocess
import sys
import time

import jax
import numpy as np
from normal_by_hand import Prior, Y, normal_sampler

import gibbs_jax as gj

JAGS = """
suppressMessages(library(rjags))
given <- as.numeric(commandArgs(TRUE))
code <- "model {
  for (i in 1:length(y)) { y[i] ~ dnorm(mu, precision) }
  mu ~ dnorm(0, 1)
  precision ~ dgamma(1, 1)
}"
model <- jags.model(textConnection(code), list(y = given[-(1:2)]), quiet = TRUE)
seconds <- Inf
for (run in 1:given[2]) {
  took <- system.time(
    draws <- jags.samples(model, c("mu", "precision"), given[1], progress.bar = "none"))
  seconds <- min(seconds, took[["elapsed"]])
}
cat(seconds, mean(draws$mu), mean(1 / draws$precision))
"""


def time_jags(sweeps: int, repeats: int) -> list[float] | None:
    """Nanoseconds a sweep and the two posterior means, or None without R and rjags."""
    probe = ["Rscript", "-e", "library(rjags)"]
    if not shutil.which("Rscript") or subprocess.run(probe, capture_output=True).returncode:
        return None
    command = ["Rscript", "-e", JAGS, *map(str, (sweeps, repeats, *Y))]
    seconds, *means = map(float, subprocess.check_output(command, text=True).split())
    return [1e9 * seconds / sweeps, *means]


def time_ours(sweeps: int, repeats: int, cases: list[tuple[str, int, bool]]) -> list[list[float]]:
    """The same for each case of (sampler, chains, progress bar). They take turns."""
    samplers = {
        "hand": normal_sampler(Y, Prior()),
        "derived": gj.derive(gj.models.normal, {"y": Y, **Prior()._asdict()}),
    }
    best = [[np.inf]] * len(cases)
    for _ in range(1 + repeats):  # The first round compiles.
        for index, (name, chains, progress) in enumerate(cases):
            options = {"num_samples": sweeps // chains, "num_chains": chains, "num_warmup": 0}
            began = time.perf_counter()
            with contextlib.redirect_stderr(io.StringIO()):
                fit = gj.sample(0, samplers[name], progress=progress, **options)
            nanoseconds = 1e9 * (time.perf_counter() - began) / fit.draws["mu"].size
            means = [fit.draws[site].mean() for site in ("mu", "sig2")]
            best[index] = min(best[index], [nanoseconds, *means])
    return best


def on_cores(cores: list[int], *arguments: object) -> list:
    """Run a timing in a process of its own, because XLA counts its cores when it starts."""
    os.sched_setaffinity(0, cores)
    command = [sys.executable, __file__, "--job", json.dumps(arguments)]
    return json.loads(subprocess.check_output(command))


def main() -> None:
    parser = argparse.ArgumentParser(description="Time the normal model against JAGS.")
    parser.add_argument("--sweeps", type=int, default=2**22, help="over all chains of one run")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--job", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        print(json.dumps(time_ours(*json.loads(options.job))))
        return

    size, cores = (options.sweeps, options.repeats), sorted(os.sched_getaffinity(0))
    cases = [("derived", 1, False), ("hand", 1, False), ("hand", 1, True)]
    cases += [("hand", 4, False), ("hand", 4096, False)]
    derived, one, barred, four, many = on_cores(cores[:1], *size, cases)
    jags = time_jags(options.sweeps // 4, options.repeats)
    rows = {"JAGS, 1 chain": jags} if jags else {}
    rows |= {
        "1 chain": one,
        "1 chain, progress bar": barred,
        "1 chain, derived": derived,
        "4 chains": four,
        "4,096 chains": many,
    }
    if len(cores) > 1:
        both = on_cores(cores[:2], *size, cases[3:])
        rows |= {"4 chains, two cores": both[0], "4,096 chains, two cores": both[1]}

    print(f"JAX {jax.__version__}, float64, one core unless stated\n")
    print(f"{'':26}{'ns a sweep':>11}{'x JAGS':>8}{'mean mu':>9}{'mean sig2':>11}")
    for name, (nanoseconds, mu, sig2) in rows.items():
        ratio = f"{jags[0] / nanoseconds:.1f}" if jags else "-"
        print(f"{name:26}{nanoseconds:11.1f}{ratio:>8}{mu:9.3f}{sig2:11.3f}")
    if not jags:
        print("JAGS was not timed: Rscript with the rjags package was not found.")
    print(f"\nThe progress bar costs {barred[0] / one[0] - 1:+.1%}.")
    if len(cores) > 1:
        print(f"Two cores run four chains {four[0] / both[0][0]:.2f} times as fast as one.")


if __name__ == "__main__":
    main()
