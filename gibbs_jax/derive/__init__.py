"""Gibbs samplers derived from NumPyro models.

`reading` turns a model into sites and terms, `analysis` proves what form they have, `planner`
chooses among `updates`, and `sweep` runs those on a state.
"""

from gibbs_jax.derive.errors import ModelError as ModelError
from gibbs_jax.derive.plan import Block as Block
from gibbs_jax.derive.plan import Plan as Plan
from gibbs_jax.derive.sampler import DerivedSampler as DerivedSampler
from gibbs_jax.derive.sampler import derive as derive
