import io
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from interop.fits import fit_of
from scipy.signal import lfilter

from gibbs_jax.interop import tables
from gibbs_jax.labels import Labels

RNG = np.random.default_rng(0)
TERMS = ("age", 'say "hi", #1', "it's Zoë")
FIT = fit_of(
    {
        "beta": lfilter([1], [1, -0.7], RNG.normal(size=(3, 200, 3)), axis=1),
        "count": RNG.poisson(4, size=(3, 200, 2, 2)),
        "=1+1": RNG.normal(size=(3, 200)).astype(np.float32),
        "chain": RNG.random((3, 200)) < 0.3,
        "raw": RNG.normal(size=(3, 200)),
    },
    labels=Labels({"beta": ("term",)}, {"term": TERMS}, hidden=("raw",)),
    num_warmup=100,
    thinning=5,
)


def table_of(fit, folder, **options):
    fit.to_csv(folder / "draws.csv", **options)
    return pd.read_csv(folder / "draws.csv", dtype=object, keep_default_na=False)


def test_the_table_has_a_row_for_each_draw_and_names_that_stay_text(tmp_path):
    table = table_of(FIT, tmp_path)
    assert list(table) == [
        *(".chain", "iteration", *(f"beta[{term}]" for term in TERMS)),
        *("count[0,0]", "count[0,1]", "count[1,0]", "count[1,1]", "'=1+1", "chain"),
    ]
    assert list(table.iloc[201, :2]) == ["1", "110"]
    np.testing.assert_array_equal(
        table["count[1,0]"].map(int), FIT.draws["count"][..., 1, 0].ravel()
    )
    assert list(table_of(FIT, tmp_path, sites="raw"))[2:] == ["raw"]


@settings(max_examples=25)
@given(
    x=arrays(st.sampled_from([np.float64, np.float32]), (2, 7, 3)),
    n=arrays(st.sampled_from([np.int64, np.uint64, np.int8, bool]), (2, 7)),
    block=st.sampled_from([1, 10, 1000]),
)
def test_every_number_reads_back_exactly(tmp_path_factory, x, n, block):
    folder, fit = tmp_path_factory.mktemp("export"), fit_of({"x": x, "n": n})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tables, "BLOCK_VALUES", block)
        table, (_, *chains) = table_of(fit, folder), fit.to_coda(folder / "a")
    np.testing.assert_array_equal(table.iloc[:, 2:5].map(float).to_numpy().reshape(x.shape), x)
    assert list(map(int, table["n"])) == n.ravel().tolist()
    for chain, path in enumerate(chains):
        iterations, values = zip(*map(str.split, path.read_text().splitlines()), strict=True)
        assert list(map(int, iterations)) == 4 * list(range(1, 8))
        np.testing.assert_array_equal(list(map(float, values[:21])), x[chain].T.ravel())
        assert list(map(int, values[21:])) == n[chain].tolist()


@pytest.mark.skipif(not shutil.which("Rscript"), reason="R is not installed")
def test_coda_reads_the_export_and_gives_the_same_summary(tmp_path):
    FIT.to_coda(tmp_path / "CODA")
    script = """
        if (!requireNamespace("coda", quietly = TRUE)) quit(status = 77)
        files <- sprintf("CODAchain%d.txt", 1:3)
        s <- summary(coda::mcmc.list(lapply(files, coda::read.coda, "CODAindex.txt", quiet = TRUE)))
        write.csv(cbind(s$statistics, s$quantiles, s$start, s$end, s$thin, s$nchain))
    """
    (tmp_path / "read.R").write_text(script)
    done = subprocess.run(["Rscript", "read.R"], cwd=tmp_path, capture_output=True, timeout=120)
    if done.returncode == 77:
        pytest.skip("R's coda is not installed")
    assert done.returncode == 0, done.stderr
    coda, summary = pd.read_csv(io.BytesIO(done.stdout), index_col=0), FIT.summary()
    assert list(coda.index[:5]) == [*(f"beta[{t}]" for t in TERMS), "count[1,1]", "count[1,2]"]
    ours = summary.to_frame().drop(columns=["ess_bulk", "ess_tail", "rhat"])
    np.testing.assert_allclose(coda.iloc[:, :9], ours, rtol=1e-9)
    assert list(coda.iloc[0, 9:]) == [105, 1100, 5, 3]
    assert "Iterations = 105:1100" in str(summary)


def test_a_failure_leaves_the_earlier_files_whole(tmp_path, monkeypatch):
    FIT.to_csv(tmp_path / "a.csv"), FIT.to_coda(tmp_path / "a")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    text, calls = tables._text, iter(range(2))

    def fills_the_disk(table):
        if next(calls, None) is None:
            raise OSError("No space left on device")
        return text(table)

    monkeypatch.setattr(tables, "_text", fills_the_disk)
    other = fit_of({"x": np.zeros((3, 5))})
    for write, name in ((other.to_coda, "a"), (other.to_csv, "a.csv")):
        with pytest.raises(OSError, match="No space"):
            write(tmp_path / name)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_exports_that_would_be_misread_are_refused(tmp_path):
    FIT.to_coda(tmp_path / "a")
    with pytest.raises(FileExistsError, match=r"achain3.txt is left from a fit with more chains"):
        fit_of({"x": np.zeros((2, 5))}).to_coda(tmp_path / "a")
    with pytest.raises(ValueError, match=r"2 elements are called 'x\[1\]'"):
        fit_of({"x": np.zeros((2, 5, 1)), "x[1]": np.zeros((2, 5))}).to_coda(tmp_path / "b")
