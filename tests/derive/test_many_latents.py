"""Models of many Gaussian latents on default settings, against quadrature in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from monte_carlo import assert_mean, assert_moments
from numpyro import deterministic, factor, sample
from numpyro.contrib.control_flow import scan
from scipy import special, stats

import gibbs_jax as gj

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::gibbs_jax.ConvergenceWarning")]
SD = np.linspace(0.005, 3, 300)


def assert_matches(fit, log_likelihood, site, means, variances):
    """`sd` has a half-normal prior. The rest is the law of one element given each of `SD`."""
    weights = special.softmax(log_likelihood - SD**2 / 2)
    mean = weights @ SD
    assert_moments(fit.draws["sd"], mean, np.sqrt(weights @ SD**2 - mean**2))
    mean = weights @ means
    assert_moments(site, mean, np.sqrt(weights @ (means**2 + variances) - mean**2))
    assert_mean(site * fit.draws["sd"], weights @ (SD * means))


def gaussian(fixed, scaled, y, element):
    """For y = (x + sd w) + noise, with covariances `fixed` and `scaled` of x and w."""
    signals = fixed + SD[:, None, None] ** 2 * scaled
    totals, row = signals + np.eye(len(y)), signals[:, element]
    solved = np.linalg.solve(totals, np.stack([np.broadcast_to(y, row.shape), row], -1))
    log = -(solved[..., 0] @ y + np.linalg.slogdet(totals)[1]) / 2
    return log, *(np.einsum("gi,gik->kg", row, solved) * [[1], [-1]] + [0 * SD, row[:, element]])


def test_nested_groups_are_integrated_out():
    rng = np.random.default_rng(0)
    room = np.arange(200) % 100
    school = rng.permutation(100)[room] % 70
    y = rng.normal(size=100)[room] + 0.5 * rng.normal(size=70)[school] + rng.normal(size=200)
    district = school % 2

    def model():
        a = sample("a", dist.Normal(0, 1).expand([2]))
        b = sample("b", dist.Normal(0, sample("sd", dist.HalfNormal(1))).expand([70]))
        c = sample("c", dist.Normal(0, 1).expand([100]))
        sample("y", dist.Normal(a[district] + b[school] + c[room], 1), obs=y)

    fit = gj.sample(0, model, progress=False)
    same = [np.equal.outer(x, x) * 1.0 for x in (district, school, room)]
    log, *law = gaussian(same[0] + same[2], same[1], y, 0)
    draws = fit.draws
    assert_matches(
        fit,
        log,
        draws["a"][..., district[0]] + draws["b"][..., school[0]] + draws["c"][..., 0],
        *law,
    )


@pytest.mark.parametrize("centred", [True, pytest.param(False, marks=pytest.mark.exhaustive)])
def test_seasons_carried_through_scan_are_integrated_out(centred):
    y = np.random.default_rng(0).normal(size=60) + np.tile([2.0, -1, 0, -1], 15)

    def model():
        sd = sample("sd", dist.HalfNormal(1))

        def step(lags, y):
            if centred:
                season = sample("x", dist.Normal(-lags.sum(), sd))
            else:
                season = sd * sample("x", dist.Normal()) - lags.sum()
            sample("y", dist.Normal(deterministic("season", season), 1), obs=y)
            return jnp.concatenate([season[None], lags[:-1]]), None

        scan(step, sample("lags", dist.Normal(0, 2).expand([3])), y)

    fit = gj.sample(0, model, progress=False)
    assert "integrate-out" in fit.sampler.plan.rules("x")
    rows = list(np.eye(63)[:3])
    for shock in np.eye(63)[3:]:
        rows.append(shock - sum(rows[-3:]))
    first, later = np.split(np.array(rows[3:]), [3], axis=1)
    log, *law = gaussian(4 * first @ first.T, later @ later.T, y, 59)
    assert_matches(fit, log, fit.draws["season"][..., 59], *law)


def test_a_map_with_a_constraint_on_its_sum_is_whitened():
    cell = np.arange(225).reshape(15, 15)
    left, right = np.concatenate([[a[:-1].ravel(), a[1:].ravel()] for a in (cell, cell.T)], 1)
    y = np.sin(cell / 40).ravel() + np.random.default_rng(0).normal(size=225)

    def model():
        u = sample("u", dist.ImproperUniform(dist.constraints.real, (), (225,)))
        factor("neighbours", -jnp.sum((u[left] - u[right]) ** 2) / 2)
        factor("centre", dist.Normal(0, 0.2).log_prob(u.sum()))
        mean = sample("mu", dist.Normal(0, 1)) + sample("sd", dist.HalfNormal(1)) * u
        # A normal likelihood, written so that it is not seen to be quadratic.
        factor("y", -jnp.sum(jnp.abs(y - mean) ** 2) / 2)

    fit = gj.sample(0, model, num_samples=2000, progress=False)
    assert fit.sampler.plan.rules("u") == fit.sampler.plan.rules("sd") == ["whitening"]
    differences = np.eye(225)[left] - np.eye(225)[right]
    log, *law = gaussian(np.ones((225, 225)), np.linalg.inv(differences.T @ differences + 25), y, 7)
    assert_matches(fit, log, fit.draws["mu"] + fit.draws["sd"] * fit.draws["u"][..., 7], *law)


@pytest.mark.parametrize(
    ("centred", "dtype"),
    [(False, np.float64), pytest.param(True, np.float32, marks=pytest.mark.exhaustive)],
)
def test_counts_on_an_autoregression_match_a_filter_on_a_grid(centred, dtype):
    rng, path = np.random.default_rng(0), [0.0]
    for shock in rng.normal(0, 0.6, 80):
        path.append(0.8 * path[-1] + shock)
    y = rng.poisson(np.exp(path[1:]))

    def model():
        sd = sample("sd", dist.HalfNormal(1))

        def step(previous, y):
            if centred:
                x = sample("site", dist.Normal(0.8 * previous, sd))
            else:
                x = 0.8 * previous + sd * sample("site", dist.Normal())
            sample("y", dist.Poisson(jnp.exp(deterministic("x", x))), obs=y)
            return x, None

        scan(step, 0.0, y)

    fit = gj.sample(0, model, num_samples=2500, dtype=dtype, progress=False)
    with jax.enable_x64(dtype == np.float64):
        assert fit.sampler.plan.rules("site")[-1] == "whitening"
    grid, log = np.linspace(-7, 5, 241), np.zeros(len(SD))
    moves = special.softmax(-(((grid - 0.8 * grid[:, None]) / SD[:, None, None]) ** 2) / 2, axis=2)
    belief = np.tile(np.abs(grid) < 0.01, (len(SD), 1)) * 1.0
    for count in y:
        belief = (belief[:, None] @ moves)[:, 0] * stats.poisson.pmf(count, np.exp(grid))
        log += np.log(belief.sum(axis=1))
        belief /= belief.sum(axis=1, keepdims=True)
    assert_matches(
        fit, log, fit.draws["x"][..., -1], belief @ grid, belief @ grid**2 - (belief @ grid) ** 2
    )


def test_a_short_series_with_two_unknown_scales_is_integrated_out():
    rng = np.random.default_rng(3)
    y = np.cumsum(rng.normal(0, 0.5, 20)) + rng.normal(0, 0.3, 20)

    def model():
        steps = sample("steps", dist.Normal(0, sample("sd", dist.HalfNormal(1))).expand([20]))
        sample("y", dist.Normal(jnp.cumsum(steps), sample("noise", dist.HalfNormal(1))), obs=y)

    fit = gj.sample(0, model, progress=False)
    assert "integrate-out" in fit.sampler.plan.rules("steps")
    values, axes = np.linalg.eigh(1 + np.minimum.outer(np.arange(20), np.arange(20)))
    sd, noise = np.meshgrid(SD, SD)
    variances = sd[..., None] ** 2 * values + noise[..., None] ** 2
    log = stats.norm.logpdf(y @ axes, 0, np.sqrt(variances)).sum(axis=-1)
    weights = special.softmax(log - (sd**2 + noise**2) / 2)
    for name, x in {"sd": sd, "noise": noise}.items():
        mean = np.sum(weights * x)
        assert_moments(fit.draws[name], mean, np.sqrt(np.sum(weights * x**2) - mean**2))
    assert_mean(fit.draws["sd"] * fit.draws["noise"], np.sum(weights * sd * noise))


def test_a_path_whose_bounds_bind_matches_rejection_sampling():
    rng, low, high = np.random.default_rng(4), -1.0, 1.1
    y = np.sin(np.arange(40) / 5) + rng.normal(size=40)

    def model():
        sd = sample("sd", dist.HalfNormal(1))
        level = sample("level", dist.Uniform(low, high).expand([40]))
        factor("walk", dist.Normal(0, sd).log_prob(jnp.diff(level)))
        sample("y", dist.Normal(level, 1), obs=y)

    fit = gj.sample(0, model, num_samples=4000, progress=False)
    assert "relaxed-bounds" in fit.sampler.plan.rules("level")
    steps = np.diff(np.eye(40), axis=0)
    values, axes = np.linalg.eigh(steps.T @ steps)
    logs, moments = [], []
    for sd in SD[:100]:  # Rougher paths never stay inside.
        precisions = 1 + np.abs(values) / sd**2
        mean = y @ axes / precisions
        paths = (mean + rng.normal(size=(20_000, 40)) / np.sqrt(precisions)) @ axes.T
        x = paths[np.all((low < paths) & (paths < high), axis=1), 8]
        if len(x):
            log = np.sum(precisions * mean**2 - np.log(precisions)) / 2 - 39 * np.log(sd)
            logs.append(log + np.log(len(x)) - sd**2 / 2)
            moments.append([sd, sd**2, x.mean(), np.mean(x**2), sd * x.mean()])
    expected = special.softmax(logs) @ np.array(moments)
    sd, x = fit.draws["sd"], fit.draws["level"][..., 8]
    assert_mean(np.stack([sd, sd**2, x, x**2, sd * x], -1), expected, known_to=expected / 400)


def test_relaxed_bounds_keep_the_mass_where_only_the_bounds_hold_a_block():
    def model():
        b = sample("b", dist.Normal())
        x = sample("x", dist.Uniform(-3, 3).expand([2]))
        sample("y", dist.Normal(jnp.where(b > 0, x, 0), 1), obs=np.zeros(2))

    fit = gj.sample(0, gj.derive(model, force={"x": "relaxed-bounds"}), progress=False)
    odds = ((stats.norm.cdf(3) - stats.norm.cdf(-3)) / 6 / stats.norm.pdf(0)) ** 2
    assert_mean(fit.draws["b"] > 0, odds / (1 + odds))


def test_the_scale_of_a_wide_logistic_horseshoe_matches_importance_sampling():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(12, 1)) + 0.5 * rng.normal(size=(12, 400))
    y = X[:, 0] > 0

    def logits(log_scale, local, z):
        scale = jnp.exp(log_scale)
        return X @ (z * jnp.sqrt(local**2 / (1 + scale**2 * local**2)) * scale)

    def model():
        z = sample("z", dist.Normal().expand([400]))  # Before its scales, which changes nothing.
        log_scale = sample("log_scale", dist.Logistic(-7, 0.6))
        local = sample("local", dist.HalfCauchy(1).expand([400]))
        sample("y", dist.Bernoulli(logits=logits(log_scale, local, z)), obs=y)

    fit = gj.sample(0, model, keep=["log_scale"], progress=False)
    logs, shape = rng.logistic(-7, 0.6, 40_000), (40_000, 400)
    found = jax.vmap(logits)(logs, rng.standard_cauchy(shape), rng.normal(size=shape))
    weights = special.softmax(special.log_expit(np.where(y, found, -found)).sum(axis=1))
    mean = weights @ logs
    sd, error = (np.sqrt(weights**k @ (logs - mean) ** 2) for k in (1, 2))
    assert error < 0.15 * sd
    assert_moments(fit.draws["log_scale"], mean, sd, known_to=error)


def test_standard_normals_move_with_the_covariance_that_transforms_them():
    gaps = np.subtract.outer(np.arange(10.0), np.arange(10.0)) ** 2

    def model():
        sd = sample("sd", dist.Dirichlet(np.ones(40)))
        length = sample("length", dist.Gamma(5, 2))
        root = jnp.linalg.cholesky(jnp.exp(-gaps / length**2) + 1e-6 * np.eye(10))
        curves = root @ sample("z", dist.Normal().expand([10, 40]))
        sample("y", dist.Normal(curves, sd), obs=np.sin(np.arange(400.0)).reshape(10, 40))

    assert "hamiltonian" in gj.derive(model).plan.rules("z")
