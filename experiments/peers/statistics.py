"""What an expert works out from the data before sampling."""

import numpy as np


def least_squares(X: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """X'X, the fitted coefficients and the least sum of squares: a regression needs no more."""
    gram = X.T @ X
    fitted = np.linalg.solve(gram, X.T @ y)
    return gram, fitted, np.sum((y - X @ fitted) ** 2)


def signed_rows(X: np.ndarray, y: np.ndarray) -> np.ndarray:
    """With a symmetric link, a failure is a success at the negated row."""
    return X * (2.0 * y - 1)[:, None]


def component_start(y: np.ndarray) -> np.ndarray:
    """Three means far enough apart to keep a chain out of the modes that merge two components."""
    return np.quantile(y, [0.1, 0.5, 0.9])
