"""Models with discrete sites, which the reference enumerates."""

import itertools

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from generated.parts import Case, locations
from generated.reference import choose
from numpyro import sample
from numpyro.contrib.control_flow import scan
from scipy import special, stats

# The tail is light, so that counts above those enumerated have no mass.
_ABUNDANCE = {"gamma": (lambda: dist.Gamma(2, 0.7), lambda: stats.gamma(2, 0, 1 / 0.7))}


class _TwoLevels:
    """Normal or Poisson rows at one of two levels, which have the same prior."""

    def __init__(self, d, labels):
        self.is_normal = d.twist == "units" or d.pick("normal", "normal", "poisson") == "normal"
        gap = d.rng.uniform(1.5, 2.5) if d.twist == "overlapping" else d.rng.uniform(4, 8)
        if self.is_normal:
            truth = d.unit * (d.rng.normal() + np.array([-gap, gap]) / 2)
            self.y = d.rng.normal(truth[labels], d.unit)
            self.levels = d.unknown("level", truth, locations(5 * d.unit), "normal", "student")
            self.noise = d.sd("noise", d.unit)
        else:
            truth = (1.5 + np.array([0, gap / 2])) ** 2
            self.y, self.levels = d.rng.poisson(truth[labels]), d.positive("level", truth, 10.0)
        self.swapped = {"level": truth[::-1]}

    def declare(self):
        """A function from labels to the law of their rows."""
        levels, noise = self.levels(), self.noise() if self.is_normal else None
        return lambda z: (
            dist.Normal(levels[z], noise) if self.is_normal else dist.Poisson(levels[z])
        )

    def log_densities(self, v):
        """Shaped (level, point, row)."""
        levels = self.levels(v).T[..., None]
        if self.is_normal:
            return -(((self.y - levels) / self.noise(v)) ** 2) / 2 - np.log(self.noise(v))
        return self.y * np.log(levels) - levels


def _in_order(draws):
    """The draws with their two labels swapped where that puts the lower level first."""
    swap = draws["level"][:, :1] > draws["level"][:, 1:]
    changes = {"level": np.flip, "stay": np.flip, "z": lambda z, _: 1 - z}
    changes["weight"] = changes["z"]
    return {
        name: np.where(swap, changes[name](value, 1), value) if name in changes else value
        for name, value in draws.items()
    }


def mixture(d):
    twist = d.twisted("overlapping", "units", "known-weights")
    rows, truth = d.pick(30, 100), d.rng.uniform(0.25, 0.5)
    levels = _TwoLevels(d, (d.rng.random(rows) < truth).astype(int))
    weight = (lambda v=None: 0.4) if twist == "known-weights" else d.chance("weight", truth)
    spelling = d.pick("bernoulli", "categorical", "summed")

    def model(y):
        law, w = levels.declare(), weight()
        labels = dist.Categorical(jnp.stack([1 - w, w]))
        with numpyro.plate("rows", rows):
            if spelling == "summed":
                sample("y", dist.MixtureSameFamily(labels, law(np.arange(2))), obs=y)
            else:
                z = sample("z", dist.Bernoulli(w) if spelling == "bernoulli" else labels)
                sample("y", law(z), obs=y)

    def by_label(v):
        low, high = levels.log_densities(v)
        return low + np.log1p(-weight(v)), high + np.log(weight(v))

    def rest(v, count, rng):
        return {} if spelling == "summed" else {"z": choose(np.stack(by_label(v), -1), rng)}

    return Case(
        model,
        {"y": levels.y},
        lambda v: np.logaddexp(*by_label(v)).sum(1),
        rest,
        view=(lambda draws: draws) if twist == "known-weights" else _in_order,
        other_modes=[levels.swapped | {"weight": 1 - truth}],
        unimodal=False,
    )


def hidden_chain(d):
    d.twisted("overlapping", "units")
    length, truth = d.pick(30, 60), d.rng.uniform(0.7, 0.9)
    levels = _TwoLevels(d, np.cumsum(d.rng.random(length) > truth) % 2)
    stay, spelling = d.chance("stay", [truth, truth]), d.pick("matrix", "where")

    def model(y):
        law, p = levels.declare(), stay()
        matrix = jnp.array([[p[0], 1 - p[0]], [1 - p[1], p[1]]])

        def step(previous, y):
            if spelling == "matrix":
                z = sample("z", dist.Categorical(matrix[previous]))
            else:
                z = sample("z", dist.Bernoulli(jnp.where(previous == 1, p[1], 1 - p[0])))
            sample("y", law(z), obs=y)
            return z, None

        scan(step, sample("first", dist.Bernoulli(0.5)), y)

    def filtered(v):
        """The chance of each state given the rows so far, and the log likelihood."""
        logs, (stay_low, stay_high) = levels.log_densities(v), stay(v).T
        top = logs.max(0)
        chances, totals, low, high = [], [], 0.5, 0.5
        for at_low, at_high in np.exp(logs - top).transpose(2, 0, 1):
            moved = low * (1 - stay_low) - high * (1 - stay_high)
            low, high = (low - moved) * at_low, (high + moved) * at_high
            totals.append(low + high)
            low, high = low / totals[-1], high / totals[-1]
            chances.append((low, high))
        return chances, np.log(totals).sum(0) + top.sum(1)

    def rest(v, count, rng):
        (stay_low, stay_high), onward, path = stay(v).T, (1, 1), []
        for low, high in filtered(v)[0][::-1]:
            z = rng.random(count) * (low * onward[0] + high * onward[1]) < high * onward[1]
            onward = np.where(z, 1 - stay_low, stay_low), np.where(z, stay_high, 1 - stay_high)
            path.append(z)
        return {"z": np.array(path[::-1], int).T}

    more = {"view": _in_order, "other_modes": [levels.swapped], "unimodal": False}
    return Case(model, {"y": levels.y}, lambda v: filtered(v)[1], rest, **more)


