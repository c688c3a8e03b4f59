"""A second spelling of each model in `field_workloads.py`, as someone else might have written it.

`SPELLINGS["ratings-2"]` has the data, monitored sites and posterior of `FIELD["ratings"]`. A
sampler's speed should not depend on which of the two it is given.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from field_workloads import FIELD
from numpyro import deterministic, factor, plate, sample
from numpyro.contrib.control_flow import scan

SPELLINGS = {}


def spelling(model):
    def build(rng, scale=1):
        return model, *FIELD[model.__name__](rng, scale)[1:]

    SPELLINGS[f"{model.__name__}-2"] = build
    return model


def standard(name, *shape):
    return sample(name, dist.Normal(0, 1).expand(shape))


@spelling
def volatility(y):
    """Not centred: a deterministic recursion over an array of shocks."""
    mu = sample("mu", dist.Normal(0, 100))
    phi = deterministic("phi", 2 * sample("unit_phi", dist.Beta(5, 1.5)) - 1)
    sigma = sample("sigma", dist.HalfNormal(1))
    shocks = standard("shocks", len(y) + 1)

    def step(previous, shock):
        h = phi * previous + sigma * shock
        return h, h

    _, h = jax.lax.scan(step, shocks[0] * sigma / jnp.sqrt(1 - phi**2), shocks[1:])
    sample("y", dist.Normal(0, jnp.exp((mu + h) / 2)), obs=y)


@spelling
def trend(y):
    """Not centred: the sites are the shocks, and the state is worked out from them."""
    names = ("sd_level", "sd_slope", "sd_season", "sd_noise")
    sd_level, sd_slope, sd_season, sd_noise = (sample(n, dist.HalfNormal(1)) for n in names)

    def step(state, y_t):
        level, slope, seasons = state
        level = level + slope + sd_level * standard("level")
        slope = slope + sd_slope * standard("slope")
        season = sd_season * standard("season") - seasons.sum()
        sample("y", dist.Normal(level + season, sd_noise), obs=y_t)
        return (level, slope, jnp.concatenate([season[None], seasons[:-1]])), None

    first = 10 * standard("level0"), standard("slope0"), 5 * standard("seasons0", 6)
    scan(step, first, jnp.asarray(y))


@spelling
def disease_map(left, right, x, expected, y):
    """Centred: the scales are in the effects' priors."""
    n = len(y)
    alpha, beta = sample("alpha", dist.Normal(0, 10)), sample("beta", dist.Normal(0, 10))
    sd_u, sd_v = sample("sd_u", dist.HalfNormal(1)), sample("sd_v", dist.HalfNormal(1))
    u = sample("u", dist.ImproperUniform(dist.constraints.real, (), (n,)))
    factor("icar", -0.5 * jnp.sum((u[left] - u[right]) ** 2) / sd_u**2 - (n - 1) * jnp.log(sd_u))
    factor("centre", dist.Normal(0, 0.001 * n * sd_u).log_prob(u.sum()))
    with plate("area", n):
        v = sample("v", dist.Normal(0, sd_v))
        sample("y", dist.Poisson(jnp.exp(jnp.log(expected) + alpha + beta * x + u + v)), obs=y)


@spelling
def ratings(person, item, X, y):
    """Not centred: standard effects times a Cholesky root."""
    beta = sample("beta", dist.Normal(0, 2.5).expand([X.shape[1]]))
    sd_person = sample("sd_person", dist.Exponential(1).expand([2]))
    root = sample("root", dist.LKJCholesky(2, 2.0))
    a = ((sd_person[:, None] * root) @ standard("a", 2, person.max() + 1)).T
    b = sample("sd_item", dist.Exponential(1)) * standard("b", item.max() + 1)
    logits = X @ beta + a[person, 0] + a[person, 1] * X[:, 1] + b[item]
    sample("y", dist.Bernoulli(jax.nn.sigmoid(logits)), obs=y)
    deterministic("correlation", root[1, 0])


@spelling
def nested(room, school, district, x, y):
    """Not centred."""
    mu, beta = sample("mu", dist.Normal(0, 10)), sample("beta", dist.Normal(0, 10))
    sd = sample("sd", dist.HalfNormal(2).expand([4]))
    mean = mu + beta * x
    for k, (name, group) in enumerate({"a": district, "b": school, "c": room}.items()):
        mean += sd[k] * standard(name, group.max() + 1)[group]
    sample("y", dist.Normal(mean, sd[3]), obs=y)


@spelling
def item_response(y):
    """A row for each answer, with index arrays, and slopes by their standardised logs."""
    person, item = (index.ravel() for index in np.indices(y.shape))
    slope = deterministic("slope", jnp.exp(0.5 * standard("log_slope", y.shape[1])))
    difficulty = sample("difficulty", dist.Normal(0, 2).expand([y.shape[1]]))
    ability = standard("ability", len(y))
    logits = slope[item] * ability[person] - (slope * difficulty)[item]
    with plate("answer", y.size):
        sample("y", dist.Bernoulli(logits=logits), obs=y.ravel())


