"""The posterior of the normal model by quadrature, which the experiments hold their draws to."""

import numpy as np
from normal_by_hand import Prior
from scipy import special, stats


class Exact:
    """`mu` is normal given `sig2`, so only `sig2` needs a grid, which is even in its log."""

    def __init__(self, y: np.ndarray, prior: Prior) -> None:
        n, log_sig2 = len(y), np.log(y.var()) + np.linspace(-10, 14, 3000)
        self._sig2, self._step = np.exp(log_sig2), log_sig2[1] - log_sig2[0]
        spread = prior.sig2_0 + self._sig2 / n
        self._weights = special.softmax(
            -(prior.nu_0 + (n - 1) / 2) * log_sig2
            - (prior.beta_0 + n * y.var() / 2) / self._sig2
            - (np.log(spread) + (y.mean() - prior.mu_0) ** 2 / spread) / 2
        )
        self._variance = 1 / (1 / prior.sig2_0 + n / self._sig2)
        self._mean = self._variance * (prior.mu_0 / prior.sig2_0 + y.sum() / self._sig2)

    def mean(self, site: str) -> float:
        return float(self._weights @ {"mu": self._mean, "sig2": self._sig2}[site])

    def cdf(self, site: str, x: float) -> float:
        if site == "sig2":
            return float(np.interp(x, self._sig2, self._weights.cumsum() - self._weights / 2))
        return float(self._weights @ special.ndtr((x - self._mean) / np.sqrt(self._variance)))

    def density(self, site: str, x: np.ndarray) -> np.ndarray:
        if site == "sig2":
            return np.interp(x, self._sig2, self._weights / (self._step * self._sig2))
        return stats.norm.pdf(x[:, None], self._mean, np.sqrt(self._variance)) @ self._weights
