"""Sites in unconstrained coordinates, for the updates that need the whole real line."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpyro.distributions import constraints
from numpyro.distributions.transforms import ParameterFreeTransform, Transform, biject_to

from gibbs_jax.analysis.signs import number
from gibbs_jax.engine.folding import fold
from gibbs_jax.engine.graph import Node, evaluate
from gibbs_jax.problem.model import Env, Role, Site, Term, log_density, touching, with_safe_logs
from gibbs_jax.steps.links import softplus


def bijection(constraint: constraints.Constraint) -> Transform:
    """NumPyro's map onto a support, which raises `NotImplementedError` if it has none."""
    return _Stereographic() if constraint is constraints.sphere else biject_to(constraint)


class _Stereographic(ParameterFreeTransform):
    """Onto the sphere from the point at radius sinh|x|, so that the far pole gives light tails.

    The sphere is then reflected, to put that pole in no direction that a model would single out.
    """

    domain, codomain = constraints.real_vector, constraints.sphere

    def __call__(self, x: Any) -> Array:
        r = _length(x)
        height = 2 / jnp.cosh(r) ** 2 - 1
        return _reflected(jnp.concatenate([2 * jnp.tanh(r) / jnp.cosh(r) * x / r, height], -1))

    def _inverse(self, y: Any) -> Array:
        across, height = jnp.split(_reflected(y), [y.shape[-1] - 1], axis=-1)
        width = _length(across)
        return jnp.arcsinh(jnp.tan(jnp.arctan2(width, height) / 2)) * across / width

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> Array:
        r, size = _length(x)[..., 0], x.shape[-1]
        log_cosh = jnp.logaddexp(r, -r) - math.log(2)
        return size * (math.log(2) - log_cosh) + (size - 1) * jnp.log(jnp.tanh(r) / r)

    def inverse_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-1], shape[-1] - 1)


def _length(x: Array) -> Array:
    return jnp.sqrt(jnp.sum(x**2, axis=-1, keepdims=True) + jnp.finfo(x.dtype).eps ** 2)


def _reflected(y: Array) -> Array:
    normal = np.sqrt(np.arange(2.0, y.shape[-1] + 2))
    return y - 2 * jnp.sum(y * normal, axis=-1, keepdims=True) * normal / (normal @ normal)


def free_shape(site: Site) -> tuple[int, ...]:
    if site.kind == "simplex":
        return (*site.shape[:-1], site.shape[-1] - 1)
    if site.kind == "other":
        return tuple(bijection(site.constraint).inverse_shape(site.shape))
    return site.shape


def constrain(site: Site, free: Array, env: Env) -> tuple[Env, Array]:
    """The site's entries, and the log Jacobian: by element for the kind "real", else in total."""
    if site.kind == "simplex":
        log = jax.nn.log_softmax(jnp.pad(free, [(0, 0)] * (free.ndim - 1) + [(0, 1)]))
        return site.entries(jnp.exp(log), log), log.sum()
    if site.kind == "other":
        transform = bijection(site.constraint)
        value = transform(free)
        return site.entries(value), jnp.sum(transform.log_abs_det_jacobian(free, value))
    low, high = evaluate((site.low, site.high), env)
    from_zero = site.low is not None and number(site.low) == 0
    if _may_be_infinite(site):
        value, jacobian = _partly_bounded(free, low, high)
        return site.entries(value), jacobian
    if low is not None and high is not None:
        logs = -softplus(-free), -softplus(free)
        width = high - low
        value = jnp.clip(low + width * lax.logistic(free), low, high)
        if from_zero and site.high is not None and number(site.high) == 1:
            return site.entries(value, *logs), logs[0] + logs[1]
        exact = [logs[0] + jnp.log(width)] if from_zero else []
        return site.entries(value, *exact), logs[0] + logs[1] + jnp.log(width)
    if from_zero:
        return site.entries(jnp.exp(free), free), free
    if low is None and high is None:
        return site.entries(free), jnp.zeros_like(free)
    return site.entries(high - jnp.exp(free) if low is None else low + jnp.exp(free)), free


