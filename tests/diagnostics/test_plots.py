from io import BytesIO

import numpy as np
import pytest
from scipy import stats

from gibbs_jax.diagnostics import plot, plot_path

RNG = np.random.default_rng(0)
DRAWS = {"a": RNG.normal(size=(2, 5000)), "b": RNG.gamma(3, size=(2, 5000))}


@pytest.mark.parametrize("kind", ["trace", "autocorrelation", "rank", "pair"])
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
