"""The observations given each draw: their log likelihood, new ones simulated, and a picture."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from gibbs_jax import random
from gibbs_jax.diagnostics.elements import Sites, checked
from gibbs_jax.diagnostics.replicates import MAX_SITES, Replicated, plot_replicates
from gibbs_jax.engine import graph
from gibbs_jax.engine.graph import Node
from gibbs_jax.internals import without_own_check
from gibbs_jax.interop.replay import Observed, Replay, replay_of
from gibbs_jax.reading.statement import read_statement, unwrapped
from gibbs_jax.storage.record import Record

if TYPE_CHECKING:
    from matplotlib.figure import Figure


PURPOSE = "predictive draws"
MAX_OBSERVATIONS = 20_000  # of one site in a picture
MIN_REPLICATES, MAX_REPLICATES = 80, 400
_SIMULATED_VALUES = 20_000_000
# Common laws whose parameters go element by element, so that only what is shown is simulated.
_BY_ELEMENT = (
    *(dist.Normal, dist.StudentT, dist.Poisson, dist.NegativeBinomial2),
    *(dist.BernoulliLogits, dist.BernoulliProbs, dist.BinomialLogits, dist.BinomialProbs),
)
_LIKELIHOOD = "the log likelihood"


def simulated(
    replay: Replay, names: list[str], places: Mapping[str, np.ndarray] | None = None
) -> dict[str, Node]:
    """A new value of each observed site, whole or at flat `places`, given its parents.

    An observed parent keeps its data.
    """

    def draw(trace: dict[str, Any], key: jax.Array) -> dict[str, jax.Array]:
        found = {}
        for name in names:
            parts = random.fold_in(key, list(trace).index(name)), trace[name], replay.observed[name]
            found[name] = _draw(*parts) if places is None else _draw_at(places[name], *parts)
        return found

    return replay.trace(draw, replay.reader.key)


def _draw_at(
    places: np.ndarray, key: jax.Array, site: dict[str, Any], observed: Observed
) -> jax.Array:
    base, shape = unwrapped(site["fn"])[0], observed.counted.shape
    if type(base) not in _BY_ELEMENT:
        return _draw(key, site, observed).ravel()[places]
    chosen = {
        name: jnp.broadcast_to(getattr(base, name), shape).ravel()[places]
        for name in base.arg_constraints
    }
    return type(base)(**chosen, validate_args=False).sample(key)


def _draw(key: jax.Array, site: dict[str, Any], observed: Observed) -> jax.Array:
    statement, base = observed.statement, unwrapped(site["fn"])[0]
    value = read_statement(site, statement.place, False, False, key).draw
    # An inherited `sample` need not match a density that the user has changed.
    if value is None and not type(base).__module__.startswith("numpyro."):
        value = base.expand(statement.shape).sample(key) if "sample" in vars(type(base)) else None
    if value is None:
        raise statement.place.error(
            f"new values of this {statement.family} cannot be simulated.",
            "Give the distribution a `sample` method, or name the other observed sites.",
        )
    return jnp.broadcast_to(value, observed.counted.shape)


def plot_predictive(fit: Record, sites: Sites = None) -> Figure:
    """Each observed site against data sets simulated from the posterior. Repeats exactly."""
    draws = checked(fit.draws)
    if not draws:
        raise ValueError(f"The fit has no draws, which are needed for {PURPOSE}. Keep some sites.")
    with replay_of(fit, PURPOSE) as replay:
        wanted = replay.named(sites, PURPOSE, as_data=True)
        shown = {name: replay.observed[name] for name in wanted[:MAX_SITES]}
        places = {name: _sample_of(site.counted) for name, site in shown.items()}
        nodes = simulated(replay, list(shown), places)
        affordable = _SIMULATED_VALUES // sum(site.counted.size for site in shown.values())
        count = int(np.clip(affordable, MIN_REPLICATES, MAX_REPLICATES))
        total = np.prod(next(iter(draws.values())).shape[:2])
        rows = np.random.default_rng(0).permutation(total)[:count]
        replicates = replay.evaluate(nodes, draws, PURPOSE, rows)
    panels = {
        name: Replicated(
            np.ravel(site.values)[places[name]].astype(float),  # type: ignore[arg-type]
            replicates[name].astype(float),
            is_discrete=site.statement.kind == "integer" or replicates[name].dtype.kind != "f",
            total=int(site.counted.sum()),
            ignores_censoring=site.statement.family.endswith("CensoredDistribution"),
        )
        for name, site in shown.items()
    }
    return plot_replicates(panels, len(wanted))


def _sample_of(counted: np.ndarray) -> np.ndarray:
    places = np.flatnonzero(counted)
    if len(places) <= MAX_OBSERVATIONS:
        return places
    return np.sort(np.random.default_rng(0).choice(places, MAX_OBSERVATIONS, replace=False))


class Pointwise(NamedTuple):
    """`values` are shaped (chain, draw, *counted.shape), or, if an observation is missing or
    masked, (chain, draw, n) with those that are counted in row-major order."""

    values: np.ndarray
    counted: np.ndarray


def log_likelihood(
    replay: Replay, draws: Mapping[str, np.ndarray], sites: Sites
) -> dict[str, Pointwise]:
    """As in NumPyro, an event is one observation. It has the weight that it had in sampling."""
    names = replay.named(sites, _LIKELIHOOD, as_data=False)
    counted: dict[str, np.ndarray] = {}

    def pointwise(trace: dict[str, Any], parts: dict[str, Any]) -> dict[str, jax.Array]:
        found = {}
        for name, (value, mask, scale) in parts.items():
            fn, observed = trace[name]["fn"], replay.observed[name]
            log, seen = _by_element(unwrapped(fn)[0], value, observed)
            log = log if scale is None else scale * log
            log = jnp.where(seen if mask is None else jnp.logical_and(seen, mask), log, 0.0)
            joined = tuple(range(observed.statement.event_dim - fn.event_dim, 0))
            log, counted[name] = log.sum(joined), seen.any(joined)
            found[name] = log if counted[name].all() else log[counted[name]]
        return found

    nodes = replay.trace(pointwise, {name: _parts(replay, name) for name in names})
    values = replay.evaluate(nodes, draws, _LIKELIHOOD)
    return {name: Pointwise(values[name], counted[name]) for name in names}


def _parts(replay: Replay, name: str) -> tuple[Node, Node | None, Node | None]:
    """A site's value, mask and weight. Its own imputed values are never read, so not needed."""
    statement, gaps = replay.observed[name].statement, replay.reader.gaps.get(name)
    value = statement.value
    if gaps is not None:
        filler = graph.constant(np.ones(gaps.variable.shape, gaps.variable.dtype))
        value = graph.replace(value, {gaps.variable: filler})
    return value, statement.mask, statement.scale


def _by_element(base: Any, value: jax.Array, observed: Observed) -> tuple[jax.Array, np.ndarray]:
    """The log density of each element of the batch, and whether it has anything observed."""
    statement, counted = observed.statement, observed.counted
    event = tuple(range(len(statement.shape), counted.ndim))
    seen = np.asarray(counted.any(event))
    if np.array_equal(seen, counted.all(event)):
        base = without_own_check(base)  # Fillers need not be in the support.
        return base.log_prob(value.astype(int if statement.kind == "integer" else float)), seen
    if type(base) is not dist.MultivariateNormal:
        raise statement.place.error(
            f"the likelihood of a partly missing {statement.family} value is not known.",
            "Leave out those rows, or name the other sites in log_likelihood=[...].",
        )
    # The marginal of what was seen: each missing element becomes a standard normal at its mode.
    both = counted[..., None] & counted[..., None, :]
    covariance = jnp.where(both, base.covariance_matrix, np.eye(counted.shape[-1]))
    padded = dist.MultivariateNormal(0.0, covariance, validate_args=False)
    log = padded.log_prob(jnp.where(counted, value - base.loc, 0.0))
    return log + np.log(2 * np.pi) / 2 * np.sum(~counted, axis=-1), seen
