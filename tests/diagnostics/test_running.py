"""Running summaries and nested R-hat, against stored draws, ArviZ and theory."""

import warnings
from functools import partial
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import lfilter

import gibbs_jax as gj
from gibbs_jax.diagnostics import convergence_problems
from gibbs_jax.diagnostics.mixing import nested_rhat, scale_reduction, split
from gibbs_jax.diagnostics.running import Accumulator, Running, Sums

sample = partial(gj.sample, 0, progress=False)


def running(values, cuts=(), group=1, superchains=None):
    chains, draws = values.shape[:2]
    sink = Accumulator(Sums.empty(chains, values.shape[2:], values.dtype), 0)
    for low, high in pairwise(sorted({0, *(cut % draws for cut in cuts), draws})):
        for first in range(0, chains, group):
            place = slice(first, first + group), slice(low, high)
            sink[place] = values[place]
        sink = Accumulator(sink.sums(high), high) if high % 2 else sink
    return Running({"x": sink.sums(draws)}, draws, superchains)


def autoregression(rho, *shape, seed=0):
    noise = np.random.default_rng(seed).normal(size=shape)
    noise[:, 1:] *= (1 - rho**2) ** 0.5
    return lfilter([1], [1, -rho], noise, axis=1)


@given(
    chains=st.integers(1, 5),
    draws=st.integers(2, 700),
    shape=st.sampled_from([(), (1,), (2, 3), (40,)]),
    cuts=st.lists(st.integers(0, 700), max_size=5),
    group=st.integers(1, 3),
    offset=st.sampled_from([0, 1e8]),
)
def test_moments_are_right_and_the_same_however_a_run_is_cut(
    chains, draws, shape, cuts, group, offset
):
    values = autoregression(0.5, chains, draws, *shape) + offset
    whole, pieces = running(values), running(values, cuts, group)
    for first, second in zip(whole.sums["x"], pieces.sums["x"], strict=True):
        np.testing.assert_array_equal(first, second)
    centred = values - offset
    np.testing.assert_allclose(whole["x"]["mean"], centred.mean((0, 1)) + offset, 1e-15, 1e-13)
    np.testing.assert_allclose(whole["x"]["variance"], centred.var((0, 1), ddof=1), 1e-11)
    assert whole.sums["x"].batches.size <= 80 * values[0, 0].size


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.float32])
def test_narrow_types_are_summed_in_float64(dtype):
    values = (autoregression(0, 2, 5000) > 0).astype(dtype)
    assert running(values)["x"]["sd"] == pytest.approx(values.astype(float).std(ddof=1), 1e-12)


def test_r_hat_is_the_split_one():
    values = autoregression(0.99, 4, 1024, 5)
    expected = scale_reduction(split(np.moveaxis(values, 2, 0)))
    np.testing.assert_allclose(running(values)["x"]["rhat"], expected, 1e-12)


@pytest.mark.parametrize(("chains", "draws"), [(1, 9000), (4, 2100), (200, 12)])
def test_the_standard_error_is_that_of_a_correlated_mean(chains, draws):
    rho, copies, lags = 0.7, 400, np.arange(1, draws)
    time = 1 + 2 * np.sum((1 - lags / draws) * rho**lags)
    found = running(autoregression(rho, chains, draws, copies), group=chains)["x"]
    ratios = found["mcse"] ** 2 / (time / (chains * draws))
    assert abs(ratios.mean() - 1) < 4 * ratios.std() / copies**0.5 < 0.06
    np.testing.assert_allclose(found["ess"], found["variance"] / found["mcse"] ** 2)


def test_problems_are_found_where_they_are_and_nowhere_else():
    values = autoregression(0.5, 4, 1000, 300)
    values[..., 5] = 3
    assert not convergence_problems({}, running=running(values))
    assert "never moved" in convergence_problems({}, running=running(values[..., 5]))[0]
    values[0, :, 17] += 1
    assert "x[17] has not mixed" in convergence_problems({}, running=running(values))[0]
    values[1, 9, 4] = np.inf
    assert (
        "x[4] has draws that are not finite" in convergence_problems({}, running=running(values))[0]
    )


def test_a_large_site_prints_its_first_and_worst_elements():
    values = autoregression(0, 4, 100, 500) + 1e8
    values[0, :, 321] += 5
    summary = running(values)
    lines = str(summary).splitlines()
    assert len(lines) < 70
    assert lines[-3].split()[:2] == ["x[321]", f"{values[..., 321].mean():.2f}"]
    assert "Showing 5 of 500" in summary._repr_html_()
    assert summary.to_frame()["rhat"].idxmax() == "x[321]"


