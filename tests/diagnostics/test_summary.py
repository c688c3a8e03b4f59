from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from arviz_stats.base import array_stats
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.signal import lfilter
from scipy.stats import norm, rankdata

from gibbs_jax.diagnostics import ess_bulk, ess_mean, ess_tail, rhat, summarize, time_series_se
from gibbs_jax.diagnostics.mixing import normal_scores
from gibbs_jax.diagnostics.tables import shortened

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture(scope="module")
def draws():
    table = pd.read_csv(FIXTURES / "draws.csv")
    return {name: table[name].to_numpy().reshape(3, -1) for name in table}


def test_every_figure_equals_codas(draws):
    coda = pd.read_csv(FIXTURES / "coda.csv", index_col=0)
    ours = summarize(draws).to_frame().drop(columns=["ess_bulk", "ess_tail", "rhat"])
    assert list(ours.index) == list(coda.index)
    np.testing.assert_allclose(ours.to_numpy(), coda.to_numpy(), rtol=1e-9)


@settings(max_examples=60)
@given(
    seed=st.integers(0, 2**32),
    chains=st.integers(2, 5),
    length=st.integers(8, 301),
    memory=st.sampled_from([-0.9, -0.3, 0.0, 0.5, 0.99]),
    ties=st.booleans(),
)
def test_rank_statistics_equal_arvizs(seed, chains, length, memory, ties):
    noise = np.random.default_rng(seed).normal(size=(chains, length, 3))
    values = lfilter([1], [1, -memory], noise, axis=1)
    values = np.round(4 * values) if ties else values
    axes = {"chain_axis": 0, "draw_axis": 1}
    np.testing.assert_allclose(ess_bulk(values), array_stats.ess(values, method="bulk", **axes))
    np.testing.assert_allclose(ess_mean(values), array_stats.ess(values, method="mean", **axes))
    np.testing.assert_allclose(rhat(values), array_stats.rhat(values, **axes))
    # ArviZ counts a tail that no draw is in as perfectly mixed (ties, or a dropped middle draw),
    # and rounds a quantile that falls on a draw to either side of it.
    if not ties and length % 2 == 0 and (chains * length - 1) % 20:
        tail = array_stats.ess(values, method="tail", prob=(0.05, 0.95), **axes)
        np.testing.assert_allclose(ess_tail(values), tail)


@pytest.mark.parametrize("scale", [2.0**-700, 2.0**-66, 2.0**700])
def test_figures_follow_the_scale_of_the_draws(draws, scale):
    plain, scaled = (summarize({"x": draws["slow"] * s})["x"] for s in (1, scale))
    for name, value in plain.items():
        unit = 1 if name in ("ess_bulk", "ess_tail", "rhat") else scale
        assert scaled[name] / unit == pytest.approx(value), name


def test_degenerate_draws_have_no_effective_size(draws):
    broken = draws["slow"].copy()
    broken[1, 5] = np.nan
    for values in (np.full((4, 100), 0.1), broken, draws["slow"][:, :3]):
        assert np.isnan([f(values) for f in (ess_bulk, ess_tail, ess_mean, rhat)]).all()
    assert time_series_se(np.full((4, 100), 0.1)) == 0
    assert summarize({"x": broken}).to_frame().isna().all(axis=None)
    assert summarize({"x": np.ones((1, 1))})["x"]["mean"] == 1


def test_elements_are_named_in_order_across_blocks():
    values = np.random.default_rng(0).normal(size=(2, 500, 30, 10)) + np.arange(300).reshape(30, 10)
    frame = summarize({"b": values}).to_frame()
    assert frame.loc["b[29,3]", "mean"] == pytest.approx(values[..., 29, 3].mean())
    assert frame.loc["b[17,0]", "rhat"] == pytest.approx(rhat(values[..., 17, 0]))


def test_a_long_summary_shows_small_sites_whole_and_the_worst_element():
    rng = np.random.default_rng(0)
    big = rng.normal(size=(2, 100, 500))
    big[0, :, 321] += 5
    summary = summarize({"big": big, "small": rng.normal(size=(2, 100, 3))}, start=101, thinning=5)
    text = str(summary)
    assert len(text.splitlines()) < 140
    for part in ("Iterations = 101:596", "big[321]", "small[2]", "8 of 503"):
        assert part in text
    assert "big[499]" in summary.to_text(max_rows=None)


def test_group_effects_do_not_crowd_out_coefficients():
    rng = np.random.default_rng(0)
    sizes = {"a": 300, "b": 200, "beta": 45, "sigma": 1}
    text = str(summarize({site: rng.normal(size=(2, 20, n)) for site, n in sizes.items()}))
    assert all(f"beta[{k}]" in text for k in range(45))
    assert "56 of 546" in text
    assert "max_rows=None" in text


def test_of_too_many_scalars_the_worst_is_shown():
    draws = {f"x{k}": x for k, x in enumerate(np.random.default_rng(0).normal(size=(80, 2, 50)))}
    draws["x71"][0] += 5
    text = str(summarize(draws))
    assert "x71 " in text
    assert "60 of 80" in text


def test_large_numbers_are_written_out():
    values = np.random.default_rng(0).normal(250_000, 90_000, size=(2, 50))
    row = str(summarize({"price": values})).splitlines()[8].split()
    assert row[:3] == ["price", f"{values.mean():.0f}", f"{values.std(ddof=1):.0f}"]


def test_the_spread_of_offset_draws_is_visible(draws):
    quantiles = str(summarize({"x": 1e8 + draws["independent"]})).splitlines()[-1].split()
    assert len(set(quantiles)) == 6


def test_names_stay_text_in_html(draws):
    html = summarize({"<script>": draws["slow"]})._repr_html_()
    assert "&lt;script&gt;" in html
    assert "<script>" not in html


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({}, "no draws"),
        ({"x": np.zeros(10)}, "'x' has shape"),
        ({"x": np.zeros((2, 10)), "y": np.zeros((2, 9))}, "'y' has .* one run"),
        ({"x": np.zeros((2, 10), complex)}, "real numbers"),
    ],
)
def test_malformed_draws_are_refused(bad, message):
    with pytest.raises(ValueError, match=message):
        summarize(bad)


@given(
    arrays(
        float,
        (3, 2, 9),
        elements=st.floats(allow_nan=False) | st.integers(0, 40).map(lambda k: 1 + k * 2.0**-52),
    )
)
def test_ranks_are_exact_for_draws_that_differ_only_in_their_last_bits(series):
    expected = norm.ppf((rankdata(series.reshape(3, -1), axis=1) - 3 / 8) / (18 + 1 / 4))
    np.testing.assert_allclose(normal_scores(series).reshape(3, -1), expected, atol=1e-12)


def test_threads_and_stacked_scalars_change_no_figure():
    values = np.random.default_rng(0).normal(size=(2, 4096, 130))
    values[0, :, 101] += 1
    scalars = summarize({f"s{i}": values[..., i] for i in range(130)})
    np.testing.assert_allclose(scalars.to_frame(), summarize({"x": values}).to_frame(), rtol=1e-9)
    assert "60 of 130" in str(scalars)
    assert "s101 " in str(scalars)


@given(st.lists(st.text("ab\n", min_size=1).map(lambda text: f"{'x' * 30}{text}{'x' * 30}")))
def test_shortened_names_stay_distinct(names):
    assert len(set(shortened(names, 20))) == len(set(names))
