"""Running a NumPyro model abstractly, and recording what each statement says."""

from __future__ import annotations

import contextlib
import os
import sys
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import handlers

from gibbs_jax import random
from gibbs_jax.derive.errors import ModelError, Place
from gibbs_jax.derive.reading.arguments import describe
from gibbs_jax.derive.reading.statement import Statement, read_statement, unwrapped
from gibbs_jax.engine import graph
from gibbs_jax.engine.graph import Node

_LIBRARIES = (
    *(f"{Path(module.__file__ or '').parent}{os.sep}" for module in (jax, np, numpyro)),
    str(Path(__file__).parents[1]),
    contextlib.__file__,
)


@dataclass
class Recording:
    statements: dict[str, Statement]
    deterministic: dict[str, Node]
    order: list[str]


@dataclass
class Recorder:
    """Traces one model on its data, as often as needed. It never runs the model eagerly."""

    model: Callable[..., Any]
    data: Mapping[str, Any]
    places: dict[str, Place] = field(default_factory=dict)
    made_nan: bool = False  # NumPy arithmetic in the model made or touched a NaN.

    def latent_types(self) -> dict[str, jax.ShapeDtypeStruct]:
        names: list[str] = []

        def values() -> list[jax.Array]:
            sites = self._run({}, invent=True)
            names.extend(name for name, site in sites.items() if _is_latent(site))
            return [sites[name]["value"] for name in names]

        types = jax.eval_shape(values)
        return {
            n: jax.ShapeDtypeStruct(t.shape, t.dtype) for n, t in zip(names, types, strict=True)
        }

    def record(self, values: Mapping[str, Node], key: Node, drawn: Collection[str]) -> Recording:
        """Trace with `values` for the sites, and with a forward draw of each site in `drawn`."""
        order: list[str] = []

        def run(values: dict[str, jax.Array], key: jax.Array) -> tuple[dict, dict]:
            statements, deterministic = {}, {}
            for number, (name, site) in enumerate(self._run(values).items()):
                if site["type"] == "deterministic" or _is_point_mass(site):
                    deterministic[name] = jnp.asarray(site["value"])
                elif site["type"] == "sample":
                    with self._blamed(self.places[name]), numpyro.validation_enabled(False):
                        own_key = random.fold_in(key, number) if name in drawn else None
                        statements[name] = read_statement(
                            site, self.places[name], name in values, own_key
                        )
                else:
                    continue
                order.append(name)
            return statements, deterministic

        statements, deterministic = graph.trace(run, dict(values), key)
        statements = {name: statements[name] for name in order if name in statements}
        return Recording(statements, deterministic, order)

    def _run(self, values: Mapping[str, Any], invent: bool = False) -> dict[str, Any]:
        def value_of(site: dict[str, Any]) -> Any:
            place = Place(site["name"], _line(traceback.walk_stack(sys._getframe())))
            if site["type"] == "plate":
                _check_plate(site, place)
                return None
            self.places[place.name] = place
            if site["type"] != "sample":
                return None
            if site["value"] is not None:
                _check_observed(site, place)
            if place.name in values or site["value"] is not None:
                return values.get(place.name)
            shape = (*site["kwargs"]["sample_shape"], *site["fn"].shape())
            if _is_point_mass(site):
                return jnp.broadcast_to(unwrapped(site["fn"])[0].v, shape)
            if not invent:
                raise place.error("it appears in only some runs.", "Declare the same sites always.")
            return jnp.zeros(shape, int if site["fn"].support.is_discrete else float)

        def note_nan(*_: Any) -> None:
            self.made_nan = True

        with (
            self._blamed(None),
            numpyro.validation_enabled(False),
            np.errstate(invalid="call", call=note_nan),
            handlers.block(),
            handlers.trace() as sites,
            handlers.substitute(substitute_fn=value_of),
        ):
            self.model(**self.data)
        return sites

    @contextlib.contextmanager
    def _blamed(self, place: Place | None) -> Iterator[None]:
        """Turn a failure to trace into an error at the model's own line."""
        try:
            yield
        except ModelError:
            raise
        except (TypeError, ValueError, IndexError, AssertionError, NotImplementedError) as error:
            line = _line(reversed(list(traceback.walk_tb(error.__traceback__))))
            where = place or next((p for p in self.places.values() if p.line == line), None)
            last = f", after site {[*self.places][-1]!r}" if self.places else ""
            start = where or f"{describe(self.model)} failed at {line}{last}"
            raise ModelError(f"{start}: {_explained(error)}") from error


def _explained(error: Exception) -> str:
    cause = (str(error).strip() or type(error).__name__).splitlines()[0]
    if isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
        return (
            f"{cause}\nA latent site or traced data reached NumPy or a Python condition. Use "
            "jax.numpy on it, and wrap an array that it indexes in jnp.asarray."
        )
    if "shape" in cause.lower():
        return f"{cause}\nCheck that the data's lengths agree with each other and with the plates."
    return f"{cause}\nCheck this line and the data that it uses."


def _line(frames: Any) -> str:
    """The innermost line, among frames given innermost first, that is the user's."""
    for frame, number in frames:
        file = frame.f_code.co_filename
        if not file.startswith(_LIBRARIES):
            return f"{Path(file).name}:{number}"
    return "unknown line"


def _is_point_mass(site: Mapping[str, Any]) -> bool:
    if site["type"] != "sample" or site["is_observed"]:
        return False
    return type(unwrapped(site["fn"])[0]) is dist.Delta


def _is_latent(site: Mapping[str, Any]) -> bool:
    return site["type"] == "sample" and not site["is_observed"] and not _is_point_mass(site)


def _check_plate(site: Mapping[str, Any], place: Place) -> None:
    size, subsample_size = site["args"]
    if subsample_size not in (None, size):
        raise place.error(
            f"the plate uses {subsample_size} of its {size} rows, which gives a wrong posterior.",
            "Remove subsample_size.",
        )


def _check_observed(site: Mapping[str, Any], place: Place) -> None:
    fn, given = site["fn"], np.shape(site["value"])
    expected = tuple(fn.shape())
    try:
        both = np.broadcast_shapes(given, expected)
    except ValueError:
        both = None
    crossed = both is None or (np.prod(both) > max(np.prod(given), np.prod(expected)))
    event = given[len(given) - fn.event_dim :] if fn.event_dim else ()
    if crossed or (unwrapped(fn)[0].event_dim and event[-1:] != fn.event_shape[-1:]):
        raise place.error(
            f"the observed values have shape {given}, but their distribution has {expected}.",
            "Give both the same shape. A column of shape (n, 1) may need .ravel().",
        )
    if "_scan_current_index" in site["infer"] and len(given) > len(expected):
        raise place.error(
            f"inside scan, values of shape {given} meet a distribution of shape {expected}, "
            "which NumPyro broadcasts along the time axis by mistake.",
            f"Add .expand({list(given[: len(given) - fn.event_dim])}) or a plate.",
        )
