"""Compiling the driver's programs: which options, on which threads, and at most once."""

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Executor, Future
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import jax
from jax.experimental.compilation_cache import compilation_cache

T = TypeVar("T")

_LEVEL = "xla_backend_optimization_level"
# Options come and go between versions of XLA, so each is used only where it is accepted.
_CPU_OPTIONS: dict[str, Any] = {
    _LEVEL: 1,
    "xla_cpu_prefer_vector_width": 512,
    "xla_cpu_parallel_codegen_split_count": 1,
}
# When chains occupy the cores or arrays are small, XLA's own threads only get in their way.
_ONE_THREAD: dict[str, Any] = {
    "xla_cpu_multi_thread_eigen": False,
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
}

_MAX_REMEMBERED = 128
_remembered: OrderedDict[Hashable, Any] = OrderedDict()
_lock = threading.Lock()


def use_compilation_cache(path: str | os.PathLike[str] | None = None) -> Path:
    """Keep compiled programs on disk, so that a later process starts sooner. Returns the folder.

    This switches on JAX's persistent cache for the whole process, by default in `gibbs-jax` under
    the user's cache folder. JAX runs what it finds there, so keep others from writing to it.
    """
    if path is None:
        path = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gibbs-jax"
    folder = Path(path).expanduser()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_persistent_cache_min_entry_size_bytes", -1)
    compilation_cache.reset_cache()  # JAX looks for the folder only at its first compilation.
    return folder


def remembered(key: Hashable, build: Callable[[], T]) -> T:
    """`build()`, or what it gave for an equal key not long ago."""
    with _lock:
        found = _remembered.pop(key, None)
    if found is None:
        found = build()
    with _lock:
        _remembered[key] = found
        if len(_remembered) > _MAX_REMEMBERED:
            _remembered.popitem(last=False)
    return found


def forget() -> None:
    with _lock:
        _remembered.clear()


class Compiler:
    """Lowers functions on this thread, and compiles them on `pool` meanwhile."""

    def __init__(self, platform: str, one_thread: bool, pool: Executor) -> None:
        self._pool = pool
        self._options = {}
        if platform == "cpu":
            wanted = _CPU_OPTIONS | (_ONE_THREAD if one_thread else {})
            self._options = _accepted(tuple(wanted.items()))

    def submit(
        self,
        function: Callable[..., Any],
        *examples: Any,
        donate: Sequence[int] = (),
        is_hot: bool = False,
    ) -> Future[Callable[..., Any]]:
        """A hot function is worth a tenth more compile time for a tenth less run time."""
        options = dict(self._options)
        if is_hot and _LEVEL in options:
            options[_LEVEL] = 2
        lowered = jax.jit(function, donate_argnums=tuple(donate)).lower(*examples)

        def compiled() -> Callable[..., Any]:
            with jax.enable_x64(True):
                return lowered.compile(options)

        return self._pool.submit(compiled)


@cache
def _accepted(options: tuple[tuple[str, Any], ...]) -> dict[str, Any]:
    """The options that this version of XLA knows. It names the first one that it refuses."""
    remaining = dict(options)
    lowered = jax.jit(lambda: ()).lower()
    while remaining:
        try:
            lowered.compile(remaining)
            break
        except jax.errors.JaxRuntimeError as error:
            remaining.pop(
                next((name for name in remaining if name in str(error)), next(iter(remaining)))
            )
    return remaining
