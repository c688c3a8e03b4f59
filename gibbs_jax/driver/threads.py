"""Threads that work under their caller's JAX settings."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax


class Pool(ThreadPoolExecutor):
    """JAX keeps the float width and the default device by thread, so each task is handed them."""

    def __init__(self, threads: int) -> None:
        super().__init__(threads, thread_name_prefix="gibbs-jax")

    def submit(self, task: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        is_wide, device = jax.config.jax_enable_x64, jax.config.jax_default_device

        def run() -> Any:
            with jax.enable_x64(is_wide), jax.default_device(device):
                return task(*args, **kwargs)

        return super().submit(run)
