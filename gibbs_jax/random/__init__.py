"""Exact random variates with the signatures of `jax.random`. Invalid parameters give NaN."""

from gibbs_jax.random._categorical import categorical
from gibbs_jax.random._elementary import exponential, normal, uniform, wald
from gibbs_jax.random._gamma import (
    beta,
    dirichlet,
    gamma,
    inverse_gamma,
    logbeta,
    logdirichlet,
    loggamma,
)
from gibbs_jax.random._log_concave import (
    log_generalized_inverse_gaussian,
    log_truncated_beta,
    log_truncated_gamma,
    truncated_beta,
    truncated_gamma,
)
from gibbs_jax.random._multivariate import multivariate_normal_precision, wishart
from gibbs_jax.random._polya_gamma import polya_gamma
from gibbs_jax.random._threefry import bits, fold_in, split
from gibbs_jax.random._truncated_normal import truncated_normal

__all__ = [
    "beta",
    "bits",
    "categorical",
    "dirichlet",
    "exponential",
    "fold_in",
    "gamma",
    "inverse_gamma",
    "log_generalized_inverse_gaussian",
    "log_truncated_beta",
    "log_truncated_gamma",
    "logbeta",
    "logdirichlet",
    "loggamma",
    "multivariate_normal_precision",
    "normal",
    "polya_gamma",
    "split",
    "truncated_beta",
    "truncated_gamma",
    "truncated_normal",
    "uniform",
    "wald",
    "wishart",
]
