"""What `sample_batch` refuses."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from gibbs_jax.batch.members import Members
from gibbs_jax.derive.sampler import DerivedSampler
from gibbs_jax.driver.failure import NaNError
from gibbs_jax.errors import ModelError, PrecisionError
from gibbs_jax.partials import bound_arguments
from gibbs_jax.problem.model import Model
from gibbs_jax.reading.reader import read_model
from gibbs_jax.sampling import sample

_MAX_ROUNDING = 1e-3  # of the range of a member's column


def read_member(
    model: Callable[..., Any], data: Mapping[str, Any], members: Members, number: int
) -> Model:
    """Read the model with one member's own data, which names a fault more exactly."""
    try:
        return read_model(model, {**data, **members.at(number)}, ())
    except ValueError as error:
        raise ModelError(f"Member {number}: {error}") from None


def check_priors_are_own(model: Callable[..., Any], members: Members) -> None:
    """A ready model has taken its priors and its scales from the data that it holds."""
    bound = bound_arguments(model)
    if (replaced := [x for x in members.arrays if x in bound]) and hasattr(model, "labels"):
        raise ModelError(
            f"This model was built for one data set, and `over` replaces its {replaced[0]!r}. "
            "Every member would get the default priors and the standardisation of that data set."
            "\nBuild a model for each and use gj.sample; or, if all are to share the priors in "
            "model.labels().priors, pass fixed_priors=True. Predictors must then come from "
            "model.new_data(table)."
        )


def check_data_in_float32(members: Members) -> None:
    """Members are rounded before the model sees them, so its own centring comes too late."""
    for name, array in members.arrays.items():
        if array.dtype != np.float64 or array.ndim < 2 or not array.size:
            continue
        with np.errstate(all="ignore"):
            error = np.abs(array.astype(np.float32) - array).max(axis=1)
            spread = np.ptp(array, axis=1)
            # Among many short members, some have nearly equal rows by chance.
            usual = np.fmax(spread, np.median(spread, axis=0))
            is_lost = (spread > 0) & (error > _MAX_ROUNDING * usual)
        if is_lost.any():
            place = tuple(np.argwhere(is_lost)[0])
            raise PrecisionError(
                f"Member {place[0]}: float32 rounds {name!r} by up to {error[place]:.3g}, and its "
                f"values span only {spread[place]:.3g}. Centre them before passing them in "
                "`over`, or leave `dtype` at float64."
            )


def farthest(arrays: Iterable[tuple[np.ndarray, np.ndarray | None]]) -> int:
    """The member with values farthest from zero, for their spread, where rounding hurts most.

    Each pair holds values and spreads, shaped (member, ...). Data stand for their own spread.
    """
    worst = []
    for values, spread in arrays:
        flat = values.reshape(len(values), -1).astype(float)
        scale = flat.std(axis=1, keepdims=True) if spread is None else spread.reshape(flat.shape)
        with np.errstate(all="ignore"):
            worst.append(np.nanmax(np.where(scale > 0, np.abs(flat) / scale, 0), 1, initial=0))
            if spread is not None:  # A site that never moves may be lost in rounding altogether.
                worst[-1] += np.all(scale == 0, axis=1) * np.abs(flat).max(axis=1, initial=0) * 1e6
    return int(np.nan_to_num(np.max(worst, axis=0)).argmax())


def check_float32(number: int, sampler: DerivedSampler, num_warmup: int) -> None:
    """Put one member through the trials by which `sample` refuses float32."""
    sizes = {"num_warmup": num_warmup, "num_samples": 1, "num_chains": 1}
    try:
        with warnings.catch_warnings(action="ignore"), suppress(NaNError):
            sample(0, sampler, dtype=np.float32, progress=False, **sizes)  # type: ignore[arg-type]
    except PrecisionError as error:
        raise PrecisionError(f"Member {number}: {error}") from None
