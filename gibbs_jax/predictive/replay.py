"""Running a model again on stored draws.

The model is read just as it was for sampling, so missing values, masks and scans mean the same.
Unlike NumPyro's `log_likelihood` and `Predictive`, a site that is needed but absent is an error.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution
from numpyro.primitives import Messenger

from gibbs_jax import random
from gibbs_jax.diagnostics.elements import Sites, checked, site_names
from gibbs_jax.driver.identity import model_has_changed
from gibbs_jax.engine import graph
from gibbs_jax.engine.folding import fold
from gibbs_jax.engine.graph import Node
from gibbs_jax.engine.program import Program
from gibbs_jax.engine.staging import working_bytes
from gibbs_jax.engine.tracing import check_counts, checked_key
from gibbs_jax.errors import Message, ModelWarning
from gibbs_jax.host import available_memory
from gibbs_jax.labels import InParts, Part, as_sites
from gibbs_jax.problem.model import Model, Site
from gibbs_jax.reading.reader import Reader
from gibbs_jax.reading.recording import Recorder
from gibbs_jax.reading.scans import unroll_scans
from gibbs_jax.reading.statement import Statement
from gibbs_jax.storage.record import Record

PLACE_BITS = 40  # A position has its node's rank above so many bits.
CHUNK_BYTES = 2**25


@dataclass(frozen=True)
class Observed:
    """An observed site. `counted` is False for each element that is missing or masked."""

    statement: Statement
    counted: np.ndarray
    values: np.ndarray | None  # None for a factor, and for values that depend on latent sites.

    @property
    def weights(self) -> np.ndarray:
        """What the data scale its density by. They broadcast to its batch."""
        scale = self.statement.scale
        return np.asarray(fold(scale) if scale is not None and scale.known else 1.0)


@contextmanager
def replay_of(
    fit: Record, purpose: str, uses_draws: bool = True, whole: bool = False
) -> Iterator[Replay]:
    """The fit's model, in float64 whatever the width of its draws."""
    if fit.model is None:
        raise ValueError(
            f"The model is needed for {purpose}, but this fit has none. Sample from a NumPyro "
            "model, or pass it when loading: gj.load(path, model=model)."
        )
    if uses_draws and not checked(fit.draws):
        raise ValueError(f"The fit has no draws, which are needed for {purpose}. Keep some sites.")
    if uses_draws and model_has_changed(fit):
        raise ValueError(
            f"The model has changed since sampling, so it cannot be used for {purpose}. Restore "
            "the global or array that it reads, or pass that in `data` and sample again."
        )
    with jax.enable_x64(True):
        replay = Replay(fit.model, fit.data, purpose, whole)
        replay.draws = as_sites(fit.model, fit.data, checked(fit.draws)) if uses_draws else {}
        yield replay


@runtime_checkable
class Factorised(Protocol):
    """A law of many rows as one event, in which they are independent."""

    def by_row(self) -> Distribution: ...


class _ByRow(Messenger):
    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "sample" and isinstance(msg["fn"], Factorised):
            msg["fn"] = msg["fn"].by_row()


