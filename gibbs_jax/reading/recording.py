"""Running a NumPyro model abstractly, and recording what each statement says."""

from __future__ import annotations

import contextlib
import inspect
import linecache
import math
import re
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.primitives import Messenger

from gibbs_jax import internals, random
from gibbs_jax.engine import graph
from gibbs_jax.engine.graph import Node
from gibbs_jax.engine.widening import with_wide_sites
from gibbs_jax.errors import ModelError
from gibbs_jax.partials import describe
from gibbs_jax.problem.place import Place
from gibbs_jax.reading.data import each_array, in_working_precision, indexable, widened
from gibbs_jax.reading.statement import Statement, read_statement, unwrapped

_ARRAYS = (np.ndarray, jax.Array)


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
    as_whole: bool = False  # The model needs its observed labels as integers, but got floats.
    narrow: bool = False  # The model's types fit each other only in JAX's default 32 bits.
    stand_ins: set[str] = field(default_factory=set)  # Latent parts of sites with an `obs_mask`.
    fresh: internals.FreshTraces = field(default_factory=internals.FreshTraces)

    def __post_init__(self) -> None:
        self.data = in_working_precision(self.data)

    def trace(self, function: Callable[..., Any], *args: Any) -> Any:
        """`graph.trace` of a function that runs the model, on copies of what that closes over."""
        nodes = with_wide_sites(graph.trace(function, *args, fresh=self.fresh))
        own: list[Any] = [x.value for x in graph.ancestors(args)]
        each_array(own.append, dict(self.data))
        arrays = [x for x in own if isinstance(x, np.ndarray)]
        for node in graph.ancestors(nodes):
            is_array = node.op == "constant" and isinstance(node.value, np.ndarray)
            if is_array and not any(np.may_share_memory(node.value, x) for x in arrays):
                node.value = node.value if node.literal else node.value.copy()
        return nodes

    def latent_types(self) -> dict[str, jax.ShapeDtypeStruct]:
        names: list[str] = []

        def values() -> list[jax.Array]:
            sites = self.run({}, invent=True)
            names[:] = [name for name, site in sites.items() if _is_latent(site)]
            return [sites[name]["value"] for name in names]

        failures: list[ModelError] = []
        for _ in self._attempts(failures):
            try:
                types = self.fresh(values)[1]
            except ModelError as error:
                failures.append(error)
                continue
            if self.narrow:
                _check_fits_32_bits(self.data)
            wide = [jnp.result_type(float if x.dtype.kind == "f" else int) for x in types]
            return dict(
                zip(names, map(jax.ShapeDtypeStruct, (x.shape for x in types), wide), strict=True)
            )
        raise failures[-1]

    def _attempts(self, failures: list[ModelError]) -> Iterator[None]:
        """Change what the model is handed, for as long as that may mend its last failure."""

        def failed_by(*kinds: type) -> bool:
            return type(failures[-1].__cause__) in kinds

        def with_each_kind_of_index() -> Iterator[None]:
            self.as_whole, is_indexable = False, False
            while True:
                yield
                if failed_by(jax.errors.TracerArrayConversionError) and not is_indexable:
                    self.data, is_indexable = indexable(self.data), True
                elif failed_by(TypeError, IndexError) and not self.as_whole:
                    self.as_whole = True
                else:
                    return

        given = self.data
        yield from with_each_kind_of_index()
        if failed_by(TypeError) and (wide := widened(given)) is not None:
            self.data = wide
            yield from with_each_kind_of_index()
        if failed_by(TypeError) and jax.config.jax_enable_x64:
            self.data, self.narrow = given, True
            yield from with_each_kind_of_index()

    def record(self, values: Mapping[str, Node], key: Node, drawn: Collection[str]) -> Recording:
        """Trace with `values` for the sites, and with a forward draw of each site in `drawn`."""
        order: list[str] = []
        empty: list[Place] = []

        def run(values: dict[str, jax.Array], key: jax.Array) -> tuple[dict, dict]:
            statements, deterministic = {}, {}
            del order[:], empty[:]
            sites = self.run(values)
            for number, (name, site) in enumerate(sites.items()):
                if site["type"] not in ("sample", "deterministic"):
                    continue
                if site["type"] == "deterministic" or _is_point_mass(site):
                    self.places.setdefault(name, Place(name, "in a scan"))
                    deterministic[name] = jnp.asarray(site["value"])
                    order.append(name)
                    site = _density_of_point_mass(site)
                if site is None:
                    continue
                if _is_empty(site):
                    empty.extend([self.places[name]] if site["is_observed"] else [])
                    continue
                place = self.places[name]
                own_key = random.fold_in(key, number) if name in drawn else None
                with self._blamed(place), internals.supports_checked():
                    statements[name] = read_statement(
                        site, place, name in values, name in self.stand_ins, own_key
                    )
                order.append(name)
            return statements, deterministic

        statements, deterministic = self.trace(run, dict(values), key)
        statements = {name: statements[name] for name in order if name in statements}
        return Recording(statements, deterministic, order, empty)

    def run(self, values: Mapping[str, Any], invent: bool = False) -> dict[str, Any]:
        surroundings, stacked = _Surroundings(), {}

        def value_of(site: dict[str, Any]) -> Any:
            frames = list(traceback.walk_stack(inspect.currentframe()))
            place = Place(site["name"], site.get("line") or _line(frames), "line" in site)
            if site["type"] == "plate":
                _check_plate(site, place)
                return None
            self.places[place.name] = place
            if site["type"] != "sample":
                return None
            if internals.is_in_scan(site):
                site["fn"] = internals.fit_for_stacking(site["fn"])
                depth = sum(internals.runs_scan(frame) for frame, _ in frames)
                stacked[place.name] = _ndim(site) + depth
            if site["value"] is not None:
                _check_observed(site, place)
            elif any(internals.applies_obs_mask(frame) for frame, _ in frames):
                self.stand_ins.add(place.name)
            if place.name in values:
                value = values[place.name]
                value = (
                    value.astype(float if value.dtype.kind == "f" else int)
                    if self.narrow
                    else value
                )
                return value[::-1] if surroundings.reverse else value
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
            jax.enable_x64(jax.config.jax_enable_x64 and not self.narrow),
            internals.supports_checked(),
            np.errstate(invalid="call", call=note_nan),
            handlers.block(),
            handlers.trace() as sites,
            handlers.substitute(substitute_fn=value_of),
            surroundings,
        ):
            self.model(**(in_working_precision(self.data) if self.narrow else self.data))
        for name, ndim in stacked.items():
            if name in sites and _ndim(sites[name]) > ndim:
                raise self.places[name].error(
                    "NumPyro's scan stacks this distribution along the wrong axes.",
                    "Return its parameters from the scan, and declare the site after it.",
                )
        # A site whose law needs its own value is first declared flat, and then observed.
        for name, site in list(sites.items()):
            if own := site.get("infer", {}).get("law_of"):
                sites[own] = sites.pop(name) | {"name": own, "is_observed": False}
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


