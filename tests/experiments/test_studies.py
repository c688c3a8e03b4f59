"""The five experiments, run small: their tables against theory, and their figures."""

from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from scipy import stats


@pytest.fixture
def run(monkeypatch, tmp_path, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "experiments")

    def run(name, *options):
        table = import_module(name).main([*map(str, options), "--output", str(tmp_path / "new")])
        assert (tmp_path / "new" / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        assert table.columns[-1] in capsys.readouterr().out
        return table

    return run


def test_quadrature_agrees_with_a_plain_grid_over_both_parameters(run):
    example = import_module("normal_by_hand")
    exact = import_module("normal_exact").Exact(example.Y, example.Prior(0.5, 0.3, 4.0, 3.0))
    mu, sig2 = np.linspace(-3, 4, 201), np.linspace(0.01, 25, 1500)
    joint = stats.norm.pdf(example.Y[:, None, None], mu[:, None], np.sqrt(sig2)).prod(axis=0)
    joint *= stats.norm.pdf(mu[:, None], 0.5, 0.3**0.5) * stats.invgamma.pdf(sig2, 4, scale=3)
    for site, grid, other in (("mu", mu, 1), ("sig2", sig2, 0)):
        weights = joint.sum(axis=other) / joint.sum()
        assert exact.mean(site) == pytest.approx(weights @ grid, rel=1e-5)
        assert exact.density(site, grid) == pytest.approx(weights / (grid[1] - grid[0]), abs=1e-3)
        middle = np.searchsorted(weights.cumsum(), 0.4)
        below = weights[:middle].sum() + weights[middle] / 2
        assert exact.cdf(site, grid[middle]) == pytest.approx(below, abs=1e-3)


def test_a_size_that_is_too_small_is_refused(run, capsys):
    with pytest.raises(SystemExit):
        run("blocking", "--size", 5)
    assert "--size must be 20,000 or more" in capsys.readouterr().err


@pytest.mark.slow
def test_intervals_have_their_nominal_coverage(run):
    table = run("interval_coverage", "--size", 2000)
    for site in ("mu", "sig2"):
        assert (abs(table[site] - table.index) < 4 * table["standard error"]).all()
        # On the same data, only true values near the end of an interval can be judged otherwise.
        assert (abs(table[site] - table[f"exact {site}"]) < 1.5 * table["standard error"]).all()
    assert table["standard error"][0.5] == pytest.approx(0.5 / 2000**0.5)


@pytest.mark.slow
def test_every_prior_gives_the_exact_posterior_means(run):
    table = run("prior_sensitivity", "--size", 3)
    assert (table[["z mu", "z sig2"]].abs() < 4.5).all(axis=None)
    assert table["mu"].min() < 0.1 and table["mu"].max() > 0.95


@pytest.mark.slow
def test_gibbs_and_nuts_find_the_exact_means(run):
    table = run("gibbs_against_nuts", "--size", 10_000)
    for name in ("Gibbs", "NUTS"):
        error = (10_000 * table.loc[name, "ESS/draw"]) ** -0.5
        for column, sd in (("mean mu", 0.3), ("mean sig2", 0.5)):
            assert abs(table.loc[name, column] - table.loc["exact", column]) < 4.5 * sd * error
    assert table.loc["Gibbs", "ESS/draw"] > 0.7


@pytest.mark.slow
def test_any_number_of_chains_samples_the_same_posterior(run):
    table = run("throughput", "--size", 2**18, "--chains", 4)
    assert list(table.index) == [1, 4]
    exact = import_module("normal_exact").Exact(
        import_module("normal_by_hand").Y, import_module("normal_by_hand").Prior()
    )
    assert (abs(table["mean mu"] - exact.mean("mu")) < 4.5 * 0.3 / (2**18 / 16) ** 0.5).all()
    assert np.isfinite(table).all(axis=None) and (table > 0).all(axis=None)


@pytest.mark.slow
def test_mixing_follows_the_theory_unless_blocked(run):
    table = run("blocking", "--size", 20_000)
    # An ESS estimated from ESS effective draws has a relative error of about 3 / sqrt(ESS).
    for name, expected in (("one at a time", table["theory"]), ("blocked", 1.0)):
        error = (80_000 * expected) ** -0.5
        assert (abs(table[name] / expected - 1) < 4 * 3 * error).all()
        assert (abs(table[f"rho, {name}"] - table.index) < 4.5 * (1 - table.index**2) * error).all()
