"""NumPy must give what JAX gives, and compile only what is dear to interpret."""

from collections import defaultdict

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from gibbs_jax import random
from gibbs_jax.engine import graph, interpreter
from gibbs_jax.engine.folding import fold
from gibbs_jax.engine.program import Program
from gibbs_jax.engine.state import fixed_key, without_keys

EDGES = np.array([np.nan, np.inf, -np.inf, 0.5, -0.5, 1.5, -2.5, 0.49999997, 3e9, -3e9, 1e30, 0])


def elementwise(x, n):
    edges = jnp.asarray(EDGES, x.dtype)
    by = jnp.arange(n.size, dtype=n.dtype).reshape(n.shape) * 3  # some beyond the width
    return [
        [edges.astype(dtype) for dtype in (np.int32, np.uint32, np.int8, int)],
        [lax.round(edges, method) for method in lax.RoundingMethod],
        [f(n, by) for f in (lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic)],
        [lax.shift_right_logical(n[0, 0] | -8, np.int32(0)), jnp.log2(x * x), jnp.exp2(x)],
        [jnp.tan(x / 4), jnp.arctan(x), lax.optimization_barrier((x, n))],
        lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}"),
    ]


def ordering(x, n):
    edges, ties = jnp.asarray(EDGES, x.dtype), jnp.round(x)
    return [
        [jnp.argmax(ties, 0), jnp.argmin(ties, 1), jnp.argmax(edges[::-1]), jnp.argmax(x > 0)],
        [jnp.sort(edges), jnp.argsort(ties, 0), lax.sort((ties, n, x), num_keys=2)],
        [lax.top_k(ties, 3), lax.cummax(x, 1), lax.cummin(n, 0, reverse=True), lax.cumprod(x, 1)],
    ]


def moving(x, n):
    at = n[0] % 9 - 2  # some out of range
    return [
        lax.pad(x, x[0, 0], [(1, 2, 1), (-1, 3, 0)]),
        lax.pad(x, x[0, 0], [(-2, -1, 2), (2, -3, 1)]),
        [x.at[:, at].add(2 * x, mode="drop"), x.at[at[:2], 1].add(1, mode="drop")],
        [x.at[:, at].get(mode="clip"), jnp.diagonal(x)],
    ]


def solving(x, n):
    a = x[:, :4] + 5 * jnp.eye(4, dtype=x.dtype)
    return [
        lax.linalg.triangular_solve(a, x if left else x.T, left_side=left, lower=low, transpose_a=t)
        for left in (False, True)
        for low in (False, True)
        for t in (False, True)
    ]


def looping(x, n):
    def halved(value):
        return lax.while_loop(
            lambda c: c[0].max() > 0.3, lambda c: (c[0] / 2, c[1] + 1), (value, 0)
        )

    def step(total, row):
        moved = lax.switch(row[1][0] % 5 - 1, [jnp.sin, jnp.cos, lambda y: halved(y)[0]], row[0])
        return total / 2 + moved, (total, moved.sum())

    scans = [lax.scan(step, x[0], (x, n), reverse=reverse) for reverse in (False, True)]
    return jax.vmap(halved)(x * x), halved(-x * x), scans, lax.scan(step, x[0], (x[:0], n[:0]))


def drawing(x, n):
    keys = random.split(jax.random.key(n[0, 0]), 3)
    other = jax.random.key(n[0, 1].astype(int) * 1000)
    folded = lax.map(lambda key: random.fold_in(key, 7), keys[::-1])
    return keys, other, random.normal(folded[1], (5,), x.dtype), random.gamma(other, 1 + x * x)


def arguments(seed, dtype):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(4, 5)).astype(dtype), rng.integers(-(2**31), 2**31, (4, 5), np.int32)


def assert_same(found, expected, rtol):
    def compare(a, b):
        assert a.dtype == b.dtype
        if a.dtype.kind == "f":
            np.testing.assert_allclose(a, b, rtol=rtol, atol=rtol, strict=True)
        else:
            np.testing.assert_array_equal(a, b, strict=True)

    jax.tree.map(compare, *(jax.device_get(without_keys(x)) for x in (found, expected)))


@pytest.fixture
def compiled(monkeypatch):
    """The operations that were left to JAX."""
    calls = []
    for name in ("_compiled", "_in_jax"):
        original = getattr(interpreter, name)
        monkeypatch.setattr(
            interpreter, name, lambda node, x, run=original: calls.append(node.op) or run(node, x)
        )
    return calls


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("function", [elementwise, ordering, moving, solving, looping, drawing])
def test_numpy_alone_gives_what_jax_gives(function, dtype, compiled):
    with jax.enable_x64(dtype == np.float64):
        inputs = [graph.variable(x) for x in arguments(0, dtype)]
        outputs, tree = jax.tree.flatten(graph.trace(function, *inputs))
        routine, reference = interpreter.Routine(inputs, outputs), jax.jit(function)
        for seed in range(5):
            arrays, rtol = arguments(seed, dtype), 100 * np.finfo(dtype).eps
            expected = reference(*arrays)
            folded = fold(outputs, dict(zip(inputs, arrays, strict=True)))
            assert_same(tree.unflatten(folded), expected, rtol)
            with np.errstate(all="ignore"):
                run = map(interpreter.declared, outputs, routine(defaultdict(float), *arrays))
            assert_same(tree.unflatten(run), expected, rtol)
    assert not compiled


def test_long_loops_are_compiled_and_go_on_where_they_were(compiled):
    def function(x):
        total = lax.scan(lambda total, y: (total + y, None), 0.0, x)[0]
        return total, lax.while_loop(lambda c: c[0] < 10**6, lambda c: (c[0] + 1, c[1] + 2), (0, 5))

    total, counts = fold(graph.trace(function, graph.constant(np.ones(10**6))))
    assert (total, *counts) == (10**6, 10**6, 2 * 10**6 + 5)
    assert compiled == ["scan", "while"]


def test_a_loop_that_ends_by_float32_rounding_ends_at_the_same_turn():
    def turns(x):
        return lax.while_loop(lambda c: c[0] + 1 > 1, lambda c: (c[0] / 2, c[1] + 1), (x, 0))[1]

    assert fold(graph.trace(turns, graph.constant(np.ones((), np.float32)))) == 24


def test_what_has_no_rule_runs_in_jax_even_inside_a_loop(compiled):
    def function(x):
        return lax.map(lax.bessel_i0e, x) + jax.random.uniform(jax.random.key(3, impl="rbg"))

    x = np.arange(3.0)
    assert_same(fold(graph.trace(function, graph.constant(x))), jax.jit(function)(x), 1e-14)
    assert compiled.count("bessel_i0e") == 3


def test_work_on_a_fixed_key_leaves_the_program():
    program = Program.trace(lambda x: x + random.gamma(fixed_key(1), 2.0), 0.0)
    assert len(graph.ancestors(program.code.outputs)) <= 4
    np.testing.assert_allclose(program(0.0), random.gamma(jax.random.key(1), 2.0), rtol=1e-14)
