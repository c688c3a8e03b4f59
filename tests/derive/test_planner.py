"""Passing, forcing and forbidding rules, and writing new ones outside the package."""

import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from monte_carlo import assert_mean, assert_moments
from numpyro import factor, sample
from scipy import special, stats

import gibbs_jax as gj
from gibbs_jax.rules import DEFAULT, Block, Conjugate, Example, Offer, Rule, Update

Y = np.array([1.2, 1.4, -0.5, 0.3, 0.9, 2.3, 1.0, 0.1, 1.3, 1.9])


def normal(y):
    mu, tau = sample("mu", dist.Normal(0, 1)), sample("tau", dist.Gamma(2, 1))
    sample("y", dist.Normal(mu, tau**-0.5), obs=y)
    sample("next", dist.Normal(mu, 1))


def plan_of(**options):
    return gj.derive(normal, {"y": Y}, **options).plan


def test_every_block_names_a_default_rule_and_ids_are_distinct():
    ids = [rule.id for rule in DEFAULT]
    assert len(set(ids)) == len(ids) and all(rule.examples for rule in DEFAULT)
    assert [block.rule for block in plan_of()] == ["gaussian", "conjugate-gamma", "forward"]


@pytest.mark.parametrize("rule", ["slice", "hamiltonian", "nuts", "coordinate-slice"])
def test_a_forced_rule_serves_its_site_and_no_other(rule):
    plan = plan_of(force={"tau": rule})
    assert (plan.rules("tau")[-1], plan.rules("mu")[-1]) == (rule, "gaussian")
    assert "conjugate-gamma" in plan.declined("tau")


def test_a_forbidden_rule_gives_way_to_the_next():
    plan = plan_of(forbid={"tau": ["conjugate-gamma", "slice"], "next": "forward"})
    assert plan.rules("tau")[-1] in ("hamiltonian", "fitted-proposal")
    assert plan.rules("next")[-1] != "forward"


def test_the_plan_says_why_each_earlier_rule_declined():
    plan = plan_of()
    used = plan.rules("tau")[-1]
    earlier = [rule.id for rule in DEFAULT[: [rule.id for rule in DEFAULT].index(used)]]
    reasons = pickle.loads(pickle.dumps(plan)).declined("tau")
    assert {"gaussian", "conjugate-beta", "fitted-proposal"} <= reasons.keys() & set(earlier)
    assert used not in reasons and all(reasons.values())


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"force": {"tau": "gaussian"}}, gj.ModelError, r"(?s)'tau'.*gaussian: .*not quadratic"),
        ({"force": {"mu": "centring"}}, gj.ModelError, "'mu': the rule 'centring' was forced"),
        ({"force": {"tau": "slices"}}, ValueError, "no rule's id. Choose among: forward"),
        ({"forbid": {"sigma": "slice"}}, ValueError, "no site 'sigma'"),
        ({"force": "slice"}, TypeError, "maps sites to rule ids"),
        ({"rules": []}, gj.ModelError, "'mu'.*no rule"),
        ({"rules": ["slice"]}, TypeError, "Rule objects"),
        ({"rules": [Rule("slice", lambda *_: []), *DEFAULT]}, ValueError, "Two different rules"),
    ],
)
def test_impossible_choices_are_refused(options, error, words):
    with pytest.raises(error, match=words):
        plan_of(**options)


def variances(y):
    variance = sample("variance", dist.Gamma(sample("shape", dist.Uniform(2, 4)), 2).expand([2]))
    sample("y", dist.Normal(0, jnp.sqrt(variance)).expand([5, 2]), obs=y)


def gig(error=0.0, **more):
    def draw(key, of_log, of_x, of_inverse):
        p = of_log + 1 + error
        return jnp.exp(
            gj.random.log_generalized_inverse_gaussian(key, p, -2 * of_x, -2 * of_inverse)
        )

    examples = [Example(variances, {"y": np.zeros((5, 2))}, "variance")]
    statistics = jnp.log, lambda x: x, lambda x: 1 / x
    return Conjugate("gig", (0, np.inf), statistics, draw, examples=examples, **more)


