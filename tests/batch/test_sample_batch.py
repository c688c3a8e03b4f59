import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import gibbs_jax as gj
from gibbs_jax.batch import job, sampling
from gibbs_jax.driver.compiler import Compiler

RNG = np.random.default_rng(0)
YS = RNG.normal(RNG.normal(size=(40, 1)), 1, (40, 12))
QUIET = {"progress": False, "num_warmup": 100}


def normal(y, mu_0=0.0, mask=True):
    mu = numpyro.sample("mu", dist.Normal(mu_0, 1))
    sig2 = numpyro.sample("sig2", dist.InverseGamma(2, 2))
    with numpyro.handlers.mask(mask=mask):
        numpyro.sample("y", dist.Normal(mu, jnp.sqrt(sig2)), obs=y)


def counts(y):
    numpyro.sample("y", dist.Poisson(numpyro.sample("rate", dist.Gamma(2, 1))), obs=y)


def exact_mu(y, mu_0=0.0):
    """The posterior mean and sd of mu, by quadrature with sig2 integrated out."""
    grid = np.linspace(-9, 9, 4001)
    squares = np.sum((np.asarray(y)[:, None] - grid) ** 2, axis=0)
    log = stats.norm.logpdf(grid, mu_0) - (2 + len(y) / 2) * np.log(2 + squares / 2)
    weights = np.exp(log - log.max())
    mean = np.average(grid, weights=weights)
    return mean, np.sqrt(np.average((grid - mean) ** 2, weights=weights))


def assert_members_agree(own, exact):
    mean, sd = np.transpose(exact)
    z = (own["mean"] - mean) / sd * np.sqrt(own["ess_bulk"])
    assert np.abs(z).max() < 4.5 and stats.chi2.sf(np.sum(z**2), len(z)) > 1e-4
    assert np.abs(own["sd"] / sd - 1).max() < 4.5 / np.sqrt(own["ess_bulk"].min())


@pytest.fixture(scope="module")
def batch():
    return gj.sample_batch(3, normal, over={"y": YS}, draws=True, **QUIET)


def test_each_member_has_its_own_exact_posterior(batch):
    assert_members_agree(batch["mu"], [exact_mu(y) for y in YS])
    assert len(batch) == 40 and batch.converged.all() and not batch.failed.any()


def test_members_and_chains_are_independent(batch):
    series = batch.draws["mu"].reshape(160, -1)
    assert np.abs(np.corrcoef(series) - np.eye(160)).max() < 5.5 / np.sqrt(1000)


def test_a_member_repeats_a_single_run_and_its_summary(batch):
    key = gj.random.fold_in(jax.random.key(3), 17)
    fit = gj.sample(key, normal, {"y": YS[17]}, **QUIET)
    np.testing.assert_allclose(batch.draws["sig2"][17], fit.draws["sig2"], rtol=1e-9)
    # R-hat ranks distances from the median, two of which tie, so it sees the draws' last bits.
    fit.draws["sig2"][:] = batch.draws["sig2"][17]
    for name, value in batch["sig2"].items():
        np.testing.assert_allclose(value[17], fit.summary()["sig2"][name], rtol=1e-6)
    assert batch.to_frame().loc[(17, "sig2"), "97.5%"] == batch["sig2"]["97.5%"][17]


def test_parts_share_one_compilation_and_change_no_draw(batch, monkeypatch):
    compiled, submit = [], Compiler.submit
    monkeypatch.setattr(Compiler, "submit", lambda *a, **k: compiled.append(1) or submit(*a, **k))
    monkeypatch.setattr(job, "_CPU_CHAINS", 4 * 18)
    monkeypatch.setattr(sampling, "_LONG_WARMUP", 0)
    parts = gj.sample_batch(3, normal, over={"y": YS}, **QUIET)
    assert 0 < len(compiled) <= 5 and not parts.draws
    np.testing.assert_allclose(parts["mu"]["mean"], batch["mu"]["mean"], rtol=1e-9)
    compiled.clear()
    gj.sample_batch(4, normal, over={"y": YS + 1}, **QUIET)
    assert not compiled


def test_ctrl_c_returns_the_complete_members(batch, monkeypatch):
    record = job.Job._record

    def interrupted(self, part, *rest):
        if part.start:
            raise KeyboardInterrupt
        record(self, part, *rest)

    monkeypatch.setattr(job, "_CPU_CHAINS", 4 * 18)
    monkeypatch.setattr(job.Job, "_record", interrupted)
    with pytest.warns(UserWarning, match="first 14 members"):
        some = gj.sample_batch(3, normal, over={"y": YS}, draws=True, **QUIET)
    assert some.interrupted
    np.testing.assert_allclose(some.draws["mu"], batch.draws["mu"][:14], rtol=1e-7)


def test_priors_and_lengths_may_differ():
    ys = [y[:length] for y, length in zip(YS, [0, 1, 2, 5, 12, 7], strict=False)]
    priors = np.linspace(-2, 2, 6)
    batch = gj.sample_batch(0, normal, over={"y": ys, "mu_0": priors}, **QUIET)
    assert_members_agree(batch["mu"], list(map(exact_mu, ys, priors)))


def test_a_ready_model_does_not_lend_its_priors_unasked():
    model = gj.models.linear("y ~ x", {"x": YS[0], "y": YS[1]})
    with pytest.raises(ValueError, match=r"(?s)replaces its 'y'.*fixed_priors=True"):
        gj.sample_batch(0, model, over={"y": 1000 + YS})


