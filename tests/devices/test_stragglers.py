"""Loops written for an accelerator give each member its own result, with less waiting."""

from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from gibbs_jax import random
from gibbs_jax.engine import stragglers
from gibbs_jax.engine.accelerator import on_platform
from gibbs_jax.steps import nuts
from gibbs_jax.steps.slice import slice_update

KEYS = random.split(jax.random.key(0), 2048)


@pytest.fixture(params=["light", "heavy"])
def weight(request, monkeypatch):
    monkeypatch.setattr(stragglers, "LIGHT_ELEMENTS", 2**40 if request.param == "light" else 0)
    return request.param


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


@pytest.mark.parametrize("shape", [(), (601,), (200, 3), (2, 70)])
def test_every_member_ends_as_under_plain_vmap(weight, shape):
    def mapped(function):
        for _ in shape:
            function = jax.vmap(function, (0, 0, None))
        return jax.jit(function)

    size = int(np.prod(shape))
    numbers = np.arange(13, 13 + size).reshape(shape)
    arguments = KEYS[:size].reshape(shape), numbers, np.array([1, 10, 100, 1000])
    expected, found = (mapped(f)(*arguments) for f in (collatz, on_platform("gpu", collatz)))
    jax.tree.map(np.testing.assert_array_equal, found, expected)


def counted(monkeypatch, function):
    """The results for many keys, and the work done: trips, and turns made and turns needed."""
    counts, repeat = Counter(), stragglers.repeat

    def counting(turn, fixed, carry, leave=0):
        def note(going):
            counts.update(made=going.size, needed=going.sum())
            counts.update(trips=1 / (stragglers.TURNS if turn.is_light else 1))

        def step(fixed, carry):
            jax.debug.callback(note, turn.test(fixed, carry))
            return turn.step(fixed, carry)

        return repeat(turn._replace(step=step), fixed, carry, leave)

    with monkeypatch.context() as patch:
        patch.setattr(stragglers, "repeat", counting)
        results = jax.block_until_ready(jax.jit(jax.vmap(on_platform("gpu", function)))(KEYS))
        jax.effects_barrier()
    return results, counts


def sliced(key):
    first, second = random.split(key)
    return slice_update(first, lambda x: -(x**2) / 2, random.normal(second), 20.0)


def gamma(key):
    return random.gamma(key, 0.5)


def test_a_light_rejection_loop_makes_one_trip(monkeypatch):
    draws, counts = counted(monkeypatch, gamma)
    np.testing.assert_allclose(draws, jax.jit(jax.vmap(gamma))(KEYS), rtol=1e-12)
    assert counts["needed"] > 20
    assert counts["trips"] == 1


def test_a_heavy_slice_does_under_twice_the_work_that_is_needed(monkeypatch):
    monkeypatch.setattr(stragglers, "LIGHT_ELEMENTS", 0)
    draws, counts = counted(monkeypatch, sliced)
    monkeypatch.setattr(stragglers, "SHRINKAGES", ())
    plain, waiting = counted(monkeypatch, sliced)
    np.testing.assert_allclose(draws, plain, rtol=1e-12)
    assert counts["needed"] >= waiting["needed"]  # Spare places may repeat a member.
    assert counts["made"] < 2 * waiting["needed"] < 0.5 * waiting["made"]


@pytest.mark.slow
def test_nuts_trees_are_the_same_in_a_shrinking_batch():
    def update(key):
        x = random.normal(random.fold_in(key, 9), (3,))
        return nuts.update(key, lambda x: -jnp.sum(x**4), x, nuts.start(x), False)[0]

    expected, found = (
        jax.jit(jax.vmap(f))(KEYS[:80]) for f in (update, on_platform("gpu", update))
    )
    np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-12)
