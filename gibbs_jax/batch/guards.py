"""What `sample_batch` refuses."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gibbs_jax.batch.members import Members
from gibbs_jax.derive import DerivedSampler, ModelError
from gibbs_jax.derive.model import Model, log_density
from gibbs_jax.derive.reading.reader import read_model
from gibbs_jax.derive.reading.validation import trial_point
from gibbs_jax.driver import sample
from gibbs_jax.driver.failure import NaNError
from gibbs_jax.driver.rounding import PrecisionError
from gibbs_jax.engine import graph
from gibbs_jax.engine.folding import fold


def read_member(
    model: Callable[..., Any], data: Mapping[str, Any], members: Members, number: int
) -> Model:
    """Read the model with one member's own data, which names a fault more exactly."""
    try:
        return read_model(model, {**data, **members.at(number)}, ())
    except ValueError as error:
        raise ModelError(f"Member {number}: {error}") from None


def check_padding(
    model: Callable[..., Any], data: Mapping[str, Any], members: Members, mask: str
) -> None:
    """Refuse a model whose posterior the filling changes, as `len(y)` or an unused mask would."""
    if members.lengths is None:
        return
    number = int(np.where(members.lengths > 1, members.lengths, np.inf).argmin())
    read_member(model, data, members, number)
    own, rows = members.at(number), members.lengths[number]
    cut = own | {name: own[name][:rows] for name in (*members.padded, mask)}
    with jax.enable_x64(True):
        padded, plain = (read_model(model, {**data, **x}, ()) for x in (own, cut))
        if [site.shape for site in padded.sites] != [site.shape for site in plain.sites]:
            # With a latent value for each row, all that can differ is what the filling holds.
            other = (np.arange(len(own[mask])) < rows, members.at(members.lengths.argmax()))
            filled = {
                name: np.where(other[0], own[name].T, other[1][name].T).T for name in members.padded
            }
            plain = read_model(model, {**data, **own, **filled, mask: own[mask]}, ())
        (first, size), (second, _) = _rise(padded), _rise(plain)
    if np.isfinite(second) and not abs(first - second) <= 1e-9 * size:
        raise ModelError(
            f"Member {number} has {rows:,} rows and was filled up to {len(own[mask]):,}, which "
            f"changes its posterior.\nPut every site that has rows under "
            f"`numpyro.handlers.mask(mask={mask})`, and take lengths, means and sums over the "
            "masked rows only."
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


def _rise(model: Model) -> tuple[float, float]:
    """The change of the log density between two points, and the size of its terms."""

    def height(values: list[jax.Array]) -> jax.Array:
        pairs = zip(model.sites, values, strict=True)
        return log_density(model.terms, {k: v for s, x in pairs for k, v in s.entries(x).items()})

    variables = [site.variable for site in model.sites]
    node = graph.trace(lambda values: jnp.asarray(height(values)), variables)
    low, high = (float(fold(node, trial_point(model.sites, seed))) for seed in (0, 1))
    return high - low, 1 + abs(low) + abs(high)
