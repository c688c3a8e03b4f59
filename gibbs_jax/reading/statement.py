"""Taking one `sample` statement apart while the model is being traced."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints

from gibbs_jax import internals, random
from gibbs_jax.problem.place import Place
from gibbs_jax.reading.explicit import Explicit, Truncated
from gibbs_jax.reading.families import FAMILIES, SOMETIMES, log_sine_normaliser, parameter_names

_TRUNCATED = ("LeftTruncated", "RightTruncated", "TwoSidedTruncated")
_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclass
class Statement:
    """The fields that are not static hold arrays during the trace, and nodes after it."""

    place: Place = field(metadata=_STATIC)
    family: str = field(metadata=_STATIC)
    observed: bool = field(metadata=_STATIC)
    truncated: bool = field(metadata=_STATIC)
    within_scan: bool = field(metadata=_STATIC)
    shape: tuple[int, ...] = field(metadata=_STATIC)  # Of the batch, with `to_event` undone.
    event_dim: int = field(metadata=_STATIC)
    kind: str = field(metadata=_STATIC)
    support: str = field(metadata=_STATIC)
    constraint: Any = field(metadata=_STATIC)
    # Each parameter's name, its constraint, and whether that is on single elements.
    rules: tuple[tuple[str, str, bool], ...] = field(metadata=_STATIC)
    given: Any  # The value as the model gave it,
    value: Any  # and with a valid stand-in wherever it is masked.
    parameters: dict[str, Any]
    valid: dict[str, Any]  # Whether each parameter meets its constraint.
    inside: Any  # Whether the value is in the support.
    low: Any
    high: Any
    log_mass: Any  # Between the bounds, if a truncation gives it.
    mask: Any
    scale: Any
    log_prob: Any  # Of each element of the batch, without the guard on its support.
    reference: Any  # Its part of NumPyro's `log_density`, in which no rule of ours has a say.
    centre: Any
    spread: Any
    draw: Any


def unwrapped(fn: Any) -> tuple[Any, Any]:
    """The distribution under all `to_event`, `expand` and `mask` calls, and its batch's mask."""
    masks = []
    while type(fn) in (dist.Independent, dist.ExpandedDistribution, dist.MaskedDistribution):
        if type(fn) is dist.MaskedDistribution and internals.mask_of(fn) is not True:
            masks.append((internals.mask_of(fn), fn.event_dim))
        fn = fn.base_dist
    if any(mask is False for mask, _ in masks):
        return fn, False
    combined = None
    for mask, event_dim in masks:
        mask = _padded(mask, event_dim - fn.event_dim)
        combined = mask if combined is None else combined & mask
    return fn, combined


def unless_masked(valid: jax.Array, mask: jax.Array | None) -> jax.Array:
    """A test of each element of the batch, which masked elements pass."""
    return valid if mask is None else jnp.where(mask, valid, True)


def read_statement(
    site: Mapping[str, Any], place: Place, imputed: bool, stands_in: bool, key: jax.Array | None
) -> Statement:
    """With a key, the statement includes a draw from its distribution.

    A site that is `imputed` gets a centre and a spread. One that `stands_in` is the latent part of
    a site with an `obs_mask`.
    """
    fn, observed = site["fn"], site["is_observed"]
    base, mask = unwrapped(fn)
    scale = site["scale"]
    if scale is not None:
        scale = _padded(_real(scale), fn.event_dim - base.event_dim)
    if stands_in:  # `obs_mask` leaves unused entries without a density: give them the prior's.
        scale = None if scale is None or mask is None else jnp.where(mask, scale, 1)
        mask = None
    value = given = jnp.asarray(site["value"])
    if type(base) is dist.IntervalCensoredDistribution:
        value = given = _with_both_ends(base, given)
    if (support := base.support) is None:
        remedy = "Give it a `support`, or write it outside `scan`, which may have lost that."
        raise place.error(f"its {_family(base)} has no support.", remedy)
    if observed and mask is not None and base.event_shape != (0,):
        with contextlib.suppress(NotImplementedError):
            like = jnp.broadcast_to(given, jnp.broadcast_shapes(given.shape, base.shape()))
            value = jnp.where(_padded(mask, base.event_dim), given, support.feasible_like(like))
    shapes = [shape[: len(shape) - base.event_dim] for shape in (fn.shape(), value.shape)]
    shape = jnp.broadcast_shapes(*shapes, () if scale is None else scale.shape)

    truncated = isinstance(base, Truncated) or _family(base).startswith(_TRUNCATED)
    inner = base.base_dist if truncated else base
    family = _family(inner)
    parameters = {name: _real(getattr(inner, name)) for name in parameter_names(family)}
    plain = not truncated and mask is None and scale is None
    by_formula = plain and family in FAMILIES and family not in SOMETIMES
    rules, valid = _checked_parameters(inner, parameters)
    kind, low, high, constraint = _support(support)
    centre, spread = (None, None) if observed and not imputed else _bulk(inner, kind)
    in_parts = stands_in or (observed and imputed)  # NumPyro gives these no density as a whole.
    return Statement(
        place=place,
        family=family,
        observed=observed,
        truncated=truncated,
        within_scan=internals.is_in_scan(site),
        shape=tuple(shape),
        event_dim=base.event_dim,
        kind=kind,
        support=_named(support),
        constraint=None if observed or jax.tree.leaves(constraint) else constraint,
        rules=rules,
        given=given,
        value=value,
        parameters=parameters,
        valid=valid,
        inside=_inside(support, value, base.event_dim),
        low=low,
        high=high,
        log_mass=_real(base.log_mass) if isinstance(base, Truncated) else None,
        mask=None if mask is None else jnp.asarray(mask),
        scale=scale,
        log_prob=None if by_formula and not in_parts else _log_prob(base, value, kind),
        reference=None if in_parts else _reference(site, kind),
        centre=centre,
        spread=spread,
        draw=None if key is None else _forward(key, base, inner, shape, low, high),
    )


