import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import special, stats

from gibbs_jax.steps.markov import log_normalizer, sample_path

normalizer = jax.jit(log_normalizer)


@jax.jit
def many_paths(unary, pair):
    keys = jax.random.split(jax.random.key(0), 20_000)
    return jax.vmap(sample_path, (0, None, None))(keys, unary, pair)


def path_weights(unary, pair):
    """The log weight of every path by enumeration, with shape (B, K**T)."""
    batch, length, states = unary.shape
    paths = np.array(list(itertools.product(range(states), repeat=length)))
    pair = pair[np.arange(batch) % len(pair)][:, np.arange(length - 1) % max(1, pair.shape[1])]
    t = np.arange(length)
    return unary[:, t, paths].sum(-1) + pair[:, t[:-1], paths[:, :-1], paths[:, 1:]].sum(-1)


def problem(batch, length, states, pair_shape):
    rng = np.random.default_rng(states)
    pair = rng.normal(size=(*pair_shape, states, states))
    pair[..., -1, :1] = -np.inf if states > 1 else 0
    return rng.normal(size=(batch, length, states)) - 1e4, pair


def assert_paths_follow_weights(unary, pair):
    _, length, states = unary.shape
    paths = np.asarray(many_paths(unary, pair))
    for chain, weights in enumerate(path_weights(unary.astype(float), pair.astype(float))):
        codes = np.ravel_multi_index(paths[:, chain].T, (states,) * length)
        counts, p = np.bincount(codes, minlength=len(weights)), special.softmax(weights)
        tails = np.minimum(
            stats.binom.cdf(counts, len(paths), p), stats.binom.sf(counts - 1, len(paths), p)
        )
        assert tails.min() > 1e-4 / len(p)


@pytest.mark.parametrize(
    "sizes",
    [
        (1, 4, 3, (1, 1)),
        (2, 4, 2, (2, 3)),
        (2, 2, 10, (1, 1)),
        (1, 1, 3, (1, 0)),
        (1, 3, 1, (1, 2)),
    ],
)
def test_agrees_with_enumeration(sizes):
    unary, pair = problem(*sizes)
    exact = special.logsumexp(path_weights(unary, pair), axis=1)
    np.testing.assert_allclose(normalizer(unary, pair), exact, rtol=1e-14)
    assert_paths_follow_weights(unary, pair)


terms = st.floats(-3, 3) | st.sampled_from([-np.inf, np.nan, -1e5, -800.0, -400.0, 750.0])


@settings(max_examples=150)
@given(arrays(float, (1, 4, 3), elements=terms), arrays(float, (1, 1, 3, 3), elements=terms))
def test_normalizer_is_right_for_any_terms(unary, pair):
    weights = path_weights(unary, pair)
    exact = special.logsumexp(np.where(np.isnan(weights), -np.inf, weights), axis=1)
    np.testing.assert_allclose(normalizer(unary, pair), exact, rtol=1e-13, atol=1e-9)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_state_far_behind_can_catch_up(dtype):
    unary = np.array([[[0, -900, -2000], [0, -900, 0], [-900, 0, 0], [-900, 1, 199]]], dtype)
    pair = np.where(np.eye(3), 0, [-np.inf, -1800, -np.inf]).astype(dtype)[None, None]
    with jax.enable_x64(dtype == np.float64):
        assert normalizer(unary, pair).dtype == dtype
        assert_paths_follow_weights(unary, pair)


def test_a_long_float32_chain_keeps_small_differences():
    unary = np.full((1, 20_000, 2), -4096, np.float32)
    unary[0, -1] = np.log([0.3, 0.7])
    with jax.enable_x64(False):
        gradient = jax.jit(jax.grad(lambda u: log_normalizer(u, jnp.zeros((1, 1, 2, 2)))[0]))(unary)
    np.testing.assert_allclose(gradient[0, -1], [0.3, 0.7], rtol=1e-5)


@pytest.mark.parametrize("pair_shape", [(1, 1), (2, 2)])
def test_gradient_agrees_with_enumeration(pair_shape):
    unary, pair = problem(2, 3, 3, pair_shape)
    unary[0, 1, 0] = unary[1, 0, :2] = -np.inf

    def gradient(function):
        return jax.jit(jax.grad(lambda *terms: function(*terms).sum(), (0, 1)))(unary, pair)

    exact = gradient(lambda *terms: jax.nn.logsumexp(path_weights(*terms), axis=1))
    for result, expected in zip(gradient(log_normalizer), exact, strict=True):
        np.testing.assert_allclose(result, expected, atol=1e-10, equal_nan=False)


def test_mismatched_shapes_are_refused():
    with pytest.raises(ValueError, match=r"needs \(1 or 1, 4 or 1, 3, 3\)"):
        log_normalizer(np.zeros((1, 5, 3)), np.zeros((1, 5, 3, 3)))
