"""Running a model again on stored draws.

The model is read just as it was for sampling, so missing values, masks and scans mean the same.
Unlike NumPyro's `log_likelihood` and `Predictive`, a site that is needed but absent is an error.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gibbs_jax import random
from gibbs_jax.diagnostics.elements import Sites, site_names
from gibbs_jax.driver.identity import model_has_changed
from gibbs_jax.engine import graph
from gibbs_jax.engine.folding import fold
from gibbs_jax.engine.graph import Node
from gibbs_jax.engine.program import Program
from gibbs_jax.engine.staging import working_bytes
from gibbs_jax.engine.state import nbytes
from gibbs_jax.errors import Message
from gibbs_jax.host import available_memory
from gibbs_jax.reading.reader import Reader
from gibbs_jax.reading.recording import Recorder
from gibbs_jax.reading.scans import unroll_scans
from gibbs_jax.reading.statement import Statement
from gibbs_jax.storage.record import Record

CHUNK_BYTES = 2**25


@dataclass(frozen=True)
class Observed:
    """An observed site. `counted` is False for each element that is missing or masked."""

    statement: Statement
    counted: np.ndarray
    values: np.ndarray | None  # None for a factor, and for values that depend on latent sites.


@contextmanager
def replay_of(fit: Record, purpose: str, uses_draws: bool = True) -> Iterator[Replay]:
    """The fit's model, in float64 whatever the width of its draws."""
    if fit.model is None:
        raise ValueError(
            f"The model is needed for {purpose}, but this fit has none. Sample from a NumPyro "
            "model, or pass it when loading: gj.load(path, model=model)."
        )
    if uses_draws and model_has_changed(fit):
        raise ValueError(
            f"The model has changed since sampling, so it cannot be used for {purpose}. Restore "
            "the global or array that it reads, or pass that in `data` and sample again."
        )
    with jax.enable_x64(True):
        yield Replay(fit.model, fit.data)


class Replay:
    def __init__(self, model: Callable[..., Any], data: Mapping[str, Any]) -> None:
        self.reader = Reader(Recorder(model, data))
        self.reader.impute()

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
        names = site_names(usable, sites, None)
        if not usable or not names:
            raise ValueError(f"There are no observed sites, which are needed for {purpose}.")
        if unknown := [name for name in names if name not in usable]:
            raise ValueError(
                f"{unknown[0]!r} is no observed site, so it cannot be used for {purpose}. "
                f"Choose among: {', '.join(usable)}."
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
        self,
        nodes: dict[str, Node],
        draws: Mapping[str, np.ndarray],
        purpose: str,
        rows: np.ndarray | None = None,
        seed: int = 0,
    ) -> dict[str, np.ndarray]:
        """The nodes at every draw, shaped (chain, draw, ...), or at `rows` of the pooled draws."""
        sources = self._sources(nodes, draws, purpose)
        inputs = {name: graph.variable(node) for name, node in sources.items()}
        nodes = graph.replace(nodes, {sources[name]: inputs[name] for name in sources})
        program = Program.from_graph((self.reader.key, inputs), nodes)
        layout = next(iter(draws.values())).shape[:2]
        pooled = np.arange(np.prod(layout)) if rows is None else rows
        _check_room(len(pooled) * nbytes(nodes), purpose)
        results = {name: np.empty((len(pooled), *x.shape), x.dtype) for name, x in nodes.items()}

        varying = [node for node in graph.ancestors(nodes) if node.variables]
        size = int(np.clip(CHUNK_BYTES // max(1, working_bytes(varying)), 1, len(pooled)))
        program = jax.device_put(program)
        for first in range(0, len(pooled), size):
            first = min(first, len(pooled) - size)  # Chunks of one size compile once.
            chunk = pooled[first : first + size]
            at = np.unravel_index(chunk, layout)
            values = {name: np.asarray(draws[name][at], x.dtype) for name, x in inputs.items()}
            for name, result in _at_draws(program, seed, chunk, values).items():
                results[name][first : first + size] = result
        shape = layout if rows is None else rows.shape
        return {name: x.reshape(*shape, *x.shape[1:]) for name, x in results.items()}

    def _sources(
        self, nodes: dict[str, Node], draws: Mapping[str, np.ndarray], purpose: str
    ) -> dict[str, Node]:
        """The stored sites that determine `nodes`. A deterministic one may replace its parents."""
        reader = self.reader
        latent = {node.params["name"]: node for node in reader.variables.values()}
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
                    ", ".join(map(repr, lacking)),
                    purpose,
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


@jax.jit
def _at_draws(program: Program, seed: int, rows: jax.Array, values: dict[str, jax.Array]) -> Any:
    key = jax.random.key(seed, impl="threefry2x32")
    return jax.vmap(lambda row, value: program(random.fold_in(key, row), value))(rows, values)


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


def _check_room(needed: int, purpose: str) -> None:
    if needed > CHUNK_BYTES and needed > (free := available_memory()):
        raise MemoryError(
            Message(
                "{:,.1f} GB of memory are needed for {}, but {:,.1f} GB are free. Name fewer "
                "sites, or sample again with fewer draws and more {`thinning`}.",
                needed / 1e9,
                purpose,
                free / 1e9,
            )
        )
