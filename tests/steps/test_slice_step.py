import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from monte_carlo import assert_mean, assert_moments

import gibbs_jax as gj

KEY = jax.random.key(0)


def run(step, init, count=20_000):
    return gj.run(KEY, step, init, count, num_warmup=200, num_chains=1)


def test_coupled_elements_are_right_by_default():
    def log_density(state):
        a, b = state["x"][0]
        return -(a**2 - 1.6 * a * b + b**2) / (2 * 0.36)

    draws, _ = run(gj.steps.slice("x", log_density), {"x": np.zeros((1, 2))})
    assert set(draws) == {"x"}
    assert_moments(draws["x"], 0, 1)
    assert_mean(draws["x"].prod(-1), 0.8)


@pytest.mark.parametrize("independent", [True, False])
def test_every_kind_of_bound(independent):
    low = np.array([0, -np.inf, 0, -np.inf, -1e20])
    high = np.array([np.inf, 0, 1, np.inf, 1e20])

    def log_density(state):
        a, b, c, d, e = state["x"]
        terms = jnp.stack([-0.9 * jnp.log(a) - a, b, jnp.log(c), -(d**2) / 2, -(e**2) / 2])
        return terms if independent else terms.sum()

    step = gj.steps.slice("x", log_density, low=low, high=high, independent=independent)
    draws = run(step, {"x": np.array([1, -1, 0.5, 0, 0])})[0]["x"]
    assert_moments(draws, [0.1, -1, 2 / 3, 0, 0], [0.1**0.5, 1, 18**-0.5, 1, 1])
    assert_mean(np.log(draws[..., 0]), jax.scipy.special.digamma(0.1))


def test_an_integer_site_reaches_its_bounds():
    step = gj.steps.slice("n", lambda state: jnp.log(state["n"]), low=1, high=4)
    draws = run(step, {"n": 1})[0]["n"]
    assert_mean(draws[..., None] == np.arange(6), [0, 0.1, 0.2, 0.3, 0.4, 0])


def test_only_warmup_tunes_and_data_stay_leaves():
    step = gj.steps.slice("x", Partial(lambda sd, state: -abs(state["x"]) / sd, 5.0), low=0.0)
    assert 5.0 in jax.tree.leaves(step)
    bare = {"x": 1.0}
    prepared = step.prepare(bare)
    (entry,) = set(prepared) - {"x"}
    assert step.prepare(prepared) == prepared

    @jax.jit
    def results(step):
        return step.warmup(KEY, bare), step(KEY, prepared), step.warmup(KEY, prepared)

    from_bare, plain, tuned = results(step)
    assert set(from_bare) == {"x"}
    assert from_bare["x"] == plain["x"] != 1
    assert plain[entry] == prepared[entry] != tuned[entry]


@pytest.mark.parametrize(
    ("options", "state", "message"),
    [
        ({}, {"y": 0.0}, "state has only"),
        ({}, {"x": np.zeros(2)}, "independent=True"),
        ({"low": 0}, {"x": 0.0}, "x is 0.0, but it must start between"),
        ({"low": 1, "high": 1}, {"x": 1.0}, "below `high`"),
        ({"width": 0}, {"x": 1.0}, "width is 0"),
    ],
)
def test_bad_input_is_explained(options, state, message):
    with pytest.raises(ValueError, match=message):
        gj.steps.slice("x", lambda state: -(state["x"] ** 2), **options)(KEY, state)


def test_a_traced_start_outside_the_bounds_turns_nan():
    step = gj.steps.slice("x", lambda state: -state["x"], low=0)
    assert np.isnan(jax.jit(step)(KEY, {"x": -1.0})["x"])
