"""New values of sites given their parents, as graphs."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import lax

from gibbs_jax import random
from gibbs_jax.engine import graph
from gibbs_jax.engine.graph import Node
from gibbs_jax.predictive.dependence import Dependence
from gibbs_jax.predictive.replay import Replay, traced_given
from gibbs_jax.predictive.variates import VARIATES
from gibbs_jax.problem.model import Env
from gibbs_jax.reading.statement import Statement, read_statement, unwrapped

MAX_STEPS = 2000  # Of a recursion, each of which costs a pass over all its steps.


def simulated(
    replay: Replay, names: list[str], places: Mapping[str, np.ndarray] | None = None
) -> dict[str, Node]:
    """A new value of each site, whole or at flat `places`, given its parents.

    An observed parent keeps its data.
    """

    def draw(trace: dict[str, Any], key: jax.Array) -> dict[str, jax.Array]:
        found = {}
        for name in names:
            own = random.fold_in(key, list(trace).index(name))
            parts = own, trace[name], replay.reader.statements[name]
            found[name] = _draw(*parts, places[name] if places else None)
        return found

    return replay.trace(draw, replay.reader.key)


def expectations(replay: Replay, names: list[str]) -> dict[str, Node]:
    """The mean of each site given its parents. For categories, the chance of each."""

    def expected(site: dict[str, Any], statement: Statement) -> jax.Array:
        base = unwrapped(site["fn"])[0]
        is_named = statement.family.startswith("Categorical") or isinstance(
            base, dist.OrderedLogistic
        )
        is_own = not type(base).__module__.startswith("numpyro.")
        if is_named or (is_own and isinstance(vars(type(base)).get("probs"), property)):
            return jnp.broadcast_to(base.probs, (*statement.shape, base.probs.shape[-1]))
        try:
            if is_own and "mean" not in vars(type(base)):  # The inherited one need not match.
                raise NotImplementedError
            return jnp.broadcast_to(base.mean, _shape(site, statement)).astype(float)
        except NotImplementedError:
            remedy = "Average the predictive draws instead."
            raise statement.place.error(f"its {statement.family} has no `mean`.", remedy) from None

    statements = replay.reader.statements
    return replay.trace(lambda trace: {n: expected(trace[n], statements[n]) for n in names})


def redrawn(replay: Replay, names: Collection[str], draws: Mapping[str, Node]) -> dict[Node, Node]:
    """For the variables of some latent sites, values drawn in turn, each given the earlier ones."""
    reader, values = replay.reader, dict[Node, Node]()
    own: dict[Node, Node] = {}
    for name in (name for name in reader.statements if name in names):
        x, gaps = reader.variables[name], reader.gaps.get(name)
        draw = gaps.taken(draws[name]) if gaps else draws[name]
        own[x] = graph.trace(lambda v, x=x: jnp.broadcast_to(v, x.shape).astype(x.dtype), draw)
        values[x] = graph.replace(own[x], values)
    if all(value.variables.isdisjoint(own) for value in values.values()):
        return values
    return _step_by_step(replay, names, own)


def _step_by_step(
    replay: Replay, names: Collection[str], own: dict[Node, Node]
) -> dict[Node, Node]:
    """Where elements depend on others of their site, each is drawn once its parents have been."""
    steps, key = _steps(replay, names), replay.reader.key
    variables = [replay.reader.variables[name] for name in steps]

    def run(env: Env, first: jax.Array) -> list[jax.Array]:
        def step(number: jax.Array, now: list[jax.Array]) -> list[jax.Array]:
            moved = env | dict(zip(variables, now, strict=True))
            new = graph.evaluate(
                [own[x] for x in variables], moved | {key: random.fold_in(first, number)}
            )
            return [*map(jnp.where, (at == number for at in steps.values()), new, now)]

        count = 1 + max(int(at.max()) for at in steps.values())
        return lax.fori_loop(0, count, step, [jnp.ones(x.shape, x.dtype) for x in variables])

    # Other sites fold small numbers into the key.
    first = graph.trace(lambda key: random.fold_in(key, 2**30), key)
    values = traced_given(run, [own[x] for x in variables], {*variables, key}, first)
    return dict(zip(variables, values, strict=True))


def _steps(replay: Replay, names: Collection[str]) -> dict[str, np.ndarray]:
    """For each element of these sites, the length of its longest line of ancestors among them."""
    dependence = Dependence(replay, names)
    is_drawn = dependence.of(names)
    edges = is_drawn[dependence.element] & (dependence.prior[dependence.element] != dependence.row)
    row, parent = dependence.row[edges], dependence.element[edges]
    steps, opaque = np.zeros(len(dependence.observed), int), dependence.opaque & {*names}
    for _ in range(0 if opaque else MAX_STEPS):
        before = steps.copy()
        np.maximum.at(steps, row, before[dependence.prior[parent]] + 1)
        if np.array_equal(before, steps):
            return {
                name: steps[dependence.prior[span]].reshape(dependence.variables[name].shape)
                for name, span in dependence.elements.items()
                if name in names
            }
    cause = "an order that is not known" if opaque else f"over {MAX_STEPS:,} steps"
    raise replay.reader.statements[min(opaque or names)].place.error(
        f"its elements depend on each other in {cause}, so they cannot be drawn anew.",
        "To forecast, add missing values to the end of the series before fitting.",
    )


def _shape(site: dict[str, Any], statement: Statement) -> tuple[int, ...]:
    return (*statement.shape, *unwrapped(site["fn"])[0].event_shape)


def _draw(
    key: jax.Array, site: dict[str, Any], statement: Statement, places: np.ndarray | None
) -> jax.Array:
    base = unwrapped(site["fn"])[0]
    if type(base) not in VARIATES:
        whole = _by_its_own_method(key, site, statement)
        return whole if places is None else whole.ravel()[places]
    names, draw = VARIATES[type(base)]
    parameters = (jnp.asarray(getattr(base, name), float) for name in names)
    parameters = (jnp.broadcast_to(x, statement.shape).ravel() for x in parameters)
    value = draw(key, *(x if places is None else x[places] for x in parameters))
    return value.reshape(statement.shape) if places is None else value


def _by_its_own_method(key: jax.Array, site: dict[str, Any], statement: Statement) -> jax.Array:
    base = unwrapped(site["fn"])[0]
    value = read_statement(site, statement.place, False, False, key).draw
    # An inherited `sample` need not match a density that the user has changed.
    if value is None and not type(base).__module__.startswith("numpyro."):
        value = base.expand(statement.shape).sample(key) if "sample" in vars(type(base)) else None
    if value is None:
        raise statement.place.error(
            f"new values of this {statement.family} cannot be simulated.",
            "Give the distribution a `sample` method, or name the other observed sites.",
        )
    return jnp.broadcast_to(
        value, jnp.broadcast_shapes(_shape(site, statement), statement.given.shape)
    )