def change_point(d):
    twist = d.twisted("overlapping", "units", "there-and-back")
    length = d.pick(30, 100)
    time, change = np.arange(length), d.rng.integers(length // 5, length // 2)
    after = (time >= change) & ((time < length - change) | (twist != "there-and-back"))
    levels, observe = _TwoLevels(d, after.astype(int)), d.observe()
    spelling = d.pick("discrete-uniform", "categorical")

    def model(y):
        if spelling == "categorical":
            change = sample("change", dist.Categorical(np.full(length, 1 / length)))
        else:
            change = sample("change", dist.DiscreteUniform(0, length - 1))
        observe(levels.declare()(jnp.where(time >= change, 1, 0)), y)

    def by_change(v):
        before, after = levels.log_densities(v)
        return after.sum(1, keepdims=True) + np.cumsum(before - after, 1) - (before - after)

    return Case(
        model,
        {"y": levels.y},
        lambda v: special.logsumexp(by_change(v), 1),
        lambda v, count, rng: {"change": choose(by_change(v), rng)[:, None]},
        other_modes=[levels.swapped],
        unimodal=False,
    )


def detection(d):
    """Occupancy, zero inflation and abundance: a row above zero rules some latent values out."""
    way, sites = d.pick("occupancy", "zero-inflated", "abundance"), d.pick(20, 80)
    level, chance, visits = d.rng.uniform(0.3, 0.8), d.rng.uniform(0.3, 0.7), d.pick(3, 5)
    if way == "abundance":
        states, present = np.arange(60), d.unknown("level", 4 * level, _ABUNDANCE)
        z = d.rng.poisson(4 * level, sites)
    else:
        states, present, z = np.arange(2), d.chance("level", level), d.rng.random(sites) < level
    if way == "zero-inflated":
        seen, y = d.positive("seen", 4 * chance, 2.0), d.rng.poisson(4 * chance * z, (1, sites))
    else:
        seen, y = d.chance("seen", chance), d.rng.binomial(z * 1, chance, (visits, sites))
    patterns, pattern, repeats = np.unique(np.sort(y, 0), axis=1, return_inverse=1, return_counts=1)
    total = patterns.sum(0)[:, None]
    log_ways = np.log(special.comb(states, patterns[..., None]) + 1e-300).sum(0)

    def model(y):
        level, p = present(), seen()
        with numpyro.plate("sites", sites):
            z = sample("z", dist.Poisson(level) if way == "abundance" else dist.Bernoulli(level))
            with numpyro.plate("visits", len(y)):
                if way == "abundance":
                    sample("y", dist.Binomial(z, p), obs=y)
                else:
                    law = dist.Bernoulli if way == "occupancy" else dist.Poisson
                    sample("y", law(z * p), obs=y)

    def by_state(v, chosen=slice(None)):
        """Shaped (point, pattern, state)."""
        level, p = present(v)[..., None], seen(v)[..., None]
        if way == "abundance":
            log_prior = states * np.log(level) - level - special.gammaln(states + 1)
        else:
            log_prior = np.log(np.where(states, level, 1 - level))
        if way == "zero-inflated":
            return log_prior + special.xlogy(total[chosen], states * p) - states * p
        log_odds = total[chosen] * special.logit(p)
        return log_prior + visits * states * np.log1p(-p) + log_ways[chosen] + log_odds

    def rest(v, count, rng):
        return {"z": choose(by_state(v, pattern.ravel()[[0, sites // 2, -1]]), rng)}

    def view(draws):
        z = draws["z"]
        return draws | {"z": z[:, [0, z.shape[1] // 2, -1]]}

    def log_likelihood(v):
        return special.logsumexp(by_state(v), 2) @ repeats

    return Case(model, {"y": y}, log_likelihood, rest, view)


def tied(d):
    """Discrete sites under a constraint that no change of one element keeps, or hardly keeps."""
    way = d.pick("sum", "sum", "noisy-sum", "parity", "at-least")
    size, top = (d.pick(4, 7), 1) if d.pick("coins", "counts") == "coins" else (3, 4)
    logits, target = d.rng.normal(size=size), d.rng.integers(2, size * top - 1)
    shift = d.location("shift", 0.0, 1.0)
    weights = d.rng.normal(size=size)
    states = np.array(list(itertools.product(range(top + 1), repeat=size)))

    def log_factor(xp, total):
        if way == "noisy-sum":
            return -(((total - target) / 0.2) ** 2) / 2
        holds = {"sum": total == target, "parity": total % 2 == 1, "at-least": total >= target}
        return xp.where(holds[way], 0.0, -xp.inf)

    def model():
        eta = logits + weights * shift()
        x = sample("x", dist.Bernoulli(logits=eta) if top == 1 else dist.Binomial(top, logits=eta))
        numpyro.factor("constraint", log_factor(jnp, x.sum()))

    fixed = np.log(special.comb(top, states)).sum(1) + log_factor(np, states.sum(1))

    def by_state(v):
        eta = logits + weights * shift(v)
        return eta @ states.T + fixed - top * np.logaddexp(0, eta).sum(1, keepdims=True)

    return Case(
        model,
        {},
        lambda v: special.logsumexp(by_state(v), 1),
        lambda v, count, rng: {"x": states[choose(by_state(v), rng)]},
        unimodal=False,
    )
