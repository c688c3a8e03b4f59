"""Keys and random bits from Threefry-2x32, written as straight-line array code.

The results equal those of `jax.random`. On the CPU, JAX lowers each hash to a loop of its own,
which takes several times as long to compile and fuses with nothing around it.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from gibbs_jax.internals import pure_jit

_IMPLEMENTATION = "threefry2x32"
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)
MAX_SIZE = 2**31 - 1


@pure_jit
def threefry(key0: Array, key1: Array, word0: Array, word1: Array) -> tuple[Array, Array]:
    """Encrypt the two 32-bit words under the key, with the standard 20 rounds."""
    schedule = (key0, key1, key0 ^ key1 ^ _PARITY)
    word0, word1 = jnp.broadcast_arrays(word0 + key0, word1 + key1)
    for group in range(1, 6):
        for distance in _ROTATIONS[(group - 1) % 2]:
            word0 = lax.add(word0, word1)
            high = lax.shift_left(word1, np.uint32(distance))
            low = lax.shift_right_logical(word1, np.uint32(32 - distance))
            word1 = lax.bitwise_xor(lax.bitwise_or(high, low), word0)
        word0 = word0 + schedule[group % 3]
        word1 = word1 + (schedule[(group + 1) % 3] + np.uint32(group))
    return word0, word1


class Source(NamedTuple):
    """A key's random bits, as numbered streams that hold 64 bits for each array element."""

    key0: Array
    key1: Array

    def words(self, stream: ArrayLike, shape: Sequence[int]) -> tuple[Array, Array]:
        size = math.prod(shape)
        if size > MAX_SIZE:
            raise ValueError(
                f"One call draws at most {MAX_SIZE} values, but shape {tuple(shape)} has {size}. "
                "Split the key and draw in parts."
            )
        position = lax.iota(np.uint32, size).reshape(shape)
        return threefry(*self, jnp.asarray(stream, np.uint32), position)

    def child(self, number: ArrayLike) -> "Source":
        """An independent source. Use either a source's children or its words, not both."""
        return Source(*threefry(*self, np.uint32(0), jnp.asarray(number, np.uint32)))


def source_of(key: Array) -> Source:
    """A key of another generator seeds Threefry with 64 of its bits."""
    key = _typed(key)
    if _is_threefry(key):
        return Source(*jax.random.key_data(key))
    return Source(*jax.random.bits(key, (2,), np.uint32))


def split(key: Array, num: int | Sequence[int] = 2) -> Array:
    """Split a key into `num` independent keys, the same as those of `jax.random.split`."""
    if not _is_threefry(_typed(key)):
        return jax.random.split(key, num)  # type: ignore[arg-type]
    return _split(key, tuple(num) if isinstance(num, Sequence) else (num,))


def fold_in(key: Array, data: ArrayLike) -> Array:
    """Derive a key from a key and a 32-bit integer, the same as that of `jax.random.fold_in`."""
    if np.ndim(data) or not _is_threefry(_typed(key)):
        return jax.random.fold_in(key, data)
    return _fold_in(key, jnp.asarray(data, np.uint32))


def bits(key: Array, shape: Sequence[int] = (), dtype: DTypeLike | None = None) -> Array:
    """Draw uniform unsigned integers, the same as those of `jax.random.bits`."""
    dtype = jax.dtypes.canonicalize_dtype(np.uint64 if dtype is None else dtype)
    if not (_is_threefry(_typed(key)) and jnp.issubdtype(dtype, jnp.unsignedinteger)):
        return jax.random.bits(key, shape, dtype)
    high, low = source_of(key).words(0, shape)
    if dtype == np.uint64:
        return (high.astype(dtype) << 32) | low.astype(dtype)
    return (high ^ low).astype(dtype)


@partial(pure_jit, static_argnums=1)
def _split(key: Array, shape: tuple[int, ...]) -> Array:
    return _as_key(source_of(key).words(0, shape), like=key)


@pure_jit
def _fold_in(key: Array, data: Array) -> Array:
    return _as_key(source_of(key).child(data), like=key)


def _as_key(words: tuple[Array, Array], like: Array) -> Array:
    # Without the barrier XLA copies a key's whole ancestry of hashes into each kernel that uses it.
    data = lax.optimization_barrier(jnp.stack(words, axis=-1))
    return jax.random.wrap_key_data(data, impl=_IMPLEMENTATION) if _is_typed(like) else data


def _is_typed(key: Array) -> bool:
    return jnp.issubdtype(jnp.asarray(key).dtype, jax.dtypes.prng_key)


def _is_threefry(key: Array) -> bool:
    return jax.random.key_impl(key) == _IMPLEMENTATION


def _typed(key: Array) -> Array:
    if not _is_typed(key):
        if jnp.result_type(key) != np.uint32 or not np.ndim(key):
            raise TypeError(f"Expected a random key but got {key!r}. Use jax.random.key(seed).")
        key = jax.random.wrap_key_data(key)
    if key.shape:
        raise ValueError(
            f"Expected one random key but got an array of keys with shape {key.shape}. "
            "Map over them with jax.vmap."
        )
    return key
