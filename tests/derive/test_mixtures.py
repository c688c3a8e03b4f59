"""Stick breaking, and the rule for mixtures of many components."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.scipy.special import logsumexp
from monte_carlo import assert_mean
from numpyro import factor, handlers, sample
from numpyro.infer.util import log_density as numpyro_log_density
from scipy import stats
from scipy.special import betaln, gammaln, softmax

import gibbs_jax as gj
from gibbs_jax.problem.density import densities, environment
from gibbs_jax.problem.mixture import Mixture
from gibbs_jax.problem.problem import Problem
from gibbs_jax.rules import conjugate, mixture, split_merge
from gibbs_jax.steps import labels

pytestmark = pytest.mark.x64


def by_products(v):
    return jnp.append(v, 1) * jnp.append(1, jnp.cumprod(1 - v))


def by_logs(v):
    return jnp.append(jnp.log(v), 0) + jnp.append(0, jnp.cumsum(jnp.log1p(-v)))


def by_remainder(v):
    first = v * jnp.append(1, jnp.cumprod(1 - v)[:-1])
    return jnp.append(first, 1 - first.sum())


def by_running_sums(v):
    weights = jnp.zeros(len(v) + 1)
    for k, stick in enumerate([*v, 1]):
        weights = weights.at[k].set(stick * (1 - weights[:k].sum()))
    return weights


def by_ratios(v):
    v, weights = jnp.append(v, 1), [v[0]]
    for k in range(1, len(v)):
        weights.append(v[k] * (1 - v[k - 1]) * weights[-1] / v[k - 1])
    return jnp.stack(weights)


def by_scan(v):
    rest, first = jax.lax.scan(lambda rest, v: (rest - rest * v, rest * v), 1.0, v)
    return jnp.append(first, rest)


def normalised(weights):
    return weights / weights.sum()


CONJUGATE = {
    "products": lambda v: dist.Categorical(by_products(v)),
    "exponentials": lambda v: dist.Categorical(jnp.exp(by_logs(v))),
    "logits": lambda v: dist.Categorical(logits=by_logs(v)),
    "remainder": lambda v: dist.Categorical(by_remainder(v)),
    "running sums": lambda v: dist.Categorical(by_running_sums(v)),
    "ratios": lambda v: dist.Categorical(by_ratios(v)),
    "scan": lambda v: dist.Categorical(by_scan(v)),
    "normalised": lambda v: dist.Categorical(normalised(by_products(v))),
}
NOT_CONJUGATE = {
    "cut short": lambda v: dist.Categorical(normalised(by_products(v)[:-1])),
    "logits cut short": lambda v: dist.Categorical(logits=by_logs(v)[:-1]),
    "blended": lambda v: dist.Categorical(0.5 * by_scan(v) + 0.1),
}


@pytest.mark.parametrize("name", CONJUGATE | NOT_CONJUGATE)
def test_sticks_are_conjugate_however_they_are_broken(name):
    def model():
        v = sample("v", dist.Beta(1, 2).expand([4]))
        sample("z", (CONJUGATE | NOT_CONJUGATE)[name](v).expand([5]), obs=np.array([0, 3, 3, 1, 2]))

    sampler = gj.derive(model, textbook=True)
    assert (sampler.plan.rules("v") == ["conjugate-beta"]) == (name in CONJUGATE)
    gaps, read = [], sampler.reading
    for v in np.random.default_rng(0).random((3, 4)):
        ours = densities(read.terms, environment(read.sites, {"v": v})).values()
        gaps.append(sum(x.finite for x in ours) - numpyro_log_density(model, (), {}, {"v": v})[0])
    assert np.ptp(gaps) < 1e-10


Y = np.array([-2.2, -1.7, 0.1, 1.9, 2.0, 2.6])
COUNT = 5


def process(y, count=COUNT):
    sticks = sample("sticks", dist.Beta(1, sample("alpha", dist.Gamma(2, 2))).expand([count - 1]))
    sd = jnp.sqrt(sample("variance", dist.InverseGamma(3, 1).expand([count])))
    mean = sample("mean", dist.Normal(0, 3 * sd))
    z = sample("z", dist.Categorical(by_products(sticks)).expand([len(y)]))
    sample("y", dist.Normal(mean[z], sd[z]), obs=y)


def assert_exact(draws):
    """Against all labellings, with the components and sticks integrated by their formulas."""
    z = np.array(list(itertools.product(range(COUNT), repeat=len(Y))))
    members = z[:, None] == np.arange(COUNT)[:, None]
    n, total, squares = members.sum(-1), members @ Y, members @ Y**2
    shape, rate = 3 + n / 2, 1 + (squares - total**2 / (n + 1 / 9)) / 2
    evidence = (gammaln(shape) - shape * np.log(rate) - np.log(1 + 9 * n) / 2).sum(-1)
    alpha = np.geomspace(1e-3, 15, 60)
    later = len(Y) - n.cumsum(-1)[:, :-1, None]
    prior = (betaln(1 + n[:, :-1, None], alpha + later) + np.log(alpha)).sum(1)
    joint = softmax(evidence[:, None] + prior + 2 * np.log(alpha) - 2 * alpha)
    weights, drawn = joint.sum(1), draws["z"]
    assert_mean(draws["alpha"], joint.sum(0) @ alpha)
    occupied = (drawn[..., None] == np.arange(COUNT)).any(-2).sum(-1, keepdims=True)
    assert_mean(occupied == [1, 2, 3, 4], weights @ ((n > 0).sum(1, keepdims=True) == [1, 2, 3, 4]))
    assert_mean(drawn[..., 1:] == drawn[..., :-1], weights @ (z[:, 1:] == z[:, :-1]))
    assert_mean(drawn[..., :1] == np.arange(COUNT), weights @ (z[:, :1] == np.arange(COUNT)))
    own = np.arange(len(z)), z[:, 0]
    mean, variance = (
        np.take_along_axis(draws[x], drawn[..., :1], -1) for x in ("mean", "variance")
    )
    assert_mean(mean, weights @ (total / (n + 1 / 9))[own])
    assert_mean(1 / variance, weights @ (shape / rate)[own])


def draws_of(monkeypatch, rounds, dtype=np.float64):
    monkeypatch.setattr(mixture, "STAGES", 1)
    monkeypatch.setattr(mixture, "ROUNDS", rounds)
    rules = [rule for rule in gj.rules.DEFAULT if rule.id != "mode-jumps"]
    sampler = gj.derive(process, {"y": Y}, rules=rules, force={"z": "collapsed-mixture"})
    options = {"num_samples": 40_000, "num_chains": 1, "dtype": dtype, "progress": False}
    return gj.sample(0, sampler, keep=["z", "alpha", "mean", "variance"], **options).draws


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::gibbs_jax.ConvergenceWarning")
@pytest.mark.parametrize(
    ("rounds", "dtype"),
    [
        (1, np.float64),
        *(
            pytest.param(*x, marks=pytest.mark.exhaustive)
            for x in [(0, np.float64), (1, np.float32)]
        ),
    ],
)
def test_a_dirichlet_process_matches_enumeration(monkeypatch, rounds, dtype):
    """Without rounds, only splits and merges change the clusters."""
    assert_exact(draws_of(monkeypatch, rounds, dtype))


SUMMED = {
    "probs": lambda v, law: dist.MixtureSameFamily(dist.Categorical(by_products(v)), law),
    "logits": lambda v, law: dist.MixtureSameFamily(dist.Categorical(logits=by_logs(v)), law),
    "by hand": lambda v, law: logsumexp(law.log_prob(Y[:, None]) + by_logs(v), 1).sum(),
    "weighted": lambda v, law: 2 * logsumexp(law.log_prob(Y[:, None]) + by_logs(v), 1),
    "not normalised": lambda v, law: logsumexp(law.log_prob(Y[:, None]) + 2 * by_logs(v), 1),
    "across rows": lambda v, law: logsumexp(law.log_prob(Y[:, None]) + by_logs(v), 0),
}


def summed_process(spelling, count):
    def model():
        sticks = sample(
            "sticks", dist.Beta(1, sample("alpha", dist.Gamma(2, 2))).expand([count - 1])
        )
        sd = jnp.sqrt(sample("variance", dist.InverseGamma(3, 1).expand([count])))
        found = SUMMED[spelling](sticks, dist.Normal(sample("mean", dist.Normal(0, 3 * sd)), sd))
        sample("y", found, obs=Y) if isinstance(found, dist.Distribution) else factor("y", found)

    return model


@pytest.mark.parametrize("spelling", SUMMED)
def test_a_mixture_that_is_summed_over_gets_labels(spelling):
    rules = [rule for rule in gj.rules.DEFAULT if rule.id != "mode-jumps"]
    plan = gj.derive(summed_process(spelling, 12), rules=rules).plan
    found = [plan.rules(site)[-1] for site in ("sticks", "variance", "mean")]
    is_conjugate = found == ["conjugate-beta", "conjugate-gamma", "gaussian"]
    assert is_conjugate == (spelling in ("probs", "logits", "by hand"))
    assert is_conjugate == ("collapsed-mixture" in plan.rules("mean"))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::gibbs_jax.ConvergenceWarning")
def test_a_process_without_labels_matches_enumeration(monkeypatch):
    monkeypatch.setattr(mixture, "STAGES", 1)  # More rounds would hide wrong labels.
    monkeypatch.setattr(mixture, "ROUNDS", 1)
    sampler = gj.derive(summed_process("probs", COUNT), force={"mean": "collapsed-mixture"})
    draws = dict(gj.sample(0, sampler, num_samples=20_000, num_chains=1, progress=False).draws)
    mean, sd = draws["mean"][..., None, :], np.sqrt(draws["variance"])[..., None, :]
    logs = stats.norm.logpdf(Y[:, None], mean, sd) + jax.vmap(by_logs)(draws["sticks"][0])[:, None]
    z = np.argmax(logs + np.random.default_rng(0).gumbel(size=logs.shape), -1)
    assert_exact(draws | {"z": np.asarray(z)})


FAULTS = {
    "rows of a split": (split_merge, "softplus", lambda x: 0 * x),
    "swaps": (
        labels,
        "shuffle",
        lambda key, n, f, k, right=labels.shuffle: right(key, n, lambda x: f(x) / 2, k),
    ),
    "labels": (
        labels,
        "redraw",
        lambda key, z, w, *rest, right=labels.redraw: right(key, z, 0.8 * w, *rest),
    ),
}


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore::gibbs_jax.ConvergenceWarning")
@pytest.mark.parametrize("fault", FAULTS)
def test_enumeration_shows_a_fault(monkeypatch, fault):
    monkeypatch.setattr(*FAULTS[fault])
    draws = draws_of(monkeypatch, int(fault != "rows of a split"))
    with pytest.raises(AssertionError, match="expected"):
        assert_exact(draws)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_components_of_unequal_priors_keep_the_joint_distribution():
    def model(y):
        weights = sample("weights", dist.Dirichlet(np.array([0.5, 1, 2])))
        rate = sample("rate", dist.Gamma(np.array([2.0, 3, 4]), 0.5))
        sample("y", dist.Poisson(rate[sample("z", dist.Categorical(weights).expand([5]))]), obs=y)

    data, rules = {"y": np.zeros(5, int)}, [x for x in gj.rules.DEFAULT if x.id != "mode-jumps"]
    sampler = gj.derive(model, data, rules=rules, force={"z": "collapsed-mixture"})
    report = gj.check_joint(0, model, data, sampler, num_replicates=2000, num_sweeps=4)
    assert report.passed, report


def test_labels_keep_their_law_though_light_components_sit_out():
    log_weights = np.log([0.9, 0.09, 0.009, 0.001])
    table = np.array([[0.0, -1], [2, -np.inf], [4, 3], [6, 7]])
    exact = softmax(log_weights[:, None] + table, axis=0)
    rng = np.random.default_rng(0)
    before = np.stack([rng.choice(4, 40_000, p=p) for p in exact.T], axis=1)

    def move(key, z):
        rows = jnp.asarray(table)
        return labels.redraw(key, z, jnp.array(log_weights), rows[z, [0, 1]], rows.__getitem__)

    after = np.asarray(jax.jit(jax.vmap(move))(jax.random.split(jax.random.key(0), 40_000), before))
    assert_mean((after[None, :, None] == np.arange(4)[:, None]), exact)
    assert np.mean(after != before) > 0.05


def test_plan_of_a_dirichlet_process():
    plan = gj.derive(process, {"y": Y, "count": 20}).plan
    rules = {name: plan.rules(name)[-1] for name in ("z", "sticks", "alpha", "mean", "variance")}
    assert rules == {
        "z": "collapsed-mixture",
        "sticks": "conjugate-beta",
        "alpha": "slice",
        "mean": "gaussian",
        "variance": "conjugate-gamma",
    }


@pytest.mark.slow
@pytest.mark.exhaustive
def test_multivariate_components_keep_the_joint_distribution():
    def model(y):
        weights = by_products(sample("sticks", dist.Beta(1, 1).expand([2])))
        precision = sample("precision", dist.Wishart(5.0, jnp.eye(2) / 4).expand([3]))
        mean = sample("mean", dist.MultivariateNormal(jnp.zeros(2), precision_matrix=precision / 3))
        z = sample("z", dist.Categorical(weights).expand([4]))
        sample("y", dist.MultivariateNormal(mean[z], precision_matrix=precision[z]), obs=y)

    data, rules = {"y": np.zeros((4, 2))}, [x for x in gj.rules.DEFAULT if x.id != "mode-jumps"]
    sampler = gj.derive(model, data, rules=rules, force={"z": "collapsed-mixture"})
    assert sampler.plan.rules("mean") == ["collapsed-mixture"]
    report = gj.check_joint(
        0, model, data, sampler, num_replicates=2000, num_sweeps=8, num_warmup=0
    )
    assert report.passed, report


def test_a_wishart_conditional_has_its_normaliser():
    def model():
        precision = sample("precision", dist.Wishart(4.0, jnp.eye(2)))
        law = dist.MultivariateNormal(sample("mean", dist.Normal()), precision_matrix=precision)
        sample("y", law, obs=Y.reshape(3, 2))

    problem = Problem.of(gj.derive(model, textbook=True).reading)
    precision, mean = problem.sites
    law = conjugate.Wishart(problem.messages(precision))
    found, exact = [], []
    for value in (0.0, 1.5):
        found.append(law.log_marginal({mean.variable: jnp.array(value)}))
        gaps = Y.reshape(3, 2) - value
        exact.append(-3.5 * np.linalg.slogdet(np.eye(2) + gaps.T @ gaps)[1])
    np.testing.assert_allclose(np.diff(found), np.diff(exact))


def linked(kind):
    def model():
        mean = sample("mean", dist.Normal(0, 1).expand([4, 2]))
        z = sample("z", dist.Categorical(jnp.ones(4) / 4).expand([3]))
        rows = {
            "neighbour": lambda: mean[z] + mean[(z + 1) % 4],
            "centred": lambda: (mean - mean.mean(0))[z],
            "reversed": lambda: mean[::-1][z],
            "shared": lambda: mean[z] + mean[0],
        }.get(kind, lambda: (2 * mean)[z])()
        if kind == "smooth":
            factor("smooth", -jnp.sum(jnp.diff(mean, axis=0) ** 2))
        with handlers.mask(mask=np.array([True, False, True])):
            sample("y", dist.Normal(rows.sum(-1), 1), obs=np.zeros(3))

    return model


@pytest.mark.parametrize("kind", ["apart", "neighbour", "centred", "reversed", "shared", "smooth"])
def test_components_are_separate_only_if_no_term_joins_them(kind):
    problem = Problem.of(gj.derive(linked(kind), textbook=True).reading)
    mean, z = problem.sites
    assert Mixture.find(z, 4, problem).are_separate([mean]) == (kind == "apart")


@pytest.mark.slow
def test_equal_weights_that_are_one_broadcast_number():
    def model():
        z = sample("z", dist.Categorical(jnp.full(10, 0.1, float)).expand([2]))
        sample("y", dist.Normal(sample("mu", dist.Normal(0, 2).expand([10]))[z], 1), obs=np.ones(2))

    together, apart = (stats.multivariate_normal.pdf([1, 1], cov=[[5, c], [c, 5]]) for c in (4, 0))
    z = gj.sample(0, model, progress=False).draws["z"]
    assert_mean(z[..., 0] == z[..., 1], together / (together + 9 * apart))
