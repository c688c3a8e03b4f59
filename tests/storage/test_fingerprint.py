"""Any change to a model is an error, under any software. Changes that mean nothing are none."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st
from storage.released import CASES

import gibbs_jax as gj
from gibbs_jax.driver.outlines import agree, array_outline, same_numbers, sketch
from gibbs_jax.storage import MismatchError

pytestmark = pytest.mark.filterwarnings("ignore::gibbs_jax.ConvergenceWarning")

MODEL = """
WEIGHTS = np.log(np.arange(2.0, 7.0))
def model(y):
    mu = numpyro.sample("mu", dist.Normal(0.0, 1000.0))
    tau = numpyro.sample("tau", dist.Gamma(2.0, 3.0))
    numpyro.deterministic("sd", tau ** -0.5)
    numpyro.sample("next", dist.Normal(mu, 4.0))
    numpyro.sample("y", dist.Normal(mu * WEIGHTS, tau ** -0.5), obs=y)
"""
SAMPLER = """
WEIGHTS = np.log(np.arange(2.0, 7.0))
def log_density(state):
    shrunk = jax.lax.fori_loop(0, 2, lambda _, x: x * 0.75, state["mu"])
    return -0.5 * jnp.sum((shrunk * WEIGHTS - 1) ** 2) - 0.001 * state["mu"] ** 2
def step(key, state):
    first, second = gj.random.split(key)
    moved = {"mu": state["mu"] + gj.random.normal(first)}
    accept = jnp.log(gj.random.uniform(second)) < log_density(moved) - log_density(state)
    return {"mu": jnp.where(accept, moved["mu"], state["mu"])}
model = gj.Sampler({"mu": 0.5}, step)
"""
Y = np.array([1.2, 0.4, 2.2, 1.9, 3.0])
HARMLESS = [
    ("WEIGHTS =", "\n\n# Moved down.\nWEIGHTS ="),
    ("np.log(np.arange(2.0, 7.0))", "np.nextafter(np.log(np.arange(2.0, 7.0)), 9)"),
]


def built(source, old="", new=""):
    assert old in source
    names = {"np": np, "numpyro": numpyro, "dist": dist, "gj": gj, "jax": jax, "jnp": jnp}
    exec(compile(source.replace(old, new, 1), f"file{len(new)}.py", "exec"), names)
    return names["model"]


def saved(folder, model, data):
    """The fit as it is, and as other software would have saved it: with graphs of its own."""
    fit = gj.sample(0, model, data, num_samples=10, num_warmup=5, progress=False)
    fit.save(folder / "same")
    mark = fit.recipe.fingerprint
    outlines = {part: own | {"digest": "0"} for part, own in mark.outlines.items()}
    recipe = replace(fit.recipe, fingerprint=replace(mark, software="jax 0.1", outlines=outlines))
    replace(fit, recipe=recipe).save(folder / "other")
    return [folder / "same", folder / "other"]


@pytest.fixture(scope="module")
def derived(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("derived"), built(MODEL), {"y": Y})


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("written"), built(SAMPLER), None)


@pytest.mark.parametrize(
    ("old", "new", "site"),
    [
        ("1000.0", "1001.0", "mu"),
        ("Normal(0.0,", "Normal(0.001,", "mu"),
        ("Gamma(2.0, 3.0)", "Gamma(3.0, 2.0)", "tau"),
        ("7.0))", "7.0)) + [0, 0, 1e-6, 0, 0]", "y"),
        ("7.0))", "7.0))[::-1]", "y"),
        ("mu * WEIGHTS", "mu + WEIGHTS", "y"),
        ("mu, 4.0", "mu, 4.1", "next"),
        ('"sd", tau ** -0.5', '"sd", tau ** -1.0', "sd"),
        ('"sd"', '"sigma"', "sd"),
    ],
)
def test_a_changed_model_is_refused(derived, old, new, site):
    for path in derived:
        with pytest.raises(MismatchError, match=f"not made with this model.*site '{site}'"):
            gj.load(path, model=built(MODEL, old, new))


def test_changed_data_are_refused(derived):
    for path in derived:
        with pytest.raises(MismatchError, match="site 'y'"):
            gj.load(path, model=built(MODEL), data={"y": Y + 1e-6 * (Y > 2.5)})
        with pytest.raises(MismatchError, match="another run"):
            options = {"num_samples": 10, "num_warmup": 5, "checkpoint": path}
            gj.sample(0, built(MODEL), {"y": Y[::-1]}, **options)


SORTED = """
def model(y):
    mu = numpyro.sample("mu", dist.Normal(0.0, 3.0))
    level = jnp.searchsorted(np.array([0.4, 1.9, 1e15]), y, side="left")
    with numpyro.handlers.mask(mask=y < 1e9):
        numpyro.sample("y", dist.Normal(mu + level, 1.0), obs=y)