def unconstrain(site: Site, env: Env) -> Array:
    value = env[site.variable]
    # A value that was flung onto its bound must be able to leave it.
    edge = math.log(jnp.finfo(value.dtype).eps)
    logs = [jnp.where(log == -jnp.inf, edge, log) for log in evaluate(site.logs, env)]
    if site.kind == "simplex":
        return logs[0][..., :-1] - logs[0][..., -1:]
    if site.kind == "other":
        return bijection(site.constraint).inv(value)
    if not site.bounds:
        return value
    low, high = evaluate((site.low, site.high), env)
    above = below = jnp.zeros_like(value)
    if site.low is not None:
        above = logs[0] if number(site.low) == 0 else _log_gap(value, low)
    if site.high is not None:
        below = logs[1] if number(site.high) == 1 and len(logs) > 1 else _log_gap(value, high)
    if not _may_be_infinite(site):
        return below if low is None else above - below
    has_low, has_high = (bound is not None and jnp.isfinite(bound) for bound in (low, high))
    return jnp.where(has_low, above - below, jnp.where(has_high, below, value))


def _log_gap(value: Array, bound: Array) -> Array:
    """Rounding may have put a value on its bound, which is minus infinity in these coordinates."""
    smallest = jnp.finfo(value.dtype).eps * jnp.abs(bound) / 4 + jnp.finfo(value.dtype).tiny
    return jnp.where(jnp.isinf(bound), 0, jnp.log(jnp.maximum(jnp.abs(value - bound), smallest)))


def _may_be_infinite(site: Site) -> bool:
    def surely_finite(bound: Node) -> bool:
        return bound.known and bool(np.isfinite(fold(bound)).all())

    return not all(map(surely_finite, site.bounds))


def _partly_bounded(free: Array, low: Array | None, high: Array | None) -> tuple[Array, Array]:
    """The same maps, chosen for each element by which of its bounds are finite."""
    low = jnp.asarray(-jnp.inf) if low is None else low
    high = jnp.asarray(jnp.inf) if high is None else high
    has_low, has_high = jnp.isfinite(low), jnp.isfinite(high)
    both, one = has_low & has_high, has_low ^ has_high
    low, high = jnp.where(has_low, low, 0), jnp.where(has_high, high, 0)
    width, gap = jnp.where(both, high - low, 1), jnp.exp(jnp.where(one, free, 0))
    inside = jnp.clip(low + width * lax.logistic(free), low, high)
    value = jnp.where(both, inside, jnp.where(has_low, low + gap, jnp.where(one, high - gap, free)))
    jacobian = jnp.log(width) - softplus(free) - softplus(-free)
    return value, jnp.where(both, jacobian, jnp.where(one, free, 0))


class Coordinates:
    """Continuous sites as one unconstrained vector, and the terms that then give their density."""

    def __init__(self, sites: Sequence[Site], terms: Sequence[Term]) -> None:
        # A bound may use earlier sites of the block. Any other is left to its guard.
        self.sites, kept = [], set()
        for position, site in enumerate(sites):
            unset = {later.variable for later in sites[position:]}
            if any(bound.variables & unset for bound in site.bounds):
                kept.add(site.name)
                site = replace(site, low=None, high=None)
            self.sites.append(site)
        handled = {site.name for site in sites} - kept
        own = with_safe_logs(touching(terms, *sites))
        self.terms = [t for t in own if t.role != Role.SUPPORT or t.place.name not in handled]
        self.shapes = [free_shape(site) for site in self.sites]
        self.ends = [0, *itertools.accumulate(map(math.prod, self.shapes))]
        self.size = self.ends[-1]

    def flatten(self, env: Env) -> Array:
        return jnp.concatenate([unconstrain(site, env).ravel() for site in self.sites])

    def pieces(self, vector: Array) -> dict[Site, Array]:
        """By a split, whose gradient is one copy, where that of slices is a sum of padded ones."""
        found = jnp.split(vector, self.ends[1:-1]) if self.sites else []
        return {s: x.reshape(n) for s, x, n in zip(self.sites, found, self.shapes, strict=True)}

    def at(self, vector: Array, env: Env) -> tuple[Env, Array]:
        """`env` with the block at `vector`, and the log Jacobian."""
        env, total = dict(env), jnp.zeros(())
        for site, free in self.pieces(vector).items():
            entries, jacobian = constrain(site, free, env)
            env.update(entries)
            total += jnp.sum(jacobian)
        return env, total

    def density(self, env: Env) -> Callable[[Array], Array]:
        """The log density of the vector, given the other sites in `env`."""

        def at(vector: Array) -> Array:
            moved, jacobian = self.at(vector, env)
            return jacobian + log_density(self.terms, moved)

        return at
