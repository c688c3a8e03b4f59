"""The rules for wide regressions, local shrinkage, and spike-and-slab indicators."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from monte_carlo import assert_mean, assert_moments
from numpyro import deterministic, factor, sample
from scipy.special import betaln, log_expit, log_ndtr, softmax

import gibbs_jax as gj
from gibbs_jax.engine import graph
from gibbs_jax.engine.folding import fold
from gibbs_jax.problem.density import trial_point
from gibbs_jax.rules import costs, regression
from gibbs_jax.rules.likelihoods import as_square
from gibbs_jax.steps import collapsed, indicators

pytestmark = pytest.mark.x64


def design(rows, columns):
    rng = np.random.default_rng(rows)
    X = rng.normal(size=(rows, columns)) + 0.6 * rng.normal(size=(rows, 1))
    return {"X": X, "y": 0.5 + X[:, 0] - 0.6 * X[:, 1] + 0.7 * rng.normal(size=rows)}


def respond(mean, y):
    intercept = sample("intercept", dist.Normal(0, 2))
    sig2 = sample("sig2", dist.InverseGamma(3, 2))
    sample("y", dist.Normal(intercept + mean, jnp.sqrt(sig2)), obs=y)


def horseshoe(spelling="centred"):
    def model(X, y):
        tau = sample("tau", dist.HalfCauchy(0.5))
        lam = sample("lam", dist.HalfCauchy(1).expand([X.shape[1]]))
        sd = {
            "regularised": lambda: tau * lam / jnp.sqrt(1 + (tau * lam / 2) ** 2),
            "reversed": lambda: tau * lam[::-1],
            "normalised": lambda: tau * lam / lam.sum(),
        }.get(spelling, lambda: tau * lam)()
        if spelling == "non-centred":
            beta = sample("beta", dist.Normal(0, 1).expand(lam.shape)) * lam * tau
        elif spelling == "truncated":
            beta = sample("beta", dist.TruncatedNormal(0, sd, low=0))
        else:
            beta = sample("beta", dist.Normal(0, sd))
        if spelling == "penalised":
            factor("penalty", -jnp.sum(jnp.diff(beta) ** 2))
        if spelling == "in the mean":
            return respond(X @ beta + lam.sum(), y)
        return respond(jnp.tanh(X @ beta) if spelling == "curved" else X @ beta, y)

    return model


def ridge(X, y):
    tau = sample("tau", dist.HalfNormal(0.5))
    respond(X @ sample("beta", dist.Normal(0.1, tau).expand([X.shape[1]])), y)


def spike_and_slab(spelling, slab=1.5, spike=0.1):
    def model(X, y):
        rate = sample("rate", dist.Beta(2, 3))
        gamma = sample("gamma", dist.Bernoulli(rate).expand([X.shape[1]]))
        sd = {
            "where": lambda: jnp.where(gamma, slab, spike),
            "index": lambda: jnp.array([spike, slab])[gamma],
        }.get(spelling, lambda: jnp.full(gamma.shape, slab))()
        beta = sample("beta", dist.Normal(0, sd))
        if spelling == "shifted":
            return respond(X @ (gamma * jnp.roll(gamma, 1) * beta), y)
        if spelling == "summed":
            return respond(jnp.sum(X * gamma * beta, axis=-1), y)
        if spelling == "scaled afterwards":
            return respond(sample("scale", dist.HalfNormal(1)) * (X @ (gamma * beta)), y)
        effect = deterministic("effect", beta if spelling in ("where", "index") else gamma * beta)
        return respond((X * gamma) @ beta if spelling == "columns" else X @ effect, y)

    return model


def collapsing(model, data, **options):
    plan = gj.derive(model, data, **options).plan
    return {b.method.removeprefix("collapsed "): b.sites for b in plan if "collapsed" in b.method}


@pytest.mark.parametrize("spelling", ["centred", "non-centred", "regularised"])
def test_plan_of_a_wide_horseshoe(spelling):
    plan = gj.derive(horseshoe(spelling), design(6, 20)).plan
    assert [(block.rule, block.sites) for block in plan] == [
        ("collapsed-regression", ("lam", "beta")),
        ("overrelaxed-slice", ("tau", "sig2")),
        ("collapsed-regression", ("beta", "intercept")),
    ]


def test_plan_of_a_tall_horseshoe():
    plan = gj.derive(horseshoe(), design(40, 4)).plan
    assert plan.rules("tau") == ["collapsed-regression", "overrelaxed-slice"]
    assert plan.rules("sig2") == ["conjugate-gamma"]


def test_a_ridge_is_collapsed_only_when_wide():
    assert list(collapsing(ridge, design(6, 20))) == ["regression, diagonalised once"]
    assert not collapsing(ridge, design(30, 20))


@pytest.mark.parametrize(
    "spelling", ["product", "columns", "where", "index", "summed", "scaled afterwards"]
)
def test_plan_of_spike_and_slab(spelling):
    plan = gj.derive(spike_and_slab(spelling), design(12, 4)).plan
    assert plan.rules("gamma")[-1:] == ["collapsed-regression"]
    assert plan.rules("rate")[-1:] == ["conjugate-beta"]


@pytest.mark.parametrize(
    "mean",
    [
        lambda X, s, g, b: (X * g * b).sum(1) * s,
        lambda X, s, g, b: s * ((g * (b * X)) @ g),
        lambda X, s, g, b: (X * g[:, None] * b).sum(1) + (X * b).sum(0),
        lambda X, s, g, b: g * (X @ b),
    ],
)
def test_a_plain_design_gives_the_same_mean(mean):
    X, g, b = np.split(np.random.default_rng(0).normal(size=(6, 4)), [4, 5])
    env = {graph.variable(x): x for x in (np.array(0.7), g[0], b[0])}
    node = graph.trace(lambda *values: mean(X, *values), *env)
    plain = graph.replace(node, {}, regression._with_plain_design)
    np.testing.assert_allclose(fold(plain, env), mean(X, *env.values()), atol=1e-12)


@pytest.mark.parametrize("spelling", ["truncated", "penalised", "curved"])
def test_coefficients_that_are_not_gaussian_are_left_alone(spelling):
    assert not collapsing(horseshoe(spelling), design(6, 20))


@pytest.mark.parametrize(
    "model",
    [*map(horseshoe, ["reversed", "normalised", "in the mean"]), spike_and_slab("shifted")],
)
def test_sites_that_reach_beyond_their_own_coefficient_are_not_paired(model):
    assert list(collapsing(model, design(6, 20))) == ["regression, 6 by 6"]


def test_textbook_and_hand_written_steps_are_respected():
    model, data = horseshoe(), design(6, 20)
    assert not collapsing(model, data, textbook=True)
    assert not collapsing(model, data, steps={"beta": lambda key, state: state})
    plan = gj.derive(model, data, steps={"tau": lambda key, state: state}).plan
    assert plan.rules("tau") == ["hand-written"] and "collapsed-regression" in plan.rules("sig2")


def test_indicators_start_at_their_spikes_unless_a_start_is_given():
    model, data, key = spike_and_slab("where"), design(6, 20), jax.random.key(0)
    assert not gj.derive(model, data).init(key)["gamma"].any()
    assert gj.derive(model, data, init={"gamma": np.ones(20, int)}).init(key)["gamma"].all()


def test_indicators_are_planned_for_a_traced_design():
    data, plans = design(6, 20), []
    sampler = gj.derive(learnt_slab("product"), data)

    def sweep(X, key):
        own = sampler.with_data({"X": X})
        plans.append(own.plan)
        return own.sweep(key, own.init(key))

    jax.eval_shape(sweep, data["X"], jax.random.key(0))
    assert plans[0].methods("gamma") == ["collapsed indicators", "joint flips"]


@pytest.mark.parametrize("kernel", ["slice", "hamiltonian"])
def test_any_kernel_moves_the_scales_of_a_collapsed_regression(kernel):
    model, data = horseshoe("non-centred"), design(3, 4)
    sampler = gj.derive(model, data, force={"tau": ["collapsed-regression", kernel]})
    assert sampler.plan.rules("tau") == ["collapsed-regression", kernel]


def joint_test(model, data):
    rules = [rule for rule in gj.rules.DEFAULT if rule.id != "mode-jumps"]  # It is tested apart.
    sampler = gj.derive(model, data, rules=rules)
    return gj.check_joint(0, model, data, sampler, num_replicates=3000, num_sweeps=3, num_warmup=0)


@pytest.fixture
def split_often(monkeypatch):
    """Splits every coefficient whose load is above 1, which otherwise takes a vague prior."""
    monkeypatch.setattr("gibbs_jax.rules.collapsed.USUAL_LOAD", 0.0)


@pytest.mark.usefixtures("split_often")
@pytest.mark.parametrize(
    ("model", "data"),
    [
        (horseshoe("non-centred"), design(3, 4)),
        (horseshoe("regularised"), design(10, 3)),
    ],
    ids=["wide horseshoe", "tall horseshoe"],
)
def test_joint_distribution(model, data):
    report = joint_test(model, data)
    assert report.passed, report


@pytest.mark.slow
def test_joint_distribution_shows_a_missing_determinant(monkeypatch):
    monkeypatch.setattr(collapsed.Dense, "half_log_determinant", lambda self: 0.0)
    assert joint_test(horseshoe(), design(3, 4)).verdict == "failed"


def exact_regression(X, y, variances, sig2):
    """Log evidence, and the coefficients' means and variances, for stacks of priors and noises."""
    X = np.column_stack([X, np.ones(len(X))])
    variances = np.column_stack([variances, np.full(len(variances), 4.0)])
    values, vectors = np.linalg.eigh((X * variances[:, None]) @ X.T)
    total = values[:, None] + sig2[:, None]
    rotated, gain = (y @ vectors)[:, None], variances[..., None] * (X.T @ vectors)
    evidence = -np.sum(np.log(total) + rotated**2 / total, axis=-1) / 2
    return evidence, (rotated / total) @ gain.mT, variances[:, None] - (1 / total) @ gain.mT**2


