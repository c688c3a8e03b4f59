import errno
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import gibbs_jax as gj
from gibbs_jax.driver import checkpoints

EXAMPLE = "sample normal example"
# The command, killed as soon as a checkpoint holds a draw.
KILLED = """
import functools, signal, sys
import gibbs_jax as gj, gibbs_jax.cli
from gibbs_jax.driver import checkpoints, runner

def write_and_die(fit, *rest, write=checkpoints.write_fit):
    write(fit, *rest)
    if fit.num_samples:
        signal.raise_signal(signal.SIGKILL)

checkpoints.write_fit, checkpoints.MAX_SHARE = write_and_die, 1
runner._ROUND_SECONDS = runner._SECONDS_PER_GROUP = 0  # A round is then one sweep on any machine.
gj.sample = functools.partial(gj.sample, checkpoint_seconds=0)
gibbs_jax.cli.main(sys.argv[1:])
"""


def assert_same_draws(first, second):
    np.testing.assert_equal(gj.load(first).draws, gj.load(second).draws)


def disk_full(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_the_slower_of_two_commands_leaves_the_others_checkpoint(command, monkeypatch):
    assert command(f"{EXAMPLE} --seed 1 --save faster.npz")[0] == 0
    monkeypatch.setattr(checkpoints, "check_writable", gj.load("faster.npz").save)
    status, _, err = command(f"{EXAMPLE} --seed 2 --checkpoint run.npz --save ./run.npz")
    assert status == 2 and "holds another run: --seed was 1" in err
    assert_same_draws("run.npz", "faster.npz")
    (rescued,) = set(re.findall(r"\S*gibbs-jax-\S*\.npz", err))
    assert gj.load(rescued).recipe.key == 2
    os.remove(rescued)


def test_a_saved_fit_prints_the_same_summary_and_exports_its_draws(command):
    status, out, err = command(f"{EXAMPLE} --save fit.npz --csv first.csv --float32")
    assert status == 0, err
    status, again, err = command("summary fit.npz --csv second.csv --coda run")
    assert status == 0, err
    assert again.split("Iterations")[1] == out.split("Iterations")[1]
    assert Path("first.csv").read_bytes() == Path("second.csv").read_bytes()
    draws = gj.load("fit.npz").draws
    assert draws["mu"].dtype == np.float32
    np.testing.assert_allclose(pd.read_csv("first.csv")["mu"], draws["mu"].ravel(), rtol=1e-7)
    np.testing.assert_allclose(np.loadtxt("runchain4.txt")[:1000, 1], draws["mu"][3], rtol=1e-7)
    assert "\nmu  " not in command("summary fit.npz --sites sig2")[1]
    assert "which is FIT" in command("summary fit.npz --csv fit.npz")[2]


@pytest.mark.parametrize(
    ("model", "again"),
    [
        ("normal example", ""),
        pytest.param(
            "model.py:rate counts.csv --column count=hits", "model.py:rate", marks=pytest.mark.slow
        ),
        pytest.param(
            "robust example --prior 'area=Normal(0, 9)' --set df=7", None, marks=pytest.mark.slow
        ),
    ],
)
def test_an_extended_fit_equals_one_longer_run(command, model, again):
    command(f"sample {model} --draws 400 --save short.npz")
    command(f"sample {model} --save long.npz")
    if again != "":
        status, _, err = command("extend short.npz")
        assert status == 2
        again = again or err.split("repeat them: ")[1]
    status, _, err = command(f"extend short.npz {again} --draws 600 --save copy.npz")
    assert status == 0, err
    assert_same_draws("copy.npz", "long.npz")
    assert gj.load("short.npz").num_samples == 400
    assert command(f"extend short.npz {again} --draws 600")[0] == 0
    assert_same_draws("short.npz", "long.npz")


def test_a_fit_or_checkpoint_of_other_data_is_refused_and_kept(command):
    command(f"{EXAMPLE} --checkpoint run.npz")
    before = Path("run.npz").read_bytes()
    for line, message in {
        f"{EXAMPLE} --checkpoint run.npz --seed 1": "--seed was",
        f"{EXAMPLE} --checkpoint run.npz --mu-0 3": "holds another run",
        "extend run.npz normal example --mu-0 3": "not made with this model",
        "extend run.npz mixture example": "run.npz was sampled from: normal example",
        "extend run.npz --mu-0 3": "need MODEL and DATA",
        "summary counts.csv": "counts.csv",
    }.items():
        status, _, err = command(line)
        assert status == 2
        assert message in err
    assert Path("run.npz").read_bytes() == before


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_the_same_command_resumes_a_killed_run(command):
    line = f"{EXAMPLE} --draws 2000 --thinning 5 --warmup 10"
    run = [sys.executable, "-c", KILLED, *line.split(), "--checkpoint", "run.npz", "--no-cache"]
    environment = os.environ | {"PYTHONPATH": str(Path(gj.__file__).parents[1])}
    assert subprocess.run(run, env=environment).returncode == -signal.SIGKILL
    assert 0 < gj.load("run.npz").num_samples < 2000
    Path("copy.npz").write_bytes(Path("run.npz").read_bytes())

    status, out, err = command(f"{line} --checkpoint run.npz")
    assert status == 0
    assert "Resuming from run.npz" in err
    assert command(f"{line} --save whole.npz")[1] == out
    assert_same_draws("run.npz", "whole.npz")
    assert command("extend copy.npz")[0] == 0
    assert_same_draws("copy.npz", "whole.npz")


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        ("--save counts.csv", "which is the data file"),
        ("--csv ./link.csv", "which is the data file"),
        ("--checkpoint model.py", "which is the model's file"),
        ("--save out --csv out", "which is --save"),
        ("--coda x --csv xchain2.txt", "which is --csv"),
        ("--save absent/fit.npz", "no folder"),
        ("--coda absent/run", "no folder"),
        ("--coda run --chains 500", "--csv"),
        ("--csv .", "folder"),
    ],
)
def test_outputs_that_cannot_or_must_not_be_written_stop_the_run(
    command, monkeypatch, tmp_path, outputs, message
):
    monkeypatch.setitem(vars(gj), "sample", lambda *_, **__: pytest.fail("It sampled."))
    os.link("counts.csv", "link.csv")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    status, _, err = command(f"sample model.py:rate counts.csv --column count=hits {outputs}")
    assert status == 2
    assert message in err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("name", ["rate.bug", "inits.R"])
