import shlex
import sys

import jax
import pytest

from gibbs_jax.cli import main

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
    """Runs a command line in a folder with a few files. Gives the status, output and messages."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "model.py").write_text(MODEL)
    (tmp_path / "counts.csv").write_text("day,hits\nMonday,3\nTuesday,5\n")
    (tmp_path / "gap.json").write_text('{"y": [1, null], "x": [1, 2, 3]}')
    (tmp_path / "plots.csv").write_text(
        "Field trial\ny,x,g,when\n1,0.5,a,2024-01-01\n\n-2,,b,2024-01-03\n3,1,a,2024-01-02\n"
    )

    def run(line):
        with jax.enable_x64(False):
            status = main([*shlex.split(line), "--no-cache"])
        return status, *capsys.readouterr()

    return run
