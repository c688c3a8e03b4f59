"""A `Fit` as the document of format 1, and back. docs/saving.md lists its entries."""

import warnings
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import numpy as np

from gibbs_jax.diagnostics.running import Running
from gibbs_jax.diagnostics.sums import Sums
from gibbs_jax.fit import Fingerprint, Fit, Recipe, Seconds
from gibbs_jax.labels import Labels
from gibbs_jax.partials import bound_arguments
from gibbs_jax.storage import archive
from gibbs_jax.storage.atomic import PathLike
from gibbs_jax.storage.values import Unsaved, Unsupported, encode

_AS_THEY_ARE = (
    *("iterations", "num_warmup", "thinning", "num_requested", "superchains", "interrupted"),
    *("notes", "draws", "stats", "chain_keys"),
)


def write_fit(fit: Fit, path: PathLike) -> None:
    bound = bound_arguments(fit.model)
    document = {name: getattr(fit, name) for name in _AS_THEY_ARE} | {
        "num_chains": fit.num_chains,
        "num_samples": fit.num_samples,
        "dtype": fit.dtype.name,
        "seconds": {name: float(value) for name, value in fit.seconds._asdict().items()},
        "state": flat_state(fit.last_state),
        "data": {name: _storable(value) for name, value in (bound | fit.data).items()},
        "labels": {field.name: _text(getattr(fit.labels, field.name)) for field in fields(Labels)},
        "running": fit.running
        and {name: sums._asdict() for name, sums in fit.running.sums.items()},
        "recipe": fit.recipe and _recipe_entries(fit.recipe),
    }
    archive.write(path, document)


def read_fit(path: PathLike) -> Fit:
    document = archive.read(path)
    try:
        return _as_fit(document)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise archive.damaged(path, error) from error


def flat_state(state: Any) -> dict[str, np.ndarray]:
    """A state's arrays by name. A loaded fit's are in that form already, and need no JAX."""
    if type(state) is dict and all(
        type(name) is str and isinstance(leaf, np.ndarray) for name, leaf in state.items()
    ):
        return state
    from gibbs_jax.engine.state import named_leaves

    return named_leaves(state)


def check_notes(notes: Mapping[str, Any]) -> None:
    if isinstance(stored := _storable(notes), Unsaved):
        raise TypeError(
            f"`notes` cannot be saved, as it holds a {stored.type}. "
            "Use text, numbers and arrays, and lists and dicts of those."
        )


def warn_about_unsaved(fit: Fit, stacklevel: int) -> None:
    """A partial's own keywords are not missed, as the model brings them along."""
    stored = {name: _storable(value) for name, value in fit.data.items()}
    lost = {k: x.type for k, x in stored.items() if isinstance(x, Unsaved) and x is not fit.data[k]}
    if lost:
        listed = ", ".join(f"{name!r} (a {kind})" for name, kind in lost.items())
        warnings.warn(
            f"Everything is saved but these arguments of the model, which cannot be: {listed}. "
            "To extend the fit, give them again: gj.load(path, model=model, data={...}).",
            stacklevel=stacklevel + 1,
        )


def _storable(value: Any) -> Any:
    try:
        encode(value, "value", {})
    except Unsupported as error:
        return Unsaved(str(error))
    except RecursionError:
        return Unsaved(f"{type(value).__name__} that holds itself")
    return value


def _text(part: Any) -> Any:
    """A part of the labels in plain types, whatever containers a model has used."""
    if isinstance(part, Mapping):
        return {str(name): _text(item) for name, item in part.items()}
    return str(part) if isinstance(part, str) or not np.iterable(part) else [*map(_text, part)]


def _tuples(part: Any) -> Any:
    if isinstance(part, dict):
        return {name: _tuples(item) for name, item in part.items()}
    return tuple(map(_tuples, part)) if isinstance(part, list) else part


def _recipe_entries(recipe: Recipe) -> dict[str, Any]:
    fingerprint = recipe.fingerprint.settled()
    return vars(recipe) | {"fingerprint": {**vars(fingerprint)}}


def _known(kind: Any, entries: dict[str, Any]) -> dict[str, Any]:
    """A later release may add entries that a reader can do without, and keep the format."""
    return {field.name: entries[field.name] for field in fields(kind) if field.name in entries}


def _as_fit(document: dict[str, Any]) -> Fit:
    labels = Labels(**_known(Labels, _tuples(document["labels"])))
    running = recipe = None
    if document["running"]:
        sums = {name: Sums(**entries) for name, entries in document["running"].items()}
        running = Running(sums, document["num_samples"], document["superchains"], labels)
    if entries := document["recipe"]:
        fingerprint = Fingerprint(**_known(Fingerprint, entries["fingerprint"]))
        recipe = Recipe(**_known(Recipe, entries | {"fingerprint": fingerprint}))
    return Fit(
        **{name: document[name] for name in _AS_THEY_ARE},
        sampler=None,
        last_state=document["state"],
        seconds=Seconds(**document["seconds"]),
        data=document["data"],
        labels=labels,
        dtype=np.dtype(document["dtype"]),
        running=running,
        recipe=recipe,
    )
