"""The options that both benchmarks take, and the file of results that a run adds to."""

import argparse
import json
import os
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any

from peers import ENTRANTS
from peers.worker import Job

from harness import measures, problems
from harness.process import NoResult, Process

Record = dict[str, Any]


def positive(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise argparse.ArgumentTypeError(f"must be a positive number, not {text}")
    return float(text)


def add_options(parser: argparse.ArgumentParser, output: str, seeds: list[int]) -> None:
    add, cores = parser.add_argument, sorted(os.sched_getaffinity(0))
    add("--seeds", type=int, nargs="+", default=seeds, help="for the data and the samplers")
    add("--seconds", type=positive, default=1.0, help="of sampling in a timed run")
    add("--longest", type=positive, default=10.0, help="seconds, where the ESS is low")
    add("--limit", type=positive, default=60.0, help="seconds before a sampler is stopped")
    add("--chains", type=int, default=1, choices=range(1, 9), help="in a timed run")
    add("--core", type=int, default=cores[0], choices=cores, help="that samplers are pinned to")
    add("--output", type=Path, default=Path(output), help="folder; results there are kept")
    add("--redo", action="store_true", help="measure again what the folder already has")
    add("--skip-ours", action="store_true", help="run the peers only")
    add("--report-only", action="store_true", help="only write the table and plot again")


class Session:
    """Measures what `results.jsonl` lacks. Of two records of one thing, the later counts."""

    def __init__(self, options: argparse.Namespace, nutpie_python: str = sys.executable) -> None:
        self._options, self._nutpie_python = options, nutpie_python
        longest = max(options.seconds, options.longest)
        self._effort = measures.Effort(options.seconds, longest, options.limit, options.chains)
        options.output.mkdir(parents=True, exist_ok=True)
        self._path = options.output / "results.jsonl"
        self._path.touch()

    def records(self, **wanted: Any) -> list[Record]:
        latest = {}
        for record in map(json.loads, self._path.read_text().splitlines()):
            key = (record[field] for field in ("measure", "name", "problem", "scale", "seed"))
            latest[tuple(key)] = record
        return [record for record in latest.values() if wanted.items() <= record.items()]

    def recorded(self, job: Job, **wanted: Any) -> list[Record]:
        return self.records(**_identity(job), **wanted)

    def _is_due(self, job: Job, seed: int) -> bool:
        done = self.recorded(job, seed=seed)
        installed = any("not installed" not in record.get("absent", "") for record in done)
        return self._options.redo or not installed

    def _add(self, job: Job, seed: int, figures: Record) -> None:
        versions = f"JAX {version('jax')}, NumPyro {version('numpyro')}"
        record = _identity(job) | {"seed": seed, "versions": versions} | figures
        with self._path.open("a") as file:
            print(json.dumps(record), file=file)
        shown = ("absent", "rate", "seconds", "how", "ess", "rhat", "setup", "warmup")
        brief = {name: figures[name] for name in shown if name in figures}
        words = (f"{k} {v:,.2f}" if isinstance(v, float) else v for k, v in brief.items())
        print(f"{record['problem']}, {job.name}, seed {seed}:", *words, file=sys.stderr, sep="  ")

    def measure_rate(self, name: str, problem: str, scale: float) -> None:
        """Every seed in one process, which gives up at its first failure."""
        job = Job(name, problem, scale, "rate")
        seeds = [seed for seed in self._options.seeds if self._is_due(job, seed)]
        # Cases are compared by their warm rates alone, so a second run need not compile again.
        cache = self._options.output.resolve() / "compiled" if problems.is_case(problem) else None
        with Process(job, self._options.core, self._nutpie_python, cache) as process:
            for done, seed in enumerate(seeds):
                try:
                    if ENTRANTS[name].form(problem) is None:
                        raise NoResult("no form")
                    figures = measures.rate(process, seed, self._effort)
                except NoResult as reason:
                    for skipped in seeds[done:]:
                        self._add(job, skipped, {"absent": str(reason)})
                    return
                if done == 0 and figures["converged"] and cache is None:
                    figures["start"] = measures.extrapolated_start(figures)
                self._add(job, seed, figures)

    def measure_start(self, name: str, problem: str, scale: float) -> None:
        """In a fresh process, on the first seed."""
        job, seed = Job(name, problem, scale, "start"), self._options.seeds[0]
        if not self._is_due(job, seed):
            return
        with Process(job, self._options.core, self._nutpie_python) as process:
            try:
                self._add(job, seed, measures.start(process, seed, self._effort))
            except NoResult as reason:
                self._add(job, seed, {"absent": str(reason)})


def _identity(job: Job) -> Record:
    problem = Path(job.problem).name
    return {"measure": job.mode, "name": job.name, "problem": problem, "scale": job.scale}
