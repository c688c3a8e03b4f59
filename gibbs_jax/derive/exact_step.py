"""One site's derived full conditional, as a step on a plain dict of site values."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import jax.numpy as jnp
from jax import Array

from gibbs_jax.errors import ModelError
from gibbs_jax.problem.model import Env, Model, Site
from gibbs_jax.problem.problem import Problem
from gibbs_jax.rules.planner import Planner
from gibbs_jax.rules.update import Conditional


class ExactStep:
    """It works in JAX's float width at the time of use, in which `read` gives the model."""

    def __init__(self, read: Callable[[], Model], name: str, planner: Planner) -> None:
        self._read, self._name, self._planner = read, name, planner
        self._by_width: dict[object, tuple[Site, Conditional, list[Site]]] = {}
        self.method = self._derived()[1].blocks[0].method

    def __call__(self, key: Array, state: Mapping[str, Array]) -> dict[str, Array]:
        site, update, used = self._derived()
        return {**state, site.name: update.draw(key, _env(used, state))[site.variable]}

    def log_density(self, state: Mapping[str, Array]) -> Array:
        """The log density of the step's draw at the site's own value, up to a constant."""
        _, update, used = self._derived()
        return update.log_density(_env(used, state))

    def _derived(self) -> tuple[Site, Conditional, list[Site]]:
        width = jnp.result_type(float)
        if width not in self._by_width:
            self._by_width[width] = _conditional(self._read(), self._name, self._planner)
        return self._by_width[width]


def _conditional(model: Model, name: str, planner: Planner) -> tuple[Site, Conditional, list[Site]]:
    """The site, its update, and the sites that this reads."""
    site = next((site for site in model.sites if site.name == name), None)
    if site is None:
        raise ModelError(f"The model has no latent site {name!r}.")
    update = next(iter(planner.conditionals(Problem.of(model).opened([site]))[0]), None)
    if not (isinstance(update, Conditional) and update.blocks[0].exact):
        cause = "its full conditional is of no known family."
        raise site.place.error(cause, "The plan says how it is updated instead.")
    used = frozenset().union(*(term.log.variables for term in update.terms), [site.variable])
    used = used.union(*(bound.variables for bound in site.bounds))
    return site, update, [other for other in model.sites if other.variable in used]


def _env(sites: list[Site], state: Mapping[str, Array]) -> Env:
    env: Env = {}
    for site in sites:
        if site.name not in state:
            raise site.place.error("the state has no value for it.", "Add one to the dict.")
        env |= site.entries(jnp.asarray(state[site.name], site.variable.dtype))
    return env
