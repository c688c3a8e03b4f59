"""The arguments that differ between a batch's members, stacked and checked."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from gibbs_jax.engine.state import in_default_float
from gibbs_jax.errors import ModelError, PrecisionError
from gibbs_jax.labels import Labelled
from gibbs_jax.partials import bound_arguments
from gibbs_jax.problem.model import Model
from gibbs_jax.reading.data import snapshot
from gibbs_jax.reading.reader import read_model
from gibbs_jax.tables.frames import Frame, as_array, header

Over = Mapping[str, Any] | Sequence[Mapping[str, Any]]
_MAX_ROUNDING = 1e-3  # of the range of a member's column


class Members(NamedTuple):
    """`padded` names the arrays whose rows were filled up; `lengths` counts each member's own.

    `gaps` marks, for each array that had NaN under the mask, where another value stands in.
    """

    arrays: dict[str, np.ndarray]
    padded: tuple[str, ...] = ()
    lengths: np.ndarray | None = None
    gaps: Mapping[str, np.ndarray] = {}

    @property
    def size(self) -> int:
        return len(next(iter(self.arrays.values())))

    def at(self, place: Any) -> dict[str, np.ndarray]:
        """Some members' arrays, in no wider types than JAX now has."""
        own = {name: x[place, ...] for name, x in self.arrays.items()}
        return own if jax.config.jax_enable_x64 else in_default_float(own)


def pad(arrays: Sequence[Any]) -> tuple[np.ndarray, np.ndarray]:
    """Stack arrays of unequal length. Returns them, and a mask that is true for their own rows.

    The filling repeats a real row, so it lies in the support and makes no NaN.
    """
    rows = [np.asarray(array) for array in arrays]
    lengths = np.array([len(array) for array in rows])
    if not lengths.any():
        raise ValueError("Every array is empty.")
    joined, offsets = np.concatenate([x for x in rows if len(x)]), np.cumsum(lengths) - lengths
    mask = np.arange(lengths.max()) < lengths[:, None]
    place = np.where(mask, np.arange(lengths.max()), 0) + offsets[:, None]
    return joined[np.minimum(place, len(joined) - 1)], mask


def stacked(over: Over, mask: str) -> Members:
    """Check and stack what `sample_batch` was given. `mask` is the argument that marks rows."""
    arrays: dict[str, np.ndarray] = {}
    masks: dict[str, np.ndarray] = {}
    for name, values in _by_argument(over).items():
        arrays[name], own = _stacked(name, values)
        masks |= {} if own is None else {name: own}
    first = next(iter(arrays))
    for name, array in arrays.items():
        if len(array) != len(arrays[first]):
            raise ValueError(
                f"over[{name!r}] has {len(array):,} members, but over[{first!r}] has "
                f"{len(arrays[first]):,}. The first axis of each must count the members; "
                "arguments that all members share belong in `data`."
            )
    lengths = _common_lengths(masks)
    if masks:
        own = next(iter(masks.values()))
        arrays[mask] = own & arrays[mask].astype(bool) if mask in masks else arrays.get(mask, own)
        if arrays[mask] is not own and mask not in masks:
            raise ValueError(f"over[{mask!r}] must have a value for each row of each member.")
    gaps = {name: nan for name, x in arrays.items() if (nan := np.isnan(x)).any()}
    arrays |= {
        name: _without_nan(name, arrays[name], gaps[name], arrays.get(mask)) for name in gaps
    }
    return Members(arrays, tuple(masks), lengths, gaps)


def _by_argument(over: Over) -> dict[str, Any]:
    if isinstance(over, Frame):  # A table with a row for each member.
        over = {str(name): over[name] for name in header(over)}
    if isinstance(over, Sequence) and over and all(isinstance(x, Mapping) for x in over):
        for number, member in enumerate(over):
            if member.keys() != over[0].keys():
                raise ValueError(
                    f"Member {number} has the arguments {', '.join(member)}, but member 0 has "
                    f"{', '.join(over[0])}. Give all members the same ones."
                )
        over = {name: [member[name] for member in over] for name in over[0]}
    if not isinstance(over, Mapping) or not over:
        raise ValueError(
            "`over` must name the arguments that differ between members, as in {'y': ys} with a "
            "row of ys for each member, or be a list with a dict for each member."
        )
    return dict(over)


def _stacked(name: str, values: Any) -> tuple[np.ndarray, np.ndarray | None]:
    if isinstance(values, list | tuple | range):
        _check_columns(name, values)
        # Stacking would drop a masked array's mask, and so use the values that it hides.
        values = [as_array(x) if np.ma.isMaskedArray(x) else x for x in values]
    values = snapshot({name: values})[name]
    mask = None
    if isinstance(values, list):
        values = [np.asarray(x) for x in values]
        shapes = [x.shape[1:] if x.ndim else None for x in values if x.size]
        if odd := [shape for shape in shapes if shape != shapes[0] or shape is None]:
            cause = "is no array of numbers" if odd[0] is None else "differs in its later axes"
            raise ValueError(
                f"over[{name!r}] {cause} for some members. Only the length of their first axis "
                "may differ."
            )
        values, mask = pad(values)
        mask = None if mask.all() else mask
    array = np.asarray(values)
    if array.dtype.kind not in "biuf" or not array.ndim or not len(array):
        raise ValueError(
            f"over[{name!r}] must hold numbers, with a first axis that counts the members, but "
            f"it has shape {array.shape} and holds {array.dtype}."
        )
    return array, mask


def _check_columns(name: str, values: Sequence[Any]) -> None:
    """Tables are stacked by position, so their columns must agree."""
    columns = {k: header(x) for k, x in enumerate(values) if isinstance(x, Frame)}
    for number, own in columns.items():
        if own != columns[first := next(iter(columns))]:
            raise ValueError(
                f"Member {number}: {name!r} has the columns {own}, but member {first} has "
                f"{columns[first]}. Give all members the same columns, in the same order."
            )


def _common_lengths(masks: Mapping[str, np.ndarray]) -> np.ndarray | None:
    lengths = {name: mask.sum(axis=1) for name, mask in masks.items()}
    for name, own in lengths.items():
        first = next(iter(lengths))
        if (differs := own != lengths[first]).any():
            member = differs.argmax()
            raise ValueError(
                f"Member {member} has {own[member]:,} rows of {name!r}, but "
                f"{lengths[first][member]:,} of {first!r}. One mask serves all arguments of "
                "unequal length. For several, fill them up yourself with gj.pad."
            )
    return next(iter(lengths.values()), None)


def _without_nan(
    name: str, array: np.ndarray, gaps: np.ndarray, mask: np.ndarray | None
) -> np.ndarray:
    """NaN in a row that the mask leaves out is only filling. Any other is refused."""
    counts = gaps
    if mask is not None and mask.shape == array.shape[: mask.ndim] and not gaps.all():
        counts = gaps & mask.astype(bool).reshape(mask.shape + (1,) * (array.ndim - mask.ndim))
    if counts.any():
        member, *element = np.argwhere(counts)[0].tolist()
        raise ValueError(
            f"Member {member}: {name}{element or ''} is NaN, but a batch cannot impute values "
            "that differ between members. Leave such rows out, or mask them."
        )
    return np.where(gaps, array[~gaps][0], array)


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
    if (replaced := [x for x in members.arrays if x in bound]) and isinstance(model, Labelled):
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
