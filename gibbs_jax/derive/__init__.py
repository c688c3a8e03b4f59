"""From a NumPyro model to a sampler: the planner, starting values, the state and the sweep."""

from gibbs_jax.errors import ModelError as ModelError
