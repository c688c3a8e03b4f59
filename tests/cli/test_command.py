import shlex
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import gibbs_jax as gj
from gibbs_jax.checks import CrossCheck
from gibbs_jax.cli import main
from gibbs_jax.cli.inputs import load_problem
from gibbs_jax.cli.options import parser
from gibbs_jax.cli.outputs import PLOTS
from gibbs_jax.models import READY, example_path

# Mean, sd and five quantiles of the example's posterior, by quadrature.
EXACT = {
    "mu": [0.90775, 0.29062, 0.3103, 0.7262, 0.9145, 1.0971, 1.4657],
    "sig2": [0.92613, 0.49283, 0.3807, 0.6090, 0.8066, 1.0993, 2.1804],
}


def printed(text, site):
    """The site's two rows of the summary."""
    rows = [
        line.split()[1:]
        for line in text.split("Iterations")[1].splitlines()
        if line.startswith(f"{site} ")
    ]
    return np.array(rows[0], float), np.array(rows[1], float)


@pytest.mark.slow
def test_the_example_matches_quadrature_and_nuts_and_writes_plots(command, tmp_path):
    status, out, err = command("sample normal example --draws 25000 --plots out --cross-check")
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
    assert written == set(PLOTS) >= {"trace", "forest", "predictive", "path", "cross_check"}


def test_a_model_from_a_file_repeats_and_prints_its_plan(command):
    line = "sample model.py:rate counts.csv --column count=hits --set shape=2 --plan --warmup 5"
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
    result = command("sample normal example --n_0 6 --s2-0 0.5 --mu-0 -2 --cross-check")
    assert result[0] == status
    assert "mu ~ Normal(-2, variance 1)" in result[1]
    assert "sig2 ~ InverseGamma(3, 1.5)" in result[1]


@pytest.mark.parametrize("name", [name for name in READY if name != "normal"])
def test_the_listed_options_build_the_librarys_model_of_each_example(name, capsys):
    assert main(["models"]) == 0
    lines = capsys.readouterr().out.splitlines()
    listed = lines[[line.split(" ")[0] for line in lines].index(name) + 1]
    frame = pd.read_csv(example_path(name))
    expected = getattr(gj.models, name)(data=frame, **READY[name].example)
    for data in (["example"], [str(example_path(name)), *shlex.split(listed)]):
        model = load_problem(parser().parse_args(["sample", name, *data])).model
        assert model.labels() == expected.labels()
        np.testing.assert_allclose(model.keywords["y"], expected.keywords["y"], rtol=1e-14)


@pytest.mark.slow
def test_a_spreadsheets_file_gives_the_clean_files_regression(command, tmp_path):
    rng = np.random.default_rng(0)
    dose, soil = rng.normal(size=60).round(2), rng.choice(["clay", "sand"], 60)
    y = (2 * dose + 3 * (soil == "sand") + rng.normal(size=60)).round(2)
    clean = pd.DataFrame({"y": y, "dose": dose, "soil": soil, "plot": ["01", "02", "03"] * 20})
    clean.to_csv("clean.csv", index=False)
    saved = clean.assign(soil=soil + " ").set_axis([" Y", "DOSE", "Soil ", "plot"], axis=1)
    text = saved.to_csv(index=False, sep=";", decimal=",", lineterminator="\r\n")
    (tmp_path / "saved.csv").write_bytes(f"\ufeffYields;;;\r\n;;;\r\n{text};;;\r\n".encode())
    clean.to_json("clean.json", orient="records")

    options = "--formula 'y ~ dose + soil + (1 | plot)' --prior 'dose=Normal(0, 7)'"
    status, out, err = command(f"sample linear clean.csv {options}")
    assert (status, err) == (0, "")
    assert "beta[dose] ~ Normal(0, 7)" in out
    assert "effect_plot[01]" in out
    for site, truth in {"beta[dose]": 2, "beta[soil[sand]]": 3}.items():
        (mean, sd, *_), _ = printed(out, site)
        assert abs(mean - truth) < 4 * sd < 1.5
    for file in ("saved.csv", "clean.json"):
        assert command(f"sample linear {file} {options}") == (0, out, "")


def test_a_dot_stands_for_the_other_columns_whatever_the_case_of_the_response(tmp_path):
    (file := tmp_path / "data.csv").write_text(
        "Y,Dose,kind\n1,2,AA\n3,1,Aa\n2,5,NA\n7,3,AA\n4,4,Aa\n"
    )
    line = ["sample", "linear", str(file), "--formula", "y ~ .", "--text", "KIND"]
    coords = load_problem(parser().parse_args(line)).model.labels().coords
    assert coords["coefficient"] == ("Dose", "kind[Aa]", "kind[NA]")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("nomral example", "Choose from normal"),
        ("normal absent.csv", "absent.csv: No such file"),
        ("normal counts.csv", "--column"),
        ("normal gap.json", "gibbs-jax: Observation 2 of y is missing"),
        ("normal example --sig2-0 0", "sig2_0 is 0"),
        ("normal example --n-0 2 --nu-0 1", "not both"),
        ("normal example --set sigma=1", "no argument 'sigma'"),
        ("normal example --plots counts.csv", "counts.csv: File exists"),
        ("normal example --sites sigma", "Choose from mu, sig2"),
        ("normal example --formula y~1", "--formula does not apply to the model normal"),
        ("linear example --components 3", "--components does not apply"),
        ("linear example --column y=score", "names columns in --formula"),
        ("linear example --text shool", "--text shool: the model reads only"),
        ("linear example --prior 'hour=Normal(0, 1)'", "--prior names 'hour'"),
        ("linear plots.csv", "needs a formula"),
        ("linear plots.csv --formula y~z", "no column 'z'. It has: y, x, g, when"),
        ("linear gap.json --formula y~x", "'x' has 3 values, but 'y' has 2"),
        (
            "linear plots.csv --formula y~x",
            "In row 5, 'x' is missing. Fill it in, or pass --drop-missing",
        ),
        ("poisson plots.csv --formula y~g", "In row 5, 'y' is -2"),
        ("censored plots.csv --formula y~g", "needs --lower or --upper"),
        ("local-level plots.csv --time when", "In row 6, 'when' is 2024-01-02"),
        ("normal plots.csv --column y=x", "that place is row 5 of the file"),
        ("model.py:rate plots.csv --column count=y", "that place is row 5"),
        ("model.py:other counts.csv", "It has: rate, broken"),
        ("model.py:rate counts.csv --column shape=hits", "no column 'count'"),
        ("model.py:rate example", "only with the ready models"),
        ("model.py:broken counts.csv", "model.py, line 9: NameError"),
    ],
)
def test_errors_are_messages(command, line, message):
    status, out, err = command(f"sample {line}")
    assert (status, out) == (2, "")
    assert message in err
    assert "Traceback" not in err


def test_deep_json_in_an_option_is_refused(command, capsys):
    with pytest.raises(SystemExit):
        command(f"sample normal example --set y={'[' * 50_000}")
    assert "in y, lists and objects nest over 32 deep" in capsys.readouterr().err


def test_help_imports_nothing_heavy():
    run = [sys.executable, "-X", "importtime", "-m", "gibbs_jax.cli", "sample", "--help"]
    result = subprocess.run(run, capture_output=True, text=True, check=True)
    assert "--cross-check" in result.stdout
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "argparse" in imported
    assert not imported & {"jax", "numpy"}
