"""Staging, blocks, groups and chunks must not change a draw beyond rounding."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from jax import lax
from jax.tree_util import Partial

import gibbs_jax as gj
from gibbs_jax.engine import graph
from gibbs_jax.engine.tracing import chain_keys

pytestmark = pytest.mark.filterwarnings("ignore::gibbs_jax.ConvergenceWarning")

DATA = np.random.default_rng(0).normal(size=(40, 3))
START = {"x": np.array([0.1, 0.2, 0.3]), "y": np.ones(3), "_frozen": np.array([1.0, -2.0, 0.5])}
SOURCES = ["x", "y", "_frozen", "data", "noise", "scalar noise", "number"]
OPERATIONS = {
    "add": jnp.add,
    "multiply": jnp.multiply,
    "nested jit": lambda a, b: jax.jit(jnp.subtract)(a, jnp.cos(b)),
    "matrix": lambda a, b: jnp.sin(DATA @ a).mean() * b,
    "wide": lambda a, b: jnp.tanh(jnp.outer(np.linspace(-1, 1, 3000), a) + b).mean(0),
    "sort": lambda a, b: jnp.sort(a) + b,
    "scatter": lambda a, b: b.at[(3 * jnp.abs(jnp.tanh(a))).astype(int)].add(a),
    "branch": lambda a, b: lax.cond(a[0] > 0.55, lambda: b, lambda: -b),
    "loop": lambda a, b: lax.while_loop(lambda c: c @ c > 0.3, lambda c: c / 2, a) + b,
    "scan": lambda a, b: lax.scan(lambda c, e: (c / 2 + e, c), a[0], b)[1],
}
expressions = st.recursive(
    st.sampled_from(SOURCES),
    lambda inner: st.tuples(st.sampled_from(list(OPERATIONS)), inner, inner),
    max_leaves=6,
)


def update(site, expression):
    def step(data, key, state):
        noise = gj.random.uniform(key, (4,))
        sources = {**state, "data": jnp.exp(data).mean(0), "number": jnp.arange(3.0)}
        sources |= {"noise": noise[:3], "scalar noise": jnp.full(3, noise[3])}

        def value(term):
            if isinstance(term, str):
                return sources[term]
            return OPERATIONS[term[0]](value(term[1]), value(term[2]))

        # A contraction, so that rounding errors do not grow along the chain.
        return {**state, site: 0.1 * jnp.tanh(value(expression) / 4) + noise[1:]}

    return Partial(step, DATA)


def plain(sweep, start, chain, sweeps):
    key = chain_keys(np.int64(0), chain)[1]

    def body(state, iteration):
        state = sweep(gj.random.fold_in(key, iteration), state)
        return state, state

    return lax.scan(body, start, np.arange(sweeps))[1]


@settings(max_examples=8)
@given(expressions, expressions, st.sampled_from([1, 3]))
@example(("loop", ("matrix", "noise", "_frozen"), "y"), ("scan", "noise", ("sort", "data", "x")), 1)
@example(("wide", "noise", "y"), ("branch", ("wide", "noise", "number"), "x"), 3)
@example(("scatter", "x", "y"), ("scatter", "y", ("branch", "x", "noise")), 3)
def test_generated_sweeps(first, second, thinning):
    sweep = gj.compose(update("x", first), update("y", second))
    sizes = {"num_samples": 100, "num_warmup": 7, "num_chains": 2, "thinning": thinning}
    with jax.enable_x64(True):  # `sample` needs no flag, but the other two follow it.
        expected = jax.jit(lambda: plain(sweep, START, 1, 7 + 100 * thinning))()
        expected, pure = jax.device_get((expected, gj.run(0, sweep, START, **sizes)[0]))
    fit = gj.sample(0, gj.Sampler(START, sweep), progress=False, **sizes)
    for draws in fit.draws, pure:
        for site in "xy":
            kept = expected[site][6 + thinning :: thinning]
            np.testing.assert_allclose(draws[site][1], kept, rtol=1e-10, atol=1e-12)


def test_a_chains_draws_depend_on_neither_groups_nor_cores_nor_rounds(monkeypatch):
    sweep = gj.compose(update("x", ("multiply", "y", "_frozen")), update("y", "x"))
    sampler = gj.Sampler(START, sweep, values=lambda state: {"z": state["x"] @ DATA.T})

    def draws(num_chains, cores):
        monkeypatch.setattr("gibbs_jax.driver.runner.available_cores", lambda: cores)
        return gj.sample(0, sampler, num_chains=num_chains, progress=False).draws["z"]

    few, grouped = draws(3, cores=1), draws(67, cores=2)
    np.testing.assert_allclose(grouped[:3], few, rtol=1e-10, atol=1e-12)
    assert len(np.unique(grouped[:, -1, 0])) == 67
    monkeypatch.setattr("gibbs_jax.driver.runner._ROUND_SECONDS", 0)
    monkeypatch.setattr("gibbs_jax.driver.runner._SECONDS_PER_GROUP", 1e-4)
    np.testing.assert_array_equal(draws(3, cores=3), few)
    monkeypatch.undo()
    monkeypatch.setattr("gibbs_jax.driver.compiler.platform_of", lambda _: "gpu")
    monkeypatch.setattr("gibbs_jax.driver.layout._ACCELERATOR_BYTES", (2**20, 2**22))
    np.testing.assert_allclose(draws(3, cores=1), few, rtol=1e-10, atol=1e-12)


def test_a_diagonal_does_not_keep_chains_from_their_groups():
    """JAX traces it with a branch for another platform, and branches do not suit `vmap`."""
    node = graph.trace(jnp.diagonal, graph.variable(jnp.eye(3)))
    assert not any(graph.contains(x, {"cond"}) for x in graph.ancestors(node))
