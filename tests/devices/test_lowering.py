"""Every kind of step and plan lowers for CUDA, with no way out to the host and no TF32."""

import re
from concurrent.futures import Future

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from derive.rule_models import RULES, X, normal, sd
from numpyro import deterministic, sample

import gibbs_jax as gj
from gibbs_jax.driver.compiler import Compiler, _recent
from gibbs_jax.driver.programs import precision
from gibbs_jax.driver.runner import runner_for
from gibbs_jax.engine.tracing import Tracer

CHAINS = 64  # enough for loops to shrink once
HOST = re.compile(r"callback|stablehlo\.(?:infeed|outfeed|send|recv)|_xla_compute_type|lapack_")


def horseshoe(y):
    scale = sample("tau", dist.HalfCauchy(1)) * sample("lam", dist.HalfCauchy(1).expand([40]))
    sample("y", dist.Normal(X[:20] @ sample("beta", dist.Normal(0, scale)), sd("e")), obs=y)


def spike_and_slab(y):
    included = sample("included", dist.Bernoulli(0.2).expand([12]))
    sample("y", dist.Normal(X[:20, :12] @ (included * normal("beta", 12)), sd("e")), obs=y)


def many_components(y):
    z = sample("z", dist.Categorical(sample("w", dist.Dirichlet(np.ones(10)))).expand([20]))
    sample("y", dist.Normal(normal("mean", 10)[z], 1), obs=y)


def hamiltonian(y):
    x = sample("x", dist.Logistic(0, 1).expand([3]))
    sample("y", dist.Logistic(X[:20, :3] @ x, 1 + sample("k", dist.Poisson(3))), obs=y)
    deterministic("total", x.sum() + sample("ahead", dist.Normal(x[0], 1)))


MODELS = RULES | {
    model.__name__: (model, {"y": X[:20, 0]}, methods)
    for model, methods in [
        (horseshoe, {"lam": "collapsed-regression", "tau": "overrelaxed-slice"}),
        (spike_and_slab, {"included": "collapsed-regression"}),
        (many_components, {"z": "collapsed-mixture"}),
        (hamiltonian, {"x": "hamiltonian", "ahead": "forward"}),
    ]
}


# Other models have all the methods of these.
REPEATS = "varying_slopes_not_centred", "crossed", "centred_on_its_parent", "support_from_a_parent"


def faults(function, *arguments):
    text = jax.export.export(function, platforms=["cuda"])(*arguments).mlir_module()
    lines = [line for line in text.splitlines() if not line.startswith("#loc")]
    products = [line for line in lines if "dot_general" in line and "xf32>" in line]
    return [line for line in lines if HOST.search(line)] + [
        line for line in products if "HIGHEST" not in line
    ]


def faults_in_run(sampler):
    def run(key):
        return gj.run(key, sampler.sweep, sampler.init, 2, keep=sampler.values, num_chains=CHAINS)

    return faults(jax.jit(run), jax.random.key(0))


def faults_in_sample(monkeypatch, sampler):
    """Export each program that `sample` would compile."""
    found, names = [], []

    def export(self, function, *examples, axes, donate=(), is_hot=False):
        names.append(getattr(function, "func", function).__name__)
        found.extend(faults(self.jitted(function, axes, donate), *examples))
        (nothing := Future()).set_result(None)
        return nothing

    monkeypatch.setattr(Compiler, "submit", export)
    parts = sampler.init, sampler.warmup, sampler.sweep, sampler.values
    try:
        with runner_for(Tracer().chain(jax.random.key(0), *parts), CHAINS, 1):
            assert {"once", "advance"} <= set(names)
    finally:
        _recent.clear()
    return found


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [name for name in MODELS if name not in (*REPEATS, "gaussian_process")]
)
@pytest.mark.long
def test_plans(monkeypatch, as_accelerator, name):
    model, data, methods = MODELS[name]
    with precision(np.float32):
        sampler = gj.derive(model, data)
        for site, method in methods.items():
            assert method in sampler.plan.rules(site), sampler.plan
        assert not faults_in_sample(monkeypatch, sampler)
        assert not faults_in_run(sampler)


@pytest.mark.slow
@pytest.mark.x64
@pytest.mark.parametrize(
    ("rule", "number"),
    [
        ("path-centring", 0),
        ("gaussian", 2),
        ("scatter-matrix", 0),
        ("count-series", 0),
        ("relaxed-bounds", 0),
    ],
)
def test_whitening_and_sparse_factors(monkeypatch, as_accelerator, rule, number):
    model, data, site = next(r for r in gj.rules.DEFAULT if r.id == rule).examples[number]
    assert not faults_in_sample(monkeypatch, gj.derive(model, data, force={site: rule}))


def test_the_search_finds_a_callback_and_a_rounded_product(monkeypatch, as_accelerator):
    def printing(key, x):
        jax.debug.print("{}", x)
        return x

    with pytest.raises((NotImplementedError, ValueError), match=r"callback|lowering platform"):
        faults_in_sample(monkeypatch, gj.Sampler(0.0, printing))
    square = np.ones((3, 3), np.float32)
    assert faults(jax.jit(jnp.matmul), square, square)


def every_step(key, state):
    """The variates and ready updates, on arguments that depend on the state."""
    random, steps, x = gj.random, gj.steps, state["x"]
    a, matrix = jnp.exp(x), jnp.eye(5) + jnp.outer(x, x)

    def density(x):
        return -(x**2)

    results = {
        **dict.fromkeys(("gamma", "loggamma", "inverse_gamma", "wald", "categorical"), (a,)),
        **dict.fromkeys(("dirichlet", "logdirichlet"), (a,)),
        **dict.fromkeys(("beta", "logbeta"), (a, a)),
        **dict.fromkeys(("normal", "uniform", "exponential", "bits"), ((5,),)),
        **{f"{log}truncated_gamma": (a, a, 1, 2) for log in ("", "log_")},
        **{f"{log}truncated_beta": (a, a, 0.1, 0.2) for log in ("", "log_")},
        "log_generalized_inverse_gaussian": (x, a, a),
        "truncated_normal": (x, x + 1),
        "polya_gamma": (3, x),
        "wishart": (7.0, matrix),
        "multivariate_normal_precision": (x, matrix),
    }
    assert {*results, "split", "fold_in"} == set(random.__all__)
    found = [getattr(random, name)(key, *arguments) for name, arguments in results.items()]
    found += [
        steps.albert_chib(key, x, np.ones(5)),
        steps.polya_gamma(key, x, np.ones(5), 2),
        steps.normal_mean(key, x, a[0], 0.0, 1.0),
        steps.normal_variance(key, x, x[0], 1.0, 1.0),
        steps.slice_update(key, density, x, 1.0),
        steps.discrete_slice_update(key, density, x.astype(int), 1.0),
        steps.elliptical_slice_update(key, lambda x: density(x).sum(), x, 0.0, a),
    ]
    return state | {"x": x + sum(jnp.sum(leaf).astype(x.dtype) for leaf in jax.tree.leaves(found))}


@pytest.mark.slow
def test_steps(monkeypatch, as_accelerator):
    def density(state):
        return -jnp.sum(state["x"] ** 2)

    def propose(key, state):
        return state["x"] + gj.random.normal(key, (5,))

    ready = gj.steps.slice("x", density, low=0), gj.steps.metropolis_hastings("x", density, propose)
    with precision(np.float32):
        sampler = gj.Sampler({"x": np.ones(5)}, gj.compose(every_step, *ready, order="random"))
        assert not faults_in_sample(monkeypatch, sampler)