def _family(fn: Any) -> str:
    """A subclass of the user's may change the density, so it gets a name that no rule knows."""
    own = type(fn).__module__.startswith("numpyro.distributions.")
    return type(fn).__name__ if own else f"{type(fn).__module__}.{type(fn).__name__}"


def _padded(array: Any, dims: int) -> jax.Array:
    return jnp.reshape(array, jnp.shape(array) + (1,) * dims)


def _real(array: Any) -> jax.Array:
    from scipy.sparse import issparse

    return jnp.asarray(array.toarray() if issparse(array) else array, float)


def _log_prob(fn: Any, value: jax.Array, kind: str) -> jax.Array:
    """The statement's own support gets a guard. Only the distributions inside it check theirs."""
    return internals.without_own_check(_with_short_series(fn)).log_prob(_typed(value, kind))


def _with_short_series(fn: Any) -> Any:
    """NumPyro sums a million terms for each row of this normaliser, which takes gigabytes."""
    fn = copy.copy(fn)
    parts = {name: x for name, x in vars(fn).items() if isinstance(x, dist.Distribution)}
    vars(fn).update({name: _with_short_series(part) for name, part in parts.items()})
    if type(fn) is dist.SineBivariateVonMises:
        concentrations = jnp.stack([_real(fn.phi_concentration), _real(fn.psi_concentration)])
        fn.norm_const = log_sine_normaliser(concentrations, _real(fn.correlation))
    return fn


def _typed(value: Any, kind: str) -> jax.Array:
    return jnp.asarray(value).astype(int if kind == "integer" else float)


def _reference(site: Mapping[str, Any], kind: str) -> jax.Array | None:
    try:
        log_prob = site["fn"].log_prob(_typed(site["value"], kind))
    except Exception:  # A formula of ours may take what NumPyro cannot.
        return None
    return log_prob if site["scale"] is None else site["scale"] * log_prob


def _with_both_ends(fn: Any, intervals: jax.Array) -> jax.Array:
    """The open end of an interval is never used, and may be infinite or NaN. It gets the other."""
    low, high = intervals[..., 0], intervals[..., 1]
    left, right = fn.left_censored, fn.right_censored
    return jnp.stack([jnp.where(left & ~right, high, low), jnp.where(right & ~left, low, high)], -1)


def _elementwise(constraint: Any) -> Any:
    while isinstance(constraint, constraints.independent):
        constraint = constraint.base_constraint
    return constraint


def _named(constraint: Any) -> str:
    return type(_elementwise(constraint)).__name__.lstrip("_")


def _checked_parameters(fn: Any, parameters: Mapping[str, Any]) -> tuple[tuple, dict[str, Any]]:
    rules, valid = [], {}
    for name, constraint in fn.arg_constraints.items():
        value = parameters.get(name, vars(fn).get(name))
        trivial = constraint in (constraints.real, constraints.real_vector)
        if value is None or trivial or constraints.is_dependent(constraint):
            continue
        if constraint.event_dim < 2:  # An invalid matrix gives a NaN density.
            holds = jnp.asarray(constraint(jnp.asarray(value)))
            inner = range(len(fn.batch_shape), holds.ndim) if fn.event_dim else ()
            valid[name] = holds.all(inner) if inner else holds
            rules.append((name, _named(constraint), not constraint.event_dim))
    return tuple(rules), valid


def _inside(support: Any, value: jax.Array, event_dim: int) -> jax.Array | None:
    """Whether each element of the batch is in the support."""
    if constraints.is_dependent(support):
        return None
    inside = jnp.asarray(support(value))
    return inside.all(range(support.event_dim - event_dim, 0))