SIG2 = np.geomspace(0.02, 50, 120)
SIG2_PRIOR = -3 * np.log(SIG2) - 2 / SIG2  # On the log scale, as the grid is.


def assert_mixture(draws, weights, means, variances=0.0):
    mean = np.tensordot(weights, means, weights.ndim)
    square = np.tensordot(weights, means**2 + variances, weights.ndim)
    assert_moments(draws, mean, np.sqrt(square - mean**2))


@pytest.mark.x64(False)
def test_a_vague_slab_matches_enumeration():
    data, models = design(12, 4), np.array(list(itertools.product([0, 1], repeat=4)))
    evidence, means, variances = exact_regression(**data, variances=(30.0 * models) ** 2, sig2=SIG2)
    size = models.sum(axis=1, keepdims=True)
    weights = softmax(evidence + betaln(2 + size, 3 + 4 - size) + SIG2_PRIOR)
    model = spike_and_slab("product", slab=30.0)
    draws = gj.sample(0, model, data, num_samples=40_000, num_chains=1, progress=False).draws
    assert_mean(draws["gamma"], weights.sum(axis=1) @ models)
    assert_mean(draws["gamma"].sum(axis=-1) ** 2, np.sum(weights * size**2))
    assert_mixture(draws["effect"], weights, means[..., :-1], variances[..., :-1])
    assert_mixture(np.log(draws["sig2"]), weights.sum(axis=0), np.log(SIG2))


