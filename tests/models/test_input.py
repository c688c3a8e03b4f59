"""Formulas, tables and priors: what the models make of them, and what they refuse."""

import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest

import gibbs_jax as gj
from gibbs_jax import models


def coefficients(model):
    return model.labels().coords["coefficient"]


def with_cell(frame, column, value, row=4):
    return frame.assign(**{column: frame[column].astype(object).mask(frame.index == row, value)})


def test_the_catalogue_imports_no_library():
    code = "import sys, gibbs_jax.models; sys.exit(bool({'jax', 'numpy'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.x64
def test_all_kinds_of_table_give_the_same_model(frame):
    polars = pytest.importorskip("polars")
    lists = frame.to_dict("list")
    tables = [
        lists,
        polars.DataFrame(lists),
        polars.DataFrame(lists).cast({"f": polars.Categorical}),
        {name: np.array(values) for name, values in lists.items()} | {"x": jnp.array(lists["x"])},
        frame.convert_dtypes(),
        frame.set_axis(np.zeros(len(frame), int)),
    ]
    formula = "y ~ x * f + log(t) + (z | a)"
    expected = models.linear(formula, frame)
    for table in tables:
        model = models.linear(formula, table)
        assert model.labels() == expected.labels()
        for name, array in expected.keywords.items():
            np.testing.assert_allclose(model.keywords[name], array, atol=1e-12)


def test_the_data_are_neither_changed_nor_shared(frame):
    data = {"y": frame.y.to_numpy().copy(), "x": frame.x.to_numpy().copy()}
    model = models.linear("y ~ x", data)
    np.testing.assert_array_equal(data["x"], frame.x)
    assert not any(np.shares_memory(x, y) for x in model.keywords.values() for y in data.values())


@pytest.mark.parametrize(
    ("formula", "names"),
    [
        ("y ~ x + f", ("x", "f[q]", "f[r]")),
        ("y ~ 0 + f", ("f[p]", "f[q]", "f[r]")),
        ("y ~ x*z - x", ("z", "x:z")),
        ("y ~ factor(part)", ("factor(part)[1]", "factor(part)[2]")),
        ("y ~ I(f == 'q') + offset(x)", ("I(f == 'q')",)),
        ("log(y) ~ sqrt(t) + (1 | a)", ("sqrt(t)",)),
    ],
)
def test_coefficients_carry_their_names(frame, formula, names):
    assert coefficients(models.linear(formula, frame)) == names


def test_odd_column_names(frame):
    odd = {"y": "yield", "x": "Sepal.Length", "t": "dose (mg) | ~", "z": "C", "a": "größe"}
    formula = "yield ~ log(Sepal.Length) + `dose (mg) | ~` + C + C(part) + (1 | größe)"
    model = models.linear(formula, frame.rename(columns=odd))
    assert coefficients(model)[:3] == ("log(Sepal.Length)", "dose (mg) | ~", "C")
    plain = models.linear("y ~ log(x) + t + z + C(part) + (1 | a)", frame)
    np.testing.assert_array_equal(model.keywords["X"], plain.keywords["X"])


def test_a_caret_is_a_power_and_integers_do_not_overflow(frame):
    data = frame.assign(k=frame.a * 10**10, square=(frame.a * 1e10) ** 2)
    ours, plain = (models.linear(f"y ~ {x}", data).keywords["X"] for x in ("I(k^2)", "square"))
    np.testing.assert_allclose(ours, plain)


def test_a_dot_leaves_out_columns_with_other_jobs(frame):
    data = frame[["hits", "x", "z", "t", "a"]].assign(n=8)
    model = models.logistic("hits ~ . + offset(log(t)) + (1 | a)", data, trials="n")
    assert coefficients(model) == ("x", "z")


def test_nested_groups_are_the_combinations_that_occur(frame):
    model = models.linear("y ~ (1 | a/part)", frame)
    levels = np.array(model.labels().coords["a:part"])[model.keywords["groups"][1]]
    assert list(levels) == [f"{a}:{part}" for a, part in zip(frame.a, frame.part, strict=True)]


def test_the_roles_of_columns():
    formula = "k ~ x + C(f) + offset(log(t)) + (z | a/b)"
    roles = dict.fromkeys("ktn", "number") | dict.fromkeys("xz", "either")
    roles |= dict.fromkeys("fab", "category")
    assert models.columns(formula, model="logistic", trials="n") == roles
    assert models.columns("y ~ .", ["y", "u"], model="probit") == {"y": "either", "u": "either"}
    assert models.columns("flow", model="hmm") == {"flow": "number"}


