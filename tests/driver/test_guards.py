"""Errors and warnings of `sample`."""

from functools import partial

import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import gibbs_jax as gj

sample = partial(gj.sample, 0, progress=False)


def independent(key, state):
    return {**state, "x": gj.random.uniform(key)}


def breaks_once(when, key, state):
    """`b[1]` is NaN in one sweep of the chains that start above `0.9`, and `a` follows it."""
    n = state["n"] + 1
    b = jnp.where((n == when) & (state["_luck"] > 0.9) & (jnp.arange(3) == 1), jnp.nan, 1.0 * n)
    return {**state, "n": n, "b": b, "a": b.sum()}


def luck(key):
    return {"n": 0, "a": 0.0, "b": jnp.zeros(3), "_luck": gj.random.uniform(key)}


@pytest.mark.parametrize(
    "options",
    [{}, {"keep": ["n"]}, {"thinning": 7}, {"num_chains": 64}],
    ids=["kept", "not kept", "thinned away", "in a group"],
)
def test_nan_names_site_iteration_and_chain(options):
    options = {"num_chains": 30, "num_warmup": 100, **options}
    starts = gj.run(0, lambda key, state: state, luck, 1, num_chains=30)[1]["_luck"]
    chain = np.flatnonzero(starts > 0.9)[0]
    for when, phase in (1, ", during warm-up"), (100, ", during warm-up"), (778, ""):
        message = (
            rf"Site 'b' \(element \[1\]\) became NaN at iteration {when} of chain {chain}{phase}, "
            "and with it 'a'"
        )
        with pytest.raises(FloatingPointError, match=message):
            sample(gj.Sampler(luck, Partial(breaks_once, np.array(when))), **options)


@pytest.mark.parametrize(
    ("y", "message"),
    [([], "data are empty"), ([1, np.nan], r"\[1\] .* is nan"), ([-np.inf, 1], r"\[0\] .* -inf")],
)
def test_bad_data_are_refused_even_where_a_step_would_hide_them(y, message):
    def step(key, state):
        proposal = gj.random.uniform(key)
        better = jnp.sum((np.array(y) - proposal) ** 2) < 1
        return {"x": jnp.where(better, proposal, state["x"])}

    with pytest.raises(ValueError, match=message):
        sample(gj.Sampler({"x": 0.0}, step))


@pytest.mark.filterwarnings("error")
def test_masked_data_infinite_bounds_and_constant_sites_are_welcome():
    def step(y, high, key, state):
        total = jnp.sum(jnp.where(jnp.isnan(y), 0, y - gj.random.uniform(key)))
        return {**state, "x": jnp.minimum(total, high).sum()}

    sweep = Partial(step, np.array([1.0, np.nan]), np.array([np.inf, 5]))
    assert sample(gj.Sampler({"x": 0.0, "fixed": 1.0}, sweep)).draws["x"].mean() == pytest.approx(
        1, abs=0.04
    )


def test_one_warning_names_the_sites_in_doubt():
    def step(key, state):
        u = gj.random.uniform(key)
        return {"good": u, "slow": state["slow"] + u - 0.5, "vast": jnp.exp(720 * u)}

    def values(state):
        return {**state, "log": jnp.log(state["good"] - 0.5)}

    start = dict.fromkeys(["good", "slow", "vast"], 0.0)
    with pytest.warns(gj.ConvergenceWarning) as caught:
        sample(gj.Sampler(start, step, values=values))
    (warning,) = caught
    lines = str(warning.message).splitlines()
    assert [line.split("'")[1] for line in lines[:-1]] == ["log", "vast", "slow"]
    assert "NaN" in lines[0] and "infinite" in lines[1] and "R-hat" in lines[2]
    assert warning.filename == __file__


def test_draws_that_cannot_fit_are_refused():
    sampler = gj.Sampler({"x": 0.0, "big": np.zeros(10**6)}, independent)
    with pytest.raises(MemoryError, match=r"32,000.\d GB.*`keep` \(the largest: big.*`thinning`"):
        sample(sampler, num_samples=10**6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": gj.Sampler({"x": np.nan}, independent)}, "'x' starts at nan"),
        ({"model": gj.Sampler({"x": np.zeros(2)}, independent)}, "changed the shape of 'x'"),
        ({"model": gj.compose(independent)}, r"Sampler\(init, sweep\)"),
        ({"model": "normal"}, "model or a Sampler"),
        ({"data": {"y": 1}}, "holds its own data"),
        ({"keep": []}, "nothing to store"),
        ({"keep": lambda state: state}, "takes site names"),
        ({"num_chains": 0}, "num_chains must be between 1"),
        ({"num_warmup": 0.5}, "num_warmup must be an integer"),
        ({"thinning": 10**7}, "at most 2,1"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sample(**{"model": gj.Sampler({"x": 0.0}, independent), **arguments})
