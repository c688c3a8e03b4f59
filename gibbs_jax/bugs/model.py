"""A BUGS program as a NumPyro model."""

from __future__ import annotations

import hashlib
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from gibbs_jax.bugs.compiling import Compiled, compile_block
from gibbs_jax.bugs.lowering import nearest
from gibbs_jax.bugs.pieces import NO_PIECE, Kind
from gibbs_jax.bugs.running import Run
from gibbs_jax.bugs.syntax import Program, Relation
from gibbs_jax.bugs.terms import Apply, Fixed
from gibbs_jax.engine.compiling import Recent
from gibbs_jax.errors import ModelError, ModelWarning
from gibbs_jax.labels import Labels, Part

MAX_REPORTED = 100  # elements of a logical node that is stored without being asked for
MAX_COPIED = 1000  # observed elements of a response that is stored for the sake of its gaps


class Model:
    """A NumPyro model whose keyword arguments are a BUGS program's data, with NaN for NA.

    Attributes:
        source: The name of the program's file, as errors and plans give it.
        names: The names that the program mentions. Other data are not used.
    """

    def __init__(self, program: Program, source: str) -> None:
        self._program, self.source = program, source
        relations = (*program.declarations, *program.data, *program.model)
        self.names = {name for x in relations for name in (x.target.name, *x.names())}
        self._recent = Recent(6)

    def __reduce__(self) -> tuple[type, tuple]:
        return Model, (self._program, self.source)

    def __repr__(self) -> str:
        return f"<BUGS model {self.source}>"

    def __call__(self, /, **data: Any) -> None:
        Run(*self._compiled(data)).declare(self.source)

    def keep(self, /, **data: Any) -> list[str]:
        """The nodes that are stored by default.

        They are the unobserved stochastic nodes, the logical scalars, and the small logical arrays
        that nothing else uses. A large response with gaps is left out.
        """
        compiled = self._compiled(data)[0]
        graph, kept = compiled.graph, []
        used = {name for x in self._program.model for name in x.names() - {x.target.name}}
        drawn = {x.target.name for x in self._program.model if x.is_stochastic}
        for name, array in compiled.nodes.items():
            is_small = array.values.size <= (1 if name in used else MAX_REPORTED)
            is_response = name not in used and array.given.sum() > MAX_COPIED
            if (
                (name in drawn or is_small)
                and not is_response
                and graph.owners_of(array.ids) != [NO_PIECE]
            ):
                kept.append(name)
        return kept

    def labels(self, /, **data: Any) -> Labels:
        """Elements count from 1, and sites that are only parts of nodes are hidden."""
        compiled = self._compiled(data)[0]
        self._warn_of_unused(compiled, data)
        nodes, sites = compiled.nodes, dict.fromkeys(compiled.sites.values())
        hidden = (name for name in sites if name not in compiled.graph.arrays)
        partial = (name for name in nodes if name not in sites and _may_be_fixed(compiled, name))
        return Labels(hidden=tuple(hidden), order=tuple(nodes), origin=1, partial=tuple(partial))

    def parts(self, /, **data: Any) -> dict[str, Part]:
        """For each site, the elements of a node that it stands for."""
        compiled, parts = self._compiled(data)[0], {}
        for number, name in compiled.sites.items():
            piece = compiled.graph.pieces[number]
            array = piece.array
            if piece.kind != Kind.CONSTRAINT:
                places, origin = piece.ids - array.first, piece.law.origin if piece.law else 0
                shape, rank = array.shown_shape, len(piece.shape)
                parts[name] = Part(array.name, shape, places, rank, origin, piece.defines)
        return parts

    def _compiled(self, given: Mapping[str, Any]) -> tuple[Compiled, dict[str, Any]]:
        """The model block, and its data: those given, and those that the data block makes."""
        program = self._program
        data = {
            k: self._numbers(k, x) for k, x in given.items() if k in self.names and x is not None
        }
        if program.data:
            made = {x.target.name for x in program.data}
            declarations = [x for x in program.declarations if x.target.name in made]
            block = self._block(program.data, declarations, data)
            data |= _results(block, data)
        return self._block(program.model, program.declarations, data), data

    def _block(self, relations: tuple[Relation, ...], declarations: Any, data: dict) -> Compiled:
        key = relations[:1], *sorted((name, x.shape, _digest(x)) for name, x in data.items())
        return self._recent.get(key, lambda: compile_block(relations, declarations, data))

    def _numbers(self, name: str, values: Any) -> Any:
        if isinstance(values, jax.core.Tracer):
            return values
        try:
            array = np.ma.filled(np.ma.asarray(values, float), np.nan)
        except (TypeError, ValueError):
            raise ModelError(
                f"The data for {name!r} in {self.source} are no array of numbers.\n"
                "Write categories as codes from 1, and pad short rows with NaN."
            ) from None
        with np.errstate(invalid="ignore"):
            return np.where(np.isnan(array), np.nan, array)

    def _warn_of_unused(self, compiled: Compiled, data: Mapping[str, Any]) -> None:
        """A misspelt response would leave the prior to be sampled."""
        unused = [name for name in data if name not in self.names]
        used = {name for x in self._program.model for name in x.names()}
        for relation in self._program.model if unused else ():
            name = relation.target.name
            if (
                relation.is_stochastic
                and name not in used
                and name in compiled.nodes
                and name not in data
            ):
                cause = f"the data lack it, so it is only predicted, and hold {unused[0]!r} unused."
                remedy = f"If it is observed, rename it.{nearest(name, unused)}"
                warnings.warn(str(relation.error(cause, remedy)), ModelWarning, stacklevel=2)
                return


def _digest(values: Any) -> bytes:
    is_traced = isinstance(values, jax.core.Tracer)
    return b"" if is_traced else hashlib.sha256(np.ascontiguousarray(values)).digest()


def _results(block: Compiled, data: Mapping[str, Any]) -> dict[str, Any]:
    """What a data block makes. Its random draws are the same every time."""
    found = {name: x.values.reshape(x.shown_shape) for name, x in block.nodes.items()}
    left = [name for name, x in block.nodes.items() if block.graph.owners_of(x.ids) != [NO_PIECE]]
    if not left:
        return found

    def run() -> dict[str, Any]:
        own = Run(block, data, jax.random.key(0, impl="threefry2x32"))
        own.work_out()
        return {name: own.node(block.nodes[name]) for name in left}

    if any(array.traced for array in block.graph.arrays.values()):
        return found | run()
    if not block.drawn:
        with jax.enable_x64(True), jax.core.eval_context():
            block.drawn.update({name: np.asarray(x, float) for name, x in jax.jit(run)().items()})
    return found | block.drawn


def _may_be_fixed(compiled: Compiled, name: str) -> bool:
    """Whether some elements of a node may be constant or undefined, by design."""
    graph = compiled.graph
    owners = graph.owners_of(compiled.nodes[name].ids)
    return any(k == NO_PIECE or isinstance(graph.pieces[k].value, Fixed | Apply) for k in owners)
