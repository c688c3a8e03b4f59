"""The gamma distribution, and those that are ratios of gammas."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from gibbs_jax.internals import pure_jit
from gibbs_jax.random._arguments import (
    Shape,
    ShapeLike,
    elementwise,
    float_dtype,
    positive,
    result_shape,
)
from gibbs_jax.random._elementary import Words, to_normal, to_uniform
from gibbs_jax.random._rejection import REJECTED, rejection_sample
from gibbs_jax.random._threefry import Source, source_of
from gibbs_jax.random.vectorising import stored


def gamma(
    key: Array, a: ArrayLike, shape: ShapeLike = None, dtype: DTypeLike | None = None
) -> Array:
    """Draw gammas of shape `a` and unit rate. Tiny shapes underflow to 0: see `loggamma`."""
    shape, (a,) = elementwise("gamma", shape, dtype, a=a)
    return standard_gamma(source_of(key), a, shape, log=False)


def loggamma(
    key: Array, a: ArrayLike, shape: ShapeLike = None, dtype: DTypeLike | None = None
) -> Array:
    """Draw the logarithms of gammas of shape `a` and unit rate."""
    shape, (a,) = elementwise("loggamma", shape, dtype, a=a)
    return standard_gamma(source_of(key), a, shape, log=True)


def inverse_gamma(
    key: Array, a: ArrayLike, shape: ShapeLike = None, dtype: DTypeLike | None = None
) -> Array:
    """Draw from the density x**(-a - 1) exp(-1 / x). Multiply by `b` for exp(-b / x)."""
    shape, (a,) = elementwise("inverse_gamma", shape, dtype, a=a)
    return 1 / standard_gamma(source_of(key), a, shape, log=False)


def logbeta(
    key: Array, a: ArrayLike, b: ArrayLike, shape: ShapeLike = None, dtype: DTypeLike | None = None
) -> tuple[Array, Array]:
    """Draw x from Beta(a, b), and return log(x) and log(1 - x), each to full precision."""
    shape, (a, b) = elementwise("beta", shape, dtype, a=a, b=b)
    return log_probabilities(_beta_logit(source_of(key), a, b, shape))


def beta(
    key: Array, a: ArrayLike, b: ArrayLike, shape: ShapeLike = None, dtype: DTypeLike | None = None
) -> Array:
    """Draw from Beta(a, b). Tiny shapes round to 0 or 1: see `logbeta`."""
    return jnp.exp(logbeta(key, a, b, shape, dtype)[0])


def logdirichlet(
    key: Array, alpha: ArrayLike, shape: ShapeLike = None, dtype: DTypeLike | None = None
) -> Array:
    """Draw the logarithms of Dirichlet vectors along the last axis, which `shape` leaves out."""
    alpha = jnp.asarray(alpha, float_dtype(dtype))
    if not alpha.ndim:
        raise ValueError("dirichlet: alpha is a scalar. Give one concentration for each category.")
    shape = result_shape("dirichlet", shape, **{"a batch of alpha": alpha.shape[:-1]})
    logs = standard_gamma(source_of(key), alpha, (*shape, alpha.shape[-1]), log=True)
    return jax.nn.log_softmax(logs)


def dirichlet(
    key: Array, alpha: ArrayLike, shape: ShapeLike = None, dtype: DTypeLike | None = None
) -> Array:
    """Draw Dirichlet vectors along the last axis, which `shape` leaves out."""
    return jnp.exp(logdirichlet(key, alpha, shape, dtype))


@pure_jit
def log_probabilities(logit: Array) -> tuple[Array, Array]:
    """log(x) and log(1 - x) from log(x / (1 - x))."""
    shared = jnp.log1p(jnp.exp(-jnp.abs(logit)))
    return jnp.minimum(logit, 0) - shared, jnp.minimum(-logit, 0) - shared


@partial(pure_jit, static_argnames=("shape", "log"))
def standard_gamma(source: Source, a: Array, shape: Shape, log: bool) -> Array:
    return rejection_sample(source, partial(_marsaglia_tsang, log=log), a, shape)


@partial(pure_jit, static_argnames="shape")
def _beta_logit(source: Source, a: Array, b: Array, shape: Shape) -> Array:
    is_first = lax.broadcasted_iota(np.int32, (2, *shape), 0) == 0
    both = jnp.where(is_first, jnp.broadcast_to(a, (2, *shape)), jnp.broadcast_to(b, (2, *shape)))
    first, second = standard_gamma(source, both, both.shape, log=True)
    return first - second


def _marsaglia_tsang(position: Words, test: Words, a: Array, log: bool) -> Array:
    """Propose d (1 + w)**3 for a normal w, at shape a + 1, where over 95% are accepted."""
    z, log_u = to_normal(position, a.dtype), jnp.log(to_uniform(test, a.dtype))
    d = a + 2 / 3
    w = z * (lax.rsqrt(d) / 3)
    # The usual z**2 / 2 + d (1 - v + log v), with the terms of size d cancelled by hand.
    log_ratio = stored(d * (3 * (jnp.log1p(w) - w + w * w * (0.5 - w / 3))))
    # Gamma(a) = Gamma(a + 1) u**(1 / a), and on acceptance u / ratio is a fresh uniform.
    log_fresh = stored(log_u - log_ratio)
    if log:
        x = jnp.log(d) + 3 * jnp.log1p(w) + log_fresh / a
    else:
        x = d * (1 + w) ** 3 * jnp.exp(log_fresh / a)
    return jnp.where(positive(a), jnp.where(log_fresh < 0, x, REJECTED), np.nan)
