"""Compiling with XLA's best options, and a memory of what has been built."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any, TypeVar

import jax

from gibbs_jax.engine.accelerator import on_platform
from gibbs_jax.engine.devices import default_platform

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


def options(platform: str, one_thread: bool, is_hot: bool = False) -> dict[str, Any]:
    """A hot function is worth a tenth more compile time for a tenth less run time."""
    if platform != "cpu":
        return {}
    found = _accepted(tuple((_CPU_OPTIONS | (_ONE_THREAD if one_thread else {})).items()))
    return found | ({_LEVEL: 2} if is_hot and _LEVEL in found else {})


def compiled(
    function: Callable[..., Any], *examples: Any, one_thread: bool = True, is_hot: bool = False
) -> Callable[..., Any]:
    """`function` for the default device, and for arguments like `examples`."""
    platform = default_platform()
    lowered = jax.jit(on_platform(platform, function)).lower(*examples)
    return lowered.compile(options(platform, one_thread, is_hot))


def settings() -> Hashable:
    """What changes a trace or an executable but is in no graph, and so belongs in a cache's key."""
    config = jax.config
    return config.jax_enable_x64, config.jax_threefry_partitionable, config.jax_default_device


class Recent:
    """The last `size` things that were built, by key. Threads may share it."""

    def __init__(self, size: int) -> None:
        self._size, self._lock = size, threading.Lock()
        self._found: OrderedDict[Hashable, Any] = OrderedDict()

    def get(self, key: Hashable, build: Callable[[], T]) -> T:
        """`build()`, or what it gave for an equal key not long ago."""
        with self._lock:
            found = self._found.get(key)
        if found is None:
            found = build()
        with self._lock:
            self._found[key] = found
            self._found.move_to_end(key)
            if len(self._found) > self._size:
                self._found.popitem(last=False)
        return found

    def clear(self) -> None:
        with self._lock:
            self._found.clear()


@cache
def _accepted(options: tuple[tuple[str, Any], ...]) -> dict[str, Any]:
    """The options that this version of XLA knows."""
    try:
        jax.jit(lambda: ()).lower().compile(dict(options))
    except jax.errors.JaxRuntimeError:
        half = len(options) // 2
        return _accepted(options[:half]) | _accepted(options[half:]) if half else {}
    return dict(options)