"""


@pytest.mark.parametrize(
    ("old", "new", "shift"), [("left", "right", 0), ("", "", 3), ("", "", 1e-9), ("0.4", "0.3", 0)]
)
def test_a_change_beside_a_huge_number_or_in_an_option_is_refused(tmp_path, old, new, shift):
    y = np.append(Y, 1e15)
    for path in saved(tmp_path, built(SORTED), {"y": y}):
        gj.load(path, model=built(SORTED))
        with pytest.raises(MismatchError, match="another run: the model's code"):
            options = {"num_samples": 10, "num_warmup": 5, "checkpoint": path}
            gj.sample(0, built(SORTED, old, new), {"y": y + shift}, **options)


@pytest.mark.parametrize(
    ("x", "change"),
    [(1e15 + np.arange(3.0), 3), (np.array([1e-12, 3e-12, 1]), [1e-14, 0, 0]), (2.0**60, 2.0**30)],
)
def test_an_outline_sees_a_change_that_is_small_only_beside_the_largest_element(x, change):
    mark = lambda values: array_outline({"x": values})  # noqa: E731
    assert same_numbers(mark(x), mark(np.nextafter(x, 0)))
    assert not same_numbers(mark(x), mark(x + change))


def test_a_model_whose_draws_underflow_is_still_known(tmp_path):
    model, y, _ = CASES["underflowing"]
    for path in saved(tmp_path, model, {"y": np.append(y[:2], 0)}):
        gj.load(path, model=model)
        with pytest.raises(MismatchError, match="site 'rate'"):
            gj.load(path, model=partial(model, change=1.0))


def test_a_change_that_no_probe_reaches_is_seen_under_the_same_software(derived):
    changed = built(MODEL, '"sd", tau ** -0.5', '"sd", jnp.minimum(tau ** -0.5, 1e6)')
    with pytest.raises(MismatchError, match="the model's code"):
        gj.load(derived[0], model=changed)


@pytest.mark.parametrize(
    ("old", "new"), [("0.001", "0.0011"), ("0.75", "0.7501"), ("7.0))", "7.0))[::-1]")]
)
def test_a_change_that_flips_no_acceptance_is_refused(written, old, new):
    for path in written:
        with pytest.raises(MismatchError, match="the sweep's code"):
            gj.load(path, model=built(SAMPLER, old, new))


@pytest.mark.parametrize(("old", "new"), HARMLESS)
def test_another_file_line_or_rounding_is_no_change(derived, written, old, new):
    for source, paths in ((MODEL, derived), (SAMPLER, written)):
        for path in paths:
            fit = gj.load(path, model=built(source, old, new))
            assert fit.extend(2, progress=False).num_samples == 12


def test_an_array_that_is_overwritten_after_sampling_is_noticed(tmp_path):
    table = np.arange(3.0)
    sampler = gj.Sampler({"x": np.zeros(3)}, lambda key, state: {"x": state["x"] + table})
    fit = gj.sample(0, sampler, num_samples=5, progress=False)
    table[1] = 7
    fit.save(tmp_path / "fit")
    with pytest.raises(MismatchError, match="its constants or its data"):
        fit.extend(5)
    with pytest.raises(MismatchError, match="its constants or its data"):
        gj.load(tmp_path / "fit", model=sampler)


@given(
    size=st.sampled_from([2, 4096, 4097, 140_000]),
    place=st.floats(0, 1, exclude_max=True),
    scale=st.sampled_from([1e-200, 1, 1e200]),
    new=st.sampled_from([np.nan, np.inf, -np.inf, "nudged", "swapped"]),
)
def test_a_sketch_sees_one_element_change_but_not_all_of_them_round(size, place, scale, new):
    x = np.random.default_rng(size).normal(size=size) * scale
    index, changed = int(place * size), x.copy()
    if new == "swapped":
        changed[[index, index - 1]] = x[[index - 1, index]]
    else:
        changed[index] = x[index] + 1e-9 * scale if new == "nudged" else new
    table = lambda values: np.array([sketch(values)])  # noqa: E731
    assert agree(table(x), table(x * (1 + np.random.default_rng(0).integers(-2, 3, size) * 2**-52)))
    assert agree(table(changed), table(changed.copy()))
    assert not agree(table(x), table(changed))
