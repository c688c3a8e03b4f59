"""Data as users hold them: lists, JAX arrays, and pandas and polars objects."""

from decimal import Decimal

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pytest

import gibbs_jax as gj

COLUMNS = {"x": [0.5, 1.5, 2.0, 4.0], "g": [0, 1, 0, 1], "y": [1.0, 2.0, None, 4.5]}
TABLES = [pd.DataFrame, pl.DataFrame]


def model(x, g, y=None):
    effect = numpyro.sample("effect", dist.Normal(0, 5).expand([2]))
    slope = numpyro.sample("slope", dist.Normal(0, 5))
    numpyro.sample("y", dist.Normal(effect[g] + slope * x, 1), obs=y)


def on_matrix(X, y):
    slopes = numpyro.sample("slope", dist.Normal(0, 5).expand([X.shape[1]]))
    numpyro.sample("y", dist.Normal(X @ slopes, 1), obs=y)


def slopes(model, data):
    return gj.sample(0, model, data, num_warmup=10, progress=False).draws["slope"]


@pytest.mark.parametrize(
    "data",
    [
        *(table(COLUMNS | {"comment": list("abcd")}) for table in TABLES),
        {name: pl.Series(x) for name, x in COLUMNS.items()},
        dict(pd.DataFrame(COLUMNS, index=[9, 3, 5, 1]).convert_dtypes()),
        COLUMNS | {"x": [Decimal(x) for x in COLUMNS["x"]], "g": jnp.array(COLUMNS["g"])},
    ],
)
def test_every_container_gives_the_same_draws(data):
    arrays = {name: np.array(x, int if name == "g" else float) for name, x in COLUMNS.items()}
    np.testing.assert_array_equal(slopes(model, data), slopes(model, arrays))


@pytest.mark.parametrize("table", TABLES)
def test_a_table_is_a_matrix_only_where_the_model_needs_one(table):
    def on_table(X, y):
        on_matrix(np.column_stack([X["x"], X["g"]]), y)

    data = {"X": table({name: COLUMNS[name] for name in "xg"}), "y": COLUMNS["y"]}
    expected = slopes(on_matrix, data | {"X": np.transpose([COLUMNS["x"], COLUMNS["g"]])})
    np.testing.assert_allclose(slopes(on_matrix, data), expected)
    np.testing.assert_allclose(slopes(on_table, data), expected)


def test_a_misspelt_column_or_a_word_is_named():
    with pytest.raises(ValueError, match=r"(?s)argument 'y'.*no such column.*x, g, Y"):
        gj.derive(model, pd.DataFrame(COLUMNS).rename(columns={"y": "Y"}))
    with pytest.raises(ValueError, match=r"argument 'y', element 2 \('n/k'\) is no number"):
        gj.derive(model, pd.DataFrame(COLUMNS | {"y": ["1", "2.5", "n/k", "4"]}))


def test_a_table_does_not_replace_what_a_ready_model_has_transformed():
    table = pd.DataFrame(COLUMNS).dropna()
    with pytest.raises(ValueError, match="holds its own 'y'"):
        gj.derive(gj.models.linear("log(y) ~ x", table), table)


def test_a_table_that_the_model_would_pass_over_is_refused():
    table = pd.DataFrame({"hours": [1, 2, 4, 5], "score": [1.0, 3.0, 2.0, 6.0]})
    with pytest.raises(ValueError, match="takes none of the table's columns"):
        gj.sample(0, gj.models.linear("score ~ hours", table), table[:3])
    with pytest.raises(ValueError, match="no argument 'hours'"):
        gj.sample(0, gj.models.linear("score ~ hours", table), dict(table[:3]))
