"""A sampler's process, pinned to one core, by default with empty compilation caches. Linux only."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import psutil
from peers import ENTRANTS
from peers.worker import Job, read_arrays, write_arrays

from harness import problems

EXPERIMENTS = Path(__file__).resolve().parents[1]


class NoResult(Exception):
    """The sampler is not installed, failed or ran out of time. The message goes in the table."""


class OutOfTime(NoResult):
    pass


class Reply(NamedTuple):
    """Draws as (chain, draw, element), and times in seconds.

    `whole` is the sampler's call. `elapsed` adds the start of the process to its first request.
    `cpu_share` is well under 1 when something else used the core.
    """

    draws: np.ndarray
    sampling: float
    warmup: float
    whole: float
    divergent: float
    elapsed: float
    cpu_share: float


class Process:
    """A context manager that starts the process with its first request.

    Given a `cache` folder, JAX keeps its compiled programs there and the start is not a cold one.
    """

    def __init__(self, job: Job, core: int, nutpie_python: str, cache: Path | None = None) -> None:
        self.job, self._core, self._cache = job, core, cache
        self._python = nutpie_python if job.name == "nutpie" else sys.executable
        self._process: subprocess.Popen[str] | None = None

    def __enter__(self) -> Self:
        self._folder = Path(tempfile.mkdtemp(prefix="benchmark-"))
        return self

    def __exit__(self, *_: object) -> None:
        if self._process is not None:
            with suppress(BrokenPipeError), self._process:
                self._process.kill()
        shutil.rmtree(self._folder)

    def _start(self) -> subprocess.Popen[str]:
        source = EXPERIMENTS / "peers" / ENTRANTS[self.job.name].source
        command = [self._python, "-m", "peers.worker", source.stem, *map(str, self.job)]
        if source.suffix == ".R":
            command = ["Rscript", str(source.with_stem("worker")), str(source), self.job.problem]
        if (program := shutil.which(command[0])) is None:
            raise NoResult(f"not installed ({Path(command[0]).name})")
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join([str(EXPERIMENTS), str(EXPERIMENTS.parent)]),
            "JAX_PLATFORMS": "cpu",
            "JAX_ENABLE_COMPILATION_CACHE": str(self._cache is not None),
            "JAX_COMPILATION_CACHE_DIR": str(self._cache or self._folder / "jax"),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
            "NUMBA_CACHE_DIR": str(self._folder / "numba"),
            "PYTENSOR_FLAGS": f"base_compiledir={self._folder / 'pytensor'},cxx=",
            "OMP_NUM_THREADS": "1",
        }
        pinned = ["taskset", "-c", str(self._core), os.path.abspath(program), *command[1:]]
        with (self._folder / "log").open("w") as log:
            return subprocess.Popen(
                pinned,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=self._folder,
                env=environment,
                text=True,
            )

    def draw(self, seed: int, chains: int, draws: int, limit: float) -> Reply:
        """Ask for `draws` draws from each chain, and give up after `limit` seconds of CPU time."""
        problem, data = self.job.problem, self._folder / "data" / str(seed)
        if not problems.is_case(problem) and not data.exists():
            write_arrays(data, problems.load(problem, self.job.scale, seed).data)
        began, cpu = time.perf_counter(), self._cpu_seconds()
        self._process = self._process or self._start()
        with self._stopped_at(cpu + limit) as stopped:
            fields = self._ask(f"{seed} {chains} {draws}")
            elapsed = time.perf_counter() - began
        if stopped.is_set():
            raise OutOfTime(f"stopped after {limit:g} s")
        if fields is None:
            log = (self._folder / "log").read_text(errors="replace")
            print(log[-3000:], file=sys.stderr)
            errors = re.findall(r"^[\w.]*(?:Error|Exception)\b.*", log, re.MULTILINE)
            raise NoResult(f"failed ({errors[-1][:120] if errors else 'no message'})")
        if "missing" in fields:
            raise NoResult(f"not installed ({fields['missing']})")
        share = (self._cpu_seconds() - cpu) / elapsed
        columns = problems.monitored_columns(problem, read_arrays(self._folder / "draws"))
        return Reply(columns, **fields, elapsed=elapsed, cpu_share=share)

    @contextmanager
    def _stopped_at(self, cpu_seconds: float) -> Iterator[threading.Event]:
        """The limit is on CPU time, so that a busy machine does not disqualify a sampler."""
        finished, stopped = threading.Event(), threading.Event()

        def watch() -> None:
            while self._process and not finished.wait(1):
                if self._cpu_seconds() >= cpu_seconds:
                    stopped.set()
                    self._process.kill()

        watcher = threading.Thread(target=watch)
        watcher.start()
        try:
            yield stopped
        finally:
            finished.set()
            watcher.join()

    def _ask(self, request: str) -> dict[str, float] | None:
        assert self._process and self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError):
            print(request, file=self._process.stdin, flush=True)
        replies = (line for line in self._process.stdout if line.startswith("reply "))
        return next((json.loads(line.removeprefix("reply ")) for line in replies), None)

    def _cpu_seconds(self) -> float:
        return sum(psutil.Process(self._process.pid).cpu_times()[:4]) if self._process else 0.0

    def peak_megabytes(self) -> float:
        """The most resident memory that the process has held so far."""
        assert self._process is not None
        status = Path(f"/proc/{self._process.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) / 1024
