"""Models that are easy to read as another model. The answers are worked out without our code."""

import threading
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax import lax
from numpyro import factor, handlers, sample
from numpyro.contrib.control_flow import scan
from scipy import stats

import gibbs_jax as gj
from gibbs_jax.engine import graph
from gibbs_jax.engine.folding import fold
from gibbs_jax.errors import ModelWarning
from gibbs_jax.problem.density import environment
from gibbs_jax.problem.model import log_density
from gibbs_jax.reading.families import log_sine_normaliser
from gibbs_jax.reading.reader import read_model

Y = np.array([0.3, 1.2, 0.8, 2.0])
CENTRE = 0.0


@pytest.fixture(autouse=True)
def in_float64():
    """As in `sample`: on this thread alone."""
    with jax.enable_x64(True):
        yield


def density(model, **point):
    env = environment(model.sites, point)
    return sum(np.sum(x, dtype=float) for x in fold([term.log for term in model.terms], env))


def assert_density_of_x(model, expected, data=None, at=(0.4, 1.1)):
    read = model if not callable(model) else read_model(model, data or {}, ["x"])
    found = [density(read, x=x) - expected(x) for x in at]
    np.testing.assert_allclose(found[0], found[1], rtol=1e-6, atol=1e-6)


def slope(model, x):
    read = read_model(model, {}, ["x"])
    return jax.jit(jax.grad(lambda x: log_density(read.terms, read.sites[0].entries(x))))(x)


@pytest.mark.parametrize("derived_wide", [False, True])
def test_a_sampler_means_the_model_as_it_was_derived(derived_wide):
    centre, shift = 5.0, np.array([1.0, 2.0])

    def model():
        sample("y", dist.Normal(sample("x", dist.Normal(centre)) + shift), obs=0.0)

    with jax.enable_x64(derived_wide):
        sampler = gj.derive(model)
    centre, shift[:] = 0.0, 0.0
    for wide in (False, True):
        with jax.enable_x64(wide):
            assert_density_of_x(sampler.reading, lambda x: -1.5 * (x - 2 / 3) ** 2, at=(0.5, 2.0))
            step = sampler.conditional("x")
            gap = step.log_density({"x": jnp.array(2 / 3)}) - step.log_density(
                {"x": jnp.array(0.0)}
            )
            assert gap == pytest.approx(2 / 3, rel=1e-5)
    with pytest.raises(gj.ModelError, match="has changed since"):
        sampler.with_data({})


def drift(carry, _):
    return carry / 2 + CENTRE, None


shifted = jax.jit(lambda x: x / 4 + 1.5 * CENTRE)


@pytest.mark.parametrize("helper", [lambda x: lax.scan(drift, x, length=2)[0], shifted])
def test_helpers_at_module_level_read_globals_afresh(helper, monkeypatch):
    def model():
        factor("f", -(helper(sample("x", dist.Uniform(0, 2))) ** 2))

    def step(key, state):
        return {"x": helper(state["x"])}

    for centre in (0.0, 2.0):
        monkeypatch.setitem(globals(), "CENTRE", centre)
        helper(jnp.ones(()))  # JAX keeps this trace too.
        assert_density_of_x(model, lambda x, centre=centre: -((x / 4 + 1.5 * centre) ** 2))
        assert gj.run(0, step, {"x": 0.0}, 1, num_chains=1)[0]["x"] == 1.5 * centre


def test_other_threads_keep_numpyros_checks_while_a_model_is_read():
    errors = []

    def invalid():
        try:
            dist.Normal(0.0, -1.0, validate_args=True)
        except ValueError as error:
            errors.append(error)

    def model():
        (thread := threading.Thread(target=invalid)).start()
        thread.join()
        sample("x", dist.Normal())

    read_model(model, {}, ())
    assert errors


@pytest.mark.parametrize("array", [np.asarray, jnp.asarray])
@pytest.mark.parametrize("limit", [0.1, 0.7, 1 / 3])
def test_float32_data_meet_their_limit(array, limit):
    def model(y):
        factor("f", sample("x", dist.Uniform(0, 2)) * ((y <= limit) & (y >= limit)).sum())

    assert_density_of_x(model, lambda x: 2 * x, {"y": array(np.float32([limit, 5, limit]))})


@pytest.mark.parametrize(
    "holding",
    [
        lambda x, y: lax.scan(lambda c, _: (x + 0 * c, None), y[0], length=1)[0],
        lambda x, y: jnp.zeros_like(y).at[0].set(x)[0],
    ],
)
@pytest.mark.filterwarnings("ignore:scatter inputs")
def test_float32_data_are_widened_where_they_must_hold_a_site(holding):
    def model(y):
        x = holding(sample("x", dist.Uniform(0, 2)), y)
        factor("f", 1e9 * (x - 1) * (y == 0.1).sum())

    data = {"y": np.float32([0.1, 5])}
    assert_density_of_x(model, lambda x: 1e9 * (x - 1), data, at=(1, 1 + 1e-9))


