"""Modes are found and weighed in plans of every kind, or else the run warns."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from monte_carlo import assert_mean, assert_moments
from numpyro import sample
from scipy import special, stats

import gibbs_jax as gj
from gibbs_jax.rules import costs, jumps
from gibbs_jax.steps import fitted

NOISE = np.random.default_rng(0).normal(size=400)
GROUP = np.arange(400) % 50


def quietly(model, data=None, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("error", gj.ConvergenceWarning)
        if options:
            return gj.sample(0, gj.derive(model, data, **options), progress=False)
        return gj.sample(0, model, data, progress=False)


def moments(values, log_weights):
    weights = special.softmax(log_weights)
    mean = weights @ values
    return mean, np.sqrt(weights @ (values - mean) ** 2)


def normal(y):
    mu, variance = sample("mu", dist.Normal(0, 1)), sample("variance", dist.InverseGamma(1, 1))
    sample("y", dist.Normal(mu, variance**0.5), obs=y)


def law_of_mu(y):
    mu = np.linspace(-10, 30, 8001)
    return moments(
        mu, -(mu**2) / 2 - (1 + len(y) / 2) * np.log1p(((y - mu[:, None]) ** 2).sum(1) / 2)
    )


# With these shifts the prior's mode holds nothing, a good part, and everything.
ONE, BOTH, OTHER = (
    shift + (NOISE[:50] - NOISE[:50].mean()) / NOISE[:50].std() for shift in (1, 16.75, 25)
)


def test_a_conjugate_plan_jumps_only_if_several_modes_hold_mass():
    rules = [gj.derive(normal, {"y": y}).plan.rules("variance") for y in (ONE, BOTH, OTHER)]
    assert ["mode-jumps" in each for each in rules] == [False, True, False]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"force": {"mu": "tempering"}}], ids=str)
def test_prior_and_data_share_the_mass(options):
    mean, sd = law_of_mu(BOTH)
    assert sd > 4
    assert_moments(quietly(normal, {"y": BOTH}, **options).draws["mu"], mean, sd)


@pytest.mark.slow
def test_chains_leave_a_given_start_in_a_mode_that_holds_nothing():
    fit = quietly(normal, {"y": OTHER}, init={"mu": 25.0, "variance": 1.0})
    assert_moments(fit.draws["mu"], *law_of_mu(OTHER))


@pytest.mark.slow
def test_a_batch_starts_in_the_heavy_mode_and_flags_a_member_with_two():
    with pytest.warns(gj.ConvergenceWarning):
        batch = gj.sample_batch(
            0, normal, over={"y": np.stack([ONE, BOTH, OTHER])}, draws=True, progress=False
        )
    assert batch.converged.tolist() == [True, False, True]
    assert batch.stats["variance: unserved modes"].any(axis=1).tolist() == [False, True, False]
    assert_moments(batch.draws["mu"][2], *law_of_mu(OTHER))


def root_beside_effects(family):
    def model(y):
        root = sample("root", dist.Normal(0.5, 2))
        effects = sample("sd", dist.HalfNormal(1)) * sample("a", dist.Normal().expand([50]))
        sample("y", family(root**2 + effects[GROUP]), obs=y)

    return model


@pytest.mark.slow
@pytest.mark.parametrize(
    "family", [dist.Normal, lambda x: dist.Poisson(jnp.exp(x))], ids=["integrated", "carried"]
)
@pytest.mark.long
def test_a_root_beside_group_effects(family):
    """The likelihood is even, so given its size the root's sign has the odds of the prior."""
    y = np.random.default_rng(1).poisson(np.exp(1.5 + 0.2 * NOISE[GROUP]))
    root = quietly(root_beside_effects(family), {"y": y * 1.0}).draws["root"]
    assert_mean((root > 0) - special.expit(np.abs(root) / 4), 0)
    assert np.all(np.mean(np.diff(root > 0), axis=1) > 0.2)


@pytest.mark.slow
def test_a_traced_run_jumps_where_the_likelihood_is_not_concave():
    sampler = gj.derive(root_beside_effects(dist.Normal), {"y": NOISE})

    @jax.jit
    def roots(y):
        own = sampler.with_data({"y": y})
        return gj.run(0, own.sweep, own.init, 1000, num_warmup=200, warmup=own.warmup)[0]["root"]

    root = np.asarray(roots(4 + NOISE + NOISE[GROUP] / 2))
    assert_mean((root > 0) - special.expit(np.abs(root) / 4), 0)
    assert np.all(np.mean(np.diff(root > 0), axis=1) > 0.2)


