"""What ready models are built from: the model that holds its data, its labels and its priors."""

from __future__ import annotations

import ast
import functools
import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, constraints

from gibbs_jax.errors import Message
from gibbs_jax.labels import Labels, listed

if TYPE_CHECKING:
    from gibbs_jax.models._building import Regression

ROUNDING = 1e3 * np.finfo(float).eps  # A column must stand this far clear of its rounding error.

WIDTH = 2.5  # The sd of a default normal prior, in units of the data's own spread.

Given = Mapping[str, Distribution | str] | None


class ReadyModel(functools.partial):
    """A NumPyro model with its arrays bound as keywords, so that it needs no data.

    The sampler works on standardised sites whose names start with an underscore. Summaries and
    plots leave them out, but predictions and the log likelihood need them, so name them too if you
    pass `keep`.

    Attributes:
        notes: What was done with the data, such as rows left out. Summaries print these.
        keep: The sites that `sample` stores unless told otherwise, or None for all.
    """

    notes: tuple[str, ...] = ()
    keep: tuple[str, ...] | None = None
    _labels = Labels()
    _rows: Regression | None = None

    def labels(self, **data: Any) -> Labels:
        return self._labels

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns that new rows of a regression need."""
        return self._rows.columns if self._rows else ()

    @property
    def levels(self) -> tuple[str, ...]:
        """What 0, 1, 2 and so on stand for in an ordinal or multinomial `y`."""
        return self._rows.levels if self._rows else ()

    @property
    def groupings(self) -> dict[str, np.ndarray]:
        """For each grouping of the formula, each fitted row's level as text."""
        return self._rows.groupings() if self._rows else {}

    def new_data(
        self, data: Any = None, *, new_levels: bool = False, groups: bool = True
    ) -> dict[str, Any]:
        """Keyword arguments with which the model draws `y`.

        Args:
            data: New rows for a regression, with no need of the response or the weights. They get
                the fitted levels, centres and scales, so a term that depends on other rows, such
                as `I(x - np.mean(x))`, is an error: write `center(x)`. By default the fitted rows
                are replicated.
            new_levels: Whether a group may have levels that were not fitted. Their effects are
                drawn from the group's distribution.
            groups: Whether to add the group effects. If not, new rows need no group.
        """
        if self._rows:
            return self._rows.arguments(data, new_levels, groups) | {"y": None}
        if data is not None:
            raise ValueError(
                "Only regressions take new rows. To forecast a series, add missing values to its "
                "end before fitting, and call new_data() with no argument."
            )
        return {"y": None}

    def unseen(self, data: Any) -> dict[str, set[tuple[str, ...]]]:
        """For each grouping of the formula, the levels of new rows that were not fitted."""
        return self._rows.unseen(data) if self._rows and data is not None else {}

    def as_saved(self, labels: Labels) -> ReadyModel:
        """This model, under the defaults that a fit with these labels was made with."""
        return (self._rows and self._rows.as_saved(labels.priors)) or self

    def __repr__(self) -> str:
        return f"<ready model {self.func.__name__}: {', '.join(self.keywords)}>"


@dataclass
class Names:
    """The labels of a model, gathered while it is built."""

    dims: dict[str, tuple[str, ...]] = field(default_factory=dict)
    coords: dict[str, tuple[str, ...]] = field(default_factory=dict)
    hidden: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    order: list[str] = field(default_factory=list)

    def axis(self, dim: str, positions: Iterable[Any], sites: Sequence[str]) -> None:
        """Give these sites their next axis."""
        self.coords[dim] = tuple(map(str, positions))
        self.dims.update({site: (*self.dims.get(site, ()), dim) for site in sites})

    def working(self, name: str) -> str:
        """The name of a hidden site."""
        self.hidden.append(f"_{name}")
        return self.hidden[-1]

    def attach(self, model: ReadyModel, priors: dict[str, str]) -> ReadyModel:
        model.notes = tuple(self.notes)
        model._labels = Labels(
            self.dims, self.coords, priors, tuple(self.hidden), model.notes, tuple(self.order)
        )
        return model


def datum(value: Any) -> Any:
    """A number that comes from the data, held as data. JAX would write a scalar into the code."""
    return jnp.asarray(np.array([value]))[0] if isinstance(value, float) else value


def report(**sites: ArrayLike) -> None:
    for name, value in sites.items():
        numpyro.deterministic(name, value)