def test_no_output_replaces_a_bugs_program_or_its_starts(command, monkeypatch, tmp_path, name):
    monkeypatch.setitem(vars(gj), "sample", lambda *_, **__: pytest.fail("It sampled."))
    (tmp_path / "rate.bug").write_text("model { rate ~ dexp(1); y ~ dpois(rate) }")
    (tmp_path / "inits.R").write_text("rate <- 1")
    (tmp_path / "y.R").write_text("y <- 3")
    status, _, err = command(f"sample rate.bug y.R --inits inits.R --csv {name}")
    assert status == 2 and f"--csv would write {name}" in err


@pytest.mark.parametrize(
    ("method", "outputs", "files"),
    [
        ("save", "--save fit.npz --checkpoint run.npz", ["fit.npz", "run.npz"]),
        ("to_csv", "--csv draws.csv --save fit.npz", ["fit.npz"]),
        ("to_csv", "--csv draws.csv", ["gibbs-jax-*.npz"]),
        ("summary", "", ["gibbs-jax-*.npz"]),
    ],
)
def test_ctrl_c_during_an_output_loses_no_draws(command, monkeypatch, method, outputs, files):
    original = getattr(gj.Fit, method)

    def interrupted(*arguments, **options):
        signal.raise_signal(signal.SIGINT)
        return original(*arguments, **options)

    monkeypatch.setattr(gj.Fit, method, interrupted)
    status, _, err = command(f"{EXAMPLE} {outputs}")
    assert status == 130
    assert len([*Path().glob("*.npz")]) == len(files)
    for (path,) in map(Path().glob, files):
        assert gj.load(path).num_samples == 1000
        assert path.name in err


@pytest.mark.filterwarnings("default")
def test_advice_names_flags_and_leaves_the_users_words_alone(command):
    err = command("sample linear example --prior 'num_samples {keep}=Normal(0, 1)'")[2]
    assert "--prior names 'num_samples {keep}'" in err
    status, out, err = command("sample local_level example --draws 10")
    assert status == 0
    assert "For all, use --all-rows." in out
    assert "--draws or --thinning, or pass --ess 400" in err
    assert "--keep names 'nu'" in command(f"{EXAMPLE} --keep nu")[2]


@pytest.mark.parametrize("output", ["--csv", "--save", "--checkpoint"])
def test_an_output_that_fails_loses_no_draws_and_stops_no_other(
    command, monkeypatch, tmp_path, output
):
    def save(fit, path, save=gj.Fit.save):
        return disk_full() if path.name == "full" else save(fit, path)

    monkeypatch.setattr(gj.Fit, "save", save)
    monkeypatch.setattr(gj.Fit, "to_csv", disk_full)
    monkeypatch.setattr(checkpoints, "write_fit", disk_full)
    status, out, err = command(f"{EXAMPLE} {output} full --coda run")
    assert status == 2
    assert "No space left" in err
    assert "Quantiles" in out
    (rescued,) = tmp_path.glob("gibbs-jax-*.npz")
    assert str(rescued) in err
    mu = gj.load(rescued).draws["mu"]
    np.testing.assert_array_equal(np.loadtxt("runchain1.txt")[:1000, 1], mu[0])
