"""Fits in files. Reading one imports no JAX, unless a model is given."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from gibbs_jax.fit import Fit
from gibbs_jax.storage.atomic import PathLike
from gibbs_jax.storage.errors import FileError, MismatchError
from gibbs_jax.storage.fits import read_fit
from gibbs_jax.storage.values import Unsaved

if TYPE_CHECKING:
    from gibbs_jax.engine import Sampler

__all__ = ["FileError", "MismatchError", "Unsaved", "load"]


def load(
    path: PathLike,
    model: "Callable[..., Any] | Sampler | None" = None,
    data: Mapping[str, Any] | None = None,
) -> Fit:
    """Read a fit that `Fit.save` or a checkpoint wrote.

    Args:
        path: The file.
        model: The NumPyro model or the `Sampler` that made the fit. Summaries and plots of the
            draws need none; `extend` and predictions do.
        data: Arguments of the model that the file could not hold. It holds the others.

    Raises:
        FileError: The file is damaged, is no fit, or has a newer format.
        MismatchError: The model or data are not those that made the draws.
    """
    if model is None and data is not None:
        raise ValueError("`data` are arguments for a model. Pass `model` too, or leave them out.")
    fit = read_fit(path)
    if model is None:
        return fit
    from gibbs_jax.driver.extending import with_model

    return with_model(fit, model, data, str(path))
