import csv
import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gibbs_jax.cli.reading import read_data


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")

    def read(text, suffix="csv", **options):
        path = folder / f"data.{suffix}"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_data(path, ["x", "y"], **options).values

    return read


@pytest.mark.parametrize(
    ("text", "suffix"),
    [
        ("x,y\n1,-1.5\n2,\n", "csv"),
        ("\ufeffx,y\r\n1,-1.5\r\n2,NA\r\n", "csv"),
        ("x;y\n1;-1,5\n2;#N/A\n;\n", "csv"),
        ("x\ty\n1\t\N{MINUS SIGN}1.5\n2\tn/a\n", "tsv"),
        ("Results for y, 2020\n\nid, X , Y \na, 1.0, -1.5\n  \nb, 2.0, null\n\n", "csv"),
        ('"","x","y",\n"a, b",TRUE,"-15e-1",\n"c\nd",2,NaN,\n', "csv"),
        ('{"x": [1, 2], "y": [-1.5, null], "note": "text"}', "json"),
        ('{"X": [1.0, "2"], "y": [-1.5, "NA"]}', "json"),
        ('[{"x": 1, "y": -1.5}, {"x": 2}]', "json"),
    ],
)
def test_files_as_people_save_them_give_the_clean_result(read, text, suffix):
    values = read(text, suffix)
    np.testing.assert_array_equal(values["x"], np.array([1, 2], np.int64), strict=True)
    np.testing.assert_array_equal(values["y"], [-1.5, np.nan], strict=True)


@pytest.mark.parametrize(
    ("text", "suffix", "message"),
    [
        ("", "csv", "empty"),
        ("x,y\n", "csv", "no rows of data"),
        ("1,2\n3,4\n", "csv", "Add a header row"),
        ("title\nx,y\n1,2\n\n3,oops\n", "csv", "row 5, column 'y': 'oops'"),
        ("y\n1_000\n", "csv", "row 2, column 'y'"),
        ("y\n1e999\n", "csv", "not a finite number"),
        ("x,y\n1,2\n3\n", "csv", "row 3 has 1 cells"),
        ("x,y\n1,2,5\n", "csv", "row 2 has 3 cells"),
        ("y,Y,y\n1,2,3\n", "csv", "columns 1 and 3"),
        ('x,y\n1,"1,234"\n', "csv", "row 2, column 'y': '1,234' .* --decimal"),
        ("x;y\n1;1.234\n", "csv", "'1.234' .* --decimal"),
        ("x;y\n1,5;1.234\n", "csv", "'1.234' has a '.'"),
        ('y,note\n1,"a\n2,b\n3,c\n', "csv", "row 2 has a quote"),
        ("name,y\na,1\nTotal,1\n", "csv", "row 3 is labelled 'Total'"),
        ("y\n1\n".encode("utf-16"), "csv", "--encoding"),
        ("PK", "xlsx", "Save the data as CSV"),
        ('{"y": [1, 2,]}', "json", "line 1, column"),
        ('{"y": [[1, 2], [3]]}', "json", "differ in length"),
        ('{"y": [[1, 2], [3, "a"]]}', "json", r"y\[1\]\[1\]: 'a'"),
        ('{"y": 1, "y": 2}', "json", "twice"),
        ('[{"y": 1}, {"Y": 2}]', "json", "several ways"),
        ("[1, 2]", "json", "expected an object"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_refused_with_its_place(read, text, suffix, message):
    with pytest.raises(ValueError, match=message):
        read(text, suffix)


def test_options_settle_what_is_ambiguous(read):
    assert read("x;y\n1;1.234\n", decimal=",")["y"] == 1234
    assert read("x;y\n1;1.234\n", decimal=".")["y"] == 1.234
    assert read("y\n1.234\n".encode("utf-16"), encoding="utf-16")["y"] == 1.234


def test_json_scalars_are_python_numbers_and_matrices_keep_their_shape(read):
    values = read('{"x": 3, "y": [[1, 2.5], [3, 4]]}', "json")
    assert type(values["x"]) is int
    assert values["y"].tolist() == [[1, 2.5], [3, 4]]
    assert type(read('{"x": 0.5}', "json")["x"]) is float


@settings(max_examples=50)
@given(
    numbers=st.lists(st.floats(allow_infinity=False), max_size=20),
    dialect=st.sampled_from([",.", ";.", ";,", "\t.", "\t,", ",,"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_any_numbers_survive_any_dialect(read, numbers, dialect, quoting):
    numbers = [*numbers, 0.5]  # which shows the decimal mark
    text = io.StringIO()
    rows = [["id", "y"], *(["a", repr(x).replace(".", dialect[1])] for x in numbers)]
    csv.writer(text, delimiter=dialect[0], quoting=quoting).writerows(rows)
    np.testing.assert_array_equal(read(text.getvalue())["y"], numbers)
