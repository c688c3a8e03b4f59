"""Laying out a long formula so that XLA keeps a CPU's vector units busy."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

# Below this size, compiling the extra kernels costs more than they save.
_LARGE = 4096
_VECTOR_LENGTH, _LONG_ROW = 8, 64


def stored(x: Array) -> Array:
    """`x`, written to memory before it is used if it is large.

    Fused into one loop, a hash, logarithms and divisions form a chain so long that the CPU waits on
    each link in turn. In short loops it overlaps successive elements.
    """
    worthwhile = x.size >= _LARGE and jax.default_backend() == "cpu"
    return lax.optimization_barrier(x) if worthwhile else x


def in_whole_vectors(
    draw: Callable[[Any, tuple[int, ...]], Array], parameters: Any, shape: tuple[int, ...]
) -> Array:
    """`draw(parameters, shape)`, which works by flat position, computed in whole vectors.

    LLVM leaves a short innermost loop scalar unless it fills whole vectors: 10 normals would take
    four times as long as 16.
    """
    size = math.prod(shape)
    if (
        size < 2
        or shape[-1] % _VECTOR_LENGTH == 0
        or shape[-1] > _LONG_ROW
        or jax.default_backend() != "cpu"
    ):
        return draw(parameters, shape)
    spare = -size % _VECTOR_LENGTH

    def flat(parameter: Array) -> Array:
        if parameter.size == 1:
            return parameter.reshape(())
        return lax.optimization_barrier(
            jnp.pad(jnp.broadcast_to(parameter, shape).ravel(), (0, spare))
        )

    padded = draw(jax.tree.map(flat, parameters), (size + spare,))
    return lax.optimization_barrier(padded)[:size].reshape(shape)
