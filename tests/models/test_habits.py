"""What users of R and pandas write, and what they expect to read."""

import io

import numpy as np
import pandas as pd
import pytest

from gibbs_jax import models
from gibbs_jax.diagnostics import summarize


def assert_same_arrays(model, expected):
    assert model.keywords.keys() == expected.keywords.keys()
    for name, array in expected.keywords.items():
        np.testing.assert_allclose(model.keywords[name], array, atol=1e-10)


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("as.factor(part)", "C(part)"),
        ("poly(z, 2, raw=TRUE)", "z + I(z^2)"),
        ("ifelse(z > 0, z, 0)", "np.maximum(z, 0)"),
        ("ifelse(z > 0, 'up', 'down')", "I(z > 0)"),
        ("log(t, 2)", "log2(t)"),
        ("relevel(f, ref='q')", "I(f == 'p') + I(f == 'r')"),
        ("relevel(factor(part), ref=2)", "I(part == 0) + I(part == 1)"),
        ("relevel(part, 2)", "I(part == 0) + I(part == 1)"),
    ],
)
def test_terms_from_r(frame, written, meant):
    model, expected = (models.linear(f"y ~ {terms}", frame) for terms in (written, meant))
    assert_same_arrays(model, expected)
    np.testing.assert_allclose(model.new_data(frame[:3])["X"], expected.keywords["X"][:3])
    scales = [[*x.labels().priors.values()] for x in (model, expected)]
    assert scales[0] == scales[1]


@pytest.mark.parametrize("left", ["cbind(hits, misses)", "cbind(size - misses, size - hits)"])
def test_successes_and_failures(frame, left):
    size = 8 + frame.part
    data = frame.assign(size=size, misses=size - frame.hits)
    columns = list(models.columns(f"{left} ~ x", list(data), model="logistic"))
    model = models.logistic(f"{left} ~ .", data[columns])
    assert_same_arrays(model, models.logistic("hits ~ x", data, trials="size"))
    assert model.new_data({"x": [1], "hits": [0], "misses": [4], "size": [4]})["trials"] == [4]
    with pytest.raises(ValueError, match="more than its number of trials"):
        models.logistic("cbind(hits, 5 - hits) ~ x", data)


def test_a_dot_leaves_out_row_names(frame):
    data = pd.read_csv(io.StringIO(frame[["y", "x"]].to_csv()))
    assert models.linear("y ~ .", data).labels().coords["coefficient"] == ("x",)


def test_text_is_ordered_as_by_the_command_and_the_reference_is_named(frame):
    data = frame.assign(g=[f"g{a + 1}" for a in frame.a], f=frame.f.replace({"q": "Q"}))
    labels = models.linear("y ~ f + relevel(part, 1) + (1 | g)", data).labels()
    assert labels.coords["g"] == tuple(f"g{k}" for k in range(1, 21))
    assert labels.notes == ("Reference levels: f = 'p', part = '1'.",)
    assert not models.linear("y ~ 0 + f", data).notes
    data["f"] = pd.Categorical(data.f, ["r", "Q", "p"])
    assert models.linear("y ~ f", data).notes == ("Reference levels: f = 'r'.",)


def test_effects_come_last_in_the_summary(frame):
    sites = ["intercept", "beta", "sigma", "sd_a", "cor_a", "effect_a"]
    draws = dict.fromkeys(sorted(sites), np.zeros((2, 4)))
    labels = models.linear("y ~ z + (z | a)", frame).labels()
    assert list(summarize(draws, labels=labels).statistics) == sites


@pytest.mark.parametrize("level", [3, 3.0, "3"])
def test_a_fitted_level_is_never_taken_for_a_new_one(frame, level):
    for data in (frame, frame.astype({"a": str})):
        rows = models.linear("y ~ (1 | a)", data).new_data({"a": [level]}, new_levels=True)
        assert rows["groups"].tolist() == [[3]]
        assert "unseen" not in rows


def test_new_rows_without_their_group(frame):
    with pytest.raises(ValueError, match=r"lack the group 'a'.*new_levels=True"):
        models.linear("y ~ x + (1 | a)", frame).new_data({"x": [1]})


@pytest.mark.parametrize(
    "term", ["I(x - np.mean(x))", "I(x / np.std(x))", "np.cumsum(z)", "offset(z - np.mean(z))"]
)
def test_a_term_that_looks_at_other_rows_is_refused_for_new_ones(frame, term):
    model = models.linear(f"y ~ t + {term}", pd.concat([frame, frame]))
    with pytest.raises(ValueError, match="depends on the other rows"):
        model.new_data(frame[:2])


def test_terms_with_a_memory_serve_new_rows(frame):
    model = models.linear("y ~ center(x) * f + poly(z, 3) + bs(t, df=4)", frame)
    np.testing.assert_allclose(model.new_data(frame[5:7])["X"], model.keywords["X"][5:7])
