"""The file: what it holds, who can read it, and what happens when things go wrong."""

import json
import os
import subprocess
import sys
import tracemalloc
import zipfile
from dataclasses import replace
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from storage.runs import assert_same_run

import gibbs_jax as gj
from gibbs_jax.storage import FileError, Unsaved
from gibbs_jax.storage.atomic import replacing
from gibbs_jax.storage.record import Seconds

FIT = gj.Fit(
    draws={"mu": np.random.default_rng(0).normal(size=(2, 50, 2))},
    stats={"mu: rate": np.array([0.5, np.nan])},
    sampler=None,
    last_state={"mu": np.ones((2, 2))},
    chain_keys=np.ones((2, 2), np.uint32),
    iterations=60,
    num_warmup=10,
    thinning=1,
    seconds=Seconds(1, 2, 3),
    labels=gj.Labels({"mu": ("side",)}, {"side": ("left", "right")}, {"mu": "Normal(0, 1)"}),
)


@pytest.fixture(scope="module")
def round_trip(tmp_path_factory):
    path = tmp_path_factory.mktemp("round") / "fit.npz"

    def saved_and_loaded(**changes):
        replace(FIT, **changes).save(path)
        with zipfile.ZipFile(path) as archive:
            assert all(
                set(name.split("/")).isdisjoint(["", ".", ".."]) for name in archive.namelist()
            )
        return gj.load(path)

    return saved_and_loaded


@pytest.fixture
def path(tmp_path):
    FIT.save(tmp_path / "fit.npz")
    return tmp_path / "fit.npz"


def rewritten(path, **members):
    with zipfile.ZipFile(path) as archive:
        content = {name: archive.read(name) for name in archive.namelist()} | members
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in content.items():
            archive.writestr(name, data)


def test_numpy_alone_opens_it(path):
    with np.load(path, allow_pickle=False) as archive:
        np.testing.assert_array_equal(archive["draws/mu"], FIT.draws["mu"])
        contents = json.loads(archive["fit.json"], parse_constant=pytest.fail)
    assert (contents["version"], contents["draws"]["mu"]["member"]) == (1, "draws/mu.npy")
    assert gj.load(path).labels == FIT.labels


def test_reading_summarising_and_saving_again_import_no_jax(path):
    script = (
        "import sys, gibbs_jax as gj; fit = gj.load(sys.argv[1]); print(fit.summary()); "
        "fit.save(sys.argv[1]); assert not {'jax', 'numpyro', 'pandas'} & set(sys.modules)"
    )
    assert b"mu[right]" in subprocess.check_output([sys.executable, "-c", script, path])


names = st.text() | st.sampled_from(["", "$", "..", "a/b", "a%2Fb", "/", "mu.npy", "\0", "\ud800"])
values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.complex_numbers()
    | names
    | arrays.arrays(
        arrays.scalar_dtypes() | st.just("U3"), arrays.array_shapes(min_dims=0, min_side=0)
    )
    | arrays.from_dtype(np.dtype(np.float32)),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(names | st.integers(), inner, max_size=3)
    ),
    max_leaves=6,
)


@given(data=st.dictionaries(names, values, max_size=3), sites=st.lists(names, unique=True))
def test_any_names_and_plain_data_come_back_as_they_were(round_trip, data, sites):
    draws = {site: np.full((2, 50), number) for number, site in enumerate(sites)}
    loaded = round_trip(data=data, draws=draws, notes=data)
    with np.printoptions(floatmode="unique"):
        assert repr(loaded.data) == repr(data) == repr(loaded.notes)
    assert_same_run(loaded, replace(FIT, draws=draws))


def test_tables_come_back_as_they_were(round_trip):
    table = pd.DataFrame(
        {
            "x": [1.5, np.nan, 3],
            "text": ["a", None, "NA"],
            "mixed": np.array([1, "b", None], object),
            "level": pd.Categorical(["b", "a", None], ["b", "c", "a"], ordered=True),
            "count": pd.array([2**60 + 1, None, 3], "Int64"),
            "day": pd.date_range("2020-01-01", periods=3),
            "zoned": pd.date_range("2020-01-01", periods=3, tz="Europe/Oslo"),
            7: [True, False, True],
        }
    )
    tables = {"plain": table, "named": table.set_index("text"), "deep": table.set_index([7, "day"])}
    masked = np.ma.masked_array([1, 2], [False, True])
    others = {"series": table["level"], "masked": masked, "narrow": jnp.ones(2, jnp.bfloat16)}
    data = round_trip(data=tables | others).data
    for name, original in tables.items():
        pd.testing.assert_frame_equal(data[name], original)
    pd.testing.assert_series_equal(data["series"], table["level"])
    assert (data["masked"].tolist(), data["narrow"].tolist()) == ([1, None], [1, 1])


