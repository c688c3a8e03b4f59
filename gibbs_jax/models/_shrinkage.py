"""Priors that pick a few coefficients out of many. Both apply to standardised columns."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Real

import numpyro
import numpyro.distributions as dist
from jax import Array

from gibbs_jax.models._coefficients import Scale
from gibbs_jax.models._priors import WIDTH, Parameter, Priors
from gibbs_jax.models._ready import Names, report

EXPECTED = 5


class Horseshoe:
    """The global scale follows Piironen and Vehtari (2017), equation 3.12."""

    def __init__(
        self,
        expected: float | None,
        rows: int,
        columns: Sequence[str],
        scale: Scale,
        priors: Priors,
        names: Names,
    ) -> None:
        self.size = len(columns)
        self.unit = _odds(expected, self.size) / rows**0.5
        priors.say("beta", "Normal(0, sigma * tau * local / sd(x)), local ~ HalfCauchy(1)")
        self.tau = Parameter(priors.take("tau", dist.HalfCauchy(self.unit)), 0.0, self.unit)
        self.sites = [names.working(name) for name in ("tau", "local", "beta")]

    def __call__(self, sigma: Array) -> Array:
        tau = self.unit * self.tau.sample(self.sites[0])
        local = numpyro.sample(self.sites[1], dist.HalfCauchy(1.0).expand([self.size]))
        standard = numpyro.sample(self.sites[2], dist.Normal(0.0, 1.0).expand([self.size]))
        report(tau=tau)
        return sigma * tau * local * standard


class SpikeAndSlab:
    def __init__(
        self,
        expected: float | None,
        rows: int,
        columns: Sequence[str],
        scale: Scale,
        priors: Priors,
        names: Names,
    ) -> None:
        self.size = len(columns)
        self.inclusion = priors.take("inclusion", dist.Beta(1.0, 1 / _odds(expected, self.size)))
        priors.say("included", "Bernoulli(inclusion)")
        priors.say("beta", "included * slab * sd(y) / sd(x)")
        slab = priors.take("slab", dist.Normal(0.0, WIDTH))
        self.slab = names.working("beta"), Parameter(slab, 0.0, scale.unit / scale.spread)
        names.axis("candidate", columns, ["included"])

    def __call__(self, sigma: Array) -> Array:
        inclusion = numpyro.sample("inclusion", self.inclusion)
        included = numpyro.sample("included", dist.Bernoulli(inclusion).expand([self.size]))
        return included * self.slab[1].sample(self.slab[0], (self.size,))


def _odds(expected: float | None, size: int) -> float:
    """The prior odds that a coefficient matters."""
    if size < 2:
        raise ValueError(
            f"Selection needs two or more predictors without priors of their own, and the formula "
            f"has {size}. Add predictors, or use the linear model."
        )
    expected = min(EXPECTED, size / 2) if expected is None else expected
    if not (isinstance(expected, Real) and 0 < expected < size):
        raise ValueError(
            f"expected is {expected!r}, but the number of predictors expected to matter must be "
            f"above 0 and below the {size} that there are."
        )
    return expected / (size - expected)
