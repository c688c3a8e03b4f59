import jax
import numpy as np
import pytest
from scipy import special

from gibbs_jax import random
from gibbs_jax.random._categorical import _quantile
from tests.random.goodness_of_fit import DRAWS, KEY, assert_counts


@pytest.mark.parametrize(("classes", "axis"), [(4, 0), (150, -1)])
def test_frequencies(dtype, classes, axis):
    logits = np.random.default_rng(0).uniform(-2, 2, (3, classes)) + np.c_[[0, -1e4, 1e4]]
    logits[0, [0, -1]] = logits[1, 1] = -np.inf
    logits = logits.astype(dtype)
    draws = np.asarray(random.categorical(KEY, np.moveaxis(logits, -1, axis), axis, (DRAWS, 3)))
    for column, row in zip(draws.T, logits.astype(float), strict=True):
        counts, possible = np.bincount(column, minlength=classes), row > -np.inf
        assert not counts[~possible].any()
        assert_counts(counts[possible], special.softmax(row[possible]))


@pytest.mark.parametrize("classes", [5, 301])
def test_impossible_classes_are_skipped_at_the_extreme_uniforms(dtype, classes):
    rng = np.random.default_rng(0)
    logits = np.where(rng.random((500, classes)) < 0.5, -np.inf, rng.normal(size=(500, classes)))
    logits[:, 2] = 0
    for u in (2.0**-65, 1 - np.finfo(dtype).epsneg):
        index = jax.jit(_quantile)(np.full(500, u, dtype), logits.astype(dtype))
        assert np.all(logits[np.arange(500), index] > -np.inf)


@pytest.mark.parametrize("classes", [1, 3, 40])
@pytest.mark.x64
def test_logits_that_define_no_distribution_give_minus_one(classes):
    logits = np.full((4, classes), -np.inf)
    logits[:, -1] = [np.nan, np.inf, -np.inf, -1e300]
    np.testing.assert_array_equal(random.categorical(KEY, logits), [-1, -1, -1, classes - 1])


def test_no_classes_is_an_error():
    with pytest.raises(ValueError, match="no classes"):
        random.categorical(KEY, np.zeros((3, 0)))
