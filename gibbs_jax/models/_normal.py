"""Normal observations with unknown mean and variance."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.typing import ArrayLike


def normal(
    y: ArrayLike,
    mu_0: ArrayLike = 0.0,
    sig2_0: ArrayLike = 1.0,
    nu_0: ArrayLike = 1.0,
    beta_0: ArrayLike = 1.0,
) -> None:
    """y[i] ~ Normal(mu, variance sig2), with independent priors.

    mu ~ Normal(mu_0, variance sig2_0), and sig2 ~ InverseGamma(shape nu_0, rate beta_0).
    """
    y = _checked_observations(y)
    _check_number("mu_0", mu_0, "the prior mean of mu", positive=False)
    _check_number("sig2_0", sig2_0, "the prior variance of mu")
    _check_number("nu_0", nu_0, "the shape of the prior of sig2")
    _check_number("beta_0", beta_0, "the rate of the prior of sig2")

    mu = numpyro.sample("mu", dist.Normal(mu_0, sig2_0**0.5))
    sig2 = numpyro.sample("sig2", dist.InverseGamma(nu_0, beta_0))
    with numpyro.plate("observation", len(y)):
        numpyro.sample("y", dist.Normal(mu, jnp.sqrt(sig2)), obs=y)


def variance_prior(n_0: float = 2.0, s2_0: float = 1.0) -> dict[str, float]:
    """`nu_0` and `beta_0` for a prior worth `n_0` observations whose variance is `s2_0`."""
    _check_number("n_0", n_0, "the number of observations that the prior is worth")
    _check_number("s2_0", s2_0, "the prior guess of the variance")
    return {"nu_0": n_0 / 2, "beta_0": n_0 * s2_0 / 2}


def _checked_observations(y: Any) -> Any:
    traced = isinstance(y, jax.core.Tracer)
    y = y if traced else np.asarray(y, float)
    if y.ndim != 1 or y.size == 0:
        found = "is empty" if y.size == 0 else f"has shape {y.shape}"
        raise ValueError(f"y {found}. The normal model needs a list of one or more observations.")
    if not traced and not np.isfinite(y).all():
        index = np.isfinite(y).argmin()
        found = "missing (NaN)" if np.isnan(y[index]) else y[index]
        raise ValueError(
            f"Observation {index + 1} of y is {found}, but the normal model needs finite data. "
            "Correct the value or remove it."
        )
    return y


def _check_number(name: str, value: Any, meaning: str, positive: bool = True) -> None:
    if np.ndim(value) != 0:
        raise ValueError(f"{name} has shape {np.shape(value)}, but {meaning} is a single number.")
    if isinstance(value, jax.core.Tracer):
        return
    number = np.asarray(value)
    if number.dtype.kind not in "iuf" or not np.isfinite(number) or (positive and number <= 0):
        wanted = "a finite number above zero" if positive else "a finite number"
        raise ValueError(f"{name} is {value}, but {meaning} must be {wanted}.")
