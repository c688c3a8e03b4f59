"""A compiled block as NumPyro's statements."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.primitives import Messenger

from gibbs_jax.bugs.arrays import NodeArray
from gibbs_jax.bugs.compiling import Compiled
from gibbs_jax.bugs.evaluation import Evaluator
from gibbs_jax.bugs.functions import Misuse
from gibbs_jax.bugs.pieces import NO_PIECE, Kind, Piece
from gibbs_jax.bugs.scanning import Scan
from gibbs_jax.bugs.terms import Read

DEVIANCE = "deviance"


class _Cited(Messenger):
    """Tells the reader which line of the BUGS file a statement comes from."""

    line = ""

    def process_message(self, msg: dict[str, Any]) -> None:
        msg["line"] = self.line


class Run(Evaluator):
    """One pass through a block. Given a key, it draws each site instead of declaring it."""

    def __init__(self, compiled: Compiled, data: Mapping[str, Any], key: Any = None) -> None:
        super().__init__(compiled.graph)
        self.compiled, self.data, self.key = compiled, data, key
        self._deviance: Any = 0.0
        self._cited = _Cited()

    def declare(self, source: str) -> None:
        with self._cited:
            self.work_out()
            sites = set(self.compiled.sites.values())
            for name, array in self.compiled.nodes.items():
                if name not in sites:
                    self._cited.line = f"{source}:{array.lines[array.lines > 0].min()}"
                    numpyro.deterministic(name, self.node(array))
            if DEVIANCE not in self.graph.arrays:
                numpyro.deterministic(DEVIANCE, jnp.asarray(self._deviance))

    def work_out(self) -> None:
        for numbers, times, is_ahead in self.compiled.steps:
            number, piece = numbers[0], self.graph.pieces[numbers[0]]
            self._cited.line = piece.relation.place
            if times is not None:
                self.values |= Scan(self, numbers, times).results()
            elif piece.kind == Kind.TRACED:
                self.values[number] = self.data[piece.array.name].astype(float)
            elif piece.kind == Kind.LOGICAL and piece.value is not None:
                self.values[number] = self.term(piece.value)
            elif is_ahead:
                self.values[number] = self._ahead(number, piece)
            else:
                try:
                    self._statement(number, piece)
                except Misuse as misuse:
                    cause = f"{piece.law and piece.law.name} {misuse}."
                    raise piece.error(cause, "Check its parameters.") from None

    def node(self, array: NodeArray) -> Any:
        """A whole array. It holds integers if it can, and NaN where nothing defines it."""
        ids, graph = array.ids, self.graph
        self.filler = np.nan
        value = jnp.broadcast_to(self.read(Read((), ids)), ids.shape)
        laws = [graph.pieces[k].law for k in graph.owners_of(ids) if k != NO_PIECE]
        known = graph.values[ids][graph.owners[ids] == NO_PIECE]
        is_whole = all(law and law.is_discrete for law in laws) and np.all(known == np.round(known))
        return value.astype(int if laws and is_whole else float)

    def _ahead(self, number: int, piece: Piece) -> Any:
        """The value of a site whose law depends on that value, and so must come later."""
        if self.key is not None:
            cause = "a data block cannot hold a recursion through ~."
            raise piece.error(cause, "Simulate these data beforehand.")
        assert piece.law is not None
        flat = dist.ImproperUniform(
            piece.law.widest_support(piece.parameters), piece.grid, piece.shape
        )
        return numpyro.sample(self.compiled.sites[number], flat)

    def _statement(self, number: int, piece: Piece) -> None:
        name, law = self.compiled.sites[number], piece.law
        terms = piece.value, piece.low, piece.high
        values: list[Any] = [x and self.term(x) for x in terms]
        value, low, high = values
        parameters = [self.term(x) for x in piece.parameters]
        if law is None or piece.kind == Kind.CENSORED:
            if law is not None:
                value = law.log_mass(parameters, low, high)
            elif piece.kind == Kind.CONSTRAINT:
                value = jnp.where(value != 0, 0.0, -jnp.inf)
            log = jnp.broadcast_to(value, piece.grid)
            if self.key is None:
                numpyro.factor(name, log)
        else:
            fn = law.distribution(parameters, low, high)
            fn = fn if fn.batch_shape == piece.grid else fn.expand(piece.grid)
            if piece.kind == Kind.LATENT:
                if self.key is not None:
                    self.values[number] = fn.sample(jax.random.fold_in(self.key, number))
                elif number in self.values:
                    own = {"law_of": name}
                    numpyro.sample(f"{name} law", fn, obs=self.values[number], infer=own)
                else:
                    self.values[number] = numpyro.sample(name, fn)
                return
            xp = np if isinstance(value, np.ndarray | np.generic) else jnp
            value = xp.broadcast_to(value - law.origin if law.origin else value, piece.ids.shape)
            whole = value.astype(int) if law.is_discrete else value
            if self.key is not None:
                return
            numpyro.sample(name, fn, obs=whole if xp is np or law.origin else value)
            if piece.deviance is None:
                return
            log = fn.log_prob(jnp.asarray(whole))
        if piece.deviance is not None:
            self._deviance = self._deviance + piece.deviance - 2 * log.sum()