def test_a_polars_table_comes_back_with_its_gaps(round_trip, path, monkeypatch):
    polars = pytest.importorskip("polars")
    columns = {"x": [0.5, None], "n": [1, None], "text": ["a", None], "flag": [True, False]}
    table = polars.DataFrame(
        columns | {"level": polars.Series(["b", "a"], dtype=polars.Enum(["b", "a"]))}
    )
    loaded = round_trip(data={"table": table}).data["table"]
    assert loaded.schema == table.schema
    assert loaded.equals(table)
    replace(FIT, data={"table": table}).save(path)
    monkeypatch.setitem(sys.modules, "polars", None)
    assert isinstance(gj.load(path).data["table"], Unsaved)


def test_data_that_cannot_be_stored_cost_nothing_else(round_trip):
    loop = []
    loop.append(loop)
    with pytest.warns(UserWarning, match=r"'f' \(a function\), 'loop'"):
        fit = round_trip(data={"y": 1, "f": {"inner": [np.ones(2), lambda: 0]}, "loop": loop})
    assert (fit.data["y"], fit.data["f"]) == (1, Unsaved("function"))
    assert_same_run(fit, FIT)


def test_a_file_that_is_cut_short_or_changed_anywhere_is_never_misread(path):
    whole = path.read_bytes()
    for end in range(2, len(whole), 97):
        path.write_bytes(whole[:end])
        with pytest.raises(FileError, match="truncated or damaged"):
            gj.load(path)
    refused = 0
    for place in range(0, len(whole), 5):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x11]) + whole[place + 1 :])
        try:
            fit = gj.load(path)
        except FileError:
            refused += 1
        else:  # Such as a byte of a time stamp.
            assert_same_run(fit, FIT)
    assert refused > len(whole) / 10


def test_a_newer_format_and_a_foreign_file_are_named_as_such(path):
    contents = json.loads(zipfile.Path(path, "fit.json").read_text())
    rewritten(path, **{"fit.json": json.dumps(contents | {"version": 2, "draws": {"$": "new"}})})
    with pytest.raises(FileError, match=r"format 2, which is newer.*Upgrade"):
        gj.load(path)
    np.savez(path, x=np.ones(2))
    with pytest.raises(FileError, match="not a saved fit"):
        gj.load(path)
    with pytest.raises(FileNotFoundError):
        gj.load(path.with_name("absent"))


def test_a_pickle_inside_is_refused(path):
    np.save(path.with_name("objects.npy"), np.array([{}], object), allow_pickle=True)
    rewritten(path, **{"draws/mu.npy": path.with_name("objects.npy").read_bytes()})
    with pytest.raises(FileError, match="allow_pickle=False"):
        gj.load(path)


def test_a_full_disk_leaves_the_previous_file_whole_and_no_litter(path):
    pytest.importorskip("resource")
    script = """if True:
        import dataclasses, errno, resource, sys, gibbs_jax as gj
        fit = gj.load(sys.argv[1])
        fit = dataclasses.replace(fit, draws={"mu": fit.draws["mu"].repeat(100, axis=2)})
        for limit in (0, 500, 50_000, 161_000):
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, 10**6))
            try:
                fit.save(sys.argv[1])
            except OSError as error:
                print(error.errno == errno.EFBIG and sys.argv[1] in str(error))
    """
    before = path.read_bytes()
    assert (
        subprocess.check_output([sys.executable, "-B", "-c", script, path]).split() == [b"True"] * 4
    )
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_the_next_write_removes_what_a_killed_one_left(path):
    with replacing(path.with_name("other")) as other, replacing(path) as file:
        pass
    Path(file.name).write_bytes(b"half a fit")
    Path(other.name).write_bytes(b"a part of another file")
    FIT.save(path)
    assert (Path(file.name).exists(), Path(other.name).exists()) == (False, True)


def test_two_writes_at_once_both_succeed(path):
    with replacing(path) as file:
        FIT.save(path)
        file.write(b"the later one")
    assert path.read_bytes() == b"the later one"


def test_a_link_and_the_permissions_are_kept(path):
    link = path.with_name("l" * 250)
    link.symlink_to(path)
    path.chmod(0o600)
    replace(FIT, notes={"new": True}).save(link)
    assert link.is_symlink()
    assert (gj.load(path).notes, os.stat(path).st_mode & 0o777) == ({"new": True}, 0o600)


def test_saving_copies_no_array_whole(path):
    fit = replace(FIT, draws={"z": np.zeros((2, 60, 120_000))[:, :50]})
    tracemalloc.start()
    fit.save(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    path.unlink()
    assert peak < fit.draws["z"].nbytes / 2
