"""Checks of the data against the model. Those on traced data wait until the sampler starts."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gibbs_jax.analysis.signs import Sign, sign
from gibbs_jax.engine import graph
from gibbs_jax.engine.folding import fold
from gibbs_jax.engine.graph import Node
from gibbs_jax.errors import ModelWarning
from gibbs_jax.problem.density import trial_point
from gibbs_jax.problem.model import Role, Site, Term, touching
from gibbs_jax.problem.place import first_element
from gibbs_jax.reading.missing import Gaps
from gibbs_jax.reading.statement import Statement, unless_masked

Pending = list[tuple[Node, str]]
INDEX_REMEDY = "Indices count from 0: subtract 1 from indices made in R or JAGS."
_MAX_EXCESS = 1e-3  # of a sum of probabilities
_WORDS = {
    "Boolean": "0 or 1",
    "GreaterThanEq": "0 or more",
    "IntegerNonnegative": "whole and 0 or more",
    "IntegerPositive": "whole and 1 or more",
    "Nonnegative": "0 or more",
    "Positive": "above 0",
    "Real": "finite",
    "Simplex": "probabilities that add up to 1",
    "UnitInterval": "between 0 and 1",
}


def check_values(statement: Statement, gaps: Gaps | None, later: Pending) -> None:
    """Observed values lie in the support, and fixed parameters meet their constraints."""
    place, family = statement.place, statement.family.removesuffix("Probs").removesuffix("Logits")
    if statement.observed and statement.inside is not None and family != "Unit":
        _check_support(statement, family, gaps, later)
    for name, constraint, _ in statement.rules:
        bad = _failures(statement.valid[name], statement, {}, later, f"its {name} is invalid")
        if bad.any():
            index, element = first_element(bad)
            raise place.error(
                f"the {name} of {family} must be {_WORDS.get(constraint, constraint)}, "
                f"but {element if index else 'it'} is not.",
                "Correct the prior or the data that it is made from.",
                index,
            )
    factor = statement.parameters.get("scale_tril")
    if (
        factor is not None
        and factor.known
        and statement.mask is None
        and np.isnan(fold(factor)).any()
    ):
        cause = f"the matrix of {family} is not positive definite."
        raise place.error(cause, "Correct the prior or the data that it is made from.")
    low, high = statement.low, statement.high
    fixed = low is not None and high is not None and low.known and high.known
    plain = statement.kind == "real" and statement.mask is None
    if fixed and plain and not np.all(fold(low) < fold(high)):
        raise place.error("the lower bound is not below the upper.", "Correct the bounds.")


def _check_support(statement: Statement, family: str, gaps: Gaps | None, later: Pending) -> None:
    env = {gaps.variable: np.ones(gaps.variable.shape, gaps.variable.dtype)} if gaps else {}
    inside, words = statement.inside, None
    if family in ("Beta", "Dirichlet"):  # Their densities are zero or infinite at the edges.
        axes = range(-statement.event_dim, 0)
        within = graph.trace(lambda x: jnp.all((x > 0) & (x < 1), axes), statement.value)
        inside = graph.trace(jnp.logical_and, inside, within)
        words = "strictly between 0 and 1" + " and add up to 1" * statement.event_dim
    bad = _failures(inside, statement, env, later, "a value is outside the support")
    if gaps is not None:
        bad = bad & ~gaps.where.any(axis=tuple(range(-statement.event_dim, 0)))
    if not bad.any() or any(b is not None and b.variables for b in (statement.low, statement.high)):
        return
    index, element = first_element(bad)
    value = _at(fold(statement.value, env), bad, index, statement)
    words = words or _support_words(statement, bad, index)
    remedy = "Correct the value, or set it to NaN to treat it as missing."
    if statement.kind not in ("real", "integer"):
        remedy = "Correct the value."
    elif family in ("Categorical", "OrderedLogistic"):
        remedy = INDEX_REMEDY
    raise statement.place.error(
        f"{element} is {value}, but {family} values must be {words}.", remedy, index
    )


def _failures(
    valid: Node, statement: Statement, env: Mapping[Node, Any], later: Pending, cause: str
) -> np.ndarray:
    """Where a test fails, as far as the data alone decide that."""
    if statement.mask is not None:
        valid = graph.trace(unless_masked, valid, statement.mask)
    if valid.variables <= env.keys() and graph.is_concrete(valid):
        return ~fold(valid, env)
    if not valid.variables:
        later.append((graph.trace(jnp.all, valid), f"{statement.place}: {cause}."))
    return np.zeros((), bool)


def _at(array: np.ndarray, bad: np.ndarray, index: tuple[int, ...], statement: Statement) -> Any:
    event = array.shape[array.ndim - statement.event_dim :] if array.ndim > bad.ndim else ()
    return np.broadcast_to(array, bad.shape + event)[index].tolist()


def _support_words(statement: Statement, bad: np.ndarray, index: tuple[int, ...]) -> str:
    bounds = {"at least": statement.low, "at most": statement.high}
    limits = [f"{k} {_at(fold(b), bad, index, statement):g}" for k, b in bounds.items() if b]
    if (statement.support in _WORDS and statement.support != "GreaterThanEq") or not limits:
        return _WORDS.get(statement.support, f"in the support {statement.support}")
    return " and ".join(["whole"] * (statement.kind == "integer") + limits)


def check_normalised(statement: Statement, sites: Sequence[Site], later: Pending) -> None:
    """JAGS normalises the weights of categories. NumPyro takes them for probabilities."""
    probs = statement.parameters.get("probs")
    if probs is None or not statement.family.startswith(("Categorical", "Multinomial")):
        return
    if Sign.ROWS_SUM_TO_ONE in sign(probs) or not probs.variables:
        return
    if not graph.is_concrete([probs, statement.mask]):
        point = {node: graph.constant(x) for node, x in trial_point(sites).items()}
        valid = graph.trace(_add_up_to_one, *graph.replace((probs, statement.mask), point))
        later.append((valid, f"{statement.place}: its probabilities must add up to 1."))
        return
    values, mask = fold([probs, statement.mask], trial_point(sites))
    totals = values.sum(axis=-1)
    bad = _are_off(totals)
    if np.any(bad if mask is None else bad & mask):
        raise statement.place.error(
            f"its probabilities must add up to 1, but can add up to {totals[bad][0]:.4g}.",
            "Divide them by their sum along the last axis, or pass their logs as logits.",
        )


def _are_off(totals: Any) -> Any:
    """Which finite sums of probabilities are not 1, in NumPy or JAX."""
    return (abs(totals - 1) > _MAX_EXCESS) & (abs(totals) < np.inf)


def _add_up_to_one(probs: jax.Array, mask: jax.Array | None) -> jax.Array:
    bad = _are_off(probs.sum(axis=-1))
    return ~jnp.any(bad if mask is None else bad & mask)


def warn_of_masked_parents(
    statements: Mapping[str, Statement], sites: Mapping[str, Site], terms: Sequence[Term]
) -> None:
    """A mask takes an element's prior away, but the element stays a parent of what reads it."""
    for name, site in sites.items():
        statement, mask = statements[name], statements[name].mask
        # A site that is masked as a whole is NumPyro's way to give a flat prior.
        if statement.observed or mask is None or not mask.known or len(np.unique(fold(mask))) < 2:
            continue
        users = [term for term in touching(terms, site) if term.role != Role.SUPPORT]
        logs = [term.log for term in users]
        if not graph.is_concrete(logs):
            continue
        point = trial_point(list(sites.values()))
        before, other = point[site.variable], trial_point([site], seed=1)[site.variable]
        counts = fold(mask).reshape(mask.shape + (1,) * statement.event_dim)
        moved = np.where(counts, before, other + (site.kind == "integer"))
        pairs = fold(logs, point), fold(logs, point | {site.variable: moved})
        for term, a, b in zip(users, *pairs, strict=True):
            if not np.allclose(a, b, equal_nan=True):
                message = (
                    f"{site.place}: its masked elements have no prior, yet unmasked elements of "
                    f"{term.place.name!r} depend on them, so they are sampled under a flat one.\n"
                    "If they are known, put their values in with jnp.where before using the site. "
                    "Otherwise remove its mask, or mask the children too."
                )
                warnings.warn(message, ModelWarning, stacklevel=2)
                break
