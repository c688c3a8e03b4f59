"""Elliptical slice sampling: a block with a Gaussian prior and any likelihood, without tuning."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from gibbs_jax.steps.slice import draw_uniforms, shrink


def elliptical_slice_update(
    key: Array, log_likelihood: Callable[[Array], Array], x: Array, mean: ArrayLike, noise: Array
) -> Array:
    """Update `x`, whose prior is Gaussian about `mean`; `noise` is a fresh, centred prior draw."""

    def rotated(angle: Array) -> Array:
        # Written as a change to x, so that an angle of zero gives x exactly.
        return (x + (x - mean) * (jnp.cos(angle) - 1) + noise * jnp.sin(angle)).astype(x.dtype)

    uniforms = draw_uniforms(key, 2, (), x.dtype)
    found = shrink(uniforms, lambda angle: log_likelihood(rotated(angle)), 2 * jnp.pi)
    return rotated(found.offset)
