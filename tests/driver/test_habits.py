"""What a user of NumPyro would try first."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest

import gibbs_jax as gj
from gibbs_jax.diagnostics.plots import KINDS

X, Y = np.array([1.0, 2, 3]), np.array([2.0, 4, 7])


def line(x, y=None):
    slope = numpyro.sample("<b>$slope$", dist.Normal())
    numpyro.sample("y", dist.Normal(slope * x), obs=y)


@pytest.fixture(scope="module")
def fit():
    return gj.sample(0, line, {"x": X, "y": Y}, progress=False)


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ((X, Y), {}),
        (((X, Y),), {}),
        ((X,), {"y": Y}),
        ((), {"x": X, "y": Y}),
        (((X,),), {"y": Y}),
        ((pd.DataFrame({"x": X}),), {"y": Y}),
    ],
)
def test_data_may_come_as_in_numpyro(fit, given, named):
    np.testing.assert_equal(gj.sample(0, line, *given, **named, progress=False).draws, fit.draws)


def test_a_table_beside_an_argument_by_name_still_gives_its_columns():
    def model(x, y=None, sd=1.0):
        numpyro.sample("y", dist.Normal(numpyro.sample("b", dist.Normal()) * x, sd), obs=y)

    table = pd.DataFrame({"x": X, "y": Y})
    draws = gj.sample(0, model, table, sd=0.5, progress=False).draws["b"]
    precision = 1 + 4 * X @ X
    assert abs(draws.mean() - 4 * X @ Y / precision) < 4 * (precision * draws.size) ** -0.5
    with pytest.raises(TypeError, match="'y'"):
        gj.sample(0, model, table, y=Y)


def test_data_that_do_not_fit_and_misspelt_options_are_named():
    with pytest.raises(gj.ModelError, match=r"\(x, y\)"):
        gj.sample(0, line, X, Y, 1000)
    with pytest.raises(TypeError, match="'x'"):
        gj.sample(0, line, X, x=X)
    with pytest.raises(TypeError, match="'num_sample'"):
        gj.sample(0, lambda **data: None, num_sample=10)


def test_under_a_transformation_sample_points_to_run():
    for call in (
        lambda: jax.jit(lambda: gj.sample(0, line, X, Y))(),
        lambda: jax.vmap(lambda y: gj.sample(0, line, X, y))(Y[None]),
        lambda: jax.vmap(lambda key: gj.sample(key, line, X, Y))(jax.random.key(0)[None]),
    ):
        with pytest.raises(TypeError, match=r"gj\.run"):
            call()


def test_a_notebook_gets_tables_in_which_names_stay_text(fit):
    for html in fit._repr_html_(), fit.summary()._repr_html_():
        assert (
            "<th>&lt;b&gt;$slope$</th>" in html and "<b>" not in html and "mathjax_ignore" in html
        )


@pytest.mark.parametrize("kind", KINDS)
def test_what_is_not_finite_is_left_out_of_a_plot_and_named(kind):
    x, broken = np.random.default_rng(0).normal(size=(2, 2, 50, 2))
    broken[0, 7, 1] = np.nan
    draws = {"all": np.full((2, 50), np.inf), "x": x, "some": broken}
    figure = gj.diagnostics.plot(draws, kind)
    assert figure.get_suptitle().endswith("all, some")
    texts = [text.get_text() for text in figure.findobj(lambda x: hasattr(x, "get_text"))]
    assert any("some[0]" in x for x in texts) and not any("some[1]" in x for x in texts)
    with pytest.raises(ValueError, match=r"some\[1\]"):
        gj.diagnostics.plot(draws, kind, ["some[1]"])
