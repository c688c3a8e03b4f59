"""The model and its arguments, from the command's options."""

import inspect
import runpy
import sys
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from gibbs_jax import models
from gibbs_jax.cli.options import NORMAL_PRIOR
from gibbs_jax.cli.reading import from_json, read_data

Model = Callable[..., Any]

VARIANCE_GUESS = ("n_0", "s2_0")


def load_model(name: str) -> Model:
    """A ready model, or `file.py:function`. A file alone means its function `model`."""
    if name in models.READY:
        return models.READY[name]
    file, _, function = (f"{name}:model" if name.endswith(".py") else name).rpartition(":")
    if not file.endswith(".py"):
        raise ValueError(
            f"There is no ready model {name!r}. Choose from {', '.join(models.READY)}, "
            "or name a NumPyro model as file.py:function."
        )
    path = Path(file).resolve(strict=True)
    sys.path.insert(0, str(path.parent))  # as for a script, so that it can import its neighbours
    namespace = runpy.run_path(str(path))
    if not callable(namespace.get(function)):
        defined = [key for key, value in namespace.items() if inspect.isfunction(value)]
        raise ValueError(
            f"{file} defines no function {function!r}. It has: {', '.join(defined) or 'none'}."
        )
    return namespace[function]


def load_arguments(model: Model, options: Namespace) -> dict[str, Any]:
    """The file's columns by name, overridden by the options."""
    parameters = _parameters(model)
    names = [*parameters, *(VARIANCE_GUESS if model is models.normal else ())]
    given = {name: value for name in NORMAL_PRIOR if (value := getattr(options, name)) is not None}
    given |= {name: from_json(name, x) if isinstance(x, list) else x for name, x in options.set}
    renamed = dict(options.column)
    if unknown := [name for name in given | renamed if name not in names]:
        raise ValueError(f"The model has no argument {unknown[0]!r}. It takes {', '.join(names)}.")

    path = Path(options.data)
    if options.data == "example" and not path.is_file():
        path = models.example_path(options.model)
    column_of = {name: renamed.get(name, name) for name in names}
    contents = read_data(path, list(column_of.values()), options.encoding, options.decimal)
    data = {n: contents.values[c] for n, c in column_of.items() if c in contents.values} | given

    # A model written as f(x, y=None) would sample its prior if a misspelt y were passed over.
    needed = (inspect.Parameter.empty, None) if contents.unused else (inspect.Parameter.empty,)
    for name, default in parameters.items():
        if name not in data and (name in renamed or any(default is mark for mark in needed)):
            raise ValueError(
                f"{path} has no column {column_of[name]!r} for the model's argument {name}. "
                f"It has: {', '.join([*contents.values, *contents.unused]) or 'none'}. Pass "
                f"--column {name}=COLUMN, or --set {name}={'null' if default is None else 'VALUE'}."
            )
    if contents.unused:
        print(f"Not used by the model: {', '.join(contents.unused)}.", file=sys.stderr)
    for note in contents.notes:
        print(note, file=sys.stderr)
    return _with_variance_prior(data) if model is models.normal else data


def describe_arguments(model: Model, data: dict[str, Any]) -> str:
    """One line of what the model was given, its defaults included."""
    values = {name: data.get(name, default) for name, default in _parameters(model).items()}
    return ", ".join(
        f"{name} ({' x '.join(map(str, np.shape(value)))} values)"
        if hasattr(value, "shape") and np.ndim(value)
        else f"{name} = {value}"
        for name, value in values.items()
    )


def _parameters(model: Model) -> dict[str, Any]:
    """The default of each argument that can be passed by name."""
    return {
        name: parameter.default
        for name, parameter in inspect.signature(model).parameters.items()
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    }


def _with_variance_prior(data: dict[str, Any]) -> dict[str, Any]:
    guess = {name: data.pop(name) for name in VARIANCE_GUESS if name in data}
    if guess and ("nu_0" in data or "beta_0" in data):
        raise ValueError("Give the prior of sig2 as nu_0 and beta_0, or as n_0 and s2_0, not both.")
    return data | models.variance_prior(**guess) if guess else data
