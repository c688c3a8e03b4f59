"""The ready models by name. This module imports no library, so that `--help` can list them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple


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


def example_path(name: str) -> Path:
    """The CSV file of simulated data that ships with a ready model."""
    if name not in READY:
        raise ValueError(f"Example data come only with the ready models: {', '.join(READY)}.")
    return Path(__file__).parent / "examples" / f"{name}.csv"