def learnt_slab(spelling):
    def model(X, y):
        rate, slab = sample("rate", dist.Beta(2, 6)), sample("slab", dist.InverseGamma(3, 2))
        gamma, sd = sample("gamma", dist.Bernoulli(rate).expand([X.shape[1]])), jnp.sqrt(slab)
        if spelling == "standard":
            effect = sd * gamma * sample("beta", dist.Normal().expand(gamma.shape))
        elif spelling == "product":
            effect = gamma * sample("beta", dist.Normal(0, sd).expand(gamma.shape))
        else:
            spike = {"fixed spike": 0.05, "tied spike": 0.1 * sd}[spelling]
            effect = sample("beta", dist.Normal(0, jnp.where(gamma, sd, spike)))
        respond(X @ deterministic("effect", effect), y)

    return model


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spelling", "dtype"),
    [
        ("product", np.float64),
        pytest.param("standard", np.float32, marks=pytest.mark.exhaustive),
        pytest.param("fixed spike", np.float64, marks=pytest.mark.exhaustive),
        pytest.param("tied spike", np.float64, marks=pytest.mark.exhaustive),
    ],
)
def test_a_learnt_slab_and_rare_visits_match_enumeration(monkeypatch, spelling, dtype):
    monkeypatch.setattr(indicators, "CHUNK", 2)
    data, slab = design(12, 7), np.geomspace(0.05, 60, 40)
    data["X"] += 1  # So the intercept takes up a part of each effect.
    models = np.repeat(list(itertools.product([0, 1], repeat=7)), len(slab), axis=0)
    slab, size = np.tile(slab, 2**7)[:, None], models.sum(axis=1, keepdims=True)
    spike = {"fixed spike": 0.05**2, "tied spike": 0.01 * slab}.get(spelling, 0)
    evidence, means, variances = exact_regression(
        **data, variances=np.where(models, slab, spike), sig2=SIG2
    )
    prior = betaln(2 + size, 6 + 7 - size) - 3 * np.log(slab) - 2 / slab + SIG2_PRIOR
    weights = softmax(evidence + prior)
    options = {"num_samples": 30_000, "num_chains": 1, "dtype": dtype, "progress": False}
    draws = gj.sample(0, learnt_slab(spelling), data, **options).draws
    assert_mean(draws["gamma"], weights.sum(axis=1) @ models)
    effects = np.concatenate([draws["effect"], draws["intercept"][..., None]], axis=-1)
    assert_mixture(effects, weights, means, variances)
    assert_mixture(np.log(draws["slab"]), weights.sum(axis=1), np.log(slab[:, 0]))
    assert_mixture(np.log(draws["sig2"]), weights.sum(axis=0), np.log(SIG2))
    assert_mean(draws["rate"], np.sum(weights * (2 + size) / 15))


