"""The sampler that `derive` returns."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.tree_util import register_pytree_node_class

from gibbs_jax.derive.agreement import check_density
from gibbs_jax.derive.exact_step import ExactStep
from gibbs_jax.derive.programs import DerivedStep, Programs
from gibbs_jax.derive.reuse import Readings, reused
from gibbs_jax.derive.starts import starts_by_site
from gibbs_jax.derive.sweep import PlannedSweep, State
from gibbs_jax.engine import graph
from gibbs_jax.engine.program import Program
from gibbs_jax.engine.sampler import Sampler, Values
from gibbs_jax.engine.step import Step
from gibbs_jax.errors import ModelError, UnknownSiteError
from gibbs_jax.problem.model import Model
from gibbs_jax.problem.plan import Plan
from gibbs_jax.reading.arguments import arguments_for
from gibbs_jax.rules import DEFAULT, Rule
from gibbs_jax.rules.planner import Choices, Planner


def derive(
    model: Callable[..., Any],
    data: Mapping[str, Any] | None = None,
    *,
    steps: Mapping[str, Step] | None = None,
    init: Mapping[str, Any] | None = None,
    textbook: bool = False,
    rules: Sequence[Rule] | None = None,
    force: Choices | None = None,
    forbid: Choices | None = None,
) -> DerivedSampler:
    """Derive a Gibbs sampler from a NumPyro model.

    **Data.** Lists and columns are copied as NumPy arrays, with nulls as NaN. A table given as one
    argument stays a table, or becomes a matrix if the model needs one.

    **Missing values.** The NaN elements of an observed site `y`, continuous or discrete, become the
    latent vector `y_missing`, in row-major order. `keep=["y"]` stores the completed array. A NaN
    counts only if it came from the data and was at most rearranged. NumPyro's `obs_mask` works too.
    A `scale` weighs only the values that are not NaN.

    **The model is read as NumPyro reads it.**

    - Globals and closed-over arrays are as they were when the sampler was derived.
    - Comparisons on float32 arrays, such as `y <= 0.1`, come out as in NumPyro. The density is
      still worked out in the run's `dtype`.
    - `numpyro.prng_key()` is one fixed key. For noise that differs by draw, use a `sample` site.
    - An index made from a real site or an unbounded count is clamped to the array, as in JAX.
    - A `jax.custom_jvp` rule gives gradients, and the function's inside proves no conjugacy. A
      `custom_vjp` rule is not used.
    - A masked latent element that unmasked ones depend on has a flat prior, and gives a
      `ModelWarning`. Put known values in with `jnp.where`.

    **Starts** lie near the point of a prior's bulk that is closest to zero on the unconstrained
    scale, with a random offset of up to 2. In some chains a site of up to 32 elements starts
    anywhere in that bulk instead, or at the data's own values or scale. Components that labels
    choose among are spread over the data, in a random order if their known weights or scales
    differ. A start that breaks hard constraints is repaired: hidden chains are drawn from their
    conditional, and the elements of a broken constraint move until its gap closes. `init` is the
    same in every chain, and sites that are integrated out or childless ignore it.

    Args:
        model: An ordinary NumPyro model.
        data: The model's keyword arguments, or a table with them as columns. NaN in an
            observed array is a missing value.
        steps: Hand-written steps `(key, state) -> state` by site, used in place of derived ones.
        init: Starting values for some or all latent sites.
        textbook: Draw every site from its full conditional: integrate nothing out, fit no
            proposal and add no extra moves. The posterior is the same, and usually slower to reach.
        rules: The methods to choose among, in order of preference; `gj.rules.DEFAULT` by default.
        force: By site, the id of a rule (or a list of them) to use whatever it costs.
        forbid: By site, the id of a rule (or a list of them) not to use.

    Raises:
        ModelError: The data do not fit the model. The message names the site and its line.
    """
    given = arguments_for(model, data)
    choices = None if rules is None else tuple(rules), copy(force or {}), copy(forbid or {})
    steps, readings = dict(steps or {}), Readings(model, given, tuple(steps or ()), at_once=True)
    init = starts_by_site(model, given, init or {})
    request = _Request(model, given, readings, steps, init, textbook, *choices)
    return DerivedSampler(request)


def derive_or_reuse(
    model: Callable[..., Any], data: Mapping[str, Any] | None, **options: Any
) -> DerivedSampler:
    """`derive`. With default options it plans and traces nothing for a model that it just saw."""
    if any(options.values()):
        return derive(model, data, **options)
    given = arguments_for(model, data)
    readings = Readings(model, given, (), at_once=jnp.result_type(float) == jnp.float32)
    request, read = _Request(model, given, readings, {}, {}, textbook=False), readings.model()
    programs = reused(read, lambda: Programs(PlannedSweep(read, {}, {}, request.planner())))
    request.derived[jnp.result_type(float)] = programs
    return DerivedSampler(request)


@dataclass(eq=False)
class _Request:
    """What the user asked for, and what has been derived from it in each float width."""

    model: Callable[..., Any]
    data: dict[str, Any]
    readings: Readings
    steps: dict[str, Step]
    init: dict[str, Any]
    textbook: bool
    rules: Sequence[Rule] | None = None
    force: Choices = field(default_factory=dict)
    forbid: Choices = field(default_factory=dict)
    derived: dict[Any, Programs] = field(default_factory=dict)

    def planner(self) -> Planner:
        rules = DEFAULT if self.rules is None else self.rules
        return Planner.of(rules, self.force, self.forbid, self.textbook)

    def programs(self) -> Programs:
        width = jnp.result_type(float)
        if width not in self.derived:
            planner, model = self.planner(), self.readings.model()
            if kept := [s.name for s, _ in model.childless if not planner.forward_rule(s.name)]:
                model = self.readings.model(kept)
            self.derived[width] = Programs(PlannedSweep(model, self.steps, self.init, planner))
        return self.derived[width]


@register_pytree_node_class
class DerivedSampler(Sampler):
    """A sampler for a model and its data. It works in JAX's float width at the time of use.

    `init(key)` is a valid, dispersed start. `sweep(key, state)` makes one sweep, and `warmup` also
    tunes. `values(state)` gives all latent and deterministic sites. Those that are integrated out
    or childless are not in the state: `values` draws them from a key that is. So leaving them out
    of `keep` saves their time as well as their memory.
    """

    def __init__(self, request: _Request) -> None:
        self._request = request
        self._leaves: tuple | None = None  # Set where JAX has swapped the data for other arrays.
        request.programs()

    @property
    def plan(self) -> Plan:
        """In the widest float that has been derived, so that looking at it derives nothing."""
        derived = self._request.derived
        return derived[max(derived, key=lambda width: width.itemsize)].source.plan

    @property
    def model(self) -> Callable[..., Any]:
        return self._request.model

    @property
    def data(self) -> dict[str, Any]:
        return dict(self._request.data)

    @property
    def options(self) -> dict[str, Any]:
        """The other arguments that `derive` was given."""
        names = "steps", "init", "textbook", "rules", "force", "forbid"
        return {name: getattr(self._request, name) for name in names}

    @property
    def reading(self) -> Model:
        """The model as sites and the terms of its log density."""
        return self._source.model

    @property
    def first_reading(self) -> Model:
        """The same, before a plan has asked to hold any childless site."""
        planner, programs = (
            self._request.planner(),
            self._request.derived.get(jnp.result_type(float)),
        )
        if programs and all(planner.forward_rule(site.name) for site in self.reading.sites):
            return self.reading
        return self._request.readings.model()

    @property
    def latent_sites(self) -> tuple[str, ...]:
        model = self._source.model
        return tuple(name for name, node in model.reported.items() if _is_site(name, node))

    @property
    def init(self) -> Callable[[Array], State]:
        return self._leaves[0] if self._leaves else self._request.programs().init

    @property
    def sweep(self) -> DerivedStep:
        return self._leaves[1] if self._leaves else self._request.programs().sweep

    @property
    def warmup(self) -> DerivedStep:
        return self._leaves[2] if self._leaves else self._request.programs().warmup

    @property
    def values(self) -> Values:
        return self._leaves[3] if self._leaves else self.select(None)

    def specialised(self, tune: bool) -> DerivedStep:
        """`warmup` or `sweep` with none of the other's work: quicker, but one more compilation."""
        return self._request.programs().specialised(tune)

    @property
    def accepts_data(self) -> Program:
        """A function of no arguments: whether traced data pass the checks that had to wait."""
        checks = [valid for valid, _ in self._source.model.checks]
        return Program.from_graph((), graph.trace(lambda x: jnp.all(jnp.array([True, *x])), checks))

    def select(self, names: tuple[str, ...] | None) -> Values:
        if self._leaves:
            return super().select(names)
        model = self._source.model
        available = model.reported | model.completed
        for name in names or ():
            if name not in available:
                raise UnknownSiteError(name, list(available))
        return self._request.programs().values(tuple(model.reported if names is None else names))

    def with_data(self, data: Mapping[str, Any]) -> DerivedSampler:
        """The sampler for the same model with some arguments replaced. They may be traced.

        The plan is derived again, so take the state from the new sampler's `init`. The model runs
        again too, and is refused if a global that it reads has changed.

        Arguments that the model passes to NumPy, or uses as sizes, cannot be traced. Traced data
        cannot raise: if they are invalid, or no start is found, `values` gives NaN. A NaN in them
        is not imputed, so mask it.
        """
        merged = arguments_for(self._request.model, data, self._request.data)
        self._request.readings.check_unchanged()
        readings = Readings(self.model, merged, tuple(self._request.steps), at_once=False)
        return DerivedSampler(replace(self._request, data=merged, readings=readings, derived={}))

    def with_values(self, state: State, values: Mapping[str, Any]) -> State:
        """`state` with its tuning kept and these sites changed. Sites that it lacks are ignored."""
        if unknown := set(values) - set(self._source.model.reported):
            raise ModelError(f"The model has no latent site {unknown.pop()!r}.")
        return self._source.with_values(state, values)

    def conditional(self, site: str) -> ExactStep:
        """The exact step for one site given all the others, on a plain dict of site values."""
        readings, kept = self._request.readings, self.latent_sites
        return ExactStep(lambda: readings.model(kept), site, self._request.planner())

    def in_working_precision(self) -> DerivedSampler:
        return self

    def check_start(self, state: State) -> None:
        self._source.check_start(state)
        super().check_start(state)

    def check_draws(self, draws: Mapping[str, Any], last_state: State) -> None:
        if not self._leaves:
            check_density(self._source.model, self._source.restated, draws, last_state)

    @property
    def _source(self) -> PlannedSweep:
        return self._request.programs().source

    def tree_flatten(self) -> tuple[tuple[Any, ...], Any]:
        return (self.init, self.sweep, self.warmup, self.values), self._request

    @classmethod
    def tree_unflatten(cls, request: Any, parts: Sequence[Any]) -> DerivedSampler:
        sampler = object.__new__(cls)
        sampler._request, sampler._leaves = request, tuple(parts)
        return sampler


def _is_site(name: str, node: Any) -> bool:
    return node.op == "variable" and node.params["name"] == name
