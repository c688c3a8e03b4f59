"""A random walk observed with noise."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro.contrib.control_flow import scan

from gibbs_jax.models._priors import WIDTH, Given, Parameter, Priors
from gibbs_jax.models._ready import Names, ReadyModel, report
from gibbs_jax.models._series import Series, stored


class Parts(NamedTuple):
    start: Parameter
    sigma: Parameter
    sd_level: Parameter


def noisy_walk(parts: Parts, present: Array, y: Array | None = None) -> None:
    centre, unit = parts.start.centre, parts.start.unit
    sigma, step = parts.sigma.sample("_sigma"), parts.sd_level.sample("_sd_level")
    start = parts.start.sample("_start")

    def move(previous: Array, _: None) -> tuple[Array, Array]:
        return (value := numpyro.sample("_walk", dist.Normal(previous, step))), value

    level = centre + unit * jnp.append(start, scan(move, start, None, length=len(present) - 1)[1])
    report(sigma=unit * sigma, sd_level=unit * step, level=level)
    with numpyro.plate("time", len(present)):
        numpyro.sample("y", dist.Normal(level, unit * sigma).mask(present), obs=y)


def local_level(y: Any, data: Any = None, *, time: Any = None, priors: Given = None) -> ReadyModel:
    """A `level` that takes normal steps of sd `sd_level`, observed with noise of sd `sigma`.

    Args:
        y: An array, or the name of a column of `data`. The level goes on through missing values.
        data: A pandas or polars frame, or a dict of columns.
        time: Names for the rows, given in the same way as `y`. Every row is one step.
        priors: NumPyro distributions, or text, for `start`, `sigma` and `sd_level`.
    """
    series, chosen, names = Series(y, data, time), Priors(priors), Names()
    # A difference has variance 2 sigma^2 + sd_level^2, so its size bounds both.
    unit, first = float(np.sqrt(np.mean(np.diff(series.known) ** 2))), float(series.known[0])
    lead = np.sqrt(1 + series.present.argmax())
    start = chosen.take("start", dist.Normal(first, WIDTH * max(series.sd, unit * lead)))
    scales = [chosen.take(name, dist.Exponential(1 / unit)) for name in ("sigma", "sd_level")]
    parts = Parts(Parameter(start, first, unit), *(Parameter(x, 0.0, unit) for x in scales))
    for name in ("start", "sigma", "sd_level", "walk"):
        names.working(name)
    names.order += ["sigma", "sd_level"]
    names.axis("time", series.times(names) or (), ["level", "y"])
    model = ReadyModel(noisy_walk, parts, **series.arrays(names))
    model.keep = stored(["sigma", "sd_level"], ["level", "_walk"], len(series.values), names)
    return names.attach(model, chosen.words())
