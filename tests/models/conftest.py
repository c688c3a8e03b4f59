import numpy as np
import pandas as pd
import pytest
from scipy.special import expit


@pytest.fixture(scope="session")
def frame():
    """Rows with every kind of predictor, group and response."""
    rng, rows = np.random.default_rng(0), 240
    a, b, part = np.arange(rows) % 20, rng.integers(8, size=rows), rng.integers(3, size=rows)
    x, z, t = rng.normal(50, 10, rows), rng.normal(size=rows), rng.uniform(1, 3, rows)
    effects = rng.normal(0, 0.7, (20, 2))[a]
    eta = 0.05 * (x - 50) + effects[:, 0] + (0.3 + effects[:, 1]) * z + rng.normal(0, 0.5, 8)[b]
    columns = {"a": a, "b": b, "part": part, "x": x, "z": z, "t": t}
    return pd.DataFrame(
        columns
        | {
            "f": rng.choice(["p", "q", "r"], rows),
            "y": 100 + 10 * eta + rng.normal(0, 5, rows),
            "capped": np.clip(eta + rng.normal(size=rows), -0.5, 2),
            "event": np.where(rng.random(rows) < expit(eta), "yes", "no"),
            "hits": rng.binomial(8, expit(eta)),
            "count": rng.poisson(t * np.exp(eta)),
        }
    )
