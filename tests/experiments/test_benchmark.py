"""The benchmark's process protocol and its rules for comparing samplers."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmark needs Linux")

MODEL = """
import numpyro
import numpyro.distributions as dist

def model(y):
    mu = numpyro.sample("mu", dist.Normal(0, 1).expand([2]))
    numpyro.sample("y", dist.Normal(mu, 1), obs=y)
"""


@pytest.fixture(autouse=True)
def experiments_on_the_path(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "experiments")


def test_a_case_is_measured_once_and_held_to_its_reference(tmp_path):
    from benchmark_cases import main

    case, output = tmp_path / "cases" / "two_means", tmp_path / "output"
    case.mkdir(parents=True)
    (case / "model.py").write_text(MODEL)
    (case / "data.json").write_text('{"y": [2.0, -4.0]}')

    def report(second_mean):
        means = {"mu[1]": second_mean, "mu[0]": 1.0}
        parameters = {name: {"mean": mean, "mcse": 0} for name, mean in means.items()}
        (case / "reference.json").write_text(json.dumps({"parameters": parameters}))
        main([str(case.parent), "--peers", "none", "--seconds", "0.005", "--output", str(output)])
        return (output / "cases.md").read_text()

    assert "MEANS DIFFER" not in report(-2.0)
    assert "MEANS DIFFER" in report(-2.3)
    (record,) = map(json.loads, (output / "results.jsonl").read_text().splitlines())
    assert record["converged"]
    assert record["ess"] == pytest.approx(record["draws"], rel=0.3)  # The draws are independent.
    assert (output / "cases.png").read_bytes().startswith(b"\x89PNG")


def test_a_missing_peer_is_reported(tmp_path):
    from benchmark import main

    choice = ["--workloads", "normal", "--peers", "nutpie", "--skip-ours"]
    main([*choice, "--nutpie-python", str(tmp_path / "absent"), "--output", str(tmp_path)])
    assert "not installed (absent)" in (tmp_path / "scale-1.md").read_text()


def test_a_second_spelling_is_held_to_the_first():
    from benchmark import spellings

    def run(problem, rate, mean):
        figures = {"rate": rate, "converged": True, "divergent": 0, "mean": [mean], "mcse": [0.1]}
        return {"name": "gibbs_jax", "problem": problem, "seed": 0} | figures

    runs = [run("trend", 90, 0), run("trend-2", 30, 0.1), run("genome", 5, 0)]
    table = spellings([*runs, run("nested", 8, 0), run("nested-2", 8, 1)])[1].splitlines()
    assert table[2:] == [
        "| trend | 90 | 30 | 3 | 0.707 |  |",
        "| nested | 8 | 8 | 1 | 7.07 | MEANS DIFFER |",
    ]


def test_the_best_peer_has_converged_and_is_compared_on_the_same_seeds():
    from harness.comparison import best_peer, entries

    def run(name, seed, rate, converged=True):
        means = {"mean": np.zeros(1), "mcse": np.ones(1)}
        return {"name": name, "seed": seed, "rate": rate, "converged": converged} | means

    ours = [run("gibbs_jax", 0, 100), run("gibbs_jax", 1, 10_000)]
    peers = [run("jags", 0, 900, converged=False), run("nutpie", 0, 50), run("numpyro", 1, 1000)]
    peer, ratio = best_peer(entries(ours + peers))
    assert (peer.name, ratio) == ("nutpie", pytest.approx(2))
