"""Our Hamiltonian kernels and their adaptation beside NumPyro's NUTS and its own.

    python experiments/benchmark_hamiltonian.py [TARGET ...]

Prints the least effective sample size of any coordinate or its square for 1,000 gradients, warm-up
included, as the geometric mean of four chains; and the CPU seconds to trace and compile.
"""

import sys
import time
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpyro.diagnostics import effective_sample_size
from numpyro.infer.hmc import hmc

from gibbs_jax.steps import hamiltonian, nuts

WARMUP, DRAWS, CHAINS = 1000, 1000, 4


def correlated(rng):
    scales = np.logspace(-2, 2, 10)
    whiten = np.linalg.inv(scales[:, None] * np.linalg.cholesky(0.9 + 0.1 * np.eye(10)))
    return lambda x: -jnp.sum((whiten @ x) ** 2) / 2, 10


def schools(rng):
    y, sd = rng.normal(8, 12, 8), rng.uniform(9, 18, 8)

    def density(x):
        mu, tau, z = x[0], jnp.exp(x[1]), x[2:]
        squares = jnp.sum(z**2 + ((y - mu - tau * z) / sd) ** 2) + (mu / 5) ** 2
        return x[1] - squares / 2 - jnp.log1p((tau / 5) ** 2)

    return density, 10


def logistic(rng):
    X = rng.normal(size=(200, 40)) + rng.normal(size=(200, 1))
    signed = X * np.sign(X[:, :1] + rng.logistic(size=(200, 1)))
    return lambda x: jnp.sum(jax.nn.log_sigmoid(signed @ x)) - x @ x / 2, 40


def scaled(rng):
    scales = np.logspace(-2, 2, 200)
    return lambda x: -jnp.sum((x / scales) ** 2) / 2, 200


def volatility(rng):
    y = rng.normal(0, np.exp(np.cumsum(rng.normal(0, 0.1, 100)) / 2))

    def density(x):
        sd = jnp.exp(x[1])
        h = x[0] + sd * jnp.cumsum(x[2:])
        return x[1] - jnp.sum(h + y**2 * jnp.exp(-h) + x[2:] ** 2) / 2 - (x[0] ** 2 + sd**2) / 2

    return density, 102


def ours(kernel, density, key, x):
    def step(carry, inputs):
        carry = kernel.update(inputs[0], density, *carry, inputs[1])
        return carry, carry[0]

    inputs = jax.random.split(key, WARMUP + DRAWS), jnp.arange(WARMUP + DRAWS) < WARMUP
    return lax.scan(step, (x, kernel.start(x)), inputs)[1]


def numpyros(dense, density, key, x):
    start, update = hmc(lambda x: -density(x))
    first = start(x, WARMUP, dense_mass=dense, rng_key=key)
    return lax.scan(lambda s, _: (s := update(s), s.z), first, length=WARMUP + DRAWS)[1]


def measure(sampler, density, size):
    gradients = jax.new_ref(jnp.zeros(()))

    @jax.custom_jvp
    def counted(x):
        return density(x)

    @counted.defjvp
    def _(primals, tangents):
        gradients[...] += 1
        return jax.jvp(density, primals, tangents)

    # As in a derived sampler, a start's density is not absurdly far below the centre's.
    starts = np.random.default_rng(1).uniform(-2, 2, (100, size))
    starts = starts * 0.5 ** (np.arange(100) // 10)[:, None]
    heights = np.asarray(jax.jit(jax.vmap(density))(np.vstack([np.zeros(size), starts])))
    starts = starts[heights[1:] > heights[0] - 100 * (10 + abs(heights[0]))][:CHAINS]
    began = time.process_time()
    run = jax.jit(partial(sampler, counted)).lower(jax.random.key(0), starts[0]).compile()
    seconds, rates = time.process_time() - began, []
    for chain, start in enumerate(starts):
        gradients[...] = 0.0
        x = np.asarray(run(jax.random.key(chain), start))[None, WARMUP:]
        ess = effective_sample_size(np.concatenate([x, (x - x.mean(1)) ** 2], axis=-1))
        # The estimate is negative where draws alternate, which is better than independence.
        rates.append(1000 * ess[~(ess < 0)].min() / float(gradients[...]))
    return f"{np.exp(np.mean(np.log(rates))):.3g} ({seconds:.1f} s)"


TARGETS = {
    target.__name__: target for target in (correlated, schools, logistic, scaled, volatility)
}

if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    for name in sys.argv[1:] or TARGETS:
        density, size = TARGETS[name](np.random.default_rng(0))
        samplers = {"our NUTS": partial(ours, nuts), "NumPyro": partial(numpyros, False)}
        if size <= 50:
            samplers["our Hamiltonian"] = partial(ours, hamiltonian)
            samplers["NumPyro dense"] = partial(numpyros, True)
        figures = (f"{label}: {measure(x, density, size)}" for label, x in samplers.items())
        print(name, size, *figures, sep=" | ", flush=True)
