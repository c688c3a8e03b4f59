import subprocess
import sys

import jax
import numpy as np
import pytest

import gibbs_jax as gj
from gibbs_jax.checks import CrossCheck
from gibbs_jax.cli import main

# Mean, sd and five quantiles of the example's posterior, by quadrature.
EXACT = {
    "mu": [0.90775, 0.29062, 0.3103, 0.7262, 0.9145, 1.0971, 1.4657],
    "sig2": [0.92613, 0.49283, 0.3807, 0.6090, 0.8066, 1.0993, 2.1804],
}
MODEL = """
import numpyro, numpyro.distributions as dist

def rate(count=None, shape=1.0):
    rate = numpyro.sample("rate", dist.Gamma(shape, 1.0))
    numpyro.sample("count", dist.Poisson(rate), obs=count)

def broken(hits):
    return undefined
"""


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "model.py").write_text(MODEL)
    (tmp_path / "counts.csv").write_text("day,hits\nMonday,3\nTuesday,5\n")
    (tmp_path / "gap.json").write_text('{"y": [1, null]}')

    def run(line):
        with jax.enable_x64(False):
            status = main(["sample", *line.split(), "--no-cache"])
        return status, *capsys.readouterr()

    return run


def printed(text, site):
    """The site's two rows of the summary."""
    rows = [
        line.split()[1:]
        for line in text.split("Iterations")[1].splitlines()
        if line.startswith(f"{site} ")
    ]
    return np.array(rows[0], float), np.array(rows[1], float)


def test_the_example_matches_quadrature_and_nuts_and_writes_plots(command, tmp_path):
    status, out, err = command("normal example --draws 25000 --plots out --cross-check")
    assert status == 0, out + err
    assert "Cross-check against NUTS: passed" in out
    levels = np.array([0.025, 0.25, 0.5, 0.75, 0.975])
    # The posterior's density at its quantiles and its kurtosis, both rounded to the safe side.
    shapes = {"mu": ([0.16, 1.0, 1.4, 1.1, 0.18], 4), "sig2": ([0.38, 1.2, 1.1, 0.58, 0.04], 30)}
    for site, (mean, sd, *quantiles) in EXACT.items():
        (got_mean, got_sd, _, error, ess, tail_ess, _), got = printed(out, site)
        density, kurtosis = shapes[site]
        ess = min(ess, tail_ess)
        assert ess > 50_000
        assert abs(got_mean - mean) < 4.5 * error
        assert abs(got_sd / sd - 1) < 4.5 * np.sqrt((kurtosis - 1) / (4 * ess))
        assert np.all(
            np.abs(got - quantiles) < 4.5 * np.sqrt(levels * (1 - levels) / ess) / density
        )
    written = {path.stem for path in (tmp_path / "out").glob("*.png")}
    assert written == {"trace", "autocorrelation", "rank", "pair", "path", "cross_check"}


def test_a_model_from_a_file_repeats_and_prints_its_plan(command):
    line = "model.py:rate counts.csv --column count=hits --set shape=2 --plan --warmup 5"
    line += " --thinning 2 --chains 3 --keep rate --start rate=9"
    status, out, err = command(line)
    assert status == 0, err
    assert "Iterations = 7:2005" in out
    assert "Not used by the model: day" in err
    assert "gamma" in out.lower()
    (mean, _, _, error, *_), _ = printed(out, "rate")
    assert abs(mean - 10 / 3) < 4.5 * error
    assert command(line)[1] == out
    assert command(f"{line} --seed 1")[1] != out


@pytest.mark.parametrize(("verdict", "status"), [("failed", 1), ("inconclusive", 3)])
def test_prior_options_and_the_status_of_a_cross_check(command, monkeypatch, verdict, status):
    monkeypatch.setitem(vars(gj), "cross_check", lambda *_: CrossCheck("Check", verdict, "Why."))
    result = command("normal example --n_0 6 --s2-0 0.5 --mu-0 -2 --cross-check")
    assert result[0] == status
    assert "mu_0 = -2.0, sig2_0 = 1.0, nu_0 = 3.0, beta_0 = 1.5" in result[1]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("nomral example", "Choose from normal"),
        ("normal absent.csv", "absent.csv: No such file"),
        ("normal counts.csv", "--column"),
        ("normal gap.json", "Observation 2 of y is missing"),
        ("normal example --sig2-0 0", "sig2_0 is 0"),
        ("normal example --n-0 2 --nu-0 1", "not both"),
        ("normal example --set sigma=1", "no argument 'sigma'"),
        ("normal example --plots counts.csv", "counts.csv: File exists"),
        ("model.py:other counts.csv", "It has: rate, broken"),
        ("model.py:rate counts.csv --column shape=hits", "no column 'count'"),
        ("model.py:rate example", "only with the ready models"),
        ("model.py:broken counts.csv", "model.py, line 9: NameError"),
    ],
)
def test_errors_are_messages(command, line, message):
    status, out, err = command(line)
    assert (status, out) == (2, "")
    assert message in err
    assert "Traceback" not in err


def test_help_imports_nothing_heavy():
    run = [sys.executable, "-X", "importtime", "-m", "gibbs_jax.cli", "sample", "--help"]
    result = subprocess.run(run, capture_output=True, text=True, check=True)
    assert "--cross-check" in result.stdout
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "argparse" in imported
    assert not imported & {"jax", "numpy"}
