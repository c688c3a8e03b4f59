"""One sampler in a process of its own: `python -m peers.worker MODULE NAME PROBLEM SCALE MODE`.

It reads requests `SEED CHAINS DRAWS`, one a line. For each it writes the draws, shaped (chain,
draw, ...), to the folder `draws`, and prints `reply` and the timings as JSON. The data of a seed
are in `data/SEED`. `worker.R` does the same for R. Only NumPy is imported here, because peers
may live in other environments.
"""

import importlib
import json
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

Arrays = dict[str, np.ndarray]


class Job(NamedTuple):
    """`mode` is "rate" for the fastest way to sample, or "start" for the way a user would."""

    name: str
    problem: str
    scale: float
    mode: str


class Batch(NamedTuple):
    """Draws, the seconds spent on them and on warm-up, and the share that diverged."""

    draws: Arrays
    sampling: float
    warmup: float
    divergent: float = 0.0


def write_arrays(folder: Path, arrays: Arrays) -> None:
    """One file of doubles an array: its number of axes, its shape, then its values in C order."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, value in arrays.items():
        with (folder / name).open("wb") as file:
            np.array([value.ndim, *value.shape], float).tofile(file)
            np.ascontiguousarray(value, float).tofile(file)


def read_arrays(folder: Path) -> Arrays:
    arrays = {}
    for path in folder.iterdir():
        numbers = np.fromfile(path)
        header = 1 + int(numbers[0])
        arrays[path.name] = numbers[header:].reshape(numbers[1:header].astype(int))
    return arrays


def reply(**fields: Any) -> None:
    print("\nreply", json.dumps(fields), flush=True)


def serve(module: str, job: Job) -> None:
    try:
        sampler = importlib.import_module(f"peers.{module}").Sampler(job)
    except ModuleNotFoundError as error:
        reply(missing=error.name)
        return
    for line in sys.stdin:
        began = time.perf_counter()
        draws, sampling, warmup, divergent = sampler.draw(*map(int, line.split()))
        whole = time.perf_counter() - began
        write_arrays(Path("draws"), draws)
        reply(sampling=sampling, warmup=warmup, whole=whole, divergent=divergent)


if __name__ == "__main__":
    module, name, problem, scale, mode = sys.argv[1:]
    serve(module, Job(name, problem, float(scale), mode))