def test_a_new_family_is_used_only_where_its_statistics_are():
    rules = [gig(), *DEFAULT]
    sampler = gj.derive(variances, {"y": Y.reshape(5, 2)}, rules=rules)
    assert sampler.plan.rules("variance") == ["gig"]
    assert "gig" in plan_of(rules=rules).declined("tau")

    shape, squares = np.linspace(2, 4, 401)[:, None], np.sum(Y.reshape(5, 2) ** 2, axis=0)
    p, b = shape - 2.5, 2 * np.sqrt(squares)
    log = shape * np.log(2) - special.gammaln(shape) + p / 2 * np.log(squares / 4)
    weights = special.softmax(np.sum(log + np.log(special.kv(p, b)), axis=1))
    law = stats.geninvgauss(p, b, scale=np.sqrt(squares / 4))
    mean, square = weights @ law.mean(), weights @ (law.var() + law.mean() ** 2)
    draws = gj.sample(0, sampler, num_samples=5000, progress=False).draws
    assert_moments(draws["variance"], mean, np.sqrt(square - mean**2))


@pytest.mark.slow
def test_the_checks_cover_a_new_family():
    settings = {"num_replicates": 3000, "num_sweeps": 3, "num_warmup": 5}
    assert gj.check_rule(0, gig(), **settings).passed
    assert gj.check_rule(0, gig(error=0.5), **settings).verdict == "failed"


def test_a_new_family_with_its_normaliser_can_be_integrated_out():
    def model():
        rate = sample("rate", dist.Exponential(sample("mean", dist.Uniform(0.5, 2))).expand([3]))
        factor("none seen", -rate.sum())

    rule = Conjugate(
        "exponential",
        (0, np.inf),
        [lambda x: x],
        lambda key, c: gj.random.exponential(key, c.shape) / -c,
        lambda c: -jnp.log(-c),
    )
    rules = [*(r for r in DEFAULT if r.id != "conjugate-gamma"), rule]
    sampler = gj.derive(model, rules=rules, force={"rate": ["integrate-out", "exponential"]})
    grid = np.linspace(0.5, 2, 1501)
    weights = (grid / (grid + 1)) ** 3
    draws = gj.sample(0, sampler, num_samples=4000, progress=False).draws
    assert_mean(draws["mean"], np.average(grid, weights=weights))
    assert_mean(draws["rate"], np.average(1 / (grid + 1), weights=weights))


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("end", [np.pi, 3.1])
def test_a_new_familys_support_is_compared_at_the_sites_precision(x64, end):
    def model():
        factor("pull", jnp.cos(sample("angle", dist.Uniform(-end, end))))

    def draw(key, c):
        return dist.VonMises(0, c).sample(key)

    rule = Conjugate("circular", (-np.pi, np.pi), [jnp.cos], draw)
    with jax.enable_x64(x64):
        plan = gj.derive(model, rules=[rule, gj.rules.slices.RULE]).plan
    assert plan.rules("angle") == ["circular" if end == np.pi else "slice"]


class RandomWalk(Update):
    reads_density = True

    def __init__(self, site, terms):
        self.site, self.terms = site, terms
        self.blocks = [Block((site.name,), "random walk", "it is real and has no bounds")]

    def __call__(self, key, env, memory, tune):
        first, second = gj.random.split(key)
        old = env[self.site.variable]
        new = old + gj.random.normal(first, old.shape)
        density = partial(gj.rules.log_density, self.terms)
        gain = density(env | self.site.entries(new)) - density(env)
        env.update(self.site.entries(jnp.where(gain > -gj.random.exponential(second), new, old)))
        return memory


def test_a_new_kernel_runs_on_a_rewritten_problem():
    def offers(problem, planner):
        for site in problem.open:
            if site.kind == "real" and not site.bounds:
                yield Offer([site], partial(RandomWalk, site, problem.terms))

    rules = [*DEFAULT, Rule("random-walk", offers)]
    force = {"tau": "integrate-out", "mu": "random-walk"}
    sampler = gj.derive(normal, {"y": Y}, rules=rules, force=force)
    mu = np.linspace(-3, 4, 2001)
    rate = 1 + np.sum((Y - mu[:, None]) ** 2, axis=1) / 2
    weights = special.softmax(-(mu**2) / 2 - 7 * np.log(rate))
    draws = gj.sample(0, sampler, num_samples=10_000, progress=False).draws
    assert_moments(draws["mu"], weights @ mu, np.sqrt(weights @ mu**2 - (weights @ mu) ** 2))
    assert_mean(draws["tau"] * draws["mu"], weights @ (mu * 7 / rate))
