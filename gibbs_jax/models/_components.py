"""Normal components among which each row chooses: independently, or along a Markov chain.

The prior treats components alike, so chains number them differently. The hidden sites hold each
chain's own numbering, and the reported ones are sorted by mean in every draw.
"""

from __future__ import annotations

import warnings
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro.contrib.control_flow import scan

from gibbs_jax.models._priors import WIDTH, Given, Parameter, Priors
from gibbs_jax.models._ready import Names, ReadyModel, report, whole_number
from gibbs_jax.models._series import Series, stored

MAX_COMPONENTS = 20


class Components(NamedTuple):
    size: int
    mean: Parameter
    sigma: Parameter
    chances: dist.Distribution

    def sample(self) -> tuple[Array, Array, Array]:
        """Means and sds in the data's units, and the order that sorts them."""
        mean = self.mean.centre + self.mean.unit * self.mean.sample("_mean", (self.size,))
        sigma = self.sigma.unit * self.sigma.sample("_sigma", (self.size,))
        order = jnp.argsort(mean)
        report(mean=mean[order], sigma=sigma[order])
        return mean, sigma, order


def normal_mixture(parts: Components, rows: int, y: Array | None = None) -> None:
    mean, sigma, order = parts.sample()
    weight = numpyro.sample("_weight", parts.chances)
    report(weight=weight[order])
    with numpyro.plate("observation", rows):
        law = dist.MixtureSameFamily(dist.Categorical(weight), dist.Normal(mean, sigma))
        numpyro.sample("y", law, obs=y)


def hidden_markov(parts: Components, present: Array, y: Array | None = None) -> None:
    mean, sigma, order = parts.sample()
    transition = numpyro.sample("_transition", parts.chances.expand([parts.size]))
    first = numpyro.sample("_first", dist.Categorical(np.full(parts.size, 1 / parts.size)))

    def move(previous: Array, _: None) -> tuple[Array, Array]:
        return (state := numpyro.sample("_state", dist.Categorical(transition[previous]))), state

    state = jnp.append(first, scan(move, first, None, length=len(present) - 1)[1])
    report(transition=transition[order][:, order], state=jnp.argsort(order)[state])
    with numpyro.plate("time", len(present)):
        numpyro.sample("y", dist.Normal(mean[state], sigma[state]).mask(present), obs=y)


def mixture(y: Any, data: Any = None, *, components: int = 2, priors: Given = None) -> ReadyModel:
    """A mixture of normal components, each with its own `weight`, `mean` and `sigma`.

    Args:
        y: An array, or the name of a column of `data`.
        data: A pandas or polars frame, or a dict of columns.
        components: How many there are.
        priors: NumPyro distributions, or text such as "Normal(0, 5)", by the name of a site.
    """
    size = whole_number("components", components, 2, MAX_COMPONENTS)
    series, chosen, names = Series(y, data, distinct=size + 1), Priors(priors), Names()
    for note in series.table.drop(~series.present, f"{series.name} is missing"):
        names.notes.append(note)
        warnings.warn(note, stacklevel=2)
    parts = _components(series, size, "weight", chosen, names)
    names.axis("component", range(size), ["mean", "sigma", "weight"])
    names.dims["y"] = ("observation",)
    model = ReadyModel(normal_mixture, parts, len(series.known), y=series.known)
    return names.attach(model, chosen.words())


def hmm(
    y: Any, data: Any = None, *, states: int = 2, time: Any = None, priors: Given = None
) -> ReadyModel:
    """A hidden Markov chain of `states`, each with its own `mean` and `sigma`.

    `time` only names the rows. The other arguments are those of `mixture`.
    """
    size = whole_number("states", states, 2, MAX_COMPONENTS)
    series, chosen, names = Series(y, data, time, size + 1), Priors(priors), Names()
    parts = _components(series, size, "transition", chosen, names)
    names.axis("regime", range(size), ["mean", "sigma", "transition"])
    names.axis("next_regime", range(size), ["transition"])
    names.axis("time", series.times(names) or (), ["state", "y"])
    by_row = ["state", names.working("first"), names.working("state")]
    model = ReadyModel(hidden_markov, parts, **series.arrays(names))
    model.keep = stored(["mean", "sigma", "transition"], by_row, len(series.values), names)
    return names.attach(model, chosen.words())


def _components(series: Series, size: int, site: str, priors: Priors, names: Names) -> Components:
    mean = priors.take("mean", dist.Normal(series.centre, WIDTH * series.sd))
    # Flat at small scales, so that it does not widen a narrow component.
    default = dist.TruncatedNormal(0.0, series.sd, low=series.least_sd)
    sigma = priors.take("sigma", default)
    chances = priors.take(site, dist.Dirichlet(np.ones(size)))
    for name in ("mean", "sigma", site):
        names.working(name)
    return Components(
        size, Parameter(mean, series.centre, series.sd), Parameter(sigma, 0.0, series.sd), chances
    )
