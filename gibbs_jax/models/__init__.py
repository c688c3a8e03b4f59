"""Ready models. Each is a plain NumPyro model, and none has a sampler of its own."""

from pathlib import Path

from gibbs_jax.models._normal import normal, variance_prior

READY = {"normal": normal}

__all__ = ["READY", "example_path", "normal", "variance_prior"]


def example_path(name: str) -> Path:
    """The CSV file of example data that ships with a ready model."""
    if name not in READY:
        raise ValueError(f"Example data come only with the ready models: {', '.join(READY)}.")
    return Path(__file__).parent / "examples" / f"{name}.csv"
