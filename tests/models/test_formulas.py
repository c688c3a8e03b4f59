"""Formulas mean what they do in R 4, whose answers `fixtures/make_formulas.R` wrote."""

import csv
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest

from gibbs_jax import models
from gibbs_jax.cli.inputs import load_problem
from gibbs_jax.cli.options import parser

FIXTURES = Path(__file__).parent / "fixtures"
ROWS = pd.read_csv(FIXTURES / "rows.csv")
FROM_R = pd.read_csv(FIXTURES / "formulas.tsv", sep="\t", quoting=csv.QUOTE_NONE)


def least_squares(model):
    """The rank and the residual sum of squares, which no recoding of the columns changes."""
    X, y = model.keywords["X"], model.keywords["y"] - model.keywords.get("offset", 0)
    X = np.c_[X, np.ones(len(X))] if "intercept" in model.labels().priors else X
    return X.shape[1], np.linalg.lstsq(X, y)[1].item()


@pytest.mark.parametrize(("formula", "rank", "squares"), FROM_R.to_numpy().tolist())
def test_the_design_spans_what_rs_does(formula, rank, squares):
    model = models.linear(formula, ROWS)
    assert least_squares(model) == pytest.approx((rank, squares), rel=1e-10)
    for rows in ROWS[7:8], ROWS[7:8].astype({"flag": int}):
        np.testing.assert_allclose(model.new_data(rows)["X"], model.keywords["X"][7:8], atol=1e-12)


def test_truth_values_are_a_factor_from_every_source(tmp_path):
    expected = FROM_R.set_index("formula").loc[formula := "y ~ x:flag"].tolist()
    gap = ROWS[:1].assign(flag=None)
    padded = pd.concat([ROWS.astype({"flag": object}), gap])
    padded.to_json(tmp_path / "rows.json", orient="records")
    padded.to_csv(tmp_path / "rows.csv", index=False)
    lists = padded.to_dict("list")
    tables = [ROWS.convert_dtypes(), padded, lists, pl.DataFrame(lists)]
    built = [models.linear(formula, table, drop_missing=True) for table in tables]
    for file in FIXTURES / "rows.csv", *tmp_path.iterdir():
        line = ["sample", "linear", str(file), "--formula", formula, "--drop-missing"]
        built.append(load_problem(parser().parse_args(line)).model)
    for model in built:
        assert least_squares(model) == pytest.approx(expected, rel=1e-10)


@pytest.mark.parametrize(
    ("terms", "names"),
    [
        ("x * flag", ("x", "flag", "x:flag")),
        ("0 + flag", ("flag[False]", "flag[True]")),
        ("x:I(z > 0)", ("x:I(z > 0)[False]", "x:I(z > 0)[True]")),
        ("C(flag)", ("C(flag)[True]",)),
        ("I((x > 0) & (z > 0))", ("I((x > 0) & (z > 0))",)),
        ("x %in% g", ("x:g[u]", "x:g[v]")),
    ],
)
def test_a_truth_value_names_its_levels_only_where_both_have_a_column(terms, names):
    assert models.linear(f"y ~ {terms}", ROWS).labels().coords["coefficient"] == names


def test_truth_values_vary_by_group_and_count_successes():
    coords = models.linear("y ~ (0 + I(flag | other) | f)", ROWS).labels().coords
    assert coords["f_term"] == ("I(flag | other)[False]", "I(flag | other)[True]")
    model = models.logistic("cbind((x > 0) + flag, other) ~ z", ROWS)
    np.testing.assert_array_equal(
        model.keywords["trials"], 1 * (ROWS.x > 0) + ROWS.flag + ROWS.other
    )
    for success in False, 0, "FALSE":
        model = models.logistic("flag ~ z", ROWS, success=success)
        np.testing.assert_array_equal(model.keywords["y"], ~ROWS.flag)


@pytest.mark.parametrize(
    ("terms", "message"),
    [("(x + z + f)^20", "200,000 products"), (f"I({' + '.join('x' * 5000)})", "too long")],
    ids=["power", "sum"],
)
def test_a_short_formula_cannot_ask_for_much_work(terms, message):
    with pytest.raises(ValueError, match=message):
        models.linear(f"y ~ {terms}", ROWS)


def test_what_would_be_misread_is_refused():
    with pytest.raises(ValueError, match="in parentheses"):
        models.linear("y ~ I(2 * x %in% c(1, 2))", ROWS)
    with pytest.raises(ValueError, match=r"row 1, 'flag' is 2.*True or False"):
        models.linear("y ~ x:flag", ROWS).new_data({"x": [1], "flag": [2]})
    with pytest.raises(ValueError, match="outside its levels"):
        models.linear("y ~ factor(np.sign(x + 0.001))", ROWS).new_data({"x": [-0.001]})