def test_missing_rows_are_reported(frame):
    with pytest.warns(UserWarning, match="Left out 1 of 240 rows, in which y is missing.*row 5"):
        assert len(models.linear("y ~ x", with_cell(frame, "y", None)).keywords["y"]) == 239
    model = models.linear("y ~ x + (1 | f)", with_cell(frame, "f", " "), drop_missing=True)
    np.testing.assert_array_equal(model.keywords["y"], frame.y.drop(4))
    assert "1 of 240 rows, in which f is missing" in model.labels().notes[0]


def test_errors_count_rows_as_the_user_does(frame):
    data = with_cell(with_cell(frame, "y", None, row=0), "t", 0)
    with pytest.raises(ValueError, match=r"In row 5, 'log\(t\)' is -inf"):
        models.linear("y ~ log(t)", data, drop_missing=True)
    with pytest.raises(ValueError, match="In line 7,"):
        lines = pd.RangeIndex(3, 243, name="line")
        models.linear("y ~ log(t)", data.set_axis(lines), drop_missing=True)


def test_a_text_response_says_which_level_is_one(frame):
    for success, one in (None, "yes"), ("no", "no"):
        model = models.probit("event ~ x", frame, success=success)
        np.testing.assert_array_equal(model.keywords["y"], frame.event == one)
        assert f"event = {one!r} (1)" in model.notes[0]


@pytest.mark.parametrize(
    ("formula", "change", "message"),
    [
        ("y ~ x", ("x", None), "row 5, 'x' is missing.*drop_missing=True"),
        ("y ~ (1 | a)", ("a", None), "row 5, 'a' is missing"),
        ("y ~ x", ("x", np.inf), "row 5, 'x' is inf"),
        ("y ~ x", ("y", -np.inf), "row 5, 'y' is -inf"),
        ("y ~ x", ("x", "n/a"), "row 5, 'x' is 'n/a'.*mostly numbers"),
        ("y ~ x", ("y", "12 kg"), "row 5, 'y' is '12 kg'"),
        ("y ~ offset(f)", None, "row 1, 'f' is"),
        ("y ~ log(f)", None, "'f' holds text"),
        ("y ~ xx", None, "no column 'xx'. Did you mean 'x'"),
        ("y ~ one", None, "'one' is 1 in every row"),
        ("one ~ x", None, "'one' is 1 in every row"),
        ("y ~ (1 | one)", None, "only the level '1'"),
        ("y ~ (one | a)", None, "no slope"),
        ("y ~ x + t + z + I(x - 2 * z)", None, "collinear with 'x', 'z',"),
        ("y ~ I(x + 1e9) + x", None, "collinear"),
        ("y ~ id", None, r"240 levels.*\(1 \| id\)"),
        ("y ~ (1 | id)", None, "cannot be told from the noise"),
        ("y ~ I(2 * y + 1)", None, "fit the response exactly"),
        ("y ~ (1 | a)", ("a", "4"), "values of two types"),
        ("y ~ day", None, "dates"),
        ("y ~ (1 | a) + (x | a)", None, "twice"),
        ("y ~ x + 1 | a", None, "in parentheses"),
        ("y ~ x * (1 | a)", None, "can only be added"),
        ("y ~ x - offset(z)", None, "can only be added"),
        ("y ~ (1 | log(t))", None, "columns after it"),
        ("y ~ (x", None, "parentheses do not match"),
        ("y ~ x +", None, "cannot be read"),
        ("y + z ~ x", None, "one column"),
        ("cbind(y, z) ~ x", None, "is for logistic and probit"),
        ("y ~ I(40 < x < 60)", None, "each comparison in parentheses"),
        ("y ~ ns(f, 3)", None, "The functions include"),
        ("x", None, "needs a response"),
        ("y ~ 0", None, "nothing to estimate"),
        ("y ~ spline(x)", None, "spline"),
    ],
)
def test_bad_formulas_and_columns(frame, formula, change, message):
    day = pd.date_range("2020-01-01", periods=len(frame))
    data = frame.assign(one=1, id=[f"id{i}" for i in frame.index], day=day)
    with pytest.raises(ValueError, match=message):
        models.linear(formula, with_cell(data, *change) if change else data)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda d: models.poisson("count ~ x", with_cell(d, "count", 2.5)), "row 5.*2.5.*whole"),
        (lambda d: models.poisson("count ~ x", with_cell(d, "count", -1)), "row 5.*-1"),
        (lambda d: models.logistic("hits ~ x", d), "0 or 1.*trials="),
        (lambda d: models.logistic("hits ~ x", d, trials=5), "more than its number of trials"),
        (lambda d: models.logistic("hits ~ x", d, trials="t"), "'t' is.*whole"),
        (lambda d: models.probit("f ~ x", d), "two levels, but has 3"),
        (lambda d: models.probit("event ~ x", d, success="Yes"), "has the levels 'no', 'yes'"),
        (lambda d: models.censored("capped ~ x", d), "needs lower= or upper="),
        (lambda d: models.censored("capped ~ x", d, lower=0), "below its lower limit"),
        (lambda d: models.censored("capped ~ x", d, lower=3, upper=2), "below the upper"),
        (lambda d: models.robust("y ~ x", d, df=0), "df is 0"),
        (lambda d: models.linear("y ~ x + z + t", d[:3]), "4 coefficients for 3 rows"),
        (lambda d: models.linear("y ~ x", d[:0]), "no rows"),
        (lambda d: models.linear("y ~ x", {"y": [1, 2, 4], "x": [1, 2]}), "equally long"),
        (lambda d: models.linear("y ~ x", d.to_numpy()), "pandas or polars"),
        (lambda d: models.linear(d, "y ~ x"), "comes first"),
        (lambda d: models.horseshoe("y ~ x + z", d, expected=2), "expected is 2"),
        (lambda d: models.spike_slab("y ~ x", d), "two or more"),
        (lambda d: models.mixture("y", d, components=1), "components is 1"),
        (lambda d: models.mixture("y"), "the data too"),
        (lambda d: models.mixture(d[["x", "y"]]), "shape"),
        (lambda d: models.hmm([1, 1, 2, 2]), "2 different values"),
        (lambda d: models.hmm("f", d), "must be a number"),
        (lambda d: models.local_level("y", d, time="x"), "no later than the row before"),
        (lambda d: models.change_point("y", d, family="poisson"), "whole number"),
        (lambda d: models.change_point([1, 1, 5, 5]), "constant on both sides"),
    ],
)
def test_bad_responses_and_options(frame, build, message):
    with pytest.raises(ValueError, match=message):
        build(frame)


