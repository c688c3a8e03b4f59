"""A check runs each of its programs briefly, so compiling them takes most of its time."""

from collections.abc import Callable
from typing import Any

import jax


def quick_jit(function: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.jit` with less optimisation, for a function that is called outside any other."""
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 1})
