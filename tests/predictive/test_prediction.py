"""Predictions from chosen draws, against the laws that they must then have."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from interop.fits import fit_of
from numpyro import deterministic, plate, sample
from numpyro.contrib.control_flow import scan
from scipy import special, stats

import gibbs_jax as gj

RNG = np.random.default_rng(0)
B = RNG.normal(size=(2, 1000))
X, NEW = np.linspace(-1, 1, 8), np.array([3.0, -5.0, 10.0])


def line(x, y=None):
    mean = deterministic("mean", sample("b", dist.Normal()) * x)
    sample("y", dist.Normal(mean, 0.5), obs=y)


def sized_by_response(x, outcome):
    b = sample("b", dist.Normal())
    with plate("row", len(outcome)):
        sample("y", dist.Normal(b * x, 0.5), obs=outcome)


def assert_standard_normal(noise):
    """With independent elements, which are the axes after chain and draw."""
    assert stats.kstest(noise.ravel(), "norm").pvalue > 1e-3
    columns = noise.reshape(noise[:, :, 0].size, -1)
    limit = 4.5 / len(columns) ** 0.5
    assert np.abs(np.corrcoef(columns.T) - np.eye(columns.shape[1])).max() < limit


@pytest.fixture
def fit():
    """It holds the response and a deterministic site, neither of which may be handed back."""
    stored = {"b": B, "mean": B[..., None] * X, "y": np.tile(X, (2, 1000, 1))}
    return fit_of(stored, line, {"x": X, "y": np.where(X > 0.9, np.nan, X)})


@pytest.mark.parametrize(
    "data", [None, {"x": NEW}, {"x": 2 * X}, {"x": NEW, "y": NEW}, pd.DataFrame({"x": NEW})]
)
def test_observed_values_are_always_simulated(fit, data):
    x = X if data is None else np.asarray(data["x"])
    (found,) = fit.predict(1, data).values()
    assert found.shape == (2, 1000, len(x)) and found.dtype == np.float64
    assert_standard_normal((found - B[..., None] * x) / 0.5)


def test_a_model_may_need_the_shape_of_its_response():
    fit = fit_of({"b": B}, sized_by_response, {"x": X, "outcome": X + 1})
    assert_standard_normal((fit.predict(0, {"x": NEW})["y"] - B[..., None] * NEW) / 0.5)


def test_keys_precision_thinning_means_and_contrasts(fit):
    whole, key = fit.predict(3, {"x": NEW})["y"], jax.random.key(3)
    np.testing.assert_array_equal(fit.predict(key, {"x": NEW}, draws=200)["y"], whole[:, ::10])
    assert not np.any(fit.predict(jax.random.PRNGKey(4), {"x": NEW})["y"] == whole)
    assert replace(fit, dtype=np.dtype("f4")).predict(0)["y"].dtype == np.float32
    means = fit.predict(0, {"x": NEW}, sites=["y", "mean"], expected=True)
    np.testing.assert_allclose([*means.values()], [B[..., None] * NEW] * 2, rtol=1e-14)
    np.testing.assert_allclose(fit.contrast(0, {"x": X + 2}, None)["y"] / B[..., None], 2)


def test_a_site_that_was_not_kept_is_not_drawn_from_its_prior(fit):
    partial = replace(fit, draws={"mean": fit.draws["mean"]})
    np.testing.assert_allclose(partial.predict(0)["y"], fit.predict(0)["y"], atol=1e-14)
    with pytest.raises(ValueError, match=r"'b' are needed .* not kept"):
        partial.predict(0, {"x": 2 * X})


@pytest.mark.parametrize("reverse", [False, True])
def test_scans_keep_the_order_of_the_data_and_run_forward_on_their_own_values(reverse):
    def model(drift, y=None):
        def step(previous, inputs):
            mean = sample("h", dist.Normal()) + inputs[0] + 0.8 * previous
            return sample("y", dist.Normal(mean, 0.5), obs=inputs[1]), None

        scan(step, 0.0, (jnp.asarray(drift), y if y is None else jnp.asarray(y)), reverse=reverse)

    def before(y):
        padded = np.pad(np.broadcast_to(y, (2, 1000, 8)), [(0, 0), (0, 0), (1, 1)])
        return padded[..., 2:] if reverse else padded[..., :-2]

    h = RNG.normal(size=(2, 1000, 8)) + np.arange(8)
    fit = fit_of({"h": h}, model, {"drift": 0 * X, "y": X})
    assert_standard_normal((fit.predict(0)["y"] - h - 0.8 * before(X)) / 0.5)
    for given in ({}, {"y": np.full(8, np.nan)}):
        y = fit.predict(0, {"drift": X, **given}, redraw=[])["y"]
        assert_standard_normal((y - h - X - 0.8 * before(y)) / 0.5)


def grouped(group, groups, x, y=None):
    a = sample("a", dist.Normal(sample("mu", dist.Normal()), 2).expand([groups]))
    z = sample("z", dist.Bernoulli(logits=x))
    sample("y", dist.Normal(a[group] + 100 * z, 1), obs=y)


def test_new_rows_get_new_latents_of_their_own_and_keep_the_groups_effects():
    a, z = RNG.normal(size=(2, 1000, 2)), np.ones((2, 1000, 8), int)
    data = {"group": np.arange(8) % 2, "groups": 2, "x": X, "y": X}
    fit = fit_of({"mu": B, "a": a, "z": z}, grouped, data)
    rows = {"group": np.array([1, 1, 0]), "x": NEW / 4}
    new = fit.predict(0, rows, sites=["y", "z"])
    assert_standard_normal(new["y"] - a[..., [1, 1, 0]] - 100 * new["z"])
    np.testing.assert_allclose(new["z"].mean((0, 1)), special.expit(NEW / 4), atol=4.5 / 8000**0.5)

    with pytest.warns(UserWarning, match="keeps its fitted 'z'"):
        assert fit.predict(0, {"x": -X})["y"].min() > 50
    with pytest.raises(ValueError, match=r"'a' has shape \(2,\)"):
        fit.predict(0, rows | {"groups": 3})
    effects = fit.predict(0, rows | {"groups": 3}, sites="a", redraw="a")["a"]
    assert_standard_normal((effects - B[..., None]) / 2)
    for bad in ({"group": np.array([0, 1, 2])}, {"x": np.array([0, np.nan, 1])}, {"group": X}):
        with pytest.raises(gj.ModelError, match="new data"):
            fit.predict(0, rows | bad)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"data": {"z": X}}, gj.ModelError, "no argument 'z'"),
        ({"sites": "means"}, ValueError, "no site 'means'"),
        ({"redraw": "c"}, ValueError, "'c', which is no latent"),
        ({"groups": False}, ValueError, "formula"),
        ({"draws": 0}, ValueError, "draws must be"),
        ({"data": {"x": np.zeros(10**6)}}, MemoryError, "fewer `draws`"),
    ],
)
def test_bad_requests_are_refused(fit, monkeypatch, options, error, message):
    monkeypatch.setattr("gibbs_jax.predictive.replay.available_memory", lambda: 10**9)
    with pytest.raises(error, match=message):
        fit.predict(0, **options)


def test_new_data_may_be_given_by_position(fit):
    for data in ((NEW,), NEW):
        np.testing.assert_allclose(fit.predict(0, data, expected=True)["y"], B[..., None] * NEW)


def centred(x, y=None):
    design = np.c_[x, x**2, (x - x.mean()) / x.std()]
    sample("y", dist.Normal(design @ (sample("b", dist.Normal()) * np.ones(3)), 1), obs=y)


BY_ROW = "model {{ b ~ dnorm(0, 1); for (i in 1:length(x)) {{ y[i] ~ dnorm(b * ({}), 1) }} }}"


@pytest.mark.parametrize("model", [centred, gj.bugs.parse(BY_ROW.format("x[i] - mean(x)"))])
def test_new_rows_are_never_centred_by_their_own_mean(model):
    fit = fit_of({"b": B}, model, {"x": X, "y": X})
    for x in (NEW, X + 1):
        with pytest.raises(gj.ModelError, match="other rows of 'x'"):
            fit.predict(0, {"x": x})
    assert fit.predict(0, {"x": X})["y"].shape == (*B.shape, len(X))


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("origin", [np.min, np.median, np.max])
def test_new_rows_are_never_measured_from_their_own_ends_or_middle(origin, step):
    def model(year, y=None):
        sample("y", dist.Normal(sample("b", dist.Normal()) * (year - origin(year)), 1), obs=y)

    fit = fit_of({"b": B}, model, {"year": np.arange(2000, 2008)[::step], "y": X})
    with pytest.raises(gj.ModelError, match="other rows of 'year'"):
        fit.predict(0, {"year": np.array([2005, 2006])})


@pytest.mark.parametrize(
    ("law", "y"),
    [
        (lambda m: dist.Gumbel(m, 1), X),
        (lambda m: dist.Multinomial(2, logits=jnp.outer(m, np.arange(2.0))), np.ones((8, 2), int)),
    ],
)
def test_centring_is_seen_under_any_law(law, y):
    def model(x, weight, y=None):
        sample("y", law(sample("b", dist.Normal()) * (x - weight * x.mean())), obs=y)

    plain, centring = (fit_of({"b": B}, model, {"x": X, "weight": k, "y": y}) for k in (0, 1))
    assert plain.predict(0, {"x": NEW}, expected=True)["y"].shape[2] == len(NEW)
    with pytest.raises(gj.ModelError, match="other rows of 'x'"):
        centring.predict(0, {"x": NEW})


@pytest.mark.parametrize(
    ("pack", "column"),
    [
        (lambda x: pd.DataFrame({"x": x, "name": "a"}), lambda table: table["x"].to_numpy()),
        (lambda x: {"x": x}, lambda table: table["x"]),
        (lambda x: np.array([x, x**2]), lambda table: table[0]),
    ],
)
def test_centring_is_seen_however_the_rows_are_held(pack, column):
    def model(table, weight, y=None):
        x = column(table) - weight * column(table).mean()
        sample("y", dist.Normal(sample("b", dist.Normal()) * x, 1), obs=y)

    data = {"table": pack(X), "y": X}
    plain, centring = (fit_of({"b": B}, model, data | {"weight": k}) for k in (0, 1))
    found = plain.predict(0, {"table": pack(NEW)}, expected=True)["y"]
    np.testing.assert_allclose(found, B[..., None] * NEW)
    with pytest.raises(gj.ModelError, match=r"other rows of '(x|table)'"):
        centring.predict(0, {"table": pack(NEW)})


def test_a_row_may_be_summed_over_its_own_visits():
    def model(effort, y=None):
        total = effort.sum(axis=1, keepdims=True)
        sample("y", dist.Normal(sample("b", dist.Normal()) * total, np.ones(3)), obs=y)

    effort = np.outer(X, NEW)
    fit = fit_of({"b": B}, model, {"effort": effort, "y": np.zeros((8, 3))})
    found = fit.predict(0, {"effort": 2 * effort}, expected=True)["y"]
    np.testing.assert_allclose(found[..., 0], B[..., None] * 2 * NEW.sum() * X)


def test_a_new_group_does_not_hide_centring():
    model = gj.bugs.parse("""model {
        b ~ dnorm(0, 1); for (j in 1:J) { a[j] ~ dnorm(0, 1) }
        for (i in 1:length(x)) { y[i] ~ dnorm(a[g[i]] + b * (x[i] - mean(x)), 1) }
    }""")
    data = {"J": 2, "g": np.tile([1, 2], 4), "x": X, "y": X}
    fit = fit_of({"a": np.zeros((*B.shape, 2)), "b": B}, model, data)
    with pytest.raises(gj.ModelError, match="other rows of 'x'"):
        fit.predict(0, {"J": 3, "g": [3, 3], "x": [0.5, 2.0]}, redraw="a")


def test_new_rows_may_read_earlier_ones_and_look_up_their_codes():
    def model(x, code, y=None):
        dose = np.cumsum(np.log(x)) * np.array([{3: 1.0, 5: 2.0}[k] for k in code.tolist()])
        sample("y", dist.Normal(sample("b", dist.Normal()) * dose, 1), obs=y)

    fit = fit_of({"b": B}, model, {"x": X + 2, "code": np.tile([3, 5], 4), "y": X})
    found = fit.predict(0, {"x": np.exp([1.0, 2.0]), "code": np.array([3, 3])}, expected=True)
    np.testing.assert_allclose(found["y"], B[..., None] * np.array([1, 3]))


@pytest.mark.parametrize("n", [8, 9])
def test_an_argument_may_serve_a_whole_column_of_rows(n):
    def model(time, y=None):
        sample("y", dist.Normal(sample("b", dist.Normal()) * np.tile(time, (n, 1)), 1), obs=y)

    fit = fit_of({"b": B}, model, {"time": X, "y": np.zeros((n, 8))})
    found = fit.predict(0, {"time": NEW}, expected=True)["y"]
    np.testing.assert_allclose(found[:, :, 0], B[..., None] * NEW)


def test_a_transformed_response_does_not_hide_data_that_were_left_out():
    def model(x, w, price):
        sample("y", dist.Normal(sample("b", dist.Normal()) * x + w, 1), obs=np.log(price))

    fit = fit_of({"b": B}, model, {"x": X, "w": 2 * X, "price": X + 2})
    with pytest.raises(gj.ModelError, match="lack 'w'"):
        fit.predict(0, {"x": NEW[:1]})


@pytest.mark.parametrize("law", [lambda p: dist.Binomial(20, p), lambda p: dist.Poisson(1 - p)])
def test_a_parameter_that_new_rows_make_invalid_is_refused(law):
    def model(x, y=None):
        sample("y", law(sample("p", dist.Beta(1, 1)) * x).mask(x < 4), obs=y)

    draws = {"p": np.tile([0.5, 0.25], (2, 5))}
    fit = fit_of(draws, model, {"x": abs(X), "y": np.ones(8, int)})
    found = fit.predict(0, {"x": np.array([0.0, 2.0, 9.0])})["y"]  # Both ends, and a masked row.
    assert found[..., :2].min() == 0
    with pytest.raises(gj.ModelError, match="invalid at 50"):
        fit.predict(0, {"x": np.array([0.5, 3.0, 1.0])})
