"""One model on many data sets or prior settings, with one derivation and one compilation."""

from gibbs_jax.batch.job import Batch
from gibbs_jax.batch.members import pad
from gibbs_jax.batch.sampling import sample_batch

__all__ = ["Batch", "pad", "sample_batch"]
