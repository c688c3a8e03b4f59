"""Every distribution of NumPyro's is read as NumPyro reads it, plain and under each wrapper.

The expected density is added up by hand from NumPyro's `log_prob` for single parameters, compiled
by JAX. By default each wrapper meets a few distributions. ALL_LAWS=1 runs the whole grid.
"""

import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import factor, handlers, plate, sample
from numpyro.contrib.control_flow import scan
from reading.laws import BEYOND_NUMPYRO, EXCUSED, LAWS, numpyros

from gibbs_jax.derive.agreement import check_density
from gibbs_jax.engine.folding import fold
from gibbs_jax.reading.reader import read_model

# Three points. Every axis has length 3, so that a mix-up of axes raises no error by itself.
A, S = np.random.default_rng(0).uniform([[[-1]], [[0.5]]], [[[1]], [[2]]], (2, 3, 3))
MASK, SCALE = np.array([True, False, True]), np.array([0.5, 2.0, 3.0])


def tiled(y, *batch):
    return np.broadcast_to(y, (*batch, *np.shape(y))).copy()


def in_plate(law, a, s, y):
    with plate("rows", 3):
        sample("y", law(a[0], s[0]), obs=tiled(y, 3))


def scaled(law, a, s, y):
    with handlers.scale(scale=SCALE), handlers.mask(mask=MASK):
        sample("y", law(a, s), obs=y)


def in_scan(law, a, s, y):
    def step(_, a):
        sample("y", law(a, s), obs=jnp.asarray(tiled(y, 3)))
        return None, None

    scan(step, None, a)


def expanded_in_scan(law, a, s, y):
    def step(_, row):
        with plate("rows", 3):
            sample("y", law(*row[:2]), obs=row[2])
        return None, None

    scan(step, None, (a, s, tiled(y, 3, 3)), reverse=True)


def with_a_gap(law, a, s, y):
    gappy = tiled(y, 3).astype(float)
    gappy[1] = np.nan
    sample("y", law(a, s), obs=gappy)


# Each statement, and the weight that it gives to the density with parameters (a[i], s[j]).
FIRST, EYE = np.outer([1, 0, 0], [1, 0, 0]), np.eye(3)
WRAPPERS = {
    "plain": (lambda law, a, s, y: sample("y", law(a[0], s[0]), obs=y), FIRST),
    "latent": (lambda law, a, s, y: sample("y", law(a, s)), EYE),
    "batch": (lambda law, a, s, y: sample("y", law(a[:, None], s), obs=y), np.ones((3, 3))),
    "expand": (lambda law, a, s, y: sample("y", law(a, s).expand([2, 3]), obs=y), 2 * EYE),
    "event": (lambda law, a, s, y: sample("y", law(a, s).to_event(1), obs=tiled(y, 3)), EYE),
    "mask": (lambda law, a, s, y: sample("y", law(a, s).mask(MASK), obs=y), MASK * EYE),
    "plate": (in_plate, 3 * FIRST),
    "scale": (scaled, MASK * SCALE * EYE),
    "missing": (with_a_gap, EYE),
    "scan": (in_scan, np.ones((3, 3))),
    "plate in scan": (expanded_in_scan, 3 * EYE),
    "jit": (
        lambda law, a, s, y: factor("y", jax.jit(lambda: law(a, s).log_prob(jnp.asarray(y)))()),
        EYE,
    ),
}
GRID = [
    (name, wrapper)
    for i, name in enumerate(sorted(LAWS.keys() & numpyros()))
    for j, wrapper in enumerate(WRAPPERS)
    if os.environ.get("ALL_LAWS") or i % (3 * len(WRAPPERS)) == 3 * j
]


@functools.cache
def single_densities(name):
    """By point, by element of `a` and by element of `s`."""
    law, y = LAWS[name]
    table = jnp.vectorize(lambda a, s: law(a, s).log_prob(jnp.asarray(y)))
    with jax.enable_x64(True):
        return np.asarray(jax.jit(table)(A[:, :, None], S[:, None, :]))


def test_every_distribution_is_covered_or_excused():
    assert numpyros() - LAWS.keys() == EXCUSED.keys()


@pytest.mark.parametrize(("name", "wrapper"), GRID)
def test_density(name, wrapper):
    (law, y), (statement, weights) = LAWS[name], WRAPPERS[wrapper]

    def model():
        flat = (
            dist.ImproperUniform(x, (3,), ())
            for x in (dist.constraints.real, dist.constraints.positive)
        )
        statement(law, *map(sample, "as", flat), y)

    with jax.enable_x64(True):
        try:
            read = read_model(model, {}, ["a", "s", "y", "y_missing"])
        except Exception as error:
            if wrapper in BEYOND_NUMPYRO.get(name, ()):
                pytest.skip("NumPyro cannot do this")
            refusals = {"latent": "cannot be updated", "missing": "cannot be partly missing"}
            assert wrapper in refusals and refusals[wrapper] in str(error), error
            return
        values = {
            x.name: np.broadcast_to(y, (3, *np.shape(y))) if x.name == "y" else y
            for x in read.sites
        }
        draws = {x.name: tiled(np.reshape(values[x.name], x.shape), 3) for x in read.sites[2:]}
        draws = {"a": A, "s": S, **draws}
        logs, found = [term.log for term in read.terms], []
        for k in range(3):
            env = {x.variable: draws[x.name][k].astype(x.variable.dtype) for x in read.sites}
            found.append(sum(map(np.sum, fold(logs, env))))
        expected = (single_densities(name) * weights).sum((1, 2))
        assert np.isfinite(expected).all()
        np.testing.assert_allclose(np.diff(found), np.diff(expected), rtol=1e-6, atol=1e-6)
        check_density(read, [], {name: x[:, None] for name, x in draws.items()}, {})