def whole_number(name: str, value: Any, low: int, high: int) -> int:
    if isinstance(value, bool) or value not in range(low, high + 1):
        raise ValueError(f"{name} is {value!r}, but must be a whole number from {low} to {high}.")
    return int(value)


class Parameter(NamedTuple):
    """A quantity `centre + unit * x` with this prior. The sampler sees only x, which is near 1."""

    prior: Distribution
    centre: Any = 0.0
    unit: Any = 1.0

    @property
    def law(self) -> Distribution:
        """The prior of x."""
        return jax.tree.map(_settled, _standardised(self.prior, self.centre, self.unit))

    def sample(self, site: str, shape: tuple[int, ...] = ()) -> Array:
        """A statement for x. It returns x, and not the quantity."""
        return numpyro.sample(site, self.law.expand(shape) if shape else self.law)

    def quantity(self, x: Any) -> Array:
        scaled = datum(self.unit) * x
        return scaled if _is_zero(self.centre) else datum(self.centre) + scaled


def _is_zero(value: Any) -> bool:
    return isinstance(value, float) and value == 0


def _settled(value: Any) -> Any:
    """A default's parameter is mostly a round number, but for rounding that goes by the data."""
    if not isinstance(value, float):
        return value
    return round(value, 2) if math.isclose(value, round(value, 2), rel_tol=1e-14) else datum(value)


def _standardised(prior: Distribution, centre: Any, unit: Any) -> Distribution:
    """The law of `(quantity - centre) / unit`, in its own family, where conjugacy shows."""
    family = type(prior)
    if family in (dist.Normal, dist.Cauchy, dist.Laplace):
        return family((prior.loc - centre) / unit, prior.scale / unit)
    if family is dist.StudentT:
        return family(prior.df, (prior.loc - centre) / unit, prior.scale / unit)
    if family is dist.Uniform:
        return family((prior.low - centre) / unit, (prior.high - centre) / unit)
    if family is dist.LeftTruncatedDistribution:
        return family(_standardised(prior.base_dist, centre, unit), (prior.low - centre) / unit)
    if _is_zero(centre):
        if isinstance(unit, float) and unit == 1:
            return prior
        if family in (dist.HalfNormal, dist.HalfCauchy):
            return family(prior.scale / unit)
        if family is dist.Exponential:
            return family(prior.rate * unit)
        if family is dist.Gamma:
            return family(prior.concentration, prior.rate * unit)
        if family is dist.InverseGamma:
            return family(prior.concentration, prior.rate / unit)
        if family is dist.LogNormal:
            return family(
                prior.loc - (np.log if isinstance(unit, float) else jnp.log)(unit), prior.scale
            )
    change = dist.transforms.AffineTransform(-centre / unit, 1 / unit, domain=prior.support)
    return dist.TransformedDistribution(prior, change)


class Priors:
    """The user's priors, handed out by name, and a record of every prior in words."""

    def __init__(self, given: Given) -> None:
        if not isinstance(given, Mapping | None):
            raise ValueError("priors must be a dict, such as {'sigma': 'HalfNormal(5)'}.")
        self._given = {name: _distribution(name, x) for name, x in (given or {}).items()}
        self._known: dict[str, None] = {}
        self._words: dict[str, str] = {}

    def key(self, *names: str) -> str | None:
        """The first of these names for which the user gave a prior."""
        self._known.update(dict.fromkeys(names))
        return next((name for name in names if name in self._given), None)

    def take(
        self, name: str, default: Distribution, remark: str = "", *, key: str | None = None
    ) -> Distribution:
        """The user's prior or else the default, whose shape and bounds it must respect."""
        key = key or self.key(name)
        prior = self._given[key] if key else default
        if key:
            _check_fit(key, prior, default)
        self.say(name, in_words(prior) + remark)
        return prior

    def say(self, name: str, words: str) -> None:
        self._words[name] = words

    def words(self) -> dict[str, str]:
        """All priors in words. By now every name that the user gave must have been asked for."""
        if unknown := [name for name in self._given if name not in self._known]:
            names = sorted(self._known, key=lambda name: "[" in name)
            raise ValueError(
                Message(
                    "{priors} names {!r}, which this model lacks. Choose among: {}.",
                    unknown[0],
                    listed(names),
                )
            )
        return self._words