@pytest.mark.parametrize("spelling", ["product", "standard", "fixed spike", "tied spike"])
def test_only_a_spike_that_follows_the_slab_needs_the_whole_design_factorised(spelling):
    found = collapsing(learnt_slab(spelling), design(6, 20))
    assert ("regression, 6 by 6" in found) == (spelling == "tied spike")


@pytest.mark.parametrize("link", ["logit", pytest.param("probit", marks=pytest.mark.exhaustive)])
@pytest.mark.slow
def test_selection_for_binary_rows_matches_quadrature(link):
    data = design(25, 2)
    X, y = data["X"] + 0.5, (data["y"] > 0.5).astype(int)

    def model():
        gamma = sample("gamma", dist.Bernoulli(0.4).expand([2]))
        effect = deterministic("effect", gamma * sample("beta", dist.Normal(0, 1.5).expand([2])))
        a = sample("intercept", dist.Normal()) + X @ effect
        law = (
            dist.Bernoulli(logits=a)
            if link == "logit"
            else dist.Bernoulli(jax.scipy.special.ndtr(a))
        )
        sample("y", law, obs=y)

    line = np.linspace(-7, 7, 57)
    slab = np.log(0.4 * softmax(-(line**2) / 4.5))
    values, prior = np.r_[0, line], np.r_[np.log(0.6), slab]
    first, second, third = np.indices((58, 58, 57)).reshape(3, -1)
    points = np.stack([values[first], values[second], line[third]], axis=1)
    signed = (points[:, :2] @ X.T + points[:, 2:]) * (2 * y - 1)
    rows = (log_expit if link == "logit" else log_ndtr)(signed).sum(axis=1)
    weights = softmax(rows + prior[first] + prior[second] - line[third] ** 2 / 2)
    fit = gj.sample(0, model, num_samples=20_000, num_chains=1, progress=False)
    assert "collapsed-regression" in fit.sampler.plan.rules("gamma")
    assert_mean(fit.draws["gamma"], weights @ (np.stack([first, second], axis=1) > 0))
    draws = np.concatenate([fit.draws["effect"], fit.draws["intercept"][..., None]], axis=-1)
    assert_mixture(draws, weights, points)


FACTORS = {
    "log_prob": lambda r, sd: dist.Normal(0, sd).log_prob(r).sum(),
    "by rows": lambda r, sd: -0.5 * (r / sd) ** 2,
    "summed first": lambda r, sd: -jnp.sum(r**2) / (2 * sd**2),
    "convex": lambda r, sd: 1e-6 * jnp.sum(r**2) / sd**2,
}


@pytest.mark.parametrize("spelling", FACTORS)
def test_a_normal_likelihood_is_seen_in_a_factor(spelling):
    def model(X, y):
        beta = sample("beta", dist.Normal(0, 1).expand([20]))
        factor("y", FACTORS[spelling](y - X @ beta, sample("sd", dist.HalfNormal(1))))

    read = gj.derive(model, design(6, 20), textbook=True).reading
    pairs = [(term, as_square(term)) for term in read.terms if as_square(term) is not term]
    assert len(pairs) == (spelling != "convex")
    point = trial_point(read.sites)
    for old, new in pairs:
        np.testing.assert_allclose(fold(new.log, point).sum(), fold(old.log, point).sum())
        assert collapsing(model, design(6, 20))


