"""Sums over discrete sites, against NumPyro's density at every value and against quadrature."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from monte_carlo import assert_mean, assert_moments
from numpyro import handlers, sample
from numpyro.infer.util import log_density
from scipy import special, stats

import gibbs_jax as gj
from gibbs_jax.analysis.picking import Picker
from gibbs_jax.engine import graph
from gibbs_jax.engine.folding import fold
from gibbs_jax.problem.coordinates import Coordinates
from gibbs_jax.steps import counts

pytestmark = pytest.mark.x64
RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(3, 4)), np.array([[0, 0, 0, 0], [0, 1, 0, 0], [1, 0, 1, 0]])


def coefficients():
    return sample("b", dist.Normal(0, 1).expand([3]))


def visits():
    b = coefficients()
    z = sample("z", dist.Bernoulli(logits=b[0] + X[:, 0]))
    sample("y", dist.Bernoulli(z[:, None] / (1 + jnp.exp(-b[1] - b[2] * X))), obs=Y)


def ragged_rows_and_a_known_label():
    b, place = coefficients(), np.array([2, 0, 3, 0, 0, 1, 2, 0, 0, 0, 0, 3])
    z = jnp.append(sample("z", dist.Categorical(logits=b).expand([3])), 1)
    sample(
        "y", dist.Normal(b[z[place]], jnp.exp(X.reshape(6, 2) @ b[:2] / 3).repeat(2)), obs=X.ravel()
    )


def classes_with_logits():
    b = coefficients()
    z = sample("z", dist.Categorical(logits=b).expand([3]))
    logits = (b[:, None, None] * np.cos(np.arange(36)).reshape(3, 6, 2))[z]
    sample("y", dist.Categorical(logits=logits), obs=np.c_[Y, Y[::-1, :2]])


def known_likelihoods():
    """Each value's weight is far below the smallest float."""
    b = coefficients()
    z = sample("z", dist.Bernoulli(logits=b[0] + b[1] * X[:, 0]))
    sample("y", dist.Binomial(2000, jnp.array([0.4, 0.42])[z]), obs=np.array([790, 850, 820]))


def lives(emission=lambda alive, p: dist.Bernoulli(alive * p)):
    b, marked = coefficients(), np.array([[1, 1, 1], [0, 1, 1], [1, 1, 1]], bool)
    z = sample("z", dist.Bernoulli(0.5).expand([3, 3]).mask(False))
    before = jnp.concatenate([jnp.ones((3, 1)), z[:, :-1]], 1)
    survives = jnp.where(marked, before * jax.nn.sigmoid(b[0] + b[1] * X[:, 1:]), 1.0)
    sample("life", dist.Bernoulli(survives), obs=z)
    with handlers.mask(mask=marked):
        sample("y", emission(z, jax.nn.sigmoid(b[2])), obs=Y[:, :3])


def measured_lives():
    lives(lambda alive, p: dist.Normal(alive * p, 0.5))


def species_and_places():
    b = coefficients()
    w = sample("w", dist.Bernoulli(logits=b[0]).expand([2]))
    z = sample("z", dist.Bernoulli(w[:, None] * jax.nn.sigmoid(b[1] + X[:2, :3])))
    sample("y", dist.Binomial(2, z * jax.nn.sigmoid(b[2])), obs=Y[:2, :3])


def thinned(prior=lambda b: dist.Poisson(jnp.exp(b[0] + X[:2, 0]))):
    b, place = coefficients(), np.array([0, 1, 1, 0, 1])
    z = sample("z", prior(b))
    with handlers.mask(mask=np.array([1, 1, 0, 1, 1], bool)):
        logits = b[1] + X.ravel()[:5]
        sample("y", dist.Binomial(z[place], logits=logits), obs=np.array([3, 0, 0, 5, 0]))


def overdispersed():
    thinned(lambda b: dist.NegativeBinomial2(jnp.exp(b[0] + X[:2, 0]), jnp.exp(b[2]) / 2))


def zero_inflated():
    w = sample("w", dist.Bernoulli(0.6).expand([2]))
    thinned(lambda b: dist.Poisson(w * jnp.exp(b[0] + X[:2, 0])))


def geometric_with_observers():
    b = coefficients()
    z = sample("z", dist.Geometric(logits=b[0] + 1).expand([2]))
    sample("y", dist.Binomial(z, jax.nn.sigmoid(b[1] * X[:, :2] + b[2])), obs=jnp.array(Y[:, :2]))


