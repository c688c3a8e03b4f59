"""One change in the mean of a series, at an unknown row.

Given the means, the position cannot leave its mode. So the hidden sites are the parameters'
standardised distances from their estimates at the current position. Those are nearly independent
of it, and its exact draw over all rows then weighs each by about its marginal likelihood.
"""

from __future__ import annotations

from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import gammaln
from numpyro.distributions import Distribution, constraints

from gibbs_jax.models._coefficients import ROUNDING
from gibbs_jax.models._families import counts
from gibbs_jax.models._priors import WIDTH, Given, Parameter, Priors
from gibbs_jax.models._ready import Names, ReadyModel, report
from gibbs_jax.models._series import Series


class Splits(NamedTuple):
    """Sums for the rows before and after a change, shaped (2, positions)."""

    count: Any
    mean: Any
    squares: Any  # About the mean.

    @classmethod
    def of(cls, y: Any, present: Any) -> Splits:
        xp = np if isinstance(y, np.ndarray) and isinstance(present, np.ndarray) else jnp
        x, weight = xp.stack([y, y[::-1]]), xp.stack([present, present[::-1]]) * 1.0
        count, origin = xp.cumsum(weight, axis=1), x[:, :1]
        mean = xp.cumsum(weight * (x - origin), axis=1) / xp.maximum(count, 1)
        # Welford's increments. A difference of raw sums would cancel where the change is large.
        steps = weight * (x - origin - mean) ** 2 * count / xp.maximum(count - 1, 1)
        tables = count, origin + mean, xp.cumsum(steps, axis=1)
        return cls(*(xp.stack([each[0, :-1], each[1, -2::-1]]) for each in tables))

    def at(self, split: Array) -> Splits:
        return Splits(*(jnp.asarray(each)[:, split] for each in self))


class Broken(Distribution):
    """A series with one mean up to row `split` and another after it: normal, or else Poisson.

    Its density costs the same for any number of rows, so that every position can be weighed.
    """

    arg_constraints: ClassVar[dict] = {}
    pytree_data_fields = ("split", "means", "sigma", "present")
    support = constraints.real_vector

    def __init__(self, split: Array, means: Array, sigma: Array | None, present: Array) -> None:
        self.split, self.means, self.sigma, self.present = split, means, sigma, present
        super().__init__(event_shape=jnp.shape(present))

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        mean = jnp.where(jnp.arange(len(self.present)) <= self.split, *self.means)
        law = dist.Poisson(mean) if self.sigma is None else dist.Normal(mean, self.sigma)
        return law.sample(key, sample_shape).astype(float)

    def log_prob(self, value: Array) -> Array:
        count, mean, squares = Splits.of(value, self.present).at(self.split)
        if self.sigma is None:
            constant = jnp.sum(self.present * gammaln(value + 1.0))
            return jnp.sum(count * (mean * jnp.log(self.means) - self.means)) - constant
        total = jnp.sum(squares + count * (mean - self.means) ** 2)
        return -total / (2 * self.sigma**2) - count.sum() * jnp.log(self.sigma * (2 * np.pi) ** 0.5)


class Parts(NamedTuple):
    mean: Distribution
    sigma: Distribution | None
    guess: Splits
    times: np.ndarray | None


def broken_series(parts: Parts, present: Array, y: Array | None = None) -> None:
    split = numpyro.sample("_split", dist.DiscreteUniform(0, len(present) - 2))
    count, mean, squares = parts.guess.at(split)
    if parts.sigma is None:
        total, sigma = count * mean + 0.5, None
        guess = Parameter(_of_log(parts.mean), jnp.log(total / (count + 1e-3)), total**-0.5)
        means = jnp.exp(guess.centre + guess.unit * guess.sample("_mean"))
    else:
        sd = jnp.sqrt(squares.sum() / count.sum())
        sigma = sd * Parameter(parts.sigma, 0.0, sd).sample("_sigma")
        guess = Parameter(parts.mean, mean, sd / jnp.sqrt(jnp.maximum(count, 1e-2)))
        means = guess.centre + guess.unit * guess.sample("_mean")
    report(change=split + 1, mean=means, difference=means[1] - means[0])
    if parts.times is not None:
        report(change_time=jnp.asarray(parts.times)[split + 1])
    if sigma is not None:
        report(sigma=sigma)
    numpyro.sample("y", Broken(split, means, sigma, present), obs=y)


def _of_log(prior: Distribution) -> Distribution:
    if type(prior) is dist.LogNormal:
        return dist.Normal(prior.loc, prior.scale)
    return dist.TransformedDistribution(prior, dist.transforms.ExpTransform(prior.support).inv)


def change_point(
    y: Any, data: Any = None, *, family: str = "normal", time: Any = None, priors: Given = None
) -> ReadyModel:
    """A series whose `mean` changes once. `change` is the number of rows before it does.

    Args:
        y: An array, or the name of a column of `data`.
        data: A pandas or polars frame, or a dict of columns.
        family: "normal", with one `sigma` throughout, or "poisson".
        time: The rows' times, given in the same way as `y`. If they are numbers, `change_time`
            is that of the first row after the change.
        priors: NumPyro distributions, or text, for `mean` and `sigma`.
    """
    if family not in ("normal", "poisson"):
        raise ValueError(f"family is {family!r}, but must be 'normal' or 'poisson'.")
    series, chosen, names = Series(y, data, time, 2), Priors(priors), Names()
    arrays = series.arrays(names)
    guess, sigma = Splits.of(**arrays), None
    chosen.say("change", f"DiscreteUniform(1, {len(series.values) - 1})")
    if family == "poisson":
        counts(np.nan_to_num(series.values), series.name, series.table)
        mean = chosen.take("mean", dist.LogNormal(np.log(series.centre), WIDTH))
    else:
        if np.sqrt(guess.squares.sum(axis=0).min()) <= ROUNDING * np.abs(series.known).max():
            raise ValueError(
                f"{series.name!r} is constant on both sides of a change, so it has no noise to fit."
            )
        spread = max(series.sd, np.ptp(guess.mean[:, guess.squares.sum(axis=0).argmin()]))
        mean = chosen.take("mean", dist.Normal(series.centre, WIDTH * spread))
        sigma = chosen.take("sigma", dist.Exponential(1 / series.sd))
        names.working("sigma")
    for name in ("split", "mean"):
        names.working(name)
    names.axis("segment", ["before", "after"], ["mean"])
    names.axis("time", series.times(names) or (), ["y"])
    model = ReadyModel(broken_series, Parts(mean, sigma, guess, series.numeric_times()), **arrays)
    return names.attach(model, chosen.words())
