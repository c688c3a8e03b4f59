import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpyro import sample

import gibbs_jax as gj
from gibbs_jax.analysis.concavity import are_concave
from gibbs_jax.engine import graph

pytestmark = pytest.mark.x64

X = np.random.default_rng(0).normal(size=(6, 3))
STEPS = {
    "exp": lambda v, x: jnp.exp(v / 4),
    "square": lambda v, x: v**2,
    "negate": lambda v, x: -v,
    "shrink": lambda v, x: v * -0.5,
    "signs": lambda v, x: v * X[0],
    "weights": lambda v, x: np.abs(X[1]) * v,
    "mix": lambda v, x: X[:3] @ v,
    "less": lambda v, x: x - v,
    "times": lambda v, x: v * x,
    "reverse": lambda v, x: v[::-1],
    "mask": lambda v, x: jnp.where(X[2] > 0, v, 0),
    "kink": lambda v, x: jnp.where(x > 0, v, 0),
}


@settings(max_examples=150)
@given(st.lists(st.sampled_from(sorted(STEPS)), max_size=4))
def test_what_is_proved_concave_lies_above_its_chords(names):
    def function(x):
        v = x
        for name in names:
            v = STEPS[name](v, x)
        return v

    x = graph.variable(np.zeros(3))
    if are_concave([graph.trace(function, x)], [x]):
        a, b = np.random.default_rng(1).normal(size=(2, 200, 3))
        ends, others, middles = jax.vmap(jax.vmap(function))(np.array([a, b, (a + b) / 2]))
        assert np.all(middles >= (ends + others) / 2 - 1e-9)


@pytest.mark.parametrize(
    ("law", "expected"),
    [
        (lambda eta: dist.Bernoulli(logits=eta), True),
        (lambda eta: dist.Bernoulli(dist.Normal().cdf(eta)), True),
        (lambda eta: dist.Poisson(jnp.exp(eta)), True),
        (lambda eta: dist.Cauchy(eta), False),
        (lambda eta: dist.Bernoulli(logits=eta**2), False),
    ],
)
def test_the_usual_regressions_have_one_mode(law, expected):
    def model(y):
        sample("y", law(X @ sample("beta", dist.Normal(0, 5).expand([3]))), obs=y)

    reading = gj.derive(model, {"y": [0, 1, 1, 0, 1, 0]}).reading
    logs = [term.log for term in reading.terms]
    assert are_concave(logs, [reading.sites[0].variable]) is expected
