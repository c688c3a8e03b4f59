"""Every constrained support has coordinates in which the density and its gradient are right."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.experimental.ode import odeint
from monte_carlo import assert_moments
from numpyro import factor, sample
from numpyro.distributions import constraints
from numpyro.infer.util import potential_energy

import gibbs_jax as gj
from gibbs_jax.problem.coordinates import Coordinates
from gibbs_jax.problem.model import log_density

VECTORS = ["l1_ball", "ordered_vector", "positive_ordered_vector"]
MATRICES = ["corr_cholesky", "corr_matrix", "lower_cholesky", "positive_definite"]
MATRICES += ["positive_semidefinite", "scaled_unit_lower_cholesky", "softplus_lower_cholesky"]
LAWS = {
    **{n: dist.ImproperUniform(getattr(constraints, n), (2,), (4,)) for n in VECTORS},
    **{n: dist.ImproperUniform(getattr(constraints, n), (2,), (4, 4)) for n in MATRICES},
    "LKJCholesky": dist.LKJCholesky(4, 2.0),
    "LKJ": dist.LKJ(4, 2.0),
    "Wishart": dist.Wishart(6.0, np.eye(4)),
    "WishartCholesky": dist.WishartCholesky(6.0, np.eye(4)),
    "ZeroSumNormal": dist.ZeroSumNormal(1.0, (3, 4)),
}


@pytest.mark.x64
@pytest.mark.parametrize("name", LAWS)
def test_gradients_are_numpyros(name):
    def model():
        x, sd = sample("x", LAWS[name]), sample("sd", dist.HalfNormal())
        sample("y", dist.Normal(x, 2 + sd), obs=np.ones(x.shape))
        if x.shape[-2:] == (
            4,
            4,
        ):  # Powers and logs of the diagonal must not meet the other entries.
            diagonal = (sd * x)[..., np.arange(4), np.arange(4)]
            sample("a", dist.LogNormal(0, diagonal), obs=2.0)
            sample("b", dist.Gamma(jnp.sqrt(diagonal), diagonal**1.5), obs=2.0)

    read = gj.derive(model, textbook=True).reading
    space = Coordinates(read.sites, read.terms)

    def ours(v):
        env, jacobian = space.at(v, {})
        return log_density(space.terms, env) + jacobian

    def theirs(v):
        return -potential_energy(model, (), {}, {"x": v[:-1].reshape(space.shapes[0]), "sd": v[-1]})

    def compared(v):
        return jax.grad(ours)(v), jax.grad(theirs)(v), space.flatten(space.at(v, {})[0])

    v = np.random.default_rng(0).normal(0, 0.5, space.size)
    found, expected, back = jax.jit(compared)(v)
    np.testing.assert_allclose(found, expected, rtol=1e-7, atol=1e-9, equal_nan=False)
    np.testing.assert_allclose(back, v, atol=1e-9)


@pytest.mark.slow
def test_a_direction_matches_the_von_mises_fisher_law():
    def model():
        x = sample("x", dist.ProjectedNormal(np.zeros(3)))
        factor("pull", -2 * x[2])

    x = gj.sample(0, model, num_samples=4000, progress=False).draws["x"]
    length = 1 / np.tanh(2) - 1 / 2
    variances = np.array([length / 2, length / 2, 1 - length - length**2])
    assert_moments(x, [0, 0, -length], np.sqrt(variances))


@pytest.mark.slow
def test_correlated_sites_mix_through_an_ode_solver():
    times, y = np.array([0.0, 5, 5.2]), np.array([1.0, 0.8])

    def model():
        first, rate = sample("x", dist.Normal(0, 1).expand([2]))
        path = odeint(lambda z, _: rate, first, times)
        sample("y", dist.Normal(path[1:], 0.05), obs=y)

    design = np.c_[np.ones(2), times[1:]] / 0.05
    covariance = np.linalg.inv(np.eye(2) + design.T @ design)
    x = gj.sample(0, model, progress=False).draws["x"]
    assert_moments(x, covariance @ design.T @ y / 0.05, np.sqrt(np.diag(covariance)))
