"""A model's joint density as NumPyro itself computes it. None of the derivation is used."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax.flatten_util import ravel_pytree
from numpyro import handlers
from numpyro.distributions import (
    Distribution,
    ExpandedDistribution,
    Independent,
    MaskedDistribution,
    biject_to,
    constraints,
)
from numpyro.distributions.transforms import IdentityTransform, Transform
from numpyro.infer.util import compute_log_probs, potential_energy

from gibbs_jax import internals
from gibbs_jax.diagnostics.elements import element_name
from gibbs_jax.engine.state import in_default_float
from gibbs_jax.partials import bound_arguments
from gibbs_jax.reading.arguments import arguments_for
from gibbs_jax.reading.data import snapshot

Model = Callable[..., Any]
Data = Mapping[str, Any]
Values = dict[str, Any]
Message = dict[str, Any]

WRAPPERS = (MaskedDistribution, Independent, ExpandedDistribution)


def quick_jit(function: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.jit` with less optimisation, as a check spends most of its time compiling."""
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 1})


class Gaps(NamedTuple):
    """An observed site that has NaN among its values."""

    site: str
    observed: np.ndarray
    where: np.ndarray
    to_support: Transform

    def filled(self, missing: jax.Array) -> jax.Array:
        known = np.nan_to_num(self.observed).astype(missing.dtype)
        flat = jnp.ravel(known).at[np.flatnonzero(self.where)].set(jnp.ravel(missing))
        return flat.reshape(known.shape)


class Unknown(NamedTuple):
    """A latent site, or the missing entries of an observed site `y`, which are `y_missing`."""

    shape: tuple[int, ...]
    discrete: bool
    levels: int | None  # of a discrete site, where NumPyro can tell
    gaps: Gaps | None = None


class JointDensity:
    """The log density of `model(**data)` in its unknowns. Use it under `jax.enable_x64`."""

    def __init__(self, model: Model, data: Data | None) -> None:
        self.model = model
        self.data = jax.tree.map(_in_float64, arguments_for(model, data))
        # A `functools.partial` holds arguments of its own, which a call may replace.
        self.bound = snapshot(bound_arguments(model))
        self.unknowns: dict[str, Unknown] = {}
        self.size = 1  # of all sites together: a measure of what one evaluation costs

        self.observed: dict[str, np.ndarray] = {}
        self.observed, missing = jax.tree.map(np.asarray, quick_jit(lambda: self._survey({}))())
        if partial := {name: where for name, where in missing.items() if where.any()}:
            jax.eval_shape(lambda: self._survey(partial))

    def statements(self, model: Model, data: Data | None = None, kind: str = "sample") -> Values:
        """Those of one kind in a run of `model`, which wraps this model in handlers."""
        with numpyro.validation_enabled(False):
            sites = handlers.trace(model).get_trace(**(self.data if data is None else data))
        return {name: site for name, site in sites.items() if site["type"] == kind}

    def placeholder_run(self) -> dict[str, Message]:
        """The sample statements at some values of the right shapes. Call it in a trace."""
        model = handlers.substitute(handlers.seed(self.model, 0), substitute_fn=_placeholder)
        return self.statements(model)

    def _survey(self, partial: dict[str, np.ndarray]) -> tuple[Values, Values]:
        """Note the unknowns, and return the observations and where they are missing."""
        sites = self.placeholder_run()
        self.size = max(1, sum(int(np.size(site["value"])) for site in sites.values()))
        for name, site in sites.items():
            if name in partial:
                self.unknowns[f"{name}_missing"] = _describe_missing(
                    site, self.observed[name], partial[name]
                )
            elif not site["is_observed"]:
                self.unknowns[name] = _describe(site)
        observed = {name: site for name, site in sites.items() if site["is_observed"]}
        values = {name: site["value"] for name, site in observed.items()}
        return values, {name: missing_entries(site) for name, site in observed.items()}

    def completed(self, values: Values) -> Values:
        """`values` and each observed site whose missing entries they hold, filled in."""
        gaps = {name: u.gaps for name, u in self.unknowns.items() if u.gaps and name in values}
        return values | {gap.site: gap.filled(values[name]) for name, gap in gaps.items()}

    def state(self, values: Values, data: Data | None = None) -> Values:
        """What a step may read: the completed values and the deterministic sites."""
        values = self.completed(values)
        computed = self.statements(handlers.substitute(self.model, values), data, "deterministic")
        return values | {name: site["value"] for name, site in computed.items()}

    def terms(self, values: Values, data: Data | None = None) -> dict[str, jax.Array]:
        """Each site's log density, which is -inf outside its support."""
        with numpyro.validation_enabled(False):
            arguments = dict(self.data if data is None else data)
            terms, sites = compute_log_probs(self.model, (), arguments, self.completed(values))
        return {name: term + log_support(sites[name]) for name, term in terms.items()}

    def __call__(self, values: Values) -> jax.Array:
        return sum(self.terms(values).values(), jnp.zeros(()))

    def pick(self, values: Mapping[str, Any]) -> Values:
        """The unknowns among `values`, in float64."""
        if absent := [name for name in self.unknowns if name not in values]:
            raise ValueError(
                f"The state has no value for site '{absent[0]}'. "
                f"It needs one for each of: {', '.join(self.unknowns)}."
            )
        return {name: in_default_float(jnp.asarray(values[name])) for name in self.unknowns}


def _in_float64(value: Any) -> Any:
    wide = in_default_float(value)
    return jax.device_put(wide) if isinstance(value, jax.Array) else wide


