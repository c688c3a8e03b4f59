"""Run the GPU tests and benchmark, in under ten minutes: `python experiments/gpu.py`.

It needs JAX, NumPyro, NumPy, SciPy and pytest. `--platform cpu` is a small rehearsal.

Every measurement has a process of its own. They compile and warm up together, beside the tests, and
are then timed one at a time. Whatever misses its deadline is reported as unfinished.
"""

import argparse
import json
import math
import os
import select
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent
TARGET_SWEEPS, TARGET_RATIO, TRUSTED_RHAT = 1e9, 10, 1.1
PREPARING_SECONDS, TOTAL_SECONDS = 360, 580
NAMES = "normal", "linear", "probit", "logit", "crossed", "mixture", "hmm", "horseshoe", "pumps"


class Size(NamedTuple):
    workloads: tuple[str, ...]
    scale: float
    chains: int
    chain_counts: tuple[int, ...]
    seconds: float  # of each timed run


SIZES = {
    "gpu": Size(NAMES, 1, 1024, (2**8, 2**12, 2**15, 2**18), 3),
    "cpu": Size(("normal",), 0.05, 16, (2**10,), 0.3),
}


class Worker:
    """A process of `gpu_worker.py`, which says when it is ready and answers one request."""

    def __init__(self, env: dict[str, str], **job: Any) -> None:
        command = [sys.executable, str(HERE / "gpu_worker.py"), json.dumps(job)]
        self.process = subprocess.Popen(
            command, env=env, text=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self.has_failed = False

    def reply(self, deadline: float) -> Any:
        """The next line, or None once the process has failed or been stopped at `deadline`."""
        stream = self.process.stdout
        if select.select([stream], [], [], max(deadline - time.monotonic(), 0))[0]:
            if line := stream.readline():
                return json.loads(line)
            self.has_failed = True
        self.stop()
        return None

    def measure(self, deadline: float) -> Any:
        if self.process.poll() is not None:
            return None
        print(file=self.process.stdin, flush=True)
        return self.reply(deadline)

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()


def find_device(env: dict[str, str], platform: str) -> str:
    """Asked of another process, so that this one holds none of the GPU's memory."""
    code = f"import jax; print(jax.devices({platform!r})[0].device_kind, '| JAX', jax.__version__)"
    found = subprocess.run([sys.executable, "-c", code], env=env, text=True, capture_output=True)
    if found.returncode:
        sys.exit(
            "JAX finds no GPU here, so nothing was tested or measured. Install JAX with CUDA, "
            "as in `pip install 'jax[cuda12]'`, or rehearse with `--platform cpu`.\n"
            f"JAX said: {found.stderr.strip().splitlines()[-1]}"
        )
    return found.stdout.strip()


def report(size: Size, results: dict[tuple[str, Any], Any], has_targets: bool) -> None:
    def verdict(value: float, target: float) -> str:
        met = "met" if value >= target else "MISSED"
        return f" (target on an H100 {target:g}: {met})" if has_targets else ""

    print("\nThe normal model in float64\n   chains  chain-sweeps/s")
    rates = {count: results["throughput", count] for count in size.chain_counts}
    for count, rate in rates.items():
        print(f"{count:>9,}  {'unfinished' if rate is None else f'{rate:.3g}':>14}")
    if best := max(filter(None, rates.values()), default=0):
        print(f"Best: {best:.3g}{verdict(best, TARGET_SWEEPS)}")

    def cell(result: Any) -> str:
        text = "unfinished" if result is None else "{rate:.3g} (R-hat {rhat:.2f})".format(**result)
        return f"{text:>24}"

    print(f"\nLeast bulk ESS per second of sampling, {size.chains:,} chains in float64")
    print(f"{'':<10}{'gibbs_jax':>24}{'NumPyro NUTS':>24}{'ratio':>9}")
    ratios = []
    for name in size.workloads:
        ours, nuts = pair = results["ours", name], results["nuts", name]
        is_trusted = all(result and result["rhat"] <= TRUSTED_RHAT for result in pair)
        ratios += [ours["rate"] / nuts["rate"]] if is_trusted else []
        print(f"{name:<10}{cell(ours)}{cell(nuts)}{f'{ratios[-1]:.3g}' if is_trusted else '-':>9}")
    if ratios:
        mean = math.exp(sum(map(math.log, ratios)) / len(ratios))
        print(
            f"Geometric mean over the {len(ratios)} of {len(size.workloads)} on which both "
            f"converged: {mean:.3g}{verdict(mean, TARGET_RATIO)}"
        )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--platform", choices=SIZES, default="gpu")
    parser.add_argument("--workloads", nargs="+", choices=NAMES, help="by default, all on a GPU")
    options, began = parser.parse_args(), time.monotonic()
    size = SIZES[options.platform]
    size = size._replace(workloads=options.workloads or size.workloads)
    env = os.environ | {
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        "GIBBS_JAX_TEST_PLATFORM": options.platform,
    }
    env |= {"JAX_PLATFORMS": "cpu"} if options.platform == "cpu" else {}
    print(find_device(env, options.platform), flush=True)

    # The suite's own conftest needs Hypothesis.
    pytest = "-m", "pytest", "-q", "--noconftest", "tests/devices/test_on_device.py"
    tests = subprocess.Popen([sys.executable, *pytest], cwd=ROOT, env=env)
    common = {"scale": size.scale, "seconds": size.seconds}
    workers = {
        ("throughput", count): Worker(env, kind="throughput", name="normal", chains=count, **common)
        for count in size.chain_counts
    }
    for name in size.workloads:
        for kind in ("ours", "nuts"):
            workers[kind, name] = Worker(env, kind=kind, name=name, chains=size.chains, **common)
    try:
        for worker in workers.values():
            worker.reply(began + PREPARING_SECONDS)
        try:
            tests.wait(max(began + PREPARING_SECONDS - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            tests.kill()
        results = {}
        for left, (job, worker) in zip(range(len(workers), 0, -1), workers.items(), strict=True):
            now = time.monotonic()
            results[job] = worker.measure(now + (began + TOTAL_SECONDS - now) / left)
    finally:
        tests.kill()
        for worker in workers.values():
            worker.stop()
    report(size, results, options.platform == "gpu")
    failed = [" ".join(map(str, job)) for job, worker in workers.items() if worker.has_failed]
    status = {0: "passed", -9: "UNFINISHED"}.get(tests.wait(), "FAILED")
    print(f"\nTests: {status}. Measurements that FAILED: {', '.join(failed) or 'none'}.")
    return int(bool(failed or tests.returncode))


if __name__ == "__main__":
    sys.exit(main())
