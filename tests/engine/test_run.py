import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import gibbs_jax as gj

KEY = jax.random.key(0)


def count(key, state):
    return {**state, "n": state["n"] + 1}


def walk(drift, key, x):
    return x + drift + gj.random.uniform(key, x.shape, x.dtype)


def test_warm_up_and_thinning_keep_the_right_sweeps():
    draws, last = gj.run(KEY, count, {"n": 0, "_hidden": 7}, 4, num_warmup=5, thinning=3)
    assert list(draws) == ["n"]
    np.testing.assert_array_equal(draws["n"], [[8, 11, 14, 17]] * 4)
    assert jax.tree.map(list, last) == {"n": [17] * 4, "_hidden": [7] * 4}


def test_warmup_step_keep_and_a_start_drawn_for_each_chain():
    draws, _ = gj.run(
        KEY,
        count,
        lambda key: {"n": gj.random.uniform(key)},
        2,
        num_warmup=3,
        warmup=lambda key, state: {"n": state["n"] + 100},
        keep=lambda state: jnp.modf(state["n"]),
    )
    np.testing.assert_array_equal(draws[1], [[301, 302]] * 4)
    assert len(np.unique(draws[0][:, 0])) == 4


def test_the_loop_prepares_the_state_and_uses_the_looped_and_warm_up_forms():
    def plain(key, state):
        raise AssertionError("The looped form stands in for this one.")

    plain.prepare = lambda state: {"_step": 1, **state}
    plain.looped = lambda key, state: {**state, "n": state["n"] + state["_step"]}
    plain.warmup = lambda key, state: {**state, "_step": 2 * state["_step"]}
    draws, _ = gj.run(KEY, plain, {"n": 0}, 2, num_warmup=3, num_chains=1)
    np.testing.assert_array_equal(draws["n"], [[8, 16]])


def test_a_continued_run_equals_one_long_run_whatever_the_number_of_chains():
    sweep, start = Partial(walk, 0.0), np.zeros(2)
    whole, _ = gj.run(KEY, sweep, start, 10, num_chains=5)
    first, last = gj.run(KEY, sweep, start, 5, num_chains=3)
    second, _ = gj.run(KEY, sweep, last, 5, num_chains=3, start=5)
    np.testing.assert_array_equal(np.concatenate([first, second], 1), whole[:3])
    assert len(np.unique(np.diff(whole, axis=1))) == 5 * 9 * 2


def test_under_jit_and_vmap_in_float32():
    def last(drift):
        return gj.run(KEY, Partial(walk, drift), np.float32(0), 10, num_chains=2)[1]

    ends = jax.jit(jax.vmap(last))(np.float32([0, 1, 2]))
    assert ends.dtype == np.float32
    np.testing.assert_allclose(ends - ends[0], [[0, 0], [10, 10], [20, 20]], atol=1e-4)


def test_under_shard_map_with_a_shared_start():
    mesh = jax.make_mesh((1,), ("batch",), axis_types=(jax.sharding.AxisType.Auto,))
    spec = jax.sharding.PartitionSpec("batch")

    def draws(drift):
        def sweep(key, x):
            return x + gj.random.gamma(key, drift) + gj.random.gamma(key, 2.0)

        return gj.run(KEY, sweep, np.zeros(1), 3)[0]

    sharded = jax.shard_map(draws, mesh=mesh, in_specs=spec, out_specs=spec)
    np.testing.assert_allclose(jax.jit(sharded)(np.ones(1)), draws(np.ones(1)))


def test_dropped_and_thinned_sweeps_take_no_memory():
    def temporary_bytes(**sizes):
        run = jax.jit(lambda key: gj.run(key, Partial(walk, 0.0), np.zeros(100), 2, **sizes))
        return run.lower(KEY).compile().memory_analysis().temp_size_in_bytes

    few = temporary_bytes(num_warmup=10, thinning=10)
    assert temporary_bytes(num_warmup=10**6, thinning=10**6) == few


def test_a_changed_closure_is_never_stale():
    table = np.ones(2)

    def sweep(key, x):
        return x + jnp.sum(table)

    assert gj.run(KEY, sweep, 0.0, 1)[1][0] == 2
    table = np.full(2, 5.0)
    assert gj.run(KEY, sweep, 0.0, 1)[1][0] == 10


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"num_samples": 0}, "num_samples must be between 1"),
        ({"num_warmup": -1}, "num_warmup must be between 0"),
        ({"thinning": 1.5}, "thinning must be an integer"),
        ({"num_samples": 10**6, "thinning": 10**6}, "at most 2,1"),
        ({"start": -1}, "cannot be -1"),
        ({"init": {}}, "state is empty"),
        ({"key": np.zeros(3)}, "one random key"),
        ({"sweep": {"n": 0}}, "not a function"),
        ({"sweep": lambda key, state: {**state, "m": 0}}, "added 'm'"),
        ({"sweep": lambda key, state: {"n": state["n"] / 2}}, r"dtype of 'n' .* \(0.0, not 0"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gj.run(**{"key": KEY, "sweep": count, "init": {"n": 0}, **arguments})


def test_importing_the_package_does_not_import_jax():
    code = "import sys, gibbs_jax; assert 'jax' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_subpackage_does_not_hide_the_function_of_its_name():
    from gibbs_jax.derive.sampler import derive

    assert gj.derive is derive