@pytest.mark.parametrize("draws", [4, 25])
def test_nested_r_hat_equals_arviz(draws):
    base = pytest.importorskip("arviz_stats.base")
    values = autoregression(0.9, 12, draws, 3)
    ids = np.repeat(np.arange(3), 4)
    expected = base.array_stats.rhat_nested(values, ids, "identity", chain_axis=0, draw_axis=1)
    np.testing.assert_allclose(nested_rhat(values, 3), expected, 1e-12)
    np.testing.assert_allclose(nested_rhat(values * 1e-200, 3), expected, 1e-12)
    np.testing.assert_allclose(running(values, superchains=3)["x"]["nested_rhat"], expected, 1e-12)


def test_nested_r_hat_of_one_draw_a_chain():
    # The superchains' means 1 and 5 have variance 8, and each superchain's draws have variance 2.
    assert nested_rhat([[0], [2], [4], [6]], 2) == pytest.approx(5**0.5)
    with pytest.raises(ValueError, match="4 chains cannot form 3 superchains"):
        nested_rhat(np.zeros((4, 1)), 3)


def test_the_nested_check_sees_location_and_spread_in_heavy_tails_but_not_chance():
    rng = np.random.default_rng(0)
    alarms = [
        convergence_problems({"x": rng.standard_cauchy((256, 1, 20))}, superchains=8)
        for _ in range(200)
    ]
    assert sum(map(bool, alarms)) <= 7  # At the promised 1%, more has a chance of 0.001.
    for shift, scale in ((5, 1), (0, 20)):
        values = rng.standard_cauchy((256, 1, 20))
        values[:64, :, 3] = shift + scale * values[:64, :, 3]
        assert (
            "x[3] still depends on its start"
            in convergence_problems({"x": values}, superchains=8)[0]
        )
    assert (
        "too few draws" in convergence_problems({"x": rng.normal(size=(16, 1))}, superchains=4)[0]
    )


def drift(key, state):
    x = 0.9 * state["x"] + 0.19**0.5 * gj.random.normal(key, (2,))
    return {"x": x, "total": x.sum(), "start": state["start"]}


def dispersed(key):
    x = 10 * gj.random.normal(key, (2,))
    return {"x": x, "total": 0.0, "start": x}


DRIFT = gj.Sampler(dispersed, drift)


@pytest.mark.filterwarnings("error")
def test_sample_summarises_what_it_does_not_store():
    stored = sample(DRIFT, num_samples=5000)
    for options, kept, summarised in [
        ({"keep": "total", "running": True}, ["total"], ["start", "x"]),
        ({"running": ["x"]}, ["start", "total"], ["x"]),
        ({"keep": ["x"], "running": ["x"]}, ["x"], ["x"]),
        ({"running": True}, [], ["start", "total", "x"]),
    ]:
        fit = sample(DRIFT, num_samples=5000, **options)
        assert (list(fit.draws), list(fit.running)) == (kept, summarised)
        np.testing.assert_allclose(fit.running["x"]["sd"], stored.draws["x"].std((0, 1), ddof=1))
    with pytest.raises(ValueError, match=r"not stored. `fit.running`"):
        fit.summary()
    with pytest.raises(ValueError, match=r"running names 'y'.*start, total, x"):
        sample(DRIFT, running=["y"])
    with pytest.warns(gj.ConvergenceWarning, match=r"Site 'x': x\[.\] has not mixed"):
        sample(DRIFT, num_samples=50, num_warmup=0, running=True)


@pytest.mark.parametrize("summarised", [False, True])
def test_superchains_share_their_starts_and_are_judged_on_one_draw(summarised):
    options = {"num_chains": 256, "superchains": 8, "num_samples": 1, "running": summarised}
    with pytest.warns(gj.ConvergenceWarning, match="still depends on its start"):
        sample(DRIFT, num_warmup=15, **options)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        fit = sample(DRIFT, num_warmup=100, **options)
    starts = fit.last_state["start"][:, 0].reshape(8, 32)
    assert (starts == starts[:, :1]).all()
    assert (len(set(starts[:, 0])), len(set(fit.last_state["total"]))) == (8, 256)


def test_superchains_need_starts_that_differ():
    fixed = gj.Sampler({"x": np.zeros(2), "total": 0.0, "start": np.zeros(2)}, drift)
    with pytest.raises(ValueError, match="Every superchain has the same start"):
        sample(fixed, superchains=2)
