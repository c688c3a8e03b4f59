"""Exact random variates with the signatures of `jax.random`."""

import jax
import jax.numpy as jnp
from jax.random import (
    beta, bits, categorical, dirichlet, exponential, fold_in, gamma, loggamma, normal, split,
    truncated_normal, uniform, wald,
)


def inverse_gamma(key, a, shape=None, dtype=None):
    return 1 / gamma(key, a, shape, dtype)


def logbeta(key, a, b, shape=None, dtype=None):
    shape = jnp.broadcast_shapes(jnp.shape(a), jnp.shape(b)) if shape is None else shape
    first, second = split(key)
    logit = loggamma(first, a, shape, dtype) - loggamma(second, b, shape, dtype)
    return jax.nn.log_sigmoid(logit), jax.nn.log_sigmoid(-logit)


def logdirichlet(key, alpha, shape=None, dtype=None):
    shape = None if shape is None else (*shape, jnp.shape(alpha)[-1])
    return jax.nn.log_softmax(loggamma(key, alpha, shape, dtype))
