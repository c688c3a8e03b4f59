"""Parts of the rules' example models, with priors narrow enough to simulate from."""

from __future__ import annotations

from typing import Any

import numpy as np
import numpyro.distributions as dist
from numpyro import sample


def normal(name: str, size: int | None = None, scale: Any = 1.0, loc: Any = 0.0) -> Any:
    return sample(name, dist.Normal(loc, scale).expand([size] if size else []))


def sd(name: str) -> Any:
    """The sd that has a gamma precision of this name."""
    return sample(name, dist.Gamma(3, 2)) ** -0.5


def groups(count: int, rows: int) -> np.ndarray:
    return np.random.default_rng(count).permutation(np.arange(rows) % count)


def design(rows: int, columns: int) -> np.ndarray:
    return np.random.default_rng(rows).normal(size=(rows, columns))


def zeros(*shape: int, dtype: type = float) -> dict[str, np.ndarray]:
    """Data for a model `(y)`. They lend only their shape."""
    return {"y": np.zeros(shape, dtype)}