def _support(support: Any) -> tuple[str, Any, Any, Any]:
    """A site's kind, its elementwise bounds, and its constraint if those do not describe it."""
    inner = _elementwise(support)
    if inner is constraints.boolean:
        return "integer", _real(0), _real(1), None
    if inner is constraints.simplex:
        return "simplex", None, None, None
    low, high = (getattr(inner, name, None) for name in ("lower_bound", "upper_bound"))
    if inner.event_dim or (low is None and high is None and inner is not constraints.real):
        return "other", None, None, inner
    low, high = (None if bound is None else _real(bound) for bound in (low, high))
    return "integer" if inner.is_discrete else "real", low, high, None


def _bulk(fn: Any, kind: str) -> tuple[Any, Any]:
    if kind not in ("real", "integer"):
        return None, None
    if fn.support is constraints.real and {"loc", "scale"} <= vars(fn).keys():
        return _real(fn.loc), _real(fn.scale)
    if type(fn) in (dist.HalfCauchy, dist.HalfNormal):
        return _real(fn.scale) / 2, _real(fn.scale) / 2
    if fn.has_enumerate_support and "Binomial" not in _family(fn):
        return None, None
    try:
        with np.errstate(all="ignore"):  # A moment may not exist.
            return _real(fn.mean), jnp.sqrt(_real(fn.variance))
    except (NotImplementedError, AttributeError, ArithmeticError):
        return None, None


def _parts(fn: Any) -> list[Any]:
    """A distribution and all those that it is built from."""
    fields = jax.tree.leaves(vars(fn), is_leaf=lambda x: isinstance(x, dist.Distribution))
    return [fn, *(y for x in fields if isinstance(x, dist.Distribution) for y in _parts(x))]


def _forward(key: jax.Array, fn: Any, inner: Any, shape: tuple, low: Any, high: Any) -> Any:
    """A draw of the whole site, by our own variates where NumPyro's are slow or fail in a tail."""
    family = _family(inner)
    if isinstance(fn, Explicit):
        return fn.draw and fn.expand(shape).sample(key)
    if any(not type(part).__module__.startswith("numpyro.") for part in _parts(fn)):
        return None  # The user's density need not be normalised, or match an inherited `sample`.
    low = -jnp.inf if low is None else low
    high = jnp.inf if high is None else high
    if family == "Normal" and fn is inner:
        return fn.loc + fn.scale * random.normal(key, shape)
    if family == "Normal":
        a, b = (low - inner.loc) / inner.scale, (high - inner.loc) / inner.scale
        draw = inner.loc + inner.scale * random.truncated_normal(key, a, b, shape)
        return jnp.clip(draw, low, high)
    if family == "Gamma" and fn is inner:
        return random.gamma(key, fn.concentration, shape) / fn.rate
    if family == "Beta":
        return random.beta(key, fn.concentration1, fn.concentration0, shape)
    if family == "Dirichlet":
        return random.dirichlet(key, fn.concentration, shape)
    if "Multinomial" in family and isinstance(fn.total_count, jax.core.Tracer):
        return _multinomial(key, fn, shape)
    # NumPyro cannot draw for a total that is a float.
    is_loose = family.startswith("Binomial") and jnp.result_type(fn.total_count).kind == "f"
    is_narrow = not jax.config.jax_enable_x64
    if is_loose or (is_narrow and family.startswith(("Bernoulli", "Binomial", "Categ"))):
        return _with_rare_outcomes(key, fn, family, shape)
    try:
        return fn.expand(shape).sample(key)
    except NotImplementedError:
        return None


def _multinomial(key: jax.Array, fn: Any, shape: tuple) -> jax.Array:
    """NumPyro's draws ignore a total that is not fixed."""
    key, other = random.split(key)
    is_mixed = isinstance(fn, dist.DirichletMultinomial)
    probs = random.dirichlet(other, fn.concentration, shape) if is_mixed else _real(fn.probs)
    total = jnp.broadcast_to(_real(fn.total_count), shape)
    counts = jax.random.multinomial(key, total, jnp.broadcast_to(probs, shape + fn.event_shape))
    return counts.astype(int)


def _with_rare_outcomes(key: jax.Array, fn: Any, family: str, shape: tuple) -> jax.Array:
    """In float32 NumPyro's uniforms are 0 once in 8 million, so none of its outcomes is rarer."""
    if family.startswith("Binomial"):
        return jax.random.binomial(key, _real(fn.total_count), _real(fn.probs), shape).astype(int)
    if family.startswith("Categorical"):
        logits = fn.logits if family.endswith("Logits") else jnp.log(fn.probs)
        return random.categorical(key, logits, shape=shape)
    logits = fn.logits if family.endswith("Logits") else jnp.log(fn.probs) - jnp.log1p(-fn.probs)
    is_rare = random.uniform(key, shape) < jax.nn.sigmoid(-jnp.abs(logits))
    return jnp.where(logits < 0, is_rare, ~is_rare).astype(int)