class Replay:
    """A model and its data as graphs. Unless it is `whole`, a `Factorised` law gives its rows.

    Attributes:
        purpose: What it is needed for, in the words of an error.
        parts: For a BUGS model, the elements of a node that each statement stands for.
        draws: A fit's draws, with those of such parts.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        data: Mapping[str, Any],
        purpose: str = "predictions",
        whole: bool = False,
    ) -> None:
        self.purpose = purpose
        self.reader = Reader(Recorder(model if whole else _ByRow(model), data))
        self.reader.impute()
        self.parts: dict[str, Part] = model.parts(**data) if isinstance(model, InParts) else {}
        self.draws: Mapping[str, np.ndarray] = {}

    def node_of(self, name: str) -> str:
        """The name by which users know a statement."""
        return self.parts[name].node if name in self.parts else name

    def within(self, names: Iterable[str], statements: Collection[str]) -> list[str]:
        """These names, with each that is a node replaced by its parts among some statements."""
        nodes: dict[str, list[str]] = {}
        for name in statements:
            nodes.setdefault(self.node_of(name), []).append(name)
        return [part for name in names for part in nodes.get(name, [name])]

    def joined(self, arrays: Mapping[str, np.ndarray], leading: int) -> dict[str, np.ndarray]:
        """Values of statements as whole nodes, with NaN where none is given.

        The arrays have some `leading` axes, and the chances of categories one more at the end.
        """
        if not self.parts:
            return dict(arrays)
        found = {}
        for node in dict.fromkeys(map(self.node_of, arrays)):
            own = [(self.parts[name], arrays[name]) for name in self.within([node], arrays)]
            (part, first), dtype = own[0], np.result_type(*(values for _, values in own))
            front, more = first.shape[:leading], first.shape[leading + part.places.ndim :]
            shape = (*front, math.prod(part.shape), *more)
            is_whole = sum(each.places.size for each, _ in own) == shape[leading]
            whole = (
                np.empty(shape, dtype) if is_whole else np.full(shape, np.nan, f"f{dtype.itemsize}")
            )
            for each, values in own:
                index: tuple = (*[slice(None)] * leading, each.places)
                whole[index] = values + each.origin * (not more)
            found[node] = whole.reshape((*front, *part.shape, *more))
        return found

    def places(self, name: str) -> np.ndarray:
        """For each element of a statement's batch, its first place in the flattened node."""
        shape = self.reader.statements[name].shape
        places = self.parts[name].places if name in self.parts else np.arange(math.prod(shape))
        return places.reshape(*shape, -1)[..., 0]

    def positions(self, name: str) -> np.ndarray:
        """Numbers that sort the observations of all statements as the user's data have them."""
        return (self._ranks[self.node_of(name)] << PLACE_BITS) + self.places(name).astype(np.int64)

    @cached_property
    def _ranks(self) -> dict[str, int]:
        return {x: k for k, x in enumerate(dict.fromkeys(map(self.node_of, self.observed)))}

    @cached_property
    def variables(self) -> dict[str, Node]:
        """The latent sites, by the names that their draws have."""
        return {x.params["name"]: x for x in self.reader.variables.values()}

    @cached_property
    def _with_childless(self) -> Reader:
        reader = copy(self.reader)
        reader.find_childless(())
        return reader

    @property
    def childless(self) -> set[str]:
        """The statements on whose latent values no observation depends."""
        return self._with_childless.drawn

    @cached_property
    def model(self) -> Model:
        """The reading that sampling has. The data are checked on the way."""
        with warnings.catch_warnings(action="ignore", category=ModelWarning):  # As in sampling.
            return self._with_childless.model()

    @cached_property
    def sites(self) -> dict[str, Site]:
        """Each latent site, by the name of its statement."""
        reader, model = self.reader, self.model
        found = {x.variable: x for x in [*model.sites, *(site for site, _ in model.childless)]}
        return {name: found[x] for name, x in reader.variables.items() if x in found}

    def trace(self, function: Callable[..., Any], *args: Any) -> Any:
        """The nodes of `function(sites, *args)`, where `sites` is NumPyro's trace of the model."""

        known = self.reader.deterministic

        def run(values: dict[str, jax.Array], *arrays: Any) -> Any:
            sites = self.reader.recorder.run(values)
            return function(sites, *arrays), {
                name: jnp.asarray(sites[name]["value"]) for name in known
            }

        nodes, deterministic = unroll_scans(
            self.reader.recorder.trace(run, self.reader.values, *args), []
        )
        # Each trace has nodes of its own for the data, and so for all that is computed from them.
        return graph.replace(nodes, {deterministic[name]: known[name] for name in known})

    @cached_property
    def observed(self) -> dict[str, Observed]:
        statements = self.reader.statements
        return {name: self._observed(name, s) for name, s in statements.items() if s.observed}

    def _observed(self, name: str, statement: Statement) -> Observed:
        given, gaps = statement.given, self.reader.gaps.get(name)
        is_factor = statement.family == "Unit"
        event = () if is_factor else given.shape[given.ndim - statement.event_dim :]
        counted = np.ones(statement.shape + event, bool)
        if statement.mask is not None and statement.mask.known:
            mask = np.asarray(fold(statement.mask), bool)
            counted &= mask.reshape(mask.shape + (1,) * len(event))
        if gaps is not None:
            counted &= ~gaps.where
        if is_factor or not (gaps or given.known):
            return Observed(statement, counted, None)
        values = gaps.data if gaps else fold(given)
        return Observed(statement, counted, np.broadcast_to(values, counted.shape))

    def named(self, sites: Sites, purpose: str, as_data: bool) -> list[str]:
        """The observed sites asked for, by default all. `as_data` leaves factors out."""
        usable = {
            name: site.counted
            for name, site in self.observed.items()
            if site.counted.any() and not (as_data and site.values is None)
        }
        if self.parts:  # The rest are constraints.
            usable = {name: x for name, x in usable.items() if name in self.parts}
        names = self.within(site_names(usable, sites, None), () if sites is None else usable)
        if not usable or not names:
            raise ValueError(f"There are no observed sites, which are needed for {purpose}.")
        if unknown := [name for name in names if name not in usable]:
            raise ValueError(
                f"{unknown[0]!r} is no observed site, so it cannot be used for {purpose}. "
                f"Choose among: {', '.join(dict.fromkeys(map(self.node_of, usable)))}."
            )
        return names

    def plates(self) -> dict[str, list[str | None]]:
        """For each axis of each site, the name of its plate, if it has one."""
        found = {}

        def read(sites: dict[str, Any]) -> None:
            for name, site in sites.items():
                if site["type"] in ("sample", "deterministic"):
                    found[name] = _plates(site)

        self.trace(read)
        return found

    def evaluate(
        self, nodes: dict[str, Node], rows: np.ndarray, key: Any = 0, narrow: bool = False
    ) -> dict[str, np.ndarray]:
        """The nodes at `rows` of the pooled draws, as (*rows.shape, ...), perhaps in 32 bits."""
        types = {n: _in_32_bits(x.dtype) if narrow else x.dtype for n, x in nodes.items()}
        self.check_room(rows.size * sum(x.size * types[n].itemsize for n, x in nodes.items()))
        evaluator = Evaluator(self, nodes, self.draws, rows.size)
        results = {name: np.empty((rows.size, *x.shape), types[name]) for name, x in nodes.items()}
        for span in evaluator.spans(rows.size):
            for name, result in evaluator(self.draws, rows.ravel()[span], key).items():
                if result.dtype.kind == "i" and np.any(result > np.iinfo(types[name]).max):
                    results[name] = results[name].astype(result.dtype, copy=False)
                results[name][span] = result
        return {name: x.reshape(*rows.shape, *x.shape[1:]) for name, x in results.items()}

    def check_room(self, needed: int) -> None:
        if needed > CHUNK_BYTES and needed > (free := available_memory()):
            template = (
                "{:,.1f} GB of memory are needed for {}, but {:,.1f} GB are free. Name fewer "
                "sites, or use fewer {`draws`}."
            )
            raise MemoryError(Message(template, needed / 1e9, self.purpose, free / 1e9))

    def sources(self, nodes: Any, draws: Mapping[str, np.ndarray]) -> dict[str, Node]:
        """The stored sites that determine `nodes`. A deterministic one may replace its parents."""
        reader, latent = self.reader, self.variables
        absent = {node for name, node in latent.items() if name not in draws}
        derived = reader.deterministic | {name: reader.values[name] for name in reader.gaps}
        stored = {node: name for name, node in latent.items() if name in draws}
        stored |= {x: name for name, x in derived.items() if name in draws and x.variables & absent}
        reached = graph.ancestors(nodes, stop=stored)
        if lacking := [x.params["name"] for x in reached if x in absent and x not in stored]:
            raise ValueError(
                Message(
                    "The draws of {} are needed for {}, but were not kept. Sample again with them "
                    "in {`keep`}, or without {`keep`}.",
                    ", ".join(dict.fromkeys(repr(self.node_of(name)) for name in lacking)),
                    self.purpose,
                )
            )
        sources = {stored[node]: node for node in reached if node in stored}
        for name, node in sources.items():
            if draws[name].shape[2:] != node.shape:
                raise ValueError(
                    f"Site {name!r} has shape {node.shape} in the model, but its draws have "
                    f"{draws[name].shape[2:]}. The model or its data have changed since sampling."
                )
        return sources


