"""`sample` and `run` as they are laid out for a GPU, run on the CPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from devices.samplers import assert_same, breaking, by_hand

import gibbs_jax as gj
from gibbs_jax.driver.layout import Capacity
from gibbs_jax.driver.runner import Runner

pytestmark = pytest.mark.filterwarnings("ignore::gibbs_jax.ConvergenceWarning")
SHORT = {"num_samples": 300, "num_warmup": 10, "num_chains": 150, "progress": False}


@pytest.fixture(scope="module")
def on_the_cpu():
    return gj.sample(0, by_hand(), **SHORT)


@pytest.fixture
def groups(monkeypatch):
    """The number of groups in each run."""
    found, sample = [], Runner.sample

    def noting(self, *arguments, **options):
        found.append(len(self.position.groups))
        return sample(self, *arguments, **options)

    monkeypatch.setattr(Runner, "sample", noting)
    return found


def test_the_draws_are_those_of_the_cpu(on_the_cpu, as_accelerator, groups):
    jax.config.update("jax_transfer_guard", "disallow")  # The context would miss the workers.
    try:
        fit = gj.sample(0, by_hand(), **SHORT)
    finally:
        jax.config.update("jax_transfer_guard", None)
    assert groups == [1]
    assert_same(fit.draws, on_the_cpu.draws)
    assert_same(fit.last_state, on_the_cpu.last_state)


@pytest.mark.slow
@pytest.mark.x64
def test_run_gives_them_too_even_under_shard_map(on_the_cpu, as_accelerator):
    sampler, mesh = by_hand(), jax.sharding.Mesh(jax.devices()[:1], "seed")

    def draws(key):
        options = {"num_warmup": 10, "num_chains": 150, "keep": sampler.values}
        return gj.run(key[0], sampler.sweep, sampler.init, 300, **options)[0]

    mapped = jax.shard_map(draws, mesh=mesh, in_specs=jax.P("seed"), out_specs=jax.P("seed"))
    assert_same(jax.jit(mapped)(jax.random.key(0)[None]), on_the_cpu.draws)


def test_a_nan_is_traced_to_its_chain(as_accelerator):
    with pytest.raises(FloatingPointError, match="iteration 17 of chain 2"):
        gj.sample(0, breaking(2, 17), num_warmup=0, progress=False)


def hungry():
    """Each chain needs an array of 2 MB in every sweep."""

    def sweep(key, x):
        return jnp.cumsum(jnp.sin(x * jnp.arange(2**18)))[-7:].mean() + gj.random.normal(key)

    return gj.Sampler(gj.random.normal, sweep)


@pytest.mark.slow
@pytest.mark.parametrize("guesses", [True, False], ids=["by the graph", "by the compiler"])
def test_groups_are_split_to_fit_the_memory(monkeypatch, as_accelerator, groups, guesses):
    options = {"num_samples": 1, "num_warmup": 0, "num_chains": 19, "progress": False}
    whole = gj.sample(0, hungry(), **options)
    monkeypatch.setattr("gibbs_jax.driver.compiler.memory_limit", lambda _: 30_000_000 + guesses)
    if not guesses:
        monkeypatch.setattr(Capacity, "guess", lambda _: 19)
    split = gj.sample(0, hungry(), **options)
    assert groups[0] == 1 < groups[1] < 19
    assert_same(split.draws, whole.draws)


@pytest.mark.parametrize(("limit", "num_chains"), [(10**6, 1), (10**6, 10**5)])
def test_what_cannot_fit_is_refused(monkeypatch, as_accelerator, limit, num_chains):
    monkeypatch.setattr("gibbs_jax.driver.compiler.memory_limit", lambda _: limit)
    with pytest.raises(MemoryError, match=f"{num_chains:,} chains need .* on each device"):
        gj.sample(0, hungry(), num_samples=1, num_chains=num_chains, progress=False)


def test_side_effects_survive(as_accelerator):
    seen = []

    def sweep(key, x):
        jax.debug.callback(seen.append, x)
        return x + 1

    gj.run(0, sweep, 0, 3, num_chains=1)
    jax.effects_barrier()
    np.testing.assert_array_equal(seen, [0, 1, 2])