@pytest.mark.parametrize("kind", ["three that cancel", "two that swap", "far from zero"])
@pytest.mark.slow
def test_collinear_predictors_match_enumeration(kind):
    rng = np.random.default_rng(0)
    X, models = rng.normal(size=(300, 4)), np.array(list(itertools.product([0, 1], repeat=4)))
    if kind == "three that cancel":
        X[:, 2] = X[:, 0] + X[:, 1] + 0.03 * X[:, 2]
        signal = 11 * (X[:, 2] - X[:, 0] - X[:, 1])
    elif kind == "two that swap":
        X[:, 1] = X[:, 0] + 0.01 * X[:, 1]
        signal = 2.5 * (X[:, 0] + X[:, 1])
    else:
        X[:, 0] = 1 + 0.05 * X[:, 0]
        signal = 4 * (X[:, 0] - 1) + 1
    data = {"X": X, "y": signal + rng.normal(size=300)}
    evidence, means, variances = exact_regression(**data, variances=(30.0 * models) ** 2, sig2=SIG2)
    size = models.sum(axis=1, keepdims=True)
    weights = softmax(evidence + betaln(2 + size, 3 + 4 - size) + SIG2_PRIOR)
    model = spike_and_slab("product", slab=30.0)
    draws = gj.sample(0, model, data, num_samples=20_000, num_chains=1, progress=False).draws
    assert_mean(draws["gamma"].sum(axis=-1) ** 2, np.sum(weights * size**2))
    assert_mixture(draws["effect"][..., :1], weights, means[..., :1], variances[..., :1])
    assert gj.diagnostics.ess_bulk(draws["effect"][..., 0]) > 500


@pytest.mark.usefixtures("split_often")
@pytest.mark.x64(False)
@pytest.mark.slow
def test_wide_ridge_matches_quadrature():
    data, tau = design(10, 20), np.geomspace(1e-5, 4, 300)
    evidence, means, variances = exact_regression(
        data["X"], data["y"] - 0.1 * data["X"].sum(axis=1), np.outer(tau**2, np.ones(20)), SIG2
    )
    weights = softmax(evidence + (np.log(tau) - 2 * tau**2)[:, None] + SIG2_PRIOR)
    draws = gj.sample(0, ridge, data, num_samples=20_000, num_chains=1, progress=False).draws
    assert_mixture(draws["beta"] - 0.1, weights, means[..., :-1], variances[..., :-1])
    assert_mixture(draws["tau"], weights.sum(axis=1), tau)
    assert_mixture(np.log(draws["sig2"]), weights.sum(axis=0), np.log(SIG2))


@pytest.mark.x64(False)
@pytest.mark.slow
def test_wide_horseshoe_beside_a_nearly_flat_prior_matches_quadrature():
    """The intercept's variance of 1e20 would swallow the noise in the covariance of the rows."""
    X, y = np.array([[1.0, -0.5], [-1.0, 0.2]]), np.array([1003.0, 998.0])

    def model():
        tau = sample("tau", dist.HalfCauchy(0.5))
        beta = sample("beta", dist.Normal(0, tau * sample("lam", dist.HalfCauchy(np.ones(2)))))
        level = sample("level", dist.Normal(0, 1e10)) + X @ beta
        sample("y", dist.Normal(deterministic("fitted", level), 1), obs=y)

    logs = np.stack(np.meshgrid(*[np.linspace(-13, 13, 66)] * 3), axis=-1).reshape(-1, 3)
    prior = -np.log(np.cosh(logs - np.log([0.5, 1, 1]))).sum(axis=1)
    signal = np.exp(2 * (logs[:, :1] + logs[:, 1:])) @ (X[0] - X[1]) ** 2
    weights = softmax(prior - (np.log(2 + signal) + 25 / (2 + signal)) / 2)
    draws = gj.sample(0, model, num_samples=20_000, num_chains=1, progress=False).draws
    sampled = np.log(np.concatenate([draws["tau"][..., None], draws["lam"]], axis=-1))
    assert_mixture(sampled, weights, logs)
    share = signal / (2 + signal)
    assert_mixture(-np.diff(draws["fitted"])[..., 0], weights, 5 * share, 2 * share)
    assert_moments(draws["fitted"].mean(axis=-1), 1000.5, np.sqrt(0.5))


@pytest.mark.x64(False)
@pytest.mark.slow
def test_coefficients_that_fit_every_row_exactly_still_mix():
    """With no noise, the posterior is the prior confined to the solutions of X beta = y."""
    data = design(4, 17)

    def model(X, y):
        beta = sample("beta", dist.Normal(0, 1).expand([17]))
        sample("y", dist.Normal(X @ beta, 1e-9 * sample("sd", dist.Uniform(1, 2))), obs=y)

    inverse = np.linalg.pinv(data["X"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(costs, "BORDER", -1)  # The diagonalised form is never troubled.
        fit = gj.sample(0, model, data, num_samples=4000, num_chains=1, progress=False)
    assert fit.sampler.plan.methods("beta") == ["collapsed regression, 4 by 4"]
    sd = np.sqrt(1 - np.diag(inverse @ data["X"]))
    assert_moments(fit.draws["beta"], inverse @ data["y"], sd)