@spelling
def factors(y):
    """Precisions, transposed loadings, and multivariate rows in a plate."""
    n, p = y.shape
    loadings = standard("loadings", p, 3)
    precision = sample("precision", dist.Gamma(1, 0.3).expand([p]))
    with plate("row", n):
        scores = sample("scores", dist.MultivariateNormal(jnp.zeros(3), jnp.eye(3)))
        sample("y", dist.Normal(scores @ loadings.T, precision**-0.5).to_event(1), obs=y)
    deterministic("unique", 1 / precision)
    deterministic("common", (loadings**2).sum(1))


@spelling
def occupancy(x, effort, y):
    """Plates, species effects that are not centred, probabilities, and `where`."""
    species, sites, visits = y.shape
    mean = sample("mean", dist.Normal(0, 2).expand([4]))
    sd = sample("sd", dist.HalfNormal(2).expand([4]))
    with plate("species", species, dim=-3):
        b = [mean[k] + sd[k] * sample(f"z{k}", dist.Normal(0, 1)) for k in range(4)]
        with plate("site", sites, dim=-2):
            present = sample("present", dist.Bernoulli(jax.nn.sigmoid(b[0] + b[1] * x[:, None])))
            with plate("visit", visits, dim=-1):
                seen = jnp.where(present == 1, jax.nn.sigmoid(b[2] + b[3] * effort), 0.0)
                sample("y", dist.Bernoulli(seen), obs=y)


@spelling
def recapture(first, weight, y):
    """A Python loop over the years, effects that are not centred, and `where` for the mask."""
    years = y.shape[1] - 1
    mu, beta = sample("mu", dist.Normal(0, 1.5)), sample("beta", dist.Normal(0, 1.5))
    year = mu + sample("sd", dist.HalfNormal(1)) * standard("z", years)
    p = sample("p", dist.Uniform(0, 1).expand([years]))
    alive = jnp.ones(len(y))
    with plate("animal", len(y)):
        for t in range(years):
            marked, survives = first <= t, jax.nn.sigmoid(year[t] + beta * weight)
            alive = sample(f"alive{t}", dist.Bernoulli(jnp.where(marked, alive * survives, 1.0)))
            seen = jnp.where(marked, alive * p[t], y[:, t + 1])
            sample(f"y{t}", dist.Bernoulli(seen), obs=y[:, t + 1])


@spelling
def abundance(X, wind, y):
    """A row for each visit, and probabilities for logits."""
    site = np.repeat(np.arange(len(y)), y.shape[1])
    beta = sample("beta", dist.Normal(0, 2).expand([X.shape[1]]))
    alpha = sample("alpha", dist.Normal(0, 1.5).expand([2]))
    with plate("site", len(y)):
        animals = sample("animals", dist.Poisson(jnp.exp((X * beta).sum(-1))))
    with plate("visit", y.size):
        seen = jax.nn.sigmoid(np.c_[np.ones(y.size), wind.ravel()] @ alpha)
        sample("y", dist.Binomial(animals[site], probs=seen), obs=y.ravel())


@spelling
def genome(X, y):
    """Precisions with gamma priors, standard effects, and `where` for the product."""
    mu, share = sample("mu", dist.Normal(0, 10)), sample("share", dist.Beta(2, 50))
    slab = deterministic("slab", 1 / sample("slab_precision", dist.Gamma(2.5, 0.05)))
    precision = sample("precision", dist.Gamma(2.5, 1))
    deterministic("noise", 1 / precision)
    included = sample("included", dist.Bernoulli(share).expand([X.shape[1]]))
    effect = jnp.where(included, jnp.sqrt(slab) * standard("z", X.shape[1]), 0.0)
    sample("y", dist.Normal(mu + jnp.dot(X, effect), 1 / jnp.sqrt(precision)), obs=y)


@spelling
def clusters(y):
    """Precisions, standardised means, and weights by `pad`."""
    alpha = sample("alpha", dist.Gamma(2, 2))
    with plate("stick", 24):
        sticks = sample("sticks", dist.Beta(1, alpha))
    left = jnp.pad(jnp.cumprod(1 - sticks), (1, 0), constant_values=1)
    weights = jnp.pad(sticks, (0, 1), constant_values=1) * left
    with plate("component", 25):
        precision = sample("precision", dist.Gamma(2, 1))
        mean = 5 * sample("standard_mean", dist.Normal(0, 1)) / jnp.sqrt(precision)
    with plate("row", len(y)):
        z = sample("z", dist.Categorical(weights))
        sample("y", dist.Normal(mean[z], 1 / jnp.sqrt(precision[z])), obs=y)
    deterministic("occupied", jnp.zeros(25, int).at[z].set(1).sum())
    at = jnp.array([-4.0, -1, 0, 2, 5])[:, None]
    deterministic("density", jnp.exp(dist.Normal(mean, precision**-0.5).log_prob(at)) @ weights)