class _Surroundings(Messenger):
    """Gives a model the key that NumPyro's `MCMC` gives it, and fits its scans to the sites.

    NumPyro hands a reversed scan its values in the order of the steps, but records them in the
    order of the data, so `reverse` says whether one is running.
    """

    reverse = False

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "control_flow":
            self.reverse = internals.change_scan(msg, _with_wide_carry)
        elif msg["type"] == "prng_key" and msg["value"] is msg["kwargs"]["rng_key"] is None:
            msg["value"] = jax.random.key(0)

    def postprocess_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "control_flow":
            self.reverse = False


def _with_wide_carry(body: Callable[..., Any], first: Any) -> tuple[Callable[..., Any], Any]:
    """A carry that was written as 32 bits must hold sites of 64."""

    def wide(x: Any) -> Any:
        is_narrow = isinstance(x, jax.Array | np.ndarray | np.generic) and x.dtype in ("i4", "f4")
        return jnp.asarray(x, int if x.dtype == "i4" else float) if is_narrow else x

    def step(carry: Any, x: Any) -> tuple[Any, Any]:
        carry, y = body(carry, x)
        return jax.tree.map(wide, carry), y

    return step, jax.tree.map(wide, first)


def _explained(error: Exception, data: Mapping[str, Any]) -> str:
    cause = (str(error).strip() or type(error).__name__).splitlines()[0]
    if isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
        return (
            f"{cause}\nA latent site or traced data reached NumPy or a Python condition. Use "
            "jax.numpy on it, and wrap an array that it indexes, or a table's column, in "
            "jnp.asarray."
        )
    if empty := [name for name, x in data.items() if isinstance(x, _ARRAYS) and not x.size]:
        return f"{cause}\nThe argument {empty[0]!r} is empty: check how the data were read."
    for name, value in data.items():
        if found := _first_non_number(value):
            remedy = "Correct it, or write categories as codes from 0 and dates as numbers."
            return f"{cause}\nIn the argument {name!r}, {found} is no number. {remedy}"
    return f"{cause}\nCheck this line, and that the data's lengths agree with the model's."


