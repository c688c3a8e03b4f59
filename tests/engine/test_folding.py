"""Folding whole graphs in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from derive.expressions import BENT, LINEAR, random_expression

from gibbs_jax.engine import folding, graph
from gibbs_jax.steps import links

MATRIX = np.array([[2.0, 0.6], [0.6, 1.0]])


def assert_folds_like_jax(function, *arrays):
    variables = [graph.variable(x) for x in arrays]
    found = folding.fold(
        graph.trace(function, *variables), dict(zip(variables, arrays, strict=True))
    )
    expected = jax.jit(function)(*arrays)
    for k, (a, b) in enumerate(zip(*map(jax.tree.leaves, (found, expected)), strict=True)):
        np.testing.assert_allclose(a, b, rtol=1e-10, atol=1e-12, strict=True, err_msg=f"result {k}")


def test_random_expressions():
    functions = [random_expression(seed)[0] for seed in range(24)]

    def everything(x, z):
        return [f(x, x.T, z) for f in LINEAR + BENT], [f(x, z) for f in functions]

    assert_folds_like_jax(
        everything, np.random.default_rng(0).normal(size=(3, 3)), np.array([1, 2, 1])
    )


def test_data_are_folded_once_and_variables_never():
    x, data = graph.variable(MATRIX), graph.trace(jnp.log, graph.constant(MATRIX))
    total = x + data
    folding.fold([total, data], {x: MATRIX})
    assert total.value is None and folding.fold(data) is data.value


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_atoms_fold_without_jax(dtype, monkeypatch):
    monkeypatch.delattr("gibbs_jax.engine.interpreter._in_jax")
    x = np.array([-40, -13, -1, 0, 2, 50], dtype)
    with jax.enable_x64(dtype == np.float64):
        source = graph.variable(x)
        atoms = [graph.atom(f.__name__, f, source) for f in (links.softplus, links.log_ndtr)]
        found = np.array(folding.fold(atoms, {source: x}))
    exact = np.logaddexp(0, x.astype(float)), scipy.special.log_ndtr(x.astype(float))
    assert found.dtype == dtype
    np.testing.assert_allclose(found, exact, rtol=20 * np.finfo(dtype).eps)


def test_cached_calls_are_not_shared_between_meshes():
    def through_graph(x):
        data = graph.constant(np.float32(2))
        return x * graph.evaluate(graph.call(jnp.broadcast_to, data, (3,)) + 1.0, {})

    for axis in ("first", "second"):
        mesh = jax.make_mesh((1,), (axis,), axis_types=(jax.sharding.AxisType.Auto,))
        mapped = jax.shard_map(
            through_graph, mesh=mesh, in_specs=jax.P(axis), out_specs=jax.P(axis)
        )
        np.testing.assert_array_equal(jax.jit(mapped)(np.ones(3, np.float32)), [3, 3, 3])


def test_cached_calls_tell_equal_arguments_apart():
    x = graph.constant(np.ones(2, int))
    products = [folding.fold(graph.call(jnp.multiply, x, k)) for k in (0, 0.0, -0.0)]
    assert [(y.dtype.kind, np.signbit(y[0])) for y in products] == [("i", 0), ("f", 0), ("f", 1)]
