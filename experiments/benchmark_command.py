"""Times and peak memory of the `gibbs-jax` command, from process start to exit.

    python experiments/benchmark_command.py [--rows 1000000] [--repeats 3] [CASE ...]

Each case first runs with an empty compilation cache, and then `--repeats` times with it filled.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PREDICTORS = " + ".join(f"x{i}" for i in range(10))
CASES = {
    "help": ["--help"],
    "example": ["sample", "normal", "example"],
    "linear-example": ["sample", "linear", "example", "--save", "fit.npz"],
    "summary": ["summary", "fit.npz"],
    "plots": ["sample", "normal", "example", "--plots", "plots"],
    "numbers": ["sample", "linear", "large.csv", "--formula", f"y ~ {PREDICTORS}"],
    "factor": ["sample", "linear", "large.csv", "--formula", f"y ~ {PREDICTORS} + g"],
    "groups": ["sample", "linear", "large.csv", "--formula", f"y ~ {PREDICTORS} + (1 | site)"],
}


def write_large(path: Path, rows: int) -> None:
    """Ten predictors with all their digits, a factor of 8 levels and a grouping of 100."""
    import numpy as np

    rng = np.random.default_rng(0)
    effects = rng.normal(0, 0.3, 100)
    with path.open("w") as file:
        file.write(f"y,{PREDICTORS.replace(' + ', ',')},g,site\n")
        # In small parts: a child process starts out with its parent's peak of memory.
        for first in range(0, rows, 10_000):
            size = min(10_000, rows - first)
            x = rng.normal(size=(size, 10))
            g, site = rng.integers(8, size=size), rng.integers(100, size=size)
            y = x @ np.arange(10) / 10 + g / 5 + effects[site] + rng.normal(size=size)
            for numbers, level, group in zip(np.c_[y, x].tolist(), g, site, strict=True):
                file.write(f"{','.join(map(repr, numbers))},level{level},site{group}\n")


def measure(arguments: list[str], folder: Path, cache: str) -> tuple[float, float]:
    """Seconds and peak gigabytes of one run."""
    began = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "gibbs_jax.cli", *arguments],
        cwd=folder,
        env=os.environ | {"XDG_CACHE_HOME": cache},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    )
    assert process.stderr is not None
    messages = process.stderr.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(messages)
    unit = 1 if sys.platform == "darwin" else 1024
    return time.perf_counter() - began, usage.ru_maxrss * unit / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="keep the files there, and use them again")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"there is no case {unknown.pop()}")

    print("| Case | First run, s | Repeated, s | Peak memory, GB |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.folder or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for name in options.cases or CASES:
            arguments = [word.replace("large", f"rows{options.rows}") for word in CASES[name]]
            if "large.csv" in CASES[name] and not (folder / arguments[2]).exists():
                write_large(folder / arguments[2], options.rows)
            if name == "summary" and not (folder / "fit.npz").exists():
                measure(CASES["linear-example"], folder, scratch)
            cache = f"{scratch}/{name}"
            runs = [measure(arguments, folder, cache) for _ in range(1 + options.repeats)]
            (first, *later), memory = zip(*runs, strict=True)
            repeated = f"{statistics.median(later):.2f}" if later else ""
            print(f"| {name} | {first:.2f} | {repeated} | {max(memory):.2f} |", flush=True)


if __name__ == "__main__":
    main()
