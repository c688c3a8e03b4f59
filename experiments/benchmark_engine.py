"""What each hand-written part of the engine gains, against leaving its job to JAX.

Run `python experiments/benchmark_engine.py [PART ...]`. Each figure is CPU time in a fresh process
with no compilation cache: the seconds of a first `gj.sample`, and the microseconds of one more
sweep. Unlike the other experiments, this one reaches into the package, to switch each part off.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import time
import warnings
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
from harness.report import number, table
from jax.extend.random import threefry_2x32
from workloads import WORKLOADS

import gibbs_jax as gj
from gibbs_jax.driver import compiler, loop
from gibbs_jax.engine import graph, interpreter, special
from gibbs_jax.random import _threefry


def hashed_by_jax(key0: jax.Array, key1: jax.Array, *words: jax.Array) -> tuple[jax.Array, ...]:
    return tuple(threefry_2x32((key0, key1), jnp.stack(jnp.broadcast_arrays(*words))))


# What to set in order to switch each part off, and the workloads to time.
PARTS = {
    "lgamma": ([(x, "lgamma", jax.lax.lgamma) for x in (graph, special)], ["pumps"]),
    "threefry": ([(_threefry, "threefry", hashed_by_jax)], ["normal", "mixture"]),
    "numpy_rules": ([(interpreter, "RULES", {})], ["linear", "logit"]),
    "loops": ([(interpreter, "_COMPILE_PROGRAM", -math.inf)], ["logit", "pumps"]),
    "starts": ([(compiler, "_RUNS", math.inf)], ["normal", "pumps"]),
    "one_kernel": ([(loop, "_ONE_KERNEL_BYTES", -1)], ["normal", "linear", "pumps"]),
}
SAMPLES, CHAINS, TIMED_SECONDS = 100, 4, 0.4


def measure(name: str) -> list[float]:
    model, data, sites = WORKLOADS[name](np.random.default_rng(0))
    options = {"num_samples": SAMPLES, "num_chains": CHAINS, "keep": sites, "progress": False}

    def seconds(thinning: int) -> float:
        began = time.process_time()
        gj.sample(0, model, data, thinning=thinning, **options)
        return time.process_time() - began

    first, short, thinning = seconds(2), seconds(2), 8
    while (extra := seconds(thinning) - short) < TIMED_SECONDS:
        thinning *= 4
    return [first, 1e6 * extra / (CHAINS * SAMPLES * (thinning - 2))]


@cache
def in_fresh_process(name: str, *off: str) -> list[float]:
    cold = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    command = [sys.executable, __file__, *off, "--here", name]
    return json.loads(subprocess.check_output(command, env=cold))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"by default, all of: {', '.join(PARTS)}")
    parser.add_argument("--here", choices=WORKLOADS, help="time this here, without the parts")
    options = parser.parse_args()
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"there is no part {min(unknown)!r}")
    if options.here:
        warnings.simplefilter("ignore", gj.ConvergenceWarning)
        for part in options.parts:
            for module, name, value in PARTS[part][0]:
                assert name in vars(module)
                setattr(module, name, value)
        print(json.dumps(measure(options.here)))
        return
    rows = []
    for part in options.parts or PARTS:
        for name in PARTS[part][1]:
            pairs = zip(in_fresh_process(name), in_fresh_process(name, part), strict=True)
            rows.append([part, name, *(number(x) for pair in pairs for x in pair)])
            print(*rows[-1], file=sys.stderr)
    print(table(["Part", "Workload", "First call", "Without", "A sweep", "Without"], rows))


if __name__ == "__main__":
    main()
