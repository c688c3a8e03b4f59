"""Random keys in bulk, made on the host so that nothing has to be compiled for them."""

import jax
import numpy as np

from gibbs_jax.engine.state import is_key
from gibbs_jax.engine.tracing import checked_key


def generator(key_or_seed: jax.Array | int) -> np.random.Generator:
    key = checked_key(key_or_seed)
    words = np.ravel(jax.random.key_data(key) if is_key(key) else key)
    return np.random.default_rng(words.astype(np.uint64))


def new_keys(rng: np.random.Generator, *shape: int) -> jax.Array:
    words = rng.integers(2**32, size=(*shape, 2), dtype=np.uint32)
    return jax.random.wrap_key_data(jax.device_put(words), impl="threefry2x32")
