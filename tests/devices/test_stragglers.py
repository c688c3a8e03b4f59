"""Loops written for an accelerator give each member its own result, with less waiting."""

import jax
import numpy as np
import pytest
from devices.waiting import AS_HEAVY, AS_LIGHT, AS_VMAP_DOES, counted, gamma, sliced, tree
from jax import lax

from gibbs_jax import random
from gibbs_jax.engine import stragglers
from gibbs_jax.engine.accelerator import on_platform

KEYS = random.split(jax.random.key(0), 2048)


def collatz(key, n, table):
    """Nested loops of very uneven lengths, with a key in the carry and data that are shared."""

    def step(carry):
        key, n, total = carry
        halvings, n = lax.while_loop(
            lambda c: c[1] % 2 == 0, lambda c: (c[0] + 1, c[1] // 2), (0, 3 * n + 1)
        )
        return random.fold_in(key, halvings), n, total + table[halvings % 4]

    key, _, total = lax.while_loop(lambda carry: carry[1] > 1, step, (key, 2 * n + 1, 0))
    return jax.random.key_data(key), total


@pytest.mark.parametrize(
    ("shape", "light_elements"), [((), 2**40), ((601,), 0), ((70, 3), 2**40), ((2, 70), 0)]
)
def test_every_member_ends_as_under_plain_vmap(monkeypatch, shape, light_elements):
    monkeypatch.setattr(stragglers, "LIGHT_ELEMENTS", light_elements)

    def mapped(function):
        for _ in shape:
            function = jax.vmap(function, (0, 0, None))
        return jax.jit(function)

    size = int(np.prod(shape))
    numbers = np.arange(13, 13 + size).reshape(shape)
    arguments = KEYS[:size].reshape(shape), numbers, np.array([1, 10, 100, 1000])
    expected, found = (mapped(f)(*arguments) for f in (collatz, on_platform("gpu", collatz)))
    jax.tree.map(np.testing.assert_array_equal, found, expected)


def test_a_light_rejection_loop_makes_one_trip():
    draws, work = counted(gamma, KEYS, AS_LIGHT)
    np.testing.assert_allclose(draws, jax.jit(jax.vmap(gamma))(KEYS), rtol=1e-12)
    assert work["needed"] > 20
    assert work["trips"] == 1


def test_a_heavy_slice_does_under_twice_the_work_that_is_needed():
    draws, work = counted(sliced, KEYS, AS_HEAVY)
    plain, waiting = counted(sliced, KEYS, AS_VMAP_DOES)
    np.testing.assert_allclose(draws, plain, atol=1e-6)
    assert work["made"] < 2 * waiting["needed"] < 0.5 * waiting["made"]


@pytest.mark.slow
@pytest.mark.x64
def test_nuts_trees_are_the_same_in_a_shrinking_batch():
    expected, found = (jax.jit(jax.vmap(f))(KEYS[:80]) for f in (tree, on_platform("gpu", tree)))
    np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-12)