CASES = {
    visits: {"z": (2, (3,))},
    ragged_rows_and_a_known_label: {"z": (3, (3,))},
    classes_with_logits: {"z": (3, (3,))},
    known_likelihoods: {"z": (2, (3,))},
    lives: {"z": (2, (3, 3))},
    measured_lives: {"z": (2, (3, 3))},
    species_and_places: {"w": (2, (2,)), "z": (2, (2, 3))},
    thinned: {"z": (70, (2,))},
    overdispersed: {"z": (90, (2,))},
    geometric_with_observers: {"z": (40, (2,))},
    zero_inflated: {"w": (2, (2,)), "z": (50, (2,))},
}


def what_remains(model):
    """The problem that the planner hands on once it has summed out what it wants to."""
    seen = []

    def spy(problem, planner):
        seen.extend([problem] * bool(problem.integrated))
        return []

    rules = [rule for rule in gj.rules.DEFAULT if rule.kind != gj.rules.Kind.MOVE]
    rules.insert([rule.id for rule in rules].index("integrate-out") + 1, gj.rules.Rule("spy", spy))
    assert gj.derive(model, rules=rules).plan
    return seen[0]


@pytest.mark.parametrize("model", CASES, ids=lambda model: model.__name__)
def test_the_sum_and_its_gradient_are_those_of_every_value(model):
    if model is overdispersed:
        n = np.arange(90)
        error = dist.NegativeBinomial2(2.0, 1.1).log_prob(n) - stats.nbinom.logpmf(
            n, 1.1, 1.1 / 3.1
        )
        if np.abs(error).max() > 1e-9:
            pytest.skip("this NumPyro's negative binomial density is too rough to be the reference")
    problem, grids = what_remains(model), {}
    assert [site.name for site in problem.open] == ["b"]
    for name, (values, shape) in CASES[model].items():
        grid = itertools.product(range(values), repeat=int(np.prod(shape)))
        grids[name] = np.array(list(grid)).reshape(-1, *shape)
    rows = np.indices([len(grid) for grid in grids.values()]).reshape(len(grids), -1)
    labels = {name: grid[row] for (name, grid), row in zip(grids.items(), rows, strict=True)}
    joint = jax.jit(jax.vmap(lambda b, z: log_density(model, (), {}, z | {"b": b})[0], (None, 0)))

    def exact(b):
        logs = np.asarray(joint(b, labels))
        return special.logsumexp(logs[np.isfinite(logs)])

    ours = jax.jit(jax.value_and_grad(Coordinates(problem.open, problem.terms).density({})))
    first, second = np.array([0.3, -0.4, 0.8]), np.array([-0.6, 0.5, -0.2])
    height, gradient = ours(first)
    np.testing.assert_allclose(height - ours(second)[0], exact(first) - exact(second), atol=1e-9)
    slopes = [(exact(first + step) - exact(first - step)) / 2e-5 for step in 1e-5 * np.eye(3)]
    np.testing.assert_allclose(gradient, slopes, atol=1e-7)


@settings(max_examples=40, deadline=None)
@given(st.integers(0, 3), st.integers(1, 3), st.lists(st.integers(0, 23), min_size=6, max_size=6))
def test_a_pick_is_a_gather(kind, step, anywhere):
    def spelled(a, b):
        link = 1 / (1 + jnp.exp(-(a.T[:, None] + b[np.array([2, 0])][:, None])))
        chosen = jnp.where(Y.T[:, None] == 1, jnp.log(link), jnp.log1p(-link * Y[2, :, None, None]))
        return chosen + jnp.concatenate([X.T @ b, 0 * a[0], a[1, ::-1]]).reshape(4, 1, 3)

    grid = np.arange(24).reshape(4, 2, 3)
    at = [grid.T, grid[::step, 1], grid[1, :, ::step], np.reshape(anywhere, (2, 3))][kind]
    env = {graph.variable(x): x for x in (X, X[:, 0])}
    node = graph.trace(spelled, *env)
    found = np.broadcast_to(fold(Picker()(node, at), env), at.shape)
    np.testing.assert_allclose(found, fold(node, env).ravel()[at], atol=1e-13)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::gibbs_jax.ConvergenceWarning")
