from io import BytesIO

import numpy as np
import pytest
from scipy import stats

from gibbs_jax.diagnostics import plot, plot_path
from gibbs_jax.diagnostics.replicates import Replicated, plot_replicates
from gibbs_jax.labels import Labels

RNG = np.random.default_rng(0)
DRAWS = {"a": RNG.normal(size=(2, 5000)), "b": RNG.gamma(3, size=(2, 5000))}


@pytest.mark.parametrize("kind", ["trace", "autocorrelation", "rank", "pair", "forest"])
def test_awkward_draws_are_drawn_and_names_stay_text(kind):
    draws = {"$\\bad{$": np.full((20, 30), 0.5), "z": RNG.random((20, 30)) < 0.5}
    picture = BytesIO()
    plot(draws, kind).savefig(picture, format="png", dpi=30)
    assert picture.getvalue().startswith(b"\x89PNG")


def test_the_density_is_right_and_a_long_trace_keeps_its_extremes():
    trace, density = plot(DRAWS, sites="b").axes
    assert trace.lines[0].get_ydata().max() == DRAWS["b"][0].max()
    x, y = density.lines[0].get_data()
    np.testing.assert_allclose(y[x > 1], stats.gamma(3).pdf(x[x > 1]), atol=0.025)


def test_many_elements_are_cut_with_a_note_and_can_be_named():
    draws = {"big": RNG.normal(size=(2, 20, 100, 100)), "last": RNG.normal(size=(2, 20))}
    figure = plot(draws)
    assert "8 of 10,001" in figure.get_suptitle()
    assert figure.axes[-1].get_title() == "Density of last"
    line = plot(draws, sites=["big[7,93]"]).axes[0].lines[1]
    np.testing.assert_array_equal(line.get_ydata(), draws["big"][1, :, 7, 93])


def test_the_path_moves_along_the_first_named_axis_first():
    corners = plot_path(DRAWS, ["b", "a"], sweeps=1).axes[0].lines[0].get_xydata()
    a, b = DRAWS["a"][0], DRAWS["b"][0]
    np.testing.assert_array_equal(corners, [[b[0], a[0]], [b[1], a[0]], [b[1], a[1]]])


@pytest.mark.parametrize(
    ("options", "message"),
    [({"kind": "violin"}, "Choose from"), ({"sites": "c"}, "a, b"), ({"sites": "a[1]"}, "shape")],
)
def test_unknown_requests_list_the_choices(options, message):
    with pytest.raises(ValueError, match=message):
        plot(DRAWS, **options)


def test_a_forest_shows_quantiles_and_sorts_a_large_site_from_end_to_end():
    big = RNG.normal(size=(2, 20, 10_000)) + 10 * RNG.permutation(10_000)
    small, large = plot({"b": DRAWS["b"][:, :20], "big": big}, "forest").axes
    wide, narrow = (lines.get_segments()[0][:, 0] for lines in small.collections)
    expected = np.quantile(DRAWS["b"][:, :20], [0.025, 0.975, 0.25, 0.75])
    np.testing.assert_allclose([*wide, *narrow], expected)
    medians, ticks = np.median(big, axis=(0, 1)), large.get_yticklabels()
    assert ticks[0].get_text() == f"big[{medians.argmax()}]"
    assert ticks[-1].get_text() == f"big[{medians.argmin()}]"
    np.testing.assert_allclose(large.lines[0].get_xdata()[[0, -1]], [max(medians), min(medians)])
    assert "of 10,000" in large.get_title("left")


@pytest.mark.filterwarnings("error")  # matplotlib warns when labels leave the panels no room
@pytest.mark.parametrize("kind", ["trace", "forest"])
def test_long_labels_are_cut_but_stay_apart(kind):
    labels = Labels({"x": ("term",)}, {"term": tuple(f"a\n{'b' * 300}{i}" for i in range(2))})
    figure = plot({"x": RNG.normal(size=(2, 20, 2))}, kind, labels=labels)
    figure.savefig(BytesIO(), dpi=30)
    titles = [axes.get_title() for axes in figure.axes[::2]]
    names = titles if kind == "trace" else [x.get_text() for x in figure.axes[0].get_yticklabels()]
    assert [name[-3:] for name in names] == ["b0]", "b1]"]
    assert all(len(name) < 50 and name.isprintable() for name in names)


def test_a_forest_keeps_a_series_in_its_order():
    level = np.random.default_rng(0).normal(np.sin(np.arange(60)), size=(2, 50, 60))
    years = tuple(f"${year}$" for year in range(1900, 1960))
    labels = Labels(dict.fromkeys(["level", "state"], ("time",)), {"time": years})
    top, bottom = plot({"level": level, "state": 1 * (level > 0)}, "forest", labels=labels).axes
    np.testing.assert_allclose(top.lines[0].get_ydata(), np.median(level, axis=(0, 1)))
    np.testing.assert_allclose(bottom.lines[0].get_ydata(), np.mean(level > 0, axis=(0, 1)))
    last = top.get_xticklabels()[-1]
    assert (last.get_text(), last.get_parse_math()) == ("$1959$", False)


def test_censored_data_are_shown_by_their_distribution_function():
    observed, *simulated = np.maximum(np.random.default_rng(0).normal(size=(21, 200)), 0)
    site = Replicated(observed, np.array(simulated), is_discrete=False, total=200)
    grid, share = plot_replicates({"y": site}, 1).axes[0].lines[-1].get_data()
    np.testing.assert_allclose(share, np.mean(observed <= grid[:, None], axis=1))
    assert share[0] == 0
