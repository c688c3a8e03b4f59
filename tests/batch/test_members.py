import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gibbs_jax as gj
from gibbs_jax.batch.members import stacked


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.lists(st.integers(1, 9), max_size=5), min_size=1, max_size=6).filter(any))
def test_padding_keeps_every_row_and_adds_only_real_values(rows):
    array, mask = gj.pad(rows)
    assert [list(own[kept]) for own, kept in zip(array, mask, strict=True)] == rows
    assert array.dtype.kind == "i" and set(array.ravel()) == {x for row in rows for x in row}


def test_every_way_to_give_the_members_is_the_same():
    expected = {"a": [1.0, 2.0], "b": [3, 4]}
    for over in (expected, pd.DataFrame(expected), [{"a": 1.0, "b": 3}, {"a": 2.0, "b": 4}]):
        assert {k: x.tolist() for k, x in stacked(over, "mask").arrays.items()} == expected


def test_a_mask_of_the_users_own_is_kept_within_the_rows():
    members = stacked({"y": [[1, 2, 3], [4, 5]], "mask": [[1, 0, 1], [1, 1]]}, "mask")
    assert members.arrays["mask"].tolist() == [[True, False, True], [True, True, False]]


def test_nan_under_a_mask_is_filling():
    y = np.array([[1.0, np.nan], [2.0, 3.0]])
    assert stacked({"y": y, "mask": ~np.isnan(y)}, "mask").arrays["y"].tolist() == [[1, 1], [2, 3]]


@pytest.mark.parametrize(
    ("over", "message"),
    [
        ({}, "must name the arguments"),
        ({"y": 3.0}, "first axis that counts the members"),
        ({"y": ["a", "b"]}, "no array of numbers"),
        ({"y": np.ones((0, 3))}, "first axis"),
        ({"y": np.ones((3, 2)), "x": np.ones(2)}, r"over\['x'\] has 2 members, but over\['y'\]"),
        ({"y": [[1, 2], [3]], "x": [[1], [2, 3]]}, "Member 0 has 1 rows of 'x', but 2 of 'y'"),
        ({"y": [np.ones((2, 2)), np.ones((3, 3))]}, "later axes"),
        ({"y": [[1, 2], [3, np.nan]]}, r"Member 1: y\[1\] is NaN"),
        ([{"y": 1}, {"x": 2}], "Member 1 has the arguments x"),
    ],
)
def test_members_that_cannot_be_stacked_are_refused(over, message):
    with pytest.raises(ValueError, match=message):
        stacked(over, "mask")


def test_masked_arrays_in_a_list_keep_their_masks():
    y = [np.ma.array([1, 2]), np.ma.masked_equal([3, -999], -999)]
    with pytest.raises(ValueError, match=r"Member 1: y\[1\] is NaN"):
        stacked({"y": y}, "mask")


def test_tables_must_have_their_columns_in_one_order():
    table = pd.DataFrame({"a": [1, 2], "b": [3, 4]})
    assert stacked({"X": [table, table]}, "mask").arrays["X"][1].tolist() == [[1, 3], [2, 4]]
    with pytest.raises(ValueError, match=r"Member 1: 'X' has the columns \['b', 'a'\]"):
        stacked({"X": [table, table[["b", "a"]]]}, "mask")
