"""Forward filtering and backward sampling for chains of discrete states."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from gibbs_jax import random


def _filter(log_unary: Array, log_pair: Array) -> tuple[Array, Array, Array]:
    B, T, K = log_unary.shape
    pair = jnp.broadcast_to(log_pair, (B, T - 1, K, K)).swapaxes(0, 1)

    def advance(alpha: Array, terms: tuple[Array, Array]) -> tuple[Array, Array]:
        return jax.nn.logsumexp(alpha[:, :, None] + terms[1], axis=1) + terms[0], alpha

    unary = log_unary.swapaxes(0, 1)
    return (*lax.scan(advance, unary[0], (unary[1:], pair)), pair)


def log_normalizer(log_unary: Array, log_pair: Array) -> Array:
    return jax.nn.logsumexp(_filter(log_unary, log_pair)[0], axis=-1)


def sample_path(key: Array, log_unary: Array, log_pair: Array) -> Array:
    last, alphas, pair = _filter(log_unary, log_pair)
    noise = -jnp.log(random.exponential(key, log_unary.shape, last.dtype)).swapaxes(0, 1)

    def back(state: Array, terms: tuple[Array, Array]) -> tuple[Array, Array]:
        into = jnp.take_along_axis(terms[1], state[:, None, None], axis=2)[..., 0]
        state = jnp.argmax(terms[0] + into, axis=-1)
        return state, state

    end = jnp.argmax(last + noise[-1], axis=-1)
    _, path = lax.scan(back, end, (alphas + noise[:-1], pair), reverse=True)
    return jnp.concatenate([path, end[None]]).T