def _placeholder(site: Message) -> jax.Array | None:
    """Improper priors cannot be drawn from, but every support has a feasible point."""
    if site["type"] != "sample" or site["is_observed"]:
        return None
    support = site["fn"].support
    shape = site["fn"].shape(site["kwargs"]["sample_shape"])
    if support.is_discrete:
        return jnp.zeros(shape, int)
    return support.feasible_like(jnp.zeros(shape))


def _describe(site: Message) -> Unknown:
    support, levels = site["fn"].support, None
    if support is constraints.boolean:
        levels = 2
    elif isinstance(support, constraints.integer_interval):
        span = support.upper_bound - support.lower_bound
        levels = span + 1 if isinstance(span, int) else None
    return Unknown(jnp.shape(site["value"]), support.is_discrete, levels)


def _describe_missing(site: Message, observed: np.ndarray, where: np.ndarray) -> Unknown:
    # Under bounds that may depend on other sites, the density is left to rule values out.
    support = site["fn"].support
    fixed = not (support.is_discrete or support.event_dim or jax.tree.leaves(support))
    gaps = Gaps(site["name"], observed, where, biject_to(support) if fixed else IdentityTransform())
    return _describe(site)._replace(shape=(int(where.sum()),), gaps=gaps)


def unwrapped(law: Distribution) -> tuple[Distribution, jax.Array]:
    """The distribution inside any plates and masks, and which of its batch elements count."""
    counted = jnp.array(True)
    while isinstance(law, WRAPPERS):
        if isinstance(law, MaskedDistribution):
            counted &= internals.mask_of(law)
        elif isinstance(law, Independent):
            counted = counted.reshape(counted.shape + (1,) * law.reinterpreted_batch_ndims)
        law = law.base_dist
    return law, counted


def log_support(site: dict[str, Any]) -> jax.Array:
    """0 if the site's value is in its support wherever it is not masked, and -inf if not.

    NumPyro's `log_prob` may be finite outside, and a `scan` drops its own validation.
    """
    law, counted = unwrapped(site["fn"])
    inside = law.support(jnp.asarray(site["value"]))
    return jnp.where(jnp.all(inside | ~counted), 0.0, -jnp.inf)


def missing_entries(site: dict[str, Any]) -> jax.Array:
    """Where an observed value is NaN and not masked."""
    law, counted = unwrapped(site["fn"])
    is_nan = jnp.isnan(site["value"])
    counted = counted.reshape(counted.shape + (1,) * law.event_dim)
    # A mask with more elements than the value applies to copies of it.
    return is_nan & counted if (is_nan & counted).shape == is_nan.shape else is_nan


class Coordinates:
    """Some of the unknowns as one vector: continuous ones unconstrained, discrete ones whole."""

    def __init__(self, joint: JointDensity, names: Iterable[str], example: Values) -> None:
        self.joint = joint
        self.names = sorted(names)
        parts = jax.eval_shape(self._parts, example)
        self._shapes = {name: part.shape for name, part in parts.items()}
        self._unravel = ravel_pytree({n: np.zeros(s) for n, s in self._shapes.items()})[1]
        sizes = [parts[name].size for name in self.names]
        self.site_of = np.repeat(np.arange(len(sizes)), sizes)
        self.discrete = np.repeat([joint.unknowns[name].discrete for name in self.names], sizes)

    def label(self, coordinate: int) -> tuple[str, str]:
        """The site of a coordinate, and the name of its element."""
        name = self.names[self.site_of[coordinate]]
        index = int(coordinate - np.searchsorted(self.site_of, self.site_of[coordinate]))
        unknown = self.joint.unknowns[name]
        if unknown.shape != self._shapes[name]:
            return name, f"coordinate {index} of {name}"
        return name, element_name(name, unknown.shape, index)

    def position(self, values: Values) -> jax.Array:
        return ravel_pytree(self._parts(values))[0]

    def _parts(self, values: Values) -> Values:
        sites = self.joint.statements(
            handlers.substitute(self.joint.model, self.joint.completed(values))
        )
        parts = {}
        for name in self.names:
            unknown, value = self.joint.unknowns[name], jnp.asarray(values[name], float)
            if unknown.gaps:
                value = unknown.gaps.to_support.inv(value)
            elif not unknown.discrete:
                value = biject_to(sites[name]["fn"].support).inv(value)
            parts[name] = value
        return parts

    def evaluate(self, position: jax.Array, values: Values) -> tuple[jax.Array, Values]:
        """The log density at `position`, Jacobian included, and all values there.

        `values` supplies the other unknowns. Deterministic sites are returned too.
        """
        values, log_jacobian = dict(values), jnp.zeros(())
        unconstrained: Values = {}
        for name, part in self._unravel(position).items():
            unknown, old = self.joint.unknowns[name], jnp.asarray(values.pop(name))
            if unknown.discrete:
                values[name] = jnp.round(part).astype(int if old.dtype == bool else old.dtype)
            elif unknown.gaps:
                to_support = unknown.gaps.to_support
                values[name] = to_support(part)
                log_jacobian += jnp.sum(to_support.log_abs_det_jacobian(part, values[name]))
            else:
                unconstrained[name] = part

        values = self.joint.completed(values)
        model = handlers.substitute(self.joint.model, values)
        with numpyro.validation_enabled(False), handlers.trace() as sites:
            energy = potential_energy(model, (), self.joint.data, unconstrained)
        computed = {
            name: site["value"]
            for name, site in sites.items()
            if name in unconstrained or site["type"] == "deterministic"
        }
        bounds = sum(
            log_support(site)
            for name, site in sites.items()
            if site["type"] == "sample" and name not in unconstrained
        )
        return log_jacobian + bounds - energy, values | computed
