"""Frames of effects change their stand-ins in warm-up, under a metric that is learnt in them."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import sample

import gibbs_jax as gj
from gibbs_jax.problem.coordinates import Coordinates
from gibbs_jax.problem.frames import Frames

pytestmark = [pytest.mark.x64, pytest.mark.slow]


def counts():
    effects = sample("a", dist.Normal(0, sample("sd", dist.HalfNormal(1))).expand([4]))
    sample("y", dist.Poisson(jnp.exp(effects)), obs=np.array([0, 3, 20, 50]))


def test_a_settled_frame_keeps_its_scale_and_stays_exact():
    model = gj.derive(counts).reading
    coordinates = Coordinates(model.sites, model.terms)
    frames, z = Frames(coordinates), np.random.default_rng(0).normal(size=5) / 2

    def plain(z, stand_ins):
        return coordinates.flatten(frames.at(z, {}, stand_ins)[0])

    @jax.jit
    def results(z):
        old = frames.start({})
        env, gradient = frames.at(z, {}, old)[0], jax.grad(frames.density({}, old))(z)
        new = frames.tuned(env, old, z, gradient, jnp.array(100.0))
        moved, jacobian = frames.at(z, {}, new)
        jacobian -= coordinates.at(plain(z, new), {})[1]
        matrices = [jax.jacfwd(plain)(z, own) for own in (old, new)]
        return new["a"]["curvature"], frames.flatten(moved, new), jacobian, *matrices

    curvature, back, jacobian, before, after = results(z)
    assert curvature.max() > 0.1
    np.testing.assert_allclose(np.diag(after), np.diag(before))
    np.testing.assert_allclose(back, z)
    assert jacobian == pytest.approx(np.linalg.slogdet(after)[1])
