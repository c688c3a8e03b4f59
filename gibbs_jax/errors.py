"""The errors that users catch. Nothing here imports NumPy or JAX."""


class ModelError(ValueError):
    """The model, or its data, cannot be sampled as given."""
