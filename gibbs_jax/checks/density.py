"""A model's joint density as NumPyro itself computes it. None of the derivation is used."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import handlers
from numpyro.distributions import biject_to
from numpyro.distributions.transforms import IdentityTransform, Transform
from numpyro.infer.util import compute_log_probs

from gibbs_jax.checks.compiling import quick_jit
from gibbs_jax.checks.support import log_support, missing_entries
from gibbs_jax.engine.state import in_default_float
from gibbs_jax.partials import bound_arguments
from gibbs_jax.reading.arguments import snapshot
from gibbs_jax.reading.given import arguments_for

Model = Callable[..., Any]
Data = Mapping[str, Any]
Values = dict[str, Any]
Message = dict[str, Any]

LOG_DENSITY = "log density"  # Its name among the quantities that a check compares.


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

    def sample_sites(self, model: Model, data: Data | None = None) -> dict[str, Message]:
        """The sample statements of a run of `model`, which wraps this model in handlers."""
        with numpyro.validation_enabled(False):
            sites = handlers.trace(model).get_trace(**(self.data if data is None else data))
        return {name: site for name, site in sites.items() if site["type"] == "sample"}

    def placeholder_run(self) -> dict[str, Message]:
        """The sample statements at some values of the right shapes. Call it in a trace."""
        model = handlers.substitute(handlers.seed(self.model, 0), substitute_fn=_placeholder)
        return self.sample_sites(model)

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
        with numpyro.validation_enabled(False):
            model = handlers.trace(handlers.substitute(self.model, values))
            sites = model.get_trace(**(self.data if data is None else data))
        return values | {n: s["value"] for n, s in sites.items() if s["type"] == "deterministic"}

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
    return (
        jax.device_put(in_default_float(value))
        if isinstance(value, jax.Array)
        else in_default_float(value)
    )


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
    support = site["fn"].support
    bounds = [getattr(support, end, None) for end in ("lower_bound", "upper_bound")]
    levels = None
    if support is numpyro.distributions.constraints.boolean:
        levels = 2
    elif support.is_discrete and all(isinstance(bound, int) for bound in bounds):
        levels = bounds[1] - bounds[0] + 1  # type: ignore[operator]
    return Unknown(jnp.shape(site["value"]), support.is_discrete, levels)


def _describe_missing(site: Message, observed: np.ndarray, where: np.ndarray) -> Unknown:
    # Under bounds that may depend on other sites, the density is left to rule values out.
    support = site["fn"].support
    fixed = not (support.is_discrete or support.event_dim or jax.tree.leaves(support))
    gaps = Gaps(site["name"], observed, where, biject_to(support) if fixed else IdentityTransform())
    return _describe(site)._replace(shape=(int(where.sum()),), gaps=gaps)
