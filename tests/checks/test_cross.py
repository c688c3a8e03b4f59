from functools import partial
from io import BytesIO

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from monte_carlo import assert_mean, assert_moments
from scipy import stats

import gibbs_jax as gj
from gibbs_jax.checks import NutsRun, cross, run_nuts
from gibbs_jax.labels import Labels


def model():
    a = numpyro.sample("a", dist.Normal(0, 1))
    numpyro.sample("b", dist.LogNormal(a, 1))
    numpyro.deterministic("twice", 2 * a)


def exact(seed, shift=0.0, widen=1.0, coupled=True):
    a, other, noise = np.random.default_rng(seed).normal(size=(3, 4, 2000))
    return {"a": shift + widen * a, "b": np.exp((a if coupled else other) + noise)}


@pytest.fixture(scope="module")
def reference():
    with jax.enable_x64(False):
        return run_nuts(0, model)


@pytest.fixture
def compare(reference, monkeypatch):
    """The cross-check with its NUTS run made once."""

    def check(fit, run=reference):
        monkeypatch.setattr(cross, "run_nuts", lambda *args, **options: run)
        return gj.cross_check(0, model, {}, fit)

    return check


def test_nuts_runs_in_float64_and_returns_deterministic_sites(reference):
    assert reference.draws["a"].dtype == np.float64
    assert_moments(reference.draws["twice"], 0, 2)


def test_exact_draws_pass_and_can_be_plotted(compare):
    report = compare(exact(0))
    assert report.passed, report
    assert "log density" in report.nuts_draws
    assert "NUTS SD" in str(report)
    figure = report.plot()
    figure.savefig(BytesIO(), format="png", dpi=30)
    assert [len(axes.lines) for axes in figure.axes] == [2, 2, 2]


@pytest.mark.parametrize(
    ("fault", "statistic"),
    [({"shift": 0.15}, "mean of a"), ({"widen": 1.12}, "sd of a"), ({"coupled": False}, "a and b")],
)
def test_wrong_draws_fail(compare, fault, statistic):
    report = compare(exact(0, **fault))
    assert report.verdict == "failed"
    assert "a" in report.sites
    rejected = [row for row in report.evidence.largest if abs(row.z) > report.evidence.limit]
    assert any(statistic in row.statistic for row in rejected), report


def test_either_side_not_converging_is_inconclusive(compare, reference):
    stuck = exact(0)
    stuck["a"][0] = 0.1
    assert "fit has not converged" in compare(stuck).reason
    drifting = {name: np.sort(x, axis=1) for name, x in reference.draws.items()}
    for run in (NutsRun(drifting, reference.diverged), NutsRun(reference.draws, stuck["b"] > 9)):
        report = compare(exact(0), run)
        assert (report.verdict, report.passed) == ("inconclusive", False)
        assert "NUTS" in report.reason


def test_a_fit_of_another_model_is_refused(compare):
    with pytest.raises(ValueError, match="the model has"):
        compare({"c": exact(0)["a"]})


def test_the_reference_run_moves_labels_counts_and_missing_values():
    def mixed(y):
        z = numpyro.sample("z", dist.Bernoulli(0.3))
        numpyro.sample("n", dist.Poisson(4.0))
        numpyro.sample("y", dist.LogNormal(z, 1), obs=y)

    draws = run_nuts(0, mixed, {"y": np.array([3.0, np.nan])}, num_samples=4000).draws
    weights = [0.7, 0.3] * stats.norm.pdf(np.log(3), [0, 1])
    p = weights[1] / weights.sum()
    assert_mean(draws["z"], p)
    assert_moments(draws["n"], 4, 2)
    assert_moments(np.log(draws["y"][..., 1]), p, np.sqrt(1 + p * (1 - p)))


def test_too_many_labels_are_inconclusive_at_once():
    def labels():
        numpyro.sample("z", dist.Bernoulli(0.5).expand([1001]))

    fit = {"z": np.random.default_rng(0).integers(2, size=(4, 200, 1001))}
    report = gj.cross_check(0, labels, None, fit)
    assert report.verdict == "inconclusive"
    assert "1,001 discrete elements" in report.reason


def test_hidden_sites_of_a_model_that_holds_its_data_are_left_out():
    def either_sign(y):
        root = numpyro.sample("root", dist.Normal(0, 3))
        numpyro.sample("y", dist.Normal(numpyro.deterministic("size", abs(root)), 0.3), obs=y)

    bound = partial(either_sign, y=np.array([3.0]))
    bound.labels = lambda **data: Labels(hidden=("root",))
    precision = 1 / 9 + 1 / 0.09
    size = np.random.default_rng(0).normal(3 / 0.09 / precision, precision**-0.5, (4, 2000))
    root = size * np.array([[1], [-1], [1], [1]])
    report = gj.cross_check(0, bound, None, {"root": root, "size": size})
    assert report.passed, report
    assert set(report.draws) == {"size", "log density"}
