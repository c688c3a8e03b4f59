"""Where a long formula on a large array is cut into separate kernels."""

import jax
from jax import Array, lax

# Below this size, compiling the extra kernels costs more than they save.
_LARGE = 4096


def stored(x: Array) -> Array:
    """`x`, written to memory before it is used if it is large.

    Fused into one loop, a hash, logarithms and divisions form a chain so long that the CPU waits on
    each link in turn. In short loops it overlaps successive elements.
    """
    worthwhile = x.size >= _LARGE and jax.default_backend() == "cpu"
    return lax.optimization_barrier(x) if worthwhile else x