@pytest.mark.parametrize("dtype", [jnp.int32, jnp.float32])
def test_narrow_carry(dtype):
    def model():
        def step(previous, _):
            law = dist.Poisson(previous + 1.0) if dtype == jnp.int32 else dist.Normal(previous)
            return sample("x", law), None

        scan(step, jnp.ones((), dtype), None, length=1)

    law = stats.poisson(2).logpmf if dtype == jnp.int32 else stats.norm(1).logpdf
    assert_density_of_x(model, law, at=(1, 4))


def test_jitted_helper_keeps_its_support_and_is_left_as_it_was():
    helper = jax.jit(lambda x: dist.Gamma(1.0, 1.0).log_prob(1 - x))
    expected = jax.jit(lambda x: dist.Gamma(1.0, 1.0).log_prob(1 - x))(jnp.array(2.0))
    read = read_model(lambda: factor("f", helper(sample("x", dist.Normal()))), {}, ())
    assert density(read, x=2.0) == -np.inf < density(read, x=0.5)
    np.testing.assert_equal(np.asarray(helper(jnp.array(2.0))), np.asarray(expected))


@jax.custom_jvp
def damped(x):
    return x


damped.defjvps(lambda dx, *_: dx / 3)


@jax.custom_vjp
def flipped(x):
    return x


flipped.defvjp(lambda x: (x, None), lambda _, dx: (-dx,))


@pytest.mark.parametrize("identity", [damped, flipped])
@pytest.mark.parametrize("turns", [0, 2, 40])
def test_custom_derivatives_give_no_coefficients(identity, turns):
    def model():
        x = sample("x", dist.Normal()) * jnp.ones(20)
        mean = lax.fori_loop(0, turns, lambda _, c: identity(c), x) if turns else identity(x)
        sample("y", dist.Normal(mean), obs=2.0)

    sampler = gj.derive(model)
    if sampler.plan[0].exact:
        step = sampler.conditional("x")
        logs = [step.log_density({"x": jnp.array(x)}) for x in (40 / 21, 0.0)]
        assert logs[0] - logs[1] == pytest.approx(800 / 21)
    assert sampler.plan[0].exact == (identity is flipped)


def test_a_custom_derivative_keeps_the_gradient_finite():
    @jax.custom_jvp
    def root(x):
        return jnp.sqrt(x)

    root.defjvps(lambda dx, y, x: dx * jnp.where(x > 0, 0.5 / jnp.where(x > 0, y, 1), 0))

    def model():
        factor("f", root(sample("x", dist.Normal()) * np.array([0.0, 4.0])).sum())

    assert slope(model, 1.0) == pytest.approx(0.0)


def test_a_derivative_rule_that_cannot_leave_the_model_is_dropped():
    def model():
        x = sample("x", dist.Normal())
        twice = jax.custom_jvp(lambda z: 2 * z)
        twice.defjvps(lambda dz, *_: dz * (2 + 0 * x))
        factor("f", twice(x))

    assert slope(model, 1.0) == pytest.approx(1.0)


@pytest.mark.parametrize("in_loop", [False, True])
def test_a_clamped_index_is_clamped_in_the_gradient_too(in_loop):
    def model():
        x = sample("x", dist.Normal().expand([20]))
        look = lambda _, c: c + x[jnp.floor(x[:1]).astype(int) + 30]  # noqa: E731
        factor("f", (lax.fori_loop(0, 1, look, 0 * x) if in_loop else look(0, 0 * x))[0])

    np.testing.assert_array_equal(slope(model, np.zeros(20)), np.arange(20) == 19)


def looked_up(how, table, index):
    if how == "cond":
        return lax.cond(table[0] < 0, lambda: table[index].sum(), lambda: 0.0)
    if how == "guarded":
        return lax.cond(jnp.max(index) < 3, lambda: table[index].sum(), lambda: table[0])
    if how == "while":
        turn = lambda c: (c[0] + 1, c[1] + table[c[0]])  # noqa: E731
        return lax.while_loop(lambda c: c[0] <= jnp.max(index), turn, (0, 0.0))[1]
    if how == "nested":
        rows = lambda: lax.map(lambda k: table[k], index).sum()  # noqa: E731
        return lax.cond(table[0] > 0, rows, lambda: 0.0)
    if how == "bfloat16":
        return table.astype(jnp.bfloat16)[index].astype(float).sum()
    return jax.ops.segment_sum(table[:2], index, 3)[0]


