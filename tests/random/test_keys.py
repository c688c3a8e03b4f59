import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gibbs_jax import random
from gibbs_jax.random._threefry import threefry

WORD = st.integers(0, 2**32 - 1).map(np.uint32)


@pytest.mark.parametrize(
    ("inputs", "expected"),
    [
        ((0, 0, 0, 0), (0x6B200159, 0x99BA4EFE)),
        ((0xFFFFFFFF,) * 4, (0x1CB996FC, 0xBB002BE7)),
        ((0x13198A2E, 0x03707344, 0x243F6A88, 0x85A308D3), (0xC4923A9C, 0x483DF7A0)),
    ],
)
def test_threefry_gives_the_known_answers(inputs, expected):
    assert tuple(map(int, threefry(*map(np.uint32, inputs)))) == expected


@settings(max_examples=25)
@given(WORD, WORD, WORD)
def test_keys_and_bits_equal_those_of_jax(high, low, data):
    key = np.array([high, low])
    for name, argument in [("split", (2, 3)), ("fold_in", data), ("bits", (5,))]:
        ours, theirs = (getattr(library, name)(key, argument) for library in (random, jax.random))
        np.testing.assert_array_equal(ours, theirs, strict=True)


def test_typed_and_raw_keys_agree(dtype):
    typed, raw = jax.random.key(3), jax.random.PRNGKey(3)
    np.testing.assert_array_equal(jax.random.key_data(random.split(typed)), random.split(raw))
    assert random.fold_in(typed, 1).dtype == typed.dtype
    assert random.normal(typed) == random.normal(raw)


def test_keys_of_another_generator_work():
    key = jax.random.key(3, impl="rbg")
    first, second = random.split(key)
    assert first == jax.random.split(key)[0]
    assert random.normal(first) != random.normal(second)


def test_bad_arguments_are_named():
    key = jax.random.key(0)
    with pytest.raises(TypeError, match=r"jax\.random\.key"):
        random.normal(0)
    with pytest.raises(ValueError, match="vmap"):
        random.normal(random.split(key))
    with pytest.raises(ValueError, match=r"gamma.*shape=\(2,\).*a has shape \(3,\)"):
        random.gamma(key, np.ones(3), (2,))
    with pytest.raises(ValueError, match="float32 or float64"):
        random.normal(key, dtype=np.float16)
    with pytest.raises(ValueError, match="at most"):
        jax.eval_shape(lambda: random.normal(key, (2**16, 2**16)))
