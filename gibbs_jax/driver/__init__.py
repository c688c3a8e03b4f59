"""The host-side driver: `sample`, and the compilation that it manages."""

from gibbs_jax.driver.compiler import use_compilation_cache
from gibbs_jax.driver.sampling import sample

__all__ = ["sample", "use_compilation_cache"]
