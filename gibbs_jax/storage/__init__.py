"""Fits in files. Nothing here imports JAX."""

from gibbs_jax.errors import FileError, MismatchError
from gibbs_jax.storage.values import Unsaved

__all__ = ["FileError", "MismatchError", "Unsaved"]
