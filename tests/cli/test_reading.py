import csv
import io
import json
import time

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gibbs_jax.tables.files import read_data


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")

    def read(text, suffix="csv", role="number", **options):
        path = folder / f"data.{suffix}"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_data(path, lambda _: {"x": role, "y": "number"}, **options)

    return read


def column(cells):
    text = io.StringIO()
    csv.writer(text).writerows([("x", "y"), *((cell, 0.5) for cell in cells)])
    return text.getvalue()


@pytest.mark.parametrize(
    ("text", "suffix"),
    [
        ("x,y\n1,-1.5\n2,\n", "csv"),
        ("x,y\r1,-1.5\r2,.", "csv"),
        ("\ufeffx,y\r\n1,-1.5\r\n2,NA\r\n", "csv"),
        ("x;y\n1;-1,5\n2;#N/A\n;\n", "csv"),
        ("x\ty\n1\t\N{MINUS SIGN}1.5\n2\tn/a\n", "tsv"),
        ("Results for y, 2020\n\nid, X , Y \na, 1.0, -1.5\n  \nb, 2.0, null\n\n", "csv"),
        ('"","x","y",\n"a, b",TRUE,"-15e-1",\n"c\nd",2,NaN,\n', "csv"),
        ('rating,x,y\naverage,1,-1.5,\n"",,\naverage,2,nA\n', "csv"),
        ('{"x": [1, 2], "y": [-1.5, null], "note": "text"}', "json"),
        ('{"X": [1.0, "2"], "y": [-1.5, "NA"]}', "json"),
        ('[{"x": 1, "y": -1.5}, {"x": 2}]', "json"),
    ],
)
@pytest.mark.parametrize("role", ["number", "either"])
def test_files_as_people_save_them_give_the_clean_result(read, text, suffix, role):
    values = read(text, suffix, role).values
    np.testing.assert_array_equal(values["x"], np.array([1, 2], np.int64), strict=True)
    np.testing.assert_array_equal(values["y"], [-1.5, np.nan], strict=True)


