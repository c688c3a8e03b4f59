import jax
import numpy as np
import pytest


@pytest.fixture(params=[np.float32, np.float64], scope="module")
def precision(request):
    return request.param


@pytest.fixture
def dtype(precision):
    """Run the test in both of JAX's modes, with implicit dtype promotion forbidden."""
    with jax.enable_x64(precision == np.float64), jax.numpy_dtype_promotion("strict"):
        yield precision
