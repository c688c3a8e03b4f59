"""NumPy's rules for the primitives agree with JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from derive.expressions import BENT, LINEAR, random_expression
from jax import lax
from jax.scipy import special

from gibbs_jax.engine import folding, graph
from gibbs_jax.steps import links

EDGES = np.array([-np.inf, -2.5, -1, -0.0, 0, 0.5, 1, 3, 1e30, np.inf, np.nan])
WHOLE = np.array([-7, -2, 0, 3, 8], np.int32)
CUBE = np.arange(24.0).reshape(2, 3, 4) - 5
MATRIX = np.array([[2.0, 0.6], [0.6, 1.0]])
UNARY = "abs sign floor ceil exp log log1p expm1 sqrt rsqrt square tanh neg is_finite logistic erf"
BINARY = "add sub mul div max min pow rem eq ne lt le gt ge"


def assert_folds_like_jax(function, *arrays):
    variables = [graph.variable(x) for x in arrays]
    found = folding.fold(
        graph.trace(function, *variables), dict(zip(variables, arrays, strict=True))
    )
    expected = jax.jit(function)(*arrays)
    for k, (a, b) in enumerate(zip(*map(jax.tree.leaves, (found, expected)), strict=True)):
        np.testing.assert_allclose(a, b, rtol=1e-10, atol=1e-12, strict=True, err_msg=f"result {k}")


def test_elementwise_rules_at_the_edges():
    def everything(a, b):
        unary = [getattr(lax, name)(a) for name in UNARY.split()]
        binary = [getattr(lax, name)(a, b) for name in BINARY.split()]
        return unary, binary, lax.clamp(0.0, a, 1.0), a**-2, a.astype(int), a.astype(bool)

    assert_folds_like_jax(everything, *np.meshgrid(EDGES, EDGES))


@pytest.mark.parametrize("divisor", [3, -2, 0])
def test_integer_rules(divisor):
    def everything(a, b):
        return lax.div(a, b), lax.rem(a, b), a // b, a % b, a & b, ~a, a**3, a.sum(), a @ b

    assert_folds_like_jax(everything, WHOLE, np.full(5, divisor, np.int32))


@pytest.mark.parametrize("at", [[1, 0, 1], [-1, 1, 0], [5, 0, -9]])
def test_indexing_in_and_out_of_range(at):
    def everything(x, at):
        return [
            x[at],
            x[:, at, at],
            x[at[0], :, 1:3],
            jnp.take(x, at, axis=2),
            x.at[at].get(mode="fill", fill_value=7.0),
            jax.vmap(lambda row, k: row[k], (1, 0))(x, at),
            x.at[:, at].add(x),
            x.at[at[:2]].set(x[::-1]),
            jax.vmap(lambda row, k: row.at[k].add(1.0), (1, 0))(x, at),
            lax.dynamic_slice(x, at, (1, 2, 2)),
            lax.dynamic_update_slice(x, x[:1, :2], at),
        ]

    assert_folds_like_jax(everything, CUBE, np.array(at))


def test_shapes_and_linear_algebra():
    def everything(x, m):
        q, r = jnp.linalg.qr(x[0].T + jnp.eye(4, 3))
        values, vectors = jnp.linalg.eigh(m)
        return [
            jnp.einsum("ijk,ilk->ilj", x, x),
            lax.dot_general(x, x, (((0,), (0,)), ((2,), (2,)))),
            lax.pad(x, 1.0, [(1, 0, 0), (-1, 2, 0), (0, 0, 1)]),
            lax.cumsum(x, 1, reverse=True),
            lax.reshape(x, (6, 4), (1, 0, 2)),
            [x.prod(1), x.max((0, 2)), x.min(), (x > 0).all(0), (x > 0).any(), x[:0].sum(0)],
            [jnp.unstack(x, axis=1), x[:, ::2], jnp.arange(5), special.gammaln(x + 5.5)],
            [
                q @ r,
                (vectors * values) @ vectors.T,
                jnp.linalg.cholesky(m),
                jnp.linalg.cholesky(-m),
            ],
            [lax.linalg.triangular_solve(m, m, lower=k % 2, transpose_a=k > 1) for k in range(4)],
        ]

    assert_folds_like_jax(everything, CUBE, MATRIX)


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
