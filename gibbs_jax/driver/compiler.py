"""Compiling the driver's programs: on which threads, and whether they are kept on disk."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from gibbs_jax.driver.layout import Layout
from gibbs_jax.driver.threads import Pool
from gibbs_jax.engine.compiling import options
from gibbs_jax.engine.devices import sharded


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

    def __init__(self, layout: Layout, pool: Pool) -> None:
        self._layout, self._pool = layout, pool

    def submit(
        self,
        function: Callable[..., Any],
        *examples: Any,
        axes: tuple[Sequence[int | None], Any],
        donate: Sequence[int] = (),
        is_hot: bool = False,
    ) -> Future[Callable[..., Any]]:
        """`axes` says where the chains are in each argument, and in the results."""
        chosen = options(self._layout.platform, self._layout.one_thread, is_hot)
        lowered = self.jitted(function, axes, donate).lower(*examples)
        return self._pool.submit(lowered.compile, chosen)

    def jitted(
        self,
        function: Callable[..., Any],
        axes: tuple[Sequence[int | None], Any],
        donate: Sequence[int] = (),
    ) -> Any:
        layout = self._layout
        if not layout.mesh:
            return jax.jit(function, donate_argnums=tuple(donate))
        return jax.jit(
            sharded(function, layout.mesh, *axes),
            in_shardings=tuple(map(layout.sharding, axes[0])),
            out_shardings=jax.tree.map(layout.sharding, axes[1]),
            donate_argnums=tuple(donate),
        )
