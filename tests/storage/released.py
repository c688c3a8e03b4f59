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


def standardised(y, change=0.0):
    mu = sample("mu", dist.Normal(change, 1))
    sample("y", dist.Normal(mu, 1), obs=(y - 1) / y.std())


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
    "float32_data": (standardised, np.float32(1 + WOBBLE), {}),
    "float32_run": (groups, X + GROUP / 2 + WOBBLE, {"dtype": np.float32}),
}
SIZES = {"num_chains": 2, "num_warmup": 200, "num_samples": 30, "progress": False}


def with_ready_steps():
    def log_density(state):
        return -jnp.sum((1 + WOBBLE - state["mu"]) ** 2) * state["tau"] / 2 + 12 * jnp.log(
            state["tau"]
        )

    walk = lambda key, state: state["mu"] + 0.3 * gj.random.normal(key)  # noqa: E731
    steps = (
        gj.steps.slice("tau", log_density, low=0),
        gj.steps.metropolis_hastings("mu", log_density, walk),
    )
    return gj.Sampler({"mu": 0.0, "tau": 1.0}, gj.compose(*steps))


def with_a_step():
    model, y, _ = CASES["conjugate"]

    def mu(key, state):
        precision = 23 * state["tau"] + 0.04
        noise = gj.random.normal(key) * precision**-0.5
        return state | {"mu": state["tau"] * np.nansum(y) / precision + noise}

    return gj.derive(model, {"y": y}, steps={"mu": mu})


SAMPLERS = {"written": written, "ready_steps": with_ready_steps, "own_step": with_a_step}

if __name__ == "__main__":
    for name in [*SAMPLERS, *CASES]:
        if not (path := FOLDER / f"{name}.npz").exists():
            model, y, options = CASES.get(name) or (SAMPLERS[name](), None, {})
            data = None if y is None else {"y": y}
            gj.sample(3, model, data, **SIZES, **options).save(path)