def in_words(prior: Any) -> str:
    if not isinstance(prior, Distribution):
        numbers = [f"{x:.4g}" for x in np.ravel(prior)]
        return numbers[0] if np.size(prior) == 1 else f"[{', '.join(numbers)}]"
    if type(prior) is dist.Exponential:
        return f"Exponential(rate {in_words(prior.rate)}), of mean {in_words(1 / prior.rate)}"
    if type(prior) is dist.Normal and not prior.shape():
        return f"Normal({centre_in_words(prior.loc, prior.scale)}, {in_words(prior.scale)})"
    if type(prior) is dist.LeftTruncatedDistribution:
        return f"{in_words(prior.base_dist)} above {in_words(prior.low)}"
    if type(prior) is dist.LKJ:
        return f"LKJ({prior.dimension}, {in_words(prior.concentration)})"
    values = [getattr(prior, name, None) for name in inspect.signature(type(prior)).parameters]
    shown = [x for x in values if isinstance(x, Distribution | Real | np.ndarray | Array)]
    return f"{type(prior).__name__}({', '.join(map(in_words, shown))})"


def centre_in_words(centre: float, sd: float) -> str:
    """With as many digits as matter beside the sd: 1000000170 is not 1e+09."""
    return f"{float(centre):.{4 + int(np.log10(max(abs(centre) / sd, 1)))}g}"


def _distribution(name: str, given: Any) -> Distribution:
    try:
        prior = _parsed(given) if isinstance(given, str) else given
        if not isinstance(prior, Distribution):
            raise ValueError("It is no NumPyro distribution")
        _check_parameters(prior)
    except (ValueError, TypeError, SyntaxError, AssertionError, RecursionError) as error:
        raise ValueError(
            f"The prior for {name!r} cannot be used. {str(error).rstrip('.')}. "
            "Write it with NumPyro's names, as in Normal(0, 5), HalfCauchy(1) or Gamma(2, 0.1)."
        ) from None
    return prior


def _parsed(text: str) -> Distribution:
    call = ast.parse(text.strip(), mode="eval").body
    if not isinstance(call, ast.Call):
        raise ValueError(f"{text!r} is no distribution")
    wanted = ast.unparse(call.func).removeprefix("dist.")
    families: dict[str, Callable[..., Any]] = {
        name.lower(): getattr(dist, name) for name in dist.__all__ if name[0].isupper()
    }
    if (family := families.get(wanted.replace("_", "").lower())) is None:
        raise ValueError(f"NumPyro has no distribution {wanted!r}")

    def number(node: ast.expr) -> Any:
        try:
            value = ast.literal_eval(node)
            return np.array(value, float) if isinstance(value, list) else float(value)
        except ValueError:
            raise ValueError(f"{ast.unparse(node)} is not a number") from None

    values = [number(node) for node in call.args]
    if family is dist.LKJ and values:
        values[0] = int(values[0])
    return family(*values, **{str(word.arg): number(word.value) for word in call.keywords})


def _check_parameters(prior: Distribution) -> None:
    for name, constraint in prior.arg_constraints.items():
        if not constraints.is_dependent(constraint) and not np.all(
            constraint(getattr(prior, name))
        ):
            raise ValueError(f"Its {name} cannot be {in_words(getattr(prior, name))}")
    if isinstance(base := getattr(prior, "base_dist", None), Distribution):
        _check_parameters(base)
    if np.any(np.greater_equal(*_bounds(prior))):
        raise ValueError("Its lower bound is not below its upper bound")


def _bounds(prior: Distribution) -> tuple[float, float]:
    support = prior.support
    return getattr(support, "lower_bound", -np.inf), getattr(support, "upper_bound", np.inf)


def _check_fit(name: str, prior: Distribution, default: Distribution) -> None:
    like = f"The default is {in_words(default)}."
    if default.event_shape:
        fits = type(prior) is type(default) and prior.shape() == default.shape()
        if not fits or np.ptp(np.asarray(prior.concentration)) > 0:
            raise ValueError(
                f"The prior for {name!r} must be a {type(default).__name__} of size "
                f"{default.event_shape[0]} that treats all its elements alike. {like}"
            )
    elif prior.shape() or prior.support.is_discrete:
        raise ValueError(f"The prior for {name!r} must be for one continuous number. {like}")
    elif _bounds(prior)[0] < min(_bounds(default)[0], 0) or _bounds(prior)[1] > _bounds(default)[1]:
        allowed = "between 0 and 1" if _bounds(default)[1] == 1 else "positive"
        raise ValueError(
            f"The prior for {name!r} is {in_words(prior)}, but {name} is {allowed}, "
            f"and its prior must allow nothing else. {like}"
        )