@pytest.mark.parametrize(
    ("priors", "message"),
    [
        ({"sgima": "HalfNormal(1)"}, "names 'sgima'.*'sigma'"),
        ({"sigma": "Normal(0, 1)"}, "sigma is positive"),
        ({"sigma": "HalfNormal(-1)"}, "cannot be used"),
        ({"x": "Uniform(2, 1)"}, "cannot be used"),
        ({"x": "Gauss(0, 1)"}, "no distribution 'Gauss'"),
        ({"x": "Normal(0, pi)"}, "pi is not a number"),
        ({"x": 3}, "no NumPyro distribution"),
        ({"x": "Poisson(3)"}, "one continuous number"),
        ({"cor_a": "LKJ(3, 1)"}, "LKJ of size 2"),
    ],
)
def test_bad_priors(frame, priors, message):
    with pytest.raises(ValueError, match=message):
        models.linear("y ~ x + (z | a)", frame, priors=priors)


def test_priors_are_put_into_words(frame):
    priors = {"x": "student_t(3, 0, scale=2)", "sigma": dist.HalfCauchy(5.0)}
    words = models.linear("y ~ x + (1 | a)", frame.assign(y=frame.y + 1e9), priors=priors)
    words = words.labels().priors
    assert (words["beta[x]"], words["sigma"]) == ("StudentT(3, 0, 2)", "HalfCauchy(5)")
    assert words["intercept"].startswith(f"Normal({frame.y.mean() + 1e9:.0f}"[:16])
    assert words["sd_a"].endswith(f"of mean {frame.y.std(ddof=0):.4g}")


def test_new_rows_must_have_fitted_levels(frame):
    model = models.linear("y ~ f + (1 | a)", frame)
    with pytest.raises(ValueError, match=r"row 2, 'f' is 's'. The fitted levels"):
        model.new_data({"f": ["p", "s"], "a": [0, 1]})
    with pytest.raises(ValueError, match=r"row 1, 'a' is '77'.*new_levels=True"):
        model.new_data({"f": ["p"], "a": [77]})


def test_series_report_gaps_and_uneven_times():
    model = models.local_level([1.0, None, 4, 2], time=[2000, 2001, 2003, 2004])
    assert "missing in 1 of 4 rows" in model.notes[1] and "unevenly" in model.notes[0]
    assert model.labels().coords["time"] == ("2000", "2001", "2003", "2004")


def test_long_series_store_no_site_for_each_row():
    y = np.random.default_rng(0).normal(size=10_001)
    for model in gj.models.hmm(y), gj.models.local_level(y):
        assert "sigma" in model.keep and not {"state", "_state", "level", "_walk"} & {*model.keep}
