"""NaN in the data. In an observed value it becomes an element of a latent site.

Among the predictors, NaN and infinity are an error where they count, and are replaced where not.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gibbs_jax.analysis.operations import Recursion, moved, rearranged, recurse
from gibbs_jax.analysis.reach import are_affected
from gibbs_jax.engine import graph
from gibbs_jax.engine.folding import fold
from gibbs_jax.engine.graph import Node
from gibbs_jax.errors import ModelError
from gibbs_jax.problem.density import trial_point
from gibbs_jax.problem.model import Role, Site, Term
from gibbs_jax.problem.place import Place, first_element
from gibbs_jax.reading.data import has_only_raw_nans
from gibbs_jax.reading.recording import Recorder
from gibbs_jax.reading.statement import Statement


@dataclass(frozen=True)
class Gaps:
    """The missing elements of one observed site. `variable` lists them in row-major order."""

    place: Place
    where: np.ndarray
    data: np.ndarray
    variable: Node
    dtype: Any  # Of the values that the model was written for.

    def completed(self) -> Node:
        position = np.cumsum(self.where, dtype=np.int32).reshape(self.where.shape) - 1
        # The gaps get a positive filler, which is never read, so that it hides no sign.
        data = np.where(self.where, 1, self.data).astype(self.dtype)
        at = np.maximum(position, 0)
        return graph.trace(
            lambda x: jnp.where(self.where, x.astype(self.dtype)[at], data), self.variable
        )

    def taken(self, node: Node) -> Node:
        """The elements at the gaps, of something that broadcasts to the site."""
        if not node.shape:
            return node
        at = np.nonzero(self.where)
        return graph.trace(lambda x: jnp.broadcast_to(x, self.where.shape)[at], node)

    def unweighted(self, statement: Statement) -> Statement:
        """The statement with its scale on the observed elements alone.

        A power of a missing value's density would not integrate to 1, and so would count as data.
        """
        if statement.scale is None:
            return statement
        event = tuple(range(-statement.event_dim, 0))
        absent = self.where.all(axis=event)
        if np.any(partial := self.where.any(axis=event) & ~absent):
            index, element = first_element(partial)
            remedy = "Leave the row out, or remove the scale."
            raise statement.place.error(f"{element} is scaled and partly missing.", remedy, index)
        scale = graph.trace(lambda scale: jnp.where(absent, 1, scale), statement.scale)
        return dataclasses.replace(statement, scale=scale)

    def masked_out(self, statement: Statement) -> Statement:
        """The statement about the observed elements alone."""
        seen = graph.constant(~self.where)
        mask = (
            seen if statement.mask is None else graph.trace(jnp.logical_and, statement.mask, seen)
        )
        filler = np.broadcast_to(_filler(statement, self), self.variable.shape)
        statement = graph.replace(statement, {self.variable: graph.constant(filler)})
        return dataclasses.replace(statement, mask=mask)


def find_gaps(statement: Statement, recorder: Recorder) -> Gaps | None:
    if not statement.observed or not statement.given.known:
        return None
    given = statement.given
    if statement.kind == "integer":
        given = _before_rounding(given) or given
    if given.dtype.kind != "f":
        return None
    data = fold(given)
    where = np.isnan(data)
    if statement.kind == "integer" and (recorder.as_whole or where.any()):
        data = np.where(where, 0, data)
        _check_whole(statement.place, data)
    if statement.mask is not None and statement.mask.known and where.any():
        mask = np.broadcast_to(fold(statement.mask), statement.shape)
        mask = mask.reshape(mask.shape + (1,) * statement.event_dim)
        if np.broadcast_shapes(where.shape, mask.shape) == where.shape:
            where = where & mask
    if not where.any():
        return None
    place, (index, element) = statement.place, first_element(where)
    if not _is_raw(given, recorder.made_nan):
        raise place.error(
            f"{element} is NaN after arithmetic on the data, such as the log of a negative number.",
            "Correct the data. If the value is missing, transform the data before passing them in.",
            index,
        )
    if statement.kind not in ("real", "integer"):
        raise place.error(
            f"{element} is NaN, and a {statement.family} value cannot be partly missing.",
            "Leave the row out, or mask it with numpyro.handlers.mask.",
            index,
        )
    dtype = jnp.result_type(int if statement.kind == "integer" else float)
    name = f"{place.name}_missing"
    while name in recorder.places:
        name += "_"
    variable = graph.variable(jax.ShapeDtypeStruct((int(where.sum()),), dtype), name)
    return Gaps(Place(name, place.line), where, data, variable, statement.given.dtype)


def whole_when_known(statement: Statement) -> list[tuple[Node, str]]:
    """The check that traced floats, which were cast to labels, are whole numbers."""
    is_traced = statement.observed and not (statement.given.known or statement.given.variables)
    floats = (
        _before_rounding(statement.given) if is_traced and statement.kind == "integer" else None
    )
    if floats is None:
        return []
    valid = graph.trace(lambda x: jnp.all(jnp.isfinite(x) & (x == jnp.round(x))), floats)
    return [(valid, f"{statement.place}: its values must be whole.")]


def _check_whole(place: Place, data: np.ndarray) -> None:
    if np.any(broken := ~np.isfinite(data) | (data != np.round(data))):
        index, element = first_element(broken)
        raise place.error(
            f"{element} is {data[index]}, but must be whole.", "Correct the value.", index
        )


def _before_rounding(node: Node) -> Node | None:
    """The floats from which some integers were cast, where a NaN would have become 0."""
    if node.op == "convert_element_type" and node.dtype.kind != "f":
        (source,) = node.inputs
        return source if source.dtype.kind == "f" else _before_rounding(source)
    floats = _before_rounding(node.inputs[0]) if len(moved(node)) == 1 else None
    return floats and rearranged(node, lambda _: floats)


def _is_raw(node: Node, made_nan: bool) -> bool:
    """Whether the NaNs of a known value were in the data, and have only been moved since."""

    def rule(x: Node) -> Recursion[bool]:
        if x.op == "constant":
            return not made_nan or has_only_raw_nans(np.asarray(x.value))
        sources = x.inputs if x.op == "convert_element_type" else moved(x)
        holding = [source for source in sources if np.isnan(fold(source)).any()]
        answers = yield holding
        return bool(answers) and all(answers)

    return recurse(rule, node)


def _filler(statement: Statement, gaps: Gaps) -> np.ndarray:
    """Any valid value will do at a masked element, so take an observed one."""
    seen = gaps.data[~gaps.where & ~np.isnan(gaps.data)]
    return np.asarray(seen.max() if seen.size else 0.5, gaps.variable.dtype)


def stand_ins(
    terms: Sequence[Term], used: Sequence[tuple[Place, Node]], others: Any, sites: Sequence[Site]
) -> dict[Node, Node]:
    """Substitutes that remove masked NaNs from the terms, where they would spoil gradients.

    Raises where one reaches a term or a `used` value. The substitutes also suit the `others`.
    """
    results = [*((term.place, term.log) for term in terms), *used]
    outputs = [node for _, node in results]
    flags = _flags(_data_of(outputs), _multiplied(terms))
    _check_residuals(terms, sites)
    if not flags:
        return {}
    # What was computed from such data, like the mask that `isnan` makes of them, stays as it is.
    kept = {node: node for node in _data_of([outputs, others])}
    variables = {node: graph.variable(node) for node in flags}
    marked = graph.replace(outputs, kept | variables)
    verdicts = are_affected(marked, {variables[node]: flagged for node, flagged in flags.items()})
    needed: set[Node] = set()
    for (place, output), affected in zip(results, verdicts, strict=True):
        own = [node for node in _data_of(output) if node in flags]
        # A loop may look for the NaNs itself, and a formula may make them in a branch not taken.
        loops = affected and any(node.op == "scan" for node in graph.ancestors(output))
        if affected is None or loops or (affected and not any(_is_given(x, flags[x]) for x in own)):
            needed.update(own)
            affected = not graph.is_concrete(output) or _is_nan_at_trial(output, sites)
        if affected:
            raise _error(place, fold(own[0]), flags[own[0]])
    clean = {node: np.where(flagged, 1, fold(node)) for node, flagged in flags.items()}
    return kept | {node: graph.constant(x) for node, x in clean.items() if node not in needed}


def _is_given(node: Node, flagged: np.ndarray) -> bool:
    """Whether a value is infinite, or is computed from data that were not finite."""
    data = (x for x in graph.ancestors(node) if x.op == "constant" and _holds_floats(x))
    return not all(np.isfinite(x.value).all() for x in data) or np.isinf(fold(node)[flagged]).any()


def _holds_floats(node: Node) -> bool:
    return not node.literal and jnp.issubdtype(node.dtype, jnp.floating)


def _is_data(node: Node) -> bool:
    return node.known and not isinstance(node.aval, tuple)


def _data_of(outputs: Any) -> list[Node]:
    """The last nodes that depend on data alone."""
    return graph.frontier(outputs, _is_data)


def _multiplied(terms: Sequence[Term]) -> set[Node]:
    """The factors of products, where infinity is as bad as NaN. Elsewhere it may be log 0."""
    logs = [term.log for term in terms if term.role == Role.DENSITY]
    nodes = graph.ancestors(logs, is_leaf=_is_data)
    products = (node for node in nodes if node.op in ("mul", "dot_general") and not node.known)
    return {source for node in products for source in node.inputs}


def _flags(data: Sequence[Node], multiplied: set[Node]) -> Mapping[Node, np.ndarray]:
    flags = {}
    for node in filter(_holds_floats, data):
        value = fold(node)
        flagged = ~np.isfinite(value) if node in multiplied else np.isnan(value)
        if flagged.any():
            flags[node] = flagged
    return flags


def _check_residuals(terms: Sequence[Term], sites: Sequence[Site]) -> None:
    """An infinite offset in a normal mean."""
    residuals = [term.residual for term in terms if term.residual is not None]
    data = filter(_holds_floats, _data_of(residuals))
    infinite = {node for node in data if np.isinf(fold(node)).any()}
    for term in terms if infinite else ():
        own = [node for node in _data_of(term.residual) if node in infinite]
        if (
            own
            and graph.is_concrete(term.log)
            and np.isinf(fold(term.residual, trial_point(sites))).any()
        ):
            raise _error(term.place, fold(own[0]), np.isinf(fold(own[0])))


def _is_nan_at_trial(node: Node, sites: Sequence[Site]) -> bool:
    return bool(np.isnan(fold(node, trial_point(sites))).any())


def _error(place: Place, data: np.ndarray, flagged: np.ndarray) -> ModelError:
    index, element = first_element(flagged)
    cause = f"its distribution depends on data in which {element} is"
    if not np.isnan(data[index]):
        remedy = "Correct the data, or the log of 0 or division by 0 that made the value."
        return place.error(f"{cause} infinite.", remedy, index)
    return place.error(
        f"{cause} NaN.",
        "Only observed values can be missing. Leave the row out, or give the predictor a "
        "distribution with numpyro.sample(..., obs=x) and use the value that this returns.",
        index,
    )