def test_a_fraction_among_a_later_members_labels_is_refused():
    def labelled(z):
        mu = numpyro.sample("mu", dist.Normal().expand([2]))
        z = numpyro.sample("z", dist.Bernoulli(0.5), obs=z)
        numpyro.sample("y", dist.Normal(mu[z], 1), obs=np.ones(2))

    with pytest.raises(ValueError, match=r"Member 2: Site 'z'.*1\.5"):
        gj.sample_batch(0, labelled, over={"z": [[0, 1], [1, 1], [0, 1.5]]})


def test_data_that_float32_would_round_before_the_model_centres_them_are_refused():
    def trend(t, y):
        slope = numpyro.sample("slope", dist.Normal())
        numpyro.sample("y", dist.Normal(slope * (t - t[0]), 0.1), obs=y)

    t = np.array([[0], [1.7e9]]) + 5 * np.arange(12)
    with pytest.raises(gj.PrecisionError, match="Member 1: float32 rounds 't'"):
        gj.sample_batch(0, trend, {"y": YS[0]}, over={"t": t}, dtype=np.float32)


def test_bad_requests_are_refused_before_sampling():
    with pytest.raises(ValueError, match="no argument 'mask'"):
        gj.sample_batch(0, counts, over={"y": [[1, 2], [3]]})
    with pytest.raises(ValueError, match=r"(?s)Member 2: Site 'y'.*element 1 is -2"):
        gj.sample_batch(0, counts, over={"y": [[1, 2], [3, 4], [5, -2]]})
    with pytest.raises(ValueError, match="Member 1: Site 'y'"):
        gj.sample_batch(0, normal, over={"y": [[1, 2], [3, np.inf]]})
    with pytest.raises(ValueError, match="no argument 'x'"):
        gj.sample_batch(0, counts, over={"x": [[1]]})
    with pytest.raises(ValueError, match=r"needs the values in `over` \(y\)"):
        gj.sample_batch(0, lambda y: counts(np.asarray(y)), over={"y": [[1]]})
    with pytest.raises(TypeError, match="must be a function"):
        gj.sample_batch(0, counts, over={"y": [[1]]}, steps={"rate": lambda key, state: state})
    with pytest.raises(MemoryError, match="draws=False"):
        gj.sample_batch(0, normal, over={"y": YS}, num_samples=10**9, draws=True)


def test_a_member_that_turns_nan_or_sticks_is_marked_and_spares_the_others():
    def steps(data):
        def update(key, state):
            total = data["y"].sum()
            rate = gj.random.gamma(key, 2.0 + total) / 3
            rate = jnp.where(total == 0, jnp.nan, jnp.where(total == 1, state["rate"], rate))
            return state | {"rate": rate}

        return {"rate": update}

    y = [[3, 4], [0, 0], [0, 1], [10, 20]]
    with pytest.warns(gj.ConvergenceWarning, match=r"1 of 4 members \(the first is 1\) found no"):
        batch = gj.sample_batch(0, counts, over={"y": y}, steps=steps, **QUIET)
    assert batch.failed.tolist() == [False, True, False, False]
    assert batch.converged.tolist() == [True, False, False, True]
    assert np.isnan(batch["rate"]["mean"][1])
    fine = {name: x[[0, 3]] for name, x in batch["rate"].items()}
    assert_members_agree(fine, [(3, 1), (32 / 3, 32**0.5 / 3)])


@pytest.mark.slow
def test_each_member_gets_its_own_fitted_proposal():
    def logit(x, y):
        a, b = (numpyro.sample(name, dist.Normal(0, 2)) for name in "ab")
        numpyro.sample("y", dist.Bernoulli(logits=a + b * x), obs=y)

    x = RNG.normal(size=(20, 30)) * np.logspace(-1, 1, 20)[:, None]
    y = (RNG.logistic(size=x.shape) < x).astype(int)
    batch = gj.sample_batch(0, logit, over={"x": x, "y": y}, progress=False)
    assert batch.stats["a, b: proposal acceptance rate"].min() > 0.5

    a, b = np.meshgrid(np.linspace(-8, 8, 161), np.linspace(-9, 10, 951))
    exact = []
    for own_x, own_y in zip(x, y, strict=True):
        signed = (2 * own_y - 1) * (a[..., None] + b[..., None] * own_x)
        log = -np.logaddexp(0, -signed).sum(axis=-1) - (a**2 + b**2) / 8
        mean = np.average(b, weights=np.exp(log))
        exact.append((mean, np.average((b - mean) ** 2, weights=np.exp(log)) ** 0.5))
    assert_members_agree(batch["b"], exact)


@pytest.mark.slow
def test_float32_agrees_or_is_refused():
    batch = gj.sample_batch(0, normal, over={"y": YS}, dtype=np.float32, draws=True, **QUIET)
    assert batch.draws["mu"].dtype == np.float32
    assert_members_agree(batch["mu"], [exact_mu(y) for y in YS])

    offsets = np.where(np.arange(40) == 23, 1e8, 0)
    with pytest.raises(gj.PrecisionError, match="Member 23"):
        over = {"y": YS + offsets[:, None], "mu_0": offsets}
        gj.sample_batch(0, normal, over=over, dtype=np.float32, **QUIET)
