"""Giving a saved fit its model back, and adding draws to a fit."""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from gibbs_jax.driver.advancing import Settings, advance
from gibbs_jax.driver.findings import warn_about
from gibbs_jax.driver.fingerprint import difference, prober, take_fingerprint
from gibbs_jax.driver.processes import in_step
from gibbs_jax.driver.programs import as_sampler, trace_chain
from gibbs_jax.driver.session import precision
from gibbs_jax.driver.starting import key_of
from gibbs_jax.engine import Sampler
from gibbs_jax.engine.tracing import Chain, check_counts
from gibbs_jax.errors import Message
from gibbs_jax.fit import Fingerprint, Fit, Recipe
from gibbs_jax.partials import bound_arguments
from gibbs_jax.storage import MismatchError, Unsaved
from gibbs_jax.storage.values import ColumnArray, DeviceArray


def with_model(
    fit: Fit, model: Callable[..., Any] | Sampler, data: Mapping[str, Any] | None, source: str
) -> Fit:
    """A loaded fit with the model that made it, or an error if this is another."""
    recipe = _recipe(fit)
    was_derived = "model" in recipe.fingerprint.outlines
    cause: str | None = "it was made with a hand-written Sampler, which `model` must be"
    with precision(fit.dtype):
        if isinstance(model, Sampler) or was_derived:
            if isinstance(model, Sampler):
                sampler = as_sampler(model, data)
            else:
                arguments = _arguments(fit, model, data or {})
                sampler = as_sampler(model, arguments, recipe.init or None, recipe.textbook)
            # A later release may plan otherwise, and the model is good for predictions even so.
            is_written = not was_derived and sampler.model is None
            chain = _traced(fit, sampler) if is_written else None
            cause = _difference(fit, sampler, chain, take_fingerprint(sampler, chain))
    if cause:
        raise MismatchError(
            Message(
                "{} was not made with this model: {}. Give the model as it was, or sample the "
                "changed one afresh. To read the draws alone, leave {`model`} out.",
                source,
                cause,
            )
        )
    return replace(fit, sampler=sampler, model=sampler.model, data=sampler.data)


def extend(fit: Fit, num_samples: int, settings: Settings) -> Fit:
    began = time.perf_counter()
    check_counts(num_samples=num_samples)
    recipe, sampler = _recipe(fit), fit.sampler
    if sampler is None:
        raise ValueError(
            "This fit was loaded without its model, which a file does not hold. "
            "Load it with gj.load(path, model=model) to extend it."
        )
    for name, values in fit.draws.items():
        if values.shape[:2] != (fit.num_chains, fit.num_samples):
            raise ValueError(
                f"The draws of site {name!r} have shape {values.shape}, but the run made "
                f"{fit.num_chains} chains of {fit.num_samples}. Extend the fit as it was returned."
            )
    with in_step(settings.devices) as team, precision(fit.dtype):
        chain = _traced(fit, sampler)
        now = take_fingerprint(sampler, chain)
        if cause := _difference(fit, sampler, chain, now):
            raise MismatchError(
                f"This sampler cannot extend the fit: {cause}. Restore what has changed since the "
                "fit was made, or sample afresh. If it was made with derive(..., steps=...), load "
                "it with that sampler as `model`."
            )
        start = recipe.fingerprint.outlines["start"]  # This sampler's own start plays no part.
        recipe = replace(recipe, fingerprint=replace(now, outlines=now.outlines | {"start": start}))
        wanted = fit.num_samples + int(num_samples)
        longer = replace(fit, num_requested=wanted, notes=dict(fit.notes), recipe=recipe)
        longer, findings = advance(longer, chain, settings, team, began)
    warn_about(longer, findings, stacklevel=3)
    return longer


def _recipe(fit: Fit) -> Recipe:
    if fit.recipe is None:
        raise ValueError("This fit does not come from `sample`, so it has no chains to continue.")
    return fit.recipe


def _traced(fit: Fit, sampler: Sampler) -> Chain:
    names = sorted({*fit.draws, *(fit.running or ())})
    try:
        return trace_chain(key_of(_recipe(fit)), sampler, fit.num_warmup > 0, names)
    except ValueError as error:
        if str(error).startswith("keep names"):
            raise MismatchError(f"The fit was made with another sampler: its {error}") from None
        raise


def _difference(fit: Fit, sampler: Sampler, chain: Chain | None, now: Fingerprint) -> str | None:
    parts = ["model"] if chain is None else ["model", "plan", "sweep", "warm-up", "values"]
    return difference(_recipe(fit).fingerprint, now, prober(sampler, chain, fit), parts)


def _arguments(fit: Fit, model: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """The stored data, less what the model binds itself: a change there must not be hidden."""
    bound = bound_arguments(model).keys() - set(_recipe(fit).overriding)
    stored = {name: x for name, x in fit.data.items() if name not in bound and name not in given}
    return {name: _as_it_was(value, name) for name, value in stored.items()} | dict(given)


def _as_it_was(value: Any, argument: str) -> Any:
    """A model's code and its graph both depend on which kind of array it is handed."""
    if type(value) is dict:
        return {name: _as_it_was(item, argument) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_as_it_was(item, argument) for item in value)
    if isinstance(value, Unsaved):
        raise MismatchError(
            f"The file cannot give the model's argument {argument!r}, which holds a {value.type}. "
            f"Give it again: gj.load(path, model=model, data={{{argument!r}: ...}})."
        )
    if isinstance(value, DeviceArray):
        with jax.enable_x64(True):
            return jax.device_put(np.asarray(value))
    if isinstance(value, ColumnArray):
        from gibbs_jax.reading.arguments import Column

        return value.view(Column)
    return value