def _check_fits_32_bits(data: Mapping[str, Any]) -> None:
    for name, x in data.items():
        if isinstance(x, np.ndarray) and x.dtype in (float, np.int64) and np.isfinite(x).any():
            x = x[np.isfinite(x)]
            if np.abs(x.astype(f"{x.dtype.kind}4") - x).max() > 1e-4 * (np.ptp(x) or abs(x[0])):
                raise ModelError(
                    f"The model runs only in 32 bits, in which the argument {name!r} does not fit."
                    "\nGive the arrays that its loops carry the dtype float or int."
                )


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
        if _is_users(file):
            return f"{Path(file).name}:{number}"
    return "unknown line"


def _is_users(file: str) -> bool:
    return file != contextlib.__file__ and not internals.is_library(file)


def _statement_among(frames: Any) -> Place | None:
    """The site whose arguments were being computed, as far as the source shows it."""
    for frame, number in frames:
        text = linecache.getline(frame.f_code.co_filename, number)
        found = re.search(r"""\b(?:sample|factor|deterministic)\(["']([^"']+)""", text)
        if found and _is_users(frame.f_code.co_filename):
            return Place(found[1], _line([(frame, number)]))
    return None


def _ndim(site: Mapping[str, Any]) -> int:
    """The axes of a site's distribution or of its value, whichever has more."""
    return max(len(site["kwargs"]["sample_shape"] + site["fn"].shape()), np.ndim(site["value"]))


def _is_point_mass(site: Mapping[str, Any]) -> bool:
    if site["type"] != "sample" or site["is_observed"]:
        return False
    return type(unwrapped(site["fn"])[0]) is dist.Delta


def _density_of_point_mass(site: Mapping[str, Any]) -> dict[str, Any] | None:
    """The factor that a `Delta` adds to the density, as a site."""
    if site["type"] != "sample":
        return None
    fn, (base, mask) = site["fn"], unwrapped(site["fn"])
    if not isinstance(base.log_density, jax.Array) and not np.any(base.log_density):
        return None
    batch = fn.shape()[: len(fn.shape()) - base.event_dim]
    factor = dist.Unit(jnp.broadcast_to(jnp.asarray(base.log_density, float), batch))
    scale = site["scale"]
    if scale is not None:
        scale = jnp.expand_dims(scale, range(base.event_dim - fn.event_dim, 0))
    factor = factor if mask is None else factor.mask(mask)
    return {
        **site,
        "fn": factor,
        "value": jnp.empty((*batch, 0)),
        "is_observed": True,
        "scale": scale,
    }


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
    if internals.is_in_scan(site) and len(given) > len(expected):
        raise place.error(
            f"inside scan, values of shape {given} meet a distribution of shape {expected}, "
            "which NumPyro broadcasts along the time axis by mistake.",
            f"Add .expand({list(given[: len(given) - fn.event_dim])}) or a plate.",
        )
