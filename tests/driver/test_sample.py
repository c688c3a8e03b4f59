"""The driver, tested exactly with steps that count."""

import signal
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback
from jax.tree_util import Partial

import gibbs_jax as gj

pytestmark = pytest.mark.filterwarnings("ignore::gibbs_jax.ConvergenceWarning")
sample = lambda *args, **options: gj.sample(0, *args, **{"progress": False, **options})  # noqa: E731


def count(key, state):
    return {**state, "n": state["n"] + 1}


def independent(key, state):
    return {**state, "x": gj.random.uniform(key)}


@pytest.fixture(params=[1, 2])
def cores(request, monkeypatch):
    monkeypatch.setattr("gibbs_jax.driver.runner.available_cores", lambda: request.param)


@pytest.fixture
def compilations():
    seen = []

    def listen(event, seconds, **_):
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.parametrize("thinning", [1, 3])
@pytest.mark.parametrize("size", [1, 5000], ids=["kept after the loop", "kept in the loop"])
def test_every_draw_lands_in_its_place_over_many_fills_of_the_buffers(size, thinning):
    def values(state):
        return {"first": state["n"][0], "wide": state["n"].mean() + np.arange(500)}

    sampler = gj.Sampler({"n": np.zeros(size)}, count, values=values)
    fit = sample(sampler, num_samples=1300, num_warmup=11, num_chains=2, thinning=thinning)
    expected = np.broadcast_to(11 + thinning * np.arange(1, 1301), (2, 1300))
    np.testing.assert_array_equal(fit.draws["first"], expected)
    np.testing.assert_allclose(fit.draws["wide"], expected[..., None] + np.arange(500))
    assert (fit.iterations, fit.num_samples, fit.num_chains) == (expected.max(), 1300, 2)
    np.testing.assert_array_equal(fit.last_state["n"], np.full((2, size), fit.iterations))


def test_keep_names_sites():
    sampler = gj.Sampler({"n": 0, "pair": (1.0, 2.0), "_hidden": 0}, count)
    assert list(sample(sampler).draws) == ["n", "pair.0", "pair.1"]
    assert list(sample(sampler, keep="n").draws) == ["n"]
    with pytest.raises(ValueError, match=r"keep names 'm'.*n, pair.0, pair.1"):
        sample(sampler, keep=["n", "m"])


def test_values_may_draw_from_a_key_in_the_state():
    def values(state):
        return {"x": gj.random.uniform(state["_key"])}

    def step(key, state):
        return {"_key": key}

    step.report = lambda state: {"last": values(state)["x"]}
    fit = sample(gj.Sampler({"_key": jax.random.key(1)}, step, values=values))
    direct = sample(gj.Sampler({"x": 0.0}, independent))
    np.testing.assert_array_equal(fit.draws["x"], direct.draws["x"])
    np.testing.assert_array_equal(fit.stats["last"], direct.draws["x"][:, -1])


def test_the_fit_holds_what_continues_its_chains():
    fit = sample(gj.Sampler({"x": 0.0}, independent), num_samples=10)
    key = gj.random.fold_in(jax.random.wrap_key_data(fit.chain_keys[2]), fit.iterations - 1)
    assert gj.random.uniform(key) == fit.draws["x"][2, -1] == fit.last_state["x"][2]


def test_tuning_stops_with_warm_up_and_failures_are_reported():
    def step(key, state):
        return {**state, "n": state["n"] + jnp.sqrt(state["_tuning"])}

    step.prepare = lambda state: {"_tuning": 0.0, **state}
    step.warmup = lambda key, state: {**state, "_tuning": state["_tuning"] + 1}
    step.report = lambda state: {"n: divergences": state["_tuning"], "n: failures": 0 * state["n"]}
    with pytest.warns(gj.ConvergenceWarning, match="n: divergences: 36") as caught:
        fit = sample(gj.Sampler({"n": 0.0}, gj.compose(step)), num_samples=3, num_warmup=9)
    assert "failures" not in str(caught[0].message)
    np.testing.assert_array_equal(fit.draws["n"], [[3, 6, 9]] * 4)
    np.testing.assert_array_equal(fit.stats["n: divergences"], [9] * 4)


def test_arrays_made_in_32_bits_are_widened():
    def step(table, key, state):
        z = jnp.argmax(table + state["x"])
        return {"x": table[z] + 1e-12, "z": z}

    with jax.enable_x64(False):
        start = {"x": jnp.zeros(()), "z": jnp.zeros((), int)}
        fit = sample(gj.Sampler(start, Partial(step, jnp.arange(3.0))), num_samples=1)
    assert fit.draws["x"][0, 0] == 2 + 1e-12


def test_a_second_call_compiles_nothing_and_sees_changed_data(compilations):
    def sweep(key, state):
        return {"x": state["x"] + jnp.sum(table) + scale * 0 * gj.random.uniform(key)}

    table, scale = np.ones(3), 17.0
    assert sample(gj.Sampler({"x": 0.0}, sweep), num_warmup=1).draws["x"][0, 0] == 6
    assert compilations
    compilations.clear()
    table[:] = 2
    fit = sample(gj.Sampler({"x": 0.0}, sweep), num_samples=5000, num_warmup=0, num_chains=3)
    assert fit.draws["x"][0, 4] == 30
    assert not compilations
    scale = np.inf
    with pytest.raises(FloatingPointError):
        sample(gj.Sampler({"x": 0.0}, sweep))


def test_the_persistent_cache_is_filled(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    names = [name for name in jax.config.values if "_cache_" in name]
    settings = {name: getattr(jax.config, name) for name in names}
    try:
        folder = gj.use_compilation_cache()
        sample(gj.Sampler({"cached": 0.0}, lambda key, state: {"cached": state["cached"] + 1}))
    finally:
        for name, value in settings.items():
            jax.config.update(name, value)
        jax.experimental.compilation_cache.compilation_cache.reset_cache()
    assert folder == tmp_path / "gibbs-jax"
    assert any("advance" in path.name for path in folder.iterdir())


@pytest.fixture
def ctrl_c():
    """A shell's background jobs start with the signal ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_ctrl_c_returns_the_draws_so_far(cores, ctrl_c):
    pressed = threading.Event()

    def press(n):
        if n == 50 and not pressed.is_set():
            pressed.set()
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    def step(key, state):
        io_callback(press, None, state["n"])
        return count(key, state)

    with pytest.warns(UserWarning, match="Interrupted"):
        fit = sample(gj.Sampler({"n": 0}, step), num_samples=10**6, num_warmup=0)
    assert fit.interrupted
    assert 1 <= fit.num_samples <= 50
    np.testing.assert_array_equal(fit.draws["n"], [np.arange(1, fit.iterations + 1)] * 4)
    np.testing.assert_array_equal(fit.last_state["n"], [fit.iterations] * 4)


def test_the_progress_bar_counts_every_sweep(capsys):
    sample(gj.Sampler({"x": 0.0}, independent), num_samples=300, num_warmup=100, progress=True)
    assert "400/400" in capsys.readouterr().err
    sample(gj.Sampler({"x": 0.0}, independent))
    assert not capsys.readouterr().err
