"""One site's derived full conditional, as a step on a plain dict of site values."""

from __future__ import annotations

from collections.abc import Mapping

import jax.numpy as jnp
from jax import Array

from gibbs_jax.errors import ModelError
from gibbs_jax.problem.model import Env, Model
from gibbs_jax.problem.problem import Problem
from gibbs_jax.rules.planner import Planner
from gibbs_jax.rules.update import Conditional


class ExactStep:
    def __init__(self, model: Model, name: str, planner: Planner) -> None:
        site = next((site for site in model.sites if site.name == name), None)
        if site is None:
            raise ModelError(f"The model has no latent site {name!r}.")
        (update, *_) = planner.conditionals(Problem.of(model).opened([site]))[0] or [None]
        if not (isinstance(update, Conditional) and update.blocks[0].exact):
            cause = "its full conditional is of no known family."
            raise site.place.error(cause, "The plan says how it is updated instead.")
        used = frozenset().union(*(term.log.variables for term in update.terms), [site.variable])
        used = used.union(*(bound.variables for bound in site.bounds))
        self._sites = [other for other in model.sites if other.variable in used]
        self._site, self._update, self.method = site, update, update.blocks[0].method

    def __call__(self, key: Array, state: Mapping[str, Array]) -> dict[str, Array]:
        drawn = self._update.draw(key, self._env(state))
        return {**state, self._site.name: drawn[self._site.variable]}

    def log_density(self, state: Mapping[str, Array]) -> Array:
        """The log density of the step's draw at the site's own value, up to a constant."""
        return self._update.log_density(self._env(state))

    def _env(self, state: Mapping[str, Array]) -> Env:
        env: Env = {}
        for site in self._sites:
            if site.name not in state:
                raise site.place.error("the state has no value for it.", "Add one to the dict.")
            env |= site.entries(jnp.asarray(state[site.name], site.variable.dtype))
        return env
