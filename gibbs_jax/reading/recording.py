"""Running a NumPyro model abstractly, and recording what each statement says."""

from __future__ import annotations

import contextlib
import linecache
import math
import os
import re
import sys
import threading
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.primitives import Messenger

from gibbs_jax import random
from gibbs_jax.engine import graph
from gibbs_jax.engine.graph import Node
from gibbs_jax.engine.stale import traced_afresh
from gibbs_jax.errors import ModelError
from gibbs_jax.problem.place import Place
from gibbs_jax.reading.arguments import describe, indexable
from gibbs_jax.reading.statement import Statement, read_statement, unwrapped

_LIBRARIES = (
    *(f"{Path(module.__file__ or '').parent}{os.sep}" for module in (jax, np, numpyro)),
    str(Path(__file__).parents[1]),
    contextlib.__file__,
)
_NUMPYRO_SETTINGS = threading.RLock()


@dataclass
class Recording:
    statements: dict[str, Statement]
    deterministic: dict[str, Node]
    order: list[str]
    empty: list[Place]  # Observed sites without elements, which are left out.


@dataclass
class Recorder:
    """Traces one model on its data, as often as needed. It never runs the model eagerly."""

    model: Callable[..., Any]
    data: Mapping[str, Any]
    places: dict[str, Place] = field(default_factory=dict)
    made_nan: bool = False  # NumPy arithmetic in the model made or touched a NaN.
    indexable: bool = False  # The model indexes NumPy data with something traced.
    as_whole: bool = False  # The model needs its observed labels as integers, but got floats.

    def latent_types(self) -> dict[str, jax.ShapeDtypeStruct]:
        names: list[str] = []

        def values() -> list[jax.Array]:
            sites = self.run({}, invent=True)
            names.extend(name for name, site in sites.items() if _is_latent(site))
            return [sites[name]["value"] for name in names]

        while True:
            try:
                types = jax.eval_shape(values)
                break
            except ModelError as error:
                if not self._adapted_to(error.__cause__):
                    raise
        return {
            n: jax.ShapeDtypeStruct(t.shape, t.dtype) for n, t in zip(names, types, strict=True)
        }

    def _adapted_to(self, error: BaseException | None) -> bool:
        """Change what the model is handed, if that may mend an error and has not been tried."""
        if isinstance(error, jax.errors.TracerArrayConversionError) and not self.indexable:
            self.data, self.indexable = indexable(self.data), True
            return True
        if type(error) in (TypeError, IndexError) and not self.as_whole:
            self.as_whole = True
            return True
        return False

    def record(self, values: Mapping[str, Node], key: Node, drawn: Collection[str]) -> Recording:
        """Trace with `values` for the sites, and with a forward draw of each site in `drawn`."""
        order: list[str] = []
        empty: list[Place] = []

        def run(values: dict[str, jax.Array], key: jax.Array) -> tuple[dict, dict]:
            statements, deterministic = {}, {}
            del order[:], empty[:]
            sites = self.run(values)
            for number, (name, site) in enumerate(sites.items()):
                if site["type"] == "deterministic" or _is_point_mass(site):
                    self.places.setdefault(name, Place(name, "in a scan"))
                    deterministic[name] = jnp.asarray(site["value"])
                    order.append(name)
                elif site["type"] == "sample" and _is_empty(site):
                    empty.extend([self.places[name]] if site["is_observed"] else [])
                elif site["type"] == "sample":
                    place, own_key = self.places[name], None
                    if name in drawn:
                        own_key = random.fold_in(key, number)
                    stem = name.removesuffix("_unobserved")
                    stands_in = stem != name and f"{stem}_observed" in sites
                    with self._blamed(place), _supports_checked(True):
                        statement = read_statement(site, place, name in values, stands_in, own_key)
                    statements[name] = statement
                    order.append(name)
            return statements, deterministic

        statements, deterministic = traced_afresh(partial(graph.trace, run, dict(values), key))
        statements = {name: statements[name] for name in order if name in statements}
        return Recording(statements, deterministic, order, empty)

    def run(self, values: Mapping[str, Any], invent: bool = False) -> dict[str, Any]:
        direction = _Direction()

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
            if place.name in values:
                return values[place.name][::-1] if direction.reverse else values[place.name]
            if site["value"] is not None:
                whole = self.as_whole and unwrapped(site["fn"])[0].support.is_discrete
                return jnp.asarray(site["value"]).astype(int) if whole else None
            shape = (*site["kwargs"]["sample_shape"], *site["fn"].shape())
            if _is_point_mass(site):
                return jnp.broadcast_to(unwrapped(site["fn"])[0].v, shape)
            if not invent and not _is_empty(site):
                raise place.error("it appears in only some runs.", "Declare the same sites always.")
            return jnp.zeros(shape, int if site["fn"].support.is_discrete else float)

        def note_nan(*_: Any) -> None:
            self.made_nan = True

        with (
            self._blamed(None),
            _supports_checked(not invent),
            np.errstate(invalid="call", call=note_nan),
            handlers.block(),
            handlers.trace() as sites,
            handlers.substitute(substitute_fn=value_of),
            direction,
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
            frames = list(traceback.walk_tb(error.__traceback__))[::-1]
            line, where = _line(frames), place or _statement_among(frames)
            last = f", after site {[*self.places][-1]!r}" if self.places else ""
            start = where or f"{describe(self.model)} failed at {line}{last}"
            raise ModelError(f"{start}: {_explained(error, self.data)}") from error


class _Direction(Messenger):
    """Knows whether a reversed scan is running. NumPyro hands that its values in the order of the
    steps, but records them in the order of the data."""

    reverse = False

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "control_flow" and msg["fn"].__name__ == "scan_wrapper":
            self.reverse = msg["args"][4]

    def postprocess_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "control_flow":
            self.reverse = False


@contextlib.contextmanager
def _supports_checked(checked: bool) -> Iterator[None]:
    """Set whether `log_prob` is minus infinity outside a support, and leave parameters unchecked.

    A factor or a transformed distribution may have no other guard. NumPyro's check of parameters
    would compile code, and would neither name the site nor heed its mask.
    """
    base: Any = dist.Distribution
    with _NUMPYRO_SETTINGS:
        before = base._validate_args, base.validate_args
        base._validate_args, base.validate_args = checked, lambda self, strict=True: None
        try:
            yield
        finally:
            base._validate_args, base.validate_args = before


def _explained(error: Exception, data: Mapping[str, Any]) -> str:
    cause = (str(error).strip() or type(error).__name__).splitlines()[0]
    if isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
        return (
            f"{cause}\nA latent site or traced data reached NumPy or a Python condition. Use "
            "jax.numpy on it, and wrap an array that it indexes, or a table's column, in "
            "jnp.asarray."
        )
    if empty := [name for name, x in data.items() if 0 in getattr(x, "shape", ())]:
        return f"{cause}\nThe argument {empty[0]!r} is empty: check how the data were read."
    for name, value in data.items():
        if found := _first_non_number(value):
            remedy = "Correct it, or write categories as codes from 0 and dates as numbers."
            return f"{cause}\nIn the argument {name!r}, {found} is no number. {remedy}"
    if "shape" in cause.lower():
        return f"{cause}\nCheck that the data's lengths agree with each other and with the plates."
    return f"{cause}\nCheck this line and the data that it uses."


def _first_non_number(value: Any) -> str:
    """Among text that is mostly numbers, the odd one out is the one to name."""
    is_other = isinstance(value, np.ndarray) and value.dtype.kind not in "biuf"
    items = value.ravel() if is_other else value if isinstance(value, list) else ()
    odd = [(k, x) for k, x in enumerate(items) if isinstance(x, str | np.datetime64)]
    words = [pair for pair in odd if not re.fullmatch(r"[-+\d.eE ]+", str(pair[1]))]
    return next((f"element {k} ({str(x)!r})" for k, x in words or odd), "")


def _line(frames: Any) -> str:
    """The innermost line, among frames given innermost first, that is the user's."""
    for frame, number in frames:
        file = frame.f_code.co_filename
        if not file.startswith(_LIBRARIES):
            return f"{Path(file).name}:{number}"
    return "unknown line"


def _statement_among(frames: Any) -> Place | None:
    """The site whose arguments were being computed, as far as the source shows it."""
    for frame, number in frames:
        text = linecache.getline(frame.f_code.co_filename, number)
        found = re.search(r"""\b(?:sample|factor|deterministic)\(["']([^"']+)""", text)
        if found and not frame.f_code.co_filename.startswith(_LIBRARIES):
            return Place(found[1], _line([(frame, number)]))
    return None


def _is_point_mass(site: Mapping[str, Any]) -> bool:
    if site["type"] != "sample" or site["is_observed"]:
        return False
    return type(unwrapped(site["fn"])[0]) is dist.Delta


def _is_empty(site: Mapping[str, Any]) -> bool:
    fn = site["fn"]
    shapes = (site["kwargs"]["sample_shape"], fn.shape(), np.shape(site["value"]))
    return 0 in fn.batch_shape if isinstance(unwrapped(fn)[0], dist.Unit) else 0 in sum(shapes, ())


def _is_latent(site: Mapping[str, Any]) -> bool:
    if site["type"] != "sample" or site["is_observed"]:
        return False
    return not _is_point_mass(site) and not _is_empty(site)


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
    base, mask = unwrapped(fn)
    crossed = both is None or math.prod(both) > max(math.prod(given), math.prod(expected))
    # A column among the predictors has met a vector, so every row would count once for each row.
    squared = mask is None and len(given) == 1 and given[0] > 1 and expected == given * 2
    other_event = base.event_dim and given[len(given) - base.event_dim :] != base.event_shape
    if crossed or (squared and not base.event_dim) or other_event:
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