@pytest.mark.parametrize("how", ["cond", "guarded", "while", "nested", "bfloat16", "segments"])
def test_indices_are_checked_wherever_they_are_used(how):
    def model(index):
        factor("f", looked_up(how, sample("x", dist.Normal().expand([3])), index))

    read_model(model, {"index": np.array([-1, 2])}, ())
    if how == "guarded":
        read_model(model, {"index": np.array([0, 3])}, ())
    else:
        with pytest.raises(gj.ModelError, match="out of range"):
            read_model(model, {"index": np.array([0, 3])}, ())


def test_an_unbounded_count_may_not_look_up_nan():
    def model():
        factor("f", jnp.take(Y, sample("k", dist.Poisson(1.0))))

    with pytest.raises(gj.ModelError, match="out of range"):
        read_model(model, {}, ())


@pytest.mark.parametrize("has_child", [False, True])
@pytest.mark.parametrize("scale", [0.5, np.array([3.0, 0.0, 2.0, 1.0])])
def test_missing_values_have_no_weight(scale, has_child):
    def model(y):
        x = sample("x", dist.Uniform(0, 2))
        with handlers.scale(scale=scale + 1e-300):
            y = sample("y", dist.Normal(0, x), obs=y)
        factor("child", y[0] if has_child else 0.0)

    read = read_model(model, {"y": np.r_[np.nan, np.nan, Y[2:]]}, ())

    def gap(x):
        seen = (scale * stats.norm(0, x).logpdf(Y))[2:].sum()
        unseen = stats.norm(0, x).logpdf(Y[:2]).sum() * has_child
        return density(read, x=x, y_missing=Y[:2]) - seen - unseen

    assert gap(0.5) == pytest.approx(gap(1.5))


def test_densities_of_point_masses_count():
    def model():
        x = sample("x", dist.Uniform(0, 2))
        with handlers.scale(scale=2.0), handlers.mask(mask=Y > 1):
            sample("v", dist.Delta(x, -(x**2)).expand([4]))
        sample("w", dist.Delta(x * Y, x, event_dim=1))
        scan(lambda c, y: (sample("u", dist.Delta(c + x, y * x)), None), 0.0, Y)
        scan(lambda c, y: (sample("plain", dist.Delta(c + x)), None), 0.0, Y)

    assert_density_of_x(model, lambda x: -4 * x**2 + x + Y.sum() * x)
    assert "plain" not in [f.place.name for f in read_model(model, {}, ()).factors]


def test_open_ends_of_intervals_may_hold_anything():
    def model(y):
        law = dist.Weibull(sample("x", dist.Uniform(0, 2)), 2.0)
        sample("y", dist.IntervalCensoredDistribution(law, np.r_[1, 0], np.r_[0, 1]), obs=y)

    def expected(x):
        law = stats.weibull_min(2, scale=x)
        return law.logcdf(0.5) + law.logsf(0.7)

    for low, high in [(0, np.inf), (np.nan, np.nan), (-np.inf, -1)]:
        assert_density_of_x(model, expected, {"y": np.array([[low, 0.5], [0.7, high]])})


def test_a_model_gets_the_key_that_numpyros_mcmc_gives():
    def model():
        factor("f", sample("x", dist.Uniform(0, 2)) * jax.random.normal(numpyro.prng_key()))

    assert_density_of_x(model, lambda x: x * jax.random.normal(jax.random.key(0)))


@pytest.mark.parametrize("in_loop", [False, True])
def test_callbacks_keep_64_bits_on_any_thread(in_loop):
    def called(x):
        like = jax.ShapeDtypeStruct((), x.dtype)
        return jax.pure_callback(lambda x, k: (x - 1) * k, like, x, 2**40, vmap_method="sequential")

    def model():
        x = sample("x", dist.Uniform(0, 2))
        factor("f", lax.cond(x > 0, called, lambda x: x, x) if in_loop else called(x))

    read = read_model(model, {}, ())
    compiled = jax.jit(lambda x: log_density(read.terms, read.sites[0].entries(x)))
    with ThreadPoolExecutor(1) as pool:
        for_process = pool.submit(lambda: jax.config.jax_enable_x64).result()
    jax.config.update("jax_enable_x64", False)
    try:
        assert compiled(1 + 2.0**-35) - compiled(1.0) == 32
    finally:
        jax.config.update("jax_enable_x64", for_process)


def forward(model, count):
    """Draws of the childless sites of a model that has no others."""
    read = read_model(model, {}, ())

    def draw(key):
        env = {read.key: key}
        for site, node in read.childless:
            env[site.variable] = graph.evaluate(node, env)
        return {site.name: env[site.variable] for site, _ in read.childless}

    return jax.jit(lambda keys: lax.map(draw, keys))(jax.random.split(jax.random.key(0), count))


