import jax
import numpy as np
import pytest

from gibbs_jax import random


@pytest.mark.parametrize("shape", [(3,), (25, 5), (50, 3)])
@pytest.mark.x64
def test_filling_whole_vectors_changes_no_draw(shape, monkeypatch):
    a = np.linspace(0.5, 3, shape[-1])

    def draws():
        key = jax.random.key(0)
        return jax.jit(lambda: (random.normal(key, shape), random.gamma(key, a, shape)))()

    padded = draws()
    monkeypatch.setattr("gibbs_jax.random.vectorising._VECTOR_LENGTH", 1)
    with jax.default_matmul_precision("highest"):  # Any other setting makes JAX trace again.
        np.testing.assert_allclose(padded, draws(), rtol=1e-12)
