"""The models of fixtures/released/. Run as a script under the first release, this wrote the files.

They must never be written again: they stand for the fits that users have saved. Each case is a
model with a keyword `change`, which alters it slightly, and the options of its run.
"""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import sample
from numpyro.contrib.control_flow import scan

import gibbs_jax as gj

FOLDER = Path(__file__).parent / "fixtures" / "released"
ROWS = np.arange(24)
X, WOBBLE, GROUP = np.cos(ROWS), np.sin(ROWS**2), ROWS % 4
TWO_LEVELS = np.where(ROWS // 4 % 2, 3.0, -3.0) + WOBBLE


def conjugate(y, change=0.0):
    mu = sample("mu", dist.Normal(change, 5))
    tau = sample("tau", dist.Gamma(2, 2))
    numpyro.deterministic("sd", tau**-0.5)
    sample("y", dist.Normal(mu, tau**-0.5), obs=y)
    sample("next", dist.Normal(mu, tau**-0.5))


def groups(y, change=0.0):
    beta = sample("beta", dist.Normal(0, 5).expand([2]))
    spread = sample("spread", dist.HalfNormal(1 + change))
    raw = sample("raw", dist.Normal().expand([4]))
    noise = sample("noise", dist.InverseGamma(2, 2))
    sample("y", dist.Normal(beta[0] + beta[1] * X + spread * raw[GROUP], noise**0.5), obs=y)


def integrated(y, change=0.0):
    mean = sample("mean", dist.Uniform(0, 1))
    size = sample("size", dist.LogNormal(2 + change, 0.5))
    rate = sample("rate", dist.Beta(mean * size, (1 - mean) * size).expand([len(y)]))
    sample("y", dist.Binomial(10, rate), obs=y)


def mixture(y, change=0.0):
    weights = sample("weights", dist.Dirichlet(np.full(2, 2.0)))
    means = sample("means", dist.Normal(change, 5).expand([2]))
    z = sample("z", dist.Categorical(weights).expand([len(y)]))
    sample("y", dist.Normal(means[z], 1), obs=y)


def hidden_markov(y, change=0.0):
    moves = sample("moves", dist.Dirichlet(np.ones((2, 2))))
    means = sample("means", dist.Normal(np.array([-3.0, 3.0]), 1 + change))

    def step(previous, y):
        z = sample("z", dist.Categorical(moves[previous]))
        sample("y", dist.Normal(means[z], 1), obs=y)
        return z, None

    scan(step, 0, y)


def sliced(y, change=0.0):
    centre = sample("centre", dist.Logistic(0, 2))
    effect = sample("effect", dist.Logistic(centre, 1 + change).expand([len(y)]))
    sample("y", dist.Poisson(jnp.exp(effect)), obs=y)


def hamiltonian(y, change=0.0):
    beta = sample("beta", dist.Logistic(change, 0.2).expand([34]))
    design = np.cos(np.arange(340)).reshape(10, 34)
    sample("y", dist.Bernoulli(logits=design @ beta), obs=y)


def underflowing(y, change=0.0):
    rate = sample("rate", dist.Gamma(0.001, 1 + change).expand([3]))
    sample("y", dist.Poisson(rate), obs=y)


def written(change=0.0):
    y = 1 + WOBBLE + change

    def mu(key, state):
        precision = len(y) * state["tau"] + 0.04
        noise = gj.random.normal(key) * precision**-0.5
        return state | {"mu": state["tau"] * y.sum() / precision + noise}

    def tau(key, state):
        rate = 2 + jnp.sum((y - state["mu"]) ** 2) / 2
        return state | {"tau": gj.random.gamma(key, 2 + len(y) / 2) / rate}

    return gj.Sampler({"mu": 0.0, "tau": 1.0}, gj.compose(mu, tau))


CASES = {
    "conjugate": (conjugate, np.where(ROWS == 5, np.nan, 1 + WOBBLE), {"thinning": 2}),
    "groups": (groups, X + GROUP / 2 + WOBBLE, {"keep": ["beta", "spread"], "running": True}),
    "integrated": (integrated, (ROWS[:12] ** 2) % 7, {"keep": ["mean", "size"]}),
    "mixture": (mixture, TWO_LEVELS, {"keep": ["means", "weights"]}),
    "hidden_markov": (hidden_markov, TWO_LEVELS, {"running": "z"}),
    "sliced": (sliced, np.tile((ROWS**2) % 7, 2), {"keep": ["centre"]}),
    "hamiltonian": (hamiltonian, ROWS[:10] % 2, {"running": True}),
    "underflowing": (underflowing, np.array([0, 0, 3]), {}),
}
SIZES = {"num_chains": 2, "num_warmup": 200, "num_samples": 30, "progress": False}

if __name__ == "__main__" and not FOLDER.exists():
    FOLDER.mkdir()
    gj.sample(3, written(), **SIZES).save(FOLDER / "written.npz")
    for name, (model, y, options) in CASES.items():
        gj.sample(3, model, {"y": y}, **SIZES, **options).save(FOLDER / f"{name}.npz")
