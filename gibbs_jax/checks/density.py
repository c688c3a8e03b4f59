"""A model's joint density as NumPyro itself computes it. Nothing here comes from `derive`."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax.flatten_util import ravel_pytree
from numpyro import handlers
from numpyro.distributions import biject_to
from numpyro.distributions.transforms import IdentityTransform, Transform
from numpyro.infer.util import compute_log_probs, potential_energy
from numpyro.primitives import Messenger

from gibbs_jax.checks.compiling import quick_jit
from gibbs_jax.diagnostics.elements import element_name
from gibbs_jax.engine.state import upcast

Model = Callable[..., Any]
Data = Mapping[str, Any]
Values = dict[str, Any]
Message = dict[str, Any]


class Unknown(NamedTuple):
    """A latent site, or an observed one with missing entries."""

    shape: tuple[int, ...]
    discrete: bool
    levels: int | None  # of a discrete site, where NumPyro can tell
    missing: np.ndarray | None = None
    to_support: Transform = IdentityTransform()  # for the missing entries


class JointDensity:
    """The log density of `model(**data)` in its unknowns. Use it under `jax.enable_x64`."""

    def __init__(self, model: Model, data: Data | None) -> None:
        self.original = model
        self.model = _JaxObservations(model)
        self.data = {name: _as_argument(value) for name, value in (data or {}).items()}
        self.unknowns: dict[str, Unknown] = {}
        self.size = 1  # of all sites together: a measure of what one evaluation costs

        missing = quick_jit(lambda: self._survey({}))()
        masks = {name: np.asarray(mask) for name, mask in missing.items() if mask.any()}
        if masks:
            jax.eval_shape(lambda: self._survey(masks))

    def sample_sites(self, model: Model, data: Data | None = None) -> dict[str, Message]:
        """The sample statements of a run of `model`, which wraps this model in handlers."""
        with numpyro.validation_enabled(False):
            sites = handlers.trace(model).get_trace(**(self.data if data is None else data))
        return {name: site for name, site in sites.items() if site["type"] == "sample"}

    def placeholder_run(self) -> dict[str, Message]:
        """The sample statements at some values of the right shapes. Call it in a trace."""
        model = handlers.substitute(handlers.seed(self.model, 0), substitute_fn=_placeholder)
        return self.sample_sites(model)

    def _survey(self, masks: dict[str, np.ndarray]) -> dict[str, jax.Array]:
        """Note the unknowns, and return where each observed site is NaN."""
        sites = self.placeholder_run()
        self.size = max(1, sum(jnp.size(site["value"]) for site in sites.values()))
        self.unknowns = {
            name: _describe(site, masks.get(name))
            for name, site in sites.items()
            if not site["is_observed"] or name in masks
        }
        return {name: jnp.isnan(s["value"]) for name, s in sites.items() if s["is_observed"]}

    def terms(self, values: Values, data: Data | None = None) -> dict[str, jax.Array]:
        """Each site's log density. Validation makes it -inf outside the site's support."""
        with numpyro.validation_enabled(True):
            arguments = dict(self.data if data is None else data)
            return compute_log_probs(self.model, (), arguments, values)[0]

    def __call__(self, values: Values) -> jax.Array:
        return sum(self.terms(values).values(), jnp.zeros(()))

    def pick(self, values: Mapping[str, Any]) -> Values:
        """The unknowns among `values`, in float64."""
        if absent := [name for name in self.unknowns if name not in values]:
            raise ValueError(
                f"The state has no value for site '{absent[0]}'. "
                f"It needs one for each of: {', '.join(self.unknowns)}."
            )
        return {name: upcast(jnp.asarray(values[name])) for name in self.unknowns}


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
        if unknown.missing is not None:
            index = np.flatnonzero(unknown.missing)[index]
        elif unknown.shape != self._shapes[name]:
            return name, f"coordinate {index} of {name}"
        return name, element_name(name, unknown.shape, index)

    def position(self, values: Values) -> jax.Array:
        return ravel_pytree(self._parts(values))[0]

    def _parts(self, values: Values) -> Values:
        sites = self.joint.sample_sites(handlers.substitute(self.joint.model, values))
        parts = {}
        for name in self.names:
            unknown, value = self.joint.unknowns[name], jnp.asarray(values[name], float)
            if unknown.missing is not None:
                value = unknown.to_support.inv(value.ravel()[np.flatnonzero(unknown.missing)])
            elif not unknown.discrete:
                value = biject_to(sites[name]["fn"].support).inv(value)
            parts[name] = value
        return parts

    def evaluate(self, position: jax.Array, values: Values) -> tuple[jax.Array, Values]:
        """The log density at `position`, Jacobian included, and all values there.

        `values` supplies the other unknowns. Deterministic sites are returned too.
        """
        values, unconstrained, log_jacobian = dict(values), {}, 0.0
        for name, part in self._unravel(position).items():
            unknown, old = self.joint.unknowns[name], jnp.asarray(values.pop(name))
            if unknown.discrete:
                part = jnp.round(part).astype(int if old.dtype == bool else old.dtype)
            if unknown.missing is not None:
                filled = unknown.to_support(part)
                log_jacobian += jnp.sum(unknown.to_support.log_abs_det_jacobian(part, filled))
                flat = old.astype(part.dtype).ravel()
                values[name] = (
                    flat.at[np.flatnonzero(unknown.missing)].set(filled).reshape(old.shape)
                )
            else:
                (values if unknown.discrete else unconstrained)[name] = part

        model = handlers.substitute(self.joint.model, values)
        with numpyro.validation_enabled(True), handlers.trace() as sites:
            energy = potential_energy(model, (), self.joint.data, unconstrained)
        computed = {
            name: site["value"]
            for name, site in sites.items()
            if name in unconstrained or site["type"] == "deterministic"
        }
        return log_jacobian - energy, values | computed


class _JaxObservations(Messenger):
    """NumPyro's support checks fail on a NumPy observation whose bounds are traced."""

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "sample" and msg["is_observed"]:
            msg["value"] = jnp.asarray(upcast(msg["value"]))


def _as_argument(value: Any) -> Any:
    """Columns of numbers as float64 or integer arrays; JAX arrays stay JAX arrays."""
    if isinstance(value, jax.Array):
        return jnp.asarray(upcast(value))
    if isinstance(value, list) or hasattr(value, "__array__"):
        return upcast(np.asarray(value))
    return value


def _placeholder(site: Message) -> jax.Array | None:
    """Improper priors cannot be drawn from, but every support has a feasible point."""
    if site["type"] != "sample" or site["is_observed"]:
        return None
    support = site["fn"].support
    shape = site["fn"].shape(site["kwargs"]["sample_shape"])
    if support.is_discrete:
        return jnp.zeros(shape, int)
    return support.feasible_like(jnp.zeros(shape))


def _describe(site: Message, missing: np.ndarray | None) -> Unknown:
    support = site["fn"].support
    bounds = [getattr(support, end, None) for end in ("lower_bound", "upper_bound")]
    levels = None
    if support is numpyro.distributions.constraints.boolean:
        levels = 2
    elif support.is_discrete and all(isinstance(bound, int) for bound in bounds):
        levels = bounds[1] - bounds[0] + 1  # type: ignore[operator]
    unknown = Unknown(jnp.shape(site["value"]), support.is_discrete, levels, missing)
    fixed = support.event_dim == 0 and not jax.tree.leaves(support)
    if missing is not None and fixed and not support.is_discrete:
        return unknown._replace(to_support=biject_to(support))
    return unknown
