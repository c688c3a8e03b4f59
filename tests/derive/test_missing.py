"""NaN as a missing value, masks, and the ways in which models fill gaps themselves."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from derive.numpy_only import as_numpy, fold
from derive.oracle import Oracle, assert_parallel, check, textbook_updates
from numpyro import handlers, plate, sample
from numpyro.contrib.control_flow import scan

import gibbs_jax as gj
from gibbs_jax.problem.model import log_density
from gibbs_jax.problem.problem import Problem

pytestmark = pytest.mark.x64

X = np.array([0.5, 1.0, 2.0, 1.5])
GAPPY = np.array([1.0, np.nan, 3.0, 0.0])
SEEN = ~np.isnan(GAPPY)
FILLED = np.where(SEEN, GAPPY, 1)
FAMILIES = {
    "normal": lambda b: dist.Normal(b * X, 2),
    "poisson": lambda b: dist.Poisson(b * X),
    "binomial": lambda b: dist.Binomial(np.array([1, 1, 3, 2]), logits=b),
    "categorical": lambda b: dist.Categorical(logits=b * X),
    "student": lambda b: dist.StudentT(3, b, X),
    "truncated": lambda b: dist.TruncatedNormal(b, 1, low=-X),
    "negative binomial": lambda b: dist.NegativeBinomial2(b, X),
    "up to a latent bound": lambda b: dist.Uniform(-1, 3 + b),
}


def regression(family):
    def model(y):
        b = sample("b", dist.Gamma(2, 2))
        sample("y", FAMILIES[family](b), obs=y)

    return model


def gradient(model, point):
    def total(values):
        pairs = zip(model.sites, values, strict=True)
        env = {node: x for site, value in pairs for node, x in site.entries(value).items()}
        return log_density(model.terms, env)

    values = [point[site.variable] for site in model.sites]
    return np.concatenate(as_numpy(jax.grad(total), values)(values), axis=None)


@pytest.mark.parametrize("family", FAMILIES)
def test_gaps_become_a_site(family):
    assert "y_missing" in check(regression(family), {"y": GAPPY})


@pytest.mark.parametrize("family", FAMILIES)
def test_childless_gaps_are_left_out_and_drawn_forward(family):
    def masked():
        b = sample("b", dist.Gamma(2, 2))
        sample("y", FAMILIES[family](b).mask(SEEN), obs=FILLED.astype(int))

    oracle = Oracle(regression(family), {"y": GAPPY}, reference=(masked, {}), held=())
    assert [site.name for site, _ in oracle.model.childless] == ["y_missing"]
    oracle.check_terms()
    oracle.check_plan()
    assert np.isfinite(gradient(oracle.model, oracle.points[0])).all()


def pandas_columns():
    pd = pytest.importorskip("pandas")
    return [
        pd.Series([1, None, 3, 0], dtype=dtype) for dtype in (float, "Int64", "Float32", object)
    ]


@pytest.mark.parametrize(
    "containers",
    [
        lambda: [GAPPY, GAPPY.astype(np.float32), GAPPY[::-1].copy()[::-1]],
        lambda: [jnp.asarray(GAPPY), jnp.asarray(GAPPY, jnp.float32)],
        lambda: [[1, None, 3, 0], [1, float("nan"), 3, 0], np.array([1, None, 3, 0])],
        lambda: [np.ma.masked_array([1, -999, 3, 0], ~SEEN)],
        pandas_columns,
    ],
)
def test_containers_of_missing_values(containers):
    def model(y):
        b = sample("b", dist.Normal(np.nanmean(y), 1 + np.nanstd(y)))
        sample("y", dist.Normal(b, 1), obs=y)

    for y in containers():
        read = gj.derive(model, {"y": y})._source.model
        ((site, _),) = read.childless
        assert fold(read.completed["y"], {site.variable: np.array([7.0])}).tolist() == [1, 7, 3, 0]


def test_missing_predictor_with_a_distribution():
    def model(x, y):
        x = sample("x", dist.Normal(sample("mean", dist.Normal()), 1), obs=x)
        sample("y", dist.Normal(sample("slope", dist.Normal()) * x, 1), obs=y)

    assert check(model, {"x": GAPPY, "y": X})["x_missing"].exact


def test_missing_label():
    def model(z, y):
        means = sample("means", dist.Normal().expand([4]))
        z = sample("z", dist.Categorical(np.ones(4) / 4), obs=z)
        sample("y", dist.Normal(means[z], 1), obs=y)

    assert check(model, {"z": GAPPY, "y": X})["z_missing"].method == "enumeration"


@pytest.mark.parametrize("z", [[0, np.nan, 1, np.nan], [0, 1, np.nan, np.nan]])
@pytest.mark.parametrize("memory", [0, 1])
def test_integrating_out_missing_labels_keeps_the_labelled_rows(z, memory):
    def model(z):
        means = sample("means", dist.Normal().expand([2]))

        def step(before, row):
            now = sample("z", dist.Bernoulli(0.3 + 0.4 * before if memory else 0.3), obs=row[0])
            sample("y", dist.Normal(means[now], 1), obs=row[1])
            return now, None

        scan(step, 0, (z, X))

    assert check(model, {"z": z})["z_missing"].exact


def test_partly_observed_markov_chain():
    def model(z):
        moves = sample("moves", dist.Dirichlet(np.ones((4, 4))))
        scan(lambda before, z: (sample("z", dist.Categorical(moves[before]), obs=z), None), 0, z)

    blocks = check(model, {"z": GAPPY})
    assert blocks["z_missing"].exact and blocks["moves"].exact
    with pytest.raises(ValueError, match="must be whole"):
        gj.derive(model, {"z": X})


def test_counts_that_the_model_carries_as_floats_or_rounds_itself():
    def carried(y):
        rate = sample("rate", dist.Gamma(2, 2))
        scan(lambda last, y: (sample("y", dist.Poisson(rate * (1 + last)), obs=y), None), X[0], y)

    def rounded(y):
        sample("y", dist.Poisson(sample("rate", dist.Gamma(2, 2))), obs=jnp.asarray(y).astype(int))

    for model in (carried, rounded):
        assert "y_missing" in gj.derive(model, {"y": GAPPY}).latent_sites


def test_part_of_a_multivariate_normal():
    def model(y):
        precision = sample("precision", dist.Wishart(3.0, np.eye(2)))
        sample("y", dist.MultivariateNormal(0, precision_matrix=precision), obs=y)

    blocks = check(model, {"y": np.column_stack([GAPPY, np.roll(GAPPY, 1)])})
    assert blocks["y_missing"].exact and blocks["precision"].exact


def test_autoregression_in_a_scan():
    def model(y):
        slope = sample("slope", dist.Normal())

        def step(before, y):
            return sample("y", dist.Normal(slope * before, 1), obs=y), None

        scan(step, 0.5, y)

    assert check(model, {"y": GAPPY})["y_missing"].exact
    assert gj.derive(model, {"y": GAPPY}).plan.methods("y_missing") != ["forward draw"]


@pytest.mark.parametrize("scale", [1.0, 2.5])
def test_obs_mask(scale):
    def model(y):
        sd = sample("sd", dist.LogNormal())
        with plate("rows", 4), handlers.scale(scale=scale):
            y = sample("y", dist.Normal(0, sd), obs=y, obs_mask=SEEN)
        sample("total", dist.Normal(y.sum(), 1), obs=2.0)

    def with_proper_spares():
        sd = sample("sd", dist.LogNormal())
        with handlers.scale(scale=np.where(SEEN, 1, scale)):
            drawn = sample("y_unobserved", dist.Normal(0, sd).expand([4]))
        with handlers.scale(scale=scale):
            sample("y", dist.Normal(0, sd).mask(SEEN), obs=FILLED)
        sample("total", dist.Normal(jnp.where(SEEN, FILLED, drawn).sum(), 1), obs=2.0)

    check(model, {"y": GAPPY}, reference=(with_proper_spares, {}))


def fill_by_where(x):
    return jnp.where(jnp.isnan(x), sample("guess", dist.Normal().expand([4])), x)


def fill_by_index(x):
    at = np.flatnonzero(np.isnan(x))
    x = jnp.asarray(x).at[at].set(sample("guess", dist.Normal().expand([len(at)]).mask(False)))
    return sample("x", dist.Normal(), obs=x)


@pytest.mark.parametrize("fill", [fill_by_where, fill_by_index])
def test_model_fills_its_own_gaps(fill):
    def model(x):
        sample("y", dist.Normal(sample("slope", dist.Normal()) * fill(x), 1), obs=X)

    assert check(model, {"x": GAPPY})["guess"].exact


@pytest.mark.parametrize(
    "family",
    [
        lambda mean: dist.Normal(mean, 1),
        lambda mean: dist.Poisson(2 + mean),
        lambda mean: dist.NegativeBinomial2(jnp.exp(mean), 2),
    ],
)
@pytest.mark.parametrize("numpy", [np, jnp])
def test_masked_nans_change_neither_density_nor_gradient(family, numpy):
    def model(x, y, seen=None):
        b = sample("b", dist.Normal())
        with handlers.mask(mask=~numpy.isnan(x) if seen is None else seen):
            sample("y", family(b * x), obs=y)

    clean = {"x": FILLED, "y": FILLED, "seen": SEEN}
    oracle = Oracle(model, {"x": GAPPY, "y": GAPPY}, reference=(model, clean))
    oracle.check_terms()
    assert np.isfinite(gradient(oracle.model, oracle.points[0])).all()


def test_loop_that_skips_gaps_itself():
    def model(y):
        weight = sample("weight", dist.Beta(2, 2))

        def smooth(level, y):
            return jnp.where(jnp.isnan(y), level, level + weight * (y - level)), None

        sample("next", dist.Normal(jax.lax.scan(smooth, 0.0, y)[0], 1), obs=1.0)

    Oracle(model, {"y": GAPPY}).check_terms()


def test_padding_of_a_gamma_site_gets_a_proper_law():
    def model():
        with plate("rows", 4), handlers.mask(mask=SEEN):
            sample("y", dist.Poisson(sample("rate", dist.Gamma(2, 2))), obs=FILLED)

    (update,) = textbook_updates(Problem.of(Oracle(model).model))
    shape, rate = as_numpy(lambda: update.parameters({})[:2])()
    assert shape.tolist() == [3, 1, 5, 2] and rate.tolist() == [3, 1, 3, 3]


def test_masked_zero_sd_spoils_no_conditional():
    def model(sd):
        precision = sample("precision", dist.Gamma(2, 2).expand([4]))
        sample("y", dist.Normal(0, sd / jnp.sqrt(precision)).mask(SEEN), obs=X)

    step = gj.derive(model, {"sd": X * SEEN}).conditional("precision")
    law = as_numpy(step.log_density, {"precision": X})
    levels = np.array([0.5, 1.0, 2.0])
    found = [law({"precision": np.full(4, level)}) for level in levels]
    assert_parallel(found, 5.5 * np.log(levels) - 9.5 * levels, "law")
