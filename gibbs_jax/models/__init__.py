"""Ready models. Each is a plain NumPyro model, and none has a sampler of its own.

This module imports no library, so that `--help` can list them.
"""

from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

if TYPE_CHECKING:
    from gibbs_jax.models._components import hmm as hmm
    from gibbs_jax.models._components import mixture as mixture
    from gibbs_jax.models._formula import columns as columns
    from gibbs_jax.models._normal import normal as normal
    from gibbs_jax.models._normal import variance_prior as variance_prior
    from gibbs_jax.models._ready import ReadyModel as ReadyModel
    from gibbs_jax.models._regression import censored as censored
    from gibbs_jax.models._regression import horseshoe as horseshoe
    from gibbs_jax.models._regression import linear as linear
    from gibbs_jax.models._regression import logistic as logistic
    from gibbs_jax.models._regression import multinomial as multinomial
    from gibbs_jax.models._regression import negative_binomial as negative_binomial
    from gibbs_jax.models._regression import ordinal as ordinal
    from gibbs_jax.models._regression import poisson as poisson
    from gibbs_jax.models._regression import probit as probit
    from gibbs_jax.models._regression import robust as robust
    from gibbs_jax.models._regression import spike_slab as spike_slab
    from gibbs_jax.models._series import change_point as change_point
    from gibbs_jax.models._series import local_level as local_level


class Ready(NamedTuple):
    """One ready model, whose function in `gj.models` has the same name.

    Attributes:
        kind: How the function is called. A "plain" one is itself a NumPyro model. The others
            return one, from `(formula, data, ...)` or, for a "series", from `(y, data, ...)`.
        description: One line for a list of models.
        example: The arguments that go with the example data.
    """

    kind: Literal["plain", "formula", "series"]
    description: str
    example: Mapping[str, Any]


_CANDIDATES = {"formula": "y ~ ."}

READY = {
    "normal": Ready(
        "plain",
        "Mean and variance of normal observations",
        {"mu_0": 0.0, "sig2_0": 1.0, "nu_0": 1.0, "beta_0": 1.0},
    ),
    "linear": Ready("formula", "Linear regression", {"formula": "score ~ hours + (1 | school)"}),
    "robust": Ready("formula", "Regression with Student-t errors", {"formula": "price ~ area"}),
    "probit": Ready(
        "formula", "Probit regression of a binary response", {"formula": "passed ~ hours + course"}
    ),
    "logistic": Ready(
        "formula",
        "Logistic regression of a binary response or of counts out of trials",
        {"formula": "germinated ~ water + soil", "trials": "seeds"},
    ),
    "poisson": Ready(
        "formula",
        "Poisson regression of counts",
        {"formula": "claims ~ age + offset(log(years))"},
    ),
    "negative_binomial": Ready(
        "formula",
        "Regression of counts that vary more than Poisson's",
        {"formula": "visits ~ age + chronic"},
    ),
    "ordinal": Ready(
        "formula",
        "Proportional-odds regression of ordered categories",
        {"formula": "rating ~ wait + meal", "levels": "poor,fair,good,excellent"},
    ),
    "multinomial": Ready(
        "formula",
        "Logistic regression of several categories",
        {"formula": "travel ~ distance", "weights": "people"},
    ),
    "censored": Ready(
        "formula",
        "Linear regression of a response censored at limits (tobit)",
        {"formula": "spending ~ income", "lower": 0.0},
    ),
    "horseshoe": Ready("formula", "Linear regression with horseshoe shrinkage", _CANDIDATES),
    "spike_slab": Ready("formula", "Linear regression with spike-and-slab selection", _CANDIDATES),
    "mixture": Ready("series", "Mixture of normal components", {"y": "length", "components": 2}),
    "hmm": Ready("series", "Hidden Markov model with normal states", {"y": "flow", "states": 2}),
    "change_point": Ready("series", "One change in the mean of a series", {"y": "output"}),
    "local_level": Ready("series", "A random walk observed with noise", {"y": "reading"}),
}

# Names load on first use: the catalogue needs no JAX, and only regressions need formulas.
_HOME = {name: "_regression" for name, ready in READY.items() if ready.kind == "formula"} | {
    "ReadyModel": "_ready",
    "change_point": "_series",
    "columns": "_formula",
    "hmm": "_components",
    "local_level": "_series",
    "mixture": "_components",
    "normal": "_normal",
    "variance_prior": "_normal",
}

__all__ = ["READY", "example_path", *sorted(_HOME)]


def example_path(name: str) -> Path:
    """The CSV file of simulated data that ships with a ready model."""
    if name not in READY:
        raise ValueError(f"Example data come only with the ready models: {', '.join(READY)}.")
    return Path(__file__).parent / "examples" / f"{name}.csv"


def __getattr__(name: str) -> Any:
    if name in _HOME:
        return getattr(import_module(f"{__name__}.{_HOME[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
