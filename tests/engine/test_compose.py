import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import gibbs_jax as gj

KEY = jax.random.key(0)


def append(digit):
    return lambda key, state: {**state, "digits": 10 * state["digits"] + digit}


def shift(amount, key, state):
    return {**state, "x": state["x"] + amount}


class Tuned:
    """Counts its sweeps, and in warm-up its tunings."""

    def __init__(self, tunes=False):
        self.tunes = tunes
        self.warmup = None if tunes else Tuned(tunes=True)

    def __call__(self, key, state):
        return {**state, "x": state["x"] + 1, "_tunings": state["_tunings"] + self.tunes}

    def prepare(self, state):
        return {"_tunings": 0, **state}

    def report(self, state):
        return {"x: tunings": state["_tunings"]}


def test_fixed_order_is_the_order_given():
    assert gj.compose(append(1), append(2), append(3))(KEY, {"digits": 0}) == {"digits": 123}


def test_random_order_is_uniform_over_permutations():
    sweep = gj.compose(append(1), append(2), append(3), order="random")
    n = 6000
    digits = jax.jit(jax.vmap(lambda key: sweep(key, {"digits": 0})))(jax.random.split(KEY, n))
    orders, counts = np.unique(digits["digits"], return_counts=True)
    assert list(orders) == [int("".join(order)) for order in itertools.permutations("123")]
    assert np.abs(counts - n / 6).max() < 4 * np.sqrt(n * 5 / 36)


@pytest.mark.parametrize("order", ["fixed", "random"])
def test_each_step_gets_its_own_key(order):
    def note(name):
        return lambda key, state: {**state, name: jax.random.key_data(key)}

    start = dict.fromkeys("abc", np.zeros(2, np.uint32))
    seen = jax.jit(gj.compose(*map(note, "abc"), order=order))(KEY, start)
    assert len({tuple(bits.tolist()) for bits in [*seen.values(), jax.random.key_data(KEY)]}) == 4


def test_a_sweep_maps_over_the_data_of_its_steps():
    sweeps = gj.compose(Partial(shift, jnp.arange(3.0)), lambda key, state: {"x": 2 * state["x"]})
    assert len(jax.tree.leaves(sweeps)) == 1
    states = jax.jit(jax.vmap(lambda sweep: sweep(KEY, {"x": 1.0})))(sweeps)
    np.testing.assert_array_equal(states["x"], [2, 4, 6])


def test_optional_attributes_are_passed_on_through_nesting():
    sweep = gj.compose(gj.compose(Tuned()), Partial(shift, 10.0))
    state = sweep.prepare({"x": 0.0})
    assert sweep.report(sweep(KEY, state)) == {"x: tunings": 0}
    assert sweep.report(sweep.warmup(KEY, state)) == {"x: tunings": 1}


def test_a_cache_is_trusted_only_by_a_step_that_is_alone():
    step = Tuned()
    step.looped = append(1)
    assert gj.compose(step).looped is step.looped
    assert gj.compose(step, step).looped is None


def test_a_step_that_assigns_leaves_the_callers_state_alone():
    def assign(key, state):
        state["x"] += 1
        return state

    start = {"x": 0.0}
    assert gj.compose(assign, assign)(KEY, start) == {"x": 2.0}
    assert start == {"x": 0.0}


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ({"x": np.zeros(3), "y": 0.0}, r"Step 2 \(faulty\) changed the shape of 'x' from \(\) to"),
        ({"x": np.float32(0), "y": 0.0}, "dtype of 'x' from float64 to float32"),
        ({"x": 1, "y": 0.0}, "dtype of 'x' from float64 to int64"),
        ({"x": 0.0}, "dropped 'y'"),
        (None, "returned None"),
        (0.0, "return the whole state"),
    ],
)
def test_a_step_that_changes_the_form_of_the_state_is_named(result, message):
    def faulty(key, state):
        return result

    with pytest.raises((TypeError, ValueError), match=message):
        gj.compose(Partial(shift, 1.0), faulty)(KEY, {"x": 0.0, "y": 0.0})


def test_bad_arguments():
    with pytest.raises(ValueError, match="at least one step"):
        gj.compose()
    with pytest.raises(TypeError, match="own argument"):
        gj.compose([append(1), append(2)])
    with pytest.raises(ValueError, match="'fixed' or 'random'"):
        gj.compose(append(1), order="shuffled")
