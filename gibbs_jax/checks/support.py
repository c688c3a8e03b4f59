"""Whether a site's value is one that its distribution can give.

NumPyro's `log_prob` may be finite outside the support. Its own validation is no cure, because
distributions lose it on the way out of a `scan`.
"""

from typing import Any

import jax
import jax.numpy as jnp
from numpyro.distributions import (
    Distribution,
    ExpandedDistribution,
    Independent,
    MaskedDistribution,
)


def unwrapped(law: Distribution) -> tuple[Distribution, jax.Array]:
    """The distribution inside any plates and masks, and which of its batch elements count."""
    counted = jnp.array(True)
    while isinstance(law, MaskedDistribution | Independent | ExpandedDistribution):
        if isinstance(law, MaskedDistribution):
            counted &= law._mask
        elif isinstance(law, Independent):
            counted = counted.reshape(counted.shape + (1,) * law.reinterpreted_batch_ndims)
        law = law.base_dist
    return law, counted


def log_support(site: dict[str, Any]) -> jax.Array:
    """0 if the site's value is in its support wherever it is not masked, and -inf if not."""
    law, counted = unwrapped(site["fn"])
    inside = law.support(jnp.asarray(site["value"]))
    return jnp.where(jnp.all(inside | ~counted), 0.0, -jnp.inf)


def missing_entries(site: dict[str, Any]) -> jax.Array:
    """Where an observed value is NaN and not masked."""
    law, counted = unwrapped(site["fn"])
    is_nan = jnp.isnan(site["value"])
    counted = counted.reshape(counted.shape + (1,) * law.event_dim)
    # A mask with more elements than the value applies to copies of it.
    return is_nan & counted if (is_nan & counted).shape == is_nan.shape else is_nan