@pytest.mark.parametrize(
    ("text", "suffix", "message"),
    [
        ("", "csv", "empty"),
        ("x,y\n", "csv", "no rows of data"),
        ("1,2\n3,4\n", "csv", "add a header row"),
        ("title\nx,y\n1,2\n\n3,oops\n", "csv", "row 5, column 'y': 'oops'"),
        ("y\n0.5\n1_000\n", "csv", "row 3, column 'y'"),
        ("y\n0.5\n1e999\n", "csv", "not a finite number"),
        ("y\n0.5\n-inf\n", "csv", "not a finite number"),
        ("y\n" + "0.5\n" * 100 + "1\x002\n", "csv", "row 102 has a NUL"),
        ('x,y\n1,0.5\n2,"3', "csv", "row 3: .* unclosed quote"),
        ("x,y\n1,2\n3\n", "csv", "row 3 has 1 cells"),
        ('z,x,y\n1,2,3\n"a,b",3\n', "csv", "row 3 has 2 cells"),
        ("x,y\n1,2,5\n", "csv", "row 2 has 3 cells"),
        ("y,Y,y\n1,2,3\n", "csv", "columns 1 and 3"),
        ('x,y\n1,2\n1,"1,234"\n', "csv", "row 3, column 'y': '1,234' .* --decimal"),
        ("x;y\n1;2\n1;1.234\n", "csv", "'1.234' .* --decimal"),
        ("x;y\n1,5;2\n1;1.234\n", "csv", "'1.234' has a '.'"),
        ('y,note\n1,"a\n2,b\n3,c\n', "csv", "row 2: .* unclosed quote"),
        ('y,note\n1,"a\n2,b\n3,c"\n', "csv", "row 2 has a quote that swallows"),
        ("name,y\na,1\nTotal,1\n", "csv", "row 3 is labelled 'Total'"),
        ("y\n1\n".encode("utf-16"), "csv", "--encoding"),
        ("PK", "xlsx", "Save the data as CSV"),
        ('{"y": [1, 2,]}', "json", "line 1, column"),
        ('{"y": [[1, 2], [3]]}', "json", "differ in length"),
        ('{"y": [[1, 2], [3, "a"]]}', "json", r"y\[1\]\[1\]: 'a'"),
        ('{"y": [1, Infinity]}', "json", "item 2 of 'y'"),
        ('{"y": 1, "y": 2}', "json", "twice"),
        ('[{"y": 1}, {"Y": 2}]', "json", "several ways"),
        ("[1, 2]", "json", "expected an object"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_refused_with_its_place(read, text, suffix, message):
    with pytest.raises(ValueError, match=message):
        read(text, suffix)


DEEP = "nest over 32 deep"
COSTLY = {
    "distinct keys": (
        json.dumps([{f"k{i}": i} for i in range(12_000)]),
        "json",
        "12,000 different",
    ),
    "deep lists": ('{"y": ' + "[" * 100_000 + "]" * 100_000 + "}", "json", DEEP),
    "deep objects": ('{"y": ' * 100_000 + "1" + "}" * 100_000, "json", DEEP),
    "33 levels": ('{"y": [1, ' + "[" * 31 + "]" * 31 + "]}", "json", DEEP),
    "long digits": ("y\n" + "1" * 100_000 + "x\n", "csv", "not a finite number"),
    "empty header": ("y" + "," * 50_000 + "\n" + "1\n" * 50_000, "csv", "row 2 has 1 cells"),
}


@pytest.mark.parametrize("name", COSTLY)
def test_a_small_file_cannot_ask_for_much_work(read, name):
    text, suffix, message = COSTLY[name]
    began = time.process_time()
    with pytest.raises(ValueError, match=message):
        read(text, suffix)
    assert time.process_time() - began < 2


def test_files_at_the_limits_are_read(read):
    assert read('{"y": ' + "[" * 31 + "1" + "]" * 31 + "}", "json").values["y"].ndim == 31
    records = [{"y": i, f"k{i}": 0} for i in range(1000)]
    assert read(json.dumps(records), "json").values["y"].tolist() == list(range(1000))


@settings(max_examples=100, derandomize=True)
@given(cell=st.text("0129+-.eE _,xdinfa", min_size=1, max_size=6))
def test_a_cell_means_the_same_whether_or_not_its_column_needs_a_closer_look(read, cell):
    def outcome(last):
        try:
            return read(column([cell, last])).values["x"][0]
        except ValueError:
            return "refused"

    np.testing.assert_equal(outcome("-1"), outcome("\N{MINUS SIGN}1"))


def test_a_decimal_mark_may_show_only_far_down(read):
    values = read("x;y\n" + "1;1,234\n" * 1500 + "1;0,5\n").values["y"]
    assert (values[0], values[-1]) == (1.234, 0.5)


def test_options_settle_what_is_ambiguous(read):
    assert read("x;y\n1;1.234\n1;2\n", decimal=",").values["y"][0] == 1234
    assert read("x;y\n1;1.234\n1;2\n", decimal=".").values["y"][0] == 1.234
    assert read("y\n1.234\n".encode("utf-16"), encoding="utf-16").values["y"] == 1.234


@pytest.mark.parametrize(
    "cells", ["1,200.5;43,000", "1.200,5;43.000", "1\u202f200,5;43 000", "1'200.5;43'000"]
)
def test_thousands_marks_that_cannot_be_mistaken_are_read(read, cells):
    assert read(column(cells.split(";")).replace(",0.5", ",1"), role="either").values[
        "x"
    ].tolist() == [1200.5, 43000]


def test_times_may_be_dates_and_a_spreadsheets_error_is_no_category(read):
    dates = read(column(["2024-01-31", "2024-02-01 06:00"]), role="time").values["x"]
    assert np.diff(dates) == np.timedelta64(30, "h")
    with pytest.raises(ValueError, match="row 3, column 'x': '#REF!'"):
        read(column(["a", "#REF!"]), role="category")


def test_json_scalars_are_python_numbers_and_matrices_keep_their_shape(read):
    values = read('{"x": 3, "y": [[1, 2.5], [3, 4]]}', "json").values
    assert type(values["x"]) is int
    assert values["y"].tolist() == [[1, 2.5], [3, 4]]
    assert type(read('{"x": 0.5}', "json").values["x"]) is float


def test_rows_keep_their_numbers_in_the_file(read):
    assert read('Title\nx,y\n"a\nb",1\n\nc,2\n', role="either").rows.tolist() == [3, 6]


@pytest.mark.parametrize(
    ("cells", "role", "levels"),
    [
        (["b", " a ", "New  York", "a"], "either", ["b", "a", "New York", "a"]),
        (["\u00e9", "e\u0301", "a, b"], "either", ["\u00e9", "\u00e9", "a, b"]),
        (["1st", "2nd", "18-24"], "either", ["1st", "2nd", "18-24"]),
        (["01", "02", "10"], "category", ["01", "02", "10"]),
        (["12", "12a"], "category", ["12", "12a"]),
        ([str(2**60), str(2**60 + 1)], "category", [str(2**60), str(2**60 + 1)]),
        (["AA", "Aa", "NA", "01", "1"], "text", ["AA", "Aa", "NA", "01", "1"]),
    ],
)
def test_categories_keep_their_names(read, cells, role, levels):
    assert list(read(column(cells), role=role).values["x"]) == levels
    assert list(read(json.dumps({"x": cells}), "json", role).values["x"]) == levels


def test_levels_are_in_natural_order_and_numbered_groups_stay_numbers(read):
    values = read(column(["g10", "H", "g2"]), role="either").values
    assert list(values["x"].categories) == ["g2", "g10", "H"]
    assert read(column(["10", "9"]), role="category").values["x"].tolist() == [10, 9]


def test_a_category_that_is_read_as_missing_is_reported(read):
    contents = read(column(["EU", "", "NA"]), role="either")
    assert pd.isna(contents.values["x"]).tolist() == [False, True, True]
    assert contents.notes == [
        "row 4, column 'x': 'NA' is read as missing. If it is a category, pass --text x."
    ]


@pytest.mark.parametrize(
    ("cells", "role", "message"),
    [
        (["1.5", "2.5", "3.O"], "either", "row 4, column 'x': '3.O' is not a finite number"),
        (["12%", "3.5%"], "either", "row 2, column 'x': '12%'"),
        (["$1,200", "$30"], "either", r"'\$1,200'"),
        (["5 kg", "7.5 kg"], "either", "'5 kg'"),
        (["5 Jan 2024", "6 Jan 2024"], "either", "'5 Jan 2024'"),
        (["01/02/2024", "01/03/2024"], "time", "'01/02/2024' is neither a number nor a date"),
        (["2024-02-28", "2024-02-30"], "time", "row 3, column 'x': '2024-02-30' is neither"),
        (["North", "South", "North."], "either", "'North.' may be the same"),
        (["North", "\N{ZERO WIDTH SPACE}North"], "either", "row 3.* may be the same"),
        (["2020-01-31", "2020-02-01"], "either", "'2020-01-31'"),
        (["Male", "female", "male"], "either", "row 4.*'male' may be the same .* row 2.*'Male'"),
        (["01", "2", "1"], "category", "'1' may be the same category as .*'01'"),
        (["1.1", "1.10"], "category", "'1.10' may be the same"),
    ],
)
def test_no_factor_is_made_or_merged_by_accident(read, cells, role, message):
    with pytest.raises(ValueError, match=f"{message}.*--text x"):
        read(column(cells), role=role)


@settings(max_examples=60)
@given(
    rows=st.lists(st.tuples(st.text('ab ",;\t|'), st.floats(allow_infinity=False)), max_size=20),
    dialect=st.sampled_from([",.", ";.", ";,", "\t.", "\t,", ",,"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    end=st.sampled_from(["\n", "\r\n", "\r"]),
)
def test_any_numbers_and_names_survive_any_dialect(read, rows, dialect, quoting, end):
    rows = [(f"{name}z".strip(), y) for name, y in [*rows, ("", 0.5)]]  # 0.5 shows the mark.
    text = io.StringIO()
    writer = csv.writer(text, delimiter=dialect[0], quoting=quoting, lineterminator=end)
    writer.writerows([("x", "y"), *((x, repr(y).replace(".", dialect[1])) for x, y in rows)])
    values = read(text.getvalue(), role="text").values
    assert list(values["x"]) == [x for x, _ in rows]
    np.testing.assert_array_equal(values["y"], [y for _, y in rows])