class Evaluator:
    """Nodes as a compiled function of a chunk of draws, in bounded memory.

    Args:
        most: The largest chunk that is of use.
        each: More variables of the nodes, with a value for each draw.
        shared: More variables, with one value for all draws.
    """

    def __init__(
        self,
        replay: Replay,
        nodes: Any,
        draws: Mapping[str, np.ndarray],
        most: int,
        each: Any = (),
        shared: Any = (),
    ) -> None:
        sources = replay.sources(nodes, draws)
        self._inputs = {name: graph.variable(node) for name, node in sources.items()}
        nodes = graph.replace(nodes, {sources[name]: self._inputs[name] for name in sources})
        program = Program.from_graph((replay.reader.key, self._inputs, each, shared), nodes)
        self._program = jax.device_put(program)
        varying = [node for node in graph.ancestors(nodes) if node.variables]
        self.size = int(np.clip(CHUNK_BYTES // max(1, working_bytes(varying)), 1, most))

    def spans(self, count: int) -> list[slice]:
        return [slice(first, first + self.size) for first in range(0, count, self.size)]

    def __call__(
        self,
        draws: Mapping[str, np.ndarray],
        rows: np.ndarray,
        key: Any = 0,
        each: Any = (),
        shared: Any = (),
    ) -> Any:
        """At up to `size` rows of the pooled draws. A row has the same noise in any chunk."""
        count = len(rows)
        if count < self.size:  # Chunks of one size compile once.
            rows, each = jax.tree.map(lambda x: x[np.arange(self.size) % count], (rows, each))
        values = {
            name: np.asarray(draws[name][np.divmod(rows, draws[name].shape[1])], x.dtype)
            for name, x in self._inputs.items()
        }
        found = _at_draws(self._program, checked_key(key), rows, values, each, shared)
        return jax.tree.map(lambda x: np.asarray(x)[:count], found)


@jax.jit
def _at_draws(
    program: Program, key: Any, rows: jax.Array, values: Any, each: Any, shared: Any
) -> Any:
    if jnp.issubdtype(key.dtype, jnp.signedinteger):
        key = jax.random.key(key, impl="threefry2x32")
    # Hashed once more, so that the key which made the draws gives other noise here.
    key = jax.random.wrap_key_data(jax.random.bits(key, (4,), jnp.uint32)[2:], impl="threefry2x32")

    def at(row: jax.Array, value: Any, own: Any) -> Any:
        return program(random.fold_in(key, row), value, own, shared)

    return jax.vmap(at)(rows, values, each)


def spaced(draws: Mapping[str, np.ndarray], count: int | None = None) -> np.ndarray:
    """The pooled numbers of all draws, or of about `count` evenly spaced ones, as (chain, draw)."""
    if count is not None:
        check_counts(draws=count)
    chains, length = next(iter(draws.values())).shape[:2]
    each = length if count is None else min(length, -(-count // chains))
    return length * np.arange(chains)[:, None] + np.arange(each) * length // each


def traced_given(
    function: Callable[..., Any], nodes: Any, free: Collection[Node], *args: Any
) -> Any:
    """The graph of `function(env, *args)`, which evaluates `nodes` at its own values of `free`.

    `env` holds all the work that those do not change, which is so done once and outside any loop.
    """

    def is_fixed(node: Node) -> bool:
        return node.variables.isdisjoint(free) and not isinstance(node.aval, tuple)

    fixed = [x for x in graph.ancestors(nodes, is_leaf=is_fixed) if is_fixed(x) and not x.literal]
    return graph.trace(
        lambda values, *rest: function(dict(zip(fixed, values, strict=True)), *rest), fixed, *args
    )


def _in_32_bits(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"{dtype.kind}4") if dtype.itemsize == 8 else dtype


def _plates(site: Mapping[str, Any]) -> list[str | None]:
    shape, frames = np.shape(site["value"]), site.get("cond_indep_stack", ())
    if site["type"] == "sample":
        shape = np.broadcast_shapes(shape, site["fn"].shape())
        batch = len(shape) - site["fn"].event_dim
    else:  # Nothing says which axes are events, so only a value that fills its plates is named.
        batch = len(shape) if len(shape) == max((-f.dim for f in frames), default=0) else 0
    names: list[str | None] = [None] * len(shape)
    for frame in frames:
        if batch + frame.dim >= 0 and shape[batch + frame.dim] == frame.size:
            names[batch + frame.dim] = frame.name
    events = site.get("infer", {}).get("event_dims", ())  # ArviZ's convention.
    if len(events) == len(shape) - batch:
        names[batch:] = events
    return names
