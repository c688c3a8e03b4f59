"""What spares `sample` its compilations must never change what it answers."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import gibbs_jax as gj
from gibbs_jax.derive import reuse
from gibbs_jax.derive.sampler import derive_or_reuse
from gibbs_jax.driver.compiler import Compiler
from gibbs_jax.engine import graph
from gibbs_jax.engine.tracing import chain_keys

pytestmark = pytest.mark.filterwarnings("ignore::gibbs_jax.ConvergenceWarning")


def logistic(x, y):
    beta = numpyro.sample("beta", dist.Normal(0, 3).expand([2]))
    numpyro.sample("y", dist.Bernoulli(logits=beta[0] + beta[1] * x), obs=y)


DATA = {"x": np.linspace(-2, 2, 21), "y": np.arange(21) % 3 // 2}


@pytest.mark.x64
def test_a_fitted_model_compiles_one_loop_and_starts_as_compiled_code_would(monkeypatch):
    submitted, submit = [], Compiler.submit

    def noting(self, function, *args, **options):
        submitted.append(getattr(function, "func", function).__name__)
        return submit(self, function, *args, **options)

    monkeypatch.setattr(Compiler, "submit", noting)
    fit = gj.sample(0, logistic, DATA, num_samples=20, num_warmup=20, progress=False)
    assert [name for name in submitted if name != "finish"] == ["advance"]
    sampler = fit.sampler
    nodes = graph.ancestors(sampler.init.code.outputs["_tuning"][0]["kernel"]["proposal"])
    assert not any(graph.contains(node, {"while", "scan"}) for node in nodes)

    def chain(number):
        start_key, key = chain_keys(jax.random.key(0), number)
        start = sampler.init(start_key)
        return start["beta"], sampler.sweep(gj.random.fold_in(key, 0), start)["beta"]

    with jax.enable_x64(True):
        starts, moved = map(np.asarray, jax.jit(jax.vmap(chain))(np.arange(4)))
    first = gj.sample(0, sampler, num_samples=1, num_warmup=0, progress=False).draws["beta"]
    np.testing.assert_allclose(first[:, 0], moved, rtol=1e-10)
    assert len(np.unique(starts)) == starts.size


PRIOR = {"mean": np.zeros(2), "scale": 1.0}


def shrunk(y):
    mu = numpyro.sample("mu", dist.Normal(PRIOR["mean"], PRIOR["scale"]))
    numpyro.sample("y", dist.Normal(mu, 1), obs=y)
    numpyro.deterministic("shift", mu - PRIOR["mean"])


@pytest.mark.x64
def test_an_equal_model_is_reused_and_any_change_is_seen(monkeypatch):
    y = np.array([1.0, 2.0])
    first = derive_or_reuse(shrunk, {"y": y}).sweep
    assert derive_or_reuse(shrunk, {"y": y.copy()}).sweep is first
    assert derive_or_reuse(shrunk, {"y": y + np.array([0, 1e-12])}).sweep is not first
    with jax.enable_x64(False):
        assert derive_or_reuse(shrunk, {"y": y}).sweep is not first
    for change in ({"mean": np.array([0.0, 5])}, {"scale": 2.0}):
        with monkeypatch.context() as patch:
            patch.setitem(globals(), "PRIOR", PRIOR | change)
            assert derive_or_reuse(shrunk, {"y": y}).sweep is not first


def test_writing_to_an_old_array_does_not_reach_a_reused_sampler(monkeypatch):
    def draws():
        return gj.sample(0, shrunk, {"y": np.array([3.0, 4])}, num_samples=10, progress=False).draws

    old = np.array([7.0, 8])
    monkeypatch.setitem(PRIOR, "mean", old)
    before = draws()
    old += 100
    assert draws()["mu"].min() > 40
    PRIOR["mean"] = np.array([7.0, 8])
    jax.tree.map(np.testing.assert_array_equal, draws(), before)


def test_large_data_are_not_kept(monkeypatch):
    monkeypatch.setattr(reuse, "MAX_BYTES", 8)
    data = {"y": np.array([5.0, 6])}
    assert derive_or_reuse(shrunk, data).sweep is not derive_or_reuse(shrunk, data).sweep
