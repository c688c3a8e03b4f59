"""The standard error of a mean from the spectral density at zero, as R's coda estimates it."""

import numpy as np
from numpy.typing import ArrayLike

from gibbs_jax.diagnostics.elements import per_element, standardized
from gibbs_jax.diagnostics.mixing import first_autocovariances


def time_series_se(values: ArrayLike) -> np.ndarray:
    """coda's time-series SE of draws shaped (chain, draw, ...), by element.

    Unlike coda's, it does not fall to zero when the draws are on a tiny scale.
    """
    return per_element(lambda series: spectral_se(*standardized(series)), values)


def spectral_se(unit: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """The same for a `standardized` block of series shaped (element, chain, draw)."""
    count, chains, draws = unit.shape
    if draws < 3:
        return np.full(count, np.nan)
    density = density_at_zero(unit.reshape(-1, draws)).reshape(count, chains)
    return scale * np.sqrt(density.mean(axis=1) / (chains * draws))


def density_at_zero(rows: np.ndarray) -> np.ndarray:
    """From the Yule-Walker autoregression of each row whose order has the least AIC."""
    count, draws = rows.shape
    max_order = min(draws - 1, int(10 * np.log10(draws)))
    lags = range(max_order + 1)
    covariance = (
        draws
        * first_autocovariances(rows[:, None], rows.mean(axis=1, keepdims=True), len(lags)).T.copy()
    )

    # The Levinson-Durbin recursion gives every order's fit from the one before.
    coefficients = np.zeros((max_order, count))
    innovation = np.repeat(covariance[:1] / draws, max_order + 1, axis=0)
    gain = np.ones_like(innovation)
    for k in range(max_order):
        explained = (coefficients[:k] * covariance[k:0:-1]).sum(axis=0)
        partial = (covariance[k + 1] - explained) / (draws * innovation[k])
        coefficients[:k] -= partial * coefficients[:k][::-1]
        coefficients[k] = partial
        innovation[k + 1] = innovation[k] * (1 - partial**2)
        gain[k + 1] = gain[k] * (1 - partial)  # one minus the sum of the coefficients

    order = np.argmin(draws * np.log(innovation) + 2 * np.array(lags)[:, None], axis=0)
    best = order, np.arange(count)
    density = innovation[best] * draws / (draws - order - 1) / gain[best] ** 2
    return np.where(np.ptp(rows, axis=1) == 0, 0.0, density)