@pytest.mark.parametrize("mixed", [False, True])
def test_counts_add_up_to_a_random_total(mixed):
    def model():
        n, probs = sample("n", dist.Poisson(10.0)), np.array([0.5, 0.3, 0.2])
        sample("x", dist.DirichletMultinomial(probs, n) if mixed else dist.Multinomial(n, probs))

    draws = forward(model, 2000)
    np.testing.assert_array_equal(draws["x"].sum(-1), draws["n"])
    z = (draws["x"].mean(0) - np.array([5, 3, 2])) / draws["x"].std(0) * np.sqrt(2000)
    assert np.abs(z).max() < 4


@pytest.mark.slow
@pytest.mark.parametrize(
    "law",
    [
        lambda p: dist.Bernoulli(p),
        lambda p: dist.Bernoulli(logits=np.log(p / (1 - p))),
        lambda p: dist.Categorical(np.array([p, 1 - p])),
    ],
)
def test_rare_outcomes_stay_rare_in_float32(law):
    def model():
        sample("rare", law(1e-10).expand([10**6]))
        sample("common", law(0.7).expand([1000]))

    with jax.enable_x64(False):
        draws = jax.tree.map(np.asarray, forward(model, 40))
    flip = "Categorical" in type(law(0.5)).__name__
    assert np.count_nonzero(draws["rare"] != flip) == 0  # NumPyro's own would give about 5.
    assert abs(np.mean(draws["common"] != flip) - 0.7) < 4 * np.sqrt(0.21 / 40_000)


@pytest.mark.parametrize("known_put_in", [False, True])
def test_a_masked_parent_of_unmasked_children_is_warned_of(known_put_in):
    seen = np.array([[0, 1], [1, 0], [0, 1]])

    def model():
        survives = sample("survives", dist.Uniform())

        def step(carry, y):
            alive, is_marked = carry
            with handlers.mask(mask=is_marked):
                alive = sample("alive", dist.Bernoulli(survives * alive))
                sample("y", dist.Bernoulli(0.5 * alive), obs=y)
            alive = jnp.where(is_marked, alive, 1) if known_put_in else alive
            return (alive, is_marked | (y == 1)), None

        scan(step, (jnp.ones(2, int), jnp.zeros(2, bool)), seen)

    with warnings.catch_warnings(record=True, action="always") as caught:
        read_model(model, {}, ())
    texts = [str(each.message) for each in caught if each.category is ModelWarning]
    assert [text[:12] for text in texts] == ([] if known_put_in else ["Site 'alive'"])


def test_sine_normaliser_is_numpyros():
    a, b, weight = np.meshgrid([1e-3, 0.7, 40, 300, 5000], [2.0, 90], [0, 0.5, 0.99, 1.5])
    law = dist.SineBivariateVonMises(0, 0, a, b, weighted_correlation=weight, validate_args=False)
    found = jax.jit(log_sine_normaliser)(np.stack([a, b]), weight * np.sqrt(a * b))
    np.testing.assert_allclose(found, jax.jit(lambda: law.norm_const)(), rtol=0, atol=1e-4)


def test_long_series_for_each_row_take_little_memory_to_plan():
    def model():
        rates = sample("rates", dist.HalfNormal().expand([2]))
        rate = rates[sample("z", dist.Bernoulli(0.5).expand([100]))]
        series = rate[:, None, None] * np.arange(1000.0) + np.arange(200.0)[:, None]
        factor("f", jnp.sin(series).sum((1, 2)))

    tracemalloc.start()
    gj.derive(model)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100 * 1000 * 200  # One byte for each term.


def test_a_model_that_runs_only_in_32_bits_is_widened():
    with jax.enable_x64(False):
        start = jnp.zeros(()), jnp.zeros((), int)

    def model(y):
        x, z = sample("x", dist.Uniform(0, 2)), sample("z", dist.Bernoulli(0.5))
        total, _ = lax.fori_loop(0, 2, lambda _, c: (c[0] + x, z), start)
        factor("f", 1e9 * (total - 2) * (y == 0.1).sum())
        sample("y", dist.Normal(), obs=y)

    read = read_model(model, {"y": np.array([0.1, np.nan])}, ["x", "z"])
    logs = [density(read, x=x, z=0) for x in (1, 1 + 1e-9)]
    assert logs[1] - logs[0] == pytest.approx(2, rel=1e-5)
    with pytest.raises(gj.ModelError, match="only in 32 bits"):
        read_model(model, {"y": 1e8 + Y}, ())


@pytest.mark.parametrize("array", [np.asarray, jnp.asarray])
def test_gaps_in_float32_data_are_filled_in_float64(array):
    def model(y):
        factor("f", 1e9 * (sample("y", dist.Uniform(0, 2), obs=y)[0] - 1))

    read = read_model(model, {"y": array(np.float32([np.nan, 1]))}, ())
    assert density(read, y_missing=1 + 1e-9) - density(read, y_missing=1) == pytest.approx(1)
    assert read.completed["y"].dtype == np.float64
