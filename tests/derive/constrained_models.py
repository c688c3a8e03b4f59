"""Models in which next to no point chosen at random has a finite density."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import factor, sample
from numpyro.contrib.control_flow import scan

CONSTRAINED = {}


def constrained(build):
    CONSTRAINED[build.__name__] = build
    return build


def require(name, condition):
    factor(name, jnp.where(condition, 0.0, -jnp.inf))


def chance(name):
    return sample(name, dist.Uniform(0, 1))


@constrained
def dynamic_occupancy(rng):
    y = (rng.random((8, 100, 1)) < 0.5) * (rng.random((8, 100, 3)) < 0.4)

    def model():
        stays, arrives, seen = chance("stays"), chance("arrives"), chance("seen")

        def step(z, y):
            z = sample("z", dist.Bernoulli(z * stays + (1 - z) * arrives))
            sample("y", dist.Bernoulli(z[:, None] * seen), obs=y)
            return z, None

        scan(step, sample("z0", dist.Bernoulli(0.5).expand([100])), y.astype(int))

    return model


@constrained
def jolly_seber(rng):
    years, born = np.arange(7)[:, None], rng.integers(7, size=60)
    alive = (years >= born) & (years <= born + rng.geometric(0.3, 60))
    y = np.pad(alive & (rng.random(alive.shape) < 0.6), [(0, 0), (0, 60)]).astype(int)

    def model():
        survives, enters, seen = chance("survives"), chance("enters"), chance("seen")
        real = sample("real", dist.Bernoulli(chance("share")).expand([120]))

        def step(carry, y):
            z, unborn = carry
            z = sample("z", dist.Bernoulli(z * survives + unborn * enters))
            sample("y", dist.Bernoulli(z * real * seen), obs=y)
            return (z, unborn * (1 - z)), None

        scan(step, (jnp.zeros(120, int), jnp.ones(120, int)), y)

    return model


@constrained
def multi_state(rng):
    """Young, breeding, resting, newly dead and long dead."""

    def tables(s, p):
        move = [
            [s / 2, s / 2, 0, 1 - s, 0],
            [0, s / 2, s / 2, 1 - s, 0],
            [0, s, 0, 1 - s, 0],
            [0, 0, 0, 0, 1],
            [0, 0, 0, 0, 1],
        ]
        seen = [[p, 0, 0, 1 - p], [0, p, 0, 1 - p], [0, 0, 0, 1], [0, 0, p, 1 - p], [0, 0, 0, 1]]
        return move, seen

    def pick(rows):
        return (rng.random((len(rows), 1)) > rows.cumsum(1)).sum(1)

    (move, seen), z, y = map(np.array, tables(0.93, 0.2)), np.zeros(300, int), []
    for _ in range(30):
        y.append(pick(seen[z := pick(move[z])]))

    def model():
        move, seen = map(jnp.array, tables(chance("s"), chance("p")))

        def step(z, y):
            z = sample("z", dist.Categorical(move[z]))
            sample("y", dist.Categorical(seen[z]), obs=y)
            return z, None

        scan(step, jnp.zeros(300, int), np.array(y))

    return model


@constrained
def open_population(rng):
    y = rng.binomial(rng.poisson(40, (5, 50, 1)), 0.5, (5, 50, 2))

    def model():
        stays, seen, gain = chance("stays"), chance("seen"), sample("gain", dist.Gamma(1, 1))

        def step(n, y):
            n = sample("old", dist.Binomial(n, stays))
            n += sample("new", dist.Poisson(gain).expand([50]))
            sample("y", dist.Binomial(n[:, None], seen), obs=y)
            return n, None

        scan(step, sample("n0", dist.Poisson(5.0).expand([50])), y)

    return model


@constrained
def signs_of_many_normals(rng):
    y = rng.integers(2, size=500)

    def model():
        w = sample("w", dist.Normal(sample("t", dist.Normal()), 1).expand([500]))
        sample("y", dist.Bernoulli((w > 0) * 1.0), obs=y)

    return model


@constrained
def an_order_in_one_factor(rng):
    return lambda: require("order", jnp.all(jnp.diff(sample("x", dist.Normal().expand([25]))) > 0))


@constrained
def narrow_windows_far_away(rng):
    y = 1e4 + 50 * rng.normal(size=50)

    def model():
        x = sample("x", dist.Normal(0, 1e5).expand([50]))
        sample("y", dist.Uniform(x - 0.01, x + 0.01), obs=y)

    return model


@constrained
def a_rare_sum(rng):
    return lambda: require("sum", sample("x", dist.Bernoulli(0.5).expand([400])).sum() == 31)


@constrained
def margins_of_a_table(rng):
    table = rng.poisson(6, (5, 20))

    def model():
        x = sample("x", dist.Poisson(2.0).expand(table.shape))
        require("rows", x.sum(1) == table.sum(1))
        require("columns", x.sum(0) == table.sum(0))

    return model


@constrained
def a_corner_of_the_simplex(rng):
    return lambda: require("corner", sample("w", dist.Dirichlet(np.ones(6)))[2] > 0.99)
