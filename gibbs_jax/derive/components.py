"""Starting guesses for the locations and scales that latent labels choose among.

A component that starts far from all the data never gets any. So locations start spread over the
data, in order, which also labels the components alike in every chain.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from gibbs_jax.analysis import algebra
from gibbs_jax.analysis.operations import moved, steering
from gibbs_jax.engine.graph import Node, evaluate
from gibbs_jax.problem.model import Model

# From noise on (-1, 1), shaped as the site, to a centre and how far from it a start may lie.
Guess = Callable[[Array], tuple[Array, ArrayLike]]
MAX_ROWS = 512


def guesses_from_data(model: Model) -> dict[Node, Guess]:
    guesses: dict[Node, Guess] = {}
    for factor in model.factors:
        if factor.value.variables or factor.value.size < 2 or "loc" not in factor.parameters:
            continue
        data = evaluate(factor.value, {}).astype(float)
        data = jnp.log(data) if factor.family == "LogNormal" else data
        source, scale = _chosen_among(factor.parameters["loc"]), factor.parameters.get("scale")
        for site in model.sites:
            if source and site.variable in source.variables and not site.bounds:
                guesses[site.variable] = partial(_locations, data)
        if scale := _chosen_among(scale) or (source and scale):
            base, exponent = algebra.as_power(scale) or (scale, algebra.Exponent(1))
            if base.op == "variable" and not exponent.factors:
                guesses[base] = partial(_scale, data, exponent.number)
    return guesses


def _chosen_among(node: Node | None) -> Node | None:
    """The array from which a latent label picks the node's elements."""
    chosen = False
    while node is not None and len(moved(node)) == 1:
        chosen = chosen or any(source.variables for source in steering(node))
        node = node.inputs[0]
    if node is not None and node.op == "select_n":
        chosen = chosen or bool(node.inputs[0].variables)
    return node if chosen else None


def _scale(data: Array, power: float, noise: Array) -> tuple[Array, float]:
    """For a site whose given power is the sd."""
    return jnp.power(data.std() / 2, 1 / power), 0.1


def _locations(data: Array, noise: Array) -> tuple[Array, Array]:
    count = len(noise) if noise.ndim else 1
    if noise.ndim == 2 and data.shape[-1:] == noise.shape[-1:]:
        rows = data.reshape(-1, noise.shape[-1])
        return _cluster_means(rows, (noise[:, 0] + 1) / 2), rows.std(axis=0) / (8 * count)
    rank = jnp.arange(count).reshape(noise.shape[:1] + (1,) * (noise.ndim - 1))
    place = (2 * rank + 1 + noise / 2) / count - 1
    return data.mean() + 1.5 * data.std() * place, data.std() / (8 * count)


def _cluster_means(rows: Array, uniforms: Array) -> Array:
    """A few rounds of k-means, from rows that are picked to lie far from one another."""
    rows = jnp.asarray(rows)[:: 1 + len(rows) // MAX_ROWS]
    spread = jnp.where(rows.std(axis=0) > 0, rows.std(axis=0), 1)

    def distances(centre: Array) -> Array:
        return jnp.sum(((rows - centre[..., None, :]) / spread) ** 2, axis=-1)

    def pick(nearest: Array, u: Array) -> tuple[Array, Array]:
        running = jnp.cumsum(nearest**2)
        row = rows[jnp.sum(running < u * running[-1])]
        return jnp.minimum(nearest, distances(row)), row

    def improve(_: int, centres: Array) -> Array:
        own = distances(centres).argmin(axis=0) == jnp.arange(len(centres))[:, None]
        return (centres + (own[..., None] * rows).sum(axis=1)) / (1 + own.sum(axis=1))[:, None]

    centres = lax.scan(pick, jnp.full(len(rows), 1e4, rows.dtype), uniforms)[1]
    centres = lax.fori_loop(0, 5, improve, centres)
    return centres[jnp.argsort(centres[:, 0])]
