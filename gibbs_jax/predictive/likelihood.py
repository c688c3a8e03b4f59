"""Each statement's log density by element, with its constants. It is NumPyro's, and not ours."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from gibbs_jax.diagnostics.elements import Sites
from gibbs_jax.engine import graph
from gibbs_jax.engine.graph import Node
from gibbs_jax.internals import without_own_check
from gibbs_jax.predictive.replay import Replay, spaced
from gibbs_jax.reading.statement import Statement, unwrapped


class Parts(NamedTuple):
    """A statement's value, mask and weight, and the tests outside which it has no density."""

    value: Any
    mask: Any
    scale: Any
    tests: list[Any]


def densities(
    replay: Replay,
    names: list[str],
    imputed: bool = False,
    values: Mapping[str, Node] | None = None,
) -> dict[str, Node]:
    """The log density of each element of these statements' batches, with its weight.

    It is zero where a mask hides it. Missing values are integrated out, unless they are `imputed`.
    `values` take the place of the observed ones.
    """

    def by_element(trace: dict[str, Any], parts: dict[str, Parts]) -> dict[str, jax.Array]:
        found = {}
        for name, (value, mask, scale, tests) in parts.items():
            statement, base = replay.reader.statements[name], unwrapped(trace[name]["fn"])[0]
            is_whole = imputed or not statement.observed
            counted = None if is_whole else replay.observed[name].counted
            log = _log_prob(base, value, statement, counted)
            for test in tests:
                log = jnp.where(test, log, -jnp.inf)
            log = log if scale is None else jnp.where(scale == 0, 0.0, scale * log)
            log = log if mask is None else jnp.where(mask, log, 0.0)
            if not is_whole and not (is_seen := seen(replay, name)).all():
                log = jnp.where(is_seen, log, 0.0)
            found[name] = jnp.broadcast_to(log, statement.shape).astype(float)
        return found

    parts = {name: _parts(replay, name, imputed, (values or {}).get(name)) for name in names}
    return replay.trace(by_element, parts)


def seen(replay: Replay, name: str) -> np.ndarray:
    """Which elements of a statement's batch have anything observed."""
    statement = replay.reader.statements[name]
    if not statement.observed:
        return np.zeros(statement.shape, bool)
    counted = replay.observed[name].counted
    return np.asarray(counted.any(tuple(range(len(statement.shape), counted.ndim))))


def event_axes(replay: Replay, names: list[str]) -> dict[str, tuple[int, ...]]:
    """The axes of each statement's batch that `to_event` has joined."""
    found = {}

    def read(trace: dict[str, Any]) -> None:
        for name in names:
            joined = trace[name]["fn"].event_dim - replay.reader.statements[name].event_dim
            found[name] = tuple(range(-joined, 0))

    replay.trace(read)
    return found


def _parts(replay: Replay, name: str, imputed: bool, value: Node | None) -> Parts:
    s, gaps = replay.reader.statements[name], replay.reader.gaps.get(name)
    # NumPyro's densities are finite outside their supports, and clip a probability to its range.
    tests = [s.valid[key] for key, constraint, _ in s.rules if constraint == "UnitInterval"]
    tests = [test for test in tests if test.variables and not s.event_dim]
    is_bounded = s.kind == "integer" or s.low is not None or s.high is not None
    if value is not None:
        tests += [] if s.event_dim else [graph.trace(_is_between, value, s.low, s.high)]
        return Parts(value, s.mask, s.scale, tests)
    value, inside = s.value, s.inside
    if gaps is not None and not imputed:  # Its own imputed values are never read, so not needed.
        filler = graph.constant(np.ones(gaps.variable.shape, gaps.variable.dtype))
        value, inside = graph.replace((value, inside), {gaps.variable: filler})
    tests += [inside] if is_bounded and inside is not None and inside.variables else []
    return Parts(value, s.mask, s.scale, tests)


def _is_between(value: jax.Array, low: Any, high: Any) -> jax.Array:
    return (value >= (-np.inf if low is None else low)) & (
        value <= (np.inf if high is None else high)
    )


def _log_prob(
    base: Any, value: jax.Array, statement: Statement, counted: np.ndarray | None
) -> jax.Array:
    event = () if counted is None else tuple(range(len(statement.shape), counted.ndim))
    if counted is None or np.array_equal(counted.any(event), counted.all(event)):
        base = without_own_check(base)  # Fillers need not be in the support.
        return base.log_prob(value.astype(int if statement.kind == "integer" else float))
    if type(base) is not dist.MultivariateNormal:
        raise statement.place.error(
            f"the likelihood of a partly missing {statement.family} value is not known.",
            "Leave out those rows, or name only the other observed sites.",
        )
    # The marginal of what was seen: each missing element becomes a standard normal at its mode.
    both = counted[..., None] & counted[..., None, :]
    covariance = jnp.where(both, base.covariance_matrix, np.eye(counted.shape[-1]))
    padded = dist.MultivariateNormal(0.0, covariance, validate_args=False)
    log = padded.log_prob(jnp.where(counted, value - base.loc, 0.0))
    return log + np.log(2 * np.pi) / 2 * np.sum(~counted, axis=-1)


class Pointwise(NamedTuple):
    """`values` are shaped (chain, draw, *counted.shape), or, if an observation is missing or
    masked, (chain, draw, n) with those that are counted in row-major order."""

    values: np.ndarray
    counted: np.ndarray


def log_likelihood(replay: Replay, sites: Sites) -> dict[str, Pointwise]:
    """Given all the latent sites. As in NumPyro, an event is one observation."""
    names = replay.named(sites, replay.purpose, as_data=False)
    joined = event_axes(replay, names)
    counted = {name: seen(replay, name).any(joined[name]) for name in names}

    def pointwise(logs: dict[str, jax.Array]) -> dict[str, jax.Array]:
        sums = {name: log.sum(joined[name]) for name, log in logs.items()}
        return {name: x if counted[name].all() else x[counted[name]] for name, x in sums.items()}

    nodes = graph.trace(pointwise, densities(replay, names))
    values = replay.evaluate(nodes, spaced(replay.draws))
    if not replay.parts:
        return {name: Pointwise(values[name], counted[name]) for name in names}
    by_node = {node: replay.within([node], names) for node in map(replay.node_of, names)}
    return {node: _of_node(replay, {x: values[x] for x in own}) for node, own in by_node.items()}


def _of_node(replay: Replay, parts: Mapping[str, np.ndarray]) -> Pointwise:
    """The density of a vector stands at its first element."""
    places = np.concatenate([replay.places(name).ravel() for name in parts])
    values = np.concatenate([x.reshape(*x.shape[:2], -1) for x in parts.values()], axis=-1)
    counted = np.zeros(replay.parts[next(iter(parts))].shape, bool)
    counted.flat[places] = True
    shape = counted.shape if counted.all() else (-1,)
    return Pointwise(values[..., np.argsort(places)].reshape(*values.shape[:2], *shape), counted)