def test_repeated_counts_match_quadrature():
    rng = np.random.default_rng(1)
    y = rng.binomial(rng.poisson(6, 25), 0.4, (3, 25))

    def model():
        count = sample("count", dist.Poisson(sample("rate", dist.Gamma(3, 0.4))).expand([25]))
        sample("y", dist.Binomial(count, sample("p", dist.Beta(3, 3))), obs=y)

    fit = gj.sample(0, model, num_samples=3000, progress=False)
    assert fit.sampler.plan.rules("count") == ["integrate-out", "count-series"]
    rate, p = np.meshgrid(np.linspace(1, 35, 120), np.linspace(0.03, 0.85, 120))
    n = np.arange(90)
    seen = stats.binom.logpmf(y[..., None, None], n, p[:, :1]).sum(axis=0)
    joint = np.exp(seen)[:, :, None] * stats.poisson.pmf(n, rate[0, :, None])
    log = np.log(joint.sum(axis=-1)).sum(axis=0) + stats.gamma.logpdf(rate, 3, scale=2.5)
    weights = special.softmax(log + stats.beta.logpdf(p, 3, 3))
    count, square = (joint[0] @ n**k / joint[0].sum(axis=-1) for k in (1, 2))
    for draws, x, xx in [(fit.draws["p"], p, p**2), (fit.draws["count"][..., 0], count, square)]:
        mean = np.sum(weights * x)
        assert_moments(draws, mean, np.sqrt(np.sum(weights * xx) - mean**2))
    assert_mean(fit.draws["count"][..., 0] * fit.draws["p"], np.sum(weights * count * p))


SEEN = np.array([[0, 0, 0], [1, 0, 0], [3, 1, 2], [0, 9, 4], [75, 60, 66]])


def by_animals_seen(log_rate, a, log_missed, y):
    """A finite sum over the number of different animals seen, with the rest in closed form.

    Returns each number's log weight, and the mean and variance of the count given that number.
    """
    ways = [1]  # The falling factorials' product, as a sum of such, in whole numbers.
    for m in itertools.chain(*map(range, y)):
        ways = [
            (k - m) * c + b for k, (c, b) in enumerate(zip([*ways, 0], [0, *ways], strict=True))
        ]
    k, rate = np.arange(max(y), sum(y) + 1), np.exp(log_rate)
    logs = np.array([math.log(c) for c in ways[max(y) :]]) + k * log_rate + (k - k[0]) * log_missed
    logs -= sum(math.log(math.perm(max(y), m)) for m in y)
    detected, missed = rate * -np.expm1(log_missed), rate * np.exp(log_missed)
    if a is None:
        return logs - detected, k + missed, missed + 0 * k
    logs += special.gammaln(a + k) - special.gammaln(a) - (a + k) * np.log1p(detected)
    odds = missed / (1 + detected)
    return logs, k + (a + k) * odds, (a + k) * odds * (1 + odds)


def thinnings(a, means):
    """Each row of `SEEN` under each mean, of which about 5 are seen, or else nearly all."""
    mean, rows = np.repeat(means, len(SEEN)), np.tile(SEEN, (len(means), 1))
    return np.log(mean / (a or 1)), -5 / mean, rows


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("a", [None, 0.02, 3.0, 3000.0])
def test_a_sum_over_counts_and_its_slopes_hold_for_any_mean(dtype, a):
    huge = float(np.finfo(dtype).max) ** 0.45
    log_rate, log_missed, rows = thinnings(a, [0.1, 8, 700, 1500, 1e5, 1e9, huge])

    def exact(shift=0.0, stretch=0.0):
        own = a and a * np.exp(stretch)
        cases = zip(log_rate + shift, log_missed, rows.tolist(), strict=True)
        return np.array([special.logsumexp(by_animals_seen(x, own, *r)[0]) for x, *r in cases])

    def ours(log_rate, stretch):
        prior = counts.Series(log_rate, a and a * jnp.exp(stretch), list(rows.T.astype(dtype)))
        constant, series = counts.thinned(prior, log_missed.astype(dtype))
        found = constant + counts.log_total(series)
        return found.sum(), found

    with jax.enable_x64(dtype == np.float64):
        at = log_rate.astype(dtype), np.zeros(len(rows), dtype)
        slopes, found = jax.jit(jax.grad(ours, (0, 1), has_aux=True))(*at)
    rounding = 2e5 * np.finfo(dtype).eps  # The logs of factorials that cancel reach about that.
    np.testing.assert_allclose(found, exact(), atol=rounding)
    steps = [(exact(*step) - exact(*-step)) / 2e-4 for step in 1e-4 * np.eye(2)]
    np.testing.assert_allclose(slopes, steps, atol=max(rounding, 1e-5))


