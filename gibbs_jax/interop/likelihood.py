"""The log likelihood of each observation at each draw."""

from collections.abc import Mapping
from copy import copy
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from gibbs_jax.diagnostics.elements import Sites
from gibbs_jax.engine import graph
from gibbs_jax.engine.graph import Node
from gibbs_jax.interop.replay import Observed, Replay
from gibbs_jax.reading.statement import unwrapped

PURPOSE = "the log likelihood"


class Pointwise(NamedTuple):
    """`values` are shaped (chain, draw, *counted.shape), or, if an observation is missing or
    masked, (chain, draw, n) with those that are counted in row-major order."""

    values: np.ndarray
    counted: np.ndarray


def log_likelihood(
    replay: Replay, draws: Mapping[str, np.ndarray], sites: Sites
) -> dict[str, Pointwise]:
    """As in NumPyro, an event is one observation. It has the weight that it had in sampling."""
    names = replay.named(sites, PURPOSE, as_data=False)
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
    values = replay.evaluate(nodes, draws, PURPOSE)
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
        base = copy(base)
        base._validate_args = False  # Fillers need not be in the support.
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
