"""The errors that users catch, and messages that name options. Nothing here imports NumPy."""

from collections.abc import Mapping, Sequence
from string import Formatter
from typing import Self


class ModelError(ValueError):
    """The model, or its data, cannot be sampled as given.

    The message names the site, its line and a way out. Besides missing or unknown arguments, shapes
    that do not match and the lack of a valid start, these are refused:

    - Data outside a site's support, or an invalid fixed parameter. NumPyro's density can be finite
      there.
    - An index out of range, also in a loop or a branch that is taken. JAX would clamp it. Indices
      from R need 1 subtracted.
    - NaN in a predictor, or made by arithmetic such as `log(-999)`. It is no missing observation.
    - The shape `(n, 1)` against `(n,)`, which would broadcast to n by n.
    - Inside `scan`, a scalar distribution with a vector observation, which NumPyro broadcasts along
      time; or one that it stacks wrongly, such as `MatrixNormal`.
    - A subsampled plate, whose posterior would be another.

    Attributes:
        element: The index of the element at fault, if there is one.
    """

    def __init__(self, message: str, element: tuple[int, ...] = ()) -> None:
        super().__init__(message)
        self.element = element


class DensityError(ModelError):
    """The density that was sampled is not the model's.

    After each run, `sample` compares its log density, and any sufficient statistics, with NumPyro's
    `log_prob` at two or three draws, site by site. A difference above 0.001 that rounding cannot
    explain is this error. Sites that are integrated out and not kept get made-up values, as do all
    in `Kernel` and in a batch, whose first member is checked. A site is passed over if NumPyro's
    formula would need over 256 MB and 16 times the memory of ours.

    Attributes:
        fit: The run all the same, from `sample`.
    """

    fit: object = None


class InterruptionWarning(UserWarning):
    """A run was stopped, and returns what it had."""


class ModelWarning(UserWarning):
    """The model is sampled as NumPyro reads it, which is seldom what its author means."""


class PrecisionError(ValueError):
    """float32 cannot give this posterior.

    After warm-up and again after sampling, `sample` makes three trials from where the first chain
    stands. They cost two more compilations and 260 sweeps, and the third a derivation in float64. A
    hand-written sampler gets only the first, and `run` makes none.

    - It makes 65 sweeps in both widths with the same random numbers. They fail if, for some element
      of a site or kept value, rounding usually changes the result by 2% of a sweep's mean move, or
      by 15% on average. That refuses a mean 1e6 posterior sds from zero, and a Poisson regression
      on counts near 1e6.
    - It takes the log density at 8 draws, with the data as given and as rounded. That fails if the
      difference has an sd above 0.05, as with counts above 2**31 - 1, or timestamps that the model
      centres with `jnp`. Centre them with NumPy.
    - If an element creeps, it makes one sweep of the float64 sampler from each of those points.
      That fails if it goes 4 times as far in over 60% of them, as with predictors that differ by
      1e-5, or whose mean is 1e5 times their sd.

    A regression of a million rows passes, as do a mean 1e4 sds from zero, data on a scale of 1e-10
    and predictors that differ by 1e-3. On a scale of 1e-20 or 1e20 a site turns NaN, or no start is
    found. An integer seed above 2**31 - 1 is an error too.
    """


class FileError(ValueError):
    """The file is damaged, is no saved fit, or comes from a newer release."""


class MismatchError(ValueError):
    """The model, data or options are not those that made the saved draws.

    A saved fit holds a fingerprint in two parts. Neither depends on the names of files or
    functions, on line numbers or on the process, and both allow for another machine's rounding.

    - The outline decides under the same JAX, NumPyro and gibbs_jax. It is a digest of the
      operations of the traced model or hand-written sweep, and weighted sums of each constant and
      array. Those are compared to about 12 digits of the usual elements, and whole numbers exactly.
    - Probes decide under other versions. For a model they are the arrays among its arguments, and
      each site's log density, bounds and value at two of the last states and at invented points, to
      about 10 digits. For a hand-written sweep they are its constants, and the result of one sweep
      from those states.

    In float32 both compare to about 5 digits. Probes miss a change that shows at none of their
    points, such as a new limit far out in a tail. No part sees inside a Python callback. A
    hand-written sweep whose fixed work is ill-conditioned, or whose ready steps a release has
    changed, may be refused elsewhere.
    """


class UnknownSiteError(ValueError):
    """An option names a site that a sampler does not have."""

    def __init__(self, site: str, known: list[str], option: str = "keep") -> None:
        template = (
            "{" + option + "} names {!r}, which is no latent or deterministic site of this sampler."
        )
        super().__init__(Message(template + " Choose among: {}.", site, ", ".join(known)))
        self.site, self.known = site, known

    def __reduce__(self) -> tuple[type, tuple]:
        return ValueError, self.args


class ConvergenceWarning(UserWarning):
    """The draws may not represent the posterior.

    Attributes:
        causes: An id for each piece of advice that it gives: "slow", "warm-up", "labels", "signs",
            "modes", "stuck", "short", "superchains" or "limit".
    """

    causes: tuple[str, ...] = ()


class Message(str):
    """The text of an error or a warning, which knows the options that it names.

    In the template, `{}` stands for the next value, which may be a message too. Other braces hold
    an option as Python spells it: `Message("Raise {num_warmup} above {:,}, or set {df=4}.", 500)`.
    """

    _template: str
    _values: tuple[object, ...]

    def __new__(cls, template: str, *values: object) -> Self:
        message = super().__new__(cls, _filled(template, values, {}))
        message._template, message._values = template, values
        return message

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return str, (str(self),)

    @classmethod
    def lines(cls, lines: Sequence[str], separator: str = "\n") -> Self:
        return cls(separator.join(["{}"] * len(lines)), *lines)


def spelled(text: object, names: Mapping[str, str]) -> str:
    """A message, error or warning, with its options spelled as in `names`."""
    if isinstance(text, BaseException) and text.args and isinstance(text.args[0], Message):
        text = text.args[0]
    return _filled(text._template, text._values, names) if isinstance(text, Message) else str(text)


def _filled(template: str, values: tuple[object, ...], names: Mapping[str, str]) -> str:
    parts, rest = [], iter(values)
    for literal, option, form, conversion in Formatter().parse(template):
        parts.append(literal)
        if option:
            parts.append(
                names.get(option) or names.get(option.strip("`").partition("=")[0], option)
            )
        elif option is not None:
            value = next(rest)
            value = spelled(value, names) if isinstance(value, Message | BaseException) else value
            parts.append(format(repr(value) if conversion else value, form or ""))
    return "".join(parts)