@pytest.mark.parametrize("a", [None, 2.0])
def test_the_largest_counts_are_summed_as_by_every_term(a):
    p = np.array([0.9999, 0.99, 0.5])
    seen, mean = np.round(10**6 - np.outer([0, 0.7, 1.5], np.sqrt(10**6 * (1 - p)))), 10**6 / p
    n = seen[0] + np.arange(1_100_000)[:, None]
    prior = stats.poisson(mean) if a is None else stats.nbinom(a, a / (a + mean))
    logs = sum(special.gammaln(n + 1) - special.gammaln(n + 1 - y) + n * np.log1p(-p) for y in seen)
    law = counts.Series(np.log(mean / (a or 1)), a and np.full(3, a), list(seen))
    constant, series = counts.thinned(jax.tree.map(jnp.asarray, law), 3 * np.log1p(-p))
    exact = special.logsumexp(prior.logpmf(n) + logs - logs[0], axis=0)
    np.testing.assert_allclose(constant + counts.log_total(series), exact, atol=1e-6)


@pytest.mark.parametrize("a", [None, 0.3])
def test_draws_of_counts_have_their_moments_for_any_mean(a):
    log_rate, log_missed, rows = thinnings(a, [8, 1500, 1e9])
    prior = counts.Series(log_rate, a and np.full(len(rows), a), list(rows.T * 1.0))
    series = counts.thinned(jax.tree.map(jnp.asarray, prior), log_missed)[1]
    keys = jax.random.split(jax.random.key(0), 4000)
    draws = np.asarray(jax.jit(jax.vmap(counts.draw, (0, None)))(keys, series))
    for own, x, *case in zip(draws.T, log_rate, log_missed, rows.tolist(), strict=True):
        logs, means, variances = by_animals_seen(x, a, *case)
        mean = special.softmax(logs) @ means
        sd = np.sqrt(special.softmax(logs) @ (variances + (means - mean) ** 2))
        assert_moments(own[None], mean, sd)


@pytest.mark.slow
def test_vague_priors_leave_a_ridge_of_huge_populations_its_mass():
    y = np.random.default_rng(0).poisson(2, (12, 3))

    def model():
        log_rate, logit = (sample(name, dist.Normal(0, 10)) for name in ("log_rate", "logit"))
        count = sample("count", dist.Poisson(jnp.exp(log_rate)).expand([12, 1]))
        sample("y", dist.Binomial(count, logits=logit), obs=y)

    with pytest.warns(gj.ConvergenceWarning, match="'count'"):  # Some exceed 32 bits.
        fit = gj.sample(0, model, num_samples=2000, dtype=np.float32, progress=False)
    assert fit.stats["count: near the sum's limit"].any()
    log_rate, product = np.meshgrid(np.linspace(0, 45, 91), np.linspace(0, 1.8, 19))
    logit = product - log_rate
    log_missed, log = special.log_expit(-logit), -(log_rate**2 + logit**2) / 200
    for at, row in itertools.product(np.ndindex(log.shape), y.tolist()):
        logs = by_animals_seen(log_rate[at], None, 3 * log_missed[at], row)[0]
        seen = sum(row) * logit[at] + 3 * max(row) * log_missed[at]
        log[at] += np.logaddexp.reduce(logs) + seen
    weights = special.softmax(log)
    mean = np.sum(weights * log_rate)
    assert_moments(fit.draws["log_rate"], mean, np.sqrt(np.sum(weights * log_rate**2) - mean**2))


@pytest.mark.slow
@pytest.mark.filterwarnings("error::gibbs_jax.ConvergenceWarning")
def test_a_population_that_is_seldom_seen_has_its_conjugate_posterior():
    def model():
        rate = sample("rate", dist.Gamma(2, 2e-4))
        sample("y", dist.Binomial(sample("count", dist.Poisson(rate)), 0.005), obs=75)

    fit, exact = gj.sample(0, model, progress=False), stats.gamma(77, scale=1 / 0.0052)
    assert_moments(fit.draws["rate"], exact.mean(), exact.std())
    unseen = fit.draws["count"] - 75 - 0.995 * fit.draws["rate"]
    assert_moments(unseen, 0, np.sqrt(0.995 * exact.mean()))


def test_a_count_that_is_cast_to_a_flag_is_no_number_of_trials():
    def model():
        count = sample("count", dist.Poisson(2.0).expand([3]))
        sample("y", dist.Binomial(count.astype(bool).astype(int), 0.5), obs=np.array([0, 1, 0]))

    assert "count-series" not in gj.derive(model).plan.rules("count")