@pytest.mark.slow
def test_a_continuous_change_point_with_two_places():
    half = NOISE[:150] + 3 * (np.arange(150) > 80)
    y, year = np.r_[half, half[::-1] + 0.01], 1700.0 + np.arange(300)

    def model():
        when, level = (
            sample("when", dist.Uniform(1700, 1999)),
            sample("level", dist.Normal(0, 3).expand([2])),
        )
        sample("y", dist.Normal(jnp.where(year < when, level[0], level[1]), 1), obs=y)

    def log_evidence(total, count):
        return (total**2 / (count + 1 / 9) - np.log(count + 1 / 9)) / 2

    before, count = np.cumsum(y)[:-1], np.arange(1, 300)
    log_p = log_evidence(before, count) + log_evidence(y.sum() - before, 300 - count)
    mean, sd = moments(year[:-1], log_p)
    assert sd > 40
    assert_moments(np.floor(quietly(model).draws["when"]), mean, sd)


def clusters(weights):
    def model(y):
        mu = sample("mu", dist.Normal(0, 10).expand([3]))
        w = sample("w", dist.Dirichlet(np.ones(3))) if weights is None else np.array(weights)
        sample("y", dist.Normal(mu[sample("z", dist.Categorical(w).expand([60]))], 1), obs=y)

    return model


@pytest.mark.slow
def test_exchangeable_labels_keep_one_order_and_nearly_exchangeable_ones_take_all():
    y = NOISE[:60] + np.repeat([9.0, -9, 0], [22, 20, 18])
    assert np.all(np.diff(quietly(clusters(None), {"y": y}).draws["mu"]) > 0)

    # The clusters are far apart, so an order's mass is the chance of its labels.
    weights = np.array([0.36, 0.33, 0.31])
    orders = np.array([[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]])
    found = np.argsort(quietly(clusters(weights), {"y": y}).draws["mu"])
    shares = special.softmax(np.log(weights)[orders] @ [20, 18, 22])
    assert_mean((found[..., None, :] == orders).all(-1), shares)


def signs(y):
    root = sample("root", dist.Normal(0.2, 3).expand([12]))
    sample("y", dist.Normal(root**2, sample("sd", dist.HalfNormal(2))), obs=y)


@pytest.mark.slow
@pytest.mark.long
def test_thousands_of_modes_warn_and_tempering_weighs_them():
    data = {"y": 4 + NOISE[:60].reshape(5, 12)}
    with pytest.warns(gj.ConvergenceWarning, match="more modes than two searches"):
        gj.sample(0, signs, data, progress=False)
    tempered = gj.derive(signs, data, force={"root": "tempering"})
    fit = gj.sample(0, tempered, num_samples=2000, progress=False)
    root = fit.draws["root"]
    assert_mean((root > 0) - special.expit(0.4 * np.abs(root) / 9), 0)
    assert fit.stats["root, sd: descents"].min() > 20


@pytest.mark.slow
def test_too_few_replicas_warn():
    rules = [gj.rules.tempering.rule(2) if r.id == "tempering" else r for r in gj.rules.DEFAULT]
    sampler = gj.derive(normal, {"y": BOTH}, rules=rules, force={"mu": "tempering"})
    with pytest.warns(gj.ConvergenceWarning, match="came down from the prior"):
        gj.sample(0, sampler, progress=False)


@pytest.mark.slow
def test_chains_that_never_jump_warn(monkeypatch):
    right = fitted.jump
    monkeypatch.setattr(fitted, "jump", lambda key, f, x, *rest: (x, right(key, f, x, *rest)[1]))
    with pytest.warns(gj.ConvergenceWarning, match="do not move among them"):
        gj.sample(0, gj.derive(normal, {"y": BOTH}), num_chains=1, progress=False)


