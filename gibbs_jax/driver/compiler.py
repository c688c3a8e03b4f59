"""Compiling the driver's programs: on which threads, and whether they are kept on disk."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from gibbs_jax.engine.compiling import options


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


class Compiler:
    """Lowers functions on this thread, and compiles them on `pool` meanwhile."""

    def __init__(self, platform: str, one_thread: bool, pool: Executor) -> None:
        self._platform, self._one_thread, self._pool = platform, one_thread, pool

    def submit(
        self,
        function: Callable[..., Any],
        *examples: Any,
        donate: Sequence[int] = (),
        is_hot: bool = False,
    ) -> Future[Callable[..., Any]]:
        chosen = options(self._platform, self._one_thread, is_hot)
        lowered = jax.jit(function, donate_argnums=tuple(donate)).lower(*examples)
        is_wide = jax.config.jax_enable_x64

        def compiled() -> Callable[..., Any]:
            with jax.enable_x64(is_wide):
                return lowered.compile(chosen)

        return self._pool.submit(compiled)