COUNTS = np.array([3, 7, 4, 6, 5])
HUGE = {  # Each with the law that it tends to as its size grows.
    "gamma": lambda size: dist.Poisson(sample("x", dist.Gamma(size, size / 5).expand([5]))),
    "beta": lambda size: dist.Binomial(10, sample("x", dist.Beta(size, size).expand([5]))),
    "Dirichlet": lambda size: dist.Multinomial(25, sample("x", dist.Dirichlet(size * np.ones(5)))),
    "negative binomial": lambda size: dist.NegativeBinomial2(5.0, size),
    "beta-binomial": lambda size: dist.BetaBinomial(size, size, 10),
    "Dirichlet-multinomial": lambda size: dist.DirichletMultinomial(size * np.ones(5), 25),
    "Student": lambda size: dist.StudentT(size, 5, 2),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", HUGE)
@pytest.mark.long
def test_a_huge_concentration_is_left_to_its_prior(name):
    """Around e**50 the likelihood is flat, and a difference of log gammas is off by millions."""

    def model():
        sample("y", HUGE[name](jnp.exp(sample("log_size", dist.Normal(50, 3)))), obs=COUNTS)

    draws = gj.sample(0, model, keep=["log_size"], progress=False).draws["log_size"]
    assert_moments(draws, 50, 3)
    assert_mean(draws > 56, stats.norm.sf(2))


def test_tempered_binomial_counts_are_not_taken_for_plain_ones():
    def model():
        count = sample("count", dist.Poisson(3.0).expand([2]))
        sample(
            "y", dist.Binomial(count, 0.3).expand([3, 2]), obs=np.array([[3, 1], [4, 2], [2, 0]])
        )

    assert "count-series" in gj.derive(model).plan.rules("count")
    assert "count-series" not in gj.derive(model, force={"count": "tempering"}).plan.rules("count")


@pytest.mark.parametrize("spelling", ["log-normal", "exponential", "square"])
def test_many_rows_are_searched_only_if_the_slopes_may_have_several_modes(monkeypatch, spelling):
    def model():
        z = sample("z", (dist.LogNormal if spelling == "log-normal" else dist.Normal)().expand([3]))
        slope = {"log-normal": z, "exponential": jnp.exp(z / 2), "square": z**2}[spelling]
        easiness = sample("easiness", dist.Normal(0, slope))
        logits = slope * sample("ability", dist.Normal().expand([40, 1])) + easiness
        sample("y", dist.Bernoulli(logits=logits), obs=(NOISE[:120] > 0).reshape(40, 3))

    searches = []
    monkeypatch.setattr(costs, "CARRIED", 0)
    monkeypatch.setattr(jumps.Jumps, "_search", lambda self: searches.append(self))
    assert gj.derive(model).plan
    assert bool(searches) == (spelling == "square")


@pytest.mark.parametrize("power", [1, 2])
def test_a_dispersion_alone_does_not_call_for_a_dear_search(power, monkeypatch):
    def model():
        effects = sample("a", dist.Normal(0, sample("s", dist.HalfNormal())).expand([40]))
        mean = jnp.exp(sample("mu", dist.Normal()) ** power + effects)
        law = dist.NegativeBinomial2(mean, sample("k", dist.Gamma(2, 1)))
        sample("y", law, obs=np.arange(120).reshape(3, 40) % 7)

    searches = []
    monkeypatch.setattr(costs, "CARRIED", 0)
    monkeypatch.setattr(jumps.Jumps, "_search", lambda self: searches.append(self))
    assert gj.derive(model).plan
    assert bool(searches) == (power == 2)


@pytest.mark.parametrize("place", ["location", "scale", "dispersion"])
def test_a_frequency_is_searched_for_whatever_that_costs(place, monkeypatch):
    def model():
        wave = jnp.sin(sample("w", dist.Uniform(0, 5)) * np.linspace(0, 20, 40))
        loc = wave if place == "location" else 0
        scale = sample("s", dist.HalfNormal()) * (jnp.exp(wave) if place == "scale" else 1)
        mean = jnp.exp(sample("a", dist.Normal(loc, scale).expand([40])))
        law = dist.NegativeBinomial2(mean, jnp.exp(wave) if place == "dispersion" else 2.0)
        sample("y", law, obs=np.arange(120).reshape(3, 40) % 7)

    searches = []
    monkeypatch.setattr(costs, "CARRIED", 0)
    monkeypatch.setattr(jumps.Jumps, "_search", lambda self: searches.append(self))
    assert gj.derive(model).plan
    assert searches
